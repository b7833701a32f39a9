"""Finds the worst element of two arrays that should agree."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shardlab.engine.checks.float64 import chunks, wide


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, where a NaN or an infinity is 0 from its like and infinitely far from all else."""
    a, b = wide(a), wide(b)
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        # Neighbouring int64s may be one float64.
        return np.where(a == b, 0.0, np.maximum(abs(a * 1.0 - b * 1.0), 1))
    gap = np.asarray(abs(a - b))
    if (odd := ~np.isfinite(gap)).any():
        if "c" in (a.dtype.kind, b.dtype.kind):
            # C and NumPy do not agree on which parts of such a product are NaN and which infinite.
            alike = ~np.isfinite(a) & ~np.isfinite(b)
        else:
            alike = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(odd, np.where(alike, 0, np.inf), gap)
    return gap


def number_at(array: np.ndarray, index: tuple[int, ...]) -> Any:
    return wide(np.asarray(array[index])).item()


def first_true(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def show(number: Any) -> str:
    return f"{number:.9g}" if isinstance(number, float | complex) else str(number).lower()


def show_element(index: tuple[int, ...]) -> str:
    return f"element {list(index)}" if index else "the value"


class Mismatch(NamedTuple):
    element: tuple[int, ...]
    found: Any
    expected: Any
    tolerance: float
    wrong: int
    size: int

    def describe(self, source: str) -> str:
        """`source` leads up to the expected value: `float64 gives`."""
        values = f"{show(self.found)} where {source} {show(self.expected)}"
        others = f"; {self.wrong:,} of {self.size:,} elements are out" if self.size > 1 else ""
        return f"{show_element(self.element)} is {values} (tolerance {self.tolerance:.3g}{others})"


def worst(found: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | None) -> Mismatch | None:
    """The element that is the most tolerances out, if any is. None tolerates nothing."""
    allowed = np.broadcast_to(0.0 if tolerance is None else tolerance, found.shape)
    expected = np.broadcast_to(expected, found.shape)
    wrong, most, index = 0, (0.0, 0.0), tuple[int, ...]()
    with np.errstate(all="ignore"):
        for part in chunks(found.shape):
            gap = distance(found[part], expected[part])
            if (out := gap > allowed[part]).any():
                wrong += int(out.sum())
                ratio = np.where(out, gap / allowed[part], 0)
                at = np.unravel_index(np.argmax(np.where(ratio == ratio.max(), gap, 0)), gap.shape)
                if (ratio[at], gap[at]) > most:
                    most = ratio[at], gap[at]
                    index = tuple(int(span.start + i) for span, i in zip(part, at, strict=False))
    if not wrong:
        return None
    return Mismatch(
        index, number_at(found, index), number_at(expected, index), float(allowed[index]), wrong, found.size
    )

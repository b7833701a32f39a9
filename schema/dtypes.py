"""The twelve dtypes and how they combine."""

from __future__ import annotations

from enum import Enum, IntEnum
from functools import cache, cached_property
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Number = bool | int | float | complex


class Kind(IntEnum):
    """Families of dtypes, in the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class Limits(NamedTuple):
    eps: float
    subnormal: float
    normal: float
    largest: float


class DType(Enum):
    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    # Members are singletons, and Enum's own hash is slow enough to show in every pass.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value

    @cached_property
    def kind(self) -> Kind:
        words = {"bool": Kind.BOOL, "int": Kind.INTEGER, "float": Kind.FLOAT, "complex": Kind.COMPLEX}
        return next(kind for word, kind in words.items() if word in self.value)

    @cached_property
    def itemsize(self) -> int:
        return int("".join(filter(str.isdigit, self.value)) or 8) // 8

    @cached_property
    def inexact(self) -> bool:
        """Whether values round, and so have gradients."""
        return self.kind >= Kind.FLOAT

    @cached_property
    def computed_as(self) -> DType:
        """The dtype that arithmetic inside a layer uses."""
        return DType.FLOAT32 if self in (DType.FLOAT16, DType.BFLOAT16) else self

    @cached_property
    def part(self) -> DType:
        """The dtype of the real part."""
        return {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}.get(self, self)

    @cached_property
    def numpy(self) -> np.dtype:
        return numpy_dtype(self.value)

    @cached_property
    def limits(self) -> Limits:
        """Of a float, or of a complex number's parts."""
        formats = {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127), "float64": (52, 1023)}
        fraction_bits, top_exponent = formats[self.part.value]
        eps, normal = 2.0**-fraction_bits, 2.0 ** (1 - top_exponent)
        return Limits(eps, eps * normal, normal, (2 - eps) * 2.0**top_exponent)


def numpy_dtype(name: str) -> np.dtype:
    """ml_dtypes can take over a second to import, so only its own dtypes do that."""
    import numpy as np

    extended = name.startswith(("bfloat", "float8"))
    return np.dtype(getattr(import_module("ml_dtypes"), name) if extended else name)


def number_kind(number: Number) -> Kind:
    if isinstance(number, bool):
        return Kind.BOOL
    if isinstance(number, int):
        return Kind.INTEGER
    return Kind.FLOAT if isinstance(number, float) else Kind.COMPLEX


@cache
def promote(a: DType, b: DType) -> DType:
    """The higher kind wins and keeps its width; within a kind, the smallest dtype that holds both."""
    low, high = sorted((a, b), key=lambda dtype: (dtype.kind, dtype.itemsize))
    if low is DType.FLOAT64 and high is DType.COMPLEX64:
        return DType.COMPLEX128
    if low is not high and (low.kind, low.itemsize) == (high.kind, high.itemsize):
        return DType.INT16 if low.kind is Kind.INTEGER else DType.FLOAT32
    return high

"""How a nest's iterations are dealt to threads.

A tiling fixes the order of every sum. So it follows from the nest's sizes and values alone: never from
its stores, its arguments' addresses or the GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardlab.kernels.cuda.plan import BLOCK, WARP, WIDEST_ACCESS, ceil_div
from shardlab.kernels.nest import Load, Nest, Reduce
from shardlab.kernels.printer import Loops, analyse

_ROW_THREADS = 512
"""The most threads that share a row; each can still have 128 registers."""
_REGISTERS = 96
"""How many of a thread's registers may hold its part of a row."""
_BUSY_THREADS = 132 * 6 * BLOCK
"""Whole waves on the 132 multiprocessors of an H100 or H200, at 1, 2, 3 or 6 blocks each."""
_FEWEST_STEPS, _MOST_STEPS = 4, 64
"""Rows that one thread adds up: fewer would multiply partial results, and more would lose accuracy."""


@dataclass(frozen=True)
class Tiling:
    """A unit is one tile of columns, in one group of rows, of one batch. It has lanes x teams threads."""

    width: int
    """Neighbouring columns that a thread takes at once. It divides the row."""
    lanes: int
    """Threads side by side in a row: a power of two."""
    chunks: int
    """How many times each takes `width` columns."""
    tiles: int
    teams: int
    """Rows that a unit works on at once: a power of two."""
    steps: int
    """How many rows each team takes, one after another."""
    groups: int

    @property
    def threads(self) -> int:
        return max(BLOCK, self.lanes)

    @property
    def units_per_block(self) -> int:
        return self.threads // (self.lanes * self.teams)


def reductions(nest: Nest, along: str) -> dict[int, Reduce]:
    return {n: v for n, v in enumerate(nest.values) if isinstance(v, Reduce) and v.along == along}


def choose_tiling(nest: Nest, one_group: bool = False) -> Tiling:
    """With `one_group`, reductions along rows end in this kernel, however many rows there are."""
    width, lanes, chunks = _across_columns(nest, one_group)
    tiles = ceil_div(nest.columns, width * lanes * chunks)
    chunks = ceil_div(nest.columns, width * lanes * tiles)
    if not reductions(nest, "rows"):
        return Tiling(width, lanes, chunks, tiles, teams=1, steps=1, groups=nest.rows)
    most_teams = max(1, BLOCK // lanes)
    to_fill = min(_BUSY_THREADS // (nest.batches * tiles * lanes), ceil_div(nest.rows, _FEWEST_STEPS))
    ways = max(to_fill, ceil_div(nest.rows, _MOST_STEPS))
    if one_group or nest.rows <= most_teams * 2 * _FEWEST_STEPS:
        ways = min(ways, most_teams)  # A few more steps cost less than a second kernel.
    teams = min(most_teams, _power_of_two(ways))
    steps = ceil_div(nest.rows, teams * max(1, ways // teams))
    return Tiling(width, lanes, chunks, tiles, teams, steps, ceil_div(nest.rows, teams * steps))


def _across_columns(nest: Nest, one_group: bool) -> tuple[int, int, int]:
    """Width, lanes and the most chunks."""
    held = [
        facts.dtype
        for value, facts in zip(nest.values, analyse(nest), strict=True)
        if isinstance(value, Load | Reduce) and Loops.COLUMN in facts.varies
    ]
    narrowest = min((dtype.itemsize for dtype in held), default=4)
    width = math.gcd(nest.columns, WIDEST_ACCESS // max(narrowest, 2))
    packs = nest.columns // width
    lanes = min(WARP, _power_of_two(packs))
    if one_group:
        return width, min(lanes, 8), 1  # Narrow tiles give more blocks, each with more teams.
    if not reductions(nest, "columns"):
        is_small = nest.batches * nest.rows * packs <= _BUSY_THREADS  # Then more threads finish sooner.
        return width, lanes, 1 if is_small or (width >= 4 and reductions(nest, "rows")) else 8 // width

    # Each load and accumulator takes registers for every column, and so do about two values in flight.
    registers = sum(ceil_div(dtype.itemsize, 4) for dtype in held) + 2
    most = max(1, min(32, _REGISTERS // registers) // width)
    best = min(most, 16 // width)
    lanes = max(lanes, min(_ROW_THREADS, _power_of_two(ceil_div(packs, best))))
    return (width, lanes, most) if packs <= lanes * most else (width, BLOCK, best)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

"""How a nest is cut into tasks. That fixes the order of its sums, so where it has any, threads and stores
play no part."""

from __future__ import annotations

from dataclasses import dataclass

from shardlab.kernels.cpu.program import even_size, pieces, round_up
from shardlab.kernels.nest import Load, Nest, Reduce, Store

LANES = 16
"""A multiple of the elements in any processor's vector."""

CHUNK = 256
TASK_ELEMENTS = 4096
TRANSPOSED_WIDTH = 32
LONGEST_WHOLE_ROW = 65536
MOST_SEGMENTS_OF_A_SUM = 256
MOST_BLOCKS_OF_A_SUM = 64

GROUP = 16
"""Rows that are added one after another; such groups are added pairwise."""


@dataclass(frozen=True)
class Tiling:
    """A task is one batch, a block of `height` rows and a segment of `width` columns.

    It goes along each row a chunk at a time, so that values pass between its loops in the nearest cache.
    """

    height: int
    blocks: int
    width: int
    segments: int
    chunk: int
    ragged: bool
    """Whether the last chunk of a row is shorter than the others."""

    staged: bool
    """Whether reductions along columns span tasks, so that each phase must be a stage of its own."""


def tile(nest: Nest) -> Tiling:
    along = {value.along for value in nest.values if isinstance(value, Reduce)}
    rows, columns = nest.rows, nest.columns
    if not along and _transposes(nest):
        width = min(columns, TRANSPOSED_WIDTH)
        height = even_size(rows, TASK_ELEMENTS // width, LANES)
        return Tiling(
            height, pieces(rows, height), width, pieces(columns, width), width, columns % width > 0, False
        )
    dividing = [size for size in range(CHUNK, CHUNK // 4 - 1, -LANES) if columns % size == 0]
    chunk = columns if columns <= CHUNK else dividing[0] if dividing else even_size(columns, CHUNK, LANES)

    widest = TASK_ELEMENTS
    if "columns" in along:
        long = max(LONGEST_WHOLE_ROW // 4, pieces(columns, MOST_SEGMENTS_OF_A_SUM))
        widest = columns if columns <= LONGEST_WHOLE_ROW else long
    width = min(even_size(columns, widest, chunk), columns)
    segments = pieces(columns, width)

    height = pieces(TASK_ELEMENTS, width)
    if "rows" in along:  # Each block leaves a row of partial results, so blocks are few and tall.
        blocks = pieces(MOST_BLOCKS_OF_A_SUM, nest.batches * segments)
        height = round_up(max(height, pieces(rows, blocks)), GROUP)
    height = even_size(rows, height)
    staged = "columns" in along and segments > 1
    return Tiling(height, pieces(rows, height), width, segments, chunk, columns % chunk > 0, staged)


def _transposes(nest: Nest) -> bool:
    """Whether an array runs down the rows. Narrow tasks then use all of each cache line that they touch."""
    accesses = [each.access for each in (*nest.values, *nest.stores) if isinstance(each, Load | Store)]
    return any(
        access.row and access.row[-1][1] == 1 and access.column and access.column[-1][1] >= LANES
        for access in accesses
    )

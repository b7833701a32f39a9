"""Who sends which elements to whom in a move. Played and real ranks follow the same routes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from shardlab.engine.graph import Shape
from shardlab.engine.shard.layout import Cut, count, group, index, with_index
from shardlab.engine.shard.reshard import Move


class Piece(NamedTuple):
    """A box that one rank receives: from one sender, or combined from several in their order.

    Starts are within the senders' and the receiver's blocks. A flat piece indexes the flattened blocks.
    """

    senders: tuple[int, ...]
    source_start: Shape
    target_start: Shape
    shape: Shape
    flat: bool = False
    relayed: bool = False
    """Whether it comes from the sender's result, which an earlier round filled."""


def _overlaps(cut: Cut, size: int, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """The blocks that meet a range, each with the shared part's start in it and in the range, and length."""
    at = start
    while at < stop:
        block = at // cut.unit * count(cut.digits) // (size // cut.unit)
        end = min(cut.start(size, block + 1), stop)
        yield block, at - cut.start(size, block), at - start, end - at
        at = end


def _boxes(move: Move, rank: int) -> list[Piece]:
    """Each comes from the holder most like the receiver, which spreads the load over the copies."""
    wanted = move.target.box(move.shape, rank)
    dims = [
        list(_overlaps(cut, size, *span))
        for cut, size, span in zip(move.source.cuts, move.shape, wanted, strict=True)
    ]
    pieces = []
    for parts in product(*dims):
        holder = rank
        for cut, (block, *_) in zip(move.source.cuts, parts, strict=True):
            holder = with_index(cut.digits, holder, block)
        senders = group(move.group, holder) if move.kind == "reduce_scatter" else [holder]
        source_start, target_start, shape = (tuple(part[i] for part in parts) for i in (1, 2, 3))
        pieces.append(Piece(tuple(senders), source_start, target_start, shape))
    return pieces


def rounds(move: Move, rank: int) -> list[list[Piece]]:
    """What a rank receives, round by round. All ranks finish a round before the next.

    In an all-reduce each rank sums a share and passes it on, so every copy has the same bits.
    """
    if move.kind != "all_reduce":
        return [_boxes(move, rank)]
    peers, own = group(move.group, rank), index(move.group, rank)
    size = prod(move.source.local_shape(move.shape, rank))
    summed, relayed = [], []
    for share, _, start, length in _overlaps(Cut(move.group), size, 0, size):
        if share == own:
            summed.append(Piece(tuple(peers), (start,), (start,), (length,), flat=True))
        else:
            relayed.append(Piece((peers[share],), (start,), (start,), (length,), flat=True, relayed=True))
    return [summed, relayed]

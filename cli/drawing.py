"""Draws a tensor's blocks as a grid, each with the ranks that hold it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING

from rich.text import Text

from shardlab.cli.tables import INDENT, heading, paragraph
from shardlab.cli.words import counted, show_shape
from shardlab.engine.shard.layout import Layout, Mesh, count, index

if TYPE_CHECKING:
    from shardlab.engine.planning import PlacedTensor

MOST_ROWS = 8
COLOURS = ("sky_blue1", "light_salmon1", "pale_green3", "plum2", "khaki1", "aquamarine1", "pink1", "grey78")

Block = tuple[int, ...]
"""A block's number along each dimension."""


def _holders(layout: Layout, ranks: int) -> dict[Block, list[int]]:
    holders: dict[Block, list[int]] = {}
    for rank in range(ranks):
        holders.setdefault(tuple(index(cut.digits, rank) for cut in layout.cuts), []).append(rank)
    return holders


def _show_ranks(ranks: Sequence[int], joint: str) -> str:
    """A long list shows how it starts and where it ends."""
    shown = ranks if len(ranks) <= 4 else [*ranks[:2], "…", ranks[-1]]
    return joint.join(map(str, shown))


def _spans(tensor: PlacedTensor, dims: Sequence[int], blocks: Block) -> str:
    edges = (
        [tensor.layout.cuts[dim].start(tensor.shape[dim], block + side) for side in (0, 1)]
        for dim, block in zip(dims, blocks, strict=True)
    )
    return ", ".join(f"{start}:{stop}" for start, stop in edges)


def _legend(tensor: PlacedTensor, down: Sequence[int], across: Sequence[int], mesh: Mesh) -> str:
    layout, sides = tensor.layout, {"rows": down, "columns": across}
    words = [f"{side} cut dimension {', '.join(map(str, dims))}" for side, dims in sides.items() if dims]
    terms = count(layout.pending)
    copies = mesh.ranks // count(layout.digits) // terms
    if terms > 1:
        words.append(f"a block is the {layout.combiner} of {terms:,} ranks' parts")
    if copies > 1:
        words.append(f"each is held {copies:,} times")
    return "; ".join(["cells list their ranks", *words])


def draw(name: str, tensor: PlacedTensor, mesh: Mesh, width: int) -> Iterator[Text]:
    """The last dimension that is cut runs across, unless it is the first of several; the others run down."""
    layout, holders = tensor.layout, _holders(tensor.layout, mesh.ranks)
    cuts = [count(cut.digits) for cut in layout.cuts]
    cut = [dim for dim, blocks in enumerate(cuts) if blocks > 1]
    down, across = (cut, []) if cut == [0] and len(cuts) > 1 else (cut[:-1], cut[-1:])
    rows, columns = (list(product(*(range(cuts[dim]) for dim in dims))) for dims in (down, across))
    joint = "+" if count(layout.pending) == mesh.ranks // len(holders) else ","
    cells = {tuple(block[dim] for dim in cut): _show_ranks(ranks, joint) for block, ranks in holders.items()}

    labels = {row: _spans(tensor, down, row) for row in rows[:MOST_ROWS]}
    titles = {column: _spans(tensor, across, column) for column in columns}
    margin = max(map(len, labels.values()))
    inner = max(5, *map(len, titles.values()), *(len(cells[row + x]) for row in labels for x in columns)) + 2
    titles = dict(islice(titles.items(), max(1, (width - len(INDENT) - margin - 2) // (inner + 1))))
    blank = INDENT + " " * (margin + 1)

    def rule(left: str, middle: str, right: str) -> Text:
        return Text(blank + left + middle.join(["─" * inner] * len(titles)) + right, "dim")

    yield heading(name, f"{show_shape(tensor.shape)} as {mesh.describe(layout)}", width)
    if across:
        yield Text(f"{blank} {' '.join(title.center(inner) for title in titles.values())}".rstrip(), "dim")
    for i, (row, label) in enumerate(labels.items()):
        yield rule(*("├┼┤" if i else "┌┬┐"))
        line = Text.assemble((f"{INDENT}{label:>{margin}} │", "dim"))
        for j, column in enumerate(titles):
            line.append(cells[row + column].center(inner), f"grey0 on {COLOURS[(3 * i + j) % len(COLOURS)]}")
            line.append("│", "dim")
        yield line
    yield rule(*"└┴┘")
    if hidden := len(cells) - len(labels) * len(titles):
        yield paragraph(f"… and {counted(hidden, 'more block')}", width, "dim italic")
    yield paragraph(_legend(tensor, down, across, mesh), width, "dim")

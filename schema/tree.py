"""A spec's values together with where each was written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardlab.schema.errors import KeyPath, Place


class Mark(NamedTuple):
    """A position in the text, counted from 0."""

    line: int
    column: int


@dataclass(slots=True)
class Node:
    """One value. Aliases and overrides share nodes, so a finished node is never changed."""

    value: Any
    """Plain Python all the way down: a dict, a list or a scalar."""
    mark: Mark
    children: dict[Any, Node] = field(default_factory=dict)
    """By key, or by position in a list."""
    keys: dict[str, Mark] = field(default_factory=dict)
    override: str | None = None
    """What put this node, and all below it, in place."""

    @classmethod
    def of(cls, value: Any, mark: Mark) -> Node:
        """A tree for a value that is not in the text, all of it at one mark."""
        if isinstance(value, dict):
            children: dict[Any, Node] = {str(key): cls.of(item, mark) for key, item in value.items()}
            return cls({key: child.value for key, child in children.items()}, mark, children)
        if isinstance(value, list | tuple):
            children = {index: cls.of(item, mark) for index, item in enumerate(value)}
            return cls([child.value for child in children.values()], mark, children)
        return cls(value, mark)

    def with_child(self, key: str | int, child: Node) -> Node:
        value = self.value.copy()
        value[key] = child.value
        return replace(self, value=value, children={**self.children, key: child})


@dataclass(frozen=True)
class Document:
    """A tree and the file that its marks point into."""

    path: Path
    lines: Sequence[str]
    root: Node

    def place(self, mark: Mark, override: str | None = None) -> Place:
        return place_in(self.path, self.lines, mark, override)

    def locate(self, path: KeyPath, key: bool = False) -> Place:
        """The place of a value, or of its key; for a path that leads nowhere, of its nearest ancestor."""
        node, mark, override = self.root, self.root.mark, None
        for step in path:
            if step == 0 and step not in node.children and not isinstance(node.value, list):
                continue  # One item may be written without the list around it.
            if step not in node.children:
                return self.place(node.mark, override)
            child = node.children[step]
            mark = node.keys.get(step, child.mark) if key and isinstance(step, str) else child.mark
            node, override = child, child.override or override
        return self.place(mark, override)


def place_in(path: Path, lines: Sequence[str], mark: Mark, override: str | None = None) -> Place:
    text = lines[mark.line] if mark.line < len(lines) else ""
    # A space for each tab keeps a caret under its column.
    return Place(str(path), mark.line + 1, mark.column + 1, text.replace("\t", " "), override)

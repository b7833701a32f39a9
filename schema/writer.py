"""Edits YAML text to hold new values. What does not change keeps its comments and its spacing."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import events

from shardlab.schema import reader
from shardlab.schema.errors import ShardlabError
from shardlab.schema.tree import Document


def edited(document: Document, wanted: dict[str, Any]) -> str:
    text = "\n".join(document.lines)
    stream = reader.events_of(text)
    first = next(event for event in stream if isinstance(event, events.NodeEvent))
    root = _read_span(first, stream, text, anchors={})
    editor = _Editor(text, as_json=root.flow)
    if not editor.edit_inside(root, document.root.value, wanted):
        editor.replace(root.start, root.end, editor.flow(wanted))
    result = editor.result()
    if not _same(reader.parse(result, document.path).root.value, wanted):
        raise ShardlabError(f"cannot edit {document.path} safely", hint="write each key as `key: value`")
    return result


@dataclass(eq=False)
class _Span:
    """The stretch of text that spells one value."""

    start: int
    end: int
    scalar: str | None = None
    flow: bool = False
    parts: list[_Span] = field(default_factory=list)
    """A list's items, or a mapping's keys and values in turn."""
    alias_of: _Span | None = None

    def walk(self) -> Iterator[_Span]:
        yield self
        for part in self.parts:
            yield from part.walk()


def _read_span(event: Any, stream: Iterator[Any], text: str, anchors: dict[str, _Span]) -> _Span:
    span = _Span(event.start_mark.index, event.end_mark.index)
    if isinstance(event, events.AliasEvent):
        span.alias_of = anchors[event.anchor]
        span.scalar = span.alias_of.scalar
        return span
    if event.anchor:
        anchors[event.anchor] = span
    if isinstance(event, events.ScalarEvent):
        span.scalar = event.value
        span.end = span.start + len(text[span.start : span.end].rstrip())
        return span
    span.flow = bool(event.flow_style)
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        span.parts.append(_read_span(event, stream, text, anchors))
    span.end = event.end_mark.index if span.flow else max(part.end for part in span.parts)
    return span


def _same(a: Any, b: Any) -> bool:
    """Unlike ==, this tells 1 from true and one order of keys from another, and NaN equals NaN."""
    return a is b or repr(a) == repr(b)


class _Editor:
    def __init__(self, text: str, as_json: bool) -> None:
        self.text = text
        self.as_json = as_json
        self.edits: list[tuple[int, int, str]] = []
        self.intact: set[_Span] = set()
        """Spans that keep their value, so that aliases of them can stay."""

    def replace(self, start: int, end: int, text: str) -> None:
        self.edits.append((start, end, text))

    def result(self) -> str:
        pieces, position = [], 0
        for start, end, text in sorted(self.edits, key=lambda edit: edit[:2]):
            pieces += [self.text[position:start], text]
            position = end
        return "".join(pieces) + self.text[position:]

    def edit_inside(self, span: _Span, old: Any, new: Any) -> bool:
        """Make a span spell a new value, or return False if it must be replaced whole."""
        if _same(old, new):
            inside = set(span.walk())
            targets = (part.alias_of for part in inside if part.alias_of)
            if all(target in self.intact or target in inside for target in targets):
                self.intact |= inside
                return True
        if not span.parts or type(old) is not type(new):
            return False
        if isinstance(new, dict):
            return self.edit_mapping(span, old, new)
        if len(old) != len(new):
            return False
        for part, old_item, new_item in zip(span.parts, old, new, strict=True):
            if not self.edit_inside(part, old_item, new_item):
                self.replace(part.start, part.end, self.flow(new_item))
        return True

    def edit_mapping(self, span: _Span, old: dict[str, Any], new: dict[str, Any]) -> bool:
        keys = span.parts[::2]
        pairs = {str(key.scalar): (key, value) for key, value in zip(keys, span.parts[1::2], strict=True)}
        kept = [name for name in pairs if name in new]
        added = [name for name in new if name not in pairs]
        braceless = span.flow and span.start == keys[0].start
        if not kept or kept + added != list(new) or braceless:
            return False
        last_key, last_value = pairs[kept[-1]]
        indent = None if span.flow else " " * (last_key.start - self.line_start(last_key.start))
        for index, (name, (key, value)) in enumerate(pairs.items()):
            if name in new:
                if not self.edit_inside(value, old[name], new[name]):
                    self.replace(key.start, value.end, self.pair(name, new[name], indent))
            elif not span.flow:
                self.remove_lines(key.start, value.end)
            elif key.start < last_key.start:
                self.replace(key.start, keys[index + 1].start, "")
            else:
                self.replace(span.parts[2 * index - 1].end, value.end, "")
        end = last_value.end if span.flow else self.line_end(last_value.end)
        for name in added:
            self.replace(
                end, end, (", " if span.flow else f"\n{indent}") + self.pair(name, new[name], indent)
            )
        return True

    def line_start(self, position: int) -> int:
        return self.text.rfind("\n", 0, position) + 1

    def line_end(self, position: int) -> int:
        end = self.text.find("\n", position)
        return len(self.text) if end < 0 else end

    def remove_lines(self, start: int, end: int) -> None:
        """Remove text, and its lines too unless a dash or a comment shares them."""
        first, last = self.line_start(start), self.line_end(end)
        if not (self.text[first:start] + self.text[end:last]).strip():
            start, end = max(first - 1, 0), last
        self.replace(start, end, "")

    def pair(self, key: str, value: Any, indent: str | None) -> str:
        """One key and its value. In a block, a table of mappings such as `pins` takes a line for each."""
        is_table = isinstance(value, dict) and value and all(isinstance(row, dict) for row in value.values())
        if indent is None or not is_table:
            return f"{self.flow(key)}: {self.flow(value)}"
        rows = (f"\n{indent}  {self.pair(name, row, None)}" for name, row in value.items())
        return f"{self.flow(key)}:{''.join(rows)}"

    def flow(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(self.pair(key, item, None) for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(self.flow, value)) + "]"
        if isinstance(value, float) and not math.isfinite(value):
            return str(value).replace("nan", ".nan").replace("inf", ".inf")
        if not isinstance(value, str):
            return json.dumps(value)
        if not self.as_json and re.fullmatch(r"(\w|\.\./)[\w.*/+-]*", value) and reader.is_text(value):
            return value
        return json.dumps(value, ensure_ascii=not value.isprintable())

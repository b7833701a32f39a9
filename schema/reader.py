"""YAML 1.2 text to a tree of plain values, built from the parser's events within the limits."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from shardlab.schema.errors import ShardlabError, quoted, suggest
from shardlab.schema.limits import MAX_NESTING, MAX_NODES
from shardlab.schema.tree import Document, Mark, Node, place_in

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(
    rf"(?P<decimal>[-+]?{_DIGITS})|(?P<based>0x[0-9a-fA-F]+|0o[0-7]+)"
    rf"|(?P<float>[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"
)
_SEPARATOR = re.compile(r"""(?m)"[^"\n]*"|'[^'\n]*'|#.*|(?P<separator>,|: |^ *- )""")
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = {"null": type(None), "bool": bool, "int": int, "float": float, "str": str, "seq": list, "map": dict}

# What the parser's complaint most often means in a spec, by a phrase of the complaint.
_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the Markdown fence around the spec",
    "alias": "put quotes around text that starts with `*`",
    "mapping values are not allowed": "check the indentation, and put quotes around text that holds `: `",
    "flow sequence": "check the commas, and that each `[` has its `]`",
    "flow mapping": "check the commas, and that each `{` has its `}`",
    "block": "check the indentation",
    "simple key": "write `key: value`, with a space after the colon",
    "escape": "put a path with backslashes in single quotes",
}


def parse(text: str, path: Path) -> Document:
    """The one document in a text whose lines end in `\\n`."""
    builder = _Builder(text, path)
    try:
        builder.refuse_early(text)
        return Document(path, builder.lines, builder.document())
    except MarkedYAMLError as error:
        complaint = ", ".join(filter(None, (error.context, error.problem)))
        hint = next((hint for phrase, hint in _HINTS.items() if phrase in complaint), None)
        if re.search(r"(?m)^\s*(//|/\*)", text):
            hint = "start comments with #"
        mark = error.problem_mark or error.context_mark
        if error.context_mark and ("stream" in complaint or "simple key" in complaint):
            mark = error.context_mark  # Point at what was left unfinished, not at where that was noticed.
        raise builder.error(f"invalid YAML: {complaint}", Mark(mark.line, mark.column), hint) from None
    except ReaderError as error:
        message = f"invalid YAML: the character U+{error.character:04X} is not allowed"
        raise builder.error(message, _mark_at(text, error.position), "save it as UTF-8") from None
    except (AssertionError, ValueError, OverflowError) as error:
        # The parser lets these out for a version that it does not know and for escapes beyond Unicode.
        raise builder.error(f"invalid YAML: {error}", builder.latest) from None


def _mark_at(text: str, position: int) -> Mark:
    return Mark(text.count("\n", 0, position), position - text.rfind("\n", 0, position) - 1)


def events_of(text: str) -> Iterator[Any]:
    # ruamel.yaml's C parser reads YAML 1.1, so it is left alone even where it is installed.
    return YAML(typ="safe", pure=True).parse(_spaced(text))


def _spaced(text: str) -> str:
    """The text with plain spaces between its tokens, and every character at the same position."""
    # Text copied from a web page has no-break spaces, which YAML would take as parts of names.
    text = re.sub(r"(?m)(?:^|(?<=[:,\]}-]))[ \xa0]+", lambda match: " " * len(match[0]), text)
    # YAML 1.2 allows every tab that does not indent something, but the parser does not.
    lines = ((line[: len(line) - len(line.lstrip())], line.lstrip()) for line in text.split("\n"))
    return "\n".join(
        indent + rest.replace("\t", " ") if rest[:1] not in ("", "#") else " " * len(indent) + rest
        for indent, rest in lines
    )


def is_text(unquoted: str) -> bool:
    return unquoted not in _WORDS and not _NUMBER.fullmatch(unquoted)


def _plain_scalar(text: str) -> Any:
    """What unquoted text means in YAML 1.2's core schema, where `no` and `2024-01-01` are text."""
    if text in _WORDS:
        return _WORDS[text]
    match = _NUMBER.fullmatch(text)
    if not match:
        return text
    if match["decimal"] or match["based"]:
        if len(text) > 1000 or abs(number := int(text, 0 if match["based"] else 10)) > sys.float_info.max:
            raise ValueError(f"the integer {quoted(text)} is too large for any dtype")
        return number
    return float(text if match["float"] else text.replace(".", ""))


class _Anchored(NamedTuple):
    node: Node
    nodes: int
    height: int


class _Builder:
    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self.lines = text.split("\n")
        self.events = events_of(text)
        self.anchors: dict[str, _Anchored | None] = {}
        """None while the anchored value is still being read."""
        self.nodes = 0
        self.deepest = 0
        self.latest = Mark(0, 0)

    def error(self, message: str, mark: Mark, hint: str | None = None) -> ShardlabError:
        return ShardlabError(message, place_in(self.path, self.lines, mark), hint)

    def refuse_early(self, text: str) -> None:
        """Parsing up to the limit takes seconds, and counting the separators between nodes does not."""
        separators = (match for match in _SEPARATOR.finditer(text) if match["separator"])
        if beyond := next(islice(separators, MAX_NODES, None), None):
            self.latest = _mark_at(text, beyond.start())
            self.count(MAX_NODES + 1, depth=0)

    def document(self) -> Node:
        root = Node(None, self.latest)
        for event in self.events:
            if isinstance(event, events.DocumentStartEvent):
                node = self.node(next(self.events), depth=0)
                if node.value is None:
                    continue
                if root.value is not None:
                    raise self.error(
                        "a second YAML document starts here", node.mark, "keep one spec per file"
                    )
                root = node
        return root

    def count(self, nodes: int, depth: int) -> None:
        self.nodes += nodes
        self.deepest = max(self.deepest, depth)
        if self.nodes > MAX_NODES:
            message = f"too many YAML nodes: the limit is {MAX_NODES:,}, with aliases expanded"
            raise self.error(message, self.latest, "load large tensors with `file`")
        if depth > MAX_NESTING:
            raise self.error(f"nested too deep: the limit for nesting is {MAX_NESTING}", self.latest)

    def node(self, event: Any, depth: int) -> Node:
        self.latest = mark = Mark(event.start_mark.line, event.start_mark.column)
        if isinstance(event, events.AliasEvent):
            return self.alias(event.anchor, depth)
        if event.anchor is None:
            return self.content(event, mark, depth)
        nodes_before, deepest_before = self.nodes, self.deepest
        self.anchors[event.anchor], self.deepest = None, depth
        node = self.content(event, mark, depth)
        self.anchors[event.anchor] = _Anchored(node, self.nodes - nodes_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, depth: int) -> Node:
        if name not in self.anchors:
            hint = suggest(name, self.anchors) or _HINTS["alias"]
            raise self.error(f"the alias {quoted('*' + name)} has no anchor before it", self.latest, hint)
        anchored = self.anchors[name]
        if anchored is None:
            raise self.error(f"the alias {quoted('*' + name)} is recursive: it holds itself", self.latest)
        self.count(anchored.nodes, depth + anchored.height)
        return anchored.node

    def content(self, event: Any, mark: Mark, depth: int) -> Node:
        tag = event.tag and event.tag.removeprefix(_TAG_PREFIX)
        if isinstance(event, events.ScalarEvent):
            self.count(1, depth)
            literal = tag == "str" or (event.style and not tag)
            node = Node(_whole_characters(event.value) if literal else _plain_scalar(event.value), mark)
        else:
            self.count(1, depth + 1)
            is_list = isinstance(event, events.SequenceStartEvent)
            node = self.sequence(mark, depth + 1) if is_list else self.mapping(mark, depth + 1)
        if tag == "float" and type(node.value) is int:
            node.value = float(node.value)
        if tag and _TAGS.get(tag) is not type(node.value):
            written = event.tag.replace(_TAG_PREFIX, "!!")
            raise self.error(f"the tag {quoted(written)} is not allowed here", mark, "a spec needs no tags")
        return node

    def items(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), events.CollectionEndEvent):
            yield event

    def sequence(self, mark: Mark, depth: int) -> Node:
        items = [self.node(event, depth) for event in self.items()]
        return Node([item.value for item in items], mark, dict(enumerate(items)))

    def mapping(self, mark: Mark, depth: int) -> Node:
        node, written = Node({}, mark), dict[str, Mark]()
        for event in self.items():
            key = self.node(event, depth)
            if isinstance(key.value, dict | list):
                raise self.error("a key must be a name, not a list or a mapping", key.mark)
            # Keys are names, so `1:` and `true:` stay as they were typed.
            name = key.value if isinstance(key.value, str) else getattr(event, "value", str(key.value))
            if name in written:
                hint = f"it is also on line {written[name].line + 1}: keep one"
                raise self.error(f"repeated key {quoted(name)}", self.latest, hint)
            written[name] = self.latest
            child = self.node(next(self.events), depth)
            if child.value is None:
                child = Node(None, written[name])  # The parser puts an empty value at the next token.
            if name == "<<":
                self.merge(node, child)
            else:
                node.children[name], node.keys[name] = child, written[name]
        node.value = {name: child.value for name, child in node.children.items()}
        return node

    def merge(self, node: Node, merged: Node) -> None:
        for other in merged.children.values() if isinstance(merged.value, list) else [merged]:
            if not isinstance(other.value, dict):
                raise self.error("`<<` merges a mapping, or a list of mappings", self.latest)
            for name, child in other.children.items():
                if name not in node.children:
                    node.children[name], node.keys[name] = child, other.keys[name]


def _whole_characters(text: str) -> str:
    """JSON escapes a character beyond U+FFFF as two halves, which the parser leaves apart."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

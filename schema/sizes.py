"""Sizes: integers, or arithmetic over named dims such as `4*D`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from functools import lru_cache

from shardlab.schema.errors import ShardlabError, quoted, suggest
from shardlab.schema.limits import MAX_NESTING, MAX_SIZE

Size = int | str

NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(r"[\w.]+|//|\*\*|\S")
_BINARY = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_SYNTAX = "a size is made of whole numbers, dims and + - * // % ( )"


def evaluate(size: Size, dims: Mapping[str, int]) -> int:
    """The value of a size, by Python's rules for integers."""
    if isinstance(size, int):
        return size
    stack: list[int] = []
    for item in parse(size):
        if isinstance(item, int):
            value = item
        elif item in _BINARY:
            right, left = stack.pop(), stack.pop()
            if right == 0 and item in ("//", "%"):
                raise ShardlabError(f"division by zero in {quoted(size)}")
            value = _BINARY[item](left, right)
        elif item in dims:
            value = dims[item]
        else:
            raise ShardlabError(
                f"unknown dim {quoted(item)}", hint=suggest(item, dims) or "give it a value under `dims`"
            )
        if abs(value) > MAX_SIZE:
            raise _too_large(size)
        stack.append(value)
    return stack.pop()


@lru_cache(maxsize=4096)
def parse(text: str) -> tuple[int | str, ...]:
    """The numbers, names and operators of an expression, in postfix order."""
    parser = _Parser(text)
    parser.read_sum(depth=0)
    if parser.tokens:
        raise parser.unexpected()
    return tuple(parser.postfix)


def _too_large(text: str) -> ShardlabError:
    return ShardlabError(f"{quoted(text)} is too large: the limit for a size is {MAX_SIZE:,}")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]
        self.postfix: list[int | str] = []

    def take(self, *symbols: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in symbols else None

    def read_sum(self, depth: int) -> None:
        self.read_product(depth)
        while symbol := self.take("+", "-"):
            self.read_product(depth)
            self.postfix.append(symbol)

    def read_product(self, depth: int) -> None:
        self.read_factor(depth)
        while symbol := self.take("*", "//", "%"):
            self.read_factor(depth)
            self.postfix.append(symbol)

    def read_factor(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ShardlabError(f"{quoted(self.text)} is nested too deep: the limit is {MAX_NESTING}")
        token = self.tokens[-1] if self.tokens else ""
        if sign := self.take("-", "+"):
            self.postfix.append(0)
            self.read_factor(depth + 1)
            self.postfix.append(sign)
        elif self.take("("):
            self.read_sum(depth + 1)
            if not self.take(")"):
                raise self.unexpected()
        elif re.fullmatch(r"[0-9]+(_[0-9]+)*", token):
            if len(token) > 2 * len(str(MAX_SIZE)):
                raise _too_large(self.text)
            self.postfix.append(int(self.tokens.pop()))
        elif NAME.fullmatch(token):
            self.postfix.append(self.tokens.pop())
        else:
            raise self.unexpected()

    def unexpected(self) -> ShardlabError:
        if not self.tokens:
            return ShardlabError(f"the size {quoted(self.text)} is incomplete", hint=_SYNTAX)
        token = self.tokens[-1]
        hint = "sizes are whole numbers: divide with `//`" if token == "/" else _SYNTAX
        return ShardlabError(f"unexpected {quoted(token)} in the size {quoted(self.text)}", hint=hint)

"""The graph that every pass reads and writes: primitives applied to labelled tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardlab.kernels.device import Array
from shardlab.kernels.nest import Combiner
from shardlab.schema.dtypes import DType, Kind, Number

if TYPE_CHECKING:
    from shardlab.engine.network import Layer
    from shardlab.engine.ops.scope import Scope

Shape = tuple[int, ...]

Labels = tuple[str | None, ...]
"""Which of its layer's factors each dimension runs over. None is a broadcast dimension of size 1."""

Linearity = Callable[[Sequence[Number | None]], bool]
"""Given which operands are constants, whether the result is linear in the others taken together."""


def never(constants: Sequence[Number | None]) -> bool:
    return False


def additive(constants: Sequence[Number | None]) -> bool:
    return not any(constants)


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """What a node can do. Operators are made of these."""

    name: str
    array: Callable[..., Array] | None = None
    """(xp, node, *operands) -> the result, on NumPy or CuPy."""
    gradient: Callable[..., Sequence[Node | None]] | None = None
    """(cotangent, node, *operands) -> a cotangent for each operand. None if nothing flows through."""
    c: Mapping[Kind, str] | None = None
    """For element-wise primitives: the C expression, by the kind of the last operand."""
    cost: int = 1
    """Roughly, multiplications per element."""
    linear: Linearity = never
    """Pending sums pass through linear primitives."""
    combiner: Combiner | None = None
    """How it combines along factors that its operands have and its result lacks."""

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One tensor, and how it is computed. Never changed once made, and equal only to itself."""

    op: Primitive
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    arg: Any
    labels: Labels
    scope: Scope
    backward: bool

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def derive(self, op: Primitive, inputs: tuple[Node, ...], shape: Shape, arg: Any = None) -> Node:
        """A node of the same dtype and origin, for passes that rewrite this one."""
        return Node(op, inputs, shape, self.dtype, arg, self.labels, self.scope, self.backward)

    def __repr__(self) -> str:
        return f"{self.op.name} {self.dtype}{list(self.shape)} of {self.scope.layer.name}"

    def __neg__(self) -> Node:
        return self.scope.call("neg", self)

    def __add__(self, other: Operand) -> Node:
        return self.scope.call("add", self, other)

    def __radd__(self, other: Number) -> Node:
        return self.scope.call("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return self.scope.call("sub", self, other)

    def __rsub__(self, other: Number) -> Node:
        return self.scope.call("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return self.scope.call("mul", self, other)

    def __rmul__(self, other: Number) -> Node:
        return self.scope.call("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return self.scope.call("div", self, other)

    def __rtruediv__(self, other: Number) -> Node:
        return self.scope.call("div", other, self)

    def __lt__(self, other: Operand) -> Node:
        return self.scope.call("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return self.scope.call("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return self.scope.call("greater", self, other)

    def __ge__(self, other: Operand) -> Node:
        return self.scope.call("greater_equal", self, other)

    def __and__(self, other: Node) -> Node:
        return self.scope.call("logical_and", self, other)

    def __or__(self, other: Node) -> Node:
        return self.scope.call("logical_or", self, other)


Operand = Node | Number


class Port(NamedTuple):
    """A tensor that enters or leaves a step."""

    role: Literal["input", "param", "cotangent", "output", "grad"]
    name: str


class Mark(NamedTuple):
    """A point at a layer's edge that every compilation of a network has, however it is cut or fused."""

    kind: Literal["result", "recomputed", "cotangent", "gradient"]
    """A result of the layer, the same made again, its whole cotangent, or what is passed to an operand."""
    layer: Layer
    position: int


class Guard(NamedTuple):
    """A node that holds the worst out-of-range index that a rank saw, or `NO_INDEX`."""

    node: Node
    complaint: str
    """What to say, with `{}` for the index."""


NO_INDEX = -(2**63)


@dataclass
class Graph:
    """Nodes in an order that can run."""

    nodes: list[Node] = field(default_factory=list)
    results: dict[Port, Node] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    marks: dict[Mark, Node] = field(default_factory=dict)

    def __str__(self) -> str:
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [f"%{i} = {node} <- {[number[x] for x in node.inputs]}" for node, i in number.items()]
        lines += [f"{port.role} {port.name} = %{number[node]}" for port, node in self.results.items()]
        return "\n".join(lines)


def needed(nodes: Sequence[Node], wanted: Iterable[Node]) -> list[Node]:
    """Those of `nodes` that the wanted ones are computed from, in order."""
    live = set(wanted)
    for node in reversed(nodes):
        if node in live:
            live.update(node.inputs)
    return [node for node in nodes if node in live]

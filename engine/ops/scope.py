"""The builder that operators and their gradients are written with.

Every dimension carries one of its layer's factors, and operands are matched by those labels, not by
position. So every node, forward or backward, knows how it is cut once its layer is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardlab.engine.graph import NO_INDEX, Graph, Guard, Labels, Node, Operand, Primitive
from shardlab.engine.network import Layer
from shardlab.engine.ops import primitives as p
from shardlab.schema.dtypes import DType, Kind, Number


@dataclass(frozen=True)
class Target:
    """What the graph is built for."""

    compiled: bool = False
    gpu: bool = False
    fp32_sync: bool = True

    @property
    def has_tensor_cores(self) -> bool:
        return self.compiled and self.gpu


class OwnGradient(NamedTuple):
    results: tuple[Node, ...]
    operands: tuple[Node, ...]
    rule: Callable[..., Sequence[Node]]


ELEMENTWISE: dict[str, Callable[..., Node]] = {}
"""The element-wise primitives by name, so that `a * b` can find `mul`."""


@dataclass(eq=False, slots=True)
class Scope:
    """One layer's nodes, as they are added to a graph."""

    graph: Graph
    layer: Layer
    cut: Collection[str]
    """The factors that are cut across ranks."""
    target: Target
    backward: bool = False
    own_gradients: dict[Node, OwnGradient] = field(default_factory=dict)

    def size(self, label: str | None) -> int:
        return 1 if label is None else self.layer.space.sizes[label]

    @property
    def result_labels(self) -> Labels:
        return self.layer.space.results[0]

    def add(
        self, op: Primitive, inputs: tuple[Node, ...], labels: Labels, dtype: DType, arg: Any = None
    ) -> Node:
        if inputs and inputs[0].scope is self and inputs[0].labels == labels:
            shape = inputs[0].shape
        else:
            shape = self.layer.space.shape(labels)
        node = Node(op, inputs, shape, dtype, arg, labels, self, self.backward)
        self.graph.nodes.append(node)
        return node

    def call(self, name: str, *operands: Operand) -> Node:
        return ELEMENTWISE[name](*operands)

    def constant(self, number: Number, dtype: DType, labels: Labels = ()) -> Node:
        return self.add(p.CONSTANT, (), labels, dtype, p.as_dtype(number, dtype))

    def arrange(self, x: Node, labels: Labels) -> Node:
        """Transposes and broadcasts `x` to the given labels, which include all of its own."""
        if x.labels == labels:
            return x
        if x.op is p.CONSTANT:
            return self.add(p.CONSTANT, (), labels, x.dtype, x.arg)
        dims = tuple(x.labels.index(label) if label and label in x.labels else None for label in labels)
        return self.add(p.ARRANGE, (x,), labels, x.dtype, dims)

    def align(self, operands: Sequence[Operand]) -> tuple[Node, ...]:
        """Gives operands the same labels. Numbers take the dtype of the last tensor."""
        nodes = [x for x in operands if isinstance(x, Node)]
        labels = nodes[0].labels
        if any(x.labels != labels for x in nodes):
            used = {label for x in nodes for label in x.labels if label}
            covering = (x.labels for x in nodes if len(x.labels) == len(used) and None not in x.labels)
            labels = next(covering, ()) or tuple(f for f in self.layer.space.sizes if f in used)
        return tuple(
            self.arrange(x, labels) if isinstance(x, Node) else self.constant(x, nodes[-1].dtype, labels)
            for x in operands
        )

    def cast(self, x: Node, dtype: DType, op: Primitive = p.CAST) -> Node:
        if x.dtype is dtype:
            return x
        if x.op is p.CONSTANT:
            return self.constant(x.arg, dtype, x.labels)
        return self.add(op, (x,), x.labels, dtype)

    def widen(self, x: Node) -> Node:
        return self.cast(x, x.dtype.computed_as, p.ROUND)

    def round(self, x: Node, dtype: DType) -> Node:
        """Ends a layer's arithmetic, in the dtype of its result."""
        return self.cast(x, dtype, p.ROUND if x.dtype is dtype.computed_as else p.CAST)

    def reduce(self, op: Primitive, x: Node, over: Collection[str | None]) -> Node:
        axes = tuple(i for i, label in enumerate(x.labels) if label in over)
        if not axes:
            return x
        kept = tuple(label for label in x.labels if label not in over)
        return self.round(self.add(op, (self.widen(x),), kept, x.dtype.computed_as, axes), x.dtype)

    def sum(self, x: Node, over: Collection[str | None]) -> Node:
        return self.reduce(p.SUM, x, over)

    def sum_to(self, x: Node, labels: Labels) -> Node:
        """Undoes a broadcast."""
        return self.arrange(self.sum(x, [f for f in x.labels if f and f not in labels]), labels)

    def contract(self, a: Node, b: Node, labels: Labels) -> Node:
        """Multiplies, and sums over the factors that `labels` leaves out."""
        dtype = a.dtype
        if dtype.kind is Kind.BOOL:
            counts = self.contract(self.cast(a, DType.INT64), self.cast(b, DType.INT64), labels)
            return self.cast(counts, dtype)
        if not self.target.has_tensor_cores:
            a, b = self.widen(a), self.widen(b)
        a = self.sum_to(a, tuple(f for f in a.labels if f and (f in labels or f in b.labels)))
        b = self.sum_to(b, tuple(f for f in b.labels if f and (f in labels or f in a.labels)))
        kept = tuple(f for f in labels if f and (f in a.labels or f in b.labels))
        product = self.add(p.DOT, (a, b), kept, a.dtype, (a.labels, b.labels, kept))
        return self.arrange(self.round(product, dtype), labels)

    def reshape(self, x: Node, labels: Labels) -> Node:
        return self.add(p.RESHAPE, (x,), labels, x.dtype)

    def slice(self, x: Node, axis: int, start: int, label: str) -> Node:
        labels = (*x.labels[:axis], label, *x.labels[axis + 1 :])
        return self.add(p.SLICE, (x,), labels, x.dtype, (axis, start))

    def concat(self, pieces: Iterable[Node], axis: int, labels: Labels) -> Node:
        inputs = tuple(pieces)
        return self.add(p.CONCAT, inputs, labels, inputs[0].dtype, axis)

    def start(self, label: str) -> Node:
        """Where a rank's block of a factor starts. Seen whole, that is 0."""
        if label not in self.cut:
            return self.constant(0, DType.INT64)
        return self.add(p.POSITION, (), (), DType.INT64, (label, self.size(label)))

    def iota(self, label: str) -> Node:
        counter = self.add(p.COUNTER, (), (label,), DType.INT64)
        return counter + self.start(label) if label in self.cut else counter

    def share(self, x: Node, label: str) -> Node:
        """`x` as partial sums over a factor's blocks, so that it is added to other such sums only once."""
        if label not in self.cut:
            return x
        block = self.add(p.POSITION, (), (), DType.INT64, (label, None))
        return self.add(p.SHARE, (self.arrange(block, x.labels), x), x.labels, x.dtype, label)

    def guard(self, indices: Node, bad: Node, complaint: str) -> None:
        """Has the step fail, once it has ended on every rank, if any index is bad."""
        flagged = self.call("where", bad, self.call("maximum", indices, NO_INDEX + 1), NO_INDEX)
        self.graph.guards.append(Guard(self.reduce(p.MAX, flagged, flagged.labels), complaint))

    def with_gradient(
        self, results: Sequence[Node], operands: Sequence[Node], rule: Callable[..., Sequence[Node]]
    ) -> None:
        """Has `rule(*cotangents)` give the operands' gradients, in place of the nodes in between."""
        self.own_gradients[self.graph.nodes[-1]] = OwnGradient(tuple(results), tuple(operands), rule)

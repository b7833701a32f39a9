"""The primitives that are not element-wise functions: sources, views, casts, reductions and products."""

from __future__ import annotations

from functools import lru_cache
from math import inf, prod
from types import ModuleType
from typing import Any

import numpy as np

from shardlab.engine.data.sources import round_to
from shardlab.engine.graph import Node, Primitive, additive
from shardlab.kernels.device import Array
from shardlab.kernels.nest import Combiner
from shardlab.schema.dtypes import DType, Kind, Number


def cast_array(xp: ModuleType, x: Array, dtype: DType) -> Array:
    """Floats truncate and saturate into integers, with NaN as 0. Complex values lose their imaginary part."""
    if dtype is DType.BOOL:
        return x != 0
    if x.dtype.kind == "c" and dtype.kind is not Kind.COMPLEX:
        x = x.real
    if x.dtype.kind not in "biuc" and x.dtype.itemsize == 2:
        x = x.astype(xp.float32)
    if dtype.kind is Kind.INTEGER and x.dtype.kind == "f":
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        inside = xp.where((x > float(low)) & (x < float(high + 1)), x, 0).astype(dtype.numpy)
        return xp.where(x >= float(high + 1), high, xp.where(x <= float(low), low, inside)).astype(
            dtype.numpy
        )
    if xp is np and dtype is DType.BFLOAT16:
        return round_to(np.asarray(x), dtype)
    return x.astype(dtype.numpy, copy=False)


def as_dtype(number: Number, dtype: DType) -> Number:
    """The number that a cast to `dtype` makes of `number`."""
    return _as_dtype(number, repr(number), dtype)


@lru_cache(maxsize=4096)
def _as_dtype(number: Number, spelling: str, dtype: DType) -> Number:
    # The spelling is part of the key because 0.0 == -0.0.
    with np.errstate(all="ignore"):
        return cast_array(np, np.asarray(number), dtype).astype(dtype.computed_as.numpy).item()


def neutral(combiner: Combiner, dtype: DType) -> Number:
    """What combining no elements gives."""
    if dtype is DType.BOOL:
        return combiner == "min"
    return as_dtype({"sum": 0, "max": -inf, "min": inf}[combiner], dtype)


def _unchanged(xp: ModuleType, node: Node, x: Array) -> Array:
    return x


def _filled(xp: ModuleType, node: Node, number: Number) -> Array:
    return xp.broadcast_to(xp.asarray(np.asarray(number).astype(node.dtype.numpy)), node.shape)


INPUT = Primitive("input")
"""`arg` is its port."""

CONSTANT = Primitive("constant", lambda xp, node: _filled(xp, node, node.arg), cost=0)

COUNTER = Primitive("counter", lambda xp, node: xp.arange(node.shape[0], dtype=xp.int64), cost=0)

POSITION = Primitive("position", lambda xp, node: _filled(xp, node, 0))
"""`arg` is a factor and its size: where this rank's block starts or, with no size, which block it is."""

ENTER = Primitive("enter", _unchanged, linear=additive)
"""Brings a tensor into a layer, under that layer's labels. All reshards happen here.

`arg` is the value that it is, unless it is a cotangent.
"""

COLLECT = Primitive("collect", lambda xp, node, *parts: sum(parts[1:], parts[0]), linear=additive)
"""Adds a cotangent to those collected so far. Parts that are laid out differently stay apart until used."""

PIN: Primitive = Primitive("pin", _unchanged, lambda g, node, x: [g.scope.add(PIN, (g,), g.labels, g.dtype)])
"""A value, and its gradient, complete and in its layer's layout."""

AGAIN = Primitive("again", _unchanged)
"""Hides a saved value's past, so that what is recomputed from it is not merged with the first time."""

MOVE = Primitive("move")
"""A reshard; `arg` says how. Partitioning makes these."""


def _cast(xp: ModuleType, node: Node, x: Array) -> Array:
    return cast_array(xp, x, node.dtype)


def _cast_gradient(g: Node, node: Node, x: Node) -> list[Node]:
    sync = g.scope.target.fp32_sync and x.dtype.part.itemsize > g.dtype.part.itemsize
    return [g.scope.cast(g, x.dtype, SYNC_CAST if sync else CAST)]


CAST = Primitive("cast", _cast, _cast_gradient)

ROUND: Primitive = Primitive(
    "round_to", _cast, lambda g, node, x: [g.scope.cast(g, x.dtype, ROUND)], linear=additive
)
"""Between a narrow float and float32, at a layer's edge. Partial sums are rounded like whole ones."""

SYNC_CAST = Primitive("sync_cast", _cast, linear=additive)
"""Widens a gradient. Pending sums always wait for it, although that moves more bytes."""

CASTS = (CAST, ROUND, SYNC_CAST)

SHARE = Primitive(
    "share",
    lambda xp, node, block, x: xp.where(block == 0, x, xp.zeros((), x.dtype)),
    lambda g, node, block, x: [None, g],
    c=dict.fromkeys(Kind, "{0} == 0 ? {1} : ({T})0"),
)
"""The first block of the factor in `arg` keeps the value and the others hold zero."""


def _arrange(xp: ModuleType, node: Node, x: Array) -> Array:
    kept = [dim for dim in node.arg if dim is not None]
    moved = x.transpose([*kept, *(dim for dim in range(x.ndim) if dim not in kept)])
    spaced = moved.reshape([1 if dim is None else x.shape[dim] for dim in node.arg])
    return xp.broadcast_to(spaced, node.shape)


ARRANGE = Primitive(
    "arrange", _arrange, lambda g, node, x: [g.scope.sum_to(g, x.labels)], cost=0, linear=additive
)
"""Transposes and broadcasts. `arg` has, for each dimension, the operand's that it shows, or None."""

RESHAPE = Primitive(
    "reshape",
    lambda xp, node, x: x.reshape(node.shape),
    lambda g, node, x: [g.scope.reshape(g, x.labels)],
    linear=additive,
)


def _slice(xp: ModuleType, node: Node, x: Array) -> Array:
    axis, start = node.arg
    return x[(slice(None),) * axis + (slice(start, start + node.shape[axis]),)]


SLICE = Primitive("slice", _slice, linear=additive)
"""`arg` is the axis and the start."""


def _concat_gradient(g: Node, node: Node, *pieces: Node) -> list[Node]:
    gradients, start = [], 0
    for piece in pieces:
        gradients.append(g.scope.slice(g, node.arg, start, str(piece.labels[node.arg])))
        start += piece.shape[node.arg]
    return gradients


CONCAT = Primitive(
    "concat", lambda xp, node, *xs: xp.concatenate(xs, node.arg), _concat_gradient, linear=additive
)


def _sum(xp: ModuleType, node: Node, x: Array) -> Array:
    # Along any axis but the last, NumPy adds one term at a time, which float32 does not survive.
    wide = {"f": xp.float64, "c": xp.complex128}.get(x.dtype.kind, x.dtype)
    return x.sum(node.arg, dtype=wide).astype(x.dtype)


def _extreme(combiner: Combiner) -> Primitive:
    def array(xp: ModuleType, node: Node, x: Array) -> Array:
        return getattr(x, combiner)(node.arg) if x.size else _filled(xp, node, neutral(combiner, node.dtype))

    def gradient(g: Node, node: Node, x: Node) -> list[Node]:
        scope = g.scope
        wins = attains(x, node)
        ties = scope.sum(scope.cast(wins, g.dtype), [x.labels[axis] for axis in node.arg])
        return [scope.call("where", wins, g / ties, 0)]

    return Primitive(combiner, array, gradient, combiner=combiner)


def attains(x: Node, extreme: Node) -> Node:
    """Where `x` equals its max or min. A NaN is both."""
    found = x.scope.call("equal", x, extreme)
    return found | x.scope.call("not_equal", x, x) if x.dtype.inexact else found


SUM = Primitive(
    "sum", _sum, lambda g, node, x: [g.scope.arrange(g, x.labels)], linear=additive, combiner="sum"
)
MAX = _extreme("max")
MIN = _extreme("min")
REDUCTIONS = (SUM, MAX, MIN)
"""`arg` has the axes."""


def _dot(xp: ModuleType, node: Node, a: Array, b: Array) -> Array:
    left, right, result = node.arg
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [f for f in result if f in left and f in right]
    rows, columns = [f for f in left if f not in right], [f for f in right if f not in left]
    inner = [f for f in left if f not in result]

    def stacked(x: Array, labels: Any, *groups: list[str]) -> Array:
        ordered = x.transpose([labels.index(f) for group in groups for f in group])
        return ordered.reshape([prod(sizes[f] for f in group) for group in groups])

    product = stacked(a, left, batch, rows, inner) @ stacked(b, right, batch, inner, columns)
    order = batch + rows + columns
    return product.reshape([sizes[f] for f in order]).transpose([order.index(f) for f in result])


def _dot_gradient(g: Node, node: Node, a: Node, b: Node) -> list[Node]:
    scope = g.scope
    return [
        scope.contract(g, scope.call("conj", b), a.labels),
        scope.contract(scope.call("conj", a), g, b.labels),
    ]


DOT = Primitive("dot", _dot, _dot_gradient, combiner="sum")
"""`arg` has the labels of both operands and the result. Each label is in at least two of them."""


def _lookup(xp: ModuleType, node: Node, table: Array, indices: Array) -> Array:
    axis = node.arg
    if not table.shape[axis]:
        return _filled(xp, node, 0)
    inside = (indices >= 0) & (indices < table.shape[axis])
    rows = xp.take(table, xp.where(inside, indices, 0), axis)
    mask = inside.reshape(indices.shape + (1,) * (table.ndim - axis - 1))
    return xp.where(mask, rows, xp.zeros((), table.dtype))


def _lookup_gradient(g: Node, node: Node, table: Node, indices: Node) -> list[Node | None]:
    scope = g.scope
    total = scope.add(SCATTER, (scope.widen(g), indices), table.labels, g.dtype.computed_as, node.arg)
    return [scope.round(total, table.dtype), None]


def _scatter(xp: ModuleType, node: Node, updates: Array, indices: Array) -> Array:
    axis, rows = node.arg, node.shape[node.arg]
    outer, inner = prod(node.shape[:axis]), prod(node.shape[axis + 1 :])
    # A spare row takes the indices outside the table: selecting the others would make a GPU wait.
    where = (slice(None), xp.where((indices >= 0) & (indices < rows), indices, rows).reshape(-1))
    terms = updates.reshape(outer, indices.size, inner)
    table = xp.zeros((outer, rows + 1, inner), updates.dtype)
    # CuPy's add.at takes no complex values.
    for part in ("real", "imag") if updates.dtype.kind == "c" else ("real",):
        xp.add.at(getattr(table, part), where, getattr(terms, part))
    return table[:, :rows].reshape(node.shape)


LOOKUP = Primitive("lookup", _lookup, _lookup_gradient, cost=4, combiner="sum")
"""Takes along the axis in `arg`. An index outside the table gives zero, so blocks of a table add up."""

SCATTER = Primitive("scatter", _scatter, combiner="sum")

ATTENTION = Primitive("attention", combiner="sum")
"""(q, k, v, start) -> out, or with (out, lse, dout) as well -> dq. `arg` is the scale and `causal`."""

EXTRA = Primitive("extra", combiner="sum")
"""A further result of its operand's kernel: attention's lse, or dk and dv. `arg` counts from 1."""

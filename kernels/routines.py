"""Descriptions of the kernels that are not loop nests. Sizes are positive; strides count elements."""

from __future__ import annotations

from dataclasses import dataclass

from shardlab.kernels.nest import Combiner
from shardlab.schema.dtypes import DType

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    """c[*batch, m, n] = a[*batch, m, k] @ b[*batch, k, n]. Arguments: a, b, c.

    Each matrix has stride 1 along one of its last two dimensions, and along the other at least the
    first one's size. A batch stride of `a` or `b` may be 0. The dtype is a float or complex one;
    float16 and bfloat16 occur only on a GPU, and accumulate in float32.
    """

    dtype: DType
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a: Strides
    b: Strides
    c: Strides


@dataclass(frozen=True)
class Scatter:
    """table[outer, i, inner] = the sum of updates[outer, j, inner] over j with indices[j] == i.

    Arguments, all contiguous: updates, indices (int64), table. Indices outside the table are skipped,
    and rows that none names are zero. The dtype is float32, float64 or complex.
    """

    dtype: DType
    outer: int
    count: int
    rows: int
    inner: int


@dataclass(frozen=True)
class Attention:
    """softmax(scale * q @ k.T) @ v, or its gradients, with no queries x keys matrix in memory.

    Forward arguments: q, k, v, start; then the results out, lse.
    Backward arguments: q, k, v, start, out, lse, dout; then the results dq, dk, dv.

    q, out, dout and dq are [*batch, group, queries, depth] and k, v, dk and dv are [*batch, keys, depth],
    with `value_depth` for v, out and their gradients: a group of query heads shares its keys. lse is
    [*batch, group, queries], each row's log-sum-exp, in the dtype that `dtype` is computed as. `start` is
    one int64: when causal, query i sees the keys up to and including i + start.

    `strides` has an entry for each argument. Depth has stride 1. The dtype is float32 or float64 on a
    CPU, and float16 or bfloat16 on a GPU.
    """

    dtype: DType
    backward: bool
    batch: tuple[int, ...]
    group: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    causal: bool
    strides: tuple[Strides, ...]


@dataclass(frozen=True)
class Transfer:
    """Copies a box, or combines several in order: what a played collective is made of.

    Arguments: the sources, which share their strides, then the target. float16 and bfloat16 are
    combined as float32 and rounded once. Transfers come in many shapes, so none is compiled for its own.
    """

    dtype: DType
    shape: tuple[int, ...]
    sources: int
    source_strides: Strides
    target_strides: Strides
    combiner: Combiner = "sum"

"""A small product as a loop nest: cuBLAS would spend longer setting up its tiles than using them."""

from __future__ import annotations

import math
from typing import TypeGuard

from shardlab.kernels.device import Kernel
from shardlab.kernels.nest import Access, Apply, Load, Nest, Reduce, Store
from shardlab.kernels.routines import Product

MOST_TERMS = 2**20
"""A nest loads both factors of every term, and the L2 cache delivers this many in about a microsecond."""


def needs_cublas(kernel: Kernel) -> TypeGuard[Product]:
    return (
        isinstance(kernel, Product) and math.prod((*kernel.batch, kernel.m, kernel.n, kernel.k)) > MOST_TERMS
    )


def as_nest(product: Product) -> Nest:
    sizes = {"m": product.m, "n": product.n, "k": product.k}
    # Neighbouring threads take neighbouring columns, so each operand should be contiguous or constant there.
    order = "mkn" if product.b[-1] == 1 else "nkm" if product.a[-2] == 1 else "mnk"

    def access(argument: int, strides: tuple[int, ...], labels: str) -> Access:
        steps = dict(zip(labels, strides[-2:], strict=True))
        outer, row, column = ((sizes[label], steps.get(label, 0)) for label in order)
        batch = zip(product.batch, strides[:-2], strict=True)
        return Access(argument, product.dtype, (*batch, outer), (row,), (column,))

    values = (
        Load(access(0, product.a, "mk")),
        Load(access(1, product.b, "kn")),
        Apply("{0} * {1}", (0, 1), product.dtype.computed_as),
        Reduce(2, "sum", "columns" if order[-1] == "k" else "rows"),
    )
    batches, rows, columns = (sizes[label] for label in order)
    store = Store(3, access(2, product.c, "mn"))
    return Nest(math.prod(product.batch) * batches, rows, columns, values, (store,))

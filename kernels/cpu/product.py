"""Matrix products: how they are cut into tiles, and which routine multiplies a tile."""

from __future__ import annotations

import ctypes
import math
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from shardlab.kernels.cpu.fixed import axes, routine
from shardlab.kernels.cpu.program import Program, Stage, even_size, pieces
from shardlab.kernels.routines import Product
from shardlab.schema.dtypes import DType, Kind

BLOCK_DEPTH = int(os.environ.get("KC", 256))
BLOCK_ROW_BYTES = int(os.environ.get("NC", 1024))
BLOCK_ROWS = int(os.environ.get("MC", 48))
NEAR_BYTES = 32768

_LETTERS = {DType.FLOAT32: "s", DType.FLOAT64: "d", DType.COMPLEX64: "c", DType.COMPLEX128: "z"}


def product_program(product: Product, threads: int) -> Program:
    dtype, m, n, k, a, b, c = product.dtype, product.m, product.n, product.k, product.a, product.b, product.c
    if swapped := c[-1] != 1:  # The transposed result is the product of the transposes, in the other order.
        m, n = n, m
        a, b, c = ((*strides[:-2], strides[-1], strides[-2]) for strides in (b, a, c))
    count = math.prod(product.batch)
    nanoseconds = count * (50 + m * n * k * dtype.itemsize / 160)
    columns = BLOCK_ROW_BYTES // dtype.itemsize
    if dtype.kind is Kind.COMPLEX or os.environ.get("BLAS"):
        numbers = {"FACTOR": "const real *", "ONE": "&(real){1}", "ZERO": "&(real){0}"}
        if dtype.kind is not Kind.COMPLEX:
            numbers = {"FACTOR": "real", "ONE": "1", "ZERO": "0"}
        source, gemm, own_bytes = routine(dtype, "batch.h", "product.c", **numbers), _gemm(dtype), 0
        columns = pieces(n, threads) if n > m else n
    else:
        sizes = {"BLOCK_DEPTH": BLOCK_DEPTH, "BLOCK_COLUMNS": columns, "BLOCK_ROWS": BLOCK_ROWS}
        source = routine(
            dtype, "batch.h", "multiply.h", "product.c", FACTOR="real", NEAR_BYTES=NEAR_BYTES, **sizes
        )
        gemm, own_bytes = 0, (BLOCK_DEPTH * columns + BLOCK_ROWS * (BLOCK_DEPTH + 16)) * dtype.itemsize
    tile_columns = even_size(n, columns, 32)
    strips = count * pieces(n, tile_columns)
    cuts = threads // math.gcd(strips, threads) if strips < 8 * threads else 1
    tile_rows = even_size(m, pieces(m, cuts), 6)
    layout = (*a[-2:], *b[-2:], c[-2], tile_rows, tile_columns)
    parameters = (swapped, m, n, k, *layout, gemm, *axes(product.batch, a, b, c))
    return Program(source, (Stage(strips * pieces(m, tile_rows), nanoseconds),), parameters, own_bytes)


@cache
def _gemm(dtype: DType) -> int:
    return ctypes.cast(_openblas()[f"scipy_cblas_{_LETTERS[dtype]}gemm"], ctypes.c_void_p).value or 0


@cache
def _openblas() -> ctypes.CDLL:
    """OpenBLAS with no threads of its own, which would spin against ours."""
    # Importing the package would load the library with its threads, and over SciPy's copy's symbols.
    spec = find_spec("scipy_openblas32")
    assert spec and spec.origin
    path = next(Path(spec.origin).parent.glob("lib/libscipy_openblas*"))
    variable = "OPENBLAS_NUM_THREADS"
    before, os.environ[variable] = os.environ.get(variable), "1"
    try:
        library = ctypes.CDLL(str(path))
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})
    library.scipy_openblas_set_num_threads(1)
    return library

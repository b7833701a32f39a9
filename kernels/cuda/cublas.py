"""Products through cuBLAS. CuPy's own wrappers refuse to run while a graph is being captured."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from shardlab.kernels.cuda.environment import too_little_memory
from shardlab.kernels.cuda.plan import merge_dimensions
from shardlab.kernels.routines import Product
from shardlab.schema.dtypes import DType
from shardlab.schema.errors import ShardlabError

WORKSPACE_BYTES = 32 * 2**20
"""What cuBLAS recommends for Hopper."""

# From library_types.h and cublas_api.h.
_DATA_TYPES = {
    DType.FLOAT32: 0,
    DType.FLOAT64: 1,
    DType.FLOAT16: 2,
    DType.COMPLEX64: 4,
    DType.COMPLEX128: 5,
    DType.BFLOAT16: 14,
}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # Neither allows TF32.
_DEFAULT_ALGORITHM = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_ALLOC_FAILED = 3


class Matrix(NamedTuple):
    """A matrix as column-major BLAS sees it."""

    address: int
    transposed: bool
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    m: int
    n: int
    k: int
    batches: int
    a: Matrix
    b: Matrix
    c: Matrix


def _column_major(rows: int, columns: int, row_stride: int, column_stride: int) -> tuple[bool, int]:
    """Whether it is transposed, and its leading dimension. The stride of a size of 1 means nothing."""
    if (rows == 1 or row_stride == 1) and (columns == 1 or column_stride >= rows):
        return False, column_stride if columns > 1 else rows
    return True, row_stride if rows > 1 else columns


def gemms(product: Product, addresses: Sequence[int]) -> Iterator[Gemm]:
    """One call for the longest run of evenly spaced matrices, repeated over the other batch dimensions."""
    m, n, k = product.m, product.n, product.k
    strides, order = [product.a, product.b, product.c], (0, 1, 2)
    if _column_major(m, n, *product.c[-2:])[0]:
        # BLAS cannot write a transposed result, but c.T = b.T @ a.T.
        m, n, order = n, m, (1, 0, 2)
        strides = [(*each[:-2], each[-1], each[-2]) for each in (product.b, product.a, product.c)]
    shapes = ((m, k), (k, n), (m, n))
    layouts = [_column_major(*shape, *each[-2:]) for shape, each in zip(shapes, strides, strict=True)]
    batch = merge_dimensions(product.batch, *(each[:-2] for each in strides))
    *looped, (count, *steps) = sorted(batch) or [(1, 0, 0, 0)]
    for digits in itertools.product(*(range(dimension[0]) for dimension in looped)):
        matrices = []
        for side, (argument, layout) in enumerate(zip(order, layouts, strict=True)):
            offset = sum(digit * dimension[1 + side] for digit, dimension in zip(digits, looped, strict=True))
            matrices.append(
                Matrix(addresses[argument] + offset * product.dtype.itemsize, *layout, steps[side])
            )
        yield Gemm(m, n, k, count, *matrices)


class Blas:
    """A handle bound to one stream, with a workspace of its own so that it allocates nothing later."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        self._library, self._handle = library, c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        weakref.finalize(self, library.cublasDestroy_v2, self._handle).atexit = False
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))  # This resets the workspace.
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES))
        self._call("cublasSetMathMode", self._handle, c_int(_DISALLOW_REDUCED_PRECISION_REDUCTION))

    def multiply(self, product: Product, addresses: Sequence[int]) -> None:
        for gemm in gemms(product, addresses):
            self._gemm(gemm, product.dtype)

    def _gemm(self, gemm: Gemm, dtype: DType) -> None:
        m, n, k, count, a, b, c = gemm
        batched, huge = count > 1, max(m, n, k, count, a.leading, b.leading, c.leading) >= 2**31
        size = c_int64 if huge else c_int
        double = dtype.part is DType.FLOAT64
        scalar = (ctypes.c_double if double else ctypes.c_float) * 2  # A real dtype reads only the first.

        def matrix(of: Matrix) -> list[Any]:
            stride = [c_int64(of.batch_stride)] if batched else []
            return [c_void_p(of.address), c_int(_DATA_TYPES[dtype]), size(of.leading), *stride]

        self._call(
            f"cublasGemm{'StridedBatched' if batched else ''}Ex{'_64' if huge else ''}",
            *(self._handle, c_int(a.transposed), c_int(b.transposed), size(m), size(n), size(k)),
            *(scalar(1, 0), *matrix(a), *matrix(b), scalar(0, 0), *matrix(c)),
            *([size(count)] if batched else []),
            *(c_int(_COMPUTE_64F if double else _COMPUTE_32F), c_int(_DEFAULT_ALGORITHM)),
        )

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status == _ALLOC_FAILED:
            raise too_little_memory("cuBLAS could not allocate its own")
        if status:
            raise ShardlabError(f"{name} failed on this GPU with cuBLAS status {status}")

"""The twelve dtypes and how they combine."""

from __future__ import annotations

from enum import Enum, IntEnum
from functools import cache, cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

Number = bool | int | float | complex


class Kind(IntEnum):
    """Families of dtypes, in the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType(Enum):
    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    # Members are singletons, and Enum's own hash is slow enough to show in every pass.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value

    @cached_property
    def kind(self) -> Kind:
        words = {"bool": Kind.BOOL, "int": Kind.INTEGER, "float": Kind.FLOAT, "complex": Kind.COMPLEX}
        return next(kind for word, kind in words.items() if word in self.value)

    @cached_property
    def itemsize(self) -> int:
        return int("".join(filter(str.isdigit, self.value)) or 8) // 8

    @cached_property
    def inexact(self) -> bool:
        """Whether values round, and so have gradients."""
        return self.kind >= Kind.FLOAT

    @cached_property
    def computed_as(self) -> DType:
        """The dtype that arithmetic inside a layer uses."""
        return DType.FLOAT32 if self in (DType.FLOAT16, DType.BFLOAT16) else self

    @cached_property
    def part(self) -> DType:
        """The dtype of the real part."""
        return {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}.get(self, self)

    @cached_property
    def numpy(self) -> np.dtype:
        import ml_dtypes
        import numpy as np

        return np.dtype(ml_dtypes.bfloat16 if self is DType.BFLOAT16 else self.value)


def number_kind(number: Number) -> Kind:
    if isinstance(number, bool):
        return Kind.BOOL
    if isinstance(number, int):
        return Kind.INTEGER
    return Kind.FLOAT if isinstance(number, float) else Kind.COMPLEX


@cache
def promote(a: DType, b: DType) -> DType:
    """The higher kind wins and keeps its width; within a kind, the smallest dtype that holds both."""
    low, high = sorted((a, b), key=lambda dtype: (dtype.kind, dtype.itemsize))
    if low is DType.FLOAT64 and high is DType.COMPLEX64:
        return DType.COMPLEX128
    if low is not high and (low.kind, low.itemsize) == (high.kind, high.itemsize):
        return DType.INT16 if low.kind is Kind.INTEGER else DType.FLOAT32
    return high

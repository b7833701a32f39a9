import ml_dtypes
import pytest

from shardlab.schema.dtypes import DType


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.inexact], ids=str)
def test_limits_are_those_of_the_libraries(dtype):
    info = ml_dtypes.finfo(dtype.part.numpy)
    assert dtype.limits == tuple(
        map(float, (info.eps, info.smallest_subnormal, info.smallest_normal, info.max))
    )

import math

import pytest

from shardlab.schema.dtypes import DType
from shardlab.schema.errors import ShardlabError
from shardlab.schema.spelling import parse_bytes, parse_dtype, parse_number


def test_dtypes():
    assert [parse_dtype(dtype.value.upper()) for dtype in DType] == list(DType)
    words = ["bf16", "FP16", "half", "bool_", "Float_64"]
    assert [str(parse_dtype(word)) for word in words] == ["bfloat16", "float16", "float16", "bool", "float64"]
    with pytest.raises(ShardlabError, match="did you mean 'float32'"):
        parse_dtype("flaot32")


def test_numbers():
    written = [3, 0.5, "-inf", "Infinity", "1+2j", "2j", "1e-3 - .5j", "(1-2j)"]
    assert list(map(parse_number, written)) == [3, 0.5, -math.inf, math.inf, 1 + 2j, 2j, 1e-3 - 0.5j, 1 - 2j]
    assert math.isnan(parse_number("nan"))
    assert parse_number(True) is True


@pytest.mark.parametrize("value", ["j", "1+j", "x", "info", "4*D", "", None, [1]])
def test_what_is_no_number(value):
    assert parse_number(value) is None


def test_byte_counts():
    written = [4096, 1e3, "64KiB", "1.5GB", "2 mib", "4.35MB", "7B"]
    assert list(map(parse_bytes, written)) == [4096, 1000, 65536, 1_500_000_000, 2 << 20, 4_350_000, 7]


@pytest.mark.parametrize("value", [-1, True, math.inf, "1,5GB", "64K", "GB", "1e9999", None])
def test_what_is_no_byte_count(value):
    with pytest.raises(ShardlabError, match="byte count"):
        parse_bytes(value)

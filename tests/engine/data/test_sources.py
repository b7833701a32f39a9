import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from shardlab.engine.data import sources
from shardlab.engine.data.sources import (
    Counting,
    Filled,
    Given,
    Normal,
    Uniform,
    convert,
    read_block,
    round_to,
)
from shardlab.schema.dtypes import DType
from shardlab.schema.errors import ShardlabError

pytestmark = pytest.mark.filterwarnings("error")


def whole(source, shape, dtype=DType.FLOAT64):
    return read_block(source, shape, tuple((0, size) for size in shape), dtype, "x")


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_a_block_is_that_slice_of_the_array(monkeypatch, chunk):
    monkeypatch.setattr(sources, "CHUNK", chunk)
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(random.integers(0, 7, random.integers(0, 5)).tolist())
        box = tuple(tuple(sorted(random.integers(0, size + 1, 2).tolist())) for size in shape)
        array = random.normal(size=shape[::-1]).T
        block = read_block(Given(array), shape, box, DType.FLOAT64, "x")
        np.testing.assert_array_equal(block, array[tuple(slice(*edges) for edges in box)], strict=True)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("kind", [Uniform, Normal])
def test_random_values_do_not_depend_on_the_cut(kind, dtype):
    source = kind(0, 2 if kind is Uniform else 1, dtype, -(10**30), "x")
    block = read_block(source, (301, 499), ((70, 290), (123, 400)), dtype, "x")
    np.testing.assert_array_equal(block, whole(source, (301, 499), dtype)[70:290, 123:400], strict=True)


def test_random_values_depend_on_seed_and_name_and_not_on_the_process(tmp_path):
    keys = [(0, "a"), (1, "a"), (-1, "a"), (0, "b")]
    draws = [Normal(0, 1, DType.FLOAT64, *key).read(0, 1)[0] for key in keys]
    assert len(set(draws)) == len(keys)
    code = f"from {sources.__name__} import *; print(Normal(0, 1, DType.FLOAT64, 0, 'a').read(0, 1)[0])"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        float(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment))
        == draws[0]
    )


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32])
def test_float_dtypes_differ_by_rounding_only(dtype):
    exact = whole(Normal(0, 1, DType.FLOAT64, 0, "x"), (999,))
    np.testing.assert_array_equal(whole(Normal(0, 1, dtype, 0, "x"), (999,), dtype), round_to(exact, dtype))


def test_draws_follow_their_distributions():
    normal = whole(Normal(3, 2, DType.FLOAT64, 0, "x"), (100_000,))
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.03)
    assert len(np.unique(normal)) == normal.size
    both = whole(Uniform(2, 3, DType.COMPLEX128, 0, "x"), (9999,), DType.COMPLEX128)
    assert [both.real.min(), both.imag.min(), both.imag.max()] == pytest.approx([2, 2, 3], abs=0.01)
    assert set(whole(Uniform(-1.5, 2, DType.INT8, 0, "x"), (999,), DType.INT8)) == {-1, 0, 1}
    assert whole(Uniform(0, 256, DType.UINT8, 0, "x"), (9999,), DType.UINT8).max() == 255
    assert set(whole(Normal(4.8, 0.01, DType.INT32, 0, "x"), (99,), DType.INT32)) == {5}
    assert whole(Normal(0, 9e18, DType.INT64, 0, "x"), (99,), DType.INT64).min() == -(2**63)


@pytest.mark.parametrize(
    ("kind", "numbers", "dtype", "words"),
    [
        (Uniform, (0, 257), DType.UINT8, "out of range"),
        (Uniform, (0, 3), DType.BOOL, "out of range"),
        (Uniform, (0, 1e6), DType.FLOAT16, "out of range"),
        (Uniform, (0, np.nan), DType.INT32, "out of range"),
        (Uniform, (-1e308, 1e308), DType.FLOAT64, "width"),
        (Uniform, (0.2, 0.8), DType.INT32, "empty"),
        (Uniform, (1, 0), DType.FLOAT32, "empty"),
        (Normal, (0, -1), DType.FLOAT32, "negative"),
        (Normal, (np.inf, 1), DType.FLOAT32, "out of range"),
    ],
)
def test_impossible_draws_are_refused(kind, numbers, dtype, words):
    with pytest.raises(ShardlabError, match=f"'w'.*{words}"):
        kind(*numbers, dtype, 0, "w")


def test_counting_wraps_and_filling_writes_into_out():
    np.testing.assert_array_equal(whole(Counting(), (300,), DType.UINT8), np.arange(300) % 256)
    out = np.zeros((), np.float32)
    assert read_block(Filled(2**70), (), (), DType.FLOAT32, "x", out) is out
    assert out == 2.0**70


def test_a_block_of_a_vast_tensor_needs_little_memory():
    tracemalloc.start()
    read_block(Normal(0, 1, DType.FLOAT32, 0, "x"), (10**6, 10**6), ((7, 9), (5, 10**5)), DType.FLOAT32, "x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (1.5, DType.INT32, "1.5 is not a whole"),
        (np.nan, DType.INT32, "nan is not a whole"),
        (np.inf, DType.INT32, "inf is out of range"),
        ([1, 1 + 2j], DType.FLOAT32, r"\(1\+2j\) has an imaginary"),
        ([0, 128], DType.INT8, "128 is out of range"),
        (-1, DType.UINT8, "-1 is out of range"),
        (2, DType.BOOL, "2 is out of range"),
        (2.0**63, DType.INT64, "out of range"),
        (2**63, DType.INT64, "out of range"),
        (-(2**63) - 1, DType.INT64, "out of range"),
        (10**400, DType.FLOAT64, "out of range"),
        ("1", DType.FLOAT32, "not numbers"),
        (None, DType.FLOAT32, "not numbers"),
    ],
)
def test_a_conversion_that_loses_something_is_refused(value, dtype, words):
    with pytest.raises(ShardlabError, match=f"'w'.*{words}"):
        convert(np.array(value), dtype, "w")


@pytest.mark.parametrize("target", DType)
def test_every_dtype_converts_to_every_other(target):
    for dtype in DType:
        converted = convert(np.array([0, 1], dtype.numpy), target, "x")
        assert (converted.dtype, converted.tolist()) == (target.numpy, [0, 1])


def test_bfloat16_rounds_once():
    tie, step = 1 + 2.0**-8, 2.0**-7
    values = np.array([tie + 1e-12, tie, -tie - 1e-12, tie + step - 1e-12, 1e300, np.nan])
    rounded = round_to(values, DType.BFLOAT16).astype(np.float64)
    np.testing.assert_array_equal(rounded, [1 + step, 1, -1 - step, 1 + step, np.inf, np.nan])
    assert float(round_to(np.array(2**30 + 2**22 + 1), DType.BFLOAT16)) == 2**30 + 2**23

import numpy as np
import pytest
from kernel_samples import F32, NestBuilder
from nest_reference import FUNCTIONS, TEMPLATES

from shardlab.kernels.cpu.device import CpuDevice
from shardlab.schema.dtypes import DType

REAL_FUNCTIONS = [name for name in FUNCTIONS if name not in ("cexp", "cabs", "conj")]
LANDMARKS = [
    0,
    1,
    0.5,
    2,
    4,
    10,
    10.1,
    87.33655,
    88.72284,
    103.97208,
    32768,
    2**-126,
    2**-149,
    np.inf,
    np.nan,
]


def float32_domain():
    """Every binade, and the floats around each limit of a range and around zeros of sin and cos."""
    marks = np.float32([*LANDMARKS, *np.arange(1, 22_000, 7) * np.pi / 2]).view(np.int32)
    bits = np.concatenate([np.arange(0, 2**31, 12_007), np.add.outer(marks, range(-2, 3)).ravel().clip(0)])
    sizes = bits.astype(np.int32).view(np.float32)
    return np.concatenate([sizes, -sizes])


def evaluate(templates, dtype, *operands):
    nest = NestBuilder(1, 1, len(operands[0]))
    loads = [nest.load(dtype=dtype, data=operand) for operand in operands]
    for template in templates:
        nest.store(nest.apply(template, *loads))
    return dict(zip(templates, nest.sample().run(CpuDevice())[len(operands) :], strict=True))


def assert_within_ulps(found, template, operands, ulps):
    with np.errstate(all="ignore"):
        exact = TEMPLATES[template](*(operand.astype(np.float64) for operand in operands))
        rounded = exact.astype(found.dtype)
        finite, is_number = np.isfinite(rounded), ~np.isnan(rounded)
        errors = np.abs(found - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= ulps, [operand[finite][errors.argmax()] for operand in operands]
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(rounded[is_number]))


@pytest.fixture(scope="module")
def results():
    x, templates = float32_domain(), [name + "{f}({0})" for name in REAL_FUNCTIONS]
    with np.errstate(invalid="ignore"):
        inputs = {F32: x, DType.FLOAT64: x[::5].astype(np.float64)}
    return {dtype: (x, evaluate(templates, dtype, x)) for dtype, x in inputs.items()}


@pytest.mark.parametrize("name", REAL_FUNCTIONS)
def test_a_float32_function_is_within_4_ulp(results, name):
    x, found = results[F32]
    assert_within_ulps(found[name + "{f}({0})"], name + "{f}({0})", [x], 4)


@pytest.mark.parametrize("name", REAL_FUNCTIONS)
def test_a_float64_function_is_as_close_as_the_reference_can_tell(results, name):
    x, found = results[DType.FLOAT64]
    inside = ~(np.abs(x) > 26) if name == "erfc" else slice(None)  # SciPy's underflows early.
    ulps = {"erfc": 16, "bessel_i0e": 16, "bessel_i1e": 24}.get(name, 6)
    assert_within_ulps(found[name + "{f}({0})"][inside], name + "{f}({0})", [x[inside]], ulps)


def test_float32_functions_of_two_arguments_are_within_4_ulp():
    random = np.random.default_rng(0)
    sizes = np.concatenate([LANDMARKS, [3], np.exp(random.normal(0, 3, 150))]).astype(np.float32)
    values = np.concatenate([sizes, -sizes])
    operands = [grid.ravel() for grid in np.meshgrid(values, values)]
    for template, found in evaluate(["pow{f}({0}, {1})", "atan2{f}({0}, {1})"], F32, *operands).items():
        assert_within_ulps(found, template, operands, 4)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_every_half_widens_exactly_and_every_midpoint_rounds_to_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        midpoints = wide / 2 + np.roll(wide, 1) / 2
        around = [np.nextafter(midpoints, np.float32(limit)) for limit in (-np.inf, np.inf)]
    floats = np.concatenate([wide, midpoints, *around])
    nest = NestBuilder(1, 1, len(floats))
    x = nest.load(data=floats)
    nest.store(nest.load(dtype=dtype, data=halves), dtype=F32)
    nest.store(x, dtype=dtype)
    nest.store(nest.convert(x, dtype), dtype=F32)
    with np.errstate(invalid="ignore"):
        nest.sample().check(nest.sample().run(CpuDevice()), eps=0)

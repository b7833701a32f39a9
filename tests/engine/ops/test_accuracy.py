"""Real functions in generated code, in float32, against float64 over every binade."""

import numpy as np
import pytest
from operator_calls import Calls
from scipy import special

from shardlab.kernels.cpu.device import CpuDevice

IN_NUMPY = """sqrt square reciprocal exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh"""
REFERENCES = {
    **{name: getattr(np, name) for name in IN_NUMPY.split()},
    "erf": special.erf,
    "erfc": special.erfc,
    "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}
LEFT_TAILS = {"silu": (-87, 64), "gelu": (0.01, 256), "gelu_tanh": (-1, 256)}
"""Below where a function loses more than 4 ulp, and how many."""


def float32_domain(stride):
    sizes = np.arange(1, 0x7F800000, stride, np.int32).view(np.float32)
    return np.concatenate([sizes, -sizes])


def evaluate(x):
    calls = Calls()
    calls.given("x", x)
    for name in sorted(REFERENCES.keys() - {"gelu_tanh"}):
        calls.add(name, name, ["x"])
    return calls.add("gelu_tanh", "gelu", ["x"], approximate="tanh").run(CpuDevice(), grad=False)


def ulps(name, x, found):
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        return np.where(finite, np.abs(found - exact) / np.spacing(np.abs(rounded)), 0)


@pytest.fixture(scope="module")
def results():
    return (x := float32_domain(20_011)), evaluate(x)


@pytest.mark.parametrize("name", REFERENCES)
def test_within_4_ulp_but_for_some_left_tails(name, results):
    x, found = results
    start, bound = LEFT_TAILS.get(name, (-np.inf, 4))
    errors = ulps(name, x, found[name])
    assert errors[x >= start].max() <= 4
    assert errors.max() <= bound

"""The forms that stand in for CuPy's own functions equal NumPy's, SciPy's and Python's."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import special

from shardlab.engine.ops import portable

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@each_float
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_floats_divide_as_in_numpy(name, dtype):
    sizes = np.array([0, 1e-3, 0.1, 0.3, 1, 2.5, 3, 7, 1000, 1e30, np.inf, np.nan], dtype)
    x, y = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    with np.errstate(all="ignore"):
        found, expected = getattr(portable, name)(np, x, y), getattr(np, name)(x, y)
    np.testing.assert_array_equal(found, expected, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


def test_large_integers_are_truncated_exactly():
    numbers = [1 - 2**63, -(2**53) - 1, -7, -1, 0, 2, 7, 2**53 + 1, 2**63 - 1]
    with np.errstate(all="ignore"):
        found = portable.truncating_divide(np, *np.meshgrid(numbers, numbers))
    assert found.tolist() == [[int(Fraction(x, y)) if y else 0 for x in numbers] for y in numbers]


@each_float
@pytest.mark.parametrize(("order", "reference"), [(0, special.i0e), (1, special.i1e)])
def test_bessel_functions_stay_accurate_where_their_factors_overflow(order, reference, dtype):
    sizes = np.array([0, 1, 95, 600, 601, 720, 1e4, 1e38, np.inf, np.nan], dtype)
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        found = portable.scaled_bessel(np, order, x)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, reference(x.astype(float)), 4 * np.finfo(dtype).eps)

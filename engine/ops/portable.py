"""Array forms of the functions that CuPy computes otherwise than NumPy. They serve both libraries."""

from __future__ import annotations

from math import pi, sqrt
from types import ModuleType

from shardlab.engine.ops.pointwise import special
from shardlab.kernels.device import Array

_BESSEL_FAR, _BESSEL_TERMS = 600, 6
"""From here on, so many terms of the asymptotic series are enough for float64."""


def truncating_divide(xp: ModuleType, x: Array, y: Array) -> Array:
    """Not through `fmod`: CuPy's rounds integers to float64."""
    if x.dtype.kind not in "iu":
        return x / y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def _is_beyond_floor(rest: Array, y: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (y < 0))


def floor_divide(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy floors the rounded quotient, which makes 1 // 0.1 ten where Python has nine."""
    if x.dtype.kind in "iu":
        return x // y
    rest, quotient = xp.fmod(x, y), x / y
    whole = xp.rint((x - rest) / y) - _is_beyond_floor(rest, y)
    return xp.where(y == 0, quotient, xp.copysign(whole, quotient))


def remainder(xp: ModuleType, x: Array, y: Array) -> Array:
    """CuPy subtracts a rounded multiple of y, which loses all digits once x is many times y."""
    if x.dtype.kind in "iu":
        return x % y
    rest = xp.fmod(x, y)
    return xp.copysign(xp.where(_is_beyond_floor(rest, y), rest + y, rest), y)


def scaled_bessel(xp: ModuleType, order: int, x: Array) -> Array:
    """CuPy scales the function after computing it, so it overflows: from 92 in float32, 714 in float64."""
    wide = x.astype(xp.float64)
    size = xp.abs(wide)
    result = getattr(special(xp), f"i{order}e")(wide)
    if (is_far := size > _BESSEL_FAR).any():
        series = xp.ones_like(size)
        for k in range(_BESSEL_TERMS, 0, -1):
            series = 1 + series * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k)) / size
        far = series / xp.sqrt(size) / sqrt(2 * pi)
        result = xp.where(is_far, xp.copysign(far, wide) if order else far, result)
    return result.astype(x.dtype)

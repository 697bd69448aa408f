"""Recipes for sinh, cosh, tanh and their inverses."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import float32
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import EXPM1, LN2, TANH
from nuvec._core.scalar.exp_log import LOG2_E, log, log_of_sum, nearest_integer
from nuvec._core.scalar.float_tools import (
    FORMATS,
    LOG_2,
    DoubleWord,
    at_most,
    by_width,
    exact_product,
    flip_sign,
    ordered_sum,
    polynomial,
    power_of_two,
    rough_reciprocal,
    sign_bit,
)

_HUGE = 2.0**30  # beyond it, x^2 + 1 and x^2 - 1 are x^2 in either width


def sinh(x: Scalar) -> Scalar:
    """With |x| = n log(2) + r, this is sinh(n log 2) cosh(r) + cosh(n log 2) sinh(r)."""
    up, down, r, even, odd = _exponential_parts(abs(x))
    (difference, error), total = ordered_sum(up, -down), up + down
    half = fma(total, r, difference) + fma(difference, even, fma(total, odd, error))
    return select(abs(x) < 2.0**-60, x, flip_sign(half + half, sign_bit(x)))


def cosh(x: Scalar) -> Scalar:
    up, down, r, even, odd = _exponential_parts(abs(x))
    half = up + fma(up, r + (even + odd), fma(down, (even - odd) - r, down))
    return half + half


def _exponential_parts(size: Scalar) -> tuple[Scalar, ...]:
    """exp(size)/4 is up (1 + even + r + odd), and exp(-size)/4 is down (1 + even - r - odd). Halves could overflow."""
    (high, low), series = LN2[size.dtype], EXPM1[size.dtype]
    clamped = at_most(size, by_width(size, 89.5, 710.6))
    n, field = nearest_integer(clamped, LOG2_E)
    r_high, r_low = fma(n, -high, clamped), n * -low
    r = r_high + r_low
    square = r * r
    even, odd = square * polynomial(square, series[::2]), fma(r * square, polynomial(square, series[1::2]), r_low)
    down = select(size < 30, power_of_two(2 * FORMATS[size.dtype].bias - 2 - field, size.dtype), 0)
    return power_of_two(field - 2, size.dtype), down, r_high, even, odd


def tanh(x: Scalar) -> Scalar:
    """With |x| = n log(2)/2 + r, u = 2^-n and t = tanh(r), this is ((1-u) + (1+u) t) / ((1+u) + (1-u) t)."""
    high, low = LN2[x.dtype]
    size = at_most(abs(x), by_width(x, 9.5, 19.5))
    # n rises a little late, so that 1 + u is exact until the result is within two last places of 1.
    minus_n, field = nearest_integer(size, -2 * LOG2_E * by_width(x, 0.97, 0.99))
    r = fma(minus_n, high / 2, size)
    square = r * r
    cube, series = r * square, polynomial(square, TANH[x.dtype])
    # t = r + rest. In float32 the low word of log(2) is too small to matter.
    rest = cube * series if x.dtype is float32 else fma(cube, series, minus_n * (low / 2))

    # Dividing only for the distance from a rough guess shrinks the rounding errors of the quotient.
    u = power_of_two(field, x.dtype)
    below, above = 1 - u, 1 + u
    guess = below * below
    offset, slope = fma(-guess, above, below), fma(-guess, below, above)
    distance = fma(slope, r, fma(slope, rest, offset)) / fma(below, r + rest, above)
    return flip_sign(guess + distance, sign_bit(x))


def asinh(x: Scalar) -> Scalar:
    size = abs(x)
    root = fma(x, x, 1).unary("sqrt")
    usual = _log_with_root(*ordered_sum(root, size), root, fma(x, x, fma(-root, root, 1)))
    return _odd(x, rarely(~(size < _HUGE), _log_of_twice, [size], usual))


def acosh(x: Scalar) -> Scalar:
    root = fma(x, x, -1).unary("sqrt")
    square, square_low = exact_product(x, x)
    usual = _log_with_root(*ordered_sum(x, root), root, fma(-root, root, square - 1) + square_low)
    return rarely(~((x >= 1) & (x < _HUGE)), lambda x: select(x < 1, math.nan, _log_of_twice(x)), [x], usual)


def _log_with_root(high: Scalar, low: Scalar, root: Scalar, residual: Scalar) -> Scalar:
    """log(high + low), where the sum holds a rounded `root` whose square is too small by `residual`."""
    return log_of_sum(high, fma(residual, rough_reciprocal(root + root), low))


def _log_of_twice(x: Scalar) -> Scalar:
    return log(x) + LOG_2


def atanh(x: Scalar) -> Scalar:
    """Half the logarithm of (1 + x) / (1 - x), in double words."""
    size, one = abs(x), x.like(1)
    ratio = DoubleWord(*ordered_sum(one, size)).over(DoubleWord(*ordered_sum(one, -size)))
    return _odd(x, select(size < 1, 0.5 * log_of_sum(*ratio), select(size.eq(1), x.like(math.inf), math.nan)))


def _odd(x: Scalar, of_size: Scalar) -> Scalar:
    """An odd function with slope 1 at 0, from its value at |x|."""
    return select(abs(x) < by_width(x, 2.0**-12, 2.0**-27), x, flip_sign(of_size, sign_bit(x)))

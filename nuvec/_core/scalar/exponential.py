"""Recipes for exp, exp2, expm1, sigmoid, power and cbrt."""

from __future__ import annotations

import math

from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import EXP, EXP2, EXPM1, LN2
from nuvec._core.scalar.constants import LOG_2
from nuvec._core.scalar.float_tools import (
    FORMATS,
    at_least,
    at_most,
    bits_of,
    by_width,
    exact_product,
    flip_sign,
    ordered_sum,
    polynomial,
    power_of_two,
    sign_bit,
)
from nuvec._core.scalar.logarithm import double_word_log, log2

LOG2_E = 1 / LOG_2


def exp(x: Scalar) -> Scalar:
    return scale_over_full_range(x, *exp_factors(x))


def exp2(x: Scalar) -> Scalar:
    n, field = nearest_integer(x, 1)
    r = x - n
    return scale_over_full_range(x * LOG_2, fma(polynomial(r, EXP2[x.dtype]), r, 1), field)


def sigmoid(x: Scalar) -> Scalar:
    decayed = exp(-abs(x))
    above = select(x < 0, decayed, 1)
    quotient = above / (1 + decayed)
    # The residual undoes the roundings of the sum and the quotient; a rough reciprocal is enough to apply it.
    return fma(fma(-quotient, decayed, above - quotient), fma(decayed, -0.5, 1), quotient)


def exp_factors(x: Scalar) -> tuple[Scalar, Scalar]:
    """A float near 1 and an exponent field for `power_of_two`, whose product is exp(x)."""
    high, low = LN2[x.dtype]
    n, field = nearest_integer(x, LOG2_E)
    r = fma(n, -low, fma(n, -high, x))
    return fma(fma(polynomial(r, EXP[x.dtype]), r, 1), r, 1), field


def nearest_integer(x: Scalar, factor: float) -> tuple[Scalar, Scalar]:
    """The integer n nearest to `x * factor` as a float, and the exponent field of 2^n."""
    form = FORMATS[x.dtype]
    shifted = fma(x, factor, form.rounder + form.bias)
    return shifted - (form.rounder + form.bias), bits_of(shifted)


def scale_over_full_range(x: Scalar, near_one: Scalar, field: Scalar) -> Scalar:
    """Multiply the factors of exp(x). Masked logits such as -inf stay on the fast path."""
    vanishes = x < by_width(x, -104, -746)
    usual = select(vanishes, 0, near_one * power_of_two(field, x.dtype))
    return rarely(~vanishes & (abs(x) > by_width(x, 87, 708)), _scale_in_two_steps, [x, near_one, field], usual)


def _scale_in_two_steps(x: Scalar, near_one: Scalar, field: Scalar) -> Scalar:
    """For results that are subnormal or near overflow, where 2^n itself is no normal float."""
    negative = x < 0
    first = power_of_two(field + select(negative, field.like(64), -64), x.dtype)
    scaled = near_one * first * select(negative, x.like(2.0**-64), 2.0**64)
    return select(x > by_width(x, 89, 710), math.inf, scaled)


def expm1(x: Scalar) -> Scalar:
    high, low = LN2[x.dtype]
    clamped = at_least(at_most(x, by_width(x, 89, 710)), -40)
    n, field = nearest_integer(clamped, LOG2_E)
    r_high = fma(n, -high, clamped)
    r_low = n * -low
    r = r_high + r_low
    rest = fma(r * r, polynomial(r, EXPM1[x.dtype]), r_low)

    # Half of (2^n - 1) + 2^n (r_high + rest), because 2^n may overflow where the result does not.
    scale = power_of_two(field - 1, x.dtype)
    base = scale - 0.5
    head = fma(scale, r_high, base)
    half = head + fma(scale, rest, fma(scale, r_high, base - head))
    return select(abs(x) < 2.0**-60, x, half + half)


def power(x: Scalar, y: Scalar) -> Scalar:
    """exp(y log|x|) in double words. The error before the last rounding is small, so exact powers come out exact."""
    ln2_high, ln2_low = LN2[x.dtype]
    log_high, log_low = double_word_log(abs(x))
    product, product_low = exact_product(y, log_high)

    n, field = nearest_integer(product, LOG2_E)
    r_high, r_low = fma(n, -ln2_high, product), fma(n, -ln2_low, fma(y, log_low, product_low))
    r = r_high + r_low
    head, error = ordered_sum(x.like(1), r_high)
    near_one = head + fma(r * r, polynomial(r, EXPM1[x.dtype]), error + r_low)

    magnitude = scale_over_full_range(product, near_one, field)
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return rarely(~ordinary, _special_power, [x, y, magnitude], magnitude)


def cbrt(x: Scalar) -> Scalar:
    """One Newton step from exp2(log2|x| / 3), on a residual that cannot overflow."""
    size = abs(x)
    guess = exp2(log2(size) * (1 / 3))
    quotient = size / guess
    step = (fma(-guess, guess, quotient) + fma(-quotient, guess, size) / guess) / (3 * guess)
    return select((size > 0) & (size < math.inf), flip_sign(guess + step, sign_bit(x)), x)


def _special_power(x: Scalar, y: Scalar, magnitude: Scalar) -> Scalar:
    """C99's rules for negative bases, zeros, infinities and NaN."""
    size, half = abs(x), y * 0.5
    at_limit = size.eq(0) | size.eq(math.inf) | abs(y).eq(math.inf)
    limit = select(size.eq(1), 1, select((size < 1) ^ (y < 0), x.like(0), math.inf))
    integer = y.unary("trunc").eq(y)
    result = select(at_limit, limit, select(integer, magnitude, math.nan))
    result = select(integer & half.unary("trunc").ne(half), flip_sign(result, sign_bit(x)), result)
    return select(y.eq(0) | x.eq(1), 1, select(x.ne(x) | y.ne(y), math.nan, result))

"""Recipes for exp of x + iy and its kin. Each maps the two parts to two parts, with C99's special values."""

from __future__ import annotations

import math
from typing import TypeAlias

from nuvec._core.scalar import exponential, hyperbolic, trigonometric
from nuvec._core.scalar.code import Scalar, fma, select
from nuvec._core.scalar.constants import LOG_2
from nuvec._core.scalar.float_tools import FORMATS, at_least, at_most, by_width, flip_sign, power_of_two, sign_bit

Parts: TypeAlias = tuple[Scalar, Scalar]


def exp(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_exp(cosine, x), select(y.eq(0), y, _times_exp(select(x.eq(-math.inf) & sine.ne(sine), 0, sine), x))


def exp2(x: Scalar, y: Scalar) -> Parts:
    return exp(x * LOG_2, y * LOG_2)


def expm1(x: Scalar, y: Scalar) -> Parts:
    (cosine, sine), (real, imag) = _direction(x, y), exp(x, y)
    cosine_less_one = select(cosine > 0, 0 - sine * sine / (1 + cosine), cosine - 1)
    return select(abs(x) < 1, fma(exponential.expm1(x), cosine, cosine_less_one), real - 1), imag


def sinh(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_sinh(cosine, x), _times_cosh(sine, x)


def cosh(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_cosh(cosine, x), _times_sinh(sine, x)


def tanh(x: Scalar, y: Scalar) -> Parts:
    """Kahan's form, in which nothing cancels near the poles."""
    t, s = trigonometric.tan(y), hyperbolic.sinh(x)
    secant_squared = fma(t, t, 1)
    below = fma(secant_squared * s, s, 1)
    is_flat = abs(x) > by_width(x, 10, 20)
    real = select(is_flat, flip_sign(x.like(1), sign_bit(x)), secant_squared * s * hyperbolic.cosh(x) / below)
    imag = select(is_flat, _times_exp(4 * t / secant_squared, -2 * abs(x)), t / below)
    is_infinite = abs(x).eq(math.inf)
    real = select(x.eq(0), x, select(t.ne(t) & ~is_infinite, t, real))
    return real, select(y.eq(0) | is_infinite, flip_sign(y.like(0), sign_bit(y)), imag)


def sin(x: Scalar, y: Scalar) -> Parts:
    imag, real = sinh(y, x)
    return real, imag


def cos(x: Scalar, y: Scalar) -> Parts:
    return cosh(-y, x)


def tan(x: Scalar, y: Scalar) -> Parts:
    imag, real = tanh(y, x)
    return real, imag


def _direction(x: Scalar, y: Scalar) -> Parts:
    """cos(y) and sin(y). An infinite x decides the size of the real part even where y has no direction."""
    cosine = trigonometric.cos(y)
    return select(cosine.ne(cosine) & abs(x).eq(math.inf), 1, cosine), trigonometric.sin(y)


def _times_exp(factor: Scalar, x: Scalar, constant: float = 1) -> Scalar:
    """`constant factor exp(x)`, which is finite if it can be: the power of two is applied in thirds."""
    form, limit = FORMATS[x.dtype], by_width(x, 250, 2000)
    clamped = at_least(at_most(x, limit), -limit)
    near_one, field = exponential.exp_factors(clamped)
    _, third_field = exponential.nearest_integer(clamped, exponential.LOG2_E / 3)
    third = power_of_two(third_field, x.dtype)
    rest = power_of_two(field - (third_field - form.bias) * 2, x.dtype)
    return factor * third * third * (near_one * constant * rest)


def _times_cosh(factor: Scalar, x: Scalar) -> Scalar:
    return select(
        factor.eq(0), factor, select(abs(x) > 30, _times_exp(factor, abs(x), 0.5), factor * hyperbolic.cosh(x))
    )


def _times_sinh(factor: Scalar, x: Scalar) -> Scalar:
    signed = flip_sign(factor, sign_bit(x))
    product = select(abs(x) > 30, _times_exp(signed, abs(x), 0.5), factor * hyperbolic.sinh(x))
    return select(factor.eq(0), signed, select(x.eq(0) & factor.ne(factor), x, product))

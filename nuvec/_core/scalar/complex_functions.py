"""Recipes for functions of x + iy. Each maps the two parts to two parts, with C99's special values.

On a branch cut, the sign of a zero picks the side.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TypeAlias

from nuvec._core.base.dtypes import float64, float_info
from nuvec._core.scalar import exp_log, trigonometric
from nuvec._core.scalar.arithmetic import copy_sign, hypot
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.float_tools import (
    FORMATS,
    LOG_2,
    LOG_10,
    DoubleWord,
    at_least,
    at_most,
    bits_of,
    by_size,
    by_width,
    exact_product,
    exact_sum,
    flip_sign,
    power_of_two,
    sign_bit,
    squaring_scale,
)
from nuvec._core.scalar.trigonometric import atan2


def quotient(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> tuple[Scalar, Scalar]:
    """The parts of (a + ib) / (c + id). Dividing by zero divides each part by zero."""
    info = float_info(a.dtype)
    huge, tiny, boost = float(info.max) / 2, float(info.tiny / info.eps), 1 / float(info.eps) ** 2
    is_flat = abs(c) >= abs(d)
    # Where it is not, both numbers are turned by a quarter, so that the ratio is at most 1.
    a, b, c, d = select(is_flat, a, b), select(is_flat, b, -a), select(is_flat, c, d), select(is_flat, d, -c)
    # Scaling both keeps the sums below from overflowing, and from losing bits among the subnormals.
    size = select(abs(a) > abs(b), abs(a), abs(b))
    is_small = (abs(c) < tiny) | (size < tiny)
    has_room = (abs(c) < huge / boost) & (size < huge / boost)
    factor = select((abs(c) > huge) | (size > huge), 0.5, select(is_small & has_room, boost, a.like(1)))
    ratio = select(c.eq(0), 0, d / c)
    a, b = a * factor, b * factor
    divisor = select(c.eq(0), abs(d), c * factor + d * factor * ratio)
    return select(c.eq(0), a, a + b * ratio) / divisor, select(c.eq(0), b, b - a * ratio) / divisor


Parts: TypeAlias = tuple[Scalar, Scalar]


def exp(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_exp(cosine, x), select(y.eq(0), y, _times_exp(select(x.eq(-math.inf) & sine.ne(sine), 0, sine), x))


def exp2(x: Scalar, y: Scalar) -> Parts:
    return exp(x * LOG_2, y * LOG_2)


def expm1(x: Scalar, y: Scalar) -> Parts:
    (cosine, sine), (real, imag) = _direction(x, y), exp(x, y)
    cosine_less_one = select(cosine > 0, 0 - sine * sine / (1 + cosine), cosine - 1)
    return select(abs(x) < 1, fma(exp_log.expm1(x), cosine, cosine_less_one), real - 1), imag


def sinh(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_sinh(cosine, x), _times_cosh(sine, x)


def cosh(x: Scalar, y: Scalar) -> Parts:
    cosine, sine = _direction(x, y)
    return _times_cosh(cosine, x), _times_sinh(sine, x)


def tanh(x: Scalar, y: Scalar) -> Parts:
    """Kahan's form, in which nothing cancels near the poles."""
    t, s = trigonometric.tan(y), trigonometric.sinh(x)
    secant_squared = fma(t, t, 1)
    below = fma(secant_squared * s, s, 1)
    is_flat = abs(x) > by_width(x, 10, 20)
    real = select(is_flat, flip_sign(x.like(1), sign_bit(x)), secant_squared * s * trigonometric.cosh(x) / below)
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
    near_one, field = exp_log.exp_factors(clamped)
    _, third_field = exp_log.nearest_integer(clamped, exp_log.LOG2_E / 3)
    third = power_of_two(third_field, x.dtype)
    rest = power_of_two(field - (third_field - form.bias) * 2, x.dtype)
    return factor * third * third * (near_one * constant * rest)


def _times_cosh(factor: Scalar, x: Scalar) -> Scalar:
    return select(
        factor.eq(0), factor, select(abs(x) > 30, _times_exp(factor, abs(x), 0.5), factor * trigonometric.cosh(x))
    )


def _times_sinh(factor: Scalar, x: Scalar) -> Scalar:
    signed = flip_sign(factor, sign_bit(x))
    product = select(abs(x) > 30, _times_exp(signed, abs(x), 0.5), factor * trigonometric.sinh(x))
    return select(factor.eq(0), signed, select(x.eq(0) & factor.ne(factor), x, product))


def _is_huge(x: Scalar, y: Scalar) -> Scalar:
    """Whether 1 is nothing beside z. Otherwise z can be squared."""
    limit = by_width(x, 2.0**30, 2.0**60)
    return (abs(x) > limit) | (abs(y) > limit)


def sqrt(x: Scalar, y: Scalar) -> Parts:
    scale = squaring_scale(by_size(x, y)[0])
    large = ((abs(x) * scale + hypot(x * scale, y * scale)) * 0.5).unary("sqrt") / scale.unary("sqrt")
    small = select(abs(y).eq(math.inf), math.inf, select(large.eq(0), 0, abs(y) / (large + large)))
    large = select(abs(y).eq(math.inf), math.inf, large)
    return select(x < 0, small, large), copy_sign(select(x < 0, large, small), y)


def log(x: Scalar, y: Scalar) -> Parts:
    return _log_modulus(x, x.like(0), y), atan2(y, x)


def log1p(x: Scalar, y: Scalar) -> Parts:
    total, error = exact_sum(x.like(1), x)
    return _log_modulus(total, error, y), atan2(y, total)


def _log_to_base(log_of_base: float, x: Scalar, y: Scalar) -> Parts:
    real, imag = log(x, y)
    return real / log_of_base, imag / log_of_base


log2, log10 = partial(_log_to_base, LOG_2), partial(_log_to_base, LOG_10)


def _log_modulus(x: Scalar, x_low: Scalar, y: Scalar) -> Scalar:
    """log |x + x_low + iy|. The squares are double words, which keeps the digits near the unit circle."""
    form, large = FORMATS[x.dtype], by_size(x, y)[0]
    scale = squaring_scale(large)
    real, imag = DoubleWord(x, x_low).scaled(scale), y * scale
    square = real.times(real).plus(DoubleWord(*exact_product(imag, imag)))
    exponent = ((bits_of(scale) >> form.fraction_bits) - form.bias).cast(x.dtype)
    usual = fma(exponent, -LOG_2, 0.5 * exp_log.log_of_sum(*square))
    return rarely(~(square.high > 0), lambda x, y: exp_log.log(hypot(x, y)), [x, y], usual)


def power(x: Scalar, y: Scalar, a: Scalar, b: Scalar) -> Parts:
    """exp((a + ib) log(x + iy)). That product magnifies the logarithm's error, so it is always formed in float64."""
    size, angle = log(x.cast(float64), y.cast(float64))
    wide_a, wide_b = a.cast(float64), b.cast(float64)
    phase = select(b.eq(0), 0, wide_b * size) + select(y.eq(0) & angle.eq(0), angle, wide_a * angle)
    real, imag = exp(fma(wide_a, size, -wide_b * angle), phase)
    is_one = a.eq(0) & b.eq(0)
    return select(is_one, 1, real.cast(x.dtype)), select(is_one, 0, imag.cast(x.dtype))


def asin(x: Scalar, y: Scalar) -> Parts:
    is_huge, (left, right), height = _roots_and_height(x, abs(y))
    across = select(is_huge, abs(y), fma(left[0], right[0], -left[1] * right[1]))
    return select(x.eq(0), x, atan2(x, across)), copy_sign(height, y)


def acos(x: Scalar, y: Scalar) -> Parts:
    is_huge, (left, right), height = _roots_and_height(x, abs(y))
    angle = atan2(select(is_huge, abs(y), left[0]), select(is_huge, x, right[0]))
    return select(x.eq(0), math.pi / 2, select(is_huge, angle, angle + angle)), copy_sign(height, -y)


def _roots_and_height(x: Scalar, y: Scalar) -> tuple[Scalar, tuple[Parts, Parts], Scalar]:
    """Kahan's way, above the real axis: whether z is huge, sqrt(1 - z) and sqrt(1 + z), and asin's imaginary part."""
    is_huge = _is_huge(x, y)
    left, right = sqrt(1 - x, -y), sqrt(1 + x, y)
    usual = trigonometric.asinh(left[0] * right[1] - left[1] * right[0])
    height = rarely(is_huge, lambda x, y: _log_modulus(x, x.like(0), y) + LOG_2, [x, y], usual)
    return is_huge, (left, right), height


def asinh(x: Scalar, y: Scalar) -> Parts:
    imag, real = asin(y, x)
    return real, imag


def acosh(x: Scalar, y: Scalar) -> Parts:
    angle, height = acos(x, y)
    return abs(height), copy_sign(angle, y)


def atanh(x: Scalar, y: Scalar) -> Parts:
    size = abs(x)
    gap, is_huge = 1 - size, _is_huge(x, y)
    real = 0.25 * exp_log.log1p(4 * size / fma(gap, gap, y * y))
    real = rarely(is_huge | (gap.eq(0) & (abs(y) < 2.0**-30)), _atanh_real_at_extremes, [size, y], real)
    imag = 0.5 * atan2(y + y, fma(-y, y, fma(-x, x, 1)))
    return copy_sign(select(x.eq(0), x, real), x), select(is_huge & y.eq(y), copy_sign(y.like(math.pi / 2), y), imag)


def _atanh_real_at_extremes(size: Scalar, y: Scalar) -> Scalar:
    """Far from 0 it is that of 1/z, and next to 1 a logarithm of the distance. Squares would leave the range."""
    half = hypot(size * 0.5, y * 0.5)
    far = select(half.eq(math.inf), 0, size * 0.25 / half / half)
    return select(half < 1, 0.5 * (LOG_2 - exp_log.log(abs(y))), far)


def atan(x: Scalar, y: Scalar) -> Parts:
    imag, real = atanh(y, x)
    return real, imag

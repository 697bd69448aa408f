"""Recipes for the functions of x + iy that have branch cuts. On a cut, the sign of a zero picks the side."""

from __future__ import annotations

import math
from functools import partial

from nuvec._core.base.dtypes import float64
from nuvec._core.scalar import hyperbolic, logarithm
from nuvec._core.scalar.algebraic import hypot
from nuvec._core.scalar.arithmetic import copy_sign
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.complex_exponential import Parts, exp
from nuvec._core.scalar.constants import LOG_2, LOG_10
from nuvec._core.scalar.double_words import DoubleWord
from nuvec._core.scalar.float_tools import FORMATS, bits_of, by_size, by_width, exact_product, exact_sum, squaring_scale
from nuvec._core.scalar.inverse_trigonometric import atan2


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
    usual = fma(exponent, -LOG_2, 0.5 * logarithm.log_of_sum(*square))
    return rarely(~(square.high > 0), lambda x, y: logarithm.log(hypot(x, y)), [x, y], usual)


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
    usual = hyperbolic.asinh(left[0] * right[1] - left[1] * right[0])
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
    real = 0.25 * logarithm.log1p(4 * size / fma(gap, gap, y * y))
    real = rarely(is_huge | (gap.eq(0) & (abs(y) < 2.0**-30)), _atanh_real_at_extremes, [size, y], real)
    imag = 0.5 * atan2(y + y, fma(-y, y, fma(-x, x, 1)))
    return copy_sign(select(x.eq(0), x, real), x), select(is_huge & y.eq(y), copy_sign(y.like(math.pi / 2), y), imag)


def _atanh_real_at_extremes(size: Scalar, y: Scalar) -> Scalar:
    """Far from 0 it is that of 1/z, and next to 1 a logarithm of the distance. Squares would leave the range."""
    half = hypot(size * 0.5, y * 0.5)
    far = select(half.eq(math.inf), 0, size * 0.25 / half / half)
    return select(half < 1, 0.5 * (LOG_2 - logarithm.log(abs(y))), far)


def atan(x: Scalar, y: Scalar) -> Parts:
    imag, real = atanh(y, x)
    return real, imag

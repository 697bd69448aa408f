"""Recipes for asin, acos, atan and atan2. Each is a number of quarter turns and an odd series of a reduced argument."""

from __future__ import annotations

import math

from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import ASIN, ATAN, HALF_PI
from nuvec._core.scalar.float_tools import bits_of, by_size, flip_sign, polynomial, sign_bit


def asin(x: Scalar) -> Scalar:
    is_outer, t, factor = _arcsine_series(abs(x))
    return flip_sign(_angle(select(is_outer, x.like(1), 0), select(is_outer, -t, t), factor), sign_bit(x))


def acos(x: Scalar) -> Scalar:
    is_outer, t, factor = _arcsine_series(abs(x))
    quarter_turns = select(is_outer, select(x < 0, x.like(2), 0), 1)
    return _angle(quarter_turns, flip_sign(select(is_outer, t, -t), sign_bit(x)), factor)


def _arcsine_series(size: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`t (1 + factor)` is asin(size) up to 1/2, and beyond it acos(size) = 2 asin(sqrt((1 - size) / 2))."""
    is_outer = size > 0.5
    square = select(is_outer, fma(size, -0.5, 0.5), size * size)
    t = select(is_outer, fma(size, -2, 2).unary("sqrt"), size)
    return is_outer, t, square * polynomial(square, ASIN[size.dtype])


def atan(x: Scalar) -> Scalar:
    size = abs(x)
    is_steep = size > 1
    return flip_sign(_arctangent(select(is_steep, x.like(1), 0), select(is_steep, -1 / size, size)), sign_bit(x))


def atan2(y: Scalar, x: Scalar) -> Scalar:
    large, small = by_size(x, y)
    ratio = small / large
    ratio = rarely(ratio.ne(ratio), _undefined_ratio, [small, large], ratio)
    is_steep, is_left = abs(x) < abs(y), bits_of(x) < 0
    quarter_turns = select(is_steep, 1, select(is_left, x.like(2), 0))
    return flip_sign(_arctangent(quarter_turns, select(is_steep ^ is_left, -ratio, ratio)), sign_bit(y))


def _undefined_ratio(small: Scalar, large: Scalar) -> Scalar:
    """Two zeros lie on the axis, and two infinities on the diagonal."""
    return select(small.eq(large), select(large.eq(0), large, 1), math.nan)


def _arctangent(quarter_turns: Scalar, t: Scalar) -> Scalar:
    square = t * t
    factor = square * polynomial(square, ATAN[t.dtype])
    return _angle(quarter_turns, t, select(square.eq(1), math.pi / 4 - 1, factor))  # diagonals round to nearest


def _angle(quarter_turns: Scalar, t: Scalar, factor: Scalar) -> Scalar:
    """`quarter_turns pi/2 + t (1 + factor)`."""
    high, low, _ = HALF_PI[t.dtype]
    head = fma(quarter_turns, high, t)
    return head + fma(t, factor, fma(quarter_turns, low, fma(quarter_turns, high, -head) + t))

"""Recipes for hypot, the power 1/2 and fmod."""

from __future__ import annotations

import math

from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.float_tools import FORMATS, by_size, by_width, flip_sign, sign_bit, squaring_scale


def hypot(x: Scalar, y: Scalar) -> Scalar:
    large, small = by_size(x, y)
    square = fma(large, large, small * small)
    in_range = (square > 2.0 ** by_width(x, -100, -960)) & (square < math.inf)
    return rarely(~in_range, _scaled_hypot, [large, small], square.unary("sqrt"))


def _scaled_hypot(large: Scalar, small: Scalar) -> Scalar:
    scale = squaring_scale(large)
    a, b = large * scale, small * scale
    return select(large.eq(math.inf) | small.eq(math.inf), math.inf, fma(a, a, b * b).unary("sqrt") / scale)


def half_power(x: Scalar) -> Scalar:
    """The square root, but for the rule that a power of -0.0 or -inf is negative only if it is odd."""
    return select(x.eq(-math.inf), math.inf, abs(x.unary("sqrt")))


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """C's fmod. The `rem` instruction takes one element at a time, so it is left the huge quotients."""
    size, step = abs(a), abs(b)
    quotient = (size / step).unary("trunc")  # right, or one too many
    rest = fma(-quotient, step, size)
    usual = flip_sign(select(rest < 0, rest + step, rest), sign_bit(a))
    is_exact = (quotient < 2.0 ** FORMATS[a.dtype].fraction_bits) & (step < math.inf)
    return rarely(~is_exact, Scalar.rem, [a, b], usual)

"""Recipes for sin, cos and tan, for sinh, cosh and tanh, and for their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from nuvec._core.base.dtypes import float32, float64
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import ASIN, ATAN, COS, EXPM1, HALF_PI, LN2, SIN, TAN, TANH, TWO_OVER_PI_DIGITS
from nuvec._core.scalar.exp_log import LOG2_E, log, log_of_sum, nearest_integer
from nuvec._core.scalar.float_tools import (
    FORMATS,
    LOG_2,
    DoubleWord,
    at_most,
    bits_of,
    by_size,
    by_width,
    exact_product,
    flip_sign,
    ordered_sum,
    polynomial,
    power_of_two,
    rough_reciprocal,
    sign_bit,
)

# From this power of two on, three floats of pi/2 are too few.
_HUGE_EXPONENT = {float32: 17, float64: 40}
_WINDOW_WORDS = 3


def sin(x: Scalar) -> Scalar:
    return flip_sign(_after_reduction(_sine_in_quadrant, abs(x)), sign_bit(x))


def cos(x: Scalar) -> Scalar:
    return _after_reduction(partial(_sine_in_quadrant, quarter_turns=1), abs(x))


def tan(x: Scalar) -> Scalar:
    return flip_sign(_after_reduction(_tangent_in_quadrant, abs(x)), sign_bit(x))


def sin_of_half_turns(x: Scalar) -> Scalar:
    """sin(pi x), for a small x."""
    return _sine_in_quadrant(*_reduce(x * math.pi))


def tan_of_half_turns(x: Scalar) -> Scalar:
    """tan(pi x), for a small x. At a pole it is merely huge."""
    return _tangent_in_quadrant(*_reduce(x * math.pi))


def _after_reduction(in_quadrant: Callable[[Scalar, Scalar, Scalar], Scalar], size: Scalar) -> Scalar:
    """A function of the quadrant and the rest of an angle that is not negative."""

    def of_huge(size: Scalar) -> Scalar:
        return select(size < math.inf, in_quadrant(*_reduce_huge(size)), math.nan)

    usual = in_quadrant(*_reduce(size))
    return rarely(size >= 2.0 ** _HUGE_EXPONENT[size.dtype], of_huge, [size], usual)


def _sine_in_quadrant(quadrant: Scalar, r: Scalar, r_low: Scalar, quarter_turns: int = 0) -> Scalar:
    square = r * r
    sine = r + fma(r * square, polynomial(square, SIN[r.dtype]), r_low)
    cosine = 1 + fma(square, polynomial(square, COS[r.dtype]), -r * r_low)
    if quarter_turns:
        quadrant += quarter_turns
    return flip_sign(select((quadrant & 1).eq(0), sine, cosine), (quadrant & 2) << FORMATS[r.dtype].bits - 2)


def _tangent_in_quadrant(quadrant: Scalar, r: Scalar, r_low: Scalar) -> Scalar:
    square = r * r
    t, t_low = ordered_sum(r, fma(r * square, polynomial(square, TAN[r.dtype]), fma(r_low, square, r_low)))
    inverse = -1 / t
    return select((quadrant & 1).eq(0), t, fma(inverse, fma(inverse, t_low, fma(inverse, t, 1)), inverse))


def _reduce(size: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Cody and Waite's reduction: an integer that ends in the bits of n, and size - n pi/2 as two floats."""
    first, second, third = HALF_PI[size.dtype]
    rounder = FORMATS[size.dtype].rounder
    shifted = fma(size, 2 / math.pi, rounder)
    n = shifted - rounder
    step, step_low = exact_product(n, -second)
    r, error = ordered_sum(fma(n, -first, size), step)
    return bits_of(shifted), r, error + fma(n, -third, step_low)


def _reduce_huge(size: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Payne and Hanek's reduction: size 2/pi modulo 4 in fixed point, on limbs of half a word."""
    form = FORMATS[size.dtype]
    width = form.bits // 2
    mask, leading_one = (1 << width) - 1, 1 << form.fraction_bits
    mantissa = size.bitcast(form.unsigned) & (leading_one - 1) | leading_one
    window = [limb for word in reversed(_window_of_two_over_pi(size)) for limb in (word & mask, word >> width)]

    limbs = [mantissa.like(0)] * len(window)  # least significant first
    for start, factor in enumerate((mantissa & mask, mantissa >> width)):
        carry = mantissa.like(0)
        for position in range(start, len(window)):
            total = factor * window[position - start] + limbs[position] + carry
            limbs[position], carry = total & mask, total >> width

    point = width - 2
    top = limbs[-1].bitcast(form.signed)
    quadrant = (top + (1 << point - 1)) >> point
    turns, turns_low = (top - (quadrant << point)).cast(size.dtype) * 2.0**-point, size.like(0)
    for place in (1, 2, 3):
        piece = limbs[-1 - place].bitcast(form.signed).cast(size.dtype) * 2.0 ** -(point + place * width)
        turns, error = ordered_sum(turns, piece)
        turns_low += error

    first, second, _ = HALF_PI[size.dtype]
    r, error = exact_product(turns, first)
    return quadrant, *ordered_sum(r, fma(turns, second, fma(turns_low, first, error)))


def _window_of_two_over_pi(size: Scalar) -> list[Scalar]:
    """The words of 2/pi, most significant first, after the bits that only add whole turns to `size`."""
    form, smallest = FORMATS[size.dtype], _HUGE_EXPONENT[size.dtype]
    offset = (size.bitcast(form.unsigned) >> form.fraction_bits) - (form.bias + smallest)
    # The window of the smallest huge size starts before the point.
    digits = "0" * (form.fraction_bits - smallest + 2) + f"{int(TWO_OVER_PI_DIGITS, 16):b}"
    starts = range(0, form.bias + 1 + _WINDOW_WORDS * form.bits, form.bits)
    words = [offset.like(int(digits[start : start + form.bits], 2)) for start in starts]

    # A barrel shifter: each bit of the offset halves the number of places where the window may start.
    step = (form.bias + 1) // form.bits // 2
    while step:
        skips = (offset & step * form.bits).ne(0)
        words = [select(skips, words[k + step], words[k]) for k in range(step + _WINDOW_WORDS)]
        step //= 2
    shift = offset & form.bits - 1
    return [words[k] << shift | words[k + 1] >> 1 >> (shift ^ form.bits - 1) for k in range(_WINDOW_WORDS)]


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

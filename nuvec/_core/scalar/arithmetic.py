"""Recipes for the arithmetic that hardware leaves undefined at its edges. Results are the array API's, else NumPy's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import cast

from nuvec._core.base.dtypes import DType, bool_, canonical, extremes, from_bits, is_float, is_integer
from nuvec._core.scalar.code import Instr, S, Scalar, fma, function_of, rarely, select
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


_USUAL_EXPONENT_BITS = 6  # any higher power of 2 overflows every integer


def maximum(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype is bool_:
        return a | b
    larger = select(a > b, a, b)
    return select(a.ne(a), a, larger) if is_float(a.dtype) else larger


def minimum(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype is bool_:
        return a & b
    smaller = select(a < b, a, b)
    return select(a.ne(a), a, smaller) if is_float(a.dtype) else smaller


def absolute(x: Scalar) -> Scalar:
    return abs(x) if is_float(x.dtype) else select(x < 0, -x, x)


def sign(x: Scalar) -> Scalar:
    positive = select(x > 0, x.like(1), select(x.eq(0), x.like(0), x))
    return positive if x.dtype.kind == "u" else select(x < 0, -1, positive)


def marked_product(partial: Scalar, slope: Scalar, stored_as: str) -> Scalar:
    """`partial * slope`, but zero where `partial` is -0.0.

    With the name of a dtype, that zero is -0.0, and no other result is, even once it is rounded to that dtype.
    """
    word = canonical(f"i{partial.dtype.itemsize}")
    is_structural, product = partial.bitcast(word).eq(extremes(word)[0]), partial * slope
    if not stored_as:
        return select(is_structural, 0, product)
    if stored_as == partial.dtype.name:
        return select(is_structural, -0.0, product + 0.0)
    underflows = abs(product) <= float(from_bits(1, canonical(stored_as))) / 2
    return select(is_structural, -0.0, select(underflows, 0, product))


def copy_sign(magnitude: Scalar, signed: Scalar) -> Scalar:
    is_negative = signed.bitcast(canonical(f"i{signed.dtype.itemsize}")) < 0
    return select(is_negative, -abs(magnitude), abs(magnitude))


def _safe_divisor(b: Scalar) -> Scalar:
    """Dividing by 0, or the smallest integer by -1, would trap."""
    return select(b.eq(0) | b.eq(-1) if b.dtype.kind == "i" else b.eq(0), 1, b)


def _rest(a: Scalar, divisor: Scalar) -> Scalar:
    """By the quotient, so that one division serves both."""
    return a - a.quot(divisor) * divisor


def _rounds_the_wrong_way(rest: Scalar, b: Scalar) -> Scalar:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a.dtype):
        rest = fmod(a, b)
        quotient = (a - rest) / b
        quotient = select(_rounds_the_wrong_way(rest, b), quotient - 1, quotient)
        floored = quotient.unary("floor")
        floored = select(quotient - floored > 0.5, floored + 1, floored)
        at_limit = b.eq(0) | abs(a).eq(math.inf) | abs(b).eq(math.inf)
        return select(at_limit, a / b, select(quotient.eq(0), copy_sign(quotient, a / b), floored))
    divisor = _safe_divisor(b)
    quotient = a.quot(divisor)
    if a.dtype.kind == "i":
        quotient = select(b.eq(-1), -a, select(_rounds_the_wrong_way(_rest(a, divisor), b), quotient - 1, quotient))
    return select(b.eq(0), 0, quotient)


def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b) if is_float(a.dtype) else _rest(a, _safe_divisor(b))
    floored = select(_rounds_the_wrong_way(rest, b), rest + b, rest)
    return select(rest.eq(0), copy_sign(rest, b), floored) if is_float(a.dtype) else floored


def integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Wraps like repeated multiplication. A negative exponent gives the true result, truncated."""
    usual = select((exponent < 0) & absolute(base).ne(1), 0, _by_squaring(base, exponent, _USUAL_EXPONENT_BITS))
    any_power = partial(_by_squaring, bits=8 * base.dtype.itemsize)
    return rarely(exponent >= 1 << _USUAL_EXPONENT_BITS, any_power, [base, exponent], usual)


def _by_squaring(base: Scalar, exponent: Scalar, bits: int) -> Scalar:
    result, square = base.like(1), base
    for bit in range(bits):
        result = select(((exponent >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return result


def _shift(shift: Callable[[Scalar, Scalar], Scalar], x: Scalar, count: Scalar, beyond: Scalar) -> Scalar:
    fits = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return select(fits, shift(x, select(fits, count, 0)), beyond)


def shift_left(x: Scalar, count: Scalar) -> Scalar:
    return _shift(Scalar.__lshift__, x, count, x.like(0))


def shift_right(x: Scalar, count: Scalar) -> Scalar:
    return _shift(Scalar.__rshift__, x, count, x >> (8 * x.dtype.itemsize - 1) if x.dtype.kind == "i" else x.like(0))


def convert(x: Scalar, dtype: DType) -> Scalar:
    """From float to integer this saturates, and NaN gives 0."""
    if dtype is bool_:
        return x.ne(0)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.cast(dtype)
    lowest, highest = extremes(dtype)
    too_high, too_low = x >= float(highest + 1), x <= float(lowest)
    inside = select(too_high | too_low | x.ne(x), 0, x).cast(dtype)
    return select(too_high, highest, select(too_low, lowest, inside))


def combine(kind: str, a: S, b: S) -> S:
    """One step of a reduction, a scan or a scatter."""
    return cast(S, _COMBINERS[kind](a, b))


@cache
def combine_code(kind: str, dtype: DType) -> tuple[Instr, ...]:
    return function_of(partial(combine, kind), [dtype] * 2)


def neutral(kind: str, dtype: DType) -> float:
    """The value that `combine` ignores. For a sum that is -0.0, since 0.0 would change a -0.0."""
    lowest, highest = extremes(dtype)
    return {"sum": -0.0 if is_float(dtype) else 0, "prod": 1, "max": lowest, "min": highest}[kind]  # type: ignore[no-any-return]


_COMBINERS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": lambda a, b: a | b if a.dtype is bool_ else a + b,
    "prod": lambda a, b: a & b if a.dtype is bool_ else a * b,
    "max": maximum,
    "min": minimum,
    "set": lambda a, b: b,
}

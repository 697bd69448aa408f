"""What the transcendental recipes share: constants, the layout of floats, polynomials, and extended precision."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from nuvec._core.base.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from nuvec._core.scalar.code import Operand, Scalar, fma, select

LOG_2 = 0.6931471805599453
LOG_10 = 2.302585092994046
LOG_PI = 1.1447298858494002
LOG_2PI = 1.8378770664093456


class Format(NamedTuple):
    bits: int
    fraction_bits: int
    bias: int
    signed: DType
    unsigned: DType

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to an integer, which then sits in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {float32: Format(32, 23, 127, int32, uint32), float64: Format(64, 52, 1023, int64, uint64)}


def by_width(x: Scalar, single: float, double: float) -> float:
    return single if x.dtype is float32 else double


def bits_of(x: Scalar) -> Scalar:
    return x.bitcast(FORMATS[x.dtype].signed)


def sign_bit(x: Scalar) -> Scalar:
    return bits_of(x) & -(1 << FORMATS[x.dtype].bits - 1)


def flip_sign(x: Scalar, sign: Scalar) -> Scalar:
    """`x`, negated where the integer `sign` has its top bit set. Its other bits must be clear."""
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def at_most(x: Scalar, limit: float) -> Scalar:
    """NaN passes through."""
    return select(x > limit, limit, x)


def at_least(x: Scalar, limit: float) -> Scalar:
    """NaN passes through."""
    return select(x < limit, limit, x)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Constant term first. The high terms of a long one run as two chains, which shortens its latency."""
    if len(coefficients) > 12:
        low, high, square = coefficients[:3], coefficients[3:], x * x
        return _horner(x, low, fma(_chain(square, high[1::2]), x, _chain(square, high[::2])))
    return _chain(x, coefficients)


def _chain(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    return _horner(x, coefficients[:-1], x.like(coefficients[-1]))


def _horner(x: Scalar, coefficients: Sequence[float], total: Scalar) -> Scalar:
    for coefficient in reversed(coefficients):
        total = fma(total, x, coefficient)
    return total


def ordered_sum(large: Scalar, small: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum and its exact error. `large` must be a multiple of the last place of `small`."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Scalar, b: Operand) -> tuple[Scalar, Scalar]:
    """The rounded product and its exact error."""
    product = a * b
    return product, fma(a, b, -product)


def exact_sum(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum and its exact error, whichever operand is larger."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def power_of_two(field: Scalar, dtype: DType) -> Scalar:
    """The float whose biased exponent is in the low bits of `field`."""
    return (field << FORMATS[dtype].fraction_bits).bitcast(dtype)


def rough_reciprocal(x: Scalar) -> Scalar:
    """Within 13% of `1 / x` for a positive x, and closer the closer x is to a power of two."""
    form = FORMATS[x.dtype]
    return ((2 * form.bias << form.fraction_bits) - bits_of(x)).bitcast(x.dtype)


def squaring_scale(size: Scalar) -> Scalar:
    """An even power of two, times which `size` can be squared with neither overflow nor underflow."""
    limit, step = by_width(size, 2.0**50, 2.0**400), by_width(size, 2.0**96, 2.0**700)
    return select(size > limit, 1 / step, select(size < 1 / limit, step, size.like(1)))


def by_size(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The larger and the smaller magnitude. A NaN is in one of them."""
    swaps = abs(a) < abs(b)
    return select(swaps, abs(b), abs(a)), select(swaps, abs(a), abs(b))


class DoubleWord(NamedTuple):
    """`high + low`. The error of an operation is small beside its operands, not beside a result that cancels."""

    high: Scalar
    low: Scalar

    @classmethod
    def constant(cls, value: Fraction, like: Scalar) -> DoubleWord:
        high = float(like.dtype.type(float(value)))
        return cls(like.like(high), like.like(float(value - Fraction(high))))

    def plus(self, other: DoubleWord | Scalar | float) -> DoubleWord:
        high, low = other if isinstance(other, DoubleWord) else (self.high.like(other), None)
        total, error = exact_sum(self.high, high)
        return DoubleWord(*ordered_sum(total, error + (self.low if low is None else self.low + low)))

    def times(self, other: DoubleWord) -> DoubleWord:
        product, error = exact_product(self.high, other.high)
        return DoubleWord(product, fma(self.high, other.low, fma(self.low, other.high, error)))

    def over(self, other: DoubleWord) -> DoubleWord:
        reciprocal = 1 / other.high
        quotient = self.high * reciprocal
        rest = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return DoubleWord(quotient, rest * reciprocal)

    def scaled(self, power_of_two: Scalar) -> DoubleWord:
        return DoubleWord(self.high * power_of_two, self.low * power_of_two)

    def where(self, condition: Scalar, otherwise: DoubleWord) -> DoubleWord:
        return DoubleWord(select(condition, self.high, otherwise.high), select(condition, self.low, otherwise.low))

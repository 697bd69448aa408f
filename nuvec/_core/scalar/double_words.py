"""Numbers held as the sum of two floats, for the steps of a recipe that need about twice the precision."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from nuvec._core.scalar.code import Scalar, fma, select
from nuvec._core.scalar.float_tools import exact_product, exact_sum, ordered_sum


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

"""The recipe for logaddexp: larger + log1p(exp(smaller - larger)), with guard bits, since that sum may cancel."""

from __future__ import annotations

import math
from fractions import Fraction

from nuvec._core.base.dtypes import float32, float64
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import EXPM1, GUARDED_EXP2, GUARDED_LOG1P, LN2
from nuvec._core.scalar.double_words import DoubleWord
from nuvec._core.scalar.exponential import LOG2_E, exp, nearest_integer
from nuvec._core.scalar.float_tools import at_least, exact_product, exact_sum, ordered_sum, polynomial, power_of_two
from nuvec._core.scalar.logarithm import log1p, log_of_ratio

_TAYLOR_TERMS, _DOUBLE_WORD_TERMS = 22, 13  # for expm1 to 106 bits, within log(2)/2 of 0


def log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    swaps = a < b
    larger, smaller = select(swaps, b, a), select(swaps, a, b)
    if a.dtype is float32:
        return _for_single(larger.cast(float64), smaller.cast(float64)).cast(float32)
    return _for_double(larger, smaller)


def _plainly(larger: Scalar, smaller: Scalar) -> Scalar:
    """With no guard bits, but right for infinities and NaN."""
    return larger + log1p(exp(select(larger.eq(smaller), 0, smaller - larger)))


def _for_single(larger: Scalar, smaller: Scalar) -> Scalar:
    """To about 34 bits, and to 53 where that is too few."""
    gap = at_least(smaller - larger, -200)
    n, field = nearest_integer(gap, LOG2_E)
    u = polynomial(fma(gap, LOG2_E, -n), GUARDED_EXP2[float64]) * power_of_two(field, float64)
    result = fma(u, polynomial(u, GUARDED_LOG1P[float64]), larger)
    return rarely(~(abs(result) > u * 2.0**-8), _plainly, [larger, smaller], result)


def _for_double(larger: Scalar, smaller: Scalar) -> Scalar:
    """To about 58 bits, and to 100 where that is too few."""
    gap = DoubleWord(*exact_sum(smaller, -larger))
    term = _log1p_of_fraction(_exp(gap))
    total, error = exact_sum(larger, term.high)
    result = total + (error + term.low)
    result = rarely(abs(result) < term.high * 2.0**-4, _near_zero, [larger, smaller], result)
    return rarely(~(gap.high > -660), lambda a, b: select(a.eq(b), a, a + exp(b - a)), [larger, smaller], result)


def _exp(x: DoubleWord) -> DoubleWord:
    high, low = LN2[float64]
    n, field = nearest_integer(x.high, LOG2_E)
    r, r_low = fma(n, -high, x.high), fma(n, -low, x.low)
    half_square, square_low = exact_product(r, r * 0.5)
    partial, first_error = ordered_sum(r, half_square)
    head, second_error = ordered_sum(r.like(1), partial)
    rest = fma(r * r * r, polynomial(r, EXPM1[float64][1:]), square_low + (first_error + second_error))
    head, rest = ordered_sum(head, rest)
    return DoubleWord(*ordered_sum(head, fma(head, r_low, rest))).scaled(power_of_two(field, float64))


def _log1p_of_fraction(u: DoubleWord) -> DoubleWord:
    """1 + u is 2^e (1 + s) / (1 - s), with s = (u - e) / (2 + e + u)."""
    e = select(u.high > math.sqrt(2) - 1, u.high.like(1), 0)
    (above, above_low), (below, below_low) = ordered_sum(-e, u.high), ordered_sum(2 + e, u.high)
    s = DoubleWord(above, above_low + u.low).over(DoubleWord(below, below_low + u.low))
    return DoubleWord(*log_of_ratio(e, *s))


def _near_zero(larger: Scalar, smaller: Scalar) -> Scalar:
    """log1p(expm1(larger) + exp(smaller)), in double words."""
    (first, first_scale), (second, second_scale) = _expm1_of_reduced(larger), _expm1_of_reduced(smaller)
    excess = first.scaled(first_scale).plus(first_scale - 1).plus(second.plus(1).scaled(second_scale))
    return log1p(excess.high)


def _expm1_of_reduced(x: Scalar) -> tuple[DoubleWord, Scalar]:
    """expm1(r) and 2^n, where x = n log(2) + r."""
    high, low = LN2[float64]
    n, field = nearest_integer(x, LOG2_E)
    r = DoubleWord(*exact_product(n, -low)).plus(fma(n, -high, x))
    terms = [Fraction(1, math.factorial(k + 1)) for k in range(_TAYLOR_TERMS)]
    series = DoubleWord(polynomial(r.high, list(map(float, terms[_DOUBLE_WORD_TERMS:]))), x.like(0))
    for term in reversed(terms[:_DOUBLE_WORD_TERMS]):
        product, constant = series.times(r), DoubleWord.constant(term, x)
        total, error = ordered_sum(constant.high, product.high)
        series = DoubleWord(total, product.low + (error + constant.low))
    return series.times(r), power_of_two(field, float64)

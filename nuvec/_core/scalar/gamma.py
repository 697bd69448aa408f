"""Recipes for the gamma and beta functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nuvec._core.base.dtypes import float64
from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar import exp_log
from nuvec._core.scalar.code import Scalar, fma, lazily, rarely, select
from nuvec._core.scalar.float_tools import LOG_2PI, DoubleWord, at_most, by_width, polynomial, power_of_two
from nuvec._core.scalar.smooth import Recipe, exp, lgamma, log, log1p, positive_lgamma, whole
from nuvec._core.scalar.special import ASYMPTOTIC, steps_down
from nuvec._core.scalar.trigonometric import sin_of_half_turns

LARGE = 8  # from this parameter on, plain sums of logarithms lose more than Stirling's form
SHIFT = 5  # steps that take any positive number to where Stirling's series holds


def is_whole(x: Scalar) -> Scalar:
    return x.unary("rint").eq(x)


def sign_of_power(n: Scalar) -> Scalar:
    """(-1)^n."""
    return select(is_whole(n * 0.5), n.like(1), -1)


def stirling_tail(x: Scalar) -> Scalar:
    """lgamma(x) less Stirling's formula, from `ASYMPTOTIC` on."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, fitted.LGAMMA_TAIL[x.dtype])


def gamma(x: Scalar) -> Scalar:
    """A factor times the exponential of a double word, whose power of two comes last and in halves."""
    size, (ln2, ln2_low) = at_most(abs(x), by_width(x, 50, 200)), fitted.LN2[x.dtype]
    is_large, (steps, product) = size >= ASYMPTOTIC, steps_down(size)
    near = (size - (steps + 1)) * (size - (steps + 2)) * polynomial(size - (steps + 1.75), fitted.LGAMMA[x.dtype])
    far = DoubleWord(*exp_log.double_word_log(size)).times(DoubleWord(size - 0.5, x.like(0))).plus(-size)
    high, low = far.plus(stirling_tail(size)).where(is_large, DoubleWord(near, x.like(0)))
    factor = select(is_large, math.sqrt(2 * math.pi), select(size < 1, 1 / product, product))

    def reflected(x: Scalar, factor: Scalar) -> Scalar:
        n = x.unary("rint")
        scale = select(x > -1, 1, -x * factor)  # x and 1/x cancel, and the second may have overflowed
        return select(n.eq(x), math.nan, sign_of_power(n) * math.pi / (sin_of_half_turns(x - n) * scale))

    is_reflected = x < -(2.0**-60)
    factor = rarely(is_reflected, reflected, [x, factor], select(size < 2.0**-59, 1 / x, factor))
    high, low = DoubleWord(-high, -low).where(is_reflected, DoubleWord(high, low))
    n, field = exp_log.nearest_integer(high, exp_log.LOG2_E / 2)
    near_one, rest = exp_log.exp_factors(fma(n, -2 * ln2, high) + fma(n, -2 * ln2_low, low))
    half = power_of_two(field, x.dtype)
    result = near_one * power_of_two(rest, x.dtype) * factor * half * half
    return select(is_whole(x), result.unary("rint"), result)  # factorials are exact as long as they can be


def _by_size(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The smaller and the larger. At a pole of the smaller that the sum cancels, the larger is reflected."""
    small, large = select(a < b, a, b), select(a < b, b, a)
    is_finite = is_whole(small) & is_whole(large) & (large > 0) & (small + large <= 0)
    return select(is_finite, large, small), select(is_finite, (1 - small) - large, large)


def _betaln(small: Scalar, large: Scalar, lgamma: Recipe) -> Scalar:
    total, of_small = small + large, lgamma(small)

    def by_stirling() -> Scalar:
        is_large = small >= ASYMPTOTIC
        own = lazily(is_large, lambda: fma(log(small), -0.5, stirling_tail(small) + LOG_2PI / 2), of_small + small)
        rest = fma(0.5 - large, log1p(small / large), own + (stirling_tail(large) - stirling_tail(total)))
        result = fma(small, log(select(is_large, small, 1) / total), rest)
        return select(large < math.inf, result, -small * math.inf)

    is_far = (large >= LARGE) & (total >= LARGE)
    return lazily(is_far, by_stirling, lazily(~is_far, lambda: of_small + (lgamma(large) - lgamma(total)), total))


def betaln(a: Scalar, b: Scalar) -> Scalar:
    small, large = _by_size(a, b)
    return select((small <= 0) & is_whole(small), math.inf, _betaln(small, large, lgamma))


whole_betaln = whole(betaln)
positive_betaln = whole(lambda a, b: _betaln(select(a < b, a, b), select(a < b, b, a), positive_lgamma))


def digamma_gap(a: Scalar, b: Scalar) -> Scalar:
    """digamma(a) - digamma(a + b), for positive numbers. Each part is a multiple of b, so nothing cancels."""
    steps = a.like(0)
    for k in range(SHIFT):
        steps += b / (a + k + b) / (a + k)
    start = a + SHIFT
    u, v = 1 / (start + b), 1 / start
    _, divided = divided_difference((0, *fitted.DIGAMMA_TAIL[a.dtype]), u, v)
    return fma(fma(divided, u + v, -0.5), b * u * v, -log1p(b * v)) - steps


def divided_difference(coefficients: Sequence[float], u: Scalar, v: Scalar) -> tuple[Scalar, Scalar]:
    """P(v^2), and (P(v^2) - P(u^2)) / (v^2 - u^2)."""
    at_v, divided = u.like(0), u.like(0)
    for coefficient in reversed(coefficients):
        at_v, divided = fma(at_v, v * v, coefficient), fma(divided, u * u, at_v)
    return at_v, divided


def beta(a: Scalar, b: Scalar) -> Scalar:
    wide_a, wide_b = a.cast(float64), b.cast(float64)
    result = exp(whole_betaln(wide_a, wide_b))

    def signed(a: Scalar, b: Scalar, size: Scalar) -> Scalar:
        first, second, third = (sign_of_power(select(x < 0, x.unary("floor"), 0)) for x in (a, b, a + b))
        is_pole = size.eq(math.inf) & (((a <= 0) & is_whole(a)) | ((b <= 0) & is_whole(b)))
        return select(is_pole, size, first * second * third * size)

    return rarely((a < 0) | (b < 0), signed, [wide_a, wide_b, result], result).cast(a.dtype)

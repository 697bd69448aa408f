"""Recipes for the gamma, beta and zeta functions, and for the densities that they normalise.

With large parameters, the logarithms in such a formula are far larger than their sum. So Stirling's formula takes out
what cancels, and leaves its small remainder and the deviance, as in Loader's binomial probabilities.
"""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import DType, float64
from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar import exp_log, special
from nuvec._core.scalar.code import Scalar, fma, lazily, rarely, repeated, select
from nuvec._core.scalar.float_tools import LOG_2PI, DoubleWord, at_most, by_width, exact_sum, polynomial, power_of_two
from nuvec._core.scalar.smooth import Recipe, exp, lgamma, log, log1p, log_ratio, power, sin, whole
from nuvec._core.scalar.special import ASYMPTOTIC, bernoulli, steps_down
from nuvec._core.scalar.trigonometric import sin_of_half_turns

_LARGE = 8  # from this parameter on, plain sums of logarithms lose more than Stirling's form


def is_whole(x: Scalar) -> Scalar:
    return x.unary("rint").eq(x)


def _sign_of_power(n: Scalar) -> Scalar:
    """(-1)^n."""
    return select(is_whole(n * 0.5), n.like(1), -1)


def stirling_tail(x: Scalar) -> Scalar:
    """lgamma(x) less Stirling's formula, from `ASYMPTOTIC` on."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, fitted.LGAMMA_TAIL[x.dtype])


def _stirling_rest(x: Scalar) -> Scalar:
    return lazily(x < ASYMPTOTIC, lambda: fma(0.5 - x, log(x), lgamma(abs(x))) + (x - LOG_2PI / 2), stirling_tail(x))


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
        return select(n.eq(x), math.nan, _sign_of_power(n) * math.pi / (sin_of_half_turns(x - n) * scale))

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


def betaln(a: Scalar, b: Scalar) -> Scalar:
    small, large = _by_size(a, b)
    total, of_small = small + large, lgamma(small)

    def by_stirling() -> Scalar:
        is_large = small >= ASYMPTOTIC
        own = lazily(is_large, lambda: fma(log(small), -0.5, stirling_tail(small) + LOG_2PI / 2), of_small + small)
        rest = fma(0.5 - large, log1p(small / large), own + (stirling_tail(large) - stirling_tail(total)))
        result = fma(small, log(select(is_large, small, 1) / total), rest)
        return select(large < math.inf, result, -small * math.inf)

    is_far = (large >= _LARGE) & (total >= _LARGE)
    result = lazily(is_far, by_stirling, lazily(~is_far, lambda: of_small + (lgamma(large) - lgamma(total)), total))
    return select((small <= 0) & is_whole(small), math.inf, result)


whole_betaln = whole(betaln)


def beta(a: Scalar, b: Scalar) -> Scalar:
    wide_a, wide_b = a.cast(float64), b.cast(float64)
    result = exp(whole_betaln(wide_a, wide_b))

    def signed(a: Scalar, b: Scalar, size: Scalar) -> Scalar:
        first, second, third = (_sign_of_power(select(x < 0, x.unary("floor"), 0)) for x in (a, b, a + b))
        return select(size < math.inf, first * second * third * size, size)

    return rarely((a < 0) | (b < 0), signed, [wide_a, wide_b, result], result).cast(a.dtype)


def curvature(a: Scalar, gap: Scalar) -> Scalar:
    """The deviance over gap^2, for a gap from -a to a/2. It comes from log(1 + v) = 2 atanh(v / (2 + v))."""
    inverse = 1 / fma(gap, -0.5, a)
    s = gap * inverse * -0.5
    series = polynomial(s * s, [1 / (2 * k + 3) for k in range(int(by_width(a, 7, 17)))])
    return fma(s * (s - 1), series, 1) * (0.5 * inverse)


def _deviance(a: Scalar, mean: Scalar, gap: Scalar) -> Scalar:
    """a log(a / mean) - gap, where the gap is a - mean without the mean's rounding error."""
    is_near = (gap > -a) & (gap < 0.5 * a)
    return select(is_near, gap * (gap * curvature(a, gap)), fma(a, log_ratio(a, mean), -gap))


def log_gamma_front(a: Scalar, x: Scalar) -> Scalar:
    """log(x^a exp(-x) / gamma(a))."""
    return fma(log(a), 0.5, -LOG_2PI / 2) - _stirling_rest(a) - _deviance(a, x, a - x)


def beta_gap(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """a - (a + b) x."""
    total, error = exact_sum(a, b)
    return fma(-error, x, fma(-total, x, a))


def beta_spread(a: Scalar, b: Scalar) -> Scalar:
    """a b / (a + b), which is the variance of the gap."""
    return select(a < b, a, b) * (select(a < b, b, a) / (a + b))


def log_beta_front(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """log(x^a (1 - x)^b / beta(a, b))."""
    total, gap = a + b, beta_gap(a, b, x)
    rest = (_stirling_rest(a) + _stirling_rest(b)) - _stirling_rest(total)
    deviance = _deviance(a, total * x, gap) + _deviance(b, total * (1 - x), -gap)
    return fma(log(beta_spread(a, b)), 0.5, -LOG_2PI / 2) - rest - deviance


def _times(count: Scalar, logarithm: Scalar) -> Scalar:
    return select(count.eq(0) & (logarithm < 0), 0, count * logarithm)


def log_gamma_density(a: Scalar, x: Scalar) -> Scalar:
    logarithm = exp_log.log(x)
    plain = select(x.eq(math.inf), -x, (_times(a - 1, logarithm) - x) - special.lgamma(a))
    is_large = (a >= _LARGE) & (x > 0) & (x < math.inf)
    return rarely(is_large, lambda a, x, logarithm: log_gamma_front(a, x) - logarithm, [a, x, logarithm], plain)


def log_beta_density(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    left, right = exp_log.log(x), exp_log.log1p(-x)
    plain = (_times(a - 1, left) + _times(b - 1, right)) - whole_betaln(a, b)
    is_large = (a >= _LARGE) & (b >= _LARGE) & (x > 0) & (x < 1)
    return rarely(is_large, lambda *given: log_beta_front(*given[:3]) - given[3], [a, b, x, left + right], plain)


def _euler_maclaurin(s: Scalar, q: Scalar, excess: Scalar, dtype: DType) -> Scalar:
    """The sum of (q + k)^-s, good enough for `dtype`. `excess` is s - 1, which the caller may know better."""
    direct, corrections = (7, 14) if dtype is float64 else (3, 7)
    raised: Recipe = power if dtype is float64 else lambda base, exponent: exp(exponent * log(base))
    start = q + direct
    inverse, series = 1 / start, s.like(0)
    for k in range(2 * corrections, 0, -2):
        series = fma(series, (s + (k - 1)) * inverse * ((s + k) * inverse), float(bernoulli(k) / math.factorial(k)))
    scale = raised(start, -excess)
    tail = select(scale.eq(0), 0, scale * fma(fma(series, s * inverse, 0.5), inverse, 1 / excess))
    return repeated(lambda n, total: (n < direct, total + raised(q + (direct - n), -s)), q.eq(q), tail)


def hurwitz_zeta(s: Scalar, q: Scalar) -> Scalar:
    dtype, s, q = s.dtype, s.cast(float64), q.cast(float64)

    def series(start: Scalar) -> Scalar:
        return _euler_maclaurin(s, start, s - 1, dtype)

    def of_negative() -> Scalar:
        """The terms right of 0, and those left of it: all of them, less those beyond q."""
        floor = q.unary("floor")
        result = fma(power(s.like(-1), s), series((floor + 1) - q) - usual, series(q - floor))
        return select(is_whole(q), math.inf, result)

    usual = series(select(q > 0, q, 1 - q))
    return select(s > 1, lazily(q <= 0, of_negative, usual), select(s.eq(1), s.like(math.inf), math.nan)).cast(dtype)


def riemann_zeta(s: Scalar) -> Scalar:
    dtype, s = s.dtype, s.cast(float64)
    is_reflected = s < -0.125
    usual = _euler_maclaurin(select(is_reflected, 1 - s, s), s.like(1), select(is_reflected, -s, s - 1), float64)

    def reflected() -> Scalar:
        n = (s * 0.5).unary("rint")
        sine = _sign_of_power(n) * sin(fma(s, 0.5, -n) * math.pi)
        root = exp(0.5 * at_most(fma(s, LOG_2PI, lgamma(1 - s)), 1400))  # finite, so that the trivial zeros stay
        return sine * usual * (1 / math.pi) * root * root

    return lazily(is_reflected, reflected, usual).cast(dtype)

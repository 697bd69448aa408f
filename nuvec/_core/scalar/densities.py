"""Recipes for the logarithms of the gamma, beta and t densities.

With large parameters, the logarithms in such a formula are far larger than their sum. So Stirling's formula takes out
what cancels, and leaves its small remainder and the deviance, as in Loader's binomial probabilities.
"""

from __future__ import annotations

import math

from nuvec._core.scalar import exp_log
from nuvec._core.scalar.code import Scalar, fma, lazily, rarely, select
from nuvec._core.scalar.float_tools import LOG_2PI, by_width, exact_sum, polynomial
from nuvec._core.scalar.gamma import LARGE, positive_betaln, stirling_tail
from nuvec._core.scalar.smooth import Recipe, log, log_ratio, positive_lgamma
from nuvec._core.scalar.special import ASYMPTOTIC, bernoulli


def _stirling_rest(x: Scalar) -> Scalar:
    return lazily(
        x < ASYMPTOTIC, lambda: fma(0.5 - x, log(x), positive_lgamma(x)) + (x - LOG_2PI / 2), stirling_tail(x)
    )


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


def log_gamma_front(a: Scalar, x: Scalar, remainder: Recipe = _stirling_rest) -> Scalar:
    """log(x^a exp(-x) / gamma(a))."""
    return fma(log(a), 0.5, -LOG_2PI / 2) - remainder(a) - _deviance(a, x, a - x)


def beta_gap(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """a - (a + b) x."""
    total, error = exact_sum(a, b)
    return fma(-error, x, fma(-total, x, a))


def beta_spread(a: Scalar, b: Scalar) -> Scalar:
    """a b / (a + b), which is the variance of the gap."""
    return select(a < b, a, b) * (select(a < b, b, a) / (a + b))


def log_beta_front(a: Scalar, b: Scalar, x: Scalar, remainder: Recipe = _stirling_rest) -> Scalar:
    """log(x^a (1 - x)^b / beta(a, b))."""
    total, gap = a + b, beta_gap(a, b, x)
    rest = (remainder(a) + remainder(b)) - remainder(total)
    deviance = _deviance(a, total * x, gap) + _deviance(b, total * (1 - x), -gap)
    return fma(log(beta_spread(a, b)), 0.5, -LOG_2PI / 2) - rest - deviance


def _times(count: Scalar, logarithm: Scalar) -> Scalar:
    return select(count.eq(0) & (logarithm < 0), 0, count * logarithm)


def log_gamma_density(a: Scalar, x: Scalar) -> Scalar:
    logarithm = exp_log.log(x)
    plain = select(x.eq(math.inf), -x, (_times(a - 1, logarithm) - x) - positive_lgamma(a))
    is_large = (a >= LARGE) & (x > 0) & (x < math.inf)
    return rarely(is_large, lambda a, x, log_x: log_gamma_front(a, x, stirling_tail) - log_x, [a, x, logarithm], plain)


def log_beta_density(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    left, right = exp_log.log(x), exp_log.log1p(-x)
    plain = (_times(a - 1, left) + _times(b - 1, right)) - positive_betaln(a, b)
    is_large = (a >= LARGE) & (b >= LARGE) & (x > 0) & (x < 1)
    inputs = [a, b, x, left + right]
    return rarely(is_large, lambda a, b, x, logs: log_beta_front(a, b, x, stirling_tail) - logs, inputs, plain)


def log_t_peak(df: Scalar) -> Scalar:
    """Of the density at 0. With x = df / 2, log(gamma(x + 1/2) / (gamma(x) sqrt(x))) has a series in 1/x."""
    x, is_small = 0.5 * df, df < 2 * LARGE
    start, above, below = select(is_small, x + LARGE, x), x.like(1), x + 0.5
    for k in range(1, LARGE):
        above, below = above * (x + k), below * (x + (k + 0.5))
    steps = select(is_small, (above / below) * (x * start).unary("sqrt"), 1)
    series = [float(bernoulli(k) * (2.0 ** (1 - k) - 2) / (k * (k - 1))) for k in range(2, 22, 2)]
    inverse = 1 / start
    return fma(inverse, polynomial(inverse * inverse, series), log(steps)) - LOG_2PI / 2

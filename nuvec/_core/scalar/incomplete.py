"""Recipes for the regularised incomplete gamma and beta functions, and their logarithms, in float64.

Gamma's tails are limits of beta's, so three methods serve both. Each finds the logarithm of one tail in such a way
that the other follows without loss, and none takes more than about a hundred steps, whatever the parameters:

- a power series, for a small parameter close to its end of the support;
- Temme's uniform expansion, for large parameters close to the mean;
- elsewhere, DiDonato and Morris's continued fraction for the tail that lies away from the mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from nuvec._core.base.dtypes import float64
from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar.code import Scalar, fma, lazily, repeated, select
from nuvec._core.scalar.densities import beta_gap, beta_spread, curvature, log_beta_front, log_gamma_front
from nuvec._core.scalar.float_tools import LOG_2, polynomial
from nuvec._core.scalar.gamma import SHIFT, divided_difference
from nuvec._core.scalar.normal import ROOT_HALF, positive_erfcx
from nuvec._core.scalar.smooth import exp, expm1, log, log1p, log_ratio, magnitude

_SERIES_REACH = 1.5  # of a, and of (a + b) x
_MIN_SPREAD, _MAX_DEVIATIONS, _TERMS = 300, 3, 13  # where the expansion serves, and its length
_TOLERANCE = 2.0**-55


class _Side(NamedTuple):
    """I_x(a / unit, b), with y = 1 - x. Gamma's lower tail has an infinite b, and its upper one a unit of 0."""

    a: Scalar
    unit: Scalar
    bx: Scalar
    x: Scalar
    y: Scalar


class _Problem(NamedTuple):
    lower: _Side
    upper: _Side
    gap: Scalar  # a - (a + b) x, which is positive below the mean
    spread: Scalar  # its variance
    share: Scalar  # a / (a + b)
    log_front: Callable[[], Scalar]  # of x^a y^b / B(a, b)
    log_power: Callable[[], Scalar]  # of x^a gamma(a + b) / gamma(b), for the series
    curvature: Callable[[], Scalar]  # the deviance over gap^2, for the expansion


def gamma_tail(a: Scalar, x: Scalar, upper: Scalar, *, in_logs: bool) -> Scalar:
    """P(a, x), or Q(a, x) where `upper` is not 0."""
    zero, one = a.like(0), a.like(1)
    sides = _Side(a, one, x, zero, one), _Side(one, zero, a, one, zero)
    parts = lambda: log_gamma_front(a, x), lambda: a * log(x), lambda: curvature(a, a - x)
    is_empty, is_full = x.eq(0) | a.eq(math.inf), a.eq(0) | x.eq(math.inf)
    is_valid = (a >= 0) & (x >= 0) & ~(is_empty & is_full & a.eq(x))
    found = _log_tail(_Problem(*sides, a - x, a, zero, *parts), is_valid, is_empty, is_full)
    return _wanted(*found, upper.ne(0), in_logs)


def beta_tail(a: Scalar, b: Scalar, x: Scalar, upper: Scalar, *, in_logs: bool) -> Scalar:
    """I_x(a, b), or its complement where `upper` is not 0."""
    is_valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & (a.ne(b) | ((a > 0) & (a < math.inf)))
    flips = x > 0.5  # then 1 - x is exact
    a, b, x = select(flips, b, a), select(flips, a, b), select(flips, 1 - x, x)
    one, gap = a.like(1), beta_gap(a, b, x)
    sides = _Side(a, one, b * x, x, 1 - x), _Side(b, one, a * (1 - x), 1 - x, x)
    parts = (
        lambda: log_beta_front(a, b, x),
        lambda: fma(a, log_ratio(x, 1 / (b + SHIFT + a)), _log_rising(b, a)),  # a product could be subnormal
        lambda: curvature(a, gap) + curvature(b, -gap),
    )
    problem = _Problem(*sides, gap, beta_spread(a, b), a / (a + b), *parts)
    is_empty, is_full = x.eq(0) | b.eq(0) | a.eq(math.inf), a.eq(0) | b.eq(math.inf)
    found = _log_tail(problem, is_valid, is_empty, is_full)
    return _wanted(*found, upper.ne(0) ^ flips, in_logs)


def _wanted(logarithm: Scalar, is_upper: Scalar, wants_upper: Scalar, in_logs: bool) -> Scalar:
    is_other = is_upper ^ wants_upper
    if not in_logs:
        return select(is_other, 0 - expm1(logarithm), exp(logarithm))
    other = lazily(is_other, lambda: log1p(-exp(logarithm)), logarithm)
    return lazily(is_other & (logarithm > -LOG_2), lambda: log(-expm1(logarithm)), other)


def _log_tail(problem: _Problem, is_valid: Scalar, is_empty: Scalar, is_full: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of a tail, and whether that is the upper one. The flags are about the lower."""
    lower, gap, spread = problem.lower, problem.gap, problem.spread
    is_inside, is_above = is_valid & ~(is_empty | is_full), gap < 0
    is_small = is_inside & (lower.a <= _SERIES_REACH) & (lower.a - gap < _SERIES_REACH) & (lower.x < 0.3)
    is_central = (spread >= _MIN_SPREAD) & (abs(gap) < _MAX_DEVIATIONS * spread.unary("sqrt"))

    def away_from_mean() -> Scalar:
        side = _Side(*(select(is_above, *pair) for pair in zip(problem.upper, lower, strict=True)))
        divisor = _fraction(side, magnitude(gap), is_inside & ~(is_small | is_central))
        return problem.log_front() - log(lazily(is_central, lambda: _expansion(problem), divisor))

    edge = select(is_valid, gap.like(-math.inf), math.nan)
    result = lazily(is_inside & ~is_small, away_from_mean, edge)
    result = lazily(is_small, lambda: problem.log_power() + _series(lower, is_small), result)
    return result, (is_inside & is_above & ~is_small) | (~is_inside & ~is_empty)


def _bounded(factor: Scalar, x: Scalar) -> Scalar:
    """A size for (b - n) x that is not 0 at a whole b, where the terms end but their derivatives do not."""
    return select(abs(factor) > x, abs(factor), x)


def _series(side: _Side, goes_on: Scalar) -> Scalar:
    """The logarithm of the tail less `log_power`. Each part is a multiple of a, so a tiny a keeps its digits."""
    a, _, bx, x, _ = side

    def step(n: Scalar, total: Scalar, term: Scalar, bound: Scalar) -> tuple[Scalar, ...]:
        factor, inverse = fma(n, x, -bx), 1 / n
        term, bound = term * (factor * inverse), bound * (_bounded(factor, x) * inverse)
        return bound > _TOLERANCE, total + term / (a + n), term, bound

    total = repeated(step, goes_on, a.like(0), a.like(1), a.like(1))
    return fma(a * (1 - a), polynomial(a - 0.75, fitted.LGAMMA[float64]), log1p(a * total))  # less lgamma(1 + a)


def _log_rising(b: Scalar, a: Scalar) -> Scalar:
    """lgamma(b + a) - lgamma(b) - a log(b + SHIFT + a), also as a multiple of a."""
    excess = a.like(0)  # of the product of the (b + k + a) / (b + k) over 1
    for k in range(SHIFT):
        excess = fma(a / (b + k), 1 + excess, excess)
    start = b + SHIFT
    u, v = 1 / (start + a), 1 / start
    at_v, divided = divided_difference(fitted.LGAMMA_TAIL[float64], u, v)
    tails = fma(divided, u * (u + v), at_v) * (a * u * v)
    return fma(start - 0.5, log1p(a * v), -a) - tails - log1p(excess)


def _fraction(side: _Side, gap: Scalar, goes_on: Scalar) -> Scalar:
    """The front over the tail, summed by Steed's method."""
    a, unit, bx, x, y = side

    def step(n: Scalar, total: Scalar, inverse: Scalar, ratio: Scalar, carry: Scalar, bound: Scalar) -> list[Scalar]:
        factor, before, own = fma(-n, x, bx), fma(n - 1, unit, a) * inverse, unit * inverse
        weight, following = n * before * fma(before, x, bx * own), 1 / fma(fma(n, 2, 1), unit, a)
        denominator = fma(fma(n, unit, a) * following, fma(n, 1 + y, 1 + gap), fma(n * own, factor, n))
        ratio = 1 / fma(weight, factor * ratio, denominator)
        term, bound = weight * (factor * ratio) * carry, weight * (_bounded(factor, x) * ratio) * bound
        return [abs(bound) > _TOLERANCE * total, total + term, following, ratio, -ratio * term, ratio * bound]

    inverse = 1 / (a + unit)
    return repeated(step, goes_on, a * inverse * (1 + gap), inverse, a.like(0), a.like(1), a.like(1))


def _expansion(problem: _Problem) -> Scalar:
    """The front over the tail. With the deviance as z^2 / 2, and u standard deviations from the mean, the tail is the
    integral of exp(-z^2 / 2) z / u. The series of u follows from u u' = z (1 - skew u - bend u^2).
    """
    root, share = problem.spread.unary("sqrt"), problem.share
    skew = select(problem.gap < 0, fma(share, 2, -1), fma(share, -2, 1)) / root
    bend, z = share * (1 - share) / problem.spread, magnitude(problem.gap) * (2 * problem.curvature()).unary("sqrt")
    zero, one = z.like(0), z.like(1)
    u, square, inverse = [one], [zero, one], [one]  # the coefficients of u / z, u^2 / z and z / u
    moments, power = [math.sqrt(math.pi / 2) * positive_erfcx(z * ROOT_HALF)], one
    for k in range(1, _TERMS):
        square.append(fma(skew, u[k - 1], bend * square[k - 1]) * (-2 / (k + 2)))
        u.append(0.5 * (square[k + 1] - _convolved(u[1:], u[1:], zero)))
        inverse.append(-_convolved(u[1:], inverse, zero))
        moments.append(fma(moments[k - 2], k - 1, power))
        power *= z
    return root / _convolved(inverse[::-1], moments, zero)


def _convolved(first: list[Scalar], second: list[Scalar], total: Scalar) -> Scalar:
    for a, b in zip(first, reversed(second), strict=True):
        total = fma(a, b, total)
    return total

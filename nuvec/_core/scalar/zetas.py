"""Recipes for Hurwitz's and Riemann's zeta functions, which work in float64."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import DType, float64
from nuvec._core.scalar.code import Scalar, fma, lazily, repeated, select
from nuvec._core.scalar.float_tools import LOG_2PI, at_most
from nuvec._core.scalar.gamma import is_whole, sign_of_power
from nuvec._core.scalar.smooth import Recipe, exp, log, positive_lgamma, power, sin
from nuvec._core.scalar.special import bernoulli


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


def hurwitz(s: Scalar, q: Scalar) -> Scalar:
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


def riemann(s: Scalar) -> Scalar:
    dtype, s = s.dtype, s.cast(float64)
    is_reflected = s < -0.125
    usual = _euler_maclaurin(select(is_reflected, 1 - s, s), s.like(1), select(is_reflected, -s, s - 1), float64)

    def reflected() -> Scalar:
        n = (s * 0.5).unary("rint")
        sine = sign_of_power(n) * sin(fma(s, 0.5, -n) * math.pi)
        size = fma(s, LOG_2PI, positive_lgamma(1 - s))
        root = exp(0.5 * at_most(size, 1400))  # finite, so that the trivial zeros stay
        return sine * usual * (1 / math.pi) * root * root

    return lazily(is_reflected, reflected, usual).cast(dtype)

"""Distributions on the real line. Each is moved by `loc` and stretched by `scale`."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import float64
from nuvec._core.primitives import special as sp
from nuvec._core.scalar.float_tools import LOG_2, LOG_2PI, LOG_PI
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.trees.fields import define
from nuvec.special.functions import applied, log_ndtr, ndtr
from nuvec.stats.base import Continuous, from_log_tail, from_tails


def gamma_tail(a: Array, x: Array, upper: bool, in_logs: bool) -> Array:
    return applied(sp.log_gammainc if in_logs else sp.gammainc, a, x, int(upper))


def beta_tail(a: Array, b: Array, x: Array, upper: Array | bool, in_logs: bool) -> Array:
    return applied(sp.log_betainc if in_logs else sp.betainc, a, b, x, upper)


def _normal_tail(z: Array, upper: bool, in_logs: bool) -> Array:
    return (log_ndtr if in_logs else ndtr)(-z if upper else z)


def _log1p_of_square(z: Array) -> Array:
    is_huge = abs(z) > 1e18  # then the square may overflow, and the 1 is lost anyway
    logarithm = ops.log1p(ops.where(is_huge, abs(z), z * z))
    return ops.where(is_huge, 2 * logarithm, logarithm)


@define
class norm(Continuous):
    """The normal distribution, with mean `loc` and standard deviation `scale`.

    >>> nv.stats.norm.logcdf(-40.0)
    array(-804.60846, dtype=float32)
    >>> nv.stats.norm(1.0, scale=2.0).cdf([1.0, 3.0])
    array([0.5      , 0.8413448], dtype=float32)
    """

    loc: ArrayLike = 0
    scale: ArrayLike = 1

    def _log_density(self, z: Array) -> Array:
        return -0.5 * z * z - LOG_2PI / 2

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return _normal_tail(z, upper, in_logs)


@define
class lognorm(Continuous):
    """The distribution of `exp(y)`, for a normal y with mean `log(scale)` and standard deviation `s`."""

    s: ArrayLike
    loc: ArrayLike = 0
    scale: ArrayLike = 1
    _support = 0, math.inf

    def _is_valid(self) -> ArrayLike:
        return self.s > 0

    def _vanishes(self, z: Array) -> ArrayLike:
        return z == 0

    def _log_density(self, z: Array) -> Array:
        y = ops.log(z)
        return -0.5 * ops.square(y / self.s) - y - (ops.log(self.s) + LOG_2PI / 2)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return _normal_tail(ops.log(z) / self.s, upper, in_logs)


@define
class t(Continuous):
    """Student's t distribution, with `df` degrees of freedom."""

    df: ArrayLike
    loc: ArrayLike = 0
    scale: ArrayLike = 1

    def _is_valid(self) -> ArrayLike:
        return self.df > 0

    def _log_density(self, z: Array) -> Array:
        fall = ops.where(self.df == math.inf, z * z, (self.df + 1) * _log1p_of_square(z / ops.sqrt(self.df)))
        return applied(sp.log_t_peak, self.df) - 0.5 * fall

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        df, z = ops.minimum(self.df.astype(float64), 1e150), (-z if upper else z).astype(float64)
        size = abs(z) / ops.sqrt(df)
        square = ops.square(ops.minimum(size, 1e100))  # from there on the tail is a power of z
        # Of x and 1 - x, the beta function gets the smaller, which has all its digits.
        is_near, excess = square < 1, ops.log(ops.maximum(size * 1e-100, 1))
        a, b = ops.where(is_near, 0.5, df / 2), ops.where(is_near, df / 2, 0.5)
        both = beta_tail(a, b, ops.where(is_near, square, 1) / (1 + square), is_near, True) - df * excess
        # Its slope is infinite at z = 0, so there the density is integrated term by term.
        bend = (df + 1) * square
        centre = 0.5 + ops.exp(applied(sp.log_t_peak, df)) * z * (1 - bend / 6 * (1 - 0.15 * (df + 3) * square))
        beyond = from_log_tail(both - LOG_2, z < 0, in_logs)
        return ops.where(bend < 1e-4, ops.log(centre) if in_logs else centre, beyond)


@define
class cauchy(Continuous):
    """The Cauchy distribution."""

    loc: ArrayLike = 0
    scale: ArrayLike = 1

    def _log_density(self, z: Array) -> Array:
        return -LOG_PI - _log1p_of_square(z)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        z = z if upper else -z
        return from_tails(ops.atan2(1, z) / math.pi, ops.atan2(1, -z) / math.pi, in_logs)


@define
class laplace(Continuous):
    """The Laplace distribution, with density `exp(-abs(z)) / 2`."""

    loc: ArrayLike = 0
    scale: ArrayLike = 1

    def _log_density(self, z: Array) -> Array:
        return -LOG_2 - abs(z)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return from_log_tail(ops.where(z < 0, z, -z) - LOG_2, (z < 0) ^ upper, in_logs)


@define
class expon(Continuous):
    """The exponential distribution, whose rate is `1 / scale`."""

    loc: ArrayLike = 0
    scale: ArrayLike = 1
    _support = 0, math.inf

    def _log_density(self, z: Array) -> Array:
        return 0 - z

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return from_log_tail(-z, upper, in_logs)


@define
class uniform(Continuous):
    """The uniform distribution from `loc` to `loc + scale`."""

    loc: ArrayLike = 0
    scale: ArrayLike = 1
    _support = 0, 1

    def _log_density(self, z: Array) -> Array:
        return ops.where(ops.isnan(z), z, 0)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return from_tails(1 - z, z, in_logs) if upper else from_tails(z, 1 - z, in_logs)


@define
class gamma(Continuous):
    """The gamma distribution with shape `a`, whose rate is `1 / scale`."""

    a: ArrayLike
    loc: ArrayLike = 0
    scale: ArrayLike = 1
    _support = 0, math.inf

    def _is_valid(self) -> ArrayLike:
        return self.a > 0

    def _vanishes(self, z: Array) -> ArrayLike:
        return (z == 0) & (self.a > 1)

    def _log_density(self, z: Array) -> Array:
        return applied(sp.log_gamma_density, self.a, z)

    def _density(self, z: Array) -> Array:
        return applied(sp.gamma_density, self.a, z)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return gamma_tail(self.a, z, upper, in_logs)


@define
class beta(Continuous):
    """The beta distribution, with density proportional to `z**(a - 1) * (1 - z)**(b - 1)`."""

    a: ArrayLike
    b: ArrayLike
    loc: ArrayLike = 0
    scale: ArrayLike = 1
    _support = 0, 1

    def _is_valid(self) -> ArrayLike:
        return (self.a > 0) & (self.b > 0)

    def _vanishes(self, z: Array) -> ArrayLike:
        return ((z == 0) & (self.a > 1)) | ((z == 1) & (self.b > 1))

    def _log_density(self, z: Array) -> Array:
        return applied(sp.log_beta_density, self.a, self.b, z)

    def _density(self, z: Array) -> Array:
        return applied(sp.beta_density, self.a, self.b, z)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return beta_tail(self.a, self.b, z, upper, in_logs)

"""Quantiles of the normal distribution within a range far from its mean, where `erf` rounds to 1."""

from __future__ import annotations

import math

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array

TAIL_FROM = 4.0  # up to here, `erf` resolves a range to 1e-12
_SERIES_FROM, _SERIES_TERMS, _NEWTON_STEPS = 20.0, 9, 4


def _mills_ratio(x: Array) -> Array:
    """The mass beyond `x` over the density at `x`. Before `erfc` underflows, its asymptotic series takes over."""
    near = ops.where(x < _SERIES_FROM, x, _SERIES_FROM) * math.sqrt(0.5)
    inverse, series = 1 / x, ops.ones_like(x)
    for k in range(_SERIES_TERMS, 0, -1):
        series = 1 - (2 * k - 1) * inverse * inverse * series
    return ops.where(x < _SERIES_FROM, math.sqrt(math.pi / 2) * ops.erfc(near) * ops.exp(near * near), series * inverse)


def tail_quantile(low: Array, high: Array, share: Array) -> Array:
    """The float64 below which lies `share` of the mass from `low` to `high`, where `low` is at least TAIL_FROM."""
    at_low = _mills_ratio(low)

    def decay(step: Array) -> Array:
        """How much the logarithm of the mass beyond a point falls from `low` to `low + step`."""
        return step * (low + step / 2) + ops.log(at_low / _mills_ratio(low + step))

    width = ops.minimum(high - low, 100 / low)  # what lies further out is below any draw's resolution
    target = -ops.log1p(share * ops.expm1(-decay(width)))
    step = target / (low / 2 + ops.hypot(low, ops.sqrt(2 * target)) / 2)  # exact if the ratio were constant
    for _ in range(_NEWTON_STEPS):
        step = step - (decay(step) - target) * _mills_ratio(low + step)
    return low + step

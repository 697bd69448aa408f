"""Sums of squares for norm layers and optimizers, which may leave the range of their dtype."""

from __future__ import annotations

import math

import numpy as np

from nuvec._core.base.dtypes import float64
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import op


@op
def nan_if_infinite(divisor: Array) -> Array:
    """Dividing by one that overflowed would give zeros, which pass for a result."""
    return ops.where(divisor == math.inf, math.nan, divisor)


@op
def inverse_deviation(variance: Array, eps: float) -> Array:
    """`1 / sqrt(variance + eps)`, or NaN if that sum overflowed or has lost digits to underflow."""
    total, tiny = nan_if_infinite(variance + eps), float(np.finfo(variance.dtype).tiny)
    return ops.rsqrt(total if eps >= tiny else ops.where(total < tiny, math.nan, total))


@op
def running_mean_square(old: Array, x: Array, decay: float) -> Array:
    """Moved towards the squares of `x`, without subnormals, on which x86 computes very slowly."""
    mean = decay * old + (1 - decay) * x * x  # in this order, which overflows later
    return ops.where(mean < float(np.finfo(mean.dtype).tiny), 0, nan_if_infinite(mean))


@op
def wide_sum_of_squares(x: Array) -> Array:
    """In float64, which holds the square of any float32."""
    return ops.sum(ops.square(x.astype(float64)))


@op
def times_both(x: Array, first: Array, second: Array) -> Array:
    """For a scale that is too small for the dtype of `x`, and so comes as two factors."""
    return x * first * second

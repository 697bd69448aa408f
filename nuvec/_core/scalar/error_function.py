"""Recipes for erf, its complement and its inverse."""

from __future__ import annotations

import math

from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import ERF_CENTRE, ERF_TAIL, ERFC, ERFINV_CENTRE, ERFINV_SLOPE_REST, ERFINV_TAIL
from nuvec._core.scalar.exponential import exp_factors, scale_over_full_range
from nuvec._core.scalar.float_tools import (
    at_most,
    by_width,
    exact_product,
    flip_sign,
    polynomial,
    power_of_two,
    sign_bit,
)
from nuvec._core.scalar.logarithm import log_of_normal


def erf(x: Scalar) -> Scalar:
    size = at_most(abs(x), by_width(x, 4, 6))
    centre = fma(size, polynomial(size * size, ERF_CENTRE[x.dtype]), size)
    near_one, field = exp_factors(polynomial(size - 1, ERF_TAIL[x.dtype]))
    tail = fma(-near_one, power_of_two(field, x.dtype), 1)
    return flip_sign(select(size < 1, centre, tail), sign_bit(x))


def erfc(x: Scalar) -> Scalar:
    size = at_most(abs(x), by_width(x, 10.3, 27.5))
    t = size / (size + 3)
    square, square_low = exact_product(size, size)
    near_one, field = exp_factors(-square)
    excess = t * polynomial(t - 0.5, ERFC[x.dtype])
    excess = fma(-square_low, 1 + excess, excess)
    tail = scale_over_full_range(-square, fma(near_one, excess, near_one) / fma(size, 2, 1), field)
    return select(x < 0, 2 - tail, tail)


def erfinv(x: Scalar) -> Scalar:
    """Polynomials in w = -log(1 - x^2). The central one serves 99.9% of the interval."""
    (slope_rest,) = ERFINV_SLOPE_REST[x.dtype]
    gap = fma(-x, x, 1)
    w = -log_of_normal(gap)
    centre = fma(x, 0.875, x * fma(w, polynomial(w - 3, ERFINV_CENTRE[x.dtype]), slope_rest))
    return rarely(gap < 0.0019304541362277093, _erfinv_tail, [x, w], centre)  # where w > 6.25


def _erfinv_tail(x: Scalar, w: Scalar) -> Scalar:
    root = w.unary("sqrt")
    size = root + polynomial(root - by_width(x, 3, 4.25), ERFINV_TAIL[x.dtype])
    return flip_sign(select(abs(x) < 1, size, select(abs(x) > 1, x.like(math.nan), math.inf)), sign_bit(x))

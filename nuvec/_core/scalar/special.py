"""Recipes for special functions: erf, its complement and its inverse, and lgamma and its derivatives."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

from nuvec._core.base.dtypes import float32, float64
from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.exp_log import exp_factors, log, log_of_normal, scale_over_full_range
from nuvec._core.scalar.float_tools import (
    LOG_2PI,
    at_most,
    bits_of,
    by_width,
    exact_product,
    flip_sign,
    polynomial,
    power_of_two,
    sign_bit,
)
from nuvec._core.scalar.trigonometric import sin_of_half_turns, tan_of_half_turns

ERFINV_GAP = 0.0019304541362277093  # 1 - x^2 where w is 6.25, and the central polynomial ends


def erf(x: Scalar) -> Scalar:
    size = at_most(abs(x), by_width(x, 4, 6))
    centre = fma(size, polynomial(size * size, fitted.ERF_CENTRE[x.dtype]), size)
    near_one, field = exp_factors(polynomial(size - 1, fitted.ERF_TAIL[x.dtype]))
    tail = fma(-near_one, power_of_two(field, x.dtype), 1)
    return flip_sign(select(size < 1, centre, tail), sign_bit(x))


def erfc(x: Scalar) -> Scalar:
    size = at_most(abs(x), by_width(x, 10.3, 27.5))
    t = size / (size + 3)
    square, square_low = exact_product(size, size)
    near_one, field = exp_factors(-square)
    excess = t * polynomial(t - 0.5, fitted.ERFC[x.dtype])
    excess = fma(-square_low, 1 + excess, excess)
    tail = scale_over_full_range(-square, fma(near_one, excess, near_one) / fma(size, 2, 1), field)
    return select(x < 0, 2 - tail, tail)


def erfinv(x: Scalar) -> Scalar:
    """Polynomials in w = -log(1 - x^2). The central one serves 99.9% of the interval."""
    gap = fma(-x, x, 1)
    w = -log_of_normal(gap)
    return rarely(gap < ERFINV_GAP, _erfinv_beyond, [x, w], central_erfinv(x, w))


def central_erfinv(x: Scalar, w: Scalar) -> Scalar:
    (slope_rest,) = fitted.ERFINV_SLOPE_REST[x.dtype]
    return fma(x, 0.875, x * fma(w, polynomial(w - 3, fitted.ERFINV_CENTRE[x.dtype]), slope_rest))


def erfinv_tail(w: Scalar) -> Scalar:
    """As far as a float x can take w."""
    root = w.unary("sqrt")
    return root + polynomial(root - by_width(w, 3, 4.25), fitted.ERFINV_TAIL[w.dtype])


def _erfinv_beyond(x: Scalar, w: Scalar) -> Scalar:
    return flip_sign(select(abs(x) < 1, erfinv_tail(w), select(abs(x) > 1, x.like(math.nan), math.inf)), sign_bit(x))


ASYMPTOTIC = 4.5  # Stirling's series serves from here on; below, at most two steps lead into [1, 2.5]
_TINY = 2.0**-60  # below it, the pole at 0 is all there is
# How many terms of the zeta function are added one by one, and how many corrections follow the integral of the rest.
_ZETA_TERMS = {float32: (5, 4), float64: (10, 10)}


def steps_down(x: Scalar) -> tuple[Scalar, Scalar]:
    """The whole k that brings x - k into [1, 2.5], and the product of x - 1 ... x - k, which is x for k = -1."""
    steps = select(x < 2.5, select(x < 1, x.like(-1), 0), select(x < 3.5, x.like(1), 2))
    return steps, select(x < 2.5, select(x < 1, x, 1), select(x < 3.5, x - 1, (x - 1) * (x - 2)))


def lgamma(x: Scalar) -> Scalar:
    of_size = positive_lgamma(abs(x))
    return rarely(x < -_TINY, _reflected_lgamma, [x, of_size], of_size)


def positive_lgamma(x: Scalar) -> Scalar:
    steps, product = steps_down(x)
    is_large = x >= ASYMPTOTIC
    logarithm = log(select(is_large, x, product))
    series = (x - (steps + 2)) * polynomial(x - (steps + 1.75), fitted.LGAMMA[x.dtype])
    near = fma(x - (steps + 1), series, select(x < 1, -logarithm, logarithm))
    inverse = 1 / at_most(x, 2.0**30)
    rest = fma(inverse, polynomial(inverse * inverse, fitted.LGAMMA_TAIL[x.dtype]), LOG_2PI / 2 - 0.5)
    return select(is_large, fma(x - 0.5, logarithm - 1, rest), near)


def _reflected_lgamma(x: Scalar, of_size: Scalar) -> Scalar:
    fraction = x - x.unary("rint")
    result = -log(abs(x * (1 / math.pi) * sin_of_half_turns(fraction))) - of_size
    return select(abs(fraction) > 0, result, math.inf)


def digamma(x: Scalar) -> Scalar:
    of_size = positive_digamma(abs(x))
    return rarely(bits_of(x) < 0, _reflected_digamma, [x, of_size], of_size)


def positive_digamma(x: Scalar) -> Scalar:
    steps, product = steps_down(x)
    is_large = x >= ASYMPTOTIC
    # The sum of the steps' reciprocals, or the reciprocal that Stirling's series needs.
    quotient = select(is_large, 1, select(x < 3.5, steps, fma(x, 2, -3))) / select(is_large, x, product)
    root, root_low = fitted.DIGAMMA_ROOT[x.dtype]
    near = fma(x - (steps + root) - root_low, polynomial(x - (steps + 1.75), fitted.DIGAMMA[x.dtype]), quotient)
    far = fma(quotient, fma(quotient, polynomial(quotient * quotient, fitted.DIGAMMA_TAIL[x.dtype]), -0.5), log(x))
    return select(is_large, far, near)


def _reflected_digamma(x: Scalar, of_size: Scalar) -> Scalar:
    fraction = x - x.unary("rint")
    result = (of_size - 1 / x) - math.pi / tan_of_half_turns(fraction)
    return select(x > -_TINY, -of_size, select(fraction.eq(0), math.nan, result))


def polygamma(x: Scalar, order: int) -> Scalar:
    """A derivative of digamma, (-1)^(order + 1) order! zeta(order + 1, x), computed in float64."""
    terms = _ZETA_TERMS[x.dtype]

    def zeta(x: Scalar) -> Scalar:
        return _zeta_times_factorial(x, order, *terms)

    def of_negative(x: Scalar, beyond: Scalar) -> Scalar:
        """The terms right of 0, and those left of it: all of them, less those `beyond` x."""
        floor = x.unary("floor")
        left = zeta((floor + 1) - x) - beyond
        return zeta(x - floor) + (left if order % 2 else -left)

    wide = x.cast(float64)
    usual = zeta(select(wide < 0, 1 - wide, abs(wide)))
    size = rarely(wide < 0, of_negative, [wide, usual], usual)
    return (size if order % 2 else -size).cast(x.dtype)


def _zeta_times_factorial(x: Scalar, order: int, direct: int, corrections: int) -> Scalar:
    """Euler and Maclaurin's sum. Each power takes its share of the factorial, which keeps both in range."""
    share = 1 << (math.factorial(order).bit_length() // (order + 1))
    weights = [bernoulli(2 * k) * math.perm(order + 2 * k - 1, 2 * k - 1) for k in range(1, corrections + 1)]
    series = [float(weight / math.factorial(2 * k + 2)) for k, weight in enumerate(weights)]
    inverse = 1 / (x + direct)
    tail = fma(fma(polynomial(inverse * inverse, series), inverse, 0.5), inverse, 1 / order)
    total: Scalar = _whole_power(inverse * share, order) * (tail * share)
    for k in reversed(range(direct)):
        total += _whole_power(share / (x + k), order + 1)
    return total * float(math.factorial(order) / share ** (order + 1))


def _whole_power(base: Scalar, exponent: int) -> Scalar:
    result = base
    for digit in f"{exponent:b}"[1:]:
        result = result * result * base if digit == "1" else result * result
    return result


@cache
def bernoulli(n: int) -> Fraction:
    return Fraction(-sum(math.comb(n + 1, k) * bernoulli(k) for k in range(n)), n + 1) if n else Fraction(1)

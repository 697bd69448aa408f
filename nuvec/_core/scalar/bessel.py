"""Recipes for Bessel functions of order 0 and 1: a polynomial in x^2 near the origin, and one in 1/x beyond."""

from __future__ import annotations

from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar.code import Scalar, fma, lazily, select
from nuvec._core.scalar.float_tools import at_most, polynomial
from nuvec._core.scalar.smooth import cos, exp, sin


def _near(x: Scalar, order: int, series: Scalar) -> Scalar:
    even = fma(x * x, series, 1)
    return x * (0.5 * even) if order else even


def _signed(x: Scalar, order: int, of_size: Scalar) -> Scalar:
    return select(x < 0, -of_size, of_size) if order else of_size


def modified(x: Scalar, order: int, scaled: bool) -> Scalar:
    """I(x), or exp(-|x|) I(x)."""
    series, tail = [(fitted.I0, fitted.I0_TAIL), (fitted.I1, fitted.I1_TAIL)][order]
    size, near = abs(x), _near(x, order, polynomial(x * x, series[x.dtype]))

    def far() -> Scalar:
        finite = size if scaled else at_most(size, 720)
        result = _signed(x, order, polynomial(1 / finite - 1 / 18, tail[x.dtype]) / finite.unary("sqrt"))
        if scaled:
            return result
        root = exp(0.5 * finite)  # exp(x) overflows before the result does
        return result * root * root

    return lazily(size > 9, far, near * exp(-size) if scaled else near)


def first_kind(x: Scalar, order: int) -> Scalar:
    series, *hankel = [(fitted.J0, fitted.J0_P, fitted.J0_Q), (fitted.J1, fitted.J1_P, fitted.J1_Q)][order]
    size = abs(x)

    def far() -> Scalar:
        """The phase of pi/4 is in the factors, since subtracting it from a large x would round it away."""
        inverse = 1 / size
        p, q = (polynomial(inverse * inverse, table[x.dtype]) for table in hankel)
        first, second = (sin(size), -cos(size)) if order else (cos(size), sin(size))
        wave = fma(fma(q, inverse, p), first, fma(-q, inverse, p) * second)
        return _signed(x, order, wave / size.unary("sqrt"))

    return lazily(size > 5, far, _near(x, order, polynomial(fma(x, x, -16), series[x.dtype])))

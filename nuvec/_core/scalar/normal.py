"""Recipes for the tails of the normal distribution. All are made from the scaled erfc, which never underflows."""

from __future__ import annotations

import math

from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar import exp_log
from nuvec._core.scalar.code import Scalar, fma, lazily, rarely, select
from nuvec._core.scalar.float_tools import at_least, at_most, by_width, exact_product, flip_sign, polynomial, sign_bit
from nuvec._core.scalar.smooth import exp, magnitude
from nuvec._core.scalar.special import ERFINV_GAP, central_erfinv, erfinv_tail

ROOT_HALF = math.sqrt(0.5)


def positive_erfcx(x: Scalar) -> Scalar:
    # t = x / (x + 3), in the form whose derivative does not cancel.
    share = select(x < 3, x, -3) / (x + 3)
    t = select(x < 3, share, 1 + share)
    return fma(t * 0.5, polynomial(t - 0.5, fitted.ERFCX[x.dtype]), 0.5) / (x + 0.5)


def _exp_of_square(x: Scalar, factor: float) -> Scalar:
    """exp(factor x^2), without the error that rounding the square would bring."""
    size = at_most(magnitude(x), 40)
    exponent, rest = exact_product(size * factor, size)
    power = exp(exponent)
    return select(power < math.inf, fma(power, rest, power), power)


def erfcx(x: Scalar) -> Scalar:
    of_size = positive_erfcx(magnitude(x))
    return lazily(x < 0, lambda: fma(_exp_of_square(x, 1), 2, -of_size), of_size)


def _scaled_tail(x: Scalar) -> tuple[Scalar, Scalar]:
    """Two factors of the probability beyond |x|. The second is exp(-x^2 / 2)."""
    return 0.5 * positive_erfcx(magnitude(x) * ROOT_HALF), _exp_of_square(x, -0.5)


def ndtr(x: Scalar) -> Scalar:
    scaled, bell = _scaled_tail(x)
    return select(x < 0, scaled * bell, fma(-scaled, bell, 1))


def log_ndtr(x: Scalar) -> Scalar:
    scaled, bell = _scaled_tail(x)
    # One logarithm serves both sides: what `scaled - 1` rounds away is nothing beside x^2.
    logarithm = exp_log.log1p(select(x < 0, at_least(scaled, by_width(x, 2.0**-23, 2.0**-52)) - 1, -scaled * bell))
    return select(x < 0, fma(x * -0.5, x, logarithm), logarithm)


def log_ndtr_slope(x: Scalar) -> Scalar:
    scaled, bell = _scaled_tail(x)
    return select(x < 0, 1, bell) * (1 / math.sqrt(2 * math.pi)) / select(x < 0, scaled, fma(-scaled, bell, 1))


def ndtri(p: Scalar) -> Scalar:
    """sqrt(2) erfinv(2 p - 1), where 1 - (2 p - 1)^2 comes straight from p."""
    x, gap = fma(p, 2, -1), 4 * fma(-p, p, p)
    usual = central_erfinv(x, -exp_log.log_of_normal(gap))
    return math.sqrt(2) * rarely(~(gap >= ERFINV_GAP), _far_erfinv, [x, gap], usual)


def _far_erfinv(x: Scalar, gap: Scalar) -> Scalar:
    w = -exp_log.log(gap)
    root, t = w.unary("sqrt"), exp_log.log_of_normal(w) - by_width(x, 3.75, 5)
    far = select(gap.eq(0), w, fma(root, polynomial(t, fitted.ERFINV_FAR[x.dtype]), root))
    return flip_sign(select(w < by_width(x, 16, 36), erfinv_tail(w), far), sign_bit(x))

"""Exponentials, logarithms, trigonometry and special functions. Integers are converted to the default float."""

from __future__ import annotations

import math
from collections.abc import Callable

from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import transcendental as tr
from nuvec._core.primitives.sources import full
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.ops.promotion import binary, operands, unary

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cbrt", "cos", "cosh", "deg2rad", "degrees", "digamma", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "hypot", "lgamma", "log", "log1p", "log2", "log10", "logaddexp", "polygamma", "rad2deg", "radians",
    "sigmoid", "sin", "sinc", "sinh", "tan", "tanh",
]  # fmt: skip

_MAX_POLYGAMMA_ORDER = 1000  # beyond it, the recipe's constants leave float64
_SINC_TERMS = 8  # of its series, which serves within 1/2 of 0, where the derivatives of sin(t) / t cancel


def _sinc(x: Node) -> Node:
    wide = ew.widen(x)
    t, whole = ew.multiply(wide, math.pi), ew.rint(wide)
    half_turns = ew.select(ew.equal(ew.remainder(whole, 2), 0), ew.subtract(wide, whole), ew.subtract(whole, wide))
    sine = ew.sin(ew.multiply(half_turns, math.pi))  # exactly 0 at the integers
    square, series = ew.multiply(t, t), full(t.type, 1)
    for k in range(_SINC_TERMS, 0, -1):
        series = ew.subtract(1, ew.multiply(series, ew.multiply(square, 1 / (2 * k * (2 * k + 1)))))
    is_small = ew.less(ew.absolute(t), 0.5)
    return ew.cast(ew.select(is_small, series, ew.divide(sine, ew.select(is_small, 1, t))), x.dtype)


def _times(factor: float) -> Callable[[Node], Node]:
    return lambda x: ew.cast(ew.multiply(ew.widen(x), factor), x.dtype)


exp = unary("exp", "fc", ew.exp, "e to the power of `x`.")
exp2 = unary("exp2", "fc", tr.exp2, "2 to the power of `x`.")
expm1 = unary("expm1", "fc", ew.expm1, "`exp(x) - 1`, accurate near 0.")
log = unary("log", "fc", ew.log, "The natural logarithm.")
log2 = unary("log2", "fc", tr.log2, "The logarithm to base 2.")
log10 = unary("log10", "fc", tr.log10, "The logarithm to base 10.")
log1p = unary("log1p", "fc", ew.log1p, "`log(1 + x)`, accurate near 0.")
logaddexp = binary("logaddexp", "f", tr.logaddexp, "`log(exp(x1) + exp(x2))` without overflow.")
sigmoid = unary("sigmoid", "f", ew.sigmoid, "`1 / (1 + exp(-x))`.")
cbrt = unary("cbrt", "f", tr.cbrt, "The real cube root.")
hypot = binary("hypot", "f", tr.hypot, "`sqrt(x1**2 + x2**2)` without overflow. Its gradient at the origin is 0.")

sin = unary("sin", "fc", ew.sin, "The sine of radians.", float64)
cos = unary("cos", "fc", ew.cos, "The cosine of radians.", float64)
tan = unary("tan", "fc", tr.tan, "The tangent of radians.", float64)
asin = unary("asin", "fc", tr.asin, "The inverse sine, from -pi/2 to pi/2.")
acos = unary("acos", "fc", tr.acos, "The inverse cosine, from 0 to pi.")
atan = unary("atan", "fc", tr.atan, "The inverse tangent, from -pi/2 to pi/2.")
atan2 = binary("atan2", "f", tr.atan2, "The angle, from -pi to pi, of the point `x2` across and `x1` up.")
sinc = unary("sinc", "f", _sinc, "`sin(pi x) / (pi x)`, and 1 at 0.")
degrees = unary("degrees", "f", _times(180 / math.pi), "From radians to degrees.")
radians = unary("radians", "f", _times(math.pi / 180), "From degrees to radians.")

sinh = unary("sinh", "fc", tr.sinh, "The hyperbolic sine.")
cosh = unary("cosh", "fc", tr.cosh, "The hyperbolic cosine.")
tanh = unary("tanh", "fc", ew.tanh, "The hyperbolic tangent.")
asinh = unary("asinh", "fc", tr.asinh, "The inverse hyperbolic sine.")
acosh = unary("acosh", "fc", tr.acosh, "The inverse hyperbolic cosine, whose real part is not negative.")
atanh = unary("atanh", "fc", tr.atanh, "The inverse hyperbolic tangent.")

erf = unary("erf", "f", ew.erf, "The error function.")
erfc = unary("erfc", "f", tr.erfc, "`1 - erf(x)`, accurate for large `x`.")
erfinv = unary("erfinv", "f", ew.erfinv, "The inverse of the error function.")
lgamma = unary("lgamma", "f", tr.lgamma, "The logarithm of the magnitude of the gamma function.")
digamma = unary("digamma", "f", tr.polygamma(0), "The derivative of `lgamma`.")


@op
def polygamma(n: int, x: ArrayLike, /) -> Array:
    """The derivative of order `n` of `digamma`. `n` is a Python integer.

    >>> nv.polygamma(1, 1.0)
    array(1.644934, dtype=float32)
    """
    order = as_int(n, "n")
    if not 0 <= order <= _MAX_POLYGAMMA_ORDER:
        raise InvalidValueError("", f"n must be from 0 to {_MAX_POLYGAMMA_ORDER}, not {order}")
    return wrap(tr.polygamma(order)(*operands((x,), "f")))


# Other libraries' spellings.
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
rad2deg, deg2rad = degrees, radians

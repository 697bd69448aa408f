"""The element-wise functions of floats that the rest of nuvec is not built on.

No derivative squares its argument where the square could overflow although the derivative does not.
"""

from __future__ import annotations

import math
from functools import cache, partial

from nuvec._core.base.dtypes import is_complex
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import STEEP
from nuvec._core.graph.schema import Fields, OpSchema, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import add, divide, multiply, negative, subtract
from nuvec._core.primitives.elementwise_records import Builder, analytic, by, op, unchanged
from nuvec._core.scalar import arithmetic, complex_functions, exp_log, special, trigonometric
from nuvec._core.scalar.float_tools import LOG_2, LOG_10

_MAX_SAVED_ORDER = 32  # of polygamma


def _over_roots(a: Node, b: Node) -> Node:
    return divide(divide(1, ew.sqrt(a)), ew.sqrt(b))


def _asin_slope(x: Node) -> Node:
    if is_complex(x.dtype):  # two roots put the cuts where asin has them; negating keeps the side that a zero picks
        return _over_roots(_plus_one(negative(x)), _plus_one(x))
    return divide(1, ew.sqrt(multiply(subtract(1, x), add(1, x))))


def _atanh_slope(x: Node) -> Node:
    return divide(divide(1, subtract(1, x)), add(1, x))


def _plus_one(z: Node) -> Node:
    """Unlike `z + 1`, this keeps the sign of a zero imaginary part."""
    return ew.make_complex(add(ew.real(z), 1), ew.imag(z)) if is_complex(z.dtype) else add(z, 1)


def _times_i(z: Node) -> Node:
    return ew.make_complex(negative(ew.imag(z)), ew.real(z))


def direction(side: Node, length: Node) -> Node:
    """`side / length`, with the limit for an infinite side, and 0 where the length is 0."""
    quotient = divide(side, ew.select(ew.equal(length, 0), math.inf, length))
    return ew.select(ew.equal(ew.absolute(side), math.inf), ew.sign(side), quotient)


def _over_square(side: Node, a: Node, b: Node) -> Node:
    """`side / (a^2 + b^2)`, and 0 at the origin."""
    length = hypot(a, b)
    return divide(direction(side, length), ew.select(ew.equal(length, 0), math.inf, length))


def _share_of_sum(own: Node, other: Node) -> Node:
    """exp(own) / (exp(own) + exp(other)). Equal infinities share equally."""
    are_infinite = ew.bitwise_and(ew.equal(own, other), ew.equal(ew.absolute(own), math.inf))
    return ew.sigmoid(ew.select(are_infinite, 0, subtract(own, other)))


exp2 = analytic(exp_log, complex_functions, "exp2", lambda y, x: multiply(y, LOG_2))
log2 = analytic(exp_log, complex_functions, "log2", lambda y, x: divide(1 / LOG_2, x), STEEP)
log10 = analytic(exp_log, complex_functions, "log10", lambda y, x: divide(1 / LOG_10, x), STEEP)
tan = analytic(trigonometric, complex_functions, "tan", lambda y, x: add(1, multiply(y, y)))
sinh: Builder = analytic(trigonometric, complex_functions, "sinh", lambda y, x: cosh(x))
cosh: Builder = analytic(trigonometric, complex_functions, "cosh", lambda y, x: sinh(x))
asin = analytic(trigonometric, complex_functions, "asin", lambda y, x: _asin_slope(x), STEEP)
acos = analytic(trigonometric, complex_functions, "acos", lambda y, x: negative(_asin_slope(x)), STEEP)
atan = analytic(
    trigonometric,
    complex_functions,
    "atan",
    lambda y, x: _atanh_slope(_times_i(x)) if is_complex(x.dtype) else divide(1, add(1, multiply(x, x))),
)
asinh = analytic(
    trigonometric,
    complex_functions,
    "asinh",
    lambda y, x: _asin_slope(_times_i(x)) if is_complex(x.dtype) else divide(1, hypot(x, 1)),
)
acosh = analytic(
    trigonometric, complex_functions, "acosh", lambda y, x: _over_roots(subtract(x, 1), _plus_one(x)), STEEP
)
atanh = analytic(trigonometric, complex_functions, "atanh", lambda y, x: _atanh_slope(x))

atan2 = op(
    "atan2",
    trigonometric.atan2,
    by(lambda angle, y, x: _over_square(x, x, y)),
    by(lambda angle, y, x: negative(_over_square(y, x, y))),
    costly=True,
)
hypot: Builder = op(
    "hypot", arithmetic.hypot, by(lambda y, a, b: direction(a, y)), by(lambda y, a, b: direction(b, y)), costly=True
)
logaddexp = op(
    "logaddexp",
    exp_log.log_add_exp,
    by(lambda y, a, b: _share_of_sum(a, b)),
    by(lambda y, a, b: _share_of_sum(b, a)),
    costly=True,
)
half_power = op(
    "power", arithmetic.half_power, by(lambda y, x: divide(0.5, y)), costly=True, hazard=STEEP, saved_as="half_power"
)
cbrt: Builder = op("cbrt", exp_log.cbrt, by(lambda y, x: divide(1 / 3, multiply(y, y))), costly=True, hazard=STEEP)
erfc = op(
    "erfc",
    special.erfc,
    by(lambda y, x: multiply(ew.exp(negative(multiply(x, x))), -2 / math.sqrt(math.pi))),
    costly=True,
)


def _read_polygamma(fields: Fields, x: Node) -> Node:
    require_dtype(x.dtype, "f")
    return polygamma(fields.integer("order", 0, _MAX_SAVED_ORDER))(x)


@cache
def polygamma(order: int) -> Builder:
    """The builder of a derivative of digamma, which is itself the one of order 0."""
    name, recipe = ("polygamma", partial(special.polygamma, order=order)) if order else ("digamma", special.digamma)
    schema = (
        OpSchema("polygamma", 1, _read_polygamma, lambda op: {"order": order}) if order <= _MAX_SAVED_ORDER else None
    )
    return op(name, recipe, by(lambda y, x: polygamma(order + 1)(x)), costly=True, saved_as=schema)


lgamma = op("lgamma", special.lgamma, by(lambda y, x: polygamma(0)(x)), costly=True)
copysign = op("copysign", arithmetic.copy_sign, by(lambda y, a, b: multiply(ew.sign(a), ew.sign(y))), None)
fmod: Builder = op(
    "fmod", arithmetic.fmod, unchanged, by(lambda y, a, b: ew.rint(divide(subtract(y, a), b))), costly=True
)
# The second operand's value, with the first one's derivative.
nudged = op("nextafter", lambda x, value: value, unchanged, None, saved_as="nudged")

"""Rounding to nearest, and the functions that work on a float's sign, neighbours and limits."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import canonical, extremes, float32, float_info, int32, is_inexact
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import transcendental
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast_into, stop_gradient
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.promotion import binary, on_each_part, unary

__all__ = ["around", "copysign", "heaviside", "nan_to_num", "nextafter", "rint", "round", "signbit"]


def _bits(x: Node) -> Node:
    return ew.bitcast(x, canonical(f"i{x.dtype.itemsize}"))


def _next_after(x: Node, target: Node) -> Node:
    """Neighbouring floats of one sign have neighbouring bit patterns."""
    start = ew.select(ew.equal(x, 0), transcendental.copysign(x, target), x)
    bits = _bits(start)
    shrinks = ew.bitwise_xor(ew.less(target, x), ew.less(bits, 0))
    moved = ew.bitcast(ew.add(bits, ew.select(shrinks, full(bits.type, -1), 1)), x.dtype)
    differ = ew.bitwise_or(ew.less(x, target), ew.less(target, x))
    return transcendental.nudged(x, ew.select(differ, moved, ew.select(ew.equal(x, x), target, x)))


def _step(x: Node, at_zero: Node) -> Node:
    return ew.select(ew.equal(x, 0), at_zero, ew.maximum(ew.sign(x), 0))


rint = unary("rint", "fc", lambda x: on_each_part(ew.rint, x), "Round to a whole number, ties to even, as a float.")
signbit = unary("signbit", "f", lambda x: ew.less(_bits(x), 0), "Whether the sign is negative, as that of -0.0 is.")
copysign = binary("copysign", "f", transcendental.copysign, "The magnitude of `x1` with the sign of `x2`.")
nextafter = binary(
    "nextafter", "f", _next_after, "The next float from `x1` towards `x2`. Its derivative is that of `x1`.", None
)
heaviside = binary("heaviside", "f", _step, "0 where `x1` is negative, 1 where it is positive, and `x2` where it is 0.")


@op
def nan_to_num(x: ArrayLike, /, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None) -> Array:
    """Replace NaN and the infinities, the latter by default with the largest finite numbers of their signs.

    >>> nv.nan_to_num([nv.nan, nv.inf], posinf=9.0)
    array([0., 9.], dtype=float32)
    """

    def replaced(part: Node) -> Node:
        largest, result = float(float_info(part.dtype).max), part
        for found, value in (
            (ew.not_equal(part, part), nan),
            (ew.equal(part, math.inf), largest if posinf is None else posinf),
            (ew.equal(part, -math.inf), -largest if neginf is None else neginf),
        ):
            result = ew.select(found, broadcast_into(as_node(value, part.dtype, part.device), part.shape), result)
        return result

    node = as_node(x)
    return wrap(on_each_part(replaced, node) if is_inexact(node.dtype) else node)


@op
def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """Round to `decimals` places, ties to even.

    >>> nv.round([0.25, 0.37], 1)
    array([0.2, 0.4], dtype=float32)
    """
    node, places = as_node(x), as_int(decimals, "decimals")
    if not is_inexact(node.dtype):
        return wrap(node if places >= 0 else _rounded_integers(node, -places))
    return wrap(ew.cast(on_each_part(lambda part: _rounded_floats(part, places), ew.widen(node)), node.dtype))


def _rounded_floats(x: Node, places: int) -> Node:
    if not places:
        return ew.rint(x)
    scale = float(10 ** min(abs(places), 38 if x.dtype is float32 else 308))
    if places < 0:
        return ew.multiply(ew.rint(ew.divide(x, scale)), scale)
    scaled = ew.multiply(x, scale)  # where this has no fraction, there were no decimals to drop
    has_fraction = ew.less(ew.absolute(scaled), 2 / float(float_info(x.dtype).eps))
    return ew.select(has_fraction, ew.divide(ew.rint(scaled), scale), stop_gradient(x))


def _rounded_integers(x: Node, digits: int) -> Node:
    wide, step = ew.cast(x, int32 if x.dtype.itemsize < 4 else x.dtype), 10 ** min(digits, 20)
    if step > extremes(wide.dtype)[1]:
        return full(x.type, 0)
    below = ew.floor_divide(wide, step)
    goes_up = ew.less(step // 2, ew.add(ew.remainder(wide, step), ew.bitwise_and(below, 1)))
    return ew.cast(ew.multiply(ew.add(below, ew.cast(goes_up, wide.dtype)), step), x.dtype)


# Other libraries' spellings.
around = round

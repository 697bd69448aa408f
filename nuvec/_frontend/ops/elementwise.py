"""Element-wise arithmetic and rounding. Operands broadcast; Python numbers take the array's dtype."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, overload

from nuvec._core.base.dtypes import (
    bool_,
    canonical,
    extremes,
    float32,
    float64,
    float_info,
    int8,
    int32,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
)
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import transcendental
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import atan2
from nuvec._core.primitives.views import broadcast_into, stop_gradient
from nuvec._frontend.arrays.arguments import StreamLike, as_int
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import aligned, as_float, as_node, device_of, promoted
from nuvec._frontend.ops.promotion import (
    ANY,
    REAL,
    TYPED,
    binary,
    matching,
    on_each_part,
    operands,
    promoting,
    real_only,
    rounds_integers,
    saturated,
    unary,
)
from nuvec._frontend.ops.transcendental import degrees

__all__ = [
    "abs", "absolute", "add", "angle", "around", "ceil", "clip", "conj", "conjugate", "copysign", "divide", "divmod",
    "fabs", "floor", "floor_divide", "fmax", "fmin", "fmod", "frexp", "heaviside", "imag", "isfinite", "isinf", "isnan",
    "isneginf", "isposinf", "ldexp", "maximum", "minimum", "mod", "multiply", "nan_to_num", "negative", "nextafter",
    "positive", "pow", "power", "real", "reciprocal", "remainder", "rint", "round", "rsqrt", "sign", "signbit", "sqrt",
    "square", "subtract", "true_divide", "trunc", "where",
]  # fmt: skip

_MAX_MULTIPLIED_POWER = 4  # beyond it, repeated products round worse than `power`
_MAX_MULTIPLIED_COMPLEX_POWER = 100  # which goes through an angle, and so is never exact


def _or_logical(numeric: Callable[..., Node], logical: Callable[..., Node]) -> Callable[..., Node]:
    return lambda a, b: logical(a, b) if a.dtype is bool_ else numeric(a, b)


def _floats_only(build: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: build(x) if is_float(x.dtype) else x


def _as_small_integers(build: Callable[..., Node]) -> Callable[..., Node]:
    """NumPy computes these on bool as int8."""
    return lambda *nodes: build(*(ew.cast(x, int8) if x.dtype is bool_ else x for x in nodes))


def _magnitude(x: Node) -> Node:
    if is_complex(x.dtype):
        return transcendental.hypot(ew.real(x), ew.imag(x))
    return x if x.dtype.kind in "bu" else ew.absolute(x)


def _sign(x: Node) -> Node:
    if not is_complex(x.dtype):
        return ew.sign(x)
    size = _magnitude(x)  # scaling keeps it from overflowing, and from losing bits among the subnormals
    factor = ew.select(ew.less(size, 1), full(size.type, 2.0**60), 0.5)
    scaled = on_each_part(lambda part: ew.multiply(part, factor), x)
    length = _magnitude(scaled)
    return on_each_part(
        lambda part: ew.select(ew.equal(length, 0), 0, transcendental.direction(part, length)),
        ew.select(_is_nan(x), full(x.type, complex(math.nan, math.nan)), scaled),
    )


def _is_nan(x: Node) -> Node:
    return ew.not_equal(x, x)


def _is_infinite(x: Node) -> Node:
    if is_complex(x.dtype):
        return ew.bitwise_or(_is_infinite(ew.real(x)), _is_infinite(ew.imag(x)))
    return ew.equal(ew.absolute(x), math.inf)


def finite_mask(x: Node) -> Node:
    if is_complex(x.dtype):
        return ew.bitwise_and(finite_mask(ew.real(x)), finite_mask(ew.imag(x)))
    return ew.less(ew.absolute(x), math.inf) if is_float(x.dtype) else full(x.type.with_dtype(bool_), True)


def _skipping_nan(pick: Callable[..., Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: ew.select(_is_nan(a), b, ew.select(_is_nan(b), a, pick(a, b)))


def _truncated_remainder(a: Node, b: Node) -> Node:
    if is_float(a.dtype):
        return transcendental.fmod(a, b)
    floored = ew.remainder(a, b)
    signs_differ = ew.bitwise_xor(ew.less(a, 0), ew.less(b, 0))
    return ew.select(ew.bitwise_and(signs_differ, ew.not_equal(floored, 0)), ew.subtract(floored, b), floored)


# Sums and remainders cancel leading digits, so long integers meet floats in float64.
add = binary("add", ANY, _or_logical(ew.add, ew.bitwise_or), "`x1 + x2`. Integers wrap.", float64)
subtract = binary("subtract", "iufc", ew.subtract, "`x1 - x2`.", float64)
multiply = binary("multiply", ANY, _or_logical(ew.multiply, ew.bitwise_and), "`x1 * x2`.")
divide = binary("divide", "fc", ew.divide, "`x1 / x2`. Integers give the default float.")
floor_divide = binary(
    "floor_divide", REAL, _as_small_integers(ew.floor_divide), "`x1 // x2`. An integer divided by 0 gives 0.", float64
)
remainder = binary("remainder", REAL, _as_small_integers(ew.remainder), "`x1 % x2`, with the sign of `x2`.", float64)
fmod = binary("fmod", REAL, _as_small_integers(_truncated_remainder), "The remainder with the sign of `x1`.", float64)
fmax = binary("fmax", REAL, _skipping_nan(ew.maximum), "The larger; a NaN gives way to the other operand.")
fmin = binary("fmin", REAL, _skipping_nan(ew.minimum), "The smaller; a NaN gives way to the other operand.")
maximum = binary("maximum", REAL, ew.maximum, "The larger, or NaN if either is. A tie shares the gradient.")
minimum = binary("minimum", REAL, ew.minimum, "The smaller, or NaN if either is. A tie shares the gradient.")

negative = unary("negative", "iufc", ew.negative, "`-x`.")
positive = unary("positive", "iufc", lambda x: x, "`+x`.")
abs = unary("abs", ANY, _magnitude, "The magnitude, which is real.")
fabs = unary("fabs", "f", ew.absolute, "The magnitude of real numbers, as a float.")
sign = unary("sign", "iufc", _sign, "`x / abs(x)`, and 0 for 0: for real numbers -1, 0 or 1.")
square = unary("square", ANY, _as_small_integers(lambda x: ew.multiply(x, x)), "`x * x`.")
reciprocal = unary("reciprocal", "fc", lambda x: ew.divide(1, x), "`1 / x`.")
sqrt = unary("sqrt", "fc", ew.sqrt, "The square root.")
rsqrt = unary("rsqrt", "fc", lambda x: ew.cast(ew.divide(1, ew.sqrt(ew.widen(x))), x.dtype), "`1 / sqrt(x)`.")
floor = unary("floor", REAL, _floats_only(ew.floor), "Round down.")
ceil = unary("ceil", REAL, _floats_only(ew.ceil), "Round up.")
trunc = unary("trunc", REAL, _floats_only(ew.trunc), "Round towards zero.")
isnan = unary("isnan", ANY, _is_nan, "Whether each element is NaN.")
isinf = unary("isinf", "fc", _is_infinite, "Whether each element is infinite.")
isfinite = unary("isfinite", ANY, finite_mask, "Whether each element is neither infinite nor NaN.")
isposinf = unary("isposinf", "f", lambda x: ew.equal(x, math.inf), "Whether each element is positive infinity.")
isneginf = unary("isneginf", "f", lambda x: ew.equal(x, -math.inf), "Whether each element is negative infinity.")


@op_giving(2)
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`.

    >>> nv.divmod(7, 2)
    (array(3, dtype=int64), array(1, dtype=int64))
    """
    return floor_divide(x1, x2), remainder(x1, x2)


@op
def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. A small whole Python exponent becomes multiplications.

    >>> nv.power([2.0, 3.0], 2)
    array([4., 9.], dtype=float32)
    """
    base, exponent = matching(x1, x2, "iufc") or (
        ew.cast(x, int8) if x.dtype is bool_ else x for x in operands((x1, x2), ANY)
    )
    if x2.__class__ in (int, float):
        if x2 < 0 and is_integer(base.dtype):
            raise InvalidValueError("", f"{base.dtype} has no negative powers; convert to a float with astype")
        if x2 == 0.5:
            return wrap(ew.sqrt(base) if is_complex(base.dtype) else transcendental.half_power(base))
        if x2 == -1:
            return wrap(ew.divide(1, base))
        most = _MAX_MULTIPLIED_COMPLEX_POWER if is_complex(base.dtype) else _MAX_MULTIPLIED_POWER
        if 0 <= x2 <= most and x2 == int(x2):
            return wrap(ew.cast(_multiplied(ew.widen(base), int(x2)), base.dtype))
    if is_float(base.dtype) and rounds_integers([x2], base.dtype):  # rounding could make an odd exponent even
        return wrap(promoting(ew.power, (x1, x2), ANY, float64))
    return wrap(ew.power(base, exponent))


def _multiplied(base: Node, exponent: int) -> Node:
    if exponent < 2:
        return base if exponent else full(base.type, 1)
    half = _multiplied(base, exponent // 2)
    squared = ew.multiply(half, half)
    return ew.multiply(squared, base) if exponent % 2 else squared


@overload
def where(condition: ArrayLike, /, *, stream: StreamLike = None) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /, *, stream: StreamLike = None) -> Array: ...
@op
def where(condition: ArrayLike, x1: ArrayLike = None, x2: ArrayLike = None, /) -> Any:
    """`x1` where the condition holds, else `x2`. The side that is not picked adds zero to gradients, never NaN.

    With only a condition, this is `nonzero`.

    >>> nv.where([True, False], [1.0, 2.0], 0)
    array([1., 0.], dtype=float32)
    """
    if x1 is None and x2 is None:
        return OPS["nonzero"](condition)
    choices = matching(x1, x2, ANY) or promoted((x1, x2), device=device_of(condition))
    return wrap(ew.select(*aligned([as_node(condition, bool_, choices[0].device), *choices])))


@op
def clip(
    x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None, *, a_min: ArrayLike = None, a_max: ArrayLike = None
) -> Array:
    """Limit `x` to the range from `min` to `max`, which `a_min` and `a_max` also spell. Either may be None.

    The result has the dtype of `x`, unless a bound is of a higher kind, such as a float for an integer `x`.

    >>> nv.clip([-2.0, 0.5, 3.0], 0, 1)
    array([0. , 0.5, 1. ], dtype=float32)
    """
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise InvalidValueError("", "a bound is given twice; use min and max, or a_min and a_max")
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    if isinstance(x, TYPED):
        low, high = _bound_for(x, low), _bound_for(x, high)
    result = x if low is None else maximum(x, low)
    return wrap(as_node(result)) if high is None else minimum(result, high)


def _bound_for(x: Any, bound: ArrayLike) -> ArrayLike:
    """A bound of the same kind as `x`, as the nearest value of its dtype."""
    dtype = canonical(x.dtype)
    if bound.__class__ is int and is_integer(dtype):
        lowest, highest = extremes(dtype)
        return min(max(bound, lowest), highest)
    if not isinstance(bound, TYPED):
        return bound
    node = as_node(bound, None, device_of(x))
    is_alike = is_integer(node.dtype) if is_integer(dtype) else is_float(dtype) and is_float(node.dtype)
    return wrap(saturated(node, dtype) if is_alike else node)


real = unary("real", ANY, ew.real, "The real part.")
imag = unary("imag", ANY, ew.imag, "The imaginary part, which is 0 for real numbers.")
conj = unary("conj", ANY, ew.conj, "The complex conjugate.")


@op
def angle(z: ArrayLike, /, deg: bool = False) -> Array:
    """The angle from the positive real axis, from -pi to pi, or in degrees if `deg`.

    >>> nv.angle([1j, -1], deg=True)
    array([ 90., 180.], dtype=float32)
    """
    node = as_float(z)
    radians = wrap(atan2(ew.imag(node), ew.real(node)))
    return degrees(radians) if deg else radians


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
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2 ** x2` for integers `x2`, rounded once, and with no overflow on the way.

    >>> nv.ldexp(0.75, [2, -1])
    array([3.   , 0.375], dtype=float32)
    """
    device = device_of(x1, x2)
    (x,), exponents = promoted([x1], floating=True, device=device), as_node(x2, None, device)
    if is_inexact(exponents.dtype):
        raise InvalidTypeError("", f"the exponents must be integers, not {exponents.dtype}")
    result = wrap(ew.widen(real_only(x)))
    info, left = float_info(result.dtype), wrap(saturated(exponents, int32)).astype(_bits(result._read()).dtype)
    for is_last in (False, False, True):
        # An early step down leaves so much to the last that, if it rounds, the result is 0 anyway.
        lowest = info.minexp + (not is_last) * (info.nmant + 1)
        step = where(left < info.minexp, lowest, clip(left, info.minexp, info.maxexp - 1) * (is_last | (left > 0)))
        result, left = result * ((step + info.maxexp - 1) << info.nmant).view(result.dtype), left - step
    return result.astype(x.dtype)


@op_giving(2)
def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """The mantissas, from 0.5 up to 1 in size, and the exponents for `ldexp`. 0, infinity and NaN have exponent 0.

    >>> nv.frexp(3.0)
    (array(0.75, dtype=float32), array(2, dtype=int32))
    """
    node = real_only(as_float(x))
    size = abs(wrap(ew.widen(node)))
    info = float_info(size.dtype)
    is_subnormal = size < float(info.tiny)
    field = (wrap(_bits(where(is_subnormal, size * 2.0**64, size)._read())) >> info.nmant).astype(int32)
    exponents = where((size > 0) & (size < math.inf), where(is_subnormal, field - 64, field) + info.minexp, 0)
    return ldexp(wrap(node), -exponents), exponents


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
    scale = float(10 ** min(builtins.abs(places), 38 if x.dtype is float32 else 308))
    if places < 0:
        return ew.multiply(ew.rint(ew.divide(x, scale)), scale)
    scaled = ew.multiply(x, scale)  # where this has no fraction, there were no decimals to drop
    has_fraction = ew.less(ew.absolute(scaled), 2 / float(float_info(x.dtype).eps))
    return ew.select(has_fraction, ew.divide(ew.rint(scaled), scale), stop_gradient(x))


def _rounded_integers(x: Node, digits: int) -> Node:
    wide, step = ew.cast(x, int32 if x.dtype.itemsize < 4 else x.dtype), 10 ** min(digits, 20)
    if step > extremes(wide.dtype)[1]:
        return full(x.type, 0)
    rest = ew.remainder(wide, step)
    goes_up = ew.less(step // 2, ew.add(rest, ew.bitwise_and(ew.floor_divide(wide, step), 1)))
    return ew.cast(ew.subtract(wide, ew.select(goes_up, ew.subtract(rest, step), rest)), x.dtype)


# Other libraries' spellings.
absolute = abs
true_divide = divide
mod = remainder
pow = power
conjugate = conj
around = round

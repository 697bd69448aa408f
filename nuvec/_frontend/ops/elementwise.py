"""Element-wise arithmetic. Operands broadcast; Python numbers take the array's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, overload

from nuvec._core.base.dtypes import bool_, canonical, extremes, float64, int8, is_complex, is_float, is_integer
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import transcendental
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import atan2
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
    rounds_integers,
    saturated,
    unary,
)
from nuvec._frontend.ops.transcendental import degrees

__all__ = [
    "abs", "absolute", "add", "angle", "ceil", "clip", "conj", "conjugate", "divide", "divmod", "fabs", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "imag", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "maximum",
    "minimum", "mod", "multiply", "negative", "positive", "pow", "power", "real", "reciprocal", "remainder", "rsqrt",
    "sign", "sqrt", "square", "subtract", "true_divide", "trunc", "where",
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


def _is_finite(x: Node) -> Node:
    if is_complex(x.dtype):
        return ew.bitwise_and(_is_finite(ew.real(x)), _is_finite(ew.imag(x)))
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
isfinite = unary("isfinite", ANY, _is_finite, "Whether each element is neither infinite nor NaN.")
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
    if type(x2) in (int, float):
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
def where(condition: ArrayLike, /) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array: ...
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
    if type(bound) is int and is_integer(dtype):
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


# Other libraries' spellings.
absolute = abs
true_divide = divide
mod = remainder
pow = power
conjugate = conj

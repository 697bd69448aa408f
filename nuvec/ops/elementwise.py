"""Element-wise functions. Operands broadcast; Python numbers take the array's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec.arrays.arguments import as_int
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import named_op, op
from nuvec.arrays.operands import aligned, as_node, promoted
from nuvec.base.devices import Device
from nuvec.base.dtypes import bool_, extremes, float32, float64, int8, int64, is_float, is_integer, uint64
from nuvec.base.errors import InvalidTypeError, InvalidValueError, RangeError
from nuvec.graph.node import Node
from nuvec.primitives import elementwise as ew
from nuvec.primitives.sources import full
from nuvec.primitives.views import stop_gradient

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "cos",
    "divide",
    "equal",
    "erf",
    "erfinv",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "power",
    "reciprocal",
    "remainder",
    "right_shift",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "tanh",
    "trunc",
    "where",
]

_MAX_MULTIPLIED_POWER = 4  # beyond it, repeated products round worse than `power`
_TYPED = (Array, np.ndarray, np.generic)
_KIND_NAMES = {"iuf": "numbers", "biu": "integers or bool", "iu": "integers"}


def _operands(values: tuple[ArrayLike, ...], kinds: str) -> list[Node]:
    """`kinds` are the dtype kinds that the op takes; "f" converts to float and "b" to bool."""
    nodes = promoted(values, floating=kinds == "f")
    if kinds == "b":
        nodes = [ew.cast(node, bool_) for node in nodes]
    elif nodes[0].dtype.kind not in kinds:
        raise InvalidTypeError("", f"needs {_KIND_NAMES[kinds]}, not {nodes[0].dtype}; convert with astype")
    return aligned(nodes) if len(nodes) > 1 else nodes


def _matching_floats(x1: ArrayLike, x2: ArrayLike) -> tuple[Node, Node] | None:
    """A shortcut for the usual operands, which need neither promoting nor broadcasting."""
    if not isinstance(x1, Array):
        swapped = _matching_floats(x2, x1) if isinstance(x2, Array) else None
        return swapped and (swapped[1], swapped[0])
    a = x1._read()
    if not is_float(a.type.dtype):
        return None
    if type(x2) is float or (type(x2) is int and x2.bit_length() < 64):
        return a, full(a.type, x2)
    return (a, x2._read()) if isinstance(x2, Array) and x2._type == a.type else None


def _described(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return named_op(name)(function)


def _unary(name: str, kinds: str, build: Callable[[Node], Node], doc: str) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Array:
        return wrap(build(*_operands((x,), kinds)))

    return _described(function, name, doc)  # type: ignore[no-any-return]


def _binary(name: str, kinds: str, build: Callable[..., Node], doc: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    takes_floats = "f" in kinds

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        nodes = _matching_floats(x1, x2) if takes_floats else None
        return wrap(build(*(nodes or _operands((x1, x2), kinds))))

    return _described(function, name, doc)  # type: ignore[no-any-return]


def _comparison(name: str, build: Callable[..., Node], doc: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return wrap(build(*_comparable(x1, x2)))

    return _described(function, name, doc)  # type: ignore[no-any-return]


def _comparable(x1: ArrayLike, x2: ArrayLike) -> list[Node]:
    """Operands of one dtype that compare as the given ones do, even where no dtype holds both."""
    dtypes = [x.dtype for x in (x1, x2) if isinstance(x, _TYPED)]
    if uint64 in dtypes and any(dtype.kind == "i" for dtype in dtypes):
        a, b = aligned([as_node(x1, None, _device_of(x2)), as_node(x2, None, _device_of(x1))])
        is_negative = ew.less(a if a.dtype.kind == "i" else b, 0)
        return [ew.select(is_negative, x.dtype.kind == "u", ew.cast(x, uint64)) for x in (a, b)]
    try:
        return aligned(promoted((x1, x2)))
    except RangeError:
        if (type(x1) is int) == (type(x2) is int):
            raise
    # The number is beyond every element, so only its sign matters.
    return aligned(promoted([(math.inf if x > 0 else -math.inf) if type(x) is int else x for x in (x1, x2)]))


def _device_of(x: ArrayLike) -> Device | None:
    return x.device if isinstance(x, Array) else None


def _or_logical(numeric: Callable[..., Node], logical: Callable[..., Node]) -> Callable[..., Node]:
    return lambda a, b: logical(a, b) if a.dtype is bool_ else numeric(a, b)


def _floats_only(build: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: build(x) if is_float(x.dtype) else x


def _as_small_integers(build: Callable[..., Node]) -> Callable[..., Node]:
    """NumPy computes these on bool as int8."""
    return lambda *nodes: build(*(ew.cast(x, int8) if x.dtype is bool_ else x for x in nodes))


def _log_add_exp(a: Node, b: Node) -> Node:
    larger = ew.maximum(a, b)
    is_edge = ew.invert(_is_finite(larger))
    shift = ew.select(is_edge, 0, larger)
    # Equal operands take the sum of exponentials, whose derivatives of every order are right there.
    summed = ew.add(shift, ew.log(ew.add(ew.exp(ew.subtract(a, shift)), ew.exp(ew.subtract(b, shift)))))
    accurate = ew.add(shift, ew.log1p(ew.exp(ew.subtract(ew.minimum(a, b), shift))))
    return ew.select(is_edge, larger, ew.select(ew.equal(a, b), summed, accurate))


def _logarithm(base: int) -> Callable[[Node], Node]:
    """Exact at whole powers of the base: float32 is computed in float64, and float64 is corrected there."""

    def build(x: Node) -> Node:
        result = ew.divide(ew.log(ew.cast(x, float64)), math.log(base))
        if x.dtype is float32:
            return ew.cast(result, float32)
        finite = ew.select(_is_finite(result), stop_gradient(result), 0)
        whole = ew.rint(finite)
        # Among subnormals, a power may round to `x` although its exponent is far from the logarithm.
        error = ew.subtract(whole, finite)
        is_power = ew.bitwise_and(ew.equal(ew.power(base, whole), x), ew.less(ew.absolute(error), 1e-12))
        return ew.add(result, ew.select(is_power, error, 0))

    return build


def _is_finite(x: Node) -> Node:
    return ew.less(ew.absolute(x), math.inf) if is_float(x.dtype) else full(x.type.with_dtype(bool_), True)


_ANY = "biuf"
add = _binary("add", _ANY, _or_logical(ew.add, ew.bitwise_or), "`x1 + x2`. Integers wrap.")
subtract = _binary("subtract", "iuf", ew.subtract, "`x1 - x2`.")
multiply = _binary("multiply", _ANY, _or_logical(ew.multiply, ew.bitwise_and), "`x1 * x2`.")
divide = _binary("divide", "f", ew.divide, "`x1 / x2`. Integers give the default float.")
floor_divide = _binary(
    "floor_divide", _ANY, _as_small_integers(ew.floor_divide), "`x1 // x2`. An integer divided by 0 gives 0."
)
remainder = _binary("remainder", _ANY, _as_small_integers(ew.remainder), "`x1 % x2`, with the sign of `x2`.")
maximum = _binary("maximum", _ANY, ew.maximum, "The larger, or NaN if either is. A tie shares the gradient.")
minimum = _binary("minimum", _ANY, ew.minimum, "The smaller, or NaN if either is. A tie shares the gradient.")
logaddexp = _binary("logaddexp", "f", _log_add_exp, "`log(exp(x1) + exp(x2))` without overflow.")

negative = _unary("negative", "iuf", ew.negative, "`-x`.")
positive = _unary("positive", "iuf", lambda x: x, "`+x`.")
abs = _unary("abs", _ANY, lambda x: x if x.dtype.kind in "bu" else ew.absolute(x), "The magnitude.")
sign = _unary("sign", "iuf", ew.sign, "-1, 0 or 1, and NaN for NaN.")
square = _unary("square", _ANY, _as_small_integers(lambda x: ew.multiply(x, x)), "`x * x`.")
reciprocal = _unary("reciprocal", "f", lambda x: ew.divide(1, x), "`1 / x`.")
sqrt = _unary("sqrt", "f", ew.sqrt, "The square root.")
rsqrt = _unary("rsqrt", "f", lambda x: ew.divide(1, ew.sqrt(x)), "`1 / sqrt(x)`.")
exp = _unary("exp", "f", ew.exp, "e to the power of `x`.")
expm1 = _unary("expm1", "f", ew.expm1, "`exp(x) - 1`, accurate near 0.")
log = _unary("log", "f", ew.log, "The natural logarithm.")
log2 = _unary("log2", "f", _logarithm(2), "The logarithm to base 2.")
log10 = _unary("log10", "f", _logarithm(10), "The logarithm to base 10.")
log1p = _unary("log1p", "f", ew.log1p, "`log(1 + x)`, accurate near 0.")
tanh = _unary("tanh", "f", ew.tanh, "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "f", ew.sigmoid, "`1 / (1 + exp(-x))`.")
sin = _unary("sin", "f", ew.sin, "The sine of radians.")
cos = _unary("cos", "f", ew.cos, "The cosine of radians.")
erf = _unary("erf", "f", ew.erf, "The error function.")
erfinv = _unary("erfinv", "f", ew.erfinv, "The inverse of the error function.")
floor = _unary("floor", _ANY, _floats_only(ew.floor), "Round down.")
ceil = _unary("ceil", _ANY, _floats_only(ew.ceil), "Round up.")
trunc = _unary("trunc", _ANY, _floats_only(ew.trunc), "Round towards zero.")
isnan = _unary("isnan", _ANY, lambda x: ew.not_equal(x, x), "Whether each element is NaN.")
isinf = _unary("isinf", "f", lambda x: ew.equal(ew.absolute(x), math.inf), "Whether each element is infinite.")
isfinite = _unary("isfinite", _ANY, _is_finite, "Whether each element is neither infinite nor NaN.")

equal = _comparison("equal", ew.equal, "`x1 == x2`.")
not_equal = _comparison("not_equal", ew.not_equal, "`x1 != x2`.")
less = _comparison("less", ew.less, "`x1 < x2`.")
less_equal = _comparison("less_equal", ew.less_equal, "`x1 <= x2`.")
greater = _comparison("greater", lambda a, b: ew.less(b, a), "`x1 > x2`.")
greater_equal = _comparison("greater_equal", lambda a, b: ew.less_equal(b, a), "`x1 >= x2`.")

logical_and = _binary("logical_and", "b", ew.bitwise_and, "Whether both are nonzero.")
logical_or = _binary("logical_or", "b", ew.bitwise_or, "Whether either is nonzero.")
logical_xor = _binary("logical_xor", "b", ew.bitwise_xor, "Whether just one is nonzero.")
logical_not = _unary("logical_not", "b", ew.invert, "Whether each element is zero.")
bitwise_and = _binary("bitwise_and", "biu", ew.bitwise_and, "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", "biu", ew.bitwise_or, "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", "biu", ew.bitwise_xor, "`x1 ^ x2`.")
bitwise_invert = _unary("bitwise_invert", "biu", ew.invert, "`~x`.")
left_shift = _binary("left_shift", "iu", ew.shift_left, "`x1 << x2`. A count outside the dtype's bits gives 0.")
right_shift = _binary("right_shift", "iu", ew.shift_right, "`x1 >> x2`, which keeps the sign.")


@op
def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. A small whole Python exponent becomes multiplications."""
    base, exponent = (ew.cast(x, int8) if x.dtype is bool_ else x for x in _operands((x1, x2), _ANY))
    if type(x2) in (int, float):
        if x2 < 0 and not is_float(base.dtype):
            raise InvalidValueError("", f"{base.dtype} has no negative powers; convert to a float with astype")
        if x2 == 0.5:
            return wrap(ew.sqrt(base))
        if x2 == -1:
            return wrap(ew.divide(1, base))
        if x2 in range(_MAX_MULTIPLIED_POWER + 1):
            return wrap(_multiplied(base, int(x2)))
    return wrap(ew.power(base, exponent))


def _multiplied(base: Node, exponent: int) -> Node:
    if exponent < 2:
        return base if exponent else full(base.type, 1)
    half = _multiplied(base, exponent // 2)
    squared = ew.multiply(half, half)
    return ew.multiply(squared, base) if exponent % 2 else squared


@op
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1` where the condition holds, else `x2`. The side that is not picked adds zero to gradients, never NaN."""
    choices = promoted((x1, x2), device=_device_of(condition))
    return wrap(ew.select(*aligned([as_node(condition, bool_, choices[0].device), *choices])))


@op
def clip(
    x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None, *, a_min: ArrayLike = None, a_max: ArrayLike = None
) -> Array:
    """Limit `x` to the range from `min` to `max`, which `a_min` and `a_max` also spell. Either may be None."""
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise InvalidValueError("", "a bound is given twice; use min and max, or a_min and a_max")
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    if isinstance(x, _TYPED) and is_integer(x.dtype):  # a Python bound beyond the dtype limits nothing
        lowest, highest = extremes(x.dtype)
        low = None if type(low) is int and low < lowest else low
        high = None if type(high) is int and high > highest else high
    result = x if low is None else maximum(x, low)
    return wrap(as_node(result)) if high is None else minimum(result, high)


@op
def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """Round to `decimals` places, ties to even."""
    node, places = as_node(x), as_int(decimals, "decimals")
    if not is_float(node.dtype):
        return wrap(node if places >= 0 else _rounded_integers(node, -places))
    if not places:
        return wrap(ew.rint(node))
    scale = 10.0 ** min(max(places, -places), 38 if node.dtype is float32 else 308)
    if places < 0:
        return wrap(ew.multiply(ew.rint(ew.divide(node, scale)), scale))
    scaled = ew.multiply(node, scale)  # where this overflows, there were no decimals to drop
    return wrap(ew.select(_is_finite(scaled), ew.divide(ew.rint(scaled), scale), stop_gradient(node)))


def _rounded_integers(x: Node, digits: int) -> Node:
    wide, step = ew.cast(x, uint64 if x.dtype is uint64 else int64), 10 ** min(digits, 20)
    if step > extremes(wide.dtype)[1]:
        return full(x.type, 0)
    below = ew.floor_divide(wide, step)
    goes_up = ew.less(step // 2, ew.add(ew.remainder(wide, step), ew.bitwise_and(below, 1)))
    return ew.cast(ew.multiply(ew.add(below, ew.cast(goes_up, wide.dtype)), step), x.dtype)


# Other libraries' spellings.
pow = power
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift

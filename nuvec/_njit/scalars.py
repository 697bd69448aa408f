"""Python's, `math`'s and NumPy's functions of numbers as ops, and the slopes of those ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import DType, bool_, float32, float64, int64, uint64
from nuvec._core.scalar.float_tools import LOG_2, LOG_10
from nuvec._njit.ir import ENDLESS, Operand, Value

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)
# From an op's result and arguments, its slope by each argument. Ops that are left out have none.
SLOPES: dict[str, Callable[..., Sequence[Operand | None]]] = {
    "add": lambda y, a, b: (1, 1),
    "accumulate": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "neg": lambda y, x: (-1,),
    "cast": lambda y, x: (1,),
    "mul": lambda y, a, b: (b, a),
    "scale": lambda y, a, b: (b, a),
    "both": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -(a * (1 / b)) * (1 / b)),
    "rem": lambda y, a, b: (1, ((y - a) / b).apply("rint")),
    "abs": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), None),
    "sqrt": lambda y, x: (0.5 / y,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "hypot": lambda y, a, b: (a / y, b / y),
    "pow": lambda y, a, b: (
        b * a.apply("pow", (b.eq(0) & a.eq(0)).select(0, b - 1)),
        y * a.eq(0).select(1, a).apply("log"),
    ),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * LOG_2,),
    "expm1": lambda y, x: (x.apply("exp"),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / (x * LOG_2),),
    "log10": lambda y, x: (1 / (x * LOG_10),),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sin": lambda y, x: (x.apply("cos"),),
    "cos": lambda y, x: (-x.apply("sin"),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (1 / ((1 - x) * (1 + x)).apply("sqrt"),),
    "acos": lambda y, x: (-1 / ((1 - x) * (1 + x)).apply("sqrt"),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "atan2": lambda y, a, b: (b / (r := a.apply("hypot", b)) / r, -a / r / r),
    "sinh": lambda y, x: (x.apply("cosh"),),
    "cosh": lambda y, x: (x.apply("sinh"),),
    "tanh": lambda y, x: ((1 - y) * (1 + y),),
    "asinh": lambda y, x: (1 / x.apply("hypot", 1),),
    "acosh": lambda y, x: (1 / ((x - 1).apply("sqrt") * (x + 1).apply("sqrt")),),
    "atanh": lambda y, x: (1 / ((1 - x) * (1 + x)),),
    "erf": lambda y, x: (_TWO_BY_ROOT_PI * (-x * x).apply("exp"),),
    "erfc": lambda y, x: (-_TWO_BY_ROOT_PI * (-x * x).apply("exp"),),
    "lgamma": lambda y, x: (x.apply("polygamma", detail=0),),
    "tgamma": lambda y, x: (y * x.apply("polygamma", detail=0),),
}
_NAMES = [*SLOPES]
LIBM = frozenset([*_NAMES[_NAMES.index("cbrt") :], "copysign", "nextafter"])


def _sign(x: Value) -> Value:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x.apply("trunc")))  # which keeps a NaN


def has_slope(name: str) -> bool:
    return name in SLOPES or name in ("select", "polygamma")


def chained(
    name: str, detail: Any, result: Value, args: Sequence[Value], place: int, derivative: Value
) -> Value | None:
    """A tangent of one argument, or the result's cotangent, times the slope between the two."""
    if name == "select":
        return args[0].select(*(derivative, -0.0)[:: 1 if place == 1 else -1])
    slope = args[0].apply(name, detail=detail + 1) if name == "polygamma" else SLOPES[name](result, *args)[place]
    if slope is None:
        return None
    is_derivative = name == "both" or (name, place) == ("scale", 1)
    return derivative.apply("both" if is_derivative else "scale", derivative.like(slope).cast(derivative.dtype))


def promoted(*dtypes: DType) -> DType:
    """Numba's type for arithmetic on scalars, which widens integers."""
    if any(dtype.kind == "f" for dtype in dtypes):
        return float32 if np.result_type(*dtypes) == float32 else float64
    return uint64 if all(dtype.kind == "u" for dtype in dtypes) else int64


def _common(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*(x.cast(promoted(*(x.dtype for x in args))) for x in args))


def _real(function: Callable[..., Value]) -> Callable[..., Value]:
    return _common(lambda *args: function(*(x if x.is_float else x.cast(float64) for x in args)))


def _op(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _compared(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: (_real if {a.dtype, b.dtype} == {int64, uint64} else _common)(function)(a, b)


def _bitwise(name: str) -> Callable[..., Value]:
    return lambda a, b: a.apply(name, b) if a.dtype == b.dtype else _common(_op(name))(a, b)


def _logical(name: str) -> Callable[..., Value]:
    return lambda *args: _op(name)(*(x.cast(bool_) for x in args))


def _shift(name: str) -> Callable[..., Value]:
    return lambda a, b: a.cast(promoted(a.dtype)).apply(name, b.cast(promoted(a.dtype)) & 63)


def _rounding(name: str) -> Callable[..., Value]:
    return lambda x: x.apply(name) if x.is_float else x


def _divisor(b: Value) -> Value:
    """One with which the hardware cannot trap."""
    return b if b.is_float else (b.eq(0) if b.dtype.kind == "u" else b.eq(0) | b.eq(-1)).select(1, b)


def _is_rounded_up(rest: Value, a: Value, b: Value) -> Value:
    return rest.builder.const(False, bool_) if a.dtype.kind == "u" else rest.ne(0) & ((rest < 0) ^ (b < 0))


def _mod(a: Value, b: Value) -> Value:
    rest = a.rem(_divisor(b))
    result = _is_rounded_up(rest, a, b).select(rest + b, rest)
    return result.at_least(0) if b.is_natural and result.block else result


def _floor_divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return ((a - _mod(a, b)) / b).apply("rint")
    quotient = a.quot(_divisor(b)) - _is_rounded_up(a.rem(_divisor(b)), a, b).cast(a.dtype)
    result = b.eq(0).select(0, quotient if a.dtype.kind == "u" else b.eq(-1).select(-a, quotient))
    return result.at_least(0) if a.is_natural and b.is_natural and result.block else result


def _power(a: Value, b: Value) -> Value:
    if b.block is None and b.number == np.trunc(b.number) and abs(b.number) <= (2 if b.is_float else 0x10000):
        base, count = a.cast(promoted(a.dtype, b.dtype) if b.is_float else promoted(a.dtype)), abs(int(b.number))
        result = base.like(1)
        for bit in range(count.bit_length()):
            result, base = result * base if count >> bit & 1 else result, base * base
        return result if b.number >= 0 else _real(Value.__truediv__)(result.like(1), result)
    if a.is_float or b.is_float:
        return _real(_op("pow"))(a, b)
    return _integer_power(a, b)


def _integer_power(a: Value, b: Value) -> Value:
    def square(trip: Value, carries: list[Value]) -> list[Value]:
        result, base, rest = carries
        return [rest < 2, (rest & 1).eq(1).select(result * base, result), base * base, rest.apply("shr", 1)]

    base, count = a.cast(promoted(a.dtype)), b.cast(int64)
    result = a.builder.loop(count.like(ENDLESS), [base.like(1), base, count], square)[1]
    return ((count < 0) & (base * base).ne(1)).select(0, result)


def _extreme(is_greatest: bool, keeps_nan: bool) -> Callable[..., Value]:
    def choose(a: Value, b: Value) -> Value:
        return ((a < b if is_greatest else b < a) | (b.ne(b) if keeps_nan else a.ne(a))).select(b, a)

    return _common(choose)


def _log_add_exp(a: Value, b: Value) -> Value:
    high, low = (a < b).select(b, a), (a < b).select(a, b)
    return high.eq(-math.inf).select(high, high + (low - high).apply("exp").apply("log1p"))


def _sinc(x: Value) -> Value:
    y = x * math.pi
    z = y * y  # near 0 the quotient's slopes cancel, so its series stands in
    return (z < 1e-4).select(1 - z / 6 * (1 - z / 20 * (1 - z / 42)), y.apply("sin") / y)


def _named(table: dict[str, Callable[..., Value]]) -> dict[str, Callable[..., Value]]:
    return {name: function for names, function in table.items() for name in names.split()}


# By their names in `operator`, `math`, NumPy or the built-ins.
UNARY = _named(
    {
        **{name: _real(_op(name)) for name in (*LIBM - {"pow", "hypot", "atan2", "copysign", "nextafter"}, "sqrt")},
        **{f"arc{name[1:]}": _real(_op(name)) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
        **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
        "round": _rounding("rint"),
        "gamma": _real(_op("tgamma")),
        "neg negative": lambda x: (-x.cast(int64) if x.dtype == bool_ else -x).cast(promoted(x.dtype)),
        "pos positive conjugate real": lambda x: x,
        "abs absolute fabs": _common(lambda x: x.apply("abs") if x.is_float else (x < 0).select(-x, x)),
        "sign": _common(lambda x: _sign(x) if x.is_float else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),
        "square": _common(lambda x: x * x),
        "reciprocal": _real(lambda x: 1 / x),
        "degrees rad2deg": _real(lambda x: x * (180 / math.pi)),
        "radians deg2rad": _real(lambda x: x * (math.pi / 180)),
        "sinc": _real(_sinc),
        "isnan": lambda x: x.ne(x),
        "isinf": _real(lambda x: x.apply("abs").eq(math.inf)),
        "isfinite": _real(lambda x: x.apply("abs") < math.inf),
        "invert": Value.__invert__,
        "not_ logical_not": _logical("not"),
        "truth": lambda x: x.cast(bool_),
    }
)
BINARY = _named(
    {
        "add": _common(Value.__add__),
        "sub subtract": _common(Value.__sub__),
        "mul multiply": _common(Value.__mul__),
        "truediv divide": _real(Value.__truediv__),
        "floordiv floor_divide": _common(_floor_divide),
        "mod remainder": _common(_mod),
        "fmod": _common(lambda a, b: a.rem(_divisor(b))),
        "pow power": _power,
        "float_power": _real(_power),
        **{name: _real(_op(name)) for name in ("hypot", "copysign", "nextafter")},
        "atan2 arctan2": _real(_op("atan2")),
        "logaddexp": _real(_log_add_exp),
        "maximum": _extreme(True, True),
        "minimum": _extreme(False, True),
        "fmax": _extreme(True, False),
        "fmin": _extreme(False, False),
        "lt less": _compared(Value.__lt__),
        "le less_equal": _compared(Value.__le__),
        "gt greater": _compared(Value.__gt__),
        "ge greater_equal": _compared(Value.__ge__),
        "eq equal": _compared(Value.eq),
        "ne not_equal": _compared(Value.ne),
        **{f"{name}{'_' * (name != 'xor')} bitwise_{name}": _bitwise(name) for name in ("and", "or", "xor")},
        **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
        "lshift left_shift": _shift("shl"),
        "rshift right_shift": _shift("shr"),
    }
)
# The built-ins keep their first argument unless the second one wins, also against a NaN.
greater_of, lesser_of = _common(Value.max), _common(Value.min)


def function_named(name: str, count: int) -> Callable[..., Value] | None:
    return {1: UNARY, 2: BINARY}.get(count, {}).get(name)

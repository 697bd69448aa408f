"""Forward derivatives of recipes, and the functions from which a recipe that is to be differentiated is made.

A derivative taken this way follows the recipe into its tails and through its loops, where a formula would cancel or
does not exist. The elementary functions work on bit patterns, so here each is one `call`, with slopes of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from nuvec._core.base.dtypes import DType
from nuvec._core.scalar import arithmetic, exp_log, special, trigonometric
from nuvec._core.scalar.code import EFFECTS, Function, Instr, Scalar, call, fma, function_of, interpret, select

Recipe: TypeAlias = Callable[..., Scalar]

_SLOPES: dict[Function, Callable[..., Sequence[Scalar]]] = {}


def whole(recipe: Recipe, slopes: Callable[..., Sequence[Scalar]] | None = None) -> Recipe:
    """The recipe as one instruction, so that it may branch and loop. `slopes` takes `(result, *inputs)`."""

    @cache
    def traced(*dtypes: DType) -> Function:
        function = function_of(recipe, dtypes)
        if slopes:
            _SLOPES[function] = slopes
        return function

    return lambda *inputs: call(traced(*(x.dtype for x in inputs)), inputs)


class _Dual(NamedTuple):
    value: Scalar
    tangent: Scalar | None  # None is zero


def derivative(recipe: Recipe, position: int) -> Recipe:
    """By the input at that position. It is NaN where the recipe is, or has overflowed from a clamped input."""

    def differentiated(*inputs: Scalar) -> Scalar:
        code = inputs[0].code

        def emit(instr: Instr, args: list[_Dual]) -> _Dual:
            op, dtype, _, attr = instr
            add = code.effect if op in EFFECTS else code.pure
            value = add(op, dtype, [x.value for x in args], attr)
            if dtype.kind != "f" or (op != "variable" and all(x.tangent is None for x in args)):
                return _Dual(value, None)
            if op not in (*EFFECTS, "select", "cast", "neg"):
                return _Dual(value, _chained(instr, value, args))
            moved = [x.value if x.value.dtype.kind == "b" else _or_zero(x) for x in args]
            return _Dual(value, add(op, dtype, moved))

        duals = [_Dual(x, x.like(1) if place == position else None) for place, x in enumerate(inputs)]
        function = function_of(recipe, [x.dtype for x in inputs])
        result = interpret(function, duals, emit, lambda op, *args: code.block(op, *(x.value for x in args)))
        value, tangent = result.value, _or_zero(result)
        return select(value.ne(value) | (abs(value).eq(math.inf) & tangent.eq(0)), math.nan, tangent)

    return differentiated


def _or_zero(x: _Dual) -> Scalar:
    return x.value.like(0) if x.tangent is None else x.tangent


def _chained(instr: Instr, result: Scalar, args: Sequence[_Dual]) -> Scalar | None:
    inputs, one = [x.value for x in args], result.like(1)
    slopes: Sequence[Scalar]
    match instr.op:
        case "add" | "sub":
            slopes = one, one if instr.op == "add" else -one
        case "mul" | "fma":
            slopes = inputs[1], inputs[0], one
        case "div":
            slopes = one, -result  # the division comes last, since result / divisor could underflow
        case "sqrt":
            slopes = [0.5 / result]
        case "abs":
            slopes = [arithmetic.sign(inputs[0])]
        case "rint" | "floor":
            return None
        case _:
            slopes = _SLOPES[instr.attr](result, *inputs)
    (first, slope), *others = [(x.tangent, s) for x, s in zip(args, slopes, strict=False) if x.tangent is not None]
    total = first * slope
    for tangent, slope in others:
        total = fma(tangent, slope, total)
    return total / inputs[1] if instr.op == "div" else total


@cache
def _polygamma(order: int) -> Recipe:
    recipe = partial(special.polygamma, order=order) if order else special.digamma
    return whole(recipe, lambda y, x: [_polygamma(order + 1)(x)])


exp = whole(exp_log.exp, lambda y, x: [y])
expm1 = whole(exp_log.expm1, lambda y, x: [exp(x)])
log = whole(exp_log.log, lambda y, x: [1 / x])
log1p = whole(exp_log.log1p, lambda y, x: [1 / (1 + x)])
log_ratio = whole(exp_log.log_ratio, lambda y, a, b: [1 / a, -1 / b])
power = whole(exp_log.power, lambda y, a, b: [y / a * b, y * log(a)])
sin: Recipe = whole(trigonometric.sin, lambda y, x: [cos(x)])
cos: Recipe = whole(trigonometric.cos, lambda y, x: [-sin(x)])
lgamma = whole(special.lgamma, lambda y, x: [_polygamma(0)(x)])
_positive_digamma = whole(special.positive_digamma, lambda y, x: [_polygamma(1)(x)])
positive_lgamma = whole(special.positive_lgamma, lambda y, x: [_positive_digamma(x)])


def magnitude(x: Scalar) -> Scalar:
    """`abs`, with slope 1 at 0, for a function that is smooth there and is put together from two sides."""
    return select(x < 0, -x, x)

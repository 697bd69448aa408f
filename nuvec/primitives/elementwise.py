"""The element-wise primitives that the rest of nuvec is built on. Inputs share one shape; numbers become constants."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from nuvec.base.dtypes import (
    DType,
    NumpyArray,
    accumulator,
    bool_,
    from_bits,
    int64,
    is_complex,
    is_float,
    is_integer,
    real_dtype,
    uint32,
    uint64,
)
from nuvec.base.errors import Failure
from nuvec.graph.node import Node, Type, apply
from nuvec.primitives.complex_parts import conj as conj
from nuvec.primitives.complex_parts import imag as imag
from nuvec.primitives.complex_parts import make_complex as make_complex
from nuvec.primitives.complex_parts import real as real
from nuvec.primitives.elementwise_records import Builder, analytic, by, op, parts_by, primitive, unchanged
from nuvec.primitives.elementwise_records import needs_real as needs_real
from nuvec.primitives.sources import CONSTANT, full
from nuvec.scalar import (
    arithmetic,
    code,
    complex_division,
    complex_exponential,
    complex_inverses,
    error_function,
    exponential,
    hyperbolic,
    logarithm,
    trigonometric,
)
from nuvec.scalar.code import Scalar
from nuvec.scalar.threefry import threefry as threefry_words


def scale(a: Node, b: Node) -> Node:
    """The product that derivatives use: zero times anything is zero, so a branch that `where` drops adds no NaN."""
    if any(x.prim is CONSTANT and 0 < abs(from_bits(x.params[0], x.dtype)) < math.inf for x in (a, b)):
        return multiply(a, b)
    return guarded_multiply(a, b)


def _negated(incoming: Node, *nodes: Node) -> Node:
    return negative(incoming)


def _share(own: Node, other: Node, result: Node) -> Node:
    """The derivative of a maximum or minimum; a tie splits it."""
    return select(equal(own, result), select(equal(other, result), full(own.type, 0.5), 1), 0)


def complex_product(times: Builder, a: Node, b: Node, c: Node, d: Node) -> tuple[Node, Node]:
    """The parts of (a + ib) times (c + id). Without fma it commutes, and `z * conj(z)` is real."""
    return subtract(times(a, c), times(b, d)), add(times(a, d), times(b, c))


def _rounding(name: str, instruction: str, numpy: np.ufunc) -> Builder:
    return op(name, lambda x: x.unary(instruction), numpy=numpy)


add: Builder = op(
    "add", operator.add, unchanged, unchanged, numpy=np.add, on_parts=lambda a, b, c, d: (add(a, c), add(b, d))
)
subtract: Builder = op(
    "subtract",
    operator.sub,
    unchanged,
    _negated,
    numpy=np.subtract,
    on_parts=lambda a, b, c, d: (subtract(a, c), subtract(b, d)),
)
multiply: Builder = op(
    "multiply",
    operator.mul,
    by(lambda y, a, b: b),
    by(lambda y, a, b: a),
    numpy=np.multiply,
    on_parts=lambda *parts: complex_product(multiply, *parts),
)
divide: Builder = op(
    "divide",
    operator.truediv,
    by(lambda y, a, b: divide(1, b)),
    by(lambda y, a, b: negative(scale(y, divide(1, b)))),
    numpy=np.divide,
    on_parts=parts_by("divide", complex_division.quotient),
)
guarded_multiply: Builder = op(
    "multiply",
    arithmetic.scale,
    by(lambda y, a, b: b),
    by(lambda y, a, b: a),
    on_parts=lambda *parts: complex_product(guarded_multiply, *parts),
)
fma = op("matmul", code.fma)
negative: Builder = op(
    "negative", operator.neg, _negated, numpy=np.negative, on_parts=lambda a, b: (negative(a), negative(b))
)
absolute = op("abs", arithmetic.absolute, by(lambda y, x: sign(x)), numpy=np.absolute)
sign: Builder = op("sign", arithmetic.sign)
maximum = op("maximum", arithmetic.maximum, by(lambda y, a, b: _share(a, b, y)), by(lambda y, a, b: _share(b, a, y)))
minimum = op("minimum", arithmetic.minimum, by(lambda y, a, b: _share(a, b, y)), by(lambda y, a, b: _share(b, a, y)))
floor_divide = op("floor_divide", arithmetic.floor_divide, costly=True)
remainder = op(
    "remainder", arithmetic.remainder, unchanged, by(lambda y, a, b: negative(floor_divide(a, b))), costly=True
)
floor = _rounding("floor", "floor", np.floor)
ceil = _rounding("ceil", "ceil", np.ceil)
rint = _rounding("round", "rint", np.rint)
trunc = _rounding("trunc", "trunc", np.trunc)

sqrt = op(
    "sqrt",
    lambda x: x.unary("sqrt"),
    by(lambda y, x: divide(0.5, y)),
    numpy=np.sqrt,
    costly=True,
    on_parts=parts_by("sqrt", complex_inverses.sqrt),
)
exp = analytic(exponential, complex_exponential, "exp", lambda y, x: y)
expm1 = analytic(exponential, complex_exponential, "expm1", lambda y, x: exp(x))
log = analytic(logarithm, complex_inverses, "log", lambda y, x: divide(1, x))
log1p = analytic(logarithm, complex_inverses, "log1p", lambda y, x: divide(1, add(x, 1)))
tanh = analytic(hyperbolic, complex_exponential, "tanh", lambda y, x: multiply(subtract(1, y), add(1, y)))
sigmoid = op("sigmoid", exponential.sigmoid, by(lambda y, x: multiply(y, subtract(1, y))), costly=True)
sin = analytic(trigonometric, complex_exponential, "sin", lambda y, x: cos(x))
cos: Builder = analytic(trigonometric, complex_exponential, "cos", lambda y, x: negative(sin(x)))
erf = op(
    "erf",
    error_function.erf,
    by(lambda y, x: multiply(exp(negative(multiply(x, x))), 2 / math.sqrt(math.pi))),
    costly=True,
)
erfinv = op(
    "erfinv",
    error_function.erfinv,
    by(lambda y, x: multiply(exp(multiply(y, y)), math.sqrt(math.pi) / 2)),
    costly=True,
)
power: Builder = op(
    "power",
    lambda a, b: exponential.power(a, b) if is_float(a.dtype) else arithmetic.integer_power(a, b),
    by(lambda y, a, b: scale(b, power(a, subtract(b, 1)))),
    by(lambda y, a, b: scale(y, log(select(equal(a, 0), 1, a)))),
    costly=True,
    on_parts=parts_by("power", complex_inverses.power),
)

equal: Builder = op(
    "equal", Scalar.eq, numpy=np.equal, dtype=bool_, on_parts=lambda a, b, c, d: bitwise_and(equal(a, c), equal(b, d))
)
not_equal: Builder = op(
    "not_equal",
    Scalar.ne,
    numpy=np.not_equal,
    dtype=bool_,
    on_parts=lambda a, b, c, d: bitwise_or(not_equal(a, c), not_equal(b, d)),
)
less = op("less", operator.lt, numpy=np.less, dtype=bool_)
less_equal = op("less_equal", operator.le, numpy=np.less_equal, dtype=bool_)
bitwise_and: Builder = op("bitwise_and", operator.and_, numpy=np.bitwise_and)
bitwise_or: Builder = op("bitwise_or", operator.or_, numpy=np.bitwise_or)
bitwise_xor = op("bitwise_xor", operator.xor, numpy=np.bitwise_xor)
invert = op("invert", operator.invert, numpy=np.invert)
shift_left = op("left_shift", arithmetic.shift_left, numpy=np.left_shift)
shift_right = op("right_shift", arithmetic.shift_right, numpy=np.right_shift)

SELECT = primitive(
    "where",
    code.select,
    (None, lambda incoming, y, c, a, b: select(c, incoming, 0), lambda incoming, y, c, a, b: select(c, 0, incoming)),
    numpy=lambda result, *values: np.where(*values),
)


def select(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    model = (if_true if isinstance(if_true, Node) else if_false).type  # type: ignore[union-attr]
    a, b = [x if isinstance(x, Node) else full(model, x) for x in (if_true, if_false)]
    return apply(SELECT, (condition, a, b), (), model)


CAST = primitive("astype", arithmetic.convert, (unchanged,), numpy=lambda result, x, dtype: x.astype(dtype, order="C"))
SATURATE = primitive("astype", arithmetic.convert)
BITCAST = primitive("bitcast", Scalar.bitcast, numpy=lambda result, x, dtype: x.view(dtype))


def cast(x: Node, dtype: DType) -> Node:
    if x.type.dtype is dtype:
        return x
    if is_complex(x.dtype) != is_complex(dtype):
        if is_complex(dtype):
            return make_complex(cast(x, real_dtype(dtype)))
        return not_equal(x, 0) if dtype is bool_ else cast(real(x), dtype)
    return apply(
        SATURATE if is_float(x.dtype) and is_integer(dtype) else CAST, (x,), (dtype,), x.type.with_dtype(dtype)
    )


def widen(x: Node) -> Node:
    """A 16-bit float as float32, so that a composite can round once, at its end."""
    return cast(x, accumulator(x.type.dtype))


def bitcast(x: Node, dtype: DType) -> Node:
    return apply(BITCAST, (x,), (dtype,), x.type.with_dtype(dtype))


def _random_bits(key0: Scalar, key1: Scalar, counter0: Scalar, counter1: Scalar, dtype: DType) -> Scalar:
    high, low = threefry_words(key0, key1, counter0, counter1)
    return high if dtype is uint32 else (high.cast(uint64) << 32) | low.cast(uint64)


THREEFRY = primitive("threefry", _random_bits, costly=True)


def threefry(key0: Node, key1: Node, counter0: Node, counter1: Node, dtype: DType) -> Node:
    """The first output word (uint32) or both (uint64)."""
    return apply(THREEFRY, (key0, key1, counter0, counter1), (dtype,), key0.type.with_dtype(dtype))


def _check_numpy(result: Type, value: NumpyArray, valid: NumpyArray, culprit: NumpyArray, failure: Failure) -> Any:
    if not valid.all():
        raise failure.error(culprit[~valid].flat[0])
    return value


CHECK = primitive("check", lambda value, valid, culprit, failure: value, (unchanged, None, None), numpy=_check_numpy)


def check(value: Node, valid: Node, culprit: Node, failure: Failure) -> Node:
    """`value`, which must be safe to use even where it is not `valid`, because kernels report a failure and go on."""
    return apply(CHECK, (value, valid, cast(culprit, int64)), (failure,), value.type)

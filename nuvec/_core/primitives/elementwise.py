"""The element-wise primitives that the rest of nuvec is built on. Inputs share one shape; numbers become constants."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import (
    DType,
    NumpyArray,
    accumulator,
    bool_,
    canonical,
    int32,
    int64,
    is_complex,
    is_float,
    is_integer,
    real_dtype,
    uint32,
    uint64,
)
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidValueError
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import HARMLESS, MULTIPLIES, STEEP
from nuvec._core.graph.schema import Fields, OpSchema, dtype_field, require, require_alike, require_dtype, require_type
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.complex_parts import conj as conj
from nuvec._core.primitives.complex_parts import imag as imag
from nuvec._core.primitives.complex_parts import make_complex as make_complex
from nuvec._core.primitives.complex_parts import real as real
from nuvec._core.primitives.elementwise_records import Builder, analytic, by, op, parts_by, primitive, unchanged
from nuvec._core.primitives.elementwise_records import needs_real as needs_real
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.zeros import Marked, Partial, is_structural, marked_like, moved, unmarked
from nuvec._core.scalar import arithmetic, code, complex_functions, exp_log, special, trigonometric
from nuvec._core.scalar.code import Scalar
from nuvec._core.scalar.threefry import threefry as threefry_words


def chain(incoming: Partial, slope: Node, need: int) -> Partial:
    """A tangent or cotangent times a slope. Structural zeros stay zero, whatever the slope."""
    if not isinstance(incoming, Marked):
        return multiply(incoming, slope)
    if is_complex(slope.dtype):
        return dropped(is_structural(incoming), multiply(incoming.node, slope), need)
    product = marked_product(incoming.node, slope, slope.dtype.name if need else "")
    return Marked(product) if need else product


def dropped(condition: Node, partial: Partial, need: int) -> Partial:
    """A tangent or cotangent with structural zeros where `condition` holds."""
    return moved(lambda x, zero: select(condition, zero, x), partial, unmarked(partial).type, need=need)


def picked(condition: Node, partial: Partial, need: int) -> Partial:
    """With structural zeros where `condition` does not hold."""
    return moved(lambda x, zero: select(condition, x, zero), partial, unmarked(partial).type, need=need)


def added(a: Partial, b: Partial) -> Partial:
    total = add(unmarked(a), unmarked(b))
    return Marked(total) if isinstance(a, Marked) and isinstance(b, Marked) else total


def converted(partial: Partial, dtype: DType) -> Partial:
    """`cast` for a tangent or cotangent, in which a tiny number must not round to a mark."""
    if not isinstance(partial, Marked):
        return cast(partial, dtype)
    x = partial.node
    if x.dtype is dtype or x.dtype.itemsize < dtype.itemsize:
        return Marked(cast(x, dtype))
    if is_complex(dtype):
        return marked_like(partial, cast(x, dtype))
    return Marked(cast(marked_product(x, full(x.type, 1), dtype.name), dtype))


def _negated(incoming: Partial, need: int, *nodes: Node) -> Partial:
    if isinstance(incoming, Marked) and need:
        return chain(incoming, full(incoming.node.type, -1), need)
    return negative(unmarked(incoming))


def _share(result: Node, a: Node, b: Node) -> Node:
    """The derivative of a maximum or minimum by a side that does not lose; a tie splits it."""
    return select(equal(a, b), full(a.type, 0.5), 1)


def _slope_by_base(y: Node, a: Node, b: Node) -> Node:
    return multiply(b, power(select(_is_flat_in_base(y, a, b), 1, a), subtract(b, 1)))


def _is_flat_in_base(y: Node, a: Node, b: Node) -> Node:
    """`a ** 0` where `1 / a` is not finite. Elsewhere the slope is a computed zero, whose derivative by `b` counts."""
    inverse = divide(1, a)
    parts = [real(inverse), imag(inverse)] if is_complex(a.dtype) else [inverse]
    return bitwise_and(equal(b, 0), invert(reduce(bitwise_and, [less(absolute(x), math.inf) for x in parts])))


def complex_product(times: Builder, a: Node, b: Node, c: Node, d: Node) -> tuple[Node, Node]:
    """The parts of (a + ib) times (c + id). Without fma it commutes, and `z * conj(z)` is real."""
    return subtract(times(a, c), times(b, d)), add(times(a, d), times(b, c))


def _rounding(name: str, instruction: str, numpy: np.ufunc) -> Builder:
    return op(name, lambda x: x.unary(instruction), numpy=numpy, saved_as=instruction)


add: Builder = op(
    "add",
    operator.add,
    unchanged,
    unchanged,
    numpy=np.add,
    hazard=HARMLESS,
    on_parts=lambda a, b, c, d: (add(a, c), add(b, d)),
    kinds="iuf",
)
subtract: Builder = op(
    "subtract",
    operator.sub,
    unchanged,
    _negated,
    numpy=np.subtract,
    hazard=HARMLESS,
    on_parts=lambda a, b, c, d: (subtract(a, c), subtract(b, d)),
    kinds="iuf",
)
multiply: Builder = op(
    "multiply",
    operator.mul,
    by(lambda y, a, b: b),
    by(lambda y, a, b: a),
    numpy=np.multiply,
    on_parts=lambda *parts: complex_product(multiply, *parts),
    kinds="iuf",
)
divide: Builder = op(
    "divide",
    operator.truediv,
    by(lambda y, a, b: divide(1, b)),
    by(lambda y, a, b: negative(multiply(y, divide(1, b)))),
    numpy=np.divide,
    on_parts=parts_by("divide", complex_functions.quotient),
)
fma = op("fma", code.fma, by(lambda y, a, b, c: b), by(lambda y, a, b, c: a), unchanged)
negative: Builder = op(
    "negative",
    operator.neg,
    _negated,
    numpy=np.negative,
    hazard=HARMLESS,
    on_parts=lambda a, b: (negative(a), negative(b)),
    kinds="iuf",
)
absolute = op("abs", arithmetic.absolute, by(lambda y, x: sign(x)), numpy=np.absolute, kinds="if", saved_as="absolute")
sign: Builder = op("sign", arithmetic.sign, kinds="iuf")
maximum = op(
    "maximum",
    arithmetic.maximum,
    by(_share, lambda y, a, b: less(a, b)),
    by(_share, lambda y, a, b: less(b, a)),
    hazard=HARMLESS,
    kinds="biuf",
)
minimum = op(
    "minimum",
    arithmetic.minimum,
    by(_share, lambda y, a, b: less(b, a)),
    by(_share, lambda y, a, b: less(a, b)),
    hazard=HARMLESS,
    kinds="biuf",
)
floor_divide = op("floor_divide", arithmetic.floor_divide, costly=True, kinds="iuf", inputs=2)
remainder = op(
    "remainder",
    arithmetic.remainder,
    unchanged,
    by(lambda y, a, b: negative(floor_divide(a, b))),
    costly=True,
    kinds="iuf",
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
    hazard=STEEP,
    on_parts=parts_by("sqrt", complex_functions.sqrt),
)
exp = analytic(exp_log, complex_functions, "exp", lambda y, x: y)
expm1 = analytic(exp_log, complex_functions, "expm1", lambda y, x: exp(x))
log = analytic(exp_log, complex_functions, "log", lambda y, x: divide(1, x), STEEP)
log1p = analytic(exp_log, complex_functions, "log1p", lambda y, x: divide(1, add(x, 1)))
tanh = analytic(trigonometric, complex_functions, "tanh", lambda y, x: multiply(subtract(1, y), add(1, y)))
sigmoid = op("sigmoid", exp_log.sigmoid, by(lambda y, x: multiply(y, subtract(1, y))), costly=True)
sin = analytic(trigonometric, complex_functions, "sin", lambda y, x: cos(x))
cos: Builder = analytic(trigonometric, complex_functions, "cos", lambda y, x: negative(sin(x)))
erf = op(
    "erf", special.erf, by(lambda y, x: multiply(exp(negative(multiply(x, x))), 2 / math.sqrt(math.pi))), costly=True
)
erfinv = op(
    "erfinv", special.erfinv, by(lambda y, x: multiply(exp(multiply(y, y)), math.sqrt(math.pi) / 2)), costly=True
)
power: Builder = op(
    "power",
    lambda a, b: exp_log.power(a, b) if is_float(a.dtype) else arithmetic.integer_power(a, b),
    by(_slope_by_base, _is_flat_in_base),
    by(lambda y, a, b: multiply(y, log(select(equal(a, 0), 1, a))), lambda y, a, b: equal(a, 0)),
    costly=True,
    hazard=STEEP,
    on_parts=parts_by("power", complex_functions.power),
    kinds="iuf",
)

equal: Builder = op(
    "equal",
    Scalar.eq,
    numpy=np.equal,
    dtype=bool_,
    on_parts=lambda a, b, c, d: bitwise_and(equal(a, c), equal(b, d)),
    kinds="biuf",
    inputs=2,
)
not_equal: Builder = op(
    "not_equal",
    Scalar.ne,
    numpy=np.not_equal,
    dtype=bool_,
    on_parts=lambda a, b, c, d: bitwise_or(not_equal(a, c), not_equal(b, d)),
    kinds="biuf",
    inputs=2,
)
less: Builder = op("less", operator.lt, numpy=np.less, dtype=bool_, kinds="biuf", inputs=2)
less_equal = op("less_equal", operator.le, numpy=np.less_equal, dtype=bool_, kinds="biuf", inputs=2)
bitwise_and: Builder = op("bitwise_and", operator.and_, numpy=np.bitwise_and, kinds="biu", inputs=2)
bitwise_or: Builder = op("bitwise_or", operator.or_, numpy=np.bitwise_or, kinds="biu", inputs=2)
bitwise_xor = op("bitwise_xor", operator.xor, numpy=np.bitwise_xor, kinds="biu", inputs=2)
invert = op("invert", operator.invert, numpy=np.invert, kinds="biu")
shift_left = op("left_shift", arithmetic.shift_left, numpy=np.left_shift, kinds="iu", inputs=2, saved_as="shift_left")
shift_right = op(
    "right_shift", arithmetic.shift_right, numpy=np.right_shift, kinds="iu", inputs=2, saved_as="shift_right"
)


def _read_where(fields: Fields, condition: Node, a: Node, b: Node) -> Node:
    require_type(condition, a.type.with_dtype(bool_))
    require_type(b, a.type)
    return select(condition, a, b)


SELECT = primitive(
    "where",
    code.select,
    (
        None,
        lambda incoming, need, y, c, a, b: picked(c, incoming, need),
        lambda incoming, need, y, c, a, b: dropped(c, incoming, need),
    ),
    numpy=lambda result, *values: np.where(*values),
    schema=OpSchema("where", 3, _read_where),
)


def select(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    model = (if_true if isinstance(if_true, Node) else if_false).type  # type: ignore[union-attr]
    a, b = [x if isinstance(x, Node) else full(model, x) for x in (if_true, if_false)]
    return apply(SELECT, (condition, a, b), (), model)


def _is_dropped(y: Node, partial: Node, slope: Node) -> Node:
    return is_structural(Marked(partial))


def _read_marked_product(fields: Fields, partial: Node, slope: Node) -> Node:
    require_alike((partial, slope), "f")
    stored_as = fields.choice("stored_as", ("", "float16", "bfloat16", "float32", "float64"))
    return marked_product(partial, slope, stored_as)


MARKED_PRODUCT = primitive(
    "multiply",
    arithmetic.marked_product,
    (by(lambda y, a, b: b, _is_dropped), by(lambda y, a, b: a, _is_dropped)),
    hazard=MULTIPLIES,
    schema=OpSchema("marked_product", 2, _read_marked_product, "stored_as"),
)


def marked_product(partial: Node, slope: Node, stored_as: str) -> Node:
    return apply(MARKED_PRODUCT, (partial, slope), (stored_as,), partial.type)


def _read_astype(fields: Fields, x: Node) -> Node:
    dtype = fields.dtype()
    require(is_complex(dtype) == is_complex(x.dtype), f"it does not turn {x.dtype} into {dtype}")
    return cast(x, dtype)


def _read_bitcast(fields: Fields, x: Node) -> Node:
    dtype = fields.dtype()
    require_dtype(x.dtype, "iuf")
    require_dtype(dtype, "iuf")
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in size")
    return bitcast(x, dtype)


_ASTYPE = OpSchema("astype", 1, _read_astype, dtype_field)
CAST = primitive(
    "astype",
    arithmetic.convert,
    (unchanged,),
    numpy=lambda result, x, dtype: x.astype(dtype, order="C"),
    schema=_ASTYPE,
)
SATURATE = primitive("astype", arithmetic.convert, schema=_ASTYPE)
BITCAST = primitive(
    "bitcast",
    Scalar.bitcast,
    numpy=lambda result, x, dtype: x.view(dtype),
    schema=OpSchema("bitcast", 1, _read_bitcast, dtype_field),
)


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


def _bit_field(word: Scalar, place: Scalar, bits: int) -> Scalar:
    return ((word >> ((place.cast(uint32) * bits) & 31)) & ((1 << bits) - 1)).cast(int32)


def _read_bit_field(fields: Fields, word: Node, place: Node) -> Node:
    require_type(word, word.type.with_dtype(uint32))
    require_type(place, word.type.with_dtype(int64))
    return bit_field(word, place, fields.integer("bits", 1, 16))


BIT_FIELD = primitive("bit_field", _bit_field, schema=OpSchema("bit_field", 2, _read_bit_field, "bits"))


def bit_field(word: Node, place: Node, bits: int) -> Node:
    """One of the numbers of so many bits that fill a uint32 from its low end. Unlike a mask, `bits` is compiled in."""
    return apply(BIT_FIELD, (word, place), (bits,), word.type.with_dtype(int32))


def _random_bits(key0: Scalar, key1: Scalar, counter0: Scalar, counter1: Scalar, dtype: DType) -> Scalar:
    high, low = threefry_words(key0, key1, counter0, counter1)
    return high if dtype is uint32 else (high.cast(uint64) << 32) | low.cast(uint64)


def _read_threefry(fields: Fields, key0: Node, key1: Node, counter0: Node, counter1: Node) -> Node:
    for word in (key0, key1, counter0, counter1):
        require_type(word, key0.type.with_dtype(uint32))
    dtype = canonical(fields.choice("dtype", ("uint32", "uint64")))
    return threefry(key0, key1, counter0, counter1, dtype)


THREEFRY = primitive("threefry", _random_bits, costly=True, schema=OpSchema("threefry", 4, _read_threefry, dtype_field))


def threefry(key0: Node, key1: Node, counter0: Node, counter1: Node, dtype: DType) -> Node:
    """The first output word (uint32) or both (uint64)."""
    return apply(THREEFRY, (key0, key1, counter0, counter1), (dtype,), key0.type.with_dtype(dtype))


def _check_numpy(result: Type, value: NumpyArray, valid: NumpyArray, culprit: NumpyArray, failure: Failure) -> Any:
    if not valid.all():
        raise failure.error(culprit[~valid].flat[0])
    return value


def _check_fields(op: Equation) -> dict[str, Any]:
    cls, name, message, _ = op.params[0]
    return {"error": "index" if issubclass(cls, IndexError) else "value", "name": name, "message": message}


def _read_check(fields: Fields, value: Node, valid: Node, culprit: Node) -> Node:
    require_dtype(value.dtype, "biuf")
    require_type(valid, value.type.with_dtype(bool_))
    require_type(culprit, value.type.with_dtype(int64))
    errors = {"value": InvalidValueError, "index": InvalidIndexError}
    failure = Failure(errors[fields.choice("error", errors)], fields.text("name"), fields.text("message"))
    return check(value, valid, culprit, failure)


CHECK = primitive(
    "check",
    lambda value, valid, culprit, failure: value,
    (unchanged, None, None),
    numpy=_check_numpy,
    schema=OpSchema("check", 3, _read_check, _check_fields),
)


def check(value: Node, valid: Node, culprit: Node, failure: Failure) -> Node:
    """`value`, which must be safe to use even where it is not `valid`, because kernels report a failure and go on."""
    return apply(CHECK, (value, valid, cast(culprit, int64)), (failure,), value.type)

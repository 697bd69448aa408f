"""The entries of the element-wise ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base import dtypes
from nuvec._core.base.devices import CPU
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidValueError
from nuvec._core.control.modes import MODE, TIE, by_mode, tied
from nuvec._core.graph.node import PLACEHOLDER, Node, Type, connect
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import transcendental
from nuvec.autograd.saved.fields import Fields, require
from nuvec.autograd.saved.vocabulary import entry, require_alike, require_kind, require_type

_MAX_ORDER = 32
_ERRORS = {"value": InvalidValueError, "index": InvalidIndexError}

# The number of inputs, the kinds of dtype, and the names. Each is also that of its builder.
_PLAIN = (
    (1, "iufc", "negative"),
    (1, "if", "absolute"),
    (1, "iuf", "sign"),
    (1, "biu", "invert"),
    (1, "f", "floor ceil rint trunc sigmoid erf erfc erfinv cbrt half_power lgamma"),
    (1, "fc", "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"),
    (1, "c", "real imag conj"),
    (2, "iufc", "add subtract multiply power"),
    (2, "fc", "divide"),
    (2, "iuf", "floor_divide remainder"),
    (2, "f", "atan2 hypot logaddexp copysign fmod nudged"),
    (2, "F", "make_complex"),
    (2, "biufc", "equal not_equal"),
    (2, "biuf", "less less_equal maximum minimum"),
    (2, "biu", "bitwise_and bitwise_or bitwise_xor"),
    (2, "iu", "shift_left shift_right"),
)


def _primitives_of(build: Callable[..., Node], count: int, kinds: str) -> list[Primitive]:
    """An op has one for real numbers and one for complex ones."""
    real = dtypes.int32 if "u" in kinds else dtypes.float32
    samples = [dtypes.complex64] * ("c" in kinds) + [real] * (kinds != "c")
    return [build(*[connect(PLACEHOLDER, (), (), Type((), dtype, CPU))] * count).prim for dtype in samples]


def _add_plain(name: str, count: int, kinds: str) -> None:
    build: Callable[..., Node] = getattr(ew if hasattr(ew, name) else transcendental, name)

    @entry(name, _primitives_of(build, count, kinds), count)
    def checked(fields: Fields, *inputs: Node) -> Node:
        require_alike(inputs, kinds)
        return build(*inputs)


for _count, _kinds, _names in _PLAIN:
    for _name in _names.split():
        _add_plain(_name, _count, _kinds)

_ORDERS = {_primitives_of(transcendental.polygamma(order), 1, "f")[0]: order for order in range(_MAX_ORDER + 1)}


@entry("polygamma", _ORDERS, 1, lambda op: {"order": _ORDERS[op.prim]})
def _polygamma(fields: Fields, x: Node) -> Node:
    require_kind(x.dtype, "f")
    return transcendental.polygamma(fields.integer("order", 0, _MAX_ORDER))(x)


@entry("scale", (), 2)
def _scale(fields: Fields, a: Node, b: Node) -> Node:
    """A product in which zero times anything is zero. Only older files hold it."""
    require_alike((a, b), "fc")

    def times(x: Node, y: Node) -> Node:
        product = ew.multiply(x, y)
        has_zero = ew.bitwise_or(ew.equal(x, 0), ew.equal(y, 0))
        return ew.select(ew.bitwise_and(has_zero, ew.not_equal(product, product)), 0, product)

    if not dtypes.is_complex(a.dtype):
        return times(a, b)
    return ew.make_complex(*ew.complex_product(times, ew.real(a), ew.imag(a), ew.real(b), ew.imag(b)))


@entry("marked_product", ew.MARKED_PRODUCT, 2, "stored_as")
def _marked_product(fields: Fields, partial: Node, slope: Node) -> Node:
    require_alike((partial, slope), "f")
    stored_as = fields.choice("stored_as", ("", "float16", "bfloat16", "float32", "float64"))
    return ew.marked_product(partial, slope, stored_as)


@entry("where", ew.SELECT, 3)
def _where(fields: Fields, condition: Node, a: Node, b: Node) -> Node:
    require_type(condition, a.type.with_dtype(dtypes.bool_))
    require_type(b, a.type)
    return ew.select(condition, a, b)


def _dtype(op: Equation) -> dict[str, Any]:
    return {"dtype": op.types[0].dtype.name}


@entry("astype", (ew.CAST, ew.SATURATE), 1, _dtype)
def _astype(fields: Fields, x: Node) -> Node:
    dtype = fields.dtype()
    require(dtypes.is_complex(dtype) == dtypes.is_complex(x.dtype), f"it does not turn {x.dtype} into {dtype}")
    return ew.cast(x, dtype)


@entry("bitcast", ew.BITCAST, 1, _dtype)
def _bitcast(fields: Fields, x: Node) -> Node:
    dtype = fields.dtype()
    require_kind(x.dtype, "iuf")
    require_kind(dtype, "iuf")
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in size")
    return ew.bitcast(x, dtype)


@entry("threefry", ew.THREEFRY, 4, _dtype)
def _threefry(fields: Fields, key0: Node, key1: Node, counter0: Node, counter1: Node) -> Node:
    for word in (key0, key1, counter0, counter1):
        require_type(word, key0.type.with_dtype(dtypes.uint32))
    dtype = dtypes.canonical(fields.choice("dtype", ("uint32", "uint64")))
    return ew.threefry(key0, key1, counter0, counter1, dtype)


def _failure(op: Equation) -> dict[str, Any]:
    kind, name, message, _ = op.params[0]
    return {"error": "index" if issubclass(kind, IndexError) else "value", "name": name, "message": message}


@entry("check", ew.CHECK, 3, _failure)
def _check(fields: Fields, value: Node, valid: Node, culprit: Node) -> Node:
    require_kind(value.dtype, "biuf")
    require_type(valid, value.type.with_dtype(dtypes.bool_))
    require_type(culprit, value.type.with_dtype(dtypes.int64))
    failure = Failure(_ERRORS[fields.choice("error", _ERRORS)], fields.text("name"), fields.text("message"))
    return ew.check(value, valid, culprit, failure)


@entry("mode", MODE, 2, "training")
def _mode(fields: Fields, present: Node, other: Node) -> Node:
    require_type(other, present.type)
    return by_mode(True, present, other) if fields.flag("training") else by_mode(False, other, present)


@entry("tie", TIE, 2)
def _tie(fields: Fields, position: Node, x: Node) -> Node:
    require_kind(position.dtype, "u")
    return tied(position, x)

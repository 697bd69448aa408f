"""Promotes operands without rounding integers too early, and makes the element-wise functions that do so."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import (
    DType,
    accumulator,
    bool_,
    extremes,
    float16,
    float32,
    float64,
    float_info,
    is_complex,
    is_inexact,
    is_integer,
    kind_of,
    promote,
    real_dtype,
    uint64,
)
from nuvec._core.base.errors import InvalidTypeError, RangeError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import Op, named_op
from nuvec._frontend.arrays.operands import aligned, as_node, device_of, promoted

TYPED = (Array, np.ndarray, np.generic)
_LOW_BITS = 2**11 - 1  # without these, a 64-bit integer is a float64


@cache
def _digits(dtype: DType) -> int:
    return int(float_info(real_dtype(dtype)).nmant) + 1 if is_inexact(dtype) else 8 * dtype.itemsize


def holds(dtype: DType, number: int) -> bool:
    """Whether a float dtype holds every integer of this one's length. `memoize_op` tells numbers apart by no more."""
    return (number if number >= 0 else ~number).bit_length() <= _digits(dtype)


def leaves_float16(x: ArrayLike) -> bool:
    """Whether this is a Python number that float16 could turn into 0 or infinity. `memoize_op` tells them apart too."""
    return not holds(float16, x) if x.__class__ is int else x.__class__ is float and not 2.0**-14 <= abs(x) <= 65504


def exact_node(x: ArrayLike, device: Device | None) -> Node:
    """In a dtype that does not depend on other operands, and that rounds no Python number."""
    if isinstance(x, TYPED):
        return as_node(x, None, device)
    try:
        node = as_node(x, None, device)
    except RangeError:
        with suppress(RangeError):
            return as_node(x, uint64, device)
        return as_node(x, float64, device)
    return as_node(x, promote(node.dtype, float64), device) if is_inexact(node.dtype) else node


def rounds_integers(operands: Sequence[ArrayLike], dtype: DType) -> bool:
    """Whether a float dtype may round an array or list of integers among the operands."""
    for x in operands:
        if not isinstance(x, (int, float)):
            own = (x if isinstance(x, TYPED) else exact_node(x, None)).dtype
            if own is not dtype and is_integer(own) and _digits(own) > _digits(dtype):
                return True
    return False


def wide_floats(operands: Sequence[ArrayLike]) -> tuple[list[Node], DType]:
    """The operands in the float to compute in, which is float64 for long integers, and the dtype of the result."""
    nodes = promoted(operands, floating=True)
    dtype, wide = nodes[0].dtype, accumulator(nodes[0].dtype)
    if not rounds_integers(operands, dtype):
        return list(map(ew.widen, nodes)), dtype
    wide = promote(wide, float64) if rounds_integers(operands, wide) else wide
    return [as_node(x, wide, nodes[0].device) for x in operands], dtype


def unrounded(x1: ArrayLike, x2: ArrayLike) -> list[Node]:
    """Two operands to compare, in one dtype if one holds both. Else each is a 64-bit integer or a float64."""
    device = device_of(x1, x2)
    given = [x1, x2]
    for place, x in enumerate(given):
        if x.__class__ is int and not -(2**63) <= x < 2**64:
            is_beyond = x.bit_length() > 1023 or not is_inexact(exact_node(given[1 - place], device).dtype)
            given[place] = (math.inf if x > 0 else -math.inf) if is_beyond else float(x)
    nodes = [exact_node(x, device) for x in given]
    floats = [place for place, node in enumerate(nodes) if is_inexact(node.dtype)]
    if len(floats) == 2:
        common = promoted(given)
        if common[0].dtype is float16 and any(map(leaves_float16, given)):
            return [as_node(x, float32, device) for x in given]
        return common
    if not floats:
        with suppress(RangeError):
            if not is_inexact((common := promoted(given))[0].dtype):
                return common
        dtype = promote(nodes[0].dtype, nodes[1].dtype)
        return nodes if is_inexact(dtype) else [ew.cast(node, dtype) for node in nodes]
    (place,) = floats
    number, whole, own = given[place], given[1 - place], nodes[place].dtype
    for dtype in (own, accumulator(own), promote(own, float64)):
        if holds(dtype, whole) if whole.__class__ is int else _digits(nodes[1 - place].dtype) <= _digits(dtype):
            break
    else:
        # A rounded integer is on the right side of every float below 2**53. Complex numbers compare as in NumPy.
        if dtype is float64 and not (number.__class__ is float and abs(number) < 2.0**53):
            nodes[place] = ew.cast(nodes[place], dtype)
            return nodes
    return [as_node(x, dtype, device) for x in given]


def two_floats(x: Node) -> tuple[Node, Node]:
    """The nearest float64, and the exact rest."""
    nearest = ew.cast(x, float64)
    if not is_integer(x.dtype) or x.dtype.itemsize < 8:
        return nearest, as_node(0, float64, x.device)
    low = ew.bitwise_and(x, _LOW_BITS)
    return nearest, ew.add(ew.subtract(ew.cast(ew.subtract(x, low), float64), nearest), ew.cast(low, float64))


def comparable(x1: ArrayLike, x2: ArrayLike) -> list[Node]:
    """Operands of one dtype and shape that compare as the given ones do."""
    first, second = unrounded(x1, x2)
    if first.dtype is second.dtype:
        return aligned([first, second])
    a, a_rest, b, b_rest = aligned([*two_floats(first), *two_floats(second)])
    is_tie = ew.equal(a, b)
    return [ew.select(is_tie, a_rest, a), ew.select(is_tie, b_rest, b)]


def saturated(x: Node, dtype: DType) -> Node:
    """Cast to a value of `dtype` next to `x`. Unlike `astype`, it does not wrap integers."""
    if is_integer(x.dtype) and is_integer(dtype):
        lows, highs = zip(extremes(dtype), extremes(x.dtype), strict=True)
        x = ew.minimum(ew.maximum(x, max(lows)), min(highs))
    return ew.cast(x, dtype)


REAL, ANY = "biuf", "biufc"
_KIND_NAMES = {"iuf": "numbers", "iufc": "numbers", "biu": "integers or bool", "iu": "integers"}


def real_only(x: Node) -> Node:
    if is_complex(x.dtype):
        raise ew.needs_real(x.dtype)
    return x


def operands(values: tuple[ArrayLike, ...], kinds: str) -> list[Node]:
    """`kinds` are the dtype kinds that the op takes; "f" and "fc" convert integers to float, and "b" all to bool."""
    nodes = promoted(values, floating=kinds in ("f", "fc"))
    if kinds == "b":
        nodes = [ew.cast(node, bool_) for node in nodes]
    elif kind_of(nodes[0].dtype) not in kinds:
        real_only(nodes[0])
        raise InvalidTypeError("", f"needs {_KIND_NAMES[kinds]}, not {nodes[0].dtype}; convert with astype")
    return aligned(nodes) if len(nodes) > 1 else nodes


def matching(x1: ArrayLike, x2: ArrayLike, kinds: str, *, broadcasts: bool = False) -> Sequence[Node] | None:
    """A shortcut for the usual operands, which need no promoting, and no broadcasting unless it `broadcasts`."""
    if not isinstance(x1, Array):
        swapped = matching(x2, x1, kinds) if isinstance(x2, Array) else None
        return swapped and (swapped[1], swapped[0])
    a = x1._read()
    dtype_kind = a.type.dtype.kind
    if dtype_kind not in kinds:
        return None
    if isinstance(x2, Array):
        b = x2._read()
        if len(b.type.shape) == len(a.type.shape) and b.type == a.type:
            return a, b
        return aligned((a, b)) if broadcasts and b.type.dtype is a.type.dtype else None
    if a.type.dtype is float16 and leaves_float16(x2):
        return None
    if x2.__class__ is float:
        return (a, full(a.type, x2)) if dtype_kind == "f" else None
    fits_every_number = type(x2) is int and (0 <= x2 < 128 or (dtype_kind == "f" and x2.bit_length() < 64))
    return (a, full(a.type, x2)) if fits_every_number and dtype_kind in "iuf" else None


def described(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    function.__module__ = sys._getframe(2).f_globals["__name__"]  # where it gets its name, and pickle will look
    return named_op(name, pure=True, any_number=True)(function)


def promoting(build: Callable[..., Node], values: tuple[ArrayLike, ...], kinds: str, wide: DType | None) -> Node:
    """If promotion would spoil an operand, the op works in at least the float `wide`, and its result is rounded."""
    nodes = operands(values, kinds)
    dtype = nodes[0].dtype
    if wide is None or not is_inexact(dtype) or promote(dtype, wide) is dtype:
        return build(*nodes)
    if not rounds_integers(values, dtype):
        if dtype is not float16 or not any(map(leaves_float16, values)):
            return build(*nodes)
        wide = float32
    result = build(*aligned([as_node(x, promote(dtype, wide), nodes[0].device) for x in values]))
    return ew.cast(result, dtype) if is_inexact(result.dtype) else result


def unary(
    name: str, kinds: str, build: Callable[[Node], Node], doc: str, wide: DType | None = float32
) -> Op[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Array:
        node = x._read() if isinstance(x, Array) else None
        return wrap(build(node) if node and node.type.dtype.kind in kinds else promoting(build, (x,), kinds, wide))

    return described(function, name, doc)  # type: ignore[no-any-return]


class BinaryOp(Op[[ArrayLike, ArrayLike], Array], Protocol):
    def outer(self, x1: ArrayLike, x2: ArrayLike, /) -> Array: ...


def binary(name: str, kinds: str, build: Callable[..., Node], doc: str, wide: DType | None = float32) -> BinaryOp:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        pair = matching(x1, x2, kinds, broadcasts=True)
        return wrap(build(*pair) if pair else promoting(build, (x1, x2), kinds, wide))

    return described(function, name, doc)  # type: ignore[no-any-return]


def on_each_part(build: Callable[[Node], Node], x: Node) -> Node:
    return ew.make_complex(build(ew.real(x)), build(ew.imag(x))) if is_complex(x.dtype) else build(x)

"""Primitives without inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import NumpyArray, bool_, int64, to_bits
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import deferred, is_symbolic
from nuvec._core.graph.node import Node, Type, connect
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, shape_field
from nuvec._core.graph.tape import Equation

_MAX_READY_ELEMENTS = 1 << 16


def _filled(result: Type, bits: int) -> NumpyArray:
    return repeated(bytearray(bits.to_bytes(result.dtype.itemsize, "little")), result)


def repeated(element: Any, result: Type) -> NumpyArray:
    """An array all of whose elements are the one in this buffer."""
    return np.ndarray(result.shape, result.dtype, element, 0, (0,) * len(result.shape))


def hex_bits(bits: int, digits: int) -> str:
    return f"{bits:0{digits}x}"


def _constant_fields(op: Equation) -> dict[str, Any]:
    dtype = op.types[0].dtype
    return shape_field(op) | {"dtype": dtype.name, "bits": deferred(hex_bits, op.params[0], 2 * dtype.itemsize)}


def _read_constant(fields: Fields) -> Node:
    result, bits = Type(fields.shape(), fields.dtype(), context.settings.device), fields.text("bits")
    is_valid = len(bits) == 2 * result.dtype.itemsize and set(bits) <= set("0123456789abcdef")
    require(is_valid and (result.dtype is not bool_ or int(bits, 16) <= 1), f"its bits are no {result.dtype}")
    return connect(CONSTANT, (), (int(bits, 16),), result)


def _read_iota(fields: Fields) -> Node:
    return iota(fields.integer("length"), context.settings.device)


CONSTANT = Primitive(
    "constant", numpy=_filled, is_source=True, schema=OpSchema("constant", 0, _read_constant, _constant_fields)
)
IOTA = Primitive(
    "iota",
    numpy=lambda result: np.arange(result.shape[0], dtype=int64),
    is_source=True,
    schema=OpSchema("iota", 0, _read_iota, lambda op: {"length": op.types[0].size}),
)
TABLE = Primitive("table", is_source=True, unsaved_as="a table")  # only expansions make it


@lru_cache(256)
def _ready_value(result: Type, bits: int) -> NumpyArray | None:
    """Caches small constants, since a program uses the same numbers again and again."""
    return _filled(result, bits) if result.device is CPU and result.size <= _MAX_READY_ELEMENTS else None


def constant(result: Type, bits: int) -> Node:
    node = connect(CONSTANT, (), (bits,), result)
    if not (threads_off_fast_path and context.symbols and is_symbolic((result.shape, bits))):
        node.value = _ready_value(result, bits)
    return node


def full(result: Type, value: Any) -> Node:
    return constant(result, to_bits(value, result.dtype))


def zeros(result: Type) -> Node:
    return connect(CONSTANT, (), (0,), result)


def is_zeros(node: Node) -> bool:
    return node.prim is CONSTANT and node.params[0] == 0


def or_zeros(node: Node | None, result: Type) -> Node:
    return zeros(result) if node is None else node


def table(like: Type, shape: Shape, build: Callable[..., NumpyArray], *args: Hashable) -> Node:
    """The elements of `build(*args)`, which is called when a program is planned, and kept among its constants."""
    return connect(TABLE, (), (build, *args), like.with_shape(shape))


def iota(length: int, device: Device) -> Node:
    return connect(IOTA, (), (), Type((length,), int64, device))

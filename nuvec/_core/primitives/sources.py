"""Primitives without inputs."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import NumpyArray, int64, to_bits
from nuvec._core.graph.node import Node, Type, connect
from nuvec._core.graph.primitive import Primitive

_MAX_READY_ELEMENTS = 1 << 16


def _filled(result: Type, bits: int) -> NumpyArray:
    return repeated(bytearray(bits.to_bytes(result.dtype.itemsize, "little")), result)


def repeated(element: Any, result: Type) -> NumpyArray:
    """An array all of whose elements are the one in this buffer."""
    return np.ndarray(result.shape, result.dtype, element, 0, (0,) * len(result.shape))


CONSTANT = Primitive("constant", numpy=_filled, is_source=True)
IOTA = Primitive("iota", numpy=lambda result: np.arange(result.shape[0], dtype=int64), is_source=True)


@lru_cache(256)
def _ready_value(result: Type, bits: int) -> NumpyArray | None:
    """The numbers in a program come again and again, and this spares each the cost of an op."""
    return _filled(result, bits) if result.device is CPU and result.size <= _MAX_READY_ELEMENTS else None


def constant(result: Type, bits: int) -> Node:
    node = connect(CONSTANT, (), (bits,), result)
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


def iota(length: int, device: Device) -> Node:
    return connect(IOTA, (), (), Type((length,), int64, device))

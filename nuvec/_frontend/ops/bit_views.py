"""Reading an array's bytes as another dtype."""

from __future__ import annotations

from functools import reduce
from typing import Any

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, canonical, is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import concat, expand, reshape, slice_axis
from nuvec._frontend.arrays.arguments import as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node

__all__ = ["view"]


@op
def view(x: ArrayLike, /, dtype: Any) -> Array:
    """The same bytes as another dtype. If its size differs, the last axis grows or shrinks.

    Gradients flow only between a complex type and the type of its parts.

    >>> nv.view([1.0], nv.uint32)
    array([1065353216], dtype=uint32)
    """
    node, target = as_node(x), as_dtype(dtype)
    if node.dtype is target:
        return wrap(node)
    if node.dtype.itemsize == target.itemsize:
        return wrap(reshape(_reinterpreted(expand(node, node.ndim), target), node.shape))
    if not node.ndim or node.shape[-1] * node.dtype.itemsize % target.itemsize:
        raise InvalidValueError("", f"the last axis of {node.type} does not make a whole number of {target} elements")
    return wrap(_reinterpreted(node, target))


def _reinterpreted(x: Node, target: DType) -> Node:
    if is_complex(x.dtype):
        x = _interleaved([ew.real(x), ew.imag(x)])
    if is_complex(target):
        return ew.make_complex(*_dealt(_reinterpreted(x, dtypes.real_dtype(target)), 2))
    if x.dtype is target:
        return x
    have, want = x.dtype.itemsize, target.itemsize
    bits, unsigned = _same_bits(x, canonical(f"u{have}")), canonical(f"u{want}")
    if have > want:
        bits = _interleaved([ew.cast(ew.shift_right(bits, 8 * byte), unsigned) for byte in range(0, have, want)])
    elif have < want:
        pieces = enumerate(_dealt(bits, want // have))
        bits = reduce(ew.bitwise_or, [ew.shift_left(ew.cast(piece, unsigned), 8 * have * n) for n, piece in pieces])
    return _same_bits(bits, target)


def _same_bits(x: Node, dtype: DType) -> Node:
    """Any byte but 0 is read as True."""
    return ew.cast(x, dtype) if dtypes.bool_ in (x.dtype, dtype) or x.dtype is dtype else ew.bitcast(x, dtype)


def _interleaved(parts: list[Node]) -> Node:
    *rest, length = parts[0].shape
    return reshape(concat([expand(part, part.ndim) for part in parts], parts[0].ndim), (*rest, length * len(parts)))


def _dealt(x: Node, count: int) -> list[Node]:
    """The inverse of `_interleaved`."""
    shape = (*x.shape[:-1], x.shape[-1] // count)
    return [reshape(slice_axis(reshape(x, (*shape, count)), x.ndim, n, n + 1), shape) for n in range(count)]

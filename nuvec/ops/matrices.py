"""Diagonals and triangles."""

from __future__ import annotations

from nuvec.arrays.arguments import as_axes, as_offset, as_shape
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_node
from nuvec.base.errors import InvalidValueError
from nuvec.graph.node import Node
from nuvec.primitives import elementwise as ew
from nuvec.primitives import views
from nuvec.primitives.indexing import other_axes, positions_along
from nuvec.primitives.sources import zeros

__all__ = ["diag", "diagonal", "tril", "triu"]


def _diagonal_start(offset: int, columns: int) -> int:
    """In the flattened matrix."""
    return offset if offset >= 0 else -offset * columns


@op
def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonal over two axes, as a new last axis. A positive `offset` is above the main one."""
    node, shift = as_node(x), as_offset(offset, "offset")
    axes = as_axes((axis1, axis2), node.ndim)
    node = views.transpose(node, [*other_axes(node.ndim, axes), *axes])
    *batch, rows, columns = node.shape
    length = max(min(rows + min(shift, 0), columns - max(shift, 0)), 0)
    start = _diagonal_start(shift, columns) if length else 0
    flat = views.reshape(node, (*batch, rows * columns))
    return wrap(views.window(flat, (*[0] * len(batch), start), (*[1] * len(batch), columns + 1), (*batch, length)))


@op
def diag(x: ArrayLike, /, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector there."""
    node, shift = as_node(x), as_offset(k, "k")
    if node.ndim == 2:
        return diagonal(wrap(node), shift)
    if node.ndim != 1:
        raise InvalidValueError("", f"needs a vector or a matrix, not shape {node.shape}")
    side = node.shape[0] + abs(shift)
    flat = views.update(
        zeros(node.type.with_shape(as_shape(side * side))), node, (_diagonal_start(shift, side),), (side + 1,)
    )
    return wrap(views.reshape(flat, (side, side)))


def _heights(node: Node) -> Node:
    """The diagonal on which each element lies."""
    if node.ndim < 2:
        raise InvalidValueError("", f"needs a matrix or a batch of them, not shape {node.shape}")
    rows, columns = (positions_along(axis, node.shape, node.device) for axis in (node.ndim - 2, node.ndim - 1))
    return ew.subtract(columns, rows)


@op
def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """`x` with zeros above diagonal `k` of its last two axes."""
    node = as_node(x)
    return wrap(ew.select(ew.less_equal(_heights(node), as_offset(k, "k")), node, 0))


@op
def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """`x` with zeros below diagonal `k` of its last two axes."""
    node = as_node(x)
    return wrap(ew.select(ew.less(_heights(node), as_offset(k, "k")), 0, node))

"""Diagonals, triangles and other matrices with a pattern."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import int64
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.limits import MAX_AXES, require_room, too_many_axes
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import other_axes, positions_along
from nuvec._core.primitives.sources import iota, zeros
from nuvec._frontend.arrays.arguments import as_axes, as_axis, as_device, as_dtype, as_int, as_offset, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import named_op, op, op_giving
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.views import current
from nuvec._frontend.ops.creation import array, ones
from nuvec._frontend.ops.extending import resize
from nuvec._frontend.ops.reductions import sum

__all__ = [
    "diag", "diag_indices", "diagflat", "diagonal", "eye", "fill_diagonal", "identity", "one_hot", "trace", "tri",
    "tril", "tril_indices", "triu", "triu_indices", "vander",
]  # fmt: skip


def _diagonal_start(offset: int, columns: int) -> int:
    """In the flattened matrix."""
    return offset if offset >= 0 else -offset * columns


@op
def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonal over two axes, as a new last axis. A positive `offset` is above the main one.

    >>> nv.diagonal([[1, 2], [3, 4]])
    array([1, 4], dtype=int64)
    """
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
    """Diagonal `k` of a matrix, or the square matrix that has a vector there.

    >>> nv.diag([1, 2])
    array([[1, 0],
           [0, 2]], dtype=int64)
    """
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


@op
def diagflat(x: ArrayLike, /, k: int = 0) -> Array:
    """The square matrix that has the elements of `x` on diagonal `k`.

    >>> nv.diagflat([[1, 2], [3, 4]]).shape
    (4, 4)
    """
    return diag(array(x).ravel(), k)


@op_giving(lambda n, ndim=2: min(ndim, MAX_AXES) if isinstance(ndim, int) else 1)
def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The index of the main diagonal of an array with `ndim` axes of size `n`.

    >>> nv.diag_indices(2)
    (array([0, 1], dtype=int64), array([0, 1], dtype=int64))
    """
    length, rank = as_shape((n, ndim))
    if rank > MAX_AXES:
        raise too_many_axes("", rank)
    return tuple(wrap(iota(length, as_device(None))) for _ in range(rank))


@named_op("fill_diagonal")
def _with_diagonal(x: Array, val: ArrayLike, wraps: bool) -> Array:
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise InvalidValueError("", f"needs a matrix, or more axes of one size, not shape {x.shape}")
    side, values = x.shape[-1], wrap(as_node(val, x.dtype, x.device))
    places = slice(0, None if wraps else side**x.ndim, builtins.sum(side**power for power in range(x.ndim)))
    count = len(range(x.size)[places])
    return x.ravel().at[places].set(resize(values, count)).reshape(x.shape) if values.size else x


def fill_diagonal(a: Array, val: ArrayLike, wrap: bool = False) -> None:
    """Write `val`, repeated as needed, to the main diagonal, in place. With `wrap`, it starts again in a tall matrix.

    >>> a = nv.zeros((2, 2))
    >>> nv.fill_diagonal(a, [1, 2])
    >>> a.tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    if not isinstance(a, Array):
        raise InvalidTypeError("fill_diagonal", f"works in place, so it needs an nv.Array, not a {type(a).__name__}")
    a.assign(_with_diagonal(current(a), val, wrap))


def _diagonal_and_columns(node: Node, k: int) -> tuple[Node, Node]:
    """For each element, the column in which diagonal `k` crosses its row, and its own column."""
    if node.ndim < 2:
        raise InvalidValueError("", f"needs a matrix or a batch of them, not shape {node.shape}")
    crossings = views.expand(ew.add(iota(node.shape[-2], node.device), as_offset(k, "k")), 1)
    return views.broadcast(crossings, node.shape), positions_along(node.ndim - 1, node.shape, node.device)


@op
def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """`x` with zeros above diagonal `k` of its last two axes.

    >>> nv.tril([[1, 2], [3, 4]])
    array([[1, 0],
           [3, 4]], dtype=int64)
    """
    node = as_node(x)
    return wrap(ew.select(ew.less(*_diagonal_and_columns(node, k)), 0, node))


@op
def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """`x` with zeros below diagonal `k` of its last two axes.

    >>> nv.triu([[1, 2], [3, 4]])
    array([[1, 2],
           [0, 4]], dtype=int64)
    """
    node = as_node(x)
    return wrap(ew.select(ew.less_equal(*_diagonal_and_columns(node, k)), node, 0))


def _sides(n: int, *spellings: int | None) -> tuple[int, int]:
    return n, next((m for m in spellings if m is not None), n)


@op
def eye(
    n: int, m: int | None = None, k: int = 0, dtype: Any = None, *, device: Device | None = None, M: int | None = None
) -> Array:
    """An `n` by `m` matrix with ones on diagonal `k`. NumPy spells `m` as `M`.

    >>> nv.eye(2, 3, k=1)
    array([[0., 1., 0.],
           [0., 0., 1.]], dtype=float32)
    """
    like = ones(_sides(n, m, M), dtype, device=device)._read()
    return wrap(ew.cast(ew.equal(*_diagonal_and_columns(like, k)), like.dtype))


@op
def identity(n: int, dtype: Any = None, *, device: Device | None = None) -> Array:
    """The `n` by `n` identity matrix.

    >>> nv.identity(2)
    array([[1., 0.],
           [0., 1.]], dtype=float32)
    """
    return eye(n, dtype=dtype, device=device)


@op
def tri(
    n: int, m: int | None = None, k: int = 0, dtype: Any = None, *, device: Device | None = None, M: int | None = None
) -> Array:
    """An `n` by `m` matrix with ones on and below diagonal `k`. NumPy spells `m` as `M`.

    >>> nv.tri(2)
    array([[1., 0.],
           [1., 1.]], dtype=float32)
    """
    return tril(ones(_sides(n, m, M), dtype, device=device), k)


@op_giving(2)
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of the elements on and below diagonal `k` of an `n` by `m` matrix.

    >>> nv.tril_indices(2)
    (array([0, 1, 1], dtype=int64), array([0, 0, 1], dtype=int64))
    """
    return tuple(map(array, np.tril_indices(*_triangle(n, k, m))))


@op_giving(2)
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of the elements on and above diagonal `k` of an `n` by `m` matrix.

    >>> nv.triu_indices(2)
    (array([0, 0, 1], dtype=int64), array([0, 1, 1], dtype=int64))
    """
    return tuple(map(array, np.triu_indices(*_triangle(n, k, m))))


def _triangle(n: int, k: int, m: int | None) -> tuple[int, int, int]:
    rows, columns = as_shape(_sides(n, m))
    require_room(16 * rows * columns)
    return rows, min(max(as_int(k, "k"), -rows), columns), columns


@op
def trace(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """The sum of `diagonal`.

    >>> nv.trace([[1.0, 2.0], [3.0, 4.0]])
    array(5., dtype=float32)
    """
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


@op
def vander(x: ArrayLike, /, N: int | None = None, increasing: bool = False) -> Array:
    """The Vandermonde matrix: `N` columns of powers of a vector, by default the highest first.

    >>> nv.vander([2.0, 3.0], 3)
    array([[4., 2., 1.],
           [9., 3., 1.]], dtype=float32)
    """
    vector = array(x)
    if vector.ndim != 1:
        raise InvalidValueError("", f"needs a vector, not shape {vector.shape}")
    (count,) = as_shape(len(vector) if N is None else N)
    powers = wrap(iota(count, vector.device))
    return vector[:, None] ** (powers if increasing else count - 1 - powers)


@op
def one_hot(x: ArrayLike, /, num_classes: int, dtype: Any = None, *, axis: int = -1) -> Array:
    """A new axis of zeros, with a one at each label. A label outside the classes gives only zeros.

    >>> nv.one_hot([2, 0], 3)
    array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    labels = as_node(x)
    if labels.dtype.kind not in "biu":
        raise InvalidTypeError("", f"labels must be integers, not {labels.dtype}")
    along = as_axis(axis, labels.ndim + 1)
    shape = as_shape((*labels.shape[:along], num_classes, *labels.shape[along:]))
    spread = views.broadcast(views.expand(ew.cast(labels, int64), along), shape)
    return wrap(ew.cast(ew.equal(spread, positions_along(along, shape, labels.device)), as_dtype(dtype)))

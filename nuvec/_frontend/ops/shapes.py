"""Reshaping and reordering. None of these changes a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_int, as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import one_each, op, op_giving
from nuvec._frontend.arrays.operands import aligned, as_node, on_one_device

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims", "flatten", "flip",
    "fliplr", "flipud", "matrix_transpose", "moveaxis", "permute_dims", "ravel", "reshape", "rot90", "squeeze",
    "swapaxes", "transpose", "unflatten",
]  # fmt: skip


@op
def reshape(x: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape, in row-major order or, for "F", column-major. One size may be -1.

    >>> nv.reshape(nv.ones(6), (2, -1)).shape
    (2, 3)
    """
    node, wanted = as_node(x), as_ints(shape, "each size")
    if order not in ("C", "F"):
        raise InvalidValueError("", f"order must be 'C' or 'F', not {order!r}")
    if order == "F":
        return reshape(wrap(node).T, wanted[::-1]).T
    known = prod(extent for extent in wanted if extent != -1)
    extents = tuple(node.type.size // known if extent == -1 and known else extent for extent in wanted)
    if wanted.count(-1) > 1 or any(extent < 0 for extent in extents) or prod(extents) != node.type.size:
        raise InvalidValueError("", f"the {node.type.size} elements of shape {node.shape} do not fit shape {wanted}")
    return wrap(views.reshape(node, extents))


@op
def ravel(x: ArrayLike, /, order: str = "C") -> Array:
    """The elements along one axis.

    >>> nv.ravel([[1, 2], [3, 4]])
    array([1, 2, 3, 4], dtype=int64)
    """
    node = as_node(x)
    return reshape(wrap(node), node.type.size, order)


def along_or_flat(x: ArrayLike, axis: Any) -> tuple[Node, int]:
    """The array and one of its axes. For `axis=None` it is flattened first."""
    node = as_node(x)
    return (views.reshape(node, [node.type.size]), 0) if axis is None else (node, as_axis(axis, node.ndim))


@op
def unflatten(x: ArrayLike, /, axis: int, shape: ShapeLike) -> Array:
    """Split one axis into several. One size may be -1.

    >>> nv.unflatten(nv.ones((5, 6)), 1, (2, -1)).shape
    (5, 2, 3)
    """
    node = as_node(x)
    along = as_axis(axis, node.ndim)
    sizes = reshape(wrap(zeros(node.type.with_shape([node.shape[along]]))), shape).shape
    return wrap(views.reshape(node, (*node.shape[:along], *sizes, *node.shape[along + 1 :])))


@op
def flatten(x: ArrayLike, /, start_axis: int | str = 0, end_axis: int = -1, *, order: str = "C") -> Array:
    """Merge the axes from `start_axis` to `end_axis`. Given an order, as in NumPy, it is `ravel`.

    >>> nv.flatten(nv.ones((2, 3, 4)), 1).shape
    (2, 12)
    """
    if isinstance(start_axis, str) or order != "C":
        return ravel(x, start_axis if isinstance(start_axis, str) else order)
    node = as_node(x)
    start, end = (as_axis(axis, max(node.ndim, 1)) for axis in (start_axis, end_axis))
    if start > end:
        raise InvalidValueError("", f"start_axis {start_axis} comes after end_axis {end_axis}")
    return wrap(views.reshape(node, (*node.shape[:start], prod(node.shape[start : end + 1]), *node.shape[end + 1 :])))


@op
def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """Insert axes of size 1.

    >>> nv.expand_dims(nv.ones(3), (0, -1)).shape
    (1, 3, 1)
    """
    node = as_node(x)
    rank = node.ndim + len(as_ints(axis, "an axis"))
    added, extents = as_axes(axis, rank), iter(node.shape)
    return wrap(views.reshape(node, [1 if position in added else next(extents) for position in range(rank)]))


@op
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Drop axes of size 1: the given ones, else all.

    >>> nv.squeeze(nv.ones((1, 3, 1)), 0).shape
    (3, 1)
    """
    node = as_node(x)
    dropped = [position for position in as_axes(axis, node.ndim) if axis is not None or node.shape[position] == 1]
    if any(node.shape[position] != 1 for position in dropped):
        raise InvalidValueError("", f"axis {axis} of shape {node.shape} does not have size 1")
    return wrap(views.reshape(node, [extent for position, extent in enumerate(node.shape) if position not in dropped]))


@op
def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """Reorder the axes; by default, reverse them.

    >>> nv.transpose(nv.ones((2, 3, 4)), (1, 2, 0)).shape
    (3, 4, 2)
    """
    node = as_node(x)
    order = as_axes(axes, node.ndim)
    if len(order) != node.ndim:
        raise InvalidValueError("", f"axes {axes} must name each axis of shape {node.shape} once")
    return wrap(views.transpose(node, order[::-1] if axes is None else order))


@op
def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes.

    >>> nv.matrix_transpose(nv.ones((2, 3, 4))).shape
    (2, 4, 3)
    """
    return swapaxes(x, -1, -2)


@op
def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    """Swap two axes.

    >>> nv.swapaxes(nv.ones((2, 3, 4)), 0, 2).shape
    (4, 3, 2)
    """
    node = as_node(x)
    first, second = as_axis(axis1, node.ndim), as_axis(axis2, node.ndim)
    return wrap(views.transpose(node, [{first: second, second: first}.get(axis, axis) for axis in range(node.ndim)]))


@op
def moveaxis(x: ArrayLike, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """Move axes to new places, keeping the others in order.

    >>> nv.moveaxis(nv.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    node = as_node(x)
    sources, destinations = as_axes(source, node.ndim), as_axes(destination, node.ndim)
    if len(sources) != len(destinations):
        raise InvalidValueError("", f"source {source} and destination {destination} differ in length")
    order = [axis for axis in range(node.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return wrap(views.transpose(node, order))


@op
def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """Repeat `x` along new leading axes and along axes of size 1.

    >>> nv.broadcast_to([1, 2], (2, 2))
    array([[1, 2],
           [1, 2]], dtype=int64)
    """
    return wrap(broadcast_into(as_node(x), as_shape(shape)))


@op_giving(one_each)
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Array, ...]:
    """The arrays in their common shape, each in its own dtype.

    >>> nv.broadcast_arrays([1, 2], 0.5)
    (array([1, 2], dtype=int64), array([0.5, 0.5], dtype=float32))
    """
    return tuple(map(wrap, aligned(on_one_device(arrays))))


@op
def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Reverse the order of elements along the given axes, else along all.

    >>> nv.flip([1, 2, 3])
    array([3, 2, 1], dtype=int64)
    """
    node = as_node(x)
    flipped = as_axes(axis, node.ndim)
    starts = tuple(max(extent - 1, 0) if position in flipped else 0 for position, extent in enumerate(node.shape))
    return wrap(views.window(node, starts, tuple(-1 if start else 1 for start in starts), node.shape))


@op
def flipud(x: ArrayLike, /) -> Array:
    """`flip` along axis 0.

    >>> nv.flipud([1, 2])
    array([2, 1], dtype=int64)
    """
    return flip(x, 0)


@op
def fliplr(x: ArrayLike, /) -> Array:
    """`flip` along axis 1.

    >>> nv.fliplr([[1, 2]])
    array([[2, 1]], dtype=int64)
    """
    return flip(x, 1)


@op
def rot90(x: ArrayLike, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """Turn by `k` right angles, from the first of two axes towards the second.

    >>> nv.rot90([[1, 2], [3, 4]])
    array([[2, 4],
           [1, 3]], dtype=int64)
    """
    node, turns = as_node(x), as_int(k, "k") % 4
    plane = as_axes(axes, node.ndim)
    if len(plane) != 2:
        raise InvalidValueError("", f"needs two axes, not {axes}")
    flipped = flip(wrap(node), [(), plane[1], plane, plane[0]][turns])  # type: ignore[call-overload]
    return swapaxes(flipped, *plane) if turns % 2 else flipped


def _at_least(arrays: Sequence[ArrayLike], widened: Callable[[Shape], Shape]) -> Any:
    results = tuple(wrap(views.reshape(node, widened(node.shape))) for node in on_one_device(arrays))
    return results[0] if len(results) == 1 else results


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


_one_or_each = op_giving(one_each, lambda results: results[0] if len(results) == 1 else tuple(results))


@_one_or_each
def atleast_1d(*arrays: ArrayLike) -> Any:
    """The array with at least one axis, or a tuple of them for several.

    >>> nv.atleast_1d(1).shape
    (1,)
    """
    return _at_least(arrays, lambda shape: _with_rank(shape, 1))


@_one_or_each
def atleast_2d(*arrays: ArrayLike) -> Any:
    """As `atleast_1d`, with two axes: a vector becomes a row.

    >>> nv.atleast_2d([1, 2]).shape
    (1, 2)
    """
    return _at_least(arrays, lambda shape: _with_rank(shape, 2))


@_one_or_each
def atleast_3d(*arrays: ArrayLike) -> Any:
    """As `atleast_2d`, and then a matrix gets a last axis.

    >>> nv.atleast_3d([1, 2]).shape
    (1, 2, 1)
    """
    return _at_least(arrays, lambda shape: shape if len(shape) > 2 else (*_with_rank(shape, 2), 1))


# Other libraries' spellings.
permute_dims = transpose

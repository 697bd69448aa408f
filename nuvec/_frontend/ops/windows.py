"""Windows at computed places, and strided views. All must lie inside the array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.dtypes import int64, is_integer
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import gather, other_axes, positions_along, scatter, strided, within
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_int, as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.subscripts import values_for

__all__ = ["as_strided", "dynamic_slice", "dynamic_update_slice", "slice", "slice_update", "sliding_window_view"]


def _each(starts: Any) -> list[Any]:
    return list(starts) if isinstance(starts, list | tuple) or getattr(starts, "ndim", 0) > 0 else [starts]


def _window_indices(x: Node, starts: Any, sizes: Shape, op_name: str) -> tuple[list[Node], list[int]]:
    """The indices of a window, for the axes that it does not span; a start on another axis is checked through them."""
    each = _each(starts)
    if len(each) != x.ndim or len(sizes) != x.ndim or any(size > n for size, n in zip(sizes, x.shape, strict=True)):
        raise InvalidValueError("", f"{len(each)} starts and a window of shape {sizes} do not fit shape {x.shape}")
    axes = [a for a in range(x.ndim) if sizes[a] != x.shape[a] or isinstance(each[a], Array) or each[a] != 0]
    shape, indices = tuple(sizes[axis] for axis in axes), []
    for position, axis in enumerate(axes):
        start = as_node(each[axis], None, x.device)
        if start.ndim or not is_integer(start.dtype):
            raise InvalidTypeError("", f"each start must be one integer, not {start.type}")
        start, is_signed = ew.cast(start, int64), start.dtype.kind == "i"
        template = f"start {{}} puts a window of {sizes[axis]} out of range for axis {axis} with size {x.shape[axis]}"
        failure, room = Failure(InvalidIndexError, op_name, template, user_line()), x.shape[axis] - sizes[axis] + 1
        if not isinstance(each[axis], Array) and not 0 <= int(each[axis]) + x.shape[axis] * int(each[axis] < 0) < room:
            raise failure._replace(where=None).error(each[axis])
        first = ew.select(ew.less(start, 0), ew.add(start, x.shape[axis]), start) if is_signed else start
        first = within(first, room, start, failure)
        indices.append(ew.add(views.broadcast(first, shape), positions_along(position, shape, x.device)))
    return indices, axes


@op
def dynamic_slice(x: ArrayLike, start_indices: Sequence[ArrayLike], slice_sizes: Sequence[int]) -> Array:
    """The window of `slice_sizes` at `start_indices`, which may be traced. It must lie inside `x`.

    >>> nv.dynamic_slice(nv.arange(5), [nv.array(1)], [2])
    array([1, 2], dtype=int64)
    """
    node = as_node(x)
    indices, axes = _window_indices(node, start_indices, as_shape(slice_sizes), "dynamic_slice")
    order = [*axes, *other_axes(node.ndim, axes)]
    return wrap(
        views.transpose(gather(node, indices, axes), [order.index(a) for a in range(node.ndim)]) if axes else node
    )


@op
def dynamic_update_slice(x: ArrayLike, update: ArrayLike, start_indices: Sequence[ArrayLike]) -> Array:
    """`x` with `update` written at `start_indices`, which may be traced. It must lie inside `x`.

    >>> nv.dynamic_update_slice(nv.arange(5), [9, 9], [nv.array(1)])
    array([0, 9, 9, 3, 4], dtype=int64)
    """
    node = as_node(x)
    new = as_node(update, node.dtype, node.device)
    indices, axes = _window_indices(node, start_indices, new.shape, "dynamic_update_slice")
    if not axes:
        return wrap(values_for(wrap(new), node, node.shape))
    return wrap(scatter("set", node, views.transpose(new, [*axes, *other_axes(node.ndim, axes)]), indices, axes))


def _every_start(x: Node, start_indices: ArrayLike, axes: Sequence[int]) -> list[Any]:
    starts, along = _each(start_indices), as_axes(axes, x.ndim)
    if len(starts) != len(along):
        raise InvalidValueError("", f"{len(starts)} starts do not fit axes {axes}")
    return [starts[along.index(axis)] if axis in along else 0 for axis in range(x.ndim)]


@op
def slice(x: ArrayLike, start_indices: ArrayLike, axes: Sequence[int], slice_size: Sequence[int]) -> Array:
    """`dynamic_slice` with starts for `axes` only. The others start at 0.

    >>> nv.slice([[1, 2, 3], [4, 5, 6]], [1], axes=[1], slice_size=(1, 2))
    array([[2, 3]], dtype=int64)
    """
    node = as_node(x)
    return dynamic_slice(wrap(node), _every_start(node, start_indices, axes), slice_size)


@op
def slice_update(x: ArrayLike, update: ArrayLike, start_indices: ArrayLike, axes: Sequence[int]) -> Array:
    """`dynamic_update_slice` with starts for `axes` only. The others start at 0.

    >>> nv.slice_update([[1, 2, 3]], [0, 0], [1], axes=[1])
    array([[1, 0, 0]], dtype=int64)
    """
    node = as_node(x)
    new = as_node(update, node.dtype, node.device)
    new = views.reshape(new, (1,) * (node.ndim - new.ndim) + new.shape)
    return dynamic_update_slice(wrap(node), wrap(new), _every_start(node, start_indices, axes))


@op
def as_strided(
    x: ArrayLike, /, shape: ShapeLike | None = None, strides: Sequence[int] | None = None, offset: int = 0
) -> Array:
    """The array whose element `i` is element `offset + sum(i * strides)` of the flattened `x`.

    >>> nv.as_strided(nv.arange(6), (3,), (2,), offset=1)
    array([1, 3, 5], dtype=int64)
    """
    node, start = as_node(x), as_int(offset, "offset")
    extents = node.shape if shape is None else as_shape(shape)
    steps = Layout.dense(extents).strides if strides is None else as_ints(strides, "each stride")
    if len(steps) != len(extents):
        raise InvalidValueError("", f"strides {steps} do not fit shape {extents}")
    reach = [(extent - 1) * step for extent, step in zip(extents, steps, strict=True)]
    first, last = start + sum(min(r, 0) for r in reach), start + sum(max(r, 0) for r in reach)
    if 0 not in extents and not 0 <= first <= last < node.type.size:
        raise InvalidIndexError("", f"the view reaches from element {first} to {last}, of {node.type.size}")
    # The stride of an axis of one element may be too large for 64 bits.
    steps = tuple(step if extent > 1 and 0 not in extents else 0 for extent, step in zip(extents, steps, strict=True))
    return wrap(strided(views.reshape(node, [node.type.size]), Layout(extents, steps, 0 if 0 in extents else start)))


@op
def sliding_window_view(x: ArrayLike, /, window_shape: ShapeLike, axis: Axes = None) -> Array:
    """Every window of that shape over the given axes, else over all. The windows' own axes come last.

    >>> nv.sliding_window_view([1, 2, 3], 2)
    array([[1, 2],
           [2, 3]], dtype=int64)
    """
    node, sizes = as_node(x), as_shape(window_shape)
    axes = range(node.ndim) if axis is None else [as_axis(a, node.ndim) for a in as_ints(axis, "an axis")]
    shape, strides = list(node.shape), Layout.dense(node.shape).strides
    for along, size in zip(axes, sizes, strict=False):
        shape[along] -= size - 1
    if len(axes) != len(sizes) or any(shape[along] < 1 for along in axes):
        raise InvalidValueError("", f"windows of shape {sizes} do not fit axes {tuple(axes)} of shape {node.shape}")
    return as_strided(wrap(node), (*shape, *sizes), (*strides, *(strides[along] for along in axes)))

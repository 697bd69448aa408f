"""Reading and changing parts of an array. An index out of range raises `IndexError`, compiled too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec.arrays.arguments import as_axis, as_shape
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import named_op, op
from nuvec.arrays.operands import as_node, broadcast_into, common_shape, promoted
from nuvec.base.dtypes import bool_, int64, is_float, is_integer
from nuvec.base.errors import DeviceError, Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec.base.layout import Shape
from nuvec.graph.node import Node
from nuvec.ops import elementwise
from nuvec.ops.products import matmul
from nuvec.ops.selection import checked_index, index_array, select, within
from nuvec.primitives import elementwise as ew
from nuvec.primitives import views
from nuvec.primitives.indexing import gather, other_axes, positions_along, scatter

__all__ = ["dynamic_slice", "dynamic_update_slice", "take", "take_along_axis"]

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "set": lambda old, new: new,
    "sum": elementwise.add,
    "prod": elementwise.multiply,
    "max": elementwise.maximum,
    "min": elementwise.minimum,
}


@named_op("index")
def get_item(x: Array, index: Any) -> Array:
    node = x._read()
    chosen = select(node, index)
    part = chosen.part(node)
    return wrap(chosen.arranged(gather(part, chosen.indices, chosen.axes) if chosen.indices else part))


def _values_for(values: ArrayLike, like: Node, shape: Shape) -> Node:
    node = as_node(values, like.dtype, like.device)
    while node.ndim > len(shape) and node.shape[0] == 1:
        node = views.reshape(node, node.shape[1:])
    if node.device is not like.device:
        raise DeviceError("", f"arrays are on {like.device} and {node.device}; move one with x.to_device(device)")
    return broadcast_into(node, shape)


@named_op("index")
def change_items(x: Array, index: Any, values: ArrayLike, kind: str) -> Array:
    """`x` with `values` set at the index, or combined (sum, subtract, prod, max, min) with what is there."""
    node = x._read()
    if kind != "set" and not is_float(node.dtype) and is_float(promoted((x, values))[0].dtype):
        raise InvalidTypeError("", f"floats cannot be combined into an array of {node.dtype}; convert one with astype")
    if kind == "subtract":  # negated only in the dtype of `x`, where wrapping does no harm
        kind, values = "sum", elementwise.negative(wrap(as_node(values, node.dtype, node.device)))

    def combined(old: Node, new: Node) -> Node:
        return _COMBINE[kind](wrap(old), wrap(new))._read()

    if isinstance(index, Array) and index.dtype is bool_ and index.shape == node.shape[: index.ndim]:
        rest = node.shape[index.ndim :]
        if as_node(values, node.dtype, node.device).ndim <= len(rest):  # then the mask's values need not be known
            mask = views.broadcast(views.reshape(index._read(), index.shape + (1,) * len(rest)), node.shape)
            return wrap(ew.select(mask, combined(node, _values_for(values, node, node.shape)), node))
    chosen = select(node, index)
    part = chosen.part(node)
    new = chosen.as_gathered(_values_for(values, node, chosen.shape))
    part = scatter(kind, part, new, chosen.indices, chosen.axes) if chosen.indices else combined(part, new)
    return wrap(chosen.with_part(node, part))


@named_op("assign")
def assigned(x: Array, values: ArrayLike) -> Array:
    return wrap(_values_for(values, x._peek(), x.shape))


def updated(x: Array, op_name: str, other: ArrayLike) -> Array:
    """The value that an in-place operator leaves in `x`."""

    @named_op(op_name)
    def keeping_type() -> Array:
        result = (matmul if op_name == "matmul" else getattr(elementwise, op_name))(x, other)._read()
        if result.type == x._type:
            return wrap(result)
        if result.shape != x.shape:
            raise InvalidValueError(
                "", f"in place, shape {x.shape} cannot become {result.shape}; assign the result instead"
            )
        if not np.can_cast(result.dtype, x.dtype, "same_kind"):
            raise InvalidTypeError(
                "", f"in place, {x.dtype} cannot hold a {result.dtype} result; assign the result instead"
            )
        return wrap(ew.cast(result, x.dtype))

    return keeping_type()


def _integer_indices(indices: ArrayLike) -> Any:
    found = index_array(indices)
    if found.dtype == bool_:
        raise InvalidIndexError("", "indices must be integers, not bool")
    return found


@op
def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The slices at `indices` along an axis, or the elements of the flattened array."""
    node = as_node(x)
    node, along = (views.reshape(node, [node.type.size]), 0) if axis is None else (node, as_axis(axis, node.ndim))
    places = checked_index(_integer_indices(indices), node.shape[along], along, node.device, "take")
    rank, taken = places.ndim, gather(node, [places], [along])
    return wrap(views.transpose(taken, [*range(rank, rank + along), *range(rank), *range(rank + along, taken.ndim)]))


@op
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """For each place on the other axes, the elements at `indices` along `axis`. None flattens `x` first."""
    node = as_node(x)
    node, along = (views.reshape(node, [node.type.size]), 0) if axis is None else (node, as_axis(axis, node.ndim))
    places = checked_index(_integer_indices(indices), node.shape[along], along, node.device, "take_along_axis")
    if places.ndim != node.ndim:
        raise InvalidValueError("", f"indices of shape {places.shape} need as many axes as shape {node.shape}")
    shape = common_shape((*node.shape[:along], 1, *node.shape[along + 1 :]), places.shape)
    node = views.broadcast(node, (*shape[:along], node.shape[along], *shape[along + 1 :]))
    every = [
        views.broadcast(places, shape) if a == along else positions_along(a, shape, node.device)
        for a in range(node.ndim)
    ]
    return wrap(gather(node, every, range(node.ndim)))


def _window_indices(x: Node, starts: Any, sizes: Shape, op_name: str) -> tuple[list[Node], list[int]]:
    """The indices of a window, for the axes that it does not span; a start on another axis is checked through them."""
    is_many = isinstance(starts, list | tuple) or getattr(starts, "ndim", 0) > 0
    each = list(starts) if is_many else [starts]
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
    """The window of `slice_sizes` at `start_indices`, which may be traced. It must lie inside `x`."""
    node = as_node(x)
    indices, axes = _window_indices(node, start_indices, as_shape(slice_sizes), "dynamic_slice")
    order = [*axes, *other_axes(node.ndim, axes)]
    return wrap(
        views.transpose(gather(node, indices, axes), [order.index(a) for a in range(node.ndim)]) if axes else node
    )


@op
def dynamic_update_slice(x: ArrayLike, update: ArrayLike, start_indices: Sequence[ArrayLike]) -> Array:
    """`x` with `update` written at `start_indices`, which may be traced. It must lie inside `x`."""
    node = as_node(x)
    new = as_node(update, node.dtype, node.device)
    indices, axes = _window_indices(node, start_indices, new.shape, "dynamic_update_slice")
    if not axes:
        return wrap(_values_for(wrap(new), node, node.shape))
    return wrap(scatter("set", node, views.transpose(new, [*axes, *other_axes(node.ndim, axes)]), indices, axes))

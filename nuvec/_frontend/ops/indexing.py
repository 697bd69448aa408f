"""Picks or places elements by index, or windows by position. What is out of range raises `IndexError`, compiled too."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec._core.base.checks import as_list
from nuvec._core.base.dtypes import int64, is_integer
from nuvec._core.base.errors import Error, Failure, InvalidIndexError, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import deferred
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import gather, other_axes, positions_along, scatter, strided, within
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_int, as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import one_each, op, op_giving
from nuvec._frontend.arrays.operands import aligned, as_node, common_shape, device_of, promoted, stacked
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.joining import concat
from nuvec._frontend.ops.searching import flatnonzero
from nuvec._frontend.ops.selection import checked_index, index_array, index_by_mode, integer_indices, is_mask
from nuvec._frontend.ops.shapes import along_or_flat, moveaxis
from nuvec._frontend.ops.subscripts import get_item, values_for

__all__ = [
    "as_strided", "choose", "compress", "delete", "dynamic_slice", "dynamic_update_slice", "insert", "ix_",
    "put_along_axis", "select", "slice", "slice_update", "sliding_window_view", "take", "take_along_axis",
]  # fmt: skip


@op
def take(
    x: ArrayLike,
    /,
    indices: ArrayLike,
    axis: int | None = None,
    *,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Array:
    """The slices at `indices` along an axis, or the elements of the flattened array.

    An index out of range raises, unless `mode` is "wrap", "fill" or "clip", which turns a negative one into 0.

    >>> nv.take([10, 20, 30], [2, 0])
    array([30, 10], dtype=int64)
    """
    node, along = along_or_flat(x, axis)
    if mode == "fill":
        return get_item(wrap(node), (builtins.slice(None),) * along + (integer_indices(indices),), mode, fill_value)
    places = index_by_mode(indices, node.shape[along], along, node.device, "take", mode)
    rank, taken = places.ndim, gather(node, [places], [along])
    return wrap(views.transpose(taken, [*range(rank, rank + along), *range(rank), *range(rank + along, taken.ndim)]))


def _along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None, op_name: str) -> tuple[Node, list[Node]]:
    """`x`, broadcast along its other axes, and an index for each axis."""
    node, along = along_or_flat(x, axis)
    places = checked_index(integer_indices(indices), node.shape[along], along, node.device, op_name)
    if places.ndim != node.ndim:
        raise InvalidValueError("", f"indices of shape {places.shape} need as many axes as shape {node.shape}")
    shape = common_shape((*node.shape[:along], 1, *node.shape[along + 1 :]), places.shape)
    every = [positions_along(a, shape, node.device) for a in range(node.ndim)]
    every[along] = views.broadcast(places, shape)
    return views.broadcast(node, (*shape[:along], node.shape[along], *shape[along + 1 :])), every


@op
def take_along_axis(x: ArrayLike, /, indices: ArrayLike, axis: int | None = -1) -> Array:
    """For each place on the other axes, the elements at `indices` along `axis`. None flattens `x` first.

    >>> nv.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1)
    array([[2],
           [3]], dtype=int64)
    """
    node, every = _along_axis(x, indices, axis, "take_along_axis")
    return wrap(gather(node, every, range(node.ndim)))


@op
def put_along_axis(x: ArrayLike, /, indices: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """A copy of `x` with `values` at the places that `take_along_axis` reads. NumPy's changes `x` instead.

    >>> nv.put_along_axis([[1, 2], [3, 4]], [[1], [0]], 0, axis=1)
    array([[1, 0],
           [0, 4]], dtype=int64)
    """
    source = array(x)
    node, every = _along_axis(source, array(indices).ravel() if axis is None else indices, axis, "put_along_axis")
    new = values_for(
        array(values, node.dtype, device=node.device).ravel() if axis is None else values, node, every[0].shape
    )
    result = wrap(scatter("set", node, new, every, range(node.ndim)))
    return result.reshape(source.shape) if axis is None else result


@op
def compress(condition: ArrayLike, x: ArrayLike, /, axis: int | None = None) -> Array:
    """The slices along an axis, or the elements of the flattened array, for which a vector is true.

    >>> nv.compress([True, False, True], [1, 2, 3])
    array([1, 3], dtype=int64)
    """
    return take(
        x, np.flatnonzero(condition) if isinstance(condition, list | np.ndarray) else flatnonzero(condition), axis
    )


@op
def choose(indices: ArrayLike, choices: Sequence[ArrayLike], /, *, mode: str = "raise") -> Array:
    """Each element from the one of `choices` that its index names. `mode` may be "wrap" or "clip", as for `take`.

    >>> nv.choose([1, 0], [[1, 2], [10, 20]])
    array([10,  2], dtype=int64)
    """
    options = promoted(as_list(choices, "choices"), device=device_of(indices))
    if not options:
        raise InvalidValueError("", "needs at least one choice")
    places, *options = aligned([index_by_mode(indices, len(options), 0, options[0].device, "choose", mode), *options])
    return take_along_axis(wrap(stacked(options, 0)), wrap(places)[None], 0)[0]


@op
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """Each element from the choice whose condition is the first to hold, else from `default`.

    >>> nv.select([[True, False, False], [True, True, False]], [1, 2], default=-1)
    array([ 1,  2, -1], dtype=int64)
    """
    condlist, choicelist = as_list(condlist, "condlist"), as_list(choicelist, "choicelist")
    if len(condlist) != len(choicelist):
        raise InvalidValueError("", f"{len(condlist)} conditions do not fit {len(choicelist)} choices")
    *choices, result = map(wrap, promoted([*choicelist, default], device=device_of(*condlist)))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@op_giving(one_each)
def ix_(*vectors: ArrayLike) -> tuple[Array, ...]:
    """Indices that pick every combination of some indices or masks, one for each axis.

    >>> nv.arange(9).reshape(3, 3)[nv.ix_([0, 2], [0, 1])]
    array([[0, 1],
           [6, 7]], dtype=int64)
    """
    given = [index_array(vector) for vector in vectors]
    if any(vector.ndim != 1 for vector in given):
        raise InvalidValueError("", f"needs vectors, not shapes {[vector.shape for vector in given]}")
    places = [flatnonzero(vector) if is_mask(vector) else array(vector) for vector in given]
    return tuple(
        p.reshape([p.size if axis == own else 1 for axis in range(len(places))]) for own, p in enumerate(places)
    )


@op
def delete(x: ArrayLike, /, obj: Any, axis: int | None = None) -> Array:
    """`x` without the slices that an index picks along an axis. That index cannot be traced.

    >>> nv.delete([1, 2, 3], 1)
    array([1, 3], dtype=int64)
    """
    node, along = along_or_flat(x, axis)
    length = node.shape[along]
    try:
        kept = np.delete(np.arange(length), obj if isinstance(obj, builtins.slice) else np.asarray(index_array(obj)))
    except Error:
        raise
    except (IndexError, ValueError):
        raise InvalidIndexError("", f"index {obj} does not fit axis {along} with size {length}") from None
    return take(wrap(node), kept, along)


@op
def insert(x: ArrayLike, /, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """`x` with `values` before the slices that an index picks along an axis. That index cannot be traced.

    >>> nv.insert([1, 3], 1, 2)
    array([1, 2, 3], dtype=int64)
    """
    node, along = along_or_flat(x, axis)
    length, new = node.shape[along], array(values, node.dtype, device=node.device, ndmin=node.ndim)
    places = np.arange(length)[obj] if isinstance(obj, builtins.slice) else np.asarray(integer_indices(obj))
    if places.ndim > 1 or (abs(places) > length).any():
        raise InvalidIndexError("", f"needs an integer or a vector of them, from {-length} to {length}, not {obj}")
    new = new if places.ndim else moveaxis(new, 0, along)
    count = new.shape[along] if places.size == 1 else places.size
    new = wrap(values_for(new, node, (*node.shape[:along], count, *node.shape[along + 1 :])))
    ranks = np.concatenate([np.broadcast_to(np.where(places < 0, places + length, places), count), np.arange(length)])
    return take(concat([new, wrap(node)], along), np.argsort(ranks, kind="stable"), along)


_BAD_START = "start {{}} puts a window of {} out of range for axis {} with size {}"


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
        template = deferred(_BAD_START.format, sizes[axis], axis, x.shape[axis])
        failure, room = Failure(InvalidIndexError, op_name, template, user_line()), x.shape[axis] - sizes[axis] + 1
        at = None if isinstance(each[axis], Array) else as_int(each[axis], "a start")
        if at is not None and not 0 <= at + x.shape[axis] * (at < 0) < room:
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

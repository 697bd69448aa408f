"""Functions that pick or place elements by index. An index out of range raises `IndexError`, compiled too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec._core.base.checks import as_list
from nuvec._core.base.errors import Error, InvalidIndexError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import gather, positions_along, scatter
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import one_each, op, op_giving
from nuvec._frontend.arrays.operands import aligned, common_shape, device_of, promoted, stacked
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import maximum, where
from nuvec._frontend.ops.joining import concat
from nuvec._frontend.ops.searching import flatnonzero
from nuvec._frontend.ops.selection import checked_index, index_array, integer_indices, is_mask
from nuvec._frontend.ops.shapes import along_or_flat, moveaxis
from nuvec._frontend.ops.subscripts import get_item, values_for

__all__ = ["choose", "compress", "delete", "insert", "ix_", "put_along_axis", "select", "take", "take_along_axis"]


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
    (node, along), given = along_or_flat(x, axis), integer_indices(indices)
    if mode == "fill":
        return get_item(wrap(node), (slice(None),) * along + (given,), mode, fill_value)
    given = maximum(given, 0) if mode == "clip" else given
    places = checked_index(given, node.shape[along], along, node.device, "take", mode)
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
    """Each element from the one of `choices` that its index names. `mode` is as for `take`.

    >>> nv.choose([1, 0], [[1, 2], [10, 20]])
    array([10,  2], dtype=int64)
    """
    options = promoted(as_list(choices, "choices"), device=device_of(indices))
    if not options:
        raise InvalidValueError("", "needs at least one choice")
    given = maximum(indices, 0) if mode == "clip" else indices
    places, *options = aligned(
        [checked_index(integer_indices(given), len(options), 0, options[0].device, "choose", mode), *options]
    )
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
        kept = np.delete(np.arange(length), obj if isinstance(obj, slice) else np.asarray(index_array(obj)))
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
    places = np.arange(length)[obj] if isinstance(obj, slice) else np.asarray(integer_indices(obj))
    if places.ndim > 1 or (abs(places) > length).any():
        raise InvalidIndexError("", f"needs an integer or a vector of them, from {-length} to {length}, not {obj}")
    new = new if places.ndim else moveaxis(new, 0, along)
    count = new.shape[along] if places.size == 1 else places.size
    new = wrap(values_for(new, node, (*node.shape[:along], count, *node.shape[along + 1 :])))
    ranks = np.concatenate([np.broadcast_to(np.where(places < 0, places + length, places), count), np.arange(length)])
    return take(concat([new, wrap(node)], along), np.argsort(ranks, kind="stable"), along)

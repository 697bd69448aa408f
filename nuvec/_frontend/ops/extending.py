"""Repeating and rotating."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.base.room import require_room
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.sources import iota, zeros
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node, refuse_masked
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.shapes import along_or_flat

__all__ = ["repeat", "resize", "roll", "tile"]


def whole_counts(counts: Any, shape: tuple[int, ...], what: str) -> np.ndarray[Any, Any]:
    """Whole numbers from 0 up, broadcast to `shape`."""
    refuse_masked(counts)
    try:
        given = np.asarray(counts)
        spread = np.broadcast_to(given, shape)
    except ValueError as error:
        if type(error) is not ValueError:  # a traced or failed array says so itself
            raise
        raise InvalidValueError("", f"{what} {counts} must broadcast to shape {shape}") from None
    if given.size and given.dtype.kind not in "iu":
        raise InvalidTypeError("", f"{what} must be integers, not {counts!r}")
    if (given < 0).any():
        raise InvalidValueError("", f"{what} must not be negative, but got {counts}")
    return spread.astype(np.int64)


def _repeated(node: Node, axis: int, count: int, *, is_whole: bool) -> Node:
    """`count` copies of a whole axis, or of each element along it."""
    before, length, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    shape = as_shape((*before, length * count, *after))
    pair = (count, length) if is_whole else (length, count)
    before, after = (tuple(size for size in part if size != 1) for part in (before, after))  # room for the pair
    single = views.reshape(node, (*before, *((1, length) if is_whole else (length, 1)), *after))
    return views.reshape(views.broadcast(single, (*before, *pair, *after)), shape)


@op
def tile(x: ArrayLike, /, reps: int | Sequence[int]) -> Array:
    """Copies of `x` side by side, `reps` of them along its last axes.

    >>> nv.tile([1, 2], 2)
    array([1, 2, 1, 2], dtype=int64)
    """
    node, counts = as_node(x), as_shape(reps)
    node = views.reshape(node, (1,) * (len(counts) - node.ndim) + node.shape)
    for axis, count in enumerate(counts, node.ndim - len(counts)):
        node = _repeated(node, axis, count, is_whole=True)
    return wrap(node)


@op
def resize(x: ArrayLike, /, new_shape: ShapeLike) -> Array:
    """An array of any shape, filled with the elements of `x` again and again, or with zeros if there are none.

    >>> nv.resize([1, 2], 5)
    array([1, 2, 1, 2, 1], dtype=int64)
    """
    (node, _), shape = along_or_flat(x, None), as_shape(new_shape)
    if not node.type.size:
        return wrap(zeros(node.type.with_shape(shape)))
    return tile(wrap(node), ceil_div(prod(shape), node.type.size))[: prod(shape)].reshape(shape)


@op
def repeat(x: ArrayLike, /, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Repeat each slice along an axis, or each element of the flattened array. `repeats` is one count, or one each.

    >>> nv.repeat([1, 2], [2, 3])
    array([1, 1, 2, 2, 2], dtype=int64)
    """
    node, along = along_or_flat(x, axis)
    if not isinstance(repeats, Sequence) and not getattr(repeats, "ndim", 0):
        return wrap(_repeated(node, along, int(whole_counts(repeats, (), "repeats")), is_whole=False))
    counts = whole_counts(repeats, (node.shape[along],), "repeats")
    require_room(8 * int(counts.sum(dtype=float)))
    return take(wrap(node), np.repeat(np.arange(len(counts)), counts), along)


@op
def roll(x: ArrayLike, /, shift: ArrayLike, axis: Axes = None) -> Array:
    """Move elements forward along axes, or through the flattened array. Those that leave come back at the start.

    >>> nv.roll([1, 2, 3], 1)
    array([3, 1, 2], dtype=int64)
    """
    source = as_node(x)
    node, along = along_or_flat(wrap(source), None) if axis is None else (source, axis)
    if isinstance(shift, Array) and shift._is_traced() and not shift.ndim:
        for position in as_axes(along, node.ndim):
            places = wrap(iota(node.shape[position], node.device)) - shift
            node = take(wrap(node), places, position, mode="wrap")._read()
        return wrap(views.reshape(node, source.shape))
    shifts, axes = as_ints(shift, "each shift"), as_ints(along, "an axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidValueError("", f"shift {shift} and axis {axis} differ in length")
    for distance, position in np.broadcast(shifts, axes):
        position = as_axis(position, node.ndim)
        length = node.shape[position]
        if length and (cut := -int(distance) % length):
            parts = [views.slice_axis(node, position, cut, length), views.slice_axis(node, position, 0, cut)]
            node = views.concat(parts, position)
    return wrap(views.reshape(node, source.shape))

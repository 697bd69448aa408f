"""Padding, repeating and rotating."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec.arrays.arguments import Axes, as_axis, as_ints, as_shape
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_node
from nuvec.base.errors import InvalidTypeError, InvalidValueError
from nuvec.graph.node import Node
from nuvec.ops.indexing import take
from nuvec.primitives import views

__all__ = ["pad", "repeat", "roll", "tile"]


def _counts(counts: Any, shape: tuple[int, ...], what: str) -> np.ndarray[Any, Any]:
    """Whole numbers from 0 up, broadcast to `shape`."""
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


@op
def pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", constant_values: ArrayLike = 0) -> Array:
    """Surround `x` with a value. `pad_width` is one width, one pair (before, after), or a pair for each axis."""
    node = as_node(x)
    if mode != "constant":
        raise InvalidValueError("", f"the only mode is 'constant', not {mode!r}")
    fill = as_node(constant_values, node.dtype, node.device)
    if fill.ndim:
        raise InvalidValueError("", f"constant_values must be one number, not of shape {fill.shape}")
    before, after = _counts(pad_width, (node.ndim, 2), "pad_width").T.tolist()
    shape = as_shape([sum(parts) for parts in zip(before, node.shape, after, strict=True)])
    return wrap(views.update(views.broadcast(fill, shape), node, tuple(before), (1,) * node.ndim))


def _repeated(node: Node, axis: int, count: int, *, is_whole: bool) -> Node:
    """`count` copies of a whole axis, or of each element along it."""
    before, length, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    shape = as_shape((*before, length * count, *after))
    pair = (count, length) if is_whole else (length, count)
    return views.reshape(views.broadcast(views.expand(node, axis + (not is_whole)), (*before, *pair, *after)), shape)


@op
def tile(x: ArrayLike, /, reps: int | Sequence[int]) -> Array:
    """Copies of `x` side by side, `reps` of them along its last axes."""
    node, counts = as_node(x), as_shape(reps)
    node = views.reshape(node, (1,) * (len(counts) - node.ndim) + node.shape)
    for axis, count in enumerate(counts, node.ndim - len(counts)):
        node = _repeated(node, axis, count, is_whole=True)
    return wrap(node)


def _flat_without_axis(node: Node, axis: Any) -> tuple[Node, Any]:
    return (views.reshape(node, [node.type.size]), 0) if axis is None else (node, axis)


@op
def repeat(x: ArrayLike, /, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Repeat each slice along an axis, or each element of the flattened array. `repeats` is one count, or one each."""
    node, along = _flat_without_axis(as_node(x), axis)
    along = as_axis(along, node.ndim)
    if not isinstance(repeats, Sequence) and not getattr(repeats, "ndim", 0):
        return wrap(_repeated(node, along, int(_counts(repeats, (), "repeats")), is_whole=False))
    counts = _counts(repeats, (node.shape[along],), "repeats")
    return take(wrap(node), np.repeat(np.arange(len(counts)), counts), along)


@op
def roll(x: ArrayLike, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """Move elements forward along axes, or through the flattened array. Those that leave come back at the start."""
    source = as_node(x)
    node, along = _flat_without_axis(source, axis)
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

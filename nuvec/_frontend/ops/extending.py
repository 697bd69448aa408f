"""Repeating, rotating and padding."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.base.limits import require_room
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.sources import iota, zeros
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_ints, as_shape
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node, refuse_masked
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.ranges import arange, linspace
from nuvec._frontend.ops.shapes import along_or_flat, flip

__all__ = ["pad", "repeat", "resize", "roll", "tile"]


def _whole_counts(counts: Any, shape: tuple[int, ...], what: str) -> np.ndarray[Any, Any]:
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
        return wrap(_repeated(node, along, int(_whole_counts(repeats, (), "repeats")), is_whole=False))
    counts = _whole_counts(repeats, (node.shape[along],), "repeats")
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
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for distance, position in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        position = as_axis(position, node.ndim)
        length = node.shape[position]
        if length and (cut := -distance % length):
            parts = [views.slice_axis(node, position, cut, length), views.slice_axis(node, position, 0, cut)]
            node = views.concat(parts, position)
    return wrap(views.reshape(node, source.shape))


_SPELLINGS = {"zeros": "constant", "empty": "constant", "replicate": "edge", "circular": "wrap"}
_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", *_STATISTICS)


@op
def pad(
    x: ArrayLike,
    /,
    pad_width: Any,
    mode: str = "constant",
    constant_values: ArrayLike = 0,
    *,
    end_values: ArrayLike = 0,
    stat_length: Any = None,
) -> Array:
    """Extend each axis. `pad_width` and the options are one number, one pair (before, after), or a pair for each axis.

    The modes are NumPy's: constant, edge (or replicate), reflect, symmetric, wrap (or circular), linear_ramp, maximum,
    minimum, mean and median.

    >>> nv.pad(nv.array([1, 2, 3]), (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2], dtype=int64)
    """
    node = as_node(x)
    if not isinstance(mode, str) or (mode := _SPELLINGS.get(mode, mode)) not in _MODES:
        raise InvalidValueError("", f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    widths = _whole_counts(pad_width, (node.ndim, 2), "pad_width").tolist()
    shape = as_shape([extent + sum(pair) for extent, pair in zip(node.shape, widths, strict=True)])
    values = as_node(end_values if mode == "linear_ramp" else constant_values, node.dtype, node.device)
    if mode == "constant" and not values.ndim:
        starts = tuple(before for before, _ in widths)
        return wrap(views.update(views.broadcast(values, shape), node, starts, (1,) * node.ndim))
    pairs = wrap(broadcast_into(values, (node.ndim, 2)))
    lengths = _whole_counts(sys.maxsize if stat_length is None else stat_length, pairs.shape, "stat_length")
    for axis, pair in enumerate(widths):
        if not any(pair):
            continue
        if not node.shape[axis] and mode != "constant":
            raise InvalidValueError("", f"axis {axis} of shape {node.shape} is empty, so mode {mode} cannot extend it")
        if mode in ("reflect", "symmetric", "wrap") and max(pair) >= node.shape[axis]:
            node = _periodic(node, axis, mode, *pair)
            continue
        before, after = (
            [_margin(node, axis, mode, side, width, pairs[axis, side], int(lengths[axis, side]))] if width else []
            for side, width in enumerate(pair)
        )
        node = views.concat([*before, node, *after], axis)
    return wrap(node)


def _margin(x: Node, axis: int, mode: str, side: int, width: int, value: Array, stat_length: int) -> Node:
    """What goes before (side 0) or after (side 1) the axis."""
    length, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])

    def end(side: int, count: int, skipped: int = 0) -> Array:
        start = length - count - skipped if side else skipped
        return wrap(views.slice_axis(x, axis, start, start + count))

    if mode == "constant":
        margin = value
    elif mode == "edge":
        margin = end(side, 1)
    elif mode == "wrap":
        margin = end(1 - side, width)
    elif mode in ("reflect", "symmetric"):
        margin = flip(end(side, width, int(mode == "reflect")), axis)
    elif mode == "linear_ramp":
        ramp = linspace(value, end(side, 1).squeeze(axis), width, dtype=x.dtype, endpoint=False, axis=axis)
        margin = flip(ramp, axis) if side else ramp
    else:
        margin = OPS[_STATISTICS[mode]](end(side, min(stat_length, length)), axis=axis, keepdims=True)
        margin = (margin.round() if x.dtype.kind in "iu" else margin).astype(x.dtype)
    return views.broadcast(margin._read(), shape)


def _periodic(x: Node, axis: int, mode: str, before: int, after: int) -> Node:
    """For margins that go round the axis more than once."""
    length = x.shape[axis]
    period = {"wrap": length, "symmetric": 2 * length, "reflect": max(2 * length - 2, 1)}[mode]
    phase = arange(-before, length + after, device=x.device) % period
    return take(wrap(x), where(phase < length, phase, period - phase - (mode == "symmetric")), axis)._read()

"""Padding, in NumPy's modes."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend.arrays.arguments import as_shape
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.extending import whole_counts
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.ranges import arange, linspace
from nuvec._frontend.ops.shapes import flip

__all__ = ["pad"]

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
    widths = whole_counts(pad_width, (node.ndim, 2), "pad_width").tolist()
    shape = as_shape([extent + sum(pair) for extent, pair in zip(node.shape, widths, strict=True)])
    values = as_node(end_values if mode == "linear_ramp" else constant_values, node.dtype, node.device)
    if mode == "constant" and not values.ndim:
        starts = tuple(before for before, _ in widths)
        return wrap(views.update(views.broadcast(values, shape), node, starts, (1,) * node.ndim))
    pairs = wrap(broadcast_into(values, (node.ndim, 2)))
    lengths = whole_counts(max(shape, default=0) if stat_length is None else stat_length, pairs.shape, "stat_length")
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

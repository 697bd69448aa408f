"""The index of the first extreme. It is a primitive so that, uncompiled too, it runs as one fused program."""

from __future__ import annotations

from nuvec._core.base.dtypes import int32, int64, is_float
from nuvec._core.graph.node import Node, Type, connect
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather, positions_along
from nuvec._core.primitives.reductions import reduce, unreduced
from nuvec._core.primitives.views import concat, expand, move_axis, reshape, slice_axis

_BLOCK = 1024


def first_extreme(kind: str, x: Node, axis: int) -> Node:
    """Where the first max or min is along a nonempty axis. A NaN comes before any number."""
    result = Type(x.shape[:axis] + x.shape[axis + 1 :], int64, x.device)
    return connect(FIRST_EXTREME, (x,), (kind, axis), result)


def _expanded(inputs: Nodes, kind: str, axis: int) -> Nodes:
    (x,) = inputs
    return [_by_blocks(kind, x, axis) if x.shape[axis] >= 8 * _BLOCK else _directly(kind, x, axis)]


def _directly(kind: str, x: Node, axis: int) -> Node:
    is_extreme = ew.equal(x, unreduced(reduce(kind, x, [axis]), x, axis))
    if is_float(x.dtype):
        is_extreme = ew.bitwise_or(is_extreme, ew.not_equal(x, x))
    positions = ew.cast(positions_along(axis, x.shape, x.device), int32)
    return ew.cast(reduce("min", ew.select(is_extreme, positions, x.shape[axis]), [axis]), int64)


def _by_blocks(kind: str, x: Node, axis: int) -> Node:
    """One pass finds the block that holds the extreme, and only that is read again. The last block may overlap."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = reshape(slice_axis(x, axis, 0, length - length % _BLOCK), (*before, length // _BLOCK, _BLOCK, *after))
    last = [expand(reduce(kind, slice_axis(x, axis, length - _BLOCK, length), [axis]), axis)] if length % _BLOCK else []
    (block,) = _expanded([concat([reduce(kind, blocks, [axis + 1]), *last], axis)], kind, axis)
    start = ew.minimum(ew.multiply(block, _BLOCK), length - _BLOCK)
    shape = (*before, *after, _BLOCK)
    places = [positions_along(a, shape, x.device) for a in range(x.ndim)]
    places[-1] = ew.add(places[-1], unreduced(start, places[-1], x.ndim - 1))
    found = gather(move_axis(x, axis, x.ndim - 1), places, range(x.ndim))
    return ew.add(start, _directly(kind, found, x.ndim - 1))


def _read_first_extreme(fields: Fields, x: Node) -> Node:
    require_dtype(x.dtype, "biuf")
    require(x.shape[axis := fields.axis(x)], "its axis is empty")
    return first_extreme(fields.choice("kind", ("max", "min")), x, axis)


FIRST_EXTREME = Primitive(
    "first_extreme",
    expand=_expanded,
    numpy=lambda result, x, kind, axis: x.argmax(axis) if kind == "max" else x.argmin(axis),
    batch=lambda op: first_extreme(op.params[0], op.inputs[0], op.params[1] + 1),
    schema=OpSchema("first_extreme", 1, _read_first_extreme, "kind axis"),
)

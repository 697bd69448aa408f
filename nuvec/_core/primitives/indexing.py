"""Gather, scatter, and the strided view whose transpose is a scatter.

Indices are int64, already in range, and share one shape; there is one for each of `axes`.
What is gathered or scattered has the indices' shape followed by the axes that are not indexed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import NumpyArray, int64, is_bfloat16, is_complex, uint16, uint64
from nuvec._core.base.errors import Failure, InvalidIndexError
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.base.sizes import deferred
from nuvec._core.graph.node import Node, Type, apply, connect
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import FILE_AXES, FILE_ELEMENTS, Fields, OpSchema, require, require_type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import REDUCTIONS, hazard_by_kind, loses, tie_share
from nuvec._core.primitives.sources import full, iota, zeros
from nuvec._core.primitives.views import broadcast, move_axis, reshape, transpose, with_batch
from nuvec._core.primitives.zeros import Partial, moved


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def gather(x: Node, indices: Nodes, axes: Sequence[int]) -> Node:
    result = x.type.with_shape((*indices[0].shape, *(x.shape[axis] for axis in other_axes(x.ndim, axes))))
    return apply(GATHER, (x, *indices), (tuple(axes),), result)


def scatter(kind: str, x: Node, values: Node, indices: Nodes, axes: Sequence[int]) -> Node:
    """Set or combine (sum, prod, max, min) the values into `x`, one index after another."""
    if kind in ("max", "min") and is_complex(x.dtype):
        raise ew.needs_real(x.dtype)
    return apply(SCATTER, (x, values, *indices), (kind, tuple(axes)), x.type)


def positions_along(axis: int, shape: Shape, device: Device) -> Node:
    """Each element's index along `axis`."""
    return broadcast(reshape(iota(shape[axis], device), (shape[axis], *(1,) * (len(shape) - axis - 1))), shape)


def is_within(place: Node, length: int) -> Node:
    return ew.less(ew.cast(place, uint64), length)  # a negative one becomes huge


def within(place: Node, length: int, culprit: Node, failure: Failure) -> Node:
    valid = is_within(place, length)
    return ew.check(ew.select(valid, place, 0), valid, culprit, failure)


def _out_of_range(length: int) -> Failure:
    return Failure(InvalidIndexError, "Graph", deferred("index {{}} is out of range for size {}".format, length))


def _guard_numpy(result: Type, places: NumpyArray, length: int) -> NumpyArray:
    if (outside := np.asarray((places < 0) | (places >= length))).any():
        raise _out_of_range(length).error(places[outside].flat[0])
    return places


def guarded(places: Node, length: int) -> Node:
    """Integers from a graph file, which are checked to be from 0 to `length - 1` when they are computed."""
    return apply(GUARD, (places,), (length,), places.type)


GUARD = Primitive(
    "in_range",
    numpy=_guard_numpy,
    expand=lambda inputs, length: [within(inputs[0], length, inputs[0], _out_of_range(length))],
    batch=lambda op: guarded(op.inputs[0], *op.params),
    is_identity=True,
)


def _gather_numpy(result: Type, x: NumpyArray, *rest: Any) -> Any:
    *indices, axes = rest
    x = x.transpose(*axes, *other_axes(x.ndim, axes))
    if len(indices) == MAX_AXES:  # one more than NumPy takes
        indices[:2] = [indices[0] * x.shape[1] + indices[1]]
        x = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
    return x[(*indices, ...)]


def _gather_batch(op: Batched) -> Node:
    (x, *indices), (axes,) = op.inputs, op.params
    shifted = [axis + 1 for axis in axes]
    if not any(op.mapped[1:]):
        return move_axis(gather(x, indices, shifted), indices[0].ndim, 0)
    indices = with_batch(op)[1:]
    if not op.mapped[0]:
        return gather(x, indices, axes)
    return gather(x, [positions_along(0, indices[0].shape, x.device), *indices], [0, *shifted])


def _gathered(x: Partial, indices: Nodes, axes: Sequence[int]) -> Partial:
    return moved(lambda node: gather(node, indices, axes), x)


def _scattered(
    kind: str, x: Partial | Type, values: Partial | Type, indices: Nodes, axes: Sequence[int], need: int
) -> Partial:
    return moved(lambda a, b: scatter(kind, a, b, indices, axes), x, values, need=need)


def _read_indices(fields: Fields, x: Node, indices: Nodes) -> tuple[list[Node], Shape]:
    axes = fields.axes("axes", x.ndim)
    require(len(axes) == len(indices), "it needs an index for each of its axes")
    for index, axis in zip(indices, axes, strict=True):
        require_type(index, indices[0].type.with_dtype(int64))
        require(x.shape[axis] or not index.type.size, f"axis {axis} has size 0, so no index is in range")
    return [guarded(index, x.shape[axis]) for index, axis in zip(indices, axes, strict=True)], axes


def _read_gather(fields: Fields, x: Node, *indices: Node) -> Node:
    return gather(x, *_read_indices(fields, x, indices))


GATHER = Primitive(
    "gather",
    numpy=_gather_numpy,
    jvp=lambda op, tangents: _gathered(tangents[0], op.inputs[1:], *op.params),
    vjp=lambda op, cotangent, wanted: [
        _scattered("sum", op.inputs[0].type, cotangent, op.inputs[1:], op.params[0], op.needs[0]),
        *(None for _ in op.inputs[1:]),
    ],
    takes_marks=True,
    batch=_gather_batch,
    schema=OpSchema("gather", range(2, FILE_AXES + 2), _read_gather, "axes"),
)


def _scatter_slopes(op: Applied) -> list[tuple[Node, Node | None]]:
    """For prod, max and min: each result's slope by its element of `x` and by its values, and which of those lose."""
    (x, values, *indices), (kind, axes) = op.inputs, op.params

    def at_values(per_place: Node) -> Node:
        return gather(per_place, indices, axes)

    def product(factors: Node) -> Node:
        return scatter("prod", full(x.type, 1), factors, indices, axes)

    def count(start: Node, flags: Node) -> Node:
        return scatter("sum", start, ew.cast(flags, x.dtype), indices, axes)

    if kind == "prod":
        is_zero = ew.equal(values, 0)
        nonzero = ew.select(is_zero, 1, values)
        other_zeros = ew.subtract(at_values(count(zeros(x.type), is_zero)), ew.cast(is_zero, x.dtype))
        others = ew.divide(at_values(ew.multiply(x, product(nonzero))), nonzero)
        # Where just one other factor is zero, that factor itself keeps the second derivative right.
        zero_factors = ew.select(is_zero, values, 0)
        lone_zero = ew.subtract(at_values(scatter("sum", zeros(x.type), zero_factors, indices, axes)), zero_factors)
        with_zeros = ew.select(ew.equal(other_zeros, 1), ew.multiply(others, lone_zero), 0)
        return [(product(values), None), (ew.select(ew.equal(other_zeros, 0), others, with_zeros), None)]
    x_loses, value_loses = loses(kind, x, op.out), loses(kind, values, at_values(op.out))
    share = tie_share(op.out, count(ew.cast(ew.invert(x_loses), x.dtype), ew.invert(value_loses)))
    return [(share, x_loses), (at_values(share), value_loses)]


def _weighted(incoming: Partial, slope: Node, is_loser: Node | None, need: int) -> Partial:
    product = ew.chain(incoming, slope, need)
    return product if is_loser is None else ew.dropped(is_loser, product, need)


def _scatter_jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    (x, values, *indices), (kind, axes), (need,) = op.inputs, op.params, op.needs
    of_x, of_values = tangents[:2]
    if kind not in ("set", "sum"):
        pairs = zip((of_x, of_values), _scatter_slopes(op), strict=True)
        kind, (of_x, of_values) = "sum", (tangent and _weighted(tangent, *slope, need) for tangent, slope in pairs)
    return _scattered(kind, of_x or x.type, of_values or values.type, indices, axes, need)


def _is_last_write(x: Node, indices: Nodes, axes: Sequence[int], shape: Shape) -> Node:
    order = reshape(iota(indices[0].type.size, x.device), indices[0].shape)
    places = zeros(Type(tuple(x.shape[axis] for axis in axes), int64, x.device))
    leading = range(len(axes))
    is_last = ew.equal(gather(scatter("set", places, order, indices, leading), indices, leading), order)
    return broadcast(reshape(is_last, (*order.shape, *(1,) * (len(shape) - order.ndim))), shape)


def _scatter_vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (x, values, *indices), (kind, axes) = op.inputs, op.params
    to_x, to_values = cotangent, _gathered(cotangent, indices, axes)
    if kind == "set":
        to_x = _scattered("set", cotangent, values.type, indices, axes, op.needs[0])
        if indices[0].type.size > 1:
            to_values = ew.picked(_is_last_write(x, indices, axes, values.shape), to_values, op.needs[1])
    elif kind != "sum":
        terms = zip((to_x, to_values), _scatter_slopes(op), op.needs, strict=False)
        to_x, to_values = (_weighted(term, ew.conj(slope), loser, need) for term, (slope, loser), need in terms)
    return [to_x, to_values, *(None for _ in indices)]


def _scatter_batch(op: Batched) -> Node:
    (x, values, *indices), (kind, axes) = with_batch(op), op.params
    shifted = [axis + 1 for axis in axes]
    if not any(op.mapped[2:]):
        return scatter(kind, x, move_axis(values, 0, op.inputs[2].ndim), op.inputs[2:], shifted)
    return scatter(kind, x, values, [positions_along(0, indices[0].shape, x.device), *indices], [0, *shifted])


def _read_scatter(fields: Fields, x: Node, values: Node, *indices: Node) -> Node:
    places, axes = _read_indices(fields, x, indices)
    require_type(values, gather(x, places, axes).type)
    return scatter(fields.choice("kind", ("set", *REDUCTIONS)), x, values, places, axes)


SCATTER = Primitive(
    "scatter",
    jvp=_scatter_jvp,
    vjp=_scatter_vjp,
    takes_marks=True,
    hazard=hazard_by_kind,
    batch=_scatter_batch,
    schema=OpSchema("scatter", range(3, FILE_AXES + 3), _read_scatter, "kind axes"),
)


def strided(x: Node, layout: Layout) -> Node:
    """A view of the last axis of `x`, in which elements may repeat."""
    return connect(STRIDED, (x,), (layout,), x.type.with_shape(x.shape[:-1] + layout.shape))


def _strided_view(source: Layout, shape: Shape, layout: Layout) -> Layout:
    *outer, step = source.strides
    return Layout(shape, (*outer, *(step * stride for stride in layout.strides)), source.offset + step * layout.offset)


def _strided_numpy(result: Type, x: NumpyArray, layout: Layout) -> NumpyArray:
    in_bytes = _strided_view(Layout(x.shape, x.strides), result.shape, layout)
    raw = x[..., layout.offset :].view(uint16 if is_bfloat16(x.dtype) else x.dtype)  # as_strided cannot name bfloat16
    return np.lib.stride_tricks.as_strided(raw, result.shape, in_bytes.strides, writeable=False).view(x.dtype)


def _strided_vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (x,), (layout,) = op.inputs, op.params
    places, outer = full(Type(layout.shape, int64, x.device), layout.offset), x.ndim - 1
    for axis, stride in enumerate(layout.strides):
        places = ew.add(places, ew.multiply(positions_along(axis, layout.shape, x.device), stride))
    values = moved(lambda y: transpose(y, [*range(outer, y.ndim), *range(outer)]), cotangent)
    return [_scattered("sum", x.type, values, [places], [outer], op.needs[0])]


def _read_as_strided(fields: Fields, x: Node) -> Node:
    require(x.ndim, "its input has no axes")
    shape = fields.shape()
    layout = Layout(shape, fields.integers("strides", len(shape), -FILE_ELEMENTS), fields.integer("offset"))
    if 0 in (*shape, *x.shape[:-1]):
        return zeros(x.type.with_shape(x.shape[:-1] + shape))
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, layout.strides, strict=True)]
    lowest, highest = (layout.offset + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
    require(lowest >= 0 and highest < x.shape[-1], f"the view reaches outside shape {x.shape}")
    return strided(x, layout)


STRIDED = Primitive(
    "as_strided",
    view=_strided_view,
    numpy=_strided_numpy,
    jvp=lambda op, tangents: moved(lambda x: strided(x, *op.params), tangents[0]),
    vjp=_strided_vjp,
    takes_marks=True,
    batch=lambda op: strided(op.inputs[0], *op.params),
    schema=OpSchema("as_strided", 1, _read_as_strided, lambda op: op.params[0]._asdict()),
)

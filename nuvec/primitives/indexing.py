"""Gather, scatter, and the strided view whose transpose is a scatter.

Indices are int64, already in range, and share one shape; there is one for each of `axes`.
What is gathered or scattered has the indices' shape followed by the axes that are not indexed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec.base.devices import Device
from nuvec.base.dtypes import NumpyArray, int64, is_bfloat16, is_complex, uint16
from nuvec.base.layout import Layout, Shape
from nuvec.base.limits import MAX_AXES
from nuvec.graph.node import Node, Type, apply, connect
from nuvec.graph.primitive import Applied, Batched, Flags, Nodes, Partials, Primitive
from nuvec.primitives import elementwise as ew
from nuvec.primitives.sources import full, iota, or_zeros, zeros
from nuvec.primitives.views import broadcast, move_axis, reshape, transpose, with_batch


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


GATHER = Primitive(
    "gather",
    numpy=_gather_numpy,
    jvp=lambda op, tangents: gather(tangents[0], op.inputs[1:], *op.params),  # type: ignore[arg-type]
    vjp=lambda op, cotangent, wanted: [
        scatter("sum", zeros(op.inputs[0].type), cotangent, op.inputs[1:], *op.params),
        *(None for _ in op.inputs[1:]),
    ],
    batch=_gather_batch,
)


def _scatter_partials(op: Applied) -> tuple[Node, Node]:
    """For prod, max and min: the derivative of each result by its element of `x`, and by each of its values."""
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
        return product(values), ew.select(ew.equal(other_zeros, 0), others, with_zeros)
    x_wins, value_wins = ew.equal(x, op.out), ew.equal(values, at_values(op.out))
    share = ew.divide(1, count(ew.cast(x_wins, x.dtype), value_wins))
    return ew.select(x_wins, share, 0), ew.select(value_wins, at_values(share), 0)


def _scatter_jvp(op: Applied, tangents: Partials) -> Node:
    (x, values, *indices), (kind, axes) = op.inputs, op.params
    of_x, of_values = or_zeros(tangents[0], x.type), or_zeros(tangents[1], values.type)
    if kind in ("set", "sum"):
        return scatter(kind, of_x, of_values, indices, axes)
    by_x, by_values = _scatter_partials(op)
    return scatter("sum", ew.scale(of_x, by_x), ew.scale(of_values, by_values), indices, axes)


def _is_last_write(x: Node, indices: Nodes, axes: Sequence[int], shape: Shape) -> Node:
    order = reshape(iota(indices[0].type.size, x.device), indices[0].shape)
    places = zeros(Type(tuple(x.shape[axis] for axis in axes), int64, x.device))
    leading = range(len(axes))
    is_last = ew.equal(gather(scatter("set", places, order, indices, leading), indices, leading), order)
    return broadcast(reshape(is_last, (*order.shape, *(1,) * (len(shape) - order.ndim))), shape)


def _scatter_vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    (x, values, *indices), (kind, axes) = op.inputs, op.params
    to_x, to_values = cotangent, gather(cotangent, indices, axes)
    if kind == "set":
        to_x = scatter("set", cotangent, zeros(values.type), indices, axes)
        if indices[0].type.size > 1:
            to_values = ew.select(_is_last_write(x, indices, axes, values.shape), to_values, 0)
    elif kind != "sum":
        by_x, by_values = _scatter_partials(op)
        to_x, to_values = ew.scale(to_x, ew.conj(by_x)), ew.scale(to_values, ew.conj(by_values))
    return [to_x, to_values, *(None for _ in indices)]


def _scatter_batch(op: Batched) -> Node:
    (x, values, *indices), (kind, axes) = with_batch(op), op.params
    shifted = [axis + 1 for axis in axes]
    if not any(op.mapped[2:]):
        return scatter(kind, x, move_axis(values, 0, op.inputs[2].ndim), op.inputs[2:], shifted)
    return scatter(kind, x, values, [positions_along(0, indices[0].shape, x.device), *indices], [0, *shifted])


SCATTER = Primitive("scatter", jvp=_scatter_jvp, vjp=_scatter_vjp, batch=_scatter_batch)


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


def _strided_vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    (x,), (layout,) = op.inputs, op.params
    places, outer = full(Type(layout.shape, int64, x.device), layout.offset), x.ndim - 1
    for axis, stride in enumerate(layout.strides):
        places = ew.add(places, ew.multiply(positions_along(axis, layout.shape, x.device), stride))
    return [
        scatter(
            "sum",
            zeros(x.type),
            transpose(cotangent, [*range(outer, cotangent.ndim), *range(outer)]),
            [places],
            [outer],
        )
    ]


STRIDED = Primitive(
    "as_strided",
    view=_strided_view,
    numpy=_strided_numpy,
    jvp=lambda op, tangents: strided(tangents[0], *op.params),  # type: ignore[arg-type]
    vjp=_strided_vjp,
    batch=lambda op: strided(op.inputs[0], *op.params),
)

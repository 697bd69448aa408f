"""Primitives that move no data, and `update`, which is the transpose of slicing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.room import CHECKED_BYTES, require_room
from nuvec._core.graph.node import Node, Type, apply, connect
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, Primitive
from nuvec._core.graph.scope import Scope
from nuvec._core.primitives.sources import CONSTANT, constant
from nuvec._core.primitives.zeros import Partial, moved

_MAX_COPIED_BROADCAST = 1 << 10  # elements; NumPy copies this many faster than it makes the view


def _view(
    name: str,
    view: Callable[..., Layout | None],
    numpy: Callable[..., NumpyArray],
    transposed: Callable[..., Node],
    batch: Callable[..., Node],
) -> Primitive:
    """A linear op of one input. `transposed(cotangent, input, *params)`; `batch(input, batched shape, *params)`."""
    prim: Primitive = Primitive(
        name,
        view=view,
        numpy=numpy,
        jvp=lambda op, tangents: moved(lambda x: _viewed(prim, x, op.out.shape, *op.params), tangents[0]),
        vjp=lambda op, cotangent, wanted: [moved(lambda x: transposed(x, op.inputs[0], *op.params), cotangent)],
        takes_marks=True,
        batch=lambda op: batch(op.inputs[0], (op.size, *op.types[0].shape), *op.params),
    )
    return prim


def _viewed(prim: Primitive, x: Node, shape: Shape, *params: Any) -> Node:
    result = x.type.with_shape(shape)
    if x.prim is CONSTANT:
        return constant(result, x.params[0])
    return connect(prim, (x,), params, result)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if x.type.shape == tuple(shape) else _viewed(RESHAPE, x, tuple(shape))


def expand(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    if [*axes] == sorted(axes):
        return x
    return _viewed(TRANSPOSE, x, tuple([x.type.shape[axis] for axis in axes]), tuple(axes))


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return transpose(x, axes)


def swap_last(x: Node) -> Node:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return x if x.type.shape == tuple(shape) else _viewed(BROADCAST, x, tuple(shape))


def window(x: Node, starts: Shape, steps: Shape, shape: Shape) -> Node:
    """A strided slice of every axis."""
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    return _viewed(SLICE, x, shape, starts, steps)


def slice_axis(x: Node, axis: int, start: int, stop: int) -> Node:
    starts = tuple(start if a == axis else 0 for a in range(x.ndim))
    return window(x, starts, (1,) * x.ndim, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))


def with_batch(op: Batched) -> list[Node]:
    """The inputs, all with a batch axis."""
    return [x if mapped else broadcast(x, (op.size, *x.shape)) for x, mapped in zip(op.inputs, op.mapped, strict=True)]


@lru_cache(1024)
def _slices(starts: Shape, steps: Shape, shape: Shape) -> tuple[Any, ...]:
    stops = (start + step * extent for start, step, extent in zip(starts, steps, shape, strict=True))
    return (*map(slice, starts, (stop if stop >= 0 else None for stop in stops), steps), ...)


def is_view(x: NumpyArray, shape: Shape) -> bool:
    """Whether reshaping takes no copy."""
    return x.flags.c_contiguous or Layout(x.shape, x.strides).reshape(shape) is not None


def _reshape_numpy(result: Type, x: NumpyArray) -> NumpyArray:
    if x.nbytes >= CHECKED_BYTES and not is_view(x, result.shape):
        require_room(x.nbytes)
    return x.reshape(result.shape)


def _broadcast_numpy(result: Type, x: NumpyArray) -> NumpyArray:
    if result.size > _MAX_COPIED_BROADCAST:
        return np.broadcast_to(x, result.shape)
    copy = np.empty(result.shape, x.dtype)
    copy[...] = x
    return copy


def _unbroadcast(cotangent: Node, x: Node) -> Node:
    from nuvec._core.primitives.reductions import reduce  # each is the other's transpose

    padded = (1,) * (cotangent.ndim - x.ndim) + x.shape
    axes = [axis for axis, extent in enumerate(padded) if extent == 1]
    return reshape(reduce("sum", cotangent, axes), x.shape)


RESHAPE = _view(
    "reshape",
    Layout.reshape,
    _reshape_numpy,
    lambda cotangent, x: reshape(cotangent, x.shape),
    reshape,
)
TRANSPOSE = _view(
    "transpose",
    lambda layout, shape, axes: layout.pick(axes),
    lambda result, x, axes: x.transpose(axes),
    lambda cotangent, x, axes: transpose(cotangent, [axes.index(axis) for axis in range(x.ndim)]),
    lambda x, shape, axes: transpose(x, (0, *(axis + 1 for axis in axes))),
)
BROADCAST = _view(
    "broadcast",
    Layout.broadcast,
    _broadcast_numpy,
    _unbroadcast,
    lambda x, shape: broadcast(reshape(x, (shape[0], *(1,) * (len(shape) - x.ndim), *x.shape[1:])), shape),
)
SLICE: Primitive = Primitive(
    "slice",
    view=lambda layout, shape, starts, steps: layout.window(starts, steps, shape),
    numpy=lambda result, x, starts, steps: x[_slices(starts, steps, result.shape)],
    jvp=lambda op, tangents: moved(lambda x: _viewed(SLICE, x, op.out.shape, *op.params), tangents[0]),
    vjp=lambda op, cotangent, wanted: [_updated(op, op.inputs[0].type, cotangent, op.needs[0])],
    takes_marks=True,
    batch=lambda op: window(op.inputs[0], (0, *op.params[0]), (1, *op.params[1]), (op.size, *op.types[0].shape)),
)
ENTER = _view("enter", lambda layout, shape: layout, lambda result, x: x, lambda cotangent, x: cotangent, reshape)
STOP_GRADIENT = Primitive(
    "stop_gradient", view=ENTER.view, numpy=ENTER.numpy, batch=lambda op: stop_gradient(op.inputs[0])
)


def enter(scope: Scope, x: Node) -> Node:
    """`x` as an input of a concrete scope."""
    node = connect(ENTER, (x,), (), x.type)
    node.scopes |= {scope}
    return node


def stop_gradient(x: Node) -> Node:
    return connect(STOP_GRADIENT, (x,), (), x.type) if x.scopes or x.from_param else x


def update(x: Node, values: Node, starts: Shape, steps: Shape) -> Node:
    """`x` with a strided window replaced."""
    if values.shape == x.shape and all(step == 1 for step in steps):
        return values
    return apply(UPDATE, (x, values), (starts, steps), x.type) if values.type.size else x


def _update_numpy(result: Type, x: NumpyArray, values: NumpyArray, starts: Shape, steps: Shape) -> NumpyArray:
    changed = x.copy()
    changed[_slices(starts, steps, values.shape)] = values
    return changed


def _updated(op: Applied, around: Partial | Type, part: Partial | Type, need: int) -> Partial:
    starts, steps = op.params
    return moved(lambda x, values: update(x, values, starts, steps), around, part, need=need)


def _update_jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    return _updated(op, tangents[0] or op.out.type, tangents[1] or op.inputs[1].type, op.needs[0])


def _update_vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (starts, steps), values = op.params, op.inputs[1]
    part = moved(lambda x: window(x, starts, steps, values.shape), cotangent)
    return _updated(op, cotangent, values.type, op.needs[0]), part


def _update_batch(op: Batched) -> Node:
    (x, values), (starts, steps) = with_batch(op), op.params
    return update(x, values, (0, *starts), (1, *steps))


UPDATE = Primitive(
    "update", numpy=_update_numpy, jvp=_update_jvp, vjp=_update_vjp, takes_marks=True, batch=_update_batch
)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply(CONCAT, tuple(parts), (axis,), parts[0].type.with_shape(shape))


def _concat_jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    parts = [tangent or x.type for tangent, x in zip(tangents, op.inputs, strict=True)]
    return moved(lambda *nodes: concat(nodes, *op.params), *parts, need=op.needs[0])


def _concat_vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (axis,), start, pieces = op.params, 0, []
    for part, is_wanted in zip(op.inputs, wanted, strict=True):
        cut = partial(slice_axis, axis=axis, start=start, stop=start + part.shape[axis])
        pieces.append(moved(cut, cotangent) if is_wanted else None)
        start += part.shape[axis]
    return pieces


CONCAT = Primitive(
    "concat",
    numpy=lambda result, *args: np.concatenate(args[:-1], args[-1]),
    jvp=_concat_jvp,
    vjp=_concat_vjp,
    takes_marks=True,
    batch=lambda op: concat(with_batch(op), op.params[0] + 1),
)


def transfer(x: Node, device: Device) -> Node:
    if x.type.device is device:
        return x
    result = Type(x.shape, x.dtype, device)
    return connect(CONSTANT, (), x.params, result) if x.prim is CONSTANT else connect(TRANSFER, (x,), (), result)


TRANSFER = Primitive(
    "to_device",
    jvp=lambda op, tangents: moved(lambda x: transfer(x, op.out.device), tangents[0]),
    vjp=lambda op, cotangent, wanted: [moved(lambda x: transfer(x, op.inputs[0].device), cotangent)],
    takes_marks=True,
    batch=lambda op: transfer(op.inputs[0], op.types[0].device),
)

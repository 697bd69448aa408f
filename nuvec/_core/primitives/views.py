"""Primitives that move no data, and `update`, which is the transpose of slicing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from operator import eq
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Layout, Shape, ceil_div, is_same_shape
from nuvec._core.base.limits import CHECKED_BYTES, require_room
from nuvec._core.base.sizes import are_alike
from nuvec._core.graph.node import Node, Type, apply, connect
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, Primitive
from nuvec._core.graph.schema import FILE_ELEMENTS, MANY, Fields, OpSchema, require, require_type, shape_field
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.sources import CONSTANT, constant, zeros
from nuvec._core.primitives.zeros import Partial, moved

_MAX_COPIED_BROADCAST = 1 << 10  # elements; NumPy copies this many faster than it makes the view


def _view(
    name: str,
    view: Callable[..., Layout | None],
    numpy: Callable[..., NumpyArray],
    transposed: Callable[..., Node],
    batch: Callable[..., Node],
    schema: OpSchema | None = None,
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
        schema=schema,
        is_identity=schema is None,
    )
    return prim


def _viewed(prim: Primitive, x: Node, shape: Shape, *params: Any) -> Node:
    result = x.type.with_shape(shape)
    if x.prim is CONSTANT:
        return constant(result, x.params[0])
    return connect(prim, (x,), params, result)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if is_same_shape(x.type.shape, shape := tuple(shape)) else _viewed(RESHAPE, x, shape)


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
    return x if is_same_shape(x.type.shape, shape := tuple(shape)) else _viewed(BROADCAST, x, shape)


def broadcast_into(node: Node, shape: Shape) -> Node:
    extents = zip(reversed(node.shape), reversed(shape), strict=False)
    if node.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in extents):
        raise InvalidValueError("", f"shape {node.shape} does not broadcast to {shape}")
    return broadcast(node, shape)


def window(x: Node, starts: Shape, steps: Shape, shape: Shape, is_whole: Callable[..., bool] = eq) -> Node:
    """A strided slice of every axis.

    Whether it is all of `x` decides the order in which gradients add up. A result with one use may take `are_alike`.
    """
    if is_whole(shape, x.shape) and all(step == 1 for step in steps):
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
    from nuvec._core.primitives.reductions import reduce  # here, since it imports this module

    padded = (1,) * (cotangent.ndim - x.ndim) + x.shape
    axes = [axis for axis, extent in enumerate(padded) if extent == 1]
    return reshape(reduce("sum", cotangent, axes), x.shape)


def _read_reshape(fields: Fields, x: Node) -> Node:
    shape = fields.shape()
    require(prod(shape) == x.type.size, f"shape {x.shape} cannot become {shape}")
    return reshape(x, shape)


def _read_transpose(fields: Fields, x: Node) -> Node:
    axes = fields.axes("axes", x.ndim)
    require(len(axes) == x.ndim, f"'axes' must have all {x.ndim} axes")
    return transpose(x, axes)


def _read_window(fields: Fields, whole: Shape, part: Shape) -> tuple[Shape, Shape]:
    require(len(part) == len(whole), f"shape {part} is no window of {whole}")
    starts, steps = (fields.integers(name, len(whole), -FILE_ELEMENTS) for name in ("starts", "steps"))
    for length, extent, start, step in zip(whole, part, starts, steps, strict=True) if all(part) else ():
        is_inside = step and 0 <= start < length and 0 <= start + (extent - 1) * step < length
        require(is_inside, f"the window reaches outside shape {whole}")
    return starts, steps


def _window_fields(op: Equation) -> dict[str, Any]:
    """The step of an axis of one element may exceed a file's limit, so it is stored as 1."""
    return {"starts": op.params[0], "steps": [step if abs(step) < FILE_ELEMENTS else 1 for step in op.params[1]]}


def _read_slice(fields: Fields, x: Node) -> Node:
    shape = fields.shape()
    starts, steps = _read_window(fields, x.shape, shape)
    return window(x, starts, steps, shape) if all(shape) else zeros(x.type.with_shape(shape))


RESHAPE = _view(
    "reshape",
    Layout.reshape,
    _reshape_numpy,
    lambda cotangent, x: reshape(cotangent, x.shape),
    reshape,
    OpSchema("reshape", 1, _read_reshape, shape_field),
)
TRANSPOSE = _view(
    "transpose",
    lambda layout, shape, axes: layout.pick(axes),
    lambda result, x, axes: x.transpose(axes),
    lambda cotangent, x, axes: transpose(cotangent, [axes.index(axis) for axis in range(x.ndim)]),
    lambda x, shape, axes: transpose(x, (0, *(axis + 1 for axis in axes))),
    OpSchema("transpose", 1, _read_transpose, "axes"),
)
BROADCAST = _view(
    "broadcast",
    Layout.broadcast,
    _broadcast_numpy,
    _unbroadcast,
    lambda x, shape: broadcast(reshape(x, (shape[0], *(1,) * (len(shape) - x.ndim), *x.shape[1:])), shape),
    OpSchema("broadcast", 1, lambda fields, x: broadcast_into(x, fields.shape()), shape_field),
)
SLICE: Primitive = Primitive(
    "slice",
    view=lambda layout, shape, starts, steps: layout.window(starts, steps, shape),
    numpy=lambda result, x, starts, steps: x[_slices(starts, steps, result.shape)],
    jvp=lambda op, tangents: moved(lambda x: _viewed(SLICE, x, op.out.shape, *op.params), tangents[0]),
    vjp=lambda op, cotangent, wanted: [_updated(op, op.inputs[0].type, cotangent, op.needs[0])],
    takes_marks=True,
    batch=lambda op: window(op.inputs[0], (0, *op.params[0]), (1, *op.params[1]), (op.size, *op.types[0].shape)),
    schema=OpSchema("slice", 1, _read_slice, lambda op: shape_field(op) | _window_fields(op)),
)
ENTER = _view("enter", lambda layout, shape: layout, lambda result, x: x, lambda cotangent, x: cotangent, reshape)
STOP_GRADIENT: Primitive = Primitive(
    "stop_gradient",
    view=ENTER.view,
    numpy=ENTER.numpy,
    batch=lambda op: stop_gradient(op.inputs[0]),
    schema=OpSchema("stop_gradient", 1, lambda fields, x: connect(STOP_GRADIENT, (x,), (), x.type)),
)


def enter(scope: Scope, x: Node) -> Node:
    """`x` as an input of a concrete scope."""
    node = connect(ENTER, (x,), (), x.type)
    node.scopes |= {scope}
    return node


def stop_gradient(x: Node) -> Node:
    return connect(STOP_GRADIENT, (x,), (), x.type) if x.scopes or x.from_param else x


def update(x: Node, values: Node, starts: Shape, steps: Shape, is_whole: Callable[..., bool] = eq) -> Node:
    """`x` with a strided `window` replaced."""
    if is_whole(values.shape, x.shape) and all(step == 1 for step in steps):
        return values
    return apply(UPDATE, (x, values), (starts, steps), x.type) if values.type.size else x


def _update_numpy(result: Type, x: NumpyArray, values: NumpyArray, starts: Shape, steps: Shape) -> NumpyArray:
    changed = x.copy()
    changed[_slices(starts, steps, values.shape)] = values
    return changed


def _updated(op: Applied, around: Partial | Type, part: Partial | Type, need: int) -> Partial:
    starts, steps = op.params
    return moved(lambda x, values: update(x, values, starts, steps, are_alike), around, part, need=need)


def _update_jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    return _updated(op, tangents[0] or op.out.type, tangents[1] or op.inputs[1].type, op.needs[0])


def _update_vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (starts, steps), values = op.params, op.inputs[1]
    part = moved(lambda x: window(x, starts, steps, values.shape), cotangent)
    return _updated(op, cotangent, values.type, op.needs[0]), part


def _update_batch(op: Batched) -> Node:
    (x, values), (starts, steps) = with_batch(op), op.params
    return update(x, values, (0, *starts), (1, *steps))


def _read_update(fields: Fields, x: Node, values: Node) -> Node:
    require_type(values, x.type.with_shape(values.shape))
    return update(x, values, *_read_window(fields, x.shape, values.shape))


UPDATE = Primitive(
    "update",
    numpy=_update_numpy,
    jvp=_update_jvp,
    vjp=_update_vjp,
    takes_marks=True,
    batch=_update_batch,
    schema=OpSchema("update", 2, _read_update, _window_fields),
)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply(CONCAT, tuple(parts), (axis,), parts[0].type.with_shape(shape))


def blocks(x: Node, axis: int, size: int) -> Node:
    """The blocks along an axis, stacked on a new first one. Zeros fill up the last."""
    before, count, after = x.shape[:axis], ceil_div(x.shape[axis], size), x.shape[axis + 1 :]
    if extra := -x.shape[axis] % size:
        x = concat([x, constant(x.type.with_shape((*before, extra, *after)), 0)], axis)
    return move_axis(reshape(x, (*before, count, size, *after)), axis, 0)


def joined_blocks(x: Node, axis: int, length: int) -> Node:
    """The inverse of `blocks`."""
    count, *shape = x.shape
    shape[axis] *= count
    return slice_axis(reshape(move_axis(x, 0, axis), shape), axis, 0, length)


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


def _read_concat(fields: Fields, *parts: Node) -> Node:
    first, axis = parts[0], fields.axis(parts[0])
    for part in parts:
        require(part.ndim == first.ndim, f"shapes {first.shape} and {part.shape} cannot be joined")
        require_type(part, first.type.with_shape((*first.shape[:axis], part.shape[axis], *first.shape[axis + 1 :])))
    return concat(parts, axis)


CONCAT = Primitive(
    "concat",
    numpy=lambda result, *args: np.concatenate(args[:-1], args[-1]),
    jvp=_concat_jvp,
    vjp=_concat_vjp,
    takes_marks=True,
    batch=lambda op: concat(with_batch(op), op.params[0] + 1),
    schema=OpSchema("concat", range(1, MANY), _read_concat, "axis"),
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
    is_identity=True,
)

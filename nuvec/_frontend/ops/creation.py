"""Making arrays, and changing their dtype or device."""

from __future__ import annotations

from array import array as StandardArray
from functools import reduce
from typing import Any

import numpy as np

from nuvec._backends.backend import import_foreign
from nuvec._core.base import dtypes
from nuvec._core.base.devices import CPU, Device, checked_device
from nuvec._core.base.dlpack import host_array_of, is_on_host
from nuvec._core.base.dtypes import DType, canonical, is_complex
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.limits import MAX_AXES, too_many_axes
from nuvec._core.graph.node import Node, Type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import sources
from nuvec._core.primitives.views import broadcast_into, concat, expand, reshape, slice_axis, transfer
from nuvec._frontend.arrays.arguments import ShapeLike, as_device, as_dtype, as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import named_op, op
from nuvec._frontend.arrays.operands import as_node, from_numpy, refuse_masked
from nuvec._frontend.arrays.scalars import keeping_mark, marking

__all__ = [
    "array", "asarray", "ascontiguousarray", "astype", "contiguous", "copy", "empty", "empty_like", "from_dlpack",
    "full", "full_like", "ones", "ones_like", "view", "zeros", "zeros_like",
]  # fmt: skip


def _understood(data: Any) -> Any:
    """Buffers, and other libraries' bfloat16, have no `__array__` that works."""
    if isinstance(data, Array | np.ndarray | np.generic | float | int | list):
        return data
    if isinstance(data, bytes | bytearray | StandardArray):
        return np.asarray(memoryview(data))
    return host_array_of(data) if is_on_host(data) and str(getattr(data, "dtype", "")).endswith("bfloat16") else data


@marking
@op
def array(
    data: ArrayLike, dtype: Any = None, *, device: Device | None = None, copy: bool | None = True, ndmin: int = 0
) -> Array:
    """A new array. Python floats give the default float and ints int64; NumPy data keeps its dtype and is copied.

    With `copy=False` a dense NumPy array is shared, and must not be changed afterwards.

    >>> nv.array([1.5, 2])
    array([1.5, 2. ], dtype=float32)
    >>> nv.array(np.zeros(2))
    array([0., 0.], dtype=float64)
    """
    data, wanted = _understood(data), None if dtype is None else as_dtype(dtype)
    if not isinstance(data, Array) and hasattr(data, "__cuda_array_interface__"):
        node = import_foreign(data, copy=copy is not False)
    elif copy is False and not isinstance(data, Array):
        is_shareable = (
            isinstance(data, np.ndarray) and data.flags.c_contiguous and data.flags.aligned and data.dtype.isnative
        )
        if not is_shareable or (wanted is not None and wanted != data.dtype) or as_device(device) is not CPU:
            raise InvalidValueError("", "copy=False needs a C-contiguous NumPy array of the wanted dtype, on the CPU")
        node = from_numpy(data, CPU, copy=False)
    else:
        node = as_node(data, wanted, as_device(device))
    if as_int(ndmin, "ndmin") > MAX_AXES:
        raise too_many_axes("", ndmin)
    if ndmin > node.ndim:
        node = reshape(node, (1,) * (ndmin - node.ndim) + node.shape)
    return wrap(transfer(node if wanted is None else ew.cast(node, wanted), as_device(device, node.device)))


@marking
@op
def asarray(data: ArrayLike, dtype: Any = None, *, device: Device | None = None, copy: bool | None = None) -> Array:
    """As `array`. Of an `Array` it gives a new handle, or with `copy=False` the very same.

    >>> nv.asarray([1, 2], nv.float32)
    array([1., 2.], dtype=float32)
    """
    result = array(data, dtype, device=device, copy=copy)
    if copy is not False or not isinstance(data, Array):
        return result
    if result._type != data._type:
        raise InvalidValueError("", f"copy=False cannot turn {data._type} into {result._type}")
    return data


@keeping_mark
@op
def copy(x: ArrayLike, /) -> Array:
    """A new handle on the same values. Since values never change, nothing is copied.

    >>> x = nv.zeros(2)
    >>> y = nv.copy(x)
    >>> y += 1
    >>> x
    array([0., 0.], dtype=float32)
    """
    return array(x)


@keeping_mark
@op
def contiguous(x: ArrayLike, /, allow_col_major: bool = False) -> Array:
    """As `copy`: nuvec chooses layouts by itself, and no result depends on them.

    >>> nv.contiguous([1, 2])
    array([1, 2], dtype=int64)
    """
    return array(x)


@op
def ascontiguousarray(x: ArrayLike, /, dtype: Any = None) -> Array:
    """As `contiguous`, with at least one axis, as in NumPy.

    >>> nv.ascontiguousarray(3)
    array([3], dtype=int64)
    """
    return array(x, dtype, ndmin=1)


@marking
@op
def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Array:
    """An array from any DLPack exporter. It is a copy unless `copy=False`.

    >>> nv.from_dlpack(np.arange(3))
    array([0, 1, 2], dtype=int64)
    """
    if not hasattr(x, "__dlpack_device__"):
        raise InvalidTypeError("", f"a {type(x).__name__} does not support DLPack")
    if isinstance(x, Array):
        return array(asarray(x, device=device, copy=copy))
    if is_on_host(x):
        refuse_masked(x)
        return array(host_array_of(x), device=device or CPU, copy=copy)
    return asarray(wrap(import_foreign(x, copy=copy is not False)), device=device, copy=copy)


@keeping_mark
@op
def astype(x: ArrayLike, dtype: Any, *, copy: bool = True, device: Device | None = None) -> Array:
    """Convert to `dtype`. From float to integer this truncates and saturates, and NaN gives 0.

    >>> nv.astype(nv.array([-1.7, 300.0]), nv.int8)
    array([ -1, 127], dtype=int8)
    """
    wanted = as_dtype(dtype)
    node = ew.cast(as_node(x, None if isinstance(x, Array | np.ndarray | np.generic) else wanted), wanted)
    return wrap(transfer(node, as_device(device, node.device)))


@keeping_mark
@named_op("to_device")  # only a method
def to_device(x: ArrayLike, device: Device) -> Array:
    return wrap(transfer(as_node(x, None, checked_device(device, "")), device))


@marking
@op
def full(shape: ShapeLike, fill_value: ArrayLike, dtype: Any = None, *, device: Device | None = None) -> Array:
    """An array filled with a value, or with an array that broadcasts to `shape`.

    >>> nv.full(3, 7)
    array([7, 7, 7], dtype=int64)
    """
    return wrap(broadcast_into(array(fill_value, dtype, device=device)._read(), as_shape(shape)))


@marking
@op
def zeros(shape: ShapeLike, dtype: Any = None, *, device: Device | None = None) -> Array:
    """An array of zeros, in the default float unless `dtype` is given.

    >>> nv.zeros((2, 3))
    array([[0., 0., 0.],
           [0., 0., 0.]], dtype=float32)
    """
    return wrap(sources.zeros(Type(as_shape(shape), as_dtype(dtype), as_device(device))))


@marking
@op
def ones(shape: ShapeLike, dtype: Any = None, *, device: Device | None = None) -> Array:
    """An array of ones, in the default float unless `dtype` is given.

    >>> nv.ones(2, nv.int32)
    array([1, 1], dtype=int32)
    """
    return full(shape, 1, as_dtype(dtype), device=device)


@marking
@op
def full_like(
    x: ArrayLike, fill_value: ArrayLike, dtype: Any = None, *, device: Device | None = None, shape: Any = None
) -> Array:
    """An array filled with a value. Its shape, dtype and device are those of `x`, unless given.

    >>> nv.full_like([1.0, 2.0], 7)
    array([7., 7.], dtype=float32)
    """
    like = x._type if isinstance(x, Array) and not x.is_failed() else as_node(x).type
    extents = like.shape if shape is None else shape
    return full(extents, fill_value, as_dtype(dtype, like.dtype), device=as_device(device, like.device))


@marking
@op
def zeros_like(x: ArrayLike, dtype: Any = None, *, device: Device | None = None, shape: Any = None) -> Array:
    """Zeros with the shape, dtype and device of `x`.

    >>> nv.zeros_like([1, 2])
    array([0, 0], dtype=int64)
    """
    return full_like(x, 0, dtype, device=device, shape=shape)


@marking
@op
def ones_like(x: ArrayLike, dtype: Any = None, *, device: Device | None = None, shape: Any = None) -> Array:
    """Ones with the shape, dtype and device of `x`.

    >>> nv.ones_like([1.0, 2.0])
    array([1., 1.], dtype=float32)
    """
    return full_like(x, 1, dtype, device=device, shape=shape)


@marking
@op
def empty(shape: ShapeLike, dtype: Any = None, *, device: Device | None = None) -> Array:
    """As `zeros`: no array holds undefined values.

    >>> nv.empty(2)
    array([0., 0.], dtype=float32)
    """
    return zeros(shape, dtype, device=device)


@marking
@op
def empty_like(x: ArrayLike, dtype: Any = None, *, device: Device | None = None, shape: Any = None) -> Array:
    """As `zeros_like`.

    >>> nv.empty_like([1, 2])
    array([0, 0], dtype=int64)
    """
    return zeros_like(x, dtype, device=device, shape=shape)


@op
def view(x: ArrayLike, /, dtype: Any) -> Array:
    """The same bytes as another dtype. If its size differs, the last axis grows or shrinks.

    Gradients flow only between a complex type and the type of its parts.

    >>> nv.view([1.0], nv.uint32)
    array([1065353216], dtype=uint32)
    """
    node, target = as_node(x), as_dtype(dtype)
    if node.dtype is target:
        return wrap(node)
    if node.dtype.itemsize == target.itemsize:
        return wrap(reshape(_reinterpreted(expand(node, node.ndim), target), node.shape))
    if not node.ndim or node.shape[-1] * node.dtype.itemsize % target.itemsize:
        raise InvalidValueError("", f"the last axis of {node.type} does not make a whole number of {target} elements")
    return wrap(_reinterpreted(node, target))


def _reinterpreted(x: Node, target: DType) -> Node:
    if is_complex(x.dtype):
        x = _interleaved([ew.real(x), ew.imag(x)])
    if is_complex(target):
        return ew.make_complex(*_dealt(_reinterpreted(x, dtypes.real_dtype(target)), 2))
    if x.dtype is target:
        return x
    have, want = x.dtype.itemsize, target.itemsize
    bits, unsigned = _same_bits(x, canonical(f"u{have}")), canonical(f"u{want}")
    if have > want:
        bits = _interleaved([ew.cast(ew.shift_right(bits, 8 * byte), unsigned) for byte in range(0, have, want)])
    elif have < want:
        pieces = enumerate(_dealt(bits, want // have))
        bits = reduce(ew.bitwise_or, [ew.shift_left(ew.cast(piece, unsigned), 8 * have * n) for n, piece in pieces])
    return _same_bits(bits, target)


def _same_bits(x: Node, dtype: DType) -> Node:
    """Any byte but 0 is read as True."""
    return ew.cast(x, dtype) if dtypes.bool_ in (x.dtype, dtype) or x.dtype is dtype else ew.bitcast(x, dtype)


def _interleaved(parts: list[Node]) -> Node:
    *rest, length = parts[0].shape
    return reshape(concat([expand(part, part.ndim) for part in parts], parts[0].ndim), (*rest, length * len(parts)))


def _dealt(x: Node, count: int) -> list[Node]:
    """The inverse of `_interleaved`."""
    shape = (*x.shape[:-1], x.shape[-1] // count)
    return [reshape(slice_axis(reshape(x, (*shape, count)), x.ndim, n, n + 1), shape) for n in range(count)]

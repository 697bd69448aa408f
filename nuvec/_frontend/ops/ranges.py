"""Evenly spaced values, and grids."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec._core.base.checks import require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import float32, float64, int32, int64, is_half, is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, RangeError
from nuvec._core.primitives import sources, views
from nuvec._frontend.arrays.arguments import ShapeLike, as_device, as_dtype, as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import one_each, op, op_giving
from nuvec._frontend.arrays.operands import aligned, common_shape, on_one_device
from nuvec._frontend.ops import elementwise
from nuvec._frontend.ops.creation import array, zeros
from nuvec._frontend.ops.promotion import exact_node
from nuvec._frontend.ops.shapes import broadcast_to, moveaxis

__all__ = ["arange", "fromfunction", "geomspace", "indices", "linspace", "logspace", "meshgrid"]


def _number(value: Any) -> float:
    if isinstance(value, Array):  # it only gives the length, which has no slope
        value = wrap(views.stop_gradient(value._read()))
    is_scalar = isinstance(value, Array | np.generic | np.ndarray) and value.size == 1
    plain = value.item() if is_scalar else value
    if not isinstance(plain, int | float):
        raise InvalidTypeError("", f"needs real numbers, not {value!r}")
    if isinstance(plain, float) and not -math.inf < plain < math.inf:
        raise InvalidValueError("", f"needs finite numbers, not {plain}")
    return plain


@op
def arange(
    start: float = 0,
    stop: float | None = None,
    step: float | None = 1,
    dtype: Any = None,
    *,
    device: Device | None = None,
) -> Array:
    """Evenly spaced values from `start` up to but without `stop`. `arange(n)` starts at 0.

    >>> nv.arange(1, 10, 3)
    array([1, 4, 7], dtype=int64)
    """
    given = (*((0, start) if stop is None else (start, stop)), 1 if step is None else step)
    first, last, stride = map(_number, given)
    if max(first, last - 1) >= 2**63 and dtype is None and isinstance(first + last + stride, int):
        raise RangeError("", f"the range from {first} to {last} does not fit int64; give a dtype")
    if stride == 0:
        raise InvalidValueError("", "step must not be 0")
    is_whole = all(isinstance(number, int) for number in (first, last, stride))
    count = -((first - last) // stride) if is_whole else math.ceil(min(max((last - first) / stride, 0), 2**63))
    positions = wrap(sources.iota(as_shape(max(math.trunc(count), 0))[0], as_device(device)))
    result = as_dtype(dtype, int64 if is_whole else _typed_float(given))
    is_exact = is_whole and (is_integer(result) or max(abs(first), abs(last)) < 2**63)
    values = positions if is_exact else positions.astype(float64)
    if values.dtype is int64:  # products may wrap, and the sum is still right
        first, stride = (x if abs(x) < 2**63 else (x + 2**63) % 2**64 - 2**63 for x in (first, stride))
    elif any(isinstance(number, Array) for number in given[::2]):  # their gradients must not be lost
        offset, scale = (array(number, float64, device=values.device).reshape(()) for number in given[::2])
        return (values * scale + offset).astype(result)
    values = values if (first, stride) == (0, 1) else values * stride + first
    if is_exact and is_half(result) and max(abs(first), abs(last)) <= 2**24:  # far faster than rounding an int64 once
        values = values.astype(int32).astype(float32)
    return values.astype(result)


def _typed_float(numbers: Any) -> Any:
    """NumPy's and nuvec's float64 scalars are never narrowed."""
    return float64 if any(hasattr(number, "dtype") and number.dtype == float64 for number in numbers) else None


def _ends(start: ArrayLike, stop: ArrayLike, dtype: Any, device: Device | None) -> tuple[Array, Array, Any]:
    """The ends in double precision, and the dtype of the result."""
    own = [node.type for node in on_one_device((start, stop))]
    is_complex = any(array_type.dtype.kind == "c" for array_type in own)
    first, last = (array(x, "c16" if is_complex else "f8", device=device or own[0].device) for x in (start, stop))
    samples = [zeros((), x.dtype) if hasattr(x, "dtype") else 1j if is_complex else 1.0 for x in (start, stop)]
    return first, last, as_dtype(dtype, elementwise.divide(*samples).dtype)


def _spaced(first: Array, last: Array, num: int, endpoint: bool) -> tuple[Array, Array]:
    """The values along a new first axis, and their step."""
    (count,) = as_shape(as_int(num, "num"))
    step = (last - first) / max(count - bool(endpoint), 1)
    positions = arange(count, device=step.device).reshape(count, *[1] * step.ndim)
    values = positions * step + first
    return (elementwise.where(positions == count - 1, last, values) if endpoint and count > 1 else values), step


@op
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    *,
    retstep: bool = False,
    axis: int = 0,
    device: Device | None = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, which may be arrays. `retstep` gives the step as well.

    >>> nv.linspace(0, 1, 3)
    array([0. , 0.5, 1. ], dtype=float32)
    """
    if isinstance(endpoint, np.dtype | type):  # older MLX has the dtype here
        endpoint, dtype = True, endpoint
    first, last, result = _ends(start, stop, dtype, device)
    values, step = _spaced(first, last, num, endpoint)
    values = moveaxis(values.floor() if is_integer(result) else values, 0, axis).astype(result)
    return (values, step if is_integer(result) else step.astype(result)) if retstep else values


@op
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    *,
    axis: int = 0,
    device: Device | None = None,
) -> Array:
    """`base` to the power of `linspace`.

    >>> nv.logspace(0, 2, 3)
    array([  1.,  10., 100.], dtype=float32)
    """
    first, last, result = _ends(start, stop, dtype, device)
    first = broadcast_to(first, common_shape(first.shape, exact_node(base, None).shape))
    return moveaxis(elementwise.power(base, _spaced(first, last, num, endpoint)[0]), 0, axis).astype(result)


@op
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    *,
    axis: int = 0,
    device: Device | None = None,
) -> Array:
    """`num` values with a constant ratio, from `start` to `stop`. The two must be nonzero and of one sign.

    >>> nv.geomspace(1, 8, 4)
    array([1., 2., 4., 8.], dtype=float32)
    """
    first, last, result = _ends(start, stop, dtype, device)
    if any(isinstance(end, int | float) and end == 0 for end in (start, stop)):
        raise InvalidValueError("", "a geometric sequence cannot hold 0")
    exponents, _ = _spaced(first.zeros_like(), (last / first).log10(), num, endpoint)
    values = first * 10.0**exponents
    return moveaxis(values.at[-1].set(last) if endpoint and num > 1 else values, 0, axis).astype(result)


@op_giving(one_each)
def meshgrid(*arrays: ArrayLike, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> tuple[Array, ...]:
    """Coordinate arrays from vectors. With "xy" the first two axes are swapped; `sparse` leaves them unbroadcast.

    >>> x, y = nv.meshgrid([1, 2, 3], [10, 20])
    >>> x + y
    array([[11, 12, 13],
           [21, 22, 23]], dtype=int64)
    """
    if indexing not in ("xy", "ij"):
        raise InvalidValueError("", f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        views.reshape(node, [node.type.size if axis == own else 1 for axis in range(len(axes))])
        for own, node in zip(axes, on_one_device(arrays), strict=True)
    ]
    return tuple(map(wrap, grids if sparse else aligned(grids)))


@op
def indices(dimensions: ShapeLike, dtype: Any = None, sparse: bool = False, *, device: Device | None = None) -> Any:
    """Each element's index along each axis of a grid, stacked along a new first axis; int64 by default.

    >>> nv.indices((2, 3)).shape
    (2, 2, 3)
    """
    dtype = as_dtype(dtype, int64)
    grids = meshgrid(
        *(arange(n, dtype=dtype, device=device) for n in as_shape(dimensions)), indexing="ij", sparse=sparse
    )
    return grids if sparse else array(grids, dtype)


@op
def fromfunction(function: Callable[..., ArrayLike], shape: ShapeLike, *, dtype: Any = None, **options: Any) -> Any:
    """What `function` gives for the `indices` of a shape, one array for each axis, by default of floats.

    >>> nv.fromfunction(lambda i, j: 10 * i + j, (2, 2))
    array([[ 0.,  1.],
           [10., 11.]], dtype=float32)
    """
    require_callable(function, what="the first argument")
    return function(*indices(shape, as_dtype(dtype)), **options)

"""Checks axes, shapes and other plain arguments. Errors get their op's name from `failures.op`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device, Stream, checked_device
from nuvec._core.base.dtypes import DType, canonical, complex_dtype
from nuvec._core.base.errors import AxisError, Error, InvalidTypeError, InvalidValueError, TooLargeError
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES, require_room, too_many_axes
from nuvec._core.base.sizes import Size, plain, settled

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]
StreamLike: TypeAlias = Stream | Device | Callable[[], Device] | None  # the function is `nv.cpu` or `nv.gpu`

_MAX_ELEMENTS = 1 << 40


def as_int(value: Any, what: str) -> int:
    try:
        return settled(value) if type(value) is Size else operator.index(value)  # type: ignore[return-value]
    except Error:
        raise
    except TypeError:
        raise InvalidTypeError("", f"{what} must be an integer, not {value!r}") from None


def as_offset(value: Any, what: str) -> int:
    """The number of a diagonal. All that lie beyond every matrix are alike."""
    return max(-_MAX_ELEMENTS, min(as_int(value, what), _MAX_ELEMENTS))


def length_of(items: Sequence[Any]) -> int:
    """`len`, which fails on a range of more than 2**63 numbers."""
    return items.index(items[-1]) + 1 if type(items) is range and items else len(items)


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    if type(values) is int:
        return (values,)
    is_many = isinstance(values, (list, tuple, range)) or getattr(values, "ndim", 0) > 0
    if is_many and type(values) is not tuple:  # a range or a broadcast array may have any length
        require_room(length_of(values) * 8)
    return tuple([as_int(value, what) for value in (values if is_many else [values])])


def as_shape(shape: ShapeLike) -> Shape:
    extents = as_ints(shape, "each size")
    if any(extent < 0 for extent in extents):
        raise InvalidValueError("", f"shape {extents} has a negative size")
    if len(extents) > MAX_AXES:
        raise too_many_axes("", len(extents))
    if prod(filter(None, extents)) > _MAX_ELEMENTS:
        raise TooLargeError("", f"shape {extents} is too large")
    return extents


def as_axis(axis: Any, rank: int) -> int:
    position = as_int(axis, "an axis")
    if not -rank <= position < rank:
        raise AxisError("", f"axis {position} is out of range for an array with {rank} axes")
    return plain(position) % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """None means all."""
    if axes is None:
        return tuple(range(rank))
    if type(axes) is int:
        return (as_axis(axes, rank),)
    positions = tuple([as_axis(axis, rank) for axis in as_ints(axes, "an axis")])
    if len(set(positions)) < len(positions):
        raise InvalidValueError("", f"axes {axes} name an axis twice")
    return positions


def as_dtype(dtype: Any, default: DType | None = None) -> DType:
    """None and `float` mean `default`, else the default float. `complex` has the default float's precision."""
    if dtype is complex:
        return complex_dtype(context.settings.default_float)
    if dtype is None and default is not None:
        return default
    return context.settings.default_float if dtype is None or dtype is float else canonical(dtype, "")


def as_device(device: Any, default: Device | None = None) -> Device:
    return (default or context.settings.device) if device is None else checked_device(device, "")

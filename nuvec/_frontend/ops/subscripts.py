"""Index syntax, `.at` and in-place operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from nuvec._core.base.context import threads_off_fast_path
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import DType, NumpyArray, accumulator, extremes, is_complex, is_inexact
from nuvec._core.base.errors import DeviceError, Error, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.graph.node import SMALL_BYTES, Node, Type, small_op
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import gather, other_axes, scatter
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.memoize import is_plain_slice, nothing_watches
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ops import elementwise
from nuvec._frontend.ops.selection import Selection, checked_index, index_items, is_mask, plain_part, select

_NAME = ("index",)


def plain_item(x: Array, index: Any) -> Array | None:
    """`x[index]` as one node that NumPy computes, since indices vary too much to be memoized.

    None unless it is valid and small, and no transform follows it.
    """
    if (node := _plain_node(x)) is None or (threads_off_fast_path and not nothing_watches()):
        return None
    if type(index) is int:
        shape = node.type.shape
        if not (shape and -shape[0] <= index < shape[0] and (row := _row_type(node.type))):
            return None
        return wrap(small_op(itemgetter((index, ...)), (node,), _NAME, row))
    if type(index) is Array:
        return _rows(node, _plain_node(index))
    array_type, items, has_ellipsis = node.type, index if type(index) is tuple else (index,), False
    if type(index) is np.ndarray and _few_rows(array_type, index.shape, index.dtype):
        items = (index.copy(),)
    else:
        for item in items:
            if item is ...:
                has_ellipsis = True
            elif not (type(item) is int or item is None or (type(item) is slice and is_plain_slice(item))):
                return None
    runner = itemgetter(items if has_ellipsis else (*items, ...))  # without `...`, NumPy would give a scalar
    try:
        found = runner(_stand_in(array_type.shape))
    except (IndexError, ValueError, OverflowError):
        return None
    if found.size * array_type.dtype.itemsize >= SMALL_BYTES:
        return None
    return wrap(small_op(runner, (node,), _NAME, array_type.with_shape(found.shape)))


def _plain_node(x: Array) -> Node | None:
    node = x._node
    if type(x) is not Array or node.scopes or node.from_param or node.error or node.prim is CONSTANT:
        return None
    return node if node.type.device is CPU else None


@lru_cache(256)
def _row_type(array_type: Type) -> Type | None:
    row = array_type.with_shape(array_type.shape[1:])
    return row if row.nbytes < SMALL_BYTES else None


@lru_cache(256)
def _few_rows(array_type: Type, shape: Shape, dtype: DType) -> Type | None:
    """Their type. Empty results are left out, since NumPy checks no index for those."""
    result = array_type.with_shape(shape + array_type.shape[1:])
    is_usual = dtype.kind == "i" and array_type.shape and array_type.shape[0] and len(result.shape) <= MAX_AXES
    return result if is_usual and 0 < result.nbytes < SMALL_BYTES else None


@lru_cache(256)
def _stand_in(shape: Shape) -> NumpyArray:
    return np.broadcast_to(False, shape)


def _rows(node: Node, places: Node | None) -> Array | None:
    if places is None or (result := _few_rows(node.type, places.type.shape, places.type.dtype)) is None:
        return None
    return wrap(small_op(partial(_checked_rows, user_line()), (node, places), _NAME, result))


def _checked_rows(line: str, x: NumpyArray, places: NumpyArray) -> Any:
    try:
        return x[places, ...]
    except IndexError:
        try:
            checked_index(places, len(x), 0, CPU)
        except Error as error:
            error.where = line
            raise
        raise


_COMBINING_OPS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_WITHOUT_SCATTER = ("divide", "power")


@named_op("index", pure=True)
def get_item(x: Array, index: Any, mode: str | None = None, fill_value: ArrayLike = None) -> Array:
    node = x._read()
    if mode is None and (plain := plain_part(node, index)) is not None:
        return wrap(plain)
    chosen = select(node, index_items(index), mode)
    part = chosen.part(node)
    found = gather(part, chosen.indices, chosen.axes) if chosen.indices else part
    if chosen.valid is not None:
        filler = values_for(_missing(node.dtype) if fill_value is None else fill_value, node, found.shape)
        found = ew.select(chosen.spread(chosen.valid, found), found, filler)
    return wrap(chosen.arranged(found))


def _missing(dtype: DType) -> Any:
    """JAX's stand-in for an element that is not there."""
    return math.nan if is_inexact(dtype) else extremes(dtype)[dtype.kind != "i"]


def values_for(values: ArrayLike, like: Node, shape: Shape) -> Node:
    node = as_node(values, like.dtype, like.device)
    while node.ndim > len(shape) and node.shape[0] == 1:
        node = views.reshape(node, node.shape[1:])
    if node.device is not like.device:
        raise DeviceError("", f"arrays are on {like.device} and {node.device}; move one with x.to_device(device)")
    return broadcast_into(node, shape)


@named_op("index", pure=True)
def change_items(x: Array, index: Any, values: ArrayLike, kind: str, mode: str | None = None) -> Array:
    """`x` with `values` set at the index, or combined with what is there: `kind` is sum, prod, max and so on."""
    node = x._read()
    if kind == "set" and mode is None and (changed := _set_at_integers(node, index, values)) is not None:
        return wrap(changed)
    items = index_items(index)
    if kind != "set":
        _refuse_narrowing(node.dtype, promoted((x, values), floating=kind == "divide")[0].dtype)
    new = as_node(values, node.dtype, node.device)
    if kind == "subtract":  # negated only in the dtype of `x`, where wrapping does no harm
        kind, new = "sum", elementwise.negative(wrap(new))._read()
    if kind in _WITHOUT_SCATTER and any(is_mask(item) or getattr(item, "ndim", 0) for item in items):
        return getattr(elementwise, kind)(x, change_items(x.ones_like(), index, wrap(new), "prod", mode))  # type: ignore[no-any-return]
    if (masked := _changed_under_mask(node, items, new, kind)) is not None:
        return wrap(masked)
    chosen = select(node, items, mode)
    part, new = chosen.part(node), chosen.as_gathered(values_for(wrap(new), node, chosen.shape))
    if not chosen.indices:
        return wrap(chosen.with_part(node, _combined(kind, part, new)))
    if not chosen.index_shape and (kind in _WITHOUT_SCATTER or _scatter_copies_more_than_a_row(chosen)):
        return wrap(_changed_in_one_row(kind, node, new, chosen))
    return wrap(chosen.with_part(node, _scattered(kind, part, new, chosen)))


def _scatter_copies_more_than_a_row(chosen: Selection) -> bool:
    """A scatter works in place only on the whole array, and with no index to skip."""
    row = math.prod(chosen.source[axis] for axis in other_axes(len(chosen.source), chosen.axes))
    return (chosen.valid is not None or chosen.window != chosen.source) and row < math.prod(chosen.window)


def _changed_in_one_row(kind: str, x: Node, new: Node, chosen: Selection) -> Node:
    """For indices with no axes, which name one row."""
    rest = other_axes(x.ndim, chosen.axes)
    starts, steps = (tuple(each[axis] for axis in rest) for each in (chosen.starts, chosen.steps))
    row = gather(x, chosen.indices, chosen.axes)
    old = views.window(row, starts, steps, new.shape)
    new = _combined(kind, old, new)
    if chosen.valid is not None:
        new = ew.select(chosen.spread(chosen.valid, old), new, old)
    return scatter("set", x, views.update(row, new, starts, steps), chosen.indices, chosen.axes)


def _set_at_integers(x: Node, index: Any, values: ArrayLike) -> Node | None:
    """The usual write of a loop, whose index never repeats. None unless the index is Python integers in range."""
    places, shape = index if type(index) is tuple else (index,), x.shape
    pairs = list(zip(places, shape, strict=False))
    if len(places) > len(shape) or not all(type(place) is int and -size <= place < size for place, size in pairs):
        return None
    rest = shape[len(places) :]
    starts = (*[place % size for place, size in pairs], *(0,) * len(rest))
    part = views.reshape(values_for(values, x, rest), (1,) * len(places) + rest)
    return views.update(x, part, starts, (1,) * len(shape))


def _refuse_narrowing(own: DType, result: DType) -> None:
    if (is_inexact(result), is_complex(result)) != (is_inexact(own), is_complex(own)):
        what = "complex numbers" if is_complex(result) else "floats"
        raise InvalidTypeError("", f"{what} cannot be combined into an array of {own}; convert one with astype")


def _combined(kind: str, old: Node, new: Node) -> Node:
    return new if kind == "set" else as_node(getattr(elementwise, _COMBINING_OPS.get(kind, kind))(wrap(old), wrap(new)))


def _scattered(kind: str, part: Node, new: Node, chosen: Selection) -> Node:
    if chosen.valid is None:
        return scatter(kind, part, new, chosen.indices, chosen.axes)
    axis, length = chosen.axes[0], part.shape[chosen.axes[0]]  # what is out of range goes to a spare slice
    padded = views.concat([part, views.slice_axis(part, axis, 0, min(length, 1))], axis)
    indices = [ew.select(chosen.valid, chosen.indices[0], length), *chosen.indices[1:]]
    return views.slice_axis(scatter(kind, padded, new, indices, chosen.axes), axis, 0, length)


def _changed_under_mask(x: Node, items: list[Any], new: Node, kind: str) -> Node | None:
    """With one mask and the same values for all its places, nobody need know which those are, or how many."""
    arrays = [item for item in items if isinstance(item, Array | np.ndarray) and (item.ndim or is_mask(item))]
    if len(arrays) != 1 or not (isinstance(mask := arrays[0], Array) and is_mask(mask)):
        return None
    if len(items) == 1 and mask.shape == x.shape[: mask.ndim]:
        rest = x.shape[mask.ndim :]
        if not _is_uniform(new, len(rest)):
            return None
        flags = views.broadcast(views.reshape(mask._read(), mask.shape + (1,) * len(rest)), x.shape)
        changed = _combined(kind, x, views.broadcast(values_for(wrap(new), x, rest), x.shape))
        return ew.select(views.transfer(flags, x.device), changed, x)
    if not mask._is_traced():
        return None
    chosen = select(x, [np.ones(mask.shape, bool) if item is mask else item for item in items])
    if not _is_uniform(new, len(chosen.plain) - chosen.position):
        return None
    part, new = chosen.part(x), chosen.as_gathered(values_for(wrap(new), x, chosen.shape))
    old = gather(part, chosen.indices, chosen.axes)
    new = ew.select(chosen.spread(mask.ravel()._read(), old), _combined(kind, old, new), old)
    return chosen.with_part(x, scatter("set", part, new, chosen.indices, chosen.axes))


def _is_uniform(values: Node, later_axes: int) -> bool:
    return values.ndim <= later_axes or values.shape[-later_axes - 1] == 1


@named_op("assign", pure=True)
def assigned(x: Array, values: ArrayLike) -> Array:
    return wrap(values_for(values, x._peek(), x.shape))


@cache
def keeping_type(op_name: str) -> Callable[[Array, ArrayLike], Array]:
    """The op that gives the value which an in-place operator leaves in `x`."""

    @named_op(op_name, pure=True)
    def updated(x: Array, other: ArrayLike) -> Array:
        result = OPS[op_name](x, other)._read()
        if result.type == x._type:
            return wrap(result)
        if result.shape != x.shape:
            raise InvalidValueError(
                "", f"in place, shape {x.shape} cannot become {result.shape}; assign the result instead"
            )
        if not np.can_cast(accumulator(result.dtype), accumulator(x.dtype), "same_kind"):
            raise InvalidTypeError(
                "", f"in place, {x.dtype} cannot hold a {result.dtype} result; assign the result instead"
            )
        return wrap(ew.cast(result, x.dtype))

    return updated

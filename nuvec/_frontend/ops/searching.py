"""Finding and counting elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nuvec._core.base.checks import as_list
from nuvec._core.base.dtypes import bool_, int64, is_float, uint64
from nuvec._core.base.errors import Failure, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import scatter
from nuvec._core.primitives.searching import first_extreme
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast
from nuvec._frontend.arrays.arguments import Axes, ShapeLike, as_axes, as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, on_one_device
from nuvec._frontend.ops.creation import array, zeros
from nuvec._frontend.ops.elementwise import isnan, where
from nuvec._frontend.ops.joining import stack
from nuvec._frontend.ops.nan_skipping import nanmax, nanmin
from nuvec._frontend.ops.promotion import real_only
from nuvec._frontend.ops.reductions import all, reduced_result, require_elements, sum
from nuvec._frontend.ops.selection import checked_index, first_places, index_by_mode, integer_indices, true_places
from nuvec._frontend.ops.shapes import along_or_flat

__all__ = [
    "argmax", "argmin", "argwhere", "bincount", "count_nonzero", "flatnonzero", "nanargmax", "nanargmin", "nonzero",
    "ravel_multi_index", "unravel_index",
]  # fmt: skip


def _first_extreme(kind: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    source = real_only(as_node(x))
    node, along = along_or_flat(wrap(source), axis)
    require_elements(node, (along,))
    return reduced_result(first_extreme(kind, node, along), source, as_axes(axis, source.ndim), keepdims)


@op
def argmax(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first largest element, or of the first NaN.

    >>> nv.argmax([1.0, 3.0, 3.0])
    array(1, dtype=int64)
    """
    return _first_extreme("max", x, axis, keepdims)


@op
def argmin(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first smallest element, or of the first NaN.

    >>> nv.argmin([2.0, 1.0, 1.0])
    array(1, dtype=int64)
    """
    return _first_extreme("min", x, axis, keepdims)


def _first_extreme_number(kind: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    if not is_float(x.dtype):
        return _first_extreme(kind, x, axis, keepdims)
    found = _first_extreme("max", x == (nanmax if kind == "max" else nanmin)(x, axis, True), axis, keepdims)
    return where(all(isnan(x), axis, keepdims), -1, found)


@op
def nanargmax(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """`argmax` of the elements that are not NaN. Where there is only NaN, it gives -1.

    >>> nv.nanargmax([1.0, nv.nan, 3.0])
    array(2, dtype=int64)
    """
    return _first_extreme_number("max", array(x), axis, keepdims)


@op
def nanargmin(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """`argmin` of the elements that are not NaN. Where there is only NaN, it gives -1.

    >>> nv.nanargmin([1.0, nv.nan, 3.0])
    array(0, dtype=int64)
    """
    return _first_extreme_number("min", array(x), axis, keepdims)


@op
def count_nonzero(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero.

    >>> nv.count_nonzero([0, 5, 7])
    array(2, dtype=int64)
    """
    return sum(_as_mask(x), axis, keepdims)


def _as_mask(x: ArrayLike) -> Array:
    return x if isinstance(x, Array) and x.dtype is bool_ else wrap(as_node(x, bool_))


@op
def flatnonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> Array:
    """The indices of the nonzero elements of the flattened array. See `nonzero` for `size`.

    >>> nv.flatnonzero([0, 5, 7])
    array([1, 2], dtype=int64)
    """
    mask = _as_mask(x)
    if size is not None:
        return first_places(mask, as_shape(size)[0], as_int(fill_value, "fill_value"))
    return wrap(true_places(x if isinstance(x, np.ndarray) else mask, mask.device))  # host data need not visit a GPU


def _rank(x: ArrayLike, **options: Any) -> int:
    return 1 if isinstance(x, Array) and x.is_failed() else max(getattr(x, "ndim", 1), 1)


@op_giving(_rank)
def nonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> tuple[Array, ...]:
    """The indices of the nonzero elements, one array for each axis.

    Their number depends on values. Under `compile` or `vmap`, give it as `size`: the result is cut or filled to that.

    >>> nv.nonzero([0, 5, 7])
    (array([1, 2], dtype=int64),)
    >>> nv.nonzero([0, 5, 7], size=3, fill_value=-1)
    (array([ 1,  2, -1], dtype=int64),)
    """
    mask = _as_mask(x)
    if not mask.ndim:
        raise InvalidValueError("", "needs at least one axis; use nv.atleast_1d")
    flat = flatnonzero(mask, size=size, fill_value=-1)
    return tuple(each if size is None else where(flat < 0, fill_value, each) for each in _unravelled(flat, mask.shape))


@op
def argwhere(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> Array:
    """The indices that `nonzero` gives, as a row for each element.

    >>> nv.argwhere([[0, 5], [7, 0]])
    array([[0, 1],
           [1, 0]], dtype=int64)
    """
    mask = _as_mask(x)
    return stack(nonzero(mask if mask.ndim else mask[None], size=size, fill_value=fill_value), 1)[:, : mask.ndim]


def _unravelled(flat: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    places: list[Array] = []
    for extent in reversed(shape[1:]):
        rest = flat // max(extent, 1)
        flat, places = rest, [flat - rest * extent, *places]
    return (flat, *places)[: len(shape)]


@op_giving(lambda indices, shape: len(shape) if isinstance(shape, tuple | list) else 1)
def unravel_index(indices: ArrayLike, shape: ShapeLike) -> tuple[Array, ...]:
    """The index along each axis of `shape`, from indices into the flattened array.

    >>> nv.unravel_index(5, (2, 3))
    (array(1, dtype=int64), array(2, dtype=int64))
    """
    flat, extents = array(indices), as_shape(shape)
    return _unravelled(
        wrap(checked_index(integer_indices(flat), math.prod(extents), 0, flat.device, "unravel_index")), extents
    )


@op
def ravel_multi_index(multi_index: Any, dims: ShapeLike, mode: str = "raise") -> Array:
    """Indices into the flattened array, from one for each axis of `dims`. `mode` may be "wrap" or "clip".

    >>> nv.ravel_multi_index((1, 2), (2, 3))
    array(5, dtype=int64)
    """
    places, extents = on_one_device(as_list(multi_index, "multi_index")), as_shape(dims)
    if len(places) != len(extents) or not places:
        raise InvalidValueError("", f"shape {extents} needs an index for each axis, not {len(places)}")
    flat = zeros((), int64, device=places[0].device)
    for axis, (place, extent) in enumerate(zip(places, extents, strict=True)):
        checked = index_by_mode(wrap(place), extent, axis, place.device, "ravel_multi_index", mode)
        flat = flat * extent + wrap(checked)
    return flat


@op
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None) -> Array:
    """How often each whole number from 0 up occurs in a vector, or the sum of its weights.

    The result's length depends on values. Under `compile` or `vmap`, give it as `length`; larger numbers are dropped.

    >>> nv.bincount([0, 2, 2])
    array([1, 0, 2], dtype=int64)
    """
    bins, amounts = map(wrap, on_one_device((x, 1 if weights is None else weights)))
    if bins.size and bins.dtype.kind not in "biu":
        raise InvalidTypeError("", f"needs integers, not {bins.dtype}")
    if bins.ndim != 1 or (weights is not None and amounts.shape != bins.shape):
        raise InvalidValueError("", f"needs a vector and as many weights, not shapes {bins.shape} and {amounts.shape}")
    node = as_node(bins, int64)
    (count,) = as_shape(max(int(wrap(node).max(initial=-1)) + 1, *as_shape(minlength)) if length is None else length)
    lowest = wrap(node).min(initial=0)._read()
    failure = Failure(InvalidValueError, "bincount", "{} is negative, so it has no bin", user_line())
    zero = ew.check(full(lowest.type, 0), ew.equal(lowest, 0), lowest, failure)
    places = ew.cast(ew.minimum(ew.cast(node, uint64), count), int64)  # what has no bin goes to a spare one
    amounts = sum(amounts, ())  # in the dtype of a sum
    wide = broadcast(ew.widen(amounts._read()), node.shape)
    totals = scatter("sum", broadcast(ew.cast(zero, wide.dtype), [count + 1]), wide, [places], [0])
    return wrap(totals)[:count].astype(amounts.dtype)

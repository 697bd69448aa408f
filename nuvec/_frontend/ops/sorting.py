"""Sorting. Every sort is stable. NaN is the largest value, and -0.0 equals 0.0."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._core.base.dtypes import is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import sorting
from nuvec._core.primitives.cumulative import backwards
from nuvec._core.primitives.indexing import positions_along, scatter
from nuvec._core.primitives.views import move_axis, reshape, slice_axis, update
from nuvec._frontend.arrays.arguments import as_int, as_ints
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.ops.joining import unstack
from nuvec._frontend.ops.shapes import along_or_flat

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "top_k", "topk"]

_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")
_FEW = 128  # a partition sorts only one end of a row that is this many times longer


def order_of(rows: Node, descending: bool = False, count: int | None = None) -> Node:
    """Complex numbers sort by their real parts, and then by their imaginary parts."""
    if not is_complex(rows.dtype):
        return sorting.argsort(rows, descending, count)
    by_imaginary = sorting.argsort(ew.imag(rows), descending)
    return sorting.pick(by_imaginary, sorting.argsort(sorting.pick(ew.real(rows), by_imaginary), descending, count))


def sorted_rows(rows: Node, descending: bool = False) -> Node:
    return sorting.pick(rows, order_of(rows, descending)) if is_complex(rows.dtype) else sorting.sort(rows, descending)


def _rows(x: ArrayLike, axis: int | None, kind: str | None = None) -> tuple[Node, int]:
    if kind not in _KINDS:
        raise InvalidValueError("", f"kind must be one of {_KINDS}, not {kind!r}; all give a stable sort")
    node, along = along_or_flat(x, axis)
    return move_axis(node, along, node.ndim - 1), along


def _restored(rows: Node, axis: int) -> Array:
    return wrap(move_axis(rows, rows.ndim - 1, axis))


@op
def sort(
    x: ArrayLike, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Array:
    """The elements in order along an axis, or of the flattened array for None. The sort is always stable.

    >>> nv.sort([3.0, 1.0, 2.0], descending=True)
    array([3., 2., 1.], dtype=float32)
    """
    rows, along = _rows(x, axis, kind)
    return _restored(sorted_rows(rows, bool(descending)), along)


@op
def argsort(
    x: ArrayLike, /, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool = True
) -> Array:
    """The indices that put the elements in order along an axis. Equal elements keep their order.

    >>> nv.argsort([3.0, 1.0, 2.0])
    array([1, 2, 0], dtype=int64)
    """
    rows, along = _rows(x, axis, kind)
    return _restored(order_of(rows, bool(descending)), along)


@op
def lexsort(keys: ArrayLike | Sequence[ArrayLike], /, axis: int = -1) -> Array:
    """The indices that sort by the last of the keys, ties by the one before it, and so on.

    >>> nv.lexsort([[3.0, 2.0, 1.0], [1.0, 0.0, 1.0]])
    array([1, 2, 0], dtype=int64)
    """
    each = [_rows(key, axis) for key in (keys if isinstance(keys, list | tuple) else unstack(keys))]
    if len({rows.shape for rows, _ in each}) != 1:
        raise InvalidValueError("", "needs at least one key, and all of one shape")
    order = order_of(each[0][0])
    for rows, _ in each[1:]:
        order = sorting.pick(order, order_of(sorting.pick(rows, order)))
    return _restored(order, each[0][1])


def _best_first(rows: Node, descending: bool, count: int) -> Node:
    """A permutation that starts with the `count` best. The elements that they displace move to where they were."""
    axis, best = rows.ndim - 1, order_of(rows, descending, count)
    places, holes = positions_along(axis, rows.shape, rows.device), sorting.sort(best)
    front, matrix = (sorting.as_rows(x) for x in (slice_axis(places, axis, 0, count), holes))
    is_best = ew.less(*(sorting.bisect(matrix, front, after_equals) for after_equals in (False, True)))
    fillers = reshape(sorting.argsort(is_best, descending=True), holes.shape)
    swapped = scatter("set", places, fillers, sorting.places_in_rows(holes), range(rows.ndim))
    return update(swapped, best, (0,) * rows.ndim, (1,) * rows.ndim)


def _order_near_an_end(rows: Node, kth: int | Sequence[int]) -> Node | None:
    """The order that partitions the rows, or None where it is no faster than a sort."""
    (*_, length), axis, places = rows.shape, rows.ndim - 1, as_ints(kth, "kth")
    if not rows.type.size or not places:
        return None
    if outside := [place for place in places if not -length <= place < length]:
        raise InvalidValueError("", f"kth, {outside[0]}, is out of range for an axis of size {length}")
    from_start, from_end = max(place % length for place in places) + 1, max(~place % length for place in places) + 1
    if min(from_start, from_end) * _FEW > length:
        return None
    return (
        _best_first(rows, False, from_start)
        if from_start < from_end
        else backwards(_best_first(rows, True, from_end), axis)
    )


@op
def partition(x: ArrayLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The elements with that at `kth` in its sorted place, none larger before it, and none smaller after it.

    >>> nv.partition([3.0, 1.0, 2.0], 1)
    array([1., 2., 3.], dtype=float32)
    """
    rows, along = _rows(x, axis)
    order = _order_near_an_end(rows, kth)
    return _restored(sorted_rows(rows) if order is None else sorting.pick(rows, order), along)


@op
def argpartition(x: ArrayLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The indices that give `partition(x, kth, axis)`.

    >>> nv.argpartition([3.0, 1.0, 2.0], 1)
    array([1, 2, 0], dtype=int64)
    """
    rows, along = _rows(x, axis)
    return _restored(_order_near_an_end(rows, kth) or order_of(rows), along)


@op_giving(2)
def top_k(x: ArrayLike, /, k: int, axis: int | None = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest (or smallest) elements along an axis, best first, and their indices. Ties go to the first.

    >>> nv.top_k([3.0, 1.0, 2.0], 2)
    (array([3., 2.], dtype=float32), array([0, 2], dtype=int64))
    """
    (rows, along), count = _rows(x, axis), as_int(k, "k")
    if not 0 <= count <= rows.shape[-1]:
        raise InvalidValueError("", f"k must be from 0 to the size of the axis, {rows.shape[-1]}, not {count}")
    places = order_of(rows, bool(largest), count)
    values = sorting.pick(rows, places) if places.type.size else slice_axis(rows, rows.ndim - 1, 0, count)
    return _restored(values, along), _restored(places, along)


@op
def topk(x: ArrayLike, /, k: int, axis: int | None = -1, *, largest: bool = True) -> Array:
    """The `k` largest (or smallest) elements along an axis, best first. `top_k` gives their indices too.

    >>> nv.topk([3.0, 1.0, 2.0], 2)
    array([3., 2.], dtype=float32)
    """
    return top_k(x, k, axis, largest=largest)[0]

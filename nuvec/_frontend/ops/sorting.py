"""Sorting, and finding where values fall among sorted ones.

Every sort is stable. NaN is the largest value, and -0.0 equals 0.0.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from nuvec._core.base.checks import as_list
from nuvec._core.base.dtypes import DType, float64, int64, is_complex, is_inexact, promote, real_dtype
from nuvec._core.base.errors import Failure, InvalidValueError, user_line
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import sorting
from nuvec._core.primitives.cumulative import backwards
from nuvec._core.primitives.indexing import gather, positions_along, scatter
from nuvec._core.primitives.sorting import bisect
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, move_axis, reshape, slice_axis, update
from nuvec._frontend.arrays.arguments import as_int, as_ints
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_float, as_node, on_one_device
from nuvec._frontend.ops import elementwise, indexing, joining, ranges, reductions
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.joining import unstack
from nuvec._frontend.ops.promotion import real_only, rounds_integers, saturated, unrounded, wide_floats
from nuvec._frontend.ops.shapes import along_or_flat

__all__ = [
    "argpartition", "argsort", "digitize", "histogram", "histogram2d", "interp", "lexsort", "partition", "searchsorted",
    "sort", "top_k", "topk",
]  # fmt: skip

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

    NaN is the largest value, -0.0 equals 0.0, and complex numbers go by their real parts first. In a row of over
    8,388,606 floats narrower than float64, a -0.0 may pass a 0.0 a few places before it; `argsort` has no such limit.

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
    if from_start < from_end:
        return _best_first(rows, False, from_start)
    return backwards(_best_first(rows, True, from_end), axis)


@op
def partition(x: ArrayLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The elements with that at `kth` in its sorted place, none larger before it, and none smaller after it.

    It is a full sort, unless `kth` is near an end.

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


def _vector(node: Node, what: str) -> Array:
    if node.ndim != 1:
        raise InvalidValueError("", f"{what} must have one axis, not shape {node.shape}")
    return wrap(node)


def _at(x: Array, places: Array) -> Array:
    """The places are known to be in range."""
    return wrap(gather(x._read(), [places._read()], [0]))


@op
def searchsorted(x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike | None = None) -> Array:
    """Where each of `x2` would go in the sorted `x1`: before its equals, or after them for the "right" side.

    `sorter` holds indices that sort `x1`. Rows of an `x1` with several axes are searched for the same rows of `x2`.

    >>> nv.searchsorted([1, 3, 3, 5], [3, 4])
    array([1, 3], dtype=int64)
    """
    ordered, values = unrounded(x1, x2)
    real_only(ordered)
    if side not in ("left", "right"):
        raise InvalidValueError("", f'side must be "left" or "right", not {side!r}')
    if not ordered.ndim or (ordered.ndim > 1 and ordered.shape[:-1] != values.shape[:-1]):
        hint = "the sorted array needs one axis, or the same leading axes as the values"
        raise InvalidValueError("", f"shapes {ordered.shape} and {values.shape} do not fit; {hint}")
    if sorter is not None:
        order = as_node(sorter, None, ordered.device)
        if order.shape != ordered.shape:
            raise InvalidValueError("", f"a sorter of shape {order.shape} does not fit shape {ordered.shape}")
        ordered = indexing.take_along_axis(wrap(ordered), wrap(order), -1)._read()
    rows, leading = prod(ordered.shape[:-1]), ordered.ndim - 1
    matrices = [reshape(x, (rows, prod(x.shape[leading:]))) for x in (ordered, values)]
    return wrap(reshape(_places(matrices[0], matrices[1], side == "right"), values.shape))


def _places(ordered: Node, values: Node, after_equals: bool) -> Node:
    if ordered.dtype is values.dtype:
        return bisect(ordered, values, after_equals)
    # No element lies between a value and its neighbour in their dtype, so the side settles what the cast lost.
    near, given = wrap(saturated(values, ordered.dtype)), wrap(values)
    before, after = (wrap(bisect(ordered, near._read(), side)) for side in (False, True))
    places = where(near <= given if after_equals else near < given, after, before)
    return where(given == given, places, ordered.shape[1])._read()


def _rising(name: str, edges: Array, problem: str) -> Array:
    is_valid = broadcast(reductions.all(edges[:-1] <= edges[1:])._read(), edges.shape)
    return wrap(ew.check(edges._read(), is_valid, is_valid, Failure(InvalidValueError, name, problem, user_line())))


@op
def digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    """The number of each element's bin, for edges that rise or fall. With `right`, a bin holds its right edge.

    >>> nv.digitize([0.5, 1.0, 2.5], [1.0, 2.0])
    array([0, 1, 2], dtype=int64)
    """
    values, given = unrounded(x, bins)
    edges = _vector(given, "bins")
    is_falling = reductions.any(edges[:1] > edges[-1:])
    rising = _rising("digitize", where(is_falling, edges[::-1], edges), "the edges of the bins must rise or fall")
    places = searchsorted(rising, wrap(values), "left" if right else "right")
    return where(is_falling, edges.size - places, places)


@op
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """The line through the points `(xp, fp)`, at `x`. `xp` must rise, unless `x` wraps around with a `period`.

    Beyond the ends the result is `left` and `right`, which default to the end values.

    >>> nv.interp([0.5, 3.0], [0.0, 1.0], [10.0, 20.0])
    array([15., 20.], dtype=float32)
    """
    (*_, heights), dtype = wide_floats((x, xp, fp))
    points, knots = (as_node(given, real_dtype(heights.dtype), heights.device) for given in (x, xp))
    at, xs, ys = wrap(points), _vector(knots, "xp"), _vector(heights, "fp")
    if xs.size != ys.size or not xs.size:
        raise InvalidValueError("", f"xp and fp need the same size, of at least 1, not {xs.size} and {ys.size}")
    if period is not None:
        if isinstance(period, int | float) and not period:
            raise InvalidValueError("", "the period must not be 0")
        length = abs(wrap(as_node(period, xs.dtype, xs.device)))
        order = argsort(xs % length)
        at, xs, ys, left, right = at % length, _at(xs % length, order), _at(ys, order), None, None
        xs, ys = joining.concat([xs[-1:] - length, xs, xs[:1] + length]), joining.concat([ys[-1:], ys, ys[:1]])
    before = searchsorted(xs[1:-1], at, "right")
    after = before + min(1, xs.size - 1)
    (x0, x1), (y0, y1) = ((_at(known, before), _at(known, after)) for known in (xs, ys))
    scale = where(elementwise.isinf(x1 - x0), 0.5, 1.0).astype(xs.dtype)  # half of a span cannot overflow
    line = y0 + (at * scale - x0 * scale) / where(x1 == x0, 1, x1 * scale - x0 * scale) * (y1 - y0)
    if not is_complex(ys.dtype):  # infinite heights, and rounding at the far end
        line = where(elementwise.isnan(line) & ((at == x0) | (y0 == y1)) & (at == at), y0, line)
    line = where((at == x1) & (line != y1), y1, line)
    line = where(at > xs[-1], ys[-1] if right is None else right, line)
    return where(at < xs[0], ys[0] if left is None else left, line).astype(dtype)


def _even_edges(name: str, x: Array, count: int, limits: tuple[ArrayLike, ArrayLike] | None) -> Array:
    if count < 1:
        raise InvalidValueError("", f"needs at least 1 bin, not {count}")
    ends = as_list(limits, "range") if limits is not None else (x.min(), x.max()) if x.size else (0, 1)
    if len(ends) != 2:
        raise InvalidValueError("", f"range must be a pair, not {limits!r}")
    low, high = (wrap(as_node(limit, float64, x.device)) for limit in ends)
    is_valid = (elementwise.isfinite(high - low) & (low <= high))._read()
    failure = Failure(InvalidValueError, name, "the range must be finite, with its low end first", user_line())
    margin = wrap(ew.check((low == high).astype(float64)._read(), is_valid, is_valid, failure)) / 2
    places = ranges.arange(count + 1, device=x.device)
    low, high = low - margin, high + margin
    return where(places == count, high, low + places * ((high - low) / count))


def _binned(name: str, x: ArrayLike, bins: ArrayLike, limits: Any) -> tuple[Array, Array, DType]:
    """The values and the edges to compare them with, and the dtype in which the caller gets the edges."""
    values = wrap(as_node(x))
    if isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0:
        dtype = as_node(bins).dtype
        wide = dtype
        if is_inexact(dtype) and not hasattr(bins, "dtype"):  # Python's floats keep the precision of the values
            dtype = promote(dtype, real_dtype(values.dtype))
            wide = dtype if is_inexact(values.dtype) else float64
        edges = _vector(as_node(bins, wide, values.device), "bins")
        edges = _rising(name, edges, "the edges of the bins must rise")
    else:
        dtype = as_float(values).dtype
        values = values.astype(float64 if rounds_integers([values], dtype) else dtype)
        edges = _even_edges(name, values, as_int(bins, "bins"), limits).astype(values.dtype)
    if not edges.size:
        raise InvalidValueError("", "needs at least one edge")
    return values, edges, dtype


def _counts(values: Array, edges: Array) -> Array:
    ordered = sort(values, None)
    below = joining.concat([searchsorted(ordered, edges[:-1]), searchsorted(ordered, edges[-1:], "right")])
    return below[1:] - below[:-1]


def _weights(amounts: Node, *axes: tuple[Array, Array]) -> Array:
    """The sum in each bin. An axis has the values and the edges."""
    if amounts.shape != axes[0][0].shape:
        raise InvalidValueError("", f"needs weights of shape {axes[0][0].shape}, not {amounts.shape}")
    exact = ew.cast(amounts, promote(amounts.dtype, float64) if is_inexact(amounts.dtype) else int64)
    places = [where(x == edges[-1], edges.size - 1, searchsorted(edges, x, "right"))._read() for x, edges in axes]
    empty = zeros(exact.type.with_shape([edges.size + 1 for _, edges in axes]))
    totals = wrap(scatter("sum", empty, exact, places, range(len(axes))))
    inside = totals[(slice(1, -1),) * len(axes)]  # the outer places take what lies beyond the edges
    return inside.astype(amounts.dtype) if is_inexact(amounts.dtype) else inside


@op_giving(2)
def histogram(
    x: ArrayLike,
    /,
    bins: ArrayLike = 10,
    range: tuple[ArrayLike, ArrayLike] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """How many elements, or how much weight, each bin holds, and the bins' edges. The last bin holds both its edges.

    `bins` is rising edges, or a number of equal bins over `range`, which defaults to that of the elements.

    >>> nv.histogram([0.0, 1.0, 1.5, 2.0], bins=2)
    (array([1, 3], dtype=int64), array([0., 1., 2.], dtype=float32))
    """
    values, edges, dtype = _binned("histogram", x, bins, range)
    counts = (
        _counts(values, edges) if weights is None else _weights(as_node(weights, None, values.device), (values, edges))
    )
    if density:
        widths = edges[1:].astype(float64) - edges[:-1].astype(float64)
        counts = (counts.astype(float64) / counts.sum() / widths).astype(as_float(edges.astype(dtype)).dtype)
    return counts, edges.astype(dtype)


@op_giving(3)
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    /,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """`histogram` of points in a plane: float64 counts with a row for each bin of `x`, and the edges for `x` and `y`.

    `bins` is for both, or a pair. `range` is a pair of ranges.

    >>> nv.histogram2d([0.0, 1.0, 1.0], [0.0, 0.0, 1.0], bins=2)[0].tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    points = list(map(wrap, on_one_device((x, y))))
    is_pair = len(bins) == 2 if isinstance(bins, list | tuple) else getattr(bins, "shape", ())[:1] == (2,)
    limits = [None, None] if range is None else as_list(range, "range")
    if points[0].ndim != 1 or points[0].shape != points[1].shape or len(limits) != 2:
        found = f"{points[0].shape}, {points[1].shape} and {len(limits)}"
        raise InvalidValueError("", f"needs two vectors of one length, and no range or two, not {found}")
    axes = [_binned("histogram2d", *axis) for axis in zip(points, bins if is_pair else [bins] * 2, limits, strict=True)]
    amounts = as_node(1 if weights is None else weights, float64, points[0].device)
    counts = _weights(broadcast(amounts, points[0].shape) if weights is None else amounts, *(x[:2] for x in axes))
    if density:
        heights, widths = (edges[1:].astype(float64) - edges[:-1] for _, edges, _ in axes)
        counts = counts / counts.sum() / heights[:, None] / widths
    x_edges, y_edges = (edges.astype(dtype) for _, edges, dtype in axes)
    return counts, x_edges, y_edges

"""Finding where values fall among sorted ones."""

from __future__ import annotations

from math import prod

from nuvec._core.base.checks import as_list
from nuvec._core.base.dtypes import float64, int64, is_complex, is_inexact, promote, real_dtype
from nuvec._core.base.errors import Failure, InvalidValueError, user_line
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather, scatter
from nuvec._core.primitives.sorting import bisect
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, reshape
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops import elementwise, indexing, joining, ranges, reductions, sorting
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.mixed import rounds_integers, saturated, unrounded, wide_floats
from nuvec._frontend.ops.pointwise import real_only

__all__ = ["digitize", "histogram", "interp", "searchsorted"]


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


@op
def digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    """The number of each element's bin, for edges that rise or fall. With `right`, a bin holds its right edge.

    >>> nv.digitize([0.5, 1.0, 2.5], [1.0, 2.0])
    array([0, 1, 2], dtype=int64)
    """
    values, given = unrounded(x, bins)
    edges = _vector(given, "bins")
    is_falling = reductions.any(edges[:1] > edges[-1:])
    places = searchsorted(where(is_falling, edges[::-1], edges), wrap(values), "left" if right else "right")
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
        order = sorting.argsort(xs % length)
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


def _even_edges(x: Array, count: int, limits: tuple[ArrayLike, ArrayLike] | None) -> Array:
    if count < 1:
        raise InvalidValueError("", f"needs at least 1 bin, not {count}")
    ends = as_list(limits, "range") if limits is not None else (x.min(), x.max()) if x.size else (0, 1)
    if len(ends) != 2:
        raise InvalidValueError("", f"range must be a pair, not {limits!r}")
    low, high = (wrap(as_node(limit, float64, x.device)) for limit in ends)
    is_valid = (elementwise.isfinite(high - low) & (low <= high))._read()
    failure = Failure(InvalidValueError, "histogram", "the range must be finite, with its low end first", user_line())
    margin = wrap(ew.check((low == high).astype(float64)._read(), is_valid, is_valid, failure)) / 2
    places = ranges.arange(count + 1, device=x.device)
    low, high = low - margin, high + margin
    return where(places == count, high, low + places * ((high - low) / count))


def _counts(values: Array, edges: Array) -> Array:
    ordered = sorting.sort(values, None)
    below = joining.concat([searchsorted(ordered, edges[:-1]), searchsorted(ordered, edges[-1:], "right")])
    return below[1:] - below[:-1]


def _weights(values: Array, edges: Array, amounts: Node) -> Array:
    if amounts.shape != values.shape:
        raise InvalidValueError("", f"needs weights of shape {values.shape}, not {amounts.shape}")
    exact = ew.cast(amounts, promote(amounts.dtype, float64) if is_inexact(amounts.dtype) else int64)
    places = where(values == edges[-1], edges.size - 1, searchsorted(edges, values, "right"))
    totals = scatter("sum", zeros(exact.type.with_shape([edges.size + 1])), exact, [places._read()], [0])
    inside = wrap(totals)[1:-1]  # the two outer places take what lies beyond the edges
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
    values = wrap(as_node(x))
    if isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0:
        dtype = as_node(bins).dtype
        wide = dtype
        if is_inexact(dtype) and not hasattr(bins, "dtype"):  # Python's floats keep the precision of the values
            dtype = promote(dtype, real_dtype(values.dtype))
            wide = dtype if is_inexact(values.dtype) else float64
        edges = _vector(as_node(bins, wide, values.device), "bins")
        is_valid = broadcast(reductions.all(edges[:-1] <= edges[1:])._read(), edges.shape)
        failure = Failure(InvalidValueError, "histogram", "the edges of the bins must rise", user_line())
        edges = wrap(ew.check(edges._read(), is_valid, is_valid, failure))
    else:
        dtype = as_float(values).dtype
        values = values.astype(float64 if rounds_integers([values], dtype) else dtype)
        edges = _even_edges(values, as_int(bins, "bins"), range).astype(values.dtype)
    if not edges.size:
        raise InvalidValueError("", "needs at least one edge")
    counts = (
        _counts(values, edges) if weights is None else _weights(values, edges, as_node(weights, None, values.device))
    )
    if density:
        widths = edges[1:].astype(float64) - edges[:-1].astype(float64)
        counts = (counts.astype(float64) / counts.sum() / widths).astype(as_float(edges.astype(dtype)).dtype)
    return counts, edges.astype(dtype)

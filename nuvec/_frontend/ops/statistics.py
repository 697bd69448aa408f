"""Quantiles, weighted means, ranges and covariances. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from math import inf, nan, prod
from typing import Any

import numpy as np

from nuvec._core.base.checks import as_number
from nuvec._core.base.dtypes import accumulator, float64, int64, is_complex
from nuvec._core.base.errors import Failure, InvalidValueError, user_line
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import widen
from nuvec._core.primitives.indexing import other_axes
from nuvec._core.primitives.sorting import pick, sort
from nuvec._core.primitives.views import broadcast, reshape, transpose
from nuvec._frontend.arrays.arguments import Axes, as_axes
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ops import creation, elementwise
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import ceil, clip, floor, maximum, minimum, round, where
from nuvec._frontend.ops.joining import concat
from nuvec._frontend.ops.promotion import exact_node, real_only, rounds_integers, wide_floats
from nuvec._frontend.ops.reductions import deviations, leading_power, max, min, sum
from nuvec._frontend.ops.shapes import atleast_2d, broadcast_to, moveaxis

__all__ = [
    "average", "corrcoef", "cov", "median", "minmax", "nanmedian", "nanpercentile", "nanquantile", "percentile", "ptp",
    "quantile",
]  # fmt: skip

# Hyndman and Fan's (1996) alpha and beta: of n elements, quantile q lies at q * (n + 1 - alpha - beta) + alpha - 1.
_CONTINUOUS = {
    "linear": (1, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_METHODS = (*_CONTINUOUS, "lower", "higher", "nearest", "midpoint", "inverted_cdf")


def _fractions(name: str, q: ArrayLike, whole: int, like: Node) -> Node:
    """Host data is checked now, and arrays when they are computed."""
    given, rule = wrap(as_node(q, float64, like.device)), f"q must be from 0 to {whole}"
    if isinstance(q, int | float | np.generic | np.ndarray) and not np.all(np.clip(q, 0, whole) == q):
        raise InvalidValueError("", f"{rule}, not {q}")
    is_valid = ((given >= 0) & (given <= whole))._read()
    return ew.check((given / whole)._read(), is_valid, is_valid, Failure(InvalidValueError, name, rule, user_line()))


def _midpoint(low: Array, high: Array) -> Array:
    total = low + high
    return where(abs(total) == inf, low / 2 + high / 2, total / 2)


def _between(rows: Node, fractions: Array, count: Array, method: str) -> Array:
    """A column for each fraction, from the first `count` elements of each sorted row."""
    alpha, beta = _CONTINUOUS.get(method, (0, 1) if method == "inverted_cdf" else (1, 1))
    place = fractions * (count + (1 - alpha - beta)) + (alpha - 1)
    place = where(place > count - 1, count - 1, place)
    place = where(place >= 0, place, 0)

    def at(rounded: Array) -> Array:
        return wrap(pick(rows, broadcast(rounded.astype(int64)._read(), (rows.shape[0], fractions.size))))

    if method not in (*_CONTINUOUS, "midpoint"):
        return at({"lower": floor, "nearest": round}.get(method, ceil)(place))
    low, high, share = at(floor(place)), at(ceil(place)), (place - floor(place)).astype(rows.dtype)
    if method == "midpoint":
        return _midpoint(low, high)
    span = where(elementwise.isinf(low), 0, high) - low  # no NaN is made on the way, which `debug.nans` would report
    is_finite = elementwise.isfinite(span)
    span = where(is_finite, span, 0)
    line = where(share < 0.5, low + span * share, high - span * (1 - share))
    return where(is_finite, line, low * (1 - share) + where(share == 0, 0, high) * share)


def _quantiles(name: str, x: ArrayLike, q: ArrayLike, axis: Axes, keepdims: bool, method: str) -> Array:
    (node,), dtype = wide_floats([x])
    real_only(node)
    if method not in _METHODS:
        raise InvalidValueError("", f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    fractions = None if name == "median" else wrap(_fractions(name, q, 100 if "percentile" in name else 1, node))
    axes = as_axes(axis, node.ndim)
    kept = other_axes(node.ndim, axes)
    shape = tuple(1 if a in axes else n for a, n in enumerate(node.shape) if keepdims or a in kept)
    shape = shape if fractions is None else fractions.shape + shape
    if not node.type.size:
        return creation.full(shape, nan, dtype, device=node.device)
    length = prod(node.shape[a] for a in axes)
    rows = wrap(sort(reshape(transpose(node, [*kept, *axes]), (node.type.size // length, length))))
    skips_nans = name.startswith("nan")
    if fractions is None:  # the places are known, so slices will do
        middle = rows[:, length // 2, None]
        result = middle if length % 2 else _midpoint(rows[:, length // 2 - 1, None], middle)
    else:
        count = (rows == rows).sum(1, keepdims=True) if skips_nans else creation.full((), length, device=node.device)
        result = _between(rows._read(), fractions.reshape(-1), count.astype(float64), method)
    result = result if skips_nans else where(elementwise.isnan(rows[:, -1:]), nan, result)
    return result.T.reshape(shape).astype(dtype)


@op
def median(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two. It is NaN if any element is.

    >>> nv.median([4.0, 1.0, 2.0, 3.0])
    array(2.5, dtype=float32)
    """
    return _quantiles("median", x, 0.5, axis, keepdims, "midpoint")


@op
def nanmedian(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The median of the elements that are not NaN.

    >>> nv.nanmedian([1.0, nv.nan, 3.0])
    array(2., dtype=float32)
    """
    return _quantiles("nanmedian", x, 0.5, axis, keepdims, "midpoint")


@op
def quantile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """The values below which the fractions `q` of the elements lie. The axes of `q` come first in the result.

    >>> nv.quantile([1.0, 2.0, 3.0], [0.25, 0.5])
    array([1.5, 2. ], dtype=float32)
    """
    return _quantiles("quantile", x, q, axis, keepdims, method)


@op
def nanquantile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile` of the elements that are not NaN.

    >>> nv.nanquantile([1.0, nv.nan, 3.0], 0.25)
    array(1.5, dtype=float32)
    """
    return _quantiles("nanquantile", x, q, axis, keepdims, method)


@op
def percentile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile`, with `q` from 0 to 100.

    >>> nv.percentile([1.0, 2.0, 3.0], 25)
    array(1.5, dtype=float32)
    """
    return _quantiles("percentile", x, q, axis, keepdims, method)


@op
def nanpercentile(
    x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`percentile` of the elements that are not NaN.

    >>> nv.nanpercentile([1.0, nv.nan, 3.0], 25)
    array(1.5, dtype=float32)
    """
    return _quantiles("nanpercentile", x, q, axis, keepdims, method)


@op_giving(2)
def minmax(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> tuple[Array, Array]:
    """`min` and `max`.

    >>> nv.minmax([2.0, 1.0, 3.0])
    (array(1., dtype=float32), array(3., dtype=float32))
    """
    values = array(x)
    return min(values, axis, keepdims), max(values, axis, keepdims)


@op
def ptp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The range of the values: `max` less `min`.

    >>> nv.ptp([2.0, 1.0, 3.0])
    array(2., dtype=float32)
    """
    low, high = minmax(x, axis, keepdims)
    return high - low


@op
def average(
    x: ArrayLike, /, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean. `weights` have the shape of `x` or of its axes in `axis`. `returned` gives their sum too.

    >>> nv.average([1.0, 5.0], weights=[3.0, 1.0])
    array(2., dtype=float32)
    """
    nodes, dtype = wide_floats((x, 1 if weights is None else weights))
    values, shares = map(wrap, nodes)
    axes = as_axes(axis, values.ndim)
    if weights is not None and shares.shape != values.shape:
        if shares.shape != tuple(values.shape[a] for a in axes):
            raise InvalidValueError("", f"weights of shape {shares.shape} do not fit axes {axes} of {values.shape}")
        shares = moveaxis(shares.reshape(shares.shape + (1,) * (values.ndim - len(axes))), range(len(axes)), axes)
    shares = broadcast_to(shares, values.shape)
    scale = 1 if weights is None else wrap(leading_power(shares._read(), axes))
    shares = shares / scale
    total = sum(shares, axes, True)
    results = [sum(values * shares, axes, True) / total, total * scale]
    result, total = ((each if keepdims else each.squeeze(axes)).astype(dtype) for each in results)
    return (result, total) if returned else result


def _centred(x: ArrayLike, y: ArrayLike, rowvar: bool) -> tuple[Array, Any]:
    """A row of deviations for each variable, with halves widened, and the dtype of the result."""
    given = [part for part in (x, y) if part is not None]
    floats = promoted(given, floating=True)
    if any(part.ndim > 2 for part in floats):
        raise InvalidValueError("", f"needs vectors or matrices, not shapes {[part.shape for part in floats]}")
    rows, dtype = [], floats[0].dtype
    for part, node in zip(given, floats, strict=True):
        values = wrap(exact_node(part, node.device) if rounds_integers([part], dtype) else widen(node))
        rows.append(wrap(deviations(atleast_2d(values if rowvar else values.T)._read(), (1,))))
    return concat([row.astype(accumulator(dtype)) for row in rows]), dtype


def _covariance(rows: Array, ddof: float) -> tuple[Array, Array]:
    """That of the rows once each is divided by a scale, and those scales as a column."""
    scales = wrap(leading_power(rows._read(), (1,)))
    rows = rows / scales
    return rows @ rows.T.conj() / (rows.shape[1] - ddof if rows.shape[1] > ddof else 0), scales


@op
def cov(
    x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    """The covariance matrix of the rows of `x` and `y`, or of their columns without `rowvar`.

    >>> nv.cov([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -2.],
           [-2.,  4.]], dtype=float32)
    """
    rows, dtype = _centred(x, y, rowvar)
    matrix, scales = _covariance(rows, int(not bias) if ddof is None else as_number(ddof, "ddof"))
    return (matrix * minimum(scales, scales.T) * maximum(scales, scales.T)).squeeze().astype(dtype)


@op
def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True) -> Array:
    """Pearson's correlation coefficients, arranged as by `cov`.

    >>> nv.corrcoef([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -1.],
           [-1.,  1.]], dtype=float32)
    """
    rows, dtype = _centred(x, y, rowvar)
    matrix, _ = _covariance(rows, 1)
    spread = matrix.diagonal().real.sqrt()
    matrix = matrix / spread[:, None] / spread
    if not is_complex(dtype):  # rounding may step outside
        matrix = clip(matrix, -1, 1)
    return matrix.squeeze().astype(dtype)

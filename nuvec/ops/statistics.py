"""Reductions that skip NaN, weighted means, ranges and covariances."""

from __future__ import annotations

import math
from typing import Any

from nuvec import ops
from nuvec.arrays.arguments import Axes, as_axes
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op, op_giving
from nuvec.arrays.operands import promoted
from nuvec.base.dtypes import is_complex, is_float
from nuvec.base.errors import InvalidValueError
from nuvec.ops.creation import array
from nuvec.ops.elementwise import isnan, where
from nuvec.ops.joining import concat
from nuvec.ops.reductions import all, max, mean, min, prod, std, sum, var
from nuvec.ops.shapes import atleast_2d, broadcast_to, moveaxis
from nuvec.primitives.elementwise import widen

__all__ = [
    "average",
    "corrcoef",
    "cov",
    "minmax",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
    "ptp",
]


def _skipping_nan(reduction: Any, x: ArrayLike, *args: Any, **options: Any) -> Array:
    values = array(x)
    return reduction(values, *args, where=values == values, **options)  # type: ignore[no-any-return]


@op
def nansum(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """`sum` of the elements that are not NaN."""
    return _skipping_nan(sum, x, axis, keepdims, dtype=dtype)


@op
def nanprod(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """`prod` of the elements that are not NaN."""
    return _skipping_nan(prod, x, axis, keepdims, dtype=dtype)


@op
def nanmean(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """`mean` of the elements that are not NaN."""
    return _skipping_nan(mean, x, axis, keepdims, dtype=dtype)


@op
def nanvar(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, ddof: float = 0, *, correction: float = 0
) -> Array:
    """`var` of the elements that are not NaN."""
    return _skipping_nan(var, x, axis, keepdims, ddof, correction=correction)


@op
def nanstd(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, ddof: float = 0, *, correction: float = 0
) -> Array:
    """`std` of the elements that are not NaN."""
    return _skipping_nan(std, x, axis, keepdims, ddof, correction=correction)


@op
def nancumsum(x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None) -> Array:
    """`cumsum` with NaN counted as 0."""
    values = array(x)
    return where(isnan(values), False, values).cumsum(axis, dtype=dtype)


@op
def nancumprod(x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None) -> Array:
    """`cumprod` with NaN counted as 1."""
    values = array(x)
    return where(isnan(values), True, values).cumprod(axis, dtype=dtype)


def _extreme_number(reduction: Any, loser: float, x: Array, axis: Axes, keepdims: bool) -> Array:
    if not is_float(x.dtype):
        return reduction(x, axis, keepdims)  # type: ignore[no-any-return]
    return where(all(isnan(x), axis, keepdims), math.nan, reduction(where(isnan(x), loser, x), axis, keepdims))


@op
def nanmax(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`max` of the elements that are not NaN, or NaN if all are."""
    return _extreme_number(max, -math.inf, array(x), axis, keepdims)


@op
def nanmin(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`min` of the elements that are not NaN, or NaN if all are."""
    return _extreme_number(min, math.inf, array(x), axis, keepdims)


@op_giving(2)
def minmax(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> tuple[Array, Array]:
    """`min` and `max`."""
    values = array(x)
    return min(values, axis, keepdims), max(values, axis, keepdims)


@op
def ptp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The range of the values: `max` less `min`."""
    low, high = minmax(x, axis, keepdims)
    return high - low


@op
def average(
    x: ArrayLike, /, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean. `weights` have the shape of `x` or of its axes in `axis`. `returned` gives their sum too."""
    nodes = promoted((x, 1 if weights is None else weights), floating=True)
    values, shares = (wrap(widen(node)) for node in nodes)
    axes = as_axes(axis, values.ndim)
    if weights is not None and shares.shape != values.shape:
        if shares.shape != tuple(values.shape[a] for a in axes):
            raise InvalidValueError("", f"weights of shape {shares.shape} do not fit axes {axes} of {values.shape}")
        shares = moveaxis(shares.reshape(shares.shape + (1,) * (values.ndim - len(axes))), range(len(axes)), axes)
    total = sum(broadcast_to(shares, values.shape), axes, keepdims)
    result = (sum(values * shares, axes, keepdims) / total).astype(nodes[0].dtype)
    return (result, total.astype(result.dtype)) if returned else result


def _covariance(x: ArrayLike, y: ArrayLike, rowvar: bool, ddof: float) -> tuple[Array, Any]:
    """The matrix, with halves widened, and the dtype of the result."""
    parts = list(map(wrap, promoted([part for part in (x, y) if part is not None], floating=True)))
    if any(part.ndim > 2 for part in parts):
        raise InvalidValueError("", f"needs vectors or matrices, not shapes {[part.shape for part in parts]}")
    joined = concat([atleast_2d(part if rowvar else part.T) for part in parts])
    rows = wrap(widen(joined._read()))
    centred = rows - mean(rows, 1, keepdims=True)
    return centred @ centred.T.conj() / (rows.shape[1] - ddof if rows.shape[1] > ddof else 0), joined.dtype


@op
def cov(
    x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    """The covariance matrix of the rows of `x` and `y`, or of their columns without `rowvar`."""
    matrix, dtype = _covariance(x, y, rowvar, int(not bias) if ddof is None else ddof)
    return matrix.squeeze().astype(dtype)


@op
def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True) -> Array:
    """Pearson's correlation coefficients, arranged as by `cov`."""
    matrix, dtype = _covariance(x, y, rowvar, 1)
    spread = matrix.diagonal().real.sqrt()
    matrix = matrix / spread[:, None] / spread
    if not is_complex(dtype):  # rounding may step outside
        matrix = ops.clip(matrix, -1, 1)
    return matrix.squeeze().astype(dtype)

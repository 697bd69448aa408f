"""Reductions and running results that skip NaN."""

from __future__ import annotations

import math
from typing import Any

from nuvec._core.base.dtypes import is_float
from nuvec._frontend.arrays.arguments import Axes
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import isnan
from nuvec._frontend.ops.elementwise import where as select
from nuvec._frontend.ops.logic import logical_and
from nuvec._frontend.ops.reductions import all, max, mean, min, prod, std, sum, var

__all__ = ["nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar"]


def _skipping_nan(reduction: Any, x: ArrayLike, where: ArrayLike, *args: Any, **options: Any) -> Array:
    values = array(x)
    counted = values == values if where is None else logical_and(values == values, where)
    return reduction(values, *args, where=counted, **options)  # type: ignore[no-any-return]


@op
def nansum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`sum` of the elements that are not NaN.

    >>> nv.nansum([1.0, nv.nan, 3.0])
    array(4., dtype=float32)
    """
    return _skipping_nan(sum, x, where, axis, keepdims, dtype=dtype, initial=initial)


@op
def nanprod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`prod` of the elements that are not NaN.

    >>> nv.nanprod([2.0, nv.nan, 3.0])
    array(6., dtype=float32)
    """
    return _skipping_nan(prod, x, where, axis, keepdims, dtype=dtype, initial=initial)


@op
def nanmean(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, where: ArrayLike = None
) -> Array:
    """`mean` of the elements that are not NaN.

    >>> nv.nanmean([1.0, nv.nan, 3.0])
    array(2., dtype=float32)
    """
    return _skipping_nan(mean, x, where, axis, keepdims, dtype=dtype)


@op
def nanvar(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: float = 0,
    *,
    correction: float = 0,
    dtype: Any = None,
    where: ArrayLike = None,
) -> Array:
    """`var` of the elements that are not NaN.

    >>> nv.nanvar([1.0, nv.nan, 5.0])
    array(4., dtype=float32)
    """
    return _skipping_nan(var, x, where, axis, keepdims, ddof, correction=correction, dtype=dtype)


@op
def nanstd(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    ddof: float = 0,
    *,
    correction: float = 0,
    dtype: Any = None,
    where: ArrayLike = None,
) -> Array:
    """`std` of the elements that are not NaN.

    >>> nv.nanstd([1.0, nv.nan, 5.0])
    array(2., dtype=float32)
    """
    return _skipping_nan(std, x, where, axis, keepdims, ddof, correction=correction, dtype=dtype)


@op
def nancumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumsum` with NaN counted as 0.

    >>> nv.nancumsum([1.0, nv.nan, 3.0])
    array([1., 1., 4.], dtype=float32)
    """
    values = array(x)
    return select(isnan(values), False, values).cumsum(axis, dtype=dtype)


@op
def nancumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumprod` with NaN counted as 1.

    >>> nv.nancumprod([2.0, nv.nan, 3.0])
    array([2., 2., 6.], dtype=float32)
    """
    values = array(x)
    return select(isnan(values), True, values).cumprod(axis, dtype=dtype)


def _extreme_number(reduction: Any, loser: float, x: Array, axis: Axes, keepdims: bool) -> Array:
    if not is_float(x.dtype):
        return reduction(x, axis, keepdims)  # type: ignore[no-any-return]
    return select(all(isnan(x), axis, keepdims), math.nan, reduction(select(isnan(x), loser, x), axis, keepdims))


@op
def nanmax(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`max` of the elements that are not NaN, or NaN if all are.

    >>> nv.nanmax([1.0, nv.nan, 3.0])
    array(3., dtype=float32)
    """
    return _extreme_number(max, -math.inf, array(x), axis, keepdims)


@op
def nanmin(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`min` of the elements that are not NaN, or NaN if all are.

    >>> nv.nanmin([1.0, nv.nan, 3.0])
    array(1., dtype=float32)
    """
    return _extreme_number(min, math.inf, array(x), axis, keepdims)

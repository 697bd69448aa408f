"""Reductions and running results that skip NaN."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, cast

from nuvec._core.base.dtypes import is_float
from nuvec._frontend.arrays.arguments import Axes
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import Op, op
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import isnan
from nuvec._frontend.ops.elementwise import where as select
from nuvec._frontend.ops.logic import logical_and
from nuvec._frontend.ops.reductions import all, max, mean, min, prod, std, sum, var

__all__ = ["nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar"]

P = ParamSpec("P")


def _skipping_nan(reduction: Op[P, Array], example: str) -> Op[P, Array]:
    """The reduction, with the same parameters, of the elements that are not NaN."""

    def function(x: ArrayLike, /, *args: Any, where: ArrayLike = None, **options: Any) -> Array:
        values = array(x)
        counted = values == values if where is None else logical_and(values == values, where)
        return cast(Callable[..., Array], reduction)(values, *args, where=counted, **options)

    function.__name__ = function.__qualname__ = f"nan{reduction.__name__}"
    function.__doc__ = f"`{reduction.__name__}` of the elements that are not NaN.\n\n{example}"
    function.__signature__ = inspect.signature(reduction)  # type: ignore[attr-defined]
    return cast("Op[P, Array]", op(function))


nansum = _skipping_nan(sum, ">>> nv.nansum([1.0, nv.nan, 3.0])\narray(4., dtype=float32)")
nanprod = _skipping_nan(prod, ">>> nv.nanprod([2.0, nv.nan, 3.0])\narray(6., dtype=float32)")
nanmean = _skipping_nan(mean, ">>> nv.nanmean([1.0, nv.nan, 3.0])\narray(2., dtype=float32)")
nanvar = _skipping_nan(var, ">>> nv.nanvar([1.0, nv.nan, 5.0])\narray(4., dtype=float32)")
nanstd = _skipping_nan(std, ">>> nv.nanstd([1.0, nv.nan, 5.0])\narray(2., dtype=float32)")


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

"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec.arrays.arguments import Axes, as_axes, as_dtype
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_float, as_node, broadcast_into, stacked
from nuvec.base.checks import as_number
from nuvec.base.dtypes import bool_, extremes, int64, is_complex, is_inexact, real_dtype, uint64
from nuvec.base.errors import InvalidTypeError, InvalidValueError
from nuvec.base.layout import Shape
from nuvec.graph.node import Node
from nuvec.primitives import elementwise as ew
from nuvec.primitives.reductions import reduce
from nuvec.primitives.sources import full
from nuvec.primitives.views import broadcast, reshape

__all__ = ["all", "amax", "amin", "any", "max", "mean", "min", "prod", "std", "sum", "var"]


def _kept(reduced: Node, x: Node, axes: Shape) -> Node:
    return reshape(reduced, [1 if axis in axes else extent for axis, extent in enumerate(x.shape)])


def spread_back(reduced: Node, x: Node, axes: Shape) -> Node:
    return broadcast(_kept(reduced, x, axes), x.shape)


def reduced_result(reduced: Node, x: Node, axes: Shape, keepdims: bool) -> Array:
    if not isinstance(keepdims, (int, np.bool_)):  # NumPy has the dtype in its place
        raise InvalidTypeError("", f"keepdims must be True or False, not {keepdims!r}; give a dtype by name")
    return wrap(_kept(reduced, x, axes) if keepdims else reduced)


def _mask(where: ArrayLike, x: Node) -> Node | None:
    return None if where is None or where is True else broadcast_into(as_node(where, bool_, x.device), x.shape)


def _masked(x: Node, mask: Node | None, filler: Any = 0) -> Node:
    return x if mask is None else ew.select(mask, x, filler)


def _reduction(kind: str, x: Node, axis: Axes, keepdims: bool, where: ArrayLike, initial: ArrayLike = None) -> Array:
    axes, mask = as_axes(axis, x.ndim), _mask(where, x)
    is_extreme = kind in ("max", "min")
    if is_extreme and initial is None:
        require_elements(x, axes)
        if mask is not None:
            raise InvalidValueError("", "`where` may leave no element, so `initial` must be given too")
    if mask is not None:
        x = _masked(
            x, mask, extremes(x.dtype)[kind == "min"] if is_extreme and not is_complex(x.dtype) else kind == "prod"
        )
    reduced = reduce(kind, x, axes)
    if initial is not None:
        start = broadcast_into(as_node(initial, x.dtype, x.device), reduced.shape)
        reduced = reduce(kind, stacked([start, reduced], 0), [0]) if _count(x, axes) else start
    return reduced_result(reduced, x, axes, keepdims)


def _count(x: Node, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def require_elements(x: Node, axes: Shape) -> None:
    if 0 in x.shape and _count(x, axes) == 0:
        raise InvalidValueError("", f"shape {x.shape} has no elements along axes {axes}, so there is no result")


def _widened(x: ArrayLike, dtype: Any) -> Node:
    if dtype is not None:
        return as_node(x, as_dtype(dtype))
    node = as_node(x)
    return node if is_inexact(node.dtype) else ew.cast(node, uint64 if node.dtype.kind == "u" else int64)


@op
def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The sum of `initial` and the elements that `where` picks. Without `dtype`, integers add up in 64 bits.

    >>> nv.sum([[1.0, 2.0], [3.0, 4.0]], axis=0)
    array([4., 6.], dtype=float32)
    >>> nv.sum([1.0, 2.0, 3.0], where=[True, False, True])
    array(4., dtype=float32)
    """
    return _reduction("sum", _widened(x, dtype), axis, keepdims, where, initial)


@op
def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The product. The options are those of `sum`.

    >>> nv.prod([2.0, 3.0])
    array(6., dtype=float32)
    """
    return _reduction("prod", _widened(x, dtype), axis, keepdims, where, initial)


@op
def max(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, initial: ArrayLike = None, where: ArrayLike = None
) -> Array:
    """The largest element, or NaN if there is one. Ties share the gradient.

    >>> nv.max([[1.0, 4.0], [3.0, 2.0]], axis=1)
    array([4., 3.], dtype=float32)
    """
    return _reduction("max", as_node(x), axis, keepdims, where, initial)


@op
def min(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, initial: ArrayLike = None, where: ArrayLike = None
) -> Array:
    """The smallest element, or NaN if there is one. Ties share the gradient.

    >>> nv.min([[1.0, 4.0], [3.0, 2.0]], axis=1)
    array([1., 2.], dtype=float32)
    """
    return _reduction("min", as_node(x), axis, keepdims, where, initial)


@op
def all(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, where: ArrayLike = None) -> Array:
    """Whether every element is nonzero.

    >>> nv.all([1, 0])
    array(False, dtype=bool)
    """
    return _reduction("prod", as_node(x, bool_), axis, keepdims, where)


@op
def any(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, where: ArrayLike = None) -> Array:
    """Whether some element is nonzero.

    >>> nv.any([1, 0])
    array(True, dtype=bool)
    """
    return _reduction("sum", as_node(x, bool_), axis, keepdims, where)


def _mean(x: Node, axes: Shape, mask: Node | None, correction: float = 0) -> Node:
    total = reduce("sum", _masked(x, mask), axes)
    if mask is None:
        count = full(total.type.with_dtype(real_dtype(x.dtype)), builtins.max(_count(x, axes) - correction, 0))
    else:
        count = ew.cast(reduce("sum", ew.cast(mask, int64), axes), real_dtype(x.dtype))
        count = ew.maximum(ew.subtract(count, correction), 0) if correction else count
    if is_complex(x.dtype):  # a complex quotient would spread a NaN or an infinity to the other part
        return ew.make_complex(ew.divide(ew.real(total), count), ew.divide(ew.imag(total), count))
    return ew.divide(total, count)


@op
def mean(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, where: ArrayLike = None
) -> Array:
    """The mean. Integers give the default float.

    >>> nv.mean([1, 2])
    array(1.5, dtype=float32)
    """
    node = as_float(x if dtype is None else wrap(as_node(x, as_dtype(dtype))))
    axes = as_axes(axis, node.ndim)
    return reduced_result(ew.cast(_mean(ew.widen(node), axes, _mask(where, node)), node.dtype), node, axes, keepdims)


def _dispersion(
    finish: Callable[[Node], Node], x: ArrayLike, axis: Axes, keepdims: bool, ddof: float, dtype: Any, where: ArrayLike
) -> Array:
    node = as_float(x if dtype is None else wrap(as_node(x, as_dtype(dtype))))
    axes, mask, wide = as_axes(axis, node.ndim), _mask(where, node), ew.widen(node)
    deviation = ew.subtract(wide, spread_back(_mean(wide, axes, mask), node, axes))
    variance = _mean(ew.real(ew.multiply(deviation, ew.conj(deviation))), axes, mask, ddof)
    return reduced_result(ew.cast(finish(variance), real_dtype(node.dtype)), node, axes, keepdims)


def _either(ddof: float, correction: float) -> float:
    ddof, correction = as_number(ddof, "ddof"), as_number(correction, "correction")
    if ddof and correction:
        raise InvalidValueError("", "give ddof or correction, not both")
    return ddof + correction


@op
def var(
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
    """The variance: squared deviations over their count less `ddof`, or `correction`.

    >>> nv.var([1.0, 3.0], ddof=1)
    array(2., dtype=float32)
    """
    return _dispersion(lambda variance: variance, x, axis, keepdims, _either(ddof, correction), dtype, where)


@op
def std(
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
    """The standard deviation: the square root of `var`.

    >>> nv.std([1.0, 3.0])
    array(1., dtype=float32)
    """
    return _dispersion(ew.sqrt, x, axis, keepdims, _either(ddof, correction), dtype, where)


# Other libraries' spellings.
amax, amin = max, min

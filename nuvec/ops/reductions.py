"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

import builtins
import math
from numbers import Real
from typing import Any

from nuvec.arrays.arguments import Axes, as_axes, as_axis, as_dtype
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_float, as_node
from nuvec.base.dtypes import bool_, int64, is_float, uint64
from nuvec.base.errors import InvalidTypeError, InvalidValueError
from nuvec.graph.node import Node
from nuvec.primitives import elementwise as ew
from nuvec.primitives.indexing import positions_along
from nuvec.primitives.reductions import reduce
from nuvec.primitives.views import broadcast, reshape, stop_gradient

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "softmax",
    "std",
    "sum",
    "var",
]


def _kept(reduced: Node, x: Node, axes: tuple[int, ...]) -> Node:
    return reshape(reduced, [1 if axis in axes else extent for axis, extent in enumerate(x.shape)])


def _spread(reduced: Node, x: Node, axes: tuple[int, ...]) -> Node:
    return broadcast(_kept(reduced, x, axes), x.shape)


def _result(reduced: Node, x: Node, axes: tuple[int, ...], keepdims: bool) -> Array:
    return wrap(_kept(reduced, x, axes) if keepdims else reduced)


def _reduction(kind: str, x: Node, axis: Axes, keepdims: bool) -> Array:
    axes = as_axes(axis, x.ndim)
    if kind in ("max", "min"):
        _require_elements(x, axes)
    return _result(reduce(kind, x, axes), x, axes, keepdims)


def _count(x: Node, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _require_elements(x: Node, axes: tuple[int, ...]) -> None:
    if _count(x, axes) == 0:
        raise InvalidValueError("", f"shape {x.shape} has no elements along axes {axes}, so there is no result")


def _widened(x: ArrayLike, dtype: Any) -> Node:
    if dtype is not None:
        return as_node(x, as_dtype(dtype))
    node = as_node(x)
    return node if is_float(node.dtype) else ew.cast(node, uint64 if node.dtype.kind == "u" else int64)


@op
def sum(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """The sum. Bool and integers add up in 64 bits unless `dtype` is given."""
    return _reduction("sum", _widened(x, dtype), axis, keepdims)


@op
def prod(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """The product. Bool and integers multiply in 64 bits unless `dtype` is given."""
    return _reduction("prod", _widened(x, dtype), axis, keepdims)


@op
def max(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _reduction("max", as_node(x), axis, keepdims)


@op
def min(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _reduction("min", as_node(x), axis, keepdims)


@op
def all(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return _reduction("prod", as_node(x, bool_), axis, keepdims)


@op
def any(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduction("sum", as_node(x, bool_), axis, keepdims)


def _mean(x: Node, axes: tuple[int, ...]) -> Node:
    return ew.divide(reduce("sum", x, axes), _count(x, axes))


@op
def mean(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None) -> Array:
    """The mean. Integers give the default float."""
    node = as_float(x if dtype is None else wrap(as_node(x, as_dtype(dtype))))
    axes = as_axes(axis, node.ndim)
    return _result(_mean(node, axes), node, axes, keepdims)


@op
def var(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, ddof: float = 0, *, correction: float = 0) -> Array:
    """The variance: squared deviations over their count less `ddof`, which `correction` also spells."""
    if not builtins.all(isinstance(number, Real) for number in (ddof, correction)):
        raise InvalidTypeError("", f"ddof and correction must be numbers, not {ddof!r} and {correction!r}")
    if ddof and correction:
        raise InvalidValueError("", "give ddof or correction, not both")
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    deviation = ew.subtract(node, _spread(_mean(node, axes), node, axes))
    squares = reduce("sum", ew.multiply(deviation, deviation), axes)
    return _result(ew.divide(squares, builtins.max(_count(node, axes) - ddof - correction, 0)), node, axes, keepdims)


@op
def std(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, ddof: float = 0, *, correction: float = 0) -> Array:
    """The standard deviation: the square root of `var`."""
    return wrap(ew.sqrt(var(x, axis, keepdims, ddof, correction=correction)._read()))


def _first_extreme(kind: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    source = as_node(x)
    node, along = (reshape(source, [source.type.size]), 0) if axis is None else (source, as_axis(axis, source.ndim))
    _require_elements(node, (along,))
    is_extreme = ew.equal(node, _spread(reduce(kind, node, [along]), node, (along,)))
    if is_float(node.dtype):
        is_extreme = ew.bitwise_or(is_extreme, ew.not_equal(node, node))
    places = ew.select(is_extreme, positions_along(along, node.shape, node.device), node.shape[along])
    return _result(reduce("min", places, [along]), source, as_axes(axis, source.ndim), keepdims)


@op
def argmax(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first largest element, or of the first NaN."""
    return _first_extreme("max", x, axis, keepdims)


@op
def argmin(x: ArrayLike, /, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the first smallest element, or of the first NaN."""
    return _first_extreme("min", x, axis, keepdims)


def _shifted(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """`x` less its maximum, so that `exp` cannot overflow, and that maximum. An infinite one is left in."""
    largest = reduce("max", stop_gradient(x), axes)
    shift = ew.select(ew.less(ew.absolute(largest), math.inf), largest, 0)
    return ew.subtract(x, _spread(shift, x, axes)), shift


@op
def logsumexp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` without overflow. Elements may be `-inf`."""
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    shifted, shift = _shifted(node, axes)
    return _result(ew.add(ew.log(reduce("sum", ew.exp(shifted), axes)), shift), node, axes, keepdims)


@op
def softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """`exp(x)` scaled to add up to 1, over the last axis by default. Elements may be `-inf`."""
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    weights = ew.exp(_shifted(node, axes)[0])
    return wrap(ew.divide(weights, _spread(reduce("sum", weights, axes), node, axes)))


@op
def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    shifted, _ = _shifted(node, axes)
    return wrap(ew.subtract(shifted, _spread(ew.log(reduce("sum", ew.exp(shifted), axes)), node, axes)))

"""Reductions, and softmax. `axis` is one axis, several, or None for all."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec._core.base.checks import as_number
from nuvec._core.base.dtypes import (
    DType,
    accumulator,
    bool_,
    canonical,
    extremes,
    float64,
    float_info,
    int64,
    is_complex,
    is_inexact,
    is_integer,
    promote,
    real_dtype,
    to_bits,
    uint64,
)
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import nudged
from nuvec._core.primitives.views import broadcast, broadcast_into, reshape, stop_gradient
from nuvec._frontend.arrays.arguments import Axes, as_axes, as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node, stacked
from nuvec._frontend.ops.promotion import exact_node, on_each_part, rounds_integers, wide_floats

__all__ = [
    "all", "amax", "amin", "any", "log_softmax", "logsumexp", "max", "mean", "min", "prod", "softmax", "std", "sum",
    "var",
]  # fmt: skip


def kept_shape(x: Node, axes: Shape) -> list[int]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


def leading_power(x: Node, axes: Shape) -> Node:
    """The largest magnitude along `axes`, rounded down to a normal power of two. The axes are kept, with size 1."""
    x, shape = stop_gradient(x), kept_shape(x, axes)
    sizes = ew.maximum(ew.absolute(ew.real(x)), ew.absolute(ew.imag(x))) if is_complex(x.dtype) else ew.absolute(x)
    if not sizes.type.size:
        return full(sizes.type.with_shape(shape), 1)
    largest = reshape(reduce("max", sizes, axes), shape)
    bits = ew.bitcast(largest, canonical(f"i{sizes.dtype.itemsize}"))
    exponent = ew.bitwise_and(bits, to_bits(math.inf, sizes.dtype))
    power = ew.maximum(ew.bitcast(exponent, sizes.dtype), float(float_info(sizes.dtype).tiny))
    return ew.select(ew.bitwise_and(ew.less(0, largest), ew.less(largest, math.inf)), power, 1)


# Scaled by a power of two in this range, any float64's deviations have squares, and slopes, that a float64 holds.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-600, 2.0**540


def _spread_back(reduced: Node, x: Node, axes: Shape) -> Node:
    return broadcast(reshape(reduced, kept_shape(x, axes)), x.shape)


def reduced_result(reduced: Node, x: Node, axes: Shape, keepdims: bool) -> Array:
    if not isinstance(keepdims, (int, np.bool_)):  # NumPy takes the dtype in this position
        raise InvalidTypeError("", f"keepdims must be True or False, not {keepdims!r}; give a dtype by name")
    return wrap(reshape(reduced, kept_shape(x, axes)) if keepdims else reduced)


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


def _samples(x: ArrayLike, dtype: Any) -> tuple[Node, DType]:
    """Widened floats, or long integers that are not rounded yet, and the dtype of their mean."""
    if dtype is not None and not is_inexact(as_dtype(dtype)):
        x, dtype = wrap(as_node(x, as_dtype(dtype))), None
    floats = as_float(x) if dtype is None else as_node(x, as_dtype(dtype))
    if rounds_integers([x], floats.dtype):
        return exact_node(x, floats.device), floats.dtype
    return ew.widen(floats), floats.dtype


@op
def mean(
    x: ArrayLike, /, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, where: ArrayLike = None
) -> Array:
    """The mean. Integers give the default float.

    >>> nv.mean([1, 2])
    array(1.5, dtype=float32)
    """
    node, result = _samples(x, dtype)
    axes, wide = as_axes(axis, node.ndim), ew.cast(node, float64) if is_integer(node.dtype) else node
    return reduced_result(ew.cast(_mean(wide, axes, _mask(where, node)), result), node, axes, keepdims)


def deviations(x: Node, axes: Shape, mask: Node | None = None) -> Node:
    """`x` less its mean. Integers give float64, and lose their common part first, which is exact."""
    if is_integer(x.dtype):
        if x.dtype.itemsize == 8 and x.type.size:
            lowest = reduce("min", _masked(x, mask, extremes(x.dtype)[1]), axes)
            x = ew.cast(ew.subtract(x, _spread_back(lowest, x, axes)), uint64)
        x = ew.cast(x, float64)
    return _masked(ew.subtract(x, _spread_back(_mean(x, axes, mask), x, axes)), mask)


def _mean_square(x: Node, axes: Shape, mask: Node | None, ddof: float) -> Node:
    return _mean(ew.real(ew.multiply(x, ew.conj(x))), axes, mask, ddof)


def _variance(x: Node, axes: Shape, mask: Node | None, ddof: float) -> Node:
    """A sum of squares can overflow although their mean fits. A second sum, scaled down, then gives the value."""
    apart, scale = deviations(x, axes, mask), 2.0 ** (_count(x, axes).bit_length() // 2 + 1)
    plain = _mean_square(apart, axes, mask, ddof)
    shrunk = _mean_square(on_each_part(lambda part: ew.multiply(part, 1 / scale), apart), axes, mask, ddof)
    return nudged(plain, ew.select(ew.equal(plain, math.inf), ew.multiply(shrunk, scale * scale), plain))


def _standard_deviation(x: Node, axes: Shape, mask: Node | None, ddof: float) -> Node:
    def plainly(x: Node) -> Node:
        variance = _mean_square(deviations(x, axes, mask), axes, mask, ddof)
        return ew.select(ew.equal(variance, 0), 0, ew.sqrt(variance))  # the slope at 0 is 0, like that of `abs`

    if real_dtype(x.dtype) is not float64:  # float64 holds the squares of every narrower type
        return plainly(x if is_integer(x.dtype) else ew.cast(x, promote(x.dtype, float64)))
    scale = ew.minimum(ew.maximum(leading_power(_masked(x, mask), axes), _SMALLEST_SCALE), _LARGEST_SCALE)
    inverse = broadcast(ew.divide(1, scale), x.shape)
    root = plainly(on_each_part(lambda part: ew.multiply(part, inverse), x))
    return ew.multiply(root, reshape(scale, root.shape))


def _dispersion(
    measure: Callable[..., Node], x: ArrayLike, axis: Axes, keepdims: bool, ddof: float, dtype: Any, where: ArrayLike
) -> Array:
    node, result = _samples(x, dtype)
    axes = as_axes(axis, node.ndim)
    spread = measure(node, axes, _mask(where, node), ddof)
    return reduced_result(ew.cast(spread, real_dtype(result)), node, axes, keepdims)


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
    return _dispersion(_variance, x, axis, keepdims, _either(ddof, correction), dtype, where)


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
    return _dispersion(_standard_deviation, x, axis, keepdims, _either(ddof, correction), dtype, where)


def _shifted(x: Node, axes: Shape, result: DType) -> tuple[Node, Node]:
    """`x` less its maximum, so that `exp` cannot overflow, and that maximum. An infinite one is left in.

    Long integers need their float64 only until then, since a difference that float32 rounds has no weight.
    """
    largest = reduce("max", stop_gradient(x), axes)
    shift = ew.select(ew.less(ew.absolute(largest), math.inf), largest, 0)
    return ew.cast(ew.subtract(x, _spread_back(shift, x, axes)), accumulator(result)), shift


def _log_total(shifted: Node, axes: Shape) -> Node:
    """`log(sum(exp(shifted)))`. The 1 of each maximum is kept apart, or it would round away the small terms."""
    ones = ew.cast(ew.equal(shifted, 0), shifted.dtype)
    rest = reduce("sum", ew.subtract(ew.exp(shifted), ones), axes)
    excess = ew.add(rest, ew.subtract(reduce("sum", ones, axes), 1))
    return ew.select(ew.equal(excess, -1), -math.inf, ew.log1p(excess))


@op
def logsumexp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` without overflow. Elements may be `-inf`.

    >>> nv.logsumexp([1000.0, -nv.inf])
    array(1000., dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    axes = as_axes(axis, node.ndim)
    shifted, shift = _shifted(node, axes, dtype)
    result = ew.add(ew.cast(_log_total(shifted, axes), shift.dtype), shift)
    return reduced_result(ew.cast(result, dtype), node, axes, keepdims)


@op
def softmax(x: ArrayLike, /, axis: Axes = -1, *, precise: bool = True) -> Array:
    """`exp(x)` scaled to add up to 1, over the last axis by default. Elements may be `-inf`. It is always `precise`.

    >>> nv.softmax([0.0, 0.0, -nv.inf])
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    axes = as_axes(axis, node.ndim)
    weights = ew.exp(_shifted(node, axes, dtype)[0])
    return wrap(ew.cast(ew.divide(weights, _spread_back(reduce("sum", weights, axes), node, axes)), dtype))


@op
def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without its underflow.

    >>> nv.log_softmax([0.0, -1000.0])
    array([    0., -1000.], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    axes = as_axes(axis, node.ndim)
    shifted, _ = _shifted(node, axes, dtype)
    return wrap(ew.cast(ew.subtract(shifted, _spread_back(_log_total(shifted, axes), node, axes)), dtype))


# Other libraries' spellings.
amax, amin = max, min

"""Sums of exponentials, kept from overflowing."""

from __future__ import annotations

import math

from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend.arrays.arguments import Axes, as_axes
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.ops.mixed import wide_floats
from nuvec._frontend.ops.reductions import reduced_result, spread_back

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _shifted(x: Node, axes: Shape) -> tuple[Node, Node]:
    """`x` less its maximum, so that `exp` cannot overflow, and that maximum. An infinite one is left in."""
    largest = reduce("max", stop_gradient(x), axes)
    shift = ew.select(ew.less(ew.absolute(largest), math.inf), largest, 0)
    return ew.subtract(x, spread_back(shift, x, axes)), shift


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
    shifted, shift = _shifted(node, axes)
    result = ew.add(_log_total(shifted, axes), shift)
    return reduced_result(ew.cast(result, dtype), node, axes, keepdims)


@op
def softmax(x: ArrayLike, /, axis: Axes = -1, *, precise: bool = True) -> Array:
    """`exp(x)` scaled to add up to 1, over the last axis by default. Elements may be `-inf`. It is always `precise`.

    >>> nv.softmax([0.0, 0.0, -nv.inf])
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    axes = as_axes(axis, node.ndim)
    weights = ew.exp(_shifted(node, axes)[0])
    return wrap(ew.cast(ew.divide(weights, spread_back(reduce("sum", weights, axes), node, axes)), dtype))


@op
def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without its underflow.

    >>> nv.log_softmax([0.0, -1000.0])
    array([    0., -1000.], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    axes = as_axes(axis, node.ndim)
    shifted, _ = _shifted(node, axes)
    return wrap(ew.cast(ew.subtract(shifted, spread_back(_log_total(shifted, axes), node, axes)), dtype))

"""Sums of exponentials, kept from overflowing."""

from __future__ import annotations

import math

from nuvec.arrays.arguments import Axes, as_axes
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_float
from nuvec.base.layout import Shape
from nuvec.graph.node import Node
from nuvec.ops.reductions import reduced_result, spread_back
from nuvec.primitives import elementwise as ew
from nuvec.primitives.reductions import reduce
from nuvec.primitives.views import stop_gradient

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _shifted(x: Node, axes: Shape) -> tuple[Node, Node]:
    """`x` less its maximum, so that `exp` cannot overflow, and that maximum. An infinite one is left in."""
    largest = ew.widen(reduce("max", stop_gradient(x), axes))
    shift = ew.select(ew.less(ew.absolute(largest), math.inf), largest, 0)
    return ew.subtract(ew.widen(x), spread_back(shift, x, axes)), shift


@op
def logsumexp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` without overflow. Elements may be `-inf`.

    >>> nv.logsumexp([1000.0, -nv.inf])
    array(1000., dtype=float32)
    """
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    shifted, shift = _shifted(node, axes)
    result = ew.add(ew.log(reduce("sum", ew.exp(shifted), axes)), shift)
    return reduced_result(ew.cast(result, node.dtype), node, axes, keepdims)


@op
def softmax(x: ArrayLike, /, axis: Axes = -1, *, precise: bool = True) -> Array:
    """`exp(x)` scaled to add up to 1, over the last axis by default. Elements may be `-inf`. It is always `precise`.

    >>> nv.softmax([0.0, 0.0, -nv.inf])
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    weights = ew.exp(_shifted(node, axes)[0])
    return wrap(ew.cast(ew.divide(weights, spread_back(reduce("sum", weights, axes), node, axes)), node.dtype))


@op
def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without its underflow.

    >>> nv.log_softmax([0.0, -1000.0])
    array([    0., -1000.], dtype=float32)
    """
    node = as_float(x)
    axes = as_axes(axis, node.ndim)
    shifted, _ = _shifted(node, axes)
    total = ew.log(reduce("sum", ew.exp(shifted), axes))
    return wrap(ew.cast(ew.subtract(shifted, spread_back(total, node, axes)), node.dtype))

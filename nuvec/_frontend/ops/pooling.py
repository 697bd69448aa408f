"""Pooling over the spatial axes of (batch, *pixels, channels)."""

from __future__ import annotations

from math import prod

from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import pooling, views
from nuvec._core.primitives.convolution import Role, convolution
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.windows import Slides
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.pointwise import real_only
from nuvec._frontend.ops.sliding import Padding, Sizes, padding_pairs, per_axis, require_images, slides_over

__all__ = ["avg_pool", "max_pool"]


def _slides(x: Node, kernel_size: Sizes, stride: Sizes | None, padding: Padding) -> Slides:
    rank, pixels = max(x.ndim - 2, 1), x.shape[1:-1]
    require_images(x, rank)
    real_only(x)
    taps = per_axis(kernel_size, rank, "kernel_size")
    strides = taps if stride is None else per_axis(stride, rank, "stride")
    return slides_over(pixels, taps, strides, (1,) * rank, padding_pairs(padding, pixels, taps, strides))


@op
def max_pool(x: ArrayLike, /, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0) -> Array:
    """The largest value in each window over (batch, *pixels, channels). `stride` defaults to `kernel_size`.

    >>> nv.max_pool(nv.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), 2).ravel()
    array([3., 2.], dtype=float32)
    """
    node = as_node(x)
    return wrap(pooling.max_pool(node, _slides(node, kernel_size, stride, padding)))


@op
def avg_pool(x: ArrayLike, /, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0) -> Array:
    """The mean of each window over (batch, *pixels, channels). Padding counts, as zeros.

    >>> nv.avg_pool(nv.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), 2).ravel()
    array([2., 1.], dtype=float32)
    """
    node = as_float(x)
    slides, wide = _slides(node, kernel_size, stride, padding), ew.widen(node)
    taps = [slide.taps for slide in slides]
    ones = full(wide.type.with_shape((*taps, 1, node.shape[-1], 1)), 1)
    sums = convolution(Role.FEATURES, views.expand(wide, node.ndim), ones, slides)
    return wrap(ew.cast(ew.divide(views.reshape(sums, sums.shape[:-1]), prod(taps)), node.dtype))

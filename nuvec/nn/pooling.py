"""Pooling layers. The stride defaults to the kernel's size."""

from __future__ import annotations

from typing import ClassVar

from nuvec._core.base.layout import Shape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.sliding import Padding, Pairs, Sizes, as_padding, per_axis, require_images
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.module import Module


@define
class _Pool(Module):
    _rank: ClassVar[int]
    _averages: ClassVar[bool]

    kernel_size: Shape = field(skip=True)
    stride: Shape = field(skip=True)
    padding: Pairs | str = field(skip=True)

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding | None = 0) -> None:
        with errors_of(type(self).__name__):
            self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
            self.stride = self.kernel_size if stride is None else per_axis(stride, self._rank, "stride")
            self.padding = as_padding(0 if padding is None else padding, self._rank)

    def __call__(self, x: ArrayLike) -> Array:
        @named_op(type(self).__name__)
        def run() -> Array:
            node, pool = as_node(x), ops.avg_pool if self._averages else ops.max_pool
            require_images(node, self._rank)
            return pool(wrap(node), self.kernel_size, self.stride, self.padding)

        return run()


@define(init=False)
class MaxPool1d(_Pool):
    """`nv.max_pool` of (batch, length, channels).

    >>> nn.MaxPool1d(2)(nv.ones((1, 8, 3))).shape
    (1, 4, 3)
    """

    _rank, _averages = 1, False


@define(init=False)
class MaxPool2d(_Pool):
    """`nv.max_pool` of (batch, height, width, channels).

    >>> nn.MaxPool2d(3, stride=2, padding=1)(nv.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 3)
    """

    _rank, _averages = 2, False


@define(init=False)
class MaxPool3d(_Pool):
    """`nv.max_pool` of (batch, depth, height, width, channels).

    >>> nn.MaxPool3d(2)(nv.ones((1, 8, 8, 8, 3))).shape
    (1, 4, 4, 4, 3)
    """

    _rank, _averages = 3, False


@define(init=False)
class AvgPool1d(_Pool):
    """`nv.avg_pool` of (batch, length, channels).

    >>> nn.AvgPool1d(2)(nv.ones((1, 8, 3))).shape
    (1, 4, 3)
    """

    _rank, _averages = 1, True


@define(init=False)
class AvgPool2d(_Pool):
    """`nv.avg_pool` of (batch, height, width, channels).

    >>> nn.AvgPool2d(2)(nv.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 3)
    """

    _rank, _averages = 2, True


@define(init=False)
class AvgPool3d(_Pool):
    """`nv.avg_pool` of (batch, depth, height, width, channels).

    >>> nn.AvgPool3d(2)(nv.ones((1, 8, 8, 8, 3))).shape
    (1, 4, 4, 4, 3)
    """

    _rank, _averages = 3, True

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

    kernel_size: Shape = field(skip=True)
    stride: Shape = field(skip=True)
    padding: Pairs | str = field(skip=True)
    ceil_mode: bool = field(skip=True, default=False, kw_only=True)

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding | None = 0, *, ceil_mode: bool = False
    ) -> None:
        with errors_of(type(self).__name__):
            self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
            self.stride = self.kernel_size if stride is None else per_axis(stride, self._rank, "stride")
            self.padding = as_padding(0 if padding is None else padding, self._rank)
        self.ceil_mode = bool(ceil_mode)

    def __call__(self, x: ArrayLike) -> Array:
        @named_op(type(self).__name__)
        def run() -> Array:
            node = as_node(x)
            require_images(node, self._rank)
            return self._pooled(wrap(node))

        return run()

    def _pooled(self, x: Array) -> Array:
        return ops.max_pool(x, self.kernel_size, self.stride, self.padding, ceil_mode=self.ceil_mode)


@define
class _AvgPool(_Pool):
    count_include_pad: bool = field(skip=True, default=True, kw_only=True)

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding | None = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.count_include_pad = bool(count_include_pad)

    def _pooled(self, x: Array) -> Array:
        window = self.kernel_size, self.stride, self.padding
        return ops.avg_pool(x, *window, ceil_mode=self.ceil_mode, count_include_pad=self.count_include_pad)


@define(init=False)
class MaxPool1d(_Pool):
    """`nv.max_pool` of (batch, length, channels).

    >>> nn.MaxPool1d(2)(nv.ones((1, 8, 3))).shape
    (1, 4, 3)
    """

    _rank = 1


@define(init=False)
class MaxPool2d(_Pool):
    """`nv.max_pool` of (batch, height, width, channels).

    >>> nn.MaxPool2d(3, stride=2, padding=1)(nv.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 3)
    """

    _rank = 2


@define(init=False)
class MaxPool3d(_Pool):
    """`nv.max_pool` of (batch, depth, height, width, channels).

    >>> nn.MaxPool3d(2)(nv.ones((1, 8, 8, 8, 3))).shape
    (1, 4, 4, 4, 3)
    """

    _rank = 3


@define(init=False)
class AvgPool1d(_AvgPool):
    """`nv.avg_pool` of (batch, length, channels).

    >>> nn.AvgPool1d(2)(nv.ones((1, 8, 3))).shape
    (1, 4, 3)
    """

    _rank = 1


@define(init=False)
class AvgPool2d(_AvgPool):
    """`nv.avg_pool` of (batch, height, width, channels).

    >>> nn.AvgPool2d(2)(nv.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 3)
    """

    _rank = 2


@define(init=False)
class AvgPool3d(_AvgPool):
    """`nv.avg_pool` of (batch, depth, height, width, channels).

    >>> nn.AvgPool3d(2)(nv.ones((1, 8, 8, 8, 3))).shape
    (1, 4, 4, 4, 3)
    """

    _rank = 3

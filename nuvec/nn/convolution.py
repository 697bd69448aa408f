"""Convolution layers. Inputs are (batch, *pixels, channels) and weights are (out, *kernel_size, in / groups)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.ops.sliding import Padding, Pairs, Sizes, as_padding, as_padding_mode, per_axis
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import float_dtype, layer_input, positive_size, require_unstacked
from nuvec.nn.init import fan_in_param
from nuvec.nn.module import Module


@define
class _Filters(Module):
    """Weight and bias start uniform within 1/sqrt of the size of one filter."""

    _rank: ClassVar[int]

    weight: Param
    bias: Param | None
    stride: Shape = field(skip=True)
    padding: Pairs | str = field(skip=True)
    dilation: Shape = field(skip=True)
    groups: int = field(skip=True)

    def _set_window(self, stride: Sizes, padding: Padding, dilation: Sizes, groups: int) -> None:
        self.stride, self.dilation = per_axis(stride, self._rank, "stride"), per_axis(dilation, self._rank, "dilation")
        self.padding, self.groups = as_padding(padding, self._rank), positive_size(groups, "groups")

    def _draw(self, in_channels: int, out_channels: int, kernel_size: Sizes, bias: bool, dtype: Any) -> None:
        inputs, outputs = positive_size(in_channels, "in_channels"), positive_size(out_channels, "out_channels")
        if inputs % self.groups or outputs % self.groups:
            raise InvalidValueError("", f"groups={self.groups} must divide both {inputs} and {outputs} channels")
        shape = (outputs, *per_axis(kernel_size, self._rank, "kernel_size"), inputs // self.groups)
        dtype = float_dtype(dtype)
        self.weight = fan_in_param(shape, math.prod(shape[1:]), dtype)
        self.bias = fan_in_param(shape[:1], math.prod(shape[1:]), dtype) if bias else None

    def _filtered(self, x: Array) -> Array:
        raise NotImplementedError

    def __call__(self, x: ArrayLike) -> Array:
        @named_op(type(self).__name__)
        def run() -> Array:
            require_unstacked(self.weight, self._rank + 2)
            y = self._filtered(layer_input(x, self.weight))
            return y if self.bias is None else y + self.bias

        return run()


@define
class _Conv(_Filters):
    padding_mode: str = field(skip=True)
    padding_value: float = field(skip=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        padding_value: float = 0,
        *,
        dtype: Any = None,
    ) -> None:
        with errors_of(type(self).__name__):
            as_padding_mode(padding_mode, padding_value)
            self.padding_mode, self.padding_value = padding_mode, padding_value
            self._set_window(stride, padding, dilation, groups)
            self._draw(in_channels, out_channels, kernel_size, bias, dtype)

    def _filtered(self, x: Array) -> Array:
        conv = (ops.conv1d, ops.conv2d, ops.conv3d)[self._rank - 1]
        window = (self.stride, self.padding, self.dilation, self.groups)
        return conv(x, self.weight, *window, padding_mode=self.padding_mode, padding_value=self.padding_value)


@define
class _ConvTranspose(_Filters):
    output_padding: Shape = field(skip=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        output_padding: Sizes = 0,
        bias: bool = True,
        *,
        groups: int = 1,
        dtype: Any = None,
    ) -> None:
        with errors_of(type(self).__name__):
            self.output_padding = per_axis(output_padding, self._rank, "output_padding", 0)
            self._set_window(stride, padding, dilation, groups)
            self._draw(in_channels, out_channels, kernel_size, bias, dtype)

    def _filtered(self, x: Array) -> Array:
        conv = (ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)[self._rank - 1]
        return conv(x, self.weight, self.stride, self.padding, self.dilation, self.output_padding, self.groups)


@define(init=False)
class Conv1d(_Conv):
    """`nv.conv1d` of (batch, length, in_channels), plus a bias.

    >>> nn.Conv1d(3, 16, kernel_size=3)(nv.ones((8, 10, 3))).shape
    (8, 8, 16)
    """

    _rank = 1


@define(init=False)
class Conv2d(_Conv):
    """`nv.conv2d` of (batch, height, width, in_channels), plus a bias.

    >>> nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)(nv.ones((8, 32, 32, 3))).shape
    (8, 16, 16, 16)
    """

    _rank = 2


@define(init=False)
class Conv3d(_Conv):
    """`nv.conv3d` of (batch, depth, height, width, in_channels), plus a bias.

    >>> nn.Conv3d(3, 16, kernel_size=2).weight.shape
    (16, 2, 2, 2, 3)
    """

    _rank = 3


@define(init=False)
class ConvTranspose1d(_ConvTranspose):
    """`nv.conv_transpose1d` of (batch, length, in_channels), plus a bias.

    >>> nn.ConvTranspose1d(3, 5, kernel_size=2, stride=2)(nv.ones((1, 4, 3))).shape
    (1, 8, 5)
    """

    _rank = 1


@define(init=False)
class ConvTranspose2d(_ConvTranspose):
    """`nv.conv_transpose2d` of (batch, height, width, in_channels), plus a bias.

    >>> nn.ConvTranspose2d(3, 5, kernel_size=2, stride=2)(nv.ones((1, 4, 4, 3))).shape
    (1, 8, 8, 5)
    """

    _rank = 2


@define(init=False)
class ConvTranspose3d(_ConvTranspose):
    """`nv.conv_transpose3d` of (batch, depth, height, width, in_channels), plus a bias.

    >>> nn.ConvTranspose3d(3, 5, kernel_size=2).weight.shape
    (5, 2, 2, 2, 3)
    """

    _rank = 3

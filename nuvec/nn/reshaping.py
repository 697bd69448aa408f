"""Layers that only move elements."""

from __future__ import annotations

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import positive_size
from nuvec.nn.module import Module


@define
class Flatten(Module):
    """Joins the axes from `start_axis` to `end_axis`. An image's channels come last, where PyTorch has them first.

    >>> nn.Flatten()(nv.ones((2, 4, 4, 3))).shape
    (2, 48)
    """

    start_axis: int = field(skip=True)
    end_axis: int = field(skip=True)

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        with errors_of("Flatten"):
            self.start_axis, self.end_axis = as_int(start_axis, "start_axis"), as_int(end_axis, "end_axis")

    @named_op("Flatten")
    def __call__(self, x: ArrayLike) -> Array:
        return ops.flatten(x, self.start_axis, self.end_axis)


def _images(x: ArrayLike) -> Array:
    images = ops.asarray(x)
    if images.ndim < 3:
        raise InvalidValueError("", f"the input must have shape (..., height, width, channels), not {images.shape}")
    return images


@define
class PixelShuffle(Module):
    """From (..., height, width, channels * r * r) to (..., height * r, width * r, channels), in PyTorch's order.

    >>> nn.PixelShuffle(2)(nv.arange(4).reshape(1, 1, 4))[..., 0].tolist()
    [[0, 1], [2, 3]]
    """

    upscale_factor: int = field(skip=True)

    def __init__(self, upscale_factor: int) -> None:
        with errors_of("PixelShuffle"):
            self.upscale_factor = positive_size(upscale_factor, "upscale_factor")

    @named_op("PixelShuffle")
    def __call__(self, x: ArrayLike) -> Array:
        images, factor = _images(x), self.upscale_factor
        *batch, height, width, depth = images.shape
        channels, rest = divmod(depth, factor**2)
        if rest:
            raise InvalidValueError("", f"the last axis of shape {images.shape} must be a multiple of {factor**2}")
        blocks = images.reshape(*batch, height, width, channels, factor, factor)
        return ops.moveaxis(blocks, (-2, -1), (-4, -2)).reshape(*batch, height * factor, width * factor, channels)


@define
class PixelUnshuffle(Module):
    """The inverse of `PixelShuffle`.

    >>> nn.PixelUnshuffle(2)(nv.ones((1, 4, 6, 3))).shape
    (1, 2, 3, 12)
    """

    downscale_factor: int = field(skip=True)

    def __init__(self, downscale_factor: int) -> None:
        with errors_of("PixelUnshuffle"):
            self.downscale_factor = positive_size(downscale_factor, "downscale_factor")

    @named_op("PixelUnshuffle")
    def __call__(self, x: ArrayLike) -> Array:
        images, factor = _images(x), self.downscale_factor
        *batch, height, width, channels = images.shape
        if height % factor or width % factor:
            raise InvalidValueError("", f"the height and width of shape {images.shape} must be multiples of {factor}")
        rows, columns = height // factor, width // factor
        blocks = images.reshape(*batch, rows, factor, columns, factor, channels)
        return ops.moveaxis(blocks, (-4, -2), (-2, -1)).reshape(*batch, rows, columns, channels * factor**2)

"""Resizing, one axis after another. Each new pixel is a weighted sum of a few old ones."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, float64, int64, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import is_at_most, is_symbolic, plain
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather
from nuvec._core.primitives.views import move_axis
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op, op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.sliding import Sizes, require_images
from nuvec._frontend.transforms.custom import custom_function
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.adaptive_pooling import adaptively_pooled
from nuvec.nn.checks import positive_size
from nuvec.nn.fusing import fused
from nuvec.nn.module import Module

Taps: TypeAlias = tuple[Any, Any]  # NumPy's arrays or ours

FILTERS = {name: name for name in ("nearest", "nearest-exact", "linear", "cubic", "area")}
FILTERS |= {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
CUBIC_SLOPE = -0.75
FEW_CHANNELS = 4  # these are gathered one at a time, so that vectors run across pixels
_RADII = {"linear": 1, "cubic": 2}
_MOST_GATHERED = 32
_LARGEST_DENOMINATOR = 10**6


@define
class Upsample(Module):
    """Resizes the spatial axes of (batch, *pixels, channels) by `scale_factor` or to `size`: a number, or one for each.

    `mode` is "nearest", "nearest-exact" (which goes by the pixels' centres), "linear", "cubic" or "area".
    `align_corners` puts the first and last pixels' centres, rather than their outer edges, on one another. `antialias`
    widens the filter when shrinking.

    >>> nn.Upsample(2, "linear")(nv.array([0.0, 4.0]).reshape(1, 2, 1)).ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """

    scale_factor: float | tuple[float, ...] | None = field(skip=True)
    mode: str = field(skip=True)
    align_corners: bool = field(skip=True)
    antialias: bool = field(skip=True)
    size: int | Shape | None = field(skip=True, default=None, kw_only=True)

    def __init__(
        self,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
        *,
        size: Sizes | None = None,
    ) -> None:
        with errors_of("Upsample"):
            if (scale_factor is None) == (size is None):
                raise InvalidValueError("", "give either scale_factor or size")
            self.scale_factor = None if scale_factor is None else _checked_scales(scale_factor)
            if isinstance(size, Sequence):
                self.size = tuple(positive_size(extent, "size") for extent in size)
            elif size is not None:
                self.size = positive_size(size, "size")
            if not isinstance(mode, str) or mode not in FILTERS:
                raise InvalidValueError("", f"mode must be one of {', '.join(map(repr, FILTERS))}, not {mode!r}")
            if antialias and (FILTERS[mode] not in _RADII or align_corners):
                raise InvalidValueError("", "antialias needs the mode 'linear' or 'cubic', without align_corners")
        self.mode, self.align_corners, self.antialias = FILTERS[mode], bool(align_corners), bool(antialias)

    @named_op("Upsample")
    def __call__(self, x: ArrayLike) -> Array:
        node = as_float(x) if self.mode in _RADII else as_node(x)
        sizes, scales = self._sizes_and_scales(node)
        if self.mode == "area":
            return adaptively_pooled(wrap(node), sizes, averages=True)
        if self.mode not in _RADII:
            return self._nearest(wrap(node), sizes, scales)
        return _filtered(wrap(node), tuple(sizes), tuple(scales), self.mode, self.align_corners, self.antialias)

    def _sizes_and_scales(self, x: Node) -> tuple[list[int], list[float]]:
        given: Any = self.scale_factor if self.size is None else self.size
        numbers = list(given) if isinstance(given, tuple) else [given] * max(x.ndim - 2, 1)
        require_images(x, len(numbers))
        pairs = list(zip(x.shape[1:-1], numbers, strict=True))
        if 0 in x.shape[1:-1]:
            raise InvalidValueError("", f"an input of shape {x.shape} has no pixels")
        sizes = [math.floor(extent * scale) for extent, scale in pairs] if self.size is None else numbers
        as_shape((x.shape[0], *sizes, x.shape[-1]))
        if 0 in sizes:
            raise InvalidValueError("", f"scale_factor {self.scale_factor} leaves no pixels of shape {x.shape}")
        return sizes, numbers if self.size is None else [size / extent for extent, size in pairs]

    def _nearest(self, x: Array, sizes: list[int], scales: list[float]) -> Array:
        """Repeats where they serve, since their gradient needs no scatter."""
        places = list(map(self._nearest_pixels, x.shape[1:-1], sizes, scales))
        if all(pixels is None for pixels in places):
            for axis in range(len(scales), 0, -1):
                x = ops.repeat(x, int(scales[axis - 1]), axis)
            return x
        lines, channels = [ops.arange(x.shape[0], device=x.device)], x.shape[-1]
        for pixels, size, scale in zip(places, sizes, scales, strict=True):
            lines.append(ops.asarray(np.arange(size) // int(scale) if pixels is None else pixels, device=x.device))
        if is_at_most(channels, FEW_CHANNELS):
            lines[-1] = (lines[-1][:, None] * channels + ops.arange(channels, device=x.device)).ravel()
            x = ops.flatten(x, -2, -1)
        indices = [index._read() for index in ops.meshgrid(*lines, indexing="ij")]
        return wrap(gather(x._read(), indices, range(len(lines)))).reshape(x.shape[0], *sizes, channels)

    def _nearest_pixels(self, extent: int, size: int, scale: float) -> NumpyArray | None:
        """The old pixel of each new one. None if each is just repeated."""
        if self.size is None and self.mode == "nearest" and scale.is_integer():
            return None
        new = np.arange(size)
        if self.size is None and self.mode == "nearest":
            # The fraction that the float stands for: 33 / 1.1 is 30, but in floats just below.
            over, under = Fraction(scale).limit_denominator(max(extent, _LARGEST_DENOMINATOR)).as_integer_ratio()
            places: NumpyArray = new * under // over if over / under == scale else new / scale
        else:  # a place on the edge between two pixels goes to the one that PyTorch's float32 step gives it
            half, step = 0.5 * (self.mode == "nearest-exact"), float(np.float32(1 / scale))
            places = ((new + half) * step - half).astype(np.float32) + half
        pixels: NumpyArray = np.minimum(places.astype(np.int64), extent - 1)
        return None if scale.is_integer() and np.array_equal(pixels, new // scale) else pixels


@op
def interpolate(
    x: ArrayLike,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Array:
    """`Upsample` as a function, with `size` first as in PyTorch.

    >>> nn.interpolate(nv.ones((1, 5, 8, 3)), (7, 3), mode="linear").shape
    (1, 7, 3, 3)
    """
    return Upsample(scale_factor, mode, align_corners, antialias, size=size)(x)


def _checked_scales(given: Any) -> float | tuple[float, ...]:
    scales = tuple(given) if isinstance(given, Sequence) else (given,)
    if not scales or not all(isinstance(s, numbers.Real) and 0 < float(s) < math.inf for s in scales):
        raise InvalidValueError("", f"scale_factor must be positive numbers, not {given!r}")
    return tuple(map(float, scales)) if isinstance(given, Sequence) else float(given)


@fused
def _filtered(x: Array, sizes: Shape, scales: tuple[float, ...], *settings: Any) -> Array:
    result = ew.widen(x._read())
    for axis in range(len(scales), 0, -1):  # the last pass, which is the largest, then moves whole rows
        if scales[axis - 1] != 1:
            result = _blended(result, axis, sizes[axis - 1], scales[axis - 1], *settings)
    return wrap(ew.cast(result, x.dtype))


def _blended(x: Node, axis: int, size: int, scale: float, mode: str, *settings: bool) -> Node:
    geometry: Any = x.shape[axis], size, scale, mode, *settings
    # With symbolic sizes the program computes its own taps, to the same bits. Only a gradient needs plain ones.
    is_free = is_symbolic(geometry) and not settings[1]
    new = ops.arange(size, device=x.device).astype(float64) if is_free else np.arange(plain(size))
    places, weights = _taps(new, *(geometry if is_free else plain(geometry)))

    def pull_back(y: Array, cotangent: Array, result: Array) -> Array:
        taps = _taps(np.arange(plain(size)), *plain(geometry)) if is_free else (places, weights)
        return _weighted_sum(cotangent, axis, *_transposed(*taps, plain(x.shape[axis])))

    blend = custom_function(lambda y: _weighted_sum(y, axis, places, weights))
    if 2 * _RADII[mode] * scale <= _MOST_GATHERED:  # gathers fuse and use all threads; scatters do not
        blend.vjp(pull_back)
    return as_node(blend(wrap(x)))


def _taps(new: Any, extent: int, size: int, scale: float, mode: str, align_corners: bool, antialias: bool) -> Taps:
    """For the `new` pixels, the old ones and their weights, each as (taps, size)."""
    xp: Any = ops if isinstance(new, Array) else np
    centres = new * (extent - 1) / max(size - 1, 1) if align_corners else (new + 0.5) / scale - 0.5
    stretch = max(1 / scale, 1) if antialias else 1
    radius = math.ceil(_RADII[mode] * stretch)
    places = xp.floor(centres) + xp.arange(1 - radius, radius + 1, device=new.device)[:, None]
    distance = abs(places - centres) / stretch
    slope = -0.5 if antialias else CUBIC_SLOPE
    weights = xp.maximum(1 - distance, 0) if mode == "linear" else _cubic(xp, distance, slope)
    if antialias:  # the filter is cut off at the borders, where otherwise their pixels repeat
        weights = weights * ((places >= 0) & (places < extent))
        weights /= weights.sum(0)
    return xp.clip(places, 0, extent - 1).astype(np.int64), weights


def cubic_near(t: ArrayLike, slope: float) -> ArrayLike:
    """Keys's cubic convolution kernel from 0 to 1, where it has this slope."""
    return (t - 1) * ((slope + 2) * t * t - t - 1)


def cubic_far(t: ArrayLike, slope: float) -> ArrayLike:
    """The same from 1 to 2."""
    return slope * (t - 1) * (t - 2) * (t - 2)


def _cubic(xp: Any, t: Any, slope: float) -> Any:
    return xp.where(t < 1, cubic_near(t, slope), xp.where(t < 2, cubic_far(t, slope), 0))


def _weighted_sum(x: Array, axis: int, places: Any, weights: Any) -> Array:
    node, shape = as_node(x), (-1, *[1] * (x.ndim - axis - 1))
    terms = [
        wrap(_picked(node, axis, place)) * wrap(as_node(weight.reshape(shape), real_dtype(x.dtype), x.device))
        for place, weight in zip(places, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _transposed(places: NumpyArray, weights: NumpyArray, extent: int) -> tuple[NumpyArray, NumpyArray]:
    """The band of new pixels that each old one goes into, and its weights in them."""
    new = np.broadcast_to(np.arange(places.shape[1]), places.shape)
    first = np.full(extent, places.shape[1] - 1)
    np.minimum.at(first, places, new)
    band = np.zeros(((new - first[places]).max() + 1, extent))
    np.add.at(band, (new - first[places], places), weights)
    return np.minimum(first + np.arange(len(band))[:, None], places.shape[1] - 1), band


def _picked(x: Node, axis: int, places: Any) -> Node:
    index = as_node(places, int64, x.device)
    return move_axis(gather(x, [index], [axis]), 0, axis)

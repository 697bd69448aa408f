"""Resizing, one axis after another. Each new pixel is a weighted sum of a few old ones."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather
from nuvec._core.primitives.views import move_axis
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.sliding import require_images
from nuvec._frontend.transforms.custom import custom_function
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.module import Module

_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_MOST_GATHERED = 32
_LARGEST_DENOMINATOR = 10**6


@define
class Upsample(Module):
    """Resizes the spatial axes of (batch, *pixels, channels) by `scale_factor`, one number or one for each axis.

    `mode` is "nearest", "linear" or "cubic". `align_corners` puts the first and last pixels' centres, rather than their
    outer edges, on one another. `antialias` widens the filter when shrinking.

    >>> nn.Upsample(2, "linear")(nv.array([0.0, 4.0]).reshape(1, 2, 1)).ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """

    scale_factor: float | tuple[float, ...] = field(skip=True)
    mode: str = field(skip=True)
    align_corners: bool = field(skip=True)
    antialias: bool = field(skip=True)

    def __init__(
        self,
        scale_factor: float | Sequence[float],
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        scales = tuple(scale_factor) if isinstance(scale_factor, Sequence) else (scale_factor,)
        with errors_of("Upsample"):
            if not scales or not all(isinstance(s, numbers.Real) and 0 < float(s) < math.inf for s in scales):
                raise InvalidValueError("", f"scale_factor must be positive numbers, not {scale_factor!r}")
            if not isinstance(mode, str) or mode not in _RADII:
                raise InvalidValueError("", f"mode must be 'nearest', 'linear' or 'cubic', not {mode!r}")
            if antialias and (mode == "nearest" or align_corners):
                raise InvalidValueError("", "antialias needs the mode 'linear' or 'cubic', without align_corners")
        self.scale_factor = tuple(map(float, scales)) if isinstance(scale_factor, Sequence) else float(scale_factor)
        self.mode, self.align_corners, self.antialias = mode, bool(align_corners), bool(antialias)

    @named_op("Upsample")
    def __call__(self, x: ArrayLike) -> Array:
        node = as_node(x) if self.mode == "nearest" else as_float(x)
        scales = (
            self.scale_factor if isinstance(self.scale_factor, tuple) else (self.scale_factor,) * max(node.ndim - 2, 1)
        )
        require_images(node, len(scales))
        sizes = [math.floor(extent * scale) for extent, scale in zip(node.shape[1:-1], scales, strict=True)]
        as_shape((node.shape[0], *sizes, node.shape[-1]))
        if 0 in sizes:
            raise InvalidValueError("", f"scale_factor {self.scale_factor} leaves no pixels of shape {node.shape}")
        result = node if self.mode == "nearest" else ew.widen(node)
        for axis in range(len(scales), 0, -1):  # the last pass, which is the largest, then moves whole rows
            result = self._resized(result, axis, sizes[axis - 1], scales[axis - 1])
        return wrap(ew.cast(result, node.dtype))

    def _resized(self, x: Node, axis: int, size: int, scale: float) -> Node:
        if self.mode == "nearest":
            if scale.is_integer():
                return as_node(ops.repeat(wrap(x), int(scale), axis))
            # The fraction that the float stands for: 33 / 1.1 is 30, but in floats just below.
            meant = Fraction(scale).limit_denominator(max(x.shape[axis], _LARGEST_DENOMINATOR))
            new, (over, under) = np.arange(size), meant.as_integer_ratio()
            return _picked(x, axis, new * under // over if over / under == scale else new / scale)
        places, weights = self._taps(x.shape[axis], size, scale)
        places = np.clip(places, 0, x.shape[axis] - 1).astype(np.int64)
        blend = custom_function(lambda y: _blended(y, axis, places, weights))
        if np.bincount(places.ravel()).max() <= _MOST_GATHERED:  # gathers fuse and use all threads; scatters do not
            back = _transposed(places, weights, x.shape[axis])
            blend.vjp(lambda y, cotangent, result: _blended(cotangent, axis, *back))
        return as_node(blend(wrap(x)))

    def _taps(self, extent: int, size: int, scale: float) -> tuple[NumpyArray, NumpyArray]:
        """Old pixels and their weights, each as (taps, size)."""
        new = np.arange(size)
        centres = new * (extent - 1) / max(size - 1, 1) if self.align_corners else (new + 0.5) / scale - 0.5
        stretch = max(1 / scale, 1) if self.antialias else 1
        radius = math.ceil(_RADII[self.mode] * stretch)
        places = np.floor(centres) + np.arange(1 - radius, radius + 1)[:, None]
        distance = np.abs(places - centres) / stretch
        slope = -0.5 if self.antialias else -0.75
        weights = np.maximum(1 - distance, 0) if self.mode == "linear" else _cubic(distance, slope)
        if self.antialias:  # the filter is cut off at the borders, where otherwise their pixels repeat
            weights = weights * ((places >= 0) & (places < extent))
            weights /= weights.sum(0)
        return places, weights


def _cubic(t: NumpyArray, slope: float) -> NumpyArray:
    """Keys's cubic convolution kernel, which has this slope at 1."""
    near, far = (t - 1) * ((slope + 2) * t * t - t - 1), slope * (t - 1) * (t - 2) * (t - 2)
    return np.where(t < 1, near, np.where(t < 2, far, 0))


def _blended(x: Array, axis: int, places: NumpyArray, weights: NumpyArray) -> Array:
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
    return first + np.arange(len(band))[:, None], band


def _picked(x: Node, axis: int, places: NumpyArray) -> Node:
    index = as_node(np.clip(places, 0, x.shape[axis] - 1).astype(np.int64), None, x.device)
    return move_axis(gather(x, [index], [axis]), 0, axis)

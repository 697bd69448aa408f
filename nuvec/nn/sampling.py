"""Reading an image at places that an array gives. Each result is a weighted sum of the pixels around its place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import and_, mul
from typing import NamedTuple

from nuvec._core.base.dtypes import int64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import is_at_most
from nuvec._core.primitives.indexing import gather
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.ops.promotion import real_only
from nuvec._frontend.ops.sliding import require_images
from nuvec.nn.checks import layer_input, widened
from nuvec.nn.upsample import CUBIC_SLOPE, FEW_CHANNELS, FILTERS, cubic_far, cubic_near

_BEYOND = 3  # pixels past the border, from where no filter reaches the image


class _Tap(NamedTuple):
    pixel: Array
    weight: Array
    is_inside: Array


def _clamped(place: Array, low: float, high: float) -> Array:
    """With no slope at the limits, as in PyTorch."""
    return ops.where(place <= low, low, ops.where(place >= high, high, place))


def _padded(place: Array, extent: int, padding_mode: str, align_corners: bool) -> Array:
    if padding_mode == "zeros":
        return _clamped(place, -_BEYOND, extent + _BEYOND)
    if padding_mode == "reflection" and extent > 1:
        edge, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
        folded = ops.abs(place - edge) % (2 * span)
        place = ops.where(folded < span, folded, 2 * span - folded) + edge
    return _clamped(place, 0, extent - 1)


def _taps(coordinate: Array, extent: int, kind: str, padding_mode: str, align_corners: bool) -> list[_Tap]:
    place = (coordinate + 1) / 2 * (extent - 1) if align_corners else ((coordinate + 1) * extent - 1) / 2
    pads_taps = kind == "cubic" and padding_mode != "zeros"
    place = place if pads_taps else _padded(place, extent, padding_mode, align_corners)
    base = wrap(stop_gradient((ops.round if kind == "nearest" else ops.floor)(place)._read()))
    t = place - base
    if kind == "nearest":
        weights = {0: ops.where(ops.isnan(base), base, 1)}
    elif kind == "linear":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: cubic_far(1 + t, CUBIC_SLOPE), 0: cubic_near(t, CUBIC_SLOPE)}
        weights |= {1: cubic_near(1 - t, CUBIC_SLOPE), 2: cubic_far(2 - t, CUBIC_SLOPE)}
    taps = []
    for offset, weight in weights.items():
        at = _padded(base + offset, extent, padding_mode, align_corners) if pads_taps else base + offset
        index = at.astype(int64)
        taps.append(_Tap(ops.clip(index, 0, extent - 1), weight, (index >= 0) & (index < extent)))
    return taps


def _corner(examples: Array, taps: Sequence[_Tap], extents: Shape) -> _Tap:
    """A tap along each axis as one, whose pixel counts through all images."""
    pixel = examples
    for tap, extent in zip(taps, extents, strict=True):
        pixel = pixel * extent + tap.pixel
    return _Tap(pixel, reduce(mul, (tap.weight for tap in taps)), reduce(and_, (tap.is_inside for tap in taps)))


def _blended(pixels: Array, corners: Sequence[_Tap]) -> Array:
    """`pixels` has a number or a row of channels for each."""
    terms, spread = [], (..., *[None] * (pixels.ndim - 1))
    for pixel, weight, is_inside in corners:
        terms.append(
            ops.where(is_inside[spread], wrap(gather(pixels._read(), [pixel._read()], [0])), 0) * weight[spread]
        )
    return sum(terms[1:], terms[0])


@op
def grid_sample(
    x: ArrayLike, grid: ArrayLike, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Array:
    """Reads images (batch, *pixels, channels) at the places in `grid`, (batch, *new pixels, number of spatial axes).

    As in PyTorch, a place lists the last spatial axis first, as (x, y), and -1 and 1 are the image's edges, or with
    `align_corners` its outermost pixels' centres. `mode` is "nearest", "linear" or "cubic". Outside the image lie
    "zeros", its "border" or its "reflection". Gradients reach both arrays.

    >>> image = nv.array([[0.0, 1.0], [2.0, 3.0]]).reshape(1, 2, 2, 1)
    >>> nn.grid_sample(image, [[[[0.0, -1.0], [1.0, 1.0]]]], align_corners=True).ravel()
    array([0.5, 3. ], dtype=float32)
    """
    node = real_only(as_float(x))
    images, rank = widened(wrap(node)), max(node.ndim - 2, 1)
    places = widened(wrap(real_only(as_float(layer_input(grid, images)))))
    require_images(node, rank)
    if places.ndim != images.ndim or (places.shape[0], places.shape[-1]) != (images.shape[0], rank):
        wanted = f"({images.shape[0]}, {'*, ' * rank}{rank})"
        raise InvalidValueError("", f"images of shape {images.shape} need a grid of {wanted}, not {places.shape}")
    if 0 in images.shape[1:-1]:
        raise InvalidValueError("", f"an input of shape {images.shape} has no pixels")
    kind = FILTERS.get(mode) if isinstance(mode, str) else None
    if kind not in ("nearest", "linear", "cubic"):
        raise InvalidValueError("", f"mode must be 'nearest', 'linear' or 'cubic', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidValueError("", f"padding_mode must be 'zeros', 'border' or 'reflection', not {padding_mode!r}")
    by_axis = [
        _taps(places[..., rank - 1 - axis], extent, kind, padding_mode, bool(align_corners))
        for axis, extent in enumerate(images.shape[1:-1])
    ]
    examples = ops.arange(images.shape[0], device=images.device).reshape(-1, *[1] * rank)
    corners = [_corner(examples, taps, images.shape[1:-1]) for taps in product(*by_axis)]
    rows = images.reshape(prod(images.shape[:-1]), images.shape[-1])
    if is_at_most(rows.shape[-1], FEW_CHANNELS) and rows.shape[-1]:
        return ops.stack([_blended(plane, corners) for plane in ops.unstack(rows, axis=1)], -1).astype(node.dtype)
    return _blended(rows, corners).astype(node.dtype)

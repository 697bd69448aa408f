"""Pooling to a given size. Window `i` of `m` over `n` pixels runs from `floor(i n / m)` to `ceil((i + 1) n / m)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from nuvec._core.base.dtypes import extremes
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.primitives.indexing import gather
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.promotion import real_only
from nuvec._frontend.ops.sliding import require_images
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import positive_size, widened
from nuvec.nn.fusing import fused
from nuvec.nn.module import Module

OutputSize: TypeAlias = int | Sequence[int | None]


def _output_sizes(given: Any, rank: int) -> tuple[int | None, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,) * rank
    if len(sizes) != rank:
        raise InvalidValueError("", f"output_size must be one integer or {rank} of them, not {given!r}")
    return tuple(None if size is None else positive_size(size, "output_size") for size in sizes)


def _along(x: Array, axis: int, size: int, averages: bool) -> Array:
    extent = x.shape[axis]
    if extent % size == 0:
        return (ops.mean if averages else ops.max)(ops.unflatten(x, axis, (size, extent // size)), axis + 1)
    new, spread = ops.arange(size, device=x.device), (1,) * (x.ndim - axis - 1)
    starts, stops = new * extent // size, ((new + 1) * extent + size - 1) // size
    places = starts[:, None] + ops.arange(ceil_div(extent, size) + 1, device=x.device)
    windows = wrap(gather(x._read(), [ops.minimum(places, extent - 1)._read()], [axis]))
    windows = ops.moveaxis(windows, (0, 1), (axis, axis + 1))
    is_inside = (places < stops[:, None]).reshape(*places.shape, *spread)
    if not averages:
        return ops.max(ops.where(is_inside, windows, extremes(x.dtype)[0]), axis + 1)
    return ops.sum(ops.where(is_inside, windows, 0), axis + 1) / (stops - starts).reshape(size, *spread)


@fused
def _pooled(x: Array, sizes: Sequence[int | None], averages: bool) -> Array:
    result = widened(x) if averages else x
    for axis, size in enumerate(sizes, 1):
        result = result if size is None else _along(result, axis, size, averages)
    return result.astype(x.dtype)


def adaptively_pooled(x: ArrayLike, sizes: Sequence[int | None], averages: bool) -> Array:
    node = real_only(as_float(x) if averages else as_node(x))
    require_images(node, len(sizes))
    if 0 in node.shape[1:-1]:
        raise InvalidValueError("", f"an input of shape {node.shape} has no pixels")
    return _pooled(wrap(node), tuple(sizes), averages)


@define
class _AdaptivePool(Module):
    _rank: ClassVar[int]
    _averages: ClassVar[bool]

    output_size: tuple[int | None, ...] = field(skip=True)

    def __init__(self, output_size: OutputSize) -> None:
        with errors_of(type(self).__name__):
            self.output_size = _output_sizes(output_size, self._rank)

    def __call__(self, x: ArrayLike) -> Array:
        return named_op(type(self).__name__)(adaptively_pooled)(x, self.output_size, self._averages)


@define(init=False)
class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (batch, length, channels) down to `output_size`.

    >>> nn.AdaptiveAvgPool1d(2)(nv.ones((1, 7, 3))).shape
    (1, 2, 3)
    """

    _rank, _averages = 1, True


@define(init=False)
class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (batch, height, width, channels) down to `output_size`. None leaves an axis as it is.

    >>> nn.AdaptiveAvgPool2d((2, None))(nv.ones((1, 7, 5, 3))).shape
    (1, 2, 5, 3)
    """

    _rank, _averages = 2, True


@define(init=False)
class AdaptiveAvgPool3d(_AdaptivePool):
    """Averages (batch, depth, height, width, channels) down to `output_size`.

    >>> nn.AdaptiveAvgPool3d(1)(nv.ones((1, 4, 4, 4, 3))).shape
    (1, 1, 1, 1, 3)
    """

    _rank, _averages = 3, True


@define(init=False)
class AdaptiveMaxPool1d(_AdaptivePool):
    """Takes maxima of (batch, length, channels) down to `output_size`.

    >>> nn.AdaptiveMaxPool1d(2)(nv.ones((1, 7, 3))).shape
    (1, 2, 3)
    """

    _rank, _averages = 1, False


@define(init=False)
class AdaptiveMaxPool2d(_AdaptivePool):
    """Takes maxima of (batch, height, width, channels) down to `output_size`. None leaves an axis as it is.

    >>> nn.AdaptiveMaxPool2d((2, None))(nv.ones((1, 7, 5, 3))).shape
    (1, 2, 5, 3)
    """

    _rank, _averages = 2, False


@define(init=False)
class AdaptiveMaxPool3d(_AdaptivePool):
    """Takes maxima of (batch, depth, height, width, channels) down to `output_size`.

    >>> nn.AdaptiveMaxPool3d(1)(nv.ones((1, 4, 4, 4, 3))).shape
    (1, 1, 1, 1, 3)
    """

    _rank, _averages = 3, False

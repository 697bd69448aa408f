"""Windows that slide over (batch, *pixels, channels): the arguments that describe them, and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from numbers import Number
from typing import Any, TypeAlias

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import largest
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import pooling, views
from nuvec._core.primitives.convolution import Role, convolution
from nuvec._core.primitives.sources import full, iota
from nuvec._core.primitives.windows import Slide, Slides
from nuvec._frontend.arrays.arguments import as_ints, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops.promotion import real_only

__all__ = ["avg_pool", "max_pool"]

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
Pairs: TypeAlias = tuple[tuple[int, int], ...]

PADDING_MODES = {
    "zeros": "constant",
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def require_images(x: Node, rank: int) -> None:
    if x.ndim != rank + 2:
        spatial = {1: "length", 2: "height, width", 3: "depth, height, width"}.get(rank, f"{rank} axes")
        raise InvalidValueError("", f"the input must have shape (batch, {spatial}, channels), not {x.shape}")


def per_axis(value: Any, rank: int, what: str, least: int = 1) -> Shape:
    sizes = as_ints(value, what)
    if len(sizes) not in (1, rank):
        raise InvalidValueError("", f"{what} must be one integer or {rank} of them, not {value!r}")
    if any(size < least for size in sizes):
        raise InvalidValueError("", f"{what} must be at least {least}, not {value!r}")
    return sizes * (rank // len(sizes))


def as_padding(padding: Any, rank: int) -> Pairs | str:
    """A pair for each axis, or "same"."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise InvalidValueError("", f"padding must be 'same', 'valid' or integers, not {padding!r}")
        return "same" if padding.lower() == "same" else ((0, 0),) * rank
    is_many = isinstance(padding, list | tuple) or getattr(padding, "ndim", 0) > 0
    pairs = [per_axis(entry, 2, "each axis's padding", 0) for entry in (padding if is_many else [padding])]
    if rank == 1 and len(pairs) == 2 and all(before == after for before, after in pairs):
        return ((pairs[0][0], pairs[1][0]),)
    if len(pairs) not in (1, rank):
        raise InvalidValueError("", f"padding must be one integer, or {rank} integers or pairs, not {padding!r}")
    return tuple((before, after) for before, after in pairs * (rank // len(pairs)))


def as_padding_mode(mode: Any, value: Any) -> str:
    """The mode's name in `pad`."""
    if not isinstance(mode, str) or mode not in PADDING_MODES:
        raise InvalidValueError("", f"padding_mode must be one of {', '.join(map(repr, PADDING_MODES))}, not {mode!r}")
    if mode != "constant" and (not isinstance(value, Number) or bool(value)):
        raise InvalidValueError("", f"padding_value needs padding_mode='constant', not {mode!r}")
    return PADDING_MODES[mode]


def spans(taps: Shape, dilations: Shape) -> Shape:
    if 0 in taps:
        raise InvalidValueError("", f"the window must not be empty, but its size is {taps}")
    return tuple((count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True))


def padding_pairs(padding: Any, pixels: Shape, spanned: Shape, strides: Shape) -> Pairs:
    """With "same" there is a position for every stride, and an odd pixel of padding goes at the end."""
    pairs = as_padding(padding, len(pixels))
    if not isinstance(pairs, str):
        return pairs
    totals = [largest(span - (n - 1) % stride - 1, 0) for n, span, stride in zip(pixels, spanned, strides, strict=True)]
    return tuple((total // 2, total - total // 2) for total in totals)


def slides_over(pixels: Shape, taps: Shape, strides: Shape, dilations: Shape, pairs: Pairs) -> Slides:
    padded = as_shape([before + extent + after for extent, (before, after) in zip(pixels, pairs, strict=True)])
    spanned = spans(taps, dilations)
    if any(extent < span for extent, span in zip(padded, spanned, strict=True)):
        problem = f"the window spans {spanned}, which is more than the padded input's {padded}"
        raise InvalidValueError("", f"{problem}; channels go last, as in (batch, height, width, channels)")
    positions = [(extent - span) // stride + 1 for extent, span, stride in zip(padded, spanned, strides, strict=True)]
    steps = map(min, strides, padded)  # a longer stride finds the same one position
    return tuple(map(Slide, pixels, taps, positions, steps, dilations, [before for before, _ in pairs]))


def _overhang(padded: int, end: int, taps: int, stride: int) -> int:
    """How far past the padding one more window reaches, if pixels are left over and it starts before their `end`."""
    rest = (padded - taps) % stride
    return stride - rest if rest and padded - taps - rest + stride < end else 0


def _slides(
    x: Node, kernel_size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool
) -> tuple[Slides, Pairs]:
    rank, pixels = max(x.ndim - 2, 1), x.shape[1:-1]
    require_images(x, rank)
    real_only(x)
    taps = per_axis(kernel_size, rank, "kernel_size")
    strides = taps if stride is None else per_axis(stride, rank, "stride")
    pairs = reaches = padding_pairs(padding, pixels, taps, strides)
    if ceil_mode:
        axes = zip(pixels, pairs, taps, strides, strict=True)
        reaches = tuple((a, b + _overhang(a + n + b, a + n, size, step)) for n, (a, b), size, step in axes)
    return slides_over(pixels, taps, strides, (1,) * rank, reaches), pairs


@op
def max_pool(
    x: ArrayLike, /, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, *, ceil_mode: bool = False
) -> Array:
    """The largest value in each window over (batch, *pixels, channels). `stride` defaults to `kernel_size`.

    With `ceil_mode`, the pixels that are left over get a last window, which hangs over the end. Padding is the lowest
    value, and pixels that tie share the gradient.

    >>> nv.max_pool(nv.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), 2).ravel()
    array([3., 2.], dtype=float32)
    """
    node = as_node(x)
    return wrap(pooling.max_pool(node, _slides(node, kernel_size, stride, padding, ceil_mode)[0]))


def _counts(sums: Node, slides: Slides, margins: Pairs) -> Node | int:
    """How many taps of each window lie on the image or within these margins of it."""
    total: Node | int = 1
    for axis, (slide, (before, after)) in enumerate(zip(slides, margins, strict=True), 1):
        count: Node | int = slide.taps
        if any(reach > margin for reach, margin in zip(slide.pixel_margins(), (before, after), strict=True)):
            starts = ew.subtract(ew.multiply(iota(slide.positions, sums.device), slide.stride), slide.before)
            stops = ew.minimum(ew.add(starts, slide.taps), slide.pixels + after)
            inside = ew.cast(ew.maximum(ew.subtract(stops, ew.maximum(starts, -before)), 0), sums.dtype)
            count = views.broadcast(views.reshape(inside, (slide.positions, *[1] * (sums.ndim - axis - 1))), sums.shape)
        total = ew.multiply(total, count) if isinstance(total, Node) or isinstance(count, Node) else total * count
    return total


@op
def avg_pool(
    x: ArrayLike,
    /,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window over (batch, *pixels, channels). Padding counts, as zeros, if `count_include_pad`.

    `ceil_mode` is that of `max_pool`. What hangs over the padding never counts.

    >>> nv.avg_pool(nv.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), 2).ravel()
    array([2., 1.], dtype=float32)
    """
    node = as_float(x)
    (slides, pairs), wide = _slides(node, kernel_size, stride, padding, ceil_mode), ew.widen(node)
    taps = [slide.taps for slide in slides]
    if pooling.are_tiles(slides):  # a convolution needs many channels to fill its vectors
        sums = pooling.reduce_tiles("sum", wide, slides)
    else:
        ones = full(wide.type.with_shape((*taps, 1, node.shape[-1], 1)), 1)
        sums = convolution(Role.FEATURES, views.expand(wide, node.ndim), ones, slides)
        sums = views.reshape(sums, sums.shape[:-1])
    is_cut = ceil_mode or not count_include_pad
    counts = _counts(sums, slides, pairs if count_include_pad else ((0, 0),) * len(pairs)) if is_cut else prod(taps)
    return wrap(ew.cast(ew.divide(sums, counts), node.dtype))

"""Convolutions. Inputs are (batch, *pixels, in) and weights are (out, *window, in / groups)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nuvec._core.base.context import shape_cache
from nuvec._core.base.dtypes import is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import Node, Type, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Recording, trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.convolution import Role, convolution
from nuvec._core.primitives.matmul import matmul_rows
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import nudged
from nuvec._core.primitives.views import stop_gradient
from nuvec._core.primitives.windows import Slide, Slides
from nuvec._frontend.arrays.arguments import as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ops.elementwise import finite_mask
from nuvec._frontend.ops.extending import pad
from nuvec._frontend.ops.sliding import (
    Padding,
    Sizes,
    as_padding_mode,
    padding_pairs,
    per_axis,
    require_images,
    slides_over,
    spans,
)

__all__ = ["conv1d", "conv2d", "conv3d", "conv_general", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def _transposed_convolution(w: Node, x: Node, slides: Slides) -> Node:
    """The kernels multiply zeros beyond the input's edges, which makes NaN of infinite weights. This repairs that."""
    y = convolution(Role.IMAGE, w, x, slides)
    if not any(any(slide.position_margins()) for slide in slides):
        return y
    operands = list(map(stop_gradient, (w, x, y)))
    all_finite = reduce("prod", finite_mask(operands[0]), range(w.ndim))
    return nudged(y, outputs(bind_branch(all_finite, operands, _branches((w.type, x.type, y.type), slides)))[0])


@shape_cache(64)
def _branches(types: tuple[Type, ...], slides: Slides) -> list[Recording]:
    def repaired(nodes: Nodes) -> Nodes:
        w, x, _ = nodes
        is_finite, sign = finite_mask(w), ew.select(ew.equal(w, w), ew.sign(w), 0)
        # At each pixel, how many products have a weight that is not finite, and the sum of their signs.
        count = convolution(Role.IMAGE, ew.select(is_finite, 0, full(w.type, 1)), full(x.type, 1), slides)
        balance = convolution(Role.IMAGE, ew.select(is_finite, 0, sign), ew.sign(x), slides)
        infinity = ew.select(ew.equal(ew.absolute(balance), count), ew.multiply(balance, math.inf), math.nan)
        rest = convolution(Role.IMAGE, ew.select(is_finite, w, sign), x, slides)
        return [ew.select(ew.equal(count, 0), rest, ew.add(rest, infinity))]

    return [trace("cond", types, side) for side in (lambda nodes: nodes[2:], repaired)]


def _operands(input: ArrayLike, weight: ArrayLike, rank: int | None, groups: Any) -> tuple[Node, Node]:
    """As (batch, *pixels, groups, in) and (groups, out, *window, in)."""
    x, w = promoted([input, weight], floating=True)
    require_images(x, rank or max(x.ndim - 2, 1))
    if w.ndim != x.ndim:
        raise InvalidValueError(
            "", f"an input {x.shape} needs a weight (out, *window, in) of as many axes, not {w.shape}"
        )
    count = as_int(groups, "groups")
    if count < 1 or w.shape[0] % count:
        raise InvalidValueError("", f"groups must be positive and divide the {w.shape[0]} output channels, not {count}")
    if x.shape[-1] != count * w.shape[-1]:
        problem = f"the input {x.shape} has {x.shape[-1]} channels, but the weight {w.shape} with groups={count}"
        raise InvalidValueError("", f"{problem} needs {count * w.shape[-1]}; channels go last in both")
    grouped = views.reshape(w, (count, w.shape[0] // count, *w.shape[1:]))
    return views.reshape(x, (*x.shape[:-1], count, w.shape[-1])), grouped


def _applied(wanted: Role, x: Node, w: Node, slides: Slides) -> Node:
    as_shape([x.shape[0], *(slide[wanted] for slide in slides), *w.shape[:2]])
    window, last = range(2, w.ndim - 1), w.ndim - 1

    def real(x: Node, w: Node) -> Node:
        if wanted is Role.IMAGE:
            return _transposed_convolution(views.transpose(w, (*window, 1, 0, last)), x, slides)
        if w.shape[0] == 1 and all(slide == Slide(slide.pixels, 1, slide.pixels) for slide in slides):
            return matmul_rows(x, views.swap_last(views.reshape(w, (w.shape[1], w.shape[-1]))), False)  # pointwise
        return convolution(wanted, x, views.transpose(w, (*window, last, 0, 1)), slides)

    if is_complex(x.dtype):
        a, b, c, d = (part(z) for z in (x, w) for part in (ew.real, ew.imag))
        y = ew.make_complex(*ew.complex_product(real, a, b, c, d))
    else:
        y = ew.cast(real(ew.widen(x), ew.widen(w)), x.dtype)
    return views.reshape(y, (*y.shape[:-2], y.shape[-2] * y.shape[-1]))


def convolved(x: Node, w: Node, stride: Sizes, padding: Padding, dilation: Sizes, mode: Any, value: Any) -> Node:
    rank, taps = x.ndim - 3, w.shape[2:-1]
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    pairs = padding_pairs(padding, x.shape[1:-2], spans(taps, dilations), strides)
    pad_mode = as_padding_mode(mode, value)
    if mode != "zeros":
        fill = {"constant_values": value} if mode == "constant" else {}
        x, pairs = as_node(pad(wrap(x), [(0, 0), *pairs, (0, 0), (0, 0)], pad_mode, **fill)), ((0, 0),) * rank
    return _applied(Role.FEATURES, x, w, slides_over(x.shape[1:-2], taps, strides, dilations, pairs))


def _transposed(x: Node, w: Node, stride: Sizes, padding: Padding, dilation: Sizes, output_padding: Sizes) -> Node:
    rank, positions, taps = x.ndim - 3, x.shape[1:-2], w.shape[2:-1]
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    extras, spanned = per_axis(output_padding, rank, "output_padding", 0), spans(taps, dilations)
    enlarged = tuple(count * step for count, step in zip(positions, strides, strict=True))
    pairs = padding_pairs(padding, enlarged, spanned, strides)
    if isinstance(padding, str) and padding.lower() == "same":
        spanned = tuple(map(max, spanned, strides))
    axes = zip(positions, strides, spanned, pairs, extras, strict=True)
    pixels = tuple((count - 1) * step + span - sum(pair) + extra for count, step, span, pair, extra in axes)
    if any(extent < 1 for extent in pixels):
        raise InvalidValueError("", f"padding {padding!r} leaves an output of size {pixels} from {positions} pixels")
    slides = tuple(map(Slide, pixels, taps, positions, strides, dilations, [before for before, _ in pairs]))
    return _applied(Role.IMAGE, x, w, slides)


def flipped_window(w: Node) -> Node:
    window = w.shape[2:-1]
    return views.window(w, (0, 0, *(taps - 1 for taps in window), 0), (1, 1, *[-1] * len(window), 1), w.shape)


@op
def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    padding_value: ArrayLike = 0,
) -> Array:
    """As `conv2d`, for an input (batch, length, in) and a weight (out, length, in / groups).

    >>> nv.conv1d(nv.ones((8, 10, 3)), nv.ones((16, 3, 3))).shape
    (8, 8, 16)
    """
    return wrap(convolved(*_operands(input, weight, 1, groups), stride, padding, dilation, padding_mode, padding_value))


@op
def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    padding_value: ArrayLike = 0,
) -> Array:
    """Slide a weight (out, height, width, in / groups), unflipped, over an input (batch, height, width, in).

    `padding` is an integer, an integer or a pair (before, after) for each axis, "valid" or "same". `padding_mode` is
    "zeros", "constant" (with `padding_value`), "reflect", "replicate" or "circular". With "same", the size is divided
    by the stride, rounding up, and an odd pixel of padding goes at the end. Integers become the default float.

    >>> nv.conv2d(nv.ones((8, 32, 32, 3)), nv.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (8, 16, 16, 16)
    """
    return wrap(convolved(*_operands(input, weight, 2, groups), stride, padding, dilation, padding_mode, padding_value))


@op
def conv3d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    padding_value: ArrayLike = 0,
) -> Array:
    """As `conv2d`, with three spatial axes: depth, height and width.

    >>> nv.conv3d(nv.ones((1, 4, 4, 4, 3)), nv.ones((5, 3, 3, 3, 3)), padding="same").shape
    (1, 4, 4, 4, 5)
    """
    return wrap(convolved(*_operands(input, weight, 3, groups), stride, padding, dilation, padding_mode, padding_value))


@op
def conv_transpose1d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Array:
    """As `conv_transpose2d`, with one spatial axis.

    >>> nv.conv_transpose1d(nv.ones((1, 4, 3)), nv.ones((5, 2, 3)), stride=2).shape
    (1, 8, 5)
    """
    return wrap(_transposed(*_operands(input, weight, 1, groups), stride, padding, dilation, output_padding))


@op
def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Array:
    """Each input pixel adds a copy of the weight (out, height, width, in / groups) to the result, `stride` apart.

    `padding` crops the result, "same" to `stride` times the input's size, and `output_padding` extends its far ends.

    >>> nv.conv_transpose2d(nv.ones((1, 4, 4, 3)), nv.ones((5, 2, 2, 3)), stride=2).shape
    (1, 8, 8, 5)
    """
    return wrap(_transposed(*_operands(input, weight, 2, groups), stride, padding, dilation, output_padding))


@op
def conv_transpose3d(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Array:
    """As `conv_transpose2d`, with three spatial axes.

    >>> nv.conv_transpose3d(nv.ones((1, 4, 4, 4, 3)), nv.ones((5, 2, 2, 2, 3))).shape
    (1, 5, 5, 5, 5)
    """
    return wrap(_transposed(*_operands(input, weight, 3, groups), stride, padding, dilation, output_padding))


@op
def conv_general(
    input: ArrayLike,
    weight: ArrayLike,
    /,
    stride: Sizes = 1,
    padding: Padding = 0,
    kernel_dilation: Sizes = 1,
    input_dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    *,
    padding_mode: str = "zeros",
    padding_value: ArrayLike = 0,
) -> Array:
    """As `conv2d`, with any number of spatial axes. `input_dilation` spreads the pixels; `flip` reverses the window.

    Two sequences as `padding` are all the axes' padding before, and all after.

    >>> nv.conv_general(nv.ones((1, 4, 3)), nv.ones((5, 2, 3)), input_dilation=2).shape
    (1, 6, 5)
    """
    x, w = _operands(input, weight, None, groups)
    rank, taps = x.ndim - 3, w.shape[2:-1]
    if isinstance(padding, list | tuple) and [len(p) if isinstance(p, Sequence) else 0 for p in padding] == [rank] * 2:
        padding = list(zip(*padding, strict=True))
    gaps, dilations = per_axis(input_dilation, rank, "input_dilation"), per_axis(kernel_dilation, rank, "dilation")
    spanned = spans(taps, dilations)
    if max(gaps) == 1:
        return wrap(
            convolved(x, flipped_window(w) if flip else w, stride, padding, dilations, padding_mode, padding_value)
        )
    as_padding_mode(padding_mode, padding_value)
    if padding_mode != "zeros":
        raise InvalidValueError("", f"with input_dilation the padding is zeros, not {padding_mode!r}")
    strides = per_axis(stride, rank, "stride")
    spread = tuple(max((count - 1) * gap + 1, 0) for count, gap in zip(x.shape[1:-2], gaps, strict=True))
    outer = slides_over(spread, taps, strides, dilations, padding_pairs(padding, spread, spanned, strides))
    slides = tuple(
        Slide((s.positions - 1) * s.stride + 1, s.taps, count, gap, s.dilation, span - 1 - s.before)
        for s, count, gap, span in zip(outer, x.shape[1:-2], gaps, spanned, strict=True)
    )
    y = _applied(Role.IMAGE, x, w if flip else flipped_window(w), slides)
    return wrap(
        views.window(y, (0,) * y.ndim, (1, *strides, 1), (y.shape[0], *(s.positions for s in outer), y.shape[-1]))
    )

"""Convolution, pooling and attention on ONNX's own ops, which runtimes have tuned. Each takes what an `expand` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from itertools import product
from typing import Any

from nuvec._core.base.dtypes import bool_, float32, to_bits
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import are_alike, estimate, is_symbolic, largest, plain, settled
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import OUTPUT, Node, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.convolution import Role
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.pooling import largest_taps
from nuvec._core.primitives.sources import CONSTANT, full, zeros
from nuvec._core.primitives.views import (
    TRANSPOSE,
    UPDATE,
    concat,
    expand,
    move_axis,
    reshape,
    slice_axis,
    transpose,
    update,
    window,
)
from nuvec._core.primitives.windows import Slide, Slides, with_margins
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._onnx.definitions import NATIVE, native
from nuvec.nn.blockwise import Visible, cotangents

_MAX_OPS_BETWEEN = 8  # a bias, a norm and an activation


def _if_finite(x: Node, usual: Callable[[], Node], careful: Callable[[], Node]) -> Node:
    total = native("ReduceSum", [x], (), keepdims=0)
    branches = [trace("cond", [], lambda _, compute=compute: [compute()]) for compute in (usual, careful)]  # type: ignore[misc]
    return outputs(bind_branch(ew.less(ew.absolute(total), math.inf), [], branches))[0]


def _slid(op_type: str, operands: Nodes, channels: int, slides: Slides, afters: Shape, **attributes: Any) -> Node:
    """On (n, channels, *pixels). What the padding `afters` adds to the positions is cut off."""
    spans = [s.pixels + s.before + after - (s.taps - 1) * s.dilation for s, after in zip(slides, afters, strict=True)]
    outer, rank = (operands[0].shape[0], channels), len(slides) + 2
    shape = (*outer, *((span - 1) // s.stride + 1 for span, s in zip(spans, slides, strict=True)))
    attributes |= {"pads": (*(s.before for s in slides), *afters), **_window_attributes(slides)}
    result = native(op_type, operands, shape, **attributes)
    return window(result, (0,) * rank, (1,) * rank, (*outer, *(s.positions for s in slides)), are_alike)


def _window_attributes(slides: Slides) -> dict[str, Any]:
    return {"strides": tuple(s.stride for s in slides), "dilations": tuple(s.dilation for s in slides)}


def _channels_first(x: Node) -> Node:
    """From (n, *pixels, groups, channels)."""
    return move_axis(reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])), x.ndim - 2, 1)


def _channels_last(x: Node, groups: int) -> Node:
    return reshape(move_axis(x, 1, x.ndim - 1), (x.shape[0], *x.shape[2:], groups, x.shape[1] // groups))


def _kernels(weights: Node) -> Node:
    """From (*taps, in, groups, out) to ONNX's (groups * out, in, *taps)."""
    rank = weights.ndim - 3
    moved = transpose(weights, (rank + 1, rank + 2, rank, *range(rank)))
    return reshape(moved, (moved.shape[0] * moved.shape[1], *moved.shape[2:]))


def _cropped(x: Node, starts: Sequence[int], extents: Sequence[int]) -> Node:
    """Along the pixels of (n, *pixels, groups, channels)."""
    return window(x, (0, *starts, 0, 0), (1,) * x.ndim, (x.shape[0], *extents, *x.shape[-2:]), are_alike)


def convolution(inputs: Nodes, wanted: Role, slides: Slides, _: Any) -> Nodes:
    a, b = inputs
    if a.dtype is not float32 or wanted is Role.WEIGHTS or a.ndim > len(slides) + 3:
        return [_by_taps(a, b, wanted, slides)]
    return [_features(a, b, slides) if wanted is Role.FEATURES else _image(a, b, slides)]


def _features(image: Node, weights: Node, slides: Slides) -> Node:
    if not all(type(settled(s.before)) is int and s.before >= 0 for s in slides):
        margins = [s.pixel_margins() for s in slides]
        starts = [largest(-s.before, 0) for s in slides]
        image = with_margins(image, margins, 1)
        image = _cropped(image, starts, [size - start for size, start in zip(image.shape[1:], starts, strict=False)])
        slides = tuple(s._replace(pixels=size, before=0) for s, size in zip(slides, image.shape[1:], strict=False))
        afters = (0,) * len(slides)
    else:
        afters = tuple(_padding_after(*s) for s in slides)
    operands, groups = [_channels_first(image), _kernels(weights)], weights.shape[-2]
    return _channels_last(_slid("Conv", operands, groups * weights.shape[-1], slides, afters, group=groups), groups)


def follows_convolution(x: Node, depth: int = _MAX_OPS_BETWEEN) -> bool:
    """Whether a runtime has it with its channels first."""
    if x.prim is TRANSPOSE:  # pooling's result is a branch's
        return x.ndim > 3 and x.params[0] == (0, *range(2, x.ndim), 1) and x.inputs[0].prim in (NATIVE, OUTPUT)
    return bool(depth and x.prim.scalar) and any(follows_convolution(y, depth - 1) for y in x.inputs)


def pointwise(image: Node, kernels: Node) -> Node:
    """The product of (n, *pixels, in) with (out, in), as the convolution that it was."""
    slides, last = tuple(Slide(size, 1, size) for size in image.shape[1:-1]), image.ndim - 1
    operands = [move_axis(image, last, 1), reshape(kernels, (*kernels.shape, *[1] * len(slides)))]
    return move_axis(_slid("Conv", operands, kernels.shape[0], slides, (0,) * len(slides), group=1), 1, last)


def _padding_after(pixels: int, taps: int, positions: int, stride: int, dilation: int, before: int) -> int:
    """One that gives just these positions for all sizes, or else one that gives at least so many."""
    reach = (taps - 1) * dilation
    needed = settled((positions - 1) * stride + reach + 1 - before - pixels)
    if type(needed) is int:
        return before if needed <= before < needed + stride else max(needed, 0)
    for after in range(estimate(needed) + plain(stride), -1, -1):
        if are_alike([(pixels + before + after - reach - 1) // stride + 1], [positions]):
            return after
    most = max(estimate(needed) + plain(stride), 0)
    return most if needed <= most else 0  # it is, and now a guard says so


def _image(weights: Node, features: Node, slides: Slides) -> Node:
    groups, covered = weights.shape[-2], [(s.positions - 1) * s.stride + (s.taps - 1) * s.dilation + 1 for s in slides]
    operands = [_channels_first(features), _kernels(weights)]
    shape = (features.shape[0], groups * weights.shape[-3], *covered)
    image = _channels_last(native("ConvTranspose", operands, shape, group=groups, **_window_attributes(slides)), groups)
    margins = [
        (largest(-s.before, 0), largest(s.pixels + s.before - n, 0)) for s, n in zip(slides, covered, strict=True)
    ]
    return _cropped(with_margins(image, margins, 1), [largest(s.before, 0) for s in slides], [s.pixels for s in slides])


def _by_taps(a: Node, b: Node, wanted: Role, slides: Slides) -> Node:
    """A matmul for each tap, for what ONNX Runtime's `Conv` does not take."""
    lead, margins = a.ndim - len(slides) - 3, [s.pixel_margins() for s in slides]
    batch, positions = a.shape[:lead], [s.positions for s in slides]
    images, groups = (b if wanted is Role.IMAGE else a).shape[lead], a.shape[-2]
    steps = (*[1] * (lead + 1), *(s.stride for s in slides), 1, 1)

    def rows(x: Node) -> Node:
        return move_axis(reshape(x, (*batch, images * math.prod(positions), groups, x.shape[-1])), lead + 1, lead)

    def unrolled(x: Node) -> Node:
        return reshape(move_axis(x, lead, lead + 1), (*batch, images, *positions, groups, x.shape[-1]))

    def of_tap(weights: Node, number: int) -> Node:
        flat = reshape(weights, (*batch, math.prod(s.taps for s in slides), *weights.shape[-3:]))
        return move_axis(
            reshape(slice_axis(flat, lead, number, number + 1), (*batch, *flat.shape[-3:])), lead + 1, lead
        )

    def seen(image: Node, starts: tuple[int, ...]) -> Node:
        return window(image, starts, steps, (*batch, images, *positions, *image.shape[-2:]), are_alike)

    firsts = [largest(-s.before, 0) for s in slides]
    offsets = [[first + tap * s.dilation for tap in range(s.taps)] for first, s in zip(firsts, slides, strict=True)]
    taps = list(enumerate((*[0] * (lead + 1), *starts, 0, 0) for starts in product(*offsets)))
    if wanted is Role.IMAGE:
        shape = (*batch, images, *(s.pixels for s in slides), groups, a.shape[-3])
        image = with_margins(zeros(a.type.with_shape(shape)), margins, lead + 1)
        for number, starts in taps:
            term = unrolled(matmul(rows(b), move_axis(of_tap(a, number), lead + 2, lead + 1)))
            image = update(image, ew.add(seen(image, starts), term), starts, steps, are_alike)
        return window(image, (*[0] * (lead + 1), *(x for x, _ in margins), 0, 0), (1,) * a.ndim, shape, are_alike)
    image = with_margins(a, margins, lead + 1)
    if wanted is Role.FEATURES:
        return unrolled(fold(ew.add, [matmul(rows(seen(image, starts)), of_tap(b, n)) for n, starts in taps]))
    sums = [matmul(move_axis(rows(seen(image, starts)), lead + 2, lead + 1), rows(b)) for _, starts in taps]
    stacked = concat([expand(move_axis(x, lead, lead + 1), lead) for x in sums], lead)
    return reshape(stacked, (*batch, *(s.taps for s in slides), *stacked.shape[-3:]))


def max_pool(padded: Node, slides: Slides) -> Node:
    """ONNX Runtime's op passes over NaN and -inf, so an image with such a pixel takes the long way."""
    x, own = _unpadded(padded, slides)
    rank, afters = len(slides), tuple(_padding_after(*s) for s in own)
    if any(max(s.before, after) >= s.taps for s, after in zip(own, afters, strict=True)):
        x, own, afters = padded, slides, (0,) * rank
    outer, last = x.shape[: -rank - 1], rank + 1
    images = reshape(x, (math.prod(outer), *x.shape[-last:]))

    def by_taps() -> Node:
        margins = [(s.before, whole.pixels - s.pixels - s.before) for s, whole in zip(own, slides, strict=True)]
        return move_axis(largest_taps([with_margins(images, margins, 1, -math.inf)], slides)[0], last, 1)

    planes = move_axis(images, last, 1)
    pooled = _slid("MaxPool", [planes], x.shape[-1], own, afters, kernel_shape=tuple(s.taps for s in own))
    result = move_axis(_if_finite(planes, lambda: pooled, by_taps), 1, last)
    return reshape(result, (*outer, *result.shape[1:]))


def _unpadded(x: Node, slides: Slides) -> tuple[Node, Slides]:
    """The image that was padded for the pooling, if it was."""
    if x.prim is UPDATE and x.inputs[0].prim is CONSTANT and not is_symbolic((x.inputs[0].params, x.params)):
        (around, image), (starts, steps), first = x.inputs, x.params, x.ndim - len(slides) - 1
        others = [(*y.shape[:first], y.shape[-1]) for y in x.inputs]
        if around.params[0] == to_bits(-math.inf, x.dtype) and set(steps) == {1} and are_alike(*others):
            axes = zip(slides, image.shape[first:], starts[first:], strict=False)
            return image, tuple(s._replace(pixels=pixels, before=before) for s, pixels, before in axes)
    return x, slides


def _visible(inputs: Nodes, causal: bool, window: int | None, is_cached: bool) -> tuple[Array, Array, Array, Visible]:
    q, k, v, lengths, *masks = map(wrap, inputs)
    return q, k, v, Visible(lengths if is_cached else k.shape[-2], causal, window, masks[0] if masks else None)


def _bias(q: Array, keys: int, visible: Visible) -> Array | None:
    """What the scores get added: -inf for a key that does not count."""
    length, causal, window, mask = visible
    columns = ops.arange(keys, device=q.device)
    places = ops.arange(q.shape[-2], device=q.device)[:, None] + (length - q.shape[-2])
    shown = [columns <= places] if causal else [columns < length] if isinstance(length, Array) else []
    shown += [abs(columns - places) < window] if window else []
    bias = None
    if mask is not None:
        if isinstance(length, Array) and mask.shape[-1] > 1:  # a cache's may end after the filled places
            mask = ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])])
        shown, bias = ([*shown, mask], None) if mask.dtype is bool_ else (shown, mask)
    if not shown:
        return bias
    return ops.where(
        fold(ops.logical_and, shown), ops.zeros((), q.dtype, device=q.device) if bias is None else bias, -math.inf
    )


def attention(inputs: Nodes, causal: bool, window: int | None, is_cached: bool, _: Any) -> Nodes:
    """Its sums are a softmax's, so the totals are 1. A NaN means a token that is not finite, or a row with no key."""
    q, k, v, visible = _visible(inputs, causal, window, is_cached)
    k, v, bias = k.astype(q.dtype), v.astype(q.dtype), _bias(q, k.shape[-2], visible)
    scores = q @ k.mT if bias is None else q @ k.mT + bias
    usual = (wrap(native("Softmax", [scores._read()], scores.shape)) @ v)._read()

    def is_finite() -> Array:
        return ops.isfinite(k).all(-1, keepdims=True) & ops.isfinite(v).all(-1, keepdims=True)

    def screened_scores() -> Array:
        spoiled = ops.where(is_finite().mT, scores, math.nan)
        return spoiled if bias is None else ops.where(bias == -math.inf, -math.inf, spoiled)

    def careful() -> Node:
        own = screened_scores()
        weights = ops.exp(own - ops.maximum(own.max(-1, keepdims=True), float(ops.finfo(q.dtype).min)))
        totals = weights.sum(-1, keepdims=True)
        return (weights @ ops.where(is_finite(), v, 0) / ops.where(totals == 0, 1, totals))._read()

    top = ops.logsumexp(screened_scores(), -1, keepdims=True)._read()
    return [top, full(top.type, 1), _if_finite(usual, lambda: usual, careful)]


def attention_gradient(inputs: Nodes, causal: bool, window: int | None, is_cached: bool, _: Any) -> Nodes:
    return [x._read() for x in cotangents(*_visible(inputs[3:], causal, window, is_cached), *map(wrap, inputs[:3]))]

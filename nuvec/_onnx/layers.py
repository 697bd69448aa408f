"""Convolution, pooling and attention on ONNX's own ops, which runtimes have tuned. Each takes what an `expand` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from itertools import product
from typing import Any

from nuvec._core.base.dtypes import bool_, float32
from nuvec._core.base.sizes import are_alike, largest, plain, settled
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import Node, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.convolution import Role
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.pooling import MAX_POOL
from nuvec._core.primitives.sources import full, zeros
from nuvec._core.primitives.views import concat, expand, move_axis, reshape, slice_axis, transpose, update, window
from nuvec._core.primitives.windows import Slides, with_margins
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._onnx.definitions import native
from nuvec.nn.blockwise import Visible, cotangents


def _if_finite(x: Node, usual: Callable[[], Node], careful: Callable[[], Node]) -> Node:
    total = native("ReduceSum", [x], (), keepdims=0)
    branches = [trace("cond", [], lambda _, compute=compute: [compute()]) for compute in (usual, careful)]  # type: ignore[misc]
    return outputs(bind_branch(ew.less(ew.absolute(total), math.inf), [], branches))[0]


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
    """The padding is constant where it can be, and what it adds to the positions is cut off."""
    if not all(type(settled(s.before)) is int and s.before >= 0 for s in slides):
        margins = [s.pixel_margins() for s in slides]
        starts = [largest(-s.before, 0) for s in slides]
        image = with_margins(image, margins, 1)
        image = _cropped(image, starts, [size - start for size, start in zip(image.shape[1:], starts, strict=False)])
        slides = tuple(s._replace(pixels=size, before=0) for s, size in zip(slides, image.shape[1:], strict=False))
        afters = [0] * len(slides)
    else:
        afters = [_padding_after(*s) for s in slides]
    spans = [s.pixels + s.before + after - (s.taps - 1) * s.dilation for s, after in zip(slides, afters, strict=True)]
    positions = [(span - 1) // s.stride + 1 for span, s in zip(spans, slides, strict=True)]
    groups, shape = weights.shape[-2], (image.shape[0], weights.shape[-2] * weights.shape[-1], *positions)
    operands, pads = [_channels_first(image), _kernels(weights)], (*(s.before for s in slides), *afters)
    result = native("Conv", operands, shape, group=groups, pads=pads, **_window_attributes(slides))
    return _cropped(_channels_last(result, groups), [0] * len(slides), [s.positions for s in slides])


def _padding_after(pixels: int, taps: int, positions: int, stride: int, dilation: int, before: int) -> int:
    """One that gives just these positions for all sizes, or else one that gives at least so many."""
    reach = (taps - 1) * dilation
    needed = settled((positions - 1) * stride + reach + 1 - before - pixels)
    if type(needed) is int:
        return before if needed <= before < needed + stride else max(needed, 0)
    most = getattr(needed, "value", needed) + plain(stride)
    fits = (
        n
        for n in range(max(most, 0), -1, -1)
        if are_alike([(pixels + before + n - reach - 1) // stride + 1], [positions])
    )
    return next(fits, most if needed <= max(most, 0) and most >= 0 else 0)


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


def max_pool(inputs: Nodes, slides: Slides) -> Nodes:
    """The windows are inside the image. ONNX Runtime's op passes over NaN and -inf, so these take the long way."""
    (x,), rank = inputs, len(slides)

    def by_taps() -> Node:
        assert MAX_POOL.expand is not None
        return (MAX_POOL.expand(inputs, slides) or inputs)[0]

    if x.dtype.kind != "f" or rank > 3:
        return [by_taps()]
    images, channels, positions = math.prod(x.shape[: -rank - 1]), x.shape[-1], [s.positions for s in slides]
    planes = move_axis(reshape(x, (images, *x.shape[-rank - 1 :])), rank + 1, 1)
    extents = [(s.pixels - (s.taps - 1) * s.dilation - 1) // s.stride + 1 for s in slides]
    taps = tuple(s.taps for s in slides)
    pooled = native("MaxPool", [planes], (images, channels, *extents), kernel_shape=taps, **_window_attributes(slides))
    pooled = window(pooled, (0,) * (rank + 2), (1,) * (rank + 2), (images, channels, *positions), are_alike)
    result = reshape(move_axis(pooled, 1, rank + 1), (*x.shape[: -rank - 1], *positions, channels))
    lowest = native("ReduceMin", [pooled], (), keepdims=0)
    # Padding is -inf, so only the result can tell a window of nothing else: it has the lowest finite float.
    total = native("ReduceSum", [native("Relu", [planes], planes.shape)], (), keepdims=0)
    return [_if_finite(ew.add(total, ew.add(lowest, lowest)), lambda: result, by_taps)]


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

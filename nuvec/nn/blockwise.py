"""Attention one block of keys at a time, with a running softmax, so that memory is linear in the lengths.

Blocks always start at multiples of BLOCK, and a masked key changes no bit. So a query's result does not depend on the
batch, on the other queries, or on whether its keys came from a cache. This is the definition, which the CPU's kernels
follow bit for bit.

A weight of 0 would not hide an infinity or a NaN. So a token that holds one enters the products as zeros, and has NaN
for its scores: it spoils the rows that see it, and no others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import bool_, int32, int64, uint32, uint64
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.control.loop import build_loop, loop_of
from nuvec._core.graph.node import outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.views import stop_gradient
from nuvec._core.scalar.exp_log import LOG2_E
from nuvec._core.scalar.orders import ATTENTION_BLOCK as BLOCK
from nuvec._core.scalar.orders import LOWEST_SCORE
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.random.keys import key_words, random_bits

_UNROLLED_BLOCKS = 2  # so few keys need no loop

Arrays: TypeAlias = Sequence[Array]


class Visible(NamedTuple):
    """Which keys count. The queries stand at the last places before `length`."""

    length: int | Array  # a cache's has the rank of the scores, and may differ between rows of the batch
    causal: bool
    window: int | None  # a query sees only keys that are fewer places away
    mask: Array | None  # bool or additive. Each of its last two axes has the size of the scores', or 1


def padded_length(length: int) -> int:
    """The number of keys at which attention need not copy them into whole blocks."""
    return length if length <= BLOCK else round_up(length, BLOCK)


def running_sums(q: Array, k: Array, v: Array, visible: Visible, dropout: float = 0.0) -> Arrays:
    """For each query: its top score, the sum of its weights `exp(score - top)`, and that of the weighted values.

    They have the dtype and the batch axes of `q`. The top has no derivative, as the quotient does not depend on it.
    """
    by_rows = _by_rows(q, k, visible)
    if dropout:  # a random key for each query, so that the backward pass can draw a block's weights again
        by_rows["seeds"] = wrap(random_bits(key_words(None, q.device), (*q.shape[:-1], 1), uint64))

    def rows(_: Arrays, blocks: Arrays) -> Arrays:
        own = dict(zip(by_rows, blocks, strict=True))
        top, total, sums = _sums_of_rows(k, v, visible._replace(mask=own.pop("mask", visible.mask)), dropout, **own)
        # This stops a spoiled row's NaN cotangent, which a weight of 0 would pass on to the values that it masks.
        return top, total, ops.where(ops.isnan(total), np.nan, sums) if dropout else sums

    if q.shape[-2] <= BLOCK or k.shape[-2] <= _UNROLLED_BLOCKS * BLOCK:
        return rows([], list(by_rows.values()))
    return [_joined(x, q) for x in _loop(rows, [], [_blocks(x, -2) for x in by_rows.values()])]


def _sums_of_rows(
    k: Array, v: Array, visible: Visible, dropout: float, q: Array, places: Array, seeds: Array | None = None
) -> Arrays:
    def step(carry: Arrays, blocks: Arrays) -> Arrays:
        if is_cached:  # so that a step costs time for the filled blocks only
            blocks = [*_screened(blocks[0], blocks[1], q), *blocks[2:]]
        keys, values, is_finite, columns, *masks = blocks
        scores = ops.where(is_finite.mT & is_usable, q @ keys.astype(q.dtype).mT, np.nan)
        scores = _masked(scores, places, columns, visible, *masks)
        top = ops.maximum(wrap(stop_gradient(scores._read())).max(-1, keepdims=True), carry[0] if carry else lowest)
        weights = _weights(scores - top)
        kept = weights
        if seeds is not None:  # in a spoiled row, even the weights of masked keys are NaN
            kept = ops.where(_is_kept(seeds, columns, dropout) & (scores != -np.inf), weights, 0)
        total, result = weights.sum(-1, keepdims=True) * (1 - dropout), kept @ values.astype(q.dtype)
        if not carry:
            return top, total, result
        shrink = _weights(carry[0] - top)
        if seeds is not None:  # its NaN would reach the gradients of all earlier values
            shrink = ops.where(ops.isnan(shrink), 0, shrink)
        return top, carry[1] * shrink + total, carry[2] * shrink + result

    lowest = float(np.finfo(q.dtype).min)  # not -inf, so that a row with no visible key gives zeros
    is_cached, window = isinstance(visible.length, Array), visible.window
    # A bad query enters as zeros too, or it would spoil the gradients of keys that it does not see. The kernels, which
    # have no dropout, multiply an infinite one as it is.
    is_usable = (ops.isfinite(q) if dropout else ~ops.isnan(q)).all(-1, keepdims=True)
    q = ops.where(is_usable, q, 0)
    by_keys = _by_keys((k, v) if is_cached else _screened(k, v, q), places, visible)
    carry: Arrays = ()
    if len(by_keys[0]) <= (1 if is_cached else _UNROLLED_BLOCKS):
        for number in range(len(by_keys[0])):
            carry = step(carry, [x[number] for x in by_keys])
        return carry
    starts = ((1, lowest), (1, 0), (v.shape[-1], 0))
    carry = [ops.full((*q.shape[:-1], width), value, q.dtype, device=q.device) for width, value in starts]
    count, most = _blocks_seen(k, places, visible), (q.shape[-2] + (window or 0) * (2 - visible.causal)) // BLOCK + 2
    if window and most < len(by_keys[0]) and places.size == q.shape[-2]:
        first = ops.clip((places.ravel()[0] - window + 1) // BLOCK, 0, len(by_keys[0]) - most)
        by_keys, count = [x[first + ops.arange(most, device=q.device)] for x in by_keys], ops.maximum(count - first, 0)
    return _loop(step, carry, by_keys, count)


def cotangents(q: Array, k: Array, v: Array, visible: Visible, top: Array, d_total: Array, d_sums: Array) -> Arrays:
    """Those of `q`, `k` and `v` from those of the sums, all with the batch axes of `q`. Not for a cache.

    `top` must be NaN where the total is. Such a row spoils only the keys that it sees.
    """
    (k, v, _), (q, d_sums, is_finite) = _screened(k, v, q), _screened(q, d_sums, q)

    def rows(carry: Arrays, blocks: Arrays) -> Arrays:
        top, d_total, d_sums, q, places, *masks = blocks
        own = visible._replace(mask=masks[0]) if masks else visible

        def step(d_q: Arrays, blocks: Arrays) -> Arrays:
            keys, values, columns, *masks = blocks
            scores = _masked(q @ keys.astype(q.dtype).mT, places, columns, own, *masks)
            weights = ops.where(scores == -np.inf, 0, _weights(scores - top))
            d_scores = ops.where(weights == 0, 0, weights * (d_sums @ values.astype(q.dtype).mT + d_total))
            return d_q[0] + d_scores @ keys.astype(q.dtype), d_scores.mT @ q, weights.mT @ d_sums

        d_q, d_k, d_v = _loop(step, [ops.zeros_like(q)], _by_keys((k, v), places, own), _blocks_seen(k, places, own))
        return carry[0] + d_k, carry[1] + d_v, d_q

    zeros = [_blocks(ops.zeros(q.shape[:-2] + x.shape[-2:], q.dtype, device=q.device), -2) for x in (k, v)]
    padding = [(0, 0)] * (q.ndim - 2) + [(0, padded_length(q.shape[-2]) - q.shape[-2]), (0, 0)]
    top = ops.pad(ops.where(is_finite, top, np.nan), padding, constant_values=np.inf)  # so padding has no weights
    by_rows = [_blocks(x, -2) for x in (top, d_total, d_sums, *_by_rows(q, k, visible).values())]
    d_k, d_v, d_q = _loop(rows, zeros, by_rows)
    return _joined(d_q, q), _joined(d_k, k), _joined(d_v, v)


def _by_rows(q: Array, k: Array, visible: Visible) -> dict[str, Array]:
    count, mask = q.shape[-2], visible.mask
    index = int32 if count + k.shape[-2] < 1 << 30 else int64  # narrow integers are compared in fewer instructions
    places = (ops.arange(count, device=q.device)[:, None] + (visible.length - count)).astype(index)
    return {"q": q, "places": places} | ({"mask": mask} if mask is not None and mask.shape[-2] > 1 else {})


def _screened(a: Array, b: Array, q: Array) -> Arrays:
    """Both, with zeros for each row that is not finite in either; and which rows are finite in the dtype of `q`."""
    in_a, in_b = (ops.isfinite(x.astype(q.dtype)).all(-1, keepdims=True) for x in (a, b))
    return ops.where(is_finite := in_a & in_b, a, 0), ops.where(is_finite, b, 0), is_finite


def _by_keys(arrays: Arrays, places: Array, visible: Visible) -> list[Array]:
    size, mask = arrays[0].shape[-2], visible.mask
    columns = ops.arange(padded_length(size), dtype=places.dtype, device=places.device)
    found = [*(_blocks(x, -2) for x in arrays), _blocks(columns, -1)]
    if mask is not None and mask.shape[-1] > 1:  # a cache's may end after the filled places
        found.append(_blocks(ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, size - mask.shape[-1])]), -1))
    return found


def _blocks_seen(k: Array, places: Array, visible: Visible) -> int | Array:
    (length, causal, window, _), end = visible, k.shape[-2]
    if not (causal or window or isinstance(length, Array)):
        return ceil_div(end, BLOCK)
    filled = ops.minimum(length.max(), end) if isinstance(length, Array) else end
    return (ops.clip(places.max() + (1 if causal else window or end), 0, filled) + (BLOCK - 1)) // BLOCK


def _masked(scores: Array, places: Array, columns: Array, visible: Visible, *masks: Array) -> Array:
    length, causal, window, mask = visible
    if (part := masks[0] if masks else mask) is not None:
        is_shown, scores = (part, scores) if part.dtype is bool_ else (part != -np.inf, scores + part)
        scores = ops.where(is_shown, scores, -np.inf)
    if causal or isinstance(length, Array) or length < padded_length(length):
        scores = ops.where(columns <= places if causal else columns < length, scores, -np.inf)
    return ops.where(abs(columns - places) < window, scores, -np.inf) if window else scores


def _weights(x: Array) -> Array:
    return ops.where(x < LOWEST_SCORE[x.dtype.itemsize], 0, ops.exp2(x * LOG2_E))  # a shorter recipe than `exp`


def _is_kept(seeds: Array, columns: Array, dropout: float) -> Array:
    low, high, counter = (x.astype(uint32)._read() for x in ops.broadcast_arrays(seeds, seeds >> 32, columns))
    return wrap(ew.threefry(low, high, counter, counter, uint32)) >> 8 >= round(dropout * 2**24)


def _blocks(x: Array, axis: int) -> Array:
    return wrap(views.blocks(x._read(), axis + x.ndim, min(x.shape[axis], BLOCK)))


def _joined(blocks: Array, like: Array) -> Array:
    return wrap(views.joined_blocks(blocks._read(), blocks.ndim - 3, like.shape[-2]))


def _loop(
    step: Callable[[Arrays, Arrays], Arrays], carry: Arrays, xs: Arrays, count: int | Array | None = None
) -> Arrays:
    """A `scan` of only the first `count` rows. `step` gives the carry, then the rows to stack; so does this."""

    def body(_: Nodes, carried: Nodes, rows: Nodes) -> Nodes:
        return [x._read() for x in step(list(map(wrap, carried)), list(map(wrap, rows)))]

    count = len(xs[0]) if count is None else count
    like = loop_of(len(xs[0]))._replace(is_partial=isinstance(count, Array) or count < len(xs[0]))
    trips = ops.asarray(count, int64, device=xs[0].device)._read()
    loop = build_loop(like, trips, [], [x._read() for x in carry], [x._read() for x in xs], body, "attention")
    return list(map(wrap, outputs(loop)))

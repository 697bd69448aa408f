"""Attention one block of keys at a time, with a running softmax, so that memory is linear in the lengths.

Blocks always start at multiples of BLOCK, and a masked key changes no bit. So a query's result does not depend on the
batch, on the other queries, or on whether its keys came from a cache.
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
from nuvec._core.scalar.orders import ATTENTION_BLOCK as BLOCK
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.random.keys import key_words, random_bits

_UNROLLED_BLOCKS = 2  # so few keys need no loop, and their scores are kept for the backward pass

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


def attend(q: Array, k: Array, v: Array, visible: Visible, dropout: float = 0.0) -> Array:
    """`softmax(q @ k.mT) @ v`, in the dtype of `q`, whose batch axes are the result's."""
    count, mask = q.shape[-2], visible.mask
    index = int32 if count + k.shape[-2] < 1 << 30 else int64  # narrow integers are compared in fewer instructions
    by_rows = {"q": q, "places": (ops.arange(count, device=q.device)[:, None] + (visible.length - count)).astype(index)}
    if mask is not None and mask.shape[-2] > 1:
        by_rows["mask"] = mask
    if dropout:  # a random key for each query, so that the backward pass can draw a block's weights again
        by_rows["seeds"] = wrap(random_bits(key_words(None, q.device), (*q.shape[:-1], 1), uint64))

    def rows(_: Arrays, blocks: Arrays) -> Arrays:
        own = dict(zip(by_rows, blocks, strict=True))
        return [_attend_rows(k, v, visible._replace(mask=own.pop("mask", mask)), dropout, **own)]

    if count <= BLOCK or k.shape[-2] <= _UNROLLED_BLOCKS * BLOCK:
        return rows([], list(by_rows.values()))[0]
    (stacked,) = _loop(rows, [], [_blocks(x, -2) for x in by_rows.values()], ceil_div(count, BLOCK))
    return wrap(views.joined_blocks(stacked._read(), q.ndim - 2, count))


def _attend_rows(
    k: Array, v: Array, visible: Visible, dropout: float, q: Array, places: Array, seeds: Array | None = None
) -> Array:
    length, causal, window, mask = visible
    size = k.shape[-2]

    def step(carry: Arrays, blocks: Arrays) -> Arrays:
        keys, values, columns, *masks = blocks
        if isinstance(length, Array):  # a weight of 0 would not hide NaN, which dropped tokens may hold
            keys, values = (ops.where(columns[:, None] < length, x, 0) for x in (keys, values))
        scores = q @ keys.astype(q.dtype).mT
        if (part := masks[0] if masks else mask) is not None:
            scores = ops.where(part, scores, -np.inf) if part.dtype is bool_ else scores + part
        if causal or isinstance(length, Array) or length < padded_length(size):
            scores = ops.where(columns <= places if causal else columns < length, scores, -np.inf)
        if window:
            scores = ops.where(abs(columns - places) < window, scores, -np.inf)
        top = ops.maximum(wrap(stop_gradient(scores._read())).max(-1, keepdims=True), carry[0] if carry else lowest)
        weights = ops.exp(scores - top)
        kept = weights if seeds is None else ops.where(_is_kept(seeds, columns, dropout), weights, 0)
        total, result = weights.sum(-1, keepdims=True), kept @ values.astype(q.dtype)
        if not carry:
            return top, total, result
        shrink = ops.exp(carry[0] - top)
        return top, carry[1] * shrink + total, carry[2] * shrink + result

    lowest = float(np.finfo(q.dtype).min)  # not -inf, so that a row with no visible key gives zeros
    columns = ops.arange(padded_length(size), dtype=places.dtype, device=q.device)
    by_keys = [_blocks(k, -2), _blocks(v, -2), _blocks(columns, -1)]
    if mask is not None and mask.shape[-1] > 1:  # a cache's may end after the filled places
        by_keys.append(_blocks(ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, size - mask.shape[-1])]), -1))
    carry: Arrays = ()
    if size <= (BLOCK if isinstance(length, Array) else _UNROLLED_BLOCKS * BLOCK):
        for number in range(len(by_keys[0])):
            carry = step(carry, [x[number] for x in by_keys])
    else:
        starts = ((1, lowest), (1, 0), (v.shape[-1], 0))
        carry = [ops.full((*q.shape[:-1], width), value, q.dtype, device=q.device) for width, value in starts]
        end: int | Array = size
        if causal or window or isinstance(length, Array):
            reach = places.max() + (1 if causal else window or size)
            end = ops.clip(ops.minimum(reach, ops.max(length) if isinstance(length, Array) else size), 0, size)
        count = (end + (BLOCK - 1)) // BLOCK
        most = (q.shape[-2] + (window or size) * (2 - causal)) // BLOCK + 2
        if window and most < len(by_keys[0]) and places.size == q.shape[-2]:
            first = ops.clip((places.ravel()[0] - window + 1) // BLOCK, 0, len(by_keys[0]) - most)
            by_keys, count = (
                [x[first + ops.arange(most, device=q.device)] for x in by_keys],
                ops.maximum(count - first, 0),
            )
        carry = _loop(step, carry, by_keys, count)
    _, total, result = carry
    total = total * (1 - dropout) if dropout else total
    return (result + 0.0) / ops.where(total == 0, 1, total)  # a masked block may or may not have turned -0.0 to 0.0


def _is_kept(seeds: Array, columns: Array, dropout: float) -> Array:
    low, high, counter = (x.astype(uint32)._read() for x in ops.broadcast_arrays(seeds, seeds >> 32, columns))
    return wrap(ew.threefry(low, high, counter, counter, uint32)) >> 8 >= round(dropout * 2**24)


def _blocks(x: Array, axis: int) -> Array:
    return wrap(views.blocks(x._read(), axis + x.ndim, min(x.shape[axis], BLOCK)))


def _loop(step: Callable[[Arrays, Arrays], Arrays], carry: Arrays, xs: Arrays, count: int | Array) -> Arrays:
    """A `scan` of only the first `count` rows. `step` gives the carry, then the rows to stack; so does this."""

    def body(_: Nodes, carried: Nodes, rows: Nodes) -> Nodes:
        return [x._read() for x in step(list(map(wrap, carried)), list(map(wrap, rows)))]

    like = loop_of(len(xs[0]))._replace(is_partial=isinstance(count, Array) or count < len(xs[0]))
    trips = ops.asarray(count, int64, device=xs[0].device)._read()
    loop = build_loop(like, trips, [], [x._read() for x in carry], [x._read() for x in xs], body, "attention")
    return list(map(wrap, outputs(loop)))

"""Attention one block of keys at a time, with a running softmax, so that memory is linear in the lengths.

Blocks always start at multiples of BLOCK, and a masked key changes no bit. So a query's result does not depend on the
batch, on the other queries, or on whether its keys came from a cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import bool_, int32, int64
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.control.loop import build_loop, loop_of
from nuvec._core.graph.node import outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.primitives import views
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap

BLOCK = 128
_UNROLLED_BLOCKS = 2  # so few keys need no loop, and their scores are kept for the backward pass

Arrays: TypeAlias = Sequence[Array]


class Visible(NamedTuple):
    """Which keys count. The queries stand at the last places before `length`."""

    length: int | Array
    causal: bool
    mask: Array | None  # bool or additive. Each of its last two axes has the size of the scores', or 1


def padded_length(length: int) -> int:
    """The number of keys at which attention need not copy them into whole blocks."""
    return length if length <= BLOCK else round_up(length, BLOCK)


def attend(q: Array, k: Array, v: Array, visible: Visible) -> Array:
    """`softmax(q @ k.mT) @ v`, in the dtype of `q`, whose batch axes are the result's."""
    count, mask = q.shape[-2], visible.mask
    if mask is not None and not isinstance(visible.length, Array):  # a cache is too large to copy
        k, v = _only(_is_seen(mask, k), k, v)
    index = int32 if count + k.shape[-2] < 1 << 30 else int64  # narrow integers are compared in fewer instructions
    places = (ops.arange(count, device=q.device)[:, None] + (visible.length - count)).astype(index)
    if count <= BLOCK or k.shape[-2] <= _UNROLLED_BLOCKS * BLOCK:
        return _attend_rows(q, k, v, places, visible)

    def rows(_: Arrays, blocks: Arrays) -> Arrays:
        own = visible._replace(mask=blocks[2]) if blocks[2:] else visible
        return [_attend_rows(blocks[0], k, v, blocks[1], own)]

    by_rows = [q, places, *([mask] if mask is not None and mask.shape[-2] > 1 else [])]
    (stacked,) = _loop(rows, [], [_blocks(x, -2) for x in by_rows], ceil_div(count, BLOCK))
    return wrap(views.joined_blocks(stacked._read(), q.ndim - 2, count))


def _is_seen(mask: Array, keys: Array) -> Array:
    """Whether the mask shows each key to any query that it serves."""
    shown = (mask if mask.dtype is bool_ else mask != -np.inf).any(-2)
    sizes = (1,) * (mask.ndim - keys.ndim) + keys.shape[-mask.ndim : -2]
    return shown.any([axis for axis, size in enumerate(sizes) if size == 1], keepdims=True)


def _only(is_used: Array, keys: Array, values: Array) -> list[Array]:
    """Zeros for the other tokens. A weight of 0 would not hide NaN, which padding and dropped tokens may hold."""
    return [ops.where(is_used[..., None], x, 0) for x in (keys, values)]


def _attend_rows(q: Array, k: Array, v: Array, places: Array, visible: Visible) -> Array:
    length, causal, mask = visible
    size = k.shape[-2]
    has_unused_keys = isinstance(length, Array) or length < padded_length(size)

    def step(carry: Arrays, blocks: Arrays) -> Arrays:
        keys, values, columns, *masks = blocks
        scores = q @ keys.astype(q.dtype).mT
        if (part := masks[0] if masks else mask) is not None:
            scores = ops.where(part, scores, -np.inf) if part.dtype is bool_ else scores + part.astype(q.dtype)
        if causal or has_unused_keys:
            scores = ops.where(columns <= places if causal else columns < length, scores, -np.inf)
        top = ops.maximum(wrap(stop_gradient(scores._read())).max(-1, keepdims=True), carry[0] if carry else lowest)
        weights = ops.exp(scores - top)
        total, result = weights.sum(-1, keepdims=True), weights @ values.astype(q.dtype)
        if not carry:
            return top, total, result
        shrink = ops.exp(carry[0] - top)
        return top, carry[1] * shrink + total, carry[2] * shrink + result

    def last_step(carry: Arrays, blocks: Arrays) -> Arrays:
        """Only this block of a cache reaches past the filled places."""
        keys, values, columns, *masks = blocks
        return step(carry, [*_only(columns < length, keys, values), columns, *masks])

    lowest = float(np.finfo(q.dtype).min)  # not -inf, so that a row with no visible key gives zeros
    columns = ops.arange(padded_length(size), dtype=places.dtype, device=q.device)
    by_keys = [_blocks(k, -2), _blocks(v, -2), _blocks(columns, -1)]
    by_keys += [_blocks(mask, -1)] if mask is not None and mask.shape[-1] > 1 else []
    carry: Arrays = ()
    if isinstance(length, Array) and size <= BLOCK:
        carry = last_step(carry, [x[0] for x in by_keys])
    elif not isinstance(length, Array) and size <= _UNROLLED_BLOCKS * BLOCK:
        for number in range(len(by_keys[0])):
            carry = step(carry, [x[number] for x in by_keys])
    else:
        starts = ((1, lowest), (1, 0), (v.shape[-1], 0))
        carry = [ops.full((*q.shape[:-1], width), value, q.dtype, device=q.device) for width, value in starts]
        end = ops.maximum(places.max() + 1, 0) if causal else length
        if isinstance(length, Array):
            last = ops.clip((end - 1) // BLOCK, 0, len(by_keys[0]) - 1)
            carry = last_step(_loop(step, carry, by_keys, last), [x[last] for x in by_keys])
        else:
            carry = _loop(step, carry, by_keys, (end + (BLOCK - 1)) // BLOCK)
    _, total, result = carry
    return (result + 0.0) / ops.where(total == 0, 1, total)  # a masked block may or may not have turned -0.0 to 0.0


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

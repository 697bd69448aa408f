"""The loops of the forward and the backward pass, and their tasks. Both touch only the keys that their rows can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, prod
from operator import add

import numpy as np

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.attention.blocks import RUN, STEPS, Blocks, Form, Matrix
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.base.sizes import largest, smallest
from nuvec._core.scalar.orders import ATTENTION_BLOCK as BLOCK

_TILE_ROWS, _STRIP_ROWS, _TASK_ROWS = 6, 12, 264  # in registers, in L1 and in L2
_LONGEST_PART = 2048  # rows and keys of a backward task, so that Ctrl-C need not wait long
_FMAS_PER_NS = 24


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    """An array is (*batch, heads, rows, columns). An input's axis of 1 stands for all."""
    (causal, window, _, types), views = step.params, [*step.outputs, *step.inputs]
    is_backward = len(types) > 5
    q, _, v, _, *masks = types[3 * is_backward :]
    (*batch, heads, count, dims), (size, value_dims) = q.shape, v.shape[-2:]
    size = min([size, *(mask.shape[-1] for mask in masks if mask.shape[-1] > 1)])
    batch, heads = ([*batch, heads], 1) if is_backward else (batch, heads)
    args, reach = list[int](), (window or count + size) - 1
    for view in views:
        pairs = zip(view.layout.shape, view.layout.strides, strict=True)
        *outer, row, column = (stride * view.buffer.dtype.itemsize * (extent > 1) for extent, stride in pairs)
        args += [start(view), *outer, *[0] * is_backward, row, column]
    args += [count, size, reach, 0 if causal else reach]
    dtypes, rows = [q.dtype] * 3 + [each.dtype for each in types], heads * count
    is_dense = [view.layout.strides[-1] == 1 and view.layout.shape[-1] > 1 for view in views]
    height = STEPS if is_backward else min(rows, _TILE_ROWS)
    form = Form(tuple(zip(dtypes, is_dense, strict=True)), bool(masks), len(batch), heads, dims, value_dims, height)
    code = routine(_backward if is_backward else _forward, form)
    shapes = (_backward_scratch if is_backward else _forward_scratch)(form)
    scratch = sum(form.bytes_of(*shape) for shape in shapes)
    nanoseconds = prod(batch) * (rows + 4) * smallest(size, 2 * reach + 1) * (dims + value_dims + 32) / _FMAS_PER_NS
    parts = ceil_div(2 * get_num_threads(), prod(batch))
    if not is_backward:
        parts = largest(ceil_div(rows, _TASK_ROWS), smallest(parts, rows // _STRIP_ROWS))
        share = round_up(ceil_div(rows, parts), _STRIP_ROWS)
        parts = ceil_div(rows, share)
        yield Call(code, [*args, share, *batch, parts], prod(batch) * parts, nanoseconds, scratch)
        return
    # Sums go over rows and over keys in order, so a head's squares can run together only along an antidiagonal.
    share = smallest(round_up(ceil_div(largest(count, size), 2 * parts - 1), BLOCK), _LONGEST_PART)
    down, across = ceil_div(count, share), ceil_div(size, share)
    for wave in range(down + across - 1):
        first, parts = max(wave - across + 1, 0), min(wave + 1, down, across, down + across - 1 - wave)
        words = [*args, share, first, wave, *batch, parts]
        yield Call(code, words, prod(batch) * parts, 2.5 * nanoseconds * parts / (down * across), scratch)


def _strip_rows(form: Form) -> int:
    return _STRIP_ROWS if form.height == _TILE_ROWS else form.height


def _forward_scratch(form: Form) -> list[tuple[int, int]]:
    rows, strip = _TASK_ROWS if form.height == _TILE_ROWS else form.height, _strip_rows(form)
    by_rows = [(rows, columns) for columns in (0, 0, form.value_dims, form.dims)]
    return [*by_rows, (round_up(form.dims, STEPS), BLOCK), (BLOCK, form.value_dims), (strip, BLOCK), (strip, 0)]


def _forward(form: Form) -> Module:
    """A task takes a share of the query rows through one block of keys after another."""
    blocks = Blocks(form, _forward_scratch(form))
    fn, share = blocks.fn, blocks.kernel.next_integer()
    tops, totals, sums, queries, keys, values, scores, shrinks = blocks.matrices
    strip = _strip_rows(form)
    with blocks.tasks() as part:
        every = blocks.count * form.heads
        first = ((every - 1) // share - part) * share  # later rows see more, so they go first
        count = (every - first).min(share)
        padded = (count + (form.height - 1)) // form.height * form.height
        blocks.copy_in(queries, blocks.q, first, (0, count), form.height)
        with fn.loop(0, (count + (strip - 1)) // strip * strip) as row:
            tops.at(row).store(fn.const(float(np.finfo(blocks.dtype).min), blocks.element))
            totals.at(row).store(fn.const(0, blocks.element))
            sums.at(row).store(fn.const(0, blocks.element, sums.row))
        earliest, end = blocks.visible(first, first + count - 1, 0, blocks.size)
        with fn.loop(earliest & -BLOCK, end, BLOCK) as block:
            low, high = blocks.visible(first, first + count - 1, block)
            blocks.transpose_in(keys, blocks.k, form.dims, block, low, high)
            blocks.copy_in(values, blocks.v, block, (low & -STEPS, high), STEPS, keys.transposed())
            with fn.loop(0, padded, _STRIP_ROWS) as top:
                rows = (padded - top).min(_STRIP_ROWS)
                low, high = seen = blocks.visible(first + top, first + top + rows - 1, block)
                with fn.when(low < high):
                    blocks.multiply(queries.at(top), keys, scores, ((0, rows), (0, form.dims), seen))
                    blocks.mask(scores, first + top, rows, block, low, high)
                    _softmax(blocks, scores, rows, seen, tops.at(top), totals.at(top), shrinks)
                    blocks.multiply(scores, values, sums.at(top), ((0, rows), seen, (0, form.value_dims)), shrinks)
        for matrix, result in zip((tops, totals, sums), blocks.arrays, strict=False):
            blocks.copy_out(matrix, result, first, count)
    return blocks.kernel.module


def _softmax(
    blocks: Blocks, scores: Matrix, rows: Value, seen: tuple[Value, Value], tops: Matrix, totals: Matrix, news: Matrix
) -> None:
    """Turns a strip's scores into weights, and leaves in `news` the factors by which the rows' earlier sums shrink.

    Each stage has a loop of its own, so that no row waits for its maximum or its sum.
    """
    fn, runs, strip = blocks.fn, (seen[0] & -RUN, seen[1], RUN), _strip_rows(blocks.form)
    old_tops, old_totals = tops.load(strip), totals.load(strip)
    with fn.loop(0, rows) as row:
        largest = fn.variable(tops.at(row).load().splat(RUN))
        with fn.loop(*runs) as column:
            largest.set(largest.get().max(scores.at(row, column).load(RUN)))
        tops.at(row).store(_folded(largest.get(), Value.max))
    with fn.loop(0, rows) as row, fn.loop(*runs) as column:
        scores.at(row, column).store(blocks.weight(scores.at(row, column).load(RUN) - tops.at(row).load()))
    with fn.loop(0, rows) as row:
        even, odd = (fn.variable(fn.const(0, blocks.element, RUN)) for _ in range(2))  # the halves of a sum's lanes
        with fn.loop(*runs) as column:
            longer = even.get() + scores.at(row, column).load(RUN)
            even.set(odd.get())
            odd.set(longer)
        totals.at(row).store(_folded(even.get() + odd.get(), add))
    news.store(blocks.weight(old_tops - tops.load(strip)))
    totals.store(old_totals * news.load(strip) + totals.load(strip))


def _folded(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while x.lanes > 1:
        x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
    return x.lane(0)


def _backward_scratch(form: Form) -> list[tuple[int, int]]:
    dims, value_dims = form.dims, form.value_dims
    whole = [(BLOCK, columns) for columns in (dims, dims, value_dims, 0, 0, value_dims, dims, dims, BLOCK, BLOCK)]
    return [*whole, (round_up(dims, STEPS), BLOCK), (round_up(value_dims, STEPS), BLOCK)]


def _backward(form: Form) -> Module:
    """A task adds what one square of query rows and keys gives to the cotangents of q, k and v."""
    blocks = Blocks(form, _backward_scratch(form))
    fn, (share, first_part, wave) = blocks.fn, [blocks.kernel.next_integer() for _ in range(3)]
    d_q, d_k, d_v, tops, d_totals, d_sums, queries, keys, weights, d_scores, keys_t, values_t = blocks.matrices
    copies = list(zip(blocks.matrices, blocks.arrays, strict=False))  # up to the keys, both have the same order
    by_rows, by_keys = [copies[0], *copies[3:7]], [*copies[1:3], copies[7]]  # each with the results first
    with blocks.tasks() as part:
        top, left = (first_part + part) * share, (wave - first_part - part) * share
        bottom, right = blocks.count.min(top + share), blocks.size.min(left + share)
        for results, is_new, span in (
            (by_rows[:1], left.eq(0), (top, bottom)),
            (by_keys[:2], top.eq(0), (left, right)),
        ):
            with fn.when(is_new), fn.loop(*span) as row:
                for matrix, result in results:
                    result.row(row).store(fn.const(0, blocks.element, matrix.columns))
        earliest, end = blocks.visible(top, bottom - 1, 0, right)
        with fn.loop(left.max(earliest & -BLOCK), end, BLOCK) as block:
            length = (right - block).min(BLOCK)
            for matrix, array in by_keys:
                blocks.copy_in(matrix, array, block, (0, length), STEPS, matrix is keys)
            blocks.transpose_in(keys_t, blocks.k, form.dims, block, fn.const(0), length)
            blocks.transpose_in(values_t, blocks.v, form.value_dims, block, fn.const(0), length)
            with fn.loop(top, bottom, BLOCK) as first:
                count = (bottom - first).min(BLOCK)
                low, high = blocks.visible(first, first + count - 1, block)
                with fn.when(low < high):
                    for matrix, array in by_rows:
                        blocks.copy_in(
                            matrix, array, first, (0, count), STEPS, (matrix is queries or matrix is d_sums) and tops
                        )
                    with fn.loop(count, (count + (STEPS - 1)) & -STEPS) as row:  # so that padding has no weights
                        tops.at(row).store(fn.const(inf, blocks.element))
                    with fn.loop(0, count, RUN) as strip:
                        rows = ((count - strip).min(RUN) + (STEPS - 1)) & -STEPS
                        seen = blocks.visible(first + strip, first + strip + rows - 1, block)
                        p, d_p = weights.at(strip), d_scores.at(strip)
                        blocks.multiply(queries.at(strip), keys_t, p, ((0, rows), (0, form.dims), seen))
                        blocks.multiply(d_sums.at(strip), values_t, d_p, ((0, rows), (0, form.value_dims), seen))
                        blocks.mask(p, first + strip, rows, block, *seen)
                        with fn.loop(0, rows) as row, fn.loop(seen[0] & -RUN, seen[1], RUN) as column:
                            score = p.at(row, column).load(RUN)
                            weight = score.eq(-inf).select(0, blocks.weight(score - tops.at(strip + row).load()))
                            slope = d_p.at(row, column).load(RUN) + d_totals.at(strip + row).load()
                            p.at(row, column).store(weight)
                            d_p.at(row, column).store(weight.eq(0).select(0, weight * slope))
                        blocks.multiply(d_p, keys, d_q.at(strip), ((0, rows), seen, (0, form.dims)), True)
                    with fn.loop(low & -RUN, high, RUN) as run:
                        # The strips that reach these keys, and so have written their part of the run.
                        place = block + run + blocks.count - blocks.length - first
                        steps = (
                            (place - blocks.ahead).max(0) & -RUN,
                            ((place + blocks.behind + 2 * RUN - 1) & -RUN).min(count),
                        )
                        for a, b, c in ((weights, d_sums, d_v), (d_scores, queries, d_k)):
                            blocks.multiply(
                                a.transposed(), b, c, ((run, high.min(run + RUN)), steps, (0, c.columns)), True
                            )
                    blocks.copy_out(*by_rows[0], first, count)
            for matrix, result in by_keys[:2]:
                blocks.copy_out(matrix, result, block, length)
    return blocks.kernel.module

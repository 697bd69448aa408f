"""Attention as one kernel, with the bits of `nn.blockwise`.

A task takes the query rows of heads that share their keys, token by token. It copies one block of keys and values after
another into scratch, and touches only those that its rows can see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from nuvec._backends.cpu.ir import BYTES, Module, Operand, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, lane_count, transpose
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType, bool_, is_half, uint16
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.scalar import exp_log, halves
from nuvec._core.scalar.code import function_of
from nuvec._core.scalar.orders import ATTENTION_BLOCK as BLOCK
from nuvec._core.scalar.orders import LANES

_TILE_ROWS, _STRIP_ROWS, _TASK_ROWS = 6, 24, 264  # in registers, in L1 and in L2
_STEPS = 4  # of a product that are unrolled
_RUN = LANES // 2  # scores that go through the softmax side by side

Span: TypeAlias = tuple[Operand, Operand]


class _Form(NamedTuple):
    arrays: tuple[tuple[DType, bool], ...]  # the dtype of each, and whether its rows are contiguous
    batch_axes: int
    dims: int
    value_dims: int
    height: int  # of a tile


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    """An input is (*batch, heads, rows, columns). Any of those but the dims may be 1 for all."""
    (causal, window, _, types), views = step.params, [*step.outputs, *step.inputs]
    *batch, heads, count, dims = types[0].shape
    size, value_dims = types[2].shape[-2:]
    size = min([size, *(mask.shape[-1] for mask in types[4:] if mask.shape[-1] > 1)])
    args = []
    for view in views:
        pairs = zip(view.layout.shape, view.layout.strides, strict=True)
        args += [start(view), *(stride * view.buffer.dtype.itemsize * (extent > 1) for extent, stride in pairs)]
    rows, reach = heads * count, (window or count + size) - 1
    parts = max(ceil_div(rows, _TASK_ROWS), min(ceil_div(2 * get_num_threads(), prod(batch)), rows // _STRIP_ROWS))
    task_rows = round_up(ceil_div(rows, parts), _TILE_ROWS)
    args += [heads, count, size, reach, 0 if causal else reach, task_rows, ceil_div(rows, task_rows), *batch]
    dtypes = [each.dtype for each in (types[0], *types)]
    is_dense = [view.layout.strides[-1] == 1 and view.layout.shape[-1] > 1 for view in views]
    form = _Form(tuple(zip(dtypes, is_dense, strict=True)), len(batch), dims, value_dims, min(rows, _TILE_ROWS))
    work = prod(batch) * (rows + 4) * min(size, 2 * reach + 1) * (dims + value_dims + 32) / 24
    scratch = (_TASK_ROWS + 2 * BLOCK) * (dims + value_dims + 2 * BLOCK) * dtypes[0].itemsize
    yield Call(routine(_module, form), args, prod(batch) * ceil_div(rows, task_rows), work, scratch)


class _Array:
    def __init__(self, kernel: KernelBuilder, dtype: DType, is_dense: bool, batch_axes: int) -> None:
        self.dtype, self.is_dense, self.base = dtype, is_dense, kernel.next_pointer()
        self.stored = uint16 if is_half(dtype) else dtype
        *self.batch, self.head, self.row, self.column = (kernel.next_integer() for _ in range(batch_axes + 3))

    def load(self, row: Value, first: Operand, count: int, mask: Value | None = None) -> Value:
        element = scalar_ops.memory_type(self.stored)
        places = (
            row.at(first, element) if self.is_dense else row + (row.fn.constants(range(count)) + first) * self.column
        )
        return places.load(element, count, mask)


class _Matrix(NamedTuple):
    """In scratch."""

    start: Value
    row: int
    element: str

    def at(self, row: Operand, column: Operand = 0) -> Value:
        return self.start.at(self.start.fn.integer(row) * self.row + column, self.element)

    def load(self, row: Operand, column: Operand = 0, lanes: int = 0) -> Value:
        return self.at(row, column).load(self.element, lanes)


class _Attention:
    def __init__(self, form: _Form) -> None:
        self.form, self.kernel, self.dtype = form, KernelBuilder(), form.arrays[0][0]
        self.fn, self.element, self.taken = self.kernel.fn, scalar_ops.memory_type(self.dtype), 0
        self.arrays = [_Array(self.kernel, *each, form.batch_axes) for each in form.arrays]
        self.heads, self.count, self.size, self.behind, self.ahead = (self.kernel.next_integer() for _ in range(5))
        vectors = 1 << ((target().vector_registers - 1) // (form.height + 1)).bit_length() - 1
        self.width = min(vectors * lane_count(self.element), LANES)
        self.value_width = min(self.width, 1 << (form.value_dims - 1).bit_length())
        self.dims, self.value_dims = round_up(form.dims, _STEPS), round_up(form.value_dims, self.value_width)
        self.queries, self.sums = self.matrix(_TASK_ROWS, self.dims), self.matrix(_TASK_ROWS, self.value_dims)
        self.keys, self.values = self.matrix(self.dims, BLOCK), self.matrix(BLOCK, self.value_dims)
        self.scores, self.places = self.matrix(_STRIP_ROWS, BLOCK), self.matrix(2, _TASK_ROWS, "i64")
        self.statistics = self.matrix(4, _TASK_ROWS)

    def matrix(self, rows: int, columns: int, element: str = "") -> _Matrix:
        """An odd number of cache lines for each row spreads a column over the cache's sets."""
        element, start = element or self.element, self.kernel.scratch + self.taken
        row_bytes = round_up(columns * BYTES[element], CACHE_LINE) | CACHE_LINE
        self.taken += rows * row_bytes
        return _Matrix(start, row_bytes // BYTES[element], element)

    def widened(self, array: _Array, row: Value, first: int, stop: int, lanes: int) -> Value:
        """So many elements of a row, in the dtype of the result. Those from `stop` on are zero."""
        count, half = min(stop - first, lanes), array.dtype if is_half(array.dtype) else None
        if count <= 0:
            return self.fn.const(0, self.element, lanes)
        recipe = function_of(
            lambda x: (x if half is None else halves.widened(x, half)).cast(self.dtype), [array.stored]
        )
        x = scalar_ops.emit_function(self.fn, recipe, [array.load(row, first, count)])
        return x.shuffle([min(lane, count) for lane in range(lanes)], x.like(0))

    def exp(self, x: Value) -> Value:
        return scalar_ops.emit_function(self.fn, function_of(exp_log.exp, [self.dtype]), [x])

    def visible(self, first: Operand, last: Operand, block: Value, room: Operand = BLOCK) -> tuple[Value, Value]:
        """The keys from `block` on that some row from the first to the last sees."""
        low, high = self.places.load(0, first) - self.behind, self.places.load(0, last) + self.ahead + 1
        return (low - block).max(0), (high.min(self.length) - block).min(room)

    def product(
        self,
        a: _Matrix,
        b: _Matrix,
        c: _Matrix,
        rows: Value,
        columns: Span,
        steps: Span,
        width: int,
        shrink: Value | None = None,
    ) -> None:
        """`c = a @ b`, or `c = c * shrink + a @ b` with a factor for each row."""
        fn, element = self.fn, self.element
        with fn.loop(*columns, width) as column, fn.loop(0, rows, self.form.height) as top:
            sums = [fn.variable(fn.const(0, element, width)) for _ in range(self.form.height)]
            with fn.loop(*steps, _STEPS) as k:
                left, right = a._replace(start=a.at(top, k)), b._replace(start=b.at(k, column))
                for step in range(_STEPS):
                    vector = right.load(step, 0, width)
                    for row, total in enumerate(sums):
                        total.set(left.load(row, step).intrinsic("fma", vector, total.get()))
            for row, total in enumerate(sums):
                if shrink is not None:
                    total.set(
                        c.load(top + row, column, width) * shrink.at(top + row, element).load(element) + total.get()
                    )
                c.at(top + row, column).store(total.get())

    def pack(self, keys: Value, values: Value, low: Value, high: Value) -> None:
        """Keys are transposed 16 bytes at a time, which needs no shuffle across the halves of a register."""
        fn, (_, _, k, v, *_), lanes, run = self.fn, self.arrays, lane_count(self.element), 16 // BYTES[self.element]
        with fn.loop(low & -self.width, (high + (self.width - 1)) & -self.width, lanes) as key:
            rows = [keys + (key + lane).min(high - 1) * k.row for lane in range(lanes)]
            for first in range(0, self.dims, run):
                runs = [self.widened(k, row, first, self.form.dims, run) for row in rows]
                while len(runs) > run:
                    runs = [x.shuffle(range(2 * x.lanes), runs[at + run]) for at, x in enumerate(runs) if not at & run]
                for row, vector in enumerate(transpose(runs), first):
                    self.keys.at(row, key).store(vector)
        for edge in ((low & -_STEPS, low), (high, (high + (_STEPS - 1)) & -_STEPS)):
            with fn.loop(*edge) as key:
                self.values.at(key).store(fn.const(0, self.element, self.value_dims))
        with fn.loop(low, high) as key:
            self.values.at(key).store(self.widened(v, values + key * v.row, 0, self.form.value_dims, self.value_dims))

    def masked(self, scores: Value, row: Value, block: Value, column: Value) -> Value:
        fn, (low, high) = self.fn, self.visible(row, row, block)
        is_visible = fn.first_lanes((high - column).max(0), _RUN) & ~fn.first_lanes((low - column).max(0), _RUN)
        for mask in self.arrays[5:]:
            part = fn.variable(fn.const(0, scalar_ops.memory_type(mask.dtype), _RUN))
            is_inside = block + column + _RUN <= self.size
            for condition, lanes in ((is_inside, None), (~is_inside, is_visible)):
                with fn.when(condition):
                    part.set(mask.load(mask.base + self.places.load(1, row), block + column, _RUN, lanes))
            scores = part.get().ne(0).select(scores, -inf) if mask.dtype is bool_ else scores + part.get()
        return is_visible.select(scores, -inf)

    def softmax(self, first: Value, rows: Value, block: Value, low: Value, high: Value) -> None:
        """Turns a strip's scores into weights. Two loops, so that no row waits for its own maximum."""
        fn, scores, statistics = self.fn, self.scores, self.statistics
        sees_all = self.visible(first + rows - 1, first, block)
        hides = sees_all[0].ne(0) | sees_all[1].ne(BLOCK) | (len(self.arrays) > 5)
        with fn.loop(0, rows) as row:
            top = fn.variable(statistics.load(_TOP, first + row).splat(_RUN))
            with fn.loop(low & -_RUN, high, _RUN) as column:
                with fn.when(hides):
                    scores.at(row, column).store(
                        self.masked(scores.load(row, column, _RUN), first + row, block, column)
                    )
                top.set(top.get().max(scores.load(row, column, _RUN)))
            statistics.at(_NEW_TOP, row).store(_folded(top.get(), Value.max))
        with fn.loop(0, rows) as row:
            new_top = statistics.load(_NEW_TOP, row)
            even, odd = (fn.variable(fn.const(0, self.element, _RUN)) for _ in range(2))
            with fn.loop(low & -_RUN, high, _RUN) as column:
                weights = self.exp(scores.load(row, column, _RUN) - new_top)
                scores.at(row, column).store(weights)
                longer = even.get() + weights
                even.set(odd.get())
                odd.set(longer)
            shrink, total = (
                self.exp(statistics.load(_TOP, first + row) - new_top),
                _folded(even.get() + odd.get(), Value.__add__),
            )
            statistics.at(_TOTAL, first + row).store(statistics.load(_TOTAL, first + row) * shrink + total)
            statistics.at(_TOP, first + row).store(new_top)
            statistics.at(_SHRINK, row).store(shrink)

    def task(self, indices: Sequence[Value], first: Value, rows: Value) -> None:
        fn, form, (out, q, k, v, lengths, *masks) = self.fn, self.form, self.arrays

        def start(array: _Array, row: Value | None = None) -> Value:
            offset = sum((index * stride for index, stride in zip(indices, array.batch, strict=True)), fn.const(0))
            if row is not None:
                token, head = divide(first + row.min(rows - 1), self.heads)
                offset += token * array.row + head * array.head
            return offset

        self.length = (lengths.base + start(lengths)).load().min(self.size)
        padded = (rows + (form.height - 1)) // form.height * form.height  # the last row fills up its tile
        with fn.loop(0, padded) as row:
            self.queries.at(row).store(self.widened(q, q.base + start(q, row), 0, form.dims, self.dims))
            self.sums.at(row).store(fn.const(0, self.element, self.value_dims))
            self.statistics.at(_TOP, row).store(fn.const(float(np.finfo(self.dtype).min), self.element))
            self.statistics.at(_TOTAL, row).store(fn.const(0, self.element))
            self.places.at(0, row).store(divide(first + row.min(rows - 1), self.heads)[0] + self.length - self.count)
            for mask in masks:
                self.places.at(1, row).store(start(mask, row))
        earliest, end = self.visible(0, rows - 1, fn.const(0), self.size)
        with fn.loop(earliest & -BLOCK, end, BLOCK) as block:
            keys, values = (x.base + (start(x) + block * x.row) for x in (k, v))
            self.pack(keys, values, *self.visible(0, rows - 1, block))
            with fn.loop(0, padded, _STRIP_ROWS) as top:
                height = (padded - top).min(_STRIP_ROWS)
                low, high = self.visible(top, top + height - 1, block)
                with fn.when(low < high):
                    queries, sums = (x._replace(start=x.at(top)) for x in (self.queries, self.sums))
                    self.product(
                        queries, self.keys, self.scores, height, (low & -self.width, high), (0, self.dims), self.width
                    )
                    self.softmax(top, height, block, low, high)
                    self.product(
                        self.scores,
                        self.values,
                        sums,
                        height,
                        (0, self.value_dims),
                        (low & -_STEPS, high),
                        self.value_width,
                        self.statistics.at(_SHRINK),
                    )
        with fn.loop(0, rows) as row:
            total = self.statistics.load(_TOTAL, row)
            result = (self.sums.load(row, 0, form.value_dims) + 0.0).binary("fdiv", total.eq(0).select(1, total))
            (out.base + start(out, row)).store(result)


_TOP, _TOTAL, _NEW_TOP, _SHRINK = range(4)


def _folded(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while x.lanes > 1:
        x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
    return x.lane(0)


def _module(form: _Form) -> Module:
    attention = _Attention(form)
    kernel = attention.kernel
    task_rows, parts, *batch = (kernel.next_integer() for _ in range(2 + form.batch_axes))
    with kernel.fn.loop(kernel.begin, kernel.end) as task:
        indices = [task]
        for extent in reversed([*batch, parts]):
            indices[:1] = divide(indices[0], extent)
        first = (parts - 1 - indices[-1]) * task_rows  # later rows see more, so they go first
        attention.task(indices[1:-1], first, (attention.heads * attention.count - first).min(task_rows))
    return kernel.module

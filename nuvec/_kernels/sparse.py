"""The products of a sparse matrix in CSR.

Rows and entries both take time, so tasks have equal shares of the two together: a row's *position* is its number plus
that of its first entry. A row is summed in order, in blocks of `BLOCK` entries, whose sums are added in order.
So a long row is shared among tasks, and no task's share has the start of more than one of the later blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add

import attrs

from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import int32, int64, uint64
from nuvec._core.base.layout import ceil_div, next_power_of_two
from nuvec._core.scalar.orders import reduce_in_order
from nuvec._kernels.builder import Value
from nuvec._kernels.tasks import Array, Job, Span, Task

DATA, RIGHT, LEFT = range(3)  # of the sum of `left[row, k] * data[entry] * right[column, k]`
BLOCK = 1 << 14  # a multiple of a share's size, but for the transposed product
_MAX_LANES, _DOT_LANES = 16, 8
_CACHED_NUMBERS = 1 << 18  # with more, the operand that the columns index is worth prefetching
_MATRIX_AHEAD, _OPERAND_AHEAD = 512, 128  # entries


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    """The arrays are `indices` and `indptr`, the two operands, the result, and for rows the sums of later blocks."""
    result, columns, size = step.params[:3]
    batch, width = step.inputs[3].layout.shape[::2]
    pattern = [View(buffer, layout.broadcast((batch, layout.shape[1]))) for buffer, layout in step.inputs[:2]]
    arrays = [*pattern, *step.inputs[2:], *step.outputs]
    entries, rows = pattern[0].layout.shape[1], pattern[1].layout.shape[1] - 1
    shares, sizes = ceil_div(rows + entries, size), [rows, columns, entries, size, *step.failures]
    prefetches = vector_bytes > 0 and columns * width > _CACHED_NUMBERS
    if result == DATA:
        nanoseconds = batch * (rows + entries) * (1.5 + width / 4)
        lanes = min(next_power_of_two(width), _DOT_LANES)
        yield Job(_sampled, (lanes, prefetches), arrays, [*sizes, width], (batch, shares), 0, nanoseconds)
        return
    whole = width - width % _MAX_LANES
    for first, stop in ((0, whole), (whole, width)):  # the rest has a kernel of its own, as masks are slow
        if lanes := min(stop - first, _MAX_LANES):
            spans, nanoseconds = (stop - first) // lanes, batch * (rows + entries) * (1.5 + (stop - first) / 4)
            kernel = _by_columns if result == RIGHT else _by_rows
            params = lanes, lanes == width, prefetches
            yield Job(kernel, params, arrays, [*sizes, first], (batch, shares, spans), 0, nanoseconds)
    if result == LEFT and entries > BLOCK:
        yield Job(
            _add_blocks, (), step.outputs, [shares, BLOCK // size], (batch, width, shares), 0, batch * width * shares
        )


class _Share:
    """A task's part of the matrix. Every index is checked before it is used."""

    def __init__(self, task: Task, prefetches: bool) -> None:
        self.builder, (self.batch, self.number, *_) = task.builder, (*task.outer, task.span.start)
        (self._indices, self._indptr), self._prefetches = task.arrays[:2], prefetches
        self.rows, self.columns, self._entries, size, self._bad_index, self._bad_pointer = task.sizes[:6]
        self._start, self._end = self.number * size, (self.number + 1) * size
        self._first, self._stop = self._first_row_from(self._start), self._first_row_from(self._end)
        # With these ends, the tasks' rows cover the matrix even if `indptr` is out of order.
        self._first = self.number.eq(0).select(0, self._first)
        self._stop = (self._end >= self.rows + self._entries).select(self.rows, self._stop)
        self._check(self._pointer(0).eq(0), self._pointer(0), self._bad_pointer)
        self._check(self._pointer(self.rows).eq(self._entries.cast(int64)), self._pointer(self.rows), self._bad_pointer)

    def _pointer(self, row: Value | int) -> Value:
        return self._indptr[self.batch, row].cast(int64)

    def _check(self, valid: Value, culprit: Value, failure: Value) -> None:
        self.builder.check(valid, culprit, failure.cast(int64))

    def _first_row_from(self, position: Value) -> Value:
        low, high = self.builder.variable(self.builder.index(0)), self.builder.variable(self.rows)
        with self.builder.block("loop"):
            self.builder.exit_unless(low.get() < high.get())
            middle = (low.get() + high.get()) >> 1
            is_before = self._pointer(middle) < (position - middle).cast(int64)
            low.set(is_before.select(middle + 1, low.get()))
            high.set(is_before.select(high.get(), middle))
        return low.get()

    def _bounds(self, row: Value) -> tuple[Value, Value]:
        begin, end = self._pointer(row), self._pointer(row + 1)
        self._check(begin.cast(uint64) <= end.cast(uint64), end, self._bad_pointer)
        self._check(end.cast(uint64) <= self._entries.cast(uint64), end, self._bad_pointer)
        return begin.cast(row.dtype), end.cast(row.dtype)

    def column(self, entry: Value) -> Value:
        column = self._indices[self.batch, entry].cast(int64)
        self._check(column.cast(uint64) < self.columns.cast(uint64), column, self._bad_index)
        return column.cast(self.columns.dtype)

    @contextmanager
    def entries(self, begin: Value, end: Value, data: Array, by_column: Callable[[Value], None]) -> Iterator[Value]:
        """A loop that prefetches the matrix, and through `by_column` what the entries to come will need."""
        if self._prefetches:
            for array in (self._indices, data):
                array.prefetch(self.batch, begin + _MATRIX_AHEAD)
            ahead = (self._entries - end).min(_OPERAND_AHEAD)
        with self.builder.loop(begin, end) as entry:
            if self._prefetches:
                by_column(self._indices[self.batch, entry + ahead].cast(entry.dtype))
            yield entry

    def each_row(self, visit: Callable[[Value, Value, Value], None]) -> None:
        """Calls `visit(row, begin, end)` for those that start here."""
        with self.builder.loop(self._first, self._stop) as row:
            visit(row, *self._bounds(row))

    def each_block(self, visit: Callable[[Value, Value, Value, bool], None]) -> None:
        """Likewise for blocks, with a flag for the one that continues an earlier task's row."""
        with self.builder.when(self._first > 0):
            begin, end = self._bounds(row := self._first - 1)
            begin += (self._start - row - begin + (BLOCK - 1)).max(0) & -BLOCK
            with self.builder.when((begin < end) & (row + begin < self._end)):
                visit(row, begin, end.min(begin + BLOCK), True)
        self.each_row(lambda row, begin, end: visit(row, begin, end.min(begin + BLOCK), False))


def _span(task: Task, lanes: int, is_all: bool) -> tuple[Span, Value]:
    """The task's columns of the dense operands, and a zero for each."""
    start = task.builder.index(0) if is_all else task.sizes[6] + task.span.start * lanes
    span = Span(start, lanes * (lanes > 1))
    return span, task.builder.literal(0, task.arrays[2].pointer.dtype).spread(span.lanes)


def _dense(task: Task, width: int) -> list[Array]:
    """The operands and results. A `width` other than 0 is known in advance, which spares each access a product."""
    known = [task.builder.index(width), task.builder.index(1)]
    return [
        attrs.evolve(x, strides=[*x.strides[:-2], *known]) if width and x.strides[2:] else x for x in task.arrays[2:]
    ]


def _by_rows(task: Task, lanes: int, is_all: bool, prefetches: bool) -> None:
    builder, (batch, number), (span, zero) = task.builder, task.outer, _span(task, lanes, is_all)
    data, right, left, later_sums, later_rows = _dense(task, lanes * is_all)
    later_rows[batch, number, span] = builder.index(-1)  # before a check can end the task
    share = _Share(task, prefetches)

    def visit(row: Value, begin: Value, end: Value, is_later: bool) -> None:
        total = builder.variable(zero)
        with share.entries(begin, end, data, lambda column: right.prefetch(batch, column, span.start)) as entry:
            total.set(total.get() + data[batch, entry] * right[batch, share.column(entry), span])
        if is_later:
            later_sums[batch, number, span], later_rows[batch, number, span] = total.get(), row
        else:
            left[batch, row, span] = total.get()

    share.each_block(visit)


def _add_blocks(task: Task) -> None:
    """The task whose share has a row's second block adds that and all later ones, which are `step` shares apart."""
    (left, later_sums, later_rows), (batch, k), (shares, step) = task.arrays, task.outer, task.sizes
    builder, first = task.builder, task.span.start
    row = later_rows[batch, first, k]
    is_second = (first < step) | later_rows[batch, (first - step).max(0), k].ne(row)
    with builder.when((row >= 0) & is_second), builder.loop(first, shares, step) as number:
        builder.exit_unless(later_rows[batch, number, k].eq(row))
        left[batch, row.cast(first.dtype), k] += later_sums[batch, number, k]


def _by_columns(task: Task, lanes: int, is_all: bool, prefetches: bool) -> None:
    """The transposed product. Each share has a result of its own, to which it adds its entries in order."""
    share, (span, zero) = _Share(task, prefetches), _span(task, lanes, is_all)
    data, left, right = _dense(task, lanes * is_all)
    builder, batch = task.builder, share.batch

    def visit(row: Value, begin: Value, end: Value) -> None:
        factor = left[batch, row, span]
        with share.entries(begin, end, data, lambda at: right.prefetch(batch, share.number, at, span.start)) as entry:
            right[batch, share.number, share.column(entry), span] += data[batch, entry] * factor

    with builder.loop(0, share.columns) as column:
        right[batch, share.number, column, span] = zero
    share.each_row(visit)


def _sampled(task: Task, lanes: int, prefetches: bool) -> None:
    """For each entry, the dot product of its row of `left` and its row of `right`."""
    share, (right, left, data), width = _Share(task, prefetches), _dense(task, int(lanes == 1)), task.sizes[6]
    builder, batch = task.builder, share.batch

    def dot(row: Value, column: Value) -> Value:
        if lanes == 1:
            return left[batch, row, 0] * right[batch, column, 0]
        total = builder.variable(builder.literal(0, data.pointer.dtype).spread(lanes))
        with builder.loop(0, width, lanes) as k:
            count = (width - k).min(lanes).cast(int32)
            span = Span(k, lanes, count.like(0).steps(1, lanes) < count)
            total.set(total.get() + left[batch, row, span] * right[batch, column, span])
        return reduce_in_order([total.get().lane(lane) for lane in range(lanes)], add)

    def visit(row: Value, begin: Value, end: Value, is_later: bool) -> None:
        with share.entries(begin, end, data, lambda column: right.prefetch(batch, column, 0)) as entry:
            data[batch, entry] = dot(row, share.column(entry))

    share.each_block(visit)

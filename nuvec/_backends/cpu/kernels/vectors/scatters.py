"""Scatters. Rows that go to one place must keep their order, so a task owns a range of columns or of places.

For places, a first kernel sorts each batch of rows by owner, and a second lets each owner run through its own. So the
work stays the same for any number of owners. The sorted batches wait in the calling thread's scratch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import mul

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.vectors.passes import Level, dependents
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._backends.cpu.runtime.native_pool import MAX_THREADS
from nuvec._compiler.language import Kernel

# A sorted batch has a record for each row: its number or, for a single element, its offset and its value.
# Then comes the position of each owner's first record, and the end of the last one's.
BATCH_ROWS = 4096
BATCH_BYTES = 8 * (2 * BATCH_ROWS + MAX_THREADS + 8)
OWNER_SHIFT = 48  # a place's owner is its offset times a factor, shifted by this
_AT_ONCE, _AHEAD = 8, 256  # single elements


class _ScatterPrinter(RowPrinter):
    def __init__(self, kernel: Kernel, schedule: VectorSchedule) -> None:
        super().__init__(kernel, schedule)
        *code, store = kernel.code
        old = [i for i, instr in enumerate(code) if instr.op == "load" and instr.attr == store.attr]
        self.update = sorted(dependents(kernel, [*old, len(code)]))  # the instructions that touch the target
        needed = {arg for i in self.update for arg in kernel.code[i].args}.difference(self.update)
        self.recorded = sorted(i for i in needed if self.levels[i] is not Level.KERNEL)
        assert len(self.recorded) <= 2

    def all_rows(self) -> AbstractContextManager[list[Value]]:
        return self.points(self.extents[:-1], self.fn.const(0), reduce(mul, self.extents[:-1], self.fn.const(1)))

    def prepare(self, indices: list[int], column: Value | None = None) -> None:
        self.emit([i for i in indices if i not in self.update], column)

    def update_element(self) -> None:
        for i in self.update:
            self.emit([i])
            if self.kernel.code[i].op == "select" and self.values[i].is_float:  # or LLVM branches on a maximum
                self.values[i] = self.values[i].intrinsic("arithmetic.fence")


def by_columns_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = _ScatterPrinter(kernel, schedule)
    with printer.tasks([]) as (_, start, stop), printer.all_rows() as row:
        printer.prefetch_later_row(row, start, stop)
        printer.print_row(row, start, stop)
    return printer.builder.module


def elements_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """One task, for single elements. Once two have gone to one place, the CPU holds each load back until it knows
    where all earlier stores go. So a few indices are loaded before any of their elements is stored.
    """
    printer = _ScatterPrinter(kernel, schedule)
    fn, length, (only,) = printer.fn, printer.extents[-1], printer.passes

    def scatter(first: Value, count: int) -> None:
        waiting = []
        for column in range(count):
            printer.prepare(only.body, first + column)
            waiting.append(dict(printer.values))
        for printer.values in waiting:
            printer.update_element()

    with printer.all_rows() as row:
        printer.go_to_row(row)
        printer.prepare(only.before)
        with fn.loop(0, length & -_AT_ONCE, _AT_ONCE) as first:
            printer.prefetch_ahead(first, lambda _: fn.const(_AHEAD))
            scatter(first, _AT_ONCE)
        with fn.loop(length & -_AT_ONCE, length) as first:
            scatter(first, 1)
    return printer.builder.module


def sorting_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """A counting sort, with a task for each batch of the rows from `first` up to `stop`."""
    printer = _ScatterPrinter(kernel, schedule)
    fn, builder = printer.fn, printer.builder
    first, stop, owners, factor = (builder.next_integer() for _ in range(4))
    counts, ranks = fn.stack(f"[{MAX_THREADS + 1} x i64]"), fn.stack(f"[{BATCH_ROWS} x i64]")

    @contextmanager
    def rows(top: Value) -> Iterator[tuple[Value, Value]]:
        """Gives each one's number in the batch, and its owner."""
        number = fn.variable(0)
        with printer.points(printer.extents[:-1], top, stop.min(top + BATCH_ROWS)) as row:
            printer.go_to_row(row)
            printer.prepare(printer.passes[0].before)
            yield number.get(), (printer.values[kernel.code[-1].args[-1]] * factor) >> OWNER_SHIFT
            number.set(number.get() + 1)

    with fn.loop(builder.begin, builder.end) as batch:
        top, words = first + batch * BATCH_ROWS, builder.caller_scratch() + batch * BATCH_BYTES
        starts, total = words.at(2 * BATCH_ROWS), fn.variable(0)
        with fn.loop(0, owners + 1) as owner:
            counts.at(owner).store(0)
        with rows(top) as (number, owner):
            rank = counts.at(owner).load()
            counts.at(owner).store(rank + 1)
            ranks.at(number).store(rank)
        with fn.loop(0, owners + 1) as owner:
            starts.at(owner).store(total.get())
            total.set(total.get() + counts.at(owner).load())
        with rows(top) as (number, owner):
            record = [top + number] if schedule.lanes else [printer.values[i] for i in printer.recorded]
            position = starts.at(owner).load() + ranks.at(number).load()
            for word, value in enumerate(record):
                scalar_ops.store(words.at(position * len(record) + word), value)
    return builder.module


def by_places_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """A task for each owner."""
    printer = _ScatterPrinter(kernel, schedule)
    fn, builder, start, length = printer.fn, printer.builder, printer.fn.const(0), printer.extents[-1]
    batches = builder.next_integer()

    def row_at(turn: Value) -> list[Value]:
        indices = [words.at(turn).load()]
        for extent in printer.extents[-2:0:-1]:
            indices[:1] = indices[0] // extent, indices[0] % extent
        return indices

    with fn.loop(builder.begin, builder.end) as owner, fn.loop(0, batches) as batch:
        words = builder.caller_scratch() + batch * BATCH_BYTES
        begin, end = (words.at(owner + (2 * BATCH_ROWS + side)).load() for side in (0, 1))
        with fn.loop(begin, end) as turn:
            if schedule.lanes:
                printer.prefetch_gathered(row_at((turn + ROWS_AHEAD).min(end - 1)), start, length)
                printer.print_row(row_at(turn), start, length)
            else:
                record = words.at(turn * len(printer.recorded))
                for word, i in enumerate(printer.recorded):
                    printer.values[i] = scalar_ops.load(record.at(word), kernel.code[i].dtype)
                printer.update_element()
    return builder.module

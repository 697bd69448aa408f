"""Scatters. Rows that go to one place must keep their order, so a task owns a range of columns or of places.

For places, a first kernel sorts each batch of rows by owner, and a second lets each owner run through its own rows.
So the work stays the same for any number of owners. The sorted batches wait in the calling thread's scratch.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import mul

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.vectors.passes import dependents, row_offset_code
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, Printer, VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._backends.cpu.runtime.native_pool import MAX_THREADS
from nuvec._compiler.language import Kernel

# A sorted batch is 16-bit words: its rows, and then where each owner's begin, and where the last one's end.
BATCH_ROWS = 4096
BATCH_BYTES = 2 * (BATCH_ROWS + MAX_THREADS) + 64
OWNER_SHIFT = 48  # a place's owner is its offset times a factor, shifted by this
_AT_ONCE, _AHEAD = 8, 256  # single elements


def by_columns_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = RowPrinter(kernel, schedule)
    fn, outer = printer.fn, printer.extents[:-1]
    with (
        printer.tasks([]) as (_, start, stop),
        printer.points(outer, fn.const(0), reduce(mul, outer, fn.const(1))) as row,
    ):
        printer.prefetch_later_row(row, start, stop)
        printer.print_row(row, start, stop)
    return printer.builder.module


def elements_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """One task, for single elements. Once two have gone to one place, the CPU holds each load back until it knows
    where all earlier stores go. So a few indices are loaded before any of their elements is stored.
    """
    printer, code = Printer(kernel, schedule), kernel.code
    fn, (*outer, length), (only, *_) = printer.fn, printer.extents, printer.passes
    old = [i for i, instr in enumerate(code) if instr.op == "load" and instr.attr == code[-1].attr]
    late = sorted(dependents(kernel, [*old, len(code) - 1]))

    def scatter(first: Value, count: int) -> None:
        waiting = []
        for column in range(count):
            printer.emit([i for i in only.body if i not in late], first + column)
            waiting.append(dict(printer.values))
        for printer.values, i in product(waiting, late):
            printer.emit([i])
            if code[i].op == "select" and code[i].dtype.kind == "f":  # or LLVM turns a maximum's two into a branch
                printer.values[i] = printer.values[i].intrinsic("arithmetic.fence")

    with printer.points(outer, fn.const(0), reduce(mul, outer, fn.const(1))) as row:
        printer.go_to_row(row)
        printer.emit([i for i in only.before if i not in late])
        with fn.loop(0, length & -_AT_ONCE, _AT_ONCE) as first:
            printer.prefetch_ahead(first, lambda _: fn.const(_AHEAD))
            scatter(first, _AT_ONCE)
        with fn.loop(length & -_AT_ONCE, length) as first:
            scatter(first, 1)
    return printer.builder.module


def sorting_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """A counting sort, with a task for each batch."""
    printer = _OwnerPrinter(kernel, schedule)
    fn, builder = printer.fn, printer.builder
    owners, cursors = fn.stack(f"[{BATCH_ROWS} x i16]"), fn.stack(f"[{MAX_THREADS + 1} x i64]")
    with fn.loop(builder.begin, builder.end) as batch:
        top, words, count = printer.first + batch * BATCH_ROWS, printer.sorted(batch), fn.variable(0)
        with fn.loop(0, printer.owners + 1) as owner:
            cursors.at(owner).store(0)
        with printer.points(printer.extents[:-1], top, printer.stop.min(top + BATCH_ROWS)) as row:
            printer.go_to_row(row)
            printer.emit(row_offset_code(kernel, len(kernel.code) - 1) or ())
            owner = (printer.values[kernel.code[-1].args[-1]] * printer.factor) >> OWNER_SHIFT
            _write(owners, count.get(), owner)
            cursors.at(owner).store(cursors.at(owner).load() + 1)
            count.set(count.get() + 1)
        count.set(0)
        with fn.loop(0, printer.owners + 1) as owner:
            start = count.get()
            count.set(start + cursors.at(owner).load())
            cursors.at(owner).store(start)
            _write(words, owner + BATCH_ROWS, start)
        with fn.loop(0, count.get()) as number:
            cursor = cursors.at(_read(owners, number))
            position = cursor.load()
            cursor.store(position + 1)
            _write(words, position, number)
    return builder.module


def by_places_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """A task for each owner."""
    printer = _OwnerPrinter(kernel, schedule)
    fn, builder, start, length = printer.fn, printer.builder, printer.fn.const(0), printer.extents[-1]
    with fn.loop(builder.begin, builder.end) as owner, fn.loop(printer.first, printer.stop, BATCH_ROWS) as top:
        words = printer.sorted((top - printer.first) // BATCH_ROWS)
        begin, end = (_read(words, owner + (BATCH_ROWS + side)) for side in (0, 1))
        with fn.loop(begin, end) as turn:
            if schedule.distant:
                later = top + _read(words, (turn + ROWS_AHEAD).min(end - 1))
                printer.prefetch_gathered(printer.unraveled(later), start, length)
            printer.print_row(printer.unraveled(top + _read(words, turn)), start, length)
    return builder.module


class _OwnerPrinter(RowPrinter):
    """For the rows from `first` up to `stop`, which count through all axes but the last."""

    def __init__(self, kernel: Kernel, schedule: VectorSchedule) -> None:
        super().__init__(kernel, schedule)
        self.first, self.stop, self.owners, self.factor = (self.builder.next_integer() for _ in range(4))
        self._batches = self.builder.caller_scratch()

    def sorted(self, batch: Value) -> Value:
        return self._batches + batch * BATCH_BYTES

    def unraveled(self, row: Value) -> Sequence[Value]:
        indices = [row]
        for extent in self.extents[-2:0:-1]:
            indices[:1] = indices[0] // extent, indices[0] % extent
        return indices


def _read(words: Value, index: Value) -> Value:
    return words.at(index, "i16").load("i16").convert("zext", "i64")


def _write(words: Value, index: Value, value: Value) -> None:
    words.at(index, "i16").store(value.convert("trunc", "i16"))

"""Scatters. Rows that go to one place must keep their order, so each task owns a range of places."""

from __future__ import annotations

from functools import reduce
from operator import mul

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.kernels.vectors.passes import row_offset_code
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._compiler.language import Kernel

_BATCH_ROWS = 512


def can_share(kernel: Kernel) -> bool:
    """Whether its points are rows that go to varying places."""
    return (kernel.rank, kernel.ordered_axes) == (2, 1) and bool(row_offset_code(kernel, len(kernel.code) - 1))


def single_scatter_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = RowPrinter(kernel, schedule)
    fn, (*outer, length) = printer.fn, printer.extents
    with printer.points(outer, fn.const(0), reduce(mul, outer, fn.const(1))) as row:
        printer.print_row(row, fn.const(0), length)
    return printer.builder.module


def shared_scatter_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    """A task first lists its own rows of a batch, which takes no branch. The last argument is the length of a range."""
    printer = RowPrinter(kernel, schedule)
    fn, builder, (rows, length) = printer.fn, printer.builder, printer.extents
    span, owned, start = builder.next_integer(), fn.stack(f"[{_BATCH_ROWS} x i64]"), fn.const(0)
    low, high = builder.begin * span, builder.end * span
    with fn.loop(0, rows, _BATCH_ROWS) as first:
        count = fn.variable(0)
        with fn.loop(first, rows.min(first + _BATCH_ROWS)) as row:
            printer.go_to_row([row])
            printer.emit(row_offset_code(kernel, len(kernel.code) - 1) or ())
            offset = printer.values[kernel.code[-1].args[-1]]
            owned.at(count.get()).store(row)
            count.set(count.get() + ((offset >= low) & (offset < high)).select(1, 0))
        with fn.loop(0, count.get()) as turn:
            printer.prefetch_gathered([owned.at((turn + ROWS_AHEAD).min(count.get() - 1)).load()], start, length)
            printer.print_row([owned.at(turn).load()], start, length)
    return builder.module

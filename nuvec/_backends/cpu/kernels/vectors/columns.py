"""Reductions whose vectors run across the reduced axis. Each of the 64 lanes has a row of running results."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, Printer, VectorSchedule
from nuvec._compiler.language import Kernel
from nuvec._core.scalar.orders import LANES

_LEVELS = LANES.bit_length()


def columns_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = _ColumnPrinter(kernel, schedule)
    with printer.tasks(printer.extents[:-2]) as task:
        printer.print_task(*task)
    return printer.builder.module


def columns_scratch_bytes(schedule: VectorSchedule, piece: int) -> int:
    return (LANES if schedule.is_narrow else _LEVELS) * (piece + schedule.lanes) * 8


class _ColumnPrinter(Printer):
    def print_task(self, outer: Sequence[Value], start: Value, stop: Value) -> None:
        (reduced,) = self.passes[0].reductions
        self._outer, self._start, self._stop, self._reduction = outer, start, stop, self.kernel.code[reduced]
        self._row_bytes = ((self.piece + (self.lanes - 1)) & -self.lanes) * self._reduction.dtype.itemsize
        if self.schedule.is_narrow:
            self._reduce_in_row_order()
        else:
            self._reduce_lane_by_lane()

        def finish(column: Value, mask: Value | None) -> None:
            self.values[reduced] = self._running(0, column)
            self.emit(range(reduced + 1, len(self.kernel.code)), column, mask)

        self.go_to_row(outer)
        self.sweep(start, stop, finish)

    def _reduce_in_row_order(self) -> None:
        fn, length = self.fn, self.extents[-2]
        with fn.loop(0, length) as row:
            self._add_row(row, row & (LANES - 1), row + ROWS_AHEAD)
        with fn.loop(1, _LEVELS) as level:
            half = fn.const(LANES) >> level
            with fn.loop(0, half.min(length - half)) as lane:
                self._fold(lane, lane + half)

    def _reduce_lane_by_lane(self) -> None:
        """In the order in which they are folded, so that the lanes that wait form a short stack in the first cache."""
        fn, length = self.fn, self.extents[-2]

        def lane_of(turn: Value) -> Value:
            return turn.intrinsic("bitreverse").binary("lshr", 65 - _LEVELS)

        height = fn.variable(0)
        with fn.loop(0, LANES) as turn:
            lane, following = lane_of(turn), lane_of(turn + 1)
            following = (following < length).select(following, lane_of(turn + 2)).min(length - 1)
            with fn.loop(lane, length, LANES) as row:
                self._add_row(row, height.get(), (row + LANES < length).select(row + LANES, following))
            height.set(height.get() + (lane < length).select(1, 0))
            upper, half = fn.variable(lane), fn.variable(LANES // 2)
            with fn.forever():
                fn.leave_if((upper.get() & half.get()).eq(0))
                with fn.when(upper.get() < length):
                    height.set(height.get() - 1)
                    self._fold(height.get() - 1, height.get())
                upper.set(upper.get() - half.get())
                half.set(half.get() >> 1)

    def _add_row(self, row: Value, slot: Value, later: Value) -> None:
        first, reduction = self.passes[0], self._reduction

        def add(column: Value, mask: Value | None) -> None:
            if self.schedule.prefetches:
                self.prefetch_ahead(column, lambda place: (later - row) * place.outer[-1])
            self.emit(first.body, column, mask)
            so_far = (row >= LANES).select(self._running(slot, column), self.neutral(reduction))
            scalar_ops.store(self._place(slot, column), self.combine(reduction, so_far, self.values[reduction.args[0]]))

        if self.schedule.distant:
            self.prefetch_gathered(self._row_ahead(later), self._start, self._stop)
        self.go_to_row([*self._outer, row])
        self.emit(first.before)
        self.sweep(self._start, self._stop, add)

    def _row_ahead(self, row: Value) -> list[Value]:
        """Past the last row come those of the next result."""
        length = self.extents[-2]
        if not self._outer:
            return [row.min(length - 1)]
        last = (self._outer[-1] + (row >= length).select(1, 0)).min(self.extents[-3] - 1)
        return [*self._outer[:-1], last, (row >= length).select(row - length, row).min(length - 1)]

    def _fold(self, lower: Value, upper: Value) -> None:
        with self.fn.loop(self._start, self._stop, self.lanes) as column:
            folded = self.combine(self._reduction, self._running(lower, column), self._running(upper, column))
            scalar_ops.store(self._place(lower, column), folded)

    def _place(self, slot: Value | int, column: Value) -> Value:
        element = scalar_ops.memory_type(self._reduction.dtype)
        return (self.builder.scratch + self._row_bytes * slot).at(column - self._start, element)

    def _running(self, slot: Value | int, column: Value) -> Value:
        return scalar_ops.load(self._place(slot, column), self._reduction.dtype, self.lanes)

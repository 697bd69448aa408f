"""Reductions whose vectors run across the reduced axis. Each of the 64 lanes has a row of running results."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.vectors.passes import dependents, split_passes
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, Printer, VectorSchedule
from nuvec._compiler.language import Kernel
from nuvec._core.base.sizes import estimate, smallest
from nuvec._core.scalar.orders import LANES

_LEVELS = LANES.bit_length()
_DEPTH = 4  # rows of a lane that are added at once; more would evict each other from the first cache
_SLIGHT_INSTRUCTIONS = 4
_MIN_DEEP = 1 << 17  # elements; fewer do not repay a kernel of their own


def columns_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = _ColumnPrinter(kernel, schedule)
    with printer.tasks(printer.extents[:-2]) as task:
        printer.print_task(*task)
    return printer.builder.module


def column_depth(kernel: Kernel, extents: Sequence[int]) -> int:
    """Going down a column redoes a row's own work for each vector, so that must be little more than loads."""
    work = [kernel.code[i] for i in split_passes(kernel).passes[0].before if kernel.code[i].args]
    is_large = estimate(prod(extents)) >= _MIN_DEEP and extents[-2] >= _DEPTH * LANES
    return _DEPTH if is_large and len(work) <= _SLIGHT_INSTRUCTIONS else 1


def columns_scratch_bytes(kernel: Kernel, schedule: VectorSchedule, rows: int, piece: int) -> int:
    column_bytes = sum(kernel.code[i].dtype.itemsize for i in split_passes(kernel).passes[0].reductions)
    return smallest(rows, LANES if schedule.is_narrow else _LEVELS) * piece * column_bytes


class _ColumnPrinter(Printer):
    def print_task(self, outer: Sequence[Value], start: Value, stop: Value) -> None:
        code, first = self.kernel.code, self.passes[0]
        self._outer, self._start, self._stop = outer, start, stop
        self._reductions = {i: code[i] for i in first.reductions}
        if self.schedule.is_narrow:
            self._reduce_in_row_order()
        else:
            self._reduce_lane_by_lane()

        def finish(column: Value, mask: Value | None) -> None:
            self.values |= {i: self._running(i, 0, column) for i in self._reductions}
            self.emit(sorted(dependents(self.kernel, first.reductions).difference(first.reductions)), column, mask)

        self.go_to_row(outer)
        self.sweep(start, stop, finish)

    def _reduce_in_row_order(self) -> None:
        fn, length, block = self.fn, self.extents[-2], self.schedule.depth * LANES
        with fn.loop(0, length, block) as top, fn.loop(0, (length - top).min(LANES)) as lane:
            ahead = (lane < LANES - ROWS_AHEAD).select(ROWS_AHEAD, ROWS_AHEAD + block - LANES)
            self._add_rows(top + lane, lane, ahead)
        with fn.loop(1, _LEVELS) as level:
            half = fn.const(LANES) >> level
            with fn.loop(0, half.min(length - half)) as lane:
                self._fold(lane, lane + half)

    def _reduce_lane_by_lane(self) -> None:
        """In the order in which they are folded, so that the lanes that wait form a short stack in the first cache."""
        fn, length, block = self.fn, self.extents[-2], self.schedule.depth * LANES

        def lane_of(turn: Value) -> Value:
            return turn.intrinsic("bitreverse").binary("lshr", 65 - _LEVELS)

        height = fn.variable(0)
        with fn.loop(0, LANES) as turn:
            lane, following = lane_of(turn), lane_of(turn + 1)
            following = (following < length).select(following, lane_of(turn + 2)).min(length - 1)
            with fn.loop(lane, length, block) as row:
                self._add_rows(row, height.get(), (row + block < length).select(block, following - row))
            height.set(height.get() + (lane < length).select(1, 0))
            upper, half = fn.variable(lane), fn.variable(LANES // 2)
            with fn.forever():
                fn.leave_if((upper.get() & half.get()).eq(0))
                with fn.when(upper.get() < length):
                    height.set(height.get() - 1)
                    self._fold(height.get() - 1, height.get())
                upper.set(upper.get() - half.get())
                half.set(half.get() >> 1)

    def _add_rows(self, top: Value, slot: Value, ahead: Value) -> None:
        """A lane's next few rows, whose results stay in registers meanwhile. Those `ahead` rows on come later."""
        fn, first, reductions, depth = self.fn, self.passes[0], self._reductions, self.schedule.depth
        is_light = len(first.body) + len(reductions) <= _SLIGHT_INSTRUCTIONS

        def enter(row: Value) -> None:
            self.go_to_row([*self._outer, row])
            self.emit(first.before)

        def add(column: Value, mask: Value | None) -> None:
            totals = {
                i: fn.variable((top >= LANES).select(self._running(i, slot, column), self.neutral(reduction)))
                for i, reduction in reductions.items()
            }
            unrolled = depth if is_light and (mask is None or not self.schedule.has_body) else 1
            with fn.loop(0, depth, unrolled) as step:
                for row in (top + (step + turn) * LANES for turn in range(unrolled)):
                    if depth > 1:
                        fn.leave_if(row >= self.extents[-2])
                        enter(row)
                    if self.schedule.prefetches:
                        self._prefetch(row, column, ahead)
                    self.emit(first.body, column, mask)
                    for i, total in totals.items():
                        total.set(self.combine(reductions[i], total.get(), self.values[reductions[i].args[0]]))
            for i, total in totals.items():
                scalar_ops.store(self._place(i, slot, column), total.get())

        if self.schedule.distant:
            self.prefetch_gathered(self._row_ahead(top + ahead), self._start, self._stop)
        if depth == 1:
            enter(top)
        self.sweep(self._start, self._stop, add)

    def _prefetch(self, row: Value, column: Value, ahead: Value) -> None:
        if not self.schedule.is_narrow:  # far beyond the array, each prefetch would search the page tables
            ahead = (row + ahead < self.extents[-2]).select(ahead, 0)
        self.prefetch_ahead(column, lambda place: ahead * place.outer[-1])

    def _row_ahead(self, row: Value) -> list[Value]:
        """Past the last row come those of the next result."""
        length = self.extents[-2]
        if not self._outer:
            return [row.min(length - 1)]
        last = (self._outer[-1] + (row >= length).select(1, 0)).min(self.extents[-3] - 1)
        return [*self._outer[:-1], last, (row >= length).select(row - length, row).min(length - 1)]

    def _fold(self, lower: Value, upper: Value) -> None:
        with self.fn.loop(self._start, self._stop, self.lanes) as column:
            for i, reduction in self._reductions.items():
                folded = self.combine(reduction, self._running(i, lower, column), self._running(i, upper, column))
                scalar_ops.store(self._place(i, lower, column), folded)

    def _place(self, reduction: int, slot: Value | int, column: Value) -> Value:
        """A slot holds a row for each reduction."""
        sizes = {i: instr.dtype.itemsize for i, instr in self._reductions.items()}
        start = self.fn.integer(slot) * sum(sizes.values()) + sum(size for i, size in sizes.items() if i < reduction)
        element = scalar_ops.memory_type(self._reductions[reduction].dtype)
        return (self.builder.scratch + self.piece * start).at(column - self._start, element)

    def _running(self, reduction: int, slot: Value | int, column: Value) -> Value:
        return scalar_ops.load(self._place(reduction, slot, column), self._reductions[reduction].dtype, self.lanes)

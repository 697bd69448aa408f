"""Kernels that run along rows: maps, and reductions of the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.operands import Place
from nuvec._backends.cpu.kernels.vectors.passes import Level, Pass, split_passes
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, Printer, VectorSchedule
from nuvec._compiler.language import Kernel
from nuvec._core.scalar.code import Instr
from nuvec._core.scalar.orders import LANES

_PREFETCH_BYTES = 2048
_BY_PLACE = ("load", "store", "position", "check")
_Count = TypeVar("_Count", int, Value)


def rows_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = RowPrinter(kernel, schedule)
    with printer.tasks(printer.extents[:-1]) as (row, start, stop):
        printer.prefetch_later_row(row, start, stop)
        printer.print_row(row, start, stop)
    return printer.builder.module


def rows_scratch_bytes(kernel: Kernel, length: int) -> int:
    return len(split_passes(kernel).remembered) * _row_bytes(length)


def _row_bytes(length: _Count) -> _Count:
    """Room for a row of any dtype, in whole vectors."""
    return (length + (LANES - 1)) // LANES * LANES * 8


class RowPrinter(Printer):
    def print_row(self, row: Sequence[Value], start: Value, stop: Value) -> None:
        self.go_to_row(row)
        for one_pass in self.passes:
            self.emit(one_pass.before)
            self.values |= {i: vector.lane(0) for i, vector in self.run_pass(one_pass, start, stop, 1).items()}

    def prefetch_later_row(self, row: Sequence[Value], start: Value, stop: Value) -> None:
        if self.schedule.distant:
            self.prefetch_gathered([*row[:-1], (row[-1] + ROWS_AHEAD).min(self.extents[-2] - 1)], start, stop)

    def run_pass(self, one_pass: Pass, start: Value, stop: Value, width: int) -> dict[int, Value]:
        """Gives the reductions, folded down to `width` lanes.

        Each vector goes to the oldest accumulator, which then becomes the newest. That leaves the lanes rotated, but
        folding halves gives the same result for every rotation.
        """
        if not (one_pass.body or one_pass.reductions):
            return {}
        code = self.kernel.code
        sums = {i: self._accumulators(code[i]) for i in one_pass.reductions}

        def body(column: Value, mask: Value | None) -> None:
            for i in one_pass.recalled:
                self.values[i] = scalar_ops.load(self._scratch(i, column), code[i].dtype, self.lanes)
            if self.schedule.prefetches and one_pass is max(self.passes, key=lambda other: len(other.body)):
                self.prefetch_ahead(column, self.prefetch_distance)
            self.emit(one_pass.body, column, mask)
            for i in self.remembered:
                if one_pass is next(first for first in self.passes if i in first.body):
                    scalar_ops.store(self._scratch(i, column), self.values[i])
            for i, accumulators in sums.items():
                self._accumulate(code[i], accumulators, mask)

        self.sweep(start, stop, body)
        return {i: self._fold(code[i], [total.get() for total in totals], width) for i, totals in sums.items()}

    def prefetch_distance(self, place: Place) -> Value | None:
        """Hardware stops fetching at each page, and idles while later passes work in the cache. So the longest pass
        fetches the next row of every operand.
        """
        if self.schedule.transposed:
            return self.piece
        assert place.access.dtype is not None
        least = self.fn.const(_PREFETCH_BYTES // place.access.dtype.itemsize)
        return least.max(self.extents[-1]) if self.kernel.mode == "rows" else least

    def _accumulators(self, reduction: Instr) -> list[Variable]:
        """Only floats that are added or multiplied need the lanes of the fixed order."""
        is_ordered = reduction.dtype.kind == "f" and reduction.attr in ("sum", "prod")
        count = self.schedule.sum_lanes // max(self.lanes, 1) if is_ordered and not self.schedule.is_short else 1
        return [self.fn.variable(self.neutral(reduction)) for _ in range(count)]

    def _accumulate(self, reduction: Instr, accumulators: Sequence[Variable], mask: Value | None) -> None:
        oldest, *others = (accumulator.get() for accumulator in accumulators)
        newest = self.combine(reduction, oldest, self.values[reduction.args[0]])
        rotated = [*others, newest if mask is None else mask.select(newest, oldest)]
        for accumulator, value in zip(accumulators, rotated, strict=True):
            accumulator.set(value)

    def _fold(self, reduction: Instr, vectors: list[Value], width: int) -> Value:
        while half := len(vectors) // 2:
            vectors = [self.combine(reduction, vectors[i], vectors[i + half]) for i in range(half)]
        (vector,) = vectors
        while (half := vector.lanes // 2) >= width:
            vector = self.combine(reduction, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    def scratch_row(self, index: int) -> Value:
        return self.fn.const(self.remembered.index(index))

    def _scratch(self, index: int, column: Value) -> Value:
        row = self.builder.scratch + _row_bytes(self.extents[-1]) * self.scratch_row(index)
        return row.at(column, scalar_ops.memory_type(self.kernel.code[index].dtype))


def row_blocks_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer, height = _BlockPrinter(kernel, schedule), schedule.block_rows
    *outer, rows, _ = printer.extents
    grid = [*outer, (rows + (height - 1)) // height]
    with printer.points(grid, printer.builder.begin, printer.builder.end) as (*indices, block):
        printer.print_block(indices, block * height, (rows - block * height).min(height))
    return printer.builder.module


class _BlockPrinter(RowPrinter):
    """One short row is a long chain of dependent steps. So each pass runs over all rows of a block before the next
    begins, and their last folds, and the work that is done once a row, take one lane each.
    """

    def print_block(self, outer: Sequence[Value], top: Value, count: Value) -> None:
        code, height = self.kernel.code, self.schedule.block_rows
        self._across: dict[int, Value] = {}  # values of the rows, with a lane for each
        self._cells: dict[int, Value] = {}  # where those and all others wait for a later pass
        for one_pass in self.passes:
            by_row = [i for i in one_pass.before if not self._emit_across(i)]
            partials = {i: self._room(i, height * height) for i in one_pass.reductions}
            with self.fn.loop(0, count) as self._row:
                row = [*outer, top + self._row]
                if one_pass is self.passes[0]:
                    self.prefetch_later_row(row, self.fn.const(0), self.extents[-1])
                self.go_to_row(row)
                self._emit_by_row(by_row, one_pass)
                for i, vector in self.run_pass(one_pass, self.fn.const(0), self.extents[-1], height).items():
                    scalar_ops.store(self._at(partials[i], i, self._row * height), vector)
            for i, room in partials.items():
                places = (self._at(room, i, (count - 1).min(row) * height) for row in range(height))
                self._keep(i, self._fold_rows(code[i], [scalar_ops.load(at, code[i].dtype, height) for at in places]))

    def _emit_across(self, index: int) -> bool:
        """Compute a value for all rows at once, if it needs nothing but others of that kind."""
        instr = self.kernel.code[index]
        if instr.op in _BY_PLACE or any(
            self.levels[arg] is Level.ROW and arg not in self._across for arg in instr.args
        ):
            return False
        args = [self._across[arg] if arg in self._across else self.values[arg] for arg in instr.args]
        self._keep(index, scalar_ops.emit_op(self.fn, instr, args, scalar_ops.source_dtype(self.kernel.code, instr)))
        return True

    def _keep(self, index: int, vector: Value) -> None:
        self._across[index], self._cells[index] = vector, self._room(index, vector.lanes)
        scalar_ops.store(self._cells[index], vector)

    def _emit_by_row(self, indices: Sequence[int], one_pass: Pass) -> None:
        code = self.kernel.code
        used = {arg for i in (*indices, *one_pass.body, *one_pass.reductions) for arg in code[i].args}
        for i in sorted(used & self._cells.keys()):
            self.values[i] = scalar_ops.load(self._at(self._cells[i], i, self._row), code[i].dtype)
        self.emit(indices)
        for i in indices:
            if code[i].op not in ("store", "check") and one_pass is not self.passes[-1]:
                self._cells[i] = self._room(i, self.schedule.block_rows)
                scalar_ops.store(self._at(self._cells[i], i, self._row), self.values[i])

    def _fold_rows(self, reduction: Instr, vectors: list[Value]) -> Value:
        """Each step folds the halves of every row, and packs the rows of two vectors into one."""
        lanes = len(vectors)
        while half := len(vectors) // 2:
            lower = [lane for lane in range(2 * lanes) if not lane & half]
            upper = [lane + half for lane in lower]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.combine(reduction, a.shuffle(lower, b), a.shuffle(upper, b)) for a, b in pairs]
        return vectors[0]

    def _room(self, index: int, elements: int) -> Value:
        return self.fn.stack(f"<{elements} x {scalar_ops.memory_type(self.kernel.code[index].dtype)}>")

    def _at(self, room: Value, index: int, element: Value) -> Value:
        return room.at(element, scalar_ops.memory_type(self.kernel.code[index].dtype))

    def prefetch_distance(self, place: Place) -> Value:
        return place.outer[-1] * self.schedule.block_rows

    def scratch_row(self, index: int) -> Value:
        return super().scratch_row(index) * self.schedule.block_rows + self._row

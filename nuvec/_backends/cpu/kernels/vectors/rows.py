"""Kernels that run along rows: maps, and reductions of the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.operands import Place
from nuvec._backends.cpu.kernels.vectors.passes import Pass, split_passes
from nuvec._backends.cpu.kernels.vectors.printer import ROWS_AHEAD, Printer, VectorSchedule
from nuvec._compiler.language import Kernel
from nuvec._core.scalar.code import Instr
from nuvec._core.scalar.orders import LANES

_PREFETCH_BYTES = 2048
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
        code, count = self.kernel.code, 1 if self.schedule.is_short else LANES // max(self.lanes, 1)
        sums = {i: [self.fn.variable(self.neutral(code[i])) for _ in range(count)] for i in one_pass.reductions}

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

    def prefetch_distance(self, place: Place) -> Value:
        """Hardware stops fetching at each page, and idles while later passes work in the cache. So the longest pass
        fetches the next row of every operand.
        """
        if self.schedule.transposed:
            return self.piece
        assert place.access.dtype is not None
        least = self.fn.const(_PREFETCH_BYTES // place.access.dtype.itemsize)
        return least.max(self.extents[-1]) if self.kernel.mode == "rows" else least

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

"""Kernels that run along rows: maps, and reductions of the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from nuvec.backends.cpu import scalar_ops
from nuvec.backends.cpu.ir import Module, Value, Variable
from nuvec.backends.cpu.operands import Place
from nuvec.backends.cpu.vectors.passes import Pass, split_passes
from nuvec.backends.cpu.vectors.printer import ROWS_AHEAD, Printer, Shaping
from nuvec.compiler.language import Kernel
from nuvec.scalar.code import Instr
from nuvec.scalar.orders import LANES

_PREFETCH_BYTES = 2048
_Count = TypeVar("_Count", int, Value)


def rows_module(kernel: Kernel, shaping: Shaping) -> Module:
    printer = RowPrinter(kernel, shaping)
    outer = printer.extents[:-1]
    with printer.tasks(outer) as (row, start, stop):
        if shaping.distant:
            printer.prefetch_gathered([*row[:-1], (row[-1] + ROWS_AHEAD).min(outer[-1] - 1)], start, stop)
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
        stored: set[int] = set()
        for one_pass in self.passes:
            self.emit(one_pass.before)
            if one_pass.body or one_pass.reductions:
                self._pass(one_pass, start, stop, [i for i in self.remembered if i not in stored])
                stored.update(one_pass.body)

    def _pass(self, one_pass: Pass, start: Value, stop: Value, to_remember: Sequence[int]) -> None:
        """Each vector goes to the oldest accumulator, which then becomes the newest.

        That leaves the lanes rotated, but folding halves gives the same result for every rotation.
        """
        code, count = self.kernel.code, 1 if self.shaping.is_short else LANES // max(self.lanes, 1)
        sums = {i: [self.fn.variable(self.neutral(code[i])) for _ in range(count)] for i in one_pass.reductions}

        def body(column: Value, mask: Value | None) -> None:
            for i in one_pass.recalled:
                self.values[i] = scalar_ops.load(self._scratch(i, column), code[i].dtype, self.lanes)
            if self.shaping.prefetches and one_pass is max(self.passes, key=lambda other: len(other.body)):
                self.prefetch_ahead(column, self._prefetch_distance)
            self.emit(one_pass.body, column, mask)
            for i in to_remember:
                if i in one_pass.body:
                    scalar_ops.store(self._scratch(i, column), self.values[i])
            for i, accumulators in sums.items():
                self._accumulate(code[i], accumulators, mask)

        self.sweep(start, stop, body)
        for i, accumulators in sums.items():
            self.values[i] = self._fold(code[i], [accumulator.get() for accumulator in accumulators])

    def _prefetch_distance(self, place: Place) -> Value:
        """Hardware stops fetching at each page, and idles while later passes work in the cache. So the longest pass
        fetches the next row of every operand.
        """
        assert place.access.dtype is not None
        least = self.fn.const(_PREFETCH_BYTES // place.access.dtype.itemsize)
        return (
            self.piece
            if self.shaping.transposed
            else least.max(self.extents[-1])
            if self.kernel.mode == "rows"
            else least
        )

    def _accumulate(self, reduction: Instr, accumulators: Sequence[Variable], mask: Value | None) -> None:
        oldest, *others = (accumulator.get() for accumulator in accumulators)
        newest = self.combine(reduction, oldest, self.values[reduction.args[0]])
        rotated = [*others, newest if mask is None else mask.select(newest, oldest)]
        for accumulator, value in zip(accumulators, rotated, strict=True):
            accumulator.set(value)

    def _fold(self, reduction: Instr, vectors: list[Value]) -> Value:
        while half := len(vectors) // 2:
            vectors = [self.combine(reduction, vectors[i], vectors[i + half]) for i in range(half)]
        (vector,) = vectors
        while half := vector.lanes // 2:
            vector = self.combine(reduction, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector.lane(0)

    def _scratch(self, index: int, column: Value) -> Value:
        row = self.builder.scratch + _row_bytes(self.extents[-1]) * self.remembered.index(index)
        return row.at(column, scalar_ops.memory_type(self.kernel.code[index].dtype))

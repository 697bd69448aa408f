"""Reductions of short rows, a block of rows at a time.

One short row is a long chain of dependent steps. So each pass runs over all rows of the block before the next begins,
and their last folds, and the work that is done once a row, take one lane each.
"""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.operands import Place
from nuvec._backends.cpu.kernels.vectors.passes import Level, Pass
from nuvec._backends.cpu.kernels.vectors.printer import VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._compiler.language import Kernel
from nuvec._core.scalar.code import Instr

_BY_PLACE = ("load", "store", "position", "check")


def row_blocks_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer, height = _BlockPrinter(kernel, schedule), schedule.block_rows
    *outer, rows, _ = printer.extents
    grid = [*outer, (rows + (height - 1)) // height]
    with printer.points(grid, printer.builder.begin, printer.builder.end) as (*indices, block):
        printer.print_block(indices, block * height, (rows - block * height).min(height))
    return printer.builder.module


class _BlockPrinter(RowPrinter):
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

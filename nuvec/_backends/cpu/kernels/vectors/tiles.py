"""Maps that read transposed operands. A task turns a tile of each around in registers, and reads it from scratch."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import BYTES, Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, clamped_offsets, lane_count, load_square, load_strided
from nuvec._backends.cpu.kernels.operands import Place
from nuvec._backends.cpu.kernels.vectors.printer import VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._compiler.language import Kernel, Stride

TILE_ROWS, TILE_COLUMNS = 64, 64
TILE_BYTES = TILE_ROWS * (TILE_COLUMNS * 8 + CACHE_LINE)
_MAX_SQUARE = 16  # a larger one, of bytes, would not fit the registers


class _Tile(Place):
    """Stands in for an operand within one task."""

    def __init__(self, source: Place, memory: Value, top: Value, left: Value) -> None:
        assert source.access.dtype is not None
        self.access, self.step = source.access._replace(inner=Stride.UNIT), memory.fn.const(1)
        self._source, self._memory, self._top, self._left = source, memory, top, left
        self._element = scalar_ops.memory_type(source.access.dtype)
        self._row_bytes = TILE_COLUMNS * BYTES[self._element] + CACHE_LINE  # the padding spreads rows over cache sets

    def fill(self, outer: Sequence[Value], bottom: Value, right: Value, prefetches: bool) -> None:
        fn, element, lanes = bottom.fn, self._element, min(lane_count(self._element), _MAX_SQUARE)
        stride = self._source.step * BYTES[element]
        # Whole squares of a contiguous source are transposed in registers. Other rows are gathered.
        whole = self._source.outer[-1].eq(1).select(bottom - ((bottom - self._top) & (lanes - 1)), self._top)

        def corners(row: Value, column: Value) -> tuple[Value, Value]:
            self._source.go_to_row([*outer, row])
            self.go_to_row([row])
            return self._source.at(column, 0), self.at(column, 0)

        with fn.loop(self._left, right, lanes) as column:
            offsets = clamped_offsets(right - column, stride, lanes)
            with fn.loop(self._top, whole, lanes) as row:
                corner, copy = corners(row, column)
                for offset in offsets if prefetches else ():
                    (corner + offset + stride * TILE_COLUMNS).prefetch(locality=2)
                for number, vector in enumerate(load_square(corner, offsets, element)):
                    (copy + number * self._row_bytes).store(vector)
            with fn.loop(whole, bottom) as row:
                corner, copy = corners(row, column)
                copy.store(load_strided(corner, offsets, element))

    def go_to_row(self, indices: Sequence[Value]) -> None:
        row = self._memory + (indices[-1] - self._top) * self._row_bytes
        self.row = row.at(self._left * -1, self._element)


def tiles_module(kernel: Kernel, schedule: VectorSchedule) -> Module:
    printer = RowPrinter(kernel, schedule)
    fn, (*outer, rows, _) = printer.fn, printer.extents
    with printer.tasks([*outer, (rows + (TILE_ROWS - 1)) // TILE_ROWS]) as ((*indices, block), left, right):
        top = block * TILE_ROWS
        bottom = rows.min(top + TILE_ROWS)
        for number, operand in enumerate(schedule.transposed):
            tile = _Tile(printer.places[operand], printer.builder.scratch + number * TILE_BYTES, top, left)
            tile.fill(indices, bottom, right, schedule.prefetches)
            printer.places[operand] = tile
        with fn.loop(top, bottom) as row:
            printer.print_row([*indices, row], left, right)
    return printer.builder.module

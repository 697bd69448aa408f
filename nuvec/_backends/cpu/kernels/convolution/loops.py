"""The convolution's micro-kernel, and the loops around it."""

from __future__ import annotations

from contextlib import nullcontext
from functools import reduce
from operator import or_
from typing import Generic, NamedTuple, TypeVar

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels.convolution.tables import (
    SPARE_ROWS,
    TABLE_BYTES,
    TURN,
    A,
    B,
    C,
    entry,
    fill,
    next_axes,
)
from nuvec._backends.cpu.kernels.gemm.packing import NOT_FINITE
from nuvec._backends.cpu.kernels.gemm.product import call_part, divide
from nuvec._backends.cpu.kernels.gemm.tiles import Lookahead, across, prefetch_to_l2, store_sums
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, lane_count
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._core.scalar.orders import MATMUL_BLOCK

_PREFETCH_STEPS = 8


class Spread(NamedTuple):
    """Lane `i` multiplies element `i // repeat * stride` of A. With one group, all share the first."""

    stride: int = 0
    repeat: int = 1


class Tile(NamedTuple):
    element: str
    height: int
    vectors: int
    ragged: bool  # the last vector is partial
    spread: Spread
    packed: bool  # B is a copy
    streams: bool  # the operands are worth prefetching
    skips: bool  # turns that read only padding
    drops_sign: bool  # of a zero
    leaps: bool  # each step takes A to another cache line


def panel_kernel(tile: Tile) -> Module:
    """One block of the depth for some rows of one panel. Tiles of two heights cover most counts of rows exactly."""
    panel = _Panel(tile)
    if tile.height < 5:
        panel.tiles(tile.height, panel.rows)
    else:
        rows = panel.rows.convert("trunc", "i32")
        missing = ((rows * (tile.height - 1)) % tile.height).convert("zext", "i64")
        panel.tiles(tile.height, panel.rows - missing * (tile.height - 1))
        panel.tiles(tile.height - 1, panel.rows)
    return panel.kernel.module


class _Panel:
    def __init__(self, tile: Tile) -> None:
        self.kernel = kernel = KernelBuilder()
        self.tile, self.lanes, self.top = tile, lane_count(tile.element), kernel.fn.variable(0)
        self.a, self.b, self.c, self.row_table, self.step_table, self.turn_bits, ahead = (
            kernel.next_integer().convert("inttoptr", "ptr") for _ in range(7)
        )
        self.rows, self.depth, self.width, self.adds = (kernel.next_integer() for _ in range(4))
        self.lookahead = Lookahead(ahead, *(kernel.next_integer() for _ in range(3)))
        last = kernel.fn.first_lanes(self.width - (tile.vectors - 1) * self.lanes, self.lanes) if tile.ragged else None
        self.masks = [*[None] * (tile.vectors - 1), last]

    def tiles(self, height: int, stop: Value) -> None:
        fn = self.kernel.fn
        with fn.loop(self.top.get(), stop, height) as top:
            self._tile(self.row_table.at(top), height)
            self.top.set(top + height)

    def _tile(self, rows: Value, height: int) -> None:
        fn, tile = self.kernel.fn, self.tile
        sums = [[fn.variable(fn.const(0, tile.element, self.lanes)) for _ in self.masks] for _ in range(height)]
        a_rows = [self.a + entry(rows, A, row).load() for row in range(height)]
        if tile.streams or tile.skips:
            self._turns(sums, rows, a_rows)
        else:
            with fn.when(self.depth > 0):
                self._steps(sums, a_rows, fn.const(0), self.depth)
        with fn.when(self.adds.eq(0)):
            for total in (total for row in sums for total in row) if tile.drops_sign else ():
                total.set(total.get() + 0.0)
        store_sums(sums, [self.c + entry(rows, C, row).load() for row in range(height)], self.masks, self.adds)

    def _turns(self, sums: list[list[Variable]], rows: Value, a_rows: list[Value]) -> None:
        fn, tile, height = self.kernel.fn, self.tile, len(a_rows)
        if tile.skips:
            reach = reduce(or_, [entry(rows, B, row).load() for row in range(height)], self.b.at(NOT_FINITE).load())
        with fn.loop(0, self.depth, TURN) as first:
            turn = first // TURN
            if tile.streams:
                with fn.when(turn < height):
                    prefetch_to_l2(self.c + entry(rows, C, turn).load(), tile.vectors * target().vector_bytes)
                self.lookahead.advance()
                self.lookahead.advance()
            with fn.when((self.turn_bits.at(turn).load() & reach).ne(0)) if tile.skips else nullcontext():
                self._steps(sums, a_rows, first, self.depth.min(first + TURN))

    def _steps(self, sums: list[list[Variable]], a_rows: list[Value], first: Value, stop: Value) -> None:
        fn, tile = self.kernel.fn, self.tile
        step, end = fn.variable(self.step_table.at(first)), self.step_table.at(stop)
        with fn.forever():
            a_step, b_step = (entry(step.get(), column).load() for column in (A, C if tile.packed else B))
            b_row = self._vectors(self.b + b_step, masked=not tile.packed)
            if tile.leaps:
                (a_rows[-1] + entry(step.get(), A, _PREFETCH_STEPS).load()).prefetch()
            for row, totals in zip(a_rows, sums, strict=True):
                for factor, vector, total in zip(self._factors(row + a_step), b_row, totals, strict=True):
                    total.set(factor.intrinsic("fma", vector, total.get()))
            step.set(step.get().at(1))
            fn.leave_if(step.get().eq(end))

    def _factors(self, start: Value) -> list[Value]:
        element, lanes, (stride, repeat) = self.tile.element, self.lanes, self.tile.spread
        if not stride:
            return [start.load(element).splat(lanes)] * self.tile.vectors
        if stride == repeat == 1:
            return self._vectors(start, masked=True)
        picks = [lane // repeat * stride for lane in range(lanes)]
        loaded, factors = max(lanes, 1 << picks[-1].bit_length()), []
        for vector, mask in enumerate(self.masks):
            used = picks[-1] if mask is None else (self.width - (vector * lanes + 1)) // repeat * stride
            place = start.at(vector * lanes // repeat * stride, element)
            factors.append(place.load(element, loaded, start.fn.first_lanes(used + 1, loaded)).shuffle(picks))
        return factors

    def _vectors(self, start: Value, *, masked: bool) -> list[Value]:
        places = zip(across(start, self.tile.vectors), self.masks, strict=True)
        return [place.load(self.tile.element, self.lanes, mask if masked else None) for place, mask in places]


Word = TypeVar("Word")

# In scratch, after the tables of rows and steps, and one for single points.
PACKED_OFFSET = 3 * TABLE_BYTES + CACHE_LINE


class Loops(NamedTuple, Generic[Word]):
    """The arguments after the three addresses; then come the axes of the batch, the rows and the depth."""

    rows: Word
    depth: Word
    columns: Word
    a_column: Word  # strides, in bytes
    b_column: Word
    c_column: Word
    task_rows: Word
    task_columns: Word
    row_tasks: Word
    column_tasks: Word
    panel_columns: Word
    panel: Word  # routines: the micro-kernel, its variant for the last panel, and B's packer (0 to read in place)
    last_panel: Word
    pack: Word
    run_bytes: Word  # the runs that make up a block of B, to prefetch the next
    run_stride: Word
    runs: Word
    row_tables: Word  # the addresses of the tables from `margins`, or 0
    turn_bits: Word


def loops_kernel() -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    bases = [kernel.next_pointer() for _ in (A, B, C)]
    plan = Loops(*(kernel.next_integer() for _ in Loops._fields))
    batch_axes = kernel.args.at(len(bases) + len(plan))
    row_axes = next_axes(batch_axes)
    step_axes = next_axes(row_axes)
    own_rows, step_table, point = (kernel.scratch + number * TABLE_BYTES for number in range(3))
    packed = kernel.scratch + PACKED_OFFSET
    packs, is_shallow = plan.pack.ne(0), plan.depth <= MATMUL_BLOCK
    with fn.loop(kernel.begin, kernel.end) as task:
        rest, column_task = divide(task, plan.column_tasks)
        product, row_task = divide(rest, plan.row_tasks)
        fill(point, batch_axes, product, 1)
        a, b, c = (base + entry(point, column).load() for column, base in enumerate(bases))
        top, left = row_task * plan.task_rows, column_task * plan.task_columns
        rows, right = plan.task_rows.min(plan.rows - top), plan.columns.min(left + plan.task_columns)
        given_rows = plan.row_tables.convert("inttoptr", "ptr") + row_task * TABLE_BYTES
        row_table = plan.row_tables.eq(0).select(own_rows, given_rows)
        with fn.when(plan.row_tables.eq(0) & (task.eq(kernel.begin) | (plan.row_tasks > 1))):
            fill(row_table, row_axes, top, rows)
            for column in (A, C):
                entry(row_table, column, rows).store(entry(row_table, column, rows - 1).load().splat(SPARE_ROWS))
        with fn.loop(0, plan.depth.max(1), MATMUL_BLOCK) as k:  # an empty sum is still stored
            depth = (plan.depth - k).min(MATMUL_BLOCK)
            with fn.when(task.eq(kernel.begin) | ~is_shallow):
                fill(step_table, step_axes, k, depth)
                with fn.loop(0, packs.select(depth, 0), 4) as step:
                    entry(step_table, C, step).store(
                        (fn.constants(range(4)) + step) * (plan.panel_columns * plan.c_column)
                    )
            is_last = k + depth >= plan.depth
            with fn.when(plan.runs > 0):
                fill(point, step_axes, is_last.select(0, k + depth), 1)
            next_block = b + entry(point, B).load() + is_last.select(right, left) * plan.b_column
            with fn.loop(left, right, plan.panel_columns) as first:
                width = (right - first).min(plan.panel_columns)
                panel = b + first * plan.b_column
                with fn.when(packs):
                    words = [panel, packed, entry(step_table, B), plan.b_column, plan.panel_columns * plan.c_column]
                    call_part(kernel, plan.pack, [*words, depth, width])
                next_panel = panel + entry(step_table, B).load() + width * plan.b_column
                words = [
                    *(a + first * plan.a_column, packs.select(packed, panel), c + first * plan.c_column),
                    *(row_table, step_table, plan.turn_bits + k // TURN * 8),
                    (first + width < right).select(next_panel, next_block),
                    *(rows, depth, width, k, plan.run_bytes, plan.run_stride, plan.runs),
                ]
                call_part(kernel, width.eq(plan.panel_columns).select(plan.panel, plan.last_panel), words)
    return kernel.module

"""The micro-kernel: that of the GEMM, with each row and each step along the depth found in a table."""

from __future__ import annotations

from contextlib import nullcontext
from functools import reduce
from operator import or_
from typing import NamedTuple

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels.convolution.tables import TURN, A, B, C, entry
from nuvec._backends.cpu.kernels.gemm.packing import NOT_FINITE
from nuvec._backends.cpu.kernels.gemm.prefetch import Lookahead, prefetch_to_l2
from nuvec._backends.cpu.kernels.gemm.tiles import across, store_sums
from nuvec._backends.cpu.kernels.loads import lane_count
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target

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

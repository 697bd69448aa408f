"""The micro-kernel: one k-block of a panel of the result, a tile of registers at a time."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec.backends.cpu.frame import KernelBuilder
from nuvec.backends.cpu.gemm.arguments import next_part_pointer
from nuvec.backends.cpu.gemm.prefetch import Lookahead, Reach, prefetch_to_l2
from nuvec.backends.cpu.gemm.vectors import CACHE_LINE, clamped_offsets, has_masked_loads, lane_count
from nuvec.backends.cpu.ir import Module, Value, Variable
from nuvec.backends.cpu.target import target

_PREFETCH_STEPS = 8  # how far ahead B is brought into L1
_LOOKAHEAD_STEPS = 16  # between two chunks that are brought into L2


def widest_tile() -> int:
    """Vectors in a row of the tile that fills the registers: 6 rows of sums, one of B, and an element of A."""
    return target().vector_registers // 8


def panel_kernel(element: str, vectors: int, ragged: bool, reach: Reach) -> Module:
    """`c = a @ b` or `c += a @ b`, where a row of `b` is `vectors` contiguous vectors, the last partial if `ragged`."""
    panel = _Panel(element, vectors, ragged, reach)
    if vectors < widest_tile():
        panel.tiles(8, panel.rows)  # narrow tiles are taller, to keep enough sums in flight
    else:
        # Sixes and fours add up to any even count, so one or two spare rows borrow a six to make two fours.
        spare = (panel.rows.convert("trunc", "i32") % 6).convert("zext", "i64")
        in_fours = ((spare > 0) & (spare < 5)).select((spare < 3).select(spare + 6, spare), 0)
        panel.tiles(6, panel.rows - in_fours)
        panel.tiles(4, panel.rows)
    return panel.kernel.module


class _Panel:
    def __init__(self, element: str, vectors: int, ragged: bool, reach: Reach) -> None:
        self.kernel = kernel = KernelBuilder()
        self.element, self.lanes, self.reach = element, lane_count(element), reach
        self.a, self.b, self.c = (next_part_pointer(kernel) for _ in range(3))
        self.a_row, self.a_step, self.b_step, self.c_row = (kernel.next_integer() for _ in range(4))
        self.rows, self.depth, width, self.adds = (kernel.next_integer() for _ in range(4))
        last = kernel.fn.first_lanes(width - (vectors - 1) * self.lanes, self.lanes) if ragged else None
        self.masks = [*[None] * (vectors - 1), last]
        self.row_bytes = vectors * target().vector_bytes
        self.top = kernel.fn.variable(0)
        if reach == Reach.MEMORY:
            self.lookahead = Lookahead(next_part_pointer(kernel), *(kernel.next_integer() for _ in range(3)))

    def tiles(self, height: int, stop: Value) -> None:
        """Do the rows up to `stop`: a run of whole tiles, then perhaps one that repeats its last row."""
        fn = self.kernel.fn
        with fn.forever():
            left = stop - self.top.get()
            fn.leave_if(left <= 0)
            a_rows, c_rows = (clamped_offsets(left, stride, height) for stride in (self.a_row, self.c_row))
            with fn.forever():
                top = self.top.get()
                self._tile(self.a + top * self.a_row, a_rows, self.c + top * self.c_row, c_rows)
                self.top.set(top + height)
                fn.leave_if(top + 2 * height > stop)

    def _tile(self, a: Value, a_rows: Sequence[Value], c: Value, c_rows: Sequence[Value]) -> None:
        fn, element, lanes = self.kernel.fn, self.element, self.lanes
        rows = [[fn.variable(fn.const(0, element, lanes)) for _ in self.masks] for _ in a_rows]
        a_at, b_at = fn.variable(a), fn.variable(self.b)
        if self.reach == Reach.MEMORY:
            with fn.loop(0, (self.depth + (_LOOKAHEAD_STEPS - 1)) // _LOOKAHEAD_STEPS) as turn:
                with fn.when(turn < len(c_rows)):
                    prefetch_to_l2(c + turn * self.c_row, self.row_bytes)
                for _ in range(2 if len(self.masks) == 1 else 1):  # the narrowest tile uses up A the fastest
                    self.lookahead.advance()
                self._steps(rows, a_at, a_rows, b_at, (self.depth - turn * _LOOKAHEAD_STEPS).min(_LOOKAHEAD_STEPS))
        else:
            self._steps(rows, a_at, a_rows, b_at, self.depth)
        store_sums(rows, [c + offset for offset in c_rows], self.masks, self.adds)

    def _steps(
        self, sums: Sequence[Sequence[Variable]], a: Variable, a_rows: Sequence[Value], b: Variable, count: Value
    ) -> None:
        """Extend the chains by `count` steps along k, which moves `a` and `b` on."""
        fn, element, lanes = self.kernel.fn, self.element, self.lanes
        masks = self.masks if has_masked_loads() else [None] * len(self.masks)  # then a ragged panel is packed
        # From L2, asking for every other line is enough, and leaves more of the core to the arithmetic.
        spacing = CACHE_LINE if self.reach == Reach.MEMORY else 2 * CACHE_LINE
        steps = fn.variable(count)
        with fn.forever():
            a_at, b_at = a.get(), b.get()
            places = zip(across(b_at, len(masks)), masks, strict=True)
            b_row = [place.load(element, lanes, mask) for place, mask in places]
            if self.reach != Reach.L1:
                for line in range(0, self.row_bytes, spacing):
                    (b_at + self.b_step * _PREFETCH_STEPS + line).prefetch()
            for offset, totals in zip(a_rows, sums, strict=True):
                factor = (a_at + offset).load(element).splat(lanes)
                for vector, total in zip(b_row, totals, strict=True):
                    total.set(factor.intrinsic("fma", vector, total.get()))
            a.set(a_at + self.a_step)
            b.set(b_at + self.b_step)
            steps.set(steps.get() - 1)
            fn.leave_if(steps.get().eq(0))


def across(row: Value, vectors: int) -> list[Value]:
    return [row, *(row + vector * target().vector_bytes for vector in range(1, vectors))]


def store_sums(
    sums: Sequence[Sequence[Variable]], rows: Sequence[Value], masks: Sequence[Value | None], adds: Value
) -> None:
    """Write a tile to its rows, or add it to them unless `adds` is 0."""
    cells = [
        cell
        for totals, row in zip(sums, rows, strict=True)
        for cell in zip(totals, across(row, len(masks)), masks, strict=True)
    ]
    # A repeated row must not see its own store, so all loads come first.
    with adds.fn.when(adds.ne(0)):
        for total, place, mask in cells:
            total.set(place.load(total.element, total.lanes, mask) + total.get())
    for total, place, mask in cells:
        place.store(total.get(), mask)

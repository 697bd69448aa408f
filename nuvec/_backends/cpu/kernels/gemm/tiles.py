"""The micro-kernel: one k-block of a panel of the result, a tile of registers at a time."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import BYTES, Module, Value, Variable
from nuvec._backends.cpu.kernels.gemm.pairs import two_steps
from nuvec._backends.cpu.kernels.gemm.product import next_part_pointer
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, clamped_offsets, lane_count
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._core.base.layout import ceil_div

_CHUNK_BYTES = 4 * CACHE_LINE


class Reach(IntEnum):
    """The cache that a product's matrices fit in, which decides what is worth prefetching."""

    L1 = 1
    L2 = 2
    MEMORY = 3
    STREAM = 4  # B fits, and A is one run of memory that is read once


def prefetch_to_l2(start: Value, size: int) -> None:
    """A prefetch is a hint that cannot fault, so it may point past an operand."""
    for offset in range(0, size, CACHE_LINE):
        (start + offset).prefetch(locality=2)


class Lookahead:
    """Brings `runs` runs of `run_bytes`, `stride` apart, into L2. A burst would stall, so it goes a chunk at a time."""

    def __init__(self, start: Value, run_bytes: Value, stride: Value, runs: Value) -> None:
        self.fn, self.run_bytes, self.stride = start.fn, run_bytes, stride
        self.run, self.offset, self.runs_left = self.fn.variable(start), self.fn.variable(0), self.fn.variable(runs)

    def advance(self) -> None:
        with self.fn.when(self.runs_left.get() > 0):
            prefetch_to_l2(self.run.get() + self.offset.get(), _CHUNK_BYTES)
            self.offset.set(self.offset.get() + _CHUNK_BYTES)
            with self.fn.when(self.offset.get() >= self.run_bytes):
                self.run.set(self.run.get() + self.stride)
                self.offset.set(0)
                self.runs_left.set(self.runs_left.get() - 1)


_ROWS, _UNROLLED_STEPS = 6, 4  # of the widest tile
_PREFETCH_STEPS = 8  # how far ahead B is brought into L1
STREAM_ROWS = 16  # how far ahead a streamed A is fetched
_LOOKAHEAD_STEPS = 16  # between two chunks that are brought into L2


def widest_tile() -> int:
    """Vectors in a row of the tile that fills the registers: 6 rows of sums, one of B, and an element of A."""
    return target().vector_registers // 8


def panel_width(columns: int, lanes: int) -> int:
    """In columns. A last panel of one vector would load more than it computes, so a narrow result has one of three."""
    vectors = ceil_div(columns, lanes)
    return lanes * (3 if widest_tile() == 2 and vectors in (3, 5) else min(widest_tile(), vectors))


# Under a mask, which is slow on AMD; whole, from a packed copy; or whole, from so far left that it ends with the row.
Ragged: TypeAlias = Literal["masked", "padded", "overlapping"]


class PanelForm(NamedTuple):
    element: str
    vectors: int  # in a row of B, where they are contiguous
    ragged: Ragged | None  # how the last of them is loaded, if it is partial
    reach: Reach
    unit_a: bool = False  # A is contiguous along k, so steps can share their address arithmetic
    dense_b: bool = False  # the rows of B follow one another, so the hardware fetches them ahead
    paired: bool = False  # each element is two steps, in bfloat16


def panel_kernel(form: PanelForm) -> Module:
    """`c = a @ b` or `c += a @ b`."""
    panel = _Panel(form)
    if form.vectors < widest_tile():
        panel.tiles(8, panel.rows)  # narrow tiles are taller, to keep enough sums in flight
    elif form.vectors > widest_tile():
        panel.tiles(4, panel.rows)
    else:
        # Sixes and fours add up to any even count, so one or two spare rows borrow a six to make two fours.
        spare = (panel.rows.convert("trunc", "i32") % 6).convert("zext", "i64")
        in_fours = ((spare > 0) & (spare < 5)).select((spare < 3).select(spare + 6, spare), 0)
        panel.tiles(_ROWS, panel.rows - in_fours)
        panel.tiles(4, panel.rows)
    return panel.kernel.module


class _Panel:
    def __init__(self, form: PanelForm) -> None:
        self.kernel = kernel = KernelBuilder()
        self.form, self.lanes, vectors = form, lane_count(form.element), form.vectors
        self.a, self.b, self.c = (next_part_pointer(kernel) for _ in range(3))
        self.a_row, self.a_step, self.b_step, self.c_row = (kernel.next_integer() for _ in range(4))
        self.rows, self.depth, width, self.adds = (kernel.next_integer() for _ in range(4))
        last = kernel.fn.first_lanes(width - (vectors - 1) * self.lanes, self.lanes) if form.ragged else None
        self.back: Value | None = None
        if form.ragged == "overlapping":
            repeated = width * -1 + vectors * self.lanes
            last, self.back = ~kernel.fn.first_lanes(repeated, self.lanes), repeated * -BYTES[form.element]
        self.masks = [*[None] * (vectors - 1), last]
        self.row_bytes = vectors * target().vector_bytes
        if form.unit_a:
            self.a_step = kernel.fn.const(BYTES[form.element])
        if form.dense_b:
            self.b_step = kernel.fn.const(self.row_bytes)
        self.top = kernel.fn.variable(0)
        if form.reach == Reach.MEMORY:
            self.lookahead = Lookahead(next_part_pointer(kernel), *(kernel.next_integer() for _ in range(3)))
        if form.reach == Reach.STREAM:  # `adds` is the block's first k, and earlier blocks have fetched their share
            fetched = self.adds * (self.rows - 1) * self.a_step
            self.ahead = kernel.fn.variable(self.a + self.a_row * STREAM_ROWS + fetched)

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
        fn, element, lanes = self.kernel.fn, self.form.element, self.lanes
        rows = [[fn.variable(fn.const(0, element, lanes)) for _ in self.masks] for _ in a_rows]
        a_at, b_at = fn.variable(a), fn.variable(self.b)
        if self.form.reach == Reach.MEMORY:
            per_turn = _LOOKAHEAD_STEPS * (1 + self.form.unit_a)
            with fn.loop(0, (self.depth + (per_turn - 1)) // per_turn) as turn:
                with fn.when(turn < len(c_rows)):
                    prefetch_to_l2(c + turn * self.c_row, self.row_bytes)
                # A narrow tile uses A up faster, and a packed panel may meet only a few rows before the next is due.
                for _ in range(4 if self.form.dense_b else 2 if self.form.unit_a or len(self.masks) == 1 else 1):
                    self.lookahead.advance()
                self._steps(rows, a_at, a_rows, b_at, (self.depth - turn * per_turn).min(per_turn))
        else:
            self._steps(rows, a_at, a_rows, b_at, self.depth)
        store_sums(rows, [c + offset for offset in c_rows], self.masks, self.adds, self.back)

    def _steps(
        self, sums: Sequence[Sequence[Variable]], a: Variable, a_rows: Sequence[Value], b: Variable, count: Value
    ) -> None:
        """Extend the chains by `count` steps along k, which moves `a` and `b` on."""
        fn, left = self.kernel.fn, self.kernel.fn.variable(count)
        is_full, streams = len(a_rows) * len(self.masks) == _ROWS * widest_tile(), self.form.reach == Reach.STREAM
        for at_once in (_UNROLLED_STEPS, 1) if (self.form.unit_a and is_full) or streams else (1,):
            with fn.forever():
                fn.leave_if(left.get() < at_once)
                if streams:
                    self._fetch(at_once * len(a_rows) * BYTES[self.form.element])
                for step in range(at_once):
                    self._step(sums, a.get() + self.a_step * step, a_rows, b.get() + self.b_step * step)
                a.set(a.get() + self.a_step * at_once)
                b.set(b.get() + self.b_step * at_once)
                left.set(left.get() - at_once)

    def _fetch(self, size: int) -> None:
        """As much of a streamed A as some steps use. In the order of memory, it arrives while they compute."""
        for line in range(0, size, CACHE_LINE):
            (self.ahead.get() + line).prefetch()
        self.ahead.set(self.ahead.get() + size)

    def _step(self, sums: Sequence[Sequence[Variable]], a: Value, a_rows: Sequence[Value], b: Value) -> None:
        element, lanes = self.form.element, self.lanes
        masks = self.masks if self.form.ragged == "masked" else [None] * len(self.masks)
        b_row = [
            at.load(element, lanes, mask) for at, mask in zip(across(b, len(masks), self.back), masks, strict=True)
        ]
        if self.form.reach in (Reach.L2, Reach.MEMORY) and not self.form.dense_b:
            # From L2, asking for every other line is enough, and leaves more of the core to the arithmetic.
            for line in range(0, self.row_bytes, CACHE_LINE * (1 if self.form.reach == Reach.MEMORY else 2)):
                (b + self.b_step * _PREFETCH_STEPS + line).prefetch()
        for offset, totals in zip(a_rows, sums, strict=True):
            factor = (a + offset).load(element).splat(lanes)
            for vector, total in zip(b_row, totals, strict=True):
                so_far = total.get()
                total.set(
                    two_steps(so_far, factor, vector) if self.form.paired else factor.intrinsic("fma", vector, so_far)
                )


def across(row: Value, vectors: int, back: Value | None = None) -> list[Value]:
    """`back` moves the last vector by so many bytes."""
    *places, last = row, *(row + vector * target().vector_bytes for vector in range(1, vectors))
    return [*places, last if back is None else last + back]


def store_sums(
    sums: Sequence[Sequence[Variable]],
    rows: Sequence[Value],
    masks: Sequence[Value | None],
    adds: Value,
    back: Value | None = None,
) -> None:
    """Write a tile to its rows, or add it to them unless `adds` is 0."""
    cells = [
        cell
        for totals, row in zip(sums, rows, strict=True)
        for cell in zip(totals, across(row, len(masks), back), masks, strict=True)
    ]
    # A repeated row must not see its own store, so all loads come first.
    with adds.fn.when(adds.ne(0)):
        for total, place, mask in cells:
            total.set(place.load(total.element, total.lanes, mask) + total.get())
    for total, place, mask in cells:
        place.store(total.get(), mask)

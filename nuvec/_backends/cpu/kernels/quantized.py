"""The integer product of `primitives.quantization`. A task takes a panel of the weights' rows, with a lane for each.

A lane holds two 16-bit levels, which one instruction multiplies by two integers of `x` and adds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, RUN_BYTES, clamped_offsets, load_run, load_strided
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType, is_bfloat16, uint16
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.scalar.code import function_of
from nuvec._core.scalar.halves import widened

_VECTORS = 2  # in a panel
_TILE_ROWS, _UNROLLED_PAIRS = 6, 4
_TASK_BYTES, _LEAST_TASK_ROWS = 1 << 19, 96  # of `x`, which every panel reads again
_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class _Form(NamedTuple):
    group_size: int
    bits: int
    half: DType
    has_picks: bool


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    (products, m, n), k = step.outputs[0].layout.shape, step.inputs[0].layout.shape[2]
    form = _Form(step.params[0], step.params[1], step.params[2], len(step.inputs) > 6)
    width, is_tiled = _VECTORS * _lanes(), m >= _TILE_ROWS
    chunks = ceil_div(m, max(_TASK_BYTES // (2 * k), _LEAST_TASK_ROWS))
    rows, groups = round_up(ceil_div(m, chunks), _TILE_ROWS), k // form.group_size
    chunks, panels = ceil_div(m, rows), ceil_div(n, width)
    args = [*map(start, (*step.outputs, *step.inputs)), m, n, groups, rows, chunks, panels]
    scratch = (2 * groups + _TILE_ROWS) * 4 * width + 2 * k * (width if is_tiled else m)
    code = routine(_tiled_kernel if is_tiled else _direct_kernel, form)
    yield Call(code, args, products * chunks * panels, products * panels * k * (m + 1) / 4, scratch)


def _lanes() -> int:
    """Vectors of 16-bit integers can be narrower than those of floats."""
    return 16 if target().has("avx512bw") else 8 if target().has("avx2") else 4


def _dot_pairs(a: Value, b: Value) -> Value:
    """For each 32-bit lane, the sum of the products of its two halves."""
    a, b = (x.splat(a.lanes).reinterpret("i16") for x in (a, b))
    if target().is_x86:
        return a.fn.call(f"llvm.x86.{_PMADDWD[2 * a.lanes]}", [a, b], "i32", a.lanes // 2)
    products = a.convert("sext", "i32") * b.convert("sext", "i32")
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


class _Panel:
    """Scratch holds a tile's totals, the panel's scales and biases as floats, and then what a kernel packs."""

    def __init__(self, form: _Form) -> None:
        self.form, self.kernel, self.lanes = form, KernelBuilder(), _lanes()
        self.fn, self.width = self.kernel.fn, _VECTORS * self.lanes
        self.out, self.integers, self.sums, self.steps = (self.kernel.next_pointer() for _ in range(4))
        self.weights = [self.kernel.next_pointer() for _ in range(3)]
        self.picks = self.kernel.next_pointer() if form.has_picks else None
        self.m, self.n, self.groups, self.rows, self.chunks, self.panels = (
            self.kernel.next_integer() for _ in range(6)
        )
        self.k, self.group_bytes = self.groups * form.group_size, form.group_size * form.bits // 8
        self.factors = self.kernel.scratch.at(_TILE_ROWS * self.width, "float")
        self.packed = self.factors.at(self.groups * (2 * self.width), "float")

    def go_to(self, task: Value) -> tuple[Value, Value]:
        """Gives the task's range among all rows of `x`."""
        rest, panel = divide(task, self.panels)
        product, chunk = divide(rest, self.chunks)
        self.left = panel * self.width
        first = (self.picks.at(product).load() * self.n if self.picks is not None else self.n.like(0)) + self.left
        # Vectors and lanes past the last row repeat it.
        tops = [(self.n - self.left - 1).min(vector * self.lanes) for vector in range(_VECTORS)]
        self.counts = [self.n - self.left - top for top in tops]
        self.firsts = [first + top for top in tops]
        self._widen_factors()
        top = chunk * self.rows
        return product * self.m + top, product * self.m + self.m.min(top + self.rows)

    def _lane_places(self, vector: int, base: Value, row_bytes: Value) -> tuple[Value, list[Value]]:
        return base + self.firsts[vector] * row_bytes, clamped_offsets(self.counts[vector], row_bytes, self.lanes)

    def factor_at(self, group: Value, which: int, vector: int) -> Value:
        return self.factors.at((group * 2 + which) * self.width + vector * self.lanes, "float")

    def _widen_factors(self) -> None:
        fn, half, per_run = self.fn, self.form.half, RUN_BYTES // 2
        recipe = function_of(lambda pattern: widened(pattern, half), [uint16])
        for which, vector in ((which, vector) for which in range(2) for vector in range(_VECTORS)):
            row, offsets = self._lane_places(vector, self.weights[1 + which], self.groups * 2)
            with fn.loop(0, self.groups) as group, fn.when(self.groups < per_run):
                pattern = load_strided(row.at(group, "i16"), offsets, "i16")
                self.factor_at(group, which, vector).store(scalar_ops.emit_function(fn, recipe, [pattern]))
            with fn.when(self.groups >= per_run), fn.loop(0, self.groups, per_run) as group:
                group = group.min(self.groups - per_run)  # the last run overlaps
                for number, pattern in enumerate(load_run(row.at(group, "i16"), offsets, "i16", not is_bfloat16(half))):
                    self.factor_at(group + number, which, vector).store(scalar_ops.emit_function(fn, recipe, [pattern]))

    def sweep(self, use: Callable[[Value, Sequence[Value]], None], end_group: Callable[[Value], None]) -> None:
        """`use` gets the number of each word in a row, and a vector of such words for each of the panel's."""
        fn, row_bytes = self.fn, self.groups * self.group_bytes
        places = [self._lane_places(vector, self.weights[0], row_bytes) for vector in range(_VECTORS)]
        with fn.loop(0, self.groups) as group:
            self._prefetch(self.weights[1], group * 2, self.groups * 2, 2)
            self._prefetch(self.weights[2], group * 2, self.groups * 2, 2)
            with fn.loop(group * self.group_bytes, (group + 1) * self.group_bytes, RUN_BYTES) as byte:
                self._prefetch(self.weights[0], byte, row_bytes, RUN_BYTES)
                runs = [load_run(row + byte, offsets, "i32") for row, offsets in places]
                for number, words in enumerate(zip(*runs, strict=True)):
                    use(byte // 4 + number, words)
            end_group(group)

    def _prefetch(self, base: Value, byte: Value, row_bytes: Value, size: int) -> None:
        """As much of the next panel as is now read of this one, but in the order of memory."""
        ahead = base + (self.firsts[0] + self.width) * row_bytes + byte * self.width
        for line in range(0, size * self.width, CACHE_LINE):
            (ahead + line).prefetch(locality=2)

    def add_group(self, row: Value, group: Value, vector: int, dot: Value, total: Value) -> Value:
        scale, bias = (self.factor_at(group, which, vector).load("float", self.lanes) for which in range(2))
        sums, step = (x.at(row * self.groups + group, "float").load("float") for x in (self.sums, self.steps))
        return dot.convert("sitofp", "float").intrinsic("fma", scale, bias * sums).intrinsic("fma", step, total)

    def store(self, row: Value, totals: Sequence[Value]) -> None:
        for vector, total in enumerate(totals):
            left = self.left + vector * self.lanes
            place = self.out.at(row * self.n + left, "float")
            with self.fn.when(self.n - left >= self.lanes):
                place.store(total)
            with self.fn.when(self.n - left < self.lanes):
                place.store(total, self.fn.first_lanes(self.n - left, self.lanes))

    def zeros(self, element: str) -> list[Variable]:
        return [self.fn.variable(self.fn.const(0, element, self.lanes)) for _ in range(_VECTORS)]


def _direct_kernel(form: _Form) -> Module:
    """For a few rows. The halves of a word give levels that lie apart, so `x` is put in that order."""
    panel, pairs = _Panel(form), 16 // form.bits
    kernel, fn, ordered = panel.kernel, panel.fn, panel.fn.variable(-1)
    order = [start + pair + half for start in range(0, 32, 2 * pairs) for pair in range(pairs) for half in (0, pairs)]

    def use(number: Value, words: Sequence[Value]) -> None:
        for pair in range(pairs):
            integers = x.at(number * pairs + pair, "i32").load("i32")
            for dot, word in zip(dots, words, strict=True):
                levels = word.reinterpret("i16").binary("lshr", pair * form.bits) & ((1 << form.bits) - 1)
                dot.set(dot.get() + _dot_pairs(levels.reinterpret("i32"), integers))

    def end_group(group: Value) -> None:
        for vector, (dot, total) in enumerate(zip(dots, totals, strict=True)):
            total.set(panel.add_group(row, group, vector, dot.get(), total.get()))
            dot.set(0)

    with fn.loop(kernel.begin, kernel.end) as task:
        top, bottom = panel.go_to(task)
        with fn.when(ordered.get().ne(top)), fn.loop(0, (bottom - top) * panel.k, len(order)) as place:
            natural = panel.integers.at(top * panel.k + place, "i16").load("i16", len(order))
            panel.packed.at(place, "i16").store(natural.shuffle(order))
        ordered.set(top)
        with fn.loop(top, bottom) as row:
            x, dots, totals = panel.packed.at((row - top) * panel.k, "i16"), panel.zeros("i32"), panel.zeros("float")
            panel.sweep(use, end_group)
            panel.store(row, [total.get() for total in totals])
    return kernel.module


def _tiled_kernel(form: _Form) -> Module:
    """Unpacks the panel once, into pairs of neighbouring levels."""
    panel, pairs = _Panel(form), 16 // form.bits
    kernel, fn, mask = panel.kernel, panel.fn, (1 << form.bits) - 1

    def pack(number: Value, words: Sequence[Value]) -> None:
        for pair in range(pairs):
            for vector, word in enumerate(words):
                low, high = ((word >> ((2 * pair + half) * form.bits)) & mask for half in range(2))
                place = panel.packed.at((number * pairs + pair) * panel.width + vector * panel.lanes, "i32")
                place.store(low | (high << 16))

    with fn.loop(kernel.begin, kernel.end) as task:
        top, bottom = panel.go_to(task)
        panel.sweep(pack, lambda group: None)
        for height in (_TILE_ROWS, 1):
            stop = bottom - (bottom - top) % height
            with fn.loop(top, stop, height) as row:
                _tile(panel, [row + number for number in range(height)])
            top = stop
    return kernel.module


def _tile(panel: _Panel, rows: Sequence[Value]) -> None:
    fn, lanes, per_group = panel.fn, panel.lanes, panel.form.group_size // 2
    starts = [panel.integers.at(row * panel.k, "i16") for row in rows]
    totals = [
        [panel.kernel.scratch.at(number * panel.width + vector * lanes, "float") for vector in range(_VECTORS)]
        for number in range(len(rows))
    ]
    for total in (total for own in totals for total in own):
        total.store(fn.const(0, "float", lanes))
    with fn.loop(0, panel.groups) as group:
        dots = [panel.zeros("i32") for _ in rows]
        with fn.loop(group * per_group, (group + 1) * per_group, _UNROLLED_PAIRS) as first:
            for pair in (first + number for number in range(_UNROLLED_PAIRS)):
                place = panel.packed.at(pair * panel.width, "i32")
                levels = [place.at(vector * lanes, "i32").load("i32", lanes) for vector in range(_VECTORS)]
                for start, own in zip(starts, dots, strict=True):
                    integers = start.at(pair, "i32").load("i32")
                    for dot, vector in zip(own, levels, strict=True):
                        dot.set(dot.get() + _dot_pairs(vector, integers))
        for row, own, places in zip(rows, dots, totals, strict=True):
            for number, (dot, total) in enumerate(zip(own, places, strict=True)):
                total.store(panel.add_group(row, group, number, dot.get(), total.load("float", lanes)))
    for row, places in zip(rows, totals, strict=True):
        panel.store(row, [total.load("float", lanes) for total in places])

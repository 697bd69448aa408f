"""The integer product of `primitives.quantization`. A task takes a panel of the weights' rows, with a lane for each.

A lane holds two 16-bit levels, which one instruction multiplies by two integers of `x` and adds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from nuvec._backends.cpu.ir import Module, Operand, Value, Variable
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

_TILE_ROWS, _TILE_VECTORS, _UNROLLED_PAIRS = 4, 2, 8
_TASK_BYTES, _LEAST_TASK_ROWS = 1 << 19, 96  # of `x`, which every panel reads again
_PANELS_AHEAD = 1
_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class _Form(NamedTuple):
    """A model has few lengths of rows, and with that compiled in, the lanes need no registers for their addresses."""

    group_size: int
    bits: int
    half: DType
    groups: int  # in a row
    filled_lanes: int
    has_picks: bool


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    (products, m, n), k = step.outputs[0].layout.shape, step.inputs[0].layout.shape[2]
    group_size, bits, half = step.params
    form = _Form(group_size, bits, half, k // group_size, min(n, _lanes()), len(step.inputs) > 6)
    is_tiled = m >= _TILE_ROWS
    width = _lanes() * (_TILE_VECTORS if is_tiled else 1)
    chunks = ceil_div(m, max(_TASK_BYTES // (2 * k), _LEAST_TASK_ROWS))
    rows = round_up(ceil_div(m, chunks), _TILE_ROWS)
    chunks, panels = ceil_div(m, rows), ceil_div(n, width)
    args = [*map(start, (*step.outputs, *step.inputs)), m, n, rows, chunks, panels]
    scratch = 8 * form.groups * width + 2 * k * (width if is_tiled else m)
    code = routine(_tiled_kernel if is_tiled else _direct_kernel, form)
    yield Call(code, args, products * chunks * panels, products * panels * k * (m + 1) / 4, scratch)


def _lanes() -> int:
    """Vectors of 16-bit integers can be narrower than those of floats."""
    return 16 if target().has("avx512bw") else 8 if target().has("avx2") else 4


def _add_pairs(dot: Variable, a: Value, b: Value) -> None:
    """To each 32-bit lane, add the products of its two halves."""
    a, b = (x.splat(dot.lanes).reinterpret("i16") for x in (a, b))
    if target().is_x86:
        both = a.fn.call(f"llvm.x86.{_PMADDWD[2 * a.lanes]}", [a, b], "i32", dot.lanes)
    else:
        products = a.convert("sext", "i32") * b.convert("sext", "i32")
        both = products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))
    # Without the fence LLVM puts all additions last, and runs out of registers.
    dot.set((dot.get() + both).reinterpret("float").intrinsic("arithmetic.fence").reinterpret("i32"))


class _Panel:
    """Scratch holds the panel's scales and biases as floats, and then what a kernel packs."""

    def __init__(self, form: _Form, vectors: int) -> None:
        self.form, self.vectors, self.lanes, self.kernel = form, vectors, _lanes(), KernelBuilder()
        self.fn, self.width = self.kernel.fn, vectors * self.lanes
        self.out, self.integers, self.sums, self.steps, self.words = (self.kernel.next_pointer() for _ in range(5))
        self.factors = [self.kernel.next_pointer() for _ in range(2)]
        self.picks = self.kernel.next_pointer() if form.has_picks else None
        self.m, self.n, self.rows, self.chunks, self.panels = (self.kernel.next_integer() for _ in range(5))
        self.groups = self.fn.const(form.groups)
        self.k, self.group_bytes = self.groups * form.group_size, form.group_size * form.bits // 8
        self.filled = self.fn.const(form.filled_lanes)
        self.packed = self._factor_at(self.groups, 0, 0)

    def go_to(self, task: Value) -> tuple[Value, Value]:
        """Gives the task's range among all rows of `x`."""
        rest, panel = divide(task, self.panels)
        product, chunk = divide(rest, self.chunks)
        self.left, top = panel * self.width, chunk * self.rows
        self.matrix = self.n.like(0) if self.picks is None else self.picks.at(product).load() * self.n
        with self.fn.loop(0, self.vectors) as vector, self.fn.loop(0, 2) as which:
            self._widen_factors(vector, which)
        return product * self.m + top, product * self.m + self.m.min(top + self.rows)

    def _column(self, vector: Operand) -> Value:
        """The last vectors overlap others, and store the same as they do."""
        return (self.left + self.fn.integer(vector) * self.lanes).min(self.n - self.filled)

    def _factor_at(self, group: Value, which: Operand, vector: Operand) -> Value:
        return self.kernel.scratch.at(((group * 2 + which) * self.vectors + vector) * self.lanes, "float")

    def _widen_factors(self, vector: Value, which: Value) -> None:
        fn, half, per_run = self.fn, self.form.half, RUN_BYTES // 2
        recipe = function_of(lambda pattern: widened(pattern, half), [uint16])
        row = which.eq(0).select(*self.factors).at((self.matrix + self._column(vector)) * self.groups, "i16")
        offsets, whole = clamped_offsets(self.filled, self.groups * 2, self.lanes), self.groups & -per_run
        with fn.loop(0, whole, per_run) as group:
            for number, pattern in enumerate(load_run(row.at(group, "i16"), offsets, "i16", not is_bfloat16(half))):
                self._factor_at(group + number, which, vector).store(scalar_ops.emit_function(fn, recipe, [pattern]))
        with fn.loop(whole, self.groups) as group:
            pattern = load_strided(row.at(group, "i16"), offsets, "i16")
            self._factor_at(group, which, vector).store(scalar_ops.emit_function(fn, recipe, [pattern]))

    @contextmanager
    def runs(self, group: Value, vector: Operand) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over a group's words, four at a time. It gives the first one's number too."""
        row_bytes, first = self.groups * self.group_bytes, self.matrix + self._column(vector)
        offsets = clamped_offsets(self.filled, row_bytes, self.lanes)

        def prefetch(base: Value, byte: Value, row_bytes: Value, size: int) -> None:
            """As much of the next panel as is now read of this one, but in the order of memory."""
            for line in range(0, size * self.lanes, CACHE_LINE):
                (base + (first + _PANELS_AHEAD * self.width) * row_bytes + byte * self.lanes + line).prefetch(locality=2)

        for factors in self.factors:
            prefetch(factors, group * 2, self.groups * 2, 2)
        with self.fn.loop(0, self.group_bytes, RUN_BYTES) if self.group_bytes > RUN_BYTES else nullcontext(0) as start:
            byte = group * self.group_bytes + start
            prefetch(self.words, byte, row_bytes, RUN_BYTES)
            yield byte // 4, load_run(self.words + (first * row_bytes + byte), offsets, "i32")

    def add_group(self, row: Value, group: Value, vector: int, dot: Variable, total: Variable) -> None:
        scale, bias = (self._factor_at(group, which, vector).load("float", self.lanes) for which in range(2))
        sums, step = (x.at(row * self.groups + group, "float").load("float") for x in (self.sums, self.steps))
        term = dot.get().convert("sitofp", "float").intrinsic("fma", scale, bias * sums)
        total.set(term.intrinsic("fma", step, total.get()))

    def store(self, row: Value, vector: int, total: Variable) -> None:
        self.out.at(row * self.n + self._column(vector), "float").store(total.get().shuffle(range(self.form.filled_lanes)))

    def zero(self, element: str) -> Variable:
        return self.fn.variable(self.fn.const(0, element, self.lanes))


def _direct_kernel(form: _Form) -> Module:
    """For a few rows. The halves of a word give levels that lie apart, so `x` is put in that order."""
    panel, pairs, mask = _Panel(form, 1), 16 // form.bits, (1 << form.bits) - 1
    kernel, fn, ordered = panel.kernel, panel.fn, panel.fn.variable(-1)
    order = [start + pair + half for start in range(0, 32, 2 * pairs) for pair in range(pairs) for half in (0, pairs)]

    def add_run(dot: Variable, words: Sequence[Value], x: Value) -> None:
        # A level in the middle of its half is masked where it lies, and its sum over the run is shifted instead.
        shifts = range(0, 16, form.bits)
        parts = [dot if shift in (0, shifts[-1]) else panel.zero("i32") for shift in shifts]
        for number, word in enumerate(words):
            for pair, (shift, part) in enumerate(zip(shifts, parts, strict=True)):
                halves = word.reinterpret("i16")
                levels = halves.binary("lshr", shift) if shift == shifts[-1] else halves & (mask << shift)
                _add_pairs(part, levels.reinterpret("i32"), x.at(number * pairs + pair, "i32").load("i32"))
        for shift, part in zip(shifts[1:-1], parts[1:-1], strict=True):
            dot.set(dot.get() + (part.get() >> shift))

    with fn.loop(kernel.begin, kernel.end) as task:
        top, bottom = panel.go_to(task)
        with fn.when(ordered.get().ne(top)), fn.loop(0, (bottom - top) * panel.k, len(order)) as place:
            natural = panel.integers.at(top * panel.k + place, "i16").load("i16", len(order))
            panel.packed.at(place, "i16").store(natural.shuffle(order))
        ordered.set(top)
        with fn.loop(top, bottom) as row:
            x, total = panel.packed.at((row - top) * panel.k, "i16"), panel.zero("float")
            with fn.loop(0, panel.groups) as group:
                dot = panel.zero("i32")
                with panel.runs(group, 0) as (first, words):
                    add_run(dot, words, x.at(first * pairs, "i32"))
                panel.add_group(row, group, 0, dot, total)
            panel.store(row, 0, total)
    return kernel.module


def _tiled_kernel(form: _Form) -> Module:
    """Unpacks the panel once, into pairs of neighbouring levels."""
    panel, pairs, mask = _Panel(form, _TILE_VECTORS), 16 // form.bits, (1 << form.bits) - 1
    kernel, fn = panel.kernel, panel.fn
    with fn.loop(kernel.begin, kernel.end) as task:
        top, bottom = panel.go_to(task)
        with fn.loop(0, _TILE_VECTORS) as vector, fn.loop(0, panel.groups) as group:
            with panel.runs(group, vector) as (first, words):
                levels = [(word >> shift) & mask for word in words for shift in range(0, 32, form.bits)]
                place = panel.packed.at(first * pairs * panel.width + vector * panel.lanes, "i32")
                for pair, (low, high) in enumerate(zip(levels[::2], levels[1::2], strict=True)):
                    place.at(pair * panel.width, "i32").store(low | (high << 16))
        for height in (_TILE_ROWS, 1):
            stop = bottom - (bottom - top) % height
            with fn.loop(top, stop, height) as row:
                _tile(panel, [row + number for number in range(height)])
            top = stop
    return kernel.module


def _tile(panel: _Panel, rows: Sequence[Value]) -> None:
    fn, lanes, per_group = panel.fn, panel.lanes, panel.form.group_size // 2
    cells = [(row, vector) for row in rows for vector in range(_TILE_VECTORS)]
    totals = [panel.zero("float") for _ in cells]
    with fn.loop(0, panel.groups) as group:
        dots = [panel.zero("i32") for _ in cells]
        with fn.loop(0, per_group, _UNROLLED_PAIRS) as first:
            for number in range(_UNROLLED_PAIRS):
                pair = group * per_group + first + number
                for (row, vector), dot in zip(cells, dots, strict=True):
                    levels = panel.packed.at(pair * panel.width + vector * lanes, "i32").load("i32", lanes)
                    _add_pairs(dot, levels, panel.integers.at(row * panel.k, "i16").at(pair, "i32").load("i32"))
        for (row, vector), dot, total in zip(cells, dots, totals, strict=True):
            panel.add_group(row, group, vector, dot, total)
    for (row, vector), total in zip(cells, totals, strict=True):
        panel.store(row, vector, total)

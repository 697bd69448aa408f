"""For many rows of `x`. A panel is unpacked once, into vectors with two neighbouring levels of each of its rows."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Module, Operand, Value
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, RUN_BYTES, clamped_offsets, fenced, load_run, load_strided
from nuvec._backends.cpu.kernels.quantized.panels import Form, Panels, dot_pairs, group_term
from nuvec._core.base.dtypes import int32

ROWS, VECTORS = 4, 2  # of a tile
_UNROLLED_PAIRS = 8


def scratch_bytes(form: Form, groups: int) -> int:
    """For each group: its pairs of levels, its scales and its biases."""
    return groups * (form.group_size // 2 + 2) * VECTORS * 4 * form.lanes


class _Tiles(Panels):
    def packed(self, group: Value, slot: Operand, vector: Operand) -> Value:
        vectors = (group * (self.form.group_size // 2 + 2) + slot) * VECTORS + vector
        return self.kernel.scratch.at(vectors * self.lanes, "i32")

    def pack(self, vector: Value) -> None:
        fn, form, first = self.fn, self.form, self.first_group(self.panel * VECTORS + vector)
        words, factors = (clamped_offsets(self.n, self.groups * size, self.lanes) for size in (form.group_bytes, 2))
        with fn.loop(0, self.groups) as group:
            for slot, source in enumerate((self.scales, self.biases), form.group_size // 2):
                patterns = load_strided(source.at(first + group, "i16"), factors, "i16")
                self.packed(group, slot, vector).store(form.widened(patterns))
            with fn.loop(0, form.group_bytes, RUN_BYTES) as byte:
                # The next vector's rows, in the order of memory.
                ahead = self.words + (first + (self.groups + group) * self.lanes) * form.group_bytes + byte * self.lanes
                for line in range(0, RUN_BYTES * self.lanes, CACHE_LINE):
                    (ahead + line).prefetch(locality=2)
                run = load_run(self.words + (first + group) * form.group_bytes + byte, words, int32)
                levels = [(word >> shift) & ((1 << form.bits) - 1) for word in run for shift in range(0, 32, form.bits)]
                for pair, (low, high) in enumerate(zip(levels[::2], levels[1::2], strict=True)):
                    self.packed(group, byte * 4 // form.bits + pair, vector).store(low | (high << 16))

    def multiply(self, rows: Sequence[Value]) -> None:
        fn, lanes, pairs = self.fn, self.lanes, self.form.group_size // 2
        cells = [(row, vector) for row in rows for vector in range(VECTORS)]
        totals = [self.zero("float") for _ in cells]
        with fn.loop(0, self.groups) as group:
            dots = [self.zero("i32") for _ in cells]
            with fn.loop(0, pairs, _UNROLLED_PAIRS) as first:
                for pair in (first + number for number in range(_UNROLLED_PAIRS)):
                    for (row, vector), dot in zip(cells, dots, strict=True):
                        integers = self.integers.at((row * self.groups + group) * pairs + pair, "i32").load("i32")
                        levels = self.packed(group, pair, vector).load("i16", 2 * lanes)
                        longer = dot.get() + dot_pairs(levels, integers.splat(lanes).reinterpret("i16"))
                        dot.set(fenced(longer))  # or LLVM puts all additions last, and runs out of registers
            for (row, vector), dot, total in zip(cells, dots, totals, strict=True):
                scale, bias = (self.packed(group, slot, vector).load("float", lanes) for slot in (pairs, pairs + 1))
                sums = self.sums.at(row * self.groups + group, "float").load("float")
                self.add_term(total, group_term(dot.get(), scale, bias, sums), row, group)
        for is_whole in (True, False):
            with fn.when(self.n >= lanes if is_whole else self.n < lanes):
                for (row, vector), total in zip(cells, totals, strict=True):
                    place = self.out.at(row * self.n + self.column(self.panel * VECTORS + vector), "float")
                    place.store(total.get(), None if is_whole else fn.first_lanes(self.n, lanes))


def kernel(form: Form) -> Module:
    tiles = _Tiles(form)
    fn = tiles.fn
    with fn.loop(tiles.kernel.begin, tiles.kernel.end) as task:
        top, bottom = tiles.go_to(task)
        with fn.loop(0, VECTORS) as vector:
            tiles.pack(vector)
        for height in (ROWS, 1):
            stop = bottom - (bottom - top) % height
            with fn.loop(top, stop, height) as row:
                tiles.multiply([row + number for number in range(height)])
            top = stop
    return tiles.kernel.module

"""Products of bfloat16 on AMD, whose `vdpbf16ps` takes two steps of an fma chain in the time of one.

It rounds as two fmas do, but flushes subnormals. So each strip of A and panel of B is checked while it is narrowed to
pairs, and one that holds anything but zeros and bfloat16 numbers of a moderate size takes the float32 micro-kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels.gemm.product import Fused, Product
from nuvec._backends.cpu.kernels.loads import CACHE_LINE
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._core.scalar.orders import MATMUL_BLOCK

_LANES = 16
_LEAST_ROWS, _LEAST_COLUMNS = 24, 64  # that repay narrowing the other factor
_ROW_BYTES = 2 * MATMUL_BLOCK + CACHE_LINE
# Products of such numbers are multiples of 2**-124, so no sum of them is subnormal, and none overflows in a block.
_SMALLEST, _LARGEST = (127 - 55) << 23, (127 + 55) << 23


def suits(p: Product) -> bool:
    """Intel's instruction is no faster than two fmas."""
    is_fast = target().has("avx512bf16") and target().cpu.startswith("znver")
    if not (is_fast and p.element == "float" and any(map(_widens_bfloat16, (p.a_prologue, p.b_prologue)))):
        return False
    return p.estimated.m >= _LEAST_ROWS and p.n >= _LEAST_COLUMNS and p.k % 2 == 0


def _widens_bfloat16(prologue: Fused | None) -> bool:
    if prologue is None:
        return False
    code = prologue.launch.kernel.code
    stored = code[code[-1].args[0]]
    return stored.op == "bitcast" and code[stored.args[0]].op in ("shl", "and")


def scratch_bytes(strip_rows: int, columns: int) -> int:
    return (strip_rows + columns) * _ROW_BYTES


def two_steps(total: Value, a: Value, b: Value) -> Value:
    """The upper halves go first."""
    factors = (x.reinterpret("bfloat") for x in (a, b))
    return total.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *factors], "float", _LANES)


class _Check:
    def __init__(self, kernel: KernelBuilder) -> None:
        self.bits, self.least, self.most = (kernel.fn.variable(kernel.fn.const(x, "i32", _LANES)) for x in (0, -1, 0))

    def load(self, place: Value, count: Value) -> Value:
        bits = place.load("i32", _LANES, place.fn.first_lanes(count, _LANES))
        magnitude = bits & 0x7FFFFFFF
        self.bits.set(self.bits.get() | bits)
        self.least.set(self.least.get().intrinsic("umin", magnitude - 1))  # a zero wraps round
        self.most.set(self.most.get().max(magnitude))
        return bits

    def passed(self) -> Value:
        is_tiny = self.least.get().compare("ult", _SMALLEST)
        return ~((self.bits.get() & 0xFFFF).ne(0) | is_tiny | (self.most.get() > _LARGEST)).any()


def _paired(earlier: Value, later: Value) -> Value:
    return earlier | later.binary("lshr", 16)


class Pairs:
    """The narrow copies of one strip and of a task's panels. A word after each panel says whether it is usable."""

    def __init__(self, kernel: KernelBuilder, strip_rows: Value, panel_columns: Value) -> None:
        self.kernel, self.fn, self.panel_columns = kernel, kernel.fn, panel_columns
        self.strip = kernel.scratch + kernel.next_integer()
        self.routines = kernel.next_integer(), kernel.next_integer()  # for a whole panel, and for the last one
        self.panels, self.has_strip = self.strip + strip_rows * _ROW_BYTES, self.fn.variable(self.fn.const(0, "i1"))

    def narrow_strip(self, source: Value, row_bytes: Value, rows: Value, depth: Value) -> None:
        fn, check = self.fn, _Check(self.kernel)
        with fn.loop(0, rows) as row, fn.loop(0, depth, 2 * _LANES) as k:
            left, right = (check.load((source + row * row_bytes).at(k + n, "i32"), depth - k - n) for n in (0, _LANES))
            halves = (left.shuffle(range(first, 2 * _LANES, 2), right) for first in range(2))
            (self.strip + row * _ROW_BYTES).at(k, "i16").store(_paired(*halves))
        self.has_strip.set(check.passed())

    def narrow_panel(self, source: Value, step: Value, column: Value, depth: Value, width: Value) -> None:
        """`column` counts from the task's first."""
        fn, (panel, usable) = self.fn, self._panel(column)
        usable.store(0)
        with fn.when(self.has_strip.get()):
            check = _Check(self.kernel)
            with fn.loop(0, depth, 2) as k, fn.loop(0, width, _LANES) as at:
                steps = (check.load((source + (k + n) * step).at(at, "i32"), width - at) for n in range(2))
                panel.at((k >> 1) * self.panel_columns + at, "i32").store(_paired(*steps))
            usable.store(check.passed().select(1, 0))

    def _panel(self, column: Value) -> tuple[Value, Value]:
        start = self.panels + column * _ROW_BYTES
        return start, start + self.panel_columns * (2 * MATMUL_BLOCK)

    def substituted(self, routine: Value, words: Sequence[Value], column: Value) -> tuple[Value, list[Value]]:
        """A call of the micro-kernel, on the pairs if they are usable."""
        (panel, usable), (_, _, c, _, _, _, c_row, rows, depth, width, *rest) = self._panel(column), words
        strides = (self.fn.const(_ROW_BYTES), self.fn.const(4), self.panel_columns * 4)
        narrow = [self.strip, panel, c, *strides, c_row, rows, depth >> 1, width, *rest]
        choose = (self.has_strip.get() & usable.load().ne(0)).select
        return choose(width.eq(self.panel_columns).select(*self.routines), routine), list(map(choose, narrow, words))

"""What both kernels share: their arguments, where a task lies, and the arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from nuvec._backends.cpu.ir import Operand, Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._core.base.dtypes import DType, uint16
from nuvec._core.scalar.halves import widened

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


class Form(NamedTuple):
    group_size: int
    bits: int
    half: DType
    lanes: int

    @property
    def group_bytes(self) -> int:
        return self.group_size * self.bits // 8

    def widened(self, patterns: Value) -> Value:
        return scalar_ops.emit_recipe(lambda x: widened(x, self.half), patterns, uint16)


def integer_lanes() -> int:
    """Of 32 bits. Vectors of 16-bit integers can be narrower than those of floats."""
    return 16 if target().has("avx512bw") else 8 if target().has("avx2") else 4


def dot_pairs(a: Value, b: Value) -> Value:
    """For each two neighbouring 16-bit lanes, the sum of their products."""
    if target().is_x86 and a.lanes == 2 * integer_lanes():
        return a.fn.call(f"llvm.x86.{_PMADDWD[a.lanes // 2]}", [a, b], "i32", a.lanes // 2)
    products = a.convert("sext", "i32") * b.convert("sext", "i32")
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def group_term(dot: Value, scale: Value, bias: Value, sums: Value) -> Value:
    return dot.convert("sitofp", "float").intrinsic("fma", scale, bias * sums)


class Panels:
    def __init__(self, form: Form) -> None:
        self.form, self.lanes, self.kernel = form, form.lanes, KernelBuilder()
        self.fn, pointer, integer = self.kernel.fn, self.kernel.next_pointer, self.kernel.next_integer
        self.out, self.integers, self.sums, self.steps = (pointer() for _ in range(4))
        self.words, self.scales, self.biases, self._picks = (pointer() for _ in range(4))
        self._m, self.n, self.groups, self._rows, self._chunks, self._panels = (integer() for _ in range(6))

    def go_to(self, task: Value) -> tuple[Value, Value]:
        """Gives the task's range among all rows of `x`."""
        rest, self.panel = divide(task, self._panels)
        product, chunk = divide(rest, self._chunks)
        self._matrix = self._picks.at(product).load() * self.n
        top = chunk * self._rows
        return product * self._m + top, product * self._m + self._m.min(top + self._rows)

    def column(self, vector: Value) -> Value:
        """Where a vector of the result's row starts. The last one overlaps its neighbour, and stores the same."""
        return (vector * self.lanes).min(self.n - self.lanes).max(0)

    def first_group(self, vector: Value) -> Value:
        """Among those of all weights."""
        return (self._matrix + self.column(vector)) * self.groups

    def add_term(self, total: Variable, term: Value, row: Value, group: Operand) -> None:
        total.set(term.intrinsic("fma", self.steps.at(row * self.groups + group, "float").load("float"), total.get()))

    def zero(self, element: str) -> Variable:
        return self.fn.variable(self.fn.const(0, element, self.lanes))

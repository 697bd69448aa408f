"""One level of a scan, in the order of `nuvec._core.scalar.running`.

Along rows a group is one vector. Down columns it is a vector from each of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.gemm.arguments import divide
from nuvec._backends.cpu.kernels.loads import known_step, load_along
from nuvec._backends.cpu.kernels.scalar_ops import emit_function, memory_type
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.running import GROUP, step_code

_ROW_PIECE, _COLUMN_PIECE = 4096, 512  # elements of the last axis in a task

Words: TypeAlias = Sequence[Value]


class _Form(NamedTuple):
    kind: str
    dtype: DType
    steps: tuple[int | None, ...]  # of each word's lanes
    gives_totals: bool
    has_carries: bool
    results: int
    group: int  # less than GROUP for a short axis


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    (kind, words, gives_totals), (outer, length, inner) = step.params, step.inputs[0].layout.shape
    written, dtype = step.outputs[0].layout.shape[1], step.inputs[0].buffer.dtype
    length = written * GROUP if gives_totals else length
    steps = tuple(known_step(view.layout.strides[1 if inner == 1 else 2]) for view in step.inputs[:words])
    group = GROUP if length > 4 else 4
    form = _Form(kind, dtype, steps, gives_totals, len(step.inputs) > words, len(step.outputs), group)
    pieces = ceil_div(length, _ROW_PIECE) if inner == 1 else ceil_div(inner, _COLUMN_PIECE)
    groups = 1 if inner == 1 else ceil_div(length, group)
    args = [word for view in (*step.inputs, *step.outputs) for word in (start(view), *view.layout.strides)]
    nanoseconds = outer * (5 + length * inner * words * dtype.itemsize / 16)
    code = routine(_rows_kernel if inner == 1 else _columns_kernel, form)
    yield Call(code, [*args, length, inner, groups, pieces], outer * groups * pieces, nanoseconds)


class _Operand:
    def __init__(self, kernel: KernelBuilder, dtype: DType) -> None:
        self._base, self._element = kernel.next_pointer(), memory_type(dtype)
        self.strides = [kernel.next_integer() for _ in range(3)]

    def at(self, *indices: Value) -> Value:
        pointer = self._base
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = pointer.at(index * stride, self._element)
        return pointer


class _Scan(KernelBuilder):
    def __init__(self, form: _Form) -> None:
        super().__init__()
        words, self._form = len(form.steps), form
        self.sources, self.carries, self.results = (
            [_Operand(self, form.dtype) for _ in range(count)]
            for count in (words, words * form.has_carries, form.results)
        )
        self.length, self.inner, self.groups, self.pieces = (self.next_integer() for _ in range(4))

    def load(self, axis: int, mask: Value, *indices: Value) -> Words:
        pairs = zip(self.sources, self._form.steps, strict=True)
        return [load_along(x.at(*indices), x.strides[axis], known, self._form.dtype, mask) for x, known in pairs]

    def store(self, words: Words, mask: Value | None, *indices: Value) -> None:
        for result, word in zip(self.results, words[-len(self.results) :], strict=True):
            result.at(*indices).store(word, mask)

    def combine(self, earlier: Words, later: Words, where: Value | None = None) -> Words:
        functions = step_code(self._form.kind, self._form.dtype, len(later))
        combined = [emit_function(self.fn, function, [*earlier, *later]) for function in functions]
        return combined if where is None else list(map(where.select, combined, later))


def _halves(group: int) -> list[int]:
    return [1 << level for level in range(group.bit_length() - 1)]


def _rows_kernel(form: _Form) -> Module:
    scan, lanes = _Scan(form), range(form.group)
    fn = scan.fn
    with fn.loop(scan.begin, scan.end) as task:
        row, piece = divide(task, scan.pieces)
        with fn.loop(piece * _ROW_PIECE, scan.length.min((piece + 1) * _ROW_PIECE), form.group) as start:
            mask = fn.const(1, "i1", GROUP) if form.gives_totals else fn.first_lanes(scan.length - start, form.group)
            words, group = scan.load(1, mask, row, start), start // GROUP
            for half in _halves(form.group):
                earlier = [word.shuffle([(lane & -2 * half) + half - 1 for lane in lanes]) for word in words]
                words = scan.combine(earlier, words, fn.constants([lane & half > 0 for lane in lanes], "i1"))
            if form.has_carries:
                carry = [x.at(row, (group - 1).max(0)).load(memory_type(form.dtype)) for x in scan.carries]
                words = scan.combine([word.splat(GROUP) for word in carry], words, group > 0)
            if form.gives_totals:
                scan.store([word.lane(GROUP - 1) for word in words], None, row, group)
            else:
                scan.store(words, mask, row, start)
    return scan.module


def _columns_kernel(form: _Form) -> Module:
    scan, lanes = _Scan(form), target().vector_bytes // form.dtype.itemsize
    fn = scan.fn
    with fn.loop(scan.begin, scan.end) as task:
        band, piece = divide(task, scan.pieces)
        outer, group = divide(band, scan.groups)
        rows = [(group * form.group + row).min(scan.length - 1) for row in range(form.group)]
        with fn.loop(piece * _COLUMN_PIECE, scan.inner.min((piece + 1) * _COLUMN_PIECE), lanes) as column:
            mask = fn.first_lanes(scan.inner - column, lanes)
            items = [scan.load(2, mask, outer, row, column) for row in rows]
            for half in _halves(form.group):
                for row in (row for row in range(form.group) if row & half):
                    items[row] = scan.combine(items[(row & -2 * half) + half - 1], items[row])
            if form.has_carries:
                before = outer, (group - 1).max(0), column
                carry = [x.at(*before).load(memory_type(form.dtype), lanes, mask) for x in scan.carries]
                items = [scan.combine(carry, words, group > 0) for words in items]
            # Backwards, so that the last row's own result replaces those of its repeats.
            for at, words in [(group, items[-1])] if form.gives_totals else zip(rows[::-1], items[::-1], strict=True):
                scan.store(words, mask, outer, at, column)
    return scan.module

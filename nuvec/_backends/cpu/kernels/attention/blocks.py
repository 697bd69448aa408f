"""What both passes do with a block of keys: copy it into scratch, multiply, and mask.

Query rows are numbered token by token, over the heads that share their keys.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import inf, nan
from operator import add
from typing import NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import Operand, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import unravel
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, transpose_runs
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._core.base.dtypes import DType, bool_, is_half, uint16
from nuvec._core.base.layout import round_up
from nuvec._core.scalar import exp_log, halves
from nuvec._core.scalar.code import Scalar, select
from nuvec._core.scalar.float_tools import power_of_two
from nuvec._core.scalar.orders import ATTENTION_BLOCK as BLOCK
from nuvec._core.scalar.orders import LANES, LOWEST_SCORE

STEPS = 4  # of a product that are unrolled
RUN = LANES // 2  # scores that go through `exp` side by side

Span: TypeAlias = tuple[Operand, Operand]


class Form(NamedTuple):
    """The arrays are the results and then the inputs, which end with q, k, v, the lengths and any mask."""

    arrays: tuple[tuple[DType, bool], ...]  # the dtype of each, and whether its rows are contiguous
    is_masked: bool
    batch_axes: int
    heads: int
    dims: int
    value_dims: int
    height: int  # of a tile of registers

    def width(self, columns: int) -> int:
        """Of a tile: as many vectors as leave registers for a row of each factor."""
        vectors = 1 << ((target().vector_registers - 1) // (self.height + 1)).bit_length() - 1
        lanes = vectors * target().vector_bytes // self.arrays[0][0].itemsize
        return max(min(lanes, LANES, 1 << (columns - 1).bit_length()), STEPS)

    def row_length(self, columns: int) -> int:
        """In scratch, where 0 columns stand for a vector. An odd number of lines spreads rows over a cache's sets."""
        line = CACHE_LINE // self.arrays[0][0].itemsize
        return round_up(columns, max(self.width(columns), line)) | line if columns else 1

    def bytes_of(self, rows: int, columns: int) -> int:
        return round_up(rows * self.row_length(columns) * self.arrays[0][0].itemsize, CACHE_LINE)


class Matrix(NamedTuple):
    """In scratch."""

    start: Value
    element: str
    columns: int
    row: int
    column: int = 1

    def at(self, row: Operand, column: Operand = 0) -> Matrix:
        fn = self.start.fn
        place = fn.integer(row) * self.row + fn.integer(column) * self.column
        return self._replace(start=self.start.at(place, self.element))

    def load(self, lanes: int = 0) -> Value:
        return self.start.load(self.element, lanes)

    def store(self, value: Value) -> None:
        self.start.store(value)

    def transposed(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)


class Array:
    def __init__(self, kernel: KernelBuilder, dtype: DType, is_dense: bool, form: Form) -> None:
        self.dtype, self.stored, self.is_dense = dtype, uint16 if is_half(dtype) else dtype, is_dense
        self.heads, self.result = form.heads, form.arrays[0][0]
        self.base = self.start = kernel.next_pointer()
        *self.batch, self.head, self.token, self.column = (kernel.next_integer() for _ in range(form.batch_axes + 3))

    def row(self, number: Value) -> Value:
        return self.start + (number // self.heads * self.token + number % self.heads * self.head)

    def load(self, row: Value, first: Operand, count: int, mask: Value | None = None) -> Value:
        element, columns = scalar_ops.memory_type(self.stored), row.fn.constants(range(count)) + first
        return (row.at(first, element) if self.is_dense else row + columns * self.column).load(element, count, mask)

    def widened(self, row: Value, first: int, stop: int, lanes: int) -> Value:
        """So many elements of a row, in the dtype of the result. Those from `stop` on are zero."""

        def widen(x: Scalar) -> Scalar:
            return (halves.widened(x, self.dtype) if is_half(self.dtype) else x).cast(self.result)

        count = max(min(stop - first, lanes), 0)
        x = scalar_ops.emit_recipe(widen, self.load(row, min(first, stop - 1), max(count, 1)), self.stored)
        return x.shuffle([lane if lane < count else x.lanes for lane in range(lanes)], x.like(0))


def _is_spoiled(x: Value) -> Value:
    return (x * 0).ne(0).any()


def _weight(x: Scalar) -> Scalar:
    """The bits of `exp2`, whose slow path no score above the lowest needs."""
    near_one, field = exp_log.exp2_factors(x * exp_log.LOG2_E)
    return select(x < LOWEST_SCORE[x.dtype.itemsize], 0, near_one * power_of_two(field, x.dtype))


class Blocks:
    def __init__(self, form: Form, shapes: Sequence[tuple[int, int]]) -> None:
        self.form, self.kernel, self.dtype = form, KernelBuilder(), form.arrays[0][0]
        self.fn, self.element = self.kernel.fn, scalar_ops.memory_type(self.dtype)
        self.arrays = [Array(self.kernel, dtype, is_dense, form) for dtype, is_dense in form.arrays]
        self.q, self.k, self.v, self.lengths = self.arrays[-4 - form.is_masked :][:4]
        self.k.heads = self.v.heads = 1
        self.count, self.size, self.behind, self.ahead = (self.kernel.next_integer() for _ in range(4))
        self.matrices, start = list[Matrix](), self.kernel.scratch
        for rows, columns in shapes:
            self.matrices.append(Matrix(start, self.element, max(columns, 1), form.row_length(columns)))
            start = start + form.bytes_of(rows, columns)

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """Points the arrays at each task's heads, and gives the number of its part of them."""
        extents = [self.kernel.next_integer() for _ in range(self.form.batch_axes + 1)]
        with self.fn.loop(self.kernel.begin, self.kernel.end) as task:
            indices = unravel(task, extents)
            for array in self.arrays:
                array.start = sum(map(Value.__mul__, indices, array.batch), array.base)
            self.length = self.lengths.start.load().min(self.size)
            yield indices[-1]

    def place(self, row: Value) -> Value:
        return (row // self.form.heads).min(self.count - 1) + self.length - self.count

    def visible(self, first: Value, last: Value, block: Operand, room: Operand = BLOCK) -> tuple[Value, Value]:
        """The keys from `block` on that some query row from the first to the last sees."""
        low, high = self.place(first) - self.behind, self.place(last) + self.ahead + 1
        return (low - block).max(0), (high.min(self.length) - block).min(room)

    def copy_in(
        self, matrix: Matrix, array: Array, first: Value, span: Span, unit: int, spoiled: Matrix | bool = False
    ) -> None:
        """The span of rows from `first` on, and zeros up to a multiple of the unit.

        If `spoiled`, a row that is not finite becomes zeros too, and a matrix gets NaN at the start of that row.
        """
        fn, high, width = self.fn, self.fn.integer(span[1]), self.form.width(matrix.columns)
        lanes = min(round_up(matrix.columns, width), matrix.row)
        total, zeros = fn.variable(fn.const(0, self.element, width)), fn.const(0, self.element, lanes)
        with fn.loop(*span) as row:
            matrix.at(row).store(x := array.widened(array.row(first + row), 0, matrix.columns, lanes))
            if spoiled:
                total.set(
                    total.get() + reduce(add, [x.shuffle(range(at, at + width)) for at in range(0, lanes, width)])
                )
        with fn.loop(high, (high + (unit - 1)) // unit * unit) as row:
            matrix.at(row).store(zeros)
        if spoiled:
            with (
                fn.when(_is_spoiled(total.get())),
                fn.loop(*span) as row,
                fn.when(_is_spoiled(matrix.at(row).load(lanes))),
            ):
                matrix.at(row).store(zeros)
                if spoiled is not True:
                    spoiled.at(row).store(fn.const(nan, self.element))

    def copy_out(self, matrix: Matrix, array: Array, first: Value, count: Value) -> None:
        with self.fn.loop(0, count) as row:
            array.row(first + row).store(matrix.at(row).load(matrix.columns))

    def transpose_in(self, matrix: Matrix, array: Array, dims: int, first: Value, low: Value, high: Value) -> None:
        """Rows become columns, 16 bytes at a time, which needs no shuffle across the halves of a register.

        One that is not finite starts with NaN, so that no score of it is -inf.
        """
        lanes, run = (size // self.dtype.itemsize for size in (target().vector_bytes, 16))
        width = self.form.width(BLOCK)
        with self.fn.loop(low & -width, (high + (width - 1)) & -width, lanes) as key:
            rows = [array.row(first + (key + lane).min(high - 1)) for lane in range(lanes)]
            checks = [self.fn.const(0, self.element, lanes)] * run
            for column in range(0, round_up(dims, STEPS), run):
                runs = [array.widened(row, column, dims, run) for row in rows]
                for dim, vector in enumerate(transpose_runs(runs), column):
                    matrix.at(dim, key).store(vector)
                    checks[dim % run] = vector.intrinsic("fma", 0, checks[dim % run])
            matrix.at(0, key).store(reduce(add, checks, matrix.at(0, key).load(lanes)))

    def multiply(
        self, a: Matrix, b: Matrix, c: Matrix, spans: tuple[Span, Span, Span], old: Matrix | bool = False
    ) -> None:
        """`c = a @ b` over these rows, steps and columns, in whole tiles. Adds `c`, or `c` times a column, if `old`."""
        fn, height, width = self.fn, self.form.height, self.form.width(c.columns)
        rows, (start, stop), (left, right) = spans
        with fn.loop(fn.integer(left) & -width, right, width) as column, fn.loop(*rows, height) as top:
            sums = [fn.variable(fn.const(0, self.element, width)) for _ in range(height)]
            with fn.loop(fn.integer(start) & -STEPS, stop, STEPS) as k:
                a_corner, b_corner = a.at(top, k), b.at(k, column)
                for step in range(STEPS):
                    vector = b_corner.at(step).load(width)
                    for row, total in enumerate(sums):
                        total.set(a_corner.at(row, step).load().intrinsic("fma", vector, total.get()))
            for row, total in enumerate(sums):
                place = c.at(top, column).at(row)
                if old:
                    kept = place.load(width) if old is True else place.load(width) * old.at(top).at(row).load()
                    total.set(kept + total.get())
                place.store(total.get())

    def mask(self, scores: Matrix, first: Value, rows: Value, block: Value, low: Value, high: Value) -> None:
        """Gives -inf to the hidden scores of these query rows, in all runs from `low` to `high`."""
        fn, mask = self.fn, self.arrays[-1]
        latest, soonest = self.visible(first + rows - 1, first, block)
        hides = (latest > (low & -RUN)) | (soonest < (high + (RUN - 1)) & -RUN) | self.form.is_masked
        with fn.when(hides), fn.loop(0, rows) as row:
            start, stop = self.visible(first + row, first + row, block)
            with fn.loop(low & -RUN, high, RUN) as column:
                is_visible = fn.first_lanes(stop - column, RUN) & ~fn.first_lanes(start - column, RUN)
                x = scores.at(row, column).load(RUN)
                if self.form.is_masked:
                    own = mask.row((first + row).min(self.count * self.form.heads - 1))
                    part = fn.variable(fn.const(0, scalar_ops.memory_type(mask.dtype), RUN))
                    is_inside = block + column + RUN <= self.size
                    for condition, lanes in ((is_inside, None), (~is_inside, is_visible)):
                        with fn.when(condition):
                            part.set(mask.load(own, block + column, RUN, lanes))
                    is_visible &= part.get().ne(0 if mask.dtype is bool_ else -inf)
                    x = x if mask.dtype is bool_ else x + part.get()
                # Without the fence LLVM makes this a masked store, which is slow on AMD.
                scores.at(row, column).store(is_visible.select(x, -inf).intrinsic("arithmetic.fence"))

    def weight(self, x: Value) -> Value:
        return scalar_ops.emit_recipe(_weight, x, self.dtype)

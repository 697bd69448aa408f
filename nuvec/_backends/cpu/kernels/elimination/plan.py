"""The blocked algorithms, as lists of calls. Rows and columns are ranges that start on a cache line."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nuvec._backends.cpu.kernels.elimination import leaves
from nuvec._backends.cpu.kernels.elimination.leaves import Mode
from nuvec._backends.cpu.kernels.gemm.blocked import blocked_call
from nuvec._backends.cpu.kernels.gemm.packing import pack_columns
from nuvec._backends.cpu.kernels.gemm.product import Product
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, lane_count
from nuvec._backends.cpu.kernels.scalar_ops import memory_type
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import bool_
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.scalar.orders import MATMUL_BLOCK, SUBSTITUTION_BLOCK

_TASK_ROWS = 64
_GEMM_EXTENT, _GEMM_WORK = 64, 1 << 22  # smaller updates do not repay packing
_FMAS_PER_NS = 2.5  # of vectors
_PIVOTING_NS = 3  # for each element


class _Matrix(NamedTuple):
    address: int
    row: int  # strides, in bytes
    step: int

    def at(self, row: int, column: int) -> int:
        return self.address + row * self.row + column * self.step


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    """The first input has rows of whole lines, or one column, and becomes the result. A second is a triangle.

    A second result takes the pivots, or the flags of `diagonal_kernel`.
    """
    (kind, columns), dtype, rows = step.params, step.inputs[0].buffer.dtype, range(step.inputs[0].layout.shape[0])
    x, *given = (_Matrix(start(v), *(s * dtype.itemsize for s in v.layout.strides)) for v in step.inputs)
    a = given[0] if given else x if kind == "lu" else _Matrix(x.address, x.step, x.row)
    lanes = CACHE_LINE // dtype.itemsize if x.row > dtype.itemsize else 1
    work, columns = _Elimination(memory_type(dtype), lanes, a, x), range(columns)
    if kind == "cholesky":
        yield from work.cholesky(rows)
    elif kind == "lu":
        yield from work.lu(rows, columns, len(columns), start(step.outputs[1]))
    elif kind == "symmetric":
        yield from work.solve_symmetric(rows)
    else:
        mode = Mode.UNIT if "unit" in kind else Mode.DIVIDE
        yield from work.solve(rows, columns, mode, is_back="upper" in kind, is_inverse="inverse" in kind)
    if (flags := step.outputs[-1]).buffer.dtype is bool_:
        args = [a.address, start(flags), a.row + a.step, len(rows), kind == "cholesky"]
        yield Call(routine(leaves.diagonal_kernel, work.element), args, 1, len(rows))


class _Elimination(NamedTuple):
    """Rows of `x` are combined with factors from `a`, which may be `x` or its transpose."""

    element: str
    lanes: int
    a: _Matrix
    x: _Matrix

    def solve(
        self, rows: range, columns: range, mode: Mode, *, is_back: bool = False, is_inverse: bool = False
    ) -> Iterator[Call]:
        """For an inverse, `x` is a lower triangle, and its zeros are left alone."""
        for first in range(0, len(rows), SUBSTITUTION_BLOCK)[:: -1 if is_back else 1]:
            block, end = rows[first : first + SUBSTITUTION_BLOCK], first + SUBSTITUTION_BLOCK
            order, part = block[::-1] if is_back else block, columns[:end] if is_inverse else columns
            yield self._substitution(order, order, part, mode)
            yield from self._update(rows[:first] if is_back else rows[end:], block, part)

    def cholesky(self, rows: range) -> Iterator[Call]:
        """The upper factor, from the upper triangle."""
        while rows:
            block, rows = rows[:SUBSTITUTION_BLOCK], rows[SUBSTITUTION_BLOCK:]
            yield self._substitution(block, block, block, Mode.ROOT, is_upper=True)._replace(tasks=1)
            yield from self.solve(block, rows, Mode.DIVIDE) if rows else ()
            yield from self._update(rows, block, rows, is_upper=True)

    def lu(self, rows: range, columns: range, width: int, pivots: int) -> Iterator[Call]:
        """Of the block whose corner is on the diagonal. Rows are swapped over the whole `width`."""
        if len(columns) <= self.lanes:
            stop = min(rows.stop, columns.stop)
            args = [self.x.address, pivots, self.x.row, rows.stop, width, columns.start, stop]
            yield Call(routine(leaves.pivoting_kernel, self.element), args, 1, self.lanes * len(rows) * _PIVOTING_NS)
            return
        half = min(self._half(columns), round_up(len(rows), self.lanes))
        yield from self.lu(rows, columns[:half], width, pivots)
        yield from self.solve(rows[:half], columns[half:], Mode.UNIT)
        yield from self._update(rows[half:], rows[:half], columns[half:])
        yield from self.lu(rows[half:], columns[half:], width, pivots) if rows[half:] else ()

    def solve_symmetric(self, rows: range) -> Iterator[Call]:
        """The symmetric matrix whose product with the upper triangle `a` has the upper triangle of `x`."""
        a, x, first = self.a, self.x, rows.start
        if len(rows) <= self.lanes:
            args = [a.at(first, first), x.at(first, first), a.row, a.step, x.row, len(rows)]
            yield Call(routine(leaves.symmetric_kernel, self.element), args, 1, len(rows) ** 3 / 2)
            return
        top, bottom = rows[: self._half(rows)], rows[self._half(rows) :]
        yield from self.solve_symmetric(bottom)
        yield from self._update(top, bottom, bottom)
        yield from self.solve(top, bottom, Mode.DIVIDE, is_back=True)
        mirror = [x.at(first, bottom.start), x.at(bottom.start, first), x.step, x.row, x.row, len(bottom), len(top)]
        yield Call(routine(pack_columns, self.element), mirror, 1, len(top) * len(bottom))
        yield from self._update(top, bottom, top, is_upper=True)
        yield from self.solve_symmetric(top)

    def _half(self, span: range) -> int:
        return round_up(len(span) // 2, self.lanes)

    def _update(self, rows: range, known: range, columns: range, *, is_upper: bool = False) -> Iterator[Call]:
        """`x[rows, columns] += a[rows, known] @ x[known, columns]`, or at least its upper triangle."""
        a, x, sizes = self.a, self.x, (len(rows), len(known), round_up(len(columns), self.lanes))
        if min(sizes) >= _GEMM_EXTENT and len(rows) * len(known) * len(columns) >= _GEMM_WORK:
            places = a.at(rows.start, known.start), x.at(known.start, columns.start), x.at(rows.start, columns.start)
            strides = a.row, a.step, x.row, x.step
            yield blocked_call(Product(self.element, *places, (), *sizes, *strides, None, None, None, x.row, is_upper))
        elif rows:
            for first in range(0, len(known), MATMUL_BLOCK):
                yield self._substitution(rows, known[first : first + MATMUL_BLOCK], columns, Mode.UPDATE, is_upper)

    def _substitution(self, rows: range, known: range, columns: range, mode: Mode, is_upper: bool = False) -> Call:
        a, x, lines, sign = self.a, self.x, ceil_div(len(columns), self.lanes), rows.step
        task_rows = _TASK_ROWS if mode is Mode.UPDATE else len(rows)
        args = [a.at(rows.start, known.start), x.at(known.start, columns.start), x.at(rows.start, columns.start)]
        args += [sign * a.row, sign * a.step, sign * x.row, len(rows), len(known), task_rows, lines, mode, is_upper]
        depth = len(known) / (1 + (mode is not Mode.UPDATE)) / (1 + is_upper) + 8
        nanoseconds = len(rows) * depth * lines * ceil_div(self.lanes, lane_count(self.element)) / _FMAS_PER_NS
        code = routine(leaves.substitution_kernel, self.element, self.lanes)
        return Call(code, args, ceil_div(len(rows), task_rows) * lines, nanoseconds)

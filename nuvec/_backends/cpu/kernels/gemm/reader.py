"""Computes vectors of a fused factor where they are used: along a row, or with a lane for each of several rows.

There, what lies along a row is loaded 16 bytes at a time and transposed as it is, before it is widened. So one
shuffle serves two half floats, four bytes or eight packed nibbles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import Fused
from nuvec._backends.cpu.kernels.launches import launch_arguments
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, RUN_BYTES, load_run, load_strided
from nuvec._backends.cpu.kernels.operands import Place, read_arguments
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._compiler.language import Kernel
from nuvec._core.base.dtypes import bool_
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import is_symbolic
from nuvec._core.scalar.orders import MATMUL_BLOCK

_MAX_STEPS, _MAX_INSTRUCTIONS = 32, 1000  # that are unrolled
_PREFETCH_COLUMNS = 2 * MATMUL_BLOCK

Use: TypeAlias = Callable[[Value, Value], None]  # takes a column's number and its vector
Index = TypeVar("Index", int, Value)


def digits(index: Index, extents: Sequence[int | Index]) -> list[Index]:
    """The position along an unbounded axis, and along inner ones of these extents."""
    found: list[Index] = []
    for extent in reversed(extents):
        found.insert(0, index % extent)
        index = index // extent
    found.insert(0, index)
    return found


class RowForm(NamedTuple):
    """What the code assumes about a row. The kernel has the axes that count rows, and a last one that stands still."""

    kernel: Kernel
    groups: Shape  # the extents of the row's axes but the first
    strides: tuple[tuple[int | None, ...], ...]  # by operand, along the row's axes; None for a further argument
    from_zero: tuple[int, ...]  # the positions that start there, so that those within a group become constants

    @staticmethod
    def of(fused: Fused) -> tuple[RowForm, list[int]]:
        """With the arguments that a `Reader` reads."""
        launch, count = fused.launch, fused.row_axes
        operands = tuple(o._replace(strides=(*o.strides[:-count], 0)) for o in launch.operands)
        kernel = Kernel("map", len(launch.extents) - count + 1, tuple(o.access() for o in operands), launch.kernel.code)
        rows = launch._replace(kernel=kernel, extents=(*launch.extents[:-count], fused.length), operands=operands)
        from_zero = tuple(n for n, o in enumerate(operands) if not (o.buffer or o.offset))
        along = [o.strides[-count:] for o in launch.operands]
        strides = tuple(tuple(None if is_symbolic(stride) else stride for stride in own) for own in along)
        further = [stride for own in along for stride in own if is_symbolic(stride)]
        return RowForm(kernel, fused.groups, strides, from_zero), launch_arguments(rows, fused.address) + further


class Reader:
    def __init__(self, builder: KernelBuilder, form: RowForm, lanes: int) -> None:
        self.fn, self.form, self.lanes, self.code = builder.fn, form, lanes, form.kernel.code[:-1]
        (*self.extents, self.length), self.places = read_arguments(builder, form.kernel)
        self.strides = [[builder.next_integer() if x is None else x for x in own] for own in form.strides]
        for number in form.from_zero:
            self.places[number].base = self.fn.const(0)
        self.moving: list[int] = []  # the instructions that change along a row
        for i, (op, _, args, attr) in enumerate(self.code):
            if (op in ("load", "position") and {*form.strides[attr]} != {0}) or any(arg in self.moving for arg in args):
                self.moving.append(i)
        self.values: dict[int, Value] = {}
        self.starts: dict[int, Value] = {}  # by load or position: where each lane's row starts, in elements
        self.offsets: dict[int, list[Value]] = {}  # the same in bytes, by lane, for loads that differ between rows

    def go_to_rows(self, first: Value, spacing: Value, count: Value) -> None:
        """Lanes past `count` repeat the last row."""
        self._go_to(self.fn.constants(range(self.lanes)).min(count - 1) * spacing + first)

    def along(self, row: Value, left: Value, rows_ahead: int) -> Callable[[Value, Value | None], Value]:
        """What gives the vector at a column past `left`, under a mask. Only for rows without groups."""
        self._go_to(row)
        values, starts = dict(self.values), dict(self.starts)

        def vector(column: Value, mask: Value | None) -> Value:
            self.values = dict(values)
            for i in self.moving:
                if i not in starts:
                    self.values[i] = self._compute(i)
                    continue
                place: Place = self.places[self.code[i].attr]
                first = place.moved(place.base, starts[i] + left + column)
                if self.code[i].op == "position":
                    self.values[i] = first + self.fn.constants(range(self.lanes))
                    continue
                self.values[i] = scalar_ops.load(first, self.code[i].dtype, self.lanes, mask)
                if rows_ahead and place.outer:
                    place.moved(first, place.outer[-1] * rows_ahead).prefetch(locality=2)
            return self._result()

        return vector

    def _go_to(self, rows: Value) -> None:
        fn, indices = self.fn, digits(rows, self.extents[1:])
        for i, (op, dtype, args, attr) in enumerate(self.code):
            if op in ("load", "position"):
                start = self.values[args[0]] if args else fn.const(0)
                for index, stride in zip(indices, self.places[attr].outer, strict=False):
                    start = start + index * stride
                self.starts[i] = start
                if op == "load" and start.lanes:
                    self.offsets[i] = [start.lane(lane) * dtype.itemsize for lane in range(self.lanes)]
            if i not in self.moving:
                self.values[i] = self._read(i, fn.const(0), 1)[0] if i in self.starts else self._compute(i)

    def sweep(self, start: Value, stop: Value, uses: Sequence[Use], *, prefetches: bool = False) -> None:
        """Go through this range of columns. Each further use gets those of the next k-block."""
        fn, steps = self.fn, self._steps()
        is_aligned = (start % steps).eq(0) | (not self.form.groups)
        whole = is_aligned.select(stop - (stop - start) % steps, start)
        per_line, shifts = steps * CACHE_LINE // RUN_BYTES, range(0, len(uses) * MATMUL_BLOCK, MATMUL_BLOCK)

        def visit(column: Value, count: int) -> None:
            blocks = [self._columns(column + shift, count) for shift in shifts]
            # In turns, so that the uses' chains overlap, unless the values of a group would then crowd the registers.
            turns = list(product(range(count), range(len(uses))))
            for step, block in sorted(turns, key=itemgetter(1)) if self.form.groups else turns:
                uses[block](column + (shifts[block] + step), next(blocks[block]))

        with fn.loop(start, whole, per_line) as line:
            # In the order of memory, since jumps within a page stop the hardware from fetching ahead.
            ahead = start + (line - start) * len(uses) + _PREFETCH_COLUMNS
            for i, number in product(self.offsets, range(len(uses))) if prefetches else ():
                for offset in self.offsets[i] if self._is_run(i, steps) else ():
                    (self._pointer(i, ahead + number * per_line) + offset).prefetch()
            with fn.loop(line, whole.min(line + per_line), steps) as column:
                visit(column & -steps if self.form.groups else column, steps)  # which tells LLVM that it is aligned
        with fn.loop(whole, stop) as column:
            visit(column, 1)

    def _steps(self) -> int:
        """Enough columns for a run of every load that is contiguous along a row."""
        counts = [1 << bits for bits in range(_MAX_STEPS.bit_length()) if len(self.moving) << bits <= _MAX_INSTRUCTIONS]
        if any(None in own for own in self.form.strides):  # distances are then known only within a group
            counts = [count for count in counts if count <= self.form.groups[-1]]
        return max([1, *(next((n for n in counts if self._is_run(i, n)), 1) for i in self.offsets)])

    def _offset(self, column: Index, strides: Sequence[Any]) -> Index:
        """In elements, from the start of an operand's row."""
        total = column * 0
        for digit, stride in zip(digits(column, self.form.groups), strides, strict=True):
            total = total + digit * stride
        return total

    def _elements(self, i: int, steps: int) -> list[int]:
        return [self._offset(step, [x or 0 for x in self.form.strides[self.code[i].attr]]) for step in range(steps)]

    def _is_run(self, i: int, steps: int) -> bool:
        elements = set(self._elements(i, steps))
        return elements == set(range(len(elements))) and len(elements) * self.code[i].dtype.itemsize % RUN_BYTES == 0

    def _columns(self, first: Value, steps: int) -> Iterator[Value]:
        read = {i: self._read(i, first, steps) for i in self.moving if i in self.starts}
        for step in range(steps):
            for i in self.moving:
                self.values[i] = read[i][step] if i in read else self._compute(i)
            yield self._result()

    def _result(self) -> Value:
        return self.values[self.form.kernel.code[-1].args[0]].splat(self.lanes)

    def _compute(self, i: int) -> Value:
        instr, args = self.code[i], [self.values[arg] for arg in self.code[i].args]
        return scalar_ops.emit_op(self.fn, instr, args, scalar_ops.source_dtype(self.code, instr))

    def _pointer(self, i: int, column: Value) -> Value:
        place: Place = self.places[self.code[i].attr]
        return place.moved(place.base, self._offset(column, self.strides[self.code[i].attr]))

    def _read(self, i: int, first: Value, steps: int) -> list[Value]:
        """The values of a load or a position in the next columns."""
        (op, dtype, _, _), pointer, elements = self.code[i], self._pointer(i, first), self._elements(i, steps)
        element, distinct = scalar_ops.memory_type(dtype), sorted(set(elements))
        if op == "position":
            found = [self.starts[i] + (pointer + at) for at in distinct]
        elif i not in self.offsets:
            found = [pointer.at(self.starts[i] + at, element).load(element) for at in distinct]
        elif self._is_run(i, steps):
            is_float16 = any(instr.op == "builtin" and i in instr.args for instr in self.code)
            runs = (pointer + start for start in range(0, len(distinct) * dtype.itemsize, RUN_BYTES))
            found = [part for run in runs for part in load_run(run, self.offsets[i], dtype, is_float16)]
        else:
            found = [load_strided(pointer.at(at, element), self.offsets[i], element) for at in distinct]
        found = [value.ne(0) for value in found] if dtype is bool_ else found
        return [found[distinct.index(at)] for at in elements]

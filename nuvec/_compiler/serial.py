"""Unrolls a tape of tiny arrays into one scalar kernel, loops and branches included, with carries in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from math import prod
from operator import add, mul
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec._compiler.block import Tables
from nuvec._compiler.expressions import Constant
from nuvec._compiler.kernels import KernelWriter
from nuvec._compiler.language import Buffer, Launch, View
from nuvec._compiler.workspace import Output, Workspace
from nuvec._core.base.dtypes import int64
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import estimate, is_at_most, is_symbolic
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import BARRIER
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, Loop, all_equations
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.indexing import GATHER, SCATTER, other_axes
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT, IOTA
from nuvec._core.primitives.views import CONCAT, UPDATE
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Scalar, fma, select
from nuvec._core.scalar.orders import reduce_in_order

MAX_UNROLLED = 16  # elements of a computed array; vectors win beyond that
_MAX_BESIDE_MATRICES = 36  # in a loop with factorisations, whose kernels would keep the others from fusing
MAX_READ = 64  # elements that one op may read
_MAX_MATRIX_WORK = 200  # iterations on more than 4 by 4 take too long to compile
_WHILE_TRIPS = 64


class TooLarge(Exception):
    """The tape is better off as vector kernels."""


class _InMemory(NamedTuple):
    """An array of any size that is read only where it is used."""

    operand: int
    buffer: Buffer
    layout: Layout
    moved: Scalar | None = None


Cells: TypeAlias = Any  # a NumPy array of objects, with a Scalar for each element
Unrolled: TypeAlias = Cells | _InMemory


def _table(shape: Shape, element: Callable[[Shape], Scalar]) -> Cells:
    if not is_at_most(prod(shape), MAX_READ):
        raise TooLarge
    cells = np.empty(shape, object)
    for index in np.ndindex(shape):
        cells[index] = element(index)
    return cells


class SerialWriter(KernelWriter):
    """`budget` is the count of instructions up to which it beats separate kernels, and `limit` the most to compile."""

    def __init__(self, budget: int, limit: int, tables: Tables) -> None:
        super().__init__(1, tables.number_failure)
        self._budget, self._limit, self._tables, self._trips = budget, limit, tables, 1
        self._largest = MAX_UNROLLED

    def make_room_for_matrices(self, body: Tape) -> None:
        if any(equation.prim.algorithm for equation in all_equations(body)):
            self._largest = _MAX_BESIDE_MATRICES

    def write_tape(self, tape: Tape, inputs: Sequence[View | Constant], results: Sequence[View]) -> Launch:
        values = self._run(tape, list(map(self._input, inputs, tape.input_types)))
        for view, value in zip(results, values, strict=True):
            self._store(self._in_memory(view), value)
        return self.launch("serial", (1,), trips=self._trips)

    def write_loop(self, loop: Loop, types: Sequence[Type], inputs: Sequence[Any], results: Sequence[View]) -> Launch:
        """Only this outermost loop can have large ys. Without a carry, its steps become independent tasks."""
        self.make_room_for_matrices(loop.body)
        values = list(map(self._input, inputs, types))
        final, ys = split([self._in_memory(view) for view in results], loop.carries)
        if loop.carries or loop.is_partial:
            for target, value in zip(final, self._loop(loop, values, ys), strict=True):
                self._store(target, value)
            return self.launch("serial", (1,), trips=self._trips)
        consts, _, xs = loop.parts(values[1:])
        self._step(loop, consts, [], xs, ys, self.code.pure("position", int64, (), self.operand(None, (1,), 0)))
        return self.launch("serial", (loop.length or 0,), trips=self._trips)

    def _in_memory(self, view: View) -> _InMemory:
        return _InMemory(
            self.operand(view.buffer, (0,), view.layout.offset), view.buffer, view.layout._replace(offset=0)
        )

    def _input(self, source: View | Constant, array_type: Type) -> Unrolled:
        if isinstance(source, Constant) and is_symbolic(array_type.shape):
            source = self._tables.stored_constant(array_type, source.bits)
        if isinstance(source, View):
            return self._in_memory(source)
        cell = _table((), lambda _: self.code.pure("literal", source.dtype, (), source.bits))
        return np.broadcast_to(cell, array_type.shape)

    def _offset(self, array: _InMemory, index: Shape) -> Scalar:
        place = array.layout.offset + sum(map(mul, index, array.layout.strides))
        fixed = self.integer(place) if is_symbolic(place) else self.code.literal(place, int64)
        return fixed if array.moved is None else array.moved + fixed

    def _cells(self, array: Unrolled) -> Cells:
        if not isinstance(array, _InMemory):
            return array
        load = partial(self.code.pure, "load", array.buffer.dtype, attr=array.operand)
        return _table(array.layout.shape, lambda index: load([self._offset(array, index)]))

    def _store(self, target: _InMemory, value: Unrolled) -> None:
        cells = self._cells(value)
        for index, cell in zip(np.ndindex(cells.shape), cells.ravel(), strict=True):  # `flat` stops at 32 axes
            self.code.effect("store", cell.dtype, (cell, self._offset(target, index)), target.operand)

    def _picked(self, array: Unrolled, indices: Sequence[Scalar], axes: Sequence[int]) -> Unrolled:
        """The array at run-time indices along `axes`."""
        if isinstance(array, _InMemory):
            steps = [
                index * self.integer(array.layout.strides[axis]) for index, axis in zip(indices, axes, strict=True)
            ]
            moved = reduce(add, steps if array.moved is None else [array.moved, *steps])
            return array._replace(layout=array.layout.pick(other_axes(len(array.layout.shape), axes)), moved=moved)
        front = np.moveaxis(array, axes, range(len(axes)))
        if array.size and not any(front.strides[: len(axes)]):  # a constant, such as the cotangent of a sum of the ys
            return front[*[0] * len(axes), ...]
        if array.size > MAX_READ:
            raise TooLarge
        places = list(self._places(front.shape[: len(axes)], indices))

        def choose(rest: Shape) -> Scalar:
            chosen: Scalar = front[places[0][0] + rest]
            for place, is_here in places[1:]:
                chosen = select(is_here, front[place + rest], chosen)
            return chosen

        return _table(front.shape[len(axes) :], choose)

    @staticmethod
    def _places(shape: Shape, indices: Sequence[Scalar]) -> Iterator[tuple[Shape, Scalar]]:
        for place in np.ndindex(shape):
            yield place, reduce(Scalar.__and__, map(Scalar.eq, indices, place))

    def _run(self, tape: Tape, inputs: Sequence[Unrolled]) -> list[Unrolled]:
        values = list(inputs)
        for equation in tape.equations:
            self.lines[equation.line] = None
            values += self._equation(equation, [values[variable] for variable in equation.inputs])
            if len(self.code.instrs) > min(self._budget, self._limit):
                raise TooLarge
        return [values[variable] for variable in tape.outputs]

    def _equation(self, equation: Equation, args: Sequence[Unrolled]) -> Sequence[Unrolled]:
        prim, params = equation.prim, equation.params
        if prim is CONSTANT:
            return [self._input(self._tables.constant(equation.types[0], params[0]), equation.types[0])]
        if prim is BARRIER:
            return args
        if prim.view is not None and isinstance(args[0], _InMemory):
            layout = prim.view(args[0].layout, equation.types[0].shape, *params)
            if layout is not None:
                return [args[0]._replace(layout=layout)]
        if prim is GATHER and all(index.ndim == 0 for index in map(self._cells, args[1:])):
            return [self._picked(args[0], [self._cells(index)[()] for index in args[1:]], *params)]
        if is_symbolic(tuple(x.shape for x in equation.types)):
            raise TooLarge
        if prim.view is None and not all(is_at_most(x.size, self._largest) and x.size for x in equation.types):
            raise TooLarge
        if prim is LOOP:
            ys = self._zeroed_variables(equation.types[params[0].carries :])
            return self._loop(params[0], args, ys) + self._each("get", ys)
        if prim is BRANCH:
            return self._branch(equation, args)
        if prim.algorithm is not None:
            return self._on_matrices(equation, list(map(self._cells, args)))
        if prim.multi:
            raise TooLarge
        return [self._array_op(equation, args)]

    def _array_op(self, equation: Equation, args: Sequence[Unrolled]) -> Cells:
        prim, params, (result,) = equation.prim, equation.params, equation.types
        if prim is GATHER:
            indices = [self._cells(index) for index in args[1:]]
            rank = indices[0].ndim
            rows = {at: self._picked(args[0], [i[at] for i in indices], *params) for at in np.ndindex(indices[0].shape)}
            return _table(result.shape, lambda at: self._cells(rows[at[:rank]])[at[rank:]])
        cells = [self._cells(arg) for arg in args]
        if any(array.size > MAX_READ for array in cells):
            raise TooLarge
        if prim.scalar is not None:
            return _table(result.shape, lambda at: self.apply(prim, params, [array[at] for array in cells]))
        if prim is IOTA:
            return _table(result.shape, lambda at: self.code.literal(at[0], int64))
        if prim is REDUCE:
            kind, rows_last = params[0], np.moveaxis(cells[0], params[1], -1)
            step = partial(combine, kind)
            return _table(result.shape, lambda at: self.reduced(kind, reduce_in_order(list(rows_last[at]), step)))
        if prim is MATMUL:
            return _table(result.shape, lambda at: self._dot(cells[0][at[:-1]], cells[1][(*at[:-2], ..., at[-1])]))
        if prim is SCATTER:
            return self._scatter(cells[0], cells[1], cells[2:], *params)
        if prim.numpy is not None and (prim.view is not None or prim in (UPDATE, CONCAT)):
            return prim.numpy(result, *cells, *params)
        raise TooLarge

    def _on_matrices(self, equation: Equation, args: Sequence[Cells]) -> list[Cells]:
        prim, (*batch, rows, columns), before = equation.prim, args[0].shape, len(self.code.instrs)
        if prim.algorithm.work * rows * columns > _MAX_MATRIX_WORK:
            raise TooLarge
        results, check = [np.empty(result.shape, object) for result in equation.types], None
        for failure in prim.failures(args[0].shape, *equation.params):
            number = self.integer(self._number_failure(failure))
            check = lambda valid: self.code.effect("check", args=(valid, number.like(0), number))  # noqa: B023, E731
        for at in np.ndindex(*batch):
            arrays = [array[*at, ...] for array in (*args, *results)]
            for column in range(arrays[-1].shape[-1]) if prim.algorithm.by_columns else [None]:
                own = arrays if column is None else [*arrays[:-2], *(array[:, column] for array in arrays[-2:])]
                inputs, targets = split(own, len(args))
                outputs = [
                    Output(x.shape, t.dtype, x.__setitem__) for x, t in zip(targets, equation.types, strict=True)
                ]
                workspace = Workspace(self.code, (rows, columns), check)
                prim.algorithm.write(workspace, [x.item for x in inputs], equation.params[1:], outputs)
        self.ops[prim.name] = None
        self._budget += len(self.code.instrs) - before  # a kernel of its own would take no fewer
        return results

    def _dot(self, row: Cells, column: Cells) -> Scalar:
        self.ops["matmul"] = None
        total: Scalar = row[0].like(0)
        for a, b in zip(row, column, strict=True):
            total = fma(a, b, total)
        return total

    def _scatter(self, x: Cells, values: Cells, indices: Sequence[Any], kind: str, axes: Shape) -> Cells:
        result = x.copy()
        front = np.moveaxis(result, axes, range(len(axes)))
        for at in np.ndindex(indices[0].shape):
            for place, is_here in self._places(front.shape[: len(axes)], [index[at] for index in indices]):
                for rest in np.ndindex(front.shape[len(axes) :]):
                    old = front[place + rest]
                    front[place + rest] = select(is_here, combine(kind, old, values[at + rest]), old)
        return result

    def _each(self, op: str, arrays: Sequence[Unrolled]) -> list[Cells]:
        if any(cells.size > self._largest for cells in map(self._cells, arrays)):
            raise TooLarge
        return [
            _table(cells.shape, lambda at: self.code.effect(op, cells[at].dtype, [cells[at]]))  # noqa: B023
            for cells in map(self._cells, arrays)
        ]

    def _set(self, variables: Sequence[Cells], values: Sequence[Unrolled]) -> None:
        for targets, sources in zip(variables, map(self._cells, values), strict=True):
            for target, source in zip(targets.ravel(), sources.ravel(), strict=True):
                self.code.effect("set", source.dtype, (target, source))

    def _zeroed_variables(self, types: Sequence[Type]) -> list[Cells]:
        return self._each("variable", [self._input(Constant(t.dtype, 0), t) for t in types])

    def _branch(self, equation: Equation, args: Sequence[Unrolled]) -> list[Cells]:
        variables = self._zeroed_variables(equation.types)
        flag = self._cells(args[0])[()]
        for condition, tape in zip((flag, ~flag), equation.params, strict=True):
            with self.code.block("if", condition):
                self._set(variables, self._run(tape, args[1:]))
        return self._each("get", variables)

    def _loop(self, loop: Loop, args: Sequence[Unrolled], ys: Sequence[Unrolled]) -> list[Cells]:
        consts, carry, xs = loop.parts(args[1:])
        self.ops["loop"] = None
        self._trips *= _WHILE_TRIPS if loop.is_while else estimate(loop.length) or 1
        for const in consts:  # read small ones before the loop; the back end drops the loads that nothing uses
            if isinstance(const, _InMemory) and is_at_most(const.layout.size, MAX_UNROLLED):
                self._cells(const)
        variables = self._each("variable", carry)
        count = self._cells(args[0])[()]
        counter = self.code.effect("variable", int64, [count.like(0)])
        with self.code.block("loop"):
            done, state = self.code.effect("get", int64, [counter]), self._each("get", variables)
            self.code.effect("exit_unless", args=[state[0][()] if loop.is_while else done < count])
            row = state[1][()] if loop.is_while else count - 1 - done if loop.reverse else done
            self._set(variables, self._step(loop, consts, state, xs, ys, row))
            self.code.effect("set", int64, (counter, done + 1))
        return self._each("get", variables)

    def _step(
        self, loop: Loop, consts: Sequence[Any], carry: Sequence[Any], xs: Sequence[Any], ys: Sequence[Any], row: Scalar
    ) -> list[Unrolled]:
        results = self._run(loop.body, [*consts, *carry, *(self._picked(x, [row], [0]) for x in xs)])
        for stacked, value in zip(ys, results[loop.carries :], strict=True):
            if isinstance(stacked, _InMemory):
                self._store(self._picked(stacked, [row], [0]), value)
            else:
                (old,), index = self._each("get", [stacked]), _table((), lambda _: row)
                self._set([stacked], [self._scatter(old, self._cells(value), [index], "set", (0,))])
        return results[: loop.carries]

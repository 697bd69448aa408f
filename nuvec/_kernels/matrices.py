"""Runs an algorithm on each small matrix of a batch. A task has one matrix, or a vector with one in each lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from nuvec._compiler.language import CustomCall, View
from nuvec._compiler.serial import MAX_UNROLLED
from nuvec._compiler.workspace import Algorithm, Elements, Index, Local, Output, Workspace
from nuvec._core.base.dtypes import DType, float64, int64
from nuvec._core.base.layout import Layout, Shape, next_power_of_two, round_up
from nuvec._kernels.builder import Value, Variable
from nuvec._kernels.tasks import Array, Job, Span, Task

_MIN_UNROLLED_BATCH = 256  # smaller ones share a kernel with all other sizes
_SHARED_SIDE = 16  # on the CPU, the local arrays of that kernel have at least this room
_MAX_LOCAL = 4096  # elements of one local array, in all lanes


class _Form(NamedTuple):
    """What the code depends on, besides the dtypes."""

    algorithm: Algorithm
    options: tuple[Any, ...]
    inputs: int
    shapes: tuple[tuple[int | None, ...], ...]  # of one matrix's inputs and results; None arrives at run time
    is_wide: bool
    room: Shape  # of a local vector and a local matrix; nothing, if it is unrolled
    across: int  # the lanes along a row, for a task with one matrix
    is_shared: tuple[bool, ...]  # which arrays all lanes share
    raises: bool


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    algorithm, views, inputs = step.prim.algorithm, [*step.inputs, *step.outputs], len(step.inputs)
    *batch, rows, columns = views[0].layout.shape
    layouts, rank = _batch_first([view.layout for view in views], len(batch), algorithm.by_columns)
    grid, cores = layouts[0].shape[:rank], [layout.shape[rank:] for layout in layouts]
    width = vector_bytes // float64.itemsize
    side = max(rows, columns, _SHARED_SIDE * bool(width))
    padded = [round_up(a, width or 1) * b for core in cores if len(core) == 2 for a, b in (core, core[::-1])]
    room = (next_power_of_two(side + 1), next_power_of_two(max(*padded, _SHARED_SIDE**2 * bool(width))))
    # Columns that share their matrix make the best lanes.
    last = rank - 1 if algorithm.by_columns and grid[-1] >= width else max(range(rank), key=grid.__getitem__)
    lanes = min(width, _MAX_LOCAL // room[1])
    if algorithm.by_columns:  # two vectors hide each other's latency
        lanes = width * (1 + (last == rank - 1 and grid[last] >= 2 * width))
    lanes = lanes if 1 < lanes <= grid[last] else 0
    unrolls = prod(grid) >= _MIN_UNROLLED_BATCH and max(map(prod, cores)) <= MAX_UNROLLED
    order = [*(axis for axis in range(rank) if axis != last), last]
    layouts = [layout.pick([*range(rank, len(layout.shape)), *order]) for layout in layouts]
    form = _Form(
        algorithm,
        step.params[1:],
        inputs,
        tuple(core if unrolls else (None,) * len(core) for core in cores),
        rows < columns,
        () if unrolls else room,
        0 if lanes or unrolls else width,
        tuple(layout.strides[-1] == 0 and bool(lanes) for layout in layouts),
        bool(step.failures),
    )
    arrays = [View(view.buffer, layout) for view, layout in zip(views, layouts, strict=True)]
    sizes = [sum(step.failures), grid[last], *(extent for core in cores for extent in core if not unrolls)]
    work = rows * columns * (2 + algorithm.work * (1 if algorithm.by_columns else 4 + min(rows, columns)))
    yield Job(_task, (form,), arrays, sizes, layouts[0].shape[-rank:], lanes, prod(grid) * work / (4 if lanes else 2))


def _batch_first(layouts: Sequence[Layout], rank: int, by_columns: bool) -> tuple[Sequence[Layout], int]:
    """With the batch as one axis if it can be, and then an axis for the columns. Also gives how many these are."""
    flat = [x.reshape((prod(x.shape[:rank]), *x.shape[rank:])) for x in layouts]
    if all(flat):
        layouts, rank = [x for x in flat if x], 1
    if not by_columns:
        return layouts, rank
    shared = [Layout((*x.shape, layouts[-1].shape[-1]), (*x.strides, 0), x.offset) for x in layouts[:-2]]
    return [x.pick([*range(rank), -1, *range(rank, len(x.shape) - 1)]) for x in (*shared, *layouts[-2:])], rank + 1


def _task(task: Task, form: _Form) -> None:
    (failure, count, *extents), (start, lanes, _) = task.sizes, task.span
    given = iter(extents)
    shapes = [[extent or next(given) for extent in shape] for shape in form.shapes]
    # The last vector overlaps the one before it, and stores the same results again. Masks would cost more.
    span: Any = Span(start.min(count - lanes), lanes) if lanes else start

    def reader(array: Array, is_shared: bool) -> Elements:
        return lambda *at: array[*at, *task.outer, 0 if is_shared else span]

    def output(array: Array, shape: Sequence[Index]) -> Output:
        def store(at: tuple[Index, ...], x: Any) -> None:
            array[*at, *task.outer, span] = x

        return Output(shape, array.pointer.dtype, store)

    w = (_Loops if form.room else _Lanes)(task, form, shapes[0])
    if form.raises:
        w.check = lambda valid: task.builder.check(valid, task.builder.literal(0, int64), failure.cast(int64))
    inputs = list(map(reader, task.arrays[: form.inputs], form.is_shared))
    form.algorithm.write(w, inputs, form.options, list(map(output, task.arrays[form.inputs :], shapes[form.inputs :])))


class _Lanes(Workspace):
    def __init__(self, task: Task, form: _Form, shape: Sequence[Index]) -> None:
        super().__init__(task.builder, shape, None)
        self.task, self.form, self.is_wide = task, form, form.is_wide

    def any(self, condition: Any) -> Any:
        return condition.any()

    def spread(self, x: Any) -> Any:
        return x if x.lanes else x.spread(self.task.span.lanes)


class _Loops(_Lanes):
    def range(self, start: Index, stop: Index) -> Iterator[Index]:
        with self.task.builder.loop(start, stop) as i:
            yield i

    def across(self, start: Index, stop: Index) -> Iterator[Index]:
        """Vectors are aligned, so that a load finds what the last step stored. Their first lanes may not count."""
        if not (lanes := self.form.across):
            yield from self.range(start, stop)
            return
        with self.task.builder.loop(start & -lanes, stop, lanes) as first:
            yield Span(first, lanes, None if isinstance(start, int) and not start else first.steps(1, lanes) >= start)

    def when(self, condition: Any) -> Iterator[None]:
        with self.task.builder.when(condition):
            yield

    def zeros(self, *shape: Index, dtype: DType = float64) -> Local:
        lanes = self.form.across or 1
        array = _Memory(self.task.local(dtype, (self.form.room[len(shape) - 1],)), (shape[-1] + lanes - 1) & -lanes)
        for j in self.across(0, array.width * (shape[0] if shape[1:] else 1)):
            array[j] = self.task.builder.literal(0, dtype)
        return array

    def cell(self, initial: Any) -> Local:
        return _Cell(self.task.builder.variable(self.spread(initial)))

    def swap(self, array: Local, row: Index, other: Any, *columns: Index) -> None:
        other = other.cast(self.task.builder.index_dtype)
        for j in ((j,) for j in self.across(0, *columns)) if columns else [()]:
            array[row, *j], array[other, *j] = array[other, *j], array[row, *j]

    def repeat(self, *changed: Local) -> Iterator[None]:
        with self.code.block("loop"):
            yield


class _Cell:
    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def __getitem__(self, at: tuple[()]) -> Value:
        return self._variable.get()

    def __setitem__(self, at: tuple[()], x: Value) -> None:
        self._variable.set(x)


class _Memory:
    """A local vector, or a matrix whose rows are padded to whole vectors."""

    def __init__(self, flat: Array, width: Value) -> None:
        self._flat, self.width = flat, width

    def __getitem__(self, at: Any) -> Value:
        return self._flat[self._place(at)[0],]

    def __setitem__(self, at: Any, x: Value) -> None:
        place, mask = self._place(at)
        self._flat[place,] = x if mask is None else mask.select(x, self._flat[place,])

    def _place(self, at: Any) -> tuple[Any, Value | None]:
        *row, column = at if type(at) is tuple else (at,)
        start, lanes, mask = column if isinstance(column, Span) else (column, 0, None)
        start = self.width * row[0] + start if row else start
        return Span(start, lanes) if lanes else start, mask

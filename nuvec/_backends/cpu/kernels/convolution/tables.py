"""Tables of byte offsets, which each task writes into scratch for its own rows and its current block of the depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.kernels.gemm.arguments import divide
from nuvec._core.base.limits import MAX_AXES

MAX_ROWS = 1024
TURN = 16  # steps along the depth between two rounds of prefetching
SPARE_ROWS = 16  # past the last row, which they repeat

# A table has these columns, one after another. In a table of steps, the third has those of the packed copy of B.
A, B, C = range(3)
COLUMN_BYTES = (MAX_ROWS + SPARE_ROWS + 8) * 8
TABLE_BYTES = 3 * COLUMN_BYTES

_LANES = 4


class Axis(NamedTuple):
    """An extent, with the byte strides of the factors and the result along it."""

    extent: int
    a: int
    b: int
    c: int


def axes_words(axes: Sequence[Axis]) -> list[int]:
    """The arguments that `fill` reads."""
    axes = axes or [Axis(1, 0, 0, 0)]
    return [len(axes), *(word for axis in reversed(axes) for word in axis)]


def next_axes(axes: Value) -> Value:
    return axes.at(axes.load() * len(Axis._fields) + 1)


def entry(table: Value, column: int, index: Value | int = 0) -> Value:
    return (table + column * COLUMN_BYTES).at(index)


def fill(table: Value, axes: Value, first: Value, count: Value | int) -> None:
    """Write the offsets of `count` points of the flattened axes, from point `first` on."""
    fn = table.fn
    if "fill" not in fn.module.functions:
        _define_fill(fn.module)
    fn.call("fill", [table, axes, first, count])


def _define_fill(module: Module) -> None:
    fn = module.function("fill", ["ptr", "ptr", "i64", "i64"], attributes="noinline")
    table, axes, first, count = fn.params
    rank, counters = axes.load(), fn.stack(f"[{MAX_AXES} x i64]")
    offsets = [fn.variable(0) for _ in (A, B, C)]

    def extent(axis: Value | int) -> Value:
        return _word(fn, axes, axis, 0)

    def move(axis: Value | int, points: Value) -> None:
        for column, offset in enumerate(offsets):
            offset.set(offset.get() + points * _word(fn, axes, axis, 1 + column))

    rest = fn.variable(first)
    with fn.loop(0, rank) as axis:
        outer, position = divide(rest.get(), extent(axis))
        counters.at(axis).store(position)
        move(axis, position)
        rest.set(outer)
    done = fn.variable(0)
    with fn.forever():
        length = (extent(0) - counters.load()).min(count - done.get())
        for column, offset in enumerate(offsets):
            stride = _word(fn, axes, 0, 1 + column)
            run, start = fn.variable(fn.constants(range(_LANES)) * stride + offset.get()), done.get()
            with fn.loop(start, start + length, _LANES) as index:
                entry(table, column, index).store(run.get())
                run.set(run.get() + stride * _LANES)
        done.set(done.get() + length)
        fn.leave_if(done.get() >= count)
        move(0, fn.const(0) - counters.load())
        counters.store(0)
        with fn.loop(1, rank) as axis:  # an odometer
            position = counters.at(axis).load()
            wraps = (position + 1).eq(extent(axis))
            counters.at(axis).store(wraps.select(0, position + 1))
            move(axis, wraps.select(fn.const(0) - position, 1))
            fn.leave_if(~wraps)


def _word(fn: Function, axes: Value, axis: Value | int, field: int) -> Value:
    return axes.at(fn.integer(axis) * len(Axis._fields) + (1 + field)).load()

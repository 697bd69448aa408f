"""Tables of byte offsets, which each task writes into scratch for its own rows and its current block of the depth."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.layout import Shape, ceil_div
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.primitives.convolution import Contraction
from nuvec._core.primitives.windows import Margins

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
    starts = [fn.variable(0) for _ in (A, B, C)]

    def extent(axis: Value | int) -> Value:
        return _word(fn, axes, axis, 0)

    def move(axis: Value | int, points: Value) -> None:
        for column, offset in enumerate(starts):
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
        for column, offset in enumerate(starts):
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


# Spares the arithmetic on zero padding, which is a fifth of it for a 3 x 3 window on 7 x 7 pixels.
#
# Each row gets a bit for every tap that lies on a real pixel, and each turn of the depth the bits of its taps. A task's
# rows are sorted so that those of a tile are alike, and the tile skips the turns with which it shares no bit. That
# changes no result while B is finite, which the packer checks, and the sign of a zero is dropped, as the primitive
# says.


_LEAST_SAVING = 0.03
_MOST_POINTS = 1 << 18


class Reach(NamedTuple):
    """The bits of one image's rows, and of all turns."""

    rows: NumpyArray
    turns: NumpyArray


def offsets(axes: Sequence[Sequence[int]], field: int) -> NumpyArray:
    found = np.zeros(1, np.int64)
    for axis in axes:
        found = np.add.outer(found, np.arange(axis[0]) * axis[field]).ravel()
    return found


def find_reach(part: Contraction, pixels: Shape, margins: Margins, rows: int) -> Reach | None:
    """The offsets of the part's first factor count `pixels`, margins included. None if too little is padding."""
    *window, channels = part.depth
    taps = offsets(window, 1)
    if channels.extent < TURN or rows > _MOST_POINTS or not 0 < taps.size * prod(pixels) <= _MOST_POINTS:
        return None
    is_real = np.pad(np.ones(np.subtract(pixels, np.sum(margins, 1)), bool), margins)
    hits = is_real.ravel()[part.offsets[0] + np.add.outer(offsets(part.free[-2 - is_real.ndim : -2], 1), taps)]
    if hits.mean() > 1 - _LEAST_SAVING:
        return None
    bits = 1 << np.arange(taps.size) % 63
    steps = np.repeat(bits, channels.extent)
    return Reach(np.bitwise_or.reduce(hits * bits, 1), np.bitwise_or.reduceat(steps, np.arange(0, steps.size, TURN)))


def row_tables(axes: Sequence[Axis], reach: Reach, task_rows: int) -> NumpyArray:
    """Each task's table of rows, with their bits in column B."""
    a, c = offsets(axes, 1), offsets(axes, 3)
    columns = np.stack([a, np.resize(reach.rows, a.size), c])
    order = np.lexsort((columns[1], np.arange(a.size) // task_rows))
    slots = np.minimum(np.arange(COLUMN_BYTES // 8), task_rows - 1)  # spare ones repeat the last row
    places = np.minimum(np.add.outer(np.arange(ceil_div(a.size, task_rows)) * task_rows, slots), a.size - 1)
    return np.ascontiguousarray(columns[:, order[places]].swapaxes(0, 1))

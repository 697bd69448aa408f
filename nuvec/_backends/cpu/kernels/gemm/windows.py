"""A matmul's fused launches as routines of their own, which the shared loops call on a window of rows and columns.

The buffer that such a launch stores or loads has no memory. The window of it is a tile in the thread's scratch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nuvec._backends.cpu.ir import Module, Operand, Value
from nuvec._backends.cpu.kernels.gemm.product import Fused, divide
from nuvec._backends.cpu.kernels.gemm.reader import Reader, RowForm, digits
from nuvec._backends.cpu.kernels.launches import launch_arguments, native_lanes, widened_lanes
from nuvec._backends.cpu.kernels.loads import lane_count
from nuvec._backends.cpu.kernels.operands import Place
from nuvec._backends.cpu.kernels.vectors.printer import VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import RowPrinter
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.native_pool import call_kernel
from nuvec._compiler.language import Kernel
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import divides, estimate, estimates

_ROWS_AHEAD = 4
_ROWS_SHIFT = 32


class Window(NamedTuple):
    routine: Routine
    args: Sequence[int]


def window(fused: Fused, tile_row: int, width: int, prefetches: bool, matrices: Sequence[int] = ()) -> Window:
    """The tile's rows are `tile_row` bytes apart. Windows cut each row of a matrix at multiples of `width`.

    If a row of the buffer can hold several matrices, `matrices` has their width and the distances between them.
    """
    launch, length = fused.launch, fused.launch.extents[-1]
    run = min(estimates((length, width))) if width > 1 else estimate(length)
    lanes = widened_lanes(launch.kernel, run, native_lanes(launch.kernel))
    lanes = min(lanes, max(length, 4)) if fused.groups and not length & (length - 1) else lanes
    has_tail = not all(divides(lanes, size) for size in (length, width, *matrices))
    schedule = VectorSchedule(lanes, has_tail=has_tail, prefetches=prefetches)
    code = routine(_window_module, launch.kernel, schedule, fused.tile, fused.groups)
    return Window(code, [*launch_arguments(launch, fused.address), fused.length, tile_row])


def transposed_window(fused: Fused, tile_row: int) -> Window:
    """Each column of the window becomes a row of the tile, padded to whole vectors."""
    form, args = RowForm.of(fused)
    return Window(routine(_transposed_module, form), [*args, tile_row])


def with_windows(call: Call, *windows: Window | None) -> Call:
    """The call's arguments then begin with the place of each window's own among them, or 0."""
    places, args = [], list(call.args)
    for part in windows:
        places.append(len(windows) + len(args) if part else 0)
        args += [part.routine.address, *part.args] if part else ()
    owner = call.routine, [part.routine for part in windows if part]
    return call._replace(routine=Routine(call.routine.address, owner), args=[*places, *args])


def call_window(
    kernel: KernelBuilder, place: Value, first: Value, rows: Operand, columns: Operand, tile: Value
) -> None:
    """`first` is the byte of the unstored buffer at which the window starts."""
    words, size = kernel.args.at(place), (kernel.fn.integer(rows) << _ROWS_SHIFT) | columns
    call_kernel(words.load().convert("inttoptr", "ptr"), words.at(1), kernel.frame, first, size, tile)


def _bounds(kernel: KernelBuilder, itemsize: int, length: Value) -> tuple[Value, Value, Value, Value]:
    top, left = divide(kernel.begin // itemsize, length)
    return top, top + (kernel.end >> _ROWS_SHIFT), left, left + (kernel.end & ((1 << _ROWS_SHIFT) - 1))


class _WindowPrinter(RowPrinter):
    row_axis = 0

    def prefetch_distance(self, place: Place) -> Value | None:
        return place.outer[self.row_axis] * _ROWS_AHEAD if place.outer else None


def _window_module(kernel: Kernel, schedule: VectorSchedule, tile: int, groups: Shape) -> Module:
    printer = _WindowPrinter(kernel, schedule)
    builder, fn, place = printer.builder, printer.fn, printer.places[tile]
    assert place.access.dtype is not None
    top, bottom, left, right = _bounds(builder, place.access.dtype.itemsize, builder.next_integer())
    tile_row, start = builder.next_integer(), fn.variable(place.moved(builder.scratch, left * -1))
    printer.row_axis, place.outer = kernel.rank - len(groups) - 2, []
    with printer.points(printer.extents[: printer.row_axis + 1], top, bottom) as row:
        if groups:
            with fn.loop(left - left % groups[-1], right, groups[-1]) as column:
                place.base = place.moved(start.get(), column)
                indices = [*row, *digits(column, groups)[:-1]]
                printer.print_row(indices, (left - column).max(0), (right - column).min(groups[-1]))
        else:
            place.base = start.get()
            printer.print_row(row, left, right)
        start.set(start.get() + tile_row)
    return builder.module


def _transposed_module(form: RowForm) -> Module:
    builder, dtype = KernelBuilder(), form.kernel.code[-1].dtype
    lanes = lane_count("float" if dtype.itemsize == 4 else "double")
    fn, reader = builder.fn, Reader(builder, form, lanes)
    tile_row, (top, bottom, left, right) = builder.next_integer(), _bounds(builder, dtype.itemsize, reader.length)
    with fn.loop(top, bottom, lanes) as row:
        reader.go_to_rows(row, fn.const(1), bottom - row)
        place = fn.variable(builder.scratch + (row - top) * dtype.itemsize)

        def put(column: Value, vector: Value) -> None:
            place.get().store(vector)
            place.set(place.get() + tile_row)

        reader.sweep(left, right, [put])
    return builder.module

"""Decides which axes of a contraction are rows, columns and batch, what to pack, and how to cut it into tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from nuvec._backends.cpu.ir import BYTES
from nuvec._backends.cpu.kernels.convolution.depthwise import depthwise_call
from nuvec._backends.cpu.kernels.convolution.loops import PACKED_OFFSET, Loops, Spread, Tile, loops_kernel, panel_kernel
from nuvec._backends.cpu.kernels.convolution.tables import MAX_ROWS, Axis, Reach, axes_words, find_reach, row_tables
from nuvec._backends.cpu.kernels.gemm import packing
from nuvec._backends.cpu.kernels.gemm.product import Fused, merged_axes
from nuvec._backends.cpu.kernels.gemm.tiles import widest_tile
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, has_masked_loads, lane_count
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.frame import PARALLEL_NS, Call
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.layout import Layout, ceil_div, round_up
from nuvec._core.primitives.convolution import Role, contractions, is_depthwise
from nuvec._core.scalar.orders import MATMUL_BLOCK

_TASK_ROWS = 512
_TASK_PANELS, _FEW_TAPS = 2, 64
_STREAMED_BYTES = 256 << 10
_COPY_ROWS = 48  # that repay a copy of B which only brings its rows together
_PACK_ROWS = 12  # of arithmetic, that take as long as packing B
_LONGEST_SPREAD = 4
_IMBALANCE = 0.2  # the part of a task's time that a thread expects to wait for the last one
_FMAS_PER_NS = 3.5


class _Product(NamedTuple):
    """Vectors run along `columns`, on which the result is contiguous. B does not move along the rows."""

    element: str
    addresses: Sequence[int]
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Axis
    spread: Spread
    is_swapped: bool


def calls(step: CustomCall, start: Callable[[View], int]) -> list[Call]:
    (wanted, slides, margins), (out,) = step.params, step.outputs
    a, b = step.inputs[::-1] if wanted is Role.IMAGE else step.inputs
    pixels = a.layout.shape[-2 - len(slides) : -2]
    by_pixel = Layout.dense((*pixels, 1)).strides[:-1]
    spatial = Layout(a.layout.shape, (*[0] * (len(a.layout.shape) - len(pixels) - 2), *by_pixel, 0, 0))
    epilogue = step.epilogue and Fused(*step.epilogue, lambda buffer, at: start(View(buffer, Layout((), (), at))))
    found = []
    for part, over_pixels in zip(
        *(contractions(wanted, x, b.layout, slides) for x in (a.layout, spatial)), strict=True
    ):
        window, size = out.layout.window(part.starts, part.steps, part.shape), out.buffer.dtype.itemsize
        offsets = (*part.offsets, window.offset - out.layout.offset)
        addresses = [start(view) + offset * size for view, offset in zip((a, b, out), offsets, strict=True)]
        free = [Axis(n, a * size, b * size, c * size) for (n, a, b), c in zip(part.free, window.strides, strict=True)]
        depth = [Axis(n, a * size, b * size, 0) for n, a, b in part.depth]
        if is_depthwise(wanted, b.layout.shape, slides):
            found.append(depthwise_call(addresses, free[:-1], depth[:-1], epilogue, drops_sign=bool(margins)))
            continue
        p, reach = _describe(merged_axes(free), merged_axes(depth), addresses, size), None
        rows = prod(run.extent for run in part.free[:-2] if not run.b)
        if margins and not (p.is_swapped or p.columns.a) and _count(p.rows) == rows >= _COPY_ROWS:
            reach = find_reach(over_pixels, pixels, margins, rows)
        found.append(_call(p, reach, drops_sign=bool(margins)))
    return found


def _describe(free: list[Axis], depth: list[Axis], addresses: Sequence[int], size: int) -> _Product:
    is_swapped = False
    if free and free[-1].c == size:
        last = free[-1]
        # With one filter, vectors run along the image, which then has B's part. Products commute, so no bit changes.
        shares_b = 0 < last.a <= _LONGEST_SPREAD * size and (
            last.b != 0 or _count([axis for axis in free[:-1] if not axis.b]) >= _PACK_ROWS
        )
        if last.a != 0 and last.b in (0, size) and not shares_b:
            free, depth = ([Axis(n, b, a, c) for n, a, b, c in axes] for axes in (free, depth))
            addresses, is_swapped = (addresses[1], addresses[0], addresses[2]), True
    columns, spread = _take_columns(free, size)
    batch, rows = merged_axes(axis for axis in free if axis.b), merged_axes(axis for axis in free if not axis.b)
    return _Product("float" if size == 4 else "double", addresses, batch, rows, depth, columns, spread, is_swapped)


def _take_columns(free: list[Axis], size: int) -> tuple[Axis, Spread]:
    """Removes the axes that vectors can run along."""
    if not free or free[-1].c != size or not 0 <= free[-1].a <= _LONGEST_SPREAD * size:
        return Axis(1, 0, size, size), Spread()
    last = free.pop()
    if free and not last.a and last.extent in (2, 4) and 2 * last.extent * size <= target().vector_bytes:
        groups = free[-1]  # several small ones share a vector
        if 0 < groups.a <= last.extent * size and groups[2:] == (last.b * last.extent, size * last.extent):
            columns = last._replace(extent=free.pop().extent * last.extent, a=groups.a // last.extent)
            return columns, Spread(groups.a // size, last.extent)
    return last, Spread(last.a // size)


def _count(axes: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def _call(p: _Product, reach: Reach | None, *, drops_sign: bool) -> Call:
    size, lanes = BYTES[p.element], lane_count(p.element)
    products, rows, depth, columns = _count(p.batch), _count(p.rows), _count(p.depth), p.columns.extent
    panel_columns = min(widest_tile() * lanes, round_up(columns, lanes))
    nanoseconds = products * (30 + (rows + 4) * (depth + 4) * max(columns / lanes, 1.5) / _FMAS_PER_NS)
    task_rows, task_columns = _task_shape(p, panel_columns, nanoseconds)
    pack = _packer(p, task_rows, panel_columns, must=reach is not None)
    runs = _runs(p, panel_columns) if depth * columns * size > _STREAMED_BYTES else (0, 0, 0)
    streams, leaps = runs[-1] > 0, depth > MATMUL_BLOCK and abs(p.depth[-1].a) >= CACHE_LINE
    tables = (row_tables(p.rows, reach, task_rows), reach.turns) if reach else (None, None)

    def panel(width: int) -> Routine:
        vectors = ceil_div(width, lanes)
        height = rows if rows < 4 else 6 if vectors == widest_tile() else 8
        options = (p.spread, pack is not None, streams, reach is not None, drops_sign, leaps)
        return routine(panel_kernel, Tile(p.element, height, vectors, width % lanes != 0, *options))

    last_panel = panel(columns % panel_columns or panel_columns)
    parts = (panel(panel_columns) if columns > panel_columns else last_panel, last_panel, pack)
    row_tasks, column_tasks = ceil_div(rows, task_rows), ceil_div(columns, task_columns)
    plan = Loops(
        *(rows, depth, *p.columns, task_rows, task_columns, row_tasks, column_tasks, panel_columns),
        *(*(part.address if part else 0 for part in parts), *runs),
        *(0 if table is None else table.ctypes.data for table in tables),
    )
    loops = routine(loops_kernel)
    return Call(
        Routine(loops.address, (loops, parts, tables)),
        [*p.addresses, *plan, *axes_words(p.batch), *axes_words(p.rows), *axes_words(p.depth)],
        products * row_tasks * column_tasks,
        nanoseconds,
        PACKED_OFFSET + MATMUL_BLOCK * panel_columns * size,
    )


def _packer(p: _Product, rows: int, panel_columns: int, *, must: bool) -> Routine | None:
    size, lanes = BYTES[p.element], lane_count(p.element)
    step = p.depth[-1] if p.depth else Axis(1, 0, size, 0)
    if p.columns.b != size:
        has_runs = step.b == size and (len(p.depth) < 2 or step.extent % lanes == 0)
        return routine(packing.pack_columns if has_runs else packing.pack_strided, p.element, True)
    is_scattered = rows >= _COPY_ROWS and abs(step.b) > panel_columns * size
    if must or is_scattered or (p.columns.extent % lanes and not has_masked_loads()):
        return routine(packing.pack_rows, p.element, True)
    return None


def _runs(p: _Product, panel_columns: int) -> tuple[int, int, int]:
    """Bytes, stride and count of the contiguous runs in a block of B."""
    size, step = BYTES[p.element], p.depth[-1] if p.depth else Axis(1, 0, 0, 0)
    if p.columns.b == size:
        return panel_columns * size, step.b, min(step.extent, MATMUL_BLOCK) if step.b > panel_columns * size else 0
    return MATMUL_BLOCK * size, p.columns.b, panel_columns if step.b == size else 0


def _task_shape(p: _Product, panel_columns: int, nanoseconds: float) -> tuple[int, int]:
    """Cut for as long as the better balance between threads outweighs fetching B more often."""
    products, rows, columns = _count(p.batch), _count(p.rows), p.columns.extent
    threads, panels = get_num_threads(), ceil_div(columns, panel_columns)
    row_tasks = ceil_div(rows, min(_TASK_ROWS, MAX_ROWS))
    task_panels = min(panels, max(_TASK_PANELS, _TASK_ROWS // (8 * rows) if rows < 8 else 0))
    task_panels = panels if p.columns.a and rows <= _FEW_TAPS else task_panels  # a depthwise gradient's whole pixels
    while True:
        tasks = products * row_tasks * ceil_div(panels, task_panels)
        waiting = (-tasks % threads + _IMBALANCE * (threads - 1)) / tasks
        if nanoseconds / tasks < PARALLEL_NS or waiting < 0.03:
            break
        if task_panels > 1:
            task_panels //= 2
        elif waiting > _PACK_ROWS * row_tasks / rows and rows > 8 * row_tasks:
            row_tasks += 1
        else:
            break
    return ceil_div(rows, row_tasks), task_panels * panel_columns

"""The loops around the micro-kernel. One routine serves every dtype, shape and layout."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.kernels.convolution.tables import (
    SPARE_ROWS,
    TABLE_BYTES,
    TURN,
    A,
    B,
    C,
    entry,
    fill,
    next_axes,
)
from nuvec._backends.cpu.kernels.gemm.arguments import call_part, divide
from nuvec._backends.cpu.kernels.loads import CACHE_LINE
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._core.scalar.orders import MATMUL_BLOCK

Word = TypeVar("Word")

# In scratch, after the tables of rows and steps, and one for single points.
PACKED_OFFSET = 3 * TABLE_BYTES + CACHE_LINE


class Loops(NamedTuple, Generic[Word]):
    """The arguments after the three addresses; then come the axes of the batch, the rows and the depth."""

    rows: Word
    depth: Word
    columns: Word
    a_column: Word  # strides, in bytes
    b_column: Word
    c_column: Word
    task_rows: Word
    task_columns: Word
    row_tasks: Word
    column_tasks: Word
    panel_columns: Word
    panel: Word  # routines: the micro-kernel, its variant for the last panel, and B's packer (0 to read in place)
    last_panel: Word
    pack: Word
    run_bytes: Word  # the runs that make up a block of B, to prefetch the next
    run_stride: Word
    runs: Word
    row_tables: Word  # the addresses of the tables from `margins`, or 0
    turn_bits: Word


def loops_kernel() -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    bases = [kernel.next_pointer() for _ in (A, B, C)]
    plan = Loops(*(kernel.next_integer() for _ in Loops._fields))
    batch_axes = kernel.args.at(len(bases) + len(plan))
    row_axes = next_axes(batch_axes)
    step_axes = next_axes(row_axes)
    own_rows, step_table, point = (kernel.scratch + number * TABLE_BYTES for number in range(3))
    packed = kernel.scratch + PACKED_OFFSET
    packs, is_shallow = plan.pack.ne(0), plan.depth <= MATMUL_BLOCK
    with fn.loop(kernel.begin, kernel.end) as task:
        rest, column_task = divide(task, plan.column_tasks)
        product, row_task = divide(rest, plan.row_tasks)
        fill(point, batch_axes, product, 1)
        a, b, c = (base + entry(point, column).load() for column, base in enumerate(bases))
        top, left = row_task * plan.task_rows, column_task * plan.task_columns
        rows, right = plan.task_rows.min(plan.rows - top), plan.columns.min(left + plan.task_columns)
        given_rows = plan.row_tables.convert("inttoptr", "ptr") + row_task * TABLE_BYTES
        row_table = plan.row_tables.eq(0).select(own_rows, given_rows)
        with fn.when(plan.row_tables.eq(0) & (task.eq(kernel.begin) | (plan.row_tasks > 1))):
            fill(row_table, row_axes, top, rows)
            for column in (A, C):
                entry(row_table, column, rows).store(entry(row_table, column, rows - 1).load().splat(SPARE_ROWS))
        with fn.loop(0, plan.depth.max(1), MATMUL_BLOCK) as k:  # an empty sum is still stored
            depth = (plan.depth - k).min(MATMUL_BLOCK)
            with fn.when(task.eq(kernel.begin) | ~is_shallow):
                fill(step_table, step_axes, k, depth)
                with fn.loop(0, packs.select(depth, 0), 4) as step:
                    entry(step_table, C, step).store(
                        (fn.constants(range(4)) + step) * (plan.panel_columns * plan.c_column)
                    )
            is_last = k + depth >= plan.depth
            with fn.when(plan.runs > 0):
                fill(point, step_axes, is_last.select(0, k + depth), 1)
            next_block = b + entry(point, B).load() + is_last.select(right, left) * plan.b_column
            with fn.loop(left, right, plan.panel_columns) as first:
                width = (right - first).min(plan.panel_columns)
                panel = b + first * plan.b_column
                with fn.when(packs):
                    words = [panel, packed, entry(step_table, B), plan.b_column, plan.panel_columns * plan.c_column]
                    call_part(kernel, plan.pack, [*words, depth, width])
                next_panel = panel + entry(step_table, B).load() + width * plan.b_column
                words = [
                    *(a + first * plan.a_column, packs.select(packed, panel), c + first * plan.c_column),
                    *(row_table, step_table, plan.turn_bits + k // TURN * 8),
                    (first + width < right).select(next_panel, next_block),
                    *(rows, depth, width, k, plan.run_bytes, plan.run_stride, plan.runs),
                ]
                call_part(kernel, width.eq(plan.panel_columns).select(plan.panel, plan.last_panel), words)
    return kernel.module

"""The loops around the micro-kernel. One routine serves every dtype, shape and layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.gemm.arguments import Batch, call_part, distance, divide
from nuvec._backends.cpu.kernels.gemm.windows import call_window
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._core.scalar.orders import MATMUL_BLOCK

Word = TypeVar("Word")


class Blocking(NamedTuple, Generic[Word]):
    """The arguments after the windows and the addresses. Strides count bytes. A task is a rectangle of one result."""

    m: Word
    k: Word
    n: Word
    itemsize: Word
    a_row: Word
    a_step: Word
    b_step: Word
    b_column: Word
    task_rows: Word
    task_columns: Word
    columns_outermost: Word  # the order of tasks
    outer_tasks: Word
    inner_tasks: Word
    strip_rows: Word  # rows of A that meet every panel of the task while they are in cache
    panel_columns: Word
    panel: Word  # routines: the micro-kernel, its variant for the last panel, and the packers (0 to read in place)
    last_panel: Word
    pack_a: Word
    pack_b: Word
    packed_depth: Word
    packed_a_row: Word
    packed_a_offset: Word
    sums_row: Word  # with an epilogue, sums wait in scratch: a task's, or a strip's if there is one k-block
    sums_offset: Word
    a_shrink: Word  # a fused factor's source is smaller by this power of two
    b_shrink: Word
    b_run_bytes: Word  # what to prefetch beside a panel: the next panel of B, or a share of the next strip of A
    b_run_stride: Word
    b_runs: Word
    a_run_bytes: Word
    a_run_stride: Word
    a_runs: Word


def blocked_kernel() -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    a_window, b_window, epilogue = (kernel.next_integer() for _ in range(3))
    a_base, b_base, out = (kernel.next_pointer() for _ in range(3))
    plan = Blocking(*(kernel.next_integer() for _ in Blocking._fields))
    batch = Batch(kernel)
    packs_a, packs_b, holds_sums = (plan.pack_a | a_window).ne(0), (plan.pack_b | b_window).ne(0), epilogue.ne(0)
    c_row, panel_bytes = plan.n * plan.itemsize, plan.panel_columns * plan.itemsize
    packed_a = kernel.scratch + plan.packed_a_offset

    def pack(routine: Value, window: Value, base: Value, words: Sequence[Value]) -> None:
        """The words are those of a routine in `packing`."""
        source, copy, _, stride, _, depth, width = words
        with fn.when(routine.ne(0)):
            call_part(kernel, routine, words)
        with fn.when(window.ne(0)):
            is_along = stride.eq(plan.itemsize)
            size = is_along.select(depth, width), is_along.select(width, depth)
            call_window(kernel, window, distance(base, source), *size, copy)

    with fn.loop(kernel.begin, kernel.end) as task:
        rest, inner = divide(task, plan.inner_tasks)
        product, outer = divide(rest, plan.outer_tasks)
        a, b = batch.locate(product, a_base, b_base)
        a_next, b_next = batch.locate(product + 1, a_base, b_base)
        top = plan.columns_outermost.ne(0).select(inner, outer) * plan.task_rows
        left = plan.columns_outermost.ne(0).select(outer, inner) * plan.task_columns
        bottom, right = plan.m.min(top + plan.task_rows), plan.n.min(left + plan.task_columns)
        with fn.loop(0, plan.k, MATMUL_BLOCK) as k, fn.loop(top, bottom, plan.strip_rows) as row:
            depth, rows = (plan.k - k).min(MATMUL_BLOCK), (bottom - row).min(plan.strip_rows)
            strip = a + row * plan.a_row + k * plan.a_step
            words = [strip, packed_a, plan.a_row, plan.a_step, plan.packed_a_row, rows, depth]
            pack(plan.pack_a, a_window, a_base, words)
            corner = (product * plan.m + row) * c_row + left * plan.itemsize
            held = kernel.scratch + plan.sums_offset + (plan.k > MATMUL_BLOCK).select(row - top, 0) * plan.sums_row
            sums = holds_sums.select(held, out + corner)
            fetches_b = row.eq(top) & plan.b_runs.ne(0)
            goes_on = k + MATMUL_BLOCK < plan.k
            next_block = goes_on.select(a + (k + MATMUL_BLOCK) * plan.a_step, a_next) + top * plan.a_row
            next_strip = (row + rows < bottom).select(strip + rows * plan.a_row, next_block)
            a_ahead = fn.variable(a_base + (distance(a_base, next_strip) >> plan.a_shrink))
            with fn.loop(left, right, plan.panel_columns) as column:
                width = (right - column).min(plan.panel_columns)
                panel = b + k * plan.b_step + column * plan.b_column
                packed_b = kernel.scratch + (column - left) * plan.packed_depth * plan.itemsize
                with fn.when(row.eq(top)):
                    words = [panel, packed_b, plan.b_step, plan.b_column, panel_bytes, depth, width]
                    pack(plan.pack_b, b_window, b_base, words)
                next_block = goes_on.select(b + (k + MATMUL_BLOCK) * plan.b_step, b_next) + left * plan.b_column
                b_ahead = (column + width < right).select(panel + width * plan.b_column, next_block)
                b_ahead = b_base + (distance(b_base, b_ahead) >> plan.b_shrink)
                b_lookahead = (b_ahead, plan.b_run_bytes, plan.b_run_stride, plan.b_runs)
                a_lookahead = (a_ahead.get(), plan.a_run_bytes, plan.a_run_stride, plan.a_runs)
                a_ahead.set(a_ahead.get() + plan.a_runs * plan.a_run_stride)
                words = [
                    packs_a.select(packed_a, strip),
                    packs_b.select(packed_b, panel),
                    sums + (column - left) * plan.itemsize,
                    packs_a.select(plan.packed_a_row, plan.a_row),
                    packs_a.select(plan.itemsize, plan.a_step),
                    packs_b.select(panel_bytes, plan.b_step),
                    *(holds_sums.select(plan.sums_row, c_row), rows, depth, width, k),
                    *map(fetches_b.select, b_lookahead, a_lookahead),
                ]
                call_part(kernel, width.eq(plan.panel_columns).select(plan.panel, plan.last_panel), words)
            with fn.when(holds_sums & ~goes_on):
                call_window(kernel, epilogue, corner, rows, right - left, held)
    return kernel.module

"""A vector times a matrix with long contiguous rows. The sums wait in L1 while the rows stream past in order."""

from __future__ import annotations

from collections.abc import Callable

from nuvec.backends.cpu.frame import Call, KernelBuilder
from nuvec.backends.cpu.gemm.arguments import Batch, batch_words, divide
from nuvec.backends.cpu.gemm.product import Product, round_up
from nuvec.backends.cpu.gemm.vectors import lane_count
from nuvec.backends.cpu.ir import Module, Value
from nuvec.backends.cpu.loader import routine
from nuvec.base.layout import ceil_div
from nuvec.scalar.orders import MATMUL_BLOCK

_ROWS_AT_ONCE = 8
_PREFETCHED_BYTES = 1 << 17
_SHORTEST_RUN_BYTES, _LONGEST_RUN_BYTES = 512, 4096


def sweep_call(p: Product) -> Call:
    row_bytes = p.n * p.itemsize
    parts = 1 if row_bytes < 2 * _SHORTEST_RUN_BYTES else round_up(ceil_div(row_bytes, _LONGEST_RUN_BYTES), 2)
    width = round_up(ceil_div(p.n, parts), p.lanes)
    parts = ceil_div(p.n, width)
    args = [p.a, p.b, p.out, p.k, p.n, p.a_step, p.b_step, width, parts, *batch_words(p.batch)]
    prefetches = row_bytes <= _SHORTEST_RUN_BYTES and p.products * p.k * row_bytes >= _PREFETCHED_BYTES
    nanoseconds = p.products * (20 + p.k * (2 + row_bytes / 64))
    code = routine(_sweep_kernel, p.element, prefetches)
    return Call(code, args, p.products * parts, nanoseconds, width * p.itemsize)


def _sweep_kernel(element: str, prefetches: bool) -> Module:
    kernel, lanes = KernelBuilder(), lane_count(element)
    fn, sums = kernel.fn, kernel.scratch
    a_base, b_base, out = (kernel.next_pointer() for _ in range(3))
    depth, n, a_step, b_step, task_width, parts = (kernel.next_integer() for _ in range(6))
    batch = Batch(kernel, 9)

    def each_vector(width: Value, visit: Callable[[Value, Value | None], None]) -> None:
        whole = width & -lanes
        with fn.loop(0, whole, lanes) as column:
            visit(column, None)
        with fn.when(whole < width):
            visit(whole, fn.first_lanes(width - whole, lanes))

    def add_rows(a: Value, b: Value, width: Value, count: int) -> None:
        factors = [(a + a_step * row).load(element).splat(lanes) for row in range(count)]
        rows = [b + b_step * row for row in range(count)]

        def extend(column: Value, mask: Value | None) -> None:
            total = sums.at(column, element).load(element, lanes)
            for factor, row in zip(factors, rows, strict=True):
                if prefetches:
                    (row.at(column, element) + b_step * (2 * _ROWS_AT_ONCE)).prefetch()
                total = factor.intrinsic("fma", row.at(column, element).load(element, lanes, mask), total)
            sums.at(column, element).store(total)

        each_vector(width, extend)

    def add_block(c: Value, width: Value, is_first: Value) -> None:
        def add(column: Value, mask: Value | None) -> None:
            place, block = c.at(column, element), sums.at(column, element).load(element, lanes)
            place.store(is_first.select(block, place.load(element, lanes, mask) + block), mask)

        each_vector(width, add)

    with fn.loop(kernel.begin, kernel.end) as task:
        product, part = divide(task, parts)
        a, b = batch.locate(product, a_base, b_base)
        left = part * task_width
        b, width = b.at(left, element), (n - left).min(task_width)
        with fn.loop(0, depth, MATMUL_BLOCK) as block:
            with fn.loop(0, width, lanes) as column:
                sums.at(column, element).store(fn.const(0, element, lanes))
            start, stop = block, depth.min(block + MATMUL_BLOCK)
            for count in (_ROWS_AT_ONCE, 1):
                end = stop & -count
                with fn.loop(start, end, count) as k:
                    add_rows(a + k * a_step, b + k * b_step, width, count)
                start = end
            add_block(out.at(product * n + left, element), width, block.eq(0))
    return kernel.module

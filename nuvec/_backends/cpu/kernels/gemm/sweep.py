"""A few vectors times a matrix with long contiguous rows. The sums wait in cache as its rows stream past."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from nuvec._backends.cpu.ir import BYTES, Module, Value
from nuvec._backends.cpu.kernels.gemm.product import STREAMED_BYTES, Batch, Product, batch_words, distance, divide
from nuvec._backends.cpu.kernels.gemm.reader import Reader, RowForm
from nuvec._backends.cpu.kernels.gemm.windows import call_window, window, with_windows
from nuvec._backends.cpu.kernels.loads import CACHE_LINE
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._backends.cpu.target import target
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.base.sizes import estimate
from nuvec._core.scalar.orders import MATMUL_BLOCK

_ROWS_AT_ONCE = 8
_PREFETCHED_BYTES = 1 << 17
_SHORTEST_RUN_BYTES, _LONGEST_RUN_BYTES = 512, 4096
_FEW_VECTORS, _MAX_VECTORS = 16, 32


def is_swept(p: Product) -> bool:
    """Whether the time goes into reading a large B, with long contiguous rows, from memory."""
    is_long = p.b_column == p.itemsize and estimate(p.n) * p.itemsize >= 2 * _SHORTEST_RUN_BYTES
    # Tiles would find rows that are whole pages apart crowded in a few cache sets.
    most = _FEW_VECTORS if estimate(p.b_step) % 4096 else _MAX_VECTORS
    if p.b_prologue:  # tiles would not repay packing it
        return p.b_column == p.itemsize and p.m <= most and not p.b_prologue.groups
    return is_long and estimate(p.k * p.n) * p.itemsize >= STREAMED_BYTES and p.m <= most


def sweep_call(p: Product) -> Call:
    row_bytes = p.n * p.itemsize
    longest = _LONGEST_RUN_BYTES * (4 if p.b_prologue and p.m == 1 else 1)  # its source's runs are shorter
    parts = round_up(ceil_div(row_bytes, longest), get_num_threads())
    parts = min(parts, max(row_bytes // _SHORTEST_RUN_BYTES, 1))
    lanes = p.lanes * (target().vector_registers // 16 if p.m > 1 else 1)  # two vectors then share each factor
    width = round_up(ceil_div(p.n, parts), lanes)
    parts = ceil_div(p.n, width)
    form, reading = RowForm.of(p.b_prologue) if p.b_prologue else (None, [])
    args = [p.a, p.b, p.out, p.m, p.k, p.n, p.a_row, p.a_step, p.b_step, width, parts, *reading, *batch_words(p.batch)]
    prefetches = row_bytes <= _SHORTEST_RUN_BYTES and p.products * p.k * row_bytes >= _PREFETCHED_BYTES
    nanoseconds = p.products * (20 + p.k * (2 + row_bytes * p.m / 64))
    code = routine(_sweep_kernel, p.element, lanes, prefetches or p.m > 1, p.m > 1, form, bool(p.epilogue))
    call = Call(code, args, p.products * parts, nanoseconds, p.m * width * p.itemsize * (1 + bool(p.epilogue)))
    return with_windows(call, p.epilogue and window(p.epilogue, width * p.itemsize, width, False))


def _sweep_kernel(
    element: str, lanes: int, prefetches: bool, several: bool, form: RowForm | None, has_epilogue: bool
) -> Module:
    """Scratch holds the sums of one k-block, and then those of all for an epilogue."""
    kernel = KernelBuilder()
    fn, epilogue = kernel.fn, kernel.next_integer()
    a_base, b_base, out = (kernel.next_pointer() for _ in range(3))
    m, depth, n, a_row, a_step, b_step, task_width, parts = (kernel.next_integer() for _ in range(8))
    reader, batch = form and Reader(kernel, form, lanes), Batch(kernel)
    vectors = m if several else fn.const(1)
    totals, c_row = kernel.scratch.at(vectors * task_width, element), task_width if has_epilogue else n
    ahead, locality = (_ROWS_AT_ONCE, 2) if several else (2 * _ROWS_AT_ONCE, 3)
    factors = fn.stack(f"[{(_MAX_VECTORS if several else 1) * _ROWS_AT_ONCE} x {element}]")

    def load(row: Value, column: Value, mask: Value | None) -> Value:
        for line in range(0, lanes * BYTES[element], CACHE_LINE) if prefetches else ():
            (row.at(column, element) + b_step * ahead + line).prefetch(locality=locality)
        return row.at(column, element).load(element, lanes, mask)

    def sum_at(vector: Value, column: Value) -> Value:
        return kernel.scratch.at(column * vectors + vector * lanes, element)

    def each_column(width: Value, visit: Callable[[Value, Value | None], None]) -> None:
        whole = width & -lanes
        with fn.loop(0, whole, lanes) as column:
            visit(column, None)
        with fn.when(whole < width):
            visit(whole, fn.first_lanes(width - whole, lanes))

    def add_rows(a: Value, b: Value, width: Value, count: int) -> None:
        with fn.loop(0, vectors) as vector:
            for step in range(count):
                factors.at(vector * count + step, element).store((a + a_row * vector + a_step * step).load(element))
        if reader:
            top, left = divide(distance(b_base, b) // BYTES[element], reader.length)
            rows = [reader.along(top + step, left, ahead * prefetches) for step in range(count)]
        else:
            rows = [partial(load, b + b_step * step) for step in range(count)]

        def extend(column: Value, mask: Value | None) -> None:
            loaded = [row(column, mask) for row in rows]
            with fn.loop(0, vectors) as vector:
                total, own = sum_at(vector, column).load(element, lanes), factors.at(vector * count, element)
                for step, values in enumerate(loaded):
                    total = own.at(step, element).load(element).intrinsic("fma", values, total)
                sum_at(vector, column).store(total)

        each_column(width, extend)

    def add_block(c: Value, width: Value, is_first: Value) -> None:
        def add(column: Value, mask: Value | None) -> None:
            place, block = c.at(vector * c_row + column, element), sum_at(vector, column).load(element, lanes)
            place.store(is_first.select(block, place.load(element, lanes, mask) + block), mask)

        with fn.loop(0, vectors) as vector:
            each_column(width, add)

    with fn.loop(kernel.begin, kernel.end) as task:
        product, part = divide(task, parts)
        a, b = batch.locate(product, a_base, b_base)
        left = part * task_width
        b, width, corner = b.at(left, element), (n - left).min(task_width), product * vectors * n + left
        with fn.loop(0, depth, MATMUL_BLOCK) as block:
            with fn.loop(0, task_width * vectors, lanes) as place:
                kernel.scratch.at(place, element).store(fn.const(0, element, lanes))
            start, stop = block, depth.min(block + MATMUL_BLOCK)
            for count in (_ROWS_AT_ONCE, 1):
                end = stop & -count
                with fn.loop(start, end, count) as k:
                    add_rows(a + k * a_step, b + k * b_step, width, count)
                start = end
            add_block(totals if has_epilogue else out.at(corner, element), width, block.eq(0))
        if has_epilogue:
            call_window(kernel, epilogue, corner * BYTES[element], vectors, width, totals)
    return kernel.module

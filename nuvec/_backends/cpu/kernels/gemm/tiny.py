"""Batches of tiny matrices. A whole result fits in registers, so its extents are compiled in."""

from __future__ import annotations

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.kernels.gemm.product import Batch, Product, batch_words, divide
from nuvec._backends.cpu.kernels.loads import load_strided
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._core.base.layout import ceil_div

MAX_EXTENT = 8
MAX_DEPTH = 32
_PRODUCTS_PER_TASK = 64


def tiny_call(p: Product) -> Call:
    *outer, inner = p.batch
    groups = ceil_div(inner.extent, _PRODUCTS_PER_TASK)
    return Call(
        routine(_tiny_kernel, p.element, p.m, p.n, p.b_column == p.itemsize),
        [p.a, p.b, p.out, *inner, groups, p.k, p.a_row, p.a_step, p.b_step, p.b_column, *batch_words(outer)],
        p.products // inner.extent * groups,
        p.products * (2 + (p.k + 1) * (p.m + 2) / 3),
    )


def _tiny_kernel(element: str, m: int, n: int, contiguous_rows: bool) -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    a_base, b_base, out = (kernel.next_pointer() for _ in range(3))
    extent, a_next, b_next, groups, depth, a_row, a_step, b_step, b_column = (kernel.next_integer() for _ in range(9))
    batch = Batch(kernel)
    a_rows, b_columns = [a_row * row for row in range(m)], [b_column * column for column in range(n)]
    with fn.loop(kernel.begin, kernel.end) as task:
        outer, group = divide(task, groups)
        a_first, b_first = batch.locate(outer, a_base, b_base)
        first = group * _PRODUCTS_PER_TASK
        with fn.loop(first, extent.min(first + _PRODUCTS_PER_TASK)) as product:
            sums = [fn.variable(fn.const(0, element, n)) for _ in a_rows]
            with fn.loop(0, depth) as k:
                a, b = a_first + (product * a_next + k * a_step), b_first + (product * b_next + k * b_step)
                b_row = b.load(element, n) if contiguous_rows else load_strided(b, b_columns, element)
                for total, offset in zip(sums, a_rows, strict=True):
                    total.set((a + offset).load(element).intrinsic("fma", b_row, total.get()))
            c = out.at((outer * extent + product) * (m * n), element)
            for row, total in enumerate(sums):
                c.at(row * n, element).store(total.get())
    return kernel.module

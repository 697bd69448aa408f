"""Matmuls in the order of `nuvec._core.scalar.orders`: the choice of kernel, and the kernels for thin products.

The blocks of k are independent chains. When there are too few outputs to fill the GPU, each block gets threads of its
own, and a second kernel adds their results in order.
"""

from __future__ import annotations

from functools import reduce

from nuvec._backends.cuda.kernels.builder import GpuBuilder, KernelCall
from nuvec._backends.cuda.kernels.factors import RUN, Elements, Factor, Product
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._backends.cuda.kernels.tiles import LARGE, MEDIUM, SMALL, Tile, tiled_call
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.code import fma
from nuvec._core.scalar.orders import MATMUL_BLOCK
from nuvec._kernels.builder import Value

_THREADS = 128
_CHAIN_STEP = 16
_MAX_THIN_OUTPUTS = 64
_BUSY_BLOCKS = 120  # about one for each multiprocessor of a large GPU
_MAX_PARTIAL_BYTES = 64 << 20


def matmul_calls(product: Product, out: Address, scratch: Address) -> tuple[list[KernelCall], int]:
    """The calls, and the bytes of scratch memory that they need."""
    m, n, blocks = product.a.extent, product.b.extent, ceil_div(product.k, MATMUL_BLOCK)
    partial_bytes = blocks * product.size * product.dtype.itemsize
    if min(m, n) == 1 or m * n <= _MAX_THIN_OUTPUTS:
        splits = blocks
        call = _chains_call(product, scratch if splits > 1 else out, splits)
    else:
        tile = choose_tile(product)
        is_idle = tile.count(product) < 4 * _BUSY_BLOCKS and tile is not LARGE
        splits = blocks if is_idle and partial_bytes <= _MAX_PARTIAL_BYTES else 1
        call = tiled_call(product, tile, scratch if splits > 1 else out, splits)
    return ([call], 0) if splits == 1 else ([call, _total_call(product, scratch, out, splits)], partial_bytes)


def choose_tile(product: Product) -> Tile:
    """The largest that is not mostly padding and leaves work for every multiprocessor."""
    shorter = min(product.a.extent, product.b.extent)
    for tile in (LARGE, MEDIUM) if product.dtype.itemsize == 4 else (MEDIUM,):
        if 2 * shorter > tile.rows.size and tile.count(product) >= _BUSY_BLOCKS:
            return tile
    return SMALL


def _chains_call(product: Product, out: Address, splits: int) -> KernelCall:
    """Matrix-vector and tiny products: a thread for each output and block of k, which reads global memory itself."""
    tasks = splits * product.size
    builder = GpuBuilder("chains_kernel", max(tasks, product.reach))
    task, grid = builder.thread_for_each(tasks, _THREADS)
    split, *batch, row, column = builder.unravel(task, [splits, *product.batch, product.a.extent, product.b.extent])
    start = split * MATMUL_BLOCK
    stop = (start + MATMUL_BLOCK).min(builder.argument(product.k))
    a, b = (
        factor.pointer(builder, product.dtype, batch).moved(index * builder.argument(factor.stride))
        for factor, index in ((product.a, row), (product.b, column))
    )
    total, result = builder.variable(builder.literal(0.0, product.dtype)), product.result(builder, out, splits)
    with builder.loop(start, stop, _CHAIN_STEP) as k:
        is_inside = k.steps(1, _CHAIN_STEP) < stop
        left = is_inside.select(_read(builder, a, product.a, k, stop), product.a.padding)
        right = is_inside.select(_read(builder, b, product.b, k, stop), product.b.padding)
        chain = total.get()
        for lane in range(_CHAIN_STEP):
            chain = fma(left.lane(lane), right.lane(lane), chain)
        total.set(chain)
    result.store(task, total.get())
    return builder.finish(*grid, _THREADS)


def _read(builder: GpuBuilder, row: Elements, factor: Factor, k: Value, stop: Value) -> Value:
    if not factor.has_runs_along_k():
        return row.compute(row.fetch(k.steps(1, _CHAIN_STEP).min(stop - 1) * builder.argument(factor.k_stride)))
    starts = [k, *((k + start).min(stop - RUN) for start in range(RUN, _CHAIN_STEP, RUN))]
    return reduce(Value.join, [row.compute(row.fetch(start, RUN)).spread(RUN) for start in starts])


def _total_call(product: Product, partials: Address, out: Address, splits: int) -> KernelCall:
    builder = GpuBuilder("totals_kernel", max(splits * product.size, product.reach))
    task, grid = builder.thread_for_each(product.size, _THREADS)
    source, size = builder.pointer(partials, product.dtype).moved(task), builder.argument(product.size)
    total = builder.variable(source.load())
    with builder.loop(1, builder.argument(splits)) as split:
        total.set(total.get() + source.load(split * size))
    product.result(builder, out, 1).store(task, total.get())
    return builder.finish(*grid, _THREADS)

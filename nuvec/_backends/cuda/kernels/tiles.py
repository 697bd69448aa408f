"""The tiled GEMM. A block walks along k with two slices of each factor in shared memory: while its threads multiply
one pair, each into a rectangle of registers, the next pair is on its way from global memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from nuvec._backends.cuda.kernels.builder import WARP, GpuBuilder, KernelCall
from nuvec._backends.cuda.kernels.factors import RUN, Elements, Factor, Product
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.code import fma
from nuvec._core.scalar.orders import MATMUL_BLOCK
from nuvec._kernels.builder import Pointer, Value

_WARP_ROWS, _WARP_COLUMNS = 4, 8


class Side(NamedTuple):
    """A tile's rows, or its columns."""

    size: int  # of a block
    each: int  # of a thread

    @property
    def threads(self) -> int:
        return self.size // self.each

    @property
    def run(self) -> int:
        return min(self.each, RUN)

    @property
    def pitch(self) -> int:
        """The padding sends transposed writes to different banks, and keeps runs aligned."""
        return self.size + RUN

    @property
    def run_starts(self) -> range:
        """A thread's lines come in runs that lie apart, so that a warp reads adjacent words."""
        return range(0, self.size, self.threads * self.run)


class Tile(NamedTuple):
    rows: Side
    columns: Side
    depth: int  # of a slice, along k

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads

    def count(self, product: Product) -> int:
        across = ceil_div(product.a.extent, self.rows.size) * ceil_div(product.b.extent, self.columns.size)
        return prod(product.batch) * across


LARGE = Tile(Side(128, 8), Side(128, 8), 16)
MEDIUM = Tile(Side(64, 4), Side(64, 4), 16)
SMALL = Tile(Side(16, 2), Side(16, 2), 32)


class _Loader:
    """Brings slices of one factor into shared memory, with k as the slower axis. Reads are clamped to the factor."""

    def __init__(
        self, builder: GpuBuilder, factor: Factor, tile: Tile, side: Side, pointer: Elements, origin: Value
    ) -> None:
        self._factor, self._side = factor, side
        self._along_k = abs(factor.k_stride) < abs(factor.stride)
        self._in_runs = factor.has_runs_along_k() if self._along_k else factor.has_runs_across_k()
        self._is_ragged = factor.k % tile.depth != 0
        self._k_stride, self._k = builder.argument(factor.k_stride), builder.argument(factor.k)
        self._last_slice = self._k - tile.depth
        stride, extent = builder.argument(factor.stride), builder.argument(factor.extent)
        self._shares: list[tuple[Elements, Value, Value]] = []  # where it reads, its k in a slice, where it writes
        self._across: list[Value] = []
        runs_across = (tile.depth if self._along_k else side.size) // RUN
        first_slow, fast = builder.thread.divmod(runs_across)
        for step in range(0, side.size * tile.depth // RUN, tile.threads):
            slow = first_slow + step // runs_across
            line, k = (slow, fast * RUN) if self._along_k else (fast * RUN, slow)
            if self._along_k:
                start = pointer.moved((origin + line).min(extent - 1) * stride)
            elif self._in_runs:
                start = pointer.moved((origin + line).min(extent - RUN))
            else:
                start = pointer
                self._across.append((origin + line).steps(1, RUN).min(extent - 1) * stride)
            self._shares.append((start, k, k * side.pitch + line))

    def fetch(self, k: Value) -> list[Value]:
        def inside(at: Value, length: int = 1) -> Value:
            return at.min(self._k - length) if self._is_ragged else at

        packs, k = [], k if self._is_ragged else k.min(self._last_slice)
        for number, (start, within, _) in enumerate(self._shares):
            at = k + within
            if self._along_k and self._in_runs:
                packs += start.fetch(inside(at, RUN), RUN)
            elif self._along_k:
                packs += start.fetch(inside(at.steps(1, RUN)) * self._k_stride)
            elif self._in_runs:
                packs += start.fetch(inside(at) * self._k_stride, RUN)
            else:
                packs += start.moved(inside(at) * self._k_stride).fetch(self._across[number])
        return packs

    def stash(self, packs: Sequence[Value], k: Value, target: Pointer) -> None:
        each = len(packs) // len(self._shares)
        for number, (start, within, place) in enumerate(self._shares):
            pack = start.compute(packs[number * each : (number + 1) * each]).spread(RUN)
            if self._is_ragged:
                at = (k + within).steps(1, RUN) if self._along_k and not self._in_runs else k + within
                pack = (at < self._k).select(pack, self._factor.padding)
            if self._along_k:
                target.moved(place).store(k.like(0).steps(self._side.pitch, RUN), pack)
            else:
                target.store(place, pack, run=RUN)


def tiled_call(product: Product, tile: Tile, out: Address, splits: int) -> KernelCall:
    """With `splits` above 1, each block of k gives a result of its own, and they follow one another in `out`."""
    dtype, m, n, sides = product.dtype, product.a.extent, product.b.extent, (tile.rows, tile.columns)
    builder = GpuBuilder("tiles_kernel", max(splits * product.size, product.reach))
    down, across = ceil_div(m, tile.rows.size), ceil_div(n, tile.columns.size)
    matrix, within = builder.block_number.divmod(builder.argument(down * across))
    split, *batch = builder.unravel(matrix, [splits, *product.batch])
    origins = [index * side.size for index, side in zip(within.divmod(builder.argument(across)), sides, strict=True)]
    corners = _corners(builder.thread, tile)
    loaders = [
        _Loader(builder, factor, tile, side, factor.pointer(builder, dtype, batch), origin)
        for factor, side, origin in zip((product.a, product.b), sides, origins, strict=True)
    ]
    target = product.result(builder, out, splits).moved(matrix * builder.argument(m * n))
    span = builder.argument(MATMUL_BLOCK if splits > 1 else product.k)
    start = split * span
    stop = (start + span).min(builder.argument(product.k))
    pair_size = tile.depth * (tile.rows.pitch + tile.columns.pitch)
    shared = builder.shared(2 * pair_size * dtype.itemsize, dtype)
    slices = [shared, shared.moved(builder.index(tile.depth * tile.rows.pitch))]
    current = builder.variable(builder.index(0))

    for loader, place in zip(loaders, slices, strict=True):
        loader.stash(loader.fetch(start), start, place)
    fetched = [list(map(builder.variable, loader.fetch(start + tile.depth))) for loader in loaders]
    builder.barrier()
    outputs = tile.rows.each * tile.columns.each
    totals = builder.variable(builder.literal(-0.0, dtype).spread(outputs))
    with builder.loop(start, stop, MATMUL_BLOCK) as block:
        chains = builder.variable(builder.literal(0.0, dtype).spread(outputs))
        with builder.loop(block, (block + MATMUL_BLOCK).min(stop), tile.depth) as k:
            following = k + tile.depth
            a, b = (source.moved(current.get() + corner) for source, corner in zip(slices, corners, strict=True))
            chains.set(_multiply(tile, a, b, chains.get()))
            current.set(current.get() ^ pair_size)
            for loader, packs, place in zip(loaders, fetched, slices, strict=True):
                loader.stash([pack.get() for pack in packs], following, place.moved(current.get()))
                # Before the barrier, since the assembler would move a later load down to its use.
                for pack, newer in zip(packs, loader.fetch(following + tile.depth), strict=True):
                    pack.set(newer)
            builder.barrier()
        totals.set(totals.get() + chains.get())

    first = [origin + corner for origin, corner in zip(origins, corners, strict=True)]
    _write(builder, product, tile, totals.get(), target, first, in_runs=out.is_aligned and n % RUN == 0)
    return builder.finish(splits * tile.count(product), tile.threads, tile.threads)


def _corners(thread: Value, tile: Tile) -> tuple[Value, Value]:
    """A thread's first row and column. Shared memory serves a wide load in half the time if pairs of threads that
    differ in bit 0, or in bit 1, ask for the same words."""
    warp, lane = thread.divmod(WARP)
    warp_row, warp_column = warp.divmod(tile.columns.threads // _WARP_COLUMNS)
    row = warp_row * _WARP_ROWS + ((lane >> 3 & 2) | (lane & 1))
    column = warp_column * _WARP_COLUMNS + (lane >> 1 & 7)
    return row * tile.rows.run, column * tile.columns.run


def _multiply(tile: Tile, a: Pointer, b: Pointer, chains: Value) -> Value:
    rows, columns = zip(*[divmod(lane, tile.columns.each) for lane in range(chains.lanes)], strict=True)
    for k in range(tile.depth):
        left, right = (
            reduce(Value.join, [lines.load(k * side.pitch + start, run=side.run) for start in side.run_starts])
            for lines, side in ((a, tile.rows), (b, tile.columns))
        )
        chains = fma(left.shuffle(rows), right.shuffle(columns), chains)
    return chains


def _write(
    builder: GpuBuilder, product: Product, tile: Tile, totals: Value, out: Elements, at: Sequence[Value], in_runs: bool
) -> None:
    (rows, columns, _), (row, column) = tile, at
    height, width = builder.argument(product.a.extent), builder.argument(product.b.extent)
    starts = [column + start for start in columns.run_starts]
    places = reduce(Value.join, [start.steps(1, columns.run) for start in starts])
    for number, down in enumerate(start + step for start in rows.run_starts for step in range(rows.run)):
        here = row + down
        builder.return_if(here >= height)
        line, values = out.moved(here * width), totals.part(number * columns.each, columns.each)
        if in_runs:
            for position, start in enumerate(starts):
                with builder.when(start < width):
                    line.store(start, values.part(position * columns.run, columns.run), run=columns.run)
        else:
            line.store(places, values, where=places < width)

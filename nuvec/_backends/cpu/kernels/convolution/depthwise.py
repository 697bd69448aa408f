"""Depthwise windows. Vectors run along the channels, and the neighbours in a row of pixels share their loads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, product
from math import gcd, prod
from operator import itemgetter
from typing import NamedTuple

from nuvec._backends.cpu.ir import BYTES, Module, Value, Variable
from nuvec._backends.cpu.kernels.convolution.tables import TABLE_BYTES, A, Axis, B, C, axes_words, entry, fill, offsets
from nuvec._backends.cpu.kernels.gemm.product import Fused, distance, divide
from nuvec._backends.cpu.kernels.gemm.windows import call_window, window, with_windows
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, lane_count
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._core.base.layout import ceil_div

_TILE_PIXELS, _MOST_PREFETCHED = 7, 16
_TASK_BYTES = 16 << 10  # of sums, which the epilogue finds in L1
_NS_PER_FMA = 0.4


class Row(NamedTuple):
    """Tap `k` of a tile's pixel `j` reads the input `j * stride + k * dilation` units on."""

    element: str
    lanes: int
    pixels: int
    taps: int
    stride: int
    dilation: int
    drops_sign: bool  # of a zero


def depthwise_kernel(row: Row) -> Module:
    """A task is a run of one row's pixels. A last tile or vector overlaps the one before it, so nothing is masked."""
    kernel, element, lanes = KernelBuilder(), row.element, row.lanes
    fn, epilogue, vector_bytes = kernel.fn, kernel.next_integer(), lanes * BYTES[element]
    bases = [kernel.next_pointer() for _ in (A, B, C)]
    width, runs, channel_bytes, unit, b_tap, c_pixel, tap_words = (kernel.next_integer() for _ in range(7))
    tap_rows, point, held = kernel.remaining(), kernel.scratch, kernel.scratch + TABLE_BYTES
    span = row.pixels * row.stride
    with fn.loop(kernel.begin, kernel.end) as task:
        number, run = divide(task, runs)
        fill(point, tap_rows.at(tap_words), number, 1)
        a, b, c = (base + entry(point, column).load() for column, base in enumerate(bases))
        left, right = (divide(width * end, runs)[0] for end in (run, run + 1))
        sums_start = epilogue.ne(0).select(held, c + left * c_pixel)
        with fn.loop(left, right, row.pixels) as next_pixel, fn.loop(0, channel_bytes, vector_bytes) as next_channel:
            pixel, channel = next_pixel.min(right - row.pixels), next_channel.min(channel_bytes - vector_bytes)
            sums = [fn.variable(fn.const(0, element, lanes)) for _ in range(row.pixels)]
            with fn.loop(0, tap_words, 2) as word:
                image = a + tap_rows.at(word).load() + pixel * unit * row.stride
                ahead = image + (unit * (span + 2) + next_channel * span)  # a share of the next tile's pixels
                for line in range(0, vector_bytes * min(span, _MOST_PREFETCHED), CACHE_LINE):
                    (ahead + line).prefetch()
                _add_row(row, sums, image + channel, unit, b + tap_rows.at(word + 1).load() + channel, b_tap)
            for j, total in enumerate(sums):
                result = sums_start + (pixel - left + j) * c_pixel + channel
                result.store(total.get() + 0.0 if row.drops_sign else total.get())
        with fn.when(epilogue.ne(0)):
            first = distance(bases[C], c) + left * c_pixel
            call_window(kernel, epilogue, first, right - left, channel_bytes // BYTES[element], held)
    return kernel.module


def _add_row(row: Row, sums: Sequence[Variable], image: Value, unit: Value, taps: Value, b_tap: Value) -> None:
    """In the order of the input's pixels. Each is loaded once, and each sum still meets its taps in order."""
    terms = [(j * row.stride + k * row.dilation, k, j) for j, k in product(range(row.pixels), range(row.taps))]
    lanes, last, weights = row.lanes, 0, dict[int, Value]()
    for place, uses in groupby(sorted(terms, reverse=row.dilation < 0), itemgetter(0)):
        image, last = image + unit * (place - last), place
        x = image.load(row.element, lanes)
        for _, k, j in uses:
            if k not in weights:
                weights[k] = (taps + b_tap * k).load(row.element, lanes)
            sums[j].set(x.intrinsic("fma", weights[k], sums[j].get()))


def depthwise_call(
    addresses: Sequence[int], free: Sequence[Axis], depth: Sequence[Axis], epilogue: Fused | None, *, drops_sign: bool
) -> Call:
    """The free axes end with pixels and channels, and the depth with a row of taps. Channels are contiguous."""
    (*outer, pixels, channels), (*tap_rows, taps), size = free, depth, free[-1].c
    element, channel_bytes = "float" if size == 4 else "double", channels.extent * size
    tile = ceil_div(pixels.extent, ceil_div(pixels.extent, _TILE_PIXELS))
    runs = max(pixels.extent // (tile * max(_TASK_BYTES // (tile * channel_bytes), 1)), 1)
    unit, lanes = gcd(pixels.a, taps.a) or 1, min(lane_count(element), 1 << (channels.extent.bit_length() - 1))
    row = Row(element, lanes, tile, taps.extent, pixels.a // unit, taps.a // unit, drops_sign)
    tap_words = [int(word) for pair in zip(offsets(tap_rows, 1), offsets(tap_rows, 2), strict=True) for word in pair]
    sizes = [pixels.extent, runs, channel_bytes, unit, taps.b, pixels.c, len(tap_words)]
    vectors = prod(axis.extent for axis in free) / lanes
    call = Call(
        routine(depthwise_kernel, row),
        [*addresses, *sizes, *tap_words, *axes_words(outer)],
        prod(axis.extent for axis in outer) * runs,
        vectors * (prod(axis.extent for axis in depth) + 2) * _NS_PER_FMA,
        TABLE_BYTES + (ceil_div(pixels.extent, runs) * channel_bytes if epilogue else 0),
    )
    return with_windows(call, epilogue and window(epilogue, channel_bytes, channels.extent, prefetches=True))

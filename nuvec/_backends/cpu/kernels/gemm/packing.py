"""Copies a block of an operand into scratch, as `depth` aligned rows of `width` contiguous elements.

The copy's rows are padded to whole vectors. If `tabled`, the source's step is the address of a table with the offset
of each of its rows, and the word NOT_FINITE before the copy says whether it holds an infinity or a NaN.
"""

from __future__ import annotations

from functools import reduce
from operator import add

from nuvec._backends.cpu.ir import BYTES, Module, Value
from nuvec._backends.cpu.kernels.gemm.product import next_part_pointer
from nuvec._backends.cpu.kernels.loads import (
    CACHE_LINE,
    RUN_BYTES,
    clamped_offsets,
    lane_count,
    load_strided,
    load_words,
)
from nuvec._backends.cpu.runtime.frame import KernelBuilder

NOT_FINITE = -1
_PREFETCH_ROWS, _PREFETCH_BYTES = 8, 3 * CACHE_LINE


class _Block:
    def __init__(self, element: str, tabled: bool) -> None:
        self.tabled = tabled
        self.kernel = kernel = KernelBuilder()
        self.source, self.copy = next_part_pointer(kernel), next_part_pointer(kernel)
        self.step, self.stride, self.copy_step, self.depth, self.width = (kernel.next_integer() for _ in range(5))
        self._checks = [kernel.fn.variable(kernel.fn.const(0, element, lane_count(element))) for _ in range(4 * tabled)]

    def row(self, k: Value) -> Value:
        return self.source + (self.step.convert("inttoptr", "ptr").at(k).load() if self.tabled else k * self.step)

    def put(self, place: Value, vector: Value) -> None:
        place.store(vector)
        if self.tabled:  # zero times a value is NaN unless it is finite
            check = self._checks.pop(0)
            check.set(vector.intrinsic("fma", 0.0, check.get()))
            self._checks.append(check)

    def finish(self) -> Module:
        if self.tabled:
            found = reduce(add, [check.get() for check in self._checks]).ne(0.0).any()
            self.copy.at(NOT_FINITE).store(found.select(-1, 0))
        return self.kernel.module


def pack_rows(element: str, tabled: bool = False) -> Module:
    """For a source that is contiguous along its width."""
    block, lanes = _Block(element, tabled), lane_count(element)
    fn = block.kernel.fn
    whole = block.width & -lanes
    mask = fn.first_lanes(block.width - whole, lanes)
    with fn.loop(0, block.depth) as k:
        source, copy = block.row(k), block.copy + k * block.copy_step
        ahead = block.row((k + _PREFETCH_ROWS).min(block.depth - 1) if tabled else k + _PREFETCH_ROWS)
        with fn.loop(0, whole, lanes) as column:
            ahead.at(column, element).prefetch()
            (copy.at(column, element) + block.copy_step * _PREFETCH_ROWS).prefetch(write=True)
            block.put(copy.at(column, element), source.at(column, element).load(element, lanes))
        with fn.when(whole < block.width):
            block.put(copy.at(whole, element), source.at(whole, element).load(element, lanes, mask))
    return block.finish()


def pack_columns(element: str, tabled: bool = False) -> Module:
    """For a source that is contiguous along its depth."""
    block, lanes = _Block(element, tabled), lane_count(element)
    fn = block.kernel.fn
    per_line = CACHE_LINE // BYTES[element]
    with fn.loop(0, block.width, lanes) as column:
        offsets, done = clamped_offsets(block.width - column, block.stride, lanes), fn.const(0)
        for steps in (lanes if tabled else per_line, RUN_BYTES // BYTES[element], 1):
            start, done = done, block.depth & -steps
            with fn.loop(start, done, steps) as k:
                source = block.row(k) + column * block.stride
                copy = (block.copy + k * block.copy_step).at(column, element)
                for offset in offsets if steps == per_line else ():
                    (source + offset + _PREFETCH_BYTES).prefetch()
                for run in range(0, steps * BYTES[element], RUN_BYTES):
                    rows = (
                        load_words(source + run, offsets, element)
                        if steps > 1
                        else [load_strided(source, offsets, element)]
                    )
                    for row in rows:
                        block.put(copy, row)
                        copy += block.copy_step
    return block.finish()


def pack_strided(element: str, tabled: bool = False) -> Module:
    block, lanes = _Block(element, tabled), lane_count(element)
    fn = block.kernel.fn
    with fn.loop(0, block.width, lanes) as column:
        offsets = clamped_offsets(block.width - column, block.stride, lanes)
        with fn.loop(0, block.depth) as k:
            row = load_strided(block.row(k) + column * block.stride, offsets, element)
            block.put((block.copy + k * block.copy_step).at(column, element), row)
    return block.finish()

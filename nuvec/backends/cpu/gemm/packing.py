"""Copies a block of an operand into scratch, as `depth` aligned rows of `width` contiguous elements.

The copy's rows are padded to whole vectors, and its depth to a multiple of the lanes. If `tabled`, the source's
step is the address of a table with the offset of each of its rows.
"""

from __future__ import annotations

from nuvec.backends.cpu.frame import KernelBuilder
from nuvec.backends.cpu.gemm.arguments import next_part_pointer
from nuvec.backends.cpu.gemm.vectors import clamped_offsets, lane_count, load_strided, load_up_to, transpose
from nuvec.backends.cpu.ir import Module, Value

_PREFETCH_ROWS = 8


class _Block:
    def __init__(self, tabled: bool) -> None:
        self.tabled = tabled
        self.kernel = kernel = KernelBuilder()
        self.source, self.copy = next_part_pointer(kernel), next_part_pointer(kernel)
        self.step, self.stride, self.copy_step, self.depth, self.width = (kernel.next_integer() for _ in range(5))

    def row(self, k: Value) -> Value:
        return self.source + (self.step.convert("inttoptr", "ptr").at(k).load() if self.tabled else k * self.step)


def pack_rows(element: str, tabled: bool = False) -> Module:
    """For a source that is contiguous along its width."""
    block, lanes = _Block(tabled), lane_count(element)
    fn = block.kernel.fn
    whole = block.width & -lanes
    mask = fn.first_lanes(block.width - whole, lanes)
    with fn.loop(0, block.depth) as k:
        source, copy = block.row(k), block.copy + k * block.copy_step
        ahead = block.row((k + _PREFETCH_ROWS).min(block.depth - 1) if tabled else k + _PREFETCH_ROWS)
        with fn.loop(0, whole, lanes) as column:
            ahead.at(column, element).prefetch()
            (copy.at(column, element) + block.copy_step * _PREFETCH_ROWS).prefetch(write=True)
            copy.at(column, element).store(source.at(column, element).load(element, lanes))
        with fn.when(whole < block.width):
            copy.at(whole, element).store(source.at(whole, element).load(element, lanes, mask))
    return block.kernel.module


def pack_columns(element: str, tabled: bool = False) -> Module:
    """For a source that is contiguous along its depth."""
    block, lanes = _Block(tabled), lane_count(element)
    fn = block.kernel.fn
    with fn.loop(0, block.width, lanes) as column:
        offsets = clamped_offsets(block.width - column, block.stride, lanes)
        with fn.loop(0, block.depth, lanes) as k:
            source = block.row(k) + column * block.stride
            copy = (block.copy + k * block.copy_step).at(column, element)
            for row in transpose(load_up_to([source + offset for offset in offsets], block.depth - k, element)):
                copy.store(row)
                copy += block.copy_step
    return block.kernel.module


def pack_strided(element: str, tabled: bool = False) -> Module:
    block, lanes = _Block(tabled), lane_count(element)
    fn = block.kernel.fn
    with fn.loop(0, block.width, lanes) as column:
        offsets = clamped_offsets(block.width - column, block.stride, lanes)
        with fn.loop(0, block.depth) as k:
            row = load_strided(block.row(k) + column * block.stride, offsets, element)
            (block.copy + k * block.copy_step).at(column, element).store(row)
    return block.kernel.module

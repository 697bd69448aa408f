"""The order of every sum. It is the same for all layouts, batch sizes, thread counts and devices.

A reduction of up to REDUCE_BLOCK elements sends element i to lane i % LANES, where the elements are combined in
order. Then the upper half of the lanes is folded onto the lower half, again and again. Empty lanes take no part. A
longer reduction first reduces each block, then reduces the blocks' results by the same rule.

A scan takes elements in groups of SCAN_GROUP. Within a group, each half is scanned, and the last result of the first
half is combined into all of the second. The groups' totals are scanned by the same rule, and each is combined into the
next group.

A matmul splits k into blocks of MATMUL_BLOCK. Each block is one fma chain from +0.0, and the blocks are added in order.

A large triangular solve takes SUBSTITUTION_BLOCK unknowns at a time. Each has one chain over those before it in its
block, and a matmul takes the block from the rows that remain.

Attention takes ATTENTION_BLOCK keys at a time, with a running softmax: see `nuvec.nn.blockwise`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

LANES = 64
REDUCE_BLOCK = 4096
SCAN_GROUP = 16
MATMUL_BLOCK = 256
SUBSTITUTION_BLOCK = 128
ATTENTION_BLOCK = 128
LOWEST_SCORE = {4: -86, 8: -707}  # by itemsize. Further below its row's maximum, a key's weight is 0, never subnormal

T = TypeVar("T")


def reduce_in_order(items: Sequence[T], combine: Callable[[T, T], T]) -> T:
    """Reduce one block."""
    lanes = list(items[:LANES])
    for position in range(LANES, len(items)):
        lanes[position % LANES] = combine(lanes[position % LANES], items[position])
    half = LANES // 2
    while half:
        for lane in range(len(lanes) - half):
            lanes[lane] = combine(lanes[lane], lanes[lane + half])
        del lanes[half:]
        half //= 2
    return lanes[0]

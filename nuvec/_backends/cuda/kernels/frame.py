"""How kernels find their buffers and report a failed check.

A CUDA graph fixes its kernels' arguments, but inputs and outputs lie elsewhere in each call. So an argument that names
a place is either an address, or the complement of a slot and an offset. The slots are in the call's frame, an array of
64-bit words on the device whose address is every kernel's first argument.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Words of a frame. Threads that fail a check race to raise the three after FAILED_LAUNCH to `~rank << 32 | payload`,
# so the first point's report wins whatever the timing.
FAILED_LAUNCH = 0  # 0, the number of the launch that failed, or SEALED
FAILURE = 1
CULPRIT_LOW = 2
CULPRIT_HIGH = 3
TICKET = 4  # tells this call's report from an earlier one
SLOTS = 5

SEALED = -1  # a loop has gone on since, so that even the launch that failed must not run again
RUN_ALIGNMENT = 16  # bytes; the widest load needs it

OFFSET_BITS = 44
OFFSET_BIAS = 1 << (OFFSET_BITS - 1)  # an input with a negative stride has elements before its first

_LOW = (1 << 32) - 1


class Address(NamedTuple):
    slot: int
    offset: int  # in bytes
    is_aligned: bool = True  # to RUN_ALIGNMENT

    def word(self) -> int:
        return ~((self.slot << OFFSET_BITS) + OFFSET_BIAS + self.offset)


def reported_failure(words: Sequence[int]) -> tuple[int, int] | None:
    """The number of the check that failed and its culprit, from a frame's first words."""
    if not words[FAILED_LAUNCH]:
        return None
    culprit = (words[CULPRIT_HIGH] & _LOW) << 32 | words[CULPRIT_LOW] & _LOW
    return words[FAILURE] & _LOW, culprit - (culprit >> 63 << 64)

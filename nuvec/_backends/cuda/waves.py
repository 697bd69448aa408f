"""Orders a straight run of steps into waves of kernels that do not depend on each other.

The small kernels of a wave merge into one launch, in which each keeps a range of blocks, since a launch costs more
than they do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from nuvec._backends.cuda.kernels.builder import WARP, KernelCall, Source

_MAX_BLOCKS, _MAX_THREADS = 1024, 256
_MAX_INSTRUCTIONS = 700  # a long kernel has many registers, which would slow its neighbours down
_MAX_PARTS = 8


class Chain(NamedTuple):
    """Calls that follow one another, and the pieces of memory that they use."""

    calls: Sequence[KernelCall]
    reads: Collection[Hashable]
    writes: Collection[Hashable]


def in_waves(chains: Sequence[Chain]) -> list[KernelCall]:
    """Each chain starts in the first wave after those whose work it reads or overwrites."""
    waves: defaultdict[int, list[KernelCall]] = defaultdict(list)
    readable: defaultdict[Hashable, int] = defaultdict(int)
    writable: defaultdict[Hashable, int] = defaultdict(int)
    for calls, reads, writes in chains:
        first = max([0, *(readable[piece] for piece in reads), *(writable[piece] for piece in writes)])
        for wave, call in enumerate(calls, first):
            waves[wave].append(call)
        for piece in (*reads, *writes):
            writable[piece] = max(writable[piece], first + len(calls))
        for piece in writes:
            readable[piece] = first + len(calls)
    return [call for wave in sorted(waves) for call in _merged_calls(waves[wave])]


def _merged_calls(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """In an order that makes equal waves share their machine code."""
    small = sorted(filter(_can_merge, calls), key=lambda call: call.source.key)
    groups = [small[first : first + _MAX_PARTS] for first in range(0, len(small), _MAX_PARTS)]
    merged = [_merged(group) if len(group) > 1 else group[0] for group in groups]
    return [call for call in calls if not _can_merge(call)] + merged


def _can_merge(call: KernelCall) -> bool:
    """Spare threads of a merged launch end at once, which is safe beside barriers and shuffles only for whole warps."""
    (part,) = call.source.parts
    if call.threads % WARP and part.cooperates:
        return False
    return len(part.code) <= _MAX_INSTRUCTIONS and call.blocks <= _MAX_BLOCKS and call.threads <= _MAX_THREADS


def _merged(calls: Sequence[KernelCall]) -> KernelCall:
    args, blocks = [], 0
    for call in calls:
        args += [blocks, blocks + call.blocks, call.threads, *call.args]
        blocks += call.blocks
    key, parts = "\n".join(call.source.key for call in calls), [call.source.parts[0] for call in calls]
    source = Source("merged_kernel", _MAX_THREADS, key, parts)
    return KernelCall(source, blocks, max(call.threads for call in calls), tuple(args))

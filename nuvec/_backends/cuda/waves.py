"""Orders a straight run of steps into waves of kernels that do not depend on each other, so that they can merge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from nuvec._backends.cuda.kernels.merged import merged_calls
from nuvec._backends.cuda.kernels.source import Call


class Task(NamedTuple):
    """Calls that follow one another, and the pieces of memory that they use."""

    calls: Sequence[Call]
    reads: Collection[Hashable]
    writes: Collection[Hashable]


def in_waves(tasks: Sequence[Task]) -> list[Call]:
    """Each task starts in the first wave after those whose work it reads or overwrites."""
    waves: defaultdict[int, list[Call]] = defaultdict(list)
    readable: defaultdict[Hashable, int] = defaultdict(int)
    writable: defaultdict[Hashable, int] = defaultdict(int)
    for calls, reads, writes in tasks:
        first = max([0, *(readable[piece] for piece in reads), *(writable[piece] for piece in writes)])
        for wave, call in enumerate(calls, first):
            waves[wave].append(call)
        for piece in (*reads, *writes):
            writable[piece] = max(writable[piece], first + len(calls))
        for piece in writes:
            readable[piece] = first + len(calls)
    return [call for wave in sorted(waves) for call in merged_calls(waves[wave])]

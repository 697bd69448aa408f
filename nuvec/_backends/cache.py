"""The one cache of kernels, programs and traced tapes, and the one rule for when they are worth making.

Work takes the general way until that has cost about as much as preparing a quicker way would. `Heat` counts that cost.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from math import inf
from operator import attrgetter
from typing import Any, TypeVar

from nuvec._backends.backend import Program, backend_for
from nuvec._compiler.lowering import count_ops
from nuvec._core.base.context import context
from nuvec._core.base.cpython import seldom_collecting
from nuvec._core.graph.tape import Tape

T = TypeVar("T")

HOT = 9.0  # a call that builds its ops in Python counts 1, and a trace costs about as much as eight of them
CAPACITY = 1 << 14  # in units of what one op takes
KERNEL_ENTRY = 8  # the size of an entry that keeps machine code loaded
_BYTES_PER_UNIT = 1 << 13  # of a program's constants, such as a long Fourier transform's tables
LARGE_ENTRY = 128  # the size of an entry that has a long tape, or may keep a user's objects alive


class Heat:
    __slots__ = ("heat",)

    def __init__(self, heat: float = 0) -> None:
        self.heat = heat

    def is_hot(self, work: float = 1) -> bool:
        """Counts one use. Threads may miscount, which only moves the moment."""
        self.heat += work
        return self.heat >= HOT


def work_of_call(nbytes: int) -> int:
    """Fusing pays sooner on large arrays, but never for a call that comes just once."""
    return min(1 + (nbytes >> 20), 8)


class Entry(Heat):
    """`age` counts the evictions since its last use, so a hot path need only `get` an entry and set that to 0."""

    __slots__ = ("age", "key", "size", "value")

    def __init__(self, key: Hashable = None, size: int = 1) -> None:
        self.key, self.heat, self.size, self.age = key, 0, size, 1  # it goes before those that were used again
        self.value: Any = None


entries: dict[Hashable, Entry] = {}
_total_size = 0  # threads and Ctrl-C may miscount it, so each eviction counts anew


def entry_for(key: Hashable, size: int = 1) -> Entry:
    global _total_size
    if (entry := entries.get(key)) is not None:
        entry.age = 0
        return entry
    if _total_size + size > CAPACITY:
        _total_size = _evict(CAPACITY * 7 // 8 - size)
    _total_size += size
    return entries.setdefault(key, Entry(key, size))


def _evict(room: int) -> int:
    """Drops the oldest entries until the others fit, and gives the size of those."""
    found = sorted(entries.values(), key=attrgetter("age"), reverse=True)
    total = sum(entry.size for entry in found)
    for entry in found:
        entry.age += 1
        if total > room:
            entries.pop(entry.key, None)
            total -= entry.size
    return total


def when_hot(key: Hashable, work: float, build: Callable[[], T | None], size: int = 1) -> T | None:
    """Counts a use of the key. From the one that makes it hot, it gives what `build` gave then."""
    entry = entry_for(key, size)
    if entry.value is None and entry.is_hot(work):
        entry.value = build()
        entry.heat = -inf if entry.value is None else entry.heat  # what cannot be built is not tried again
    return entry.value  # type: ignore[no-any-return]


def cached(key: Hashable, build: Callable[[], T], size: int = 1) -> T:
    """For what has no general way."""
    return when_hot(key, inf, build, size)  # type: ignore[return-value]


def size_of(tape: Tape) -> int:
    return min(2 + count_ops(tape) // 16, LARGE_ENTRY)


def program_for(
    tape: Tape, layouts: tuple[Hashable, ...] | None = None, *, donatable: Collection[int] = (), is_owned: bool = False
) -> Program:
    """For a tape on one device. See `Backend.compile` for `layouts` and `donatable`.

    A program that `is_owned`, by a trace or a graph, stays out of the cache, so that it is freed with its owner.
    """

    def build() -> Program:
        device = tape.types[0].device if tape.types else context.settings.device
        with seldom_collecting():
            return backend_for(device).compile(tape, layouts, donatable)

    def build_and_weigh() -> Program:
        global _total_size
        program = build()
        tables = min(len(program.plan.constants) // _BYTES_PER_UNIT, CAPACITY // 4)
        entry_for(key, size_of(tape)).size += tables
        _total_size += tables
        return program

    key = tape, layouts, *donatable
    return build() if is_owned else cached(key, build_and_weigh, size_of(tape))

"""Where draws without a key get theirs.

The state is one 64-bit position. Each draw moves it by a fixed odd step and uses it as its Threefry key. So a trace
that draws n times moves the position by a known amount, and needs no kernel and no output for that.

Each thread has a position of its own. Those of other threads, and of forked processes, are hashed from the seed.
"""

from __future__ import annotations

import hashlib
import itertools
import secrets
import threading
from weakref import WeakKeyDictionary, WeakSet

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import uint64
from nuvec._core.base.errors import TraceError, user_line
from nuvec._core.base.forks import register_at_fork
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.scope import innermost_abstract
from nuvec._core.primitives.elementwise import add
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import transfer
from nuvec._runtime.evaluate import to_host

STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that nearby seeds never meet
MASK = (1 << 64) - 1


def position_type(device: Device) -> Type:
    return Type((), uint64, device)


class KeySource:
    """The position is `base + offset`. A `vmap` that starts after `start` would give all examples the same draws."""

    is_stale = False  # the thread takes a new source at its next draw
    forks = (0, 0)  # the offset at the latest fork, and the number of forks there

    def __init__(self, base: Node | None, offset: int, start: int) -> None:
        self.base, self.offset, self.start = base, offset, start
        self.was_read = False

    def _refuse_unmapped(self) -> None:
        if any(scope.name == "vmap" and scope.start > self.start for scope in context.scopes):
            fix = "map over keys from nv.random.split, and pass key=key or use `with nv.random.using(key)`"
            raise TraceError("vmap", f"a draw from an unmapped key would repeat in every example; {fix}", user_line())

    def position(self, device: Device) -> Node:
        self._refuse_unmapped()
        self.was_read = True
        if self.base is None:
            node = full(position_type(device), self.offset)
            node.own_meta().is_draw = True
            return node
        return transfer(add(self.base, self.offset) if self.offset else self.base, device)

    def draw(self, device: Device) -> Node:
        self._refuse_unmapped()
        self.advance(STEP)
        return self.position(device)

    def advance(self, distance: int) -> None:
        self.offset = (self.offset + distance) & MASK

    def move_to(self, position: Node) -> None:
        """Outside a trace the position is computed at once, so that a failure never gets stuck in it."""
        self._refuse_unmapped()
        if innermost_abstract() is None:
            self.base, self.offset = None, int(to_host(position))
        else:
            self.base, self.offset = position, 0

    def restore(self, position: Node) -> None:
        """`move_to`, at the user's request: forks from here on repeat too."""
        self.move_to(position)
        self.forks = (0, 0)

    def seed(self, seed: int) -> None:
        self.base, self.offset, self.forks = None, seed, (0, 0)


class _ThreadSource(KeySource):
    """A thread's global key, unlike the source of a trace or of a `using` block."""

    is_chosen = False  # by the thread itself, so the main thread's seed leaves it alone

    def restore(self, position: Node) -> None:
        super().restore(position)
        self.is_chosen = True

    def seed(self, seed: int) -> None:
        global _threads
        super().seed(seed)
        self.is_chosen, _threads = True, _ThreadSeeds(seed)
        if threading.current_thread() is threading.main_thread():
            for thread in threading.enumerate():
                if source := _sources.get(thread):
                    source.is_stale = not source.is_chosen


class _ThreadSeeds:
    """Gives each thread its first position after a seed."""

    def __init__(self, seed: int) -> None:
        self._seed, self._count, self._lock = seed, itertools.count(), threading.Lock()
        self._earlier = WeakSet(threading.enumerate())
        self._numbers: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()

    def take(self) -> int:
        """Later threads are numbered in the order they started, since the order of their first draws is a race."""
        current = threading.current_thread()
        with self._lock:
            if current not in self._earlier:
                for thread in itertools.takewhile(lambda thread: thread is not current, threading.enumerate()):
                    # Libraries start daemon threads at any time, which must not shift the numbers of the user's.
                    if thread.daemon == current.daemon and not (thread in self._earlier or thread in self._numbers):
                        self._numbers[thread] = next(self._count)
            if current not in self._numbers:
                self._numbers[current] = next(self._count)
            return _hashed("thread", self._seed, self._numbers[current])


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


_threads = _ThreadSeeds(secrets.randbits(64))
_sources: WeakKeyDictionary[threading.Thread, _ThreadSource] = WeakKeyDictionary()


def _thread_source() -> _ThreadSource:
    source = _sources.get(threading.current_thread())
    if source is None or source.is_stale:
        source = _sources[threading.current_thread()] = _ThreadSource(None, _threads.take(), 0)
    return source


def key_source() -> KeySource:
    source: KeySource | None = context.random
    if source is None or source.is_stale:
        source = context.random = _thread_source()
    return source


def _count_fork() -> None:
    """The parent's position stays, so that its draws do not depend on the number of workers."""
    for source in {key_source(), _thread_source()}:  # they differ in a `using` block
        offset, count = source.forks
        source.forks = source.offset, count + 1 if offset == source.offset else 1


def _reseed_child() -> None:
    global _threads
    own = _sources[threading.current_thread()]
    for source in {context.random, own}:
        source.offset = _hashed("fork", *source.forks)
    _threads = _ThreadSeeds(own.offset)


register_at_fork(before=_count_fork, after_in_child=_reseed_child)

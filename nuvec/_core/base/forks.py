"""Makes a fork wait for the imports and compiles of other threads, whose locks the child would inherit held."""

from __future__ import annotations

import os
import threading
from _thread import RLock
from weakref import WeakSet

_PATIENCE_SECONDS = 60  # the other thread might be waiting for this one
_registering = RLock()
_locks: WeakSet[RLock] = WeakSet()
_held: list[RLock] = []


class _Fork(threading.local):
    """No other thread forks during `with fork.lock:`. Each has a lock of its own, so they never wait for each other."""

    def __init__(self) -> None:
        self.lock = RLock()
        with _registering:
            _locks.add(self.lock)


def _before_fork() -> None:
    _registering.acquire()
    _held.append(_registering)
    _held.extend(lock for lock in list(_locks) if lock.acquire(timeout=_PATIENCE_SECONDS))


def _after_fork() -> None:
    while _held:
        _held.pop().release()


fork = _Fork()
register_at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no fork
register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)

"""The Python half of the thread pool: how many threads to use, and starting them when first needed."""

from __future__ import annotations

import _thread
import ctypes
import operator
import os
import threading
from contextvars import ContextVar

import numpy as np

from nuvec._backends.cpu.runtime import native_pool
from nuvec._backends.cpu.runtime.binding import driver
from nuvec._backends.cpu.runtime.frame import WORKER_BYTES
from nuvec._backends.host_memory import aligned_bytes
from nuvec._core.base.cgroups import cpu_quota
from nuvec._core.base.cpython import keep_forever, python_api
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.forks import register_at_fork

_allocate_lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_starting = threading.Lock()
_pools: list[NumpyArray] = []
_is_chosen = False
in_task = ContextVar("in_task", default=False)  # while the kernels of a parallel loop's body are being planned


def set_num_threads(n: int) -> None:
    """Use `n` threads for CPU kernels, in the whole process. Results do not depend on it.

    A function that was compiled under another number cuts its work anew at its next call.

    >>> before = nv.get_num_threads()
    >>> nv.set_num_threads(1)
    >>> nv.get_num_threads()
    1
    >>> nv.set_num_threads(before)
    """
    global _is_chosen
    try:
        count = operator.index(n)
    except TypeError:
        raise InvalidTypeError("set_num_threads", f"needs an integer, not {n!r}") from None
    pool()[native_pool.WANTED] = _checked(count, "set_num_threads")
    _is_chosen = True


def limit_default_threads(count: int) -> None:
    """For a process that shares its cores. A number that the user chose stands."""
    if not (_is_chosen or os.environ.get("NUVEC_NUM_THREADS", "").strip()):
        pool()[native_pool.WANTED] = max(1, min(count, default_thread_count()))


def get_num_threads() -> int:
    """The number of threads for CPU kernels."""
    return 1 if in_task.get() else int(pool()[native_pool.WANTED])


def _checked(count: int, source: str) -> int:
    if not 1 <= count <= native_pool.MAX_THREADS:
        raise InvalidValueError(source, f"needs from 1 to {native_pool.MAX_THREADS} threads, not {count}")
    return count


def default_thread_count() -> int:
    if chosen := os.environ.get("NUVEC_NUM_THREADS", "").strip():
        if not chosen.isdecimal():
            raise InvalidValueError("NUVEC_NUM_THREADS", f"must be a whole number, not {chosen!r}")
        return _checked(int(chosen), "NUVEC_NUM_THREADS")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores, native_pool.MAX_THREADS)


def pool() -> NumpyArray:
    if not _pools:
        words = aligned_bytes(8 * native_pool.POOL_WORDS).view(np.int64)
        keep_forever(words)
        _reset(words, default_thread_count())
        _pools.append(words)
    return _pools[0]  # if threads race to make it, the first counts


def _reset(words: NumpyArray, wanted: int) -> None:
    words[:] = 0
    words[[native_pool.WANTED, native_pool.STARTED, native_pool.WAKE_LOCKS]] = wanted, 1, _held_lock()


def _held_lock() -> int:
    if not (lock := _allocate_lock()):
        raise MemoryError
    _acquire_lock(lock, 1)
    return int(lock)


def start_workers() -> None:
    """If the system allows no more threads, it makes do with fewer, which give the same results."""
    words = pool()
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(driver()["worker"])
    with _starting:
        for thread in range(words[native_pool.STARTED], words[native_pool.WANTED]):
            try:
                scratch = aligned_bytes(WORKER_BYTES)
                words[native_pool.WAKE_LOCKS + thread] = _held_lock()
                args = (words.ctypes.data, thread, scratch.ctypes.data)
                keep_forever(scratch)
                words[native_pool.STARTED] = thread + 1  # first, so that Ctrl-C cannot lead to two with one number
                _thread.start_new_thread(work, args)  # `threading` would wait for ever for one that fails to start
            except (RuntimeError, MemoryError):
                words[native_pool.WANTED] = words[native_pool.STARTED] = thread
                return


def _forget_workers() -> None:
    """They do not survive a fork. The child starts its own."""
    global _starting
    _starting = threading.Lock()
    for words in _pools[:1]:
        _reset(words, int(words[native_pool.WANTED]))


register_at_fork(after_in_child=_forget_workers)

"""The native half of the thread pool. Workers spin briefly, then sleep on one of Python's portable locks.

Each thread starts on its own share of the tasks, so that data stays in one core's cache from kernel to kernel, and
then steals from the others, so that a sleeping or slow worker delays nobody. A thread that waits offers its core to
others, and a worker whose offer is taken stays away for a while: on a crowded machine, each process has one thread.
"""

from __future__ import annotations

import sys

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.target import target

MAX_THREADS = 256
_LINE = 16  # words; two cache lines, since neighbours are fetched in pairs

# Words of the pool.
BUSY, WANTED, STARTED, NAP_LOCK = range(4)
EPOCH, KERNEL, ARGS, FRAME, CHUNK, THREADS = range(_LINE, _LINE + 6)  # the job is open while the epoch is odd
ACTIVE = 2 * _LINE
# Words of a thread's record.
NEXT, END, ASLEEP, WAKE_LOCK = range(4)

CLOCK_SYMBOL = "_PyTime_GetPerfCounter" if sys.version_info < (3, 13) else "PyTime_PerfCounterRaw"
POOL_WORDS = (3 + MAX_THREADS) * _LINE
_SPINS_PER_YIELD = 64
_PATIENCE_NS = 500_000  # a thread that has waited this long sleeps
_DISPLACED_NS = 200_000  # a yield that takes this long has let another thread run
_FIRST_NAP_US, _LONGEST_NAP_US = 500, 32_000
_CHUNKS_PER_THREAD = 8


def record_word(thread: int, field: int) -> int:
    return (3 + thread) * _LINE + field


def _record(pool: Value, thread: Value) -> Value:
    return pool.at((thread + 3) * _LINE)


def call_kernel(kernel: Value, args: Value, frame: Value, begin: Value, end: Value, scratch: Value) -> None:
    """Numba's convention puts two result pointers first. Kernels report failures in the frame instead."""
    fn = kernel.fn
    unused = fn.stack("[2 x ptr]")
    args, frame, scratch = (pointer.convert("ptrtoint", "i64") for pointer in (args, frame, scratch))
    fn.call(kernel, [unused, unused.at(1), args, frame, begin, end, scratch], "i32")


def _pause(fn: Function) -> None:
    if target().is_x86:
        fn.call("llvm.x86.sse2.pause", [])
    elif target().is_arm:
        fn.call("llvm.aarch64.isb", [fn.const(15, "i32")])


def clock(fn: Function) -> Value:
    """Nanoseconds, from Python's performance counter. It needs no GIL."""
    if sys.version_info < (3, 13):
        return fn.call(CLOCK_SYMBOL, [], "i64")
    else:
        now = fn.variable(0)
        fn.call(CLOCK_SYMBOL, [now.cell], "i32")
        return now.get()


def _nap(pool: Value, microseconds: Value) -> None:
    pool.fn.call(
        "PyThread_acquire_lock_timed", [pool.at(NAP_LOCK).load("ptr"), microseconds, pool.fn.const(0, "i32")], "i32"
    )


def define_pool(module: Module) -> None:
    _define_wake(module.function("wake", ["ptr"], attributes="noinline"))
    _define_drain(module.function("drain", ["ptr", "i64", "ptr"], attributes="noinline"))
    _define_worker(module.function("worker", ["ptr", "i64", "ptr"]))
    _define_share(module.function("share", ["ptr", "ptr", "ptr", "ptr", "i64", "i64", "ptr"], "i1", "noinline"))


def _define_wake(fn: Function) -> None:
    """Each wake is a system call, so the threads that are woken help."""
    (pool,) = fn.params
    with fn.loop(1, pool.at(THREADS).atomic_load()) as thread:
        record = _record(pool, thread)
        with fn.when(record.at(ASLEEP).atomic_load().ne(0)), fn.when(record.at(ASLEEP).atomic("xchg", 0).ne(0)):
            fn.call("PyThread_release_lock", [record.at(WAKE_LOCK).load("ptr")])


def _define_drain(fn: Function) -> None:
    pool, thread, scratch = fn.params
    kernel, args, frame = (pool.at(word).load("ptr") for word in (KERNEL, ARGS, FRAME))
    chunk, threads = pool.at(CHUNK).load(), pool.at(THREADS).load()
    with fn.loop(thread, thread + threads) as turn:
        record = _record(pool, (turn < threads).select(turn, turn - threads))
        with fn.forever():
            end = record.at(END).load()
            fn.leave_if(record.at(NEXT).atomic_load() >= end)  # many threads may read a line, but only one write it
            begin = record.at(NEXT).atomic("add", chunk)
            fn.leave_if(begin >= end)
            call_kernel(kernel, args, frame, begin, end.min(begin + chunk), scratch)


def _define_worker(fn: Function) -> None:
    pool, thread, scratch = fn.params
    record = _record(pool, thread)
    seen, idle_since, nap = fn.variable(0), fn.variable(clock(fn)), fn.variable(_FIRST_NAP_US)
    with fn.loop(1, 1 << 62) as spins:
        epoch = pool.at(EPOCH).atomic_load()
        with fn.when(epoch.ne(seen.get()) & (epoch & 1).eq(1) & (thread < pool.at(THREADS).atomic_load())):
            seen.set(epoch)
            pool.at(ACTIVE).atomic("add", 1)
            with fn.when(pool.at(EPOCH).atomic_load().eq(epoch) & (thread < pool.at(THREADS).atomic_load())):
                if target().is_arm:  # its pause also drops instructions fetched before another core loaded this kernel
                    _pause(fn)
                fn.call("drain", [pool, thread, scratch])
            pool.at(ACTIVE).atomic("sub", 1)
            idle_since.set(clock(fn))
        _pause(fn)
        with fn.when((spins % _SPINS_PER_YIELD).eq(0)):
            before = clock(fn)
            fn.call("yield", [], "i32")
            is_displaced = clock(fn) - before > _DISPLACED_NS
            with fn.when(is_displaced):
                _nap(pool, nap.get())
            adjusted = is_displaced.select(nap.get() * 2, nap.get() - (nap.get() >> 6))
            nap.set(adjusted.min(_LONGEST_NAP_US).max(_FIRST_NAP_US))
            with fn.when(before - idle_since.get() > _PATIENCE_NS):
                # A job that opens just before this store is missed, which is harmless: the others steal its share.
                record.at(ASLEEP).atomic("xchg", 1)
                fn.call("PyThread_acquire_lock", [record.at(WAKE_LOCK).load("ptr"), fn.const(1, "i32")], "i32")
                with fn.when((pool.at(EPOCH).atomic_load() & 1).eq(1)):
                    fn.call("wake", [pool])
                idle_since.set(clock(fn))


def _define_share(fn: Function) -> None:
    """Run a kernel on up to `most` threads. Gives false, having done nothing, if none are free to help."""
    pool, kernel, args, frame, tasks, most, scratch = fn.params
    threads = pool.at(WANTED).load().min(pool.at(STARTED).load()).min(most)
    with fn.when(threads < 2):
        fn.ret(fn.const(0, "i1"))
    with fn.when(pool.at(BUSY).atomic("xchg", 1).ne(0)):
        fn.ret(fn.const(0, "i1"))
    chunk = (tasks // (threads * _CHUNKS_PER_THREAD)).max(1)
    for word, value in ((KERNEL, kernel), (ARGS, args), (FRAME, frame), (CHUNK, chunk), (THREADS, threads)):
        pool.at(word).store(value)
    with fn.loop(0, threads) as thread:
        _record(pool, thread).at(NEXT).store(tasks * thread // threads)
        _record(pool, thread).at(END).store(tasks * (thread + 1) // threads)
    pool.at(EPOCH).atomic("add", 1)
    fn.call("wake", [pool])
    fn.call("drain", [pool, 0, scratch])
    pool.at(EPOCH).atomic("add", 1)
    _await_workers(pool, frame, scratch)
    pool.at(BUSY).atomic("xchg", 0)
    fn.ret(fn.const(1, "i1"))


def _await_workers(pool: Value, frame: Value, scratch: Value) -> None:
    fn = pool.fn
    start = clock(fn)
    with fn.loop(1, 1 << 62) as spins:
        fn.leave_if(pool.at(ACTIVE).atomic_load().eq(0))
        _pause(fn)
        with fn.when((spins % _SPINS_PER_YIELD).eq(0)):
            waited = clock(fn) - start
            with fn.when(waited > _DISPLACED_NS):  # a worker has lost its core, or is in a long loop
                fn.call("yield", [], "i32")
            with fn.when(waited > 2 * _PATIENCE_NS):
                _nap(pool, fn.const(50))
                with fn.when((spins % (256 * _SPINS_PER_YIELD)).eq(0)):
                    fn.call(frame.at(frames.POLL).load("ptr"), [frame, scratch], "i64")

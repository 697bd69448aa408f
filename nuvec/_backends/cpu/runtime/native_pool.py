"""The native half of the thread pool. Workers spin briefly, then sleep on one of Python's portable locks.

Each thread starts on its own share of the tasks, so that data stays in one core's cache from kernel to kernel, and
then steals from the others, so that a sleeping or slow worker delays nobody. A thread that waits offers its core to
others, and a worker whose offer is taken stays away for a while: on a crowded machine, each process has one thread.

Most of a hand-off's cost is cache lines that move between cores. So the caller writes one line to open a job, and
reads one to see it done, however many threads there are.
"""

from __future__ import annotations

import sys

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.target import target

MAX_THREADS = 256
_LINE = 16  # words; two cache lines, since neighbours are fetched in pairs

# Words of the pool. The job is done once the workers' count of chunks, over all jobs, reaches what is expected.
BUSY, WANTED, STARTED, EXPECTED = range(4)
JOB, KERNEL, ARGS, FRAME, TASKS = range(_LINE, _LINE + 5)
DONE = 2 * _LINE
# Arrays by thread, of which the caller is 0: the time from which a sleeper may be woken (else 0), and its lock.
ASLEEP, WAKE_LOCKS = 3 * _LINE, 3 * _LINE + MAX_THREADS
# A line for each thread's share: JOB plus the chunks that have been claimed. A smaller value stands for none, so a
# new job need not reset it, and a worker that comes late for an old one finds all taken.
_CLAIMS = WAKE_LOCKS + MAX_THREADS
POOL_WORDS = _CLAIMS + MAX_THREADS * _LINE
_CHUNKS_SHIFT, _SERIAL_SHIFT = 9, 16  # JOB holds the threads, the chunks of each share, and a serial number

CLOCK_SYMBOL = "_PyTime_GetPerfCounter" if sys.version_info < (3, 13) else "PyTime_PerfCounterRaw"
_SPINS_PER_CLOCK = 64
_OFFER_NS = 50_000  # between a worker's yields, which are system calls and would delay the next job
_PATIENCE_NS = 500_000  # a thread that has waited this long sleeps
_DISPLACED_NS = 200_000  # a yield that takes this long has let another thread run
_FIRST_NAP_US, _LONGEST_NAP_US, _FOREVER = 500, 32_000, -1
_MAX_CHUNKS = 8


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


def _threads(job: Value) -> Value:
    return job & ((1 << _CHUNKS_SHIFT) - 1)


def define_pool(module: Module) -> None:
    _define_sleep(module.function("sleep_while", ["ptr", "i64", "ptr", "i64", "i64", "i64"], attributes="noinline"))
    _define_wake(module.function("wake", ["ptr", "i64", "i64"], attributes="noinline"))
    _define_drain(module.function("drain", ["ptr", "i64", "i64", "ptr"], attributes="noinline"))
    _define_worker(module.function("worker", ["ptr", "i64", "ptr"]))
    _define_share(module.function("share", ["ptr", "ptr", "ptr", "ptr", "i64", "i64", "ptr"], "i1", "noinline"))


def _define_sleep(fn: Function) -> None:
    """Sleep if a word still has that value, until woken or for so many microseconds.

    On Windows a timeout can run to the next tick of the system's clock, 15.6 ms away. So no work waits for one.
    """
    pool, thread, word, value, wakeable_from, timeout = fn.params
    asleep, lock = pool.at(thread + ASLEEP), pool.at(thread + WAKE_LOCKS).load("ptr")

    def acquire(microseconds: Value | int) -> Value:
        return fn.call("PyThread_acquire_lock_timed", [lock, microseconds, fn.const(0, "i32")], "i32").eq(1)

    asleep.atomic("xchg", wakeable_from)
    with fn.when(word.atomic_load().eq(value)), fn.when(acquire(timeout)):
        fn.ret()
    with fn.when(asleep.atomic("xchg", 0).eq(0)):  # another thread is about to release the lock
        acquire(_FOREVER)


def _define_wake(fn: Function) -> None:
    """Wake the sleepers in a range of threads."""
    pool, first, stop = fn.params
    with fn.loop(first, stop) as thread:
        asleep = pool.at(thread + ASLEEP)
        wakeable_from = asleep.atomic_load()
        with fn.when(wakeable_from.ne(0)), fn.when(wakeable_from <= clock(fn)), fn.when(asleep.atomic("xchg", 0).ne(0)):
            fn.call("PyThread_release_lock", [pool.at(thread + WAKE_LOCKS).load("ptr")])


def _define_drain(fn: Function) -> None:
    """Run chunks until none is left to claim. Only a claim keeps the job open, and so its words readable."""
    pool, job, thread, scratch = fn.params
    threads, chunks = _threads(job), (job & ((1 << _SERIAL_SHIFT) - 1)) >> _CHUNKS_SHIFT
    with fn.loop(thread, thread + threads) as turn:
        owner, count = (turn < threads).select(turn, turn - threads), fn.variable(0)
        claims = pool.at(owner * _LINE + _CLAIMS)
        with fn.forever():
            found = claims.atomic_load()
            chunk = (found - job).max(0)
            fn.leave_if(chunk >= chunks)
            with fn.when(claims.compare_exchange(found, job + chunk + 1)):
                if target().is_arm:  # its pause also drops instructions fetched before another core loaded this kernel
                    _pause(fn)
                kernel, args, frame = (pool.at(word).load("ptr") for word in (KERNEL, ARGS, FRAME))
                first, end = (pool.at(TASKS).load() * share // threads for share in (owner, owner + 1))
                bounds = (end - _tasks_left(end - first, chunks - done, chunks) for done in (chunk, chunk + 1))
                call_kernel(kernel, args, frame, next(bounds), next(bounds), scratch)
                count.set(count.get() + 1)
        with fn.when(thread.eq(0)):
            pool.at(EXPECTED).store(pool.at(EXPECTED).load() + (chunks - count.get()))
        with fn.when(thread.ne(0) & count.get().ne(0)):
            pool.at(DONE).atomic("add", count.get())
            fn.call("wake", [pool, 0, 1])


def _tasks_left(tasks: Value, left: Value, chunks: Value) -> Value:
    """Of a share, in its last chunks. Chunks shrink, so that threads end together, but none is empty."""
    return left + (tasks - chunks) * left * left // (chunks * chunks)


def _define_worker(fn: Function) -> None:
    pool, thread, scratch = fn.params
    seen, idle_since, offered, nap = fn.variable(0), fn.variable(clock(fn)), fn.variable(0), fn.variable(_FIRST_NAP_US)
    with fn.loop(1, 1 << 62) as spins:
        job = pool.at(JOB).atomic_load()
        with fn.when(job.ne(seen.get()) & (thread < _threads(job))):
            seen.set(job)
            fn.call("drain", [pool, job, thread, scratch])
            idle_since.set(clock(fn))
        _pause(fn)
        with fn.when((spins % _SPINS_PER_CLOCK).eq(0)), fn.when((before := clock(fn)) - offered.get() > _OFFER_NS):
            fn.call("yield", [], "i32")
            offered.set(clock(fn))
            is_displaced = offered.get() - before > _DISPLACED_NS
            with fn.when(is_displaced):
                until, current = offered.get() + nap.get() * 1000, pool.at(JOB).atomic_load()
                fn.call("sleep_while", [pool, thread, pool.at(JOB), current, until, nap.get()])
            adjusted = is_displaced.select(nap.get() * 2, nap.get() - (nap.get() >> 3))
            nap.set(adjusted.min(_LONGEST_NAP_US).max(_FIRST_NAP_US))
            with fn.when(before - idle_since.get() > _PATIENCE_NS):
                fn.call("sleep_while", [pool, thread, pool.at(JOB), job, 1, _FOREVER])
                fn.call("wake", [pool, 1, _threads(pool.at(JOB).atomic_load())])  # each is a system call, so all help
                idle_since.set(clock(fn))


def _define_share(fn: Function) -> None:
    """Run a kernel on up to `most` threads, which are no more than its tasks. Gives false, having done nothing, if
    none are free to help.
    """
    pool, kernel, args, frame, tasks, most, scratch = fn.params
    threads = pool.at(WANTED).load().min(pool.at(STARTED).load()).min(most)
    with fn.when(threads < 2):
        fn.ret(fn.const(0, "i1"))
    with fn.when(pool.at(BUSY).atomic("xchg", 1).ne(0)):
        fn.ret(fn.const(0, "i1"))
    serial, chunks = (pool.at(JOB).load() >> _SERIAL_SHIFT) + 1, (tasks // threads).min(_MAX_CHUNKS)
    job = (serial << _SERIAL_SHIFT) | (chunks << _CHUNKS_SHIFT) | threads
    for word, value in ((KERNEL, kernel), (ARGS, args), (FRAME, frame), (TASKS, tasks)):
        pool.at(word).store(value)
    pool.at(JOB).atomic("xchg", job)
    fn.call("wake", [pool, 1, threads])
    fn.call("drain", [pool, job, 0, scratch])
    _await_workers(pool, frame, scratch)
    pool.at(BUSY).atomic("xchg", 0)
    fn.ret(fn.const(1, "i1"))


def _await_workers(pool: Value, frame: Value, scratch: Value) -> None:
    fn, start = pool.fn, pool.fn.variable(0)
    with fn.loop(1, 1 << 62) as spins:
        done = pool.at(DONE).atomic_load()
        fn.leave_if(done >= pool.at(EXPECTED).load())
        _pause(fn)
        with fn.when((spins % _SPINS_PER_CLOCK).eq(0)):
            now = clock(fn)
            start.set(spins.eq(_SPINS_PER_CLOCK).select(now, start.get()))
            with fn.when(now - start.get() > _DISPLACED_NS):  # a worker has lost its core, or is in a long loop
                fn.call("yield", [], "i32")
            with fn.when(now - start.get() > 2 * _PATIENCE_NS):
                fn.call("sleep_while", [pool, 0, pool.at(DONE), done, 1, frames.POLL_INTERVAL_NS // 1000])
                with fn.when(clock(fn) - now > frames.POLL_INTERVAL_NS // 4):  # the poll waits for the GIL
                    fn.call(frame.at(frames.POLL).load("ptr"), [frame, scratch], "i64")

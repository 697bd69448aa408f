"""The native code that every program shares: a built-in function for Python to call, and a loop over the table."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from nuvec._backends.cpu.checked import CHECKED
from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime import native_pool
from nuvec._backends.cpu.runtime.frame import KernelBuilder, resolve
from nuvec._core.base import cpython

# Words at the head of a table. After them come a record for each array to allocate, then code. A record has the
# spare to replace next (or -1 to keep none), the dtype, the rank and the extents.
SLOT_COUNT, ARENA_BYTES, CONSTANTS, SCRATCH, NEW_ARRAYS, RELEASES_GIL, POOL, ARRAY_TYPE, CODE = range(9)
PROFILERS = 9  # the set of threads that are profiling
THREADS, HEADER_WORDS = 10, 11  # for how many the tasks were cut, or 0 if the table suits any number
OUTDATED = -1  # as THREADS: the table lacks rare code that a run has reached
PASSED_IN = -1  # as ARENA_BYTES: the arena is the call's last argument
# A parallel loop's task has a copy of the call's frame, the root. A worker moves the private slot out of the arena.
ARENA_SLOT, CONSTANTS_SLOT, ROOT_SLOT, PRIVATE_SLOT, *SHIFTED_SLOTS, FIRST_ARRAY_SLOT = range(7)

PYTHON_SYMBOLS = (
    "PyErr_CheckSignals",
    "PyErr_NoMemory",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_GetItem",
    "PyList_SetItem",
    "PyLong_FromVoidPtr",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyObject_CallOneArg",
    "PyObject_Vectorcall",
    "PySet_Size",
    "PyThread_acquire_lock_timed",
    "PyThread_release_lock",
    "PyTuple_GetItem",
    "PyTuple_New",
    "PyTuple_SetItem",
    "Py_DecRef",
    "Py_IncRef",
    native_pool.CLOCK_SYMBOL,
)


class Op(IntEnum):
    """An instruction is its op, the position of the instruction to run next, and the words listed here."""

    STOP = 0
    CALL = 1  # kernel, tasks, the most threads to share them, arguments
    UNLESS = 2  # where to go instead if the flag is false, the flag's address
    REWIND = 3  # counter's address, count's address, step: puts the counter just before its first value
    ADVANCE = 4  # the same, and where to go when the counter leaves the range from 0 to count
    REPEAT = 5  # estimated nanoseconds of the pass that ends here
    HOST = 6  # request
    JUMP = 7
    SHIFT = 8  # slot, address, index's address, bytes: points the slot that many times the index past the address
    PARALLEL = 9  # as CALL, for the kernel that runs a loop's iterations


def driver_module() -> Module:
    builder = KernelBuilder(is_checked=False)
    module = builder.module
    _define_iterations(builder)
    native_pool.define_pool(module)
    _define_poll(module.function("poll", ["ptr", "ptr"], "i64", "noinline"))
    _define_ask_host(module.function("ask_host", ["ptr", "i64"], attributes="noinline"))
    _define_run_table(module.function("run_table", ["ptr", "i64", "ptr", "ptr"], attributes="noinline"))
    _define_entry(module.function("entry", ["ptr", "ptr", "i64"], "ptr"))
    _define_standalone(module.function("standalone", ["ptr", "ptr", "i64", "ptr", "i64", "ptr"], "i64"))
    return module


def array_data(array: Value) -> Value:
    return (array + cpython.ARRAY_DATA).load("ptr")


def is_held_once(instance: Value) -> Value:
    return (instance + cpython.REFERENCE_COUNT).load().eq(1)


def _take_gil(frame: Value) -> None:
    frame.fn.call("PyEval_RestoreThread", [frame.at(frames.THREAD_STATE).load("ptr")])


def _release_gil(frame: Value) -> None:
    frame.at(frames.THREAD_STATE).store(frame.fn.call("PyEval_SaveThread", [], "ptr"))


def _call_host(frame: Value) -> None:
    fn = frame.fn
    argument = fn.call("PyLong_FromVoidPtr", [frame], "ptr")
    result = fn.call("PyObject_CallOneArg", [frame.at(frames.HOST).load("ptr"), argument], "ptr")
    with fn.when(result.eq(0)):
        frame.at(frames.STATUS).store(frames.RAISED)
    fn.call("Py_DecRef", [result])
    fn.call("Py_DecRef", [argument])


def _define_poll(fn: Function) -> None:
    frame, scratch = fn.params
    status = frame.at(frames.SLOTS + ROOT_SLOT).load("ptr").at(frames.STATUS)
    is_caller = scratch.eq(frame.at(frames.CALLER_SCRATCH).load("ptr"))
    with fn.when(is_caller & frame.at(frames.HOST).load().ne(0) & status.atomic_load().eq(0)):
        _take_gil(frame)
        with fn.when(fn.call("PyErr_CheckSignals", [], "i32").ne(0)):
            status.atomic("xchg", frames.RAISED)
        _release_gil(frame)
    found = status.atomic_load()
    with fn.when(found.ne(0) & frame.at(frames.STATUS).atomic_load().eq(0)):  # a task stops with its root
        frame.at(frames.STATUS).store(found)
    fn.ret(found)


def _define_ask_host(fn: Function) -> None:
    frame, request = fn.params
    with fn.when(frame.at(frames.STATUS).load().eq(0) & frame.at(frames.HOST).load().ne(0)):
        frame.at(frames.REQUEST).store(request)
        _take_gil(frame)
        _call_host(frame)
        _release_gil(frame)


def _define_iterations(kernel: KernelBuilder) -> None:
    """The kernel whose tasks are the iterations of a parallel loop. The body follows its arguments in the table."""
    fn, root = kernel.fn, kernel.frame
    body, counter, first, step, frame_offset, private_offset = (kernel.next_integer() for _ in range(6))
    table, frame = kernel.remaining().at(body * -1), kernel.scratch + frame_offset
    with fn.loop(0, table.at(SLOT_COUNT).load() + frames.SLOTS) as word:
        frame.at(word).store(root.at(word).load())
    with fn.when(kernel.scratch.ne(root.at(frames.CALLER_SCRATCH).load("ptr"))):
        frame.at(frames.SLOTS + PRIVATE_SLOT).store(kernel.scratch + private_offset)
    with fn.loop(kernel.begin, kernel.end) as iteration:
        fn.leave_if(root.at(frames.STATUS).atomic_load().ne(0))
        resolve(frame, counter).store(first + iteration * step)
        fn.call("run_table", [table, body, frame, kernel.scratch])
        with fn.when(frame.at(frames.STATUS).load().ne(0)):
            kernel.fail(frame.at(frames.STATUS).load(), frame.at(frames.CULPRIT).load())


def _define_run_table(fn: Function) -> None:
    table, first, frame, scratch = fn.params
    pool = table.at(POOL).load("ptr")
    position = fn.variable(first)
    counters, since = frame.at(frames.COUNTERS).load("ptr"), fn.variable(0)
    with fn.when(counters.ne(0)):
        since.set(native_pool.clock(fn))
    with fn.forever():
        here, counter_pair = table.at(position.get()), counters.at(position.get())
        op, words = here.load(), here.at(2)
        fn.leave_if(op.eq(Op.STOP) | frame.at(frames.STATUS).load().ne(0))
        position.set(here.at(1).load())
        with fn.when(op.eq(Op.CALL) | op.eq(Op.PARALLEL)):
            _emit_call(op, words, pool, frame, scratch)
        with fn.when(op.eq(Op.UNLESS)):
            position.set(resolve(frame, words.at(1).load()).load("i8").eq(0).select(words.load(), position.get()))
        with fn.when(op.eq(Op.REWIND) | op.eq(Op.ADVANCE)):
            counter, count = resolve(frame, words.load()), resolve(frame, words.at(1).load()).load()
            step = words.at(2).load()
            index = op.eq(Op.REWIND).select((step > 0).select(-1, count), counter.load() + step)
            counter.store(index)
            with fn.when(op.eq(Op.ADVANCE) & ((index < 0) | (index >= count))):
                position.set(words.at(3).load())
        with fn.when(op.eq(Op.REPEAT)):
            fuel = frame.at(frames.FUEL)
            fuel.store(fuel.load() - words.load())
            with fn.when(fuel.load() < 0):
                fuel.store(frames.POLL_INTERVAL_NS)
                fn.call("poll", [frame, scratch], "i64")
        with fn.when(op.eq(Op.SHIFT)):
            distance = resolve(frame, words.at(2).load()).load() * words.at(3).load()
            frame.at(words.load() + frames.SLOTS).store(resolve(frame, words.at(1).load()) + distance)
        with fn.when(op.eq(Op.HOST)):
            fn.call("ask_host", [frame, words.load()])
        with fn.when(counters.ne(0)):
            now = native_pool.clock(fn)
            with fn.when(scratch.eq(frame.at(frames.CALLER_SCRATCH).load("ptr"))):  # so times add up to the call's
                counter_pair.store(counter_pair.load() + (now - since.get()))
            counter_pair.at(1).atomic("add", 1)
            since.set(now)


def _emit_call(op: Value, words: Value, pool: Value, frame: Value, scratch: Value) -> None:
    fn = words.fn
    kernel, tasks, args = words.load("ptr"), words.at(1).load(), words.at(3)
    done = fn.variable(fn.const(0, "i1"))
    with fn.when(words.at(2).load() > 1):
        with fn.when(pool.at(native_pool.STARTED).load() < pool.at(native_pool.WANTED).load()):
            fn.call("ask_host", [frame, frames.START_WORKERS])
        done.set(fn.call("share", [pool, kernel, args, frame, tasks, words.at(2).load(), scratch], "i1"))
        with fn.when(op.eq(Op.PARALLEL) & (frame.at(frames.STATUS).load() > 0)):
            frame.at(frames.STATUS).store(0)  # run it again in order, to report the first iteration that fails
            done.set(0)
    with fn.when(~done.get()):
        native_pool.call_kernel(kernel, args, frame, fn.const(0), tasks, scratch)


def _result_array(table: Value, record: Value, spares: Value, index: Value) -> Value:
    """A new reference, or null. Making an ndarray takes longer than a tiny program, so two of each small result are
    kept in the list `spares`, and one that nothing else holds any more is used again.
    """
    fn, null = table.fn, table.fn.const(0, "ptr")
    turn, dtype, rank, found = record.load(), record.at(1).load("ptr"), record.at(2).load(), fn.variable(null)
    with fn.loop(0, (turn >= 0).select(2, 0)) as which:
        spare = fn.call("PyList_GetItem", [spares, index * 2 + which], "ptr")
        found.set(is_held_once(spare).select(spare, null))
        fn.leave_if(found.get().ne(0))
    fn.call("Py_IncRef", [found.get().eq(0).select(dtype, found.get())])  # the constructor steals a reference
    with fn.when(found.get().eq(0)):
        description = [table.at(ARRAY_TYPE).load("ptr"), dtype, rank.convert("trunc", "i32"), record.at(3)]
        found.set(fn.call("PyArray_NewFromDescr", [*description, null, null, fn.const(0, "i32"), null], "ptr"))
        with fn.when(found.get().ne(0) & (turn >= 0)):
            record.store(turn ^ 1)
            fn.call("Py_IncRef", [found.get()])
            fn.call("PyList_SetItem", [spares, index * 2 + turn, found.get()], "i32")
    return found.get()


def _new_frame(table: Value, if_refused: Callable[[], Value]) -> Value:
    """With its arena behind it."""
    fn, frame_bytes = table.fn, (table.at(SLOT_COUNT).load() + frames.SLOTS) * 8
    frame = fn.call("PyMem_RawMalloc", [frame_bytes + table.at(ARENA_BYTES).load().max(0) + 64], "ptr")
    with fn.when(frame.eq(0)):
        fn.ret(if_refused())
    frame.at(frames.SLOTS + ARENA_SLOT).store((frame.convert("ptrtoint", "i64") + frame_bytes + 63) & -64)
    return frame


def _fill_frame(table: Value, frame: Value, host: Value) -> Value:
    """Gives the caller's scratch."""
    slots = frame.at(frames.SLOTS)
    slots.at(PRIVATE_SLOT).store(slots.at(ARENA_SLOT).load())
    slots.at(ROOT_SLOT).store(frame)
    slots.at(CONSTANTS_SLOT).store(table.at(CONSTANTS).load())
    scratch = slots.at(ARENA_SLOT).load("ptr") + table.at(SCRATCH).load()
    frame.at(frames.CALLER_SCRATCH).store(scratch)
    frame.at(frames.POLL).store(Value(table.fn, "ptr", 0, "@poll"))
    frame.at(frames.HOST).store(host)
    frame.at(frames.FUEL).store(frames.POLL_INTERVAL_NS)
    frame.at(frames.COUNTERS).store(0)
    return scratch


def _define_standalone(fn: Function) -> None:
    """Runs a table with no host, on any thread, and gives the status. The arrays' addresses come in two lists."""
    table, first, first_count, second, second_count, culprit = fn.params
    frame = _new_frame(table, lambda: fn.const(frames.RAISED))
    arrays = frame.at(frames.SLOTS + FIRST_ARRAY_SLOT)
    with fn.loop(0, first_count) as index:
        arrays.at(index).store(first.at(index).load())
    with fn.loop(0, second_count) as index:
        arrays.at(first_count + index).store(second.at(index).load())
    frame.at(frames.STATUS).store(0)
    frame.at(frames.CULPRIT).store(0)
    fn.call("run_table", [table, table.at(CODE).load(), frame, _fill_frame(table, frame, fn.const(0, "ptr"))])
    status = frame.at(frames.STATUS).load()
    culprit.store(frame.at(frames.CULPRIT).load())
    fn.call("PyMem_RawFree", [frame])
    fn.ret(status)


def _define_entry(fn: Function) -> None:
    """A METH_FASTCALL function that takes ndarrays and gives a tuple of them.

    Its `self` is (table, host, spares, the function to call instead under other threads or for rare code).
    """
    bound, arrays, count = fn.params
    null = fn.const(0, "ptr")

    def call_instead(count: Value) -> Value:
        return fn.call(
            "PyObject_Vectorcall", [fn.call("PyTuple_GetItem", [bound, 3], "ptr"), arrays, count, null], "ptr"
        )

    table = array_data(fn.call("PyTuple_GetItem", [bound, 0], "ptr"))
    planned_for = table.at(THREADS).load()
    with fn.when(planned_for.ne(0) & planned_for.ne(table.at(POOL).load("ptr").at(native_pool.WANTED).load())):
        fn.ret(call_instead(count))
    frame = _new_frame(table, lambda: fn.call("PyErr_NoMemory", [], "ptr"))
    slots = frame.at(frames.SLOTS)
    is_arena_passed, given = table.at(ARENA_BYTES).load().eq(PASSED_IN), count
    count = is_arena_passed.select(count - 1, count)
    with fn.when(is_arena_passed):
        slots.at(ARENA_SLOT).store(array_data(arrays.at(count).load("ptr")))
    with fn.loop(0, count) as index:
        slots.at(index + FIRST_ARRAY_SLOT).store(array_data(arrays.at(index).load("ptr")))

    status = frame.at(frames.STATUS)
    results = fn.call("PyTuple_New", [table.at(NEW_ARRAYS).load()], "ptr")
    status.store(results.eq(0).select(frames.RAISED, 0))
    record, spares = fn.variable(table.at(HEADER_WORDS)), fn.call("PyTuple_GetItem", [bound, 2], "ptr")
    with fn.loop(0, table.at(NEW_ARRAYS).load()) as index:
        fn.leave_if(status.load().ne(0))
        array = _result_array(table, record.get(), spares, index)
        record.set(record.get().at(record.get().at(2).load() + 3))
        status.store(array.eq(0).select(frames.RAISED, 0))
        fn.leave_if(array.eq(0))
        slots.at(index + count + FIRST_ARRAY_SLOT).store(array_data(array))
        fn.call("PyTuple_SetItem", [results, index, array], "i32")

    scratch = _fill_frame(table, frame, fn.call("PyTuple_GetItem", [bound, 1], "ptr"))
    if CHECKED:
        frame.at(frames.ARRAYS).store(arrays)
    with fn.when(fn.call("PySet_Size", [table.at(PROFILERS).load("ptr")], "i64").ne(0) & status.load().eq(0)):
        frame.at(frames.REQUEST).store(frames.FIND_COUNTERS)
        _call_host(frame)
    releases_gil = table.at(RELEASES_GIL).load().ne(0)
    with fn.when(releases_gil):
        _release_gil(frame)
    fn.call("run_table", [table, table.at(CODE).load(), frame, scratch])
    with fn.when(releases_gil):
        _take_gil(frame)
    with fn.when(status.load() > 0):
        _call_host(frame)  # raises the failed check's error, unless the run has only reached rare code
    failed, starts_again = status.load().ne(0), status.load() > 0
    fn.call("PyMem_RawFree", [frame])
    with fn.when(failed):
        fn.call("Py_DecRef", [results])
        with fn.when(starts_again):
            table.at(THREADS).store(OUTDATED)
            fn.ret(call_instead(given))
        fn.ret(null)
    fn.ret(results)

"""The native half: a kernel that sets up the bounds of the next call, and the test of an access against them."""

from __future__ import annotations

from typing import NamedTuple

from nuvec._backends.cpu.checked import FIRST_BUFFER_TAG, SCRATCH_TAG, TAG_SHIFT, UNTAGGED, guards
from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime.frame import KernelBuilder, resolve
from nuvec._backends.cpu.runtime.native_driver import array_data
from nuvec._core.base.cpython import ARRAY_DTYPE, ARRAY_EXTENTS, ARRAY_RANK, ARRAY_STRIDES, DTYPE_ITEMSIZE

# The kernel's arguments. Then come a `Region` for each buffer, and the start and the bytes of each constant table.
FIRST_SLOT, FIRST_FAILURE, SINK, SCRATCH_BYTES, ARGS_BYTES, BUFFERS, TABLES, HEADER_WORDS = range(8)
SLOTS_PER_BUFFER = 3  # its tagged pointer, and the two ends of its memory
SINK_BYTES = 1 << 16  # more than any vector

_ADDRESS = (1 << TAG_SHIFT) - 1


class Region(NamedTuple):
    address: int
    nbytes: int
    argument: int  # the array whose own shape and strides give the bounds instead, or -1
    is_written: int


def bounds_module() -> Module:
    kernel = KernelBuilder(is_checked=False)
    fn, frame, bounds = kernel.fn, kernel.frame, kernel.args
    _define_locate(kernel.module.function("locate", ["ptr", "i64", "i64", "i64", "i64", "i64"], "i64", "noinline"))
    _define_reach(kernel.module.function("reach", ["ptr", "ptr", "i64", "ptr", "i64", "i64"], "i64"))
    frame.at(frames.BOUNDS).store(bounds)
    frame.at(frames.REACH).store(Value(fn, "ptr", 0, "@reach"))
    with fn.loop(0, bounds.at(BUFFERS).load()) as number:
        address, nbytes, argument = (_region(bounds, number).at(word).load() for word in range(3))
        start, slots = resolve(frame, address).convert("ptrtoint", "i64"), _slots(frame, bounds, number)
        for word, value in enumerate([start | ((number + FIRST_BUFFER_TAG) << TAG_SHIFT), start, start + nbytes]):
            slots.at(word).store(value)
        with fn.when((argument >= 0) & frame.at(frames.HOST).load().ne(0)):
            for word, end in enumerate(_ends(frame.at(frames.ARRAYS).load("ptr").at(argument).load("ptr")), 1):
                slots.at(word).store(end)
    return kernel.module


def _region(bounds: Value, number: Value) -> Value:
    return bounds.at(number * len(Region._fields) + HEADER_WORDS)


def _slots(frame: Value, bounds: Value, number: Value) -> Value:
    return frame.at(bounds.at(FIRST_SLOT).load() + number * SLOTS_PER_BUFFER + frames.SLOTS)


def _ends(array: Value) -> tuple[Value, Value]:
    fn, first = array.fn, array_data(array).convert("ptrtoint", "i64")
    low, high = fn.variable(first), fn.variable(first + ((array + ARRAY_DTYPE).load("ptr") + DTYPE_ITEMSIZE).load())
    with fn.loop(0, (array + ARRAY_RANK).load("i32").convert("sext", "i64")) as axis:
        extent, stride = ((array + field).load("ptr").at(axis).load() for field in (ARRAY_EXTENTS, ARRAY_STRIDES))
        low.set(low.get() + ((extent - 1) * stride).min(0))
        high.set(extent.eq(0).select(low.get(), high.get() + ((extent - 1) * stride).max(0)))
        fn.leave_if(extent.eq(0))
    return low.get(), high.get()


def _define_reach(fn: Function) -> None:
    """Gives the pointer to use for an access. If it is scattered, `place` holds a pointer for each lane, to replace."""
    own, place, how, mask, cell, cell_bytes = fn.params
    size, lanes = (how >> guards.SIZE_SHIFT) & 15, how >> guards.LANES_SHIFT

    def locate(pointer: Value, count: Value) -> Value:
        return fn.call("locate", [own, pointer, count, how & guards.WRITES, cell, cell_bytes], "i64")

    pointer = place.convert("ptrtoint", "i64")
    with fn.when(mask.eq(0)):
        fn.ret(locate(pointer, lanes * size))
    first, end = fn.variable(lanes), fn.variable(0)
    with fn.loop(0, lanes) as lane, fn.when((mask + lane).load("i8").ne(0)):
        with fn.when((how & guards.SCATTERED).ne(0)):
            place.at(lane).store(locate(place.at(lane).load(), size))
        first.set(first.get().min(lane))
        end.set(lane + 1)
    with fn.when((how & guards.SCATTERED).ne(0) | end.get().eq(0)):
        fn.ret(pointer & _ADDRESS)
    skipped = first.get() * size
    fn.ret(locate(pointer + skipped, end.get() * size - skipped) - skipped)


def _define_locate(fn: Function) -> None:
    """Gives the pointer without its tag if `count` bytes there are the kernel's own. Else fails, and gives the sink."""
    own, pointer, count, writes, cell, cell_bytes = fn.params
    frame = own.at(guards.FRAME).load("ptr")
    bounds, tag, place = frame.at(frames.BOUNDS).load("ptr"), pointer.binary("lshr", TAG_SHIFT), pointer & _ADDRESS
    buffers, culprit = bounds.at(BUFFERS).load(), fn.variable(0)

    def allow(low: Value, nbytes: Value, is_writable: Value | int) -> None:
        with fn.when((place >= low) & (place + count <= low + nbytes) & (writes <= is_writable)):
            fn.ret(place)
        culprit.set(place - low)

    with fn.when(tag.eq(UNTAGGED) & cell.ne(0)):
        allow(cell, cell_bytes, 1)
    with fn.when(tag.eq(UNTAGGED) & cell.eq(0)):
        allow(own.at(guards.ARGS).load(), bounds.at(ARGS_BYTES).load(), 0)
        with fn.loop(0, bounds.at(TABLES).load()) as number:
            table = _region(bounds, buffers).at(number * 2)
            allow(table.load(), table.at(1).load(), 0)
    with fn.when(tag.eq(SCRATCH_TAG)):
        allow(frame.at(frames.CALLER_SCRATCH).load(), bounds.at(SCRATCH_BYTES).load(), 1)
        allow(own.at(guards.SCRATCH).load() & _ADDRESS, bounds.at(SCRATCH_BYTES).load(), 1)
    number = tag - FIRST_BUFFER_TAG
    with fn.when((number >= 0) & (number < buffers)):
        low, high = (_slots(frame, bounds, number).at(word).load() for word in (1, 2))
        allow(low, high - low, _region(bounds, number).at(3).load())
    status, first_failure = frame.at(frames.STATUS), bounds.at(FIRST_FAILURE).load()
    with fn.when((status.load() >= 0) & (status.load() < first_failure)):  # a bad index is no excuse
        frame.at(frames.CULPRIT).store(culprit.get())
        status.store(first_failure + (number < buffers).select(tag, UNTAGGED) * 2 + writes)
    fn.ret(bounds.at(SINK).load())

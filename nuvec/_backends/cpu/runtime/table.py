"""Assembles the table that the native driver walks."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from math import prod
from typing import Protocol

import attrs
import numpy as np

from nuvec._backends.cpu.loader import Routine
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime import native_driver, threads
from nuvec._backends.cpu.runtime.binding import Native, bind_table, driver
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._backends.cpu.runtime.native_driver import Op
from nuvec._backends.timing import Label, Span
from nuvec._compiler.arena import aligned
from nuvec._compiler.explain import describe_step
from nuvec._compiler.language import Buffer, Work
from nuvec._core.base.context import context, profiling_threads
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import deferred, estimate, is_at_most, largest
from nuvec._core.base.templates import Later, Record
from nuvec._core.control.rare import LeftOut

_HOLD_GIL_NS = 20_000  # releasing the GIL costs more than a shorter program would give to other threads
_SPARE_BYTES = 1024  # of a result that is worth keeping for the next call
_CALL_NS = 20


class Frame:
    """A running program's frame, as Python sees it during a request."""

    def __init__(self, pointer: int) -> None:
        self.words = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int64))

    def view(self, address: int, shape: Shape, dtype: DType) -> NumpyArray:
        """The program's own memory, which lasts only as long as the request."""
        slot, offset = frames.split_address(address)
        if 0 in shape:
            return np.empty(shape, dtype)
        memory = ctypes.c_char * (prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, memoryview(memory.from_address(self.words[frames.SLOTS + slot] + offset)))


class Replanned(Protocol):
    """Takes the calls that come under another number of threads, and from `complete` on those that need rare code."""

    def __call__(self, *arrays: NumpyArray) -> tuple[NumpyArray, ...]: ...

    def complete(self, subject: str) -> None: ...


@attrs.frozen(eq=False)
class _Host:
    """Serves a program's requests to Python, and keeps alive what its table points to."""

    callbacks: Sequence[Callable[[Frame], None]]
    failures: Sequence[Failure]
    owned: Sequence[Routine | NumpyArray]
    steps: Later[list[tuple[Work, list[int]]]]  # with the places of their instructions
    table_words: int
    replanned: Replanned | None

    def __call__(self, pointer: int) -> None:
        frame = Frame(pointer)
        if status := frame.words[frames.STATUS]:
            failure = self.failures[status - 1]
            if failure.kind is not LeftOut or self.replanned is None:
                raise failure.error(frame.words[frames.CULPRIT])
            self.replanned.complete(failure.op_name)
        elif (request := frame.words[frames.REQUEST]) == frames.START_WORKERS:
            threads.start_workers()
        elif request != frames.FIND_COUNTERS:
            self.callbacks[request](frame)
        elif context.timings is not None:
            frame.words[frames.COUNTERS] = context.timings.counters(self, self.table_words, self._spans).ctypes.data

    def _spans(self) -> list[Span]:
        return [Span(Label(describe_step(step), step.lines), places) for step, places in self.steps.value if places]


class Table(Record):
    """The last slots hold the `arguments` arrays passed in, and then `new_arrays`, which each call returns."""

    def __init__(self, arguments: int = 0, new_arrays: Sequence[tuple[Shape, DType]] = ()) -> None:
        self._slots = native_driver.FIRST_ARRAY_SLOT + arguments + len(new_arrays)
        self.words = [0] * native_driver.HEADER_WORDS
        self.words[native_driver.NEW_ARRAYS] = len(new_arrays)
        for shape, dtype in new_arrays:
            self.words += [
                0 if is_at_most(prod(shape) * dtype.itemsize, _SPARE_BYTES) else -1,
                id(dtype),
                len(shape),
                *shape,
            ]
        self.words[native_driver.CODE] = len(self.words)
        self.scratch_bytes = 0
        self.failures: list[Failure] = []  # the plan's come first
        self._threads = threads.get_num_threads()
        self._callbacks: list[Callable[[Frame], None]] = []
        self._owned: list[Routine | NumpyArray] = []
        self._steps = Later(list[tuple[Work, list[int]]]())
        self._nanoseconds = self._shared_nanoseconds = 0.0  # estimates, on one thread and on all
        self._needs_gil_released = False
        self._places: list[int] = []

    def _instruction(self, op: Op, *words: int) -> int:
        position = len(self.words)
        self.words += [op, position + 2 + len(words), *words]
        self._places.append(position)
        return position

    @contextmanager
    def step(self, step: Work) -> Iterator[None]:
        """The profiler counts the instructions that are added in this block for the step."""
        first = len(self._places)
        yield
        self._steps.value.append((step, self._places[first:]))

    def addressing(self, step: Work, address: Callable[[Buffer, int], int]) -> Callable[[Buffer, int], int]:
        """How the calls of this step are to name an element of a buffer."""
        return address

    @property
    def speedup(self) -> float:
        """A guess at what threads gain on the calls so far."""
        return self._nanoseconds / (self._shared_nanoseconds or 1)

    def call(self, call: Call) -> None:
        self._instruction(Op.CALL, call.routine.address, call.tasks, self._threads_for(call), *call.args)

    def _threads_for(self, call: Call) -> int:
        """The most that may share the call, which is added to the table's needs and estimates."""
        most = 1 if threads.in_task.get() else deferred(_useful_threads, call.tasks, call.nanoseconds)
        self._owned.append(call.routine)
        self._nanoseconds += estimate(call.nanoseconds) + _CALL_NS
        self._shared_nanoseconds += (
            estimate(call.nanoseconds) / min(estimate(most), self._threads) + frames.PARALLEL_NS / 2
        )
        self._needs_gil_released |= not is_at_most(most, 1) or call.polls
        self.scratch_bytes = largest(self.scratch_bytes, call.scratch_bytes)
        bool(call.scratch_bytes <= frames.MAX_SCRATCH_BYTES)  # a guard: what fits now must fit for other sizes
        return most

    def parallel(self, tasks: int, reverse: bool, counter: int, private: slice, add_body: Callable[[], None]) -> None:
        """A task for each of the counter's values.

        Behind its kernels' scratch, a thread has a frame, and a worker its private buffers.
        """
        position, before = self._instruction(Op.PARALLEL, *[0] * 9), (self._nanoseconds, self._shared_nanoseconds)
        body, outer_scratch, self.scratch_bytes = len(self.words), self.scratch_bytes, 0
        planning = copy_context()  # unlike a flag, a context cannot stay set after Ctrl-C
        planning.run(threads.in_task.set, True)
        planning.run(add_body)
        nanoseconds, frame = self._nanoseconds - before[0], aligned(self.scratch_bytes)
        self._instruction(Op.REPEAT, int(min(nanoseconds, frames.POLL_INTERVAL_NS)))
        self._instruction(Op.STOP)
        (self._nanoseconds, self._shared_nanoseconds), self.scratch_bytes = before, outer_scratch
        kernel, end = Routine(driver()["kernel"], None), frame + aligned(8 * (frames.SLOTS + self._slots))
        args = body, counter, *((tasks - 1, -1) if reverse else (0, 1)), frame, end - private.start
        call = Call(kernel, args, tasks, tasks * nanoseconds, end)
        most, fits = self._threads_for(call), end + private.stop - private.start <= frames.WORKER_BYTES
        self.words[position + 1 : body] = len(self.words), kernel.address, tasks, most if fits else 1, *call.args

    def shift(self, slot: int, address: int, index: int, byte_stride: int) -> int:
        """The address moved on by a run-time index. It holds until the slot is used again."""
        self._instruction(Op.SHIFT, slot, address, index, byte_stride)
        return frames.address(slot, 0)

    def add_failures(self, failures: Sequence[Failure]) -> int:
        """The number by which native code reports the first."""
        self.failures += failures
        return len(self.failures) - len(failures) + 1

    def request(self, function: Callable[[Frame], None]) -> int:
        """The number by which native code asks the host to call the function."""
        self._callbacks.append(function)
        return len(self._callbacks) - 1

    def callback(self, function: Callable[[Frame], None]) -> None:
        self._instruction(Op.HOST, self.request(function))
        self._nanoseconds += _HOLD_GIL_NS

    def branch(self, flag: int, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        test = self._instruction(Op.UNLESS, 0, flag)
        if_true()
        skip = self._instruction(Op.JUMP)
        self.words[test + 2] = len(self.words)
        if_false()
        self.words[skip + 1] = len(self.words)

    @contextmanager
    def repeat(self, counter: int, count: int, step: int) -> Iterator[None]:
        self._instruction(Op.REWIND, counter, count, step)
        with self._loop() as top:
            self._instruction(Op.ADVANCE, counter, count, step, 0)
            yield
        self.words[top + 5] = len(self.words)

    @contextmanager
    def repeat_while(self, flag: int) -> Iterator[None]:
        with self._loop() as top:
            self._instruction(Op.UNLESS, 0, flag)
            yield
        self.words[top + 2] = len(self.words)

    @contextmanager
    def _loop(self) -> Iterator[int]:
        top, before = len(self.words), self._nanoseconds
        yield top
        back = self._instruction(Op.REPEAT, int(min(self._nanoseconds - before, frames.POLL_INTERVAL_NS)) + _CALL_NS)
        self.words[back + 1] = top
        self._needs_gil_released = True

    def bind(
        self,
        arena_bytes: int,
        scratch: int,
        constants: NumpyArray,
        replanned: Replanned | None = None,
    ) -> Native:
        """The function that runs this table. It allocates `arena_bytes` on each call; `scratch` is an offset there."""
        words = [*self.words, Op.STOP, len(self.words) + 2]
        header = {
            native_driver.SLOT_COUNT: self._slots,
            native_driver.ARENA_BYTES: arena_bytes,
            native_driver.CONSTANTS: constants.ctypes.data,
            native_driver.SCRATCH: scratch,
            native_driver.RELEASES_GIL: self._needs_gil_released or self._nanoseconds >= _HOLD_GIL_NS,
            native_driver.POOL: threads.pool().ctypes.data,
            native_driver.ARRAY_TYPE: id(np.ndarray),
            native_driver.PROFILERS: id(profiling_threads),
            native_driver.THREADS: self._threads if replanned and self._nanoseconds >= frames.PARALLEL_NS else 0,
        }
        for word, value in header.items():
            words[word] = value
        host = _Host(self._callbacks, self.failures, [*self._owned, constants], self._steps, len(words), replanned)
        return bind_table(np.array(words, np.int64), host, replanned)


def _useful_threads(tasks: int, nanoseconds: float) -> int:
    return max(1, int(min(tasks, 2 * nanoseconds / frames.PARALLEL_NS)))

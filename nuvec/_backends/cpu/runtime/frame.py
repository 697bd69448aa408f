"""How the driver and kernels talk.

A kernel is `kernel(args, frame, begin, end, scratch)` and does the tasks from `begin` up to `end`. `args` points to
its 64-bit arguments in the program's table, which never changes. `frame` belongs to one call of the program and holds
its status and a base pointer (slot) for each buffer. `scratch` is 64-byte aligned memory of the running thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nuvec._backends.cpu.checked import CHECKED, SCRATCH_TAG, TAG_SHIFT
from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.loader import Routine
from nuvec._core.base.errors import TooLargeError
from nuvec._core.base.lazy import imported
from nuvec._core.base.sizes import estimate

# Words of a frame.
STATUS = 0  # 0, the number of the check that failed, or RAISED
CULPRIT = 1  # the value that failed the check
POLL = 2  # `poll(frame, scratch)` lets Python see signals and gives the status
THREAD_STATE = 3
HOST = 4  # the Python callable that serves requests, or null if the run must not touch Python
REQUEST = 5
CALLER_SCRATCH = 6  # tells the calling thread from the workers
FUEL = 7  # estimated nanoseconds left until the next poll
COUNTERS = 8  # while profiling: for each instruction, at its place, its nanoseconds and then its count
ARRAYS, BOUNDS, REACH = 9, 10, 11  # for the checked mode: the call's ndarrays, and see `checked.bounds`
SLOTS = 12

RAISED = -1  # a Python exception is pending
START_WORKERS, FIND_COUNTERS = -1, -2  # the requests that are not a callback's number
POLL_INTERVAL_NS = 20_000_000
MAX_SCRATCH_BYTES = 4 << 20  # of one kernel
WORKER_BYTES = 24 << 20  # a worker's scratch, which also holds the frame and temporaries of a parallel loop's body
PARALLEL_NS = 8_000  # less work than this is not worth sharing, and each further thread needs half as much again
BALANCED = 0.85  # the share of the time in which each thread should have a task

_OFFSET_BITS = 42
_BIAS = 1 << (_OFFSET_BITS - 1)  # an input with a negative stride has elements before its first


def address(slot: int, byte_offset: int) -> int:
    """One argument word that names a place in a buffer."""
    if not -_BIAS <= estimate(byte_offset) < _BIAS:
        raise TooLargeError("allocate", f"a buffer needs over {_BIAS >> 40} TiB; check the shapes that are broadcast")
    return (slot << _OFFSET_BITS) + _BIAS + byte_offset


def split_address(word: int) -> tuple[int, int]:
    return word >> _OFFSET_BITS, (word & (2 * _BIAS - 1)) - _BIAS


def resolve(frame: Value, word: Value) -> Value:
    return frame.at((word >> _OFFSET_BITS) + SLOTS).load("ptr") + ((word & (2 * _BIAS - 1)) - _BIAS)


class Call(NamedTuple):
    """One run of a kernel. Its tasks are independent, and may be shared out in any ranges."""

    routine: Routine
    args: Sequence[int]
    tasks: int
    nanoseconds: float  # a rough time on one core, which decides on threads
    scratch_bytes: int = 0
    polls: bool = False  # has loops of its own, in which it lets Python see signals


class KernelBuilder:
    """A module with the function that a kernel's `@njit` shell inlines."""

    def __init__(self, *, is_checked: bool = CHECKED) -> None:
        self.module = Module()
        if is_checked:
            self.module = imported("nuvec._backends.cpu.checked.guards").GuardedModule(REACH)
        self.fn = self.module.function("body", ["i64"] * 5, attributes="alwaysinline")
        args, frame, self.begin, self.end, scratch = self.fn.params
        self.args, self.frame, self.scratch = (word.convert("inttoptr", "ptr") for word in (args, frame, scratch))
        self._thread, self._taken, self._tag = self.scratch, 0, is_checked * SCRATCH_TAG << TAG_SHIFT
        if is_checked:
            self.scratch = (scratch | self._tag).convert("inttoptr", "ptr")

    def next_integer(self) -> Value:
        self._taken += 1
        return self.args.at(self._taken - 1).load()

    def remaining(self) -> Value:
        """A pointer to the arguments that have not been taken."""
        return self.args.at(self._taken)

    def next_pointer(self) -> Value:
        return resolve(self.frame, self.next_integer())

    def caller_scratch(self) -> Value:
        """The calling thread's scratch, in which one call can leave data for all threads of the next."""
        return (self.frame.at(CALLER_SCRATCH).load() | self._tag).convert("inttoptr", "ptr")

    def poll(self) -> Value:
        """Let Python see signals, and give the call's status."""
        return self.fn.call(self.frame.at(POLL).load("ptr"), [self.frame, self._thread], "i64")

    def fail(self, number: Value, culprit: Value) -> None:
        """Report a failed check, unless the call has failed already."""
        with self.fn.when(self.frame.at(STATUS).load().eq(0)):
            self.frame.at(CULPRIT).store(culprit)
            self.frame.at(STATUS).store(number)

"""Runs a plan on a GPU. A run of several kernels is one CUDA graph, which finds the call's buffers through a frame."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np

from nuvec._backends.cuda.driver import DenseArray, Driver, Loaded
from nuvec._backends.cuda.kernels import frame as frames
from nuvec._backends.cuda.kernels.builder import KernelCall
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._backends.cuda.memory import DeviceArray, Queue, pooled_size
from nuvec._backends.cuda.schedule import CONSTANTS, Conditional, Counted, Library, Run, Schedule, Stage
from nuvec._backends.timing import Label
from nuvec._compiler.explain import describe_step
from nuvec._compiler.in_place import NOT_WRITTEN, undo_writes
from nuvec._compiler.language import Callback, Foreign, Plan, View, Work, all_steps
from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context, profiling_threads
from nuvec._core.base.cpython import attribute_references
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import Error, InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.control.user_kernel import UserKernel
from nuvec._core.graph.node import Type

if TYPE_CHECKING:
    from nuvec._backends.cuda.backend import CudaBackend

_REPORT_WORDS = 512
_LOOKS = range(200)  # at a report, between questions to the driver, which cost more but let other threads run
_USER_THREADS = 256


class Reports:
    """Words of the host's memory, in which a call tells that its checks have passed while its other kernels run on."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._tickets = driver, count(1)
        self._first = driver.allocate_mapped(8 * _REPORT_WORDS)
        self._words = (ctypes.c_int64 * _REPORT_WORDS).from_address(self._first)
        ctypes.memset(self._first, 0, 8 * _REPORT_WORDS)

    def take(self) -> tuple[int, int]:
        """A ticket, and the address for its report."""
        ticket = next(self._tickets)
        return ticket, self._first + ticket % _REPORT_WORDS * 8

    def has_passed(self, ticket: int, stream: int) -> bool:
        """False if a check failed, or if another call has taken the word since."""
        words, place = self._words, ticket % _REPORT_WORDS
        while True:
            for _ in _LOOKS:
                if words[place] == ticket:
                    return True
            if abs(words[place]) >= ticket or self._driver.is_idle(stream):  # other threads may keep it busy
                return bool(words[place] == ticket)


class _Frame:
    """A frame on the device, and the graphs that know its address. It serves one call at a time, on one stream."""

    def __init__(self, queue: Queue, slots: int) -> None:
        self.allocation = queue.allocate(pooled_size(8 * (frames.SLOTS + slots)))
        self.graphs: dict[int, Callable[[int], None]] = {}


class CudaProgram:
    def __init__(self, backend: CudaBackend, plan: Plan, misaligned: Collection[int] = ()) -> None:
        self.plan, self.results, self._backend = plan, plan.results, backend
        self.schedule = schedule = Schedule(plan, misaligned, may_use_cublas=backend.driver.has_cublas)
        queue = backend.queue()
        self.functions = {call.source: backend.function(call.source) for call in schedule.calls}
        self._constants = backend.upload(np.frombuffer(plan.constants, np.uint8), queue) if plan.constants else None
        self._output_sizes = [pooled_size(array_type.nbytes) for array_type in plan.outputs]
        self._arena_size = pooled_size(schedule.arena_bytes) if schedule.arena_bytes else 0
        self._needs_frame = bool(plan.failures) or any(len(run.calls) > 1 for run in schedule.runs)
        self._idle_frames: defaultdict[Queue, list[_Frame]] = defaultdict(list)

    def run(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        arrays = self.prepare(inputs, [False] * len(self.plan.reuses))
        self.native(*arrays)
        return [arrays[place] for place in self.results]

    def owns_memory(self, value: DeviceArray) -> bool:
        """Whether no view, other library or other stream can see it."""
        is_alone = attribute_references(value, "allocation") == 1 and not hasattr(value, "exported")
        memory = value.allocation
        is_seen = memory.readers or memory.is_exported or memory.lender is not None
        return is_alone and not is_seen and memory.queue is self._backend.queue()

    def prepare(self, inputs: Sequence[DeviceArray], donated: Sequence[bool]) -> list[DeviceArray]:
        queue, given = self._backend.queue(), {}
        for reuse, is_donated in zip(self.plan.reuses, donated, strict=True):
            old = inputs[reuse.input]
            given[reuse.output] = old if is_donated else self._backend.dense(old, self.plan.outputs[reuse.output])
        outputs = [given.get(number) or queue.new_array(size) for number, size in enumerate(self._output_sizes)]
        for written, _ in (pair for reuse in self.plan.reuses for pair in reuse.saved):
            queue.driver.upload_words(outputs[written].address, [NOT_WRITTEN], queue.stream)
        return [*inputs, *outputs]

    def native(self, *arrays: DeviceArray) -> tuple[()]:
        """Returns as soon as the work is queued, its checks have passed, and the host has done its steps."""
        if not profiling_threads or context.timings is None:
            self._queue_call(arrays)
        else:
            with context.timings.timing(self._label, lambda: self._backend.synchronize(None)):
                self._queue_call(arrays)
        return ()

    def undo(self, arrays: Sequence[DeviceArray]) -> None:
        """On the host, since it is rare."""
        outputs, backend = arrays[len(self.plan.tape.input_types) :], self._backend
        for reuse in self.plan.reuses:
            numbers = (reuse.output, *chain(*reuse.saved))
            copies = {number: backend.to_host(outputs[number], self.plan.outputs[number]) for number in numbers}
            undo_writes(reuse, copies.__getitem__)
            target = outputs[reuse.output]
            backend.driver.upload(target.address, copies[reuse.output], target.allocation.queue.stream)

    @cached_property
    def _label(self) -> Label:
        """The profiler times whole calls, since their kernels run as one graph."""
        steps = [step for step in all_steps(self.plan.steps) if isinstance(step, Work)]
        name = describe_step(steps[0]) if len(steps) == 1 else f"a whole call of {len(steps)} kernels"
        lines = dict.fromkeys(line for step in steps for line in step.lines)
        return Label(f"{name}, on {self._backend.device}", tuple(lines))

    def _queue_call(self, arrays: Sequence[DeviceArray]) -> None:
        queue, constants = self._backend.queue(), self._constants
        for value in arrays if constants is None else (*arrays, constants):
            if value.allocation.queue is not queue:
                queue.read(value.allocation)
        arena = queue.allocate(self._arena_size) if self._arena_size else None
        ticket, report = self._backend.reports.take() if self.plan.failures else (0, 0)
        slots = [arena.address if arena else 0, constants.address if constants else 0, report]
        slots += [array.address for array in arrays]
        frame = self._take_frame(queue, ticket, slots) if self._needs_frame else None
        try:
            execution = _Execution(self, queue, slots, frame)
            execution.run(self.schedule.stages)
            if ticket and not self._backend.reports.has_passed(ticket, queue.stream):
                execution.raise_failure()
        finally:
            if frame is not None:
                self._idle_frames[queue].append(frame)

    def _take_frame(self, queue: Queue, ticket: int, slots: Sequence[int]) -> _Frame:
        """The stream orders this upload after the kernels of the call before, which read the same frame."""
        try:
            frame = self._idle_frames[queue].pop()
        except IndexError:
            frame = _Frame(queue, len(slots))
        queue.driver.upload_words(frame.allocation.address, [*[0] * frames.TICKET, ticket, *slots], queue.stream)
        return frame


class _Execution:
    """One call of a program."""

    def __init__(self, program: CudaProgram, queue: Queue, slots: Sequence[int], frame: _Frame | None) -> None:
        self._program, self._queue, self._slots, self._frame = program, queue, slots, frame
        self._frame_address = frame.allocation.address if frame else 0

    def run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            match stage:
                case Run():
                    self._run_calls(stage)
                case Counted():
                    self._run_counted(stage)
                case Conditional(repeats=True):
                    while self._read(stage.flag):
                        self.run(stage.if_true)
                case Conditional():
                    self.run(stage.if_true if self._read(stage.flag) else stage.if_false)
                case Library(gemm, out):
                    a, b = (self._resolved(factor.address) for factor in (gemm.product.a, gemm.product.b))
                    gemm.run(a, b, self._resolved(out), self._queue.stream)
                case Callback():
                    self.raise_failure()
                    self._call_back(stage)
                case Foreign(UserKernel() as user_kernel):
                    self.raise_failure()
                    inputs = [
                        self._dense(view) if view.layout.shape else self._download(view)[()] for view in stage.inputs
                    ]
                    _launch_user_kernel(user_kernel, inputs, list(map(self._dense, stage.outputs)), self._queue)

    def raise_failure(self) -> None:
        if failures := self._program.plan.failures:
            words = np.empty(frames.SLOTS, np.int64)
            self._queue.driver.download(words, self._frame_address, self._queue.stream)
            if report := frames.reported_failure(words.tolist()):
                raise failures[report[0] - 1].error(report[1])

    def _call_back(self, step: Callback) -> None:
        results = step.function(*map(self._download, step.inputs))
        self._queue.driver.activate()
        for view, result in zip(step.outputs, results if step.outputs else (), strict=True):
            stored = np.ascontiguousarray(result, view.buffer.dtype).reshape(view.layout.shape)
            if stored.size:
                self._queue.driver.upload(self._dense(view).address, stored, self._queue.stream)

    def _run_calls(self, run: Run) -> None:
        if len(run.calls) == 1:
            self._launch(run.calls[0])
            return
        assert self._frame is not None
        graphs = self._frame.graphs
        if run.number not in graphs:
            launches = [(self._loaded(call), self._words(call, self._in_frame)) for call in run.calls]
            graphs[run.number] = self._queue.driver.graph(launches)
        graphs[run.number](self._queue.stream)

    def _run_counted(self, loop: Counted) -> None:
        limit = loop.limit if isinstance(loop.limit, int) else int(self._read(loop.limit))
        self._launch(loop.start._replace(args=(*loop.start.args[:-1], limit)) if loop.reverse else loop.start)
        for _ in range(limit):
            self.run(loop.body)

    def _launch(self, call: KernelCall) -> None:
        self._queue.driver.launch(self._loaded(call), self._words(call, self._resolved), self._queue.stream)

    def _loaded(self, call: KernelCall) -> Loaded:
        return Loaded(self._program.functions[call.source], call.blocks, call.threads)

    def _words(self, call: KernelCall, word: Callable[[Address], int]) -> list[int]:
        return [self._frame_address, *[word(arg) if isinstance(arg, Address) else arg for arg in call.args]]

    def _resolved(self, address: Address) -> int:
        return self._slots[address.slot] + address.offset

    def _in_frame(self, address: Address) -> int:
        return self._resolved(address) if address.slot == CONSTANTS else address.word()

    def _dense(self, view: View) -> DenseArray:
        array_type = Type(view.layout.shape, view.buffer.dtype, self._queue.device)
        return DenseArray(self._resolved(self._program.schedule.start(view)), array_type)

    def _download(self, view: View) -> NumpyArray:
        result = np.empty(view.layout.shape, view.buffer.dtype)
        if result.size:
            self._queue.driver.download(result, self._dense(view).address, self._queue.stream)
        return result

    def _read(self, view: View) -> Any:
        """A value that steers the program. After a failure it may be anything."""
        self.raise_failure()
        return self._download(view).item()


def _launch_user_kernel(kernel: UserKernel, inputs: Sequence[Any], outputs: Sequence[DenseArray], queue: Queue) -> None:
    """A user's `@cuda.jit` function."""
    for address, array_type in outputs:
        if array_type.size:
            queue.driver.clear(address, array_type.nbytes, queue.stream)
    if kernel.grid is not None:
        grid = tuple(kernel.grid([output.array_type for output in outputs]))
    elif size := outputs[0].array_type.size:
        grid = ceil_div(size, _USER_THREADS), min(size, _USER_THREADS)
    else:
        return
    try:
        queue.driver.launch_foreign(kernel, (grid[0], grid[1]), [*inputs, *outputs], queue.stream)
    except Error:
        raise
    except Exception as error:
        raise InvalidValueError(kernel.name, f"the kernel could not run on the grid {grid}: {error}") from error

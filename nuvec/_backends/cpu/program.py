"""A plan as one native function."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from nuvec._backends.cpu.checked import CHECKED
from nuvec._backends.cpu.kernels.gemm import matmul_call
from nuvec._backends.cpu.kernels.launches import launch_call, scatter_calls
from nuvec._backends.cpu.kernels.tasks import job_call
from nuvec._backends.cpu.runtime import native_driver
from nuvec._backends.cpu.runtime.binding import Native
from nuvec._backends.cpu.runtime.frame import BALANCED, MAX_SCRATCH_BYTES, WORKER_BYTES, address
from nuvec._backends.cpu.runtime.table import Frame, Table
from nuvec._backends.cpu.runtime.threads import get_num_threads, start_workers
from nuvec._backends.cpu.target import target
from nuvec._backends.host_memory import POOLED_BYTES, allocate, owns_memory
from nuvec._compiler.arena import aligned
from nuvec._compiler.in_place import NOT_WRITTEN, undo_writes
from nuvec._compiler.language import (
    Branch,
    Buffer,
    Callback,
    CustomCall,
    Foreign,
    Launch,
    Matmul,
    Plan,
    Repeat,
    Shift,
    Step,
    View,
    While,
    Work,
)
from nuvec._core.base.dtypes import NumpyArray, int64, uint8
from nuvec._core.base.errors import Failure
from nuvec._core.base.forks import fork
from nuvec._core.base.layout import ceil_div
from nuvec._core.base.lazy import imported
from nuvec._core.base.sizes import estimate, largest, smallest
from nuvec._core.base.templates import Later, Record
from nuvec._core.control.lists import split
from nuvec._kernels.serial import serial_job
from nuvec._kernels.tasks import jobs_of

_MALLOC_ARENA_BYTES = 120 << 10  # below the size at which malloc maps fresh pages
_MAX_PRIVATE_BYTES = WORKER_BYTES - 2 * MAX_SCRATCH_BYTES
# Tuned to the CPU, so no other device shares them.
_OWN_KERNELS = ("attention", "convolution", "elimination", "lapack", "quantized", "sorting")


class Assembly(Record):
    """A plan's table, and the places of its arrays. Nothing is bound yet, so sizes may be symbolic."""

    def __init__(self, plan: Plan) -> None:
        self.plan, arguments = plan._replace(steps=()), len(plan.tape.input_types)
        # The records of writes in place share one array, since a step may have hundreds.
        records = [number for reuse in plan.reuses for number in chain(*reuse.saved)]
        *starts, record_bytes = accumulate((aligned(plan.outputs[number].nbytes) for number in records), initial=0)
        self.record_starts = dict(zip(records, starts, strict=True))
        reused = [reuse.output for reuse in plan.reuses]
        others = sorted(set(range(len(plan.outputs))) - {*reused, *records})
        large = reused + [number for number in others if plan.outputs[number].estimated.nbytes >= POOLED_BYTES]
        small = [number for number in others if plan.outputs[number].estimated.nbytes < POOLED_BYTES]
        self.pooled: list[tuple[Any, ...]] = [plan.outputs[number][:2] for number in large]
        self.returned = len(small)
        self.records_place = arguments + len(large)
        self.pooled += [((record_bytes // 8,), int64)] if records else []
        passed = arguments + len(self.pooled)
        self.output_places = {number: place for place, number in enumerate(large, arguments)}
        self.output_places |= {number: place for place, number in enumerate(small, passed)}
        places = self.output_places | dict.fromkeys(records, self.records_place)
        self.assembler = Later(_Assembler(plan, places, self.record_starts, passed, small))
        self.table = self.assembler.value.table()
        self.arena_bytes = plan.arena_bytes + self.table.scratch_bytes
        if estimate(self.arena_bytes) > _MALLOC_ARENA_BYTES:
            self.pooled.append(((self.arena_bytes,), uint8, True))
            self.output_places |= {number: self.output_places[number] + 1 for number in small}
            self.arena_bytes = native_driver.PASSED_IN
        self.results = [r if r < arguments else self.output_places[r - arguments] for r in plan.results]


class CpuProgram:
    """`native(*inputs, *pooled)` runs it, where `pooled` are new arrays, with the arguments of `allocate` listed here.

    It gives a tuple of the `returned` small outputs. `results` are places among its arguments followed by those.
    """

    def __init__(self, plan: Plan, assembly: Assembly | None = None) -> None:
        made = assembly or Assembly(plan)
        self.plan, self.pooled, self.returned, self.results = plan, made.pooled, made.returned, made.results
        self._output_places, self._records_place = made.output_places, made.records_place
        self._record_starts = made.record_starts
        self._marks = np.array([*made.record_starts.values()][::2], np.intp) // 8  # the first of each record's places
        self.native = _bind(plan, made.table, made.arena_bytes, _Replanned(made.assembler))

    def run(self, inputs: Sequence[NumpyArray]) -> list[NumpyArray]:
        arrays = self.prepare(inputs, [False] * len(self.plan.reuses))
        arrays += self.native(*arrays)
        return [arrays[place] for place in self.results]

    owns_memory = staticmethod(owns_memory)

    def prepare(self, inputs: Sequence[NumpyArray], donated: Sequence[bool]) -> list[NumpyArray]:
        if not donated:
            return [*inputs, *[allocate(*kind) for kind in self.pooled]]
        arrays = list(inputs)
        for reuse, is_donated, kind in zip(self.plan.reuses, donated, self.pooled, strict=False):
            arrays.append(inputs[reuse.input] if is_donated else allocate(*kind))
            if not is_donated:
                arrays[-1][...] = inputs[reuse.input]
        arrays += [allocate(*kind) for kind in self.pooled[len(donated) :]]
        arrays[self._records_place][self._marks] = NOT_WRITTEN
        return arrays

    def undo(self, arrays: Sequence[NumpyArray]) -> None:
        def output(number: int) -> NumpyArray:
            if number not in self._record_starts:
                return arrays[self._output_places[number]]
            shape, dtype, _ = self.plan.outputs[number]
            return np.ndarray(shape, dtype, arrays[self._records_place], self._record_starts[number])

        for reuse in self.plan.reuses:
            undo_writes(reuse, output)


def standalone(plan: Plan) -> tuple[NumpyArray, Sequence[Failure], Native]:
    """For the driver's `standalone`, which takes all inputs and outputs: the table, its failures, and their owner."""
    inputs = len(plan.tape.input_types)
    places = {number: inputs + number for number in range(len(plan.outputs))}
    table = _Assembler(plan, places, {}, inputs + len(places), ()).table()
    if table.speedup > 1:
        start_workers()  # the table cannot ask for them
    native: Any = _bind(plan, table, plan.arena_bytes + table.scratch_bytes, None)
    words, host, *_ = native.__self__
    return words, host.failures, native


def _bind(plan: Plan, table: Table, arena_bytes: int, replanned: _Replanned | None) -> Native:
    return table.bind(arena_bytes, plan.arena_bytes, np.frombuffer(plan.constants, uint8).copy(), replanned)


class _Replanned:
    """Runs a program under other numbers of threads than it was made for, with tasks that are cut anew for each.

    It also runs a fuller plan, once a run has reached rare code that the first plan left out.
    """

    def __init__(self, assembler: Later[_Assembler]) -> None:
        self._assembler = assembler
        self._by_threads: dict[int, tuple[Native, int]] = {}

    def complete(self, subject: str) -> None:
        assembler = copy(self._assembler.value)
        if assembler.plan.completed is not None:
            assembler.plan = assembler.plan.completed(subject)
            assert assembler.plan.results == self._assembler.value.plan.results
        self._assembler, self._by_threads = Later(assembler), {}

    def __call__(self, *arrays: NumpyArray) -> tuple[NumpyArray, ...]:
        by_threads, assembler, threads = self._by_threads, self._assembler.value, get_num_threads()
        if threads not in by_threads:
            table = copy(assembler).table()  # a copy, since other threads may be here too
            replanned = None if assembler.plan.completed is None else self
            arena_bytes = max(assembler.plan.arena_bytes + table.scratch_bytes, POOLED_BYTES)  # pooled, so aligned
            by_threads[threads] = _bind(assembler.plan, table, native_driver.PASSED_IN, replanned), arena_bytes
        native, arena_bytes = by_threads[threads]
        if len(arrays) > assembler.arguments and arrays[-1].size >= arena_bytes:
            return native(*arrays)
        return native(*arrays[: assembler.arguments], allocate((arena_bytes,), uint8, True))


class _Assembler(Record):
    """Writes a plan's table, for the present number of threads. `returned` are the outputs that are no `arguments`.

    `starts` are in bytes, for the outputs that share an argument.
    """

    def __init__(
        self,
        plan: Plan,
        output_places: Mapping[int, int],
        starts: Mapping[int, int],
        arguments: int,
        returned: Sequence[int],
    ) -> None:
        self.plan, self.arguments, self._output_places, self._starts = plan, arguments, output_places, starts
        self._new_arrays = [plan.outputs[number][:2] for number in returned]
        self._private: Collection[Buffer] = ()  # of the parallel loop whose body is being added

    def table(self) -> Table:
        arrays = self.arguments, self._new_arrays
        if CHECKED:
            table: Table = imported("nuvec._backends.cpu.checked.table").CheckedTable(*arrays, self.plan)
        else:
            table = Table(*arrays)
        table.add_failures(self.plan.failures)
        self._add(table, self.plan.steps)
        return table

    def _address(self, buffer: Buffer, offset: int) -> int:
        root, byte_offset = buffer.root, offset * buffer.dtype.itemsize
        if root.home in ("arena", "fused"):
            slot = native_driver.PRIVATE_SLOT if root in self._private else native_driver.ARENA_SLOT
            return address(slot, root.place + byte_offset)
        if root.home == "constants":
            return address(native_driver.CONSTANTS_SLOT, root.place + byte_offset)
        if root.home == "input":
            return address(native_driver.FIRST_ARRAY_SLOT + root.place, byte_offset)
        slot = native_driver.FIRST_ARRAY_SLOT + self._output_places[root.place]
        return address(slot, self._starts.get(root.place, 0) + byte_offset)

    def _start(self, view: View) -> int:
        return self._address(view.buffer, view.layout.offset)

    def _add(self, table: Table, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Repeat() if span := self._span_if_parallel(step):
                    self._private, body = step.private, partial(self._add, table, step.body)
                    table.parallel(step.tasks, step.reverse, self._start(step.counter), span, body)
                    self._private = ()
                case Repeat():
                    with table.repeat(self._start(step.counter), self._start(step.limit), -1 if step.reverse else 1):
                        self._add(table, step.body)
                case While():
                    with table.repeat_while(self._start(step.flag)):
                        self._add(table, step.body)
                case Branch():
                    sides = (partial(self._add, table, body) for body in (step.if_true, step.if_false))
                    table.branch(self._start(step.flag), *sides)
                case _:
                    with table.step(step):
                        self._add_work(table, step)

    def _span_if_parallel(self, loop: Repeat) -> slice | None:
        """Its private part of the arena, if threads do better to share its iterations than each kernel of its body."""
        if estimate(loop.tasks) < 2 or self._private:
            return None
        start, stop = smallest(*(b.place for b in loop.private)), largest(*(b.place + b.nbytes for b in loop.private))
        speedup, trial = estimate(loop.tasks) / ceil_div(estimate(loop.tasks), get_num_threads()), Table()
        if speedup < BALANCED * get_num_threads():
            self._add(trial, loop.body)
        return slice(start, stop) if stop - start <= _MAX_PRIVATE_BYTES and speedup >= trial.speedup else None

    def _add_work(self, table: Table, step: Work) -> None:
        locate = table.addressing(step, self._address)

        def start(view: View) -> int:
            return locate(view.buffer, view.layout.offset)

        def factor(view: View, shifts: Sequence[Shift], slot: int) -> int:
            first = start(view)
            for index, stride in shifts:
                first = table.shift(slot, first, self._start(index), stride * view.buffer.dtype.itemsize)
            return first

        match step:
            case Launch() if step.kernel.mode == "serial":
                table.call(job_call(serial_job(step), start))
            case Launch() if step.kernel.mode == "ordered":
                for call in scatter_calls(step, locate):
                    table.call(call)
            case Launch():
                table.call(launch_call(step, locate))
            case Matmul():
                a, b = map(factor, (step.a, step.b), step.shifts, native_driver.SHIFTED_SLOTS)
                table.call(matmul_call(step, a, b, locate))
            case CustomCall() if step.prim.kernels in _OWN_KERNELS:
                for call in imported(f"nuvec._backends.cpu.kernels.{step.prim.kernels}").calls(step, start):
                    table.call(call)
            case CustomCall():
                for job in jobs_of(step, target().vector_bytes):
                    table.call(job_call(job, start))
            case Callback():
                table.callback(partial(_call_back, step, [start(view) for view in (*step.inputs, *step.outputs)]))
            case Foreign():
                with fork.lock:  # it imports Numba, and compiles
                    from nuvec._backends.cpu.kernels.user_kernels import add_foreign_call

                    add_foreign_call(table, step, start)


def _call_back(step: Callback, addresses: Sequence[int], frame: Frame) -> None:
    pairs = zip(addresses, (*step.inputs, *step.outputs), strict=True)
    arrays = [frame.view(place, view.layout.shape, view.buffer.dtype) for place, view in pairs]
    inputs, outputs = split(arrays, len(step.inputs))
    if not outputs:  # a user's callback, which may keep its arguments
        step.function(*(array.copy() for array in inputs))
        return
    for output, result in zip(outputs, step.function(*inputs), strict=True):
        output[...] = np.reshape(result, output.shape)

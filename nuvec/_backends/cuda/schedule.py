"""Turns a plan's steps into runs of kernel calls, and the steps between them that need the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple, TypeAlias

from nuvec._backends.cuda.cublas import Gemm
from nuvec._backends.cuda.kernels import frame, sorting
from nuvec._backends.cuda.kernels.body import Site, needs_sound_input
from nuvec._backends.cuda.kernels.builder import WARP, GpuBuilder, KernelCall, Source
from nuvec._backends.cuda.kernels.factors import Product
from nuvec._backends.cuda.kernels.frame import RUN_ALIGNMENT, Address
from nuvec._backends.cuda.kernels.maps import map_call
from nuvec._backends.cuda.kernels.products import matmul_calls
from nuvec._backends.cuda.kernels.reductions import columns_call, rows_call
from nuvec._backends.cuda.kernels.scatters import scatter_calls
from nuvec._backends.cuda.kernels.tasks import job_call
from nuvec._compiler.arena import aligned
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
    Step,
    View,
    While,
    all_steps,
    touched,
)
from nuvec._core.base.dtypes import int64
from nuvec._core.primitives.sorting import SORT_WORDS
from nuvec._kernels.serial import serial_job
from nuvec._kernels.tasks import jobs_of

_MAX_BLOCKS, _MAX_THREADS = 1024, 256
_MAX_INSTRUCTIONS = 700  # a long kernel has many registers, which would slow its neighbours down
_MAX_PARTS = 8


class Chain(NamedTuple):
    """Calls that follow one another, and the pieces of memory that they use."""

    calls: Sequence[KernelCall]
    reads: Collection[Hashable]
    writes: Collection[Hashable]


def in_waves(chains: Sequence[Chain]) -> list[KernelCall]:
    """A wave's kernels are independent. Each chain starts in the first after those whose work it reads or overwrites.

    A launch costs more than a small kernel does. So those of a wave merge into one, each with a range of its blocks.
    """
    waves: defaultdict[int, list[KernelCall]] = defaultdict(list)
    readable: defaultdict[Hashable, int] = defaultdict(int)
    writable: defaultdict[Hashable, int] = defaultdict(int)
    for calls, reads, writes in chains:
        first = max([0, *(readable[piece] for piece in reads), *(writable[piece] for piece in writes)])
        for wave, call in enumerate(calls, first):
            waves[wave].append(call)
        for piece in (*reads, *writes):
            writable[piece] = max(writable[piece], first + len(calls))
        for piece in writes:
            readable[piece] = first + len(calls)
    return [call for wave in sorted(waves) for call in _merged_calls(waves[wave])]


def _merged_calls(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """In an order that makes equal waves share their machine code."""
    small = sorted(filter(_can_merge, calls), key=lambda call: call.source.key)
    groups = [small[first : first + _MAX_PARTS] for first in range(0, len(small), _MAX_PARTS)]
    merged = [_merged(group) if len(group) > 1 else group[0] for group in groups]
    return [call for call in calls if not _can_merge(call)] + merged


def _can_merge(call: KernelCall) -> bool:
    """Spare threads of a merged launch end at once, which is safe beside barriers and shuffles only for whole warps."""
    (part,) = call.source.parts
    if call.threads % WARP and part.cooperates:
        return False
    return len(part.code) <= _MAX_INSTRUCTIONS and call.blocks <= _MAX_BLOCKS and call.threads <= _MAX_THREADS


def _merged(calls: Sequence[KernelCall]) -> KernelCall:
    args, blocks = [], 0
    for call in calls:
        args += [blocks, blocks + call.blocks, call.threads, *call.args]
        blocks += call.blocks
    key, parts = "\n".join(call.source.key for call in calls), [call.source.parts[0] for call in calls]
    source = Source("merged_kernel", _MAX_THREADS, key, parts)
    return KernelCall(source, blocks, max(call.threads for call in calls), tuple(args))


ARENA, CONSTANTS, REPORT, FIRST_ARRAY = range(4)  # slots; the arrays are the inputs, then the outputs

_BUILDERS = {"map": map_call, "rows": rows_call, "columns": columns_call}
_MAX_UNROLLED_CALLS = 1024
_MAX_OWN_BYTES, _MAX_OWN_TOTAL = 1 << 20, 16 << 20
_SHARED_ARENA, _SCRATCH, _STATUS = "arena", "scratch", "status"  # pieces of memory that are not one buffer


class Run(NamedTuple):
    """Kernels that follow one another."""

    number: int
    calls: Sequence[KernelCall]


class Counted(NamedTuple):
    """`start` sets the counter to a step before its first value, and the body begins by moving it."""

    limit: int | View
    reverse: bool
    start: KernelCall
    body: Sequence[Stage]


class Conditional(NamedTuple):
    flag: View
    if_true: Sequence[Stage]
    if_false: Sequence[Stage]
    repeats: bool


class Library(NamedTuple):
    gemm: Gemm
    out: Address


Stage: TypeAlias = Run | Counted | Conditional | Library | Callback | Foreign


class Schedule:
    """Needs no device. Inputs are aligned unless their number is in `misaligned`."""

    def __init__(self, plan: Plan, misaligned: Collection[int] = (), *, may_use_cublas: bool = False) -> None:
        self._plan, self._misaligned, self._may_use_cublas = plan, misaligned, may_use_cublas
        self._launch_numbers = count(1)
        self._shared = {("input", reuse.input): ("output", reuse.output) for reuse in plan.reuses}
        self._undoable = _undoable_outputs(plan)
        self.runs: list[Run] = []
        self.calls: list[KernelCall] = []  # every one, in no order
        self._own_places, self._scratch = _own_places(plan)
        self.arena_bytes = self._scratch
        report = [Chain([_report_call(Address(REPORT, 0))], [_STATUS], [])] if plan.failures else []
        self.stages = self._grouped(list(self._items(plan.steps, report)))

    def address(self, buffer: Buffer, offset: int) -> Address:
        root, start = buffer.root, offset * buffer.dtype.itemsize
        if root.home in ("arena", "constants", "fused"):
            slot = CONSTANTS if root.home == "constants" else ARENA
            start += self._own_places.get(root, root.place)
        else:
            slot = FIRST_ARRAY + root.place + (len(self._plan.tape.input_types) if root.home == "output" else 0)
        is_misaligned = root.home == "input" and root.place in self._misaligned
        return Address(slot, start, start % RUN_ALIGNMENT == 0 and not is_misaligned)

    def start(self, view: View) -> Address:
        return self.address(view.buffer, view.layout.offset)

    def _grouped(self, items: Sequence[KernelCall | Stage]) -> list[Stage]:
        stages: list[Stage] = []
        for is_call, group in groupby(items, lambda item: isinstance(item, KernelCall)):
            if is_call:
                self.runs.append(Run(len(self.runs), [item for item in group if isinstance(item, KernelCall)]))
                self.calls += self.runs[-1].calls
                stages.append(self.runs[-1])
            else:
                stages += [item for item in group if not isinstance(item, KernelCall)]
        return stages

    def _nested(self, steps: Sequence[Step]) -> list[Stage]:
        return self._grouped(list(self._items(steps)))

    def _items(self, steps: Sequence[Step], last: Sequence[Chain] = ()) -> Iterator[KernelCall | Stage]:
        chains: list[Chain] = []
        for step in steps:
            library = self._library(step) if isinstance(step, Matmul) else None
            if library is None and (chain := self._chain(step)):
                chains.append(chain)
            else:
                yield from in_waves(chains)
                yield from [library] if library else self._host_items(step)
                chains = []
        yield from in_waves([*chains, *last])

    def _chain(self, step: Step) -> Chain | None:
        """The step, if it is nothing but kernels."""
        reads, writes = ([self._piece(buffer) for buffer in buffers] for buffers in touched(step))
        scratch, scratch_bytes = Address(ARENA, self._scratch), 0
        match step:
            case Launch():
                is_undoable = not self._undoable.isdisjoint(writes)
                site = Site(self.address, next(self._launch_numbers) if self._plan.failures else 0, is_undoable)
                stops = is_undoable or needs_sound_input(step)
                if step.kernel.mode == "ordered":
                    calls, scratch_bytes = scatter_calls(step, site, scratch)
                elif step.kernel.mode == "serial":
                    calls = [job_call(serial_job(step), self.start, scratch, site.number * stops)[0]]
                else:
                    calls = [_BUILDERS[step.kernel.mode](step, site)]
                reads += [_STATUS] * stops
                writes += [_STATUS] * any(instr.op == "check" for instr in step.kernel.code)
            case Matmul():
                site = Site(self.address, next(self._launch_numbers) if self._plan.failures else 0)
                calls, scratch_bytes = matmul_calls(Product.of(step, site), self.start(step.out), scratch)
                reads += [_STATUS] * any(each and needs_sound_input(each.launch) for each in step.fused)
            case CustomCall() if step.prim is SORT_WORDS:
                calls = list(sorting.calls(step, self.start))
            case CustomCall():
                jobs, status = jobs_of(step, vector_bytes=0), [_STATUS] * bool(step.failures)
                made = [job_call(job, self.start, scratch, next(self._launch_numbers) if status else 0) for job in jobs]
                calls, scratch_bytes = [call for call, _ in made], max((used for _, used in made), default=0)
                reads, writes = reads + status, writes + status
            case _:
                return None
        self.arena_bytes = max(self.arena_bytes, self._scratch + scratch_bytes)
        return Chain(calls, reads, writes + [_SCRATCH] * bool(scratch_bytes))

    def _piece(self, buffer: Buffer) -> Hashable:
        root = buffer.root
        if root.home in ("input", "output"):  # a donated input is its output's memory
            return self._shared.get((root.home, root.place), (root.home, root.place))
        return _SHARED_ARENA if root.home == "arena" and root not in self._own_places else root

    def _library(self, step: Matmul) -> Library | None:
        gemm = Gemm.of(Product.of(step, Site(self.address, 0))) if step.fast and self._may_use_cublas else None
        return Library(gemm, self.start(step.out)) if gemm else None

    def _host_items(self, step: Step) -> Iterator[KernelCall | Stage]:
        match step:
            case Repeat():
                yield from self._repeat(step)
            case While():
                yield Conditional(step.flag, self._nested(step.body), (), repeats=True)
            case Branch():
                yield Conditional(step.flag, self._nested(step.if_true), self._nested(step.if_false), repeats=False)
            case Callback() | Foreign():
                yield step

    def _repeat(self, step: Repeat) -> Sequence[KernelCall | Stage]:
        """A short loop of known length is written out, so that it stays within the graph around it."""
        counter, can_fail, limit = self.start(step.counter), bool(self._plan.failures), self._known(step.limit)
        advance = _counter_call(counter, -1 if step.reverse else 1, adds=True, can_fail=can_fail)
        body = [advance, *self._items(step.body)]
        start = _counter_call(counter, limit or 0 if step.reverse else -1, adds=False, can_fail=can_fail)
        is_straight = all(isinstance(item, KernelCall) for item in body)
        if limit is not None and is_straight and limit * len(body) <= _MAX_UNROLLED_CALLS:
            return [start, *body * limit]
        self.calls.append(start)
        return [Counted(step.limit if limit is None else limit, step.reverse, start, self._grouped(body))]

    def _known(self, view: View) -> int | None:
        slot, start, _ = self.start(view)
        if slot != CONSTANTS:
            return None
        return int.from_bytes(self._plan.constants[start : start + view.buffer.dtype.itemsize], "little", signed=True)


def _undoable_outputs(plan: Plan) -> set[tuple[str, int]]:
    return {("output", number) for reuse in plan.reuses for pair in reuse.saved for number in (reuse.output, *pair)}


def can_undo(plan: Plan) -> bool:
    """Whether each write in place, and each record of one, is by a kernel that a failure before it stops."""
    unstoppable = (touched(step)[1] for step in all_steps(plan.steps) if not isinstance(step, Launch))
    return _undoable_outputs(plan).isdisjoint((x.root.home, x.root.place) for writes in unstoppable for x in writes)


def _own_places(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """Places for small buffers behind the plan's arena, where no kernel waits for room, and the end of the last."""
    places, end = {}, aligned(plan.arena_bytes)
    for buffer in [b.root for step in all_steps(plan.steps) for buffers in touched(step) for b in buffers]:
        has_room = buffer.nbytes <= _MAX_OWN_BYTES and end - plan.arena_bytes < _MAX_OWN_TOTAL
        if buffer.home == "arena" and buffer not in places and has_room:
            places[buffer], end = end, end + aligned(buffer.nbytes)
    return places, end


def _counter_call(counter: Address, value: int, *, adds: bool, can_fail: bool) -> KernelCall:
    """Set a loop's counter, or add to it. After a failure, this keeps the launch that failed from running again."""
    builder = GpuBuilder("counter_kernel")
    place, given = builder.pointer(counter, int64), builder.argument(value, int64)
    place.store(0, place.load() + given if adds else given)
    if can_fail:
        status = builder.frame()
        with builder.when(status.load(frame.FAILED_LAUNCH).ne(0)):
            status.store(frame.FAILED_LAUNCH, builder.literal(frame.SEALED, int64))
    return builder.finish(1, 1)


def _report_call(word: Address) -> KernelCall:
    """Write the call's ticket to the host's memory if every check has passed, and else its negative."""
    builder = GpuBuilder("report_kernel")
    status = builder.frame()
    ticket = status.load(frame.TICKET)
    has_passed = status.load(frame.FAILED_LAUNCH).eq(0)
    builder.pointer(word, int64).store(0, has_passed.select(ticket, -ticket))
    return builder.finish(1, 1)

"""A table that puts the bounds of each call before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nuvec._backends.cpu.checked.bounds import SINK_BYTES, SLOTS_PER_BUFFER, Region, bounds_module
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._backends.cpu.runtime.native_driver import FIRST_ARRAY_SLOT
from nuvec._backends.cpu.runtime.table import Table
from nuvec._compiler.explain import describe_step
from nuvec._compiler.language import Buffer, Callback, CustomCall, Foreign, Plan, Work, touched
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import DeviceError, Failure
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import plain

_sink = np.zeros(SINK_BYTES, np.uint8)  # a refused access goes here, and its kernel runs on to its end


class CheckedTable(Table):
    def __init__(self, arguments: int, new_arrays: Sequence[tuple[Shape, DType]], plan: Plan) -> None:
        super().__init__(arguments, new_arrays)
        self._plan, self._arguments = plan, arguments
        self._first_slot = self._slots
        self._step: Work | None = None
        self._regions: dict[Buffer, Region] = {}

    def addressing(self, step: Work, address: Callable[[Buffer, int], int]) -> Callable[[Buffer, int], int]:
        is_lapack = isinstance(step, CustomCall) and step.prim.kernels == "lapack"
        if is_lapack or isinstance(step, Callback | Foreign):  # their code is not ours
            self._step = None
            return address
        reads, writes = touched(step)
        written = {buffer.root for buffer in writes}
        regions = {b: self._region(b, address(b, 0), b.root in written) for b in (*reads, *writes)}
        slots = {buffer: self._first_slot + SLOTS_PER_BUFFER * number for number, buffer in enumerate(regions)}
        self._step, self._regions = step, regions
        self._slots = max(self._slots, self._first_slot + SLOTS_PER_BUFFER * len(regions))
        # An operand that no instruction uses has no bounds, and so allows no access.
        return lambda b, offset: frames.address(slots[b], offset * b.dtype.itemsize) if b in slots else address(b, 0)

    def _region(self, buffer: Buffer, address: int, is_written: bool) -> Region:
        root, plan, argument = buffer.root, self._plan, frames.split_address(address)[0] - FIRST_ARRAY_SLOT
        if root.home in ("arena", "constants"):
            room, argument = (plan.arena_bytes if root.home == "arena" else len(plain(plan.constants))) - root.place, -1
        else:
            room = (plan.tape.input_types if root.home == "input" else plan.outputs)[root.place].nbytes
        is_writable = is_written and root.home in ("arena", "output")
        nbytes = min(buffer.nbytes, root.nbytes, room)
        return Region(address, nbytes, argument if argument < self._arguments else -1, is_writable)

    def call(self, call: Call) -> None:
        if self._step is not None:
            self._set_bounds(self._step, call.scratch_bytes, len(call.args), list(_arrays_in(call.routine)))
        super().call(call)

    def shift(self, slot: int, address: int, index: int, byte_stride: int) -> int:
        assert self._step is not None
        self._set_bounds(self._step, 0, 0, [])  # for the tagged pointer that is shifted
        return super().shift(slot, address, index, byte_stride)

    def _set_bounds(self, step: Work, scratch_bytes: int, args: int, tables: Sequence[NumpyArray]) -> None:
        scratch_bytes = min(scratch_bytes, frames.MAX_SCRATCH_BYTES)
        words = [self._first_slot, len(self.failures) + 1, _sink.ctypes.data, scratch_bytes, 8 * args]
        words += [len(self._regions), len(tables), *(word for region in self._regions.values() for word in region)]
        words += [word for table in tables for word in (table.ctypes.data, table.nbytes)]
        super().call(Call(routine(bounds_module), words, 1, 0))
        places = ["outside all of its memory", f"at byte {{}} of its {scratch_bytes} bytes of scratch"]
        for buffer, region in self._regions.items():
            kind = f"{'' if region.is_written else 'read-only '}{buffer.root.home} buffer"
            places.append(f"at byte {{}} of its {kind} of {buffer.size} {buffer.dtype}")
        for place in places:
            for verb in ("read", "write"):
                detail = (
                    f"the kernel `{describe_step(step)}` tried to {verb} {place}; please report this fault in nuvec"
                )
                self.failures.append(Failure(DeviceError, "NUVEC_CHECKED", detail, next(iter(step.lines), None)))


def _arrays_in(owner: Any) -> Iterator[NumpyArray]:
    """The constant tables that a routine keeps alive, and so may read."""
    if isinstance(owner := plain(owner), np.ndarray):
        yield owner
    elif isinstance(owner, Routine):
        yield from _arrays_in(owner.owner)
    elif isinstance(owner, tuple | list):
        for part in owner:
            yield from _arrays_in(part)

"""The CPU as a device. Its values are NumPy arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nuvec._backends.backend import Backend, Runner
from nuvec._backends.cpu.program import CpuProgram
from nuvec._backends.cpu.single_ops import runner
from nuvec._backends.host_memory import allocate
from nuvec._compiler.planner import make_plan
from nuvec._core.base.devices import Device, Stream
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape


class CpuBackend:
    def compile(self, tape: Tape, donatable: Collection[int] = ()) -> CpuProgram:
        return CpuProgram(make_plan(tape, donatable=donatable))

    def prepare(self, equation: Equation, types: Sequence[Type]) -> Runner:
        return runner(equation, types)

    def is_dense(self, value: NumpyArray) -> bool:
        return value.flags.c_contiguous

    def dense(self, value: NumpyArray, kind: Type) -> NumpyArray:
        result = allocate(kind.shape, kind.dtype)
        result[...] = value
        return result

    def from_host(self, array: NumpyArray, kind: Type) -> NumpyArray:
        return array

    def to_host(self, value: NumpyArray, kind: Type) -> NumpyArray:
        return value

    def synchronize(self, stream: Stream | None) -> None:
        """Work on the CPU is done when the call that asked for it returns."""


def open_device(device: Device) -> Backend:
    return CpuBackend()

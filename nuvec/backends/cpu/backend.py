"""The CPU as a device. Its values are NumPy arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nuvec.backends.backend import Backend, single_op_tape
from nuvec.backends.cpu.memory import allocate, make_room
from nuvec.backends.cpu.program import CpuProgram
from nuvec.base.devices import Device, Stream
from nuvec.base.dtypes import NumpyArray, float32, is_bfloat16, is_half
from nuvec.base.layout import Layout
from nuvec.base.lru import LruCache
from nuvec.base.room import require_capacity
from nuvec.compiler.planner import make_plan
from nuvec.graph.node import Type
from nuvec.graph.primitive import Primitive
from nuvec.graph.tape import Equation, Tape
from nuvec.primitives.elementwise import CAST
from nuvec.primitives.indexing import GATHER
from nuvec.primitives.sources import CONSTANT

# A large op that NumPy could do moves to our threaded kernels once it has taken about as long as a compile would.
_THREADED_ELEMENTS, _ELEMENTS_PER_COMPILE = 1 << 17, 1 << 24
_HALF_ELEMENTS = 1 << 11  # NumPy computes 16-bit floats one at a time


class CpuBackend:
    def __init__(self) -> None:
        self._programs: LruCache[CpuProgram] = LruCache(2048)
        self._elements_done: Counter[Primitive] = Counter()

    def compile(self, tape: Tape) -> CpuProgram:
        return CpuProgram(make_plan(tape))

    def apply(self, equation: Equation, inputs: Sequence[NumpyArray], types: Sequence[Type]) -> Sequence[NumpyArray]:
        prim = equation.prim
        if prim.host is not None:
            return prim.host(equation.types, *inputs, *equation.params)
        by_numpy = prim.numpy
        if prim.scalar and (is_half(types[-1].dtype) or is_half(equation.types[0].dtype)):
            rounds_twice = prim is CAST and is_bfloat16(equation.types[0].dtype) and types[0].dtype is not float32
            by_numpy = None if rounds_twice or types[0].size > _HALF_ELEMENTS else by_numpy
        if by_numpy is not None and (prim.scalar or prim is GATHER) and equation.types[0].size >= _THREADED_ELEMENTS:
            self._elements_done[prim] += equation.types[0].size
            by_numpy = by_numpy if self._elements_done[prim] < _ELEMENTS_PER_COMPILE else None
        if isinstance(by_numpy, np.ufunc):
            shape, dtype, _ = equation.types[0]
            return [by_numpy(*inputs, out=allocate(shape, dtype))]
        if by_numpy is not None:
            if prim is CONSTANT:  # it takes no memory, but would be walked for hours
                require_capacity(equation.types[0].size)
            elif prim.view is None:
                make_room(equation.types[0].nbytes)
            results = by_numpy(equation.types[0], *inputs, *equation.params)
            return results if prim.multi else [np.asarray(results)]
        key = (equation, *types, *[value.strides for value in inputs])
        program = self._programs.get(key)
        if program is None:
            plan = make_plan(single_op_tape(equation, types), [_layout(value) for value in inputs])
            program = self._programs.put(key, CpuProgram(plan))
        return program.run(inputs)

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


def _layout(value: NumpyArray) -> Layout:
    return Layout(value.shape, tuple(stride // value.itemsize for stride in value.strides))


def open_device(device: Device) -> Backend:
    return CpuBackend()

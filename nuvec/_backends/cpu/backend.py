"""The CPU as a device. Its values are NumPy arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from nuvec._backends.backend import Backend, Runner
from nuvec._backends.cpu.program import Assembly, CpuProgram
from nuvec._backends.host_memory import POOLED_BYTES, allocate, counted, make_room
from nuvec._compiler.language import Plan
from nuvec._compiler.planner import make_plan
from nuvec._core.base.devices import Device, Stream
from nuvec._core.base.dtypes import NumpyArray, float32, is_bfloat16, is_half, is_native
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.limits import require_capacity
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import CAST
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sources import CONSTANT

_HALF_ELEMENTS = 1 << 11  # NumPy computes 16-bit floats one at a time
_MAX_SEARCHED_ELEMENTS, _MAX_SEARCHED_ROWS = 1 << 17, 64  # NumPy searches on one thread, and anew for each row


class CpuBackend:
    layout_key: Any = attrgetter("strides")

    def compile(self, tape: Tape, layouts: Sequence[Any] | None = None, donatable: Collection[int] = ()) -> CpuProgram:
        return CpuProgram(make_plan(tape, layouts and list(map(_layout, tape.input_types, layouts)), donatable))

    def plan(self, tape: Tape, donatable: Collection[int]) -> Plan:
        return make_plan(tape, None, donatable)

    def assemble(self, plan: Plan) -> Assembly:
        return Assembly(plan)

    def load(self, assembly: Assembly) -> CpuProgram:
        return CpuProgram(assembly.plan, assembly)

    def prepare(self, equation: Equation, types: Sequence[Type], by_program: Runner) -> Runner:
        """By NumPy where that gives our bits and is no slower."""
        if (host := equation.prim.host) is not None and equation.prim.expand is None:
            wanted = slice(None) if equation.prim.multi else 0
            return lambda *values: host(equation.types, *values, *equation.params)[wanted]
        return _by_numpy(equation) if _suits_numpy(equation, types) else by_program

    def is_dense(self, value: NumpyArray) -> bool:
        return value.flags.c_contiguous

    def dense(self, value: NumpyArray, array_type: Type) -> NumpyArray:
        result = allocate(array_type.shape, array_type.dtype)
        result[...] = value
        return result

    def from_host(self, array: NumpyArray, array_type: Type) -> NumpyArray:
        return array

    def to_host(self, value: NumpyArray, array_type: Type) -> NumpyArray:
        return value

    def synchronize(self, stream: Stream | None) -> None:
        """Work on the CPU is done when the call that asked for it returns."""


def open_device(device: Device) -> Backend:
    return CpuBackend()


def _layout(array_type: Type, strides: Shape) -> Layout:
    """A value with no axes stands for its element, repeated."""
    if not strides:
        return Layout.uniform(array_type.shape)
    return Layout(array_type.shape, tuple(stride // array_type.dtype.itemsize for stride in strides))


def _suits_numpy(equation: Equation, types: Sequence[Type]) -> bool:
    prim = equation.prim
    if prim.numpy is None:
        return False
    if prim is FIRST_EXTREME:
        is_small = types[0].size < _MAX_SEARCHED_ELEMENTS and equation.types[0].size <= _MAX_SEARCHED_ROWS
        return is_small and is_native(types[0].dtype) and equation.params[1] == len(types[0].shape) - 1
    if not (prim.scalar and (is_half(types[-1].dtype) or is_half(equation.types[0].dtype))):
        return True
    rounds_twice = prim is CAST and is_bfloat16(equation.types[0].dtype) and types[0].dtype is not float32
    return not rounds_twice and types[0].size <= _HALF_ELEMENTS


def _by_numpy(equation: Equation) -> Runner:
    prim, params, result = equation.prim, equation.params, equation.types[0]
    rule: Any = prim.numpy
    is_small = result.nbytes < POOLED_BYTES
    if isinstance(rule, np.ufunc):
        if not is_small:
            return lambda *values: rule(*values, out=allocate(result.shape, result.dtype))
        return rule if result.shape else lambda *values: np.asarray(rule(*values))  # NumPy would give a scalar
    if is_small and result.shape:
        return (lambda *values: rule(result, *values, *params)) if params else partial(rule, result)
    if is_small and not prim.multi:
        return lambda *values: np.asarray(rule(result, *values, *params))

    def run(*values: NumpyArray) -> Any:
        if prim is CONSTANT:  # it takes no memory, but would be walked for hours
            require_capacity(result.size)
        elif prim.view is None:
            make_room(result.nbytes)
        found = rule(result, *values, *params)
        if prim.multi:
            return found
        return np.asarray(found) if prim.view else counted(np.asarray(found), values)

    return run

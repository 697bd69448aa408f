"""Runs one op outside `compile`: by NumPy where that gives our bits and is no slower, and else by kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec.backends.backend import Runner, single_op_tape
from nuvec.backends.cpu.memory import POOLED_BYTES, allocate, make_room
from nuvec.backends.cpu.program import CpuProgram
from nuvec.base.dtypes import NumpyArray, float32, is_bfloat16, is_half
from nuvec.base.layout import Layout
from nuvec.base.lru import LruCache
from nuvec.base.room import require_capacity
from nuvec.compiler.planner import make_plan
from nuvec.graph.node import Type
from nuvec.graph.primitive import Primitive
from nuvec.graph.tape import Equation
from nuvec.primitives.elementwise import CAST
from nuvec.primitives.indexing import GATHER
from nuvec.primitives.sources import CONSTANT
from nuvec.primitives.views import CONCAT

# A large op that NumPy could do moves to our threaded kernels once it has taken about as long as a compile would.
_THREADED_ELEMENTS, _ELEMENTS_PER_COMPILE = 1 << 17, 1 << 24
_HALF_ELEMENTS = 1 << 11  # NumPy computes 16-bit floats one at a time
_MAX_KERNEL_INPUTS = 16

_programs: LruCache[CpuProgram] = LruCache(2048)
_elements_done: Counter[Primitive] = Counter()


def runner(equation: Equation, types: Sequence[Type]) -> Runner:
    prim = equation.prim
    if (host := prim.host) is not None:
        wanted = slice(None) if prim.multi else 0
        return lambda *values: host(equation.types, *values, *equation.params)[wanted]
    if not _suits_numpy(equation, types):
        return _by_kernels(equation, types)
    by_numpy = _by_numpy(equation)
    has_kernel = (prim.scalar or prim is GATHER or prim is CONCAT) and len(types) <= _MAX_KERNEL_INPUTS
    if not has_kernel or (size := equation.types[0].size) < _THREADED_ELEMENTS:
        return by_numpy
    by_kernels = _by_kernels(equation, types)

    def by_either(*values: NumpyArray) -> Any:
        _elements_done[prim] += size
        return (by_numpy if _elements_done[prim] < _ELEMENTS_PER_COMPILE else by_kernels)(*values)

    return by_either


def _suits_numpy(equation: Equation, types: Sequence[Type]) -> bool:
    prim = equation.prim
    if prim.numpy is None:
        return False
    if not (prim.scalar and (is_half(types[-1].dtype) or is_half(equation.types[0].dtype))):
        return True
    rounds_twice = prim is CAST and is_bfloat16(equation.types[0].dtype) and types[0].dtype is not float32
    return not rounds_twice and types[0].size <= _HALF_ELEMENTS


def _by_numpy(equation: Equation) -> Runner:
    prim, params, result = equation.prim, equation.params, equation.types[0]
    rule: Any = prim.numpy
    is_simple = bool(result.shape) and result.nbytes < POOLED_BYTES  # with no axes, NumPy would give a scalar
    if isinstance(rule, np.ufunc):
        return rule if is_simple else lambda *values: rule(*values, out=allocate(result.shape, result.dtype))
    if is_simple:
        return lambda *values: rule(result, *values, *params)

    def run(*values: NumpyArray) -> Any:
        if prim is CONSTANT:  # it takes no memory, but would be walked for hours
            require_capacity(result.size)
        elif prim.view is None:
            make_room(result.nbytes)
        found = rule(result, *values, *params)
        return found if prim.multi else np.asarray(found)

    return run


def _by_kernels(equation: Equation, types: Sequence[Type]) -> Runner:
    latest: tuple[Any, Runner] | None = None  # an op mostly meets the strides that it met last

    def run(*values: NumpyArray) -> Any:
        nonlocal latest
        strides, known = [value.strides for value in values], latest
        if known is None or known[0] != strides:
            known = latest = strides, _bound(_program(equation, types, values), equation.prim.multi)
        results = known[1](*values)
        return results if equation.prim.multi else results[0]

    return run


def _program(equation: Equation, types: Sequence[Type], values: Sequence[NumpyArray]) -> CpuProgram:
    key = (equation, *types, *[value.strides for value in values])
    program = _programs.get(key)
    if program is None:
        layouts = [Layout(x.shape, tuple(stride // x.itemsize for stride in x.strides)) for x in values]
        program = _programs.put(key, CpuProgram(make_plan(single_op_tape(equation, types), layouts)))
    return program


def _bound(program: CpuProgram, is_multi: bool) -> Runner:
    """A function from the inputs to a sequence of the results."""
    makes_its_result = not (is_multi or program.pooled) and program.returned == 1
    return program.native if makes_its_result else lambda *values: program.run(values)

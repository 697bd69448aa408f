"""Runs one op outside `compile`: by NumPy where that gives our bits and is no slower, and else by kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nuvec._backends.backend import Runner, single_op_tape
from nuvec._backends.cpu.program import CpuProgram
from nuvec._backends.host_memory import POOLED_BYTES, allocate, make_room
from nuvec._compiler.planner import make_plan
from nuvec._core.base.dtypes import NumpyArray, float32, is_bfloat16, is_half, is_native
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.lru import LruCache
from nuvec._core.base.room import require_capacity
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.elementwise import CAST, CHECK
from nuvec._core.primitives.indexing import GATHER
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import CONCAT, RESHAPE, UPDATE, is_view

# A large op that NumPy could do moves to our threaded kernels once it has taken about as long as a compile would.
_THREADED_ELEMENTS, _ELEMENTS_PER_COMPILE = 1 << 17, 1 << 24
_HALF_ELEMENTS = 1 << 11  # NumPy computes 16-bit floats one at a time
_MAX_KERNEL_INPUTS, _MAX_LAYOUTS = 16, 4
_MAX_SEARCHED_ROWS = 64  # NumPy starts its search anew for each
_COPYING = (GATHER, CONCAT, RESHAPE, UPDATE)

_programs: LruCache[CpuProgram] = LruCache(2048)
_elements_done: Counter[Primitive] = Counter()


def runner(equation: Equation, types: Sequence[Type]) -> Runner:
    prim = equation.prim
    if (host := prim.host) is not None:
        wanted = slice(None) if prim.multi else 0
        return lambda *values: host(equation.types, *values, *equation.params)[wanted]
    chosen = _chosen(equation, types)
    if prim.scalar and prim is not CHECK and len(types[0].shape) > 1 and types[0].size >= _THREADED_ELEMENTS:
        return _in_memory_order(chosen, equation, types)
    return chosen


def _in_memory_order(by_rows: Runner, equation: Equation, types: Sequence[Type]) -> Runner:
    """Transposed operands give a transposed result, which spares turning them."""
    result, *operands = (kind.with_shape(kind.shape[::-1]) for kind in (*equation.types, *types))
    by_columns = _chosen(equation._replace(types=(result,)), operands)

    def run(*values: NumpyArray) -> Any:
        layouts = [value.flags for value in values if any(value.strides)]
        if layouts and all(flags.f_contiguous and not flags.c_contiguous for flags in layouts):
            return by_columns(*[value.T for value in values]).T
        return by_rows(*values)

    return run


def _chosen(equation: Equation, types: Sequence[Type]) -> Runner:
    prim = equation.prim
    if not _suits_numpy(equation, types):
        return _by_kernels(equation, types)
    by_numpy = _by_numpy(equation)
    has_kernel = (prim.scalar or prim in _COPYING) and len(types) <= _MAX_KERNEL_INPUTS
    if not has_kernel or (size := equation.types[0].size) < _THREADED_ELEMENTS:
        return by_numpy
    by_kernels = _by_kernels(equation, types)

    def by_either(*values: NumpyArray) -> Any:
        if prim is RESHAPE and is_view(values[0], equation.types[0].shape):
            return by_numpy(*values)
        _elements_done[prim] += size
        return (by_numpy if _elements_done[prim] < _ELEMENTS_PER_COMPILE else by_kernels)(*values)

    return by_either


def _suits_numpy(equation: Equation, types: Sequence[Type]) -> bool:
    prim = equation.prim
    if prim.numpy is None:
        return False
    if prim is FIRST_EXTREME:
        is_small = types[0].size < _THREADED_ELEMENTS and equation.types[0].size <= _MAX_SEARCHED_ROWS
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
        return found if prim.multi else np.asarray(found)

    return run


class _ByStrides(dict[Any, Runner]):
    """An op's programs, by the strides of its inputs."""

    def __init__(self, equation: Equation, types: Sequence[Type]) -> None:
        self._equation, self._types = equation, types

    def __missing__(self, strides: tuple[Shape, ...]) -> Runner:
        if len(self) >= _MAX_LAYOUTS:
            self.clear()
        found = self[strides] = _bound(_program(self._equation, self._types, strides), self._equation.prim.multi)
        return found


def _by_kernels(equation: Equation, types: Sequence[Type]) -> Runner:
    calls, wanted = _ByStrides(equation, types), slice(None) if equation.prim.multi else 0
    if len(types) == 1:  # spelled out, these take half the time
        return lambda x: calls[x.strides,](x)[wanted]
    if len(types) == 2:
        return lambda x, y: calls[x.strides, y.strides](x, y)[wanted]
    return lambda *values: calls[tuple([value.strides for value in values])](*values)[wanted]


def _program(equation: Equation, types: Sequence[Type], strides: Sequence[Shape]) -> CpuProgram:
    key = (equation, *types, *strides)
    program = _programs.get(key)
    if program is None:
        layouts = list(map(_layout, types, strides))
        program = _programs.put(key, CpuProgram(make_plan(single_op_tape(equation, types), layouts)))
    return program


def _layout(kind: Type, strides: Shape) -> Layout:
    """A value with no axes stands for its element, repeated."""
    if not strides:
        return Layout.uniform(kind.shape)
    return Layout(kind.shape, tuple(stride // kind.dtype.itemsize for stride in strides))


def _bound(program: CpuProgram, is_multi: bool) -> Runner:
    """A function from the inputs to a sequence of the results."""
    makes_its_result = not (is_multi or program.pooled) and program.returned == 1
    return program.native if makes_its_result else lambda *values: program.run(values)

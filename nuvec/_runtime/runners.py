"""A runner is a function from values, in any layouts, to a value. It stands for one op, or for a whole tape."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nuvec._backends.backend import Runner, backend_for
from nuvec._backends.cache import entry_for, program_for
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import CHECK
from nuvec._core.primitives.indexing import GATHER
from nuvec._core.primitives.views import CONCAT, RESHAPE, UPDATE, is_view

_THREADED_ELEMENTS = 1 << 17  # from this size our kernels beat NumPy
_ELEMENTS_PER_WORK = 1 << 21  # so that NumPy takes about as long as a compile would before a primitive is hot
_MAX_KERNEL_INPUTS, _MAX_LAYOUTS = 16, 4
_COPYING = (GATHER, CONCAT, RESHAPE, UPDATE)


def op_runner(equation: Equation, types: Sequence[Type], device: Device = CPU) -> Runner:
    """For a `multi` primitive it gives a sequence."""
    prim, by_rows = equation.prim, _chosen(equation, types, device)
    is_large_map = prim.scalar and prim is not CHECK and len(types[0].shape) > 1 and types[0].size >= _THREADED_ELEMENTS
    if not is_large_map or device is not CPU:
        return by_rows
    result, *operands = (x.with_shape(x.shape[::-1]) for x in (*equation.types, *types))
    by_columns = _chosen(equation._replace(types=(result,)), operands, CPU)

    def in_memory_order(*values: NumpyArray) -> Any:
        """Transposed operands give a transposed result, so nothing need be transposed."""
        layouts = [value.flags for value in values if any(value.strides)]
        if layouts and all(flags.f_contiguous and not flags.c_contiguous for flags in layouts):
            return by_columns(*[value.T for value in values]).T
        return by_rows(*values)

    return in_memory_order


def _chosen(equation: Equation, types: Sequence[Type], device: Device) -> Runner:
    prim, count = equation.prim, len(types)
    numbered = equation._replace(inputs=tuple(range(count)), line="")
    tape = Tape(tuple(types), (numbered,), tuple(range(count, count + len(equation.types))))
    by_program = tape_runner(tape, device, is_multi=prim.multi)
    plain = backend_for(device).prepare(equation, types, by_program)
    has_kernel = (prim.scalar or prim in _COPYING) and count <= _MAX_KERNEL_INPUTS and device is CPU
    if plain is by_program or not has_kernel or (size := equation.types[0].size) < _THREADED_ELEMENTS:
        return plain

    def by_either(*values: NumpyArray) -> Any:
        is_free = prim is RESHAPE and is_view(values[0], equation.types[0].shape)
        return (plain if is_free or not entry_for(prim).is_hot(size / _ELEMENTS_PER_WORK) else by_program)(*values)

    return by_either


def tape_runner(tape: Tape, device: Device = CPU, *, is_multi: bool = False) -> Runner:
    """It gives the first output, or all if `is_multi`. Nothing is compiled until it is called."""
    calls, key, wanted = _ByLayouts(tape), backend_for(device).layout_key, slice(None) if is_multi else 0
    if device is CPU and len(tape.input_types) == 1:  # spelled out, these take half the time
        return lambda x: calls[x.strides,](x)[wanted]
    if device is CPU and len(tape.input_types) == 2:
        return lambda x, y: calls[x.strides, y.strides](x, y)[wanted]
    return lambda *values: calls[tuple(map(key, values))](*values)[wanted]


class _ByLayouts(dict[Any, Runner]):
    """An inline cache, which spares hashing the tape. Its functions go from the inputs to a sequence of the outputs."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __missing__(self, layouts: tuple[Hashable, ...]) -> Runner:
        from nuvec._backends.cpu.program import CpuProgram  # here, so that making an array loads no back end

        if len(self) >= _MAX_LAYOUTS:
            self.clear()
        program = program_for(self._tape, layouts)
        if isinstance(program, CpuProgram) and not program.pooled and program.results == [len(layouts)]:
            return self.setdefault(layouts, program.native)
        return self.setdefault(layouts, lambda *values: program.run(values))

"""Calls a user's `@njit` function from a program, through a `@cfunc` that makes its arrays.

Native code cannot look into Numba's exceptions. So if the function raises, or returns the wrong shape, Python is
asked to call it once more, which gives the error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.kernels.user_signatures import Form, returned_forms, specialized
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.binding import driver
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.table import Frame, Table
from nuvec._compiler.language import Foreign, View
from nuvec._core.base.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from nuvec._core.control.foreign import UserKernel

_NANOSECONDS = 200_000  # unknown; a high guess makes a loop of slow kernels look for Ctrl-C often enough
_ERRORS = ((IndexError, InvalidIndexError), (TypeError, InvalidTypeError), (Exception, InvalidValueError))
# Numba compiles a test after each instruction in a `try`, so the arguments are made before it.
_WRAPPER = """
def wrapper({}):
    args = ({},)
    try:
        result = function(*args)
    except:
        return 0
    return {}
"""
_wrappers: WeakKeyDictionary[UserKernel, dict[Any, Any]] = WeakKeyDictionary()


def add_foreign_call(table: Table, step: Foreign, start: Callable[[View], int]) -> None:
    inputs, outputs = (
        tuple(Form(view.buffer.dtype, len(view.layout.shape)) for view in views)
        for views in (step.inputs, step.outputs)
    )
    function, wrappers = specialized(step.kernel, inputs, outputs)[0], _wrappers.setdefault(step.kernel, {})
    if (inputs, outputs) not in wrappers:
        wrappers[inputs, outputs] = _wrapper(step.kernel, function, inputs, outputs)
    wrapper, views = wrappers[inputs, outputs], [(start(view), view) for view in (*step.inputs, *step.outputs)]
    zeroed = [] if step.kernel.returns else views[len(inputs) :]
    args = [wrapper.address, driver()["ask_host"], table.request(partial(_call_from_python, step, function, views))]
    args += [word for at, view in zeroed for word in (at, prod(view.layout.shape) * view.buffer.dtype.itemsize)]
    args += [word for at, view in views for word in (at, *view.layout.shape)]
    caller = routine(_caller, tuple(form.rank for form in (*inputs, *outputs)), len(zeroed))
    # A single task runs on the calling thread, which alone may ask Python.
    table.call(Call(Routine(caller.address, (caller, wrapper)), args, 1, _NANOSECONDS, polls=True))


def _call_from_python(step: Foreign, function: Any, views: Sequence[tuple[int, View]], frame: Frame) -> None:
    name, count = step.kernel.name, len(step.inputs)
    arrays = [frame.view(address, view.layout.shape, view.buffer.dtype).copy() for address, view in views]
    for array in arrays[:count]:
        array.flags.writeable = False
    inputs, outputs = [x if x.ndim else x[()] for x in arrays[:count]], list(map(np.zeros_like, arrays[count:]))
    try:
        result = function(*inputs, *([] if step.kernel.returns else outputs))
    except Exception as cause:
        cls = next(ours for theirs, ours in _ERRORS if isinstance(cause, theirs))
        raise cls(name, f"the kernel raised {type(cause).__name__}: {cause}".removesuffix(": ")) from cause
    parts = outputs if not step.kernel.returns else result if isinstance(result, tuple) else [result]
    for number, (part, output) in enumerate(zip(parts, outputs, strict=True)):
        if np.shape(part) != output.shape:
            which = f"result {number}" if len(outputs) > 1 else "the result"
            fix = "give its shape with nv.kernel(function, out=...)"
            raise InvalidValueError(name, f"{which} has shape {np.shape(part)}, but should have {output.shape}; {fix}")
    raise InvalidValueError(name, "the kernel failed, but not when it was run again to learn why; it must be pure")


def _caller(ranks: tuple[int, ...], zeroed: int) -> Module:
    """The kernel that zeroes outputs and calls a wrapper, and asks Python for the error if that fails."""
    kernel = KernelBuilder(is_checked=False)
    wrapper, ask_host, request = (kernel.next_integer() for _ in range(3))
    fn, passed = kernel.fn, []
    for _ in range(zeroed):
        zero, never_volatile = fn.const(0, "i8"), fn.const(0, "i1")
        fn.call("llvm.memset.p0.i64", [kernel.next_pointer(), zero, kernel.next_integer(), never_volatile])
    for rank in ranks:
        passed += [kernel.next_pointer(), *(kernel.next_integer() for _ in range(rank))]
    with fn.when(fn.call(wrapper.convert("inttoptr", "ptr"), passed, "i64").eq(0)):
        fn.call(ask_host.convert("inttoptr", "ptr"), [kernel.frame, request])
    return kernel.module


def _wrapper(kernel: UserKernel, function: Any, inputs: Sequence[Form], outputs: Sequence[Form]) -> Any:
    """A C function of each array's address and extents. It gives 1, or 0 for a failure."""
    parameters, arrays = dict[str, Any](), []
    for number, (dtype, rank) in enumerate((*inputs, *outputs)):
        extents = [f"n{number}_{axis}" for axis in range(rank)]
        parameters |= {f"p{number}": types.CPointer(numba.from_dtype(dtype))} | dict.fromkeys(extents, types.int64)
        arrays.append(f"carray(p{number}, ({''.join(f'{extent}, ' for extent in extents)}))")
    passed = [f"read_only({x})" if form.rank else f"{x}[()]" for x, form in zip(arrays, inputs, strict=False)]
    targets, copies = arrays[len(inputs) :], []
    if kernel.returns:
        is_tuple = returned_forms(kernel, inputs)[1]
        for number, (target, form) in enumerate(zip(targets, outputs, strict=True)):
            part = f"result[{number}]" if is_tuple else "result"
            copies.append(f"{'copy' if form.rank else 'store'}({part}, {target})")
    else:
        passed += targets
    scope = {"carray": numba.carray, "copy": _copy, "function": function, "read_only": _read_only, "store": _store}
    exec(_WRAPPER.format(", ".join(parameters), ", ".join(passed), " & ".join(copies) or 1), scope)
    return numba.cfunc(types.int64(*parameters.values()))(scope["wrapper"])


@intrinsic  # type: ignore[untyped-decorator]
def _read_only(typing_context: Any, array: Any) -> Any:
    return array.copy(readonly=True)(array), lambda context, builder, signature, values: values[0]


@numba.njit  # type: ignore[untyped-decorator]
def _copy(source: Any, target: Any) -> bool:
    """Says whether the shapes agree. A slice assignment would take Numba seconds to compile."""
    if source.shape != target.shape:
        return False
    for index in np.ndindex(target.shape):
        target[index] = source[index]
    return True


@numba.njit  # type: ignore[untyped-decorator]
def _store(number: Any, target: Any) -> bool:
    target[()] = number
    return True

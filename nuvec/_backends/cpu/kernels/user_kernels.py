"""Calls a user's `@njit` function from a program, through a `@cfunc` that makes its arrays.

Native code cannot look into Numba's exceptions. So if the function raises, or returns the wrong shape, Python is
asked to call it once more, which gives the error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.kernels.derived import add_derived_call
from nuvec._backends.cpu.kernels.numba_wrappers import kernel_wrapper
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.binding import driver
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.table import Frame, Table
from nuvec._compiler.language import Foreign, View
from nuvec._core.base.errors import Failure, InvalidValueError, class_for
from nuvec._core.base.tuples import tuple_leaves
from nuvec._core.control.user_kernel import Derivative, UserKernel
from nuvec._njit.signatures import Form, specialized

_NANOSECONDS = 200_000  # unknown; a high guess makes a loop of slow kernels look for Ctrl-C often enough
_FAILED = "the kernel raised, or returned another shape than expected; call it outside nv.njit to see which"


def add_foreign_call(table: Table, step: Foreign, start: Callable[[View], int]) -> None:
    if isinstance(kernel := step.kernel, Derivative):
        return add_derived_call(table, step, kernel, start)
    inputs, outputs = (
        tuple(Form(view.buffer.dtype, len(view.layout.shape)) for view in views)
        for views in (step.inputs, step.outputs)
    )
    function, wrapper = specialized(kernel, inputs, outputs)[0], kernel_wrapper(kernel, inputs, outputs)
    views = [(start(view), view) for view in (*step.inputs, *step.outputs)]
    zeroed = [] if kernel.returns else views[len(inputs) :]
    args = [
        wrapper.address,
        driver()["ask_host"],
        table.request(partial(_call_from_python, kernel, function, len(inputs), views)),
    ]
    args += [table.add_failures([Failure(InvalidValueError, kernel.name, _FAILED)])]
    args += [word for at, view in zeroed for word in (at, prod(view.layout.shape) * view.buffer.dtype.itemsize)]
    args += [word for at, view in views for word in (at, *view.layout.shape)]
    caller = routine(_caller, tuple(form.rank for form in (*inputs, *outputs)), len(zeroed))
    # A single task runs on the calling thread, which alone may ask Python.
    return table.call(Call(Routine(caller.address, (caller, wrapper)), args, 1, _NANOSECONDS, polls=True))


def _call_from_python(
    kernel: UserKernel, function: Any, count: int, views: Sequence[tuple[int, View]], frame: Frame
) -> None:
    name = kernel.name
    arrays = [frame.view(address, view.layout.shape, view.buffer.dtype).copy() for address, view in views]
    for array in arrays[:count]:
        array.flags.writeable = False
    inputs, outputs = [x if x.ndim else x[()] for x in arrays[:count]], list(map(np.zeros_like, arrays[count:]))
    try:
        result = function(*inputs, *([] if kernel.returns else outputs))
    except Exception as cause:
        cls = class_for(type(cause))
        raise cls(name, f"the kernel raised {type(cause).__name__}: {cause}".removesuffix(": ")) from cause
    parts = tuple_leaves(result) if kernel.returns else outputs
    for number, (part, output) in enumerate(zip(parts, outputs, strict=True)):
        if np.shape(part) != output.shape:
            which = f"result {number}" if len(outputs) > 1 else "the result"
            fix = "give its shape with nv.kernel(function, out=...)"
            raise InvalidValueError(name, f"{which} has shape {np.shape(part)}, but should have {output.shape}; {fix}")
    raise InvalidValueError(name, "the kernel failed, but not when it was run again to learn why; it must be pure")


def _caller(ranks: tuple[int, ...], zeroed: int) -> Module:
    """The kernel that zeroes outputs and calls a wrapper, and asks Python for the error if that fails."""
    kernel = KernelBuilder(is_checked=False)
    wrapper, ask_host, request, failure = (kernel.next_integer() for _ in range(4))
    fn, passed = kernel.fn, []
    for _ in range(zeroed):
        zero, never_volatile = fn.const(0, "i8"), fn.const(0, "i1")
        fn.call("llvm.memset.p0.i64", [kernel.next_pointer(), zero, kernel.next_integer(), never_volatile])
    for rank in ranks:
        passed += [kernel.next_pointer(), *(kernel.next_integer() for _ in range(rank))]
    with fn.when(fn.call(wrapper.convert("inttoptr", "ptr"), passed, "i64").eq(0)):
        fn.call(ask_host.convert("inttoptr", "ptr"), [kernel.frame, request])
        kernel.fail(failure, fn.const(0))  # if there was no Python to ask
    return kernel.module

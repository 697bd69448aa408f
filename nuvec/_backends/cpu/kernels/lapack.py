"""Calls SciPy's LAPACK from the driver's table. Addresses are arguments, so none reaches the cache on disk.

A library's number of threads belongs to the whole process. Each call sets it, and the last to leave gives it back.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder, resolve
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.cpython import capsule_name, capsule_pointer, keep_forever
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.forks import register_at_fork
from nuvec._core.base.lazy import imported

_ARGUMENTS = 16  # as many as any routine takes. C lets a caller pass too many
_INTEGERS = 1 << 31  # every word that names a place in a buffer is larger
_THREAD_CONTROLS = (
    "scipy_openblas_{}_num_threads",
    "openblas_{}_num_threads",
    "flexiblas_{}_num_threads",
    "bli_thread_{}_num_threads",
)

_LOCK, _CALLERS, _THREADS_BEFORE, _THREADS = range(4)
_state = np.array([0, 0, 0, 1], np.int64)
keep_forever(_state)
register_at_fork(after_in_child=lambda: _state[:_THREADS].fill(0))


def set_threads(count: int) -> None:
    _state[_THREADS] = min(count, _INTEGERS - 1)


def _address(name: str) -> int:
    capsule = imported("scipy.linalg.cython_lapack").__pyx_capi__[name]
    return int(capsule_pointer(capsule, capsule_name(capsule)))


def _libraries() -> Iterator[Any]:
    """A search in SciPy's module reaches the libraries that it links to, but for Windows."""
    yield ctypes.CDLL(imported("scipy.linalg.cython_lapack").__file__)
    for controller in imported("threadpoolctl").ThreadpoolController().select(user_api="blas").lib_controllers:
        yield controller.dynlib


@cache
def _thread_controls() -> Sequence[int]:
    """The functions that get and set the number of threads. Apple's Accelerate has none."""
    pairs = [(name.format("get"), name.format("set")) for name in _THREAD_CONTROLS]
    for library in _libraries():
        for pair in (*pairs, ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads")):
            if hasattr(library, pair[1]):
                return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in pair]
    return 0, 0


def call_now(name: str, arrays: Sequence[NumpyArray]) -> None:
    """For a question about workspace, which computes nothing."""
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(_address(name))(*(x.ctypes.data for x in arrays))


def calls(step: CustomCall, start: Callable[[View], int]) -> Iterator[Call]:
    """The params are the routine's name and its arguments: integers, or from -1 down the inputs and further outputs."""
    (name, arguments), views, matrix = step.params, [*step.inputs, *step.outputs[1:]], step.inputs[0].layout
    words = [word if word >= 0 else start(views[~word]) for word in arguments]
    args = [_address(name), _state.ctypes.data, *_thread_controls(), *words, *[0] * (_ARGUMENTS - len(words))]
    largest = max(view.layout.size for view in step.inputs)
    yield Call(routine(_caller), args, 1, 1000 + largest * (20 + min(matrix.shape[:2])))


def _caller() -> Module:
    kernel = KernelBuilder(is_checked=False)
    function, state, get_threads, set_threads = (kernel.next_integer().convert("inttoptr", "ptr") for _ in range(4))
    fn, callers, before = kernel.fn, state.at(_CALLERS), state.at(_THREADS_BEFORE)

    @contextmanager
    def locked() -> Iterator[None]:
        with fn.when(set_threads.ne(0)):
            with fn.forever():
                fn.leave_if(state.at(_LOCK).atomic("xchg", 1).eq(0))
            yield
            state.at(_LOCK).atomic("xchg", 0)

    with locked():
        found = fn.call(get_threads, [], "i32").convert("sext", "i64")
        before.store(callers.atomic("add", 1).eq(0).select(found, before.load()))
        fn.call(set_threads, [state.at(_THREADS).load()])
    # Fortran takes an integer by its address, which is the word's own.
    words = [kernel.remaining().at(number) for number in range(_ARGUMENTS)]
    fn.call(function, [(at.load() < _INTEGERS).select(at, resolve(kernel.frame, at.load())) for at in words])
    with locked(), fn.when(callers.atomic("sub", 1).eq(1)):
        fn.call(set_threads, [before.load()])
    return kernel.module

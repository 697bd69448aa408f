"""C functions through which kernels call Numba's code. They give 1, or 0 if it raised or a result did not fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba import types

from nuvec._core.base.tuples import tuple_source
from nuvec._core.control.user_kernel import UserKernel
from nuvec._njit.adapters import read_only
from nuvec._njit.opaque import Opaque
from nuvec._njit.signatures import Form, specialized
from nuvec._njit.typed import leaves

# Numba compiles a test after each instruction in a `try`, so the arguments are made before it.
_WRAPPER = """
def wrapper({}):
    args = {}
    try:
        result = function(*args)
    except:
        return 0
    return {}
"""
_malloc = types.ExternalFunction("malloc", types.voidptr(types.intp))
_opaque_wrappers: WeakKeyDictionary[Opaque, Any] = WeakKeyDictionary()


class _Parameters(dict[str, Any]):
    def number(self, numba_type: Any) -> str:
        self[name := f"p{len(self)}"] = numba_type
        return name

    def array(self, element: Any, rank: int) -> str:
        pointer, extents = self.number(types.CPointer(element)), [self.number(types.int64) for _ in range(rank)]
        return f"carray({pointer}, {tuple_source(extents)})"

    def compiled(self, function: Any, args: Sequence[str], copies: Sequence[str]) -> Any:
        scope = {"carray": numba.carray, "function": function, "read_only": read_only}
        scope |= {"copy": _copy, "store": _store, "hand_over": _hand_over}
        exec(_WRAPPER.format(", ".join(self), tuple_source(args), " & ".join(copies) or 1), scope)
        return numba.cfunc(types.int64(*self.values()))(scope["wrapper"])


def kernel_wrapper(kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form]) -> Any:
    """It takes each array's address and extents."""
    if (key := ("wrapper", inputs, outputs)) not in kernel.known:
        (function, returned), parameters = specialized(kernel, inputs, outputs), _Parameters()
        arrays = [parameters.array(numba.from_dtype(dtype), rank) for dtype, rank in (*inputs, *outputs)]
        passed = [f"read_only({x})" if form.rank else f"{x}[()]" for x, form in zip(arrays, inputs, strict=False)]
        targets = arrays[len(inputs) :]
        if kernel.returns:
            rows = zip(leaves("result", returned), targets, outputs, strict=True)
            copies = [f"{'copy' if form.rank else 'store'}({part}, {target})" for (part, _), target, form in rows]
            kernel.known[key] = parameters.compiled(function, passed, copies)
        else:
            kernel.known[key] = parameters.compiled(function, [*passed, *targets], [])
    return kernel.known[key]


def opaque_wrapper(opaque: Opaque) -> Any:
    """It takes numbers, and arrays' addresses and extents. Results go into cells, with arrays from `malloc`."""
    if opaque not in _opaque_wrappers:
        parameters, passed, copies = _Parameters(), [], []
        for x in opaque.signature:
            if isinstance(x, types.Array):
                passed.append(("{}" if x.mutable else "read_only({})").format(parameters.array(x.dtype, x.ndim)))
            else:
                passed.append(f"{parameters.number(types.uint8)} != 0" if x == types.boolean else parameters.number(x))
        for part, x in leaves("result", opaque.result):
            if isinstance(x, types.Array):
                copies.append(f"hand_over({part}, {parameters.number(types.CPointer(types.voidptr))})")
                copies += [f"store({part}.shape[{n}], {parameters.array(types.int64, 0)})" for n in range(x.ndim)]
            else:
                copies.append(f"store({part}, {parameters.array(x, 0)})")
        _opaque_wrappers[opaque] = parameters.compiled(opaque.function, passed, copies)
    return _opaque_wrappers[opaque]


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


@numba.njit  # type: ignore[untyped-decorator]
def _hand_over(source: Any, cell: Any) -> bool:
    cell[0] = _malloc(source.nbytes + 1)
    target = numba.carray(cell[0], source.shape, source.dtype)
    return target.ctypes.data != 0 and _copy(source, target)  # type: ignore[no-any-return]

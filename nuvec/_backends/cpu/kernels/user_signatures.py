"""Compiles a user's `@njit` function for the arrays that it gets, and says what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba import types

from nuvec._core.base.dtypes import DType, canonical
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.control.foreign import UserKernel


class Form(NamedTuple):
    """What machine code depends on."""

    dtype: DType
    rank: int

    def __str__(self) -> str:
        return f"a {self.dtype} " + (f"array of rank {self.rank}" if self.rank else "scalar")


_WRITES_TO_INPUT = "the function needs to write to an input, but inputs are read-only; write to an output or a copy"
# Copies of the functions that cannot be called as they are.
_copies: WeakKeyDictionary[UserKernel, Any] = WeakKeyDictionary()


def _signature(kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form], readonly: bool) -> tuple[Any, ...]:
    given = [
        types.Array(numba.from_dtype(dtype), rank, "C", readonly=readonly) if rank else numba.from_dtype(dtype)
        for dtype, rank in inputs
    ]
    if not kernel.returns:
        given += [types.Array(numba.from_dtype(dtype), rank, "C") for dtype, rank in outputs]
    left_out = list(inspect.signature(kernel.function.py_func).parameters.values())[len(given) :]
    return (*given, *(types.Omitted(parameter.default) for parameter in left_out))


def specialized(kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form] = ()) -> tuple[Any, Any]:
    """The function, compiled for read-only inputs, and the type that it returns."""
    if halves := [form for form in (*inputs, *outputs) if form.dtype.itemsize == 2 and form.dtype.kind not in "iu"]:
        raise InvalidTypeError(kernel.name, f"Numba has no {halves[0].dtype} on the CPU; use x.astype(nv.float32)")
    signature = _signature(kernel, inputs, outputs, readonly=True)
    if error := _compile_error(kernel, signature):
        problem = f"Numba cannot compile the function for ({', '.join(map(str, inputs))})"
        if not _compile_error(kernel, _signature(kernel, inputs, outputs, readonly=False)):
            problem = _WRITES_TO_INPUT
        raise InvalidTypeError(kernel.name, f"{problem}. Numba says:\n{error}")
    function = _copies.get(kernel, kernel.function)
    returned = {found.args: found.return_type for found in function.nopython_signatures}
    if signature not in returned:
        raise InvalidTypeError(kernel.name, "the function runs in Numba's object mode; decorate it with @njit")
    if _writes_through_flat(function.overloads[signature]):
        raise InvalidTypeError(kernel.name, _WRITES_TO_INPUT)
    return function, returned[signature]


def _writes_through_flat(compiled: Any) -> bool:
    """Numba lets `x.flat[i] = v` pass for a read-only `x`. Code from its disk cache has no types left to look at."""
    calls = getattr(compiled.type_annotation, "calltypes", {}).values()
    targets = (call.args[0] for call in calls if call is not None and len(call.args) == 3)  # target, index, value
    return any(isinstance(target, types.NumpyFlatType) and not target.array_type.mutable for target in targets)


def _compile_error(kernel: UserKernel, signature: tuple[Any, ...]) -> Exception | None:
    function = _copies.get(kernel, kernel.function)
    if function.targetoptions.get("inline", "never") == "never":  # else it would run with its caller's options
        try:
            if signature not in function.overloads:
                function.compile(signature)
            return None
        except Exception as error:  # not always Numba's own: `x += 1` on a read-only array gives an AttributeError
            # A function that was declared with signatures refuses others, and so read-only arrays.
            if type(error) is not RuntimeError or kernel in _copies:
                return error
    options = function.targetoptions | {"inline": "never", "locals": function.locals}
    _copies[kernel] = numba.jit(**options)(function.py_func)
    return _compile_error(kernel, signature)


def returned_forms(kernel: UserKernel, inputs: Sequence[Form]) -> tuple[list[Form], bool]:
    """What a function that takes only its inputs returns, and whether it does so in a tuple."""
    return_type = specialized(kernel, inputs)[1]
    forms, is_tuple = [], isinstance(return_type, types.BaseTuple)
    for part in map(types.unliteral, (list(return_type) or [types.none]) if is_tuple else [return_type]):
        element, rank = (part.dtype, part.ndim) if isinstance(part, types.Array) else (part, 0)
        if not isinstance(element, types.Boolean | types.Number):
            raise InvalidTypeError(
                kernel.name,
                f"a function that takes only the inputs must return an array, a number or a tuple of those, not "
                f"{return_type}; if it fills outputs, leave those out of the call",
            )
        forms.append(Form(canonical(np.dtype(str(element)), kernel.name), rank))
    return forms, is_tuple

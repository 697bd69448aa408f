"""Compiles a user's `@njit` function for the arrays that it gets, and says what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numba
from numba.core import ir, types
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import Omitted, unliteral
from numba.np import numpy_support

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
_unrestricted: WeakKeyDictionary[UserKernel, Any] = WeakKeyDictionary()


def _dispatcher(kernel: UserKernel) -> Any:
    """A function that was declared with signatures takes no others, and so no read-only arrays."""
    function = kernel.function
    if function._can_compile:
        return function
    if kernel not in _unrestricted:
        _unrestricted[kernel] = type(function)(function.py_func, function.locals, function.targetoptions)
    return _unrestricted[kernel]


def _signature(kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form], readonly: bool) -> tuple[Any, ...]:
    given = [
        types.Array(numba.from_dtype(dtype), rank, "C", readonly=readonly) if rank else numba.from_dtype(dtype)
        for dtype, rank in inputs
    ]
    if not kernel.returns:
        given += [types.Array(numba.from_dtype(dtype), rank, "C") for dtype, rank in outputs]
    left_out = list(inspect.signature(kernel.function.py_func).parameters.values())[len(given) :]
    return (*given, *(Omitted(parameter.default) for parameter in left_out))


def specialized(kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form] = ()) -> Any:
    """Numba's result of compiling the function, whose inputs are read-only."""
    if halves := [form for form in (*inputs, *outputs) if form.dtype.itemsize == 2 and form.dtype.kind not in "iu"]:
        raise InvalidTypeError(kernel.name, f"Numba has no {halves[0].dtype} on the CPU; use x.astype(nv.float32)")
    dispatcher, signature = _dispatcher(kernel), _signature(kernel, inputs, outputs, readonly=True)
    if signature not in dispatcher.overloads and (error := _compile_error(dispatcher, signature)):
        problem = f"Numba cannot compile the function for ({', '.join(map(str, inputs))})"
        if not _compile_error(dispatcher, _signature(kernel, inputs, outputs, readonly=False)):
            problem = _WRITES_TO_INPUT
        raise InvalidTypeError(kernel.name, f"{problem}. Numba says:\n{error}")
    compiled = dispatcher.overloads[signature]
    if compiled.objectmode:
        raise InvalidTypeError(kernel.name, "the function runs in Numba's object mode; decorate it with @njit")
    if _writes_through_flat(compiled):
        raise InvalidTypeError(kernel.name, _WRITES_TO_INPUT)
    return compiled


def _writes_through_flat(compiled: Any) -> bool:
    """Numba lets `x.flat[i] = v` pass for a read-only `x`. Code from its disk cache has no types left to look at."""
    calls = getattr(compiled.type_annotation, "calltypes", {})
    targets = (call.args[0] for where, call in calls.items() if isinstance(where, ir.SetItem | ir.StaticSetItem))
    return any(isinstance(target, types.NumpyFlatType) and not target.array_type.mutable for target in targets)


def _compile_error(dispatcher: Any, signature: tuple[Any, ...]) -> Exception | None:
    try:
        dispatcher.compile(signature)
    except Exception as error:  # not always Numba's own: `x += 1` on a read-only array gives an AttributeError
        return error
    return None


def returned_parts(return_type: Any) -> list[Any]:
    return list(return_type) if isinstance(return_type, BaseTuple) else [return_type]


def returned_forms(kernel: UserKernel, inputs: Sequence[Form]) -> tuple[list[Form], bool]:
    """What a function that takes only its inputs returns, and whether it does so in a tuple."""
    return_type = specialized(kernel, inputs).signature.return_type
    forms = []
    for part in map(unliteral, returned_parts(return_type) or [types.none]):
        element, rank = (part.dtype, part.ndim) if isinstance(part, types.Array) else (part, 0)
        if not isinstance(element, types.Boolean | types.Number):
            raise InvalidTypeError(
                kernel.name,
                f"a function that takes only the inputs must return an array, a number or a tuple of those, not "
                f"{return_type}; if it fills outputs, leave those out of the call",
            )
        forms.append(Form(canonical(numpy_support.as_dtype(element), kernel.name), rank))
    return forms, isinstance(return_type, BaseTuple)

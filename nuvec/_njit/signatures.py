"""Compiles a user's `@njit` function for the arrays that it gets, and says what it returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from nuvec._core.base.dtypes import DType, canonical
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.control.user_kernel import UserKernel
from nuvec._core.graph.node import Type
from nuvec._njit.typed import leaves


class Form(NamedTuple):
    """What machine code depends on."""

    dtype: DType
    rank: int

    def __str__(self) -> str:
        return f"a {self.dtype} " + (f"array of rank {self.rank}" if self.rank else "scalar")


def forms(array_types: Sequence[Type]) -> tuple[Form, ...]:
    return tuple(Form(x.dtype, len(x.shape)) for x in array_types)


WRITES_TO_INPUT = "the function needs to write to an input, but inputs are read-only; write to an output or a copy"
_COPY = "copy"  # a kernel knows one, if its function cannot be called as it is


def signature_of(
    kernel: UserKernel, inputs: Sequence[Form], outputs: Sequence[Form], readonly: bool = True
) -> tuple[Any, ...]:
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
    signature = signature_of(kernel, inputs, outputs)
    if error := _compile_error(kernel, signature):
        problem = f"Numba cannot compile the function for ({', '.join(map(str, inputs))})"
        if not _compile_error(kernel, signature_of(kernel, inputs, outputs, readonly=False)):
            problem = WRITES_TO_INPUT
        raise InvalidTypeError(kernel.name, f"{problem}. Numba says:\n{error}")
    function = kernel.known.get(_COPY, kernel.function)
    returned = {found.args: found.return_type for found in function.nopython_signatures}
    if signature not in returned:
        raise InvalidTypeError(kernel.name, "the function runs in Numba's object mode; decorate it with @njit")
    if _writes_through_flat(function.overloads[signature]):
        raise InvalidTypeError(kernel.name, WRITES_TO_INPUT)
    return function, returned[signature]


def _writes_through_flat(compiled: Any) -> bool:
    """Numba lets `x.flat[i] = v` pass for a read-only `x`. Code from its disk cache has no types left to look at."""
    calls = getattr(compiled.type_annotation, "calltypes", {}).values()
    targets = (call.args[0] for call in calls if call is not None and len(call.args) == 3)  # target, index, value
    return any(isinstance(target, types.NumpyFlatType) and not target.array_type.mutable for target in targets)


def _compile_error(kernel: UserKernel, signature: tuple[Any, ...]) -> Exception | None:
    function = kernel.known.get(_COPY, kernel.function)
    if function.targetoptions.get("inline", "never") == "never":  # else it would run with its caller's options
        try:
            if signature not in function.overloads:
                function.compile(signature)
            return None
        except Exception as error:  # not always Numba's own: `x += 1` on a read-only array gives an AttributeError
            # A function that was declared with signatures refuses others, and so read-only arrays.
            if type(error) is not RuntimeError or _COPY in kernel.known:
                return error
    options = function.targetoptions | {"inline": "never", "locals": function.locals}
    kernel.known[_COPY] = numba.jit(**options)(function.py_func)
    return _compile_error(kernel, signature)


def returned_forms(kernel: UserKernel, inputs: Sequence[Form]) -> tuple[list[Form], Callable[[Iterator[Any]], Any]]:
    """What a function that takes only its inputs returns, and a function that nests such results as it does."""
    if (key := ("returns", *inputs)) not in kernel.known:
        return_type, found = specialized(kernel, inputs)[1], []
        for _, part in leaves("", return_type):
            element, rank = (part.dtype, part.ndim) if isinstance(part, types.Array) else (part, 0)
            if not isinstance(element, types.Boolean | types.Number):
                raise InvalidTypeError(
                    kernel.name, f"the function must return an array, a number or a tuple of those, not {part}"
                )
            found.append(Form(canonical(np.dtype(str(element)), kernel.name), rank))
        kernel.known[key] = found, functools.partial(_nested, return_type)
    return kernel.known[key]  # type: ignore[no-any-return]


def _nested(numba_type: Any, results: Iterator[Any]) -> Any:
    if not isinstance(numba_type, types.BaseTuple):
        return None if numba_type == types.none else next(results)
    parts = [_nested(part, results) for part in numba_type]
    return numba_type.instance_class(*parts) if isinstance(numba_type, types.BaseNamedTuple) else tuple(parts)

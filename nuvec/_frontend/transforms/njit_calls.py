"""Calls of a plain `@njit` function with nuvec's arrays. Each is an op, as under `nv.kernel`."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec._backends.cache import cached
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import DeviceError, InvalidTypeError, InvalidValueError, TraceError, user_line
from nuvec._core.base.forks import fork
from nuvec._core.base.layout import Shape
from nuvec._core.base.tuples import tuple_leaves
from nuvec._core.control.lists import pick
from nuvec._core.control.user_kernel import USER_KERNEL, Derivative, UserKernel
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._core.graph.primitive import Flags, Nodes
from nuvec._core.graph.scope import still_open
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.views import may_share_memory
from nuvec._runtime.evaluate import evaluate, to_host

ARRAYS = (Array, np.ndarray, np.generic)
_INPUTS = (*ARRAYS, int, float)


def kernel_inputs(args: Sequence[Any], is_cuda: bool = False) -> Nodes:
    """Python floats stay float64, as they would in a plain call."""
    device = next((arg.device for arg in args if isinstance(arg, Array)), context.settings.device)
    if is_cuda == (device is CPU):
        kind, place = ("@cuda.jit", "nv.gpu(0)") if is_cuda else ("@njit", "nv.cpu()")
        raise DeviceError("", f"a {kind} kernel cannot take arrays on {device}; use x.to_device({place})")
    return [as_node(arg, float64 if arg.__class__ is float else None, device) for arg in args]


def derive(derivative: Derivative) -> Any:
    with fork.lock:  # it imports Numba, and compiles
        from nuvec._njit import kernels

        return kernels.derive(derivative)


def returned_types(
    kernel: UserKernel, args: Sequence[Any], inputs: Nodes, others: Callable[[list[Shape | None]], Any] | None = None
) -> tuple[list[Type], Callable[..., Any]]:
    """The types of the results, and a function that nests such results as the kernel does.

    `others` may fill in the shapes that do not follow from the code.
    """
    with fork.lock:
        from nuvec._njit import kernels, signatures

        types = [x.type for x in inputs]
        results, nested = signatures.returned_forms(kernel, signatures.forms(types))
        shapes = kernels.result_shapes(kernel, types, tuple(results), lambda place: _plain_number(args[place]))
    if None in shapes and others is not None:
        shapes = others(shapes)
    likes = {x.ndim: x.shape for x in reversed(inputs)}  # a guess, which is checked as the kernel runs
    for form, shape in zip(results, shapes, strict=True):
        if shape is None and form.rank not in likes:
            fix = "give its shape with nv.kernel(function, out=...)"
            raise InvalidValueError("", f"the function returns {form}, whose shape is known only once it runs; {fix}")
    found = [likes[form.rank] if shape is None else shape for form, shape in zip(results, shapes, strict=True)]
    return [Type(shape, form.dtype, CPU) for form, shape in zip(results, found, strict=True)], nested


def _seen_shapes(kernel: UserKernel, inputs: Nodes, written: Flags, shapes: list[Shape | None]) -> list[Shape | None]:
    """Where the inputs have values, one more run shows the shapes."""
    shapes[len(shapes) - sum(written) :] = [x.shape for x in pick(inputs, written)]
    if None not in shapes or any(scope.abstract for x in inputs for scope in still_open(x.scopes)):
        return shapes
    evaluate(inputs)
    arrays = [np.array(to_host(x)) for x in inputs]
    for array in arrays:
        array.flags.writeable = False  # the type that it has been compiled for
    return [np.shape(x) for x in tuple_leaves(kernel.function(*(x if x.ndim else x[()] for x in arrays)))]


def _plain_number(x: Any) -> Any:
    return None if isinstance(x, Array) else x


def _is_njit(f: Any) -> bool:
    return type(f).__name__ == "CPUDispatcher"


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, tuple):
        return function(x)
    parts = [_mapped(function, part) for part in x]
    return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)


def _nesting(x: Any) -> Any:
    """Tells apart what compares equal, such as named and plain tuples."""
    return (type(x), *map(_nesting, x)) if isinstance(x, tuple) else None


def _call(function: Any, *args: Any) -> Any:
    args = tuple(x.value if type(x).__name__ == "OmittedArg" else x for x in args)
    given, inputs, kernel, written = _checked(function, args)
    values = [x for _, x in given]
    for name, x in pick(given, written):
        if not isinstance(x, Array):
            fix = f"pass nv.array({name}), which then has the new values"
            raise TraceError(
                function.__name__, f"the function writes to {name}, which is a NumPy array; {fix}", user_line()
            )
    types, nested = returned_types(kernel, values, inputs, functools.partial(_seen_shapes, kernel, inputs, written))
    result, *changed = nested(map(wrap, outputs(apply_multi(USER_KERNEL, inputs, (kernel,), types)) if types else ()))
    for target, new in zip(pick(values, written), changed, strict=True):
        target.assign(new)
    return result


def _checked(function: Any, args: tuple[Any, ...]) -> tuple[list[tuple[str, Any]], Nodes, UserKernel, list[bool]]:
    """The arrays and numbers with their parameters' names, their nodes, the kernel, and which of them it writes to."""
    names = [*inspect.signature(function.py_func).parameters]
    given = [(name, x) for name, arg in zip(names, args, strict=True) for x in tuple_leaves(arg)]
    for name, x in given:
        if not (isinstance(x, (*_INPUTS, str, np.dtype)) or callable(x)):
            kinds = "an array, a number, a string, None, a function or a tuple of those"
            raise InvalidTypeError("", f"beside nuvec's arrays, {name} must be {kinds}, not a {type(x).__name__}")
    given = [(name, x) for name, x in given if isinstance(x, _INPUTS)]
    inputs = kernel_inputs([x for _, x in given])
    kernel, written = _kernel_for(function, args, inputs)
    for place, (name, x) in enumerate(given):
        for other, y in (*given[:place], *given[place + 1 :]) if written[place] else ():
            if _are_aliased(x, y):
                problem = f"the function writes to {name}, which is aliased: it shares memory with {other}"
                fix = "pass a copy, or wrap the aliased call in an nv.kernel with a .vjp rule"
                raise TraceError(function.__name__, f"{problem}; {fix}", user_line())
    return given, inputs, kernel, written


def _kernel_for(function: Any, args: tuple[Any, ...], inputs: Nodes) -> tuple[UserKernel, list[bool]]:
    with fork.lock:
        from nuvec._njit.direct import Input, direct_kernel, version
        from nuvec._njit.signatures import forms

        pattern = _mapped(lambda x: Input if isinstance(x, _INPUTS) else x, args)
        key = function, pattern, forms([x.type for x in inputs])
        return cached((*key, _nesting(args), version(function)), lambda: direct_kernel(*key, derive))


def _are_aliased(x: Any, y: Any) -> bool:
    if isinstance(x, Array) and isinstance(y, Array):
        return may_share_memory(x, y)
    return isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and np.shares_memory(x, y)


def _handler(function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    is_native = _is_njit(function) and not function.targetoptions.get("forceobj")
    if is_native and any(isinstance(x, Array) for x in tuple_leaves(tuple(args))):
        return functools.partial(named_op(function.__name__)(_call), function)
    return None


@functools.cache
def intercept_numba() -> None:
    with fork.lock:
        from nuvec._njit.direct import intercept

        intercept(_handler)


def as_differentiated(f: Any, args: Sequence[Any], op_name: str) -> tuple[Any, Sequence[Any]]:
    """For a derivative of an `@njit` function itself: Python floats are float64, and no argument is changed."""
    if "numba" not in sys.modules or not _is_njit(function := inspect.unwrap(f, stop=_is_njit)):
        return f, args
    _refuse_aliased(function, args, op_name)
    widened = _mapped(lambda x: np.float64(x) if x.__class__ is float else x, tuple(args))

    def copied(x: Any) -> Any:
        return wrap(as_node(x)) if isinstance(x, Array | np.ndarray) else x

    def on_copies(*args: Any, **options: Any) -> Any:
        return function(*_mapped(copied, args), **{key: _mapped(copied, x) for key, x in options.items()})

    return on_copies if f is function else f, widened


def _refuse_aliased(function: Any, args: Sequence[Any], op_name: str) -> None:
    """A transform copies arguments one by one, so that the call itself would not see which of them share memory."""
    arrays = [x for x in tuple_leaves(tuple(args)) if isinstance(x, ARRAYS)]
    if any(itertools.starmap(_are_aliased, itertools.combinations(arrays, 2))):
        bound = inspect.signature(function.py_func).bind_partial(*args)
        bound.apply_defaults()
        named_op(op_name)(_checked)(function, tuple(bound.arguments.values()))

"""`njit`: a compiled function that a user's own `@njit` code can call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from nuvec._backends.backend import numba_function
from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import is_half
from nuvec._core.base.errors import DeviceError, InvalidTypeError, InvalidValueError, TraceError
from nuvec._core.base.tuples import tuple_source
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.compiling.calls import FlatCall, direct_names, parameter_names
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import build
from nuvec._runtime.evaluate import dense_values


class _Place(int):
    """Of a leaf."""


def njit(f: Callable[..., Any], /, *examples: Any) -> Callable[..., Any]:
    """`f`, compiled for arguments like these, as a Numba function. `@njit` code calls it natively, in `prange` too.

    It takes and gives NumPy arrays, numbers and tuples of them. A Python number counts as Numba's float64 or int64.
    What `f` captures, such as a model's weights, keeps its present value.

    >>> slope = nv.njit(nv.grad(lambda x: x**3), 1.0)
    >>> slope(2.0)
    12.0
    """
    require_callable(f, "njit")
    if context.scopes:
        raise TraceError("njit", "it cannot run inside a transform; call it once, outside")
    with errors_of("njit"):
        arguments = list(map(_as_arrays, examples))
    call = FlatCall("njit", direct_names(f), parameter_names(f), arguments, {})
    trace = traced_once("njit", f, [], lambda: Trace(f, call))
    given, outputs, places = len(call.argument_nodes), count(), count()
    _require_native(trace, given)
    tape = trace.tape.with_inputs([*range(given, len(trace.input_types)), *range(given)])
    return numba_function(  # type: ignore[no-any-return]
        getattr(f, "__name__", type(f).__name__),
        tape,
        dense_values(trace.input_nodes(call)[given:]),
        call.key.leaf_paths()[call.named_leaves :],
        [_pattern(_numbered(argument, places)) for argument in arguments],
        _pattern(build(trace.result, lambda _: _Place(next(outputs)))),
    )


def _as_arrays(example: Any) -> Any:
    if isinstance(example, tuple):
        return getattr(type(example), "_make", tuple)(map(_as_arrays, example))
    if not isinstance(example, Array | np.ndarray | np.generic | int | float | complex):
        problem = f"Numba passes arrays, numbers and tuples of them, not a {type(example).__name__}"
        raise InvalidTypeError("", f"{problem}; let the function capture it")
    return wrap(as_node(example if isinstance(example, Array) else np.asarray(example)))


def _numbered(argument: Any, places: Iterator[int]) -> Any:
    return [_numbered(part, places) for part in argument] if isinstance(argument, tuple) else _Place(next(places))


def _pattern(nest: Any) -> Callable[[Sequence[str]], str]:
    if isinstance(nest, _Place):
        return lambda names: names[nest]
    if not isinstance(nest, tuple | list):
        problem = f"the function must return arrays or tuples of them, not a {type(nest).__name__}"
        raise InvalidTypeError("njit", f"{problem}; nv.tree.leaves gives the arrays of a tree")
    parts = list(map(_pattern, nest))
    return lambda names: tuple_source(part(names) for part in parts)


def _require_native(trace: Trace, given: int) -> None:
    for error in filter(None, trace.errors):
        raise error.fresh()
    if trace.draws or trace.distance is None:
        problem = "the function uses the global random key, which native code cannot move"
        raise InvalidValueError("njit", f"{problem}; pass it a key, or noise, as an argument")
    if any(array_type.device is not CPU for array_type in trace.tape.types):
        raise DeviceError("njit", "the function must run on the CPU")
    if any(is_half(x.dtype) for x in (*trace.input_types[:given], *trace.output_types)):
        raise InvalidTypeError("njit", "Numba has no 16-bit floats; convert them inside the function, with astype")

"""Calls that stay Numba's. They serve wherever no derivative has to pass through them, as for `np.argsort`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numba
from numba import types

from nuvec._core.base.dtypes import int64
from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._njit.adapters import Adapter
from nuvec._njit.arrays import Array, assign
from nuvec._njit.ir import INDEX, Builder, Kind, Unsupported, Value
from nuvec._njit.typed import is_jitted, leaves
from nuvec._njit.values import Items, List, Maybe, Method, Range, Unknown, dtype_of

# Their results may share memory with their arguments, and a copy would not.
_VIEWS = re.compile(
    "as.*array|as_strided|atleast_.d|broadcast_.*|diagonal|expand_dims|flip.*|frombuffer|imag|moveaxis|nan_to_num|ravel"
    "|real|reshape|rollaxis|rot90|.*split|squeeze|swapaxes|transpose|trim_zeros|.*view"
)


@attrs.frozen(eq=False)
class Opaque:
    """The op takes each number, and each array's pointer and extents. It gives its results likewise."""

    function: Any
    signature: tuple[Any, ...]
    result: Any
    reason: Unsupported  # why it has no derivative
    failure: Failure
    writes: bool
    draws: frozenset[str]  # the random states that it uses: NumPy's, and that of Python's `random`
    seeds: bool


def opaque_call(
    builder: Builder, function: Any, args: Sequence[Any], options: Mapping[str, Any], reason: Unsupported
) -> Any:
    name = function.name if isinstance(function, Method) else getattr(function, "__name__", "")
    if (_VIEWS.fullmatch(name) and not is_jitted(function)) or not all(
        word.isidentifier() for word in (name, *options)
    ):
        raise reason
    adapter, given = Adapter(), list[Array | Value]()

    def leaf(x: Any) -> str:
        if isinstance(x, Items | List | Maybe | Method | Range | Unknown | slice):
            raise reason
        if isinstance(x, Value) and x.block is None:  # some functions need a literal
            return adapter.constant(x.number.item() if x.dtype == int64 or x.dtype.kind == "b" else x.number)
        if not isinstance(x, Array | Value):
            return adapter.constant(x)
        given.append(x)
        return adapter.parameter()

    callee = f"{leaf(function.owner)}.{name}" if isinstance(function, Method) else adapter.constant(function)
    passed = [adapter.spelled(x, leaf) for x in args] + [
        f"{key}={adapter.spelled(x, leaf)}" for key, x in options.items()
    ]
    jitted = adapter.function(name, f"return {callee}({', '.join(passed)})")
    signature, result, writes = _compiled(jitted, given, reason)
    if not isinstance(function, Method) and _may_return_view(function, signature, result, writes):
        raise reason
    writes = writes or (result == types.none and not is_jitted(function))  # `sort` ignores the read-only flag
    failure = Failure(InvalidValueError, builder.name, f"{name} raised an exception", builder.line)
    draws = frozenset(re.findall(r"numba_get_(\w+)_random_state", jitted.inspect_llvm(signature)))
    seeds = name == "seed" and not is_jitted(function)
    return _emit(builder, Opaque(jitted, signature, result, reason, failure, writes, draws, seeds), given)


def _may_return_view(function: Any, signature: Sequence[Any], result: Any, writes: bool) -> bool:
    """For a user's function. A view of a read-only argument is read-only too."""
    if str(getattr(function, "__module__", "")).startswith("numpy"):
        return False
    given = {x.dtype for x in signature if isinstance(x, types.Array)}
    returned = [x for _, x in leaves("", result) if isinstance(x, types.Array)]
    return any(x.dtype in given and (writes or not x.mutable) for x in returned)


def _compiled(jitted: Any, given: Sequence[Array | Value], reason: Unsupported) -> tuple[tuple[Any, ...], Any, bool]:
    """The signature, the result's type, and whether it needs to write to an array."""
    for writes in (False, True):
        elements = [numba.from_dtype(x.dtype) for x in given]
        signature = tuple(
            types.Array(element, x.ndim, "C", readonly=not writes) if isinstance(x, Array) else element
            for x, element in zip(given, elements, strict=True)
        )
        try:
            jitted.compile(signature)
        except Exception:  # not always Numba's own
            continue
        return signature, jitted.overloads[signature].signature.return_type, writes
    raise reason


def _emit(builder: Builder, opaque: Opaque, given: Sequence[Array | Value]) -> Any:
    kinds = []
    for _, part in leaves("", opaque.result):
        is_array = isinstance(part, types.Array)
        try:
            dtype = dtype_of(part.dtype if is_array else part)
        except Unsupported:
            raise opaque.reason from None
        kinds += [Kind(dtype, "pointer"), *[INDEX] * part.ndim] if is_array else [Kind(dtype)]
    dense = [x.copied_if(~x.is_dense()) if isinstance(x, Array) else x for x in given]
    args = [value for x in dense for value in ([x.base, x.offset, *x.shape] if isinstance(x, Array) else [x])]
    results = iter(builder.emit("call", args, kinds, opaque).results)
    for x, copy in zip(given, dense, strict=True):
        if opaque.writes and isinstance(x, Array) and copy is not x:
            assign(x, copy)

    def rebuilt(part: Any) -> Any:
        if isinstance(part, types.BaseTuple):
            return tuple(map(rebuilt, part))
        if isinstance(part, types.Array):  # the call's own memory lasts until it is made again
            base, shape = next(results), [next(results).at_least(0) for _ in range(part.ndim)]
            return Array.dense(base, shape).copy(layout=part.layout)
        return None if part == types.none else next(results)

    return rebuilt(opaque.result)

"""What an operator, an attribute, an index or a call does with the values that it is given."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from nuvec._core.base.dtypes import bool_, int64
from nuvec._njit import arrays, library, scalars
from nuvec._njit.adapters import writable
from nuvec._njit.arrays import Array
from nuvec._njit.ir import Builder, Unsupported, Value
from nuvec._njit.library import BUILTINS, LIST_METHODS, NUMPY, Call
from nuvec._njit.opaque import opaque_call
from nuvec._njit.substitutes import SUBSTITUTES
from nuvec._njit.typed import is_jitable, is_jitted, is_vectorized, source_of, with_names, without_none
from nuvec._njit.values import (
    LISTS,
    List,
    Maybe,
    Method,
    Range,
    Unknown,
    chosen,
    constant,
    converted,
    item,
    truth,
    unwrapped,
)

# Reads a function, given its arguments' types and values.
Inliner = Callable[[Any, Sequence[Any], Sequence[Any]], Any]
_MODULES = {"": operator, "math.": math, "np.": np, "np.linalg.": np.linalg, "builtins.": builtins}
_NUMBAS = ("prange", "internal_prange", "length_of_iterator", "empty_inferred")  # some are from comprehensions


class Site(NamedTuple):
    """A call, with Numba's types."""

    function: Any
    function_type: Any
    args: Sequence[Any]
    types: Sequence[Any]
    options: Mapping[str, tuple[Any, Any]]  # values and types
    signature: Any


def known_name(function: Any) -> str:
    """Its name with its module, as users spell it, or "" for a function that is no library's."""
    name = getattr(function, "__name__", "")
    if function is writable or (name in _NUMBAS and function.__module__.startswith("numba.")):
        return f"{'np' if name in NUMPY else 'builtins'}.{name}"
    return next((prefix + name for prefix, module in _MODULES.items() if getattr(module, name, None) is function), "")


def element_function(function: Any, count: int, inline: Inliner) -> Callable[..., Value] | None:
    if is_vectorized(function):
        return functools.partial(_vectorized, function, inline)
    name = known_name(function)
    element = None if name == "math.remainder" else scalars.function_named(name.rpartition(".")[2], count)
    return functools.partial(_ufunc, function, element) if element and isinstance(function, np.ufunc) else element


def _ufunc(function: np.ufunc, element: Callable[..., Value], *args: Value) -> Value:
    """Unlike Numba's operators, NumPy's functions do not widen integers."""
    result = element(*args)
    if result.is_float or any(x.is_float for x in args):
        return result
    dtype = function.resolve_dtypes((*(x.dtype for x in args), None))[-1]
    return result if dtype.kind == "f" else result.cast(dtype)


def _vectorized(function: Any, inline: Inliner, *args: Value) -> Any:
    """One element of a `@vectorize` function, whose declared signatures convert what goes in and out."""
    kinds = tuple(numba.from_dtype(x.dtype) for x in args)
    if (signature := function.find_ewise_function(kinds)[0]) is None:
        return inline(function.__wrapped__, kinds, args)
    return converted(args[0].builder, inline(function.__wrapped__, signature.args, args), signature.return_type)


def call(builder: Builder, site: Site, result: Any, inline: Inliner) -> Any:
    options = {key: value for key, (value, _) in site.options.items()}
    try:
        with builder.attempt():
            return _as_program(builder, site, result, inline)
    except Unsupported as reason:
        reason.line = reason.line or builder.line
        if str(getattr(site.function, "__module__", "")).startswith("numba.core"):
            raise Unsupported("a try block or one of Numba's own intrinsics", reason.line) from None
        return opaque_call(builder, site.function, [*map(with_names, site.args, site.types)], options, reason)


def _as_program(builder: Builder, site: Site, result: Any, inline: Inliner) -> Any:
    function, args = site.function, [*site.args]
    options = {key: value for key, (value, _) in site.options.items()}
    if is_jitted(function):
        return inline(function, site.signature.args, _by_position(builder, source_of(function), args, options))
    if isinstance(site.function_type, types.NamedTupleClass):
        return tuple(function(*args, **options))
    if function is bool and isinstance(args[0], Maybe):
        return args[0].is_given & truth(args[0].value)
    args, kinds = [*map(unwrapped, args)], [*map(without_none, site.types)]
    own, name = Call(builder, result, kinds), known_name(function)
    if isinstance(site.function_type, types.NumberClass) and len(args) == 1:
        return (BUILTINS["float"] if isinstance(args[0], Value) else NUMPY["array"])(own, *args)
    if function is numba.typed.List:
        return BUILTINS["list"](own, *args)
    if isinstance(function, Method) and function.name == "empty_list":
        return BUILTINS["list"](own)
    module, _, last = name.partition(".")
    entry = {"np": NUMPY, "builtins": BUILTINS}.get(module, {}).get(last)
    if isinstance(function, Method):
        name, own, args = (
            f".{function.name}()",
            own._replace(given=[function.owner_type, *kinds]),
            [function.owner, *args],
        )
        entry = {Array: NUMPY, List: LIST_METHODS}.get(type(function.owner), {}).get(function.name)
    if entry is not None and _takes(entry, [own, *args], options):
        return entry(own, *args, **options)
    count = getattr(function, "nin", len(args))
    if not options and (element := element_function(function, count, inline)) is not None:
        return own.mapped(element, args[:count], *args[count:])
    source = SUBSTITUTES.get((last, getattr(own.first, "ndim", 0))) if module == "np" else None
    if not name and is_jitable(site.function_type) and inspect.isfunction(function):
        source = function
    if source is None or not _takes(source, args, options):
        form = " with these arguments" if entry or source else ""
        raise Unsupported(f"{name or getattr(function, '__name__', 'this call')}{form}")
    if any(isinstance(x, Maybe) for x in (*site.args, *options.values())):
        raise Unsupported(f"{name or function.__name__} of a variable that is sometimes None")
    bound = inspect.signature(source).bind(*site.types, **{key: kind for key, (_, kind) in site.options.items()})
    kinds = [bound.arguments.get(key) or types.Omitted(x.default) for key, x in bound.signature.parameters.items()]
    made = inline(source, [*map(types.unliteral, kinds)], _by_position(builder, source, args, options))
    return made.copy(own.dtype, result.layout) if isinstance(made, Array) and source is not function else made


def _takes(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True


def _by_position(builder: Builder, source: Any, args: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    bound = inspect.signature(source).bind(*args, **options)
    return [
        bound.arguments[key] if key in bound.arguments else constant(builder, () if x.default is x.empty else x.default)
        for key, x in bound.signature.parameters.items()
    ]


def operate(own: Call, function: Any, operands: Sequence[Any], is_in_place: bool = False) -> Any:
    if (name := function.__name__) in ("is_", "is_not") and None in operands:
        other = operands[operands[0] is None]
        is_given = other.is_given if isinstance(other, Maybe) else own.builder.const(other is not None, bool_)
        return ~is_given if name == "is_" else is_given
    if name in ("not_", "eq", "ne", "is_", "is_not") and any(isinstance(x, Maybe) for x in operands):
        raise Unsupported(f"the operator {name} on a variable that is sometimes None")
    operands = [*map(unwrapped, operands)]
    first, last = operands[0], operands[-1]
    if name in ("is_", "is_not") and all(isinstance(x, Value) and x.dtype == bool_ for x in operands):
        return first.eq(last) if name == "is_" else first.ne(last)
    if name == "matmul":
        return NUMPY["dot"](own, first, last, first if is_in_place else None)
    if name == "not_":
        return ~truth(first)
    if all(isinstance(x, Array | Value) for x in operands) and (element := scalars.function_named(name, len(operands))):
        return own.mapped(element, operands, first if is_in_place and isinstance(first, Array) else None)
    if isinstance(first, tuple) and name in ("add", "eq", "ne", "contains") and not isinstance(own.result, types.List):
        return first + last if name == "add" else _compared(own.builder, name, first, last)
    if isinstance(first, List) and name == "add":
        library.extend(made := first if is_in_place else BUILTINS["list"](own, first), last)
        return made
    if isinstance(own.result, LISTS) and name == "mul" and not is_in_place:
        (repeated, count), made = (first, last) if isinstance(first, List) else (last, first), BUILTINS["list"](own)
        own.builder.each(count.cast(int64).max(0), lambda _: library.extend(made, repeated))
        return made
    if all(isinstance(x, str) for x in operands) and name in ("eq", "ne"):
        return own.builder.const(function(*operands), bool_)
    raise Unsupported(next((x.what for x in operands if isinstance(x, Unknown)), f"the operator {name} on these types"))


def _compared(builder: Builder, name: str, parts: tuple[Any, ...], other: Any) -> Value:
    others = [other] * len(parts) if name == "contains" else other
    if name == "contains" and all(isinstance(x, str) for x in (*parts, other)):
        return builder.const(other in parts, bool_)
    if not all(isinstance(x, Value) for x in (*parts, *others)):
        raise Unsupported("a comparison of nested tuples")
    tests = map(scalars.BINARY["eq"], parts, others)
    if name == "contains":
        return functools.reduce(operator.or_, tests, builder.const(False, bool_))
    is_equal = functools.reduce(operator.and_, tests, builder.const(len(parts) == len(others), bool_))
    return is_equal if name == "eq" else ~is_equal


def attribute(builder: Builder, x: Any, numba_type: Any, name: str, result: Any) -> Any:
    if isinstance(result, types.BoundFunction):
        return Method(x, name, numba_type)
    if isinstance(numba_type, types.BaseNamedTuple):
        return x[numba_type.fields.index(name)]
    if isinstance(x, Array | Value) and name == "real":
        return x
    if isinstance(x, Array):
        known = {"shape": x.shape, "T": x.transposed(), "size": x.size, "dtype": x.dtype}
        known |= {"ndim": builder.const(x.ndim), "itemsize": builder.const(x.dtype.itemsize)}
        if name == "flat" and numba_type.layout == "C":
            return arrays.reshaped(x, [x.size])
        if name in known:
            return known[name]
    elif not isinstance(x, Value | List | Unknown | tuple):
        return getattr(x, name) if isinstance(x, Range | slice) else constant(builder, getattr(x, name))
    raise Unsupported(f"the attribute .{name}")


def _listed(x: List, key: Any) -> Array:
    if not isinstance(key, Value):
        raise Unsupported("a write to a slice of a list")
    return arrays.view(x.array, key, True)


def get_item(x: Any, key: Any, is_checked: bool) -> Any:
    if isinstance(x, Array):
        return item(x, key, is_checked)
    if isinstance(x, List) and isinstance(key, slice):
        library.extend(part := List.empty(x.data.builder, x.data.dtype), arrays.view(x.array, key))
        return part
    if isinstance(x, List):
        return _listed(x, key).get([])
    if isinstance(x, tuple) and isinstance(key, slice):
        return x[slice(*(end and int(end.number) for end in (key.start, key.stop, key.step)))]
    if isinstance(x, tuple):
        return chosen(x, key)
    raise Unsupported(x.what if isinstance(x, Unknown) else f"indexing a {type(x).__name__}")


def set_item(x: Any, key: Any, value: Any, is_checked: bool) -> None:
    if not isinstance(x, Array | List):
        raise Unsupported(x.what if isinstance(x, Unknown) else f"a write to a {type(x).__name__}")
    target = _listed(x, key) if isinstance(x, List) else arrays.view(x, key, is_checked)
    if isinstance(value, tuple):
        value = NUMPY["array"](Call(target.builder, numba.from_dtype(target.dtype)), value)
    arrays.assign(target, value.array if isinstance(value, List) else value)

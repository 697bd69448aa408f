"""Python's built-ins, iterators and lists."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import int64
from nuvec._njit import arrays, scalars
from nuvec._njit.arrays import Array
from nuvec._njit.ir import Value
from nuvec._njit.library.entries import (
    BUILTINS,
    Call,
    Entry,
    as_array,
    as_extents,
    as_number,
    builtin_entry,
    numpy_entry,
)
from nuvec._njit.library.making import round_to
from nuvec._njit.values import Items, List, Range, items, taken, truth


@numpy_entry()
def _ndindex(call: Call, *shape: Any) -> Items:
    extents = as_extents(shape[0] if len(shape) == 1 else shape)
    strides = Array.dense(call.builder.const(0), extents).strides

    def at(trip: Value) -> tuple[Value, ...]:
        return tuple(
            trip.quot(stride.max(1)).rem(n.max(1)).at_least(0) for n, stride in zip(extents, strides, strict=True)
        )

    return Items(arrays.product(call.builder, [n.max(0) for n in extents]), at)


@numpy_entry()
def _ndenumerate(call: Call, arr: Any) -> Items:
    indices = _ndindex(call, as_array(arr).shape)
    return Items(indices.count, lambda trip: (index := indices.at(trip), arr.get(index)))


@builtin_entry("range prange internal_prange")
def _range(call: Call, *args: Value) -> Range:
    zero, one, given = call.builder.const(0), call.builder.const(1), [x.cast(int64) for x in args]
    return Range(*([zero, *given, one] if len(given) == 1 else [*given, one][:3]))


@builtin_entry()
def _slice(call: Call, *args: Any) -> slice:
    return slice(*args)


@builtin_entry("len length_of_iterator")
def _len(call: Call, x: Any) -> Value:
    return call.builder.const(len(x)) if isinstance(x, tuple) else items(call.builder, x).count


@builtin_entry()
def _enumerate(call: Call, x: Any, start: Value | None = None) -> Items:
    inner = taken(call.builder, x)
    return Items(inner.count, lambda trip: (trip + (start.cast(int64) if start else 0), inner.at(trip)), inner.finish)


@builtin_entry()
def _zip(call: Call, *parts: Any) -> Items:
    inner = [taken(call.builder, x) for x in parts]
    count = functools.reduce(Value.min, (x.count for x in inner))
    return Items(count, lambda trip: tuple(x.at(trip) for x in inner), lambda: [x.finish() for x in inner])


@builtin_entry()
def _list(call: Call, x: Any = ()) -> List:
    made = List.empty(call.builder, call.dtype)
    extend(made, x)
    return made


def extend(target: List, x: Any) -> None:
    if isinstance(x, tuple):
        for part in x:
            target.append(part)
    else:
        inner = taken(target.data.builder, x)
        target.data.builder.each(inner.count, lambda trip: target.append(inner.at(trip)))


def _folded(step: Callable[[Value, Value], Value], start: float | None = None) -> Entry:
    def reduce(call: Call, *args: Any) -> Value:
        if start is not None and len(args) > 1:
            return step(as_number(args[1]).cast(call.dtype), reduce(call, args[0]))
        parts = args[0] if len(args) == 1 else args
        if isinstance(parts, tuple):
            return functools.reduce(step, [as_number(x).cast(call.dtype) for x in parts])
        inner, builder = taken(call.builder, parts), call.builder
        if start is None:
            builder.fail_if(inner.count.eq(0), "an empty sequence has no least or greatest item")
        first = as_number(inner.at(builder.const(0)) if start is None else builder.const(start)).cast(call.dtype)
        return builder.fold(
            inner.count,
            [first],
            lambda trip, s: [step(s[0], as_number(inner.at(trip)).cast(call.dtype)).cast(call.dtype)],
        )[0]

    return reduce


BUILTINS |= {"max": _folded(scalars.greater_of), "min": _folded(scalars.lesser_of), "sum": _folded(Value.__add__, 0)}
BUILTINS["round"] = round_to
BUILTINS["bool"] = lambda call, x: truth(x)
BUILTINS["int"] = BUILTINS["float"] = lambda call, x: as_number(x.get([]) if isinstance(x, Array) else x)
BUILTINS["divmod"] = lambda call, a, b: (scalars.BINARY["floordiv"](a, b), scalars.BINARY["mod"](a, b))
BUILTINS["iter"] = lambda call, x: items(call.builder, x)
LIST_METHODS: dict[str, Entry] = {
    "append": lambda call, own, x: own.append(x),
    "extend": lambda call, own, x: extend(own, x),
    "pop": lambda call, own, place=None: own.pop(place),
    "clear": lambda call, own: call.builder.store(own.cell, 0, call.builder.const(0)),
    "copy": _list,
}

"""Symbolic numbers as JSON: a table of formulas, to which `{"$": place}` refers from anywhere."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Callable, Sequence
from functools import reduce
from string import Formatter
from typing import Any

import numpy as np

from nuvec._core.base import dtypes
from nuvec._core.base.sizes import MIN_SYMBOL, SIGNS, SYMBOLIC, Guard, Symbolic, Symbols, formula, plain
from nuvec._core.base.templates import UNDEFINED, guard_source
from nuvec._core.graph.schema import DTYPES, FILE_TEXT, Fields, require
from nuvec._core.primitives.sources import hex_bits

_MAX_BITS = 256


def _bounded(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """For a function whose result, with a large second argument, would fill the memory."""

    def checked(x: Any, y: Any) -> Any:
        if type(x) is not float and type(y) is int and y > _MAX_BITS:
            raise OverflowError
        return function(x, y)

    return checked


def _bits(x: Any, dtype: Any) -> int | None:
    return dtypes.bits_of(x, dtypes.canonical(dtype)) if dtype in DTYPES and type(x) is not str else None


_ON_NUMBERS: tuple[Callable[..., Any], ...] = (
    *(*SIGNS, operator.neg, operator.pos, operator.abs, operator.invert, int.bit_length),
    *(min, max, math.floor, math.ceil, math.trunc, pow),
)
_NAMES = {function: function.__name__.rstrip("_") for function in _ON_NUMBERS}
_FUNCTIONS = {name: function for function, name in _NAMES.items()}
_NAMES |= {round: "round", hex_bits: "hex", dtypes.bits_of: "bits"}
_FUNCTIONS |= {name: _bounded(function) for function, name in _NAMES.items() if name in ("pow", "lshift", "hex")}
_FUNCTIONS |= {"round": lambda x, *digits: round(x, *(max(-_MAX_BITS, count) for count in digits))}
_WITH_TEXT: dict[str, Callable[..., Any]] = {
    "bits": _bits,
    "is": lambda x, name: type(x).__name__ == name,
    "join": lambda *parts: "".join(map(str, parts)),
}
_FUNCTIONS |= _WITH_TEXT


class Writer:
    """For symbols that are still open: a number that no formula can give is fixed, by a guard."""

    def __init__(self, symbols: Symbols, sizes: Sequence[Any]) -> None:
        """The table starts, unwritten, with `sizes`."""
        self._symbols, self._sizes = symbols, sizes
        self._written = {size.number: {"$": place} for place, size in enumerate(sizes) if type(size) in SYMBOLIC}
        self.formulas: list[list[Any]] = []

    def written(self, value: Any) -> Any:
        if type(value) in SYMBOLIC:
            if value.symbols is not self._symbols:
                return plain(value)
            if value.number not in self._written:
                self._written[value.number] = self._number(value)
            return self._written[value.number]
        if isinstance(value, dict):
            return {key: self.written(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.written, value))
        return value.name if isinstance(value, np.dtype) else value

    def range(self, place: int, name: str) -> dict[str, Any]:
        """The guard that goes without saying: a symbol is not 0 or 1, and those sizes are themselves."""
        size = self._sizes[place]
        relation, bound = (operator.ge, MIN_SYMBOL) if type(size) in SYMBOLIC else (operator.eq, size)
        return {"test": self._added(_NAMES[relation], {"$": place}, bound), "text": f"{name} {SIGNS[relation]} {bound}"}

    def guards(self) -> list[dict[str, Any]]:
        """Last, since writing may add some."""
        done: dict[int, tuple[Guard, dict[str, Any]]] = {}
        while pending := [x for x in self._symbols.guards.values() if id(x) not in done]:
            done |= {id(x): (x, self._guard(x)) for x in pending}
        return [done[id(x)][1] for x in self._symbols.guards.values()]

    def _guard(self, guard: Guard) -> dict[str, Any]:
        is_of_type = guard.relation is isinstance
        name, bound = ("is", guard.bound.__name__) if is_of_type else (_NAMES[guard.relation], guard.bound)
        text = guard_source(guard, formula(guard.subject), bound if is_of_type else repr(bound))
        return {"test": self._added(name, self.written(guard.subject), bound), "text": text[:FILE_TEXT]}

    def _added(self, *entry: Any) -> dict[str, int]:
        self.formulas.append(list(entry))
        return {"$": len(self._sizes) + len(self.formulas) - 1}

    def _number(self, x: Any) -> Any:
        if x.function is None:
            return self._folded("add", [self._term(*term) for term in x.terms.items()])
        is_finite = all(type(arg) is not float or math.isfinite(arg) for arg in x.args)
        if is_finite and x.function in _NAMES:
            return self._added(_NAMES[x.function], *self.written(x.args))
        if is_finite and (parts := _message_parts(x)):
            return self._added("join", *self.written(parts))
        plain(tuple(x.args))
        return x.value

    def _term(self, monomial: Sequence[int], coefficient: int) -> Any:
        factors = [self.written(self._symbols.numbers[number]) for number in monomial]
        return self._folded("mul", factors if factors and coefficient == 1 else [coefficient, *factors])

    def _folded(self, name: str, parts: Sequence[Any]) -> Any:
        return reduce(lambda a, b: self._added(name, a, b), parts)


def _message_parts(x: Symbolic) -> list[Any]:
    """Those of a call of `str.format` that has only empty fields."""
    template, args = getattr(x.function, "__self__", None), iter(x.args)
    pieces = list(Formatter().parse(template)) if type(template) is str else []
    if any(field or spec or conversion for _, field, spec, conversion in pieces):
        return []
    return [part for text, field, *_ in pieces for part in ([text] if field is None else [text, next(args)])]


def filled(value: Any, table: Sequence[Any]) -> Any:
    """With the table's numbers in place of the references."""
    if type(value) is list:
        return [filled(part, table) for part in value]
    if type(value) is not dict:
        return value
    if value.keys() != {"$"}:
        return {key: filled(part, table) for key, part in value.items()}
    return table[Fields(value).integer("$", 0, len(table) - 1)]


def evaluated(formulas: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """The table. A number that does not exist for these sizes is None, which fails any guard and any field."""
    table: list[Any] = list(sizes)
    for entry in formulas:
        is_known = type(entry) is list and entry and type(entry[0]) is str and entry[0] in _FUNCTIONS
        require(is_known, f"{reprlib.repr(entry)} is no formula")
        table.append(_result(entry[0], filled(entry[1:], table)))
    return table


def _result(name: str, args: Sequence[Any]) -> Any:
    if not all(type(x) in (int, float, bool) or (type(x) is str and name in _WITH_TEXT) for x in args):
        return None
    try:
        value = _FUNCTIONS[name](*args)
    except UNDEFINED:
        return None
    is_large = (type(value) is int and value.bit_length() > _MAX_BITS) or (type(value) is str and value[FILE_TEXT:])
    return None if is_large or type(value) is complex else value

"""Fills in other sizes: generated code evaluates guards and symbolic numbers, and rebuilds what holds them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any, Generic, TypeVar

import attrs
import numpy as np

from nuvec._core.base.cached import cached_property
from nuvec._core.base.devices import Device
from nuvec._core.base.iterators import picker
from nuvec._core.base.sizes import (
    MAX_SYMBOL,
    MIN_SYMBOL,
    SIGNS,
    SYMBOLIC,
    Guard,
    Symbolic,
    Symbols,
    deferred,
    formula,
    is_symbolic,
)

T = TypeVar("T")

_PLAIN = frozenset([int, float, bool, str, bytes, type(None)])
_CONSTANT = np.dtype, Device, enum.Enum, type, range
UNDEFINED = ArithmeticError, ValueError, TypeError  # what a number raises for sizes that it was not made for


class _Program:
    """Straight-line code in which each number is computed once."""

    def __init__(self, symbols: Symbols) -> None:
        self.lines: list[str] = []
        self._symbols, self._functions = symbols, list[str]()
        self._names: dict[str, Any] = {"UNDEFINED": UNDEFINED}
        self._done = set(range(len(symbols.sizes)))

    def name(self, x: Any) -> str:
        if type(x) is int:
            return str(x)
        if type(x) not in SYMBOLIC:
            self._names[name := f"c{len(self._names)}"] = x
            return name
        # Parts come first, so that a long chain needs no deep recursion.
        needed, pending = set(), [x]
        for number in pending:
            if type(number) in SYMBOLIC and number.number not in self._done and number.number not in needed:
                needed.add(number.number)
                factors = () if number.function else (n for monomial in number.terms for n in monomial)
                pending += [*number.args, *map(self._symbols.numbers.__getitem__, factors)]
        for place in sorted(needed):
            self._done.add(place)
            self.lines.append(f"n{place} = {self._source(self._symbols.numbers[place])}")
        return f"n{x.number}"

    def _source(self, x: Symbolic) -> str:
        if x.function is None or x.function in SIGNS:
            return formula(x, self.name)
        self._functions.append(function := self.name(x.function))
        return f"{function}({', '.join(map(self.name, x.args))})"

    def function(self, lines: Iterable[str]) -> Callable[..., Any]:
        head = f"def run({', '.join(f'n{number}' for number in range(len(self._symbols.sizes)))}):"
        exec(compile("\n    ".join([head, *lines]), "<nuvec sizes>", "exec"), self._names)
        return self._names.pop("run")  # type: ignore[no-any-return]

    def for_symbols(self, function: Any) -> Callable[..., Any]:
        """The same code for the symbols of a later stage."""
        lifted = {name: partial(deferred, self._names[name]) for name in self._functions}
        return FunctionType(function.__code__, self._names | lifted)


def guard_test(symbols: Symbols) -> Callable[..., Guard | None]:
    """A function from the symbols' values to the first guard that they break."""
    program = _Program(symbols)
    for guard in symbols.guards.values():
        program.lines.append(f"guard = {program.name(guard)}")
        test = guard_source(guard, program.name(guard.subject), program.name(guard.bound))
        program.lines.append(f"if not {test}: return guard")
    body = ["pass", *program.lines]
    return program.function(["try:", *(f"    {line}" for line in body), "except UNDEFINED:", "    return guard"])


def are_symbol_values(values: Iterable[int]) -> bool:
    return all(MIN_SYMBOL <= value <= MAX_SYMBOL for value in values)


def guard_source(guard: Guard, subject: str, bound: str) -> str:
    return (
        f"{subject} {SIGNS[guard.relation]} {bound}" if guard.relation in SIGNS else f"isinstance({subject}, {bound})"
    )


class Record:
    """A plain object whose attributes a template may fill in."""


class Later(Generic[T]):
    """A part that is large and seldom read, which a template fills in only then."""

    def __init__(self, value: T) -> None:
        self.value = value


class _Unfilled(Later[T]):
    def __init__(self, template: Callable[[], Template[T]], values: Sequence[int]) -> None:
        self._template, self._values = template, values

    @cached_property
    def value(self) -> T:  # type: ignore[override]
        return self._template().filled(self._values)


def _record(cls: type, names: Sequence[str], values: Sequence[Any]) -> Any:
    record: Any = object.__new__(cls)
    vars(record).update(zip(names, values, strict=True))
    return record


class Template(Generic[T]):
    """Containers, attrs objects and records that hold symbolic numbers. What holds none is shared by all copies.

    Instances of `constants` are not looked into. `opaque` lists all else that could not be.
    """

    def __init__(self, value: T, symbols: Symbols, constants: tuple[type, ...] = ()) -> None:
        self.opaque: list[Any] = []
        self._constants, self._symbols = (*_CONSTANT, *constants), symbols
        self._start: list[Any] = []  # each part has a slot here, in which those that vary are yet to be made
        self._numbers: dict[int, int] = {}
        self._steps: list[tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = []
        self._slots: dict[Hashable, int | None] = {}
        self._visited: list[Any] = []  # so that their ids stay theirs
        root = self._visit(value)
        self._root = self._slot(value) if root is None else root
        del self._slots, self._visited
        program = _Program(symbols)
        stores = [f"slots[{slot}] = {program.name(symbols.numbers[number])}" for number, slot in self._numbers.items()]
        start = f"slots = {program.name(self._start)}.copy()"
        self._evaluate = program.function([*program.lines, start, *stores, "return slots"])
        self._substitute = program.for_symbols(self._evaluate)

    def _slot(self, value: Any = None) -> int:
        self._start.append(value)
        return len(self._start) - 1

    def _visit(self, value: Any) -> int | None:
        """Its slot, or None if it does not vary."""
        cls = type(value)
        if cls in _PLAIN:
            return None
        if cls in SYMBOLIC:
            if value.symbols is self._symbols and value.number not in self._numbers:
                self._numbers[value.number] = self._slot()
            return self._numbers[value.number] if value.symbols is self._symbols else self._slot(value.fixed())
        if id(value) not in self._slots:
            self._visited.append(value)
            self._slots[id(value)] = self._visit_parts(value, cls)
        return self._slots[id(value)]

    def _visit_parts(self, value: Any, cls: type) -> int | None:
        make: Callable[[Any], Any]
        parts: Collection[Any]
        if isinstance(value, self._constants):
            return None
        if isinstance(value, Later):
            template = cache(partial(Template, value.value, self._symbols, self._constants))
            parts, make = self._symbols.sizes, partial(_Unfilled, template)
        elif isinstance(value, tuple):
            parts, make = value, partial(tuple.__new__, cls)
        elif cls in (list, set, frozenset):
            parts, make = value, cls
        elif cls is dict:
            keys = list(value)
            parts, make = tuple(value.values()), lambda values: dict(zip(keys, values, strict=True))
        elif isinstance(value, Record):
            parts, make = tuple(vars(value).values()), partial(_record, cls, list(vars(value)))
        elif attrs.has(cls):
            parts, make = tuple(getattr(value, field.name) for field in attrs.fields(cls)), lambda args: cls(*args)
        else:
            self.opaque.append(value)
            return None
        found: Sequence[Any] = [None if type(part) in _PLAIN else self._visit(part) for part in parts]
        if found.count(None) == len(found):
            return None
        key = (
            cls,
            *(
                (part,) if type(part) is int else -id(part) if s is None else s
                for part, s in zip(parts, found, strict=True)
            ),
        )
        if isinstance(value, tuple) and key in self._slots:
            return self._slots[key]
        slots = [self._slot(part) if slot is None else slot for part, slot in zip(parts, found, strict=True)]
        self._slots[key] = slot = self._slot()
        self._steps.append((slot, make, picker(slots)))
        return slot

    def filled(self, values: Sequence[Any]) -> T:
        """For these values of the symbols, which must pass the guards."""
        slots = (self._substitute if is_symbolic(tuple(values)) else self._evaluate)(*values)
        for slot, make, get in self._steps:
            slots[slot] = make(get(slots))
        return slots[self._root]  # type: ignore[no-any-return]

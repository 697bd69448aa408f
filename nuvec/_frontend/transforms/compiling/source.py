"""The Python source of a fast path. Users' values reach it only as numbered constants."""

from __future__ import annotations

import keyword
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from nuvec._frontend.transforms.captures.probes import Access, Place
from nuvec._frontend.trees.kinds import UNSET

_MISS = ": raise Miss"


class Source:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}  # the generated function's globals
        self.variables: list[str] = []
        self._lines: list[str] = []
        self._places: dict[Place, str] = {}

    def constant(self, value: Any) -> str:
        self.names[name := f"k{len(self.names)}"] = value
        return name

    def fresh(self, count: int) -> list[str]:
        first = len(self.variables)
        self.variables += [f"v{number}" for number in range(first, first + count)]
        return self.variables[first:]

    def add(self, *lines: str) -> None:
        self._lines += lines

    def miss_if(self, condition: str) -> None:
        """Neighbouring tests share a statement, since Python's compiler takes time and memory for each."""
        if self._lines and self._lines[-1].endswith(_MISS):
            self._lines[-1] = f"{self._lines[-1].removesuffix(_MISS)} or {condition}{_MISS}"
        else:
            self.add(f"if {condition}{_MISS}")

    def bind(self, expression: str) -> str:
        (variable,) = self.fresh(1)
        self.add(f"{variable} = {expression}")
        return variable

    def unpack(self, expression: str, count: int) -> list[str]:
        variables = self.fresh(count)
        self.add(f"[{', '.join(variables)}] = {expression}")
        return variables

    def attribute(self, holder: str, name: Any, is_set: bool) -> str:
        """A name reaches the source only as a plain identifier."""
        if is_set and name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            return f"{holder}.{name}"
        return f"getattr({holder}, {self.constant(name)}, UNSET)"

    def read(self, place: Place) -> str:
        """The variable or constant that has the place's value."""
        if place not in self._places:
            is_fixed = place.parent is None
            self._places[place] = self.constant(place.value()) if is_fixed else self.bind(self._last_step(place))
        return self._places[place]

    def _last_step(self, place: Place) -> str:
        assert place.parent is not None
        holder, is_set = self.read(place.parent), place.value() is not UNSET
        if place.access is Access.ATTRIBUTE:
            return self.attribute(holder, place.key, is_set)
        if place.access is Access.KEY and not (is_set and type(place.parent.value()) in (dict, MappingProxyType)):
            return f"{holder}.get({self.constant(place.key)}, UNSET)"
        if is_set and place.access is not Access.REFERENT:
            return f"{holder}[{self.constant(place.key)}]"
        return f"{self.constant(place.within)}({holder})"

    def take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

"""A place is a way to a value that can be taken again: a fixed object, or an item or attribute of another place."""

from __future__ import annotations

import enum
import types
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.statics import Identity


class Access(enum.IntEnum):
    FIXED = enum.auto()
    KEY = enum.auto()  # of a mapping
    INDEX = enum.auto()
    ATTRIBUTE = enum.auto()
    REFERENT = enum.auto()  # of a weak reference or context variable


class Place:
    """Places compare by their way. The label, which is for people, does not count."""

    __slots__ = ("_hash", "access", "depth", "key", "label", "parent")

    def __init__(self, parent: Place | None, access: Access, key: Any, label: str) -> None:
        self.parent, self.access, self.key, self.label = parent, access, key, label
        self.depth: int = 0 if parent is None else parent.depth + 1
        self._hash = hash((parent, access, key))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Place) and (self.access, self.key, self.parent) == (other.access, other.key, other.parent)
        )

    def value(self) -> Any:
        """UNSET if the way no longer leads anywhere."""
        return self.key.value if self.parent is None else self.within(self.parent.value())

    def within(self, holder: Any) -> Any:
        """The last step alone, from the parent's value."""
        try:
            if self.access is Access.ATTRIBUTE:
                return getattr(holder, self.key)
            if self.access is Access.REFERENT:
                return holder.get() if isinstance(holder, ContextVar) else holder()
            return holder.get(self.key, UNSET) if self.access is Access.KEY else holder[self.key]
        except (AttributeError, LookupError, TypeError, ValueError):
            return UNSET

    def ancestors(self) -> Iterator[Place]:
        place = self.parent
        while place is not None:
            yield place
            place = place.parent

    def referent(self) -> Place:
        return Place(self, Access.REFERENT, None, f"the value of {self.label}")

    def item(self, key: Hashable, label: str | None = None) -> Place:
        return Place(self, Access.KEY, key, label or f"{self.label}[{key!r}]")

    def index(self, index: int) -> Place:
        return Place(self, Access.INDEX, index, f"{self.label}[{index}]")

    def attribute(self, name: str, label: str | None = None) -> Place:
        return Place(self, Access.ATTRIBUTE, name, label or f"{self.label}.{name}")

    def namespace(self) -> Place:
        """The `__dict__`, in which no descriptor or `__getattr__` runs."""
        if self.parent is None and isinstance(self.key.value, types.ModuleType):  # as its functions know it
            return fixed(vars(self.key.value), self.label)
        return self.attribute("__dict__", self.label)

    def member(self, name: str) -> Place:
        return self.namespace().item(name, f"{self.label}.{name}")


def fixed(value: Any, label: str) -> Place:
    return Place(None, Access.FIXED, Identity(value), label)


def global_place(f: types.FunctionType, name: str) -> Place:
    return fixed(f.__globals__, "globals").item(name, name)


def cell_places(f: types.FunctionType) -> dict[str, Place]:
    cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    return {name: fixed(cell, name).attribute("cell_contents", name) for name, cell in cells}

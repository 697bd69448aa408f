"""A probe is a place to look at, and a view of what to compare there.

A place is a way to a value that can be taken again: a fixed object, or an item or attribute of another place. A view
gives something that equals the next view of an unchanged value.
"""

from __future__ import annotations

import enum
import pickle
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.iterators import reachable
from nuvec._core.base.sizes import SYMBOLIC
from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.statics import Identity, freeze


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


ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None), *SYMBOLIC))


def frozen(value: Any) -> Hashable:
    """Numbers and the like by type and value, and other objects by identity."""
    return freeze(value, [])


def as_is(value: Any) -> Any:
    """For a NumPy array, which is compared with its `Contents`."""
    return value


def node_of(handle: Any) -> Any:
    return getattr(handle, "_node", None)


def pickled(value: Any) -> bytes | None:
    """For data too long to check item by item. What cannot be pickled, such as an open file, is no data."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (AttributeError, TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return None


def is_plain_data(container: Any) -> bool:
    """Whether it is built-in containers of nothing but numbers, text and NumPy's data."""

    def nonatomic(item: Any) -> list[Any]:
        parts = [*item, *item.values()] if isinstance(item, dict) else item
        return [x for x in parts if type(x) not in ATOMS and not isinstance(x, np.ndarray | np.generic)]

    return all(item is container or type(item) in (list, tuple, dict) for item in reachable([container], nonatomic))


class Lacks:
    """Whether a namespace still lacks some names. One that has not grown or shrunk is not searched."""

    def __init__(self, names: Collection[str], namespace: Collection[str]) -> None:
        self._names, self.size = frozenset(names).difference(namespace), len(namespace)

    def __call__(self, namespace: Collection[str]) -> bool:
        return len(namespace) == self.size or self._names.isdisjoint(namespace)


class Contents:
    """A copy of a NumPy array, which equals any array that has the same bytes."""

    def __init__(self, array: NumpyArray) -> None:
        self._shape, self._dtype = array.shape, array.dtype
        self._is_transposed = array.flags.fnc
        self._bytes = bytearray((array.T if self._is_transposed else array).tobytes())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, np.ndarray) or other.shape != self._shape or other.dtype != self._dtype:
            return False
        array = other.T if self._is_transposed else other
        return self._bytes.__eq__(array if array.flags.c_contiguous else array.tobytes()) is True  # a memcmp


_copies: weakref.WeakValueDictionary[int, Contents] = weakref.WeakValueDictionary()


def contents_of(array: NumpyArray) -> Contents:
    """All traces share one copy of an array while it stays the same."""
    known = _copies.get(id(array))
    if known is None or known != array:
        known = _copies[id(array)] = Contents(array)
    return known


def of_numpy(array: NumpyArray) -> Callable[[Any], Any]:
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
        return pickled
    return Identity if _is_read_only(array) else as_is


def _is_read_only(array: NumpyArray) -> bool:
    """Whether its memory can never be written, as with a file mapped for reading or a nuvec array's export."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    try:
        return not isinstance(owner, np.ndarray) and memoryview(owner).readonly
    except TypeError:
        return False

"""What a check compares of a value. Each view gives something that equals the next view of an unchanged value."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._frontend.trees.statics import Identity, freeze

ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None)))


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
    pending, seen = [container], set()
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            parts = [*item, *item.values()] if isinstance(item, dict) else item
            others = [part for part in parts if type(part) not in ATOMS]
            pending += [part for part in others if type(part) in (list, tuple, dict)]
            if not all(
                isinstance(part, np.ndarray | np.generic) or type(part) in (list, tuple, dict) for part in others
            ):
                return False
    return True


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

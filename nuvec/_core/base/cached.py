"""Caches: a property that is computed once, and a bounded mapping."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            """If threads race, all get the value that came first."""
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


V = TypeVar("V")


class LruCache(Generic[V]):
    """An `OrderedDict` of at most `capacity` entries, least recently used out first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        value = self.entries.get(key)
        if value is not None:
            with suppress(KeyError):  # another thread evicted it
                self.entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: V) -> V:
        self.entries[key] = value
        with suppress(KeyError):
            while len(self.entries) > self.capacity:
                self.entries.popitem(last=False)
        return value

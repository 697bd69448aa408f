"""A bounded cache that threads may share without a lock."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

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

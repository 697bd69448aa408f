"""The count of a device's memory that is in use."""

from __future__ import annotations


class Usage:
    """In bytes. No call lies between a read and its write, so threads and finalizers need no lock."""

    __slots__ = ("_uncounted", "active", "peak")

    def __init__(self) -> None:
        self.active = self.peak = self._uncounted = 0

    def add(self, size: int) -> None:
        self.active += size
        if self.active > self.peak:
            self.peak = self.active

    def set_uncounted(self, size: int) -> None:
        """Replaces the share that no allocator reports, which takes a search to find."""
        change, self._uncounted = size - self._uncounted, size
        self.add(change)

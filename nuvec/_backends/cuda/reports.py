"""Tells the host that a call's checks have passed, while the rest of its kernels still run."""

from __future__ import annotations

import ctypes
from itertools import count

from nuvec._backends.cuda.interface import Driver

_WORDS = 512
_LOOKS = range(200)  # between questions to the driver, which cost more but let other threads run


class Reports:
    """Words of the host's memory that kernels can write. Calls take them in turn."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._tickets = driver, count(1)
        self._first = driver.allocate_mapped(8 * _WORDS)
        self._words = (ctypes.c_int64 * _WORDS).from_address(self._first)
        ctypes.memset(self._first, 0, 8 * _WORDS)

    def take(self) -> tuple[int, int]:
        """A ticket, and the address for its report."""
        ticket = next(self._tickets)
        return ticket, self._first + ticket % _WORDS * 8

    def has_passed(self, ticket: int, stream: int) -> bool:
        """False if a check failed, or if another call has taken the word since."""
        words, place = self._words, ticket % _WORDS
        while True:
            for _ in _LOOKS:
                if words[place] == ticket:
                    return True
            if abs(words[place]) >= ticket or self._driver.is_idle(stream):  # other threads may keep it busy
                return bool(words[place] == ticket)

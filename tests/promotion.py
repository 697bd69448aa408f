"""Moves the moment at which uncompiled code takes its quicker ways."""

from contextlib import contextmanager
from unittest import mock

from nuvec._backends import cache
from nuvec._backends.cpu.loader import Routine

NEVER, TRACES_AT_ONCE, COMPILES_AT_ONCE = 1e300, 1, 0


@contextmanager
def hot_at(heat):
    """Starts as if nothing had been used yet. Programs stay, since planning them again would only take time."""
    for key, entry in list(cache.entries.items()):
        if not (hasattr(entry.value, "plan") or isinstance(key, str) or type(entry.value) in (tuple, Routine)):
            entry.value, entry.heat = None, 0
    with mock.patch.object(cache, "HOT", heat):
        yield


def forget_kernels():
    """The next program that needs one loads it anew."""
    for key, entry in list(cache.entries.items()):
        if type(entry.value) is Routine:
            del cache.entries[key]

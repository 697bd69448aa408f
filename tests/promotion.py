"""Moves the moment at which uncompiled code takes its quicker ways."""

from contextlib import contextmanager
from unittest import mock

from nuvec._runtime import cache

NEVER, TRACES_AT_ONCE, COMPILES_AT_ONCE = 1e300, 1, 0


@contextmanager
def hot_at(heat):
    """Starts as if nothing had been used yet. Programs stay, since planning them again would only take time."""
    for key, entry in list(cache.entries.items()):
        if not (hasattr(entry.value, "plan") or isinstance(key, str) or type(entry.value) is tuple):
            entry.value, entry.heat = None, 0
    with mock.patch.object(cache, "HOT", heat):
        yield

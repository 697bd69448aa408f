"""Runs a case both ways that a user can."""

import pytest

import nuvec as nv


def plain(f):
    return f


def uncompiled(f):
    return lambda *args: f(*(nv.array(x) if hasattr(x, "dtype") else x for x in args))


def compiled(f):
    """Calls three times, since the first call traces and the later ones take the fast path."""
    function = nv.compile(f)

    def call(*args):
        state = nv.random.get_state()
        for _ in range(2):
            nv.eval(function(*args))
            nv.random.set_state(state)
        return function(*args)

    return call


both_ways = pytest.mark.parametrize("way", [uncompiled, compiled])
plain_and_compiled = pytest.mark.parametrize("way", [plain, nv.compile])  # for tests that count or repeat the calls

"""The simplest compiled calls never enter Python code, and repeated ones skip the general path."""

import functools
import gc
import operator
import sys
import weakref

import numpy as np
import pytest
from helpers import Counted, assert_same, noise

import nuvec as nv


def warmed(f, *args):
    compiled = nv.compile(f)
    for _ in range(2):
        compiled(*args)
    return compiled


def python_calls(f, *args):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    f(*args)
    sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("f", [lambda x, y: x * y + 1, lambda x, y: (x - y, x.sum()), lambda x, y: ()])
def test_results_hits_and_references_are_right(f):
    x, y = noise(8), noise(8, seed=1)
    compiled = warmed(f, x, y)
    assert python_calls(compiled, x, y) == 0
    held = [x._node.value, x._node.ready, nv.Array, type(x._node)]
    assert_same(compiled(y, x), f(y, x))
    gc.collect()
    before = list(map(sys.getrefcount, held))
    for _ in range(100):
        compiled(x, y)
    assert list(map(sys.getrefcount, held)) == before
    assert compiled.cache_info()[:2] == (103, 1)


def test_captured_state_is_checked_natively_too():
    class Settings:
        offset = 1.0

        def scaled(self, x, gains):
            return nv.tanh(x) * gains[0] * self.scale + self.offset

    settings, gains, x = Settings(), [2.0], noise(8)
    settings.scale = 3.0
    f = functools.partial(settings.scaled, gains=gains)
    compiled = nv.compile(lambda x: settings.scaled(x, gains))
    changes = [(settings, "scale", 4.0), (Settings, "offset", 5.0), (settings, "offset", 6.0), (gains, 0, 7.0)]
    for holder, key, value in changes:
        compiled(x), compiled(x)
        assert python_calls(compiled, x) == 0
        (operator.setitem if holder is gains else setattr)(holder, key, value)
        assert_same(compiled(x), f(x))


def test_every_other_call_falls_back():
    def f(x, y=2.0):
        return x * y + nv.ones(())

    x = noise(8)
    others = [(x,), (x, 3.0), (x, np.asarray(x)), (x, x + 1), (x, nv.Param(x)), (x, noise(1)), (x.astype(nv.int8), x)]
    for args in others:
        assert_same(warmed(f, x, x)(*args), f(*args))
    assert_same(warmed(f, x, x)(x, y=x), f(x, x))
    assert_same(nv.grad(lambda y: warmed(f, x, x)(x, y).sum())(x), x)
    compiled = warmed(f, x, x)
    with nv.default_dtype(nv.float64):
        assert compiled(x, x).dtype == nv.float64


def test_a_dropped_function_is_collected():
    compiled = weakref.ref(warmed(lambda x: x + 1, noise(8)))
    gc.collect()
    assert compiled() is None


def test_alternating_keys_keep_their_results_counts_and_eviction_order():
    f = Counted(lambda pair: pair[0] * pair[1])
    compiled, pairs = nv.compile(f, cache_capacity=3), [(noise(n), float(n)) for n in range(1, 5)]
    for number in [0, 1, 2] * 4 + [1, 0, 3, 0, 1]:
        assert_same(compiled(pairs[number]), f.f(pairs[number]))
    assert (f.runs, compiled.cache_info().hits) == (4, 13)
    compiled(pairs[2])
    assert f.runs == 5


def test_a_result_that_is_still_held_is_never_used_again():
    double, inputs = nv.compile(lambda x: x * 2), [nv.full(4, float(n)).eval() for n in range(12)]
    holders = [lambda y: y, np.asarray, lambda y: y[1:].eval(), lambda y: y + 0, lambda y: memoryview(np.asarray(y))]
    held = []
    for number, x in enumerate(inputs):
        double(inputs[-1])
        held.append(holders[number % len(holders)](double(x)))
    assert [float(np.asarray(y)[-1]) for y in held] == [2.0 * n for n in range(12)]

"""The simplest compiled calls never enter Python code, and repeated ones skip the general path."""

import collections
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


def test_native_and_other_calls_share_one_order_of_eviction():
    f = Counted(lambda x: x + 1)
    compiled, arrays = nv.compile(f, cache_capacity=3), [noise(n).eval() for n in range(1, 5)]
    arrays[1] = np.asarray(arrays[1])  # which no native call takes
    for number in [0, 1, 2] * 3 + [1, 2, 0, 3, 0, 2]:
        compiled(arrays[number])
    assert f.runs == 4
    for number in [1, 0, 2, 1, 3, 2, 1]:
        compiled(arrays[number])
    assert f.runs == 6


def test_a_result_that_is_still_held_is_never_used_again():
    double, inputs = nv.compile(lambda x: x * 2), [nv.full(4, float(n)).eval() for n in range(12)]
    holders = [lambda y: y, np.asarray, lambda y: y[1:].eval(), lambda y: y + 0, lambda y: memoryview(np.asarray(y))]
    held = []
    for number, x in enumerate(inputs):
        double(inputs[-1])
        held.append(holders[number % len(holders)](double(x)))
    assert [float(np.asarray(y)[-1]) for y in held] == [2.0 * n for n in range(12)]


@pytest.mark.filterwarnings("ignore:.*retraces again and again")
def test_every_cached_shape_is_called_natively():
    compiled, arrays = nv.compile(lambda x, y: x + y), [noise(n).eval() for n in range(1, 41)]
    arrays += [x.astype(nv.float64).eval() for x in arrays[:3]]
    for x in arrays:
        compiled(x, x), compiled(x, x)
    for x in arrays:
        assert python_calls(compiled, x, x) == 0
        np.testing.assert_array_equal(compiled(x, x), 2 * np.asarray(x))
    assert compiled.cache_info()[:2] == (3 * 43, 43)


def test_traces_of_one_shape_and_other_captured_state_are_called_natively():
    gain, x = [0.0], noise(8).eval()
    compiled = nv.compile(lambda x: x * gain[0])
    for turn in range(3):
        for gain[0] in (2.0, 3.0, 4.0):
            assert python_calls(compiled, x) == 0 or turn < 2
            np.testing.assert_array_equal(compiled(x), np.asarray(x) * np.float32(gain[0]))


@nv.define
class Batch:
    x: nv.Array


class Box:
    def __init__(self, x):
        self.x = x


nv.tree.register(Box, lambda box: ([box.x], None), lambda extra, children: Box(*children))
CAPTURED = {"n": 0}
WAYS_TO_DIFFER = {
    "NumPy data": lambda n: ([np.ones(n, np.float32)], {}),
    "a field": lambda n: ([{"batch": [Batch(nv.ones(n))]}], {}),
    "a registered class": lambda n: ([Box(nv.ones(n))], {}),
    "a keyword": lambda n: ([], {"x'\n": nv.ones(n)}),
    "two arguments": lambda n: ([nv.ones(1 + n // 4), nv.ones(1 + n % 4), None], {}),
    "a static number": lambda n: ([nv.ones(2), n], {}),
    "another static value": lambda n: ([nv.ones(2), slice(n)], {}),
    "a length": lambda n: ([[nv.ones(2) for _ in range(n)]], {}),
    "a global": lambda n: CAPTURED.update(n=n) or ([nv.ones(2), None], {}),
}


@pytest.mark.filterwarnings("ignore:.*retraces again and again")
@pytest.mark.parametrize("way", WAYS_TO_DIFFER)
def test_a_call_goes_straight_to_its_own_trace(way):
    def f(*args, **options):
        return sum(x.sum() for x in nv.tree.leaves((args, options))) + CAPTURED["n"]

    compiled, asked = nv.compile(f), []
    for n in [*range(1, 13)] * 3:
        args, options = WAYS_TO_DIFFER[way](n)
        asked.clear()
        sys.setprofile(lambda frame, event, arg: asked.append(frame.f_code.co_name) if event == "call" else None)
        result = compiled(*args, **options)
        sys.setprofile(None)
        assert result.item() == sum(np.size(x) for x in nv.tree.leaves((args, options))) + CAPTURED["n"]
        if compiled.cache_info().hits > 12:
            assert asked.count("call") <= 2 and "_general_call" not in asked  # a dispatcher, and one trace
    assert compiled.cache_info()[:2] == (24, 12)
    with pytest.raises(nv.Error, match="compile"):
        compiled(object())


def test_looking_for_a_trace_adds_no_key_to_a_defaultdict():
    count = nv.compile(lambda arrays: nv.array(len(arrays)))
    assert [count({"a": nv.ones(n)}).item() for n in (2, 3) * 3] == [1] * 6
    given = collections.defaultdict(list, b=nv.ones(2))
    assert count(given).item() == 1 and list(given) == ["b"]

"""`shapeless=True`: the uncompiled bits at every size, from few traces."""

import copy
import functools
import json
import math
import pickle
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn, optim
from nuvec._backends.cpu.backend import CpuBackend


def traces_for(f, calls):
    """Compares each call, and the random key after it, with the uncompiled one."""
    compiled = nv.compile(f, shapeless=True)
    for args in calls:
        outcomes = []
        for g in (compiled, f):
            nv.random.seed(1)
            outcomes.append((nv.tree.leaves(g(*args)), nv.random.get_state()))
        assert_same(*outcomes)
    return compiled.cache_info().misses


def vectors(*lengths):
    return [(noise(length, seed=length),) for length in lengths]


_times_size = nv.compile(lambda x: x * x.size)

SYMBOLIC = {
    "a quotient": lambda x: x / x.shape[0] + 1 / x.size,
    "a power": lambda x: x * x.shape[0] ** -0.5,
    "rounding": lambda x: x[: math.ceil(x.size / 3) + 1] * round(x.size * 0.3),
    "arange": lambda x: x * nv.arange(x.size) - nv.arange(1, 2 * x.size, 2),
    "linspace": lambda x: x + nv.linspace(0, 1, x.size),
    "a mean": lambda x: x - x.mean() / x.var(ddof=1),
    "slices": lambda x: x[1:] * x[:-1] + x[-1] + x[::-1][x.size // 2],
    "a split": lambda x: nv.split(x, [2])[1] * 2,
    "a triangle": lambda x: nv.tril(nv.ones((x.size, x.size))).sum(1) * x,
    "draws": lambda x: x + nv.random.normal(x.shape),
    "a loop": lambda x: nv.fori_loop(0, x.size, lambda i, total: total / 2 + x[i], 0.0),
    "a scan with draws": lambda x: nv.scan(lambda c, row: (c / 2 + row * nv.random.normal(()), c), 0.0, x)[1],
    "a size in a branch": lambda x: x * nv.cond(x[0] > 0, lambda: x.size, lambda: 2 * x.size),
    "a size as a carry": lambda x: nv.scan(lambda c, row: (x.size, c * row), nv.array(0.5), x)[1],
    "a gradient": nv.grad(lambda x: (x[1:] * x[:-1]).mean()),
    "isinstance": lambda x: x * isinstance(x.size, int) * isinstance(x.size / 2, float),
    "a compiled function": lambda x: _times_size(x),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_trace_serves_all_sizes(name):
    assert traces_for(SYMBOLIC[name], vectors(7, 8, 20, 7, 7, 11)) == 1


PLAIN = {
    "len": lambda x: x / len(x),
    "range": lambda x: x * sum(range(x.size)),
    "np.zeros": lambda x: x + np.zeros(x.size, np.float32),
    "a ufunc": lambda x: x * np.sqrt(x.size),
    "NumPy's promotion": lambda x: x * (np.float32(0.1) * x.size),
    "a list for NumPy": lambda x: x * np.array([x.size, 1])[0],
    "a list for nuvec": lambda x: x * nv.array([x.size / 3, 1])[0],
    "math": lambda x: x * math.log(x.size),
    "text": lambda x: x * len(f"{x.size * 12}") * len(str(x.shape)),
    "a key": lambda x: x * {7: 2, 8: 3}.get(x.size, 1),
    "a fraction": lambda x: x * float(Fraction(x.size, 3)),
    "a copy": lambda x: x * pickle.loads(pickle.dumps(copy.deepcopy(x.size))),
    "JSON": lambda x: x * json.loads(json.dumps(x.size)),
    "its type": lambda x: x * (2 if type(x.size) is int else 3),
    "values that follow from it": lambda x: x * nv.arange(x.size).sum().item(),
    "a callback": lambda x: nv.pure_callback(lambda y, n=x.size: y * n, x, x),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_use_of_a_size_takes_a_trace_for_each(name):
    assert traces_for(PLAIN[name], vectors(7, 8, 7, 20, 8)) == 3


def test_a_condition_is_a_guard_that_names_its_line():
    @nv.compile(shapeless=True)
    def f(x):
        return x * 2 if x.shape[0] > 5 else x

    results = [f(nv.ones(size))[-1:].tolist() for size in (8, 6, 100, 5)]
    assert results == [[2], [2], [2], [1]] and f.cache_info().misses == 2
    guard = f"x.shape[0] >= 6 (at {__file__}:{f.__wrapped__.__code__.co_firstlineno + 2})"
    assert guard in f.last_retrace
    assert all(part in f.explain(nv.ones(9)) for part in ("x.shape[0] = 9", guard, "over (x.shape[0],): multiply"))


def test_sizes_0_and_1_have_traces_of_their_own():
    pairs = [(noise(a), noise(b)) for a, b in ((3, 3), (4, 4), (1, 4), (1, 1), (0, 1), (1, 9), (5, 5))]
    assert traces_for(lambda x, y: (x * y).sum(), pairs) == 4


def test_sizes_that_do_not_fit_raise_as_they_do_uncompiled():
    add, pick = nv.compile(nv.add, shapeless=True), nv.compile(lambda x, i: x[i], shapeless=True)
    narrow = nv.compile(lambda x: x + x.size, shapeless=True)
    for size in (3, 4, 5):
        add(nv.ones(size), nv.ones(size)), pick(nv.ones(size + 9), nv.array(9)), narrow(nv.ones(size, nv.int8))
    with pytest.raises(ValueError, match=r"shapes \(4,\) and \(5,\) do not broadcast"):
        add(nv.ones(4), nv.ones(5))
    with pytest.raises(IndexError, match="index 9 is out of range for axis 0 with size 7"):
        pick(nv.ones(7), nv.array(9))
    with pytest.raises(nv.Error, match="200 does not fit int8"):
        narrow(nv.ones(200, nv.int8))
    assert add(nv.ones(6), nv.ones(6)).shape == (6,) and add.cache_info().currsize == 1


def test_sizes_that_python_keeps_are_plain_numbers():
    seen, ramp = [], functools.cache(nv.arange)

    @nv.compile(shapeless=True)
    def f(x):
        seen.append(x.shape)
        return x + ramp(x.size), x.size * 2

    results = [f(nv.ones(size))[1] for size in (3, 4, 3)]
    assert results == [6, 8, 6] and {*map(type, results)} == {int} and seen == [(3,), (4,)]
    assert ramp(4).tolist() == [0, 1, 2, 3] and nv.ones(seen[0]).shape == (3,)


def test_a_custom_rule_under_an_outer_transform_sees_the_sizes_of_its_call():
    def f(x):
        size, g = x.size, nv.custom_function(lambda y: y * 1)
        g.vjp(lambda y, cotangent, result: cotangent * size)
        return g(x).sum()

    compiled = nv.compile(f, shapeless=True)
    for size in (3, 4, 5):
        assert compiled(nv.ones(size)) == size and nv.grad(compiled)(nv.ones(size)).tolist() == [size] * size


def test_outer_transforms_share_the_trace():
    f = nv.compile(lambda x: (x * x).mean(), shapeless=True)
    for (x,) in vectors(3, 4, 5):
        assert_same(nv.grad(f)(x), nv.grad(f.__wrapped__)(x))
    assert f.cache_info().misses == 1


def test_a_growing_state_gets_symbols_once_it_has_grown():
    @nv.compile_mut(shapeless=True)
    def append(state, x):
        state["all"] = nv.concat([state["all"], x])

    state, parts = {"all": nv.zeros(2)}, [np.arange(size, dtype=np.float32) for size in (3, 2, 4, 2, 6)]
    for part in parts:
        append(state, part)
    assert state["all"].tolist() == [0, 0, *np.concatenate(parts)] and append.cache_info().misses == 2


def test_an_input_that_is_also_the_state_is_noticed_at_any_size():
    def step(state, x):
        state[0] += 1
        return x.sum()

    compiled, state = nv.compile_mut(step, shapeless=True), [nv.zeros(4)]
    for size in (3, 5, 6):
        compiled(state, nv.ones(size))
    assert compiled(state, state[0]) == 16


def test_the_warning_about_retraces_names_the_flag():
    f = nv.compile(nv.negative)
    with pytest.warns(RuntimeWarning, match="shapeless=True"):
        for size in range(2, 12):
            f(nv.ones(size))


def steps_agree(model, loss, batches):
    """The traces that training takes."""

    def step(state, *batch):
        value, grads = nv.value_and_grad(loss)(state[0], *batch)
        state[1].update(state[0], grads)
        return value

    compiled, state = nv.compile_mut(step, shapeless=True), (model, optim.Adam(0.01))
    state[1].init(model)
    twin = copy.deepcopy(state)
    for batch in batches:
        outcomes = []
        for f, own in ((compiled, state), (step, twin)):
            nv.random.seed(2)
            outcomes.append((f(own, *batch), own))
        assert_same(*outcomes)
    return compiled.cache_info().misses


def test_a_transformer_is_traced_once_and_planned_twice():
    def loss(model, tokens):
        words, encoder = model
        hidden = encoder(words(tokens[:, :-1]), (tokens[:, None, None, 1:] > 1))
        return nn.losses.cross_entropy(words.as_linear(hidden), tokens[:, 1:])

    model = [nn.Embedding(40, 16), nn.TransformerEncoder(1, 16, 2, dropout=0.1)]
    batches = [(nv.random.randint(0, 40, shape),) for shape in ((5, 12), (4, 14), (5, 15), (6, 11), (5, 12))]
    with mock.patch("nuvec._backends.cpu.backend.CpuBackend.plan", autospec=True, side_effect=CpuBackend.plan) as plan:
        assert steps_agree(model, loss, batches) == 1
    assert plan.call_count == 1  # besides the first, which has no symbols


def test_a_recurrent_layer_takes_any_length():
    batches = [(noise(*shape, 4),) for shape in ((3, 9), (3, 10), (5, 12))]
    assert steps_agree(nn.GRU(4, 8), lambda model, x: model(x)[0].square().mean(), batches) == 1


def test_a_convolution_takes_any_image():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.BatchNorm(4), nn.MaxPool2d(2))
    batches = [(noise(*shape, 2),) for shape in ((2, 12, 12), (3, 15, 14), (2, 13, 19))]
    assert steps_agree(model, lambda model, x: model(x).square().mean(), batches) == 1


def test_attention_from_basic_ops_is_still_cut_into_tiles():
    def attend(q, k):
        return nv.softmax(q @ k.mT, -1) @ k

    calls = [(noise(*shape, 8), noise(*shape, 8, seed=1)) for shape in ((2, 400), (3, 390), (2, 420))]
    assert traces_for(attend, calls) == 1
    assert "independent tasks" in nv.compile(attend, shapeless=True).explain(*calls[0])


def test_a_cache_is_written_in_place_by_chunks_of_any_length():
    def step(cache, x):
        return nn.scaled_dot_product_attention(x, x, x, mask="causal", cache=cache)

    compiled, caches = nv.compile_mut(step, shapeless=True), [nn.KVCache(1, 2, 512, 16) for _ in range(2)]
    places = set()
    for length in (9, 12, 7, 20, 12):
        x = noise(1, 2, length, 16, seed=length)
        assert_same(compiled(caches[0], x), step(caches[1], x))
        places.add(np.asarray(caches[0].keys).ctypes.data)
    assert compiled.cache_info().misses == 1 and len(places) == 1
    with pytest.raises(nv.Error, match="holds 60 of 512 tokens, and cannot take 460 more"):
        compiled(caches[0], noise(1, 2, 460, 16))


def test_a_filled_table_can_be_profiled_and_cut_for_other_threads(restore_threads):
    f, x = nv.compile(lambda x: nv.tanh(x), shapeless=True), noise(300_000)
    for size in (100_000, 200_000):
        f(x[:size])
    with nv.profile() as profile:
        f(x)
    nv.set_num_threads(3)
    assert "over (300000,): tanh" in str(profile)
    assert_same(f(x), nv.tanh(x))

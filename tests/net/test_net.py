"""Nets from combinators, and as subclasses."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec import nn
from nuvec._backends.cpu.program import CpuProgram
from nuvec.net import Constant, Input, Net, Weight

MATRIX = np.array([[1, 2, 1], [1, 0, 1], [0, -2, -1]], np.float32)
IDENTITY = np.eye(3, dtype=np.float32)


def combined(w):
    return Input((3, 3)).using(Weight(w)).map(lambda x, w: x @ w)


@nv.define
class Defined(Net):
    w: nv.Array

    def __call__(self, x):
        return x @ self.w


class Undecorated(Net):
    def __init__(self, w):
        self.w, self.gain = Weight(w), 1.0

    def __call__(self, x):
        return x @ self.w(x) * self.gain if x.sum() > 0 else x


class Plain(Undecorated):
    def __call__(self, x):
        return x @ self.w(x) * self.gain


@pytest.mark.parametrize("make", [combined, Defined, Plain])
def test_a_net_learns_an_inverse(make, tmp_path, monkeypatch):
    net = make(np.zeros((3, 3), np.float32)).add_square_loss()
    assert any(net.apply_gradient_step(-0.05, [(MATRIX, IDENTITY)]) < 1e-6 for _ in range(1000))
    nv.save(tmp_path / "weights.safetensors", net.get_weights())
    fresh = make(np.ones((3, 3), np.float32))
    fresh.set_weights(nv.load(tmp_path / "weights.safetensors"))
    np.testing.assert_allclose(fresh.evaluate(MATRIX), IDENTITY, atol=0.01)
    nv.save(tmp_path / "net.safetensors", fresh)
    assert_same(nv.load(tmp_path / "net.safetensors", like=make(nv.ones((3, 3)))).get_weights(), net.get_weights())
    monkeypatch.delattr("nuvec._runtime.evaluate._settle")
    monkeypatch.delattr(CpuProgram, "__init__")
    assert fresh.check(MATRIX) == fresh.check((3, 3)) == (3, 3) and net.check((MATRIX, IDENTITY)) == ()


@pytest.mark.parametrize("make", [combined, Undecorated])
def test_a_step_adds_the_summed_gradient(make):
    net = make(IDENTITY).add_square_loss()
    samples = [(MATRIX, IDENTITY), (2 * IDENTITY, MATRIX)]
    assert net.evaluate(*samples[0]).item() == ((MATRIX - IDENTITY) ** 2).sum()
    assert net.apply_gradient_step(0.5, iter(samples)) == sum(((x - y) ** 2).sum() for x, y in samples)
    np.testing.assert_array_equal(net.get_weights()[0], IDENTITY + sum(x.T @ (x - y) for x, y in samples))


def test_combinators_and_layers():
    net = Input(2).using(Weight([1, 2])).using(Constant([10.0, 10.0])).map(lambda x, w, c: x * w + c)
    assert net.then(Input(2).map(nv.sum)).evaluate([3, 4]).item() == 31
    assert net.using(Weight(1.0)).check([3, 4]) == ((2,), ())
    net.update_weights([nv.ones(2)])
    assert [w.tolist() for w in net.get_weights()] == [[2, 3]]
    norm = nn.BatchNorm(2)
    batch = np.array([[0, 2], [2, 6]], np.float32)
    Input((2, 2)).then(norm).add_square_loss().apply_gradient_step(-0.25, [(batch, np.ones((2, 2), np.float32))])
    np.testing.assert_allclose([norm.bias, norm.running_mean], [[1, 1], [0.1, 0.4]], rtol=1e-5)


def test_what_does_not_fit_changes_nothing():
    net = combined(IDENTITY).add_square_loss()
    for call, message in (
        (lambda: net.set_weights([np.ones(3)]), r"shape \(3, 3\), but the given one has \(3,\)"),
        (lambda: net.update_weights([IDENTITY] * 2), "1 weights, but 2"),
        (lambda: net.check(np.ones((2, 3))), r"Input: the input must have shape \(3, 3\)"),
        (lambda: net.apply_gradient_step(1, [(MATRIX, IDENTITY), (MATRIX, IDENTITY[0])]), "the target has"),
        (lambda: net.apply_gradient_step(1, [MATRIX]), "a pair"),
        (lambda: combined(IDENTITY).apply_gradient_step(1, [(MATRIX, IDENTITY)]), "add_square_loss"),
    ):
        with pytest.raises(nv.Error, match=message):
            call()
    np.testing.assert_array_equal(net.get_weights()[0], IDENTITY)


@pytest.mark.parametrize("dtype", [nv.float16, nv.bfloat16])
def test_steps_too_small_for_half_weights_add_up(dtype):
    one = nv.ones(1, dtype)
    trainer = Input((1,)).using(Weight(one)).map(lambda x, w: x * w).add_square_loss()
    for start in (1.0, 3.0):  # a weight that is set replaces its copy
        trainer.set_weights([one * start])
        for _ in range(100):
            trainer.apply_gradient_step(-1e-4, [(one, one * 2)])
        (weight,) = trainer.get_weights()
        assert weight.dtype == dtype
        assert weight.item() == pytest.approx(2 + (start - 2) * (1 - 2e-4) ** 100, abs=8e-3)


def scaling(note):
    def scaled(w, x):
        note(x)
        return x * w

    return Weight(1.0).using(lambda x: x).map(scaled).add_square_loss()


def test_a_net_that_starts_to_keep_state_late_runs_at_every_sample():
    counter, pairs = SimpleNamespace(count=0, is_on=False), [([1.0, 2.0],) * 2]

    def note(x):
        if counter.is_on or x.shape == (1,):
            counter.count += 1

    net = scaling(note)
    net.apply_gradient_step(0.0, pairs * 12 + [([1.0], [1.0])] * 5)
    assert counter.count == 5
    counter.is_on = True
    net.apply_gradient_step(0.0, pairs * 7)
    assert counter.count == 12


def test_a_net_that_only_writes_python_state_runs_at_every_sample():
    called, passed, last = [], [], SimpleNamespace(x=None)
    bound = None

    def bind(x):
        nonlocal bound
        bound = x

    def store(x):
        last.x = x

    for note in (lambda x: called.append(x), passed.append, store, bind):
        scaling(note).apply_gradient_step(0.0, [(float(n), 0.0) for n in range(15)])
    assert [x.item() for x in called] == [x.item() for x in passed] == [*range(15)]
    assert last.x.item() == bound.item() == 14


def test_a_hot_step_is_compiled_unless_the_net_reads_values_or_changes_itself(monkeypatch):
    samples, moved = [(MATRIX, IDENTITY)] * 12, nn.BatchNorm(3)
    for net in (Undecorated(IDENTITY), Input((3, 3)).then(moved), Plain(IDENTITY)):
        trainer = net.add_square_loss()
        losses = [trainer.apply_gradient_step(0.0, [sample]) for sample in samples]
        assert losses == losses[:1] * 12
    np.testing.assert_allclose(moved.running_mean, MATRIX.mean(0) * (1 - 0.9**12), rtol=1e-5)
    monkeypatch.delattr("nuvec.net.combinators.add_sample")
    assert trainer.apply_gradient_step(0.0, samples[:1]) == ((MATRIX - IDENTITY) ** 2).sum()

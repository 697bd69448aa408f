"""The moving average of weights, against its recurrence."""

import copy

import numpy as np
import pytest
from helpers import assert_same, close, noise

import nuvec as nv
from nuvec import nn, optim


def test_weights_are_averaged_and_buffers_copied(tmp_path):
    model = nn.BatchNorm(2, dtype=nv.bfloat16)
    ema, want = optim.EMA(model, 0.999), None
    twin, step = copy.deepcopy(ema), nv.compile_mut(lambda ema, model: ema.update(model))
    for seed in range(4):
        model.update({"weight": noise(2, seed=seed), "running_mean": noise(2, seed=9 + seed)})
        step(ema, model), twin.update(model)
        weight = np.array(model.weight, np.float64)
        want = weight if want is None else 0.999 * want + 0.001 * weight
    close(ema.model.weight, want, 1e-6)
    assert_same(ema.model.running_mean, model.running_mean)
    assert_same(ema, twin)
    assert step.cache_info().misses == 1 and model.training and not ema.model.training
    nv.save(tmp_path / "ema.npz", ema)
    assert_same(nv.load(tmp_path / "ema.npz", like=optim.EMA(model)), ema)


def test_a_decay_that_follows_the_step_gives_the_plain_mean():
    ema = optim.EMA({"w": nv.zeros(1)}, lambda step: step / (step + 1))
    for value in (1.0, 2.0, 6.0):
        ema.update({"w": np.array([value])})
    close(ema.model["w"], [3], 1e-6)
    for other, message in [({"v": nv.zeros(1)}, "only one of .* 'v'"), ({"w": nv.zeros(2)}, r"'w' has shape \(2,\)")]:
        with pytest.raises(nv.Error, match=message):
            ema.update(other)
    assert ema.step == 3


def test_an_infinity_that_stays_is_its_own_average():
    ema = optim.EMA(mask := nv.array([-np.inf, 0.0]))
    ema.update(mask), ema.update(mask)
    assert_same(ema.model, mask)


@nv.define
class Student(nn.Module):
    net: nn.Linear
    teacher: optim.EMA


def test_an_average_inside_a_module_is_not_trained_with_it():
    net, x = nn.Linear(2, 1, bias=False), noise(2)
    model, opt = Student(net, optim.EMA(net, 0.75)), optim.SGD(0.1, weight_decay=0.5)
    model.freeze().unfreeze().unfreeze(keys="weight").train()
    assert list(model.trainable_parameters()) == ["net.weight"] and not model.teacher.model.training

    @nv.compile_mut
    def step(state):
        model, opt = state
        opt.update(model, nv.grad(lambda m: (m.net(x) * m.teacher.model(x)).sum())(model))
        model.teacher.update(model.net)

    weight = average = np.array(net.weight, np.float64)
    for share in (1, 0.25, 0.25):
        step((model, opt))
        weight = weight - 0.1 * ((average @ np.array(x)) * np.array(x) + 0.5 * weight)
        average = average + share * (weight - average)
    close(net.weight, weight, 1e-6), close(model.teacher.model.weight, average, 1e-6)
    assert nv.tree.assign(net, model.teacher.model).trainable_parameters()
    assert model.teacher.model.unfreeze().trainable_parameters() and model.teacher.model.train().training

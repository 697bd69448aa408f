"""The one cache, and the one rule of promotion."""

from collections import OrderedDict

import numpy as np
import pytest
from promotion import TRACES_AT_ONCE, hot_at

import nuvec as nv
from nuvec import autograd, optim
from nuvec._frontend.arrays.failures import impure_op, op
from nuvec._runtime import cache


@pytest.fixture
def small(monkeypatch):
    for name, value in {"entries": OrderedDict(), "_total_size": 0, "CAPACITY": 8}.items():
        monkeypatch.setattr(cache, name, value)


def test_the_ninth_use_builds_once_and_work_brings_that_forward(small):
    built = []
    assert [cache.when_hot("a", 1, lambda: built.append(1) or "A") for _ in range(10)] == [None] * 8 + ["A"] * 2
    assert [cache.when_hot("b", 4, lambda: "B") for _ in range(3)] == [None, None, "B"]
    assert not any(cache.when_hot("c", 9, lambda: built.append(2)) for _ in range(20))
    assert built == [1, 2]


def test_sizes_are_bounded_and_what_is_in_use_stays(small):
    for number in range(50):
        assert cache.cached("used", lambda number=number: number) == 0
        cache.entry_for(number, 1 + number % 4)
        assert sum(entry.size for entry in cache.entries.values()) == cache._total_size <= 8


def test_only_what_is_declared_pure_is_memoized():
    def doubled(x):
        runs.append(x)
        return x * 2

    for declare, expected in ((op, 1), (impure_op, 5)):
        runs, declared = [], declare(doubled)
        with hot_at(TRACES_AT_ONCE):
            assert [declared(nv.array(float(n))).item() for n in range(5)] == [0, 2, 4, 6, 8]
        assert len(runs) == expected


def steps(optimizer, weight, count):
    for _ in range(count):
        (weight * autograd.tracked(1.0)).sum().backward()
        optimizer.update(weight)
        weight.grad = None


def test_all_our_optimizers_are_pure_and_a_users_code_runs_at_every_step():
    ours = {cls for cls in vars(optim).values() if isinstance(cls, type)} - {optim.Optimizer, optim.Updater}
    assert ours <= optim.updater.PURE_CLASSES
    rates, weight, optimizer = iter(range(100)), nv.Param(np.zeros(2, np.float32)), optim.SGD(1.0)
    steps(optimizer, weight, 12)

    def schedule(step):
        return next(rates)

    schedule.__module__ = "nuvec.optim"  # where code lives says nothing
    optimizer.learning_rate = schedule
    steps(optimizer, weight, 12)
    assert weight.tolist() == [-12 - sum(range(1, 13))] * 2


def test_an_optimizer_that_compile_would_refuse_stays_uncompiled():
    class Schedule:
        def __call__(self, step):
            return 1.0

    with_object, with_numpy = optim.SGD(Schedule()), optim.SGD(1.0)
    with_numpy.weight_decay = np.zeros((), np.float32)
    for optimizer in (with_object, with_numpy):
        steps(optimizer, weight := nv.Param(nv.zeros(2)), 12)
        assert weight.tolist() == [-12] * 2


def test_an_error_in_a_compiled_update_is_raised(monkeypatch):
    def reading(self, gradient, parameter, state):
        return parameter - gradient.sum().item()

    monkeypatch.setattr(optim.SGD, "apply_single", reading)
    with pytest.raises(nv.Error, match="traced array cannot be read"):
        steps(optim.SGD(1.0), nv.Param(nv.zeros(2)), 12)

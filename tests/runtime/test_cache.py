"""The one cache, and the one rule of promotion."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from promotion import NEVER, TRACES_AT_ONCE, hot_at

import nuvec as nv
from nuvec import autograd, optim
from nuvec._backends import cache
from nuvec._frontend.arrays.failures import impure_op, op
from nuvec.autograd import programs


@pytest.fixture
def small(monkeypatch):
    for name, value in {"entries": {}, "_total_size": 0, "CAPACITY": 8}.items():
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


def test_threads_do_not_wear_the_capacity_down(small):
    class Key(int):  # as with a tape, a thread may be switched while it is hashed
        def __hash__(self):
            return int(self)

    def use(seed):
        for number in np.random.default_rng(seed).integers(0, 12, 20000).tolist():
            cache.entry_for(Key(number))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(use, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for number in range(100, 120):
        cache.entry_for(number)
    assert 7 <= len(cache.entries) == cache._total_size <= 8


def test_sixty_graphs_of_variables_fit_beside_their_ops(monkeypatch):
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(cache, "_total_size", 0)
    monkeypatch.setattr(programs, "Programs", made := mock.Mock(side_effect=programs.Programs))
    weight = nv.Param(nv.ones(4))
    with hot_at(NEVER):
        for length in [*range(2, 62)] * 2:
            x = autograd.tracked(np.ones((length, 4), np.float32))
            (((x * weight + 1) * x - weight) / 2 * weight).sum().backward()
            assert weight.grad.tolist() == [length / 2] * 4
            weight.grad = None
    assert made.call_count == 60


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
    assert ours - {optim.EMA} <= optim.updater.PURE_CLASSES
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

"""Threads that share a state lose no step, and see only whole ones."""

import threading

import pytest

import nuvec as nv
from nuvec import optim

LARGE = 20_000  # elements, so that a step writes in place


pytestmark = pytest.mark.usefixtures("quick_switches")


def in_threads(*functions):
    threads = [threading.Thread(target=f, daemon=True) for f in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)


def add(state):
    for name in "ab":
        state[name] += 1


def add_in_place(state):
    for name in "ab":
        state[name][0] += 1


def rebind(state):
    for name in "ab":
        state[name] = state[name] + 1


def update(state, opt=optim.SGD(1.0)):  # noqa: B008
    opt.update(state, {name: -nv.ones(LARGE) for name in "ab"})


STEPS = {f.__name__: lambda f=f: nv.compile_mut(f) for f in (add, add_in_place, rebind)}
STEPS |= {"never cached": lambda: nv.compile_mut(add, cache_capacity=0), "uncompiled update": lambda: update}
PAIRS = [(name, name) for name in STEPS] + [("add", "add_in_place"), ("add_in_place", "uncompiled update")]


def new_state():
    return {name: nv.zeros(LARGE).eval() for name in "ab"}


@pytest.mark.parametrize("names", PAIRS, ids=" and ".join)
def test_each_step_counts_or_raises(names):
    state, done = new_state(), []

    def work(step):
        for _ in range(150):
            try:
                step(state)
            except nv.Error as error:
                assert "another thread" in str(error)
            else:
                done.append(step)

    in_threads(*(lambda name=name: work(STEPS[name]()) for name in names))
    assert state["a"][0].item() == state["b"][0].item() == len(done) > 0


@pytest.mark.parametrize("step", [add, add_in_place, rebind])
@pytest.mark.parametrize("warm_calls", [0, 3])
def test_a_change_during_the_step_is_kept_and_the_step_raises(step, warm_calls):
    state, hooks = new_state(), []

    @nv.compile_mut
    def watched(given):
        step(given)
        nv.debug.callback(lambda: [hook() for hook in hooks])

    for _ in range(warm_calls):
        watched(state)
    hooks.append(lambda: step(state))
    with pytest.raises(nv.Error, match="changed the state while this step ran"):
        watched(state)
    assert state["a"][0].item() == state["b"][0].item() == warm_calls + 1


@pytest.mark.parametrize("name", STEPS)
def test_a_save_beside_a_running_step_holds_one_step(name, tmp_path):
    state, step, stop, saves = new_state(), STEPS[name](), threading.Event(), []

    def train():
        while not stop.is_set():
            step(state)

    def save():
        try:
            for _ in range(20):
                nv.save(tmp_path / "run.npz", state)
                saves.append([x[0].item() for x in nv.load(tmp_path / "run.npz").values()])
        finally:
            stop.set()

    step(state)
    in_threads(train, save)
    assert len(saves) == 20 and all(a == b for a, b in saves)


def test_reading_a_param_in_another_thread_stops_no_step():
    state, stop, step, failures = (
        [nv.Param(nv.zeros(8))],
        threading.Event(),
        nv.compile_mut(lambda s: s[0].assign(s[0] + 1)),
        [],
    )

    def train():
        try:
            for _ in range(2000):
                step(state)
        except nv.Error as error:
            failures.append(error)
        stop.set()

    def read():
        while not stop.is_set():
            state[0].sum().item()

    in_threads(train, read)
    assert not failures and state[0][0].item() == 2000

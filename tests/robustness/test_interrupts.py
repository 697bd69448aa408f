"""Ctrl-C at any point leaves the state and the random key wholly old or wholly new, and nuvec usable."""

import copy
import os
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial
from itertools import count

import numpy as np
import pytest
from helpers import bits, noise, posix_only
from interrupting import Points, interrupted
from promotion import forget_kernels

import nuvec as nv
from nuvec import nn, optim
from nuvec._core.base.context import context, threads_off_fast_path

X = noise(2, 2)
# The code that changes something which outlasts a call. The long tests strike in all files.
STATEFUL = ("<nuvec", "compiled.py", "tracing.py", "changes.py", "context.py", "scope.py", "donation.py")
STATEFUL += ("activity.py", "base/interrupts.py", "test_interrupts.py")


def snapshot(state):
    return nv.tree.structure(state), [bits(x) for x in nv.tree.leaves(state)], context.random.offset


def thread_state():
    names = ("settings", "untraced", "scopes", "recorder", "origin", "line", "random", "defer_errors", "no_grad")
    return [getattr(context, name) for name in (*names, "timings")], threading.get_ident() in threads_off_fast_path


def call_and_go_on(call):
    """The last point comes after the call, which shows that none was lost on the way."""
    call()
    thread_state()


def strike_everywhere(prepare, points):
    """`prepare()` gives a fresh state and the call that changes it."""

    def start():
        state, call = prepare()
        context.random.offset = 0
        return state, call

    state, call = start()
    old, usual = snapshot(state), thread_state()
    call()
    new, outcomes = snapshot(state), set()
    while True:
        state, call = start()
        has_struck, error = interrupted(partial(call_and_go_on, call), points.next_run())  # notebooks keep errors too
        if not has_struck:
            break
        found = snapshot(state)
        assert thread_state() == usual, points.where
        assert found == new or (found == old and error), points.where
        outcomes.add(found == new)
        if found != new:
            context.random.offset = 0
            call()
            assert snapshot(state) == new, points.where
    assert outcomes == {True, old == new}
    print(len(points.struck), "points")


def draws(state, i):
    state["w"] += nv.random.uniform(shape=(2,))
    state["n"] += i
    return state["w"].sum()


def rebinds(state, i):
    state["w"], state["n"] = state["w"] * nv.random.uniform(shape=(2,)), state["n"] + i
    state["inner"][0] = state["inner"][0] + 1
    state["p"].frozen = True
    return {"total": state["w"].sum()}


def grows(state, i):
    state.setdefault("slot", nv.random.uniform(shape=(2,)))
    state["n"] += i


def moves_the_key_by_a_value(state, i):
    state["n"] += i
    nv.random.set_state(nv.stack([i, i]).astype(nv.uint32))


def writes_in_place(state, i):
    state["large"][i] = nv.random.uniform(shape=(512,))
    state["other"] = state["other"].at[i].add(1)
    state["n"] += i


def new_state():
    small = {"w": noise(2), "n": nv.array(0), "inner": [noise(2)], "p": nv.Param(noise(2))}
    return small | {"large": nv.array(np.zeros((17, 512), "f")), "other": nv.array(np.ones((17, 512), "f"))}


def stepping(step, before=lambda: None):
    def prepare():
        before()
        state, index = new_state(), nv.array(3)
        return state, lambda: step(state, index)

    return prepare


def warm(f):
    step = nv.compile_mut(f)
    for _ in range(3):
        step(new_state(), nv.array(1))
    return step


STEPS = [draws, rebinds, grows, moves_the_key_by_a_value, writes_in_place]


@pytest.mark.parametrize("f", [f for f in STEPS if f is not grows])
def test_a_repeated_step(f):
    strike_everywhere(stepping(warm(f)), Points())


def test_the_step_that_writes_in_place_does_so():
    step, state = warm(writes_in_place), new_state()
    places = [np.asarray(state[name]).ctypes.data for name in ("large", "other")]
    step(state, nv.array(3))
    assert [np.asarray(state[name]).ctypes.data for name in ("large", "other")] == places


def test_a_step_that_fails_after_writing_in_place():
    step = warm(lambda state, i: (writes_in_place(state, i), nv.arange(2)[i + state["large"][i, 0].astype(int)]))

    @nv.deferred_errors()
    def failing(state, index):
        assert step(state, index)[1].is_failed()

    strike_everywhere(stepping(failing), Points())


@pytest.mark.parametrize("f", STEPS)
@pytest.mark.parametrize("points", [(2, STATEFUL), pytest.param((), marks=pytest.mark.long)], ids=["stateful", "all"])
def test_a_cached_step_on_the_general_path(f, points):
    step = warm(f)

    def forget_generated_code():
        step.__call__, step._state_became = step._first_call, (0, None)

    strike_everywhere(stepping(step, forget_generated_code), Points(*points))


@pytest.mark.parametrize(
    ("f", "points"),
    [(grows, (1, STATEFUL)), *(pytest.param(f, (1,), marks=pytest.mark.long) for f in (rebinds, writes_in_place))],
)
def test_tracing_and_planning(f, points):
    step = nv.compile_mut(f)
    strike_everywhere(stepping(step, step.cache_clear), Points(*points))


def test_tracing_a_step_that_also_names_its_state():
    def prepare():
        state = {"w": noise(2), "inner": [noise(2)]}

        @nv.compile_mut
        def step(_):
            state["w"], state["inner"][0] = state["inner"][0], state["w"] + 1

        return state, lambda: step(state)

    strike_everywhere(prepare, Points(2, ("changes.py", "kinds.py", "tracing.py")))


def test_compiling_and_loading_a_kernel(tmp_path, monkeypatch):
    """Another thread must be able to compile afterwards, so no lock may stay held."""
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(tmp_path))
    points = Points(1, ("loader.py", "llvmlite/binding/ffi.py", "interrupts.py"))

    def compile_afresh():
        forget_kernels()
        results.append(nv.compile(lambda x: x * x - x)(X))

    results = []
    while interrupted(compile_afresh, points.next_run())[0]:
        other = threading.Thread(target=compile_afresh, daemon=True)
        other.start()
        other.join(120)
        assert not other.is_alive(), points.where
    assert len(points.struck) > 20 and {bits(y) for y in results} == {bits(X * X - X)}


def lazy_adam(model):
    optimizer, grads = optim.Adam(0.1), nv.tree.map(nv.ones_like, model)
    return (model, optimizer), lambda: optimizer.update(model, grads)


def accumulating(model):
    optimizer, grads = optim.GradientAccumulation(optim.SGD(0.1), 1), nv.tree.map(nv.ones_like, model)
    optimizer.init(model)
    return (model, optimizer), lambda: optimizer.update(model, grads)


def after_backward(model):
    optimizer = optim.SGD(0.1, momentum=0.5)
    model(nv.autograd.tracked(X)).sum().backward()
    return (model, optimizer), lambda: optimizer.update(model)


def running_statistics(model):
    norm = nn.BatchNorm(2)
    return norm, lambda: nv.grad(lambda m: m(X).sum())(norm)


def ones(model):
    return {path: np.ones(x.shape, "f") for path, x in nv.tree.flatten(model)}


def pulled_back(model):
    pullback = nv.vjp(lambda m: m(X), model)[1]
    return model, lambda: pullback(X)


def planning(model):
    return model, lambda: nv.compile(lambda x: x.astype(nv.float16) * 2)(X)


UNCOMPILED = {
    "update": lazy_adam,
    "update by a wrapper": accumulating,
    "update after backward": after_backward,
    "assign": lambda model: (model, lambda: nv.tree.assign(model, nv.tree.map(nv.ones_like, model))),
    "load_weights": lambda model: (model, lambda: model.load_weights(ones(model))),
    "set_dtype": lambda model: (model, lambda: model.set_dtype(nv.float64)),
    "a change under grad": running_statistics,
    "nn.value_and_grad": lambda model: (model, lambda: nn.value_and_grad(model, lambda: model(X).sum())()),
    "a pullback": pulled_back,
    "jvp": lambda model: (model, lambda: nv.jvp(model, [X], [X])),
    "an op on a stream": lambda model: (model, lambda: nv.ones(2, stream=nv.cpu())),
    "a function of NumPy": lambda model: (model, lambda: np.sum(X)),
    "planning": planning,
    "vmap and scan": lambda model: (model, lambda: nv.vmap(lambda x: nv.scan(lambda a, b: (a + b, a), x[0], x))(X)),
}
WRITING = (*STATEFUL, "updater.py", "optimizer.py", "wrappers.py", "tree.py", "module.py", "gradients.py")


@pytest.mark.parametrize("case", UNCOMPILED)
@pytest.mark.parametrize("points", [(2, WRITING), pytest.param((2,), marks=pytest.mark.long)], ids=["writing", "all"])
def test_uncompiled_calls(case, points):
    model = nn.Linear(2, 2)
    strike_everywhere(lambda: UNCOMPILED[case](copy.deepcopy(model)), Points(*points))


def test_loading_weights_from_a_file(tmp_path):
    model, path = nn.Linear(2, 2), tmp_path / "model.safetensors"
    nv.save(path, nv.tree.map(nv.ones_like, model))

    def prepare():
        fresh = copy.deepcopy(model)
        return fresh, lambda: fresh.load_weights(path)

    strike_everywhere(prepare, Points(2, WRITING))


def test_a_signals_handler_reads_a_whole_state_during_a_step_that_writes_in_place():
    step = warm(writes_in_place)
    for point in count():
        state, index, seen, points = new_state(), nv.array(3), [], count()
        context.random.offset = 0
        old = snapshot(state)

        def look(frame, state=state, seen=seen, points=points, point=point):
            if next(points) == point and not frame.f_code.co_filename.endswith("kinds.py"):  # nor while a dict refills
                seen.append(snapshot(state))

        interrupted(lambda state=state, index=index: step(state, index), look)
        assert state["other"][3, 0].item() == 2 and snapshot(state) != old
        assert all(found in (old, snapshot(state)) for found in seen), point
        if next(points) <= point:
            break
    assert point > 10


@posix_only
@pytest.mark.parametrize("is_cold", [False, pytest.param(True, marks=pytest.mark.long)])
def test_real_signals_to_a_process_that_imports_compiles_and_steps(tmp_path, is_cold):
    source = """
        import os, signal, numpy as np, nuvec as nv

        def handler(*event):
            global is_armed
            if is_armed:
                is_armed = False
                raise KeyboardInterrupt

        def f(state, turns):
            state["rows"][state["n"] % 64] += 1
            total = nv.fori_loop(0, turns, lambda _, x: nv.sqrt(x + 1), state["rows"][0, 0])
            state["n"] = state["n"] + 1 + (total < 0)
            state["draw"] = nv.random.next_key()

        is_armed, caught, step, state = False, 0, None, None
        signal.signal(signal.SIGINT, handler)
        print(flush=True)
        while caught < 60 or not state or state["n"].item() < 24:
            try:
                is_armed = caught < 300
                if not state:
                    nv.random.seed(0)
                    step = nv.compile_mut(f)
                    state = {"rows": nv.zeros((64, 512)), "n": nv.array(0), "draw": nv.random.key(0)}
                for turns in (1, 1, 1, 10**4, 1, 1, 1, 5 * 10**6):
                    step(state, np.array(turns))
                is_armed = False
            except KeyboardInterrupt:
                caught += 1
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        steps, following = state["n"].item(), nv.random.next_key()
        assert (np.asarray(state["rows"]).T == np.bincount(np.arange(steps) % 64, minlength=64)).all()
        nv.random.seed(0)
        keys = [nv.random.next_key() for _ in range(steps + 1)]
        assert [key.tolist() for key in keys[-2:]] == [state["draw"].tolist(), following.tolist()]
    """
    environment = os.environ | ({"NUVEC_CACHE_DIR": str(tmp_path)} if is_cold else {})
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        for number in range(20_000):
            try:
                child.wait(0.3 if number % 20 == 19 else 0.001 * (number % 7))
                break
            except subprocess.TimeoutExpired:
                child.send_signal(signal.SIGINT)
        child.kill()
    assert child.returncode == 0

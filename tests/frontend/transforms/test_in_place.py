"""A compiled step overwrites a state array only where nobody could tell."""

import copy
import gc
import signal

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv

SHAPE = (64, 512)


def address(x):
    return np.asarray(x).ctypes.data


def set_row(state, i):
    state["x"][i] = state["x"][i] + 1


def rebind(state, i):
    state["x"] = nv.dynamic_update_slice(state["x"], nv.ones((2, 3)), (i, 5))


def several_writes(state, i):
    state["x"][4:0:-2, None] = state["x"][i].sum()
    state["x"].assign(state["x"].at[nv.stack([i, i, i + 1]), 7].add(1.0))
    return state["x"].sum()


def reads_old_value_later(state, i):
    old = copy.copy(state["x"])
    state["x"][i] = 0
    return (old - state["x"]).sum()


def reads_between_writes(state, i):
    state["x"][i] = 0
    between = copy.copy(state["x"])
    state["x"][i + 1] = 1
    return (between - state["x"]).sum()


def keeps_old_value(state, i):
    state["before"], state["x"] = state["x"], state["x"].at[i].set(0)


def new_state():
    return {"x": noise(*SHAPE), "before": noise(*SHAPE)}


def warm(f):
    step, state = nv.compile_mut(f), new_state()
    for i in range(3):
        step(state, nv.array(i))
    return step, state


@pytest.mark.parametrize(
    "f", [set_row, rebind, several_writes, reads_old_value_later, reads_between_writes, keeps_old_value]
)
def test_a_write_stays_in_place_unless_the_step_needs_an_older_value(f):
    step, state, plain, places = nv.compile_mut(f), new_state(), new_state(), []
    for i in map(nv.array, range(5)):
        assert_same((step(state, i), state), (f(plain, i), plain))
        places.append(address(state["x"]))
    assert (len(set(places)) == 1) == (f in (set_row, rebind, several_writes))
    assert step.cache_info()[:2] == (4, 1)


def test_a_write_stays_in_place_when_calls_alternate_between_traces():
    step, state = warm(rebind)
    place = address(state["x"])
    for dtype in (nv.int32, nv.int64, nv.int8, nv.int32):
        step(state, nv.array(3, dtype))
        assert address(state["x"]) == place


@pytest.mark.parametrize("f", [set_row, rebind])
@pytest.mark.parametrize(
    "alias",
    [
        copy.copy,
        lambda x: x + 0,
        lambda x: x[3:].eval(),
        lambda x: x.reshape(-1).eval(),
        np.asarray,
        lambda x: np.from_dlpack(x, copy=False) if np.__version__ >= "2.1" else np.asarray(x),
        nv.compile(lambda x: x),
    ],
)
def test_an_alias_keeps_its_value(f, alias):
    step, state = warm(f)
    want, held = np.array(alias(state["x"])), alias(state["x"])
    step(state, nv.array(9))
    np.testing.assert_array_equal(held, want)


def test_a_dropped_handle_or_tuple_that_is_held_elsewhere_keeps_its_value():
    @nv.compile_mut
    def step(state, i):
        state[0] = (state[0][0].at[i].set(-1.0),)

    state = [(noise(*SHAPE),)]
    for i, hold in enumerate([lambda: None] * 2 + [lambda: state[0], lambda: [state[0][0]]]):
        want, held = np.array(state[0][0]), hold()
        step(state, nv.array(i))
        assert held is None or np.array_equal(held[0], want)
    place = address(state[0][0])
    step(state, nv.array(9))
    assert address(state[0][0]) == place


def test_borrowed_numpy_memory_is_never_written():
    (step, state), mine = warm(set_row), np.zeros(SHAPE, np.float32)
    state["x"] = nv.asarray(mine, copy=False)
    step(state, nv.array(1))
    assert not mine.any() and state["x"][1].all()


@pytest.mark.parametrize("bad", [63, 64, 40])
def test_a_bad_index_before_between_or_after_the_writes_leaves_the_state(bad):
    def f(state, i):
        total = several_writes(state, i)
        return nv.arange(40)[i + (total * 0).astype(nv.int64)]

    step, state = warm(f)
    want, place = nv.tree.map(np.array, state), address(state["x"])
    with pytest.raises(IndexError):
        step(state, nv.array(bad))
    with nv.deferred_errors():
        assert step(state, nv.array(bad)).is_failed()
    assert_same(state, want)
    gc.collect()  # the tracebacks hold the value
    step(state, nv.array(3))
    assert address(state["x"]) == place


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interrupt_after_the_write_leaves_the_state():
    def f(state, i):
        state["x"][i] = -1
        return nv.while_loop(lambda total: (total < 0) & (i == 9), lambda total: total - 1, state["x"][i].sum())

    step, state = warm(f)
    want, previous = nv.tree.map(np.array, state), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            step(state, nv.array(9))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_same(state, want)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_other_dtypes_are_written_and_restored(dtype):
    step, x = nv.compile_mut(lambda x, i, j: x.assign(x.at[i].set(2).at[j].set(3)).sum()), nv.ones(SHAPE, dtype)
    for i in range(3):
        step(x, nv.array(i), nv.array(9))
    with pytest.raises(IndexError):
        step(x, nv.array(5), nv.array(99))
    assert x[:10, 0].tolist() == [2, 2, 2, 1, 1, 1, 1, 1, 1, 3]

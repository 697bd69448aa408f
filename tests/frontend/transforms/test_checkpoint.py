"""`checkpoint` changes what is stored, and nothing else."""

import copy
import re

import pytest
from helpers import Counted, assert_same, noise
from transform_checks import assert_compiles, assert_maps, assert_trees_close, summed, wide, with_key

import nuvec as nv
from nuvec import nn


def block(w, x):
    return {"y": x + nv.tanh(x * w) * w, "same": x, "largest": nv.argmax(x)}


def stack_of(wrap):
    def f(w, x):
        for _ in range(2):
            x = wrap(lambda x: block(w, x))(x)["y"]
        return wrap(lambda w, x: wrap(block)(w, x))(w, x)

    return f


PLAIN, CHECKPOINTED = stack_of(lambda f: f), stack_of(nv.checkpoint)
ARGS = wide(70), wide(70, seed=1)


def test_values_and_gradients_are_unchanged():
    assert_same(assert_compiles(CHECKPOINTED, *ARGS), PLAIN(*ARGS))
    got = assert_compiles(nv.grad(summed(CHECKPOINTED), (0, 1)), *ARGS)
    assert_trees_close(got, nv.grad(summed(PLAIN), (0, 1))(*ARGS))


def test_derivatives_match_finite_differences_to_second_order():
    nv.testing.check_gradients(CHECKPOINTED, *ARGS, order=2)


def test_the_barrier_in_the_backward_pass_has_right_derivatives():
    nv.testing.check_gradients(nv.grad(summed(nv.checkpoint(block)), (0, 1)), *ARGS, order=2)


@pytest.mark.parametrize("f", [CHECKPOINTED, nv.grad(summed(CHECKPOINTED), (0, 1))], ids=["checkpoint", "barrier"])
def test_vmap_over_each_axis_equals_a_python_loop(f):
    assert_maps(f, *ARGS)


def test_the_function_runs_once_and_may_read_values():
    counted = Counted(lambda x, *, power: (x**power if x > 0 else -x, 0.5))
    assert nv.grad(lambda x: nv.checkpoint(counted)(x * 2, power=3)[0])(1.0).item() == 24
    assert counted.runs == 1
    assert nv.checkpoint(lambda: 0.1)() == 0.1


def test_the_backward_pass_replays_the_same_draws():
    dropout = nn.Dropout(0.5)
    both = nv.value_and_grad(lambda x: nv.checkpoint(dropout)(x).sum())
    x = nv.ones(70)
    for f in (both, *[nv.compile(both)] * 4):
        (_, gradient), key = with_key(f, x)
        assert_same((gradient, key), with_key(dropout, x))


def test_statistics_are_written_back_once():
    model, x = nn.BatchNorm(5), noise(24, 5)
    plain = copy.deepcopy(model)
    step = nv.compile_mut(nv.grad(lambda m: (nv.checkpoint(nn.BatchNorm.__call__)(m, x) * x).sum()))
    for f in (step, step, step, step, step.__wrapped__, nv.grad(lambda m: nv.checkpoint(m)(x).sum())):
        f(model)
        plain(x)
        assert_same(model, plain)


def test_the_gradient_flows_through_a_change_in_place():
    def triple(x):
        x *= 3

    def f(x):
        y = nv.array(x * x)
        nv.checkpoint(triple)(y)
        return y

    assert [x.item() for x in nv.value_and_grad(f)(2.0)] == [12, 12]


@pytest.mark.parametrize("size", [2, 70])
def test_checkpoints_and_loops_nest(size):
    def f(wrap, w, x):
        def inner(x):
            return nv.fori_loop(0, 2, lambda i, x: wrap(lambda x: x * x * w)(x), x)

        return nv.fori_loop(0, 2, lambda i, x: wrap(inner)(x), x).sum()

    args = wide(size) * 0.5, wide(size, seed=1) * 0.5
    got = assert_compiles(nv.grad(lambda *args: f(nv.checkpoint, *args), (0, 1)), *args)
    assert_trees_close(got, nv.grad(lambda *args: f(lambda g: g, *args), (0, 1))(*args))


def test_a_compiled_gradient_plans_less_memory():
    def temporaries(wrap):
        def loss(w, x):
            for _ in range(8):
                x = wrap(lambda x: x + nv.tanh(nv.tanh(nv.tanh(x @ w) @ w) @ w))(x)
            return x.sum()

        plan = nv.compile(nv.grad(loss)).explain(nv.zeros((32, 32)), nv.zeros((4096, 32)))
        return int(re.search(r"(\d+) bytes of temporaries", plan)[1])

    assert temporaries(nv.checkpoint) < temporaries(lambda f: f) / 2


def test_a_failed_array_passes_through():
    with nv.deferred_errors():
        assert nv.checkpoint(lambda x: (x * 2).reshape(2))(nv.ones(3)).is_failed()

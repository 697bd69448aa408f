"""`vmap`, against a Python loop over the examples."""

import copy

import numpy as np
import pytest
from helpers import assert_same, noise
from transform_checks import assert_compiles, looped

import nuvec as nv
from nuvec import nn, optim


def layer(w, x):
    return {"hidden": nv.tanh(w @ x), "largest": nv.argmax(x), "fixed": nv.ones(2)}


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (2, None), (-2, np.int64(-1))])
@pytest.mark.parametrize("out_axes", [0, -1])
def test_any_axes_give_the_bits_of_a_loop(in_axes, out_axes):
    def batch(shape, axis):
        return noise(*shape) if axis is None else nv.moveaxis(noise(4, *shape), 0, axis)

    args = batch((2, 3), in_axes[0]), batch((3,), in_axes[1])
    assert_same(nv.vmap(layer, in_axes, out_axes)(*args), looped(layer, in_axes, out_axes)(*args))


def test_compiled_vmap_has_the_same_bits():
    assert_compiles(nv.vmap(layer, (None, 0)), noise(2, 3), np.asarray(noise(4, 3)))


def test_axes_may_be_trees_that_stop_at_any_depth():
    def f(tree, scale):
        return {"sum": (tree["a"][0] + tree["a"][1] + tree["b"]) * scale, "b": tree["b"]}

    tree = {"a": [noise(4, 3), noise(3, 4, seed=1)], "b": noise(3)}
    result = nv.vmap(f, ({"b": None, "a": [0, 1]}, 0), {"sum": 1, "b": None})(tree, 2)
    assert_same(result, {"sum": (tree["a"][0].T + tree["a"][1] + tree["b"][:, None]) * 2, "b": tree["b"]})


def test_keyword_arguments_are_mapped_and_returned_numbers_are_broadcast():
    result = nv.vmap(lambda x, *, y: (x - y, 1.5, "text"), in_axes=None)(nv.array(10), y=nv.arange(2))
    assert (result[0].tolist(), result[1].tolist(), result[2]) == ([10, 9], [1.5, 1.5], "text")


def test_nested_maps_keep_their_axes_apart():
    rows, columns = nv.arange(3), nv.arange(2)
    want = [[0, 1], [10, 11], [20, 21]]
    assert nv.vmap(lambda r: nv.vmap(lambda c: 10 * r + c)(columns))(rows).tolist() == want
    assert nv.vmap(nv.vmap(lambda r, c: 10 * r + c, (None, 0)), (0, None))(rows, columns).tolist() == want


def test_an_empty_batch_gives_empty_results():
    assert nv.vmap(layer, (None, 0))(noise(2, 3), nv.zeros((0, 3)))["hidden"].eval().shape == (0, 2)


def loss(w, x):
    return layer(w, x)["hidden"].sum()


def test_per_example_gradients_have_the_bits_of_a_loop():
    args = noise(2, 3), noise(4, 3, seed=1)
    assert_same(assert_compiles(nv.vmap(nv.grad(loss), (None, 0)), *args), looped(nv.grad(loss), (None, 0))(*args))


def test_derivatives_of_a_mapped_function_match_finite_differences():
    args = noise(2, 3, dtype=np.float64), noise(3, 4, seed=1, dtype=np.float64)
    nv.testing.check_gradients(nv.vmap(loss, (None, 1)), *args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv.vmap(nv.add)(nv.ones(2), nv.ones(3)), "2 at '0' and 3 at '1'"),
        (lambda: nv.vmap(nv.negative, 1)({"x": nv.ones(2)}), r"axis 1 for '0\.x', which has 1 axes"),
        (lambda: nv.vmap(nv.negative, None)(nv.ones(2)), "no array is mapped"),
        (lambda: nv.vmap(nv.add, (0,))(nv.ones(2), nv.ones(2)), "each of the 2 arguments"),
        (lambda: nv.vmap(nv.negative, ({"y": 0},))({"x": nv.ones(2)}), r"keys \['x'\] at '0'"),
        (lambda: nv.vmap(nv.negative, ("0",))(nv.ones(2)), "integer or None"),
        (lambda: nv.vmap(lambda x: [x], 0, None)(nv.ones(2)), "None for '0', which differs"),
        (lambda: nv.vmap(nv.negative, 0, 1)(nv.ones(2)), "out_axes has axis 1"),
        (lambda: nv.vmap(lambda x: x if x else -x)(nv.ones(2)), r"cannot be read.*test_vmap\.py"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(nv.Error, match=f"vmap: .*{message}"):
        call()


def test_a_tie_is_kept_and_may_not_be_mapped_two_ways_within_an_argument():
    weight = nv.Param(nv.array([[1.0, 2.0], [3.0, 4.0]]))
    grads = nv.vmap(nv.grad(lambda pair: (pair[0] * pair[1]).sum()))([weight, weight])
    assert grads[0] is grads[1] and grads[0].tolist() == [[2, 4], [6, 8]]
    assert nv.vmap(nv.subtract, (0, 1))(weight, weight).tolist() == [[0, -1], [1, 0]]
    with pytest.raises(nv.Error, match=r"'0\.1' is tied to '0\.0'"):
        nv.vmap(lambda pair: pair[0], ([0, 1],))([weight, weight])


def accumulate(state, x):
    state["sum"] += x
    state["last"] = x * nv.ones(2)


def test_changes_to_mapped_leaves_are_written_back_along_their_axes():
    total = nv.zeros((2, 3))
    state = {"sum": total}
    for _ in range(2):
        nv.vmap(accumulate, (1, 0))(state, nv.arange(3.0))
    assert state["sum"] is total
    assert (total.tolist(), state["last"].tolist()) == ([[0, 2, 4]] * 2, [[0, 1, 2]] * 2)


def test_changes_to_unmapped_or_captured_leaves_are_refused():
    state = {"sum": nv.zeros(2)}
    with pytest.raises(nv.Error, match=r"changes '0\.sum', which is not mapped"):
        nv.vmap(accumulate, (None, 0))(state, nv.arange(3.0))
    with pytest.raises(nv.Error, match=r"from outside.*test_vmap\.py"):
        nv.vmap(lambda x: accumulate(state, x))(nv.arange(3.0))
    assert_same(state, {"sum": nv.zeros(2)})


def jitter(x):
    return x + nv.random.uniform()


@pytest.mark.parametrize(
    "f",
    [
        jitter,
        nv.compile(jitter),
        nv.grad(jitter),
        lambda x: nv.random.set_state(nv.random.key(x.astype(nv.int32))),
        lambda x: nv.fori_loop(0, 2, lambda i, x: jitter(x), x),
        lambda x: nv.cond(x > 0, jitter, nv.negative, x),
    ],
)
def test_a_draw_from_the_unmapped_global_key_is_refused(f):
    f(nv.array(1.0))
    key = nv.random.get_state()
    for mapped in (nv.vmap(f), nv.compile(nv.vmap(f))):
        with pytest.raises(nv.Error, match=r"unmapped key.*using"):
            mapped(nv.ones(3))
    assert_same(nv.random.get_state(), key)


@nv.define
class Regressor(nn.Module):
    linear: nn.Linear
    outputs: int = 5

    def __call__(self, x):
        return self.linear(x).reshape(-1, self.outputs)


def test_many_models_are_made_and_trained_at_once():
    def make(key):
        with nv.random.using(key):
            return Regressor(nn.Linear(5, 5)), optim.SGD(0.1, momentum=0.9)

    def train(state, x):
        model, opt = state
        opt.update(model, nv.grad(lambda m: ((m(x) - x) ** 2).mean())(model))

    keys, x = nv.random.split(nv.random.key(2), 3), noise(24, 5)
    together, apart = nv.vmap(make)(keys), [make(key) for key in keys]
    assert_same(nv.tree.unstack(copy.deepcopy(together)), apart)
    step = nv.compile_mut(nv.vmap(train, (0, None)))
    for _ in range(5):
        step(together, x)
        for state in apart:
            train(state, x)
    assert_same(nv.tree.unstack(together), apart)


def test_failures_stay_failures():
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
    assert nv.vmap(nv.negative)(bad).is_failed()
    assert nv.vmap(lambda x: x + bad)(nv.ones(3)).is_failed()
    with pytest.raises(IndexError, match="5"):
        nv.vmap(lambda i: nv.arange(3)[i])(nv.array([0, 5])).eval()

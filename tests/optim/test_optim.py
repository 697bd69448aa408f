import copy

import numpy as np
import pytest
from helpers import assert_same, noise, update

import nuvec as nv
from nuvec import nn, optim

START = np.random.default_rng(0).standard_normal(7)
GRADS = np.random.default_rng(1).standard_normal((4, 7))


def sgd_reference(rate, momentum=0.0, weight_decay=0.0, dampening=0.0, nesterov=False):
    p, v = START, None
    for g in GRADS:
        g = g + weight_decay * p
        v = g if v is None else momentum * v + (1 - dampening) * g
        p = p - rate * (g + momentum * v if nesterov else v)
    return p


def adam_reference(rate, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, bias_correction=True):
    p, m, v = START, 0, 0
    for t, g in enumerate(GRADS, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        mean, square = (m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)) if bias_correction else (m, v)
        p = p - rate * weight_decay * p - rate * mean / (np.sqrt(square) + eps)
    return p


@pytest.mark.parametrize(
    ("kind", "reference", "options"),
    [
        (optim.SGD, sgd_reference, {}),
        (optim.SGD, sgd_reference, {"momentum": 0.9}),
        (optim.SGD, sgd_reference, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (optim.SGD, sgd_reference, {"momentum": 0.9, "nesterov": True}),
        (optim.Adam, adam_reference, {}),
        (optim.Adam, adam_reference, {"betas": (0.0, 0.9), "eps": 1e-3, "bias_correction": False}),
        (optim.AdamW, adam_reference, {"weight_decay": 0.2}),
    ],
)
def test_updates_match_numpy_in_each_leafs_dtype(kind, reference, options):
    state = {"wide": nv.array(START), "narrow": nv.array(START, nv.float32)}, kind(0.1, **options)
    twin, step = copy.deepcopy(state), nv.compile_mut(update)
    for g in GRADS:
        step(state, {"wide": g, "narrow": g})
        update(twin, {"narrow": g, "wide": g})
    np.testing.assert_allclose(np.asarray(state[0]["wide"]), reference(0.1, **options), rtol=1e-13)
    np.testing.assert_allclose(np.asarray(state[0]["narrow"]), reference(0.1, **options), atol=1e-6)
    assert_same(state, twin)
    assert int(state[1].step) == 4
    assert step.cache_info().misses <= 2
    assert all(x.dtype == nv.float32 for path, x in nv.tree.flatten(state) if path.endswith("narrow"))


def test_a_new_rate_is_converted_and_does_not_retrace():
    p, opt, step = nv.zeros(1, nv.float64), optim.SGD(1), nv.compile_mut(update)
    for rate in (0.1, np.float32(0.25), nv.array(0.5), 2):
        opt.learning_rate = rate
        step((p, opt), np.ones(1))
    opt.learning_rate *= 0.5
    step((p, opt), np.ones(1))
    assert isinstance(opt.learning_rate, nv.Array)
    assert p.item() == -0.1 - 0.25 - 0.5 - 2 - 1
    assert step.cache_info().misses == 1


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_schedule(1.0, 0.2, 4), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (optim.cosine_decay(1.1, 3, end=0.1), [1.1, 0.85, 0.35, 0.1, 0.1, 0.1]),
        (lambda step: nv.where(step < 2, 0.5, 0.25), [0.5, 0.5, 0.25, 0.25, 0.25, 0.25]),
    ],
)
def test_schedules_are_followed_on_one_trace(schedule, rates):
    p, opt, step = nv.zeros(1, nv.float64), optim.SGD(schedule), nv.compile_mut(update)
    for rate in rates:
        step((p, opt), np.ones(1))
        assert opt.learning_rate.item() == pytest.approx(rate, rel=1e-14)
    assert p.item() == pytest.approx(-sum(rates), rel=1e-14)
    assert step.cache_info().misses == 1
    opt.learning_rate = 8.0
    step((p, opt), np.ones(1))
    assert p.item() == pytest.approx(-sum(rates) - 8, rel=1e-14)


def test_equal_schedules_give_equal_structures():
    first, second, third = (nv.tree.structure(optim.SGD(optim.cosine_decay(0.1, n))) for n in (5, 5, 6))
    assert first == second != third


@nv.define
class Mixed(nn.Module):
    trained: nv.Param
    frozen: nv.Param
    buffer: nv.Array
    count: nv.Param


def test_only_trainable_leaves_change_or_get_slots():
    model = Mixed(nv.Param(nv.ones(2)), nv.Param(nv.ones(2), frozen=True), nv.ones(2), nv.Param(nv.ones(2, nv.int32)))
    tree, opt = [model, nv.ones(2)], optim.SGD(0.5, momentum=0.9, weight_decay=0.5)
    opt.update(tree, nv.tree.map(nv.ones_like, tree))
    assert [x.tolist()[0] for x in nv.tree.leaves(tree)] == [0.25, 1, 1, 1, 0.25]
    assert nv.tree.paths(opt) == ["step", "learning_rate", "v.0.trained", "v.1"]
    opt.init([model.unfreeze(), tree[1]])
    assert {path: v.tolist()[0] for path, v in opt.v.items()} == {"0.trained": 1.5, "1": 1.5, "0.frozen": 0}


def test_a_tied_param_is_updated_once_from_the_summed_gradient():
    shared, opt = nv.Param(nv.ones(2)), optim.SGD(0.5, momentum=0.9)
    model = {"a": shared, "b": shared}
    opt.update(model, nv.grad(lambda m: (m["a"] + 2 * m["b"]).sum())(model))
    assert shared.tolist() == [-0.5, -0.5] and list(opt.v) == ["a"]


def test_a_gradient_of_none_leaves_its_leaf_alone():
    model = [nv.ones(2), nv.ones(2)]
    optim.SGD(0.5, weight_decay=1.0).update(model, [None, nv.ones(2)])
    assert [x.tolist() for x in model] == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": np.ones(2), "inner": {"b": np.ones(1)}}, r"Adam.update: .*'inner.b' has shape \(1,\)"),
        ({"w": np.ones(2), "inner": {"c": np.ones(3)}}, "at 'inner'"),
        ({"w": np.ones(2), "inner": {"b": "three"}}, "'inner.b' should be an array"),
        (None, "the gradient is None"),
    ],
)
def test_mismatched_gradients_change_nothing(grads, message):
    state = {"w": nv.ones(2), "inner": {"b": nv.ones(3)}}, optim.Adam(0.1)
    before = copy.deepcopy(state)
    with pytest.raises(nv.Error, match=message):
        update(state, grads)
    assert_same(state, before)


def test_a_failed_gradient_changes_nothing():
    state = [nv.ones(2), nv.ones(2)], optim.Adam(0.1)
    before = copy.deepcopy(state)
    with nv.deferred_errors():
        grads = [nv.ones(2), nv.ones(2) + nv.ones(3)]
    with pytest.raises(ValueError, match="do not broadcast"):
        update(state, grads)
    assert_same(state, before)


def test_state_of_another_model_is_refused():
    opt, other = optim.Adam(0.1), nn.Linear(2, 4)
    opt.init(nn.Linear(2, 3))
    with pytest.raises(ValueError, match=r"'weight' is .* another model"):
        opt.update(other, other)
    assert int(opt.step) == 0


def fit(state, x):
    update(state, nv.grad(lambda m: (m(x) ** 2).sum())(state[0]))


@pytest.mark.parametrize("initialised", [True, False])
def test_stacked_models_train_under_vmap_as_they_do_alone(initialised):
    states, x = [(nn.Linear(3, 2), optim.Adam(rate)) for rate in (0.1, 0.01)], noise(4, 3)
    for model, opt in states if initialised else ():
        opt.init(model)
    stacked = nv.tree.stack(states)
    for _ in range(2):
        nv.vmap(fit, in_axes=(0, None))(stacked, x)
        for state in states:
            fit(state, x)
    assert_same(stacked, nv.tree.stack(states))
    with pytest.raises(ValueError, match=r"under nv\.vmap"):
        update(stacked, stacked[0])


def test_a_sweep_makes_its_optimizers_under_vmap():
    def final(rate):
        p = nv.ones(2)
        optim.SGD(rate, momentum=0.5).update(p, nv.ones(2))
        return p

    assert nv.vmap(final)(nv.array([0.5, 0.25])).tolist() == [[0.5, 0.5], [0.75, 0.75]]


def test_model_and_optimizer_ride_in_a_scan_carry():
    state, xs = (nn.Linear(3, 2), optim.Adam(optim.cosine_decay(0.1, 3))), noise(3, 4, 3)
    state[1].init(state[0])

    def body(carry, x):
        fit(carry, x)
        return carry, None

    scanned, _ = nv.scan(body, state, xs)
    for x in xs:
        fit(state, x)
    assert_same(scanned, state)


def test_clip_grad_norm():
    grads = {"a": nv.array([3.0, 0.0]), "b": nv.array(np.array([4.0])), "count": nv.array([7])}
    clipped, norm = optim.clip_grad_norm(grads, 1.0)
    assert norm.item() == 5
    np.testing.assert_allclose(np.concatenate(nv.tree.leaves(clipped)), [0.6, 0, 0.8, 7], rtol=1e-6)
    assert [x.dtype for x in clipped.values()] == [x.dtype for x in grads.values()]
    assert_same(optim.clip_grad_norm(grads, 6.0)[0], grads)
    assert optim.clip_grad_norm(nn.BatchNorm(4), 1.0)[1].item() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.SGD(-0.1), "learning_rate must be at least 0"),
        (lambda: optim.SGD(float("nan")), "learning_rate must be at least 0"),
        (lambda: optim.SGD("fast"), "learning_rate: .* not a str"),
        (lambda: optim.SGD(nv.ones(2)), r"learning_rate: shape \(2,\)"),
        (lambda: optim.SGD(0.1, nesterov=True), "SGD: nesterov needs a momentum"),
        (lambda: optim.Adam(0.1, betas=(0.9, 1)), "Adam: each beta must be"),
        (lambda: optim.AdamW(0.1, betas=0.9), "AdamW: betas must be a pair"),
        (lambda: optim.Adam(0.1).init({"w": np.ones(2)}), "'w' is NumPy data"),
        (lambda: optim.Adam(0.1).init(nn.Linear), "holds no arrays"),
        (lambda: optim.Adam(0.1).init({"a.b": nv.ones(1), "a": {"b": nv.ones(1)}}), "two leaves have the path 'a.b'"),
        (lambda: optim.cosine_decay(0.1, 0), "cosine_decay: the number of steps"),
        (lambda: optim.clip_grad_norm([nv.ones(1)], -1), "max_norm must be"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


@pytest.mark.parametrize("make", [lambda: optim.SGD(0.1, momentum=0.9), lambda: optim.Adam(0.1, betas=(0.9, 0.9))])
def test_slots_without_gradients_decay_to_exactly_zero(make):
    state = nv.Param(nv.ones(3)), make()
    state[1].update(state[0], nv.ones(3))
    step = nv.compile_mut(lambda state: state[1].update(state[0], nv.zeros(3)))
    for _ in range(1200):
        step(state)
    assert [slot.tolist() for slot in state[1].v.values()] == [[0, 0, 0]]

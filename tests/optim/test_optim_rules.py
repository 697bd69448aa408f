"""The update rules beyond SGD and Adam, and the optimizers around others."""

import copy

import numpy as np
import pytest
from helpers import assert_same, noise, update

import nuvec as nv
from nuvec import nn, optim

START, GRAD = np.random.default_rng(0).standard_normal((2, 3, 4))


def rms(x):
    return np.sqrt((x**2).mean())


def muon_direction():
    u, s, vt = np.linalg.svd(GRAD / np.linalg.norm(GRAD), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt + 0.1 * START


def adafactor_direction():
    direction = GRAD / np.sqrt(np.outer((GRAD**2).mean(1), (GRAD**2).mean(0))) * rms(GRAD)
    return direction / max(1, rms(direction)) * rms(START)


@pytest.mark.parametrize(
    ("kind", "direction"),
    [
        (optim.RMSprop, GRAD / (0.1 * abs(GRAD) + 1e-8)),
        (optim.Adagrad, GRAD / (abs(GRAD) + 1e-10)),
        (optim.Adadelta, GRAD * np.sqrt(1e-6 / (0.1 * GRAD**2 + 1e-6))),
        (optim.Adamax, GRAD / (abs(GRAD) + 1e-8)),
        (optim.Lion, np.sign(GRAD)),
        (optim.Adafactor, adafactor_direction()),
        (optim.Muon, muon_direction()),
    ],
)
def test_the_first_step_matches_numpy_and_later_ones_have_the_same_bits_compiled(kind, direction):
    state = nv.array(START), kind(0.1)
    update(state, GRAD)
    np.testing.assert_allclose(state[0], START - 0.1 * direction, rtol=0, atol=1e-12)
    twin = copy.deepcopy(state)
    update(state, START)
    nv.compile_mut(update)(twin, START)
    assert_same(twin, state)


def everything():
    schedule = optim.join_schedules([optim.linear_schedule(0.01, 0.1, 1), optim.exponential_decay(0.1, 0.5)], [1])
    groups = optim.MultiOptimizer([optim.Lion(0.01), optim.AdamW(schedule)], ["*b*"])
    return optim.GradientAccumulation(optim.MasterWeights(groups), 2, max_norm=1.0)


def test_nested_optimizers_have_the_same_bits_compiled_uncompiled_and_resumed(tmp_path):
    def new_state():
        return {"w": nv.array(START, nv.bfloat16), "b": nv.array(GRAD, nv.bfloat16)}, everything()

    state, twin, step = new_state(), new_state(), nv.compile_mut(update)
    state[1].init(state[0])
    for number in range(6):
        grads = {"w": noise(3, 4, seed=number), "b": noise(3, 4, seed=number + 9)}
        step(state, grads)
        update(twin, grads)
        if number == 2:  # between two applied updates
            nv.save(tmp_path / "run.safetensors", twin)
            twin = nv.load(tmp_path / "run.safetensors", like=new_state())
    assert_same(twin, state)
    assert step.cache_info().misses == 1 and int(state[1].step) == 3


def test_accumulation_applies_the_mean_on_every_third_call():
    state, step = (nv.array(START), optim.GradientAccumulation(optim.SGD(0.5), 3)), nv.compile_mut(update)
    state[1].init(state[0])
    for scale, moved in zip((1, 2, 6, 4, 4, 4), (0, 0, 1.5, 1.5, 1.5, 5.5), strict=True):
        step(state, scale * GRAD)
        np.testing.assert_allclose(state[0], START - moved * GRAD, atol=1e-14)
        if moved:
            state[1].learning_rate = 1.0
    assert step.cache_info().misses == 1


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.float16])
def test_master_weights_keep_small_steps_and_follow_an_assignment(dtype):
    state = nv.ones(2, dtype), optim.MasterWeights(optim.SGD(2**-13), 4)
    for _ in range(32):
        update(state, nv.full(2, 4.0))
    assert_same(state[0], nv.full(2, 1 - 2**-8, dtype))
    state[0][0] = 0.5
    update(state, nv.full(2, 4.0))
    assert state[1].master[""].tolist() == [0.5 - 2**-13, 1 - 33 * 2**-13]


def test_half_floats_have_float32_slots_and_eps_does_not_underflow():
    state = nv.ones(2, nv.float16), optim.Adam(0.25)
    update(state, nv.array([0, 1e-4], nv.float16))
    assert state[0].tolist() == [1, 0.75] and state[1].v[""].dtype == nv.float32


def test_groups_go_by_pattern_or_function_and_each_has_only_its_own_slots():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    opt = optim.MultiOptimizer([optim.SGD(rate, 0.9) for rate in (0, 1, 2)], ["*.bias", lambda path, x: x.ndim == 1])
    update((model, opt), nv.tree.map(nv.ones_like, model))
    groups = [["layers.0.bias", "layers.1.bias"], ["layers.1.weight"], ["layers.0.weight"]]
    assert [list(inner.v) for inner in opt.optimizers] == groups
    assert model.layers[1].weight.tolist() == model.layers[1].bias.tolist() == [0, 0]
    opt.learning_rate = 0.5
    assert [inner.learning_rate.item() for inner in opt.optimizers] == [0, 0.5, 1]


@pytest.mark.parametrize("make", [lambda: optim.AdamW(0.1), everything])
def test_a_compiled_step_has_no_gradient_slot_or_write_for_what_is_frozen(make):
    def step(state, x):
        grads = nv.grad(lambda m: nv.sum(m(x) ** 2))(state[0])
        update(state, optim.clip_grad_norm(grads, 1.0)[0])

    def plan(is_frozen):
        model, opt = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm(5).eval(), nn.Linear(5, 7), nn.Linear(7, 2)), make()
        model.layers[2].weight.frozen = is_frozen
        opt.init(model)
        return nv.tree.paths(opt), nv.compile_mut(step).explain((model, opt), noise(11, 3))

    (all_paths, whole), (paths, text) = plan(False), plan(True)
    assert any("2.weight" in path for path in all_paths)
    assert not any("2.weight" in path or "running" in path for path in paths)
    for kernel in ("matmul of (7, 11) and (11, 5)", "over (35,)"):  # that weight's gradient, and its update
        assert kernel in whole and kernel not in text


def test_a_rule_of_ones_own():
    @nv.define(init=False)
    class Signed(optim.Optimizer):
        total: dict = nv.field(factory=dict)

        def init_single(self, parameter, state):
            state["total"] = nv.zeros_like(parameter)

        def apply_single(self, gradient, parameter, state):
            state["total"] += gradient
            return parameter - state["learning_rate"] * nv.sign(state["total"])

    state = nv.zeros(2), Signed(0.5)
    for grad in ([1, 3], [-2, -2]):
        update(state, nv.array(grad, nv.float32))
    assert state[0].tolist() == [0, -1] and state[1].total[""].tolist() == [-1, 1]


def test_apply_gradients_gives_new_parameters():
    params, opt = {"w": nv.ones(2)}, optim.SGD(0.5, 0.9)
    assert opt.apply_gradients({"w": nv.ones(2)}, params)["w"].tolist() == [0.5, 0.5]
    assert params["w"].tolist() == opt.state["v.w"].tolist() == [1, 1]


def test_schedules():
    joined = optim.join_schedules([optim.step_decay(8, 0.5, 2), optim.exponential_decay(3, 2)], [5])
    assert joined(nv.arange(7)).tolist() == [8, 8, 4, 4, 2, 3, 6]
    assert optim.exponential_decay(3, 2) == optim.exponential_decay(3, 2)


def test_clipping_by_value_and_of_half_and_complex_gradients():
    assert optim.clip_grad_value([nv.array([-3.0, 0.5, 2])], 1)[0].tolist() == [-1, 0.5, 1]
    clipped, norm = optim.clip_grad_norm([nv.array([3000], nv.float16), nv.array([4000j])], 5)
    assert norm.item() == 5000 and clipped[0].tolist() == [3] and clipped[1].item() == pytest.approx(4j)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.RMSprop(0.1, alpha=1), "RMSprop: alpha must be"),
        (lambda: optim.Lion(0.1, weight_decay=-1), "Lion: weight_decay must be"),
        (lambda: optim.Adafactor(eps=1e-3), "eps must be a pair"),
        (lambda: optim.Adafactor(decay_rate=0.8), "decay_rate must be at most 0"),
        (lambda: optim.Muon(0.1).init(nv.ones(2, nv.complex64)), "Muon.init: cannot train complex"),
        (lambda: optim.MultiOptimizer([optim.SGD(1), optim.SGD(1)]), "a filter for each optimizer but the last"),
        (lambda: optim.MultiOptimizer([optim.SGD(1)] * 2, ["*"]), "given twice"),
        (lambda: optim.MasterWeights(optim.Adam), "MasterWeights: needs an optimizer"),
        (lambda: optim.MasterWeights(optim.SGD(1), "auto"), 'unless it is "dynamic", must be a number'),
        (lambda: optim.MultiOptimizer([optim.MasterWeights(optim.SGD(1), "dynamic")]), "serves the whole model"),
        (lambda: optim.GradientAccumulation(optim.SGD(1), 0), "steps must be at least 1"),
        (lambda: optim.join_schedules([optim.cosine_decay(1, 1)], [3]), "one boundary fewer"),
        (lambda: optim.join_schedules([0.1], []), "must be a function"),
        (lambda: optim.clip_grad_value([nv.ones(1)], -1), "max_value must be"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()

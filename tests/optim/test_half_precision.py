"""Half-float training against the same training in float64, and steps that overflow."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, update

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import tracked

HALVES = [nv.float16, nv.bfloat16]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def groups():
    return optim.MultiOptimizer([optim.SGD(1e-2, 0.9), optim.Adam(optim.linear_schedule(0.1, 0, 9))], ["b"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(0.1),
        lambda: optim.SGD(0.01, momentum=0.9),
        lambda: optim.AdamW(1e-4, weight_decay=0.5),
        lambda: optim.Adamax(1e-4),
        lambda: optim.RMSprop(3e-5),
        lambda: optim.Adagrad(2e-4),
        lambda: optim.Adadelta(0.1),
        lambda: optim.Lion(1e-4),
        lambda: optim.Adafactor(1e-4),
        lambda: optim.Muon(1e-4, weight_decay=1.0),
        lambda: optim.GradientAccumulation(optim.Adam(2e-4), 2),
    ],
)
def test_steps_too_small_for_a_half_float_add_up(make):
    state = [nv.ones((2, 2), dtype) for dtype in (*HALVES, nv.float64)], make()
    for _ in range(24):
        update(state, [nv.full((2, 2), 2.0**-10, x.dtype) for x in state[0]])
    *halves, exact = state[0]
    assert exact.max() < 1 - 1e-3
    for half in halves:
        assert_same(half, exact.astype(half.dtype))
    assert not any(x.dtype in HALVES for x in state[1].state.values())


def test_a_float32_gradient_is_not_rounded_to_its_parameters_dtype():
    state = nv.zeros(2, nv.float16), optim.Adam(0.25, eps=1e-20)
    update(state, nv.array([1e-9, -1e6]))
    assert state[0].tolist() == [-0.25, 0.25]


@pytest.mark.parametrize(
    ("make", "dtype", "is_compiled"),
    [
        (lambda: optim.Adam(0.1), nv.float16, True),
        (lambda: optim.Lion(0.1, weight_decay=0.5), nv.bfloat16, False),
        (groups, nv.float16, False),
        (lambda: optim.MasterWeights(groups(), 4.0), nv.float32, False),
        (lambda: optim.MultiOptimizer([optim.MasterWeights(optim.SGD(0.1)), optim.SGD(0.1)], ["b"]), nv.float32, False),
    ],
)
def test_a_step_that_overflows_is_as_if_it_was_not_taken(make, dtype, is_compiled):
    state = {"w": nv.ones(2, dtype), "b": nv.ones(2, dtype)}, make()
    state[1].init(state[0])
    twin, step = copy.deepcopy(state), nv.compile_mut(update) if is_compiled else update
    for value in (np.inf, 1.0, np.nan, -2.0):
        grads = {"w": nv.array([value, 3], dtype), "b": nv.ones(2, dtype)}
        step(state, grads)
        if np.isfinite(value):
            update(twin, grads)
    assert_same(state, twin)
    assert state[1].step == 2


def test_float32_training_shows_its_nan():
    state = nv.ones(1), optim.SGD(0.1)
    update(state, nv.array([np.nan]))
    assert np.isnan(state[0].item())


@pytest.mark.parametrize("how", ["plain", "compiled", "accumulated"])
def test_gradients_that_never_become_finite_raise_and_nothing_is_lost(how):
    opt = optim.SGD(0.5)
    state = nv.ones(1, nv.float16), optim.GradientAccumulation(opt, 1) if how == "accumulated" else opt
    state[1].init(state[0])
    opt.skipped["in_a_row"] += 98
    step = nv.compile_mut(update) if how == "compiled" else update
    step(state, nv.array([np.inf]))
    with pytest.raises(nv.Error, match="100 updates in a row"):
        step(state, nv.array([np.inf]))
    step(state, nv.array([1.0]))
    assert state[0].tolist() == [0.5] and opt.skipped["in_a_row"] == 0


def test_a_dynamic_scale_finds_its_range_on_one_trace_and_is_saved(tmp_path):
    def new_state():
        return nv.ones(1, nv.float16), optim.MasterWeights(optim.SGD(2.0**-8), "dynamic", growth_interval=2)

    @nv.compile_mut
    def step(state):
        update(state, nv.grad(lambda w: state[1].scale_loss(8 * w[0]))(state[0]))

    state, scales = new_state(), []
    state[1].init(state[0])
    for _ in range(7):
        step(state)
        scales.append(np.log2(state[1].scale.item()))
        nv.save(tmp_path / "run.npz", state)
        state = nv.load(tmp_path / "run.npz", like=new_state())
    assert scales == [14, 13, 12, 12, 13, 12, 12]  # 8 * 2**13 is beyond float16
    assert state[0].item() == 1 - 3 * 8 * 2.0**-8 and step.cache_info().misses == 1


def test_an_overflow_skips_its_whole_accumulated_step_and_clipping_sees_true_gradients():
    scaled = optim.MasterWeights(optim.SGD(1.0), "dynamic")
    w, opt = nv.zeros(1, nv.float16), optim.GradientAccumulation(scaled, 2, max_norm=0.25)
    for gradient in (np.inf, 1.0, 0.0625, 0.1875, 1.0, 1.0):
        opt.update(w, opt.scale_loss([gradient]))
    assert w.tolist() == [-0.125 - 0.25] and opt.step == 2 and scaled.scale == 2**14


def test_each_of_stacked_models_skips_by_itself():
    states = [(nv.ones(1, nv.float16), optim.MasterWeights(optim.SGD(2.0**-16), "dynamic")) for _ in range(2)]
    stacked = nv.tree.stack(states)
    nv.vmap(update)(stacked, nv.array([[np.inf], [2.0**30]]))
    assert stacked[0].tolist() == [[1], [0.5]] and stacked[1].scale.tolist() == [2**14, 2**15]


def test_gradients_from_backward_are_skipped_and_added_up_too():
    model, opt = nn.Linear(1, 1, bias=False, dtype=nv.float16).apply(nv.ones_like), optim.SGD(2.0**-13)
    for value in (1, 1, 1, np.inf, 1):
        model.zero_grad()(tracked(nv.array([value], nv.float16))).sum().backward()
        opt.update(model)
    assert model.weight.item() == 1 - 2.0**-11


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm(1, dtype=nv.bfloat16),
        lambda: nn.Sequential(nn.BatchNorm(1)).set_dtype(nv.bfloat16).layers[0],
        lambda: nv.tree.astype(nn.BatchNorm(1), nv.bfloat16),
    ],
)
def test_running_statistics_are_float32_and_survive_an_overflow(make):
    norm, x = make(), nv.array([[99.0], [101.0]], nv.bfloat16)
    step = nv.compile_mut(lambda norm, x: nv.grad(lambda m: m(x).sum())(norm).weight)
    for _ in range(60):
        step(norm, x)
    assert nv.isnan(norm(x * np.inf)).all()
    np.testing.assert_allclose(norm.running_mean, [100 - 100 * 0.9**60], rtol=1e-5)
    np.testing.assert_allclose(norm.running_var, [2 - 0.9**60], rtol=1e-5)
    assert norm.eval()(x).dtype == nv.bfloat16


def stored_runs():
    """What the fixtures hold, after 3 updates with gradients of 1 by the release that had half-float slots."""
    inner = optim.MultiOptimizer([optim.SGD(1e-3, 0.9), optim.Adam(1e-2)], ["b"])
    kinds = {"plain": optim.Adam(1e-2), "scaled": optim.GradientAccumulation(optim.MasterWeights(inner, 8.0), 2)}
    return {name: ({"w": nv.ones(2, nv.bfloat16), "b": nv.ones(1, nv.bfloat16)}, opt) for name, opt in kinds.items()}


def after_more_steps(state, count):
    def body(state, _):
        update(state, nv.tree.map(nv.ones_like, state[0]))
        return state, None

    return nv.scan(body, state, nv.arange(count))[0]


def test_a_checkpoint_with_half_float_slots_goes_on_as_it_did_but_loses_no_small_step():
    like = stored_runs()
    for params, opt in like.values():
        opt.init(params)
    runs = nv.load(FIXTURES / "version2-half-optimizers.npz", like=like)
    plain, scaled = (after_more_steps(state, 21) for state in runs.values())
    assert (plain[0]["w"][0].item(), scaled[0]["w"][0].item(), scaled[0]["b"].item()) == (
        0.71875,
        0.87890625,
        0.9921875,
    )
    plain[1].learning_rate = 5e-4
    np.testing.assert_allclose(after_more_steps(plain, 21)[0]["b"].item(), 0.71875 - 21 * 5e-4, atol=2e-3)


def test_a_pickle_with_half_float_slots_trains():
    for (params, opt), steps in zip(
        pickle.loads((FIXTURES / "version2-half-optimizers.pickle").read_bytes()).values(), (21, 11), strict=True
    ):
        start = params["w"][0].item()
        for _ in range(21):
            update((params, opt), nv.tree.map(nv.ones_like, params))
        np.testing.assert_allclose(params["w"][0].item(), start - steps * 1e-2, atol=4e-3)
        assert not any(x.dtype in HALVES for x in opt.state.values())

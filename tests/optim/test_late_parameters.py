"""A parameter that joins late, or sits steps out, is trained as an optimizer of its own would train it."""

import numpy as np
import pytest
from helpers import assert_same, update

import nuvec as nv
from nuvec import optim
from nuvec.autograd import tracked

GRADS = np.random.default_rng(0).standard_normal((7, 3))
IS_ACTIVE = [False, False, True, True, False, False, True]


@nv.define(init=False)
class Averaging(optim.Optimizer):
    total: dict = nv.field(factory=dict)

    def init_single(self, parameter, state):
        state["total"] = nv.zeros_like(parameter)

    def apply_single(self, gradient, parameter, state):
        state["total"] += gradient
        return parameter - state["learning_rate"] * state["total"] / state["step"]


def alone(opt):
    param = nv.ones(3, nv.float64)
    for grad in GRADS[IS_ACTIVE]:
        opt.update(param, grad)
    return param


def new_state(opt):
    return {name: nv.Param(nv.ones(3, nv.float64)) for name in ("early", "late")}, opt


@pytest.mark.parametrize("how", ["frozen", "frozen after init", "no gradient", "in a group", "all frozen"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.AdamW(0.1),
        lambda: optim.Adamax(0.1),
        lambda: optim.Adafactor(1.0),
        lambda: optim.SGD(0.1, 0.9, dampening=0.5),
        lambda: Averaging(0.1),
    ],
)
def test_it_gets_its_own_count(make, how):
    params, opt = new_state(optim.MultiOptimizer([make(), make()], ["late"]) if how == "in a group" else make())
    if how == "frozen after init":
        opt.init(params)
    for grad, is_active in zip(GRADS, IS_ACTIVE, strict=True):
        params["late"].frozen = not is_active and how != "no gradient"
        params["early"].frozen = not is_active and how == "all frozen"
        opt.update(params, {"early": grad, "late": grad if is_active or how != "no gradient" else None})
    np.testing.assert_allclose(params["late"], alone(make()), rtol=1e-14)


def test_the_first_step_after_unfreezing_has_the_size_of_the_rate():
    (params, opt), step = new_state(optim.Adam(0.125)), nv.compile_mut(update)
    params["late"].frozen = True
    for _ in range(30):
        step((params, opt), {"early": GRADS[0], "late": GRADS[0]})
    params["late"].frozen = False
    step((params, opt), {"early": GRADS[0], "late": GRADS[0]})
    np.testing.assert_allclose(params["late"], 1 - 0.125 * np.sign(GRADS[0]), rtol=1e-7)


def test_counts_are_kept_by_compiled_steps_and_checkpoints(tmp_path):
    state, step = new_state(optim.Adam(0.1)), nv.compile_mut(update)
    state[1].init(state[0])
    for grad, is_active in zip(GRADS, IS_ACTIVE, strict=True):
        step(state, {"early": None, "late": grad} if is_active else {"early": grad, "late": None})
        nv.save(tmp_path / "run.npz", state)
        state = nv.load(tmp_path / "run.npz", like=new_state(optim.Adam(0.1)))
    assert_same(nv.array(state[0]["late"]), alone(optim.Adam(0.1)))


def test_ordinary_training_keeps_no_counts():
    params, opt = new_state(optim.Adam(0.1))
    params["late"].frozen = True
    for grad in GRADS[:2]:
        opt.update(params, {"early": grad, "late": grad})
    assert list(opt.state) == ["step", "learning_rate", "m.early", "v.early"]


@pytest.mark.parametrize("from_backward", [False, True])
def test_an_accumulated_gradient_is_applied_though_the_last_batch_has_none(from_backward):
    params, opt = new_state(optim.GradientAccumulation(optim.AdamW(0.1), 2))
    for grad, is_active in zip(GRADS, IS_ACTIVE, strict=True):
        for grads in ({"early": grad, "late": 2 * grad if is_active else None}, {"early": grad, "late": None}):
            if from_backward:
                params["early"].grad = params["late"].grad = None
                sum((params[name] * tracked(x)).sum() for name, x in grads.items() if x is not None).backward()
                opt.update(params)
            else:
                opt.update(params, grads)
    np.testing.assert_allclose(params["late"], alone(optim.AdamW(0.1)), rtol=1e-14)


def test_freezing_drops_what_was_accumulated():
    params, opt = new_state(optim.GradientAccumulation(optim.SGD(1.0), 2))
    for is_frozen in (False, True, False, False):
        params["late"].frozen = is_frozen
        opt.update(params, {"early": np.ones(3), "late": np.ones(3)})
    assert params["late"].tolist() == [0, 0, 0]

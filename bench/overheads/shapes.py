"""The time of a small compiled call that cycles through many cached shapes, beside one that stays on one."""

import copy

import numpy as np

import nuvec as nv
from bench.overheads.uncompiled import best_seconds
from nuvec import nn, optim

SHAPES, _LAPS, _ROUNDS = 40, 10, 10


def _arrays():
    return nv.compile(lambda x, y: x * y + 1), lambda x: (x, x)


def _model():
    model = nn.Linear(4, 4)
    return nv.compile(lambda model, x: nv.tanh(model(x))), lambda x: (model, x)


def _total():
    state = {"total": nv.zeros(4)}

    @nv.compile_mut
    def step(state, x):
        state["total"] += x.sum(0)
        return state["total"] * 2

    return step, lambda x: (state, x)


def _training():
    model = nn.Sequential(nn.Linear(4, 8), nv.tanh, nn.Linear(8, 4))
    state = model, optim.SGD(0.01, momentum=0.9)
    state[1].init(model)

    @nv.compile_mut
    def step(state, x):
        loss, grads = nv.value_and_grad(lambda model: nn.losses.mse_loss(model(x), x))(state[0])
        state[1].update(state[0], grads)
        return loss

    return step, lambda x: (state, x)


def _from_numpy():
    return nv.compile(lambda batch: batch["x"].sum(0)), lambda x: ({"x": np.array(x)},)


STEPS = {
    "`compile` of `x * y + 1`, all native": _arrays,
    "`compile` of a layer": _model,
    "`compile` of a sum, on a dict of NumPy data": _from_numpy,
    "`compile_mut` of a running total": _total,
    "`compile_mut` of an MLP's training step": _training,
}


def _calling(build, batches):
    step, arguments = build()
    calls = [arguments(x) for x in batches]
    for args in dict(zip(map(id, batches), calls, strict=True)).values():
        step(*args), step(*args)
        expected = step.__wrapped__(*copy.deepcopy(args))
        np.testing.assert_allclose(step(*args), expected, atol=1e-5)

    def run():
        for args in calls * _LAPS:
            step(*args)

    return run


def table(names=STEPS):
    """Each shape also runs alone, on a function of its own, so both columns do the same arithmetic."""
    yield f"| Call, µs | One shape | {SHAPES} shapes in turn | Ratio |\n|---|---:|---:|---:|"
    batches = [nv.random.normal((rows, 4)).eval() for rows in range(1, SHAPES + 1)]
    for name in names:
        alone = [_calling(STEPS[name], [x] * SHAPES) for x in batches]
        cycling, *each = best_seconds([_calling(STEPS[name], batches), *alone], _ROUNDS)
        one, many = (seconds / (SHAPES * _LAPS) * 1e6 for seconds in (np.mean(each), cycling))
        yield f"| {name} | {one:.2f} | {many:.2f} | {many / one:.2f} |"

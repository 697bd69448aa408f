"""Training, control flow, failures and foreign code."""

from unittest import mock

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from gpu.shapes import arguments
from gpu.targets import GPU, assert_as_on_cpu, on_gpu, runs_on
from nuvec import nn, optim, reproduce
from nuvec._runtime import evaluate, fusing


def _trained(device, compile_step):
    def step(state, x, labels):
        layers, opt = state

        def loss(layers):
            hidden = nv.tanh(layers[0](x + 0.1 * nv.random.normal(x.shape)))
            return nn.losses.cross_entropy(layers[1](hidden), labels)

        value, grads = nv.value_and_grad(loss)(layers)
        opt.update(layers, grads)
        return value

    nv.random.seed(2)
    with nv.stream(device):
        layers, opt = [nn.Linear(5, 12), nn.Linear(12, 3)], optim.Adam(0.05)
        opt.init(layers)
        step, (x,), labels = compile_step(step), arguments([(6, 5)]), np.arange(6) % 3
        losses = [step((layers, opt), nv.array(x), nv.array(labels)) for _ in range(5)]
    assert losses[-1].device is device and losses[-1] < losses[0]
    return losses, layers, opt


@on_gpu
def test_one_trace_serves_other_sizes():
    def f(x, w):
        return nv.tanh(x @ w).mean(0) * nv.arange(x.shape[0], device=x.device)[-1]

    compiled = nv.compile(f, shapeless=True)
    for rows in (5, 6, 9):
        x, w = arguments([(rows, 4), (4, 3)])
        assert_same(compiled(nv.array(x, device=GPU), nv.array(w, device=GPU)), f(nv.array(x), nv.array(w)))
    assert compiled.cache_info().misses == 1


@on_gpu
def test_five_steps_of_compiled_training():
    assert_same(_trained(GPU, nv.compile_mut), _trained(nv.cpu(), lambda step: step))


def _scan(x, rows):
    return nv.scan(lambda carry, row: (nv.tanh(carry * row), carry.sum()), x, rows)


def _doubling(x, rows):
    return nv.while_loop(lambda y: nv.abs(y).sum() < 100, lambda y: 2 * y + rows[0], x)


def _branches(x, rows):
    return [nv.cond(sign * x[0] > 0, lambda: x * rows[0], lambda: x - rows[1]) for sign in (1, -1)]


def _counted_at_run_time(x, rows):
    return nv.fori_loop(0, (rows[:, 0] > -9).sum(), lambda i, y: y + rows[i], x)


def _scan_of_branches(x, rows):
    return nv.scan(lambda y, row: (nv.cond(row[0] > 0, lambda: y * row, lambda: y + row), y), x, rows)


CONTROL_FLOW = {
    "scan": _scan,
    "scan backwards": nv.grad(lambda *args: _scan(*args)[1].sum(), (0, 1)),
    "while": _doubling,
    "cond": _branches,
    "fori": _counted_at_run_time,
    "cond in scan backwards": nv.grad(lambda *args: _scan_of_branches(*args)[0].sum()),
}


@pytest.mark.parametrize("width", [2, 20], ids=["in one kernel", "in several"])
@pytest.mark.parametrize("name", CONTROL_FLOW)
@on_gpu
def test_control_flow(name, width):
    assert_as_on_cpu(CONTROL_FLOW[name], *arguments([(width,), (3, width)]))


@on_gpu
def test_a_bad_index_is_reported_and_changes_nothing():
    @nv.compile_mut
    def step(state, indices):
        state["x"] += state["x"][indices]

    with nv.stream(GPU):
        state, indices = {"x": nv.arange(40.0)}, np.zeros(40, np.int64)
        indices[[9, 30]] = -(2**40), 77
        for _ in range(2):
            with pytest.raises(IndexError, match=str(-(2**40))):
                step(state, indices)
            with pytest.raises(IndexError, match=str(-(2**40))):
                state["x"][indices].eval()
        step(state, np.ones(40, np.int64))
    assert state["x"].tolist() == list(range(1, 41))


@pytest.mark.parametrize("width", [2, 20])
@on_gpu
def test_a_loop_reports_its_first_bad_index_and_ends(width):
    @nv.compile
    def counted(x, indices):
        return nv.scan(lambda total, i: (total + x[i], None), x[0], indices)[0]

    @nv.compile
    def endless(x):
        return nv.while_loop(
            lambda state: state[0] >= 0, lambda state: (state[0] + 1, state[1] + x[state[0]]), (0, x[0])
        )

    with nv.stream(GPU):
        x = nv.ones((3, width))
        with pytest.raises(IndexError, match="17"):
            counted(x, np.array([0, 17, 1, 99]))
        with pytest.raises(IndexError, match="index 3"):
            endless(x)


@on_gpu
def test_transfers_are_differentiable():
    def loss(x, device):
        return nv.square(nv.sin(x.to_device(device)).to_device(nv.cpu()) * x).sum()

    x = nv.array(*arguments([(7,)]))
    for way in (nv.grad(loss), nv.compile(nv.grad(loss))):
        assert way(x, GPU).device is nv.cpu()
        assert_same(way(x, GPU), way(x, nv.cpu()))


@on_gpu
def test_arrays_on_two_devices_are_refused():
    with pytest.raises(nv.DeviceError, match="to_device"):
        nv.ones(3) + nv.ones(3, device=GPU)


@on_gpu
def test_callbacks_see_values_in_order():
    seen = []

    @nv.compile
    def f(x):
        def step(i, y):
            nv.debug.callback(lambda value: seen.append(value.tolist()), y)
            return y * 2

        return nv.fori_loop(0, 3, step, x)

    assert f(nv.ones(2, device=GPU)).tolist() == [8, 8]
    assert seen == [[1, 1], [2, 2], [4, 4]]


@on_gpu
def test_the_first_nan_is_found():
    with nv.debug.nans(), pytest.raises(FloatingPointError, match="log"):
        nv.compile(lambda x: nv.log(x - 2) * 3)(nv.ones(20, device=GPU))


@runs_on("simulator", "hardware")
def test_a_users_cuda_kernel():
    import numba

    from gpu.user_kernel import add_scaled

    x = nv.arange(300.0, device=GPU)
    for op in (nv.kernel(add_scaled), nv.kernel(add_scaled, grid=(10, 32))):
        for way in (lambda x, op=op: op(x + 1, 2.0) - 2, nv.compile(lambda x, op=op: op(x + 1, 2.0) - 2)):
            assert way(x).tolist() == list(range(0, 600, 2))
    with pytest.raises(nv.DeviceError, match="njit"):
        nv.kernel(numba.njit(lambda x: x))(x)


@runs_on("simulator", "hardware")
def test_fast_matmul_is_close():
    a, b = arguments([(2, 9, 12), (2, 12, 8)])
    with nv.stream(GPU), nv.fast_matmul():
        np.testing.assert_allclose(nv.matmul(a, b), a @ b, atol=0.05)
        np.testing.assert_allclose(nv.array(b[0]).T @ nv.array(a[0]).T, (a[0] @ b[0]).T, atol=0.05)


@on_gpu
def test_structural_zeros_keep_their_sign():
    def loss(scales, x):
        return nv.where(nv.arange(3) > 0, -nv.sqrt(scales) * x, 0).sum()

    scales, x = np.array([0, 1, 4], np.float32), np.ones((5, 3), np.float32)
    assert nv.grad(loss)(scales, x).tolist() == [0, -2.5, -1.25]
    assert_as_on_cpu(nv.grad(loss), scales, x)


@on_gpu
def test_an_uncompiled_matmul_takes_in_its_operands():
    x, q = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(15, dtype=np.int8).reshape(5, 3)
    with (
        mock.patch.object(fusing, "MIN_FUSED_BYTES", 1),
        mock.patch.object(evaluate, "LARGE_WEIGHT", 0),
        mock.patch.object(fusing, "tape_runner", side_effect=fusing.tape_runner) as planned,
        nv.stream(GPU),
    ):
        rows = nv.array(q)[1:].eval()  # which are not aligned
        np.testing.assert_array_equal(nv.array(x) @ (rows.astype(nv.float32) * 2).T, x @ (q[1:] * 2).T)
    assert planned.call_count == 1


@runs_on("simulator", "hardware")
def test_switches_associative_scans_and_pure_callbacks():
    def f(index, x):
        y = nv.switch(index, [nv.negative, nv.abs, lambda x: nv.pure_callback(np.flip, x, x)], x)
        return nv.associative_scan(nv.add, y)

    assert_as_on_cpu(f, np.array(2), np.arange(3, dtype=np.float32))


@pytest.mark.parametrize("name", reproduce.TASKS)
@runs_on("hardware")
def test_training_gives_the_releases_hash(name):
    with nv.stream(GPU):
        digest, _ = reproduce.train(reproduce.TASKS[name], reproduce.STEPS, compiled=True)
    assert digest == reproduce.RELEASE_HASHES[name]

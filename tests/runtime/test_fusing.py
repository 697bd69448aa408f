"""Uncompiled, an op runs in one program with the large pending ops that only it reads."""

import threading
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, noise
from promotion import COMPILES_AT_ONCE, NEVER, TRACES_AT_ONCE, hot_at

import nuvec as nv
from nuvec import autograd
from nuvec._backends import host_memory
from nuvec._runtime import evaluate, fusing, runners, unread

SIDE = 256


@pytest.fixture
def planned(monkeypatch):
    """The ops of each tape that could be fused. Arrays of SIDE by SIDE count as large."""
    tapes, record = [], fusing.record

    def recording(*args):
        found = record(*args)
        tapes.append([equation.name for equation in found.tape.equations])
        return found

    monkeypatch.setattr(fusing, "record", recording)
    monkeypatch.setattr(fusing, "MIN_FUSED_BYTES", SIDE * SIDE)
    with hot_at(NEVER):
        yield tapes


def integers(*shape):
    return np.random.default_rng(0).integers(-5, 6, shape).astype(np.int8)


def floats(*shape):
    return integers(*shape).astype(np.float32)


PRODUCTS = {
    "cast": (lambda xp, x, q: x @ q[0].astype(xp.float32).T, {"astype", "transpose"}),
    "dequantised": (lambda xp, x, q: x @ ((q[0].astype(xp.float32) - 2) * x[0, :, None]), {"subtract", "multiply"}),
    "gathered": (lambda xp, x, q: x[:, None] @ q[xp.asarray([2, 0])].astype(xp.float32), {"gather", "astype"}),
    "on the left": (lambda xp, x, q: abs(q[1]).astype(xp.float32) @ x.T, {"abs", "astype"}),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_matmul_takes_its_operands_in_at_the_first_call(case, planned):
    (product, names), x, q = PRODUCTS[case], floats(2, SIDE), integers(3, SIDE, SIDE)
    np.testing.assert_array_equal(product(nv, nv.array(x), nv.array(q)), product(np, x, q))
    assert len(planned) == 1 and names < set(planned[0]) and planned[0][-1] == "matmul"


@pytest.mark.parametrize("case", PRODUCTS)
def test_memoized_ops_are_fused_too(case, planned, monkeypatch):
    (product, _), x, q = PRODUCTS[case], floats(2, SIDE), integers(3, SIDE, SIDE)
    stored, settle = [], evaluate._settle
    monkeypatch.setattr(evaluate, "_settle", lambda node, *args: stored.append(node.type) or settle(node, *args))
    with hot_at(TRACES_AT_ONCE):
        np.testing.assert_array_equal(product(nv, nv.array(x), nv.array(q)), product(np, x, q))
    assert len(planned) == 1 and not any(kind.dtype == nv.float32 and kind.size >= SIDE**2 for kind in stored)


@pytest.mark.parametrize("dtype", [nv.float32, nv.bfloat16])
def test_a_fused_matmul_has_the_bits_of_a_stored_and_a_compiled_one(dtype, planned):
    x, w = noise(3, SIDE).astype(dtype).eval(), noise(SIDE, SIDE, seed=1).astype(dtype).eval()
    stored = x @ (w * 1.1 + 0.3).eval().T
    assert_same(x @ (w * 1.1 + 0.3).T, stored)
    assert "multiply" in planned[-1] and planned[-1][-1] == "matmul"
    assert_same(nv.compile(lambda: x @ (w * 1.1 + 0.3).T)(), stored)


def test_a_bad_index_is_reported_though_the_matmul_does_not_read_its_row(planned):
    rows = np.zeros(2 * SIDE, np.int64)
    rows[-1] = 99
    product = nv.ones((1, SIDE)) @ nv.array(floats(5, SIDE))[nv.array(rows)][:SIDE]
    with pytest.raises(IndexError, match="index 99"):
        product.eval()
    assert "gather" in planned[0]


def test_gather_mm_is_one_tape(planned):
    x, w = floats(2, 1, SIDE), floats(3, SIDE, SIDE)
    np.testing.assert_array_equal(nv.gather_mm(x, nv.array(w), rhs_indices=nv.array([2, 0])), x @ w[[2, 0]])
    assert [{"gather", "matmul"} <= set(names) for names in planned] == [True]


def test_a_value_that_anything_else_holds_is_stored(planned):
    x, q = nv.array(floats(2, SIDE)), nv.array(integers(SIDE, SIDE))
    held = q.astype(nv.float32)
    (x @ held).eval()
    assert held._node.value is not None

    def twice():
        shared = q.astype(nv.float32)
        return x @ shared, shared + 1

    first, second = twice()
    first.eval()
    assert not planned and second.tolist() == (integers(SIDE, SIDE) + 1).tolist()


def test_other_ops_are_fused_once_hot_and_keep_their_bits(planned, monkeypatch):
    x, y = noise(SIDE, SIDE).eval(), noise(SIDE, SIDE, seed=1).eval()
    monkeypatch.setattr(fusing, "MIN_FUSED_BYTES", SIDE * SIDE // 8)

    def both():
        found = nv.tanh(x * y.T + 0.3) - x[0], (x * y).sum(0), (x.astype(nv.bfloat16) / 3).max()
        nv.eval(found)
        return found

    lengths, program_for = [], runners.program_for
    stored = both()
    monkeypatch.setattr(
        runners, "program_for", lambda *args: lengths.append(len(args[0].equations)) or program_for(*args)
    )
    with hot_at(COMPILES_AT_ONCE):
        assert_same(both(), stored)
    assert max(lengths) >= 4


def test_failures_nans_and_profiles_name_the_right_op(planned):
    x, w = nv.array(floats(1, 1, SIDE)), nv.array(floats(3, SIDE, SIDE))
    failing = x @ nv.take(w, nv.array([3]), 0)
    for _ in range(2):
        with pytest.raises(IndexError, match=r"take.*test_fusing\.py"):
            failing.eval()
    with pytest.raises(nv.Error, match=r"sqrt.*first NaN"), nv.debug.nans():
        (x @ nv.sqrt(w)).eval()
    with nv.profile() as profile:
        product = x @ nv.exp(w)
        product.eval()
    assert planned[-1][0] == "exp" and all(name in str(profile) for name in ("exp", "matmul", "test_fusing.py"))


def test_transforms_and_variables_still_see_fused_ops(planned):
    weight, ones = nv.Param(floats(SIDE, SIDE)), np.ones((SIDE, SIDE), np.float32)
    penalty = ((weight * 2) @ weight).sum().eval()  # read before it meets a variable
    (penalty * autograd.tracked(1.0)).backward()
    expected = 2 * (ones @ floats(SIDE, SIDE).T + floats(SIDE, SIDE).T @ ones)
    np.testing.assert_array_equal(weight.grad, expected)
    assert planned[0][-1] == "matmul"

    def loss(w):
        total = ((w * 2) @ w).sum()
        total.eval()
        return total

    np.testing.assert_array_equal(nv.grad(loss)(nv.array(weight)), expected)


def test_what_transforms_and_params_leave_in_a_graph_is_fused_as_views(planned):
    x, w = floats(2, SIDE), floats(SIDE, SIDE)
    value, _ = nv.jvp(lambda w: nv.array(x) @ (nv.stop_gradient(w) * 3), [nv.Param(nv.array(w) + 1)], [w])
    np.testing.assert_array_equal(value, x @ ((w + 1) * 3))
    assert {"alias", "enter", "stop_gradient"} < set(planned[0])


def test_threads_may_evaluate_one_fusion_together(planned):
    x, q, found = floats(2, SIDE), integers(SIDE, SIDE), []
    products = [nv.array(x) @ (nv.array(q).astype(nv.float32) + 1).T for _ in range(50)]
    threads = [threading.Thread(target=lambda: found.extend(map(np.array, products))) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(found, [x @ (q + 1.0).T] * 150)


LAYERS = {
    "int8": (integers(512, 512), lambda x, q: x @ q.astype(nv.float32).T),
    "gathered": (floats(9, 512, 512), lambda x, w: (x @ w[nv.array([4])])[0]),
}


@pytest.mark.parametrize("case", LAYERS)
def test_evaluating_unread_results_early_undoes_no_fusion(case, monkeypatch):
    (weight, layer), tapes, record = LAYERS[case], [], fusing.record
    monkeypatch.setattr(fusing, "record", lambda *args: tapes.append(None) or record(*args))
    monkeypatch.setattr(unread, "MAX_QUEUED_BYTES", 1 << 19)
    monkeypatch.setattr(unread, "_sampling", iter(bool, None))
    x, weights = nv.ones((1, 512)), [nv.array(weight) for _ in range(6)]
    with hot_at(NEVER):
        results = [layer(x, w) for w in weights]
    assert tapes
    nv.eval(results)
    assert len(tapes) == 6


def test_a_chain_of_fusible_ops_keeps_few_of_its_inputs(monkeypatch):
    monkeypatch.setattr(unread, "MAX_QUEUED_BYTES", 1 << 19)
    monkeypatch.setattr(unread, "_sampling", iter(bool, None))
    monkeypatch.setattr(host_memory, "_pool", host_memory._Pool())
    total = nv.zeros(1 << 18)
    tracemalloc.start()
    try:
        with hot_at(NEVER):
            for _ in range(40):
                total = total + nv.array(np.ones(1 << 18, np.float32))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20 and np.all(np.asarray(total) == 40)

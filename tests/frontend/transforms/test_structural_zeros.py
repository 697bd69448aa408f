"""A computed zero times an infinite slope is NaN, but what a selection drops stays zero, through any op."""

import numpy as np
import pytest
from helpers import assert_same
from tools.fuzz_graphs import edited

import nuvec as nv
from nuvec import nn
from nuvec.autograd import Graph, trained

INF, NAN = np.inf, np.nan
W = np.array([[1.0, 2], [3, -4]], np.float32)


def by_variables(f):
    def gradient(x):
        x = trained(x)
        f(x).backward()
        return x.grad

    return gradient


def in_a_scan(f):
    return lambda x: nv.scan(lambda total, row: (total + f(row), None), 0.0, x[None])[0]


def in_a_branch(f):
    return lambda x: nv.cond(nv.array(True), f, lambda x: nv.zeros(()), x)


def gradients(f, x):
    """By all the ways that run without a compile of their own."""
    x = nv.array(np.array(x, np.float32))
    ways = [nv.grad(f), nv.jacfwd(f), by_variables(f), nv.grad(nv.checkpoint(f)), nv.jacfwd(nv.checkpoint(f))]
    return [*(way(x) for way in ways), nv.vmap(nv.grad(f))(x[None])[0], nv.grad(lambda x: nv.vmap(f)(x[None])[0])(x)]


@nv.custom_function
def straight_through(x):
    return nv.round(x)


straight_through.vjp(lambda x, cotangent, output: cotangent)

# The true derivative by the first element is finite and not zero, or infinite.
LOST = {
    "a squared root": (lambda x: (nv.sqrt(x) ** 2).sum(), [0]),
    "a cubed root": (lambda x: (nv.cbrt(x) ** 3).sum(), [0]),
    "the cosine of a root": (lambda x: nv.cos(x**0.5).sum(), [0]),
    "the root of a cube": (lambda x: nv.cbrt(x * x * x).sum(), [0]),
    "a naive softplus": (lambda x: nv.log(1 + nv.exp(x)).sum(), [100]),
    "exp of log": (lambda x: nv.exp(nv.log(x)).sum(), [0]),
    "a mixture with a zero weight": (lambda x: nv.logsumexp(nv.log(x)), [0, 1]),
    "the size of a root": (lambda x: (abs(nv.sqrt(x)) ** 2).sum(), [0]),
    "the norm of roots": (lambda x: nv.linalg.norm(nv.sqrt(x)), [0, 1]),
    "a product of roots": (lambda x: nv.prod(nv.sqrt(x[[0, 0]])), [0]),
    "a running product of roots": (lambda x: nv.cumprod(nv.cbrt(x[[0, 0, 0]]))[-1], [0]),
    "a scattered product": (lambda x: nv.sqrt(x).at[[0]].multiply(nv.sqrt(x)).sum(), [0]),
    "an array exponent": (lambda x: (nv.sqrt(x) ** nv.array(2.0)).sum(), [0]),
    "a matmul": (lambda x: nv.where(x[1] > 0, nv.sqrt(x) @ nv.sqrt(x), 0), [0, 1]),
    "the side that where picks": (lambda x: nv.where(x < 1, nv.cos(nv.sqrt(x)), 0).sum(), [0, 2]),
    "a negated zero": (lambda x: nv.where(x < 1, -(nv.sqrt(x) * -nv.sqrt(x)), 0).sum(), [0, 2]),
    "zeros that cancel": (lambda x: nv.where(x < 1, (y := nv.sqrt(x)) - nv.log1p(y), 0).sum(), [0, 2]),
    "a zero that underflows": (lambda x: (nv.sqrt(x) * 1e-30 * -1e-30)[0], [0, 1]),
    "one that underflows in float16": (lambda x: (nv.sqrt(x).astype(nv.float16).astype(nv.float32) * -1e-9)[0], [0, 1]),
    "a complex square": (lambda x: nv.real((nv.sqrt(x) * 1j) ** 2)[0], [0, 1]),
    "a maximum with NaN": (lambda x: nv.maximum(nv.sqrt(x), 0).sum(), [-1]),
    "the largest with NaN": (lambda x: x.max(), [NAN, 1]),
    "the running largest with NaN": (lambda x: nv.cummax(x).sum(), [NAN, 1]),
}
KEPT = {
    "where": (lambda x: nv.where(x > 0, -nv.log(x) * nv.sqrt(x), 0).sum(), [0, -1, 1], [0, 0, -1]),
    "where, then a root": (lambda x: nv.sqrt(nv.where(x > 0, x, 0)).sum(), [-1, 4], [0, 0.25]),
    "two wheres": (
        lambda x: (nv.where(x > 2, y := nv.sqrt(x), 0) + nv.where(x > 0, y, 0)).sum(),
        [0, 1, 4],
        [0, 0.5, 0.5],
    ),
    "missing targets": (lambda x: nv.where(nv.array([True, False]), (x - nv.array([1, NAN])) ** 2, 0).sum(), [3], [4]),
    "a padded row": (
        lambda x: nv.where(x != 0, x / nv.sqrt((x * x).sum(1, keepdims=True)), 0).sum(),
        [[0, 0], [0, 2]],
        0,
    ),
    "a dropped sum": (lambda x: nv.where(x[0] > 0, nv.log(x).sum(), x[1]), [0, 1], [0, 1]),
    "a dropped row of a matmul": (
        lambda x: nv.where(x[:, :1] > 0, nv.sqrt(x) @ W, 0).sum(),
        [[0, 0], [1, 4]],
        [[0, 0], [1.5, -0.25]],
    ),
    "a dropped column of a matmul": (lambda x: (W @ nv.sqrt(x))[:, 1].sum(), [[0, 1], [0, 4]], [[0, 2], [0, -0.5]]),
    "a dropped determinant": (lambda x: nv.where(x[0, 1] > 0, nv.linalg.det(nv.sqrt(x)), 0), [[1, 0], [0, 1]], 0),
    "a custom rule": (lambda x: nv.where(x > 0, straight_through(nv.sqrt(x)), 0).sum(), [0, 4], [0, 0.25]),
    "a floor": (lambda x: nv.maximum(nv.log(x), -100).sum(), [0, 2], [0, 0.5]),
    "a floor, then a root": (lambda x: nv.sqrt(nv.clip(x, 0, 9)).sum(), [-1, 4], [0, 0.25]),
    "a hinge": (lambda x: nn.relu(nv.sqrt(x) - 1).sum(), [0, 4], [0, 0.25]),
    "the largest": (lambda x: nv.sqrt(x).max(), [0, 4], [0, 0.25]),
    "the running largest": (lambda x: nv.cummax(nv.sqrt(x)).sum(), [4, 0], [0.5, 0]),
    "a pool": (lambda x: nn.MaxPool1d(2)(nv.sqrt(x).reshape(1, 3, 1)).sum(), [0, 4, 0], [0, 0.25, 0]),
    "a scattered maximum": (lambda x: nv.sqrt(x[:1]).at[[0, 0]].max(nv.sqrt(x[1:])).sum(), [0, 4, 0], [0, 0.25, 0]),
    "a slice": (lambda x: nv.sqrt(x)[1:].sum(), [0, 4], [0, 0.25]),
    "an index": (lambda x: nv.log(x)[[1, 1]].sum(), [0, 4], [0, 0.5]),
    "a view that is made twice": (
        lambda x: (y := nv.sqrt(x)).T[0, 1] + y.T[0, 1],
        [[0, 0], [4, 0]],
        [[0, 0], [0.5, 0]],
    ),
    "a sort": (lambda x: nv.sort(nv.sqrt(x))[-1], [4, 0], [0.25, 0]),
    "a running sum": (lambda x: nv.cumsum(nv.sqrt(x))[0], [4, 0], [0.25, 0]),
    "a running product": (lambda x: nv.cumprod(nv.sqrt(x))[0], [4, 0], [0.25, 0]),
    "a written window": (lambda x: nv.sqrt(x).at[:1].set(0).sum(), [0, 4], [0, 0.25]),
    "a written index": (lambda x: nv.sqrt(x).at[[0]].set(0).sum(), [0, 4], [0, 0.25]),
    "padding, then a root": (lambda x: nv.sqrt(nv.concat([nv.pad(x, 1), nv.zeros(1)])).sum(), [4], [0.25]),
    "half floats": (lambda x: nv.sqrt(x.astype(nv.float16)).astype(nv.float32)[1], [0, 4], [0, 0.25]),
    "bfloat16": (lambda x: (-nv.sqrt(x).astype(nv.bfloat16) * 2).astype(nv.float32)[1], [0, 4], [0, -0.5]),
    "complex numbers": (lambda x: nv.imag(nv.conj(nv.sqrt(x) * 1j))[1], [0, 4], [0, -0.25]),
    "a masked softmax": (lambda x: nv.softmax(nv.where(x > 0, nv.log(x), -INF))[1], [0, 1, 1], [0, 0.25, -0.25]),
    "a row of -inf": (lambda x: nv.logsumexp(nv.logsumexp(x, 1)), [[-INF, -INF], [0, 0]], [[0, 0], [0.5, 0.5]]),
    "the power 0": (lambda x: (nv.sqrt(x) ** nv.array(0.0)).sum(), [0], [0]),
    "the powers of 0": (lambda x: (0**x).sum(), [-1, 0, 2], [0, 0, 0]),
}


@pytest.mark.parametrize(("f", "at"), LOST.values(), ids=LOST)
def test_a_computed_zero_hides_no_infinity(f, at):
    for got in gradients(f, at):
        assert not np.isfinite(got[0].item())


@pytest.mark.parametrize(("f", "at", "want"), KEPT.values(), ids=KEPT)
def test_what_is_dropped_stays_zero(f, at, want):
    for got in gradients(f, at):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_compiling_changes_no_bit():
    cases = [(f, nv.array(np.array(at, np.float32))) for f, at, *_ in [*LOST.values(), *KEPT.values()][::9]]

    def all_gradients(points):
        return [nv.grad(f)(x) for (f, _), x in zip(cases, points, strict=True)]

    points = [x for _, x in cases]
    for got, want in zip(nv.compile(all_gradients)(points), all_gradients(points), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("mode", [nv.grad, nv.jacfwd])
@pytest.mark.parametrize("body", [in_a_scan, in_a_branch])
def test_zeros_keep_their_kind_into_and_out_of_a_body(body, mode):
    def f(x):
        dropped_inside = body(lambda y: nv.where(y > 0, y, 0).sum())(nv.sqrt(x[:2]))
        dropped_outside = nv.where(x[2] > 0, body(lambda y: nv.sqrt(y).sum())(x[2:3]), 0)
        return dropped_inside + dropped_outside, body(lambda y: (y * y).sum())(nv.sqrt(x[:1]))

    x = nv.array([0.0, 4, 0])
    assert mode(lambda x: f(x)[0])(x).tolist() == [0, 0.25, 0]
    assert nv.isnan(mode(lambda x: f(x)[1])(x)[0])


@pytest.mark.parametrize("mode", [nv.grad, nv.jacfwd])
def test_steps_that_nothing_uses_may_hold_nan(mode):
    def padded(rate):
        _, states = nv.scan(lambda h, x: (nv.tanh(h * rate + x), h), 1.0, nv.array([0, NAN, NAN]))
        return nv.where(nv.arange(3) < 2, states, 0).sum()

    np.testing.assert_allclose(mode(padded)(0.5), 1 - np.tanh(0.5) ** 2, rtol=1e-6)


@pytest.mark.parametrize("mode", [nv.jacfwd, nv.jacrev])
def test_one_infinite_slope_spoils_no_other_entry_of_a_jacobian(mode):
    assert_same(mode(lambda x: -nv.sqrt(x) + x)(nv.array([0.0, 4])), np.array([[-INF, 0], [0, 0.75]], np.float32))


@pytest.mark.parametrize("outer", [nv.jacfwd, nv.jacrev])
@pytest.mark.parametrize("inner", [nv.jacfwd, nv.jacrev])
def test_second_derivatives(outer, inner):
    entropy = outer(inner(lambda x: nv.where(x > 0, -x * nv.log(x), 0).sum()))
    np.testing.assert_allclose(entropy(nv.array([0.0, -1, 2])), np.diag([0, 0, -0.5]), rtol=1e-6)
    assert not nv.isfinite(outer(inner(lambda x: nv.cbrt(x) ** 6))(0.0))
    powers = outer(inner(lambda x: (x[0] ** nv.arange(3.0)).sum() + x[1] ** x[2]))(nv.array([0.0, 2, 0]))
    np.testing.assert_allclose(powers, [[2, 0, 0], [0, 0, 0.5], [0, 0.5, np.log(2) ** 2]], rtol=1e-6)


def test_a_given_negative_zero_is_an_ordinary_number():
    assert nv.isnan(nv.vjp(lambda x: nv.sqrt(x)[0], nv.zeros(2))[1](-0.0)[0]).tolist() == [True, False]
    assert nv.isnan(nv.jvp(nv.sqrt, (0.0,), (-0.0,))[1])


def test_a_normalised_network_spends_no_kernel_on_finding_zeros():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())
    assert "bitcast" not in str(nv.compile(nv.grad(lambda m, x: m(x).sum())).explain(model, nv.ones((2, 4))))


def test_a_saved_gradient_keeps_its_zeros(tmp_path):
    x = nv.array([0.0, 4])
    Graph.trace(nv.grad(lambda x: nv.where(x > 0, nv.sqrt(x) * x, 0).sum()), x).save(path := tmp_path / "slope.nvgraph")
    assert Graph.load(path)(x).tolist() == [0, 3]


@pytest.mark.parametrize("dtype", [nv.float32, nv.complex64])
def test_the_product_of_older_files_still_takes_zero_times_anything_for_zero(tmp_path, dtype):
    def rename(header):
        (product,) = (op for op in header["body"]["nodes"] if op["op"] == "multiply")
        product["op"] = "scale"

    a, b = nv.array([0, NAN, 2], dtype), nv.array([INF, 0, 3], dtype)
    Graph.trace(nv.multiply, a, b).save(path := tmp_path / "old.nvgraph")
    path.write_bytes(edited(path.read_bytes(), rename))
    assert Graph.load(path)(a, b).tolist() == [0, 0, 6]

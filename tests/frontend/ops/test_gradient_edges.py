"""Derivatives where a formula divides by zero, ties, or overflows. Both modes must give the stated value."""

import numpy as np
import pytest
from ways import both_ways

import nuvec as nv

INF = np.inf
FIRST = {
    "a dropped infinity": (lambda x: nv.where(x > 0, x * nv.log(x), 0).sum(), [0, 1], [0, 1]),
    "a dropped division": (lambda x: nv.where(x == 0, 1, nv.sin(x) / x), 0, 0),
    "a dropped overflow": (lambda x: nv.where(x > 20, x, nv.log1p(nv.exp(x))), 1000, 1),
    "the power 0": (lambda x: x**0 + x ** nv.array(0.0), 0, 0),
    "a negative base": (lambda x: x**5, -2, 80),
    "tied minima on two axes": (nv.min, [[1, 1], [1, 2]], [[1 / 3, 1 / 3], [1 / 3, 0]]),
    "ties on axes apart": (
        lambda x: x.max((0, 2)).sum(),
        [[[1, 1]] * 2, [[1, 0]] * 2],
        [[[1 / 3] * 2] * 2, [[1 / 3, 0]] * 2],
    ),
    "a tied pair": (lambda x: nv.maximum(x[0], x[1]), [2, 2], [0.5, 0.5]),
    "a tied scatter": (lambda x: x[:1].at[[0, 0]].max(x[1:]).sum(), [3, 3, 1], [0.5, 0.5, 0]),
    "a product with two zeros": (nv.prod, [0, 3, 0], [0, 0, 0]),
    "a scattered zero": (lambda x: x[:1].at[[0, 0]].multiply(x[1:]).sum(), [4, 0, 5], [0, 20, 0]),
    "an overwritten value": (lambda x: nv.zeros(1).at[[0, 0]].set(x).sum(), [1, 2], [0, 1]),
    "softmax": (lambda x: nv.softmax(x)[0], [0, -INF, 0], [0.25, 0, -0.25]),
    "log_softmax": (lambda x: nv.log_softmax(x)[0], [0, -INF, 0], [0.5, 0, -0.5]),
    "logaddexp": (lambda x: nv.logaddexp(x[0], x[1]), [1, -INF], [1, 0]),
    "logaddexp of equals": (lambda x: nv.logaddexp(x[0], x[1]), [1, 1], [0.5, 0.5]),
    "a saturated sigmoid": (lambda x: nv.sigmoid(x).sum(), [-1000, 1000], [0, 0]),
    "abs at 0": (nv.abs, 0, 0),
    "a norm at 0": (nv.linalg.norm, [0, 0], [0, 0]),
    "a 3-norm at 0": (lambda x: nv.linalg.norm(x, 3), [0, 0], [0, 0]),
    "the norm of a zero row": (lambda x: nv.linalg.norm(x, axis=1).sum(), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "std of equals": (nv.std, [2, 2], [0, 0]),
    "log2 at a power": (lambda x: nv.log2(x.astype(nv.float64)).astype(nv.float32), 8, 1 / (8 * np.log(2))),
    "a trip through integers": (lambda x: x.astype(nv.int32) * x, 2.5, 2),
}
SECOND = {
    "the same with an array exponent": (lambda w: (w - 3) ** nv.array(2.0), 3, 2),
    "least squares": (lambda w: nv.sum(nv.square(nv.array([[1, 2], [0, 1]]) @ w - [3, 1])), [1, 1], [[2, 4], [4, 10]]),
    "a product with two zeros": (nv.prod, [0, 3, 0], [[0, 0, 3], [0, 0, 0], [3, 0, 0]]),
    "two scattered zeros": (
        lambda x: x[1:2].at[[0, 0]].multiply(x[::2]).sum(),
        [0, 3, 0],
        [[0, 0, 3], [0, 0, 0], [3, 0, 0]],
    ),
    "a dropped NaN": (lambda x: nv.where(x >= 0, x * x, nv.sqrt(-x)), 4, 2),
    "softplus at 0": (lambda x: nv.logaddexp(x, 0), 0, 0.25),
}


@both_ways
@pytest.mark.parametrize(("f", "at", "want"), FIRST.values(), ids=FIRST)
def test_first_derivatives(way, f, at, want):
    for got in way(lambda x: (nv.grad(f)(x), nv.jacfwd(f)(x)))(np.array(at, np.float32)):
        assert got.dtype is nv.float32
        np.testing.assert_allclose(got, want, rtol=1e-6)


@both_ways
@pytest.mark.parametrize(("f", "at", "want"), SECOND.values(), ids=SECOND)
def test_second_derivatives(way, f, at, want):
    for got in way(lambda x: (nv.hessian(f)(x), nv.jacrev(nv.grad(f))(x)))(np.array(at, np.float32)):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_derivative_that_is_not_finite_is_not_hidden():
    assert nv.grad(nv.sqrt)(0.0).item() == INF
    assert np.isnan(nv.grad(nv.sqrt)(-1.0).item())

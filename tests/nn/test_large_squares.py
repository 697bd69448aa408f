"""Norms, clipping and update rules where squares leave their dtype's range: right, or not finite."""

import math

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn, optim

X = np.array([[3.0, -4.0, 1.0, 2.0], [-1.0, 0.5, 2.0, -3.0], [0.25, 1.0, -2.0, 4.0]])


def assert_right_or_not_finite(got, want, *, must_be_right):
    got, want = np.asarray(got, np.float64), np.asarray(want)
    known = np.ones(got.shape, bool) if must_be_right else np.isfinite(got)
    np.testing.assert_allclose(got[known], want[known], rtol=1e-4, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [
        (nv.float32, 1e19, 1.0),
        (nv.float32, 8e37, 1e-10),
        (nv.float32, 1e-30, 1e-30),
        (nv.float32, 1e-8, 1e-7),
        (nv.float64, 1e200, 1.0),
        (nv.float64, 1e-200, 1e-200),
        (nv.float32, 0.0, 0.0),
        (nv.float32, 1.0, math.inf),
    ],
)
def test_clipping_is_right(dtype, size, limit):
    grads = [nv.array([3 * size, 0], dtype), nv.array([-4 * size], dtype)]
    clipped, norm = optim.clip_grad_norm(grads, limit)
    np.testing.assert_allclose(np.concatenate(clipped), np.array([0.6, 0, -0.8]) * min(5 * size, limit), rtol=2e-6)
    assert norm.dtype == dtype and norm.item() == pytest.approx(5 * size if size != 8e37 else math.inf, 1e-6, 0)


def test_clipping_does_not_hide_an_overflow():
    assert nv.isnan(optim.clip_grad_norm(nv.array([np.inf, 1.0]), 1.0)[0]).all()


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (lambda eps: nn.RMSNorm(4, eps), None),
        (lambda eps: nn.LayerNorm(4, eps), 2),
        (lambda eps: nn.GroupNorm(1, 4, eps), (1, 2)),
        (lambda eps: nn.InstanceNorm(4, eps), 1),
        (lambda eps: nn.BatchNorm(4, eps), (0, 1)),
    ],
)
def test_norm_layers_and_their_gradients(make, axes):
    def exact(x):
        centred = x if axes is None else x - x.mean(axes, keepdims=True)
        return centred / np.sqrt((centred**2).mean(axes or 2, keepdims=True))

    x, weights = X[None], np.cos(X)[None]
    units = np.eye(X.size).reshape(-1, *x.shape)
    slope = np.reshape([(exact(x + 1e-30j * unit) * weights).sum().imag * 1e30 for unit in units], x.shape)
    for size, eps in ((1e17, 1e-5), (1e19, 1e-5), (1e30, 1e-5), (1e-17, 0.0), (3e-23, 0.0), (1e-30, 0.0)):
        result, pullback = nv.vjp(make(eps), nv.array(x * size, nv.float32))
        must_be_right = 1e-18 < size < 1e18
        assert_right_or_not_finite(result, exact(x), must_be_right=must_be_right)
        assert_right_or_not_finite(pullback(weights)[0], slope / size, must_be_right=must_be_right)


@pytest.mark.parametrize(
    "kind", [optim.Adam, optim.Adamax, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adafactor, optim.Muon]
)
def test_update_rules(kind):
    for size in (1e17, 4e18, 3e19, 1e30):
        params, opt = [nv.array(x, dtype) for dtype in (nv.float32, nv.float64) for x in (X, X[0])], kind(0.1)
        for _ in range(2):
            opt.update(params, [X * size, X[0] * size] * 2)
        must_be_right = size < 1e18 or kind in (optim.Adamax, optim.Muon) or (kind is optim.Adam and size < 1e20)
        for narrow, wide in zip(params[:2], params[2:], strict=True):
            assert_right_or_not_finite(narrow, wide, must_be_right=must_be_right)


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, optim.Adagrad])
@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_update_rules_on_tiny_gradients(kind, eps):
    narrow, wide = nv.zeros(4), nv.zeros(4, nv.float64)
    kind(0.1, eps=eps).update([narrow, wide], [X[0] * 1e-25] * 2)
    assert_right_or_not_finite(narrow, wide, must_be_right=eps == 1e-8)

"""Each loss against PyTorch's or MLX's: values in every reduction, gradients, and ten steps of descent."""

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn

torch = pytest.importorskip("torch")

F = torch.nn.functional
X, Y, Z = np.random.default_rng(0).standard_normal((3, 6, 5), np.float32)
LABELS, SIGNS, CHANCES = np.array([0, 4, 2, 2, 1, 3]), np.sign(Z), np.exp(Y) / np.exp(Y).sum(1, keepdims=True)

LIKE_MLX = [
    ("cross_entropy", (X, LABELS), {}),
    ("cross_entropy", (X, CHANCES), {"label_smoothing": 0.1}),
    ("cross_entropy", (X.T, LABELS, np.abs(Y[:, 0])), {"axis": 0}),
    ("binary_cross_entropy", (X, CHANCES, np.abs(Z)), {}),
    ("binary_cross_entropy", (0.3 + 0.4 * CHANCES, (Z > 0) * np.float32(1)), {"with_logits": False}),
    ("nll_loss", (X.T, LABELS), {"axis": 0}),
    ("gaussian_nll_loss", (X, Y, np.exp(Z)), {"full": True}),
    ("kl_div_loss", (X, np.log(CHANCES)), {}),
    *((name, (X, Y), {}) for name in ("l1_loss", "mse_loss", "smooth_l1_loss", "huber_loss", "log_cosh_loss")),
    ("smooth_l1_loss", (X, Y), {"beta": 0.4}),
    ("huber_loss", (X, Y), {"delta": 0.4}),
    ("hinge_loss", (X, SIGNS), {}),
    ("margin_ranking_loss", (X, Y, SIGNS), {"margin": 0.2}),
    ("triplet_loss", (X, Y, Z), {"axis": 0, "p": 3}),
    ("cosine_similarity_loss", (X, Y), {}),
]
LIKE_TORCH = [
    ("cross_entropy", F.cross_entropy, (X, LABELS), {"ignore_index": 2, "label_smoothing": 0.1}),
    ("cross_entropy", F.cross_entropy, (X, CHANCES), {}),
    ("binary_cross_entropy", F.binary_cross_entropy_with_logits, (X, CHANCES), {}),
    ("nll_loss", F.nll_loss, (X, LABELS), {"ignore_index": 2}),
    ("gaussian_nll_loss", F.gaussian_nll_loss, (X, Y, np.exp(Z[:, :1])), {}),
    ("l1_loss", F.l1_loss, (X, Y), {}),
    ("mse_loss", F.mse_loss, (X, Y), {}),
    ("smooth_l1_loss", F.smooth_l1_loss, (X, Y), {"beta": 0.0}),
    ("huber_loss", F.huber_loss, (X, Y), {}),
    ("margin_ranking_loss", F.margin_ranking_loss, (X, Y, SIGNS), {}),
    ("triplet_loss", F.triplet_margin_loss, (X, Y, Z), {}),
]


def assert_descend_alike(name, arrays, options, peer):
    """`peer(x, reduction)` gives the loss and the gradient of its sum."""
    loss, own, theirs = getattr(nn.losses, name), nv.array(arrays[0]), arrays[0]
    for reduction in ("none", "sum"):
        got = loss(*arrays, reduction=reduction, **options)
        np.testing.assert_allclose(got, peer(theirs, reduction)[0], rtol=1e-5, atol=1e-5, strict=True)
    both = nv.compile(nv.value_and_grad(lambda x: loss(x, *arrays[1:], **options)))
    for _ in range(11):
        (value, grad), (want, want_grad) = both(own), peer(theirs, "mean")
        np.testing.assert_allclose(value, want, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(grad, want_grad, rtol=1e-4, atol=1e-6)
        own, theirs = own - 0.2 * grad, theirs - 0.2 * want_grad


@pytest.mark.parametrize(("name", "arrays", "options"), LIKE_MLX, ids=[row[0] for row in LIKE_MLX])
def test_a_loss_agrees_with_mlx(name, arrays, options):
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")

    def peer(x, reduction):
        def loss(x):
            return getattr(mlx_nn.losses, name)(x, *map(mx.array, arrays[1:]), reduction=reduction, **options)

        return np.array(loss(mx.array(x))), np.array(mx.grad(lambda x: loss(x).sum())(mx.array(x)))

    assert_descend_alike(name, arrays, options, peer)


@pytest.mark.parametrize(("name", "function", "arrays", "options"), LIKE_TORCH, ids=[row[0] for row in LIKE_TORCH])
def test_a_loss_agrees_with_torch(name, function, arrays, options):
    def peer(x, reduction):
        given = torch.tensor(x, requires_grad=True)
        loss = function(given, *map(torch.tensor, arrays[1:]), reduction=reduction, **options)
        loss.sum().backward()
        return loss.detach().numpy(), given.grad.numpy()

    assert_descend_alike(name, arrays, options, peer)


def test_every_loss_has_a_row():
    assert {row[0] for row in LIKE_MLX} == set(nn.losses.__all__) - {"ctc_loss"}  # MLX lacks it

"""Layers and losses against NumPy in float64. tests/peers has their gradients and training against other frameworks."""

import copy
import functools

import numpy as np
import pytest
from helpers import assert_same, close
from scipy.special import expit, log_softmax

import nuvec as nv
from nuvec import nn
from nuvec.nn import losses

X, Y = np.random.default_rng(0).standard_normal((2, 2, 3, 4)) * 2


def weights(layer):
    return map(np.asarray, layer.parameters().values())


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("layer", "want"),
    [
        (nn.ReLU2(), np.maximum(X, 0) ** 2),
        (nn.LeakyReLU(0.2), np.maximum(X, 0.2 * X)),
        (nn.PReLU(4), np.maximum(X, 0.25 * X)),
        (nn.CELU(2), np.where(X > 0, X, 2 * np.expm1(X / 2))),
        (nn.HardTanh(0, 2), X.clip(0, 2)),
        (nn.Hardswish(), X * (X + 3).clip(0, 6) / 6),
        (nn.Softshrink(), X - X.clip(-0.5, 0.5)),
        (nn.Step(1), 1.0 * (X >= 1)),
        (nn.GLU(), X[..., :2] * expit(X[..., 2:])),
        (nn.Softmin(), np.exp(log_softmax(-X, -1))),
        (nn.RMSNorm(4, 0.1), X / np.sqrt((X**2).mean(-1, keepdims=True) + 0.1)),
        (nn.InstanceNorm(4), standardized(X, 1)),
        (nn.GroupNorm(2, 4), standardized(X.reshape(2, 3, 2, 2), (1, 3)).reshape(X.shape)),
        (nn.GroupNorm(2, 4, pytorch_compatible=False), standardized(X.reshape(2, 6, 2), 1).reshape(X.shape)),
        (nn.ALiBi(), X - np.array([2**-4, 2**-8])[:, None, None] * abs(np.arange(3)[:, None] - np.arange(4))),
        (
            nn.SinusoidalPositionalEncoding(4, 0.5, scale=1),
            np.stack([np.sin(X), np.sin(X / 2), np.cos(X), np.cos(X / 2)], -1),
        ),
    ],
    ids=lambda item: type(item).__name__,
)
def test_values(layer, want):
    close(layer(X), want, strict=True)


def test_bilinear():
    layer = nn.Bilinear(4, 2, 3, dtype=nv.float64)
    weight, bias = weights(layer)
    close(layer(X, Y[..., :2]), np.einsum("...i,oji,...j->...o", X, weight, Y[..., :2]) + bias, strict=True)


def test_dropout_of_whole_channels():
    kept = np.asarray(nn.Dropout2d(0.5)(nv.ones((8, 2, 3, 8))))
    assert set(kept.flat) == {0, 2} and (kept == kept[:, :1, :1]).all() and (kept != kept[:1]).any()


def test_a_transformer_decodes_with_a_cache_as_it_does_at_once():
    model, x = nn.TransformerEncoder(1, 4, 2), nv.array(X, nv.float32)
    whole, cache = nv.compile(model)(x, "causal"), model.make_cache(2, 3)
    step = nv.compile_mut(lambda cache, x: model(x, "causal", cache))
    close(nv.concat([step(cache, x[:, i : i + 1]) for i in range(3)], axis=1), np.asarray(whole), 1e-5, strict=True)


@pytest.mark.parametrize("dtype", [nv.float16, nv.bfloat16])
def test_half_floats_are_computed_with_in_float32(dtype):
    x = nv.array(300 * X, dtype)  # its squares overflow float16
    wide, labels = x.astype(nv.float32), np.zeros((2, 3), int)
    for layer in (nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm(4), nn.Softmax(), nn.GELU()):
        assert_same(copy.deepcopy(layer).set_dtype(dtype)(x), layer(wide).astype(dtype))
    assert_same(losses.cross_entropy(x, labels), losses.cross_entropy(wide, labels))
    shifted = nv.fast.layer_norm(x, None, wide[0, 0], 1e-5)
    assert_same(shifted, nv.fast.layer_norm(wide, None, wide[0, 0], 1e-5).astype(dtype))
    assert_same(losses.mse_loss(x, -x), losses.mse_loss(wide, -wide))


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.float64])
def test_layers_keep_their_dtype(dtype):
    sizes = {nn.Linear: (4, 4), nn.RNN: (4, 4), nn.GRU: (4, 4), nn.LSTM: (4, 4), nn.TransformerEncoder: (1, 4, 2)}
    for kind, args in (sizes | {nn.PReLU: (), nn.InstanceNorm: (4, 0.1, True)}).items():
        layer = kind(*args, dtype=dtype)
        result = nv.eval_shape(layer, nv.zeros(X.shape, dtype))
        assert {leaf.dtype for leaf in nv.tree.leaves((layer, result))} == {dtype}


ERROR, SIGNS = np.abs(X - Y), np.sign(Y)


@pytest.mark.parametrize(
    ("loss", "args", "each"),
    [
        (losses.nll_loss, (X, np.full((2, 3), 2)), -X[..., 2]),
        (losses.huber_loss, (X, Y, 2), np.where(ERROR < 2, ERROR**2 / 2, 2 * ERROR - 2)),
        (losses.smooth_l1_loss, (X, Y, 2), np.where(ERROR < 2, ERROR**2 / 4, ERROR - 1)),
        (losses.log_cosh_loss, (X, Y), np.log(np.cosh(ERROR))),
        (losses.gaussian_nll_loss, (X, Y, 2.0), np.log(2) / 2 + ERROR**2 / 4),
        (losses.kl_div_loss, (X, np.where(Y > 0, Y, -np.inf)), ((Y > 0) * np.exp(Y) * (Y - X)).sum(-1)),
        (losses.hinge_loss, (X, SIGNS), np.maximum(1 - X * SIGNS, 0)),
        (losses.margin_ranking_loss, (X, Y, SIGNS, 1), np.maximum(1 - SIGNS * (X - Y), 0)),
        (losses.triplet_loss, (X, Y, X, -1, 2, 1, 0), np.linalg.norm(X - Y, axis=-1) + 1),
        (losses.cosine_similarity_loss, (X, Y), (X * Y).sum(1) / np.sqrt((X * X).sum(1) * (Y * Y).sum(1))),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_losses(loss, args, each):
    close(loss(*args), each.mean(), strict=True)
    close(loss(*args, reduction="none"), each, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GroupNorm(3, 4), "GroupNorm: dims, 4, must be a multiple"),
        (lambda: nn.GroupNorm(2, 4)(X[0, 0]), "needs a batch axis"),
        (lambda: nn.InstanceNorm(4)(X[0]), "InstanceNorm: the input needs axes"),
        (lambda: nn.Dropout3d()(X), "Dropout3d: the input needs 4 or 5 axes"),
        (lambda: nn.GLU(1)(X), "glu: axis 1 must have an even size"),
        (lambda: nn.PReLU(3)(X), "PReLU: .* size 3"),
        (lambda: nn.Bilinear(4, 2, 3)(X, Y), "Bilinear: .* size 2"),
        (lambda: nn.LSTM(3, 2)(X), r"LSTM: .* size 3, but its shape is \(2, 3, 4\)"),
        (lambda: nn.GRU(4, 2)(X[0, 0]), "GRU: the input must be"),
        (lambda: nn.RNN(4, 2)(X, np.ones(3)), r"RNN: shape \(3,\) does not broadcast to \(2, 2\)"),
        (lambda: nn.RNN(4, 2, nonlinearity="relu"), "must be a function"),
        (lambda: nn.SinusoidalPositionalEncoding(3), "even dims"),
        (lambda: nn.TransformerEncoder(2, 4, 2)(X, cache=[]), "cache must be a list of 2"),
        (lambda: nv.grad(losses.nll_loss)(X[0], nv.array([0, -1, 0])).eval(), "nll_loss: label -1 is outside"),
        (lambda: losses.nll_loss(X, Y), "needs integer labels"),
        (lambda: losses.huber_loss(X, Y, 0), "delta must be above 0"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


@pytest.mark.parametrize("make", [nn.BatchNorm, functools.partial(nn.GroupNorm, 2), nn.InstanceNorm])
def test_norms_with_a_constant_centre_have_second_derivatives(make):
    x = nv.array(np.random.default_rng(0).normal(3, 1, (2, 3, 4)))
    nv.testing.check_gradients(lambda x: make(4, affine=True, dtype=nv.float64)(x), x, order=2)

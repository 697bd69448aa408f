"""Attention and rotary positions against PyTorch and MLX: values, gradients and ten update steps."""

import numpy as np
import pytest
from helpers import noise

import nuvec as nv
from nuvec import nn, optim


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tokens", [9, 300])
@pytest.mark.parametrize("kind", ["causal", "bool", "additive"])
def test_the_function_agrees_with_pytorch(tokens, kind):
    torch = pytest.importorskip("torch")
    ours = [noise(2, heads, tokens, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))] + [noise(tokens, tokens)]
    theirs = [torch.tensor(np.array(x), requires_grad=True) for x in ours]

    def attend(q, k, v, bias):
        return nn.scaled_dot_product_attention(q, k, v, mask={"bool": bias > 0, "additive": bias}.get(kind, kind))

    mask = {"bool": theirs[3] > 0, "additive": theirs[3]}.get(kind)
    want = torch.nn.functional.scaled_dot_product_attention(*theirs[:3], mask, is_causal=mask is None, enable_gqa=True)
    got, pull_back = nv.vjp(attend, *ours)
    assert_close(got, want.detach())
    want.backward(want.detach())
    for gradient, peer in zip(pull_back(got), theirs, strict=True):
        assert_close(gradient, 0 if peer.grad is None else peer.grad)


def test_the_layer_trains_as_in_mlx():
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    from mlx.optimizers import SGD
    from mlx.utils import tree_flatten

    sizes = 16, 4, 5, 6, 7, 8, 9, True
    ours, theirs, opt = nn.MultiHeadAttention(*sizes), mlx_nn.MultiHeadAttention(*sizes), optim.SGD(0.5)
    theirs.load_weights([(path, mx.array(np.array(x))) for path, x in ours.parameters().items()])
    inputs = [noise(2, 3, 5), noise(2, 4, 6), noise(2, 4, 7), noise(3, 4)]
    peer_inputs = [mx.array(np.array(x)) for x in inputs]
    for _ in range(10):
        loss, grads = nv.value_and_grad(lambda layer: ((layer(*inputs) - 1) ** 2).mean())(ours)
        peer_loss, peer_grads = mlx_nn.value_and_grad(theirs, lambda: ((theirs(*peer_inputs) - 1) ** 2).mean())()
        assert_close(loss, peer_loss)
        for path, gradient in tree_flatten(peer_grads):
            assert_close(grads.parameters()[path], gradient)
        opt.update(ours, grads)
        SGD(0.5).update(theirs, peer_grads)
    assert_close(ours(*inputs), theirs(*peer_inputs))


@pytest.mark.parametrize("traditional", [False, True])
def test_rope_agrees_with_mlx(traditional):
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    ours, theirs = (library.RoPE(6, traditional, 500, 0.5) for library in (nn, mlx_nn))
    x, peer_x = noise(2, 3, 5, 8), mx.array(np.array(noise(2, 3, 5, 8)))
    assert_close(ours(x, offset=7), theirs(peer_x, offset=7))
    assert_close(nv.grad(lambda x: (ours(x) ** 3).sum())(x), mx.grad(lambda x: (theirs(x) ** 3).sum())(peer_x))

"""PyTorch's tensors and generator, as state that a compiled function captures."""

import pytest

import nuvec as nv

torch = pytest.importorskip("torch")


def test_a_captured_tensor_is_followed():
    scale = torch.ones(2)
    f = nv.compile(lambda x: x * scale.numpy())
    for _ in range(4):
        scale.mul_(2)
        assert f(nv.ones(2)).tolist() == scale.tolist()


def test_a_draw_is_refused():
    with pytest.raises(nv.Error, match="draws from 'torch'"):
        nv.compile(lambda x: x * torch.rand(2).numpy())(nv.ones(2))
    assert nv.compile(lambda x: x * torch.ones(2).numpy())(nv.ones(2)).tolist() == [1, 1]

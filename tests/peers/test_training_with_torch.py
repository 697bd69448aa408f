"""PyTorch's and Hugging Face's batches in compiled calls, and PyTorch's average of weights."""

import numpy as np
import pytest
from helpers import close

import nuvec as nv
from nuvec import nn, optim

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("wrap", [iter, nv.data.Prefetch])
def test_a_data_loader_feeds_a_compiled_call(wrap):
    x, y = torch.arange(24.0).reshape(4, 6).T.bfloat16(), torch.arange(6)
    f = nv.compile(lambda batch: batch[0].astype(nv.float32).sum(1) + batch[1])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 2)
    assert nv.concat([f(batch) for batch in wrap(loader)]).tolist() == (x.float().sum(1) + y).tolist()
    assert f(next(iter(nv.data.Batches([x, y], 2)))).tolist() == [36, 41] and f.cache_info().misses == 1


def test_a_result_does_not_change_with_the_tensor():
    f, x = nv.compile(lambda x: x), torch.zeros(1 << 16)
    results = [f(x) for _ in range(4)]
    x += 1
    assert not any(result.any() for result in results)
    with pytest.raises(nv.Error, match="detach"):
        f(x.requires_grad_())


def test_a_tokenizers_batch():
    batch = pytest.importorskip("transformers").BatchEncoding({"ids": [[1, 2]], "mask": [[1, 0]]}, tensor_type="pt")
    f = nv.compile(lambda batch: batch.ids + nv.multiply(*batch.values()))
    assert [f(batch).tolist() for _ in range(3)] == [[[2, 2]]] * 3 and f.cache_info().misses == 1
    assert nv.compile(lambda ids, mask: ids * mask)(**batch).tolist() == [[1, 0]]


def test_ema():
    averaging, peer, model = torch.optim.swa_utils, torch.nn.BatchNorm1d(3), nn.BatchNorm(3)
    theirs, ema = averaging.AveragedModel(peer, multi_avg_fn=averaging.get_ema_multi_avg_fn(0.9)), optim.EMA(model, 0.9)
    for values in np.random.default_rng(0).random((4, 4, 3), np.float32):
        arrays = dict(zip(nv.tree.paths(model), values, strict=True))
        peer.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()}, strict=False)
        theirs.update_parameters(peer), ema.update(model.update(arrays))
    for name, leaf in nv.tree.flatten(ema.model):
        close(leaf, theirs.module.state_dict()[name].numpy(), 1e-6)

"""PyTorch and MLX read our files, and we read theirs."""

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv

DTYPES = ["bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "complex64"]
VALUES = [[0, 1, 2], [3, 64, 5]]
OURS = {name: nv.array(VALUES).astype(name) for name in DTYPES}


def test_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    file, theirs = tmp_path / "x.safetensors", {name: torch.tensor(VALUES).to(getattr(torch, name)) for name in DTYPES}
    nv.save(file, OURS | {"epoch": 3})
    torch.testing.assert_close(load_file(file), theirs, rtol=0, atol=0)
    save_file(theirs, file)
    assert_same(nv.load(file, like=nv.tree.map(nv.zeros_like, OURS)), OURS)
    assert {name: x.dtype.name for name, x in nv.load(file).items()} == {name: name for name in DTYPES}


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "npy"])
def test_mlx(tmp_path, suffix):
    mx = pytest.importorskip("mlx.core")
    file = str(tmp_path / f"x.{suffix}")
    for name, ours in OURS.items():
        theirs = mx.array(VALUES).astype(getattr(mx, name.replace("bool", "bool_")))
        nv.save(file, ours if suffix == "npy" else {"w": ours})
        read = mx.load(file) if suffix == "npy" else mx.load(file)["w"]
        assert read.dtype == theirs.dtype and mx.array_equal(read, theirs)
        if suffix == "npy":
            mx.save(file, theirs)
        else:
            mx.savez(file, w=theirs) if suffix == "npz" else mx.save_safetensors(file, {"w": theirs})
        assert_same(nv.load(file) if suffix == "npy" else nv.load(file)["w"], ours)


def test_sharded_bfloat16_checkpoints_pass_to_and_from_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2Model(config).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="4KB")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 2
    weights = nv.load(tmp_path / "theirs")
    assert weights.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert weights[name].dtype == nv.bfloat16
        np.testing.assert_array_equal(weights[name].astype(nv.float32), tensor.float())
    config.save_pretrained(tmp_path / "ours")
    for _ in range(2):  # the second time, the shards have other names
        nv.save(tmp_path / "ours" / "model.safetensors.index.json", weights, max_shard_size=4000)
        again = transformers.GPT2Model.from_pretrained(tmp_path / "ours", dtype=torch.bfloat16)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)

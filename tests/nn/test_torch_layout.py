"""PyTorch's names and layouts, by its documented formulas. tests/peers checks every layer against PyTorch itself."""

import sys

import numpy as np
import pytest
from helpers import assert_same
from safetensors.numpy import save_file

import nuvec as nv
from nuvec import nn
from nuvec._core.base.lazy import imported


def weights(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def loaded(model, saved):
    return {path: np.asarray(x) for path, x in nv.tree.flatten(model.load_weights(saved, layout="torch"))}


def test_a_classifier_of_flattened_images(tmp_path):
    saved = weights({"0.weight": (2, 3, 3, 3), "0.bias": 2, "3.weight": (5, 8), "3.bias": 5})
    save_file(saved, file := tmp_path / "model.safetensors", {"format": "pt"})
    model, x = nn.Sequential(nn.Conv2d(3, 2, 3), nn.relu, nn.Flatten(), nn.Linear(8, 5)), weights({0: (3, 4, 4)})[0]
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    features = np.einsum("ihwab,oiab->ohw", windows, saved["0.weight"]) + saved["0.bias"][:, None, None]
    want = saved["3.weight"] @ np.maximum(features, 0).ravel() + saved["3.bias"]
    np.testing.assert_allclose(model.load_weights(file, layout="torch")(np.moveaxis(x, 0, -1)[None])[0], want, 1e-4)
    model[1] = lambda x: x
    with pytest.raises(nv.Error, match=r"'layers\.3\.weight' follows an nn\.Flatten.*moveaxis"):
        model.load_weights(file, layout="torch")


def test_grouped_transposed_filters():
    saved = weights({"weight": (4, 3, 2)})
    found = loaded(nn.ConvTranspose1d(4, 6, 2, bias=False, groups=2), saved)["weight"]
    for (source, output, tap), value in np.ndenumerate(saved["weight"]):
        assert found[source // 2 * 3 + output, tap, source % 2] == value


def test_packed_attention_and_recurrent_biases():
    saved = weights({"in_proj_weight": (6, 2), "out_proj.weight": (2, 2)})
    found = loaded(nn.MultiHeadAttention(2, 1), saved)
    packed = np.concatenate([found[f"{name}_proj.weight"] for name in ("query", "key", "value")])
    np.testing.assert_array_equal(packed, saved["in_proj_weight"])
    shapes = {"weight_ih": (3, 1), "weight_hh": (3, 1), "bias_ih": 3, "bias_hh": 3}
    saved = weights({f"{name}_l0{way}": shape for name, shape in shapes.items() for way in ("", "_reverse")})
    found = loaded(nn.GRU(1, 1, bidirectional=True), saved)
    for ours, way in (("", ""), ("reverse.", "_reverse")):
        np.testing.assert_array_equal(
            found[f"{ours}b"], saved[f"bias_ih_l0{way}"] + saved[f"bias_hh_l0{way}"] * np.float32([1, 1, 0])
        )
        np.testing.assert_array_equal(found[f"{ours}bhn"], saved[f"bias_hh_l0{way}"][2:])


@pytest.mark.parametrize("metadata", [{"format": "pt"}, None])
def test_a_file_that_reads_in_two_ways_needs_its_layout(tmp_path, metadata):
    saved, conv = weights({"conv.weight": (2, 3, 3, 3)}), nn.Conv2d(3, 2, 3, bias=False)
    save_file(saved, file := tmp_path / "model.safetensors", metadata)
    for load in (lambda: conv.load_weights(file, prefix="conv"), lambda: nv.load(file, like={"conv": conv})):
        with pytest.raises(nv.Error, match=r"model\.safetensors: .*weight.*pass layout='torch'"):
            load()
    assert_same(
        nv.load(file, like={"conv": conv}, layout="nuvec")["conv"].weight.tolist(), saved["conv.weight"].tolist()
    )
    arrays = nv.load(file, prefix="conv")
    for assign in (conv.load_weights, conv.update):
        with pytest.raises(nv.Error, match="pass layout='torch'"):
            assign(arrays)
        assign({"weight": nv.moveaxis(arrays["weight"], 1, -1)})
        assert_same(nn.Conv2d(3, 2, 3, bias=False).load_weights(arrays, layout="torch"), conv)
    assert conv.load_weights(arrays, layout="nuvec").weight.tolist() == saved["conv.weight"].tolist()
    found = nv.load(file, like={"conv": conv}, layout="torch")["conv"].weight
    np.testing.assert_array_equal(found, saved["conv.weight"].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("name", ["again.safetensors", "again.npz", "again.safetensors.index.json"])
def test_weights_that_are_saved_unchanged_still_need_their_layout(tmp_path, name):
    saved, conv, again = weights({"weight": (2, 3, 3, 3)}), nn.Conv2d(3, 2, 3, bias=False), tmp_path / name
    save_file(saved, file := tmp_path / "model.safetensors")
    for source in (file, again):
        nv.save(again, nv.load(source))
        with pytest.raises(nv.Error, match="pass layout='torch'"):
            conv.load_weights(again)
    assert not name.endswith("npz") or list(np.load(again)) == ["weight"]
    np.testing.assert_array_equal(
        conv.load_weights(again, layout="torch").weight, saved["weight"].transpose(0, 2, 3, 1)
    )
    nv.save(again, {"theirs": nv.load(file), "ours": conv})
    assert_same(nn.Conv2d(3, 2, 3, bias=False).load_weights(again, prefix="ours"), conv)
    with pytest.raises(nv.Error, match="pass layout='torch'"):
        conv.load_weights(again, prefix="theirs")


def test_a_file_with_one_reading_needs_none(tmp_path):
    file, first, second = tmp_path / "model.safetensors", nn.Conv2d(3, 2, 3), nn.Conv2d(2, 2, 3)
    for model, metadata in ((first, {"format": "mlx"}), ([first, second], None), (nn.Linear(2, 2), {"format": "pt"})):
        save_file({path: np.asarray(x) for path, x in nv.tree.flatten(model)}, file, metadata)
        assert_same(nv.load(file, like=nv.tree.map(nv.zeros_like, model)), model)
    first.save_weights(file)
    assert_same(nn.Conv2d(3, 2, 3).load_weights(file), first)
    with pytest.raises(nv.Error, match="nuvec saved it"):
        first.load_weights(file, layout="torch")


def test_mistakes_are_named(tmp_path, monkeypatch):
    nv.save(file := tmp_path / "w.npz", saved := weights({"0.weight": (1, 1), "layers.0.weight": (1, 1)}))
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    (tmp_path / "w.pt").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    imported.cache_clear()
    for mistake, message in [
        (lambda: model.load_weights(saved, layout="pt"), "layout must be 'torch'"),
        (lambda: model.load_weights(saved, layout="torch"), "both under that name and under PyTorch's"),
        (lambda: nv.load(file, layout="torch"), "pass the model as like="),
        (lambda: nv.load(file, like=saved, layout="torch"), "holds no nn.Module"),
        (lambda: nv.load(tmp_path / "w.pt"), "pip install torch"),
    ]:
        with pytest.raises(nv.Error, match=message):
            mistake()

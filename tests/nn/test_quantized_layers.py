"""Quantised layers, against weights that NumPy unpacks."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn, optim


def unpacked(layer):
    stream = np.unpackbits(np.array(layer.weight).view(np.uint8), -1, bitorder="little")
    levels = stream.reshape(len(stream), -1, layer.group_size, layer.bits) @ (1 << np.arange(layer.bits))
    scales, biases = (np.array(x, np.float64)[..., None] for x in (layer.scales, layer.biases))
    return (levels * scales + biases).reshape(len(stream), -1)


@nv.define
class Tied(nn.Module):
    table: nn.Embedding
    hidden: nn.Module
    head: nn.Linear

    def __init__(self):
        self.table, self.hidden, self.head = nn.Embedding(10, 64), nn.Linear(64, 64), nn.Linear(64, 10, bias=False)
        self.head.weight = self.table.weight

    def __call__(self, tokens):
        return self.head(self.hidden(self.table(tokens)))


def quantized():
    nv.random.seed(0)
    nn.quantize(model := Tied(), group_size=32)
    return model


def test_a_model_computes_with_its_unpacked_weights_and_keeps_its_ties():
    model, tokens = quantized(), [3, 7, 7]
    nv.random.seed(0)
    plain, table = Tied(), unpacked(model.table)
    assert np.abs(table - np.array(plain.table.weight)).max() <= np.abs(np.array(model.table.scales)).max()
    expected = (table[tokens] @ unpacked(model.hidden).T + np.array(plain.hidden.bias)) @ table.T
    np.testing.assert_allclose(model(tokens), expected, atol=1e-4)
    assert_same(model.table.as_linear(x := noise(3, 64)), model.head(x))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(getattr(each.head, name) is getattr(each.table, name) for name in ("weight", "scales", "biases"))
    assert list(model.trainable_parameters()) == ["hidden.bias"]


def test_a_predicate_chooses_layers_and_their_formats():
    model = Tied().eval()
    nn.quantize(model, 32, class_predicate=lambda path, layer: path == "hidden" and {"bits": 8, "mode": "affine"})
    assert (model.hidden.group_size, model.hidden.bits, model.hidden.training) == (32, 8, False)
    assert (type(model.table), type(model.head)) == (nn.Embedding, nn.Linear)


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("hidden", "options", "message"),
    [
        (nn.Identity, {"class_predicate": lambda path, _: path == "head"}, "'table.weight' is tied"),
        (nn.Identity, {"class_predicate": lambda path, _: {"table": {"bits": 8}, "head": True}.get(path)}, "is tied"),
        (nn.Identity, {"class_predicate": lambda *_: True}, "'hidden', a Identity, has no to_quantized"),
        (nn.Linear, {"group_size": 128}, "'table' cannot be quantised .*groups of 128"),
        (nn.Linear, {"bits": 7}, "bits must be one of"),
        (Doubled, {}, "'hidden' cannot be quantised .*Doubled.__call__"),
    ],
)
def test_what_cannot_be_quantised_is_named_and_nothing_changes(hidden, options, message):
    model = Tied()
    model.hidden = hidden(64, 64)
    before = model.modules()
    with pytest.raises(nv.Error, match=message):
        nn.quantize(model, **{"group_size": 32, **options})
    assert model.modules() == before


def test_a_checkpoint_loads_into_a_model_without_values(tmp_path):
    model, like = quantized(), nv.eval_shape(Tied)
    model.save_weights(file := tmp_path / "model.safetensors")
    with pytest.raises(nv.Error, match="scales"):
        nv.load(file, like=like)
    nn.quantize(like, group_size=32)
    loaded = nv.load(file, like=like)
    assert_same(loaded, model)
    assert loaded.head.scales is loaded.table.scales


def test_lora_trains_on_a_quantised_model_and_merges():
    model, tokens = quantized().freeze(), nv.array([3, 7, 5])
    model.hidden = nn.LoRA(model.hidden, rank=2)
    frozen, opt = unpacked(model.hidden.linear), optim.Adam(0.01)

    @nv.compile_mut
    def step(state):
        loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(tokens), tokens + 1))(state[0])
        state[1].update(state[0], grads)
        return loss

    losses = [step((model, opt)).item() for _ in range(40)]
    assert losses[-1] < 0.05 * losses[0]
    assert list(model.trainable_parameters()) == ["hidden.lora_a", "hidden.lora_b"]
    change, merged = np.array(model.hidden.lora_a) @ np.array(model.hidden.lora_b), model.hidden.merge()
    np.testing.assert_allclose(merged.weight, frozen + change.T, atol=1e-6)
    assert type(merged) is nn.Linear and model.hidden.linear.bias.frozen


def test_unfreezing_trains_scales_and_biases_but_not_the_packed_words():
    layer, x = nn.QuantizedLinear(64, 3, group_size=32).unfreeze(), noise(64)
    words, opt = np.array(layer.weight), optim.AdamW(0.1)
    assert list(layer.trainable_parameters()) == ["scales", "biases", "bias"]
    opt.update(layer, grads := nv.grad(lambda layer: layer(x).sum())(layer))
    np.testing.assert_allclose(grads.biases, np.tile(np.array(x).reshape(2, 32).sum(1), (3, 1)), atol=1e-5)
    np.testing.assert_array_equal(layer.weight, words)


def test_quantised_attention_makes_a_cache_of_floats():
    nn.quantize(layer := nn.MultiHeadAttention(64, 2), group_size=32)
    assert layer.make_cache(1, 8).keys.dtype == nv.float32

"""What every module can do, the initialisers, and LoRA."""

import copy

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn, optim


@nv.define
class Tied(nn.Module):
    embed: nn.Embedding
    blocks: tuple
    out: nn.Linear
    gain: nv.Param

    def __call__(self, tokens):
        return self.out(self.embed(tokens))


def tied():
    blocks = nn.Linear(4, 4), nn.Linear(4, 4), nn.relu, nn.BatchNorm(4, affine=False)
    model = Tied(nn.Embedding(300, 4), blocks, nn.Linear(4, 300), nv.Param(nv.ones(2)))
    model.out.weight = model.embed.weight
    return model


def test_a_printed_model_counts_ties_once_and_shows_what_is_frozen():
    model = tied()
    model.embed.freeze()
    assert str(model).splitlines() == [
        "1,542  Tied(gain=(2,))  [1,200 frozen]",
        "1,200    embed: Embedding(weight=(300, 4))  [frozen]",
        "   20    blocks.0 to blocks.1, each: Linear(weight=(4, 4), bias=(4,))",
        "         blocks.2: relu",
        "         blocks.3: BatchNorm(running_mean=(4,), running_var=(4,), num_features=4, eps=1e-05, momentum=0.1)",
        "  300    out: Linear(weight tied to embed.weight, bias=(300,))",
        "1,542 parameters: 342 trainable, 1,200 frozen; 8 values in buffers; 6.2 kB of float32",
    ]
    assert "layers.1: tied to layers.0" in repr(nn.Sequential(*[nn.Linear(2, 2)] * 2))
    assert repr(nn.LeakyReLU(0.2)) == "LeakyReLU(negative_slope=0.2)"


def test_a_hand_written_repr_stays():
    @nv.define
    class Named(nn.Module):
        def __repr__(self):
            return "mine"

    assert repr(Named()) == "mine"


def test_modules_are_listed_and_replaced_by_path():
    model = tied()
    outer = nn.Sequential(model, model.out)
    assert list(model.children()) == ["embed", "blocks.0", "blocks.1", "blocks.3", "out"]
    assert [path for path, _ in outer.named_modules()][:3] == ["", "layers.0", "layers.0.embed"]
    assert len(outer.modules()) == 7 and len(outer.leaf_modules()) == 5
    new = nn.Identity(3, bias=True)
    outer.update_modules({"layers.0.blocks.1": new}).update_modules({"layers": [{"out": new}]})
    assert model.blocks[1] is model.out is outer.layers[1] is new
    assert len(outer.apply_to_modules(lambda path, module: path and module.freeze()).trainable_parameters()) == 0


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"keys": "bias"}, ["blocks.0.bias", "blocks.1.bias", "out.bias"]),
        ({"keys": ["out.weight", "blocks.1"]}, ["embed.weight", "blocks.1.weight", "blocks.1.bias"]),
        ({"recurse": False}, ["gain"]),
        ({"recurse": False, "keys": ["bias", "embed"], "strict": False}, ["embed.weight"]),
    ],
)
def test_freezing_a_part(options, frozen):
    assert [path for path, param in tied().freeze(**options).parameters().items() if param.frozen] == frozen
    assert list(tied().freeze().unfreeze(**options).trainable_parameters()) == frozen


def test_weights_are_loaded_in_place_and_only_if_all_fit(tmp_path):
    source, model = tied(), tied()
    weight, before = model.embed.weight, copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"'gain' has shape \(2,\)"):
        model.update({"out": {"bias": nv.zeros(300)}, "gain": nv.ones(3)})
    assert_same(model, before)
    source.save_weights(tmp_path / "model.safetensors")
    assert_same(model.load_weights(tmp_path / "model.safetensors"), source)
    assert_same(model.load_weights(nv.tree.flatten(before)), before)
    assert_same(model.update(source), source)
    with pytest.warns(nv.PartialLoadWarning):
        model.load_weights({"out.weight": np.zeros((300, 4)), "other": 1}, strict=False)
    assert model.out.weight is weight and weight.dtype == nv.float32 and not np.asarray(weight).any()


def test_apply_and_set_dtype_change_each_array_once():
    model = tied()
    before = np.asarray(model.embed.weight)
    model.apply(lambda x: 2 * x, lambda module, name, x: name == "weight").set_dtype(nv.float64)
    assert model.out.weight.tolist() == (2 * before).tolist() and model.gain.tolist() == [1, 1]
    assert {leaf.dtype for leaf in nv.tree.leaves(model)} == {nv.float64}


def test_value_and_grad_of_a_closure_matches_that_of_an_argument():
    def loss(model, x):
        return (model(x) ** 3).mean(), x.sum()

    def by_argument(state, x):
        value, grads = nv.value_and_grad(loss, has_aux=True)(state[0], x)
        state[1].update(state[0], grads)
        return value

    def by_closure(state, x):
        value, grads = nn.value_and_grad(state[0], lambda x: loss(state[0], x))(x)
        state[1].update(state[0], grads)
        return value

    start, x = (nn.Sequential(nn.Linear(3, 3).freeze(keys="bias"), nn.BatchNorm(3)), optim.SGD(0.1)), noise(5, 3)
    want, plain, compiled, captured = (copy.deepcopy(start) for _ in range(4))
    outside = nn.value_and_grad(captured[0], loss)

    def made_outside(state, x):
        value, grads = outside(state[0], x)
        state[1].update(state[0], grads)
        return value

    runs = [(by_closure, plain), (nv.compile_mut(by_closure), compiled), (nv.compile_mut(made_outside), captured)]
    for _ in range(3):
        value = by_argument(want, x)
        for step, state in runs:
            assert_same((step(state, x), state), (value, want))
    assert np.asarray(want[0].layers[1].running_mean).all()


def test_value_and_grad_leaves_the_model_as_it_was_when_compiled_or_failing():
    model, x = nn.Linear(3, 3), noise(5, 3)
    before, both = copy.deepcopy(model), nn.value_and_grad(model, lambda x: model(x).sum())
    assert_same(nv.compile(both)(x), nv.value_and_grad(lambda m: m(x).sum())(model))
    assert_same(nv.scan(lambda _, x: (None, both(x)[1].bias), None, x[None])[1], nv.full((1, 3), 5.0))
    with pytest.raises(ValueError, match="last axis"):
        both(noise(2))
    assert_same(model, before)


def test_lora_starts_as_its_base_trains_only_its_factors_and_merges():
    base, x = nn.Linear(3, 3), noise(5, 3)
    before, layer = copy.deepcopy(base), nn.LoRA(base, rank=2, alpha=6)
    assert_same(layer(x), before(x))
    assert list(layer.trainable_parameters()) == ["lora_a", "lora_b"]
    optim.SGD(0.1, weight_decay=0.1).update(layer, nv.grad(lambda m: m(x).sum())(layer))
    assert_same(base, before)
    merged = layer.merge()
    change = 3 * (np.asarray(layer.lora_a) @ np.asarray(layer.lora_b)).T
    np.testing.assert_allclose(merged.weight, np.asarray(base.weight) + change, atol=1e-6)
    np.testing.assert_allclose(merged(x), layer(x), atol=1e-5)
    assert np.abs(change).max() > 0.01 and base.weight.frozen and not merged.weight.frozen


@pytest.mark.parametrize(
    ("make", "options", "mean", "std", "is_uniform"),
    [
        (nn.init.normal(1, 2), {}, 1, 2, False),
        (nn.init.uniform(1, 4), {}, 2.5, 0.75**0.5, True),
        (nn.init.glorot_normal(), {}, 0, (2 / 360) ** 0.5, False),
        (nn.init.glorot_uniform(), {"gain": 2}, 0, (8 / 360) ** 0.5, True),
        (nn.init.he_normal(), {}, 0, (2 / 120) ** 0.5, False),
        (nn.init.he_uniform(), {"mode": "fan_out", "gain": 1}, 0, (1 / 240) ** 0.5, True),
    ],
)
def test_initialisers_draw_at_their_scale(make, options, mean, std, is_uniform):
    values = (np.asarray(make(nv.zeros((40, 2, 3, 20)), **options)) - mean) / std
    assert values.shape == (40, 2, 3, 20) and abs(values.mean()) < 0.05 and abs(values.std() - 1) < 0.04
    assert (np.abs(values).max() < 1.7321) == is_uniform


def test_structured_initialisers():
    assert_same(nn.init.constant(2)(nv.zeros(3, nv.float64)), nv.full(3, 2, nv.float64))
    assert_same(nn.init.identity(nv.float16)(np.zeros((3, 3))), nv.eye(3, dtype=nv.float16))
    zeros = np.asarray(nn.init.sparse(0.25)(nv.zeros((8, 10)))) == 0
    assert (zeros.sum(1) == 3).all() and len({tuple(row) for row in zeros}) > 1
    wide, tall = (np.asarray(nn.init.orthogonal(2)(nv.zeros(shape))) for shape in ((3, 5), (5, 3)))
    np.testing.assert_allclose([wide @ wide.T, tall.T @ tall], [4 * np.eye(3)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tied().freeze(keys="bais", strict=True), "no parameter has 'bais'"),
        (lambda: tied().update({"out.wieght": nv.ones(1)}), r"no arrays at \['out.wieght'\]"),
        (lambda: nn.Linear(1, 1).load_weights({"bias": nv.ones(1)}), r"lack \['weight'\]"),
        (lambda: tied().update_modules({"gain": nn.ReLU()}), r"no modules at \['gain'\]"),
        (lambda: tied().update_modules({"out": 3}), "are no modules"),
        (lambda: nn.value_and_grad(nn.relu, tied()), "takes a module and then a function"),
        (lambda: nn.LoRA(nn.ReLU()), "LoRA: wraps an nn.Linear"),
        (lambda: nn.LoRA(nn.Linear(1, 1), 0), "rank must be at least 1"),
        (lambda: nn.init.he_normal()(nv.ones(3)), "he_normal: needs a weight with at least two axes"),
        (lambda: nn.init.he_normal()(nv.ones((3, 3)), "fan"), "mode must be"),
        (lambda: nn.init.identity()(nv.ones((2, 3))), "square"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


def test_a_sequential_is_a_sequence_of_its_layers():
    model = nn.Sequential(nn.Linear(2, 3), nn.relu, nn.Linear(3, 1)).eval()
    assert len(model) == 3 and list(model) == model.layers and model[-1] is model.layers[2]
    assert model[:2].layers == model.layers[:2] and not model[:2].training
    middle = nv.compile(lambda x: model[1](x))
    assert [middle(nv.array(-2.0)).item() for _ in range(3)] == [0] * 3
    model[1] = nv.abs
    assert middle(nv.array(-2.0)).item() == 2 and len(model.append(nn.Tanh())) == 4
    with pytest.raises(IndexError, match="Sequential: index 4 is outside its 4 layers"):
        model[4]
    with pytest.raises(nv.Error, match="the new layer is the class ReLU"):
        model[0] = nn.ReLU

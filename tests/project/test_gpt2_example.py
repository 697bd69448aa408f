"""The GPT-2 example on a tiny model with random weights, against a plain NumPy forward pass."""

import json
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, example

import nuvec as nv

gpt2 = example("gpt2.py")
CONFIG = {"vocab_size": 20, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 2, "layer_norm_epsilon": 1e-5}
MATRICES = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
SHAPES = {f"h.0.{name}": shape for name, shape in (MATRICES | {"ln_1": (8,), "ln_2": (8,)}).items()} | {"ln_f": (8,)}
SHAPES = {f"{name}.weight": s for name, s in SHAPES.items()} | {f"{name}.bias": s[-1:] for name, s in SHAPES.items()}
SHAPES |= {"wte.weight": (20, 8), "wpe.weight": (64, 8), "h.0.attn.bias": (1, 1, 64, 64)}
RNG = np.random.default_rng(1)
WEIGHTS = {name: RNG.normal(0, 0.2 if name.endswith("bias") else 0.6, shape) for name, shape in SHAPES.items()}


def reference_logits(tokens):
    def layer(name, x):
        weight, bias = WEIGHTS[f"{name}.weight"], WEIGHTS[f"{name}.bias"]
        if weight.ndim == 2:
            return x @ weight + bias
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias

    x = WEIGHTS["wte.weight"][tokens] + WEIGHTS["wpe.weight"][: len(tokens)]
    q, k, v = layer("h.0.attn.c_attn", layer("h.0.ln_1", x)).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
    chances = np.tril(np.exp(q @ k.mT / 2))
    x = x + layer("h.0.attn.c_proj", np.hstack(list(chances / chances.sum(-1, keepdims=True) @ v)))
    h = layer("h.0.mlp.c_fc", layer("h.0.ln_2", x))
    x = x + layer("h.0.mlp.c_proj", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return layer("ln_f", x) @ WEIGHTS["wte.weight"].T


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gpt2"}))
    nv.save(tmp_path / "model.safetensors", {"transformer": {k: x.astype(np.float32) for k, x in WEIGHTS.items()}})
    return tmp_path


def test_any_prompt_is_continued_past_the_context_with_two_traces(folder):
    writer = gpt2.Writer(gpt2.load_model(folder))
    for length in (1, 32, 45, 64, 100):
        prompt = np.random.default_rng(length).integers(20, size=length).tolist()
        window, written = prompt[-64:], list(islice(writer.stream(prompt), 70))
        for token in written:
            assert token == reference_logits(window)[-1].argmax()
            window = [*window, token][-64 if len(window) < 64 else -32 :]
        assert len(set(written)) > 2
    assert writer.step.cache_info().misses == 2


def test_an_adapter_learns_a_text_and_loads_into_the_untouched_model(folder):
    nv.random.seed(0)
    model, text = gpt2.add_lora(gpt2.load_model(folder), rank=2), [3, 1, 4, 15, 9] * 10
    losses = list(gpt2.finetune(model, text, steps=60, batch_size=2, length=10, learning_rate=0.02))
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:5])
    gpt2.save_adapter(model, folder / "adapter.safetensors")
    assert list(nv.load(folder / "adapter.safetensors")) == ["h.0.attn.c_attn.lora_a", "h.0.attn.c_attn.lora_b"]
    fresh, tokens = gpt2.load_model(folder), np.array([text[:10]])
    assert_same(model.h[0].attn.c_attn.linear, fresh.h[0].attn.c_attn)
    np.testing.assert_allclose(
        gpt2.load_adapter(fresh, folder / "adapter.safetensors")(tokens), model(tokens), atol=1e-4
    )


def finetune(folder, text, adapter):
    """Gives the text that reached the tokenizer."""
    (folder / "text.txt").write_bytes(text)
    seen, sizes = [], {"rank": 2, "steps": 1, "batch_size": 2, "length": 10, "learning_rate": 0.02}
    tokenizer = SimpleNamespace(encode=lambda text: seen.append(text) or SimpleNamespace(ids=[3, 1, 4, 15, 9] * 10))
    options = SimpleNamespace(text=folder / "text.txt", adapter=folder / adapter, **sizes)
    gpt2.run_finetune(options, gpt2.load_model(folder), tokenizer)
    return seen[0]


@pytest.mark.parametrize("adapter", ["model.safetensors", "model.npz", "copy.safetensors"])
def test_an_adapter_never_takes_the_place_of_a_model(folder, adapter):
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "copy.safetensors").write_bytes(weights)
    with pytest.raises(ValueError, match="give the adapter another name"):
        finetune(folder, b"text", adapter)
    assert [file.read_bytes() for file in folder.iterdir() if file.stem in ("model", "copy")] == [weights] * 2


def test_text_is_utf8_with_or_without_a_byte_order_mark(folder):
    for encoding in ("utf-8", "utf-8-sig"):  # the second adapter replaces the first
        assert finetune(folder, "café au lait".encode(encoding), "adapter.npz") == "café au lait"
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(ValueError, match=r"text\.txt is not UTF-8"):
            finetune(folder, "café au lait".encode(encoding), "adapter.npz")


def test_a_config_that_asks_for_another_model_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gpt2", "activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function=relu"):
        gpt2.load_model(folder)

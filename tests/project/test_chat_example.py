"""The chat example on a tiny model with random weights, against a plain NumPy forward pass."""

import io
import json

import numpy as np
import pytest
from helpers import assert_same
from llama import generation, loading

import nuvec as nv
from nuvec import nn

CONFIG = {"model_type": "mistral", "vocab_size": 20, "hidden_size": 32, "intermediate_size": 32, "sliding_window": 9}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
CONFIG |= {"max_position_embeddings": 48, "rope_theta": 100, "tie_word_embeddings": True}
LAYER = {f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
LAYER |= {f"mlp.{x}_proj": (32, 32) for x in ("gate", "up", "down")}
LAYER |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
SHAPES = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in LAYER.items()}
SHAPES |= {"embed_tokens": (20, 32), "norm": (32,)}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(0, 0.4, shape).astype(np.float32) for name, shape in SHAPES.items()}
TOKENS = RNG.integers(20, size=40).tolist()


def reference_logits(tokens):
    def layer(name, x):
        weight = WEIGHTS[name].astype(np.float64)
        return x @ weight.T if weight.ndim == 2 else x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * weight

    def rotated(x):
        pairs = (x[..., :4] + 1j * x[..., 4:]) * np.exp(
            1j * np.arange(len(tokens))[:, None] / 100 ** (np.arange(4) / 4)
        )
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = WEIGHTS["embed_tokens"][tokens].astype(np.float64)
    for at in ("layers.0.", "layers.1."):
        h = layer(f"{at}input_layernorm", x)
        q, k, v = (layer(f"{at}self_attn.{y}_proj", h).reshape(len(x), -1, 8).swapaxes(0, 1) for y in "qkv")
        chances = np.triu(np.tril(np.exp(rotated(q) @ rotated(k).repeat(2, 0).mT / 8**0.5)), -8)
        x = x + layer(f"{at}self_attn.o_proj", np.hstack(list(chances / chances.sum(-1)[..., None] @ v.repeat(2, 0))))
        gate, up = (layer(f"{at}mlp.{y}_proj", layer(f"{at}post_attention_layernorm", x)) for y in ("gate", "up"))
        x = x + layer(f"{at}mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return layer("embed_tokens", layer("norm", x))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    nv.save(tmp_path / "model.safetensors", {f"model.{name}.weight": x for name, x in WEIGHTS.items()})
    return tmp_path


def test_any_prompt_is_continued_to_the_end_of_the_context_with_two_traces(folder):
    generator = generation.Generator(loading.load_model(folder))
    generation.run_blocks.cache_clear()
    for prompt in (TOKENS[:1], TOKENS[:16], TOKENS, TOKENS[:17], [*TOKENS[:5], 3, 3], TOKENS):
        written = list(generator.stream(prompt))
        assert written == reference_logits(prompt + written[:-1])[len(prompt) - 1 :].argmax(-1).tolist()
        assert len(prompt + written) == 49
    assert generation.run_blocks.cache_info().misses == 2
    np.testing.assert_allclose(generator.read(TOKENS), reference_logits(TOKENS)[-1], atol=1e-4)
    with pytest.raises(ValueError, match="from 1 to 48"):
        generator.read(TOKENS * 2)


def test_quantised_logits_have_the_same_bits_in_a_batch_in_chunks_and_token_by_token(folder):
    model = loading.load_model(folder, "8bit")
    batch, generator = np.array(nv.compile(model)(np.array([TOKENS[::-1], TOKENS]))), generation.Generator(model)
    np.testing.assert_allclose(batch[1], reference_logits(TOKENS), atol=0.1)
    assert_same([generator.read(TOKENS[:21]), *map(generator.step, TOKENS[21:24])], list(batch[1, 20:24]))
    nv.save(folder / "model.safetensors", model.parameters())
    assert_same(loading.load_model(folder), model)
    with pytest.raises(ValueError, match="quantised already"):
        loading.load_model(folder, "4bit")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "RoPE scaling is 'yarn'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantisation is 'gptq'"),
        ({"num_hidden_layers": 1}, "have layers.1, but the config asks for 1 layers"),
        ({"intermediate_size": 64}, r"layers.0.mlp.gate_proj.weight the weights have \(32, 32\)"),
        ({"tie_word_embeddings": False}, "lm_head.weight the weights have nothing"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
    ],
)
def test_a_config_that_asks_for_another_model_is_refused(folder, change, message):
    (folder / "config.json").write_text(json.dumps({key: x for key, x in (CONFIG | change).items() if x is not None}))
    with pytest.raises(ValueError, match=message):
        loading.load_model(folder)


def test_a_message_that_names_a_control_token_stays_text():
    tokenizers, _ = pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")
    from llama.text import Text

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: number for number, x in enumerate("<e>")}, []))
    tokenizer.add_special_tokens(["<e>"])
    text = Text(tokenizer, "{{ messages[0].content }}<e>", {}, set())
    assert text.prompt([{"role": "user", "content": "e<e>"}]) == [1, 0, 1, 2, 3]


def test_a_chat_follows_the_template_and_forgets_turns_that_no_longer_fit(folder, monkeypatch, capsys):
    tokenizers, _ = pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")
    import chat

    letters = "abcdefghijklmnopqrst"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: number for number, x in enumerate(letters)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.role[-1] }}{{ m.content }}{% endfor %}t"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "bos_token": {"content": "s"}})
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(f"hello\n\n{{{{ bad }}}}\n{'abc' * 11}\n"))
    chat.main(["--model", str(folder), "--temperature", "0", "--tokens", "4"])

    def reply(text):
        for _ in range(4):
            text += letters[reference_logits([letters.index(x) for x in text])[-1].argmax()]
        return text[-4:]

    first = reply("srhellot")
    assert capsys.readouterr().out.split() == [first, reply(f"srhellot{first}rbadt"), reply(f"sr{'abc' * 11}t")]

    monkeypatch.setattr("sys.stdin", typed := io.StringIO(f"hello\n{'a' * 60}\n\udcff\nbad\n"))
    typed.isatty = lambda: True
    chat.main(["--model", str(folder), "--temperature", "0", "--tokens", "4"])
    out, errors = capsys.readouterr()
    assert out.replace(">", "").split() == [first, reply(f"srhellot{first}rbadt")]
    assert "must have from 1 to 48" in errors and "can't encode" in errors
    for template in ("{{ 1 // 0 }}", "{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}"):
        (folder / "chat_template.jinja").write_text(template)
        with pytest.raises(SystemExit, match="chat template fails"):
            chat.main(["--model", str(folder), "hello"])


def test_results_beyond_float16_pass_a_quantised_mlp(folder):
    mlp = loading.load_model(folder, "float16").layers[0].mlp
    x = nv.array(WEIGHTS["embed_tokens"] * 200)
    expected = np.array(mlp(x))
    nn.quantize(mlp, 32, 8)
    assert np.abs(expected).max() > 65504
    np.testing.assert_allclose(mlp(x), expected, atol=0.02 * np.abs(expected).max())


def test_logits_that_are_nan_choose_no_token(folder):
    model = loading.load_model(folder)
    model.norm.weight[3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        next(generation.Generator(model).stream(TOKENS[:1]))


def test_a_missing_folder_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder or file"):
        loading.find(str(tmp_path / "absent"))

"""The MiniLM, ViT and Whisper examples on tiny random checkpoints, against plain NumPy forward passes."""

import json

import numpy as np
import pytest
from helpers import example
from safetensors.numpy import save_file
from scipy import special
from scipy.io import wavfile

minilm, vit, whisper = map(example, ("minilm.py", "vit.py", "whisper.py"))
DIMS, HEADS, HIDDEN = 8, 2, 12
SIZES = {"hidden_size": DIMS, "num_attention_heads": HEADS, "intermediate_size": HIDDEN, "num_hidden_layers": 1}
SIZES |= {"hidden_act": "gelu", "layer_norm_eps": 1e-5}


class Checkpoint(dict):
    """Draws each tensor when a forward pass first uses it."""

    def tensor(self, name, *shape):
        return self.setdefault(name, np.random.default_rng(len(self)).normal(0, 0.5, shape).astype(np.float32))

    def linear(self, name, x, outputs=DIMS):
        bias = 0 if name.endswith("k_proj") else self.tensor(f"{name}.bias", outputs)
        return x @ self.tensor(f"{name}.weight", outputs, x.shape[-1]).T + bias

    def norm(self, name, x):
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normal * (self.tensor(f"{name}.weight", DIMS)) + self.tensor(f"{name}.bias", DIMS)

    def attend(self, names, x, memory, mask=True):
        inputs = zip(names[:3], (x, memory, memory), strict=True)
        q, k, v = (self.linear(name, y).reshape(len(y), HEADS, -1).swapaxes(0, 1) for name, y in inputs)
        return self.linear(names[3], np.hstack(list(special.softmax(np.where(mask, q @ k.mT / 2, -np.inf), -1) @ v)))

    def mlp(self, first, second, x):
        return self.linear(second, gelu(self.linear(first, x, HIDDEN)))

    def write(self, folder, **documents):
        save_file(self, folder / "model.safetensors", {"format": "pt"})
        for name, document in documents.items():
            (folder / f"{name}.json").write_text(json.dumps(document))


def gelu(x):
    return x * special.ndtr(x)


def bert_attention(layer, inner):
    return *(
        f"{layer}.attention.{inner}.{name}" for name in ("query", "key", "value")
    ), f"{layer}.attention.output.dense"


def test_minilm_ranks_padded_texts(tmp_path, capsys):
    tokenizers, saved, at = pytest.importorskip("tokenizers"), Checkpoint(), "encoder.layer.0"

    def embedding(tokens):
        tables = (
            saved.tensor(f"embeddings.{name}_embeddings.weight", 4, DIMS) for name in ("word", "position", "token_type")
        )
        x = sum(table[rows] for table, rows in zip(tables, (tokens, range(len(tokens)), 0), strict=True))
        x = saved.norm("embeddings.LayerNorm", x)
        x = saved.norm(f"{at}.attention.output.LayerNorm", x + saved.attend(bert_attention(at, "self"), x, x))
        x = saved.norm(f"{at}.output.LayerNorm", x + saved.mlp(f"{at}.intermediate.dense", f"{at}.output.dense", x))
        return x.mean(0) / np.linalg.norm(x.mean(0))

    cosine = embedding([1, 2]) @ embedding([3, 3, 1])
    saved.linear("pooler.dense", np.ones(DIMS))
    tables = dict.fromkeys(("vocab_size", "max_position_embeddings", "type_vocab_size"), 4)
    saved.write(tmp_path, config=SIZES | tables | {"model_type": "bert"})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    minilm.main(["a b", "c c a", "a b", "--model", str(tmp_path)])
    assert capsys.readouterr().out == f" 1.000  a b\n{cosine:6.3f}  c c a\n"
    with pytest.raises(SystemExit):
        minilm.main(["a b", "a b c a b", "--model", str(tmp_path)])
    assert "5 tokens, and the model takes 4" in capsys.readouterr().err


def test_vit_classifies_a_picture(tmp_path, capsys):
    pixels, saved, at = np.random.default_rng(0).integers(256, size=(6, 6, 3)), Checkpoint(), "vit.encoder.layer.0"
    pytest.importorskip("PIL.Image").fromarray(pixels.astype(np.uint8)).save(tmp_path / "picture.png")
    name = "vit.embeddings.patch_embeddings.projection"
    x = np.einsum(
        "hawbi,oiab->hwo", (pixels / 127.5 - 1).reshape(2, 3, 2, 3, 3), saved.tensor(f"{name}.weight", DIMS, 3, 3, 3)
    )
    x = x.reshape(4, DIMS) + saved.tensor(f"{name}.bias", DIMS)
    x = np.vstack([saved.tensor("vit.embeddings.cls_token", 1, 1, DIMS)[0], x])
    x = x + saved.tensor("vit.embeddings.position_embeddings", 1, 5, DIMS)[0]
    x = x + saved.attend(bert_attention(at, "attention"), *[saved.norm(f"{at}.layernorm_before", x)] * 2)
    x = x + saved.mlp(f"{at}.intermediate.dense", f"{at}.output.dense", saved.norm(f"{at}.layernorm_after", x))
    chances = special.softmax(saved.linear("classifier", saved.norm("vit.layernorm", x)[0], 3))
    config = SIZES | {"model_type": "vit", "image_size": 6, "patch_size": 3, "id2label": dict(enumerate("abc"))}
    saved.write(tmp_path, config=config, preprocessor_config={"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    vit.main([str(tmp_path / "picture.png"), "--model", str(tmp_path)])
    assert capsys.readouterr().out.splitlines() == [f"{chances[n]:6.1%}  {'abc'[n]}" for n in np.argsort(-chances)]


def whisper_logits(saved, sound, tokens):
    def attend(name, x, memory=None, mask=True):
        x = saved.norm(f"{name}_layer_norm", x)
        names = [f"{name}.{part}_proj" for part in ("q", "k", "v", "out")]
        return saved.attend(names, x, x if memory is None else memory, mask)

    def finish(stack, x):
        at = f"{stack}.layers.0"
        x = x + saved.mlp(f"{at}.fc1", f"{at}.fc2", saved.norm(f"{at}.final_layer_norm", x))
        return saved.norm(f"{stack}.layer_norm", x)

    windows = np.lib.stride_tricks.sliding_window_view
    frames = windows(np.pad(sound, 200, "reflect"), 400)[:-1:160] * np.sin(np.pi * np.arange(400) / 400) ** 2
    x = np.log10(np.maximum(abs(np.fft.rfft(frames)) ** 2 @ whisper.mel_filters(4), 1e-10))
    x = (np.maximum(x, x.max() - 8) + 4) / 4
    for stride, name in enumerate(("model.encoder.conv1", "model.encoder.conv2"), 1):
        taps, weight = windows(np.pad(x, ((1, 1), (0, 0))), 3, 0), saved.tensor(f"{name}.weight", DIMS, x.shape[1], 3)
        x = gelu(np.einsum("tik,oik->to", taps[::stride], weight) + saved.tensor(f"{name}.bias", DIMS))
    x = x + saved.tensor("model.encoder.embed_positions.weight", 5, DIMS)
    memory = finish("model.encoder", x + attend("model.encoder.layers.0.self_attn", x))
    table = saved.tensor("model.decoder.embed_tokens.weight", 40, DIMS)
    x = table[tokens] + saved.tensor("model.decoder.embed_positions.weight", 12, DIMS)[: len(tokens)]
    x = x + attend("model.decoder.layers.0.self_attn", x, mask=np.tri(len(tokens), dtype=bool))
    return finish("model.decoder", x + attend("model.decoder.layers.0.encoder_attn", x, memory))[-1] @ table.T


def test_whisper_transcribes_each_part_of_a_long_sound(tmp_path):
    sound, saved, wanted = np.random.default_rng(0).uniform(-1, 1, 2000).astype(np.float32), Checkpoint(), []
    for part in (sound[:1600], np.pad(sound[1600:], (0, 1200))):
        tokens = [35, 36 + whisper_logits(saved, part, [35])[36:38].argmax(), 38, 39]
        while len(tokens) < 12 and tokens[-1] != 34:
            tokens.append(1 + whisper_logits(saved, part, tokens)[1 : 34 if len(tokens) == 4 else 35].argmax())
        wanted.append([token for token in tokens if token < 34])
    config = {"model_type": "whisper", "activation_function": "gelu", "d_model": DIMS, "num_mel_bins": 4}
    config |= {"vocab_size": 40, "max_source_positions": 5, "max_target_positions": 12}
    for stack in ("encoder", "decoder"):
        config |= {f"{stack}_layers": 1, f"{stack}_attention_heads": HEADS, f"{stack}_ffn_dim": HIDDEN}
    settings = {"eos_token_id": 34, "decoder_start_token_id": 35, "lang_to_id": {"<|en|>": 36, "<|fr|>": 37}}
    settings |= {"task_to_id": {"transcribe": 38}, "no_timestamps_token_id": 39}
    saved.write(
        tmp_path, config=config, generation_config=settings | {"suppress_tokens": [0], "begin_suppress_tokens": [34]}
    )
    assert list(whisper.transcribe(*whisper.load(tmp_path), sound)) == wanted
    assert len({*wanted[0], *wanted[1]}) > 1


@pytest.mark.parametrize(("dtype", "scale", "zero"), [("uint8", 128, 128), ("int16", 2**15, 0), ("float32", 1, 0)])
def test_a_stereo_sound_is_mixed_and_resampled(tmp_path, dtype, scale, zero):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    wavfile.write(tmp_path / "tone.wav", 44_100, (tone(44_100)[:, None] * [2, 0] * scale + zero).astype(dtype))
    np.testing.assert_allclose(whisper.read_sound(tmp_path / "tone.wav")[20:-20], tone(16_000)[20:-20], atol=0.01)

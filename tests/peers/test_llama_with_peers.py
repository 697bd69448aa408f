"""The chat example beside transformers, MLX and llama.cpp."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llama import loading
from llama.generation import Generator

import nuvec as nv

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers, text = pytest.importorskip("tokenizers"), pytest.importorskip("llama.text")
ROOT = Path(__file__).parents[2]
STORY = (ROOT / "docs" / "examples" / "lighthouse.txt").read_text("utf-8")
AWKWARD = "It's  1234.50 € —\n\n\tdéjà vu, 灯台 🙂<|im_end|> I'LL"
TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
TOKENS = np.random.default_rng(0).integers(64, size=(1, 40))


@pytest.fixture(scope="module")
def published():
    try:
        return loading.find()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")


def tiny(folder, kind, **settings):
    """Saves a random model, and gives its logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TINY, **settings))
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.ndim == 1):
            vector.normal_(0.5, 0.3)
        model.eval().save_pretrained(folder)
        return model(torch.tensor(TOKENS)).logits.numpy()


def test_the_published_models_logits_and_prompts_are_those_of_transformers(published):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    messages = [{"role": "user", "content": STORY[:1200]}, {"role": "assistant", "content": AWKWARD}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    prompt = text.load_text(published).prompt(messages)
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    with torch.no_grad():
        expected = theirs(torch.tensor([prompt])).logits[0].numpy()
    model = loading.load_model(published, "float32")
    np.testing.assert_allclose(model(np.array([prompt]))[0], expected, atol=1e-3, rtol=0)
    generator = Generator(model)
    found = [generator.read(prompt[:-3]), *map(generator.step, prompt[-3:])]
    np.testing.assert_allclose(found, expected[-4:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}, "attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}, "mlp_bias": True}),
        ("mistral", {"sliding_window": 7}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    ],
)
def test_each_family_gives_the_logits_of_transformers(kind, settings, tmp_path):
    expected = tiny(tmp_path, kind, **settings)
    np.testing.assert_allclose(loading.load_model(tmp_path)(TOKENS), expected, atol=1e-4)


def test_a_checkpoint_that_mlx_quantised_with_mixed_bits_loads(tmp_path):
    mx = pytest.importorskip("mlx.core")
    tiny(tmp_path, "llama")
    weights, packed, unpacked = mx.load(str(tmp_path / "model.safetensors")), {}, {}
    for number, (name, weight) in enumerate(weights.items()):
        packed[name] = unpacked[name] = weight
        if weight.ndim == 2:
            layout = {"group_size": (32, 64)[number % 2], "bits": (2, 3, 4, 5, 6, 8)[number % 6]}
            parts = mx.quantize(weight, **layout)
            packed |= {name.replace("weight", x): y for x, y in zip(("weight", "scales", "biases"), parts, strict=True)}
            unpacked[name] = mx.dequantize(*parts, **layout)
    mx.eval(packed, unpacked)
    results = []
    for arrays in (packed, unpacked):
        mx.save_safetensors(str(tmp_path / "model.safetensors"), arrays, {"format": "mlx"})
        results.append(loading.load_model(tmp_path)(TOKENS))
    np.testing.assert_allclose(*results, atol=1e-3)


def test_rope_is_mlxs():
    mx = pytest.importorskip("mlx.core")
    x, freqs = np.random.default_rng(0).normal(size=(2, 3, 5, 8)).astype("f"), np.array([1, 4, 50], "f")
    for traditional in (False, True):
        ours, theirs = (
            m.fast.rope(
                m.array(x),
                6,
                traditional=traditional,
                base=None,
                scale=0.5,
                offset=m.array([1, 9]),
                freqs=m.array(freqs),
            )
            for m in (nv, mx)
        )
        np.testing.assert_allclose(ours, np.array(theirs), atol=1e-5)


def test_a_gguf_file_gives_the_folders_text_and_llama_cpps_logits(published, tmp_path):
    llama_cpp, file = pytest.importorskip("llama_cpp"), tmp_path / "model.gguf"
    subprocess.run([sys.executable, "-m", "bench.llama_files", published, file, "bfloat16"], check=True, cwd=ROOT)
    messages = [{"role": "user", "content": STORY[:100] + AWKWARD}]
    prompt = text.load_text(file).prompt(messages)
    assert prompt == text.load_text(published).prompt(messages)
    ours, from_folder = (Generator(loading.load_model(path)).read(prompt) for path in (file, published))
    np.testing.assert_allclose(ours, from_folder, atol=1e-3)
    theirs = llama_cpp.Llama(str(file), logits_all=True, verbose=False)
    theirs.eval(prompt)
    assert np.std(theirs.scores[len(prompt) - 1] - np.array(ours)) < 0.02 * np.std(np.array(ours))


def add_vocabulary(writer, kind):
    """Learns merges from the story, and gives the number of tokens."""
    is_pieces, learner = kind == "sentencepiece", tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace() if is_pieces else byte_level(use_regex=False)
    alphabet = [] if is_pieces else byte_level.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, max_token_length=5)
    learner.train_from_iterator([*STORY.split("\n"), *["It's  1234.50 —\n\n\t I'LL"] * 9], trainer)
    learned, fallback = json.loads(learner.to_str())["model"], [f"<0x{x:02X}>" for x in range(256)] * is_pieces
    tokens = ["<unk>", "<s>", "<|im_end|>", *fallback, *learned["vocab"]]
    writer.add_tokenizer_model("llama" if is_pieces else "gpt2")
    writer.add_tokenizer_pre("default" if is_pieces else kind)
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * len(fallback), *[1] * len(learned["vocab"])])
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in learned["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return len(tokens)


@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [("llama", "sentencepiece"), ("llama", "llama-bpe"), ("qwen2", "qwen2"), ("qwen3", "gpt-2")],
)
def test_each_kind_of_gguf_file_gives_llama_cpps_tokens_and_logits(family, vocabulary, tmp_path):
    llama_cpp, gguf, rng = pytest.importorskip("llama_cpp"), pytest.importorskip("gguf"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(file := tmp_path / "tiny.gguf", family)
    sizes = {"block_count": 1, "context_length": 512, "embedding_length": 64, "feed_forward_length": 64}
    for key, size in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 2}).items():
        writer.add_uint32(f"{family}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(2.0)
    words = add_vocabulary(writer, vocabulary)
    rows = {"attn_q": 64, "attn_k": 32, "attn_v": 32}
    layer = {
        f"{name}.weight": (rows.get(name, 64), 64) for name in (*rows, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    }
    layer |= {"attn_norm.weight": 64, "ffn_norm.weight": 64}
    layer |= {f"{name}.bias": size for name, size in rows.items() if family == "qwen2"}
    layer |= {f"attn_{x}_norm.weight": 16 for x in "qk" if family == "qwen3"}
    shapes = {"token_embd.weight": (words, 64), "output.weight": (words, 64), "output_norm.weight": 64}
    for name, shape in (shapes | {f"blk.0.{name}": shape for name, shape in layer.items()}).items():
        writer.add_tensor(name, rng.normal(0, 1 if isinstance(shape, int) else 0.2, shape).astype("f"))
    if vocabulary == "llama-bpe":
        writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, 8, dtype="f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    theirs, tokenizer = llama_cpp.Llama(str(file), logits_all=True, verbose=False), text.load_text(file).tokenizer
    tokens = tokenizer.encode(sample := STORY[:200] + AWKWARD).ids
    assert tokens == theirs.tokenize(sample.encode(), special=True)
    assert tokenizer.decode(tokenizer.encode(plain := sample.partition("<|")[0]).ids) == plain
    theirs.eval(tokens)
    np.testing.assert_allclose(loading.load_model(file)([tokens])[0], theirs.scores[: len(tokens)], atol=0.05)

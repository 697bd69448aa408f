"""The GPT-2 example on the published weights, which are downloaded once."""

import runpy
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
gpt2 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "gpt2.py")))
PROMPT = "The lighthouse keeper climbed the stairs and"


@pytest.fixture(scope="module")
def folder():
    try:
        return gpt2.find_folder()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def model(folder):
    return gpt2.load_model(folder)


@pytest.fixture(scope="module")
def peer(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return pytest.importorskip("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_the_logits_of_a_long_text_agree(model, peer, tokenizer):
    tokens = [tokenizer.encode(Path(gpt2.__file__).read_text()).ids[:270]]
    np.testing.assert_allclose(
        nv.compile(model)(np.array(tokens)), peer(torch.tensor(tokens)).logits, rtol=0, atol=1e-3
    )


def test_fifty_greedy_tokens_are_the_same(model, peer, tokenizer):
    prompt = tokenizer.encode(PROMPT).ids
    theirs = peer.generate(torch.tensor([prompt]), max_new_tokens=50, do_sample=False)[0, len(prompt) :]
    assert list(islice(gpt2.Writer(model).stream(prompt), 50)) == theirs.tolist()


def test_a_prompt_has_the_same_bits_alone_in_a_batch_and_from_a_cache(model, tokenizer):
    prompt = np.array([tokenizer.encode(PROMPT).ids])
    batch, caches = np.random.default_rng(0).integers(50257, size=(3, 12)), model.make_caches()
    batch[1, : prompt.size] = prompt
    alone = model(prompt)
    assert_same(nv.compile(model)(batch)[1:2, : prompt.size], alone)
    assert_same(nv.concatenate([model(prompt[:, :-1], caches), model(prompt[:, -1:], caches)], 1), alone)


def test_the_commands_fine_tune_and_stream(folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("The lighthouse keeper feeds eleven purple geese. " * 20)
    shared = ["--model", str(folder), "--adapter", str(tmp_path / "geese.safetensors")]
    sizes = ["--steps=15", "--batch-size=1", "--length=16", "--learning-rate=0.003"]
    gpt2.main(["finetune", str(tmp_path / "text.txt"), *sizes, *shared])
    gpt2.main(["generate", "The lighthouse keeper", "--tokens=5", "--temperature=0.1", *shared])
    assert capsys.readouterr().out.endswith("The lighthouse keeper feeds eleven purple geese\n")

"""The GPT-2 example on the published weights, which are downloaded once."""

import copy
from itertools import islice

import numpy as np
import pytest
from helpers import assert_same, example

import nuvec as nv

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
gpt2 = example("gpt2.py")
PROMPT = "The lighthouse keeper climbed the stairs and"
STORY = (
    f"{PROMPT} lit the lamp, as he had done every evening for thirty years. Far below, the tide was turning, and the "
    "last fishing boats were making for the harbour. He wrote the time and the weather in his book, put the kettle on "
    "the stove, and sat down by the window to wait for the storm that the radio had promised. "
    "It came a little after midnight. First the wind rose, then rain began to strike the glass, and soon he could no "
    "longer see the rocks at all. Around two o'clock he noticed a small green light to the north, where no ship should "
    "have been. He called the coast guard, who told him that a yacht with three people on board had been missing since "
    "noon. For an hour he gave them its bearing every five minutes, until the lifeboat reported that it had a rope "
    "across. By morning the sky was clear and the gulls were back on the railing. His sister arrived with the post and "
    "a basket of eggs, and asked whether anything had happened during the night. He thought about it while he cut the "
    "bread, and said that one of the shutters had come loose and would need a new hinge before winter. She promised to "
    "bring one from the village on Friday, if the road was open by then."
)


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
    tokens = [tokenizer.encode(STORY).ids]
    assert len(tokens[0]) > 256  # so that attention runs in a loop
    error = np.abs(np.asarray(nv.compile(model)(np.array(tokens))) - peer(torch.tensor(tokens)).logits.numpy()).max()
    print("largest difference of the logits:", error)
    assert error < 1e-3


def test_where_float32_is_unstable_the_error_is_of_the_size_of_pytorchs(model, peer, tokenizer):
    """On a text that repeats, PyTorch's own logits are more than 1e-3 from those in float64."""
    tokens = torch.tensor([tokenizer.encode(STORY).ids[:75] * 2])
    exact = copy.deepcopy(peer).double()(tokens).logits.numpy()
    ours, theirs = np.asarray(nv.compile(model)(tokens.numpy())), peer(tokens).logits.numpy()
    print("errors:", np.abs(ours - exact).max(), np.abs(theirs - exact).max())
    assert np.std(ours - exact) < 4 * np.std(theirs - exact)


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

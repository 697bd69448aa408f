"""The notebooks run, with the assertions in their cells, and their stored outputs are fit to be read."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import nuvec as nv

DOCS = Path(__file__).parents[2] / "docs"
NOTEBOOKS = sorted((DOCS / "tutorials").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def executed(path, **environment):
    return runpy.run_path(str(DOCS / "tutorials" / "refresh.py"))["executed"](path, **environment)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def clean_text(notebook):
    """All that a notebook printed, once it is known to have run in order, with a plot and no warning."""
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    text = "\n".join("".join(output.get("text") or output["data"]["text/plain"]) for output in outputs)
    assert "Warning:" not in text
    return text


@pytest.fixture
def tiny_gpt2(tmp_path):
    """A folder like the published one, with random weights and a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    gpt2 = SimpleNamespace(**runpy.run_path(str(DOCS / "examples" / "gpt2.py")))
    config = {"vocab_size": 256, "n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config |= {"layer_norm_epsilon": 1e-5, "model_type": "gpt2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    nv.save(tmp_path / "model.safetensors", nv.tree.map_with_path(gpt2.transposed, gpt2.Gpt2(config)).parameters())
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@each_notebook
def test_a_notebook_runs(path, request):
    environment = {"GPT2_MODEL": str(request.getfixturevalue("tiny_gpt2"))} if "gpt2" in path.stem else {}
    text = clean_text(executed(path, **environment))
    if "compile" in path.stem:  # an error and the profiler name cells as tracebacks do
        assert re.search(r"\(at Cell In\[\d+\], line 4\)", text)
        assert re.search(r"Cell In\[\d+\], line 5  weights = nv.softmax", text)


@pytest.mark.long
def test_the_published_gpt2_learns_the_text():
    assert "The lighthouse keeper counts gulls on Monday" in clean_text(executed(DOCS / "tutorials" / "6-gpt2.ipynb"))


@each_notebook
def test_the_stored_outputs_are_small_and_name_no_local_path(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    assert not re.search(r"(^|[\s(])(/\w+/|[A-Z]:\\)", clean_text(notebook))
    assert not [out for cell in code_cells(notebook) for out in cell["outputs"] if out.get("name") == "stderr"]
    assert path.stat().st_size < 150_000

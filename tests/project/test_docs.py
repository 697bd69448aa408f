"""The manual's Python blocks run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

import nuvec as nv

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p)], ids=lambda p: p.name)
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python(python_blocks(page) + "\nprint('done')").endswith("done\n")


def test_the_architecture_page_shows_what_its_call_prints():
    page = ROOT / "docs" / "architecture.md"
    names = {}
    exec(python_blocks(page), names)
    assert f"```text\n{names['slope'].explain(names['w'], names['x'])}\n```" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("library", "imports"),
    [
        ("NumPy", ""),
        pytest.param("JAX", "import jax; from jax import lax, numpy as jnp", marks=pytest.mark.long),
        pytest.param("PyTorch", "import torch; torch.compiler.set_stance('force_eager')", marks=pytest.mark.long),
        pytest.param("MLX", "import mlx.core as mx", marks=pytest.mark.long),
    ],
)
def test_each_librarys_spelling_gives_our_values(library, imports):
    pytest.importorskip({"NumPy": "numpy", "JAX": "jax", "PyTorch": "torch", "MLX": "mlx"}[library])
    section = (ROOT / "docs" / "coming-from.md").read_text(encoding="utf-8").split("\n## ")[1]
    heading, _, *rows = ([cell.strip(" `") for cell in row.split("|")] for row in re.findall(r"\|.*", section))

    def values(column):
        names = {"nv": nv, "np": np, "a": np.arange(6, dtype=np.float32).reshape(2, 3), "f": lambda x: (x * x).sum()}
        exec(imports, names)
        cells = [row[heading.index(column)] for row in rows if row[heading.index(library)]]
        names["x"] = eval(cells[0], names)
        return [eval(cell, names).tolist() for cell in cells]

    assert values(library) == values("nuvec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

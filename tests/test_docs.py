"""The manual's Python blocks run, its links lead somewhere, and the reference lists what is exported."""

import re
from inspect import ismodule
from pathlib import Path

import pytest
from helpers import run_python

import nuvec as nv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [nv, nv.nn.init, nv.nn.losses, *(value for name in nv.__all__ if ismodule(value := getattr(nv, name)))]


def python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p) and p.name != "gpu.md"], ids=lambda p: p.name)
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python(python_blocks(page) + "\nprint('done')").endswith("done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_lists_exactly_the_exported_names(module):
    sections = (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith(f"`{module.__name__}`\n"))
    assert set(re.findall(r"`(\w+)`", section.partition("\n")[2])) == set(module.__all__)

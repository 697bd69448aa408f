"""The examples print what they show."""

import builtins
import doctest

import pytest

from api.examples import EXAMPLES, parsed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(builtins, "_", None, raising=False)  # doctest leaves the last result there
    report = []
    results = doctest.DocTestRunner(verbose=False).run(parsed(name), out=report.append)
    assert results.attempted and not results.failed, "".join(report)

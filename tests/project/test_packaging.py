"""The set-up script, with its subprocesses recorded rather than run, and what the package needs to be imported."""

import importlib.util
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

import nuvec as nv

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PROJECT = SETTINGS["project"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("run", ROOT / "run.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT, module.calls, module.failing = tmp_path, [], set()
    (tmp_path / "pyproject.toml").write_text("first")

    def call(command, cwd):
        module.calls.append(command[-1] if command[2] == "pip" else command[2])
        module.last = command
        if command[2] == "venv":
            python = module.interpreter(Path(command[3]))
            python.parent.mkdir(parents=True)
            python.touch()
            python.with_name("pip").touch()
        return 3 if module.calls[-1] in module.failing else 0

    monkeypatch.delenv("NUVEC_VENV", raising=False)
    monkeypatch.setattr(module.subprocess, "call", call)
    return module


def test_set_up_runs_once_and_again_when_the_project_changes(script):
    script.main(["train"])
    script.main(["train", "--epochs", "2"])
    assert script.last == [str(script.interpreter(script.ROOT / ".venv")), "-m", "nuvec.demo", "--epochs", "2"]
    (script.ROOT / "pyproject.toml").write_text("second")
    script.main(["train"])
    assert script.calls == ["venv", ".[demo]", "nuvec.demo", "nuvec.demo", ".[demo]", "nuvec.demo"]


def test_a_failed_install_stops_the_job_and_is_tried_again(script):
    script.failing = {".[bench]"}
    with pytest.raises(SystemExit, match="Could not install"):
        script.main(["bench"])
    script.failing = {"bench"}
    assert script.main(["bench"]) == 3
    assert script.calls == ["venv", ".[bench]", ".[bench]", ".[bench-llama]", "bench"]


@pytest.mark.parametrize(("platform", "extras"), [("linux", [".[test]", ".[test-cuda]"]), ("darwin", [".[test]"])])
def test_the_tests_run_with_or_without_the_cuda_extra(script, monkeypatch, platform, extras):
    monkeypatch.setattr(sys, "platform", platform)
    script.failing = {".[test-cuda]"}
    assert script.main(["test"]) == 0
    assert script.calls == ["venv", *extras, "pytest"]


def test_an_unknown_job_prints_the_usage_and_sets_nothing_up(script, capsys):
    assert script.main(["tarin"]) == 2
    assert "python run.py train" in capsys.readouterr().err and not script.calls


def test_the_project_file_agrees_with_the_code(script):
    assert PROJECT["version"] == nv.__version__
    assert {extra for extra, _ in script.JOBS.values()} <= PROJECT["optional-dependencies"].keys()


def test_the_package_works_without_its_extras():
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["sklearn", "tqdm", "scipy", "safetensors", "cuda", "jax", "torch"]))
        import nuvec as nv, nuvec.demo
        print(nv.nn.relu(nv.array([-1.0, 2.0])).tolist())
    """
    assert run_python(source).strip() == "[0.0, 2.0]"


def test_the_package_describes_its_surroundings(tmp_path):
    (tmp_path / "any.kernel").write_bytes(bytes(1 << 20))
    source = "import runpy; runpy.run_module('nuvec', run_name='__main__')"
    printed = run_python(source, NUVEC_CACHE_DIR=str(tmp_path), NUVEC_CACHE_SIZE="8M", NUVEC_NUM_THREADS="3")
    wanted = [f"{nv.__version__}, in", f"numpy {np.__version__}", "threads: 3", f"{tmp_path}, 1.0 of 8 MiB, entries: 1"]
    assert [part for part in wanted if part not in printed] == [] and re.search(r"^(GPU|gpu\(0\))", printed, re.M)


def test_the_description_links_to_no_file_of_the_repository():
    text = (ROOT / "README.md").read_text(encoding="utf-8") + "![a](a.svg) [b](b.md#c) [kept](https://example.com/)"
    for rule in SETTINGS["tool"]["hatch"]["metadata"]["hooks"]["fancy-pypi-readme"]["substitutions"]:
        text = re.sub(rule["pattern"], rule["replacement"], text)
    prose = re.sub(r"(?s)```.*?```", "", text)
    assert prose.endswith(" b [kept](https://example.com/)") and not re.findall(r"\]\((?!https:).*", prose)

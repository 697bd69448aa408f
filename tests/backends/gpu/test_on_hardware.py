"""The runner behind `python run.py gpu`."""

import os
import subprocess
import sys
import time

import pytest

import nuvec as nv
from gpu import on_hardware
from gpu.targets import needs_extra

SAMPLE = """
import os, pytest
@pytest.mark.parametrize("name", ["a b", "a b c"])
def test_passes(name): print("noise")
def test_fails(): raise ValueError("wrong bits")
def test_skips(): pytest.skip()
def test_crashes(): os._exit(3)
def test_follows(): pass
"""


def test_each_test_gets_its_own_outcome_and_a_crash_spares_the_next(tmp_path, monkeypatch):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    monkeypatch.setattr(on_hardware, "ROOT", tmp_path)
    names = ["passes[a b]", "passes[a b c]", "fails", "skips", "crashes", "follows"]
    tests = [f"test_sample.py::test_{name}" for name in names]
    outcomes, errors = on_hardware.run_tests(on_hardware.Runner(tmp_path), tests, time.monotonic() + 120, 2)
    assert list(map(outcomes.get, tests)) == ["passed", "passed", "failed", "skipped", "failed", None]
    assert (errors[tests[2]], errors[tests[4]]) == ("ValueError: wrong bits", "its process ended with status 3")


def test_nothing_runs_past_the_deadline(tmp_path):
    commands = [["-c", "import time; time.sleep(3600)"], ["-c", "print('too late')"]]
    assert on_hardware.Runner(tmp_path).run(commands, time.monotonic() + 0.2) == [(None, "")] * 2


def job(folder, *options, simulated):
    command = [sys.executable, on_hardware.ROOT / "run.py", "gpu", "--logs", folder, *options]
    return subprocess.run(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": simulated}, capture_output=True, text=True)


@pytest.mark.long
def test_without_a_gpu_it_says_what_is_missing(tmp_path):
    if len(nv.devices()) > 1:
        pytest.skip("there is a GPU")
    done = job(tmp_path, simulated="0")
    assert done.returncode == 1 and "install" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.long
@needs_extra
def test_a_rehearsal_in_the_simulator(tmp_path):
    done = job(tmp_path, "-k", "transfers or users_cuda_kernel", simulated="1")
    assert done.returncode == 0 and "| tanh-GELU |" in done.stdout and "\n4 passed, in" in done.stdout, done.stdout

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

from nuvec.backends.disk_cache import cached_code

PROGRAM = """
import sys, nuvec as nv
print(nv.compile(lambda x: (x * x).sum())(nv.arange(100.0)).item(), "numba" in sys.modules)
"""
COMPILED, LOADED = "328350.0 True\n", "328350.0 False\n"


def test_a_warm_cache_needs_no_numba_and_a_damaged_one_heals(tmp_path):
    def run():
        return run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path))

    assert (run(), run()) == (COMPILED, LOADED)
    for keep, path in enumerate(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * (keep % 2) // 2])
    assert (run(), run()) == (COMPILED, LOADED)


def test_a_new_kernel_needs_no_numba_once_the_shell_is_on_disk(tmp_path):
    assert run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path)) == COMPILED
    before = len(list(tmp_path.iterdir()))
    assert run_python(PROGRAM.replace("(x * x)", "abs(x * x)"), NUVEC_CACHE_DIR=str(tmp_path)) == LOADED
    assert len(list(tmp_path.iterdir())) > before


def test_another_cpu_gets_its_own_code(tmp_path):
    assert run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path)) == COMPILED
    assert run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic") == COMPILED


def test_eight_processes_share_one_cold_cache(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path)), range(8)))
    assert set(outputs) <= {COMPILED, LOADED}
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_a_folder_that_cannot_be_made_only_costs_a_compile(tmp_path):
    (tmp_path / "file").write_text("")
    assert run_python(PROGRAM, NUVEC_CACHE_DIR=str(tmp_path / "file" / "cache")) == COMPILED


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_any_change_of_the_key_or_the_file_rebuilds(folder):
    assert cached_code(["source", "1.0"], lambda: b"first") == b"first"
    assert cached_code(["source", "1.0"], lambda: b"second") == b"first"
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes().replace(b"first", b"fixst"))
    assert cached_code(["source", "1.0"], lambda: b"third") == b"third"
    assert cached_code(["source", "1.1"], lambda: b"fourth") == b"fourth"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def write_half(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(folder), "write_bytes", write_half)
    assert cached_code(["source"], lambda: b"code") == b"code"
    assert not list(folder.iterdir())

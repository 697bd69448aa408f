import os
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

import nuvec as nv
from nuvec._backends import disk_cache
from nuvec._backends.cpu import codegen
from nuvec._backends.disk_cache import cached_code

PROGRAM = """
import sys, nuvec as nv
print(nv.compile(lambda x: (x * x).sum())(nv.arange(100.0)).item(), "numba" in sys.modules)
"""
COMPILED, LOADED = "328350.0 True\n", "328350.0 False\n"
STRANGER = 54_321

pytestmark = pytest.mark.filterwarnings("error")
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("NUVEC_CACHE_SIZE", raising=False)
    (tmp_path / "kernels").mkdir(0o700)
    return tmp_path / "kernels"


def entries(folder):
    return set(folder.glob("*.kernel"))


def is_cached(name):
    """Afterwards it is, if the cache works."""
    built = []
    assert cached_code([str(name)], lambda: built.append(name) or f"code {name}".encode()) == f"code {name}".encode()
    return not built


def added(folder, name, age=0):
    before = entries(folder)
    assert not is_cached(name)
    (path,) = entries(folder) - before
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_a_warm_cache_needs_no_numba_and_a_damaged_one_heals(folder):
    assert (run_python(PROGRAM), run_python(PROGRAM)) == (COMPILED, LOADED)
    for keep, path in enumerate(folder.iterdir()):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * (keep % 2) // 2])
    assert (run_python(PROGRAM), run_python(PROGRAM)) == (COMPILED, LOADED)


def test_numbas_switches_for_debugging_do_not_reach_kernels(folder):
    assert run_python(PROGRAM, NUMBA_DISABLE_JIT="1", NUMBA_DEBUGINFO="1", NUMBA_OPT="0") == COMPILED


def test_a_changed_recipe_is_compiled_anew_and_needs_no_numba(folder):
    program = """
        import sys, nuvec as nv
        from nuvec._core.scalar import coefficients
        {}
        print(nv.exp(nv.linspace(0.1, 0.3, 99)).sum().item(), "numba" in sys.modules)
    """
    value, _ = run_python(program.format("")).split()
    change = "coefficients.EXP[nv.float32] = [c * 2 for c in coefficients.EXP[nv.float32]]"
    changed, imported_numba = run_python(program.format(change)).split()
    assert float(changed) > float(value) + 1 and imported_numba == "False"


def test_another_cpu_gets_its_own_code(folder):
    assert run_python(PROGRAM) == COMPILED
    assert run_python(PROGRAM, NUMBA_CPU_NAME="generic") == COMPILED


@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_another_version_gets_its_own_code(package, monkeypatch):
    before, real = codegen.toolchain(), disk_cache.package_version
    assert __import__(package).__version__ in real(package)
    monkeypatch.setattr(codegen, "package_version", lambda name: "99.0" if name == package else real(name))
    assert codegen.toolchain.__wrapped__() != before


def test_eight_processes_share_one_cold_cache_and_then_a_full_one(folder):
    crowding = """
import os
from nuvec._backends.disk_cache import cached_code
os.environ["NUVEC_CACHE_SIZE"] = "160K"
for n in range(300):
    code = str(n * 7 % 100).encode() * 500
    assert cached_code([str(code)], lambda: code) == code
"""
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(run_python, [PROGRAM + crowding] * 8))
    assert set(outputs) <= {COMPILED, LOADED}
    assert {path.suffix for path in folder.iterdir()} == {".kernel", ".tally"}
    assert 0 < len(entries(folder)) <= 2 * 40  # the count may miss what is written during a sweep


def test_a_folder_that_cannot_be_made_only_costs_a_compile(folder, monkeypatch):
    (folder / "file").write_text("")
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(folder / "file" / "cache"))
    assert not is_cached("a") and not is_cached("a")


def test_a_user_without_a_home_gets_no_folder_named_tilde(tmp_path, monkeypatch):
    for name in ("NUVEC_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    assert not is_cached("a") and not list(tmp_path.iterdir())


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    def refusing(path, flags, *rest, real=os.open):
        if flags & os.O_CREAT:
            raise OSError(30, "Read-only file system")
        return real(path, flags, *rest)

    path = added(folder, "old")
    monkeypatch.setattr(os, "open", refusing)  # modes would not stop root
    monkeypatch.setattr(os, "utime", lambda path: refusing(path, os.O_CREAT))
    assert is_cached("old") and not is_cached("new") and entries(folder) == {path}


def test_any_change_of_the_key_or_the_file_rebuilds(folder):
    path, other = added(folder, "a"), added(folder, "b")
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [*flipped, *(good[:at] for at in range(len(good))), good + b"\0", other.read_bytes()]:
        path.write_bytes(damaged)
        assert not is_cached("a") and path.read_bytes() == good


@needs_modes
def test_a_full_disk_leaves_nothing_behind_and_a_kill_nothing_that_lasts(folder):
    """The system cuts the write short, and then fails it or ends the process."""
    printed = run_python("""
        import os, resource, signal
        from nuvec._backends.disk_cache import cached_code
        def write():
            assert cached_code(["source"], lambda: bytes(99_999)) == bytes(99_999)
        def show():
            print([name.split(".")[1] for name in os.listdir(os.environ["NUVEC_CACHE_DIR"])])
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, 5_000))
        write(), show()
        if not os.fork():
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            write()
        assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
        show()
    """)
    assert printed.split() == ["[]", "['partial']"]
    assert cached_code(["source"], lambda: b"whole") == cached_code(["source"], lambda: b"again") == b"whole"
    assert not list(folder.glob("*.partial"))


def test_a_day_later_stale_partial_files_are_gone(folder, monkeypatch):
    stale, fresh = (added(folder, name).rename(folder / f"{name * 40}.partial") for name in "ab")
    tomorrow = time.time() + 25 * 3600
    os.utime(fresh, (tomorrow, tomorrow))
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    added(folder, "c")
    assert fresh.exists() and not stale.exists()


@needs_modes
@pytest.mark.parametrize("umask", [0o000, 0o002, 0o777])
def test_folders_and_files_are_private_whatever_the_umask(folder, umask, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(folder / "new" / "newer"))
    before = os.umask(umask)
    try:
        assert not is_cached("a") and is_cached("a")
    finally:
        os.umask(before)
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")) == [0o600, 0o600, 0o700, 0o700]


def assert_refused(folder, advice):
    """For a cache that holds "old"."""
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    with pytest.warns(RuntimeWarning, match=f"is not used.*{advice}.*NUVEC_CACHE_DIR") as caught:
        assert not any(map(is_cached, ["old", "new", "new"]))
    assert len(caught) == 1 and {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@needs_modes
@pytest.mark.parametrize(("mode", "advice"), [(0o770, "chmod 700"), (0o702, "chmod 700"), (0o1777, "inside it")])
def test_a_folder_that_others_can_write_to_is_refused(folder, mode, advice):
    added(folder, "old", age=60)
    folder.chmod(mode)
    assert_refused(folder, advice)
    folder.chmod(0o755)
    assert is_cached("old")


@needs_modes
def test_a_folder_of_another_user_is_refused(folder, monkeypatch):
    added(folder, "old", age=60)
    if os.geteuid() == 0:
        os.chown(folder, STRANGER, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    assert_refused(folder, "another user")


@needs_modes
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o775])
def test_a_link_is_followed_and_a_parent_open_to_all_must_be_sticky(folder, mode, monkeypatch):
    inner = folder / "shared" / "cache"
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(inner))
    added(inner, "old", age=60)
    inner.parent.chmod(mode)
    (folder / "link").symlink_to(inner)
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(folder / "link"))
    if mode == 0o777:
        assert_refused(inner, r"chmod \+t")
    else:
        assert is_cached("old")


@needs_modes
@pytest.mark.parametrize("flaw", ["mode", "owner"])
def test_files_that_others_could_change_are_not_run(folder, flaw):
    if flaw == "owner" and os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    for name in "ab":
        path = added(folder, name)
        path.chmod(0o666) if flaw == "mode" else os.chown(path, STRANGER, -1)
    with pytest.warns(RuntimeWarning, match="not run") as caught:
        assert [*map(is_cached, "abab")] == [False, False, True, True]
    assert len(caught) == 1


@needs_modes
def test_a_link_or_a_pipe_is_no_entry(folder):
    link, pipe = added(folder, "a"), added(folder, "b")
    link.symlink_to(link.rename(folder / "elsewhere"))
    pipe.unlink()
    os.mkfifo(pipe, 0o600)
    assert [*map(is_cached, "abab")] == [False, False, True, True]


def test_the_least_recently_used_go_first_and_only_a_full_cache_is_listed(folder, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_SIZE", "40K")
    paths = [added(folder, 0, age=100)]
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_sweep", None)
        paths += [added(folder, n, age=100 - n) for n in range(1, 10)]
        assert is_cached(0)
    newest = added(folder, 10)
    assert entries(folder) == {paths[0], *paths[4:], newest}
    for n in range(11, 50):
        assert not is_cached(n) and len(entries(folder)) <= 10


def test_a_users_own_files_are_never_removed(folder, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_SIZE", "20K")
    ours = added(folder, "ours").read_bytes()
    own = {"notes.txt": b"", "my.kernel": ours, "f" * 40 + ".kernel": b"mine", "f" * 40 + ".partial": b"mine"}
    for name, content in own.items():
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 0))
    assert not any(map(is_cached, [*range(20), "ours"]))
    assert {name: (folder / name).read_bytes() for name in own} == own


@pytest.mark.parametrize(
    ("text", "size"), [("", 1 << 30), ("12345", 12_345), (" 500m ", 500 << 20), ("1.5 GiB", 3 << 29), ("2KB", 2048)]
)
def test_sizes_have_several_spellings(text, size, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_SIZE", text)
    assert disk_cache.size_limit() == size


@pytest.mark.parametrize("text", ["-1", "lots", "1e9", "5 MM", "nan", "G"])
def test_a_bad_size_is_an_error(folder, text, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_SIZE", text)
    with pytest.raises(nv.Error, match=f"NUVEC_CACHE_SIZE: must be.*500M.*{text}"):
        is_cached("a")


def test_a_size_of_zero_turns_the_cache_off(folder, monkeypatch):
    path = added(folder, "a")
    monkeypatch.setenv("NUVEC_CACHE_SIZE", "0")
    assert not is_cached("a") and not is_cached("b") and entries(folder) == {path}

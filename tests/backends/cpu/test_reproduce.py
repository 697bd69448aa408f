"""`python -m nuvec.reproduce` prints the same on every setting and target."""

import contextlib
import io
import json
import re
from pathlib import Path

import mpmath
import pytest
from helpers import run_python

import nuvec as nv
from nuvec import reproduce
from nuvec._backends.cpu.kernels.gemm.blocked import blocked_kernel
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import PARALLEL_NS
from nuvec._backends.cpu.runtime.table import Table
from nuvec._backends.cpu.target import target
from nuvec._core.scalar import float_tools

STEPS = ["--steps", "3"]  # a compiled step traces on its first call, and writes in place from its second


def printed(*options):
    threads = nv.get_num_threads()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            reproduce.main(options)
    finally:
        nv.set_num_threads(threads)
    return output.getvalue()


def hashes(output):
    return dict(re.findall(r"^(\w+) +([0-9a-f]{32})\b", output, re.MULTILINE))


@pytest.fixture(scope="module")
def reference():
    return printed(*STEPS, "--threads", "2")


@pytest.mark.parametrize("threads", ["1", "2", "7"])
@pytest.mark.parametrize("way", [[], ["--uncompiled"]], ids=["compiled", "uncompiled"])
def test_compiling_and_threads_change_no_hash(reference, way, threads):
    assert printed(*STEPS, *way, "--threads", threads) == reference


@pytest.mark.parametrize(
    ("cpu", "needs", "vector_bytes"),
    [("", "avx512f", 64), ("haswell", "avx,avx2,fma,f16c,bmi2", 32), ("nehalem", "sse4.2", 16)],
    ids=["AVX-512", "AVX2", "no fma"],
)
def test_the_target_changes_no_hash(reference, cpu, needs, vector_bytes):
    if not all(map(target().has, needs.split(","))):
        pytest.skip(f"this CPU lacks {needs}")
    source = f"""
        import runpy, sys
        from nuvec._backends.cpu.target import target
        assert target().vector_bytes == {vector_bytes}
        sys.argv[1:] = {STEPS}
        runpy.run_module("nuvec.reproduce", run_name="__main__")
    """
    narrower = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": "+" + needs.replace(",", ",+")} if cpu else {}
    assert run_python(source, timeout=600, **narrower) == reference


def test_the_models_learn_and_each_has_a_hash_of_its_own(reference):
    longer = printed("--steps", "20")
    assert list(hashes(reference)) == ["mlp", "cnn", "transformer", "overall"]
    assert len({*hashes(reference).values(), *hashes(longer).values()}) == 8
    early, late = (map(float, re.findall(r"loss (\S+)", output)) for output in (reference, longer))
    assert [after < before for before, after in zip(early, late, strict=True)] == [True] * 3


def test_the_hashes_are_the_releases(monkeypatch):
    """If this fails on purpose, put the new ones in `RELEASE_HASHES`."""
    assert printed().endswith("These are the release's own hashes.\n")
    monkeypatch.setitem(reproduce.RELEASE_HASHES, "cnn", "another")
    monkeypatch.setattr(reproduce, "report", lambda *_, **__: reproduce.RELEASE_HASHES | {"cnn": "ours"})
    with pytest.raises(SystemExit, match=r"DIFFERENT from the release: cnn should give another\."):
        printed()


def test_one_bit_of_one_weight_changes_the_hash(reference):
    def nudged():
        model = reproduce.mlp()
        weight = model.layers[0].weight
        weight[0, 0] = nv.nextafter(weight[0, 0], 1)
        return model

    digest, _ = reproduce.train(reproduce.TASKS["mlp"]._replace(new_model=nudged), 3, compiled=True)
    assert digest != hashes(reference)["mlp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--steps", "0"], "at least 1"), (["--threads", "0"], "from 1 to"), (["--device", "tpu"], "invalid choice")],
)
def test_bad_options_are_refused(capsys, options, message):
    with pytest.raises(SystemExit) as refusal:
        printed(*options)
    assert message in capsys.readouterr().err + str(refusal.value)


def test_an_absent_gpu_is_explained():
    if len(nv.devices()) > 1:
        pytest.skip("there is a GPU")
    with pytest.raises(SystemExit, match="install"):
        printed("--device", "gpu")


@pytest.mark.parametrize("name", reproduce.TASKS)
def test_threads_and_blocked_products_take_part(monkeypatch, name):
    calls, add_call, blocked = [], Table.call, routine(blocked_kernel, False).address
    monkeypatch.setattr(Table, "call", lambda self, call: (calls.append(call), add_call(self, call))[1])
    reproduce.train(reproduce.TASKS[name], 1, compiled=True)
    shared = [call for call in calls if call.tasks > 1 and call.nanoseconds >= PARALLEL_NS]
    assert sum(call.nanoseconds for call in shared) > 2 / 3 * sum(call.nanoseconds for call in calls)
    assert any(call.routine.address == blocked for call in shared) or name == "cnn"  # it has convolutions instead


@pytest.fixture(scope="module")
def on_arm():
    """What the check prints with kernels laid out for ARM, and the IR and ARM assembly of each."""
    if not (target().has("f16c") or target().is_arm):
        pytest.skip("this CPU cannot convert float16 as ARM does")
    source = f"import runpy; runpy.run_path({str(Path(__file__).with_name('for_arm.py'))!r})['main']({STEPS})"
    output, _, modules = run_python(source, timeout=600).rstrip().rpartition("\n")
    return output + "\n", json.loads(modules)


def test_the_layout_for_arm_changes_no_hash(reference, on_arm):
    assert on_arm[0] == reference


def test_arm_code_uses_neon_and_fuses_only_where_asked(on_arm):
    unfused = 0
    for source, assembly in on_arm[1]:
        assert not re.search(r"\b(fast|contract|reassoc|arcp|afn|fmuladd)\b", source)
        assert bool(re.search(r"\t(fml[as]|fn?madd|fn?msub)\t", assembly)) == ("@llvm.fma." in source), source
        assert not re.search(r"\t(frecp|frsqrt)", assembly), source  # estimates
        if "@llvm.fma.v4f32" in source:
            assert re.search(r"\tfml[as]\tv\d+\.4s", assembly), source
        unfused += "@llvm.fma." not in source and "\tfmul\tv" in assembly and "\tfadd\tv" in assembly
    assert unfused >= 5
    assert any(re.search(r"\tfcvtn\tv\d+\.4h", assembly) for _, assembly in on_arm[1])  # though no feature was listed


def test_arm_kernels_call_no_libm_function_but_the_exact_remainder(on_arm):
    called = set()
    for source, assembly in on_arm[1]:
        called |= set(re.findall(r"\tbl?\t(\w+)$", assembly, re.MULTILINE)) - set(re.findall(r"@(\w+)\(", source))
    assert called - {"memcpy", "memmove", "memset"} == {"fmodf"}


def test_arm_workers_pause_and_keep_memory_in_order(on_arm):
    (driver,) = (assembly for source, assembly in on_arm[1] if "@worker(" in source)
    assert all(f"\t{instruction}" in driver for instruction in ("isb", "ldar", "ldaxr", "stlxr"))


def test_no_constant_comes_from_libm():
    inexact = r"(a?(sin|cos|tan)h?|atan2|exp(2|m1)?|log(2|10|1p)?|pow|cbrt|erfc?|l?gamma|hypot|dist)"
    found = [
        f"{file.name}: {line.strip()}"
        for file in Path(nv.__file__).parent.rglob("*.py")
        for line in file.read_text(encoding="utf-8").splitlines()
        if re.search(rf"\bc?math(\.| import .*\b){inexact}\b", line) and not re.match(r" *(>>>|\.\.\.|\"\"\")", line)
    ]
    assert found == []


def test_the_constants_are_correctly_rounded():
    with mpmath.workdps(40):
        exact = [float(mpmath.log(x)) for x in (2, 10, mpmath.pi, 2 * mpmath.pi)]
    assert exact == [float_tools.LOG_2, float_tools.LOG_10, float_tools.LOG_PI, float_tools.LOG_2PI]


def test_rounding_to_decimals_uses_the_nearest_power_of_ten():
    for places in (23, 210):  # where some libms' pow is one unit off
        power = float(f"1e{places}")
        assert nv.round(nv.array(1.2 * power, nv.float64), -places).item() == power

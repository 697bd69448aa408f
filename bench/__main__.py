"""Runs each peer in a process of its own, checks that they agree, and prints the tables of ratios.

python -m bench --cases encoder gpt:width=512,tokens=128 --peers nuvec torch --rounds 2
python -m bench --cases lstm --profile
python -m bench --cases science
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bench import models, report, science
from bench.cases import CASES, find, make_data
from bench.overheads.starting import science_first_calls
from bench.peers import PEERS, load
from bench.turns import Peer

_ROOT = Path(__file__).parent.parent
_SIZES = [1 << bits for bits in (16, 20, 22, 24, 25)]  # bytes, for which the bandwidth is measured
_GROUPS = {
    "models": [model.__name__ for model in models.HEADLINE],
    "basic": list(CASES),
    "attentions": models.ATTENTIONS,
    "science": list(science.SCIENCE),
    "science_sizes": science.OTHER_SIZES,
}
_MODEL_PEERS, _BASIC_PEERS = PEERS.keys() - {"jax", "numpy", "scipy"}, PEERS.keys() - {"onnxruntime", "scipy"}
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",  # its matmul library seems to use AVX-512 all the same
}


def _set_environment(avx2):
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they pin OpenBLAS to slower kernels, which flatters us
        os.environ.pop(name, None)
    cache = Path(tempfile.gettempdir(), "nuvec-bench-torch-avx2" if avx2 else "nuvec-bench-torch")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    os.environ.update(_AVX2 if avx2 else {})


def _python(*args, **settings):
    done = subprocess.run([sys.executable, *args], cwd=_ROOT, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(args)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _share(case, moved, seconds, limits):
    """The time that the nearer limit allows, over the time taken."""
    flops_per_second, bandwidths = limits
    arithmetic = case.flops * np.dtype(case.dtype).itemsize / 4 / flops_per_second
    memory = moved / np.interp(np.log(moved), np.log(_SIZES), bandwidths)
    return f"{max(arithmetic, memory) / seconds:.0%} {'fma' if arithmetic > memory else 'memory'}"


def _compare(name, peers, rounds, limits):
    """Peers take turns, so that a machine that drifts treats them alike."""
    case, times, first = find(name), {}, None
    for _ in range(rounds):
        for peer in peers:
            if answer := peer.turn(name):
                times.setdefault(peer.name, []).append(answer["seconds"])
                first = first or answer
                slack = case.tolerance / 10 * np.abs(first["values"]).max()
                np.testing.assert_allclose(
                    answer["values"], first["values"], case.tolerance, slack, err_msg=f"{peer.name}, {name}"
                )
    seconds = {peer: statistics.median(found) for peer, found in times.items()}
    if "nuvec" not in seconds:
        return report.Row(case, seconds, None, "")
    ratio = min((time / seconds["nuvec"] for peer, time in seconds.items() if peer != "nuvec"), default=None)
    return report.Row(case, seconds, ratio, _share(case, first["bytes"], seconds["nuvec"], limits))


def _table(names, able, options, limits):
    """Gives its lines as they come, and returns its rows."""
    rows, chosen = [], [peer for peer in options.peers if peer in able]
    if not (names and chosen):
        return rows
    yield report.table_head(chosen)
    with ExitStack() as stack:
        peers = [stack.enter_context(closing(Peer(peer, names, options.seconds))) for peer in chosen]
        for name in names:
            rows.append(_compare(name, peers, options.rounds, limits))
            yield report.table_line(rows[-1], chosen)
    yield from ("", *report.means(rows), "")
    return rows


def _speed(names, options, rows):
    limits = json.loads(_python("-m", "bench.limits", *map(str, _SIZES)))
    scientific = [name for name in names if find(name).kind == "science"]
    layered = [name for name in names if name not in (*CASES, *scientific)]
    rows += yield from _table(layered, _MODEL_PEERS, options, limits)
    rows += yield from _table([name for name in names if name in CASES], _BASIC_PEERS, options, limits)
    rows += yield from _table(scientific, {peer for name in scientific for peer in find(name).program}, options, limits)
    if "science" in options.cases and {"nuvec", "jax"} <= set(options.peers):
        yield from (*science_first_calls(scientific), "")
    rates = ", ".join(
        f"{rate / 1e9:.0f} GB/s for {size / 2**20:.2g} MiB" for size, rate in zip(_SIZES, limits[1], strict=True)
    )
    yield f"Limits: {limits[0] / 1e9:.0f} GFLOP/s of float32 fma; {rates}."


def _step_memory(options):
    if sys.platform != "linux":
        return
    yield from ("", "| Peak memory of the transformer step | The step | The whole process |", "|---|---:|---:|")
    for peer in (peer for peer in options.peers if peer not in ("numpy", "scipy", "onnxruntime")):
        peaks = _python("-m", "bench.step_memory", peer, MALLOC_MMAP_THRESHOLD_="65536").split()
        yield f"| {peer} | {' | '.join(f'{int(peak) / 2**20:.0f} MiB' for peak in peaks)} |"
    yield ""


def _memory(options):
    for mode in ("compiled", "uncompiled"):
        runs = (_python("-m", "bench.checkpoint_memory", variant, mode).split() for variant in ("plain", "checkpoint"))
        (plain, plain_sum), (saved, saved_sum) = ((int(peak), float(total)) for peak, total in runs)
        np.testing.assert_allclose(saved_sum, plain_sum, 1e-5)
        peaks = f"{plain >> 20} MiB, with checkpoint {saved >> 20} MiB"
        yield (f"Peak memory of a 32-block net's gradient, {mode}: {peaks} ({saved / plain:.2f})")


def _llama(options):
    if find_spec("llama_cpp"):
        yield from (*_python("-m", "bench.llama").splitlines(), "")
    else:
        yield from ("The language model is left out: it needs `pip install '.[bench-llama]'`.", "")


def _profile(name):
    import nuvec as nv

    (convert, build), (weights, batches) = load("nuvec"), make_data(name, 1)
    run, inputs = build(name, [convert(array) for array in weights]), [convert(array) for array in batches[0]]
    for _ in range(3):
        run(*inputs)
    with nv.profile() as profile:
        for _ in range(5):
            run(*inputs)
    print(f"{find(name).title}, 5 calls", profile, sep="\n")


_EXTRAS = {"llama": _llama, "step_memory": _step_memory, "memory": _memory}


def main():
    parser = argparse.ArgumentParser("python -m bench", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    known = f"a case, one with other sizes, or {', '.join([*_GROUPS, *_EXTRAS])}"
    parser.add_argument("--cases", nargs="+", default=["models", "science", "basic", *_EXTRAS], help=known)
    parser.add_argument("--profile", action="store_true", help="print the times of nuvec's kernels instead")
    parser.add_argument("--first-calls", action="store_true", help="time only first calls, of cases of science")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of the rounds' medians")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each case, peer and round")
    parser.add_argument("--avx2", action="store_true", help="hold nuvec and its peers to AVX2")
    parser.add_argument("--write", type=Path, metavar="STEM", help="write the table to STEM.md and a plot to STEM.svg")
    options = parser.parse_args()
    _set_environment(options.avx2)
    names = [name for word in options.cases if word not in _EXTRAS for name in _GROUPS.get(word, [word])]
    names = list(dict.fromkeys(names))
    try:
        list(map(find, names))
    except ValueError as error:
        parser.error(str(error))
    if options.profile:
        for name in names:
            _profile(name)
        return
    if options.first_calls:
        print(*science_first_calls([name for name in names if find(name).kind == "science"]), sep="\n")
        return
    rows, lines = [], []
    parts = [extra(options) for name, extra in _EXTRAS.items() if name in options.cases]
    parts.insert("llama" in options.cases, _speed(names, options, rows) if names else [])
    for part in parts:
        for line in part:
            print(line, flush=True)
            lines.append(line)
    if options.write:
        Path(f"{options.write}.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
        Path(f"{options.write}.svg").write_text(report.plot(rows), encoding="utf-8")


if __name__ == "__main__":
    main()

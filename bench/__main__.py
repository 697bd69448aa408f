"""Runs each peer in a process of its own, checks that they agree, and prints the table of ratios."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from bench import report
from bench.cases import CASES
from bench.peers import PEERS
from bench.turns import Peer

_ROOT = Path(__file__).parent.parent
_SIZES = [1 << bits for bits in (16, 20, 22, 24, 25)]  # bytes, for which the bandwidth is measured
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
    times, first = {}, None
    for _ in range(rounds):
        for peer in peers:
            if answer := peer.turn(name):
                times.setdefault(peer.name, []).append(answer["seconds"])
                first = first or answer
                slack = 2e-5 * np.abs(first["values"]).max()
                np.testing.assert_allclose(
                    answer["values"], first["values"], 2e-4, slack, err_msg=f"{peer.name}, {name}"
                )
    seconds = {peer: statistics.median(found) for peer, found in times.items()}
    if "nuvec" not in seconds:
        return report.Row(CASES[name], seconds, None, "")
    ratio = min((time / seconds["nuvec"] for peer, time in seconds.items() if peer != "nuvec"), default=None)
    return report.Row(CASES[name], seconds, ratio, _share(CASES[name], first["bytes"], seconds["nuvec"], limits))


def _speed(options, rows):
    limits = json.loads(_python("-m", "bench.limits", *map(str, _SIZES)))
    yield report.table_head(options.peers)
    with ExitStack() as stack:
        peers = [stack.enter_context(closing(Peer(name, options.seconds))) for name in options.peers]
        for name in filter(CASES.__contains__, options.cases):
            rows.append(_compare(name, peers, options.rounds, limits))
            yield report.table_line(rows[-1], options.peers)
    yield from ("", *report.means(rows))
    rates = ", ".join(
        f"{rate / 1e9:.0f} GB/s for {size / 2**20:.2g} MiB" for size, rate in zip(_SIZES, limits[1], strict=True)
    )
    yield f"Limits: {limits[0] / 1e9:.0f} GFLOP/s of float32 fma; {rates}."


def _step_memory(options):
    if sys.platform != "linux":
        return
    yield from ("", "| Peak memory of the transformer step | The step | The whole process |", "|---|---:|---:|")
    for peer in (peer for peer in options.peers if peer != "numpy"):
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


_EXTRAS = {"step_memory": _step_memory, "memory": _memory}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *_EXTRAS], default=[*CASES, *_EXTRAS])
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of the rounds' medians")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each case, peer and round")
    parser.add_argument("--avx2", action="store_true", help="hold nuvec and its peers to AVX2")
    parser.add_argument("--write", type=Path, metavar="STEM", help="write the table to STEM.md and a plot to STEM.svg")
    options = parser.parse_args()
    _set_environment(options.avx2)
    rows, lines = [], []
    parts = [_speed(options, rows)] if CASES.keys() & options.cases else []
    for part in [*parts, *(extra(options) for name, extra in _EXTRAS.items() if name in options.cases)]:
        for line in part:
            print(line, flush=True)
            lines.append(line)
    if options.write:
        Path(f"{options.write}.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
        Path(f"{options.write}.svg").write_text(report.plot(rows), encoding="utf-8")


if __name__ == "__main__":
    main()

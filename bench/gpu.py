"""The GPU benchmark: `python -m bench.gpu`. PyTorch and JAX take part if they are installed for CUDA.

Each peer runs in a process of its own and waits for the GPU after every call. Results are checked against nuvec's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bench import cases

_ELEMENTS = 1 << 27  # ten times an H100's L2 cache
_SQUARE = 4096
_CHECKED_CALLS = 3
_SAMPLED = 1000
_RESULT = "result:"


def _benchmarks(elements, square):
    """By title: the case, the shapes of its inputs unless it has its own, and its kind of work."""
    short, long = (min(length, elements // 2) for length in (1024, 4096))
    return {
        "copy": ("copy", [(elements,)], "memory"),
        "tanh-GELU": ("gelu", [(elements,)], "memory"),
        f"softmax, rows of {short}": ("softmax", [(elements // short, short)], "memory"),
        f"softmax, long rows of {long}": ("softmax", [(elements // long, long)], "memory"),
        f"layer norm, rows of {short}": ("layer_norm", [(elements // short, short), (short,), (short,)], "memory"),
        cases.CASES["small_mlp"].title: ("small_mlp", None, "step"),
        cases.CASES["large_mlp"].title: ("large_mlp", None, "step"),
        f"float32 matmul, {square}": ("matmul", [(square, square)] * 2, "matmul"),
        f"TF32 matmul, {square}": ("matmul", [(square, square)] * 2, "tf32"),
    }


class _Nuvec:
    def __init__(self, is_dry):
        import nuvec as nv
        from bench.peers import with_nuvec

        nv.set_default_device(nv.gpu(0))
        self._nv, self._build, self.to_numpy = nv, with_nuvec.build, np.asarray

    def convert(self, array):
        return self._nv.array(array).eval()

    def wait(self, result):
        self._nv.synchronize()

    def variants(self, case, state, inputs, kind):
        if case != "copy":
            with self._nv.fast_matmul(kind == "tf32"):
                yield self._build(case, state())


class _Torch:
    def __init__(self, is_dry):
        import torch

        from bench.peers import with_torch

        self._torch, self._builders, self._is_dry = torch, with_torch, is_dry
        if not is_dry and not torch.cuda.is_available():
            raise ImportError("this PyTorch has no CUDA")

    def convert(self, array):
        return self._torch.tensor(array, device="cpu" if self._is_dry else "cuda")

    def to_numpy(self, result):
        return result.cpu().numpy()

    def wait(self, result):
        if not self._is_dry:
            self._torch.cuda.synchronize()

    def variants(self, case, state, inputs, kind):
        """A copy is the driver's, and a matmul is cuBLAS's. A step is also tried as one CUDA graph."""
        self._torch.set_float32_matmul_precision("high" if kind == "tf32" else "highest")
        if case == "copy":
            yield self._torch.empty_like(inputs[0]).copy_
        elif case == "matmul" or self._is_dry:
            yield self._builders.build_eager(case, state())
        else:
            yield self._builders.build_compiled(case, state())
            if kind == "step":
                yield self._graphed(self._builders.build_compiled(case, state()), inputs)

    def _graphed(self, step, inputs):
        """The checked calls warm it up, and the one after them captures it."""
        graph, fixed, results = self._torch.cuda.CUDAGraph(), [x.clone() for x in inputs], []

        def run(*inputs):
            for target, x in zip(fixed, inputs, strict=True):
                target.copy_(x)
            if len(results) < _CHECKED_CALLS:
                results.append(step(*fixed))
                return results[-1]
            if len(results) == _CHECKED_CALLS:
                with self._torch.cuda.graph(graph):
                    results.append(step(*fixed))
            graph.replay()
            return results[-1]

        return run


class _Jax:
    def __init__(self, is_dry):
        import jax

        from bench.peers import with_jax

        if not is_dry and jax.default_backend() != "gpu":
            raise ImportError("this JAX has no CUDA")
        self._jax, self._build = jax, with_jax.build
        self.convert, self.to_numpy, self.wait = with_jax.convert, np.asarray, jax.block_until_ready

    def variants(self, case, state, inputs, kind):
        if case != "copy":
            with self._jax.default_matmul_precision("tensorfloat32" if kind == "tf32" else "highest"):
                yield self._build(case, state())


_PEERS = {"nuvec": _Nuvec, "torch": _Torch, "jax": _Jax}


def _measure(peer, function, inputs, seconds):
    """The median time of a call, and some elements of an early result."""
    for _ in range(_CHECKED_CALLS):
        result = function(*inputs)
    values = peer.to_numpy(result).reshape(-1)
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        peer.wait(function(*inputs))
        times.append(time.perf_counter() - start)
    return statistics.median(times), values[np.linspace(0, values.size - 1, _SAMPLED).astype(int)].tolist()


def _run_peer(name, benchmarks, options):
    """Prints each result as it comes, so that a time limit or a fault loses only the rest."""
    try:
        peer = _PEERS[name](options.dry_run)
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return
    pool = np.random.default_rng(0).standard_normal(1 << 24, np.float32)
    for title, (case, shapes, kind) in benchmarks.items():
        weights, (arrays,) = cases.make_data(case, 1) if shapes is None else ([], [None])
        arrays = arrays or [np.resize(pool[number:], shape) for number, shape in enumerate(shapes)]
        inputs = [peer.convert(array) for array in arrays]

        def state(weights=weights):
            return [peer.convert(weight) for weight in weights]

        variants = peer.variants(case, state, inputs, kind)
        if measured := [_measure(peer, function, inputs, options.seconds) for function in variants]:
            print(_RESULT, json.dumps([title, min(measured)]), flush=True)


def _results_of(name, limit):
    """What a peer measured, and its exit status, which is None if it ran out of time."""
    command = [sys.executable, "-m", "bench.gpu", *sys.argv[1:], "--peer", name]
    with tempfile.TemporaryFile("w+") as output:
        try:
            status = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=output, timeout=limit).returncode
        except subprocess.TimeoutExpired:
            status = None
        output.seek(0)
        lines = [line.removeprefix(_RESULT) for line in output if line.startswith(_RESULT) and line.endswith("\n")]
    if status != 0:
        print(f"{name} {'failed' if status else 'ran out of time'} after {len(lines)} cases", file=sys.stderr)
    return dict(map(json.loads, lines)), status


def _cell(results, title, shapes, kind):
    if title not in results:
        return ""
    seconds = results[title][0]
    text = f"{seconds * 1e6:,.0f} µs"
    if kind == "memory":
        return f"{text}, {8 * np.prod(shapes[0]) / seconds / 1e9:,.0f} GB/s"
    return text if kind == "step" else f"{text}, {2 * shapes[0][0] ** 3 / seconds / 1e12:.1f} TFLOP/s"


def _report(benchmarks, results):
    """Gives whether all results agree."""
    ours, copy, all_agree = results.get("nuvec", {}), results.get("torch", {}).get("copy"), True
    print(f"| Case | {' | '.join(results)} | nuvec's speed over the best peer's | Share of a copy's bandwidth |")
    print("|---" * (len(results) + 3) + "|")
    for title, (_, shapes, kind) in benchmarks.items():
        ratio = share = ""
        if title in ours:
            seconds, values = ours[title]
            peers = [peer[title] for name, peer in results.items() if name != "nuvec" and title in peer]
            ratio, slack = f"{min(peers)[0] / seconds:.2f}" if peers else "", 2e-2 if kind == "tf32" else 1e-4
            if not all(np.allclose(values, theirs, 0, slack * np.abs(theirs).max()) for _, theirs in peers):
                ratio, all_agree = "RESULTS DIFFER", False
            share = f"{copy[0] / seconds:.0%}" if copy and kind == "memory" else ""
        cells = [_cell(peer, title, shapes, kind) for peer in results.values()]
        print(f"| {' | '.join([title, *cells, ratio, share])} |")
    return all_agree


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each case")
    parser.add_argument("--limit", type=float, default=3600, help="seconds for it all; the rest is left out")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes and peers on the CPU, for the simulator")
    parser.add_argument("--peer", choices=_PEERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    benchmarks = _benchmarks(64, 12) if options.dry_run else _benchmarks(_ELEMENTS, _SQUARE)
    if options.dry_run:
        del benchmarks[cases.CASES["large_mlp"].title]
    if options.peer:
        _run_peer(options.peer, benchmarks, options)
        return
    results, statuses, names, end = {}, {}, list(filter(find_spec, _PEERS)), time.monotonic() + options.limit
    for name in names:  # each may take most of the time that is left, since the earlier ones matter more
        share = 1 if name == names[-1] else 0.6
        results[name], statuses[name] = _results_of(name, share * (end - time.monotonic()))
    if not _report(benchmarks, {name: measured for name, measured in results.items() if measured}) or statuses["nuvec"]:
        sys.exit("nuvec failed, or its results differ from a peer's")
    if None in statuses.values():
        sys.exit(2)


if __name__ == "__main__":
    main()

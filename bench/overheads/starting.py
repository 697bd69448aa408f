"""Imports and first calls, each in a new process. As a script, it times one peer's first call of one case."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import cases, peers

CASES = ("small_mlp", "transformer")
_IMPORTS = {
    "`import numpy`": "import numpy",
    "`import nuvec`": "import nuvec",
    "the same, and a first array": "import nuvec; nuvec.ones(3)",
    "the same, and `compile`, `nn` and `optim`": "from nuvec import compile, nn, optim",
    "`import jax.numpy`": "import jax.numpy",
}


def _python(*args, **settings):
    """The numbers that it prints. Bytecode is cached, as it is for an installed package."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run(
        [sys.executable, *args],
        cwd=Path(__file__).parents[2],
        env=environment | settings,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{' '.join(args)} failed:\n{done.stdout}{done.stderr}")
    return list(map(float, done.stdout.split()))


def imports(rounds=4):
    yield "| In a new process | Seconds |\n|---|---:|"
    timed = "from time import perf_counter as now; start = now(); {}; print(now() - start)"
    times = [[_python("-c", timed.format(source))[0] for source in _IMPORTS.values()] for _ in range(rounds)]
    for title, best in zip(_IMPORTS, np.min(times, 0), strict=True):
        yield f"| {title} | {best:.2f} |"


def _cold_and_warm(peer, name, runs=2):
    """The seconds and the loss with an empty disk cache, and then with a full one. Every peer keeps all it can."""
    with tempfile.TemporaryDirectory() as folder:
        settings = dict.fromkeys(("NUVEC_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return [_python("-m", "bench.overheads.starting", peer, name, **settings) for _ in range(runs)]


def first_calls(peer="jax", names=CASES):
    yield f"| First call, seconds | Disk cache | nuvec | {peer} | {peer} / nuvec |\n|---|---|---:|---:|---:|"
    for name in names:
        runs = zip(("empty", "full"), _cold_and_warm("nuvec", name), _cold_and_warm(peer, name), strict=True)
        for cache, (own, loss), (other, other_loss) in runs:
            np.testing.assert_allclose(loss, other_loss, 1e-4)
            yield f"| {cases.CASES[name].title} | {cache} | {own:.2f} | {other:.2f} | {other / own:.2f} |"


def science_first_calls(names):
    yield "| First call from an empty cache, seconds | nuvec | jax | nuvec / jax |\n|---|---:|---:|---:|"
    for name in names:
        if "jax" in (case := cases.find(name)).program:
            own, other = (_cold_and_warm(peer, name, 1)[0][0] for peer in ("nuvec", "jax"))
            yield f"| {case.title} | {own:.2f} | {other:.2f} | {own / other:.2f} |"


def torch_first_calls():
    return first_calls("torch.compile")


def _first_call(peer, name):
    """The peer has been imported and has made its arrays. Tracing, compiling and one run are timed."""
    convert, build = peers.load(peer)
    weights, (inputs,) = cases.make_data(name, 1)
    step, inputs = build(name, list(map(convert, weights))), list(map(convert, inputs))
    start = time.perf_counter()
    result = step(*inputs)
    loss = 0 if cases.find(name).kind == "science" else float(result)  # those are compared where they are timed
    print(time.perf_counter() - start, loss)


if __name__ == "__main__":
    _first_call(*sys.argv[1:])

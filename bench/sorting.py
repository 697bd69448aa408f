"""Sorts and scans beside NumPy, JAX and PyTorch: `python -m bench.sorting [word ...]`.

Each library's best time over interleaved rounds, on data that it already holds, with the results checked equal.
"""

import sys
from importlib.util import find_spec
from time import perf_counter

import numpy as np

import nuvec as nv

ROUNDS, SECONDS_PER_ROUND = 3, 0.02

# Each op for nuvec, NumPy and JAX, which share their spelling, and then for PyTorch.
OPS = {
    "sort": (lambda xp, x: xp.sort(x), lambda x: x.sort().values),
    "argsort": (lambda xp, x: xp.argsort(x), lambda x: x.argsort()),
    "top 50": (lambda xp, x: top(xp, x, 50), lambda x: x.topk(50).values),
    "cumsum": (lambda xp, x: xp.cumsum(x, axis=-1), lambda x: x.cumsum(-1)),
    "cumsum down": (lambda xp, x: xp.cumsum(x, axis=0), lambda x: x.cumsum(0)),
    "median": (lambda xp, x: xp.median(x, axis=-1), lambda x: x.quantile(0.5, -1)),
}
CASES = [
    *((op, shape, "float32") for op in ("sort", "argsort") for shape in [(1_000_000,), (1000, 1000), (50_000, 16)]),
    *((op, (1_000_000,), "float64") for op in ("sort", "argsort")),
    *(("top 50", shape, "float32") for shape in [(50_257,), (64, 50_257)]),
    *(("cumsum", shape, "float32") for shape in [(1_000_000,), (10_000, 100)]),
    ("cumsum down", (1000, 1000), "float32"),
    ("median", (1_000_000,), "float32"),
]


def top(xp, x, k):
    if xp is np:
        return np.sort(np.partition(x, -k)[..., -k:])[..., ::-1]
    return nv.topk(x, k) if xp is nv else sys.modules["jax"].lax.top_k(x, k)[0]


def runners(op, data, peers):
    shared, for_torch = OPS[op]
    ours, compiled = nv.array(data), nv.compile(lambda x: shared(nv, x))
    found = {"nuvec": lambda: compiled(ours), "numpy": lambda: shared(np, data)}
    if "jax" in peers:
        import jax

        jax.config.update("jax_enable_x64", data.dtype == np.float64)
        held, jitted = jax.numpy.asarray(data), jax.jit(lambda x: shared(jax.numpy, x))
        found["jax"] = lambda: jitted(held).block_until_ready()
    if "torch" in peers:
        import torch

        tensor = torch.from_numpy(data)
        found["torch"] = lambda: for_torch(tensor)
    return found


def best_time(run):
    times = []
    while sum(times) < SECONDS_PER_ROUND:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)


def main(words):
    peers = [name for name in ("jax", "torch") if find_spec(name) and "--numpy" not in words]
    wanted = [word for word in words if word != "--numpy"]
    for op, shape, dtype in (case for case in CASES if not wanted or case[0].split()[0] in wanted):
        data = np.random.default_rng(0).normal(size=shape).astype(dtype)
        runs = runners(op, data, peers)
        results = [np.asarray(run()) for run in runs.values()]
        results = [np.take_along_axis(data, x, -1) if op == "argsort" else x for x in results]  # ties may differ
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], atol=0.05 * ("cumsum" in op) + 1e-7 * (op == "median"))
        ours, *theirs = np.min([[best_time(run) for run in runs.values()] for _ in range(ROUNDS)], 0)
        ratios = ", ".join(f"{name} {time / ours:.2f}x" for name, time in zip(list(runs)[1:], theirs, strict=True))
        print(f"{op}, {dtype} {shape}: {ours * 1e3:.3f} ms; {ratios}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

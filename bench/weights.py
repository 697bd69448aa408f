"""Times chains of linear layers whose weights are half floats or bytes, beside float32 and PyTorch.

    python -m bench.weights [--batches 1 8 64] [--formats bfloat16 int8] [--layers 18]

Layers of 1,024 by 4,096 and back alternate, so 18 of them hold 150 MB in half floats. Times are the best of a few
rounds, in which the contenders take turns.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import nuvec as nv
from nuvec import nn

FORMATS = ("float32", "bfloat16", "float16", "int8")
SHAPES = ((4096, 1024), (1024, 4096))
INT8_SCALE = 2.0**-6


def weights(count):
    """Small integers times a power of two, which every format holds exactly."""
    pair = [np.random.default_rng(0).integers(-2, 3, shape, np.int8) for shape in SHAPES]
    return [pair[layer % 2] for layer in range(count)]


def with_nuvec(levels, name):
    if name == "int8":
        matrices = [nv.array(q) for q in levels]

        def model(x):
            for q in matrices:
                x = x @ q.astype(nv.float32).T * INT8_SCALE
            return x
    else:
        model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in levels))
        for layer, q in zip(model.layers, levels, strict=True):
            layer.weight = nv.Param((nv.array(q).astype(nv.float32) * INT8_SCALE).astype(getattr(nv, name)).eval())
    step, dtype = nv.compile(model), nv.float32 if name == "int8" else getattr(nv, name)

    def prepare(x):
        x = nv.array(x).astype(dtype).eval()
        return lambda: step(x).eval()

    return prepare


def with_torch(levels, name):
    """Its kernel for int8 weights is fast only for bfloat16 inputs, so it is given those."""
    dtype = torch.bfloat16 if name == "int8" else getattr(torch, name)
    if name == "int8":
        layers = [(torch.tensor(q), torch.full(q.shape[:1], INT8_SCALE, dtype=dtype)) for q in levels]
    else:
        layers = [((torch.tensor(q) * INT8_SCALE).to(dtype),) for q in levels]

    @torch.inference_mode()
    def run(x):
        for layer in layers:
            x = (torch._weight_int8pack_mm if name == "int8" else functional.linear)(x, *layer)
        return x.float()

    return lambda x: partial(run, torch.tensor(x).to(dtype))


def best_times(runs, seconds):
    best, end = dict.fromkeys(runs, np.inf), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for key, run in runs.items():
            time.sleep(0.02)  # the last one's threads stop spinning
            for _ in range(2):
                start = time.perf_counter()
                run()
                best[key] = min(best[key], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256])
    parser.add_argument("--formats", nargs="+", choices=FORMATS[1:], default=FORMATS[1:])
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--seconds", type=float, default=3, help="for each batch size")
    parser.add_argument("--torch-up-to", type=int, default=1, help="the largest batch that PyTorch runs")
    options = parser.parse_args()
    levels, names = weights(options.layers), ["float32", *options.formats]
    models = {("nuvec", name): with_nuvec(levels, name) for name in names}
    if min(options.batches) <= options.torch_up_to:
        models |= {("torch", name): with_torch(levels, name) for name in names}
    print("| Batch | Weights | nuvec, ms | Over float32 | PyTorch, ms | Over PyTorch |\n|---|---|---|---|---|---|")
    for batch in options.batches:
        x = np.random.default_rng(1).standard_normal((batch, 1024), np.float32)
        runs = {key: make(x) for key, make in models.items() if key[0] == "nuvec" or batch <= options.torch_up_to}
        wanted = np.asarray(runs["nuvec", "float32"]())
        for key, run in runs.items():
            error = np.linalg.norm(np.asarray(run()).astype(np.float32) - wanted) / np.linalg.norm(wanted)
            assert error < 0.03, (key, error)
        times = best_times(runs, options.seconds)
        for name in names:
            ours, theirs = times["nuvec", name], times.get(("torch", name))
            peer = f"{theirs * 1e3:.1f} | {theirs / ours:.2f}" if theirs else " | "
            print(f"| {batch} | {name} | {ours * 1e3:.1f} | {times['nuvec', 'float32'] / ours:.2f} | {peer} |")


if __name__ == "__main__":
    main()

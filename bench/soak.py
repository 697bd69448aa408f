"""Prints the resident memory of long runs, at each tenth, and how much the last half added. Linux only.

    python -m bench.soak [scale] [name ...]

Each run has a process and an empty kernel cache of its own. A scale of 0.1 makes them a tenth as long.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import nuvec as nv
from nuvec import nn, optim

STEPS_PER_SHAPE, CAPACITY = 100, 16


def changing_shapes(step):
    """A new pair of batch and length comes every 100 steps, and each step takes one of the three newest."""
    rng = np.random.default_rng(0)
    shapes = rng.permutation([(batch, length) for batch in range(1, 43) for length in range(1, 25)]).tolist()
    data = rng.standard_normal((42, 24, 8), np.float32)

    def run(number):
        batch, length = shapes[(number // STEPS_PER_SHAPE + number % 3) % len(shapes)]
        assert math.isfinite(step(data[:batch, :length]).item())

    return run


def compiled():
    model = nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Dropout(0.1), nn.Linear(48, 8))
    opt = optim.SGD(0.1, momentum=0.9)
    opt.init(model)

    @nv.compile_mut(cache_capacity=CAPACITY)
    def step(state, x):
        model, opt = state
        loss, grads = nv.value_and_grad(lambda model: nn.losses.mse_loss(model(x), x))(model)
        opt.update(model, grads)
        return loss

    return changing_shapes(lambda x: step((model, opt), x))


def uncompiled():
    weight = nv.random.normal((8, 24))

    def step(x):
        loss, gradient = nv.value_and_grad(lambda weight: nv.tanh(x @ weight).sum())(weight)
        weight.assign(weight - 1e-6 * gradient)
        return loss

    return changing_shapes(step)


def new_integers():
    f, x = nv.compile(lambda x, n: x * n), nv.ones(8)

    def run(number):
        assert f(x, number)[0].item() == (x * number)[0].item() == number

    return run


def dropped_functions():
    def run(number):
        captured = nv.array(np.full(8_192, number, np.float32))
        f = nv.compile(lambda x: (x + captured).max())
        assert [f(captured).item() for _ in range(3)] == [2 * number] * 3

    return run


def unread_total():
    total, block = nv.zeros(100_000), np.ones(100_000, np.float32)

    def run(number):
        nonlocal total
        total += block

    return run


RUNS = {
    "compiled": (100_000, compiled),
    "uncompiled": (100_000, uncompiled),
    "integers": (10_000, new_integers),
    "functions": (5_000, dropped_functions),
    "total": (5_000, unread_total),
}


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def soak(name, scale):
    warnings.filterwarnings("ignore", ".*retraces again and again")
    steps, start = RUNS[name]
    run, tenth, sizes = start(), max(1, round(steps * scale / 10)), []
    for number in range(10 * tenth):
        run(number)
        if (number + 1) % tenth == 0:
            sizes.append(resident_mib())
    listed, added = " ".join(f"{size:.1f}" for size in sizes), max(sizes[5:]) - max(sizes[:5])
    print(f"{name}, {10 * tenth:,} steps, {time.process_time():.0f} s: {listed} MiB; the last half added {added:.1f}")


def main(scale="1", *names):
    for name in names or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", f"from bench.soak import soak; soak({name!r}, {float(scale)})"]
            subprocess.run(command, env=os.environ | {"NUVEC_CACHE_DIR": folder}, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Trains one model on any number of ranks, each on its part of every batch, and resumes from its checkpoint.

python docs/examples/data_parallel.py
mpiexec -n 3 python docs/examples/data_parallel.py --steps 200 --checkpoint run.safetensors
"""

import argparse
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import nuvec as nv
from nuvec import distributed, nn, optim

BATCH = 96  # of all ranks together

world = distributed.init()


def batch_of_this_rank(step):
    points = np.random.default_rng(step).standard_normal((BATCH, 2), np.float32)
    own = np.split(points, world.size())[world.rank()]
    return own, (own[:, 0] * own[:, 1] > 0).astype(np.int64)


@nv.compile_mut
def train_step(state, x, y):
    model, opt = state
    loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(x), y))(model)
    opt.update(model, nn.average_gradients(grads))
    return distributed.all_sum(loss) / world.size()


def train(steps, checkpoint):
    nv.random.seed(world.rank())  # each rank has its own random numbers, as dropout would need
    model, opt = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)), optim.Adam(0.02)
    opt.init(model)
    run: dict[str, Any] = {"model": model, "opt": opt}
    if world.rank() == 0 and checkpoint and checkpoint.exists():
        run = nv.load(checkpoint, like=run)
    run = distributed.broadcast(run)  # all start from rank 0's state, and only it needs the file

    for step in range(run["opt"].step.item(), steps):
        loss = train_step((run["model"], run["opt"]), *batch_of_this_rank(step))
        if world.rank() == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if world.rank() == 0 and checkpoint:
        nv.save(checkpoint, run)
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path)
    state = train(**vars(parser.parse_args()))
    checksums = distributed.all_gather(zlib.crc32(b"".join(x.tobytes() for x in nv.tree.leaves(state))))
    if world.rank() == 0:
        print("checksum of each rank's state:", *(f"{checksum:08x}" for checksum in checksums.tolist()))

"""Prints the peak bytes that the gradient of a 32-block residual net adds to the process, and a sum of it.

Arguments: "plain" or "checkpoint", then "compiled" or "uncompiled".
"""

import os
import resource
import sys

import numpy as np

import nuvec as nv

BLOCKS, BATCH, WIDTH, HIDDEN = 32, 4096, 128, 512


def block(weights, x):
    return x + nv.tanh(x @ weights[0]) @ weights[1]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(variant, mode):
    os.environ["NUVEC_CACHE_SIZE"] = "0"  # so that the warm-up below really compiles
    apply = nv.checkpoint(block) if variant == "checkpoint" else block

    def loss(net, x):
        for weights in net:
            x = apply(weights, x)
        return (x * x).mean()

    gradient = nv.compile(nv.grad(loss)) if mode == "compiled" else nv.grad(loss)
    rng = np.random.default_rng(0)
    shapes = (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    net = [[nv.array(rng.standard_normal(shape, np.float32) / 50) for shape in shapes] for _ in range(BLOCKS)]
    x = nv.array(rng.standard_normal((BATCH, WIDTH), np.float32))
    nv.eval(gradient(net[:2], x[:256]))  # so that loading the compiler does not count
    before = peak_bytes()
    grads = gradient(net, x)
    nv.eval(grads)
    print(peak_bytes() - before, sum(float(np.abs(leaf).sum()) for leaf in nv.tree.leaves(grads)))


if __name__ == "__main__":
    main(*sys.argv[1:])

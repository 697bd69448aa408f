"""Prints this machine's limits on all cores: float32 flops a second, and bytes a second for several sizes of data."""

import json
import sys
import time
from itertools import cycle

import numpy as np

import nuvec as nv
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.table import Table
from nuvec._backends.cpu.target import target

_CHAINS, _STEPS = 12, 20_000
_SECONDS = 0.2


def _best_seconds(call):
    """The lower quartile, since a limit is what the machine does when nothing disturbs it."""
    for _ in range(8):
        call()
    times, end = [], time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return np.quantile(times, 0.25)


def _fma_kernel():
    """Independent chains of fma that never leave the registers."""
    kernel, lanes = KernelBuilder(), target().vector_bytes // 4
    fn = kernel.fn
    factor = (kernel.begin & 1).convert("sitofp", "float").splat(lanes)
    chains = [fn.variable(fn.const(number + 1, "float", lanes)) for number in range(_CHAINS)]
    with fn.loop(kernel.begin * _STEPS, kernel.end * _STEPS):
        for chain in chains:
            chain.set(factor.intrinsic("fma", factor, chain.get()))
    kernel.scratch.store(sum((chain.get() for chain in chains), factor))
    return kernel.module


def flops_per_second():
    table, tasks = Table(), 16 * nv.get_num_threads()
    table.call(Call(routine(_fma_kernel), [], tasks, 1e6, target().vector_bytes))
    run = table.bind(table.scratch_bytes, 0, np.zeros(8, np.uint8))
    return tasks * _STEPS * _CHAINS * (target().vector_bytes // 2) / _best_seconds(run)


def bytes_per_second(size):
    """The faster of reading and of copying `size` bytes in all, with inputs that take turns as in the cases."""
    rates = []
    for function, elements in ((nv.sum, size // 4), (nv.negative, size // 8)):
        compiled, upcoming = nv.compile(function), cycle([nv.full(elements, 1.0).eval() for _ in range(4)]).__next__
        rates.append(size / _best_seconds(lambda: compiled(upcoming())))  # noqa: B023
    return max(rates)


if __name__ == "__main__":
    before, rates = flops_per_second(), [bytes_per_second(int(size)) for size in sys.argv[1:]]
    print(json.dumps([max(before, flops_per_second()), rates]))  # a new worker may share its caller's core for a while

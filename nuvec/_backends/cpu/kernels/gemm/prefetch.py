"""Prefetching for the micro-kernel. A prefetch is a hint that cannot fault, so it may point past an operand."""

from __future__ import annotations

from enum import IntEnum

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels.loads import CACHE_LINE

_CHUNK_BYTES = 4 * CACHE_LINE


class Reach(IntEnum):
    """The cache that a product's matrices fit in, which decides what is worth prefetching."""

    L1 = 1
    L2 = 2
    MEMORY = 3


def prefetch_to_l2(start: Value, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        (start + offset).prefetch(locality=2)


class Lookahead:
    """Brings `runs` runs of `run_bytes`, `stride` apart, into L2. A burst would stall, so it goes a chunk at a time."""

    def __init__(self, start: Value, run_bytes: Value, stride: Value, runs: Value) -> None:
        self.fn, self.run_bytes, self.stride = start.fn, run_bytes, stride
        self.run, self.offset, self.runs_left = self.fn.variable(start), self.fn.variable(0), self.fn.variable(runs)

    def advance(self) -> None:
        with self.fn.when(self.runs_left.get() > 0):
            prefetch_to_l2(self.run.get() + self.offset.get(), _CHUNK_BYTES)
            self.offset.set(self.offset.get() + _CHUNK_BYTES)
            with self.fn.when(self.offset.get() >= self.run_bytes):
                self.run.set(self.run.get() + self.stride)
                self.offset.set(0)
                self.runs_left.set(self.runs_left.get() - 1)

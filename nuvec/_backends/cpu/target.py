"""The CPU that kernels are compiled for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the host's."""

from __future__ import annotations

import os
import warnings
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from nuvec._core.base.forks import fork


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


@cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


@cache
def target() -> Target:
    with fork.lock:  # llvmlite holds a lock in each call
        cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
        features = os.environ.get("NUMBA_CPU_FEATURES")
        if features is None:
            features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
        found = Target(llvm.get_process_triple(), cpu, features)
    if found.is_arm and not features:  # LLVM lists none on macOS, but every 64-bit ARM has these
        return found._replace(features="+fp-armv8,+neon")
    if found.is_x86 and not found.has("fma"):
        warnings.warn(
            "nuvec: this CPU has no fused multiply-add. Results keep their bits, but matmul and transcendental "
            "functions run many times slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return found

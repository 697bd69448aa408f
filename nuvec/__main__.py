"""Prints what nuvec finds on this machine, as for a bug report: `python -m nuvec`."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import nuvec as nv
from nuvec._backends import disk_cache
from nuvec._backends.cpu.target import target
from nuvec._backends.cuda import driver, toolchain

_LIBRARIES = ("numba", "llvmlite", "numpy", "scipy", "ml_dtypes", "safetensors", "mpi4py")
_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512bf16", "neon")


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        if toolchain.is_simulated():
            toolchain.numba_cuda()
            yield "gpu(0)", "simulated"
        else:
            yield from ((f"gpu({n})", driver.CudaDriver(n).description()) for n in range(driver.device_count()))
    except nv.DeviceError as error:
        yield "GPU", f"none: {str(error).removeprefix('eval: ')}"


def facts() -> Iterator[tuple[str, str]]:
    yield "nuvec", f"{nv.__version__}, in {Path(nv.__file__).parent}"
    yield "Python", f"{platform.python_version()}, on {platform.platform()}"
    yield "libraries", ", ".join(toolchain.installed(*_LIBRARIES, *toolchain.TOOLS))
    cpu = target()
    yield "CPU", f"{cpu.cpu}, vectors of {8 * cpu.vector_bytes} bits, threads: {nv.get_num_threads()}"
    yield "features", " ".join(filter(cpu.has, _FEATURES))
    yield from _gpus()
    yield "kernel cache", disk_cache.description()


def main() -> None:
    argparse.ArgumentParser("python -m nuvec", description="Print versions, CPU, devices and cache.").parse_args()
    try:
        print("\n".join(f"{label:13} {text}" for label, text in facts()))
    except nv.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

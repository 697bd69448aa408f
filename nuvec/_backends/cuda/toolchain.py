"""From a kernel to a cubin: Numba and NVVM make PTX, and nvJitLink assembles it. None of it needs a driver."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module, metadata
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nuvec._backends.cuda.kernels.builder import Source
from nuvec._backends.disk_cache import cached_code
from nuvec._core.base.errors import DeviceError

Capability: TypeAlias = tuple[int, int]

INSTALL = "install the extra nuvec[cuda], with `pip install '.[cuda]'` in a clone (cuda12 for a driver older than 580)"
if sys.version_info >= (3, 15):
    INSTALL = f"numba-cuda has no wheel for Python 3.15 or later, so use Python 3.14 or earlier, and {INSTALL}"
_CUDA_13 = ("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl")
TOOLS = ("numba-cuda", "cuda-bindings", *_CUDA_13[:2], "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
_NEWEST_PTX_TARGET = (8, 0)  # kernels use nothing newer, and PTX assembles for every later GPU
_import_lock = threading.Lock()


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0").strip() not in ("", "0")


def cuda_major_version() -> int:
    """Of the wheels in use. Those of 12 and 13 have different names, and NVIDIA's loader prefers 13."""
    return 13 if installed(*_CUDA_13[:2]) else 12


def switch_to_cuda_12() -> str:
    return f"run `pip uninstall {' '.join(_CUDA_13)}`, then `pip install '.[cuda12]'` in a clone"


@cache
def numba_cuda() -> Any:
    """`numba.cuda`, ready to compile. numba-cuda 0.30 overloads `np.row_stack`, which NumPy 2.5 does not have."""
    with _import_lock:
        is_missing = "row_stack" not in vars(np)
        if is_missing:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            metadata.version("numba-cuda")  # without it, Numba has a `cuda` package of its own
            cuda = import_module("numba.cuda")
            if is_missing and not is_simulated():
                cuda.compile_ptx(lambda: None, (), cc=_NEWEST_PTX_TARGET)  # the first compilation loads the overloads
        except metadata.PackageNotFoundError:
            raise DeviceError("eval", f"a GPU needs numba-cuda; {INSTALL}") from None
        except Exception as error:
            raise _mismatch("numba-cuda could not be imported", error) from error
        finally:
            if is_missing:
                del vars(np)["row_stack"]
        return cuda


def cubin(source: Source, capability: Capability) -> bytes:
    """Machine code whose one kernel is `source.name`."""
    key = ["cubin", *_versions(), str(capability), str(source.max_threads), source.name, source.key]
    return cached_code(key, lambda: assemble([ptx(source, capability)], capability))


def ptx(source: Source, capability: Capability) -> str:
    cuda = numba_cuda()
    try:
        signature = (cuda.types.UniTuple(cuda.int64, source.parameters),)  # each item becomes a parameter
        kernel, target = _shell(source), min(capability, _NEWEST_PTX_TARGET)
        text: str = cuda.compile_ptx(kernel, signature, cc=target, launch_bounds=source.max_threads)[0]
    except Exception as error:
        raise _mismatch("Numba and NVVM could not compile a kernel", error) from error
    (mangled,) = re.findall(r"\.entry ([\w$]+)", text)
    return text.replace(mangled, source.name)


def _shell(source: Source) -> Any:
    """A `numba.cuda` kernel around one intrinsic. Numba's own passes would take milliseconds for each instruction."""
    from numba import cuda
    from numba.cuda import extending, types

    from nuvec._backends.cuda.printer import print_kernel

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        words = [builder.extract_value(args[0], n) for n in range(source.parameters)]
        print_kernel(builder, source, words, *args[1:])

    body = extending.intrinsic(lambda typing_context, words, thread, block: (types.none(words, thread, block), emit))

    def kernel(words: Any) -> None:
        body(words, cuda.threadIdx.x, cuda.blockIdx.x)

    return kernel


def assemble(texts: Sequence[str], capability: Capability) -> bytes:
    options, log = [f"-arch=sm_{capability[0]}{capability[1]}"], bytearray()
    try:
        linker = import_module("cuda.bindings.nvjitlink")
        handle = linker.create(len(options), options)
        try:
            for text in texts:
                code = _for_linker(text, linker.version()).encode()
                linker.add_data(handle, linker.InputType.PTX, code, len(code), "kernel.ptx")
            linker.complete(handle)
            result = bytearray(linker.get_linked_cubin_size(handle))
            linker.get_linked_cubin(handle, result)
        except linker.nvJitLinkError:
            log = bytearray(linker.get_error_log_size(handle))
            linker.get_error_log(handle, log)
            raise
        finally:
            linker.destroy(handle)
    except Exception as error:
        reason = log.decode(errors="replace").strip("\0\n") or error
        raise _mismatch("nvJitLink could not assemble a kernel", reason) from error
    return bytes(result)


def _for_linker(text: str, version: tuple[int, int]) -> str:
    """Lowers the PTX version to the first of the linker's major release: 9.0 for CUDA 13, and 8.0 for CUDA 12.

    An older nvJitLink refuses the version that NVVM writes, though our kernels use nothing so new.
    """
    return re.sub(r"(?m)^\.version \S+", f".version {version[0] - 4}.0", text, count=1)


def installed(*names: str) -> list[str]:
    """Each of these packages that is installed, with its version."""
    return [f"{name} {found.version}" for name in names for found in islice(metadata.distributions(name=name), 1)]


@cache
def _versions() -> list[str]:
    """What a cubin depends on besides its source. They are read without importing Numba."""
    here = Path(__file__).parent
    ours = [(here / name).read_text() for name in ("printer.py", "../llvm_ops.py", "toolchain.py", "kernels/frame.py")]
    return [*ours, *installed(*TOOLS)]


def _mismatch(what: str, reason: object) -> DeviceError:
    found = ", ".join(installed("numba", "numpy", *TOOLS))
    return DeviceError("eval", f"{what} ({reason}). These versions may not work together: {found}; {INSTALL}")

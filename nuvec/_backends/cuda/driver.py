"""Every call to NVIDIA's driver. They go through `cuda.bindings`, which mirrors the stable C API."""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nuvec._backends.cuda import toolchain
from nuvec._backends.cuda.kernels.builder import Source
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import DeviceError
from nuvec._core.base.layout import round_up
from nuvec._core.control.user_kernel import UserKernel
from nuvec._core.graph.node import Type

if TYPE_CHECKING:
    from nuvec._backends.cuda.simulator import Simulator

Driver: TypeAlias = "CudaDriver | Simulator"

_OLDEST_CAPABILITY = (7, 5)
_MAX_PARAMETERS = 4095  # of 8 bytes each
_STAGING_BYTES = 4 << 20
_GET_DRIVER = "install NVIDIA's driver, or set NUMBA_ENABLE_CUDASIM=1 to simulate a GPU"
_UPDATE_DRIVER = "the driver and the CUDA libraries do not work together; update the driver"
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "the driver sees no GPU; check CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": _GET_DRIVER,
    "CUDA_ERROR_NOT_INITIALIZED": "a forked process cannot use its parent's GPU; start processes with 'spawn'",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": _UPDATE_DRIVER,
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": _UPDATE_DRIVER,
    "CUDA_ERROR_INVALID_IMAGE": _UPDATE_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _UPDATE_DRIVER,
    "CUDA_ERROR_ILLEGAL_ADDRESS": "a kernel left its arrays, and this process cannot use the GPU again",
}
_filters_lock = threading.Lock()


class Loaded(NamedTuple):
    """A kernel that is ready to launch."""

    function: Any
    blocks: int
    threads: int


class DenseArray(NamedTuple):
    address: int
    array_type: Type


def _checked(answer: Sequence[Any]) -> Any:
    """Each binding gives a status, followed by the C function's outputs."""
    if answer[0]:
        name = answer[0].name
        raise DeviceError("eval", f"the CUDA driver reports {name}" + (f": {_ADVICE[name]}" if name in _ADVICE else ""))
    return answer[1] if len(answer) > 1 else None


def _bindings() -> Any:
    """Looks for the driver first, so that a machine without one imports nothing."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("eval", f"there is no GPU driver; {_GET_DRIVER}. Also {toolchain.INSTALL}") from None
    try:
        metadata.version("numba-cuda")
        return import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError("eval", f"a GPU needs numba-cuda and cuda-bindings; {toolchain.INSTALL}") from None


@cache
def _initialised() -> Any:
    cu = _bindings()
    _checked(cu.cuInit(0))
    supported = _checked(cu.cuDriverGetVersion()) // 1000
    needed = max(cu.CUDA_VERSION // 1000, toolchain.cuda_major_version())
    if supported < needed:
        detail = f"the driver supports CUDA {supported} but the libraries are for CUDA {needed}"
        fix = f", or {toolchain.switch_to_cuda_12()}" if supported == 12 else ""
        raise DeviceError("eval", f"{detail}; update the driver{fix}")
    return cu


def device_count() -> int:
    return int(_checked(_initialised().cuDeviceGetCount()))


def device_of(address: int) -> int:
    cu = _initialised()
    return int(_checked(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)))


class _Parameters(threading.local):
    """The driver takes an array of pointers to the arguments, and has copied them when the call returns."""

    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * _MAX_PARAMETERS)()
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * _MAX_PARAMETERS)(*range(first, first + 8 * _MAX_PARAMETERS, 8))

    def holding(self, args: Sequence[int]) -> int:
        struct.pack_into(f"{len(args)}q", self._words, 0, *args)
        return ctypes.addressof(self._pointers)


class _Staging:
    """Pinned memory for a stream's uploads. NVIDIA does not say when an asynchronous copy reads its source.

    Uploads fill two buffers in turn. The host waits only before it refills one from which copies are still queued.
    """

    def __init__(self, cu: Any, stream: int) -> None:
        self._cu, self._stream, self._lock = cu, stream, threading.Lock()
        first, flags = int(_checked(cu.cuMemHostAlloc(2 * _STAGING_BYTES, 0))), cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._buffers = [(first + n * _STAGING_BYTES, _checked(cu.cuEventCreate(int(flags)))) for n in range(2)]
        self._used = 0  # of the first buffer

    def upload(self, address: int, source: int | bytes, nbytes: int) -> None:
        with self._lock:
            if self._used + nbytes > _STAGING_BYTES:
                (_, filled), (_, emptied) = self._buffers
                _checked(self._cu.cuEventRecord(filled, self._stream))
                _checked(self._cu.cuEventSynchronize(emptied))  # an event that was never recorded has happened
                self._buffers, self._used = self._buffers[::-1], 0
            staged = self._buffers[0][0] + self._used
            self._used += round_up(nbytes, 64)
            ctypes.memmove(staged, source, nbytes)
            _checked(self._cu.cuMemcpyHtoDAsync(address, staged, nbytes, self._stream))


@lru_cache(128)
def _configured(function: Any, grid: tuple[Any, Any], stream: int, is_default_grid: bool) -> Any:
    """Numba warns of a grid with few blocks. Ours has a thread for each element, so the user could do nothing."""
    with _filters_lock, warnings.catch_warnings():  # cached, since this resets Python's record of warnings shown
        if is_default_grid:
            warnings.filterwarnings("ignore", ".*Grid size")
        return function[(*grid, toolchain.numba_cuda().external_stream(stream))]


class CudaDriver:
    """One device, in its primary context, which it shares with other libraries.

    Addresses and streams are integers. Every fault is a `DeviceError`.
    """

    has_cublas = True

    def __init__(self, index: int) -> None:
        cu = self._cu = _initialised()
        if index >= (count := device_count()):
            raise DeviceError("eval", f"there is no gpu({index}): the driver sees {count}; see nv.devices()")
        device, names = _checked(cu.cuDeviceGet(index)), cu.CUdevice_attribute
        major = _checked(cu.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = _checked(cu.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        if (major, minor) < _OLDEST_CAPABILITY:
            raise DeviceError("eval", f"gpu({index}) has compute capability {major}.{minor}; nuvec needs 7.5 or more")
        self._index, self._capability, self._parameters = index, (major, minor), _Parameters()
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(device))
        self._staging: dict[int, _Staging] = {}

    def description(self) -> str:
        cu, (major, minor) = self._cu, self._capability
        name = _checked(cu.cuDeviceGetName(256, _checked(cu.cuDeviceGet(self._index)))).partition(b"\0")[0].decode()
        version = _checked(cu.cuDriverGetVersion())
        return f"{name}, compute capability {major}.{minor}, driver for CUDA {version // 1000}.{version % 1000 // 10}"

    def activate(self) -> None:
        """Make the device current on this thread, as the other methods expect."""
        _checked(self._cu.cuCtxSetCurrent(self._context))

    def allocate(self, nbytes: int) -> int | None:
        """An address that is a multiple of 256, or None if there is no room."""
        answer = self._cu.cuMemAlloc(nbytes)
        return None if answer[0] == self._cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else int(_checked(answer))

    def allocate_mapped(self, nbytes: int) -> int:
        """The host's memory, which kernels reach at the same address. It is never freed."""
        return int(_checked(self._cu.cuMemHostAlloc(nbytes, self._cu.CU_MEMHOSTALLOC_DEVICEMAP)))

    def free(self, address: int) -> None:
        _checked(self._cu.cuMemFree(address))

    def free_bytes(self) -> int:
        return int(_checked(self._cu.cuMemGetInfo()))

    def upload(self, address: int, array: NumpyArray, stream: int) -> None:
        """The array may change once this returns."""
        source = array.ctypes.data
        for start in range(0, array.nbytes, _STAGING_BYTES):
            self._staging[stream].upload(address + start, source + start, min(_STAGING_BYTES, array.nbytes - start))

    def upload_words(self, address: int, words: Sequence[int], stream: int) -> None:
        self._staging[stream].upload(address, struct.pack(f"{len(words)}q", *words), 8 * len(words))

    def download(self, array: NumpyArray, address: int, stream: int) -> None:
        try:
            _checked(self._cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        finally:  # even after Ctrl-C, the array must outlive the copy
            self.synchronize(stream)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        _checked(self._cu.cuMemsetD8Async(address, 0, nbytes, stream))

    def new_stream(self) -> int:
        stream = int(_checked(self._cu.cuStreamCreate(int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))))
        self._staging[stream] = _Staging(self._cu, stream)
        return stream

    def order(self, first: int, then: int) -> None:
        """Later work on the stream `then` waits for what has been queued on `first`."""
        cu = self._cu
        event = _checked(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        try:
            _checked(cu.cuEventRecord(event, first))
            _checked(cu.cuStreamWaitEvent(then, event, 0))
        finally:
            cu.cuEventDestroy(event)  # the driver keeps it until it has happened

    def synchronize(self, stream: int | None) -> None:
        """Wait for a stream, or for the whole device."""
        _checked(self._cu.cuCtxSynchronize() if stream is None else self._cu.cuStreamSynchronize(stream))

    def is_idle(self, stream: int) -> bool:
        answer = self._cu.cuStreamQuery(stream)
        return answer[0] != self._cu.CUresult.CUDA_ERROR_NOT_READY and _checked(answer) is None

    def load(self, source: Source) -> Any:
        module = _checked(self._cu.cuModuleLoadData(toolchain.cubin(source, self._capability)))
        return _checked(self._cu.cuModuleGetFunction(module, source.name.encode()))

    def launch(self, kernel: Loaded, args: Sequence[int], stream: int) -> None:
        function, blocks, threads = kernel
        parameters = self._parameters.holding(args)
        _checked(self._cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0))

    def graph(self, launches: Sequence[tuple[Loaded, Sequence[int]]]) -> Callable[[int], None]:
        """A function that queues the launches, one after another, on the stream that it is given.

        It is built node by node, since another thread that waits for the device would break a stream capture.
        """
        cu = self._cu
        graph = _checked(cu.cuGraphCreate(0))
        try:
            previous: list[Any] = []
            for (function, blocks, threads), args in launches:
                node = cu.CUDA_KERNEL_NODE_PARAMS()  # starts as zeros
                node.func, node.kernelParams = function, self._parameters.holding(args)
                node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
                previous = [_checked(cu.cuGraphAddKernelNode(graph, previous or None, len(previous), node))]
            executable = _checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

        def replay(stream: int) -> None:
            _checked(cu.cuGraphLaunch(executable, stream))

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False  # a launch in flight still ends
        return replay

    def launch_foreign(self, kernel: UserKernel, grid: tuple[Any, Any], args: Sequence[Any], stream: int) -> None:
        """Run a `@cuda.jit` function. An argument is a NumPy scalar or a `DenseArray`."""
        cuda = toolchain.numba_cuda()

        def converted(arg: Any) -> Any:
            if not isinstance(arg, DenseArray):
                return arg
            described = {
                "shape": arg.array_type.shape,
                "typestr": arg.array_type.dtype.str,
                "data": (arg.address, False),
            }
            return cuda.from_cuda_array_interface(described | {"version": 3})

        with cuda.gpus[self._index]:
            _configured(kernel.function, grid, stream, kernel.grid is None)(*map(converted, args))
        self.activate()

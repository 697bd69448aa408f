"""Stands in for `cuda.bindings.driver`, with the simulator's memory and kernels.

It is as lazy as a GPU may be: a stream's work is done only when something waits for it, so a missing wait gives wrong
values. Where no real driver could act on it, each kind of call also goes to the real binding, which checks the
arguments before it looks for the driver.
"""

import ctypes
import ctypes.util
import gc
import itertools
import pickle
import threading
from collections import Counter, defaultdict, deque
from functools import partial

import numpy as np
from cuda.bindings import driver as real

from nuvec._backends.cuda import backend, driver, toolchain
from nuvec._backends.cuda.driver import Loaded
from nuvec._backends.cuda.simulator import Simulator
from nuvec._core.base.errors import DeviceError

STATUS = real.CUresult
_HAS_DRIVER = ctypes.util.find_library("cuda") or ctypes.util.find_library("nvcuda")
_WITHOUT_CONTEXT = ("cuInit", "cuDriverGetVersion", "cuDevice", "cuCtxSetCurrent", "cuPointer", "cuGraphExecDestroy")


def _host_bytes(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class Backwards(Simulator):
    """Takes blocks and threads in the other order, so that no kernel can count on one."""

    def launch(self, kernel, args, stream):
        gc.disable()  # a finaliser in one of the kernel's threads would wait for the driver, which waits for them
        try:
            kernel.function.launch(range(kernel.blocks)[::-1], range(kernel.threads)[::-1], args)
        finally:
            gc.enable()


class MockDriver:
    def __init__(self):
        self.gpu, self.calls, self.faults = Backwards(), Counter(), {}
        self.version, self.capability, self.room, self.pinned = real.CUDA_VERSION, (9, 0), 1 << 30, []
        self.objects, self.pending = {}, defaultdict(deque)
        self._handles, self._thread, self._lock, self._checked = (
            itertools.count(16),
            threading.local(),
            threading.RLock(),
            set(),
        )

    def __getattr__(self, name):
        return partial(self._call, name) if name.startswith("cu") else getattr(real, name)

    def _call(self, name, *args):
        with self._lock:
            self.calls[name] += 1
            if not _HAS_DRIVER and (form := (name, *map(type, args))) not in self._checked:
                self._checked.add(form)
                try:
                    getattr(real, name)(*args)
                except RuntimeError as error:
                    assert "cuda" in str(error).lower()
            if not name.startswith(_WITHOUT_CONTEXT) and not hasattr(self._thread, "context"):
                return (STATUS.CUDA_ERROR_INVALID_CONTEXT, None)
            result = self.faults.get(name) or vars(MockDriver)["_" + name](self, *args)
            if isinstance(result, STATUS):
                return (result, None)
            return (STATUS.CUDA_SUCCESS,) if result is None else (STATUS.CUDA_SUCCESS, result)

    def _new(self, kind, content=None):
        handle = next(self._handles)
        self.objects[handle] = content
        return kind(handle)

    def _finish(self, stream, last=None):
        """Do a stream's work, up to `last` if that is given."""
        work = self.pending[int(stream)]
        while work if last is None else last in work:
            work.popleft()()

    def _launch_of(self, function, grid, block, parameters):
        assert (*grid[1:], *block[1:]) == (1, 1, 1, 1)
        source, simulated = self.objects[int(function)]
        assert 0 < block[0] <= source.max_threads and grid[0] > 0
        args = [pointer[0] for pointer in (ctypes.POINTER(ctypes.c_int64) * source.parameters).from_address(parameters)]
        return partial(self.gpu.launch, Loaded(simulated, grid[0], block[0]), args, 0)

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return 1

    def _cuDeviceGet(self, index):
        return real.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return b"Mock\0".ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[
            ["MAJOR", "MINOR"].index(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"))
        ]

    def _cuDevicePrimaryCtxRetain(self, device):
        return self._new(real.CUcontext)

    def _cuCtxSetCurrent(self, context):
        self._thread.context = context

    def _cuCtxSynchronize(self):
        for stream in list(self.pending):
            self._finish(stream)

    def _cuMemAlloc(self, nbytes):
        assert nbytes > 0
        if nbytes > self.room:
            return STATUS.CUDA_ERROR_OUT_OF_MEMORY
        self.room -= nbytes
        address = self.gpu.allocate(nbytes)
        self.objects[address] = nbytes
        return real.CUdeviceptr(address)

    def _cuMemHostAlloc(self, nbytes, flags):
        address = self.gpu.allocate(nbytes)
        self.pinned.append(range(address, address + nbytes))
        return address

    def _cuMemFree(self, address):
        self.room += self.objects.pop(address)
        self.gpu.free(address)

    def _cuMemGetInfo(self):
        return self.room

    def _cuPointerGetAttribute(self, attribute, address):
        try:
            return self.gpu.device_of(address)
        except DeviceError:
            return STATUS.CUDA_ERROR_INVALID_VALUE

    def _cuMemcpyHtoDAsync(self, target, source, count, stream):
        assert any(source in block and source + count - 1 in block for block in self.pinned), "pageable memory"
        self.pending[stream].append(partial(self.gpu.upload, target, _host_bytes(source, count), 0))

    def _cuMemcpyDtoHAsync(self, target, source, count, stream):
        self.pending[stream].append(partial(self.gpu.download, _host_bytes(target, count), source, 0))

    def _cuMemsetD8Async(self, target, value, count, stream):
        self.pending[stream].append(partial(self.gpu.upload, target, np.full(count, value, np.uint8), 0))

    def _cuStreamCreate(self, flags):
        return self._new(real.CUstream)

    def _cuStreamSynchronize(self, stream):
        self._finish(stream)

    def _cuStreamQuery(self, stream):
        """Each question lets the stream do one piece of work."""
        if self.pending[stream]:
            self.pending[stream].popleft()()
            return STATUS.CUDA_ERROR_NOT_READY
        return None

    def _cuEventCreate(self, flags):
        return self._new(real.CUevent)

    def _cuEventRecord(self, event, stream):
        self.pending[stream].append(mark := lambda: None)
        self.objects[int(event)] = stream, mark

    def _cuEventSynchronize(self, event):
        if recorded := self.objects[int(event)]:
            self._finish(*recorded)

    def _cuStreamWaitEvent(self, stream, event, flags):
        self.pending[stream].append(partial(self._finish, *self.objects[int(event)]))

    def _destroy(self, handle):
        del self.objects[int(handle)]

    _cuEventDestroy = _cuGraphDestroy = _cuGraphExecDestroy = _destroy

    def _cuModuleLoadData(self, image):
        return self._new(real.CUmodule, pickle.loads(image))

    def _cuModuleGetFunction(self, module, name):
        source = self.objects[int(module)]
        assert name.decode() == source.name
        return self._new(real.CUfunction, (source, self.gpu.load(source)))

    def _cuLaunchKernel(self, function, *rest):
        *sizes, shared_bytes, stream, parameters, extra = rest
        assert (shared_bytes, extra) == (0, 0)
        self.pending[stream].append(self._launch_of(function, sizes[:3], sizes[3:], parameters))

    def _cuGraphCreate(self, flags):
        return self._new(real.CUgraph, [])

    def _cuGraphAddKernelNode(self, graph, dependencies, count, node):
        launches = self.objects[int(graph)]
        assert list(map(int, dependencies or [])) == [len(launches)][:count] and count == bool(launches)
        grid, block = ([getattr(node, f"{part}Dim{axis}") for axis in "XYZ"] for part in ("grid", "block"))
        assert (node.sharedMemBytes, node.extra) == (0, 0)
        launches.append(self._launch_of(node.func, grid, block, node.kernelParams))
        return real.CUgraphNode(len(launches))

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(real.CUgraphExec, list(self.objects[int(graph)]))

    def _cuGraphLaunch(self, executable, stream):
        self.pending[stream] += self.objects[int(executable)]


MOCK = MockDriver()


def install():
    driver._bindings = lambda: MOCK
    backend.is_simulated = lambda: False
    toolchain.cubin = lambda source, capability: pickle.dumps(source)

"""A GPU made of Numba's CUDA simulator and host memory. Work is done when the call that queues it returns."""

from __future__ import annotations

import itertools
import threading
import weakref
from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nuvec._backends.cuda.interface import DenseArray, Loaded
from nuvec._backends.cuda.kernels.source import Source
from nuvec._backends.cuda.stand_ins import GARBAGE, Machine
from nuvec._backends.cuda.toolchain import numba_cuda
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import DeviceError

_ALIGNMENT = 256
_CAPACITY = 1 << 32
_POLL_SECONDS = 1e-3

# The simulator puts its own `cuda` among the globals of the function that it is given, so this shares the kernel's.
_ENTRY = """
def entry(*args):
    with simulated_thread():
        {name}(*args)
    leave_warp()
"""


def _simulated_thread() -> np.errstate:
    """The simulator asks again and again whether its threads are alive, and keeps the GIL from them meanwhile.

    So a thread that has work to do takes its time to answer.
    """
    thread: Any = threading.current_thread()
    thread.is_alive = partial(_is_still_alive, weakref.proxy(thread))
    return np.errstate(all="ignore")


def _is_still_alive(thread: Any) -> bool:
    if not thread.syncthreads_blocked:
        thread.join(_POLL_SECONDS)
    return threading.Thread.is_alive(thread)


class Simulator:
    has_cublas = False

    def __init__(self) -> None:
        self._cuda = numba_cuda()
        self._lock = threading.RLock()  # the simulator runs one kernel at a time
        self._starts: list[int] = []
        self._allocations: dict[int, NumpyArray] = {}
        self._used = 0
        self._streams = itertools.count(3)  # 0, 1 and 2 are CUDA's default streams
        self._machine = Machine(self._locate)
        self._ops = self._machine.ops() | {"cuda": self._cuda, "simulated_thread": _simulated_thread}

    def activate(self) -> None:
        """There is one device."""

    def allocate(self, nbytes: int) -> int | None:
        with self._lock:
            if nbytes > self.free_bytes():
                return None
            memory = np.full(nbytes + _ALIGNMENT, GARBAGE, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]
            address: int = memory.ctypes.data
            self._allocations[address], self._used = memory, self._used + nbytes
            insort(self._starts, address)
            return address

    def allocate_mapped(self, nbytes: int) -> int:
        address = self.allocate(nbytes)
        assert address is not None
        return address

    def free(self, address: int) -> None:
        with self._lock:
            self._starts.remove(address)
            self._used -= len(self._allocations.pop(address))

    def free_bytes(self) -> int:
        return _CAPACITY - self._used

    def upload(self, address: int, array: NumpyArray, stream: int) -> None:
        self._bytes(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def upload_words(self, address: int, words: Sequence[int], stream: int) -> None:
        self.upload(address, np.array(words, np.int64), stream)

    def download(self, array: NumpyArray, address: int, stream: int) -> None:
        array.reshape(-1).view(np.uint8)[:] = self._bytes(address, array.nbytes)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self._bytes(address, nbytes)[:] = 0

    def new_stream(self) -> int:
        return next(self._streams)

    def order(self, first: int, then: int) -> None:
        """Nothing is ever pending."""

    def synchronize(self, stream: int | None) -> None:
        """Nothing is ever pending."""

    def is_idle(self, stream: int) -> bool:
        return True

    def load(self, source: Source) -> Any:
        namespace = dict(self._ops)
        exec(compile(source.text + _ENTRY.format(name=source.name), "<nuvec kernel>", "exec"), namespace)
        return self._cuda.jit(namespace["entry"])

    def launch(self, kernel: Loaded, args: Sequence[int], stream: int) -> None:
        with self._lock:
            self._machine.start_launch(kernel.threads)
            kernel.function[kernel.blocks, kernel.threads](*map(np.int64, args))

    def graph(self, launches: Sequence[tuple[Loaded, Sequence[int]]]) -> Callable[[int], None]:
        def replay(stream: int) -> None:
            for kernel, args in launches:
                self.launch(kernel, args, stream)

        return replay

    def launch_foreign(self, function: Any, grid: tuple[Any, Any], args: Sequence[Any], stream: int) -> None:
        with self._lock:
            function[grid](*[self._array(arg) if isinstance(arg, DenseArray) else arg for arg in args])

    def device_of(self, address: int) -> int:
        self._locate(address)
        return 0

    def _locate(self, address: int) -> tuple[NumpyArray, int]:
        position = bisect_right(self._starts, address) - 1
        start = self._starts[position] if position >= 0 else 0
        if position < 0 or address >= start + len(self._allocations[start]):
            raise DeviceError("eval", f"the address {address:#x} is not in the memory of the simulated GPU")
        return self._allocations[start], address - start

    def _bytes(self, address: int, nbytes: int) -> NumpyArray:
        with self._lock:
            memory, start = self._locate(address)
        return memory[start : start + nbytes]

    def _array(self, array: DenseArray) -> NumpyArray:
        return self._bytes(array.address, array.kind.nbytes).view(array.kind.dtype).reshape(array.kind.shape)

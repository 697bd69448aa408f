"""A GPU made of host memory, with the methods of `CudaDriver`. Work is done when the call that queues it returns.

nuvec's own kernels run as `emulation` has them, and users' kernels in Numba's CUDA simulator.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec._backends.cuda.driver import DenseArray, Loaded
from nuvec._backends.cuda.emulation import GARBAGE, EmulatedKernel
from nuvec._backends.cuda.kernels.builder import Source
from nuvec._backends.cuda.toolchain import numba_cuda
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import DeviceError
from nuvec._core.base.interrupts import uninterrupted
from nuvec._core.control.user_kernel import UserKernel

_ALIGNMENT = 256
_CAPACITY = 1 << 32


class Simulator:
    has_cublas = False

    def __init__(self) -> None:
        numba_cuda()
        self._lock = threading.RLock()  # the simulator runs one kernel at a time
        self._starts: list[int] = []
        self._allocations: dict[int, NumpyArray] = {}
        self._used = 0
        self._streams = itertools.count(3)  # 0, 1 and 2 are CUDA's default streams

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

    def load(self, source: Source) -> EmulatedKernel:
        return uninterrupted(EmulatedKernel, source, self._bounds)

    def launch(self, kernel: Loaded, args: Sequence[int], stream: int) -> None:
        with self._lock:
            kernel.function.launch(range(kernel.blocks), range(kernel.threads), args)

    def graph(self, launches: Sequence[tuple[Loaded, Sequence[int]]]) -> Callable[[int], None]:
        def replay(stream: int) -> None:
            for kernel, args in launches:
                self.launch(kernel, args, stream)

        return replay

    def launch_foreign(self, kernel: UserKernel, grid: tuple[Any, Any], args: Sequence[Any], stream: int) -> None:
        with self._lock:
            kernel.function[grid](*[self._array(arg) if isinstance(arg, DenseArray) else arg for arg in args])

    def device_of(self, address: int) -> int:
        self._locate(address)
        return 0

    def _bounds(self, address: int) -> range:
        """The addresses of the allocation that holds this one, if any does."""
        position = bisect_right(self._starts, address)
        start = self._starts[position - 1] if position else 0
        stop = start + len(self._allocations.get(start, ()))
        return range(start, stop) if address < stop else range(0)

    def _locate(self, address: int) -> tuple[NumpyArray, int]:
        if not (bounds := self._bounds(address)):
            raise DeviceError("eval", f"the address {address:#x} is not in the memory of the simulated GPU")
        return self._allocations[bounds.start], address - bounds.start

    def _bytes(self, address: int, nbytes: int) -> NumpyArray:
        with self._lock:
            memory, start = self._locate(address)
        return memory[start : start + nbytes]

    def _array(self, array: DenseArray) -> NumpyArray:
        shape, dtype, _ = array.array_type
        return self._bytes(array.address, array.array_type.nbytes).view(dtype).reshape(shape)

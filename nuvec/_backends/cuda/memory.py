"""The GPU's arrays, and the streams in whose pools their memory lies.

Each allocation belongs to the stream that fills it, and goes back to that stream's pool. Work on one stream runs in
order, so the next owner may take it at once, while earlier kernels are still to read it.
"""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from importlib import import_module
from typing import Any

from nuvec._backends.cuda.driver import Driver
from nuvec._backends.cuda.kernels.frame import RUN_ALIGNMENT
from nuvec._backends.usage import Usage
from nuvec._core.base.devices import Device
from nuvec._core.base.errors import OutOfMemoryError
from nuvec._core.base.iterators import drained
from nuvec._core.base.layout import Layout, Shape, round_up, size_class
from nuvec._core.graph.node import Type

_SMALLEST_ALLOCATION = 512


def pooled_size(nbytes: int) -> int:
    return size_class(round_up(max(nbytes, 1), _SMALLEST_ALLOCATION))


class Allocation:
    """Device memory. `lender` is set if it is another library's, and keeps it alive."""

    __slots__ = ("address", "is_exported", "lender", "queue", "readers", "size")

    def __init__(self, queue: Queue, address: int, size: int, lender: Any = None) -> None:
        self.queue, self.address, self.size, self.lender = queue, address, size, lender
        self.readers: tuple[Queue, ...] = ()  # other streams that have used it
        self.is_exported = False
        queue.usage.add(size if lender is None else 0)

    def __del__(self) -> None:
        """This may run on any thread at any time, so whatever needs the driver is left for the next allocation."""
        self.queue.usage.active -= self.size if self.lender is None else 0
        if self.readers or self.is_exported or self.lender is not None:
            self.queue.retired.append((self.address, self.size, self.readers, self.is_exported, self.lender))
        else:
            self.queue.free[self.size].append(self.address)


class DeviceArray:
    """`address` is that of the first element. `strides` count elements, and are None if they lie in row-major order."""

    __slots__ = ("address", "allocation", "exported", "strides")
    exported: DeviceArray  # the copy that `__cuda_array_interface__` shows, once it has been asked for

    def __init__(self, allocation: Allocation, address: int, strides: Shape | None = None) -> None:
        self.allocation, self.address, self.strides = allocation, address, strides

    @property
    def is_aligned(self) -> bool:
        return self.address % RUN_ALIGNMENT == 0

    def layout(self, shape: Shape) -> Layout:
        return Layout.dense(shape) if self.strides is None else Layout(shape, self.strides)

    def viewed(self, layout: Layout, itemsize: int) -> DeviceArray:
        start = self.address + (layout.offset * itemsize if layout.size else 0)
        return DeviceArray(self.allocation, start, None if layout.is_dense() else layout.strides)

    def export_dlpack(self, array_type: Type, **options: Any) -> Any:
        return import_module("nuvec._backends.cuda.exchange").export_dlpack(self, array_type, **options)

    def cuda_array_interface(self, array_type: Type, holder: object) -> Any:
        return import_module("nuvec._backends.cuda.exchange").cuda_array_interface(self, array_type, holder)


class Queue:
    """A CUDA stream and its pool. Threads may share it, since each change to a list or deque is atomic."""

    def __init__(self, driver: Driver, device: Device, siblings: list[Queue]) -> None:
        self.driver, self.device, self.stream, self._siblings = driver, device, driver.new_stream(), siblings
        self.free: defaultdict[int, list[int]] = defaultdict(list)
        self.retired: deque[tuple[int, int, tuple[Queue, ...], bool, Any]] = deque()
        self.usage: Usage = siblings[0].usage if siblings else Usage()  # of the whole device
        siblings.append(self)

    def allocate(self, size: int) -> Allocation:
        """`size` comes from `pooled_size`."""
        if self.retired:
            self._reclaim()
        try:
            return Allocation(self, self.free[size].pop(), size)
        except IndexError:
            pass
        address = self.driver.allocate(size)
        if address is None:
            gc.collect()
            for queue in self._siblings:
                queue._release()
            address = self.driver.allocate(size)
        if address is None:
            room = f"{size:,} bytes are needed and {self.driver.free_bytes():,} are free"
            raise OutOfMemoryError("eval", f"{self.device} is out of memory: {room}; drop arrays or use smaller ones")
        return Allocation(self, address, size)

    def new_array(self, size: int) -> DeviceArray:
        allocation = self.allocate(size)
        return DeviceArray(allocation, allocation.address)

    def read(self, allocation: Allocation) -> None:
        """Let this stream use an allocation. A value never changes, so waiting once is enough."""
        if allocation.queue is not self and self not in allocation.readers:
            self.driver.order(allocation.queue.stream, self.stream)
            allocation.readers += (self,)

    def _reclaim(self) -> None:
        for address, size, readers, is_exported, lender in drained(self.retired.popleft):
            if is_exported or lender is not None:  # the other library's streams are unknown
                self.driver.synchronize(None)
            for reader in readers:
                self.driver.order(reader.stream, self.stream)
            if lender is None:
                self.free[size].append(address)

    def _release(self) -> None:
        """Give unused memory back to the driver."""
        self._reclaim()
        unused = [address for addresses in list(self.free.values()) for address in drained(addresses.pop)]
        self.driver.synchronize(self.stream)
        for address in unused:
            self.driver.free(address)

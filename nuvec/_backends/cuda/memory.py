"""Streams and their pools of device memory.

Each block belongs to the stream that fills it, and goes back to that stream's pool. Work on one stream runs in order,
so the next owner may take the block at once, while earlier kernels are still to read it.
"""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from typing import Any

from nuvec._backends.cuda.interface import Driver
from nuvec._core.base.devices import Device
from nuvec._core.base.errors import OutOfMemoryError
from nuvec._core.base.layout import round_up, size_class

_SMALLEST_BLOCK = 512


def pooled_size(nbytes: int) -> int:
    return size_class(round_up(max(nbytes, 1), _SMALLEST_BLOCK))


class Block:
    """Device memory. `lender` is set if it is another library's, and keeps it alive."""

    __slots__ = ("address", "is_exported", "lender", "queue", "readers", "size")

    def __init__(self, queue: Queue, address: int, size: int, lender: Any = None) -> None:
        self.queue, self.address, self.size, self.lender = queue, address, size, lender
        self.readers: tuple[Queue, ...] = ()  # other streams that have used it
        self.is_exported = False

    def __del__(self) -> None:
        """This may run on any thread at any time, so whatever needs the driver is left for the next allocation."""
        if self.readers or self.is_exported or self.lender is not None:
            self.queue.retired.append((self.address, self.size, self.readers, self.is_exported, self.lender))
        else:
            self.queue.free[self.size].append(self.address)


class Queue:
    """A CUDA stream and its pool. Threads may share it, since each change to a list or deque is atomic."""

    def __init__(self, driver: Driver, device: Device, siblings: list[Queue]) -> None:
        self.driver, self.device, self.stream, self._siblings = driver, device, driver.new_stream(), siblings
        self.free: defaultdict[int, list[int]] = defaultdict(list)
        self.retired: deque[tuple[int, int, tuple[Queue, ...], bool, Any]] = deque()
        siblings.append(self)

    def allocate(self, size: int) -> Block:
        """`size` comes from `pooled_size`."""
        if self.retired:
            self._reclaim()
        try:
            return Block(self, self.free[size].pop(), size)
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
        return Block(self, address, size)

    def read(self, block: Block) -> None:
        """Let this stream use a block. A value never changes, so waiting once is enough."""
        if block.queue is not self and self not in block.readers:
            self.driver.order(block.queue.stream, self.stream)
            block.readers += (self,)

    def _reclaim(self) -> None:
        while True:
            try:
                address, size, readers, is_exported, lender = self.retired.popleft()
            except IndexError:
                return
            if is_exported or lender is not None:  # the other library's streams are unknown
                self.driver.synchronize(None)
            for reader in readers:
                self.driver.order(reader.stream, self.stream)
            if lender is None:
                self.free[size].append(address)

    def _release(self) -> None:
        """Give unused memory back to the driver."""
        self._reclaim()
        unused = []
        for addresses in list(self.free.values()):
            try:
                while True:
                    unused.append(addresses.pop())
            except IndexError:
                pass
        self.driver.synchronize(self.stream)
        for address in unused:
            self.driver.free(address)

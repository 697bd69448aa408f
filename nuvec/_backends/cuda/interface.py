"""All that the back end asks of a GPU. `driver` does it on hardware, and `simulator` on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from nuvec._backends.cuda.kernels.builder import Source
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.node import Type


class Loaded(NamedTuple):
    """A kernel that is ready to launch."""

    function: Any
    blocks: int
    threads: int


class Driver(Protocol):
    """One device. Addresses and streams are integers. Every fault is a `DeviceError`."""

    has_cublas: bool

    def activate(self) -> None:
        """Make the device current on this thread, as the other methods expect."""

    def allocate(self, nbytes: int) -> int | None:
        """An address that is a multiple of 256, or None if there is no room."""

    def allocate_mapped(self, nbytes: int) -> int:
        """The host's memory, which kernels reach at the same address. It is never freed."""

    def free(self, address: int) -> None: ...

    def free_bytes(self) -> int: ...

    def upload(self, address: int, array: NumpyArray, stream: int) -> None:
        """The dense array may be changed as soon as this returns."""

    def upload_words(self, address: int, words: Sequence[int], stream: int) -> None: ...

    def download(self, array: NumpyArray, address: int, stream: int) -> None:
        """Waits for the stream."""

    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    def new_stream(self) -> int: ...

    def order(self, first: int, then: int) -> None:
        """Later work on the stream `then` waits for what has been queued on `first`."""

    def synchronize(self, stream: int | None) -> None:
        """Wait for a stream, or for the whole device."""

    def is_idle(self, stream: int) -> bool: ...

    def load(self, source: Source) -> Any:
        """The function for a `Loaded`."""

    def launch(self, kernel: Loaded, args: Sequence[int], stream: int) -> None: ...

    def graph(self, launches: Sequence[tuple[Loaded, Sequence[int]]]) -> Callable[[int], None]:
        """A function that queues all the launches, one after another, on the stream that it is given."""

    def launch_foreign(self, function: Any, grid: tuple[Any, Any], args: Sequence[Any], stream: int) -> None:
        """Run a `@cuda.jit` function. An argument is a NumPy scalar or a `DenseArray`."""


class DenseArray(NamedTuple):
    address: int
    kind: Type

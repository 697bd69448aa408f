"""Devices and streams as plain values. Choosing an absent device succeeds; evaluating on it does not."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, ClassVar, NamedTuple

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError


class Preferences(NamedTuple):
    """All that the compiler and the primitives know of a device. None changes a bit of a result."""

    has_blas: bool  # which runs the matmuls that may be fast, and takes no prologue or epilogue
    longest_epilogue: float  # in instructions, of which a tile of registers may need a copy for each element
    shifts_factors: bool  # a matmul reads a matrix that a run-time index picks where it lies
    splits_deep_products: bool  # into a batch, since the matmul does not share k between threads itself
    swaps_carries: bool  # a loop's body is written twice, so that two buffers take turns
    scatters_permutations: bool  # rather than sorting them
    convolves: bool  # with kernels of its own
    tiles_chains: bool  # of matmuls and maps, so that their temporaries stay in a core's cache
    joins_columns: bool  # one kernel runs several reductions down the same columns
    checks_in_scatters: bool  # a scatter of single elements checks its indices as it goes
    defers_rare_code: bool  # until a run reaches it
    fft_points: int  # the most that a task of a Fourier transform should hold in its local memory
    sparse_share: int  # the most rows and entries for a task of a sparse product: a power of two


_PREFERENCES = {
    "cpu": Preferences(
        has_blas=False,
        longest_epilogue=math.inf,
        shifts_factors=True,
        splits_deep_products=True,
        swaps_carries=True,
        scatters_permutations=True,
        convolves=True,
        tiles_chains=True,
        joins_columns=True,
        checks_in_scatters=True,
        defers_rare_code=True,
        fft_points=4096,
        sparse_share=1 << 14,
    ),
    "gpu": Preferences(
        has_blas=True,
        longest_epilogue=64,
        shifts_factors=False,
        splits_deep_products=False,
        swaps_carries=False,
        scatters_permutations=False,
        convolves=False,
        tiles_chains=False,
        joins_columns=False,
        checks_in_scatters=False,
        defers_rare_code=False,
        fft_points=16,
        sparse_share=64,
    ),
}


class Device:
    """Where an array lives: `nv.cpu()` or `nv.gpu(index)`. There is one object per device.

    >>> nv.Device("gpu", 1) is nv.gpu(1)
    True
    """

    __slots__ = ("index", "kind")
    _known: ClassVar[dict[tuple[str, int], Device]] = {}
    kind: str
    index: int

    def __new__(cls, kind: str, index: int = 0) -> Device:
        if kind not in ("cpu", "gpu") or not isinstance(index, int) or index < 0 or (kind == "cpu" and index):
            raise InvalidValueError("Device", f"there is no device {kind!r} {index!r}; use nv.cpu() or nv.gpu(0)")
        device = object.__new__(cls)
        device.kind, device.index = kind, index
        return cls._known.setdefault((kind, index), device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.kind, self.index)

    def __repr__(self) -> str:
        return "cpu()" if self.kind == "cpu" else f"gpu({self.index})"


CPU = Device("cpu")


def preferences(device: Device) -> Preferences:
    return _PREFERENCES[device.kind]


def cpu() -> Device:
    """The CPU.

    >>> nv.ones(2).device is nv.cpu()
    True
    """
    return CPU


def gpu(index: int = 0) -> Device:
    """An NVIDIA GPU, by its CUDA index.

    Choosing an absent one succeeds; evaluating on it raises `DeviceError`.

    >>> nv.ones(2, device=nv.gpu(0)).device
    gpu(0)
    """
    try:
        return Device("gpu", operator.index(index))
    except TypeError:
        raise InvalidTypeError("gpu", f"the index must be an integer, not {index!r}") from None


def checked_device(device: Any, op_name: str) -> Device:
    if not isinstance(device, Device):
        raise InvalidTypeError(op_name, f"{device!r} is not a device; use nv.cpu() or nv.gpu(0)")
    return device


def named_device(device: Any, op_name: str) -> Device:
    """MLX writes `mx.cpu` and `mx.gpu` without the call."""
    return checked_device(device() if device is cpu or device is gpu else device, op_name)


class Stream:
    """A queue of work on one device. `Stream(device)` makes a new one. Work on the CPU runs at once.

    >>> nv.Stream(nv.gpu(0)).device
    gpu(0)
    """

    __slots__ = ("__weakref__", "device", "index")
    _indices = itertools.count()

    def __init__(self, device: Device = CPU) -> None:
        self.device, self.index = checked_device(device, "Stream"), next(self._indices)

    def __repr__(self) -> str:
        return f"Stream({self.device}, index={self.index})"


def new_stream(device: Any) -> Stream:
    """`Stream(device)`, as MLX spells it.

    >>> nv.new_stream(nv.cpu).device
    cpu()
    """
    return Stream(named_device(device, "new_stream"))

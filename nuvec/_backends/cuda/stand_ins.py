"""The ops of kernel source for Numba's simulator, exact to the bit. A pack is a NumPy vector.

The simulator's own `fma` rounds twice and it has no shuffles. These also refuse what a GPU would not notice, or would
answer with a dead context: an access out of bounds or out of alignment.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.cuda.kernels import frame
from nuvec._backends.cuda.kernels.source import WARP
from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, NumpyArray

GARBAGE = 0xCD  # fills memory that nothing has written
_PATIENCE_SECONDS = 60


class Pointer(NamedTuple):
    elements: NumpyArray  # a whole allocation
    start: int

    def places(self, index: Any) -> Any:
        """NumPy would count a negative index from the end."""
        places: Any = self.start + (index.astype(np.int64) if index.ndim else int(index))
        if (places.min() if index.ndim else places) < 0:
            raise IndexError("a kernel reached before the start of an allocation")
        return places

    def run(self, index: Any, lanes: int) -> NumpyArray:
        first, itemsize = self.places(index), self.elements.itemsize
        if first * itemsize % min(frame.RUN_ALIGNMENT, lanes * itemsize) or first + lanes > len(self.elements):
            raise IndexError("a kernel's run of elements is misaligned, or reaches beyond an allocation")
        return self.elements[first : first + lanes]


class Meeting:
    """A barrier at which threads swap values. As on a GPU, it does not wait for those that have ended."""

    def __init__(self, threads: int) -> None:
        self._expected, self._changed = threads, threading.Condition()
        self._offers: dict[int, Any] = {}

    def meet(self, thread: int, value: Any = None) -> dict[int, Any]:
        with self._changed:
            offers = self._offers
            offers[thread] = value
            self._release_if_complete()
            if not self._changed.wait_for(lambda: self._offers is not offers, _PATIENCE_SECONDS):
                raise TimeoutError("some threads never reached a barrier or shuffle")
            return offers

    def leave(self) -> None:
        with self._changed:
            self._expected -= 1
            self._release_if_complete()

    def _release_if_complete(self) -> None:
        if len(self._offers) == self._expected:
            self._offers = {}
            self._changed.notify_all()


class Machine:
    """What the threads of one launch share. `locate` maps an address to its allocation's bytes and an offset."""

    def __init__(self, locate: Callable[[int], tuple[NumpyArray, int]]) -> None:
        self._locate, self._lock = locate, threading.Lock()
        self.start_launch(0)

    def start_launch(self, threads: int) -> None:
        self._threads = threads
        self._shared: dict[int, NumpyArray] = {}
        self._warps: dict[tuple[int, int], Meeting] = {}
        self._pointers: dict[tuple[int, DType], Pointer] = {}

    def ops(self) -> dict[str, Any]:
        ops = _PURE | {"shuffle_xor": self._shuffle_xor, "atomic_max": self._atomic_max}
        ops["leave_warp"] = lambda: self._warp()[0].leave()
        for dtype in dtypes.NATIVE:
            ops[f"to_{dtype}"] = dtype.type
            ops[f"bits_as_{dtype}"] = operator.methodcaller("view", dtype)
            ops[f"pointer_{dtype}"] = lambda *args, dtype=dtype: self._pointer(dtype, *map(int, args))
            ops[f"shared_{dtype}"] = lambda nbytes, dtype=dtype: self._block_memory(dtype, nbytes)
        return ops

    def _pointer(self, dtype: DType, frame_address: int, word: int) -> Pointer:
        if (word, dtype) not in self._pointers:
            address = word
            if word < 0:
                slot, offset = divmod(~word, 1 << frame.OFFSET_BITS)
                base = _load(self._pointer(dtypes.int64, 0, frame_address), np.int64(frame.SLOTS + slot))
                address = int(base) + offset - frame.OFFSET_BIAS
            memory, start = self._locate(address)
            self._pointers[word, dtype] = Pointer(memory.view(dtype), start // dtype.itemsize)
        return self._pointers[word, dtype]

    def _block_memory(self, dtype: DType, nbytes: int) -> Pointer:
        thread: Any = threading.current_thread()
        return Pointer(self._shared.setdefault(thread.blockIdx.x, np.full(nbytes, GARBAGE, np.uint8)).view(dtype), 0)

    def _warp(self) -> tuple[Meeting, int]:
        """This thread's warp, and its lane."""
        thread: Any = threading.current_thread()
        number, lane = divmod(thread.threadIdx.x, WARP)
        key = thread.blockIdx.x, number
        size = min(WARP, self._threads - number * WARP)
        return self._warps.get(key) or self._warps.setdefault(key, Meeting(size)), lane

    def _shuffle_xor(self, value: Any, distance: int) -> Any:
        warp, lane = self._warp()
        return warp.meet(lane, value)[lane ^ distance]

    def _atomic_max(self, pointer: Pointer, index: Any, value: Any) -> None:
        with self._lock:
            _store(pointer, index, max(_load(pointer, index), value.max()))


def _c_fma(name: str, kind: Any) -> Any:
    function = getattr(ctypes.PyDLL(ctypes.util.find_library("m") or "ucrtbase"), name)
    function.restype, function.argtypes = kind, [kind] * 3
    return np.frompyfunc(function, 3, 1)


_FMA = {4: _c_fma("fmaf", ctypes.c_float), 8: _c_fma("fma", ctypes.c_double)}


def _fma(a: Any, b: Any, c: Any) -> Any:
    return c.dtype.type(_FMA[c.itemsize](a, b, c))


def _select(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if condition.ndim or a.ndim != b.ndim else a if condition else b


def _load(pointer: Pointer, index: Any) -> Any:
    return pointer.elements[pointer.places(index)]


def _store(pointer: Pointer, index: Any, value: Any) -> None:
    pointer.elements[pointer.places(index)] = value


def _store_where(pointer: Pointer, index: Any, value: Any, mask: Any) -> None:
    if mask.any():
        _store(pointer, index[mask], value[mask])


def _store_run(pointer: Pointer, index: Any, pack: Any) -> None:
    pointer.run(index, len(pack))[:] = pack


_PURE: dict[str, Any] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "and_", "or_", "xor")},
    **{op: getattr(np, op) for op in ("sqrt", "floor", "ceil", "rint", "trunc", "absolute")},
    "div": operator.truediv,
    "not_": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "rem": np.fmod,
    "quot": lambda a, b: a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b,
    "fma": _fma,
    "select": _select,
    "literal": lambda dtype, bits: dtypes.from_bits(bits, dtypes.canonical(dtype)),
    "steps": lambda start, step, lanes: start + step * np.arange(lanes, dtype=start.dtype),
    "spread": lambda value, lanes: np.full(lanes, value),
    "lane": operator.getitem,
    "part": lambda pack, start, lanes: pack[start : start + lanes],
    "join": lambda a, b: np.concatenate([a, b]),
    "any_of": operator.methodcaller("any"),
    "fma_outer": lambda a, b, c: _fma(a[:, None], b, c.reshape(len(a), len(b))).ravel(),
    "moved": lambda pointer, count: Pointer(pointer.elements, pointer.start + int(count)),
    "load": _load,
    "store": _store,
    "store_where": _store_where,
    "load_run": lambda pointer, index, lanes: pointer.run(index, lanes).copy(),
    "store_run": _store_run,
}

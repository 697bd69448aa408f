"""Large buffers are pooled and aligned: a fresh one costs a page fault every 4 KiB."""

from __future__ import annotations

import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from nuvec._backends.usage import Usage
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import OutOfMemoryError
from nuvec._core.base.layout import Shape, size_class
from nuvec._core.base.limits import require_capacity, require_room

POOLED_BYTES = 1 << 16
_ALIGNMENT = 128
_SPARE_BYTES = 1 << 28  # the pool keeps this much idle memory, or as much as is in use if that is more


class _Block(np.ndarray[Any, Any]):
    """Memory that goes back to the pool when the array on it dies.

    NumPy bases a view on the first owner of another type, so every view keeps that array alive, not just the block.
    """

    start: int
    lease: weakref.ref[NumpyArray] | None

    def release(self, lease: object) -> None:
        self.lease = None
        if _pool is not None:  # an array may outlive this module's names when the interpreter exits
            _pool.take_back(self)


class _Pages(mmap.mmap):
    """Memory of its own from the system, for one array."""


def _refused(size: int) -> OutOfMemoryError:
    return OutOfMemoryError("allocate", f"the system refused {size:,} bytes; work in smaller pieces")


class _Pool:
    """Threads share it without a lock: each list operation is atomic, and the byte counts only guide trimming."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)
        self._idle_bytes = self._used_bytes = 0
        self.usage = Usage()

    def lend(self, size: int, is_temporary: bool) -> _Block:
        if is_temporary and not self._idle[size]:  # a larger one will soon be back, and is mapped already
            size = min((other for other, idle in list(self._idle.items()) if idle and other > size), default=size)
        try:
            block = self._idle[size].pop()  # the most recently used, which may still be in a cache
        except IndexError:
            block = self._fresh(size)
        else:
            self._idle_bytes -= size
        self._used_bytes += size
        self.usage.add(size)
        return block

    def _fresh(self, size: int) -> _Block:
        self.make_room(size)
        require_capacity(self._used_bytes + size)  # a compiled call takes all its blocks before it touches any
        try:
            block = _Block(size, np.uint8)
        except MemoryError:
            if self._trim(0, 0):
                return self._fresh(size)
            raise _refused(size) from None
        block.start = -block.ctypes.data % _ALIGNMENT
        return block

    def make_room(self, size: int) -> None:
        try:
            require_room(size)
        except OutOfMemoryError:
            self._trim(0, 0)
            require_room(size)

    def take_back(self, block: _Block) -> None:
        self._idle[block.size].append(block)
        self._used_bytes -= block.size
        self.usage.active -= block.size
        self._idle_bytes += block.size
        if self._idle_bytes > (spare := max(_SPARE_BYTES, self._used_bytes)):
            self._trim(block.size, spare)

    def _trim(self, wanted_size: int, spare: int) -> bool:
        """Whether it freed any. Blocks of the size just used go last."""
        has_freed = False
        for size in sorted(self._idle, key=wanted_size.__eq__):
            with suppress(IndexError):
                while self._idle_bytes > spare:
                    self._idle_bytes -= self._idle[size].pop(0).size
                    has_freed = True
        return has_freed


_pool = _Pool()
make_room = _pool.make_room  # for what NumPy is about to allocate
usage = _pool.usage
_counted: dict[int, weakref.ref[NumpyArray]] = {}  # by id


def counted(array: NumpyArray, operands: Sequence[NumpyArray]) -> NumpyArray:
    """An op's result, which is in `usage` until it dies if NumPy allocated it."""
    if array.base is None and (key := id(array)) not in map(id, operands):
        size = array.nbytes

        def release(_: object, references: dict[int, Any] = _counted, usage: Usage = usage) -> None:
            del references[key]  # defaults, since an array may outlive this module's names
            usage.active -= size

        _counted[key] = weakref.ref(array, release)
        usage.add(size)
    return array


def uncounted_bytes(values: Iterable[Any]) -> int:
    """Of the NumPy arrays among these that are neither pooled nor `counted`. Views count once, as their whole base."""
    bases = {id(base): base for value in values if isinstance(value, np.ndarray) for base in [_base(value)]}
    others = (base for key, base in bases.items() if type(base) is not _Block and key not in _counted)
    return sum(prod(compress(base.shape, base.strides)) * base.itemsize for base in others if base.size)


def _base(array: NumpyArray) -> NumpyArray:
    base = array.base if isinstance(array.base, np.ndarray) else getattr(array.base, "base", None)  # for as_strided
    return _base(base) if isinstance(base, np.ndarray) else array


def owns_memory(array: NumpyArray) -> bool:
    """Whether the array is no view, so that all views of its memory refer to it."""
    return array.flags.writeable and (array.base is None or type(array.base) in (_Block, _Pages))


def aligned_bytes(size: int) -> NumpyArray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def untouched_zeros(shape: Shape, dtype: DType) -> NumpyArray:
    """They take memory only where they are written. NumPy's may come in huge pages, or be cleared by `calloc`."""
    if (size := prod(shape) * dtype.itemsize) < POOLED_BYTES:
        return np.zeros(shape, dtype)
    access = mmap.ACCESS_DEFAULT if os.name == "nt" else mmap.ACCESS_COPY  # so that a forked child has its own
    try:
        pages = _Pages(-1, size, access=access)
    except (OSError, OverflowError):
        raise _refused(size) from None
    return np.ndarray(shape, dtype, pages)


def allocate(shape: Shape, dtype: DType, is_temporary: bool = False) -> NumpyArray:
    """An uninitialised dense array."""
    size = prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _pool.lend(size_class(size) + _ALIGNMENT, is_temporary)
    array: NumpyArray = np.ndarray(shape, dtype, block, block.start)
    block.lease = weakref.ref(array, block.release)
    return array

"""How far things may nest and grow, and how much memory an array may take."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path

from nuvec._core.base.cgroups import PROC, limited_memory, named_numbers
from nuvec._core.base.errors import InvalidValueError, OutOfMemoryError, TooLargeError
from nuvec._core.base.layout import Shape

MAX_AXES = 64  # NumPy's own
MAX_ELEMENTS = 1 << 48  # of any value, stored or not, so that no count of bytes or tasks overflows
MAX_TREE_DEPTH = 100
WRAPPING_LEVELS = 4  # more, for a tuple at the top: it may be a call's arguments or results, each of full depth
MAX_NESTED_TRANSFORMS = 32
MAX_TRACED_OPS = 1_000_000


def too_many_axes(op_name: str, rank: int) -> InvalidValueError:
    fix = "merge axes with reshape, or drop those of size 1 with squeeze"
    return InvalidValueError(
        op_name, f"needs {rank} axes, but an array has at most {MAX_AXES} axes, those that vmap adds too; {fix}"
    )


def require_shape(op_name: str, shape: Shape) -> None:
    """An empty array's other axes count too, since its strides depend on them."""
    if len(shape) > MAX_AXES:
        raise too_many_axes(op_name, len(shape))
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise TooLargeError(op_name, f"shape {shape} is too large; check the shapes that are broadcast")


CHECKED_BYTES = 1 << 26  # asking the system costs as much as filling about a megabyte
_ARRAY_BYTES = 1 << 10  # the Python objects of one slice


def require_room(nbytes: int) -> None:
    """For an array that is about to be written."""
    if nbytes >= CHECKED_BYTES and nbytes > (free := host_memory()[1]):
        raise _too_large(nbytes, f"{_size(free)} is free")


def require_capacity(nbytes: int) -> None:
    """For what may be in memory already, or may take none."""
    if nbytes >= CHECKED_BYTES and nbytes > _capacity():
        raise _too_large(nbytes, f"this machine has {_size(_capacity())}")


def require_arrays(count: int) -> None:
    """For a list of separate arrays, each of which takes memory even if it has no elements."""
    if (nbytes := count * _ARRAY_BYTES) >= CHECKED_BYTES and nbytes > (free := host_memory()[1]):
        raise _too_large(nbytes, f"{_size(free)} is free", f"{count:,} separate arrays are too many; keep them in one")


def _too_large(
    nbytes: int, room: str, fix: str = "check the shapes that are broadcast, or work in pieces"
) -> OutOfMemoryError:
    return OutOfMemoryError("allocate", f"needs {_size(nbytes)} of memory, but {room}; {fix}")


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB"


@cache
def _capacity() -> int:
    return host_memory()[0]


def host_memory(proc: Path = PROC) -> tuple[int, int]:
    """The bytes that this process could ever use, and could still take. Swap and control groups count."""
    total = free = sys.maxsize  # Windows does not overcommit, so there the allocation itself fails
    with suppress(AttributeError, OSError, ValueError):
        total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        kib = named_numbers(proc / "meminfo")
        total, free = (kib["MemTotal"] + kib["SwapTotal"]) << 10, (kib["MemAvailable"] + kib["SwapFree"]) << 10
    return limited_memory(total, free, proc)

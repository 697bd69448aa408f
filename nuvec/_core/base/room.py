"""Refuses an array that the host's memory cannot hold, since a system that overcommits would kill the process later."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from nuvec._core.base.errors import OutOfMemoryError

CHECKED_BYTES = 1 << 26  # asking the system costs as much as filling about a megabyte
_ARRAY_BYTES = 1 << 10  # the Python objects of one slice
# For control groups of version 2 and 1: the limit, the use, and the line of memory.stat that the system can reclaim.
_GROUP_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_cache"),
)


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


def host_memory(meminfo: Path = Path("/proc/meminfo"), cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """The bytes that this process could ever use, and could still take. Swap and a container's limit count."""
    total = free = sys.maxsize  # Windows does not overcommit, so there the allocation itself fails
    with suppress(AttributeError, OSError, ValueError):
        total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        kib = _numbers(meminfo)
        total, free = (kib["MemTotal"] + kib["SwapTotal"]) << 10, (kib["MemAvailable"] + kib["SwapFree"]) << 10
    for limit_file, used_file, reclaimable in _GROUP_FILES:
        with suppress(OSError, KeyError, ValueError):
            limit, used = (int((cgroup / name).read_text()) for name in (limit_file, used_file))
            used -= _numbers((cgroup / limit_file).with_name("memory.stat"))[reclaimable]
            total, free = min(total, limit), min(free, limit - used)
    return total, free


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}

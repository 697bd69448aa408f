"""The limits that Linux's control groups set on this process, as containers, Slurm and systemd do."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
# By version. For memory: the limit, the use, and the line of memory.stat that the system can reclaim.
_CPU_FILES = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    2: ("memory.max", "memory.current", "file"),
}


def cpu_quota(proc: Path = PROC) -> int | None:
    """The cores that the process may keep busy, if that is limited."""
    cores = []
    for group, version in _groups("cpu", proc):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in _CPU_FILES[version]).split())
            cores += [math.ceil(quota / period)] if quota > 0 else []
    return min(cores, default=None)


def limited_memory(total: int, free: int, proc: Path = PROC) -> tuple[int, int]:
    """What the groups leave of the machine's total and free bytes."""
    machine = total
    for group, version in _groups("memory", proc):
        limit_file, used_file, reclaimable = _MEMORY_FILES[version]
        with suppress(OSError, KeyError, ValueError):
            if (limit := int((group / limit_file).read_text())) < machine:
                total = min(total, limit)
                used = int((group / used_file).read_text()) - named_numbers(group / "memory.stat")[reclaimable]
                free = min(free, limit - used)
    return total, free


def named_numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def _groups(controller: str, proc: Path) -> list[tuple[Path, int]]:
    """The folder and version of the process's own group and of its ancestors, whose limits bind it too."""
    try:
        own, mounts = ((proc / "self" / name).read_text(errors="surrogateescape") for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    paths = {name: path for names, path in re.findall(r"(?m)^\d+:(.*?):(.*)", own) for name in names.split(",")}
    groups = []
    for root, folder, is_2, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S+ (\S+)", mounts):
        with suppress(KeyError, ValueError):  # a mount may show only a part of the tree, without this process
            if is_2 or controller in options.split(","):
                group = Path(paths["" if is_2 else controller]).relative_to(_unescaped(root))
                groups += [(Path(_unescaped(folder), part), 2 if is_2 else 1) for part in (group, *group.parents)]
    return groups


def _unescaped(field: str) -> str:
    """mountinfo spells a space or a backslash, which systemd's names often have, in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)

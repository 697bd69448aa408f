"""What the launcher of an MPI job tells a process, before MPI has started."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")
_RANK_PROCESS = "_NUVEC_RANK_PROCESS"
_SECONDS_TO_FORWARD_OUTPUT = 0.2


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def announced_size() -> int | None:
    return _number(_SIZES)


def was_launched() -> bool:
    return announced_size() is not None or "PMIX_RANK" in os.environ


def claim_rank() -> None:
    """The processes that this one starts inherit the launcher's variables, but are no ranks."""
    os.environ[_RANK_PROCESS] = str(os.getpid())


def is_child_of_rank() -> bool:
    return os.environ.get(_RANK_PROCESS, str(os.getpid())) != str(os.getpid())


def end_job_on_exception(end: Callable[[], None]) -> None:
    """Call `end` once an uncaught exception has been shown."""
    show, process = sys.excepthook, os.getpid()

    def show_and_end(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        try:
            show(kind, error, trace)
        finally:
            if os.getpid() == process:
                announce_end(f"{kind.__name__}: {error}".removesuffix(": "))
                end()

    sys.excepthook = show_and_end


def announce_end(reason: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"nuvec: rank {_number(_RANKS) or 0} ends the job: {reason}\n")
        sys.stderr.flush()
    time.sleep(_SECONDS_TO_FORWARD_OUTPUT)


def _pmi_socket() -> tuple[int, int] | None:
    """The descriptor and the inode of this process's line to MPICH's launcher."""
    with suppress(OSError, KeyError, ValueError):
        descriptor = int(os.environ["PMI_FD"])
        if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode) and os.get_inheritable(descriptor):
            return descriptor, status.st_ino
    return None


def is_unwatched() -> bool:
    """MPICH's launcher overlooks a process that ends before it starts MPI, and the others wait for it for ever."""
    return _pmi_socket() is not None and not is_child_of_rank() and (announced_size() or 1) > 1


def watch_until_mpi_starts() -> None:
    if not is_unwatched():
        return
    line = _pmi_socket()

    def abort() -> None:
        if line is not None and line == _pmi_socket():
            os.write(line[0], b"cmd=abort exitcode=1\n")

    end_job_on_exception(abort)

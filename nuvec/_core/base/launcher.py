"""What the launcher of an MPI job tells a process, and how to end the job, even before MPI has started."""

from __future__ import annotations

import os
import stat
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_SIZELESS = ("PMIX_RANK", "PMI_RANK", "PMI_PORT")  # other signs of a launcher
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")
_RANK_PROCESS = "_NUVEC_RANK_PROCESS"
_SECONDS_TO_FORWARD_OUTPUT = 0.2


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def announced_size() -> int | None:
    return _number(_SIZES)


def sign_of_launch() -> str | None:
    """The variable that shows that a launcher started this process."""
    return next((f"{name}={os.environ[name]}" for name in (*_SIZES, *_SIZELESS) if os.environ.get(name)), None)


def claim_rank() -> None:
    """The processes that this one starts inherit the launcher's variables, but are no ranks."""
    os.environ[_RANK_PROCESS] = str(os.getpid())


def is_child_of_rank() -> bool:
    return os.environ.get(_RANK_PROCESS, str(os.getpid())) != str(os.getpid())


def is_overlooked() -> bool:
    """MPICH's launcher overlooks a process that ends before it starts MPI, and the others wait for it for ever."""
    with suppress(OSError, KeyError, ValueError):
        line = int(os.environ["PMI_FD"])  # a program that a rank starts has the variable, but not the socket
        is_rank = stat.S_ISSOCK(os.fstat(line).st_mode) and os.get_inheritable(line) and not is_child_of_rank()
        return is_rank and (announced_size() or 1) > 1
    return False


def running_mpi() -> Any:
    """mpi4py's module, if MPI has started and not yet ended."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def end_job(reason: str) -> NoReturn:
    """Stop every rank."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError, ValueError, AttributeError, KeyboardInterrupt):
        sys.stderr.write(f"nuvec: rank {_number(_RANKS) or 0} ends the job: {reason}\n")
        sys.stderr.flush()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
    if (mpi := running_mpi()) is not None:
        mpi.COMM_WORLD.Abort(1)
    elif is_overlooked():
        # A session makes the launcher watch this process and, unlike `MPI.Init`, waits for no other rank.
        with suppress(ImportError, OSError, RuntimeError):
            import_module("mpi4py").rc.initialize = False
            import_module("mpi4py.MPI").Session.Init()
    os._exit(1)  # MPICH may return from an abort


def end_job_on_exception() -> None:
    show, process = sys.excepthook, os.getpid()

    def show_and_end(cls: type[BaseException], error: BaseException, trace: Any) -> None:
        try:
            show(cls, error, trace)
        finally:
            if os.getpid() == process:
                end_job("".join(traceback.format_exception_only(error)).strip())

    sys.excepthook = show_and_end

"""Joining the job, and leaving it so that no rank is left waiting."""

from __future__ import annotations

import atexit
import json
import os
import platform
import sys
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from nuvec.backends.cpu.threads import container_quota, limit_default_threads
from nuvec.base import launcher
from nuvec.distributed.link import Header, JobError, Link

_joining, _process = threading.Lock(), os.getpid()
_links: list[Link] = []


def has_job() -> bool:
    """Whether a launcher started this process, or the program has itself started MPI among several."""
    if _links:
        return True
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1
    return (is_running or launcher.was_launched()) and not launcher.is_child_of_rank()


@cache
def why_mpi_is_missing() -> str | None:
    """Loads the library without starting it."""
    try:
        import mpi4py

        before, mpi4py.rc.initialize = mpi4py.rc.initialize, False
        try:
            from mpi4py import MPI  # noqa: F401
        finally:
            mpi4py.rc.initialize = before
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


def link() -> Link | None:
    """None for a process that is alone."""
    if not _links and has_job() and launcher.announced_size() != 1:
        with _joining:
            if not _links:
                _join()
    return _links[0] if _links else None


def _join() -> None:
    size = launcher.announced_size()
    try:
        from mpi4py import MPI
    except (ImportError, OSError, RuntimeError) as error:
        problem = f"this process is one of {size or 'several'} in a job, but MPI cannot be loaded ({error})"
        raise JobError("distributed.init", f"{problem}; install it with `pip install 'nuvec[mpi]'`") from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if size is not None and MPI.COMM_WORLD.Get_size() == 1:
        problem = f"the launcher started {size} processes, but MPI sees only this one"
        raise JobError("distributed.init", f"{problem}; use the mpiexec of the MPI library that mpi4py loads")
    joined = Link(MPI)
    _links.append(joined)
    launcher.claim_rank()
    if not launcher.is_watching():
        launcher.end_job_on_exception(lambda: MPI.COMM_WORLD.Abort(1))
    # MPI deletes this attribute first of all if the program calls `MPI.Finalize()` itself.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave(joined, MPI)), None)
    _share_cores(joined)


def _share_cores(joined: Link) -> None:
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    host, peers = platform.node(), [peer for peer in range(joined.size) if peer != joined.rank]
    with joined.turn("distributed.init"):
        notes = joined.meet(peers, Header("init", note=json.dumps([host, cores])))
        joined.swap([], [])
    neighbours = [theirs for where, theirs in map(json.loads, notes.values()) if where == host]
    share = share_of_cores(cores, neighbours, container_quota(Path("/sys/fs/cgroup")))
    joined.is_crowded = share < 1
    limit_default_threads(int(share))


def share_of_cores(own: Collection[int], neighbours: Sequence[Collection[int]], quota: int | None) -> Fraction:
    """Each core is split evenly among the ranks that may run on it, and a container's quota among all."""
    users = Counter(core for cores in (own, *neighbours) for core in cores)
    share = sum((Fraction(1, users[core]) for core in own), Fraction())
    return share if quota is None else min(share, Fraction(quota, len(neighbours) + 1))


def _leave(joined: Link, mpi: Any) -> None:
    reason = "it ends after an op that it left halfway" if joined.is_broken else None
    if senders := joined.unreceived():
        reason = f"it ends without a recv for what rank {senders[0]} sent"
    try:
        if reason is None:
            joined.leave()
            return
    except KeyboardInterrupt:
        reason = "KeyboardInterrupt"
    launcher.announce_end(reason)
    mpi.COMM_WORLD.Abort(1)


@atexit.register
def _at_exit() -> None:
    if os.getpid() != _process and not (_links and _links[0].process == os.getpid()):
        return
    if not _links and launcher.is_unwatched() and why_mpi_is_missing() is None and not _is_finalized():
        link()  # only to say that it has ended
    if _links and not _is_finalized():
        mpi: Any = sys.modules["mpi4py.MPI"]
        _leave(_links[0], mpi)


def _is_finalized() -> bool:
    return bool(sys.modules["mpi4py.MPI"].Is_finalized())

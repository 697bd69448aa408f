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
from contextlib import suppress
from fractions import Fraction

from nuvec._backends.cpu.runtime.threads import limit_default_threads
from nuvec._core.base import launcher
from nuvec._core.base.cgroups import cpu_quota
from nuvec.distributed.link import Header, JobError, Link

_joining, _importer = threading.Lock(), os.getpid()
_links: list[Link] = []


def _is_among_several() -> bool:
    """Whether the program has itself started MPI."""
    return (mpi := launcher.running_mpi()) is not None and mpi.COMM_WORLD.Get_size() > 1


def exists() -> bool:
    return (launcher.sign_of_launch() is not None or _is_among_several()) and not launcher.is_child_of_rank()


def join() -> Link | None:
    """None for a process that is alone."""
    if not _links and exists() and (launcher.announced_size() != 1 or _is_among_several()):
        with _joining:
            if not _links:
                _join()
    return _links[0] if _links else None


def world_link() -> Link:
    if (link := join()) is None:
        raise JobError("distributed", "the group belongs to a job of which this process is no rank")
    return link


def _join() -> None:
    size, sign = launcher.announced_size(), launcher.sign_of_launch()
    try:
        from mpi4py import MPI
    except (ImportError, OSError, RuntimeError) as error:
        problem = f"this process is a rank of a job ({sign}), but MPI cannot be loaded ({error})"
        raise JobError("distributed.init", f"{problem}; the extra nuvec[mpi] installs it") from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
        atexit.register(_finalize)
    if size is not None and MPI.COMM_WORLD.Get_size() == 1:
        problem = f"the launcher started {size} processes ({sign}), but MPI sees only this one"
        raise JobError("distributed.init", f"{problem}; use the mpiexec of the MPI library that mpi4py loads")
    launcher.claim_rank()
    launcher.end_job_on_exception()
    _links.append(link := Link(MPI))
    # MPI deletes this attribute first of all if the program calls `MPI.Finalize()` itself.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave(link)), None)
    _meet(link)


def _meet(link: Link) -> None:
    """The ranks tell each other where they run."""
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    host, peers = platform.node(), [peer for peer in range(link.size) if peer != link.rank]
    with link.turn("distributed.init"):
        notes = link.meet(peers, Header("init", note=json.dumps([host, cores, link.hosts.own])))
    places = {peer: json.loads(note) for peer, note in notes.items()}
    link.hosts.watch({peer: addresses for peer, (_, _, addresses) in places.items()})
    neighbours = [theirs for where, theirs, _ in places.values() if where == host]
    share = share_of_cores(cores, neighbours, cpu_quota())
    link.is_crowded = share < 1
    limit_default_threads(int(share))


def share_of_cores(own: Collection[int], neighbours: Sequence[Collection[int]], quota: int | None) -> Fraction:
    """Each core is split evenly among the ranks that may run on it, and a container's quota among all."""
    users = Counter(core for cores in (own, *neighbours) for core in cores)
    share = sum((Fraction(1, users[core]) for core in own), Fraction())
    return share if quota is None else min(share, Fraction(quota, len(neighbours) + 1))


def _leave(link: Link) -> None:
    if link.process != os.getpid():
        return
    if link.is_broken:
        launcher.end_job("it has ended after an op that it left halfway")
    if senders := link.unreceived():
        launcher.end_job(f"it has ended without a recv for what rank {senders[0]} sent")
    try:
        link.leave()
    except KeyboardInterrupt:
        launcher.end_job("KeyboardInterrupt")
    except JobError as error:
        launcher.end_job(str(error))


def _finalize() -> None:
    if _links and _links[0].process == os.getpid() and (mpi := launcher.running_mpi()) is not None:
        mpi.Finalize()


@atexit.register
def _at_exit() -> None:
    if not _links and os.getpid() == _importer and launcher.is_overlooked() and "mpi4py.MPI" not in sys.modules:
        with suppress(JobError):
            join()  # only to say that it has ended
    if _links and launcher.running_mpi() is not None:
        _leave(_links[0])

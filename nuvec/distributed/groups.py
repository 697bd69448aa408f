"""Groups of ranks."""

from __future__ import annotations

import json
from importlib.util import find_spec

import attrs

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TraceError
from nuvec._core.graph.scope import innermost_abstract
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.failures import errors_of
from nuvec.distributed import job
from nuvec.distributed.link import Header, JobError

_BACKENDS = ("any", "mpi")


@attrs.frozen(repr=False)
class Group:
    """Some of the job's processes, numbered from 0. `init` gives the group of all, and `split` smaller ones.

    >>> world = nv.distributed.init()
    >>> world.rank(), world.size()
    (0, 1)
    """

    _members: tuple[int, ...]  # their ranks in the job
    _own: int

    def rank(self) -> int:
        """This process's number in the group."""
        return self._members.index(self._own)

    def size(self) -> int:
        """The number of processes in the group."""
        return len(self._members)

    def split(self, color: int, key: int = -1) -> Group:
        """The group of those that give the same `color`. Every rank of this group must call it.

        They are numbered in the order of `key`, for which a negative number stands for the rank in this group.
        """
        with errors_of("split"):
            color, key = as_int(color, "color"), as_int(key, "key")
        if (scope := innermost_abstract()) is not None:
            raise TraceError(scope.name, "a group cannot be split while a function is traced; split it beforehand")
        if self.size() == 1:
            return self
        own, link = [color, self.rank() if key < 0 else key], job.world_link()
        with link.turn("split"):
            notes = link.meet(peers_of(self), Header(titled("split", self), note=json.dumps(own)))
        choices = {self._own: own} | {peer: json.loads(note) for peer, note in notes.items()}
        alike = [member for member in self._members if choices[member][0] == color]
        return Group(tuple(sorted(alike, key=lambda member: choices[member][1])), self._own)

    def __repr__(self) -> str:
        return f"Group(rank={self.rank()}, size={self.size()})"


def peers_of(group: Group) -> list[int]:
    return [member for member in group._members if member != group._own]


def titled(op: str, group: Group) -> str:
    is_everyone = group._members == tuple(range(job.world_link().size))
    return op if is_everyone else f"{op} among ranks {list(group._members)}"


def as_group(group: Group | None) -> Group:
    if group is not None and not isinstance(group, Group):
        raise InvalidTypeError("", f"group must come from distributed.init() or split(), not be {group!r}")
    return group or init()


def is_available(backend: str = "any") -> bool:
    """Whether mpi4py is installed. It starts nothing; `init(strict=True)` tells whether there is a job to join."""
    return backend in _BACKENDS and find_spec("mpi4py") is not None


def init(strict: bool = False, backend: str = "any") -> Group:
    """Join the job that `mpiexec` started, and give the group of all its processes. Later calls give an equal group.

    A process that no launcher started is a group of one, or with `strict` an error. `backend` is "any" or "mpi".

    >>> nv.distributed.init()
    Group(rank=0, size=1)
    """
    if backend not in _BACKENDS:
        raise InvalidValueError("distributed.init", f"backend must be 'any' or 'mpi', not {backend!r}")
    if strict and not job.exists():
        raise JobError("distributed.init", "this process is no rank of a job; start it with `mpiexec -n 2 python ...`")
    link = job.join()
    return Group((0,), 0) if link is None else Group(tuple(range(link.size)), link.rank)

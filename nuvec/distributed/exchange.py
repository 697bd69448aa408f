"""What a collective does with NumPy arrays.

MPI only moves bytes. Each rank combines one shard of the elements, in the order of `scalar.orders`, and sends it to the
others, so the bits depend on neither the library nor the size of a message.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nuvec._backends.host_memory import allocate
from nuvec._core.base.dtypes import NumpyArray, accumulator, is_half, real_dtype
from nuvec._core.base.errors import TraceError
from nuvec._core.graph.node import Type
from nuvec._core.scalar.orders import reduce_in_order
from nuvec.distributed import job
from nuvec.distributed.groups import Group, peers_of, titled
from nuvec.distributed.link import Header, Link

_COMBINE: dict[str, Callable[[NumpyArray, NumpyArray], NumpyArray]] = {
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),  # `np.maximum` leaves the sign of a zero to the CPU
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
}
_CACHED_ELEMENTS = 1 << 15  # partial sums stay in the cache


class Exchange(NamedTuple):
    """One collective, on arrays of one dtype."""

    kind: str  # sum, mean, max, min, broadcast, gather, scatter, send or recv
    name: str  # for users
    group: Group
    peer: int = 0  # the root, source or destination, by its rank in the group
    axis: int = 0  # along which to gather or scatter
    paths: tuple[str, ...] = ()  # of the arrays in their tree
    remarks: tuple[str, ...] = ()  # what else the ranks must agree on
    is_copy: bool = False

    def without_effects(self) -> Exchange:
        """For a transform that copies the op. The copy must never run."""
        return self._replace(is_copy=True)

    def batched(self) -> Exchange:
        return self._replace(axis=self.axis + 1)

    def run(self, types: Sequence[Type], values: Sequence[NumpyArray]) -> list[NumpyArray]:
        kind, group, link = self.kind, self.group, job.world_link()
        if self.is_copy:
            raise TraceError(self.name, "this transform would have to communicate again; call the op outside of it")
        described: Sequence[Type | NumpyArray] = types if kind == "recv" else values
        dtype, paths = str(described[0].dtype), self.paths or [""] * len(described)
        lines = [f"{path} {dtype} {x.shape}".lstrip() for path, x in zip(paths, described, strict=True)]
        if kind in ("gather", "scatter"):
            values = [np.moveaxis(values[0], self.axis, 0)]
        peer = group._members[self.peer]
        with link.turn(self.name):
            if kind == "send":
                link.send(peer, lines, _packed(values))
                return []
            if kind == "recv":
                link.receive(peer, lines, whole := allocate((types[0].size,), types[0].dtype))
                return _unpacked(whole, types)
            title = f"{self.name} from rank {peer}" if kind == "broadcast" else self.name
            link.meet(peers_of(group), Header(titled(title, group), [*lines, *self.remarks]))
            whole = _collected(link, self, _packed(values), sum(result.size for result in types))
        if kind in ("gather", "scatter"):
            shape = (types[0].shape[self.axis], *values[0].shape[1:])
            return [np.moveaxis(whole.reshape(shape), 0, self.axis)]
        return _unpacked(whole, types)


def _collected(link: Link, exchange: Exchange, given: NumpyArray, size: int) -> NumpyArray:
    kind, members, rank = exchange.kind, exchange.group._members, exchange.group.rank()
    others, whole = [place for place in range(len(members)) if place != rank], allocate((size,), given.dtype)
    parts, shards = _shards(given, len(members)), _shards(whole, len(members))
    own, receivers = whole if kind == "scatter" else shards[rank], others
    if kind == "gather":
        own[...] = given
    elif kind == "broadcast" and rank == exchange.peer:
        link.swap([(members[n], parts[n]) for n in others], [])
        link.swap([(members[n], parts[rank]) for n in others], [])
        whole[...] = given
        return whole
    elif kind == "broadcast":  # each rank passes on a shard, so that the root's line is no bottleneck
        link.swap([], [(members[exchange.peer], own)])
        receivers = [n for n in others if n != exchange.peer]
    else:
        terms = [parts[rank] if n == rank else allocate(own.shape, own.dtype) for n in range(len(members))]
        link.swap([(members[n], parts[n]) for n in others], [(members[n], terms[n]) for n in others])
        _reduce(kind, terms, own)
    if kind != "scatter":
        link.swap([(members[n], own) for n in receivers], [(members[n], shards[n]) for n in others])
    return whole


def _reduce(kind: str, terms: Sequence[NumpyArray], out: NumpyArray) -> None:
    """16-bit floats are combined in float32 and rounded once."""
    wide = accumulator(out.dtype) if is_half(out.dtype) else out.dtype
    with np.errstate(all="ignore"):
        for start in range(0, out.size, _CACHED_ELEMENTS):
            run = slice(start, start + _CACHED_ELEMENTS)
            total = reduce_in_order([term[run].astype(wide, copy=False) for term in terms], _COMBINE.get(kind, np.add))
            if kind == "mean":
                parts = total.view(real_dtype(wide))
                parts /= len(terms)
            out[run] = total


def _shards(vector: NumpyArray, count: int) -> list[NumpyArray]:
    return [vector[vector.size * n // count : vector.size * (n + 1) // count] for n in range(count)]


def _packed(values: Sequence[NumpyArray]) -> NumpyArray:
    if len(values) == 1 and values[0].flags.c_contiguous:
        return values[0].reshape(-1)
    vector = allocate((sum(x.size for x in values),), values[0].dtype)
    for part, x in zip(_unpacked(vector, values), values, strict=True):
        part[...] = x
    return vector


def _unpacked(vector: NumpyArray, like: Sequence[Type | NumpyArray]) -> list[NumpyArray]:
    ends = pairwise(accumulate((x.size for x in like), initial=0))
    return [vector[start:stop].reshape(x.shape) for (start, stop), x in zip(ends, like, strict=True)]

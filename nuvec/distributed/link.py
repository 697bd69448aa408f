"""This process's line to the other ranks. Only MPI's calls that do not block are used, so every wait can be left.

Before any data moves, the ranks of an op swap headers, which say what each is about to do. A rank that ends sends a
last header. So a rank never waits for data that will not come, and never takes data that was meant for another op.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.dtypes import NumpyArray, uint8
from nuvec._core.base.errors import Error, InvalidValueError
from nuvec.distributed.hosts import Hosts

PIECE_BYTES = 1 << 22  # MPI counts in 32 bits
_HEADER_TAG, _DATA_TAG = 1, 2
_SPIN_SECONDS, _BUSY_SECONDS, _LONGEST_NAP = 0.001, 0.02, 0.002
_SEND, _RECV, _HELD, _ENDED = "send", "recv", "held", "ended"
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class JobError(Error, RuntimeError):
    """The job cannot start, or cannot go on."""


class Header(NamedTuple):
    op: str  # with all that the ranks must agree on, but for the arrays
    arrays: list[str] = []  # noqa: RUF012 (it is never changed)
    note: str = ""  # this may differ


class _Held(NamedTuple):
    """An array that came before its `recv`."""

    header: Header
    data: NumpyArray
    requests: list[Any]


class Link:
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._lock = mpi, threading.RLock()
        self._world = mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()
        self.hosts = Hosts()
        self.is_crowded = False  # there are more ranks than cores
        self.is_broken = False  # an op was left halfway
        self.process, self._is_over = os.getpid(), False
        self._inbox: defaultdict[int, deque[Header]] = defaultdict(deque)
        self._held: defaultdict[int, deque[_Held]] = defaultdict(deque)
        self._requests: list[Any] = []  # each keeps its buffer alive

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """One op. After a disagreement that all of its ranks have seen, the next op can run."""
        if os.getpid() != self.process or self._is_over:
            raise JobError(name, "this process has left the job, or is a forked copy of a rank")
        with self._lock:
            if self.is_broken:
                raise JobError(name, f"an earlier op was left halfway on rank {self.rank}, so the job cannot go on")
            self.is_broken = True
            try:
                yield
            except Error as error:
                error.op_name = name
                raise
            self.is_broken = False

    def meet(self, peers: Sequence[int], header: Header) -> dict[int, str]:
        """Wait until the peers have come to the same op, and give their notes."""
        self._announce(peers, header)

        def is_settled() -> bool:
            arrived = [self._inbox[peer][0].op for peer in peers if self._inbox[peer]]
            return len(arrived) == len(peers) or any(op in (_SEND, _RECV, _ENDED) for op in arrived)

        self._wait_for_headers(is_settled)
        answers = {peer: self._next(peer, header) for peer in peers if self._inbox[peer]}
        for peer, answer in answers.items():
            if answer[:2] != header[:2]:
                self.is_broken = len(answers) < len(peers)
                raise _disagreement({self.rank: header, peer: answer})
        self._complete()
        return {peer: answer.note for peer, answer in answers.items()}

    def swap(self, outgoing: Iterable[tuple[int, NumpyArray]], incoming: Iterable[tuple[int, NumpyArray]]) -> None:
        """Send dense vectors to peers, and fill others from peers."""
        for peer, vector in incoming:
            self._requests += self._start(self._world.Irecv, peer, vector)
        for peer, vector in outgoing:
            self._requests += self._start(self._world.Isend, peer, vector)
        self._complete()

    def send(self, peer: int, arrays: list[str], vector: NumpyArray) -> None:
        """Returns when the peer has the data. A rank that waits here holds what others send it, so a ring can turn."""
        header = Header(_SEND, arrays, str(vector.nbytes))
        self._announce([peer], header)

        def is_answered() -> bool:
            for source, headers in self._inbox.items():
                if headers and headers[0].op == _SEND:
                    self._hold(source, headers.popleft())
            return bool(self._inbox[peer])

        self._wait_for_headers(is_answered)
        answer = self._next(peer, header)
        if answer.op != _HELD and answer[:2] != (_RECV, arrays):
            self.is_broken = False
            raise _disagreement({self.rank: header, peer: answer})
        self.swap([(peer, vector)], [])

    def receive(self, peer: int, arrays: list[str], vector: NumpyArray) -> None:
        header, held = Header(_RECV, arrays), self._held[peer].popleft() if self._held[peer] else None
        if held is None:
            self._announce([peer], header)
            self._wait_for_headers(lambda: bool(self._inbox[peer]))
        else:
            self._requests += held.requests
        answer = self._next(peer, header) if held is None else held.header
        if answer[:2] != (_SEND, arrays):
            self.is_broken = False
            raise _disagreement({self.rank: header, peer: answer})
        self.swap([], [(peer, vector)] if held is None else [])
        if held is not None:
            vector.view(uint8)[...] = held.data

    def leave(self) -> None:
        """Tell the others that this rank has ended, and wait until they have, as MPI asks."""
        if self._is_over:
            return
        self._is_over, peers = True, [peer for peer in range(self.size) if peer != self.rank]
        self._announce(peers, Header(_ENDED))
        self._wait_for_headers(lambda: all(self._inbox[peer] and self._inbox[peer][-1].op == _ENDED for peer in peers))
        self._complete()
        self.hosts.close()

    def unreceived(self) -> list[int]:
        """The ranks that sent an array for which no `recv` has come."""
        return [peer for peer, held in self._held.items() if held]

    def _announce(self, peers: Sequence[int], header: Header) -> None:
        encoded = json.dumps(header).encode()
        self._requests += [self._world.Isend(encoded, peer, _HEADER_TAG) for peer in peers]

    def _next(self, peer: int, own: Header) -> Header:
        if self._inbox[peer][0].op == _ENDED:
            raise JobError("", f"rank {peer} has ended, while rank {self.rank} waits for it in {own.op}")
        return self._inbox[peer].popleft()

    def _hold(self, peer: int, header: Header) -> None:
        data = np.empty(int(header.note), uint8)
        self._held[peer].append(_Held(header, data, self._start(self._world.Irecv, peer, data)))
        self._announce([peer], Header(_HELD))

    def _start(self, transfer: Callable[..., Any], peer: int, vector: NumpyArray) -> list[Any]:
        data = vector.view(uint8)
        return [transfer(data[at : at + PIECE_BYTES], peer, _DATA_TAG) for at in range(0, data.size, PIECE_BYTES)]

    def _wait_for_headers(self, is_done: Callable[[], bool]) -> None:
        status = self._mpi.Status()

        def poll() -> bool:
            while (message := self._world.Improbe(self._mpi.ANY_SOURCE, _HEADER_TAG, status)) is not None:
                encoded = bytearray(status.Get_count())
                self._wait(message.Irecv(encoded).Test, _SPIN_SECONDS, _BUSY_SECONDS)
                self._inbox[status.Get_source()].append(Header(*json.loads(encoded)))
            return is_done()

        self._wait(poll, 0, _SPIN_SECONDS if self.is_crowded else _BUSY_SECONDS)

    def _complete(self) -> None:
        for request in self._requests:  # the peers are here, and data moves only while both sides poll
            self._wait(request.Test, _SPIN_SECONDS, _BUSY_SECONDS)
        self._requests.clear()

    def _wait(self, is_done: Callable[[], bool], spin_seconds: float, busy_seconds: float) -> None:
        """Poll in bursts of `spin_seconds`. Between them give way to others, and after `busy_seconds` sleep."""
        start = burst = time.monotonic()
        while not is_done():
            if (now := time.monotonic()) - burst < spin_seconds:
                continue
            if now - start < busy_seconds:
                _give_way()
            elif lost := self.hosts.lost(start):
                raise JobError("", f"{lost}; check the network, or set NUVEC_LINK_TIMEOUT to wait longer")
            else:
                time.sleep(min((now - start) / 32, _LONGEST_NAP))
            burst = time.monotonic()


def _disagreement(headers: dict[int, Header]) -> InvalidValueError:
    """Names the first array in which the two differ."""
    lines = [header.arrays for header in headers.values()]
    place = next((n for n, (a, b) in enumerate(zip(*lines, strict=False)) if a != b), None)
    if place is None:
        place = 0 if len(lines[0]) == len(lines[1]) else min(map(len, lines))
    sides = [
        f"rank {rank} is in {header.op}" + (f" with {own[place]}" if place < len(own) else "")
        for (rank, header), own in sorted(zip(headers.items(), lines, strict=True))
    ]
    return InvalidValueError("", f"the ranks disagree: {sides[0]}, but {sides[1]}")

"""Notices a host that has dropped off the network, for which MPI would wait a quarter of an hour or for ever.

A rank that has waited a while connects to a closed port of each other host, and takes the refusal as a sign of life.
The host's kernel sends that, so unlike a heartbeat it also comes while a rank computes with the GIL, or is stopped.
"""

from __future__ import annotations

import errno
import math
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import TypeAlias

from nuvec._core.base.errors import InvalidValueError

Address: TypeAlias = tuple[str, int]

_DEFAULT_TIMEOUT = "30"
_PROBE_SECONDS = 1.0
_SIOCGIFADDR = 0x8915


def link_timeout() -> float:
    text = os.environ.get("NUVEC_LINK_TIMEOUT", "").strip() or _DEFAULT_TIMEOUT
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InvalidValueError("NUVEC_LINK_TIMEOUT", f"must be a number of seconds above 0, or inf, not {text!r}")


class Hosts:
    """`own` has this rank's addresses, to tell the other ranks."""

    def __init__(self) -> None:
        self.timeout, self._port = link_timeout(), socket.socket()
        self._port.bind(("", 0))  # it never listens, and no other program can
        self.own = [(ip, self._port.getsockname()[1]) for ip in _local_ips(self._port)]
        self._watched: dict[int, list[Address]] = {}  # by the first rank on each host
        self._silent_since: dict[int, float] = {}
        self._probed = -math.inf

    def close(self) -> None:
        self._port.close()

    def watch(self, addresses: Mapping[int, Collection[Address]]) -> None:
        """Of each rank's addresses, those that answer now. A firewall may hide some, and loopback's is this host's."""
        seen, hosts = {ip for ip, _ in self.own}, {}
        for rank, theirs in sorted(addresses.items()):
            hosts[rank] = [(ip, port) for ip, port in theirs if ip not in seen]
            seen.update(ip for ip, _ in theirs)
        answering = _answering([address for host in hosts.values() for address in host])
        self._watched = {rank: kept for rank, host in hosts.items() if (kept := [a for a in host if a in answering])}

    def lost(self, waiting_since: float) -> str | None:
        """For a rank that waits: describes a host that has been silent for too long, on all its addresses."""
        now = time.monotonic()
        if not self._watched or now - max(waiting_since, self._probed) < self.timeout / 10:
            return None
        answering = _answering([address for host in self._watched.values() for address in host])
        self._probed = time.monotonic()
        for rank, host in self._watched.items():
            if answering.intersection(host):
                self._silent_since.pop(rank, None)
            elif self._silent_since.get(rank, -math.inf) < waiting_since:
                self._silent_since[rank] = now
            elif now - self._silent_since[rank] > self.timeout:
                return f"the host of rank {rank} ({host[0][0]}) has not answered for {self.timeout:g} s"
        return None


def _local_ips(any_socket: socket.socket) -> list[str]:
    """The IPv4 address of each interface that has one. Only Linux is asked."""
    found = []
    if sys.platform == "linux":
        import fcntl

        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                found.append(socket.inet_ntoa(request[20:24]))
    return found


def _answering(addresses: Collection[Address]) -> set[Address]:
    """Asks all at once."""
    if not addresses:
        return set()
    found, pending, poller = set(), {}, select.poll()
    with ExitStack() as sockets:
        for address in addresses:
            probe = sockets.enter_context(socket.socket())
            probe.setblocking(False)
            if (status := probe.connect_ex(address)) == errno.EINPROGRESS:
                pending[probe.fileno()] = probe, address
                poller.register(probe, select.POLLOUT)
            elif status in (0, errno.ECONNREFUSED):
                found.add(address)
        end = time.monotonic() + _PROBE_SECONDS
        while pending and (left := end - time.monotonic()) > 0:
            for descriptor, _ in poller.poll(left * 1000):
                probe, address = pending.pop(descriptor)
                poller.unregister(probe)
                if probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (0, errno.ECONNREFUSED):
                    found.add(address)
    return found

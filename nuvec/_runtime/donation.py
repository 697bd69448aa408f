"""Donates a state's arrays to a step that writes them in place, so that nobody sees one half written."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from nuvec._backends.backend import Program, backend_for
from nuvec._core.base.cpython import attribute_references, item_references
from nuvec._core.base.errors import DeviceError
from nuvec._core.graph.node import Node


class Donation:
    """One call, which holds `lock` until the state is whole again. Meanwhile the handles have stand-in nodes."""

    def __init__(self, program: Program) -> None:
        self.lock, self._program, self._process = threading.RLock(), program, os.getpid()
        # The call ends the donation by emptying these.
        self.taken: tuple[tuple[Any, _StandIn], ...] = ()
        self.arrays: Sequence[Any] = ()

    def take(self, handle: Any, value_id: int) -> bool:
        """Whether the handle's value, which the caller has in one variable, may be overwritten."""
        stand_in = _StandIn()
        stand_in.donation = self
        self.taken += ((handle, stand_in),)
        # The swap comes first, so that no other thread can get at the node once its holders have been counted.
        stand_in.type, stand_in.donor, handle._node = handle._node.type, handle._node, stand_in
        donor = stand_in.donor
        # No other handle, pending op, view or export may have it. One variable has the node, and one its value.
        is_unshared = attribute_references(stand_in, "donor") == 2 and attribute_references(donor, "value") == 2
        if is_unshared and id(donor.value) == value_id and donor.ready and self._program.owns_memory(donor.value):
            return True
        handle._node = donor
        return False

    def run(self, donated: Sequence[bool], inputs: Sequence[Any]) -> list[Any]:
        self.arrays = self._program.prepare(inputs, donated)
        arrays = [*self.arrays, *self._program.native(*self.arrays)]
        return [arrays[place] for place in self._program.results]

    def cancel(self) -> None:
        """Take back the writes, however far they came. It may be repeated."""
        if self.arrays:
            self._program.undo(self.arrays)
        for handle, stand_in in self.taken:
            if handle._node is stand_in:
                handle._node = stand_in.donor
        self.taken = self.arrays = ()

    def read(self, donor: Node) -> Any:
        """Another thread waits for the step. A signal's handler, which runs inside the step, gets the old value."""
        is_forked = os.getpid() != self._process
        with nullcontext() if is_forked else self.lock:
            if not self.arrays:
                return _copy(donor)
            if is_forked:
                raise DeviceError("fork", "another thread was writing this array in place; fork between steps")
            written = {id(stand_in.donor.value): stand_in.donor for _, stand_in in self.taken}
            copies = {id(array): _copy(written[id(array)]) if id(array) in written else array for array in self.arrays}
            self._program.undo([copies[id(array)] for array in self.arrays])
            return copies.get(id(donor.value), donor.value)


def _copy(node: Node) -> Any:
    return backend_for(node.type.device).dense(node.value, node.type)


class _StandIn(Node):
    """`value` and `ready` stay unset until someone asks."""

    __slots__ = ("donation", "donor")
    donation: Donation
    donor: Node

    def __getattr__(self, name: str) -> Any:
        if name not in ("value", "ready"):
            raise AttributeError(name)
        self.value = self.donation.read(self.donor)
        self.ready = self.donor.ready
        return getattr(self, name)


def are_unshared(objects: Sequence[Any]) -> bool:
    """Whether each is held by nothing but its container, this sequence, and one variable of the caller."""
    return all(item_references(objects, place) == 3 for place in range(len(objects)))

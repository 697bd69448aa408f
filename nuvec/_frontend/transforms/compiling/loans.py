"""Lends a state's arrays to a step that writes them in place, so that nobody sees one half written."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from nuvec._backends.cpu.program import CpuProgram
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import DeviceError
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.compiling.spare import is_spare


class Loan:
    """One call, which holds `lock` until the state is whole again. Meanwhile the lent handles have stand-in nodes."""

    def __init__(self, program: CpuProgram) -> None:
        self.lock, self._program, self._process = threading.RLock(), program, os.getpid()
        # The call ends the loan by emptying these.
        self.lent: tuple[tuple[Array, _Lent], ...] = ()
        self.arrays: Sequence[NumpyArray] = ()

    def take(self, handle: Array, value_id: int) -> bool:
        """Whether the handle's value, which the caller has in one variable, may be overwritten."""
        stand_in = _Lent(self)
        self.lent += ((handle, stand_in),)
        # The swap comes first, so that no other thread can get at the node once its holders have been counted.
        stand_in.type, stand_in.lender, handle._node = handle._node.type, handle._node, stand_in
        if id(stand_in.lender.value) == value_id and is_spare(stand_in):
            return True
        handle._node = stand_in.lender
        return False

    def run(self, spare: Sequence[bool], inputs: Sequence[NumpyArray]) -> list[NumpyArray]:
        self.arrays = self._program.prepare(inputs, spare)
        arrays = [*self.arrays, *self._program.native(*self.arrays)]
        return [arrays[place] for place in self._program.results]

    def cancel(self) -> None:
        """Take back the writes, however far they came. It may be repeated."""
        if self.arrays:
            self._program.undo(self.arrays)
        for handle, stand_in in self.lent:
            if handle._node is stand_in:
                handle._node = stand_in.lender
        self.lent = self.arrays = ()

    def read(self, lent: NumpyArray) -> NumpyArray:
        """Another thread waits for the step. A signal's handler, which runs inside the step, gets the old value."""
        is_forked = os.getpid() != self._process
        with nullcontext() if is_forked else self.lock:
            if not self.arrays:
                return lent.copy()
            if is_forked:
                raise DeviceError("fork", "another thread was writing this array in place; fork between steps")
            written = {id(stand_in.lender.value) for _, stand_in in self.lent}
            copies = {id(array): array.copy() if id(array) in written else array for array in self.arrays}
            self._program.undo([copies[id(array)] for array in self.arrays])
            return copies.get(id(lent), lent)


class _Lent(Node):
    """`value` and `ready` stay unset until someone asks."""

    __slots__ = ("lender", "loan")
    lender: Node

    def __init__(self, loan: Loan) -> None:
        self.loan = loan

    def __getattr__(self, name: str) -> Any:
        if name not in ("value", "ready"):
            raise AttributeError(name)
        self.value = self.loan.read(self.lender.value)
        self.ready = self.lender.ready
        return getattr(self, name)

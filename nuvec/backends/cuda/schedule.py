"""Turns a plan's steps into runs of kernel calls, and the steps between them that need the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module
from itertools import count, groupby
from typing import NamedTuple, TypeAlias

from nuvec.backends.cuda.cublas import Gemm
from nuvec.backends.cuda.kernels.body import Site
from nuvec.backends.cuda.kernels.factors import Product
from nuvec.backends.cuda.kernels.frame import RUN_ALIGNMENT, Address
from nuvec.backends.cuda.kernels.maps import map_call
from nuvec.backends.cuda.kernels.products import matmul_calls
from nuvec.backends.cuda.kernels.reductions import columns_call, rows_call
from nuvec.backends.cuda.kernels.scatters import scatter_call
from nuvec.backends.cuda.kernels.serial import counter_call, serial_call
from nuvec.backends.cuda.kernels.source import Call
from nuvec.compiler.language import (
    Branch,
    Buffer,
    Callback,
    Dedicated,
    Foreign,
    Launch,
    Matmul,
    Plan,
    Repeat,
    Step,
    View,
    While,
)

ARENA, CONSTANTS, FIRST_ARRAY = 0, 1, 2  # slots; the arrays are the inputs, then the outputs

_PRINTERS = {
    "map": map_call,
    "rows": rows_call,
    "columns": columns_call,
    "ordered": scatter_call,
    "serial": serial_call,
}
_MAX_UNROLLED_CALLS = 1024


class Run(NamedTuple):
    """Kernels that follow one another."""

    number: int
    calls: Sequence[Call]


class Counted(NamedTuple):
    """`start` sets the counter to a step before its first value, and the body begins by moving it."""

    limit: int | View
    reverse: bool
    start: Call
    body: Sequence[Stage]


class Conditional(NamedTuple):
    flag: View
    if_true: Sequence[Stage]
    if_false: Sequence[Stage]
    repeats: bool


class Library(NamedTuple):
    gemm: Gemm
    out: Address


Stage: TypeAlias = Run | Counted | Conditional | Library | Callback | Foreign


class Schedule:
    """Needs no device. Inputs are aligned unless their number is in `misaligned`."""

    def __init__(self, plan: Plan, misaligned: Collection[int] = (), *, may_use_cublas: bool = False) -> None:
        self._plan, self._misaligned, self._may_use_cublas = plan, misaligned, may_use_cublas
        self._launch_numbers = count(1)
        self.runs: list[Run] = []
        self.calls: list[Call] = []  # every one, in no order
        self.arena_bytes = plan.arena_bytes
        self.stages = self._grouped(list(self._items(plan.steps)))

    def address(self, buffer: Buffer, offset: int) -> Address:
        root, start = buffer.root, offset * buffer.dtype.itemsize
        if root.home in ("arena", "constants"):
            slot, start = ARENA if root.home == "arena" else CONSTANTS, root.place + start
        else:
            slot = FIRST_ARRAY + root.place + (len(self._plan.tape.input_types) if root.home == "output" else 0)
        is_misaligned = root.home == "input" and root.place in self._misaligned
        return Address(slot, start, start % RUN_ALIGNMENT == 0 and not is_misaligned)

    def start(self, view: View) -> Address:
        return self.address(view.buffer, view.layout.offset)

    def _grouped(self, items: Sequence[Call | Stage]) -> list[Stage]:
        stages: list[Stage] = []
        for is_call, group in groupby(items, lambda item: isinstance(item, Call)):
            if is_call:
                self.runs.append(Run(len(self.runs), [item for item in group if isinstance(item, Call)]))
                self.calls += self.runs[-1].calls
                stages.append(self.runs[-1])
            else:
                stages += [item for item in group if not isinstance(item, Call)]
        return stages

    def _nested(self, steps: Sequence[Step]) -> list[Stage]:
        return self._grouped(list(self._items(steps)))

    def _items(self, steps: Sequence[Step]) -> Iterator[Call | Stage]:
        for step in steps:
            match step:
                case Launch():
                    site = Site(self.address, next(self._launch_numbers) if self._plan.failures else 0)
                    yield _PRINTERS[step.kernel.mode](step, site)
                case Matmul():
                    yield from self._matmul(step)
                case Dedicated():
                    yield from import_module(f"nuvec.backends.cuda.kernels.{step.prim.kernels}").calls(step, self.start)
                case Repeat():
                    yield from self._repeat(step)
                case While():
                    yield Conditional(step.flag, self._nested(step.body), (), repeats=True)
                case Branch():
                    yield Conditional(step.flag, self._nested(step.if_true), self._nested(step.if_false), repeats=False)
                case _:
                    yield step

    def _matmul(self, step: Matmul) -> Sequence[Call | Stage]:
        product, out = Product.of(step, self.address), self.start(step.out)
        if step.fast and self._may_use_cublas and (gemm := Gemm.of(product)):
            return [Library(gemm, out)]
        calls, scratch_bytes = matmul_calls(product, out, Address(ARENA, self._plan.arena_bytes))
        self.arena_bytes = max(self.arena_bytes, self._plan.arena_bytes + scratch_bytes)
        return calls

    def _repeat(self, step: Repeat) -> Sequence[Call | Stage]:
        """A short loop of known length is written out, so that it stays within the graph around it."""
        counter, can_fail, limit = self.start(step.counter), bool(self._plan.failures), self._known(step.limit)
        body = [counter_call(counter, -1 if step.reverse else 1, adds=True, can_fail=can_fail), *self._items(step.body)]
        start = counter_call(counter, limit or 0 if step.reverse else -1, adds=False, can_fail=can_fail)
        is_straight = all(isinstance(item, Call) for item in body)
        if limit is not None and is_straight and limit * len(body) <= _MAX_UNROLLED_CALLS:
            return [start, *body * limit]
        self.calls.append(start)
        return [Counted(step.limit if limit is None else limit, step.reverse, start, self._grouped(body))]

    def _known(self, view: View) -> int | None:
        slot, start, _ = self.start(view)
        if slot != CONSTANTS:
            return None
        return int.from_bytes(self._plan.constants[start : start + view.buffer.dtype.itemsize], "little", signed=True)

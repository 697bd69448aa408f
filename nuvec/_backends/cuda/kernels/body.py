"""Builds a launch's scalar code at the points that one thread has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple

from nuvec._backends.cuda.kernels.builder import GpuBuilder, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import Buffer, Launch
from nuvec._core.base.dtypes import int64, uint32
from nuvec._core.scalar.arithmetic import neutral
from nuvec._core.scalar.code import Instr
from nuvec._kernels.builder import Pointer, Value


class Site(NamedTuple):
    """What a launch needs to know of the program around it."""

    address: Callable[[Buffer, int], Address]
    number: int  # of the launch, from 1; 0 if nothing in the program can fail
    is_undoable: bool = False  # it writes in place, or records what that overwrites, and so must not follow a failure


class Body:
    """`go_to` picks the points, and `emit` adds instructions for them."""

    def __init__(self, builder: GpuBuilder, launch: Launch, site: Site) -> None:
        self.builder, self.launch, self.code, self._site = builder, launch, launch.kernel.code, site
        self.values: dict[int, Value] = {}
        self._bases: dict[int, Pointer] = {}
        self._strides: dict[tuple[int, int], Value] = {}
        self._indices: Sequence[Value | None] = ()
        self._run = 0
        if site.number and (site.is_undoable or needs_sound_input(launch)):
            self.builder.return_after_failure(site.number)

    @staticmethod
    def of_kernel(name: str, launch: Launch, site: Site) -> Body:
        return Body(GpuBuilder(name, largest_index(launch)), launch, site)

    def go_to(self, indices: Sequence[Value | None], run: int = 0) -> None:
        """An index for each axis; None is 0. With `run`, the last is the first of that many aligned neighbours."""
        self._indices, self._run = indices, run

    def emit(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            instr = self.code[number]
            args = [self.values[arg] for arg in instr.args]
            if instr.op == "position":
                self.values[number] = self._position(instr.attr)
            elif instr.op == "load":
                pointer, index, run = self._place(instr.attr, *args)
                self.values[number] = pointer.load(index, run=run)
            elif instr.op == "store":
                pointer, index, run = self._place(instr.attr, *args[1:])
                pointer.store(index, args[0], run=run)
            elif instr.op == "check":
                self._check(number, *args)
            else:
                self.values[number] = self.builder.pure(instr.op, instr.dtype, args, instr.attr)

    def neutral(self, reduction: Instr) -> Value:
        return self.builder.literal(neutral(reduction.attr, reduction.dtype), reduction.dtype)

    def _terms(self, operand: int) -> list[Value]:
        """Each axis's share of the operand's place."""
        terms = []
        for axis, (index, stride) in enumerate(zip(self._indices, self.launch.operands[operand].strides, strict=True)):
            if index is not None and stride != 0:
                if stride != 1 and (operand, axis) not in self._strides:
                    self._strides[operand, axis] = self.builder.argument(stride)
                terms.append(index if stride == 1 else index * self._strides[operand, axis])
        return terms

    def _lane_steps(self, operand: int) -> list[Value]:
        stride = self.launch.operands[operand].strides[-1]
        if not self._run or stride == 0:
            return []
        return [
            self.builder.index(0).steps(1 if stride == 1 else self._strides[operand, len(self._indices) - 1], self._run)
        ]

    def _position(self, operand: int) -> Value:
        start = self.builder.argument(self.launch.operands[operand].offset, int64)
        terms = self._terms(operand) + self._lane_steps(operand)
        return start + reduce(add, terms).cast(int64) if terms else start

    def _place(self, operand: int, offset: Value | None = None) -> tuple[Pointer, Value | int, int]:
        """What all lanes share moves the pointer, and the rest is the index."""
        buffer, strides, start = self.launch.operands[operand]
        assert buffer is not None
        address = self._site.address(buffer, start)
        if operand not in self._bases:
            self._bases[operand] = self.builder.pointer(address, buffer.dtype)
        pointer, terms = self._bases[operand], self._terms(operand)
        run = self._run if offset is None and is_run(address, strides, self._run) else 0
        terms += [] if run else self._lane_steps(operand)
        shared, apart = [term for term in terms if not term.lanes], [term for term in terms if term.lanes]
        if shared and not apart and offset is None:
            return pointer, reduce(add, shared), run
        if shared:
            pointer = pointer.moved(reduce(add, shared))
        if offset is not None:
            return pointer, offset + reduce(add, apart).cast(int64) if apart else offset, 0
        return pointer, reduce(add, apart) if apart else 0, run

    def _check(self, position: int, valid: Value, culprit: Value, failure: Value) -> None:
        builder = self.builder
        with builder.when((~valid).any()):
            rank = builder.literal(sum(instr.op == "check" for instr in self.code[:position]), uint32)
            for index, extent in zip(self._indices, self.launch.extents, strict=True):
                rank = rank * builder.argument(extent, uint32)
                rank = rank if index is None else rank + index.cast(uint32)
            builder.report_failure(rank.steps(1, self._run) if self._run else rank, valid, culprit, failure)


def largest_index(launch: Launch) -> int:
    return max([prod(launch.extents), *(reach(launch.extents, o.strides) for o in launch.operands)])


def is_run(address: Address, strides: Sequence[int], run: int) -> bool:
    """Whether every `run` neighbours along the last axis can be moved by one aligned instruction."""
    return bool(run) and strides[-1] == 1 and address.is_aligned and not any(stride % run for stride in strides[:-1])


def needs_sound_input(launch: Launch) -> bool:
    """After a failure buffers may hold anything, which must not become an index, a trip count or another report."""
    return any(
        i.op in ("check", "loop") or len(i.args) == {"load": 1, "store": 2}.get(i.op) for i in launch.kernel.code
    )

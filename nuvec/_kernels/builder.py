"""The builder of kernels: scalar code (see `nuvec._core.scalar.code`) grown by vectors, memory and control flow.

A value is a scalar or a vector of lanes. Every element-wise op takes both, and spreads a scalar over the lanes, so
recipes work on vectors as they are. Each back end has a printer for these further instructions:

    parameter   one of the kernel's 64-bit arguments, cut to the dtype; attr: its position
    pointer     the place that such an argument names; attr: its position
    local       a pointer to memory of the task's own; attr: the count of elements
    scratch     likewise, to the job's `scratch_bytes`, which may be too many for a stack. Only on the CPU
    moved       args: (pointer, count of elements)
    load        args: (pointer, index) or (pointer, index, mask). Lanes outside the mask are zero
    store       args: (value, pointer, index) or (value, pointer, index, mask)
    prefetch    args: (pointer,), which may point anywhere. Only on the CPU
    steps       args: (start, step); attr: the lanes of the vector start, start + step, ...
    shuffle     args: one or two values; attr: for each lane of the result, its place among theirs.
                On the CPU, two must have the same number of lanes
    lane        attr: its number
    any         whether some lane is true

and for the checks, variables, loops and branches of serial kernels: see `nuvec._compiler.language`. The attr of a load
or store says that the lanes are neighbours, and aligned to their joint size. Literals, parameters, pointers and local
memory exist from the kernel's entry on; any other value only until the end of its block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias, cast

from nuvec._core.base.dtypes import DType, bool_, canonical, int32, int64, uint8
from nuvec._core.scalar.code import Code, Instr, Scalar, select

Index: TypeAlias = "Value | int"

ENTRY_OPS = ("literal", "parameter", "pointer", "local", "scratch")


class Value(Scalar):
    """A scalar (`lanes` is 0) or a vector."""

    __slots__ = ("lanes",)
    code: Builder
    lanes: int

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        return select(self, if_true, if_false)

    def min(self, other: Index) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Index) -> Value:
        return (self > other).select(self, other)

    def divmod(self, divisor: Index) -> tuple[Value, Value]:
        """Of numbers that are not negative, for which unsigned division is cheaper."""
        unsigned = canonical(f"u{self.dtype.itemsize}")
        by = divisor if isinstance(divisor, int) else divisor.cast(unsigned)
        quotient = self.cast(unsigned).quot(by).cast(self.dtype)
        return quotient, self - quotient * divisor

    def steps(self, step: Index, lanes: int) -> Value:
        return self.code.pure("steps", self.dtype, (self, self.like(step)), lanes)

    def shuffle(self, picks: Sequence[int], *other: Value) -> Value:
        return self.code.pure("shuffle", self.dtype, (self, *other), tuple(picks))

    def spread(self, lanes: int) -> Value:
        return self if self.lanes == lanes else self.shuffle([0] * lanes)

    def part(self, start: int, lanes: int) -> Value:
        return self if self.lanes == lanes else self.shuffle(range(start, start + lanes))

    def join(self, other: Value) -> Value:
        return self.shuffle(range(self.lanes + other.lanes), other)

    def lane(self, number: int) -> Value:
        return self.code.pure("lane", self.dtype, (self,), number)

    def any(self) -> Value:
        return self.code.pure("any", bool_, (self,)) if self.lanes else self


class Variable(NamedTuple):
    """A value that loops and branches may change. It stays in registers."""

    cell: Value

    def get(self) -> Value:
        return self.cell.code.effect("get", self.cell.dtype, [self.cell])

    def set(self, value: Value) -> None:
        self.cell.code.effect("set", self.cell.dtype, [self.cell, self.cell.like(value).spread(self.cell.lanes)])


class Pointer(NamedTuple):
    """To elements of `dtype`. With `run`, an index is the first of that many aligned neighbours."""

    address: Value
    dtype: DType

    def moved(self, count: Value) -> Pointer:
        return Pointer(self.address.code.pure("moved", self.address.dtype, [self.address, count]), self.dtype)

    def load(self, index: Index = 0, *, run: int = 0, where: Value | None = None) -> Value:
        loaded = self.address.code.effect("load", self.address.dtype, self._access(index, run, where), bool(run))
        return loaded.ne(0) if self.dtype is bool_ else loaded

    def store(self, index: Index, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        stored = value.cast(self.address.dtype)
        self.address.code.effect("store", stored.dtype, [stored, *self._access(index, run, where)], bool(run))

    def prefetch(self) -> None:
        self.address.code.effect("prefetch", args=[self.address])

    def _access(self, index: Index, run: int, where: Value | None) -> list[Value]:
        at = self.address.code.literal(index, int32) if isinstance(index, int) else index
        return [self.address, at.steps(1, run) if run else at, *([] if where is None else [where])]


class Builder(Code):
    """The code of one kernel."""

    def __init__(self, index_dtype: DType = int64) -> None:
        super().__init__()
        self.index_dtype, self.parameters = index_dtype, 0

    def effect(self, op: str, dtype: DType = bool_, args: Sequence[Any] = (), attr: Any = None) -> Value:
        value = Value(self, len(self.instrs), dtype)
        self.instrs.append(Instr(op, dtype, tuple([arg.index for arg in args]), attr))
        if op in ("steps", "shuffle"):
            value.lanes = attr if op == "steps" else len(attr)
        else:
            value.lanes = 0 if op in ("lane", "any") else max([arg.lanes for arg in args], default=0)
        return value

    def pure(self, op: str, dtype: DType, args: Sequence[Any] = (), attr: Any = None) -> Value:
        return cast(Value, super().pure(op, dtype, args, attr))

    def literal(self, value: Any, dtype: DType) -> Value:
        return cast(Value, super().literal(value, dtype))

    def index(self, value: int) -> Value:
        return self.literal(value, self.index_dtype)

    def next_integer(self, dtype: DType | None = None) -> Value:
        self.parameters += 1
        return self.effect("parameter", dtype or self.index_dtype, (), self.parameters - 1)

    def next_pointer(self, dtype: DType) -> Pointer:
        self.parameters += 1
        return self.memory("pointer", dtype, self.parameters - 1)

    def memory(self, op: str, dtype: DType, attr: Any) -> Pointer:
        """An instruction that gives a pointer. A bool takes a byte."""
        return Pointer(self.effect(op, uint8 if dtype is bool_ else dtype, (), attr), dtype)

    def variable(self, initial: Value) -> Variable:
        return Variable(self.effect("variable", initial.dtype, [initial]))

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.block("if", condition)

    def check(self, valid: Value, culprit: Value, failure: Value) -> None:
        """Where a scalar is not valid, end the task, and fail the call with the plan's failure of that number."""
        self.effect("check", args=[valid, culprit, failure])

    def exit_unless(self, condition: Value) -> None:
        """Leave the innermost loop."""
        self.effect("exit_unless", args=[condition])

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = self.variable(self.index(start) if isinstance(start, int) else start)
        with self.block("loop"):
            index = counter.get()
            self.exit_unless(index < stop)
            yield index
            counter.set(index + step)

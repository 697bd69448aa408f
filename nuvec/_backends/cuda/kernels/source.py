"""A builder of kernel source, in which every line calls one op on values of one dtype.

Python's operators are not used, since Numba widens their results and lets NVVM contract them. `instructions` binds
the ops for hardware and `stand_ins` for the simulator. A value is a scalar or a pack of lanes that one thread holds in
registers. Besides the element-wise ops of `nuvec._core.scalar.code`, which spread a scalar over the other side's lanes:

    steps(start, step, n)     the pack start, start + step, ...
    spread(scalar, n)         n equal lanes
    lane(pack, i), part(pack, start, n), join(pack, pack), any_of(pack)
    fma_outer(a, b, c)        fma(a[i], b[j], c[i * len(b) + j])
    shuffle_xor(x, distance)  x as another thread of the warp has it
    pointer_T(frame, word)    the place that an argument names; see `frame`
    shared_T(bytes)           the block's one piece of shared memory
    moved(pointer, count), load(pointer, index), store(pointer, index, x), atomic_max(pointer, index, x)
    store_where(pointer, index, x, mask)
    load_run(pointer, index, n), store_run(pointer, index, pack)    adjacent elements, aligned to their joint size
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from nuvec._backends.cuda.kernels.frame import Address
from nuvec._core.base.dtypes import DType, bool_, canonical, int32, int64, to_bits

WARP = 32
_NARROW_LIMIT = 2**31 - 2**20  # threads beyond the end count a little further
_COMPARISONS = ("eq", "ne", "lt", "le")


class Source(NamedTuple):
    """The text of a module that defines the kernel `name`. All its parameters are int64."""

    name: str
    text: str
    max_threads: int
    parameters: int


class Call(NamedTuple):
    source: Source
    blocks: int
    threads: int
    args: tuple[int | Address, ...]  # after the frame


Operand: TypeAlias = "Value | int"


def _operator(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.apply(op, self, self.like(other))


class Value:
    """A variable in the source. Operators append lines; Python integers take the other side's dtype."""

    __slots__ = ("builder", "dtype", "lanes", "name")

    def __init__(self, builder: Builder, name: str, dtype: DType, lanes: int = 0) -> None:
        self.builder, self.name, self.dtype, self.lanes = builder, name, dtype, lanes

    def __str__(self) -> str:
        return self.name

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.constant(other, self.dtype)

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, __lt__ = _operator("shl"), _operator("shr"), _operator("lt")
    eq, ne = _operator("eq"), _operator("ne")

    def __invert__(self) -> Value:
        return self.builder.apply("not_", self)

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.builder.call(f"to_{dtype}", [self], dtype, self.lanes)

    def select(self, if_true: Value, if_false: Value | float) -> Value:
        args = [self, if_true, if_true.like(if_false)]
        return self.builder.call("select", args, if_true.dtype, max(arg.lanes for arg in args))

    def at_most(self, limit: Value) -> Value:
        return (self < limit).select(self, limit)

    def divmod(self, divisor: Operand) -> tuple[Value, Value]:
        """Of numbers that are not negative, for which unsigned division is cheaper."""
        unsigned = canonical(f"u{self.dtype.itemsize}")
        by = self.builder.constant(divisor, unsigned) if isinstance(divisor, int) else divisor.cast(unsigned)
        quotient = self.builder.apply("quot", self.cast(unsigned), by).cast(self.dtype)
        return quotient, self - quotient * divisor

    def steps(self, step: Operand, lanes: int) -> Value:
        return self.builder.call("steps", [self, self.like(step), lanes], self.dtype, lanes)

    def spread(self, lanes: int) -> Value:
        return self if self.lanes == lanes else self.builder.call("spread", [self, lanes], self.dtype, lanes)

    def lane(self, number: int) -> Value:
        return self.builder.call("lane", [self, number], self.dtype)

    def part(self, start: int, lanes: int) -> Value:
        return self if lanes == self.lanes else self.builder.call("part", [self, start, lanes], self.dtype, lanes)

    def join(self, other: Value) -> Value:
        return self.builder.call("join", [self, other], self.dtype, self.lanes + other.lanes)

    def any(self) -> Value:
        return self.builder.call("any_of", [self], bool_) if self.lanes else self

    def copy(self) -> Value:
        """A variable of its own, which may be `set`."""
        return self.builder.assign(self.name, self.dtype, self.lanes)

    def set(self, value: Value) -> None:
        self.builder.line(f"{self} = {value.spread(self.lanes)}")


class Pointer(NamedTuple):
    """To elements of `dtype`. A bool takes a byte."""

    value: Value
    dtype: DType

    def moved(self, count: Value) -> Pointer:
        return Pointer(self.value.builder.call("moved", [self.value, count], self.value.dtype), self.dtype)

    def load(self, index: Operand = 0, *, run: int = 0) -> Value:
        builder, at = self.value.builder, self._index(index)
        op, args = ("load_run", [self.value, at, run]) if run else ("load", [self.value, at])
        loaded = builder.call(op, args, self.value.dtype, run or at.lanes)
        return loaded.ne(0) if self.dtype is bool_ else loaded

    def store(self, index: Operand, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        at, stored = self._index(index), value.cast(self.value.dtype)
        if run:
            self.value.builder.effect("store_run", self.value, at, stored.spread(run))
        elif where is None:
            self.value.builder.effect("store", self.value, at, stored)
        else:
            self.value.builder.effect("store_where", self.value, at, stored, where)

    def atomic_max(self, index: int, value: Value) -> None:
        self.value.builder.effect("atomic_max", self.value, self._index(index), value)

    def _index(self, index: Operand) -> Value:
        return self.value.builder.constant(index, int32) if isinstance(index, int) else index


class Builder:
    """One kernel with the arguments of one call. Indices are 32 bits wide if all stay below `largest_index`."""

    def __init__(self, name: str, largest_index: int = 0) -> None:
        self.name, self.index_dtype = name, int32 if largest_index < _NARROW_LIMIT else int64
        self._constants: dict[tuple[DType, int], Value] = {}
        self._args: list[int | Address] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count, self._depth = 0, 1
        self.thread = self._early(f"to_{self.index_dtype}(cuda.threadIdx.x)", self.index_dtype)
        self.block = self._early(f"to_{self.index_dtype}(cuda.blockIdx.x)", self.index_dtype)

    def finish(self, blocks: int, threads: int, max_threads: int = 256) -> Call:
        header = [f"{value} = literal('{dtype}', {bits:#x})" for (dtype, bits), value in self._constants.items()]
        parameters = ", ".join(["frame", *(f"p{number}" for number in range(len(self._args)))])
        text = "\n".join([*header, f"def {self.name}({parameters}):", *self._prologue, *self._lines, ""])
        return Call(Source(self.name, text, max_threads, 1 + len(self._args)), blocks, threads, tuple(self._args))

    def literal(self, bits: int, dtype: DType) -> Value:
        return self._constants.setdefault((dtype, bits), Value(self, f"c{len(self._constants)}", dtype))

    def constant(self, value: float, dtype: DType) -> Value:
        return self.literal(to_bits(value, dtype), dtype)

    def index(self, value: int) -> Value:
        return self.constant(value, self.index_dtype)

    def argument(self, value: int, dtype: DType | None = None) -> Value:
        """An integer that stays out of the source, so that calls of other sizes share its machine code."""
        dtype, parameter = dtype or self.index_dtype, self._parameter(value)
        return Value(self, parameter, int64) if dtype is int64 else self._early(f"to_{dtype}({parameter})", dtype)

    def pointer(self, address: Address, dtype: DType) -> Pointer:
        stored = _stored(dtype)
        return Pointer(self._early(f"pointer_{stored}(frame, {self._parameter(address)})", stored), dtype)

    def frame(self, dtype: DType = int64) -> Pointer:
        return Pointer(self._early(f"pointer_{dtype}(frame, frame)", dtype), dtype)

    def shared(self, nbytes: int, dtype: DType) -> Pointer:
        stored = _stored(dtype)
        return Pointer(self._early(f"shared_{stored}({nbytes})", stored), dtype)

    def unravel(self, flat: Value, extents: Sequence[int]) -> list[Value]:
        """Row-major indices."""
        indices = []
        for extent in reversed(extents[1:]):
            flat, index = flat.divmod(self.argument(extent))
            indices.append(index)
        return [flat, *reversed(indices)] if extents else []

    def apply(self, op: str, *args: Value) -> Value:
        dtype = bool_ if op in _COMPARISONS else args[0].dtype
        return self.call(op, args, dtype, max(arg.lanes for arg in args))

    def call(self, op: str, args: Sequence[Any], dtype: DType, lanes: int = 0) -> Value:
        return self.assign(f"{op}({', '.join(map(str, args))})", dtype, lanes)

    def effect(self, op: str, *args: Value) -> None:
        self.line(f"{op}({', '.join(map(str, args))})")

    def barrier(self) -> None:
        self.effect("cuda.syncthreads")

    def assign(self, expression: str, dtype: DType, lanes: int = 0) -> Value:
        value = self._fresh(dtype, lanes)
        self.line(f"{value} = {expression}")
        return value

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def open(self, header: str) -> None:
        self.line(header)
        self._depth += 1

    def close(self) -> None:
        if self._lines[-1].endswith(":"):
            self.line("pass")
        self._depth -= 1

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.open(f"if {condition}:")
        yield
        self.close()

    def return_if(self, condition: Value) -> None:
        with self.when(condition):
            self.line("return")

    @contextmanager
    def loop(self, start: Value, stop: Operand, step: int) -> Iterator[Value]:
        counter = start.copy()
        self.open(f"while lt({counter}, {counter.like(stop)}):")
        yield counter
        counter.set(counter + step)
        self.close()

    def _fresh(self, dtype: DType, lanes: int = 0) -> Value:
        self._count += 1
        return Value(self, f"v{self._count}", dtype, lanes)

    def _early(self, expression: str, dtype: DType) -> Value:
        """Computed on entry, so that every branch may use it."""
        value = self._fresh(dtype)
        self._prologue.append(f"    {value} = {expression}")
        return value

    def _parameter(self, arg: int | Address) -> str:
        self._args.append(arg)
        return f"p{len(self._args) - 1}"


def _stored(dtype: DType) -> DType:
    return canonical("u1") if dtype is bool_ else dtype


def reach(extents: Sequence[int], strides: Sequence[int]) -> int:
    """How far from its first element a strided array goes, at most."""
    return sum(extent * abs(stride) for extent, stride in zip(extents, strides, strict=True))

"""A batch of matrix products as the planners see it, and how the kernels receive it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeVar

from nuvec._backends.cpu.ir import BYTES, Operand, Value
from nuvec._backends.cpu.kernels.loads import lane_count
from nuvec._backends.cpu.kernels.scalar_ops import memory_type
from nuvec._backends.cpu.runtime.frame import KernelBuilder, resolve
from nuvec._backends.cpu.runtime.native_pool import call_kernel
from nuvec._compiler.language import Buffer, Launch, Matmul
from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import estimates

STREAMED_BYTES = 1 << 21  # a larger matrix is not in a core's own caches


class Axis(NamedTuple):
    """An extent, with the strides of both operands along it."""

    extent: int
    a: int
    b: int


class Fused(NamedTuple):
    """A `FusedMap`, and how to find its operands."""

    launch: Launch
    row_axes: int
    address: Callable[[Buffer, int], int]

    @property
    def tile(self) -> int:
        """The number of the operand that has no memory."""
        return next(n for n, (buffer, _, _) in enumerate(self.launch.operands) if buffer and buffer.home == "fused")

    @property
    def length(self) -> int:
        return prod(self.launch.extents[-self.row_axes :])

    @property
    def groups(self) -> Shape:
        """The extents of a row's axes but the first."""
        return self.launch.extents[-self.row_axes :][1:]


class Product(NamedTuple):
    """A factor with a prologue has no memory, so only distances from its address have a meaning."""

    element: str
    a: int
    b: int
    out: int
    batch: tuple[Axis, ...]
    m: int
    k: int
    n: int
    a_row: int
    a_step: int  # a step moves along k
    b_step: int
    b_column: int
    a_prologue: Fused | None
    b_prologue: Fused | None
    epilogue: Fused | None
    added_row: int = 0  # if the product is added to `out`, the stride of its rows
    is_upper: bool = False  # nothing below the result's diagonal is needed

    @property
    def itemsize(self) -> int:
        return BYTES[self.element]

    @property
    def lanes(self) -> int:
        return lane_count(self.element)

    @property
    def products(self) -> int:
        return prod(axis.extent for axis in self.batch)

    @property
    def estimated(self) -> Product:
        """With plain sizes and no guard, for a choice that only speed depends on."""
        if not (threads_off_fast_path and context.symbols):
            return self
        return Product._make(estimates(self))._replace(batch=tuple(Axis(*estimates(axis)) for axis in self.batch))

    def transposed(self) -> Product:
        """`b.T @ a.T`, which fills `out` in the same order if the results are vectors."""
        batch = tuple(Axis(axis.extent, axis.b, axis.a) for axis in self.batch)
        strides = (self.b_column, self.b_step, self.a_step, self.a_row)
        fused = (self.b_prologue, self.a_prologue, self.epilogue)
        return Product(self.element, self.b, self.a, self.out, batch, self.n, self.k, self.m, *strides, *fused)


AnyAxis = TypeVar("AnyAxis", bound=tuple[int, ...])


def merged_axes(axes: Iterable[AnyAxis]) -> list[AnyAxis]:
    """Joins neighbours that every operand walks as one, and drops those of extent 1. Strides follow the extent."""
    merged: list[AnyAxis] = []
    for axis in axes:
        extent, *strides = axis
        if merged and merged[-1][1:] == tuple(stride * extent for stride in strides):
            merged[-1] = type(axis)(extent * merged[-1][0], *strides)  # type: ignore[arg-type]
        elif extent != 1:
            merged.append(axis)
    return merged


def describe(step: Matmul, a: int, b: int, address: Callable[[Buffer, int], int]) -> Product:
    """The product with as few batch axes as its strides allow. Matrices that share `b` become one tall matrix."""
    size, (*extents, m, k), n = step.out.buffer.dtype.itemsize, step.a.layout.shape, step.b.layout.shape[-1]
    *a_batch, a_row, a_step = (stride * size for stride in step.a.layout.strides)
    *b_batch, b_step, b_column = (stride * size for stride in step.b.layout.strides)
    batch = merged_axes(map(Axis, extents, a_batch, b_batch))
    if n > 1 or not step.epilogue:  # whose rows are single columns of the result
        batch = merged_axes([*batch, Axis(m, a_row, 0)])
        m, a_row, _ = batch.pop() if batch and batch[-1].b == 0 else Axis(1, size, 0)
    strides = (a_row, a_step, b_step, size if n == 1 else b_column)
    a_prologue, b_prologue, epilogue = (each and Fused(*each, address) for each in step.fused)
    element, out = memory_type(step.out.buffer.dtype), address(step.out.buffer, step.out.layout.offset)
    return Product(element, a, b, out, tuple(batch), m, k, n, *strides, a_prologue, b_prologue, epilogue)


def batch_words(axes: Sequence[Axis]) -> list[int]:
    """The last arguments of a kernel, which `Batch` reads."""
    return [len(axes), *(word for axis in reversed(axes) for word in axis)]


class Batch:
    """Finds the operands of one product of a batch, whose words are the kernel's next arguments."""

    def __init__(self, kernel: KernelBuilder) -> None:
        self.rank, self.axes = kernel.next_integer(), kernel.remaining()

    def locate(self, index: Value, a: Value, b: Value) -> tuple[Value, Value]:
        fn = index.fn
        left, a_at, b_at = fn.variable(index), fn.variable(a), fn.variable(b)
        with fn.loop(0, self.rank) as axis:
            extent, a_stride, b_stride = (self.axes.at(axis * 3 + word).load() for word in range(3))
            outer, position = divide(left.get(), extent)
            a_at.set(a_at.get() + position * a_stride)
            b_at.set(b_at.get() + position * b_stride)
            left.set(outer)
        return a_at.get(), b_at.get()


def divide(index: Value, extent: Value) -> tuple[Value, Value]:
    """Quotient and remainder. A division takes as long as a tiny product, so it is skipped where it can be."""
    fn = index.fn
    quotient = fn.variable(extent.eq(1).select(index, 0))
    with fn.when((index >= extent) & (extent > 1)):
        quotient.set(index // extent)
    return quotient.get(), index - quotient.get() * extent


def unravel(index: Value, extents: Sequence[Value]) -> list[Value]:
    """Row-major indices. The first extent is not read."""
    indices = [index]
    for extent in extents[:0:-1]:
        indices[:1] = divide(indices[0], extent)
    return indices


def distance(start: Value, end: Value) -> Value:
    """In bytes, between two pointers."""
    return end.convert("ptrtoint", "i64") - start.convert("ptrtoint", "i64")


def call_part(kernel: KernelBuilder, part: Value, words: Sequence[Operand]) -> None:
    """Run another routine, given by its address. Parts are compiled once each, whichever products combine them."""
    args = kernel.fn.stack(f"[{len(words)} x i64]")
    for position, word in enumerate(words):
        args.at(position).store(word)
    unused = kernel.fn.const(0)
    call_kernel(part.convert("inttoptr", "ptr"), args, kernel.frame, unused, unused, kernel.scratch)


def next_part_pointer(kernel: KernelBuilder) -> Value:
    """A pointer from `call_part`, which gives no tasks, or an address if the table calls the part itself."""
    fn, word = kernel.fn, kernel.next_integer()
    pointer = fn.variable(word.convert("inttoptr", "ptr"))
    with fn.when(kernel.end.ne(0)):
        pointer.set(resolve(kernel.frame, word))
    return pointer.get()

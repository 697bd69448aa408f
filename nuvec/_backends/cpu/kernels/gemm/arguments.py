"""How the matmul kernels receive their arguments, from a program's table or from one another."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Operand, Value
from nuvec._backends.cpu.kernels.gemm.product import Axis
from nuvec._backends.cpu.runtime.frame import KernelBuilder, resolve
from nuvec._backends.cpu.runtime.native_pool import call_kernel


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

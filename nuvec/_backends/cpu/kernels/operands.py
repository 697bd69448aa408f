"""A kernel's operands, read from its arguments in the order that `launches` lists them."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._compiler.language import Access, Kernel, Stride


class Place:
    """Where an operand is: a pointer, or a plain integer for a position."""

    def __init__(self, builder: KernelBuilder, access: Access, rank: int) -> None:
        self.access = access
        self.base = builder.next_integer() if access.dtype is None else builder.next_pointer()
        self.outer = [builder.next_integer() for _ in range(rank - 1)] if access.moves_outer else []
        self.step = builder.next_integer() if access.inner is Stride.ANY else builder.fn.const(access.inner)
        self.row = self.base

    def moved(self, start: Value, elements: Value) -> Value:
        dtype = self.access.dtype
        return start + elements if dtype is None else start.at(elements, scalar_ops.memory_type(dtype))

    def go_to_row(self, indices: Sequence[Value]) -> None:
        self.row = self.base
        for index, stride in zip(indices, self.outer, strict=False):
            self.row = self.moved(self.row, index * stride)

    def at(self, column: Value, lanes: int, offset: Value | None = None) -> Value:
        """One pointer if the lanes are adjacent or the same, else a pointer for each lane."""
        inner, start = self.access.inner, self.row
        if inner is not Stride.ZERO:
            start = self.moved(start, column * self.step)
        if offset is not None:
            start = self.moved(start, offset)
        if lanes and (inner is Stride.ANY or (inner is Stride.UNIT and (start.lanes or self.access.dtype is None))):
            start = self.moved(start, start.fn.constants(range(lanes)) * self.step)
        return start


def read_arguments(builder: KernelBuilder, kernel: Kernel) -> tuple[list[Value], list[Place]]:
    extents = [builder.next_integer() for _ in range(kernel.rank)]
    return extents, [Place(builder, access, kernel.rank) for access in kernel.accesses]

"""A matmul's factors and product, whose elements lie in memory or pass through a fused launch."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from nuvec._backends.cuda.kernels.body import Body, Site, largest_index
from nuvec._backends.cuda.kernels.builder import GpuBuilder, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import Launch, Matmul
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Shape
from nuvec._kernels.builder import Pointer, Value


class Fused(NamedTuple):
    launch: Launch
    site: Site


class InMemory(NamedTuple):
    """Elements by flat index."""

    pointer: Pointer

    def moved(self, count: Value) -> InMemory:
        return InMemory(self.pointer.moved(count))

    def fetch(self, index: Value, run: int = 0) -> list[Value]:
        """What memory holds for these elements. It may still be on its way until `compute` takes it."""
        return [self.pointer.load(index, run=run)]

    def compute(self, fetched: Sequence[Value]) -> Value:
        return fetched[0]

    def store(self, index: Value, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        self.pointer.store(index, value, run=run, where=where)


class Computed(NamedTuple):
    """The same for a buffer that a prologue stores or an epilogue loads."""

    body: Body
    extents: Sequence[Value]
    start: Value

    def moved(self, count: Value) -> Computed:
        return self._replace(start=self.start + count)

    def fetch(self, index: Value, run: int = 0) -> list[Value]:
        self._go_to(index, run)
        self.body.emit(range(len(self.body.code) - 1))  # the compiler drops all that no load needs
        return [self.body.values[i] for i in self._leaves()]

    def compute(self, fetched: Sequence[Value]) -> Value:
        body, given = self.body, dict(zip(self._leaves(), fetched, strict=True))
        body.values |= given
        body.emit(i for i in range(len(body.code) - 1) if i not in given)
        return body.values[body.code[-1].args[0]]

    def store(self, index: Value, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        body = self.body
        if where is not None:
            for lane in range(where.lanes):
                with body.builder.when(where.lane(lane)):
                    self.store(index.lane(lane), value.lane(lane))
            return
        buffers = [body.launch.operands[instr.attr].buffer if instr.op == "load" else None for instr in body.code]
        (sums,) = (i for i, buffer in enumerate(buffers) if buffer and buffer.home == "fused")
        self._go_to(index, run)
        body.values[sums] = value
        body.emit(i for i in range(len(body.code)) if i != sums)

    def _leaves(self) -> list[int]:
        return [i for i, instr in enumerate(self.body.code) if instr.op in ("load", "position")]

    def _go_to(self, index: Value, run: int) -> None:
        flat = self.start + index
        if run and self.body.launch.extents[-1] % run:
            flat, run = flat.steps(1, run), 0
        self.body.go_to(self.body.builder.unravel(flat, [0, *self.extents]), run)


Elements = InMemory | Computed


def elements(builder: GpuBuilder, address: Address, dtype: DType, fused: Fused | None) -> Elements:
    if fused is None:
        return InMemory(builder.pointer(address, dtype))
    extents = list(map(builder.argument, fused.launch.extents[1:]))
    return Computed(Body(builder, *fused), extents, builder.index(0))


RUN = 4  # neighbours that one instruction loads


class Factor(NamedTuple):
    """`extent` and `stride` are those of the axis that the result has too."""

    address: Address
    batch_strides: Shape
    extent: int
    stride: int
    k: int
    k_stride: int
    padding: float  # beyond k. The two sides' product is -0.0, the one value that leaves every chain as it is.
    prologue: Fused | None

    def has_runs_along_k(self) -> bool:
        return self.k_stride == 1 and self._fits_runs(self.k, self.stride if self.extent > 1 else 0)

    def has_runs_across_k(self) -> bool:
        return self.stride == 1 and self._fits_runs(self.extent, self.k_stride)

    def _fits_runs(self, *counts: int) -> bool:
        return self.address.is_aligned and not any(count % RUN for count in (*counts, *self.batch_strides))

    def pointer(self, builder: GpuBuilder, dtype: DType, batch: Sequence[Value]) -> Elements:
        pointer = elements(builder, self.address, dtype, self.prologue)
        for index, stride in zip(batch, self.batch_strides, strict=True):
            pointer = pointer.moved(index * builder.argument(stride))
        return pointer


class Product(NamedTuple):
    dtype: DType
    batch: Shape  # without axes of length 1
    a: Factor
    b: Factor
    epilogue: Fused | None

    @staticmethod
    def of(step: Matmul, site: Site) -> Product:
        (*batch, m, k), n = step.a.layout.shape, step.b.layout.shape[-1]
        axes = [axis for axis, extent in enumerate(batch) if extent != 1]
        a, b = step.a.layout, step.b.layout
        first, second, epilogue = (each and Fused(each.launch, site) for each in step.fused)
        a_start, b_start = site.address(step.a.buffer, a.offset), site.address(step.b.buffer, b.offset)
        left = Factor(a_start, a.pick(axes).strides, m, a.strides[-2], k, a.strides[-1], -0.0, first)
        right = Factor(b_start, b.pick(axes).strides, n, b.strides[-1], k, b.strides[-2], 0.0, second)
        return Product(step.out.buffer.dtype, a.pick(axes).shape, left, right, epilogue)

    def result(self, builder: GpuBuilder, out: Address, splits: int) -> Elements:
        """With k split, the sums are not final, so they go to memory as they are."""
        return elements(builder, out, self.dtype, self.epilogue if splits == 1 else None)

    @property
    def k(self) -> int:
        return self.a.k

    @property
    def size(self) -> int:
        return prod(self.batch) * self.a.extent * self.b.extent

    @property
    def reach(self) -> int:
        sides = (
            reach((*self.batch, f.extent, f.k), (*f.batch_strides, f.stride, f.k_stride)) for f in (self.a, self.b)
        )
        fused = (largest_index(each.launch) for each in (self.a.prologue, self.b.prologue, self.epilogue) if each)
        return max(self.k, *sides, *fused)

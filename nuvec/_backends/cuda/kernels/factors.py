"""The two sides of a matmul, described alike."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from nuvec._backends.cuda.kernels.body import Site, largest_index
from nuvec._backends.cuda.kernels.builder import GpuBuilder, reach
from nuvec._backends.cuda.kernels.elements import Elements, Fused, elements
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import Matmul
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Shape
from nuvec._kernels.builder import Value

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

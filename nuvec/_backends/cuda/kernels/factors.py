"""The two sides of a matmul, described alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from nuvec._backends.cuda.kernels.builder import GpuBuilder, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import Buffer, Matmul
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Shape
from nuvec._kernels.builder import Pointer, Value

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

    def has_runs_along_k(self) -> bool:
        return self.k_stride == 1 and self._fits_runs(self.k, self.stride if self.extent > 1 else 0)

    def has_runs_across_k(self) -> bool:
        return self.stride == 1 and self._fits_runs(self.extent, self.k_stride)

    def _fits_runs(self, *counts: int) -> bool:
        return self.address.is_aligned and not any(count % RUN for count in (*counts, *self.batch_strides))

    def pointer(self, builder: GpuBuilder, dtype: DType, batch: Sequence[Value]) -> Pointer:
        pointer = builder.pointer(self.address, dtype)
        for index, stride in zip(batch, self.batch_strides, strict=True):
            pointer = pointer.moved(index * builder.argument(stride))
        return pointer


class Product(NamedTuple):
    dtype: DType
    batch: Shape  # without axes of length 1
    a: Factor
    b: Factor

    @staticmethod
    def of(step: Matmul, address: Callable[[Buffer, int], Address]) -> Product:
        (*batch, m, k), n = step.a.layout.shape, step.b.layout.shape[-1]
        axes = [axis for axis, extent in enumerate(batch) if extent != 1]
        a, b = step.a.layout, step.b.layout
        left = Factor(address(step.a.buffer, a.offset), a.pick(axes).strides, m, a.strides[-2], k, a.strides[-1], -0.0)
        right = Factor(address(step.b.buffer, b.offset), b.pick(axes).strides, n, b.strides[-1], k, b.strides[-2], 0.0)
        return Product(step.out.buffer.dtype, a.pick(axes).shape, left, right)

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
        return max(self.k, *sides)

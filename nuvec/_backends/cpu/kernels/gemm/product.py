"""A batch of matrix products as the planners see it: addresses, extents and byte strides."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple, TypeVar

from nuvec._backends.cpu.ir import BYTES
from nuvec._backends.cpu.kernels.loads import lane_count
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Layout

STREAMED_BYTES = 1 << 21  # a larger matrix is not in a core's own caches


class Axis(NamedTuple):
    """An extent, with the strides of both operands along it."""

    extent: int
    a: int
    b: int


class Product(NamedTuple):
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

    @property
    def itemsize(self) -> int:
        return BYTES[self.element]

    @property
    def lanes(self) -> int:
        return lane_count(self.element)

    @property
    def products(self) -> int:
        return prod(axis.extent for axis in self.batch)

    def transposed(self) -> Product:
        """`b.T @ a.T`, which fills `out` in the same order if the results are vectors."""
        batch = tuple(Axis(axis.extent, axis.b, axis.a) for axis in self.batch)
        strides = (self.b_column, self.b_step, self.a_step, self.a_row)
        return Product(self.element, self.b, self.a, self.out, batch, self.n, self.k, self.m, *strides)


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


def describe(dtype: DType, a: tuple[int, Layout], b: tuple[int, Layout], out: int) -> Product:
    """The product with as few batch axes as its strides allow. Matrices that share `b` become one tall matrix."""
    size = dtype.itemsize
    *extents, m, k = a[1].shape
    n = b[1].shape[-1]
    *a_batch, a_row, a_step = (stride * size for stride in a[1].strides)
    *b_batch, b_step, b_column = (stride * size for stride in b[1].strides)
    batch = merged_axes([*map(Axis, extents, a_batch, b_batch), Axis(m, a_row, 0)])
    m, a_row, _ = batch.pop() if batch and batch[-1].b == 0 else Axis(1, size, 0)
    if n == 1:
        b_column = size
    element = "float" if size == 4 else "double"
    return Product(element, a[0], b[0], out, tuple(batch), m, k, n, a_row, a_step, b_step, b_column)

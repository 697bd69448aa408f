"""A matmul whose rows, columns and depth each run over several strided axes. Every convolution is made of these."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from nuvec._core.base.layout import Layout, Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import strided
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import concat, reshape, slice_axis, transpose

STRIP_ELEMENTS = 1 << 24  # the most that is copied at once for a matmul
_UNROLLED_DEPTH = 64


class Run(NamedTuple):
    """An axis, with the strides of both factors along it."""

    extent: int
    a: int
    b: int


class Contraction(NamedTuple):
    """Fills a strided window of the result, whose axes are `free`, with sums over the flattened `depth`."""

    free: Sequence[Run]
    depth: Sequence[Run]
    offsets: tuple[int, int]  # of the first element of each factor
    starts: Shape
    steps: Shape

    @property
    def shape(self) -> Shape:
        return tuple(run.extent for run in self.free)


def _strided(x: Node, runs: Sequence[Run], factor: int, offset: int) -> Node:
    shape, strides = (tuple(run[field] for run in runs) for field in (0, 1 + factor))
    return strided(reshape(x, [x.type.size]), Layout(shape, strides, offset))


def contract(a: Node, b: Node, part: Contraction) -> Node:
    """The sums, from ordinary ops. The strides are those of dense factors."""
    depth = prod(run.extent for run in part.depth)
    rows = [axis for axis, run in enumerate(part.free) if not run.b]
    columns = [axis for axis, run in enumerate(part.free) if run.b and not run.a]
    batch = [axis for axis, run in enumerate(part.free) if run.a and run.b]
    width = prod(part.shape[axis] for axis in columns)
    if depth <= (_UNROLLED_DEPTH if width == 1 else 1):
        return _chain(a, b, part)

    def factor(x: Node, number: int, axes: Sequence[int]) -> Node:
        return _strided(x, [*(part.free[axis] for axis in (*batch, *axes)), *part.depth], number, part.offsets[number])

    outer = [part.shape[axis] for axis in batch]
    right = transpose(reshape(factor(b, 1, columns), [prod(outer), width, depth]), (0, 2, 1))
    strips = _strips(factor(a, 0, rows), len(batch), len(batch) + len(rows))
    products = [
        matmul(reshape(x, [prod(outer), x.type.size // (prod(outer) * depth), depth]), right, False) for x in strips
    ]
    order = [*batch, *rows, *columns]
    result = reshape(concat(products, 1), [part.shape[axis] for axis in order])
    return transpose(result, [order.index(axis) for axis in range(len(order))])


def _strips(patches: Node, axis: int, stop: int) -> Iterator[Node]:
    """Cuts along the axes from `axis` up to `stop`, in order."""
    if patches.type.size <= STRIP_ELEMENTS or axis == stop:
        yield patches
        return
    extent = patches.shape[axis]
    height = max(STRIP_ELEMENTS * extent // patches.type.size, 1)
    for top in range(0, extent, height):
        yield from _strips(slice_axis(patches, axis, top, min(top + height, extent)), axis + 1, stop)


def _chain(a: Node, b: Node, part: Contraction) -> Node:
    """One fused chain of multiply-adds, for sums that share no patch."""
    total = zeros(a.type.with_shape(part.shape))
    for point in product(*(range(run.extent) for run in part.depth)):
        moves = [sum(i * run[field] for i, run in zip(point, part.depth, strict=True)) for field in (1, 2)]
        total = ew.fma(*(_strided(x, part.free, n, part.offsets[n] + moves[n]) for n, x in enumerate((a, b))), total)
    return total

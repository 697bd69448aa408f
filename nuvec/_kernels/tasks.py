"""A kernel as a grid of independent tasks, which runs on every device.

Its author writes one task, as a function of a `Task`, and describes a run of it as a `Job`. The CPU shares ranges of
the grid among its threads, and the GPU gives each task a thread.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple, TypeAlias, TypeVar

import attrs

from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType, int32
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.lazy import imported
from nuvec._kernels.builder import Builder, Index, Pointer, Value

Address = TypeVar("Address")


class Span(NamedTuple):
    """Neighbouring indices, from a multiple of `lanes` on. With no lanes it is the one index `start`."""

    start: Value
    lanes: int
    mask: Value | None = None  # the lanes that exist


Subscript: TypeAlias = tuple[Value | int | Span, ...]


@attrs.frozen
class Array:
    """`x[i, j]` loads and `x[i, j] = y` stores. An index that is a span or a vector makes the element a vector."""

    pointer: Pointer
    strides: Sequence[Value]
    is_aligned: bool = False  # a whole span of the last axis is one aligned access
    trailing: Subscript = ()  # indices that every subscript ends with

    def __getitem__(self, subscript: Subscript) -> Value:
        pointer, index, run, mask = self._place(subscript)
        return pointer.load(index, run=run, where=mask)

    def __setitem__(self, subscript: Subscript, value: Value) -> None:
        pointer, index, run, mask = self._place(subscript)
        pointer.store(index, value, run=run, where=mask)

    def prefetch(self, *subscript: Value | int) -> None:
        self._place(subscript)[0].prefetch()

    def _place(self, subscript: Subscript) -> tuple[Pointer, Index, int, Value | None]:
        pointer, vectors, mask = self.pointer, [], None
        for index, stride in zip((*subscript, *self.trailing), self.strides, strict=True):
            start, lanes, own_mask = index if isinstance(index, Span) else (index, 0, None)
            offset = stride * start
            if offset.lanes:
                vectors.append(offset)
            else:
                pointer = pointer.moved(offset)
            if lanes and self.is_aligned and own_mask is None and not vectors and stride is self.strides[-1]:
                return pointer, 0, lanes, None
            if lanes:
                vectors, mask = [*vectors, stride.like(0).steps(stride, lanes)], own_mask
        return pointer, reduce(add, vectors) if vectors else 0, 0, mask


class Task(NamedTuple):
    """What a kernel sees of its job. It has the points of the grid at `(*outer, span)`."""

    builder: Builder
    outer: Sequence[Value]
    span: Span
    arrays: Sequence[Array]
    sizes: Sequence[Value]

    def local(self, dtype: DType, shape: Shape) -> Array:
        """An array that lives as long as the task. Each element has a lane for each of the task's points."""
        builder, layout = self.builder, Layout.dense((*shape, max(self.span.lanes, 1)))
        strides, lanes = list(map(builder.index, layout.strides)), Span(builder.index(0), self.span.lanes)
        return Array(builder.memory("local", dtype, prod(layout.shape)), strides, trailing=(lanes,))


class ArrayType(NamedTuple):
    dtype: DType
    rank: int
    step: int | None  # the last stride, if it is worth a kernel of its own
    is_aligned: bool


class Signature(NamedTuple):
    """All that a job's machine code depends on."""

    kernel: Callable[..., None]
    params: tuple[Hashable, ...]
    arrays: tuple[ArrayType, ...]
    sizes: int
    lanes: int

    def build(self, builder: Builder, point: Sequence[Value], end: Value | None) -> None:
        """Add the task that starts at a point of the grid. Lanes from `end` on are masked."""
        arrays = []
        for dtype, rank, step, is_aligned in self.arrays:
            pointer, strides = builder.next_pointer(dtype), [builder.next_integer() for _ in range(rank - 1)]
            strides.append(builder.next_integer() if step is None else builder.index(step))
            arrays.append(Array(pointer, strides, is_aligned))
        sizes, span = [builder.next_integer() for _ in range(self.sizes)], Span(point[-1], self.lanes)
        if self.lanes and end is not None:
            count = (end - span.start).min(self.lanes).cast(int32)  # narrow lanes are cheaper to compare
            span = span._replace(mask=count.like(0).steps(1, self.lanes) < count)
        self.kernel(Task(builder, point[:-1], span, arrays, sizes), *self.params)


class Job(NamedTuple):
    """One run of `kernel(task, *params)`. Sizes and strides arrive at run time, so that many jobs share its code."""

    kernel: Callable[..., None]
    params: tuple[Hashable, ...]
    arrays: Sequence[View]
    sizes: Sequence[int]
    grid: Shape
    lanes: int  # the points of the grid's last axis that a task has as a vector, or 0 for one point
    nanoseconds: float  # a rough time on one core
    may_be_long: bool = False  # Ctrl-C must be able to stop a task's loops
    scratch_bytes: int = 0

    def signature(self, is_aligned: Callable[[View], bool] = lambda view: False) -> Signature:
        types = [ArrayType(x.buffer.dtype, len(x.layout.shape), _known_step(x), is_aligned(x)) for x in self.arrays]
        return Signature(self.kernel, self.params, tuple(types), len(self.sizes), self.lanes)

    def arguments(self, start: Callable[[View], Address]) -> list[Address | int]:
        """In the order in which `Signature.build` reads them."""
        words: list[Address | int] = []
        for view in self.arrays:
            words += [start(view), *view.layout.strides[: None if _known_step(view) is None else -1]]
        return [*words, *self.sizes]


def jobs_of(step: CustomCall, vector_bytes: int) -> Iterable[Job]:
    """From the module that the step's primitive names. `vector_bytes` is 0 where a task has no vector unit."""
    jobs: Iterable[Job] = imported(f"nuvec._kernels.{step.prim.kernels}").jobs(step, vector_bytes)
    return jobs


def _known_step(view: View) -> int | None:
    step = view.layout.strides[-1]
    return step if abs(step) <= 1 else None

"""Strided layouts: the algebra of views, shared by the compiler and by uncompiled evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)`, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Shape) -> Layout:
        strides, step = [], 1
        for extent in reversed(shape):
            strides.append(step)
            step *= extent
        return Layout(shape, tuple(reversed(strides)))

    @staticmethod
    def uniform(shape: Shape, offset: int = 0) -> Layout:
        return Layout(shape, (0,) * len(shape), offset)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_dense(self) -> bool:
        """Whether the elements lie one after another in row-major order."""
        step = 1
        for extent, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if extent != 1 and stride != step:
                return 0 in self.shape
            step *= extent
        return True

    def pick(self, axes: Sequence[int]) -> Layout:
        """Reorder the axes; those left out stay at index 0."""
        shape, strides, offset = self
        return Layout(tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), offset)

    def broadcast(self, shape: Shape) -> Layout:
        kept = tuple(0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(kept)) + kept, self.offset)

    def window(self, starts: Shape, steps: Shape, shape: Shape) -> Layout:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return Layout(shape, tuple(step * stride for step, stride in zip(steps, self.strides, strict=True)), offset)

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or None if that takes a copy."""
        if prod(shape) <= 1:
            return Layout.uniform(shape, self.offset)
        old = [(extent, stride) for extent, stride in zip(self.shape, self.strides, strict=True) if extent != 1]
        strides = []
        left, step = 1, 0  # the run of old axes that is being handed out, from the last axis backwards
        for extent in reversed(shape):
            while left % extent:
                old_extent, old_stride = old.pop()
                if left == 1:
                    step = old_stride
                elif old_stride != left * step:
                    return None
                left *= old_extent
            strides.append(step if extent != 1 else 0)
            left //= extent
            step *= extent
        return Layout(shape, tuple(reversed(strides)), self.offset)


def is_same_shape(a: Shape, b: Shape) -> bool:
    """Tuples compare their items before their lengths, which would guard that unrelated symbolic sizes differ."""
    return len(a) == len(b) and a == b


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def size_class(nbytes: int) -> int:
    """The size of the pooled block for a request. It has four leading bits, so it wastes an eighth at most."""
    return round_up(nbytes, 1 << max(0, nbytes.bit_length() - 4))


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()

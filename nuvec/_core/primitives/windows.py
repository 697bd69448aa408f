"""The geometry of a window that slides over an image, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.layout import ceil_div
from nuvec._core.base.sizes import are_alike, is_at_most, largest
from nuvec._core.graph.node import Node
from nuvec._core.graph.schema import FILE_ELEMENTS, Fields, require
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import update


class Phase(NamedTuple):
    """The pixels `start`, `start + stride`, ... of an axis, which all meet the same taps of the window.

    The i-th of them meets the j-th of those taps from the window at `position + i - j * position_step`.
    """

    start: int
    pixels: int
    taps: range
    position: int
    position_step: int


class Slide(NamedTuple):
    """One spatial axis. Tap `k` of the window at position `q` lies on pixel `q * stride + k * dilation - before`."""

    pixels: int
    taps: int
    positions: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def pixel_margins(self) -> tuple[int, int]:
        """How far the windows reach past each end of the image."""
        last = (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        if is_at_most(self.before, 0):  # mostly it has no padding, for any size
            return 0, max(0, last + 1 - self.pixels)
        return largest(self.before, 0), largest(last + 1 - self.pixels, 0)

    def with_pixels(self, before: int, after: int) -> Slide:
        return self._replace(pixels=before + self.pixels + after, before=self.before - before)

    def phases(self) -> list[Phase]:
        shared = gcd(self.stride, self.dilation)
        period = self.stride // shared
        first_taps = {(tap * self.dilation - self.before) % self.stride: tap for tap in range(min(period, self.taps))}
        found = []
        for start in range(min(self.stride, self.pixels)):
            taps = range(first_taps.get(start, self.taps), self.taps, period)
            position = (start + self.before - taps.start * self.dilation) // self.stride
            pixels = ceil_div(self.pixels - start, self.stride)
            found.append(Phase(start, pixels, taps, position, self.dilation // shared))
        return found

    def position_margins(self) -> tuple[int, int]:
        """How far the phases reach past each end of the positions."""
        met = [phase for phase in self.phases() if phase.taps]
        first = min((phase.position - (len(phase.taps) - 1) * phase.position_step for phase in met), default=0)
        stop = max((phase.position + phase.pixels for phase in met), default=0)
        return max(-first, 0), max(stop - self.positions, 0)

    def with_positions(self, before: int, after: int) -> Slide:
        return self._replace(positions=before + self.positions + after, before=self.before + before * self.stride)


Slides: TypeAlias = tuple[Slide, ...]
Margins: TypeAlias = tuple[tuple[int, int], ...]


def with_margins(x: Node, margins: Sequence[tuple[int, int]], first_axis: int, value: float = 0) -> Node:
    """`x` with `value` before and after each of the axes from `first_axis` on."""
    pairs = [*[(0, 0)] * first_axis, *margins, *[(0, 0)] * (x.ndim - first_axis - len(margins))]
    shape = [before + extent + after for extent, (before, after) in zip(x.shape, pairs, strict=True)]
    return update(
        full(x.type.with_shape(shape), value), x, tuple(before for before, _ in pairs), (1,) * x.ndim, are_alike
    )


def slide_fields(slides: Slides) -> dict[str, Any]:
    return {name: [getattr(slide, name) for slide in slides] for name in Slide._fields}


def read_slides(fields: Fields) -> Slides:
    pixels = fields.integers("pixels", None, 1)
    require(pixels, "it needs a spatial axis")
    others = [
        fields.integers(name, len(pixels), -FILE_ELEMENTS if name == "before" else 1) for name in Slide._fields[1:]
    ]
    return tuple(map(Slide, pixels, *others))

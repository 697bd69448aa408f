"""Spares the arithmetic on zero padding, which is a fifth of it for a 3 x 3 window on 7 x 7 pixels.

Each row gets a bit for every tap that lies on a real pixel, and each turn of the depth the bits of its taps. A task's
rows are sorted so that those of a tile are alike, and the tile skips the turns with which it shares no bit. That
changes no result while B is finite, which the packer checks, and the sign of a zero is dropped, as the primitive says.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from nuvec._backends.cpu.kernels.convolution.tables import COLUMN_BYTES, TURN, Axis
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.layout import Shape, ceil_div
from nuvec._core.primitives.contraction import Contraction
from nuvec._core.primitives.windows import Margins

_LEAST_SAVING = 0.03
_MOST_POINTS = 1 << 18


class Reach(NamedTuple):
    """The bits of one image's rows, and of all turns."""

    rows: NumpyArray
    turns: NumpyArray


def _offsets(axes: Sequence[Sequence[int]], field: int) -> NumpyArray:
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(axis[0]) * axis[field]).ravel()
    return offsets


def find_reach(part: Contraction, pixels: Shape, margins: Margins, rows: int) -> Reach | None:
    """The offsets of the part's first factor count `pixels`, margins included. None if too little is padding."""
    *window, channels = part.depth
    taps = _offsets(window, 1)
    if channels.extent < TURN or rows > _MOST_POINTS or not 0 < taps.size * prod(pixels) <= _MOST_POINTS:
        return None
    is_real = np.pad(np.ones(np.subtract(pixels, np.sum(margins, 1)), bool), margins)
    hits = is_real.ravel()[part.offsets[0] + np.add.outer(_offsets(part.free[-2 - is_real.ndim : -2], 1), taps)]
    if hits.mean() > 1 - _LEAST_SAVING:
        return None
    bits = 1 << np.arange(taps.size) % 63
    steps = np.repeat(bits, channels.extent)
    return Reach(np.bitwise_or.reduce(hits * bits, 1), np.bitwise_or.reduceat(steps, np.arange(0, steps.size, TURN)))


def row_tables(axes: Sequence[Axis], reach: Reach, task_rows: int) -> NumpyArray:
    """Each task's table of rows, with their bits in column B."""
    a, c = _offsets(axes, 1), _offsets(axes, 3)
    columns = np.stack([a, np.resize(reach.rows, a.size), c])
    order = np.lexsort((columns[1], np.arange(a.size) // task_rows))
    slots = np.minimum(np.arange(COLUMN_BYTES // 8), task_rows - 1)  # spare ones repeat the last row
    places = np.minimum(np.add.outer(np.arange(ceil_div(a.size, task_rows)) * task_rows, slots), a.size - 1)
    return np.ascontiguousarray(columns[:, order[places]].swapaxes(0, 1))

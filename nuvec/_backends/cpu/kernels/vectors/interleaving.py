"""Operands whose elements lie a few apart. Whole vectors and shuffles are several times faster than a gather."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.loads import has_free_masks
from nuvec._backends.cpu.kernels.vectors.unrolling import MAX_STEP
from nuvec._compiler.language import Launch
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import ceil_div

_MAX_LONE_STEP = 4


class Strand(NamedTuple):
    """Every `step`th element, from `phase` elements behind the place of the operand `first`."""

    step: int
    first: int
    phase: int


def find_strands(launch: Launch, skipped: Collection[int]) -> tuple[Strand | None, ...]:
    """By operand. Those that interleave, like the x, y and z of points, have the same `first`."""
    alike, strands = defaultdict(list), {}
    for number, (buffer, strides, offset) in enumerate(launch.operands):
        if buffer is None or number in skipped:
            continue
        if strides[-1] == -1:
            strands[number] = Strand(-1, number, 0)
        elif 1 < strides[-1] <= MAX_STEP:
            alike[buffer, strides].append((offset, number))
    for (_, (*_, step)), places in alike.items():
        places.sort()
        while places:
            start, first = places[0]
            bundle = [(offset, number) for offset, number in places if offset < start + step]
            places = places[len(bundle) :]
            if step <= _MAX_LONE_STEP * len(bundle):
                strands |= {number: Strand(step, first, offset - start) for offset, number in bundle}
    return tuple(map(strands.get, range(len(launch.operands))))


def load_strands(
    start: Value, step: int, phases: Sequence[int], dtype: DType, lanes: int, mask: Value | None
) -> list[Value]:
    if step < 0:
        return [scalar_ops.load_backwards(start, dtype, lanes, mask)]
    span, picks = (lanes - 1) * step + max(phases) + 1, [range(phase, lanes * step, step) for phase in phases]
    if mask is not None or span == lanes * step:
        wanted = None if mask is None else _spread(start, step, phases, lanes, mask)
        return list(map(scalar_ops.load(start, dtype, lanes * step, wanted).shuffle, picks))
    # Masks are slow on many CPUs. The gaps may be read, but nothing past the last element, so two halves overlap.
    half = min(span, ceil_div(lanes * step, 2))
    low, high = (scalar_ops.load(start + first * dtype.itemsize, dtype, half) for first in (0, span - half))
    return [low.shuffle([i if i < half else i + 2 * half - span for i in pick], high) for pick in picks]


def store_strands(start: Value, step: int, values: Mapping[int, Value], mask: Value | None) -> None:
    """`values` are by phase."""
    phases, vectors = list(values), list(values.values())
    lanes = vectors[0].lanes
    if mask is None and len(phases) < step and not has_free_masks():
        for lane, phase in product(range(lanes), phases):
            place = start.at(lane * step + phase, "i8" if vectors[0].element == "i1" else vectors[0].element)
            scalar_ops.store(place, values[phase].lane(lane))
        return
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    starts = [lanes * phases.index(phase) if phase in values else 0 for phase in range(step)]
    wide = vectors[0].shuffle([first + lane for lane in range(lanes) for first in starts])
    scalar_ops.store(start, wide, _spread(start, step, phases, lanes, mask))


def _spread(start: Value, step: int, phases: Sequence[int], lanes: int, mask: Value | None) -> Value | None:
    if mask is None and len(phases) == step:
        return None
    wanted, unwanted = start.fn.const(1, "i1", lanes) if mask is None else mask, start.fn.const(0, "i1", lanes)
    return wanted.shuffle(
        [lane if phase in phases else lanes for lane in range(lanes) for phase in range(step)], unwanted
    )

"""The largest element of each window of (*any, *pixels, channels). Ties share the gradient, as they do in `max`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import extremes, uint32
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import are_alike, smallest
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Applied, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import loses, tie_share
from nuvec._core.primitives.reductions import reduce as reduce_axes
from nuvec._core.primitives.sources import full, iota, zeros
from nuvec._core.primitives.views import broadcast, reshape, window
from nuvec._core.primitives.windows import Slide, Slides, read_slides, slide_fields, with_margins
from nuvec._core.primitives.zeros import Marked, Partial, marked, moved, unmarked

_MOST_TAPS = 32  # the most for one kernel; the gradient has a bit for each


def max_pool(x: Node, slides: Slides) -> Node:
    margins, lead = [slide.pixel_margins() for slide in slides], x.ndim - len(slides) - 1
    x = with_margins(x, margins, lead, extremes(x.dtype)[0])
    slides = tuple(slide.with_pixels(*pair) for slide, pair in zip(slides, margins, strict=True))
    if prod(slide.taps for slide in slides) <= _MOST_TAPS:
        return _bind(x, slides)
    if are_tiles(slides):
        return reduce_tiles("max", x, slides)
    for axis, slide in enumerate(slides):
        for stage in _stages(slide):
            still = [Slide(extent, 1, extent) for extent in x.shape[lead:-1]]
            x = _bind(x, (*still[:axis], stage, *still[axis + 1 :]))
    return x


def are_tiles(slides: Slides) -> bool:
    """Whether the windows lie side by side, inside the image."""
    return all((s.stride == s.taps or s.positions == 1) and not any(s.pixel_margins()) for s in slides)


def reduce_tiles(kind: str, x: Node, slides: Slides) -> Node:
    rank = len(slides)
    used = _part(x, [0] * rank, [1] * rank, [slide.positions * slide.taps for slide in slides])
    tiles = reshape(used, _around(x, [n for s in slides for n in (s.positions, s.taps)], rank))
    return reduce_axes(kind, tiles, range(x.ndim - rank, tiles.ndim - 1, 2))


def _stages(slide: Slide) -> list[Slide]:
    """A long window is the larger of its halves, which may overlap."""
    if slide.taps <= _MOST_TAPS:
        return [slide]
    half = (slide.taps + 1) // 2
    halves = Slide(slide.pixels, half, slide.pixels - half + 1)
    return [*_stages(halves), slide._replace(pixels=halves.positions, taps=2, dilation=slide.taps - half)]


def _bind(x: Node, slides: Slides) -> Node:
    return apply(MAX_POOL, (x,), (slides,), x.type.with_shape(_around(x, [s.positions for s in slides], len(slides))))


def _around(x: Node, spatial: Sequence[int], rank: int) -> Shape:
    return (*x.shape[: -rank - 1], *spatial, x.shape[-1])


def _spread(x: Node, spatial: Sequence[int], filler: int) -> Shape:
    return (*[filler] * (x.ndim - len(spatial) - 1), *spatial, filler)


def _part(x: Node, starts: Sequence[int], steps: Sequence[int], extents: Sequence[int]) -> Node:
    return window(x, _spread(x, starts, 0), _spread(x, steps, 1), _around(x, extents, len(extents)), are_alike)


def _taps(x: Node, slides: Slides) -> Iterator[Node]:
    """What each tap sees from all positions."""
    for starts in product(*(range(0, s.taps * s.dilation, s.dilation) for s in slides)):
        yield _part(x, starts, [s.stride for s in slides], [s.positions for s in slides])


def largest_taps(inputs: Nodes, slides: Slides) -> Nodes:
    return [reduce(ew.maximum, _taps(inputs[0], slides))]


def _losers(op: Applied) -> list[Node]:
    return [loses("max", tap, op.out) for tap in _taps(op.inputs[0], *op.params)]


def _shared(incoming: Partial, op: Applied) -> Partial:
    winners = reduce(ew.add, [ew.select(lost, 0, full(op.out.type, 1)) for lost in _losers(op)])
    return ew.chain(incoming, tie_share(op.out, winners), op.needs[0])


def _jvp(op: Applied, tangents: Sequence[Partial]) -> Partial:
    def total(tangent: Node, zero: Node) -> Node:
        pairs = zip(_losers(op), _taps(tangent, *op.params), strict=True)
        return reduce(ew.add, [ew.select(lost, zero, tap) for lost, tap in pairs])

    return _shared(moved(total, tangents[0], op.out.type, need=op.needs[0]), op)


def _vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    shares = _shared(cotangent, op)
    if op.needs[0]:
        return [Marked(_to_winners(op, marked(shares).node, -0.0))]
    return [_to_winners(op, unmarked(shares), 0.0)]


def _to_winners(op: Applied, shares: Node, zero: float) -> Node:
    """Each window notes its winning taps as bits, and each pixel gathers from the windows that it won.

    An axis of pixels is split into (cell, pixel in the cell), a cell being one stride, so that all is element-wise.
    """
    (x,), (slides,) = op.inputs, op.params
    rank, lead, ones = len(slides), x.ndim - len(slides) - 1, [1] * len(slides)
    flags = [ew.select(lost, 0, full(lost.type.with_dtype(uint32), 1 << tap)) for tap, lost in enumerate(_losers(op))]
    reaches = [(s.taps - 1) * s.dilation // s.stride for s in slides]
    cells = [s.positions + reach for s, reach in zip(slides, reaches, strict=True)]
    noted = [with_margins(y, [(r, r) for r in reaches], lead) for y in (reduce(ew.bitwise_or, flags), shares)]
    shape = _around(x, [n for count, s in zip(cells, slides, strict=True) for n in (count, s.stride)], rank)
    terms = []
    for lags in product(*(dict.fromkeys(tap * s.dilation // s.stride for tap in range(s.taps)) for s in slides)):
        starts = [reach - lag for reach, lag in zip(reaches, lags, strict=True)]
        by_cell = _around(x, [n for count in cells for n in (count, 1)], rank)
        won, share = (broadcast(reshape(_part(y, starts, ones, cells), by_cell), shape) for y in noted)
        terms.append(
            ew.select(ew.equal(ew.bitwise_and(won, broadcast(_bits(slides, lags, x.device), shape)), 0), zero, share)
        )
    covered = [count * s.stride for count, s in zip(cells, slides, strict=True)]
    kept = [smallest(count, s.pixels) for count, s in zip(covered, slides, strict=True)]
    result = _part(reshape(reduce(ew.add, terms), _around(x, covered, rank)), [0] * rank, ones, kept)
    return with_margins(result, [(0, s.pixels - count) for count, s in zip(kept, slides, strict=True)], lead, zero)


def _bits(slides: Slides, lags: Sequence[int], device: Device) -> Node:
    """For each pixel of a cell, the bit of the tap that lies on it from the window `lags` cells back, or 0."""
    shape = (*(n for slide in slides for n in (1, slide.stride)), 1)
    bits = zeros(Type(shape, uint32, device))
    for number, taps in enumerate(product(*(range(slide.taps) for slide in slides))):
        places = [tap * s.dilation - lag * s.stride for tap, lag, s in zip(taps, lags, slides, strict=True)]
        if all(0 <= place < s.stride for place, s in zip(places, slides, strict=True)):
            flat = reduce(lambda total, pair: total * pair[1].stride + pair[0], zip(places, slides, strict=True), 0)
            bits = ew.select(ew.equal(reshape(iota(prod(shape), device), shape), flat), 1 << number, bits)
    return bits


def _read_max_pool(fields: Fields, x: Node) -> Node:
    slides = read_slides(fields)
    require_dtype(x.dtype, "biuf")
    require(x.shape[-len(slides) - 1 : -1] == tuple(s.pixels for s in slides), "its shape does not fit its windows")
    require(not any(s.before or any(s.pixel_margins()) for s in slides), "a window reaches outside the image")
    require(prod(s.taps for s in slides) <= 32, "a window is past the limit of 32 taps")
    return max_pool(x, slides)


MAX_POOL = Primitive(
    "max_pool",
    expand=largest_taps,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    batch=lambda op: _bind(op.inputs[0], *op.params),
    schema=OpSchema("max_pool", 1, _read_max_pool, lambda op: slide_fields(op.params[0])),
)

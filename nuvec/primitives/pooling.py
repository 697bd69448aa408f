"""The largest element of each window of (*any, *pixels, channels). Ties share the gradient, as they do in `max`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

from nuvec.base.dtypes import extremes
from nuvec.base.layout import Shape
from nuvec.graph.node import Node, apply
from nuvec.graph.primitive import Applied, Flags, Nodes, Partials, Primitive
from nuvec.primitives import elementwise as ew
from nuvec.primitives.reductions import reduce as reduce_axes
from nuvec.primitives.sources import zeros
from nuvec.primitives.views import reshape, update, window
from nuvec.primitives.windows import Slide, Slides, with_margins

_MOST_TAPS = 32  # that one kernel reads


def max_pool(x: Node, slides: Slides) -> Node:
    margins, lead = [slide.pixel_margins() for slide in slides], x.ndim - len(slides) - 1
    x = with_margins(x, margins, lead, extremes(x.dtype)[0])
    slides = tuple(slide.with_pixels(*pair) for slide, pair in zip(slides, margins, strict=True))
    if prod(slide.taps for slide in slides) <= _MOST_TAPS:
        return _bind(x, slides)
    if all(slide.positions == 1 or slide.stride == slide.taps for slide in slides):
        used = _part(x, [0] * len(slides), [1] * len(slides), [slide.positions * slide.taps for slide in slides])
        tiles = reshape(used, _around(x, [n for s in slides for n in (s.positions, s.taps)], len(slides)))
        return reduce_axes("max", tiles, range(lead + 1, tiles.ndim - 1, 2))
    for axis, slide in enumerate(slides):
        for stage in _stages(slide):
            still = [Slide(extent, 1, extent) for extent in x.shape[lead:-1]]
            x = _bind(x, (*still[:axis], stage, *still[axis + 1 :]))
    return x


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
    return window(x, _spread(x, starts, 0), _spread(x, steps, 1), _around(x, extents, len(extents)))


def _taps(x: Node, slides: Slides) -> Iterator[Node]:
    """What each tap sees from all positions."""
    for starts in product(*(range(0, s.taps * s.dilation, s.dilation) for s in slides)):
        yield _part(x, starts, [s.stride for s in slides], [s.positions for s in slides])


def _expand(inputs: Nodes, slides: Slides) -> Nodes:
    return [reduce(ew.maximum, _taps(inputs[0], slides))]


def _winners(op: Applied) -> list[Node]:
    return [ew.equal(tap, op.out) for tap in _taps(op.inputs[0], *op.params)]


def _share(op: Applied) -> Node:
    return ew.divide(1, reduce(ew.add, [ew.cast(wins, op.out.dtype) for wins in _winners(op)]))


def _jvp(op: Applied, tangents: Partials) -> Node:
    assert tangents[0] is not None
    pairs = zip(_winners(op), _taps(tangents[0], *op.params), strict=True)
    return ew.scale(reduce(ew.add, [ew.select(wins, tangent, 0) for wins, tangent in pairs]), _share(op))


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    """Each pixel gathers from the windows that it won."""
    (x,), (slides,) = op.inputs, op.params
    margins, strides = [slide.position_margins() for slide in slides], [slide.stride for slide in slides]
    best, shares = (
        with_margins(y, margins, x.ndim - len(slides) - 1) for y in (op.out, ew.scale(cotangent, _share(op)))
    )
    result = zeros(x.type)
    for phases in product(*(slide.with_positions(*pair).phases() for slide, pair in zip(slides, margins, strict=True))):
        starts, extents = [phase.start for phase in phases], [phase.pixels for phase in phases]
        own, terms = _part(x, starts, strides, extents), []
        for places in product(*([p.position - j * p.position_step for j in range(len(p.taps))] for p in phases)):
            largest, share = (_part(y, places, [1] * len(places), extents) for y in (best, shares))
            terms.append(ew.select(ew.equal(own, largest), share, 0))
        if terms:
            result = update(result, reduce(ew.add, terms), _spread(x, starts, 0), _spread(x, strides, 1))
    return [result]


MAX_POOL = Primitive("max_pool", expand=_expand, jvp=_jvp, vjp=_vjp, batch=lambda op: _bind(op.inputs[0], *op.params))

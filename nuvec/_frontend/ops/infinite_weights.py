"""A transposed convolution's kernels multiply zeros beyond the input's edges, which make NaN of infinite weights."""

from __future__ import annotations

import math
from functools import lru_cache

from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import Node, Type, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Recording, trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.convolution import Role, convolution
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import nudged
from nuvec._core.primitives.views import stop_gradient
from nuvec._core.primitives.windows import Slides


def transposed_convolution(w: Node, x: Node, slides: Slides) -> Node:
    """Only the weights that meet a pixel count for it. Finite weights skip the repair."""
    y = convolution(Role.IMAGE, w, x, slides)
    if not any(any(slide.position_margins()) for slide in slides):
        return y
    operands = list(map(stop_gradient, (w, x, y)))
    all_finite = reduce("prod", _is_finite(operands[0]), range(w.ndim))
    return nudged(y, outputs(bind_branch(all_finite, operands, _branches((w.type, x.type, y.type), slides)))[0])


def _is_finite(x: Node) -> Node:
    return ew.less(ew.absolute(x), math.inf)


@lru_cache(64)
def _branches(types: tuple[Type, ...], slides: Slides) -> list[Recording]:
    def repaired(nodes: Nodes) -> Nodes:
        w, x, _ = nodes
        is_finite, sign = _is_finite(w), ew.select(ew.equal(w, w), ew.sign(w), 0)
        # At each pixel, how many products have a weight that is not finite, and the sum of their signs.
        count = convolution(Role.IMAGE, ew.select(is_finite, 0, full(w.type, 1)), full(x.type, 1), slides)
        balance = convolution(Role.IMAGE, ew.select(is_finite, 0, sign), ew.sign(x), slides)
        infinity = ew.select(ew.equal(ew.absolute(balance), count), ew.multiply(balance, math.inf), math.nan)
        rest = convolution(Role.IMAGE, ew.select(is_finite, w, sign), x, slides)
        return [ew.select(ew.equal(count, 0), rest, ew.add(rest, infinity))]

    return [trace("cond", types, side) for side in (lambda nodes: nodes[2:], repaired)]

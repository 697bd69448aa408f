"""Short sums within a huge broadcast, such as the distances between all pairs of points.

They are written out term by term. So they need no buffer, and vectors run across the pairs instead of along the sum.
"""

from __future__ import annotations

import attrs

from nuvec._compiler.block import Block
from nuvec._compiler.expressions import Applied, Expression, applied, cost, window_along, with_layouts
from nuvec._compiler.language import View
from nuvec._compiler.recomputing import is_huge_broadcast
from nuvec._core.base.layout import Layout
from nuvec._core.graph.node import Type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import other_axes
from nuvec._core.primitives.sources import zeros
from nuvec._core.scalar.orders import reduce_in_order

_MAX_TERMS, _MAX_COST = 40, 160
_MIN_PAIRS = 1 << 15


def is_pairwise_sum(value: Expression, kind: Type, axis: int) -> bool:
    length = kind.shape[axis]
    is_short = length <= _MAX_TERMS and length * (cost(value) + 1) <= _MAX_COST
    return is_short and kind.size >= _MIN_PAIRS * length and is_huge_broadcast(value, kind)


def written_out_sum(block: Block, value: Expression, kind: Type, axis: int) -> Expression:
    add, others = ew.add(zeros(kind), zeros(kind)).prim, other_axes(len(kind.shape), [axis])
    value = _contiguous_along(block, value, kind, max(other for other in others if kind.shape[other] > 1))

    def term(index: int) -> Expression:
        return with_layouts(value, lambda layout: window_along(layout, axis, index, index + 1).pick(others))

    return reduce_in_order(list(map(term, range(kind.shape[axis]))), lambda a, b: applied(add, (), (a, b)))


def _contiguous_along(block: Block, value: Expression, kind: Type, axis: int) -> Expression:
    """The value on copies of its arrays, which are small, in which that axis comes last."""
    done: dict[object, Expression] = {}

    def copy(view: View) -> View:
        strides = view.layout.strides
        order = [other for other, stride in enumerate(strides) if stride and other != axis] + [axis]
        small = view.layout.pick(order)
        buffer, dense = block.stored(
            View(view.buffer, small), kind.with_shape(small.shape).with_dtype(view.buffer.dtype)
        )
        steps = dict(zip(order, dense.strides, strict=True))
        return View(buffer, Layout(kind.shape, tuple(steps.get(other, 0) for other in range(len(strides)))))

    def visit(part: Expression) -> Expression:
        if part not in done:
            if isinstance(part, Applied):
                done[part] = attrs.evolve(part, args=tuple(map(visit, part.args)))
            else:
                done[part] = copy(part) if isinstance(part, View) and part.layout.strides[axis] not in (0, 1) else part
        return done[part]

    return visit(value)

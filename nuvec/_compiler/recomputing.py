"""Decides what is better computed than stored: values with several users, and short sums over pairs."""

from __future__ import annotations

import attrs

from nuvec._compiler.block import Block
from nuvec._compiler.expressions import (
    Applied,
    Expression,
    Indexed,
    applied,
    cost,
    distinct_elements,
    is_uniform,
    layouts,
    parts,
    window_along,
    with_layouts,
)
from nuvec._compiler.language import View
from nuvec._compiler.pieces import has_pieces
from nuvec._core.base.layout import Layout
from nuvec._core.base.sizes import is_at_most
from nuvec._core.graph.node import Type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import other_axes
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import CONCAT
from nuvec._core.scalar.orders import reduce_in_order

_LARGE_BYTES, _HUGE_BYTES = 1 << 18, 1 << 20
_GATHER = 1000
_MIN_PARTNERS = 128
_FREE_COST, _LARGE_COST, _HUGE_COST = 2, 7, 20  # what it is worth not to keep an element of a value of that size
_MAX_TERMS, _MAX_COST, _MIN_PAIRS = 40, 160, 1 << 15  # of a sum that is written out


def is_worth_recomputing(value: Expression, array_type: Type, shifts: float = 1) -> bool:
    """`shifts` is the number of slices that read each element, which even one kernel would compute separately."""
    if cost(value) <= _FREE_COST and all(0 in layout.strides for layout in layouts(value)):
        return True
    if has_pieces(value) and all(part.prim is CONCAT for part in parts(value) if isinstance(part, Applied)):
        return _full_reads(value, array_type) < _GATHER
    if array_type.nbytes < _LARGE_BYTES:
        return False
    if shifts <= 1 and is_huge_broadcast(value, array_type) and _is_over_pairs(value, array_type):
        return True
    limit = _HUGE_COST if array_type.nbytes >= _HUGE_BYTES else _LARGE_COST
    return cost(value) * max(shifts, 1) <= limit and _full_reads(value, array_type) <= 1


def is_huge_broadcast(value: Expression, array_type: Type) -> bool:
    """Whether it is made from far smaller arrays, like the differences between all pairs of points."""
    return isinstance(value, Applied) and array_type.nbytes >= _HUGE_BYTES and _full_reads(value, array_type) == 0


def _is_over_pairs(value: Expression, array_type: Type) -> bool:
    """Of two long axes, so that storing it would take memory of another order, unlike points by a few components."""
    return all(_MIN_PARTNERS * distinct_elements(layout) <= array_type.size for layout in layouts(value))


def _full_reads(value: Expression, array_type: Type) -> int:
    """How many arrays of about its own size the value reads. A gather counts as very many."""
    if any(isinstance(part, Indexed) and not all(map(is_uniform, part.indices)) for part in parts(value)):
        return _GATHER
    views = {
        part.view if isinstance(part, Indexed) else part for part in parts(value) if isinstance(part, View | Indexed)
    }
    return sum(8 * distinct_elements(view.layout) > array_type.size for view in views)


def is_pairwise_sum(value: Expression, array_type: Type, axis: int) -> bool:
    """Whether it is a short sum within a huge broadcast, such as the distances between all pairs of points."""
    length, array_type = array_type.shape[axis], array_type.estimated
    is_short = is_at_most(length, _MAX_TERMS) and length * (cost(value) + 1) <= _MAX_COST
    return is_short and array_type.size >= _MIN_PAIRS * length and is_huge_broadcast(value, array_type)


def written_out_sum(block: Block, value: Expression, array_type: Type, axis: int) -> Expression:
    """Term by term. So it needs no buffer, and vectors run across the pairs instead of along the sum."""
    add, others = ew.add(zeros(array_type), zeros(array_type)).prim, other_axes(len(array_type.shape), [axis])
    value = _contiguous_along(block, value, array_type, max(other for other in others if array_type.shape[other] > 1))

    def term(index: int) -> Expression:
        return with_layouts(value, lambda layout: window_along(layout, axis, index, index + 1).pick(others))

    return reduce_in_order(list(map(term, range(array_type.shape[axis]))), lambda a, b: applied(add, (), (a, b)))


def _contiguous_along(block: Block, value: Expression, array_type: Type, axis: int) -> Expression:
    """The value on copies of its arrays, which are small, in which that axis comes last."""
    done: dict[object, Expression] = {}

    def copy(view: View) -> View:
        strides = view.layout.strides
        order = [other for other, stride in enumerate(strides) if stride and other != axis] + [axis]
        small = view.layout.pick(order)
        buffer, dense = block.stored(
            View(view.buffer, small), array_type.with_shape(small.shape).with_dtype(view.buffer.dtype)
        )
        steps = dict(zip(order, dense.strides, strict=True))
        return View(buffer, Layout(array_type.shape, tuple(steps.get(other, 0) for other in range(len(strides)))))

    def visit(part: Expression) -> Expression:
        if part not in done:
            if isinstance(part, Applied):
                done[part] = attrs.evolve(part, args=tuple(map(visit, part.args)))
            else:
                done[part] = copy(part) if isinstance(part, View) and part.layout.strides[axis] not in (0, 1) else part
        return done[part]

    return visit(value)

"""Decides whether a value with several users is better computed again by each than stored."""

from __future__ import annotations

from math import prod

from nuvec.base.layout import Layout
from nuvec.compiler.expressions import Applied, Expression, Indexed, cost, is_uniform, layouts, parts
from nuvec.compiler.language import View
from nuvec.graph.node import Type

_FREE_COST = 2
_LARGE_BYTES, _LARGE_COST = 1 << 18, 24  # such a value leaves the core's caches, and fetching it costs this much
_HUGE_BYTES = 1 << 20


def is_worth_recomputing(value: Expression, kind: Type, shifts: float = 1) -> bool:
    """`shifts` is the number of slices that read each element, which even one kernel would compute separately."""
    if cost(value) <= _FREE_COST and all(0 in layout.strides for layout in layouts(value)):
        return True
    if kind.nbytes < _LARGE_BYTES:
        return False
    if shifts <= 1 and is_huge_broadcast(value, kind):
        return True
    return cost(value) * max(shifts, 1) <= _LARGE_COST and _full_reads(value, kind) <= 1


def is_huge_broadcast(value: Expression, kind: Type) -> bool:
    """Whether it is made from far smaller arrays, like the differences between all pairs of points."""
    return isinstance(value, Applied) and kind.nbytes >= _HUGE_BYTES and _full_reads(value, kind) == 0


def _full_reads(value: Expression, kind: Type) -> int:
    """How many arrays of about its own size the value reads. A gather is worse than any one."""
    if any(isinstance(part, Indexed) and not all(map(is_uniform, part.indices)) for part in parts(value)):
        return 2
    views = {
        part.view if isinstance(part, Indexed) else part for part in parts(value) if isinstance(part, View | Indexed)
    }
    return sum(8 * _distinct_elements(view.layout) > kind.size for view in views)


def _distinct_elements(layout: Layout) -> int:
    return prod(extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride)

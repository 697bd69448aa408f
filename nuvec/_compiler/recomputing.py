"""Decides whether a value with several users is better computed again by each than stored."""

from __future__ import annotations

from nuvec._compiler.expressions import (
    Applied,
    Expression,
    Indexed,
    cost,
    distinct_elements,
    is_uniform,
    layouts,
    parts,
)
from nuvec._compiler.language import View
from nuvec._compiler.pieces import has_pieces
from nuvec._core.graph.node import Type
from nuvec._core.primitives.views import CONCAT

_LARGE_BYTES, _HUGE_BYTES = 1 << 18, 1 << 20
_GATHER = 1000
_FREE_COST, _LARGE_COST, _HUGE_COST = 2, 7, 20  # what it is worth not to keep an element of a value of that size


def is_worth_recomputing(value: Expression, kind: Type, shifts: float = 1) -> bool:
    """`shifts` is the number of slices that read each element, which even one kernel would compute separately."""
    if cost(value) <= _FREE_COST and all(0 in layout.strides for layout in layouts(value)):
        return True
    if has_pieces(value) and all(part.prim is CONCAT for part in parts(value) if isinstance(part, Applied)):
        return _full_reads(value, kind) < _GATHER
    if kind.nbytes < _LARGE_BYTES:
        return False
    if shifts <= 1 and is_huge_broadcast(value, kind):
        return True
    limit = _HUGE_COST if kind.nbytes >= _HUGE_BYTES else _LARGE_COST
    return cost(value) * max(shifts, 1) <= limit and _full_reads(value, kind) <= 1


def is_huge_broadcast(value: Expression, kind: Type) -> bool:
    """Whether it is made from far smaller arrays, like the differences between all pairs of points."""
    return isinstance(value, Applied) and kind.nbytes >= _HUGE_BYTES and _full_reads(value, kind) == 0


def _full_reads(value: Expression, kind: Type) -> int:
    """How many arrays of about its own size the value reads. A gather counts as very many."""
    if any(isinstance(part, Indexed) and not all(map(is_uniform, part.indices)) for part in parts(value)):
        return _GATHER
    views = {
        part.view if isinstance(part, Indexed) else part for part in parts(value) if isinstance(part, View | Indexed)
    }
    return sum(8 * distinct_elements(view.layout) > kind.size for view in views)

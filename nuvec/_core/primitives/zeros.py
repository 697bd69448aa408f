"""Structural zeros: the elements of a tangent or cotangent that `where`, a maximum, a slice or an index has dropped.

Derivatives follow IEEE arithmetic, so a zero that was computed gives NaN when it meets an infinite slope. A structural
zero stays zero. In a `Marked` array the sign tells them apart: -0.0 is structural, and every other zero is +0.0. A sum
is -0.0 only if all its terms are, so the marks pass through views, sums, gathers, scatters and loops without a mask
array beside them. A complex number has the mark of its real part.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from nuvec._core.base.dtypes import canonical, extremes
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Marked as Marked
from nuvec._core.primitives.sources import full, zeros

Partial: TypeAlias = Node | Marked


def unmarked(partial: Partial | Type) -> Node:
    """The same numbers as a plain node. Here and below, a `Type` stands for nothing but structural zeros."""
    return partial if isinstance(partial, Node) else partial.node if isinstance(partial, Marked) else zeros(partial)


def marked(partial: Partial | Type) -> Marked:
    from nuvec._core.primitives.elementwise import add  # here, since it imports this module

    if isinstance(partial, Node):
        return Marked(add(partial, 0.0))  # turns -0.0 into +0.0, and changes nothing else
    return partial if isinstance(partial, Marked) else Marked(full(partial, -0.0))


def moved(move: Callable[..., Node], *parts: Partial | Type, need: int = 1) -> Partial:
    """`move(*nodes)` for a function that only copies and adds elements. Without `need`, the result has no marks."""
    for part in parts:
        if not isinstance(part, Node):
            return Marked(move(*[marked(x).node for x in parts])) if need else move(*map(unmarked, parts))
    return move(*parts)


def is_structural(partial: Marked) -> Node:
    from nuvec._core.primitives import elementwise as ew

    x = ew.real(partial.node)
    word = canonical(f"i{x.dtype.itemsize}")
    return ew.equal(ew.bitcast(x, word), extremes(word)[0])


def marked_like(source: Partial, value: Node) -> Partial:
    """`value`, with the structural zeros of `source`."""
    from nuvec._core.primitives.elementwise import dropped

    return dropped(is_structural(source), value, 1) if isinstance(source, Marked) else value

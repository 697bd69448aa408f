"""Picks from lists by flags, spreads them out again, and cuts them into runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Flags, MarkedPartials, Needs, Partials
from nuvec._core.primitives.sources import or_zeros
from nuvec._core.primitives.zeros import Marked, Partial, marked, unmarked

T = TypeVar("T")


def pick(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def spread(items: Iterable[T], flags: Flags) -> list[T | None]:
    """The inverse of `pick`, with None in the gaps."""
    source = iter(items)
    return [next(source) if flag else None for flag in flags]


def present(items: Iterable[object]) -> list[bool]:
    return [item is not None for item in items]


def filled(partials: Partials, types: Sequence[Type], flags: Flags) -> list[Node]:
    """The flagged tangents or cotangents, with zeros for missing ones."""
    return [or_zeros(node, array_type) for node, array_type, flag in zip(partials, types, flags, strict=True) if flag]


def marks_of(partials: MarkedPartials) -> list[bool]:
    return [isinstance(partial, Marked) for partial in partials]


def packed(partials: MarkedPartials, types: Sequence[Type], flags: Flags, marks: Needs) -> list[Node]:
    """`filled`, for passing into or out of a tape. Those with a true entry in `marks` are all marked."""
    rows = zip(partials, types, flags, marks, strict=True)
    return [marked(x or t).node if mark else unmarked(x or t) for x, t, flag, mark in rows if flag]


def unpacked(nodes: Iterable[Node], flags: Flags, marks: Needs) -> list[Partial | None]:
    """The inverse of `packed`."""
    return [Marked(x) if x and mark else x for x, mark in zip(spread(nodes, flags), marks, strict=True)]


def split(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Runs of the given lengths, and then the rest."""
    runs, start = [], 0
    for length in lengths:
        runs.append(list(items[start : start + length]))
        start += length
    return [*runs, list(items[start:])]

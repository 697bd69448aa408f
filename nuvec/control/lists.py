"""Picks from lists by flags, spreads them out again, and cuts them into runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from nuvec.graph.node import Node, Type
from nuvec.graph.primitive import Flags, Partials
from nuvec.primitives.sources import or_zeros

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
    return [or_zeros(node, kind) for node, kind, flag in zip(partials, types, flags, strict=True) if flag]


def split(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Runs of the given lengths, and then the rest."""
    runs, start = [], 0
    for length in lengths:
        runs.append(list(items[start : start + length]))
        start += length
    return [*runs, list(items[start:])]

"""Ways through containers and graphs of any objects that the standard library lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

T = TypeVar("T")


def reachable(
    roots: Iterable[T], parts_of: Callable[[T], Iterable[T]], keep: Callable[[T], object] | None = None
) -> Iterator[T]:
    """Each object that the roots lead to, once. The walk neither gives nor enters one that `keep` refuses."""
    seen, stack = {}, list(roots)
    while stack:
        if id(item := stack.pop()) not in seen and (keep is None or keep(item)):
            seen[id(item)] = item  # held, since `parts_of` may make objects anew, whose ids would come again
            yield item
            stack += parts_of(item)


def picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """An `itemgetter` that gives a sequence for any number of places."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def drained(pop: Callable[[], T]) -> Iterator[T]:
    """Pops until nothing is left, whatever other threads take meanwhile."""
    with suppress(IndexError):
        while True:
            yield pop()

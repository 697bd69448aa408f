"""Traces a function with free axes for a file. That has no Python to trace again, so each guard's other side is now."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any, TypeAlias

from nuvec._compiler.explain import describe_guard
from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import MIN_SYMBOL, Guard, Symbols

Sizes: TypeAlias = tuple[int, ...]  # one for each free axis
Move: TypeAlias = tuple[int, int]  # a free axis, and a new size for it

_HOPELESS = 8  # sizes of an axis that each need a trace of their own, as under a Python loop over it
_MAX_EDGE = 1 << 20  # guards beyond it only keep numbers within their types
_PROBES = sorted({1, *(2**power + step for power in range(1, 13) for step in (0, 1))})
_SMALL_SIZES, _MAX_FAILURES = range(1, 130), 64


def checked_axes(op_name: str, dynamic_axes: Any, ranks: Sequence[int]) -> list[Shape]:
    if not isinstance(dynamic_axes, Mapping):
        raise InvalidTypeError(op_name, "dynamic_axes must map an input's position to its free axes, as in {0: [0, 1]}")
    axes = set()
    for place, given in dynamic_axes.items():
        if place not in range(len(ranks)):
            raise InvalidValueError(op_name, f"dynamic_axes names input {place!r}, but there are {len(ranks)} inputs")
        rank = ranks[int(place)]
        for axis in given if isinstance(given, Iterable) else [given]:
            if axis not in range(-rank, rank):
                raise InvalidValueError(op_name, f"dynamic_axes names axis {axis!r} of input {place}, which has {rank}")
            axes.add((int(place), int(axis) % rank))
    return sorted(axes)


class Explorer(ABC):
    """Each trace is a variant, which serves the sizes that pass its guards."""

    def __init__(self, op_name: str, names: Sequence[str]) -> None:
        self._op_name, self.names = op_name, names
        self._sizes: list[Sizes] = []
        self._roots: list[list[int | None]] = []  # for each variant and axis: equal for axes that move together
        self._edges: list[list[Move]] = []  # for each variant, to the sizes around its guards' bounds
        self._equalities: list[Guard] = []  # of the first variant that has any

    @abstractmethod
    def serves(self, sizes: Sizes) -> bool: ...

    @abstractmethod
    def is_full(self) -> bool: ...

    @abstractmethod
    def trace(self, sizes: Sizes, given: Sequence[Any], symbols: Symbols) -> None:
        """Adds a variant. `given` has a symbol for each of the sizes but 0 and 1."""

    def explore(self, example: Sizes) -> None:
        """Moves each variant's axes, as far as they are tied, to sizes that no variant serves yet."""
        self._add(tuple(max(size, MIN_SYMBOL) for size in example))
        if not self.serves(example):
            self._add(example)
        failed = set[tuple[Move, ...]]()
        for start, roots, edges in zip(self._sizes, self._roots, self._edges, strict=True):  # they grow meanwhile
            further = takewhile(lambda _: len(failed) < _MAX_FAILURES, _further_moves(start, roots))
            for move in chain(_moves(start, roots, edges), further):
                sizes = tuple(map(dict(move).get, range(len(start)), start))
                if not self.is_full() and move not in failed and not self.serves(sizes):
                    try:
                        self._add(sizes)
                    except Exception:  # the function does not take them, so the file need not
                        failed.add(move)
                    self._require_free(_HOPELESS)
        self._require_free(0)

    def _require_free(self, least_tried: int) -> None:
        for number, name in enumerate(self.names):
            is_fixed = all(roots[number] is None for roots in self._roots)
            if is_fixed and len({sizes[number] for sizes in self._sizes}) >= least_tried:
                cause = f"the function needs {' and '.join(map(describe_guard, self._equalities))}"
                raise InvalidValueError(self._op_name, f"{name} cannot be a free axis: {cause}")

    @context.restoring
    def _add(self, sizes: Sizes) -> None:
        free = [number for number, size in enumerate(sizes) if size >= MIN_SYMBOL]
        symbols = Symbols([sizes[n] for n in free], [self.names[n] for n in free], "trace")
        with symbols, context.holding("symbols", symbols):  # fused ops trace their definitions after the function
            own = dict(zip(free, symbols.sizes, strict=True))
            self.trace(sizes, [own.get(number, size) for number, size in enumerate(sizes)], symbols)
        roots = dict(zip(free, symbols.roots(), strict=True))
        self._sizes.append(sizes)
        self._roots.append([roots[number][0] if number in roots else None for number in range(len(sizes))])
        bounds = [(free[x.subject.number], x.bound) for x in symbols.guards.values() if x.subject.number < len(free)]
        self._edges.append([(n, bound + step) for n, bound in bounds if bound < _MAX_EDGE for step in (-1, 0, 1)])
        self._equalities = self._equalities or [x for x in symbols.guards.values() if x.relation is operator.eq]


def _tied(sizes: Sizes, roots: Sequence[int | None], wanted: Iterable[Move]) -> Iterator[tuple[Move, ...]]:
    free = [number for number, size in enumerate(sizes) if size >= MIN_SYMBOL]
    for moved, size in wanted:
        move = tuple((n, sizes[n] + size - sizes[moved]) for n in free if roots[n] == roots[moved])
        if moved in free and all(size > 0 for _, size in move):
            yield move


def _moves(sizes: Sizes, roots: Sequence[int | None], edges: Iterable[Move]) -> Iterator[tuple[Move, ...]]:
    """Axes that are tied move together. They also move alone, since two may have been equal by chance."""
    yield from _tied(sizes, roots, [*((number, probe) for probe in _PROBES for number in range(len(sizes))), *edges])
    yield from (((number, size + 1),) for number, size in enumerate(sizes))


def _further_moves(sizes: Sizes, roots: Sequence[int | None]) -> Iterator[tuple[Move, ...]]:
    """For guards that are not on one axis: two may meet, or a size that is computed from them may be 1."""
    for size in (*(other + step for other in sizes for step in (-1, 0, 1)), *_SMALL_SIZES):
        yield from _tied(sizes, roots, ((number, size) for number in range(len(sizes))))
        if size > 0:
            yield tuple((number, size) for number, own in enumerate(sizes) if own >= MIN_SYMBOL)

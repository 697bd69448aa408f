"""Symbolic sizes. One stands in for an int, and has that int's value for the call that is being traced.

Arithmetic gives further symbolic numbers. Whatever else is done with one records a guard, which says for which other
values the same would have happened: a comparison records its outcome, and a use as a plain number the value itself.
So code that knows nothing of symbols stays right, and only serves fewer sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from nuvec._core.base import polynomials
from nuvec._core.base.errors import user_line
from nuvec._core.base.polynomials import Bounds, Polynomial
from nuvec._core.base.symbolic import (
    SIGNS,
    SYMBOLIC,
    Real,
    Size,
    Symbolic,
    deferred,
    estimate,
    formula,
    plain,
    settled,
    terms_of,
)

__all__ = [
    "MAX_SYMBOL",
    "MIN_SYMBOL",
    "SIGNS",
    "SYMBOLIC",
    "Guard",
    "Real",
    "Size",
    "Stage",
    "Symbolic",
    "Symbols",
    "are_alike",
    "deferred",
    "divides",
    "estimate",
    "estimates",
    "formula",
    "is_at_most",
    "is_symbolic",
    "largest",
    "plain",
    "settled",
    "smallest",
]

T = TypeVar("T")
Stage: TypeAlias = Literal["trace", "plan", "table"]

MIN_SYMBOL, MAX_SYMBOL = 2, 1 << 48  # sizes 0 and 1 are special to so many ops that they stay plain


class Guard(NamedTuple):
    subject: Symbolic
    relation: Callable[[Any, Any], bool]
    bound: Any
    line: str


class Symbols:
    """The symbols of one stage of compiling, with all that is computed from them, and the guards.

    A trace's guards note the user's lines. A plan's sizes hash by their form, and `!=` records no guard: what the
    compiler does for sizes that differ is right for equal ones too. Once they are closed, any use of one is an error.
    The other stages' then count as their values, since the user or a cache may have kept some.
    """

    def __init__(self, values: Iterable[int], names: Sequence[str], stage: Stage) -> None:
        self.names, self.of_trace, self.of_plan, self.is_open = names, stage == "trace", stage == "plan", True
        self.scope: Any = None  # of the trace, to which every array with one of its sizes belongs
        self.numbers: list[Symbolic] = []  # each after those that it is computed from
        self.guards: dict[Hashable, Guard] = {}
        self.known: dict[Hashable, Any] = {}
        self.sizes: list[Any] = [self.factor(value, (MIN_SYMBOL, MAX_SYMBOL)) for value in values]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open, self.known = False, {}

    def factor(self, value: int, bounds: Bounds, function: Any = None, args: Sequence[Any] = ()) -> Size:
        """A size that is no polynomial of others."""
        size = Size(self, value, function, args)
        size.terms, (size.low, size.high) = {(size.number,): 1}, bounds
        self.known[frozenset(size.terms.items())] = size
        return size

    def polynomial(self, terms: Polynomial, value: int) -> Any:
        if len(terms) <= (() in terms):
            return value
        if (size := self.known.get(key := frozenset(terms.items()))) is None:
            size = self.known[key] = Size(self, value, None, ())
            size.terms = terms
            size.low, size.high = polynomials.bounds_of(terms, self._bounds)
        return size

    def _bounds(self, number: int) -> Bounds:
        size: Any = self.numbers[number]
        return size.low, size.high

    def guard(self, subject: Symbolic, relation: Callable[[Any, Any], bool], bound: Any) -> None:
        """It replaces a weaker one of its kind."""
        key = subject.number, relation, bound if relation is operator.ne else None
        if relation is operator.eq:
            for weaker in (operator.le, operator.ge):
                self.guards.pop((subject.number, weaker, None), None)
        if relation in (operator.le, operator.ge) or key not in self.guards:
            self.guards[key] = Guard(subject, relation, bound, user_line() if self.of_trace else "")

    def roots(self) -> list[tuple[int | None, int]]:
        """Each symbol as an offset from the first that the guards tie it to, or from nothing if they fix it."""
        roots: list[tuple[int | None, int]] = [(number, 0) for number in range(len(self.sizes))]
        for subject, *_ in self.guards.values():
            terms = sorted(subject.terms.items()) if isinstance(subject, Size) and subject.low == subject.high else []
            is_linear = all(len(monomial) == 1 and monomial[0] < len(roots) for monomial, _ in terms)
            if is_linear and [factor for _, factor in terms] in ([1], [-1, 1]):
                tied = {roots[monomial[0]][0] for monomial, _ in terms} | ({None} if len(terms) == 1 else set())
                first = min(tied, key=lambda root: -1 if root is None else root)
                start = 0 if first is None else self.sizes[first].value
                pairs = zip(roots, self.sizes, strict=True)
                roots = [(first, size.value - start) if old[0] in tied else old for old, size in pairs]
        return roots


def estimates(numbers: Iterable[T]) -> tuple[T, ...]:
    return tuple(map(estimate, numbers))


def is_at_most(size: int, limit: int) -> bool:
    """For code that unrolls, which a symbolic size is never small enough for."""
    return type(size) is int and size <= limit


def largest(*sizes: int) -> int:
    """`max`, with no guard."""
    return _extreme(max, sizes)


def smallest(*sizes: int) -> int:
    return _extreme(min, sizes)


def _extreme(choose: Callable[..., int], sizes: Sequence[int]) -> int:
    symbolic = {id(size): size for size in sizes if type(size) in SYMBOLIC}
    if not symbolic:
        return choose(sizes)
    numbers = [size for size in sizes if type(size) not in SYMBOLIC]
    distinct = [*symbolic.values(), *([choose(numbers)] if numbers else [])]
    return deferred(choose, *distinct) if distinct[1:] else distinct[0]


def are_alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes of one rank are equal for all values of the symbols."""
    return all(x is y or (type(x) is type(y) is int and x == y) for x, y in zip(a, b, strict=True))


def divides(divisor: int, size: int) -> bool:
    """Whether it does for all values of the symbols."""
    if type(divisor) is int and type(size) is int:
        return not size % divisor
    return polynomials.exact_quotient(terms_of(size), terms_of(divisor)) is not None


def is_symbolic(value: Any) -> bool:
    """Whether it is, or is a tuple that holds, a symbolic value."""
    return type(value) in SYMBOLIC or (isinstance(value, tuple) and any(map(is_symbolic, value)))

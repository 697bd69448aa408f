"""Polynomials with integer coefficients, in which equal sums and products of sizes have one form."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the sorted numbers of its factors; () is 1
Polynomial: TypeAlias = dict[Monomial, int]  # no coefficient is 0
Bounds: TypeAlias = tuple[float, float]

UNBOUNDED: Bounds = -inf, inf


def added(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        if value := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = value
    return total


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in b.items():
        total = added(total, {tuple(sorted(other + monomial)): factor for other, factor in a.items()}, coefficient)
    return total


def leading(polynomial: Polynomial) -> Monomial:
    return max(polynomial, key=lambda monomial: (len(monomial), monomial[::-1]))


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """By long division. None if something remains."""
    divisor, quotient = leading(b), {}
    while a:
        factors = list(first := leading(a))
        for factor in divisor:
            if factor not in factors:
                return None
            factors.remove(factor)
        if a[first] % b[divisor]:
            return None
        quotient.update(term := {tuple(factors): a[first] // b[divisor]})
        a = added(a, multiplied(b, term), -1)
    return quotient


def bounds_of(polynomial: Polynomial, of_factor: Callable[[int], Bounds]) -> Bounds:
    low = high = 0
    for monomial, coefficient in polynomial.items():
        ends = [coefficient]
        for factor in map(of_factor, monomial):
            if -inf in factor or inf in factor:
                return UNBOUNDED
            ends = [end * int(other) for end in (min(ends), max(ends)) for other in factor]
        low, high = low + min(ends), high + max(ends)
    return low, high

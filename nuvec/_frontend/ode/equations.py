"""What a method is given to take a step, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeAlias

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.system import Leaves

Norm: TypeAlias = Callable[[Leaves], Array]  # squared, in units of the tolerance


class Equations(NamedTuple):
    """The state comes in blocks. Leaves past them are integrals, which the function gives but does not read.

    In the order of `blocks`, each depends only on itself and those before it, and all have one Jacobian by themselves.
    """

    function: Callable[[Array, Array, Leaves], Leaves]  # of the time, the elapsed time and the state
    time_at: Callable[[Array], Array]  # from the elapsed time
    time_direction: Array
    direction: Array  # the sign with which the slopes count
    blocks: Sequence[slice]
    is_opaque: bool  # derivative rules may not give the function's true slope

    @property
    def states(self) -> int:
        return max(int(block.stop) for block in self.blocks)


class Trial(NamedTuple):
    """One step, before it is judged. The functions are for what is seldom needed."""

    y: Leaves
    errors: list[Leaves]  # each estimate must meet the tolerances
    slopes: Leaves  # at the start and then at the end, if the next step can use them
    terms: Callable[[], list[Leaves]]  # of the interpolant: see `interpolated`
    stiffness: Callable[[Norm], Array]  # about the square of the step size times the Jacobian's spectral radius


def _beside(x: Array, leaf: Array) -> Array:
    """Lines it up with the leaf's first axis."""
    return x.reshape(len(x), *[1] * (leaf.ndim - 1)) if x.ndim else x


def interpolated(y: Leaves, terms: Sequence[Leaves], x: Array) -> Leaves:
    """The state at the fraction `x` of a step from `y`. If they are stacked, each step has its own."""
    rows = zip(y, *terms, (_beside(x, leaf) for leaf in y), strict=True)
    return [a + x * (b + (1 - x) * (c + x * (d + (1 - x) * e))) for a, b, c, d, e, x in rows]


def weighted(weights: Sequence[Any], slopes: Sequence[Leaves]) -> Leaves:
    return [reduce(add, map(ops.multiply, weights, column)) for column in zip(*slopes, strict=True)]


def moved(y: Leaves, h: Array, slopes: Leaves) -> Leaves:
    return [leaf + h * slope for leaf, slope in zip(y, slopes, strict=True)]


def chosen(condition: Array, if_true: Leaves, if_false: Leaves) -> Leaves:
    return [ops.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def nan_unless(keeps: Array, leaves: Leaves) -> Leaves:
    return [ops.where(_beside(keeps, leaf), leaf, math.nan) for leaf in leaves]


def all_finite(leaves: Leaves) -> Array:
    return reduce(ops.logical_and, (ops.all(ops.isfinite(leaf)) for leaf in leaves))


def largest(leaves: Sequence[Array]) -> Array:
    return reduce(ops.maximum, (ops.max(leaf) if leaf.size else ops.sum(leaf) for leaf in leaves))


def unknowns(leaves: Leaves) -> int:
    """How many real numbers they hold."""
    return sum(leaf.size * (2 if leaf.dtype.kind == "c" else 1) for leaf in leaves)

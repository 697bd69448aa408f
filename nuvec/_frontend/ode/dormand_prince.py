"""Dormand and Prince's explicit Runge-Kutta pair of orders 5 and 4.

A loop runs over the stages, so the function is compiled once. Each leaf of each stage is its own array, which lets a
small system live in registers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nuvec._core.base.dtypes import int64
from nuvec._core.control.lists import split
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.equations import Equations, Norm, Trial, moved, weighted
from nuvec._frontend.ode.system import Leaves
from nuvec._frontend.transforms.loops import partial_scan

# How far into the step each stage lies, and the weights of the slopes before it. The last one's state is the result.
_STAGES: tuple[tuple[float, list[float]], ...] = (
    (0, []),
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
)
_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_QUARTIC_WEIGHTS = (  # of Shampine's interpolant
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
# A row for each stage, the last one first, so that a loop of six rows leaves out the first stage.
_TABLE = np.array(
    [
        [place, in_result, in_error, *[0] * (6 - len(weights)), *weights]
        for (place, weights), in_result, in_error in zip(_STAGES, [*_STAGES[-1][1], 0], _ERROR_WEIGHTS, strict=True)
    ][::-1]
)


def dormand_prince(
    equations: Equations, y: Leaves, elapsed: Array, size: Array, slope: Leaves, has_slope: Array
) -> Trial:
    """If it `has_slope`, that is the first stage."""
    h, (state, integrals) = equations.direction * size, split(y, equations.states)

    def stage(carry: tuple[Leaves, list[Leaves], Leaves, Leaves], row: Array) -> tuple[Any, None]:
        (place, in_result, in_error, *weights), (_, recent, sums, errors) = row, carry
        point, later = moved(state, h, weighted(weights, recent[1:])), elapsed + place * size
        slope, integrands = split(equations.function(equations.time_at(later), later, point), len(state))
        return (
            point,
            [*recent[1:], slope],
            moved(sums, in_result, integrands),
            moved(errors, in_error, integrands),
        ), None

    table = ops.array(_TABLE.astype(h.dtype), device=h.device)
    zeros, count = list(map(ops.zeros_like, integrals)), len(_STAGES) - has_slope.astype(int64)
    first = state, [slope] * len(_STAGES), zeros, zeros
    (new, slopes, sums, errors), _ = partial_scan(stage, first, table, count, reverse=True)

    def terms() -> list[Leaves]:
        change = list(map(ops.subtract, new, state))
        bend = [h * k - x for k, x in zip(slopes[0], change, strict=True)]
        twist = [x - h * k - b for x, k, b in zip(change, slopes[-1], bend, strict=True)]
        return [change, bend, twist, [h * x for x in weighted(_QUARTIC_WEIGHTS, slopes)]]

    def stiffness(norm: Norm) -> Array:
        """The last two stages lie at one time, and differ most along the fastest modes."""
        apart = [a - b for a, b in zip(_STAGES[-1][1], [*_STAGES[-2][1], 0], strict=True)]
        of_slopes = list(map(ops.subtract, slopes[-1], slopes[-2]))
        return norm([h * x for x in of_slopes]) / norm([h * x for x in weighted(apart, slopes[:-1])])

    error = [h * x for x in weighted(_ERROR_WEIGHTS, slopes) + errors]
    return Trial(new + moved(integrals, h, sums), [error], slopes[0] + slopes[-1], terms, stiffness)

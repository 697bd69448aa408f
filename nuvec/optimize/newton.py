"""Newton's method with a line search, and fixed points by it."""

from __future__ import annotations

import math
from typing import NamedTuple

from nuvec import linalg
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.derivatives import linearize
from nuvec._frontend.transforms.loops import while_loop
from nuvec.optimize.iteration import (
    FEW,
    NOT_FINITE,
    OUT_OF_STEPS,
    RUNNING,
    SOLVED,
    STALLED,
    Function,
    Options,
    Outcome,
    chosen,
    epsilon,
    first_status,
    identity,
    images,
    is_finite,
    repeated,
    scalar,
    scattered,
    tolerance,
    typical_size,
)
from nuvec.optimize.linear import Operator, by_lu, krylov_or_lu

_ACCEPTED = -1
_OVERSHOOT, _SHORTEST, _MOST_JUMPS, _PLAIN_STEPS = 256.0, 1e-4, 4, 1000


class _Search(NamedTuple):
    fraction: Array  # of the Newton step
    is_probe: Array
    status: Array


def _line_search(
    f: Function, x: Array, step: Array, first: Array, measure: Function, limit: Array, reach: Array, status: Array
) -> _Search:
    """`measure` takes a residual to what must shrink, which is `first` at `x`. Up to `limit`, it does not count.

    `reach` is the step's size beside that of `x`.
    """

    def size(measured: Array) -> Array:
        return linalg.norm(ops.maximum(abs(measured) - limit, 0))

    def attempt(now: _Search) -> _Search:
        found = measure(f(x + now.fraction * step))
        ratio = size(found) / size(first)
        # A tiny step that does not help may have met rounding. If so, f is linear far beyond it, and crosses zero.
        is_linear = linalg.norm(found + (_OVERSHOOT - 1) * first) <= _OVERSHOOT / 4 * linalg.norm(first)
        is_tiny = (now.fraction == 1) & (reach <= epsilon(x) ** 0.5)
        is_accepted = ~now.is_probe & (ratio < 1 - ops.where(is_tiny, 0.1, 1e-4 * now.fraction))
        fraction = ops.where(now.is_probe, 0.5, now.fraction * ops.where(ratio < 10, 0.5, 0.1))
        status = first_status(
            (now.is_probe & is_linear, SOLVED),
            (is_accepted, _ACCEPTED),
            (~(fraction * ops.maximum(reach, 1) > _SHORTEST), STALLED),
        )
        fraction = ops.where(status == RUNNING, ops.where(is_tiny, _OVERSHOOT, fraction), ops.minimum(now.fraction, 1))
        return _Search(fraction, is_tiny, status)

    return repeated(attempt, _Search(scalar(1.0, x), scalar(False, x), status))


class _Progress(NamedTuple):
    x: Array
    steps: Array
    status: Array
    jumps: Array


def newton(f: Function, x0: Array, options: Options) -> Outcome:
    """With few unknowns, a step must shrink the next Newton step (Deuflhard's test), whatever the units of `f`."""
    typical, inexactly = typical_size(x0), Options(1e-4, None, min(2 * len(x0), 20_000), 40)

    def iterate(now: _Progress) -> _Progress:
        x, (residual, slope) = now.x, linearize(f, now.x)
        scale, allowed = ops.maximum(abs(x), typical), tolerance(x, epsilon(x) ** 2 * typical, options)
        if len(x) <= FEW:
            columns = images(slope, identity(x))
            step = -by_lu(columns, residual)
            first, limit, is_exact = -step / scale, allowed / scale, scalar(True, x)
        else:
            step, _, status = krylov_or_lu("gmres", Operator(slope), -residual, inexactly)
            first, limit, is_exact = residual, scalar(0.0, x), status == SOLVED

        def measure(residual: Array) -> Array:
            return by_lu(columns, residual) / scale if len(x) <= FEW else residual

        is_root, is_usable = ops.all(residual == 0), is_finite(step)
        is_close = is_exact & ops.all(abs(step) <= allowed)
        reach = ops.where(is_exact, ops.max(abs(step) / ops.maximum(abs(x), 1)), math.inf)
        status = first_status((is_root | is_close, SOLVED), (~is_usable, STALLED))
        search = _line_search(f, x, step, first, measure, limit, reach, status)

        # Where the Jacobian is singular, or the residual has a minimum that is no root, only a jump can help.
        is_stuck = search.status == STALLED
        jump = scale * ops.where(is_usable, (1 + now.jumps) * step / ops.max(abs(step)), scattered(x, now.jumps))
        moved = x + ops.where(is_stuck, jump, search.fraction * step)
        status = first_status(
            (search.status == SOLVED, SOLVED),
            (~is_finite(residual), ops.where(now.steps == 0, NOT_FINITE, STALLED)),
            (is_stuck & (now.jumps == _MOST_JUMPS), STALLED),
            (now.steps + 1 >= options.max_steps, OUT_OF_STEPS),
        )
        return _Progress(ops.where(is_root, x, moved), now.steps + 1, status, now.jumps + is_stuck)

    return Outcome(*repeated(iterate, _Progress(x0, scalar(0, x0), scalar(RUNNING, x0), scalar(0, x0)))[:3])


def iterate_then_newton(f: Function, x0: Array, options: Options) -> Outcome:
    """Plain iteration picks the fixed point that attracts `x0`. Newton's method then says how far off it still is."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, steps, _, *best = state
        moved = f(x)
        change = ops.max(abs(moved - x))
        goes_on = (change > options.rtol * ops.max(abs(x))) & (change < math.inf) & (steps + 1 < plain_steps)
        return moved, steps + 1, goes_on, *chosen(change < best[1], [x, change], best)

    plain_steps = min(_PLAIN_STEPS, options.max_steps // 2)
    start = x0, scalar(0, x0), scalar(plain_steps > 0, x0), x0, scalar(math.inf, x0)
    _, steps, _, closest, _ = while_loop(lambda state: state[2], step, start)
    end = newton(lambda x: f(x) - x, closest, options._replace(max_steps=options.max_steps - plain_steps))
    return end._replace(steps=end.steps + steps)

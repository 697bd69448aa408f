"""Newton's method with a line search, and fixed points by it."""

from __future__ import annotations

import math
from typing import NamedTuple

from nuvec import linalg
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.branches import cond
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
    probe_distance,
    repeated,
    scalar,
    scattered,
    tolerance,
    typical_size,
)
from nuvec.optimize.linear import Operator, by_lu, krylov_or_lu

_ACCEPTED = -1
_OVERSHOOT, _SHORTEST, _MOST_JUMPS, _MOST_PROBES = 256.0, 1e-4, 4, 12
_NEWTON_STEPS = 1000  # the most that follow plain iteration
_PATIENCE, _PATIENCE_WHEN_CLOSE = 1000, 16  # steps of plain iteration that bring no smaller change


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


def _is_root(f: Function, x: Array, residual: Array, typical: Array, options: Options, is_wanted: Array) -> Array:
    """Each equation must be further from zero on both sides of `x`.

    Newton's step is also tiny beside a pole, and a function that only tends to zero may round to it.
    """

    def probe(state: tuple[Array, ...]) -> tuple[Array, ...]:
        number, before, has_risen = state
        is_second = (number & 1) == 1
        move = probe_distance(x, ops.where(number < 4, typical, 1), options) * scattered(x, number >> 1)
        sizes = abs(f(x + ops.where(is_second, -move, move)))
        return number + 1, sizes, has_risen | is_second & (ops.fmin(before, sizes) > 4 * abs(residual))

    def goes_on(state: tuple[Array, ...]) -> Array:
        return is_wanted & (state[0] < _MOST_PROBES) & ~ops.all(state[2])

    return ops.all(while_loop(goes_on, probe, (scalar(0, x), residual, ops.zeros_like(x, dtype=bool)))[2])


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

        is_zero, is_usable = ops.all(residual == 0), is_finite(step)
        is_close = is_exact & ops.all(abs(step) <= allowed)
        reach = ops.where(is_exact, ops.max(abs(step) / ops.maximum(abs(x), 1)), math.inf)
        status = first_status((is_zero | is_close, SOLVED), (~is_usable, STALLED))
        search = _line_search(f, x, step, first, measure, limit, reach, status)

        is_solved = _is_root(f, x, residual, typical, options, search.status == SOLVED)
        moved = ops.where(is_zero, x, x + search.fraction * step)

        # Where the Jacobian is singular, or the residual has a minimum that is no root, only a jump can help.
        is_stuck = (search.status == STALLED) | ~is_solved & ops.all(moved == x)
        has_direction = is_usable & ~is_zero
        jump = ops.where(has_direction, (1 + now.jumps) * step / ops.max(abs(step)), scattered(x, now.jumps))
        status = first_status(
            (is_solved, SOLVED),
            (~is_finite(residual), ops.where(now.steps == 0, NOT_FINITE, STALLED)),
            (is_stuck & (now.jumps == _MOST_JUMPS), STALLED),
            (now.steps + 1 >= options.max_steps, OUT_OF_STEPS),
        )
        return _Progress(ops.where(is_stuck, x + scale * jump, moved), now.steps + 1, status, now.jumps + is_stuck)

    return Outcome(*repeated(iterate, _Progress(x0, scalar(0, x0), scalar(RUNNING, x0), scalar(0, x0)))[:3])


class _Orbit(NamedTuple):
    x: Array
    best: Array  # the point that moved least
    least: Array  # how far
    idle: Array  # the steps since then
    steps: Array
    status: Array


def iterate_then_newton(f: Function, x0: Array, options: Options) -> Outcome:
    """Plain iteration finds the fixed point that attracts `x0`. Newton's method takes over if that does not settle.

    It is no polish for every result: among fixed points that are not isolated, as a Markov chain's, it goes to any.
    """
    eps, typical = epsilon(x0), typical_size(x0)

    def step(now: _Orbit) -> _Orbit:
        moved = f(now.x)
        changes, size = abs(moved - now.x), ops.max(abs(now.x))
        change = ops.max(changes)
        best, least, idle = chosen(
            change < now.least, (now.x, change, 0 * now.idle), (now.best, now.least, now.idle + 1)
        )
        # A slow approach also moves little in each step, but unlike rounding it adds up.
        noise = 32 * eps * ops.maximum(abs(now.x), ops.minimum(typical, size))
        is_noise = (idle >= _PATIENCE_WHEN_CLOSE) & ops.all(ops.maximum(abs(moved - best), changes) <= noise)
        is_close = least <= max(options.rtol, 32 * eps) * size
        status = first_status(
            (is_noise | ops.all(changes <= eps * eps * typical), SOLVED),
            (idle >= ops.where(is_close, _PATIENCE_WHEN_CLOSE, _PATIENCE), STALLED),
            (~(change < math.inf) | (now.steps + 1 >= plain_steps), STALLED),
        )
        return _Orbit(moved, best, least, idle, now.steps + 1, status)

    def by_newton() -> Outcome:
        end = newton(lambda x: f(x) - x, orbit.best, options._replace(max_steps=options.max_steps - plain_steps))
        return end._replace(steps=end.steps + orbit.steps)

    plain_steps, zero = max(options.max_steps // 2, options.max_steps - _NEWTON_STEPS), scalar(0, x0)
    orbit = repeated(
        step, _Orbit(x0, x0, scalar(math.inf, x0), zero, zero, zero + (RUNNING if plain_steps else STALLED))
    )
    return cond(orbit.status == SOLVED, lambda: Outcome(orbit.x, orbit.steps, orbit.status), by_newton)  # type: ignore[no-any-return]

"""Limited-memory BFGS, with a line search for Wolfe's conditions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import value_and_grad
from nuvec._frontend.transforms.loops import while_loop
from nuvec.optimize.iteration import (
    FLAT,
    NOT_FINITE,
    OUT_OF_STEPS,
    RUNNING,
    SOLVED,
    STALLED,
    UNBOUNDED,
    Function,
    Options,
    Outcome,
    chosen,
    dot,
    epsilon,
    first_status,
    is_finite,
    probe_distance,
    probe_gradient,
    repeated,
    scalar,
    scattered,
    seldom,
    tolerance,
    typical_size,
)

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's constants
_MOST_TRIES, _MOST_ROUNDS = 50, 8
_LARGE_GAIN = 1e-3  # of one step, as a share of the decrease so far
_SUSPECT_GROWTH = 4
_FIRST_STRIDE, _BACK_STRIDE, _STRIDE_GROWTH = 2, 1.5, 3  # the first two in probe distances


class _Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array

    def noise(self) -> Array:
        return 16 * epsilon(self.x) * abs(self.value)


Evaluate: TypeAlias = Callable[[Array], _Point]


class _Search(NamedTuple):
    distance: Array  # to try next
    point: _Point  # the lowest
    low: tuple[Array, Array]  # its distance, and the slope there
    high: tuple[Array, Array]  # likewise, of a point that is too far
    tries: Array
    status: Array


def _line_search(evaluate: Evaluate, start: _Point, direction: Array) -> _Search:
    first = dot(start.gradient, direction)

    def attempt(now: _Search) -> _Search:
        point = evaluate(start.x + now.distance * direction)
        slope, rise = dot(point.gradient, direction), point.value - start.value
        # Where rounding hides the decrease, the slope shows it (Hager and Zhang).
        is_lower = (rise < _DECREASE * now.distance * first) | (rise <= start.noise()) & (slope <= -0.8 * first)
        is_lower &= ops.isfinite(rise + slope) & (point.value <= now.point.value + start.noise())
        low = near, near_slope = chosen(is_lower, (now.distance, slope), now.low)
        high = far, far_slope = chosen(is_lower, now.high, (now.distance, slope))
        between = ops.clip(near_slope / (near_slope - far_slope), 0.1, 0.5)
        between = ops.where(ops.isfinite(far_slope), ops.where(far_slope > 0, between, 0.5), 0.1)
        beyond = ops.where(slope > first, ops.clip(first / (first - slope), 2, 100), 4)
        distance = ops.where(far < math.inf, near + between * (far - near), near * beyond)
        is_found = is_lower & (slope >= _CURVATURE * first)
        status = first_status((is_found, SOLVED), (now.tries == _MOST_TRIES, STALLED))
        return _Search(distance, chosen(is_lower, point, now.point), low, high, now.tries + 1, status)

    zero, status = scalar(0.0, first), ops.where(first < 0, RUNNING, STALLED)
    return repeated(attempt, _Search(zero + 1, start, (zero, first), (zero + math.inf, zero), scalar(0, first), status))


class _Memory(NamedTuple):
    """The inverse Hessian in compact form, so that a product with it is a few matmuls. The rows are a ring."""

    diagonal: Array
    moves: Array
    changes: Array  # of the gradient. Both are scaled so that each pair's product is 1
    inverse: Array  # of the triangle of products of moves with later changes

    def times(self, gradient: Array) -> Array:
        along = self.inverse @ (self.moves @ gradient)
        scaled = self.diagonal * (gradient - along @ self.changes)
        return scaled + (along - self.changes @ scaled) @ self.inverse @ self.moves

    def updated(self, row: Array, move: Array, change: Array) -> _Memory:
        size = ops.sqrt(dot(move, change))
        move, change, is_new = move / size, change / size, ops.arange(len(self.moves), device=row.device) == row
        # Gilbert and Lemaréchal's update of the diagonal learns the scale of each unknown.
        curvatures = dot(change, self.diagonal * change) / self.diagonal
        shares = curvatures * move * move
        diagonal = 1 / (curvatures * ops.maximum(1 - shares / ops.sum(shares), epsilon(move)) + change * change)
        moves, inverse = self.moves.at[row].set(move), ops.where(is_new | is_new[:, None], 0, self.inverse)
        column = is_new - inverse @ (moves @ change)
        return _Memory(diagonal, moves, self.changes.at[row].set(change), ops.where(is_new, column[:, None], inverse))


class _Descent(NamedTuple):
    point: _Point
    memory: _Memory
    after_gain: Array  # where the last step with a large gain ended
    steps: Array
    status: Array


class _Round(NamedTuple):
    best: _Point
    start: Array
    stride: Array  # how many probe distances along a valley `start` is from the best point; 0 after a nudge
    diagonal: Array
    after_gain: Array
    first_value: Array
    rounds: Array
    steps: Array
    status: Array


def _next_stride(stride: Array, is_astray: Array, goes_on: Array) -> Array:
    """A descent that does not come back to the best point shows a valley. Rounding may hide which way that falls."""
    trial = ops.where(stride == 0, _FIRST_STRIDE, ops.where(stride == _FIRST_STRIDE, _BACK_STRIDE, 0))
    return ops.where(goes_on, _STRIDE_GROWTH * stride, ops.where(is_astray, trial, 0)).astype(stride.dtype)


def _has_run_away(end: _Round, drift: Array, descend: Callable[..., _Point], options: Options) -> Array:
    """Whether `drift` led along a valley that falls for ever, until rounding hid the fall.

    Then descents from further out stay there and end no higher, which they do not at a minimum. One from further in
    comes out again or ends higher, which it does not in a level valley.
    """
    best, drift = end.best, seldom(drift, "a minimum's safeguards")
    steps_used = ops.maximum(options.max_steps - 2 * end.steps - 100, 0)  # so each costs about as much as the search

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number = state[0]
        move = ops.where(number == 0, drift, ops.where(number == 1, -drift, 3 * drift))
        found = descend(best.x + move, steps_used)
        unit = move / ops.max(abs(move))
        has_stayed = dot(found.x - best.x, unit) > dot(move, unit) * ops.where(number == 1, 0.5, 0.6)
        # It ends a little above the valley's floor, by rounding of x and by what its slopes still promise.
        above = ops.square(4 * epsilon(move) * found.x) / end.diagonal + 4 * end.diagonal * ops.square(found.gradient)
        is_no_worse = has_stayed & (found.value <= best.value + best.noise() + ops.sum(above))
        return number + 1, is_no_worse ^ (number == 1)

    start = scalar(0, drift), scalar(True, drift)
    all_agree: Array = while_loop(lambda state: state[1] & (state[0] < 3), attempt, start)[1]
    return all_agree


def lbfgs(f: Function, x0: Array, options: Options) -> Outcome:
    """A descent can also end at a saddle, or short of the minimum along an unknown whose scale it has not learnt.

    So each is followed by another from nearby, until one finds nothing better and the gradient is known to vanish.
    In a very narrow valley it seems to vanish all along the floor, where descents then end at different places. The
    next ones start beyond the lower end, for as long as that gains (Gelfand and Tsetlin's ravine method).
    """
    typical, zeros = typical_size(x0), ops.zeros_like(x0)

    def evaluate(x: Array) -> _Point:
        return _Point(x, *value_and_grad(f)(x))

    def descend(start: _Point, diagonal: Array, after_gain: Array, first_value: Array, steps: Array) -> _Descent:
        def iterate(now: _Descent) -> _Descent:
            old, direction = now.point, -now.memory.times(now.point.gradient)
            search = _line_search(evaluate, old, direction)
            new, allowed = search.point, tolerance(old.x, epsilon(x0) * typical, options)
            is_close = ops.all(ops.maximum(abs(new.x - old.x), abs(direction)) <= allowed)
            is_close &= old.value - new.value <= options.rtol * (first_value - new.value) + old.noise()
            is_found = search.status == SOLVED
            status = first_status((is_close | ~is_found, STALLED), (now.steps + 1 >= options.max_steps, OUT_OF_STEPS))
            memory = now.memory.updated(now.steps % options.memory, new.x - old.x, new.gradient - old.gradient)
            has_gained = old.value - new.value > _LARGE_GAIN * (first_value - new.value)
            return _Descent(new, memory, ops.where(has_gained, new.x, now.after_gain), now.steps + is_found, status)

        rows = ops.zeros_like(x0, shape=(options.memory, len(x0)))
        memory = _Memory(diagonal, rows, rows, ops.zeros_like(x0, shape=(options.memory,) * 2))
        return repeated(iterate, _Descent(start, memory, after_gain, steps, scalar(RUNNING, x0)))

    def play(now: _Round) -> _Round:
        start, is_first = evaluate(now.start), now.rounds == 0
        first_value = ops.where(is_first, start.value, now.first_value)
        guess = ops.max(ops.maximum(abs(x0), typical)) / ops.max(abs(start.gradient)) / 10
        end = descend(start, ops.where(is_first, guess, now.diagonal), now.after_gain, first_value, now.steps)
        is_lower = end.point.value < now.best.value - now.best.noise()
        best = chosen(is_first | is_lower, end.point, now.best)
        probes = probe_gradient(lambda x: evaluate(x).gradient, best.x, best.gradient, typical, options)
        (is_stationary, changes, downhill), reach = probes, probe_distance(best.x, typical, options)
        has_moved = is_first | is_lower & ops.any(abs(best.x - now.best.x) > reach)
        size, fall = ops.maximum(abs(best.x), typical), ops.where(is_lower, 1, -1) * (end.point.x - now.best.x)
        is_astray = is_stationary & ~has_moved & ops.any(abs(fall) > tolerance(size, epsilon(x0) * size, options))
        stride = _next_stride(now.stride, is_astray, has_moved & ops.all(now.stride * reach < size))
        status = first_status(
            (is_first & ~(is_finite(start.gradient) & ops.isfinite(start.value)), NOT_FINITE),
            (is_first & (end.steps == 0) & ops.all((changes == 0) & (best.gradient == 0)), FLAT),
            (is_stationary & ~has_moved & (stride == 0) & (now.stride <= _FIRST_STRIDE), SOLVED),
            (end.status == OUT_OF_STEPS, OUT_OF_STEPS),
            ((now.rounds == _MOST_ROUNDS) & (stride == 0), STALLED),
        )
        measured = reach / ops.maximum(changes, epsilon(x0) * abs(best.gradient))
        measured = ops.where(measured < math.inf, measured, ops.min(measured))
        nudge = 100 * options.rtol * size * scattered(x0, now.rounds)
        nudge = ops.where(ops.any(downhill != 0), downhill, nudge)
        restart = best.x + ops.where(stride == 0, nudge, stride * fall / ops.max(abs(fall) / reach))
        rounds = now.rounds + (stride == 0)
        return _Round(best, restart, stride, measured, end.after_gain, first_value, rounds, end.steps, status)

    zero, count = scalar(0.0, x0), scalar(0, x0)
    first = _Round(_Point(x0, zero, zeros), x0, zero, zeros, x0, zero, count, count, scalar(RUNNING, x0))
    end = repeated(play, first)

    def descend_again(x: Array, steps: Array) -> _Point:
        return descend(evaluate(x), end.diagonal, x, end.first_value, steps).point

    # Only unknowns that have grown much, and mostly for little gain, are worth more descents.
    x, drift = end.best.x, end.best.x - end.after_gain
    is_suspect = (abs(x) > _SUSPECT_GROWTH * ops.maximum(abs(x0), 1)) & (abs(drift) > abs(x) / 2)
    is_unbounded = cond(
        (end.status == SOLVED) & ops.any(is_suspect),
        lambda: _has_run_away(end, ops.where(is_suspect, drift, 0), descend_again, options),
        lambda: scalar(False, x0),
    )
    return Outcome(x, end.steps, ops.where(is_unbounded, UNBOUNDED, end.status))

"""Steps from one output time to the next, by Dormand and Prince's Runge-Kutta pair of orders 5 and 4.

A loop over steps holds a loop over stages, so the function is compiled once. Each leaf of each stage is its own array,
which lets a small system live in registers. No derivative is taken of this code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np

from nuvec._core.base.dtypes import DType, bool_, int64
from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._core.control.lists import split
from nuvec._core.primitives.elementwise import check
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.system import Leaves, System
from nuvec._frontend.transforms.loops import partial_scan, while_loop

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
TABLE = np.array(
    [
        [place, in_result, in_error, *[0] * (6 - len(weights)), *weights]
        for (place, weights), in_result, in_error in zip(_STAGES, [*_STAGES[-1][1], 0], _ERROR_WEIGHTS, strict=True)
    ][::-1]
)

_FIRST_STEP = 1e-3  # of the first interval
_LEAST_STEP_ULPS = 16  # below this, rounding can undo the shrinking of a step that was refused
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0
_TOWARDS_A_JUMP = 0.3


class Control(NamedTuple):
    """The settings of the step control, and the number of the output time that errors name."""

    table: Array
    rtol: Array
    atol: Array
    hmax: Array
    resting_size: Array  # the longest step while something rests, which hides what is about to move it
    number: Array


class Progress(NamedTuple):
    """Time counts from the start of the interval, so that a large t costs no precision."""

    y: Leaves
    slope: Leaves  # a step's last stage is the next one's first
    step_size: Array  # to try next; positive, or zero before there is a guess
    elapsed: Array
    steps: Array
    is_running: Array


class Step(NamedTuple):
    """One attempt, as reverse mode needs it. Its size is zero if it was refused."""

    y: Leaves
    elapsed: Array
    size: Array
    after: Array  # `elapsed` at its end
    is_first: Array
    has_jump: Array


class Discontinuities(Protocol):
    def are_within(self, step: Step, y: Leaves, is_good: Array, norm: Callable[[Leaves], Array]) -> Array: ...

    def crossed(self, step: Step, y: Leaves) -> Leaves: ...


def _weighted(weights: Sequence[Any], slopes: Sequence[Leaves]) -> Leaves:
    return [reduce(add, map(ops.multiply, weights, column)) for column in zip(*slopes, strict=True)]


def _moved(y: Leaves, h: Array, slopes: Leaves) -> Leaves:
    return [leaf + h * slope for leaf, slope in zip(y, slopes, strict=True)]


def _chosen(condition: Array, if_true: Leaves, if_false: Leaves) -> Leaves:
    return [ops.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def all_finite(leaves: Leaves) -> Array:
    return reduce(ops.logical_and, (ops.all(ops.isfinite(leaf)) for leaf in leaves))


def largest(leaves: Sequence[Array]) -> Array:
    return reduce(ops.maximum, (ops.max(leaf) if leaf.size else ops.sum(leaf) for leaf in leaves))


def squared_ratio(change: Array, tolerance: Array) -> Array:
    """The tolerance may be zero, since a state may rest at zero with `atol=0`."""
    return ops.square(abs(change) / ops.maximum(tolerance, float(np.finfo(tolerance.dtype).tiny)))


def mean_of(leaves: Leaves) -> Array:
    return reduce(add, map(ops.sum, leaves)) / max(1, sum(x.size for x in leaves))


class Stepper(NamedTuple):
    """Leaves of the state past the first `states` are integrals, which the function gives but does not read."""

    function: Callable[[Leaves, Array], Leaves]  # of the state and the elapsed time
    # From a change and the sizes of the state to squares in units of the tolerance, each of which must stay below 1.
    errors: Callable[[Leaves, Leaves], Leaves]
    states: int
    length: Array
    direction: Array
    control: Control
    max_steps: int
    where: str  # the user's line
    is_derivative: bool
    jumps: Discontinuities | None = None

    def start(self, y: Leaves, step_size: Array) -> Progress:
        step_size, slope = ops.where(step_size > 0, step_size, _FIRST_STEP * self.length), y[: self.states]
        count = ops.zeros_like(self.control.number)
        zeros = list(map(ops.zeros_like, slope))
        return Progress(y, zeros, step_size, ops.zeros_like(self.length), count, ops.ones_like(count, dtype=bool_))

    def run(self, start: Progress) -> Progress:
        return while_loop(lambda now: now.is_running, lambda now: self.attempt(now)[0], start)  # type: ignore[no-any-return]

    def _stages(
        self, y: Leaves, elapsed: Array, size: Array, slope: Leaves, needs_slope: Array
    ) -> tuple[Leaves, list[Leaves], Leaves]:
        """The state after the step, the slope of each stage, and the error."""
        h, (state, integrals) = self.direction * size, split(y, self.states)

        def stage(carry: tuple[Leaves, list[Leaves], Leaves, Leaves], row: Array) -> tuple[Any, None]:
            (place, in_result, in_error, *weights), (_, recent, sums, errors) = row, carry
            point = _moved(state, h, _weighted(weights, recent[1:]))
            slope, integrands = split(self.function(point, elapsed + place * size), self.states)
            sums, errors = _moved(sums, in_result, integrands), _moved(errors, in_error, integrands)
            return (point, [*recent[1:], slope], sums, errors), None

        zeros, count = list(map(ops.zeros_like, integrals)), needs_slope.astype(int64) + (len(_STAGES) - 1)
        first = (state, [slope] * len(_STAGES), zeros, zeros)
        (state, slopes, sums, errors), _ = partial_scan(stage, first, self.control.table, count, reverse=True)
        return state + _moved(integrals, h, sums), slopes, [h * x for x in _weighted(_ERROR_WEIGHTS, slopes) + errors]

    def interpolant(self, step: Step) -> tuple[Leaves, Callable[[Array], Leaves]]:
        """The state after a step, and a function from a fraction of the step to the state there."""
        zeros, h = list(map(ops.zeros_like, step.y)), self.direction * step.size
        y, slopes, _ = self._stages(step.y, step.elapsed, step.size, zeros, ops.ones_like(step.is_first))
        terms, quartics = [], _weighted(_QUARTIC_WEIGHTS, slopes)
        for old, new, first, last, quartic in zip(step.y, y, slopes[0], slopes[-1], quartics, strict=True):
            bend = h * first - (new - old)
            terms.append((old, new - old, bend, new - old - h * last - bend, h * quartic))
        return y, lambda x: [a + x * (b + (1 - x) * (c + x * (d + (1 - x) * e))) for a, b, c, d, e in terms]

    def attempt(self, now: Progress) -> tuple[Progress, Step]:
        length, control, elapsed, is_first = self.length, self.control, now.elapsed, now.steps == 0
        size = ops.minimum(now.step_size, control.hmax)
        # The slope of a derivative jumps at each kink of the function, which no shorter step could resolve.
        least = _LEAST_STEP_ULPS * float(np.finfo(size.dtype).eps) * elapsed
        is_least = size <= least if self.is_derivative else ops.zeros_like(is_first)
        size = ops.where(is_least, least, size)
        if self.jumps is not None:  # an empty step crosses the listed time
            size = ops.where(is_first, 0, size)
        is_last = elapsed + size >= length
        after = ops.where(is_last, length, elapsed + size)
        size = after - elapsed

        keeps_slope = self.jumps is None and self.states == len(now.y)
        y, slopes, error = self._stages(now.y, elapsed, size, now.slope, is_first | (not keeps_slope))
        sizes = [ops.maximum(abs(old), abs(new)) for old, new in zip(now.y, y, strict=True)]
        # A state that overflows has an infinite tolerance, so it needs a test of its own.
        square = ops.where(all_finite(y), largest(self.errors(error, sizes)), math.nan)
        is_nan = ops.isnan(square)
        is_good = (square <= 1) | is_least & ~is_nan
        factor = ops.where(is_nan, _MOST_SHRINKING, ops.clip(_SAFETY * square**-0.1, _MOST_SHRINKING, _MOST_GROWTH))
        changes = self.errors(list(map(ops.subtract, y, now.y)), sizes)
        is_resting = reduce(ops.logical_or, (ops.any(change < 1) for change in changes))
        if self.is_derivative:  # its first guess is the state's, which may be far too long
            is_good &= ~(is_resting & (size > 2 * control.resting_size))

        step = Step(now.y, elapsed, size, after, is_first, ops.zeros_like(is_first))
        if self.jumps is not None:
            has_jump = self.jumps.are_within(step, y, is_good, lambda x: reduce(add, self.errors(x, sizes)))
            is_located = is_least | (size <= control.rtol * length) & (changes[0] < 1)
            factor = ops.where(has_jump & ~is_located, _TOWARDS_A_JUMP, factor)
            is_good &= is_located | ~has_jump
            step = step._replace(has_jump=has_jump & is_good)
            y = self.jumps.crossed(step, y)

        is_done = is_good & is_last
        next_size = size * factor
        next_size = ops.where(is_done | is_good & (size == 0), ops.maximum(now.step_size, next_size), next_size)
        next_size = ops.where(is_resting & (size > 0), ops.minimum(next_size, control.resting_size), next_size)
        y, elapsed = _chosen(is_good, y, now.y), ops.where(is_good, after, elapsed)

        has_nan = is_nan & ~(length + next_size > length) | ~ops.isfinite(length)
        is_stuck = ~is_done & ~has_nan & (elapsed + next_size / _LEAST_STEP_ULPS == elapsed)
        if self.is_derivative:  # which may be NaN like any other, and is never stuck
            has_nan |= is_nan & (is_least | ~all_finite(now.y))
            y, is_stuck = [ops.where(has_nan, math.nan, leaf) for leaf in y], ops.zeros_like(is_stuck)
        is_running = ~(is_done | has_nan | is_stuck)
        is_spent = is_running & (now.steps + 1 >= self.max_steps)
        is_running = self._checked(is_running & ~is_spent, has_nan, is_stuck, is_spent)
        slope = _chosen(is_good, slopes[-1], slopes[0]) if keeps_slope else now.slope
        step = step._replace(size=ops.where(is_good, size, 0))
        return Progress(y, slope, next_size, elapsed, now.steps + 1, is_running), step

    def _checked(self, is_running: Array, has_nan: Array, is_stuck: Array, is_spent: Array) -> Array:
        spent = f"max_steps={self.max_steps} steps"
        fix = "allow more or loosen rtol and atol (a stiff system needs very many)"
        if self.is_derivative:
            problems = [(is_spent, f"the derivative needs more than {spent} on the way to t[{{}}]; {fix}")]
        else:
            look = "look at y0, t and what the function gives there"
            cause = "the solution may blow up there, or the tolerances be too tight for the dtype"
            problems = [
                (has_nan, f"met a NaN or an infinity on the way to t[{{}}]; {look}"),
                (is_stuck, f"the step size fell to nothing on the way to t[{{}}]; {cause}"),
                (is_spent, f"has not reached t[{{}}] after {spent} from the time before it; {fix}"),
            ]
        node = is_running._read()
        for has_failed, problem in problems:
            failure = Failure(InvalidValueError, "odeint", problem, self.where)
            node = check(node, (~has_failed)._read(), self.control.number._read(), failure)
        return wrap(node)


RESTING_STEPS = 100  # the fewest that cover the time, while something rests
_MARGIN = 2  # in units of rounding


class Clock:
    """The function sees only times strictly inside the interval, so that it may jump at either end."""

    def __init__(self, start: Array, end: Array, dtype: DType) -> None:
        span, self._start, end = (end - start).astype(dtype), start.astype(dtype), end.astype(dtype)
        self.length, self.direction, eps = abs(span), ops.sign(span), float(np.finfo(dtype).eps)

        def margin(t: Array) -> Array:
            return ops.minimum(ops.where(t == 0, eps * eps * self.length, _MARGIN * eps * abs(t)), self.length / 2)

        low, high = ops.minimum(self._start, end), ops.maximum(self._start, end)
        self._low, self._high = low + margin(low), high - margin(high)

    def at(self, elapsed: Array) -> Array:
        return ops.minimum(ops.maximum(self._start + self.direction * elapsed, self._low), self._high)


class Inputs(NamedTuple):
    """Derivatives are by the first four."""

    start: Array
    end: Array
    y: Leaves
    parameters: Leaves
    arrival: Array  # the time that the function saw last, in the interval before
    step_size: Array
    duration: Array  # of the whole solution
    units: Leaves  # for each block of the state, the size that its absolute tolerance is relative to
    control: Control

    def flat(self) -> Leaves:
        return [self.start, self.end, *self.y, *self.parameters, *self[4:7], *self.units, *self.control]

    def clock(self) -> Clock:
        return Clock(self.start, self.end, self.step_size.dtype)

    def derivative_control(self) -> Control:
        """Derivatives often rest, so their steps do not shorten towards the last time, as the state's do."""
        return self.control._replace(resting_size=ops.maximum(self.control.resting_size, self.duration / RESTING_STEPS))

    def scale_of(self, parameter: Array) -> Array:
        """The size of change that a derivative by a parameter is judged for: its own, unless that is next to zero."""
        size = abs(parameter).astype(self.step_size.dtype)
        return ops.where((size > 0) & ops.isfinite(size), ops.maximum(size, 1 / ops.maximum(self.duration, 1)), 1)

    def resolution(self, size: Array) -> Array:
        """The least change that counts in a leaf of the user's state."""
        return self.control.atol + float(np.finfo(size.dtype).eps) * size


class Problem(NamedTuple):
    system: System
    max_steps: int
    where: str  # the user's line

    def inputs(self, flat: Sequence[Array]) -> tuple[Inputs, Leaves]:
        """The inputs that a list starts with, and the rest of it."""
        system = self.system
        count = len(system.tape.input_types) - 1 - system.block + sum(map(sum, system.orders))
        parts = split(flat, 2, system.leaves, count, 3, 1 << len(system.orders), len(Control._fields))
        (start, end), y, parameters, (arrival, step_size, duration), units, control, rest = parts
        return Inputs(start, end, y, parameters, arrival, step_size, duration, units, Control(*control)), rest

    def blocks(self, leaves: Leaves) -> list[Leaves]:
        return [leaves[first : first + self.system.block] for first in range(0, len(leaves), self.system.block)]

    def stepper(self, x: Inputs, jumps: Discontinuities | None) -> Stepper:
        clock, rtol = x.clock(), x.control.rtol

        def errors(changes: Leaves, sizes: Leaves) -> Leaves:
            """The state and each of its tangents must meet the tolerances on their own."""
            resolutions = list(map(x.resolution, sizes[: self.system.block]))
            floors = [x.control.atol] * len(resolutions) + [unit * y for unit in x.units[1:] for y in resolutions]
            squares = [
                squared_ratio(change, floor + rtol * size)
                for change, floor, size in zip(changes, floors, sizes, strict=False)
            ]
            return list(map(mean_of, self.blocks(squares)))

        def slopes(y: Leaves, elapsed: Array) -> Leaves:
            own, tangents = split(self.system.slopes(clock.at(elapsed), y, x.parameters), self.system.block)
            return own + self.system.without_poles(tangents, elapsed == 0)

        is_derivative = bool(self.system.orders) or jumps is not None
        control = x.derivative_control() if is_derivative else x.control
        course = clock.length, clock.direction, control, self.max_steps, self.where
        return Stepper(slopes, errors, self.system.leaves, *course, is_derivative, jumps)

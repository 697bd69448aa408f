"""Step control: which steps are accepted, how long the next one is, and which method takes it.

Each method has a loop of its own, so that the explicit one stays a scalar kernel where the stiff one's matrices would
not fit. No derivative is taken of this code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np

from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._core.control.lists import split
from nuvec._core.control.rare import rare
from nuvec._core.primitives.elementwise import check
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.dormand_prince import dormand_prince
from nuvec._frontend.ode.equations import Equations, Norm, Trial, all_finite, chosen, largest, nan_unless, unknowns
from nuvec._frontend.ode.rosenbrock import rosenbrock
from nuvec._frontend.ode.system import Leaves
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.loops import while_loop, while_scan

METHODS = AUTO, EXPLICIT, STIFF = "auto", "dopri5", "rodas5p"
UNDEFINED = -2  # as the number of an event: a condition is NaN

_FIRST_STEP = 1e-3  # of the first interval
_LEAST_STEP_ULPS = 16  # below this, rounding can undo the shrinking of a step that was refused
_LEAST_STEP = _LEAST_STEP_ULPS * float(np.finfo(np.float64).eps)
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0
_TOWARDS_A_JUMP = 0.3
_STABILITY_LIMITED = 1.5  # the step size times the spectral radius. The explicit method is unstable past 3.3
_TEST_EVERY, _STIFF_CREDIT = 4, 4  # steps


class Options(NamedTuple):
    method: str
    max_steps: int
    throw: bool
    where: str  # the user's line

    def checked(self, value: Array, has_failed: Array, culprit: Array, problem: str) -> Array:
        if not self.throw:
            return value
        failure = Failure(InvalidValueError, "odeint", problem, self.where)
        return wrap(check(value._read(), (~has_failed)._read(), culprit._read(), failure))


class Control(NamedTuple):
    """The tolerances have the state's real dtype. Lengths of time are float64, or stiff steps would be lost in them."""

    rtol: Array
    atol: Array
    hmax: Array
    duration: Array  # of the whole solution
    resting_size: Array  # the longest step while something rests, which hides what is about to move it
    number: Array  # of the output time that errors name


class Pace(NamedTuple):
    """What one interval's steps pass on to the next."""

    step_size: Array  # to try next; positive, or zero before there is a guess
    # If positive, how many steps that do not pay the stiff method may still take. Else minus the signs of stiffness.
    stiffness: Array


class Progress(NamedTuple):
    """Time counts from the start of the interval, so that a large t costs no precision."""

    y: Leaves
    sides: Leaves  # see `events`
    pace: Pace
    elapsed: Array
    steps: Array
    stiff_steps: Array
    event: Array  # the number of the one that ended the interval, or -1
    is_running: Array
    slope: Leaves  # within a loop of explicit steps, one's last stage is the next one's first
    has_slope: Array


class Step(NamedTuple):
    """One attempt. It covers the time from `elapsed` to `after`: none if it was refused, and part up to an event."""

    y: Leaves
    new: Leaves
    terms: list[Leaves]
    size: Array
    elapsed: Array
    after: Array
    is_first: Array
    is_stiff: Array
    has_jump: Array


class Discontinuities(Protocol):
    def are_within(self, step: Step, is_good: Array, norm: Norm) -> Array: ...

    def crossed(self, step: Step, y: Leaves) -> Leaves: ...


class Stepper(NamedTuple):
    equations: Equations
    # From a change and the sizes of the state to squares in units of the tolerance, each of which must stay below 1.
    errors: Callable[[Leaves, Leaves], Leaves]
    length: Array
    control: Control
    options: Options
    is_derivative: bool
    interpolates: bool = False  # so steps have terms, which meet the tolerances too
    jumps: Discontinuities | None = None
    # From a step, whether it is accepted, and the sides to the first event in it, the state and the elapsed time there.
    events: Callable[[Step, Array, Array], tuple[Array, Leaves, Array, Array]] | None = None

    def start(self, y: Leaves, sides: Leaves, pace: Pace) -> Progress:
        pace = pace._replace(step_size=ops.where(pace.step_size > 0, pace.step_size, _FIRST_STEP * self.length))
        zero, none, yes, no = (ops.full((), x, device=self.length.device) for x in (0, -1, True, False))
        return Progress(y, sides, pace, ops.zeros_like(self.length), zero, zero, none, yes, [], no)

    def run(self, start: Progress) -> Progress:
        if self.options.method != AUTO:
            return self._phase(self.options.method, start)[0]
        return while_loop(  # type: ignore[no-any-return]
            lambda now: now.is_running, lambda now: self._phase(STIFF, self._phase(EXPLICIT, now)[0])[0], start
        )

    def record(self, start: Progress, rows: int) -> tuple[Progress, Step]:
        """Up to this many steps by one method, stacked. The further rows must not be read."""
        return self._by_method(start, lambda method: self._phase(method, start, rows))

    def advance(self, now: Progress) -> tuple[Progress, Step]:
        def one(method: str) -> tuple[Progress, Step]:
            after, step = self._attempt(method, self._with_slope(method, now))
            return after._replace(slope=[]), step

        return self._by_method(now, one)

    def _by_method(self, now: Progress, steps: Callable[[str], tuple[Progress, Step]]) -> tuple[Progress, Step]:
        if self.options.method != AUTO:
            return steps(self.options.method)
        return cond(now.pace.stiffness > 0, partial(steps, STIFF), partial(steps, EXPLICIT))  # type: ignore[no-any-return]

    def _with_slope(self, method: str, now: Progress) -> Progress:
        state = now.y[: self.equations.states] if method == EXPLICIT else []
        return now._replace(slope=list(map(ops.zeros_like, state)), has_slope=ops.zeros_like(now.has_slope))

    def _phase(self, method: str, start: Progress, rows: int = 0) -> tuple[Progress, Any]:
        """Steps until the end, or until the other method is due."""

        def goes_on(now: Progress) -> Array:
            is_due = (now.pace.stiffness > 0) == (method == STIFF) if self.options.method == AUTO else True
            return now.is_running & is_due

        first, attempt = self._with_slope(method, start), partial(self._attempt, method)
        if rows:
            last, steps = while_scan(goes_on, attempt, first, rows, clears=False)
        else:
            last, steps = while_loop(goes_on, lambda now: attempt(now)[0], first), None
        return last._replace(slope=[], has_slope=start.has_slope), steps

    def _attempt(self, method: str, now: Progress) -> tuple[Progress, Step]:
        length, control, elapsed, is_first = self.length, self.control, now.elapsed, now.steps == 0
        size, dtype, no = ops.minimum(now.pace.step_size, control.hmax), control.rtol.dtype, ops.zeros_like(is_first)
        # The slope of a derivative jumps at each kink of the function, which no shorter step could resolve.
        is_least = size <= _LEAST_STEP * elapsed if self.is_derivative else no
        size = ops.where(is_least, _LEAST_STEP * elapsed, size)
        if self.jumps is not None:  # an empty step crosses the listed time
            size = ops.where(is_first, 0, size)
        is_last = elapsed + size >= length
        after = ops.where(is_last, length, elapsed + size)
        size = after - elapsed

        if method == STIFF:
            if self.options.method == AUTO:
                size = wrap(rare(size._read(), STIFF))
            trial = rosenbrock(self.equations, now.y, elapsed, size.astype(dtype), self.interpolates)
        else:
            trial = dormand_prince(self.equations, now.y, elapsed, size.astype(dtype), now.slope, now.has_slope)
        y, terms = trial.y, trial.terms() if self.interpolates else []
        sizes = [ops.maximum(abs(old), abs(new)) for old, new in zip(now.y, y, strict=True)]

        def norm(change: Leaves) -> Array:
            return reduce(add, self.errors(change, sizes))

        square = largest([x for error in trial.errors for x in self.errors(error, sizes)])
        # A state that overflows has an infinite tolerance, so it needs a test of its own.
        is_nan = ops.isnan(square) | ~all_finite(y)
        changes = self.errors(list(map(ops.subtract, y, now.y)), sizes)
        is_resting = reduce(ops.logical_or, (ops.any(change < 1) for change in changes))
        if self.is_derivative and dtype != size.dtype:  # shorter steps might not move a narrow state past the kink
            is_least |= (size <= _LEAST_STEP_ULPS * float(np.finfo(dtype).eps) * elapsed) & (changes[0] < 1)
        is_good = ((square <= 1) | is_least) & ~is_nan
        factor = ops.where(is_nan, _MOST_SHRINKING, ops.clip(_SAFETY * square**-0.1, _MOST_SHRINKING, _MOST_GROWTH))
        if self.is_derivative:  # its first guess is the state's, which may be far too long
            is_good &= ~(is_resting & (size > 2 * control.resting_size))

        step = Step(now.y, y, terms, size, elapsed, after, is_first, ops.full_like(no, method == STIFF), no)
        if self.jumps is not None:
            has_jump = self.jumps.are_within(step, is_good, norm)
            is_located = is_least | (size <= control.rtol * length) & (changes[0] < 1)
            factor = ops.where(has_jump & ~is_located, _TOWARDS_A_JUMP, factor)
            is_good &= is_located | ~has_jump
            step = step._replace(has_jump=has_jump & is_good)
        event, sides = now.event, now.sides
        if self.events is not None:
            event, at_event, reached, *sides = self.events(step, is_good, *sides)
            y, after, is_last = (
                chosen(event < 0, y, at_event),
                ops.where(event < 0, after, reached),
                is_last | (event >= 0),
            )
            step = step._replace(has_jump=step.has_jump & (event < 0))
        if self.jumps is not None:
            y = self.jumps.crossed(step, y)

        is_done = is_good & is_last
        next_size = size * factor
        next_size = ops.where(is_done | is_good & (size == 0), ops.maximum(now.pace.step_size, next_size), next_size)
        limit = ops.where(is_resting & (size > 0), control.resting_size, math.inf)
        next_size = ops.minimum(next_size, limit)
        y, elapsed = chosen(is_good, y, now.y), ops.where(is_good, after, elapsed)

        is_stuck = ~is_done & (elapsed + next_size / _LEAST_STEP_ULPS == elapsed)
        is_hopeless = is_stuck | is_least | ~(next_size > _LEAST_STEP**2 * length)
        has_nan = is_nan & is_hopeless | ~ops.isfinite(length) | (event == UNDEFINED)
        is_stuck = no if self.is_derivative else is_stuck & ~has_nan
        is_spent = ~(is_done | has_nan | is_stuck) & (now.steps + 1 >= self.options.max_steps)
        has_failed = has_nan | is_stuck | is_spent
        if self.is_derivative or not self.options.throw:  # a derivative may be NaN like any other
            y = nan_unless(~has_failed, y)
        is_running = self._checked(~(is_done | has_failed), has_nan, is_stuck, is_spent)

        keeps_slope = self.jumps is None and self.equations.states == len(y)
        slope = chosen(~is_good, *split(trial.slopes, len(now.slope))) if keeps_slope else now.slope
        room = ops.minimum(ops.minimum(limit, control.hmax), length)
        pace = Pace(next_size, self._stiffness(method, now, trial, norm, room, size))
        counts = now.steps + 1, now.stiff_steps + 1 if method == STIFF else now.stiff_steps
        progress = Progress(y, sides, pace, elapsed, *counts, event, is_running, slope, ops.full_like(no, keeps_slope))
        return progress, step._replace(after=elapsed)

    def _stiffness(self, method: str, now: Progress, trial: Trial, norm: Norm, room: Array, size: Array) -> Array:
        """The next `Pace.stiffness`. The stiff method must take steps that are longer by as much as they cost more."""
        score, count = now.pace.stiffness, unknowns(now.y[self.equations.blocks[0]])
        if self.options.method != AUTO:
            return score
        cost = max(1, min(3 + count // 4 + count**2 // 700, self.options.max_steps // 100))
        if method == STIFF:
            pays = (trial.stiffness(norm) > (2 * cost) ** 2) & all_finite(trial.y)
            return ops.where(pays, _STIFF_CREDIT, score - 1)

        def tested() -> Array:
            is_limited = (trial.stiffness(norm) > _STABILITY_LIMITED**2) & (room > cost * size)
            signs = ops.where(is_limited, 1 - score, ops.maximum(-1 - score, 0))
            # By then a try of the stiff method costs a fraction of what has been spent.
            return ops.where(signs >= _STIFF_CREDIT * cost, _STIFF_CREDIT, -signs)

        return cond(now.steps & (_TEST_EVERY - 1) == _TEST_EVERY - 1, tested, lambda: score)  # type: ignore[no-any-return]

    def _checked(self, is_running: Array, has_nan: Array, is_stuck: Array, is_spent: Array) -> Array:
        spent, fix = f"max_steps={self.options.max_steps} steps", "allow more or loosen rtol and atol"
        if self.options.method == EXPLICIT:
            fix += f', or use method="{STIFF}" if the system is stiff'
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
        for has_failed, problem in problems:
            is_running = self.options.checked(is_running, has_failed, self.control.number, problem)
        return is_running

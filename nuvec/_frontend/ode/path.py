"""The way through all the times, in segments. Each ends at an output time, a jump time or an event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import bool_, float64, int64
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.equations import all_finite, nan_unless
from nuvec._frontend.ode.events import Conditions
from nuvec._frontend.ode.interval import solve_interval
from nuvec._frontend.ode.problem import RESTING_STEPS, Inputs, Problem
from nuvec._frontend.ode.stepper import Control, Pace
from nuvec._frontend.ode.system import Leaves
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.loops import scan, while_scan

_OUTPUT, _LEFT_OUT = -1, -2


class Stop(NamedTuple):
    """A listed time, or all of them stacked."""

    time: Array
    jump: Array | None  # if there are jump times: its place among them, or one of the two marks


class Position(NamedTuple):
    """Between two segments."""

    y: Leaves
    time: Array
    number: Array  # of the next output time
    sides: Leaves
    arrival: Array
    pace: Pace
    steps: Array
    stiff_steps: Array


class Segment(NamedTuple):
    """One, or all stacked."""

    y: Leaves  # at its end, before any update
    end: Array
    event: Array  # from 1; 0 if it reached its stop
    inputs: Inputs | None  # for dense output, without what all segments share


def heading(times: Array) -> Array:
    return ops.where(times[-1] < times[0], -1, 1).astype(times.dtype)


def stops_of(times: Array, jump_times: Array | None) -> tuple[Stop, Array | None]:
    """In order, and the places of the output times among them, which come before any jumps at the same time."""
    if jump_times is None:
        return Stop(times, None), None
    sign = heading(times)
    is_early, is_late = sign * jump_times < sign * times[0], sign * jump_times >= sign * times[-1]
    inside = ops.where(is_early, times[0], ops.where(is_late, times[-1], jump_times))
    jumps = ops.where(is_early | is_late, _LEFT_OUT, ops.arange(len(jump_times), device=times.device))
    merged = ops.concatenate([times, inside])
    order = ops.argsort(stop_gradient(sign * merged), stable=True)
    places = ops.argsort(order)[: len(times)]
    return Stop(merged[order], ops.concatenate([ops.full_like(places, _OUTPUT), jumps])[order]), places


class Path(NamedTuple):
    problem: Problem
    parameters: Leaves
    of_conditions: Leaves
    tolerances: Leaves  # rtol, atol and hmax
    stops: Stop
    jump: Callable[[Leaves, Array, Array], Leaves] | None  # of the state, the time and the jump's number
    updates: Sequence[Callable[[Leaves, Array], Leaves] | None]  # for each event; None ends the solution
    is_dense: bool

    def follow(self, y0: Leaves, max_events: int) -> tuple[Position, Segment, Array | None]:
        """The last position, the segments, and with events the last segment towards each stop.

        The first segment is empty: its one step checks the first slope.
        """
        start, dtype = self.stops.time[0], self.tolerances[0].dtype
        fixed, zero = stop_gradient(self.stops.time), ops.zeros_like(start, dtype=int64)
        segment = partial(self._segment, fixed[-1], (ops.max(fixed) - ops.min(fixed)).astype(float64))
        sides, pace = (
            [ops.sign(gaps) for gaps in self._gaps(start, y0)],
            Pace(ops.zeros_like(start, dtype=float64), zero),
        )
        first = Position(y0, start, zero, sides, fixed[0].astype(dtype), pace, zero, zero)
        if not self.updates:
            return *scan(segment, first, self.stops), None
        count, options, (times, jumps) = len(fixed), self.problem.options, self.stops

        def step(carry: tuple[Position, Array, Array, Array]) -> tuple[Any, tuple[Segment, Array]]:
            position, index, events, _ = carry
            position, done = segment(position, Stop(times[index], None if jumps is None else jumps[index]))
            has_fired = done.event > 0
            is_over = has_fired & (events == max_events)
            if not options.throw:
                done = done._replace(y=nan_unless(~is_over, done.y))
            ends = (done.event == number for number, update in enumerate(self.updates, 1) if update is None)
            goes_on = (has_fired | (index + 1 < count)) & ~reduce(ops.logical_or, ends, is_over)
            fix = "allow more, or end the solution where they pile up, as when a ball comes to rest"
            problem = f"met more than max_events={max_events} events on the way to t[{{}}]; {fix}"
            goes_on = options.checked(goes_on, is_over, position.number, problem)
            return (position, index + ~has_fired, events + has_fired, goes_on), (done, index - count)

        carry = first, zero, zero, ops.ones_like(zero, dtype=bool_)
        (last, *_), (segments, ahead) = while_scan(lambda carry: carry[-1], step, carry, count + max_events)
        # Counted from the end, so that the unused rows, which are zero, come last.
        return last, segments, ops.searchsorted(ahead, ops.arange(-count, 0, device=zero.device), side="right") - 1

    def _gaps(self, t: Array, y: Leaves) -> Leaves:
        tape = self.problem.conditions
        return [] if tape is None else stop_gradient(Conditions(tape, self.of_conditions).read(t, y)[:1])

    def _segment(self, final: Array, duration: Array, now: Position, stop: Stop) -> tuple[Position, Segment]:
        problem, start, unit = self.problem, now.time, ops.ones_like(now.arrival)
        left = stop_gradient(ops.fmax(abs(stop.time - start), abs(final - start))).astype(float64)
        resting_size = left / max(1, min(RESTING_STEPS, problem.options.max_steps // 4))
        rtol, atol, hmax = self.tolerances
        control = Control(rtol, atol, hmax, duration, resting_size, now.number)
        x = Inputs(start, stop.time, now.y, [], [], [], [unit], now.arrival, now.pace, control)
        out = solve_interval(
            problem, x._replace(parameters=self.parameters, of_conditions=self.of_conditions, sides=now.sides)
        )
        y, end = out.y, out.end if self.updates else stop.time
        t = end.astype(x.dtype)
        for event, update in enumerate(self.updates):
            if update is not None:
                y = cond(out.event == event, update, lambda y, _: y, y, t)
        if self.jump is not None and stop.jump is not None:  # which must not hide a failure
            y = cond((stop.jump >= 0) & (out.event < 0) & all_finite(y), self.jump, lambda y, *_: y, y, t, stop.jump)
        triples = zip(self._gaps(end, out.y), self._gaps(end, y), out.sides, strict=True)
        sides = [ops.where(new == old, kept, ops.sign(new)) for old, new, kept in triples]
        counts = now.steps + out.steps, now.stiff_steps + out.stiff_steps
        segment = Segment(out.y, end, out.event + 1, x._replace(end=end) if self.is_dense else None)
        number = now.number + ((out.event < 0) if stop.jump is None else (out.event < 0) & (stop.jump == _OUTPUT))
        return Position(y, end, number, sides, out.arrival, out.pace, *counts), segment

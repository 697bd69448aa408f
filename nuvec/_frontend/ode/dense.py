"""Dense output: the solution at any time, from the interpolants of its steps.

The interpolants give only values. A derivative needs steps of its own, so it is that of solving to those times.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import float64
from nuvec._core.control.lists import split
from nuvec._core.control.modes import with_derivative_of
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.equations import all_finite, interpolated, nan_unless
from nuvec._frontend.ode.interval import solve_interval
from nuvec._frontend.ode.problem import Inputs, Problem
from nuvec._frontend.ode.stepper import Progress
from nuvec._frontend.ode.system import Leaves
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.loops import scan, while_scan
from nuvec._frontend.transforms.solver_tapes import method_tape, nodes_of
from nuvec._frontend.trees.flat import Flat
from nuvec._runtime.evaluate import emit_effect


class Course(NamedTuple):
    segments: Inputs  # stacked, without the parameters
    parameters: Leaves
    used: Array  # how many of the segments were solved
    sign: Array  # that makes the times rise

    def segment(self, index: Array) -> Inputs:
        flat = Flat(self.segments, "odeint")
        return flat.rebuilt(nodes_of([x[index] for x in flat.leaves]))._replace(parameters=self.parameters)  # type: ignore[no-any-return]

    def first_to_reach(self, ends: Array, count: Array, t: Array) -> Array:
        used = ops.where(ops.arange(len(ends), device=ends.device) < count, self.sign * ends, math.inf)
        return ops.minimum(ops.searchsorted(stop_gradient(used), stop_gradient(self.sign * t)), count - 1)


class Dense(NamedTuple):
    course: Course
    table: Leaves  # the number of steps; then for each its start, size and end, its first state and its terms


def tabulated(problem: Problem, course: Course, rows: int) -> tuple[Dense, Array]:
    """It takes the segments' steps again, since only now their ends are known. Also whether the rows sufficed."""
    flat = Flat(stop_gradient(course), "odeint")

    def table(leaves: Leaves) -> Leaves:
        course: Course = flat.rebuilt(nodes_of(leaves))

        def begun(x: Inputs) -> Progress:
            return problem.stepper(x, None, stops=False, interpolates=True).start(x.y, [], x.pace)

        def one_step(carry: tuple[Array, Array, Progress]) -> tuple[Any, Leaves]:
            used, index, before = carry
            clock = (x := course.segment(index)).clock()
            now = cond(before.is_running, lambda: before, lambda: begun(x))
            now, step = problem.stepper(x, None, stops=False, interpolates=True).advance(now)
            start, end = (clock.start + clock.direction * elapsed for elapsed in (step.elapsed, step.after))
            times = [start, clock.direction * step.size, ops.where(now.is_running, end, x.end)]
            y = nan_unless(all_finite(now.y), step.y)
            return (used + 1, index + ~now.is_running, now), [*times, *y, *(x for term in step.terms for x in term)]

        zero = ops.zeros_like(course.used)
        first = zero, zero, begun(course.segment(zero))
        (used, index, _), columns = while_scan(lambda carry: carry[1] < course.used, one_step, first, rows)
        return [index == course.used, used, *columns]

    tape, inputs = method_tape(("dense", rows, problem), problem.functions, table, flat.leaves)
    is_whole, used, *columns = map(wrap, tape.replay(inputs, emit_effect))
    too_many = f"dense output needs more than {rows} steps; pass a larger number as dense="
    return Dense(course, [problem.options.checked(used, ~is_whole, used, too_many), *columns]), is_whole


def _solved_to(problem: Problem, course: Course, t: Array) -> Leaves:
    """In order, each time from the one before it, or from the start of its segment."""
    order = ops.argsort(stop_gradient(course.sign * t))
    places = course.first_to_reach(course.segments.end, course.used, t[order])

    def solve(carry: tuple[Array, Inputs], row: tuple[Array, Array]) -> tuple[Any, Leaves]:
        (last, before), (place, end) = carry, row
        x = cond(place == last, lambda: before, lambda: course.segment(place)._replace(parameters=[]))
        out = solve_interval(problem, x._replace(end=end, parameters=course.parameters))
        return (place, x._replace(start=end, y=out.y, arrival=out.arrival, pace=out.pace)), out.y

    zero = ops.zeros_like(course.used)
    _, y = scan(solve, (zero, course.segment(zero)._replace(parameters=[])), (places, t[order]))
    return [leaf[ops.argsort(order)] for leaf in y]


def state_at(problem: Problem, dense: Dense, t: Array) -> Leaves:
    """At a vector of times. It is NaN outside of those that were solved for."""
    course, (used, starts, sizes, ends, *columns) = dense
    first, block, fixed = course.segments.start[0], problem.system.block, stop_gradient(t).astype(float64)
    is_inside = (course.sign * t >= course.sign * first) & (course.sign * fixed <= course.sign * ends[used - 1])
    rows = course.first_to_reach(ends, used, fixed)
    fractions = ops.where(sizes[rows] == 0, 0, (fixed - starts[rows]) / sizes[rows]).astype(course.segments.dtype)
    y, *terms = split([column[rows] for column in columns], *[block] * 4)
    y = interpolated(y, terms, fractions)
    if t.size and any(node.scopes for node in nodes_of([t, *Flat(course, "odeint").leaves])):
        solved = _solved_to(problem, course, ops.where(is_inside, t, first))
        y = list(map(wrap, map(with_derivative_of, nodes_of(y), nodes_of(solved))))
    return nan_unless(is_inside, y)

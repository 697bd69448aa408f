"""Reverse mode for one interval: it takes the forward steps again, and solves the adjoint equations back along them.

The steps are stored in runs of a fixed greatest length, of which only the rows that are used take memory. If there are
several runs, each is reached again from a checkpoint. Run n starts from the checkpoint whose number is the count of
ones in n, so those at n's binary prefixes remain, and 2**k runs cost k / 2 further passes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import float64, int64
from nuvec._core.control.lists import pick, split
from nuvec._core.graph.primitive import Flags
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.equations import Equations, all_finite, chosen, interpolated, largest, nan_unless
from nuvec._frontend.ode.jumps import jumps_of
from nuvec._frontend.ode.problem import Inputs, Problem, mean_of, squared_ratio
from nuvec._frontend.ode.stepper import Pace, Progress, Step, Stepper
from nuvec._frontend.ode.system import Leaves, pulled
from nuvec._frontend.transforms.loops import partial_scan, while_loop

_FEW = 16  # a parameter of up to this many elements meets the tolerances in each, a larger one as a whole
_CHECKPOINTS = 8  # the last is never read


def affordable_steps(y: Leaves) -> int:
    """How many to store at once, with their interpolants."""
    return max(16, min(4096, (1 << 24) // max(1, sum(leaf.nbytes for leaf in y))))


class _Tolerances:
    """An error counts by what it does to the loss, beside what the state's own tolerance does to it."""

    def __init__(self, problem: Problem, x: Inputs, y: Leaves, cotangents: Leaves, parameters: Leaves) -> None:
        self._blocks, self._rtol = problem.system.blocks, x.control.rtol
        resolutions = [x.resolution(abs(leaf)) for leaf in y[: problem.system.block]] * len(x.units)
        units = [unit for unit in x.units for _ in range(problem.system.block)]
        loss = largest([abs(c) * unit * least for c, unit, least in zip(cotangents, units, resolutions, strict=True)])
        self._of_state = [loss / ops.maximum(abs(leaf), unit) for leaf, unit in zip(y, units, strict=True)]
        self._of_parameters = [(loss, x.scale_of(p), float(ops.finfo(p.dtype).eps)) for p in parameters]

    def errors(self, changes: Leaves, sizes: Leaves) -> Leaves:
        count = len(self._of_state)
        of_state = zip(changes, self._of_state, sizes, strict=False)
        squares = [squared_ratio(change, floor + self._rtol * size) for change, floor, size in of_state]
        errors = [mean_of(squares[block]) for block in self._blocks]
        for change, size, (loss, scale, eps) in zip(changes[count:], sizes[count:], self._of_parameters, strict=False):
            rtol = ops.maximum(self._rtol, eps)  # each stage rounds the gradient to the parameter's dtype
            if change.size <= _FEW:
                errors.append(squared_ratio(change, loss / scale + rtol * size))
            else:
                whole = mean_of([size * scale])
                errors.append(mean_of([squared_ratio(change * scale, loss + rtol * whole)]))
        return errors


def inner_product(slopes: Leaves, cotangents: Leaves) -> Array:
    return reduce(add, (ops.real(ops.sum(ops.conj(a) * b)) for a, b in zip(slopes, cotangents, strict=True)))


def _in_reverse(
    forward: Stepper, start: Progress, step_back: Callable[..., Any], first: Leaves, is_needed: Array
) -> Leaves:
    """Scans `step_back` over all steps from `start`, the last one first. It carries a pace beside the totals."""

    def packed(run: Array, now: Progress) -> Leaves:
        """The scalars share an array, since each array takes kernels of its own."""
        return [ops.stack([x.astype(float64) for x in (run, now.steps, now.elapsed, *now.pace)]), *now.sides, *now.y]

    def one_run(carry: tuple[Array, Leaves, Leaves, Any]) -> tuple[Array, Leaves, Leaves, Any]:
        due, state, saved, totals = carry
        ((run, steps, elapsed, step_size, stiffness),), sides, y = split(state, 1, len(start.sides))
        run, steps, pace = run.astype(int64), steps.astype(int64), Pace(step_size, stiffness.astype(int64))
        ones = ops.sum(run >> ops.arange(16, device=run.device) & 1)
        saved = [x.at[ops.minimum(ones, _CHECKPOINTS - 1)].set(row) for x, row in zip(saved, state, strict=True)]
        now = start._replace(y=y, sides=sides, pace=pace, elapsed=elapsed, steps=steps)
        last, history = forward.record(now, affordable_steps(y))
        is_due, (adjoint, pace) = ~last.is_running | (run == due), totals
        totals = nan_unless(all_finite(last.y), adjoint), pace
        totals, _ = partial_scan(step_back, totals, history, ops.where(is_due, last.steps - steps, 0), reverse=True)
        restart = [x[ops.clip(ones - 1, 0, _CHECKPOINTS - 2)] for x in saved]
        return ops.where(is_due, run - 1, due), chosen(is_due, restart, packed(run + 1, last)), saved, totals

    state = packed(start.steps, start)
    saved = [ops.zeros((_CHECKPOINTS, *x.shape), x.dtype, device=x.device) for x in state]
    due = ops.where(is_needed, sys.maxsize, start.steps - 1)
    carry = due, state, saved, (first, Pace(*map(ops.zeros_like, start.pace)))
    return while_loop(lambda carry: carry[0] >= 0, one_run, carry)[-1][0]  # type: ignore[no-any-return]


def pull_back(problem: Problem, x: Inputs, y: Leaves, arrival: Array, cotangents: Leaves, wanted: Flags) -> Leaves:
    """The cotangents of the two times, the first state and the wanted parameters. The solution ended at `y`."""
    system, clock, parameters = problem.system, x.clock(), pick(x.parameters, wanted)
    jumps, tolerances = jumps_of(system.with_tangents(wanted), x), _Tolerances(problem, x, y, cotangents, parameters)
    forward = problem.stepper(x, jumps and jumps._replace(system=system), stops=bool(jumps), interpolates=True)

    def step_back(carry: tuple[Leaves, Pace], step: Step) -> tuple[tuple[Leaves, Pace], None]:
        (totals, pace), length = carry, step.after - step.elapsed

        def slopes(t: Array, elapsed: Array, adjoint: Leaves) -> Leaves:
            fraction = ops.maximum((length - elapsed) / step.size, 0).astype(x.dtype)
            inputs = [t, *interpolated(step.y, step.terms, fraction), *x.parameters]
            found = pulled(system.of_inputs, inputs, [False, *[True] * len(y), *wanted], adjoint)
            found = system.without_poles(found, (fraction == 0) & (step.elapsed == 0))
            return [slope.astype(total.dtype) for slope, total in zip(found, totals, strict=True)]

        def time_at(elapsed: Array) -> Array:
            return clock.at(step.after - elapsed)

        if jumps is not None:
            totals = jumps.pulled_back(step, totals)
        equations = Equations(slopes, time_at, -clock.direction, clock.direction, system.blocks[::-1], system.is_opaque)
        backward = Stepper(equations, tolerances.errors, length, x.derivative_control(), problem.options, True)
        # Where the solution is stiff, so is the adjoint.
        stiffness = ops.where(step.is_stiff, ops.maximum(pace.stiffness, 1), pace.stiffness)
        first = backward.start(totals, [], Pace(ops.where(pace.step_size > 0, pace.step_size, length), stiffness))
        last = backward.run(first._replace(is_running=length > 0))
        return (last.y, last.pace), None

    wide = [ops.zeros_like(p, dtype=np.result_type(x.dtype, 1j if p.dtype.kind == "c" else 1)) for p in parameters]
    start, is_needed = forward.start(x.y, x.sides, x.pace), largest(list(map(abs, cotangents))) != 0
    totals = _in_reverse(forward, start, step_back, [*cotangents, *wide], is_needed)
    of_state, gradients = split(totals, len(y))
    of_start = -inner_product(system.slopes(x.arrival, x.y, x.parameters), of_state)
    of_end = inner_product(system.slopes(arrival, y, x.parameters), cotangents)
    found = [of_start, of_end, *of_state, *gradients]
    return [total.astype(like.dtype) for total, like in zip(found, [x.start, x.end, *y, *parameters], strict=True)]

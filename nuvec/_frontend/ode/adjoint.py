"""Reverse mode over one interval: the adjoint equations, backwards along the interpolant of each forward step.

They take shorter steps than the state did wherever the cotangents or the gradients need that.
"""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from nuvec._core.control.lists import pick, split
from nuvec._core.graph.primitive import Flags
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.jumps import jumps_of
from nuvec._frontend.ode.problem import Inputs, Problem
from nuvec._frontend.ode.stepper import Step, Stepper, largest, mean_of, squared_ratio
from nuvec._frontend.ode.system import Leaves, pulled
from nuvec._frontend.transforms.loops import partial_scan

_FEW = 16  # a parameter of up to this many elements meets the tolerances in each, a larger one as a whole


class _Tolerances:
    """An error counts by what it does to the loss, beside what the state's own tolerance does to it."""

    def __init__(self, problem: Problem, x: Inputs, y: Leaves, cotangents: Leaves, parameters: Leaves) -> None:
        self._problem, self._rtol = problem, x.control.rtol
        resolutions = [x.resolution(abs(leaf)) for leaf in y[: problem.system.block]] * len(x.units)
        units = [unit for unit in x.units for _ in range(problem.system.block)]
        loss = largest([abs(c) * unit * least for c, unit, least in zip(cotangents, units, resolutions, strict=True)])
        self._of_state = [loss / ops.maximum(abs(leaf), unit) for leaf, unit in zip(y, units, strict=True)]
        self._of_parameters = [(loss, x.scale_of(p), float(ops.finfo(p.dtype).eps)) for p in parameters]

    def errors(self, changes: Leaves, sizes: Leaves) -> Leaves:
        count = len(self._of_state)
        of_state = zip(changes, self._of_state, sizes, strict=False)
        squares = [squared_ratio(change, floor + self._rtol * size) for change, floor, size in of_state]
        errors = list(map(mean_of, self._problem.blocks(squares)))
        for change, size, (loss, scale, eps) in zip(changes[count:], sizes[count:], self._of_parameters, strict=True):
            rtol = ops.maximum(self._rtol, eps)  # each stage rounds the gradient to the parameter's dtype
            if change.size <= _FEW:
                errors.append(squared_ratio(change, loss / scale + rtol * size))
            else:
                whole = mean_of([size * scale])
                errors.append(mean_of([squared_ratio(change * scale, loss + rtol * whole)]))
        return errors


def _inner_product(slopes: Leaves, cotangents: Leaves) -> Array:
    return reduce(add, (ops.real(ops.sum(ops.conj(a) * b)) for a, b in zip(slopes, cotangents, strict=True)))


def pull_back(problem: Problem, x: Inputs, y: Leaves, steps: Array, cotangents: Leaves, wanted: Flags) -> Leaves:
    """The cotangents of the two times, the first state and the wanted parameters. The solution ended at `y`."""
    system, clock, parameters = problem.system, x.clock(), pick(x.parameters, wanted)
    jumps = jumps_of(system.with_tangents(wanted), x)
    forward = problem.stepper(x, None if jumps is None else jumps._replace(system=system))
    start = forward.start(x.y, x.step_size)
    if jumps is not None:  # finding them takes other steps than the solution took
        steps = forward.run(start).steps
    steps = ops.where(largest([abs(c) for c in cotangents]) == 0, 0, steps)
    _, history = partial_scan(lambda now, _: forward.attempt(now), start, None, steps, length=problem.max_steps)
    tolerances = _Tolerances(problem, x, y, cotangents, parameters)

    def step_back(carry: tuple[Leaves, Array], step: Step) -> tuple[tuple[Leaves, Array], None]:
        (totals, step_size), (y_after, state_at) = carry, forward.interpolant(step)

        def slopes(adjoint: Leaves, elapsed: Array) -> Leaves:
            fraction = ops.maximum(1 - elapsed / step.size, 0)
            inputs = [clock.at(step.after - elapsed), *state_at(fraction), *x.parameters]
            found = pulled(system.of_inputs, inputs, [False, *[True] * len(y), *wanted], adjoint)
            found = system.without_poles(found, (fraction == 0) & (step.elapsed == 0))
            return [slope.astype(total.dtype) for slope, total in zip(found, totals, strict=True)]

        if jumps is not None:
            totals = jumps.pulled_back(step, y_after, totals)
        course = step.size, clock.direction, x.derivative_control(), problem.max_steps, problem.where
        backward = Stepper(slopes, tolerances.errors, len(y), *course, is_derivative=True)
        first = backward.start(totals, ops.where(step_size > 0, step_size, step.size))
        last = backward.run(first._replace(is_running=step.size > 0))
        return (last.y, last.step_size), None

    wide = [
        ops.zeros_like(p, dtype=np.result_type(x.step_size.dtype, 1j if p.dtype.kind == "c" else 1)) for p in parameters
    ]
    first = [*cotangents, *wide], ops.zeros_like(x.step_size)
    (totals, _), _ = partial_scan(step_back, first, history, steps, reverse=True)
    of_state, gradients = split(totals, len(y))
    of_start = -_inner_product(system.slopes(x.arrival, x.y, x.parameters), of_state)
    of_end = _inner_product(system.slopes(clock.at(clock.length), y, x.parameters), cotangents)
    found = [of_start, of_end, *of_state, *gradients]
    return [total.astype(like.dtype) for total, like in zip(found, [x.start, x.end, *y, *parameters], strict=True)]

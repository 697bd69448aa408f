"""The problem of one interval: what is fixed in it, its inputs, and the stepper that solves it forwards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from nuvec._core.base.dtypes import DType, float64
from nuvec._core.control.lists import split
from nuvec._core.graph.tape import Tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.equations import Equations
from nuvec._frontend.ode.events import Conditions
from nuvec._frontend.ode.stepper import Control, Discontinuities, Options, Pace, Stepper
from nuvec._frontend.ode.system import Leaves, System

RESTING_STEPS = 100  # the fewest that cover the time, while something rests
_MARGIN = 2  # in units of rounding


def squared_ratio(change: Array, tolerance: Array) -> Array:
    """The tolerance may be zero, since a state may rest at zero with `atol=0`."""
    return ops.square(abs(change) / ops.maximum(tolerance, float(np.finfo(tolerance.dtype).tiny)))


def mean_of(leaves: Leaves) -> Array:
    return reduce(add, map(ops.sum, leaves)) / max(1, sum(x.size for x in leaves))


class Clock:
    """The function sees only times strictly inside the interval, so that it may jump at either end."""

    def __init__(self, start: Array, end: Array, dtype: DType) -> None:
        self.start, span = start.astype(float64), end.astype(float64) - start.astype(float64)
        self.length, self.direction, eps = abs(span), ops.sign(span).astype(dtype), float(np.finfo(dtype).eps)

        def margin(t: Array) -> Array:
            length = self.length.astype(dtype)
            return ops.minimum(ops.where(t == 0, eps * eps * length, _MARGIN * eps * abs(t)), length / 2)

        low, high = ops.minimum(start, end).astype(dtype), ops.maximum(start, end).astype(dtype)
        self._low, self._high = low + margin(low), high - margin(high)

    def at(self, elapsed: Array) -> Array:
        t = (self.start + self.direction * elapsed).astype(self._low.dtype)
        return ops.minimum(ops.maximum(t, self._low), self._high)


class Inputs(NamedTuple):
    """Derivatives are by the first five."""

    start: Array
    end: Array
    y: Leaves
    parameters: Leaves
    of_conditions: Leaves  # their parameters
    sides: Leaves  # one array, if there are events
    units: Leaves  # for each block of the state, the size that its absolute tolerance is relative to
    arrival: Array  # the time that the function saw last, in the interval before
    pace: Pace
    control: Control

    def flat(self) -> Leaves:
        return [x for field in self for x in ([field] if isinstance(field, Array) else field)]

    @property
    def dtype(self) -> DType:
        return self.arrival.dtype

    def clock(self) -> Clock:
        return Clock(self.start, self.end, self.dtype)

    def derivative_control(self) -> Control:
        """Derivatives often rest, so their steps do not shorten towards the last time, as the state's do."""
        control = self.control
        return control._replace(resting_size=ops.maximum(control.resting_size, control.duration / RESTING_STEPS))

    def scale_of(self, parameter: Array) -> Array:
        """The size of change that a derivative by a parameter is judged for: its own, unless that is next to zero."""
        size, least = abs(parameter).astype(self.dtype), 1 / ops.maximum(self.control.duration, 1).astype(self.dtype)
        return ops.where((size > 0) & ops.isfinite(size), ops.maximum(size, least), 1)

    def resolution(self, size: Array) -> Array:
        """The least change that counts in a leaf of the user's state."""
        return self.control.atol + float(np.finfo(size.dtype).eps) * size


class Problem(NamedTuple):
    system: System
    conditions: Tape | None  # of the events that may end the interval early
    options: Options

    @property
    def functions(self) -> list[Tape]:
        return [self.system.tape] if self.conditions is None else [self.system.tape, self.conditions]

    def inputs(self, flat: Sequence[Array]) -> tuple[Inputs, Leaves]:
        """The inputs that a list starts with, and the rest of it."""
        system, tape = self.system, self.conditions
        count = len(system.tape.input_types) - 1 - system.block + sum(map(sum, system.orders))
        of_events = (0, 0) if tape is None else (len(tape.input_types) - 1 - system.block, 1)
        counts = system.leaves, count, *of_events, 1 << len(system.orders), 1, len(Pace._fields), len(Control._fields)
        (start, end), y, parameters, of_conditions, sides, units, (arrival,), pace, control, rest = split(
            flat, 2, *counts
        )
        return Inputs(
            start, end, y, parameters, of_conditions, sides, units, arrival, Pace(*pace), Control(*control)
        ), rest

    def stepper(self, x: Inputs, jumps: Discontinuities | None, *, stops: bool, interpolates: bool) -> Stepper:
        """If it `stops`, it does so at the first event."""
        system, clock, rtol = self.system, x.clock(), x.control.rtol

        def errors(changes: Leaves, sizes: Leaves) -> Leaves:
            """The state and each of its tangents must meet the tolerances on their own."""
            resolutions = list(map(x.resolution, sizes[: system.block]))
            floors = [x.control.atol] * len(resolutions) + [unit * y for unit in x.units[1:] for y in resolutions]
            squares = [
                squared_ratio(change, floor + rtol * size)
                for change, floor, size in zip(changes, floors, sizes, strict=False)
            ]
            return [mean_of(squares[block]) for block in system.blocks if squares[block]]

        def slopes(t: Array, elapsed: Array, y: Leaves) -> Leaves:
            own, tangents = split(system.slopes(t, y, x.parameters), system.block)
            return own + system.without_poles(tangents, elapsed == 0)

        equations = Equations(slopes, clock.at, clock.direction, clock.direction, system.blocks, system.is_opaque)
        is_derivative, events = bool(system.orders) or jumps is not None, None
        if stops and self.conditions is not None:
            events = partial(Conditions(self.conditions, x.of_conditions).first_event, clock.start, clock.direction)
        control, interpolates = x.derivative_control() if is_derivative else x.control, interpolates or bool(events)
        return Stepper(
            equations, errors, clock.length, control, self.options, is_derivative, interpolates, jumps, events
        )

"""The way from one output time to the next: what is solved there, and to which tolerances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nuvec._core.base.dtypes import DType
from nuvec._core.control.lists import split
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.stepper import Control, Discontinuities, Stepper, mean_of, squared_ratio
from nuvec._frontend.ode.system import Leaves, System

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

"""Finds where the conditions of events cross zero.

A condition's gap is its value. Its side is the sign that the gap counts as having, which near zero is no matter of
rounding: an event stops just before the crossing, and halves its side. That marks it as undecided, like a side of zero,
until the next step shows whether the update has turned the solution round.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nuvec._core.graph.tape import Tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.equations import interpolated
from nuvec._frontend.ode.stepper import UNDEFINED, Step
from nuvec._frontend.ode.system import Derivatives, Leaves, pushed
from nuvec._frontend.transforms.loops import while_loop
from nuvec._frontend.transforms.solver_tapes import nodes_of

_FINEST = 2.0**-12  # the part of a step down to which a gap is searched for two crossings that cancel


class _Search(NamedTuple):
    """No event lies before the fraction `x` of the step. The first try has a width of zero, and reads the gaps."""

    x: Array
    width: Array
    gaps: Array
    rates: Array
    sides: Array
    event: Array
    is_running: Array


class Conditions(NamedTuple):
    tape: Tape  # from the time, the user's state and the parameters to the gaps, and the directions that count
    parameters: Leaves

    def read(self, t: Array, y: Leaves) -> Leaves:
        return list(
            map(wrap, self.tape.replay(nodes_of([t.astype(self.tape.input_types[0].dtype), *y, *self.parameters])))
        )

    def first_event(
        self, start: Array, direction: Array, step: Step, is_good: Array, sides: Array
    ) -> tuple[Array, Leaves, Array, Array]:
        """In a step of the interval from `start`: its number or -1, the state and the elapsed time, and the sides."""
        eps, count = float(np.finfo(sides.dtype).eps), len(self.tape.input_types) - 1 - len(self.parameters)

        def read(x: Leaves) -> Leaves:
            t = start + direction * (step.elapsed + x[0] * step.size)
            return self.read(t, interpolated(step.y, step.terms, x[0])[:count])

        def search(now: _Search) -> _Search:
            x, is_first = ops.minimum(now.x + now.width, 1), now.width == 0
            (gaps, directions), (rates, _) = pushed(read, [x], [ops.ones_like(x)])
            is_undecided = is_first & (abs(now.sides) < 1) & (abs(rates) > 0)
            sides, change, width = ops.sign(ops.where(is_undecided, rates, now.sides)), gaps - now.gaps, x - now.x
            crosses = ~is_first & (sides * gaps <= 0) & (sides * change < 0)
            fires = crosses & (sides * directions <= 0)
            bend = abs(width * now.rates - change) + abs(width * rates - change)
            is_unresolved = ~is_first & (width > _FINEST) & ops.any(bend > abs(gaps) + abs(now.gaps))
            is_blocked = ops.any(fires | ops.isnan(gaps))
            is_clear, is_found = ~(is_blocked | is_unresolved), is_blocked & (width <= eps)
            # Events at one time come one by one, so that each has its own derivative.
            event = ops.min(ops.where(fires & is_found, numbers, len(numbers)))
            sides = ops.where(is_clear & (crosses | (sides == 0)), ops.sign(gaps), sides)
            sides = ops.where((numbers == event) & (sides * now.rates < 0), sides / 2, sides)
            width = ops.where(is_first, 1, ops.where(is_clear, 2 * width, width / 2))
            x, gaps, rates = (ops.where(is_clear, *pair) for pair in ((x, now.x), (gaps, now.gaps), (rates, now.rates)))
            return _Search(x, width, gaps, rates, sides, ops.where(is_found, event, -1), ~is_found & (x < 1))

        numbers, zero = ops.arange(len(sides), device=sides.device), ops.zeros_like(step.size, dtype=sides.dtype)
        first = _Search(zero, zero, sides, sides, sides, numbers[0] - 1, is_good & (step.size > 0))
        last = while_loop(lambda now: now.is_running, search, first)
        return (
            ops.where(last.event < len(numbers), last.event, UNDEFINED),
            interpolated(step.y, step.terms, last.x),
            step.elapsed + last.x * step.size,
            last.sides,
        )

    def delay(self, event: Array, t: Array, y: Leaves, slopes: Leaves, dots: Derivatives) -> Array:
        """How much later the event comes, by tangents of the state at its time and of the parameters."""

        def gap(inputs: Leaves) -> Leaves:
            gaps, _ = Conditions(self.tape, inputs[1 + len(y) :]).read(inputs[0], inputs[1 : 1 + len(y)])
            return [ops.sum(ops.where(ops.arange(len(gaps), device=t.device) == event, gaps, 0))]

        inputs = [t, *y, *self.parameters]
        _, (speed,) = pushed(gap, inputs, [ops.ones_like(t), *slopes, *(None for _ in self.parameters)])
        _, (shift,) = pushed(gap, inputs, [None, *dots])
        return -shift / ops.where(event < 0, 1, speed)

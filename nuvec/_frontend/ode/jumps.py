"""Finds where the function jumps, and carries derivatives across.

A switch is one element of an op that may jump: a comparison, a sign, a rounding. Its side is the outcome, and its gap
is a smooth quantity that has a fixed value where the side changes.

If an input moves the moment of a jump by `delay`, the state's tangent gains `(slope before - slope after) * delay`,
which no derivative of the function shows. The stepper closes in on such a jump, and this is added after that step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from typing import NamedTuple, TypeAlias

from nuvec._core.base.dtypes import bool_, float64, is_inexact
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import CHECKPOINT
from nuvec._core.control.custom import CUSTOM
from nuvec._core.control.lists import pick, split, spread
from nuvec._core.control.loop import LOOP, build_loop
from nuvec._core.graph.node import Type, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import BITCAST
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sorting import ARGSORT, BISECT
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import STOP_GRADIENT
from nuvec._core.walks.activity import active_variables
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.equations import Norm
from nuvec._frontend.ode.problem import Inputs
from nuvec._frontend.ode.stepper import Step
from nuvec._frontend.ode.system import Derivatives, Leaves, System, pulled, pushed, traced
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.loops import while_loop
from nuvec._frontend.transforms.solver_tapes import nodes_of

FIXED, MOVING, TANGENT = range(3)  # how a variable depends on what is differentiated
Roles: TypeAlias = Sequence[int]


class Reading(NamedTuple):
    """One array of switches in one run of the function."""

    side: Array  # that the function went on with
    free: Array  # that the op's operands give
    gap: Array


class Hold(NamedTuple):
    side: Array
    is_held: Array


def _roles(tape: Tape, of_inputs: Roles) -> list[int]:
    """Those of all variables. What is computed from a tangent is one, and has no switch, since it is linear."""
    moving, linear = (active_variables(tape, [role >= least for role in of_inputs]) for least in (MOVING, TANGENT))
    return [a + b for a, b in zip(moving, linear, strict=True)]


def _is_inlined(equation: Equation) -> bool:
    """Whether the op's derivatives are those of its tape."""
    if equation.prim is CUSTOM:
        return not (equation.params[1].jvp or equation.params[1].vjp)
    return equation.prim is CHECKPOINT


def _inner_tapes(equation: Equation, roles: Roles) -> list[tuple[Tape, Roles]]:
    if equation.prim is BRANCH:
        return [(tape, roles[1:]) for tape in equation.params]
    if _is_inlined(equation):
        return [(equation.params[0], roles)]
    if equation.prim is not LOOP or (loop := equation.params[0]).is_while:
        return []
    consts, carry, xs = loop.parts(roles[1:])
    for _ in range(TANGENT * len(carry)):  # enough for the carry to pass on all that it can
        inner = _roles(loop.body, [*consts, *carry, *xs])
        carry = [max(role, inner[variable]) for role, variable in zip(carry, loop.body.outputs, strict=False)]
    return [(loop.body, [*consts, *carry, *xs])]


def _types_in(equation: Equation, roles: Roles) -> list[Type]:
    prim = equation.prim
    if prim.multi:
        types = [array_type for inner in _inner_tapes(equation, roles) for array_type in _switch_types(*inner)]
        if prim is not LOOP:
            return types
        return [array_type.stacked(equation.params[0].length) for array_type in types if equation.params[0].length]
    (result,) = equation.types
    if max(roles, default=FIXED) != MOVING or prim is STOP_GRADIENT or not result.size:
        return []
    if prim is BITCAST:  # of which only the sign jumps
        return [result.with_dtype(bool_)] * (result.dtype.kind == "i")
    if prim.name in ("copysign", "atan2"):
        return [result.with_dtype(bool_)]
    return [result] * (prim.name in ("remainder", "fmod") or prim.jvp is None or not is_inexact(result.dtype))


def _with_roles(tape: Tape, of_inputs: Roles) -> Iterator[tuple[Equation, Roles]]:
    roles = _roles(tape, of_inputs)
    return ((equation, [roles[variable] for variable in equation.inputs]) for equation in tape.equations)


def _switch_types(tape: Tape, roles: Roles) -> list[Type]:
    """Those of the sides of the switches that the moving inputs reach."""
    return [array_type for pair in _with_roles(tape, roles) for array_type in _types_in(*pair)]


def _run_holding(tape: Tape, roles: Roles, inputs: Leaves, holds: Sequence[Hold]) -> tuple[Leaves, list[Reading]]:
    values, readings = list(inputs), list[Reading]()
    for equation, of_operands in _with_roles(tape, roles):
        operands = [values[variable] for variable in equation.inputs]
        own = holds[len(readings) :][: len(_types_in(equation, of_operands))]
        if own and equation.prim.multi:
            results, found = _run_inner(equation, of_operands, operands, own)
        else:
            results, found = list(map(wrap, outputs(equation.bind(nodes_of(operands))))), []
            if own:
                result, reading = _run_switch(equation, operands, results[0], own[0])
                results, found = [result], [reading]
        values += results
        readings += found
    return [values[variable] for variable in tape.outputs], readings


def _run_switch(equation: Equation, operands: Leaves, result: Array, hold: Hold) -> tuple[Array, Reading]:
    """Some ops have a slope as well as jumps. Held on one side, they go on with that side's branch."""
    first, last, name = operands[0], operands[-1], equation.name

    def read(free: Array, gap: Array) -> Reading:
        return Reading(ops.where(hold.is_held, hold.side, free), free, ops.real(gap))

    if equation.prim is BITCAST:
        x = read(result < 0, first)
        return ops.where(x.side == x.free, result, result ^ ops.iinfo(result.dtype).min), x
    if name == "copysign":
        x = read(ops.signbit(last), last)
        return ops.where(x.side == x.free, result, -result), x
    if name == "atan2":
        x = read(ops.signbit(first), first)
        return ops.where((x.side == x.free) | (last > 0), result, result - 2 * math.pi * ops.sign(result)), x
    if name in ("remainder", "fmod"):
        x = read(ops.rint((first - result) / last), first / last)
        return result + (x.free - x.side) * last, x
    x = read(result, _gap(equation, operands, result, hold.side))
    return x.side, x


def _gap(equation: Equation, operands: Leaves, result: Array, held: Array) -> Array:
    if equation.prim is BISECT:
        knots, x = operands
        below, above = (ops.take_along_axis(knots, ops.clip(result + i, 0, knots.shape[1] - 1), 1) for i in (-1, 0))
        return x - ops.where(x - below < above - x, below, above)
    if equation.prim is ARGSORT:
        return ops.subtract(*(ops.take_along_axis(operands[0], places, -1) for places in (result, held)))
    if equation.prim is FIRST_EXTREME:
        axis = equation.params[1]
        new, old = (ops.take_along_axis(operands[0], ops.expand_dims(places, axis), axis) for places in (result, held))
        return ops.squeeze(new - old, axis)
    if equation.prim.scalar is None:  # how its jumps move is unknown
        return ops.broadcast_to(math.nan * ops.sum(operands[0]), result.shape)
    if len(operands) == 1:
        return operands[0]
    return operands[0] - operands[1] if result.dtype == bool_ else operands[0] / operands[1]


def _run_inner(
    equation: Equation, roles: Roles, operands: Leaves, holds: Sequence[Hold]
) -> tuple[Leaves, list[Reading]]:
    inner = _inner_tapes(equation, roles)
    if _is_inlined(equation):
        return _run_holding(*inner[0], operands, holds)
    if equation.prim is LOOP:
        return _run_loop(equation, inner[0][1], operands, holds)
    parts = split(holds, len(_switch_types(*inner[0])))

    def branch(taken: int) -> tuple[Leaves, list[Reading]]:
        readings = [[Reading(side, side, ops.zeros_like(side, dtype=float64)) for side, _ in part] for part in parts]
        results, found = _run_holding(*inner[taken], operands[1:], parts[taken])
        readings[taken] = [reading._replace(gap=reading.gap.astype(float64)) for reading in found]
        return results, readings[0] + readings[1]

    return cond(operands[0], lambda: branch(0), lambda: branch(1))  # type: ignore[no-any-return]


def _run_loop(
    equation: Equation, roles: Roles, operands: Leaves, holds: Sequence[Hold]
) -> tuple[Leaves, list[Reading]]:
    (loop,), (count, *nodes) = equation.params, nodes_of(operands)
    consts, carry, xs = loop.parts(nodes)

    def step(consts: Nodes, carry: Nodes, rows: Nodes) -> Nodes:
        inputs, held = split(list(map(wrap, [*consts, *carry, *rows])), len(nodes))
        results, readings = _run_holding(loop.body, roles, inputs, list(map(Hold, held[::2], held[1::2])))
        return nodes_of([*results, *(x for reading in readings for x in reading)])

    node = build_loop(loop, count, consts, carry, [*xs, *nodes_of([x for hold in holds for x in hold])], step)
    results, flat = split(list(map(wrap, outputs(node))), len(equation.types))
    return results, list(map(Reading, flat[::3], flat[1::3], flat[2::3]))


def jumps_of(system: System, x: Inputs) -> Jumps | None:
    """Those of the next lower order, which move this order's tangents. None if no input can move one."""
    y, parameters = x.y[: system.lower.leaves], x.parameters[: len(system.orders[-1])]
    tape, captured, _ = traced(system.lower.of_inputs, [x.arrival, *y, *parameters])
    own = len(system.orders[0])
    roles = [MOVING] * system.block + [TANGENT] * (len(y) - system.block)
    roles += [MOVING if any(flags[i] for flags in system.orders) else FIXED for i in range(own)]
    roles += [TANGENT] * (len(parameters) - own) + [FIXED] * len(captured)
    if not _switch_types(tape, [FIXED, *roles]):
        return None
    # A switch on the time alone may make another one flip, so it must be held too.
    constants = [*parameters, *map(wrap, captured)]
    return Jumps(system, x, tape, [MOVING, *roles], constants, counts_every_flip=len(system.orders) > 1)


class Jumps(NamedTuple):
    system: System
    x: Inputs
    tape: Tape  # of the function
    roles: Roles
    constants: Leaves  # its inputs after the time and the state
    counts_every_flip: bool  # a jump of size zero still has a mixed second derivative

    def run(
        self, t: Array, y: Leaves, holds: Sequence[Hold], parameters: Sequence[Array] = ()
    ) -> tuple[Leaves, list[Reading]]:
        """The state and the parameters may be those of a lower order, whose slopes do not depend on the others."""
        count = len(self.tape.outputs)
        state = [*y, *self.x.y[len(y) :]][:count]
        inputs = [t, *state, *parameters, *self.constants[len(parameters) :]]
        slopes, readings = _run_holding(self.tape, self.roles, inputs, holds)
        return slopes[: len(y)], readings

    def free(self, t: Array, y: Leaves) -> tuple[Leaves, list[Hold]]:
        """The slopes at a point, and what holds each switch on its side there."""
        sides = [wrap(zeros(array_type)) for array_type in _switch_types(self.tape, self.roles)]
        slopes, readings = self.run(t, y, [Hold(side, ops.zeros_like(side, dtype=bool_)) for side in sides])
        return slopes, _holding(readings)

    def times(self, step: Step) -> tuple[Array, Array]:
        clock = self.x.clock()
        return ops.where(step.is_first, self.x.arrival, clock.at(step.elapsed)), clock.at(step.after)

    def are_within(self, step: Step, is_good: Array, norm: Norm) -> Array:
        """At a jump the two sides differ by about as much at both ends of the step. At a kink that changes sign."""
        (early, late), y = self.times(step), step.new
        (first, before), (last, after) = self.free(early, step.y), self.free(late, y)

        def differs() -> Array:
            whole = list(map(ops.subtract, first, last))
            at_start = map(ops.subtract, first, self.run(early, step.y, after)[0])
            at_end = map(ops.subtract, self.run(late, y, before)[0], last)
            # One side may have no value beyond the switch.
            a, b = (
                [ops.where(ops.isfinite(d), d, w) for d, w in zip(x, whole, strict=True)] for x in (at_start, at_end)
            )
            return 9 * norm(list(map(ops.subtract, a, b))) < norm(list(map(ops.add, a, b)))

        flips = reduce(ops.logical_or, (ops.any(a.side != b.side) for a, b in zip(before, after, strict=True)))
        flips &= is_good
        return flips if self.counts_every_flip else cond(flips, differs, lambda: flips)

    def crossed(self, step: Step, y: Leaves) -> Leaves:
        """The state after a step, with what its jumps add to the tangents."""
        if not self.system.orders:
            return y

        def cross() -> Leaves:
            crossing = _Crossing(self, step, y)
            return crossing.until(crossing.count)[::2]

        return cond(step.has_jump, cross, lambda: y)  # type: ignore[no-any-return]

    def pulled_back(self, step: Step, totals: Leaves) -> Leaves:
        """The transpose of `crossed`, for a lower order's state. `totals` are the cotangents, then the gradients."""
        lower, wanted, y = self.system.lower, self.system.orders[-1], step.new

        def cross() -> Leaves:
            crossing = _Crossing(self._replace(system=lower), step, y)

            def one_back(carry: tuple[Array, Leaves, Leaves]) -> tuple[Array, Leaves, Leaves]:
                number, cotangents, gradients = carry
                pairs = crossing.until(number)

                def linear(dots: Leaves) -> Leaves:
                    of_pairs, of_parameters = split(dots, len(pairs))
                    at = _Flip(crossing, number), crossing.late, pairs, self.x.parameters
                    return _saltation(lower, *at, of_pairs, spread(of_parameters, wanted))[len(pairs) :]

                origin = list(map(ops.zeros_like, pairs + pick(self.x.parameters, wanted)))
                cotangents, gained = split(pulled(linear, origin, [True] * len(origin), cotangents), len(pairs))
                gradients = [total + x.astype(total.dtype) for total, x in zip(gradients, gained, strict=True)]
                return crossing.before(number), cotangents, gradients

            cotangents = _paired(totals[: len(y)], list(map(ops.zeros_like, y)))
            first = crossing.before(crossing.count), cotangents, totals[len(y) :]
            _, cotangents, gradients = while_loop(lambda carry: carry[0] >= 0, one_back, first)
            return [*map(ops.add, cotangents[::2], cotangents[1::2]), *gradients]

        return cond(step.has_jump, cross, lambda: totals)  # type: ignore[no-any-return]


def _holding(readings: Sequence[Reading]) -> list[Hold]:
    return [Hold(reading.side, ops.ones_like(reading.side, dtype=bool_)) for reading in readings]


def _paired(first: Leaves, second: Leaves) -> Leaves:
    return [leaf for pair in zip(first, second, strict=True) for leaf in pair]


class _Crossing:
    """The switches that flip in one short step. They are numbered, and flip one after another.

    Each leaf of the state is paired with a copy that meets no jump. All delays come from that copy, so that two
    switches on one condition agree.
    """

    def __init__(self, jumps: Jumps, step: Step, y: Leaves) -> None:
        self.jumps, self._y, (early, self.late) = jumps, y, jumps.times(step)
        self.time_back, self.state_back = early - self.late, list(map(ops.subtract, step.y, y))
        _, self.old = jumps.free(early, step.y)
        # With all held, one that only follows another shows no flip.
        self._flips = [x.free != x.side for x in jumps.run(self.late, y, self.old)[1]]
        *firsts, total = accumulate([flips.size for flips in self._flips], initial=0)
        self.count = ops.full_like(jumps.x.control.number, total)
        self.numbers = [
            ops.arange(x.size, device=x.device).reshape(x.shape) + first
            for x, first in zip(self._flips, firsts, strict=True)
        ]

    def _after(self, number: Array) -> Array:
        pairs = zip(self._flips, self.numbers, strict=True)
        return reduce(ops.minimum, (ops.min(ops.where(flips & (n > number), n, self.count)) for flips, n in pairs))

    def before(self, number: Array) -> Array:
        pairs = zip(self._flips, self.numbers, strict=True)
        return reduce(ops.maximum, (ops.max(ops.where(flips & (n < number), n, -1)) for flips, n in pairs))

    def sides(self, number: Array) -> list[Hold]:
        """When those below this number have flipped."""
        triples = zip(self.old, self._flips, self.numbers, strict=True)
        holds = [Hold(old.side, flips & (n >= number)) for old, flips, n in triples]
        return _holding(self.jumps.run(self.late, self._y, holds)[1])

    def until(self, end: Array) -> Leaves:
        """The pairs of leaves when those below this number have flipped."""
        system, pairs = self.jumps.system, _paired(self._y, self._y)
        if not system.orders:
            return pairs

        def flip(carry: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
            number, pairs = carry
            return self._after(number), _jumped(system, _Flip(self, number), self.late, pairs, self.jumps.x.parameters)

        return while_loop(lambda carry: carry[0] < end, flip, (self._after(ops.full_like(end, -1)), pairs))[1]  # type: ignore[no-any-return]


class _Flip:
    """The smooth functions around one switch. The side before it is read at the step's start, where it has a value."""

    def __init__(self, crossing: _Crossing, number: Array) -> None:
        self._crossing, self._number, self._run = crossing, number, crossing.jumps.run
        self._before, self._after = crossing.sides(number), crossing.sides(number + 1)

    def _earlier(self, t: Array, y: Leaves) -> tuple[Array, Leaves]:
        return t + self._crossing.time_back, list(map(ops.add, y, self._crossing.state_back))

    def slopes(self, t: Array, pairs: Leaves, parameters: Leaves) -> tuple[Leaves, Leaves]:
        """Before the switch and after it."""
        steady = self._run(*self._earlier(t, pairs[1::2]), self._crossing.old, parameters)[0]
        before = self._run(*self._earlier(t, pairs[::2]), self._before, parameters)[0]
        return _paired(before, steady), _paired(self._run(t, pairs[::2], self._after, parameters)[0], steady)

    def gap(self, t: Array, pairs: Leaves, parameters: Leaves) -> Array:
        """Over both ends of the step, since that of `argmax`, or of `x < max(x)`, is flat on one side."""
        ends = (t, pairs[1::2]), self._earlier(t, pairs[1::2])
        terms = [
            ops.sum(ops.where(numbers == self._number, reading.gap, 0)).astype(t.dtype)
            for end in ends
            for reading, numbers in zip(
                self._run(*end, self._crossing.old, parameters)[1], self._crossing.numbers, strict=True
            )
        ]
        return reduce(add, terms)


def _jumped(system: System, flip: _Flip, t: Array, pairs: Leaves, parameters: Leaves) -> Leaves:
    """The state just after the switch, from that just before it."""
    if not system.orders:
        return pairs
    return _saltation(system.lower, flip, t, *system.halves(pairs, parameters))


def _saltation(
    system: System, flip: _Flip, t: Array, pairs: Leaves, parameters: Leaves, dots: Leaves, parameter_dots: Derivatives
) -> Leaves:
    """`_jumped` and its tangent, which follows the solution to the moved switch, jumps there, and follows it back."""
    inputs, before = [t, *pairs, *parameters], flip.slopes(t, pairs, parameters)[0]

    def gap(inputs: Leaves) -> Leaves:
        return [flip.gap(inputs[0], *split(inputs[1:], len(pairs)))]

    def jumped(inputs: Leaves) -> Leaves:
        return _jumped(system, flip, inputs[0], *split(inputs[1:], len(pairs)))

    _, (speed,) = pushed(gap, inputs, [ops.ones_like(t), *before, *(None for _ in parameters)])
    _, (shift,) = pushed(gap, inputs, [None, *dots, *parameter_dots])
    delay = -shift / speed
    moved = [dot + delay * slope for dot, slope in zip(dots, before, strict=True)]
    pairs, dots = pushed(jumped, inputs, [delay, *moved, *parameter_dots])
    return pairs + [dot - delay * slope for dot, slope in zip(dots, flip.slopes(t, pairs, parameters)[1], strict=True)]

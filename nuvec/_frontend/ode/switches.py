"""Finds the ops at which a function may jump, and runs the function with their outcomes held.

A switch is one element of such an op: a comparison, a sign, a rounding. Its side is the outcome, and its gap is a
smooth quantity that has a fixed value where the side changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nuvec._core.base.dtypes import bool_, float64, is_inexact
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import CHECKPOINT
from nuvec._core.control.custom import CUSTOM
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, build_loop
from nuvec._core.graph.node import Type, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import BITCAST
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sorting import ARGSORT, BISECT
from nuvec._core.primitives.views import STOP_GRADIENT
from nuvec._core.walks.activity import active_variables
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.system import Leaves, nodes_of
from nuvec._frontend.transforms.branches import cond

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
        types = [kind for inner in _inner_tapes(equation, roles) for kind in switch_types(*inner)]
        return (
            [kind.stacked(equation.params[0].length) for kind in types if equation.params[0].length]
            if prim is LOOP
            else types
        )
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


def switch_types(tape: Tape, roles: Roles) -> list[Type]:
    """Those of the sides of the switches that the moving inputs reach."""
    return [kind for pair in _with_roles(tape, roles) for kind in _types_in(*pair)]


def run_holding(tape: Tape, roles: Roles, inputs: Leaves, holds: Sequence[Hold]) -> tuple[Leaves, list[Reading]]:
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
        return run_holding(*inner[0], operands, holds)
    if equation.prim is LOOP:
        return _run_loop(equation, inner[0][1], operands, holds)
    parts = split(holds, len(switch_types(*inner[0])))

    def branch(taken: int) -> tuple[Leaves, list[Reading]]:
        readings = [[Reading(side, side, ops.zeros_like(side, dtype=float64)) for side, _ in part] for part in parts]
        results, found = run_holding(*inner[taken], operands[1:], parts[taken])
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
        results, readings = run_holding(loop.body, roles, inputs, list(map(Hold, held[::2], held[1::2])))
        return nodes_of([*results, *(x for reading in readings for x in reading)])

    node = build_loop(loop, count, consts, carry, [*xs, *nodes_of([x for hold in holds for x in hold])], step)
    results, flat = split(list(map(wrap, outputs(node))), len(equation.types))
    return results, list(map(Reading, flat[::3], flat[1::3], flat[2::3]))

"""Which variables of a tape are needed, looking inside loops, branches and inlined tapes."""

from __future__ import annotations

from nuvec._core.control.branch import BRANCH
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, Loop
from nuvec._core.graph.primitive import Flags
from nuvec._core.graph.tape import Equation, Tape


def live_variables(tape: Tape, used_outputs: Flags) -> list[bool]:
    live = [False] * len(tape.types)
    for variable, is_used in zip(tape.outputs, used_outputs, strict=True):
        live[variable] |= is_used
    for equation, results in reversed(list(tape.numbered())):
        used = live[results.start : results.stop]
        if equation.effect or any(used):
            for variable, is_needed in zip(equation.inputs, _needed_inputs(equation, used), strict=True):
                live[variable] |= is_needed
    return live


def _live_inputs(tape: Tape, used_outputs: Flags) -> list[bool]:
    return live_variables(tape, used_outputs)[: len(tape.input_types)]


def live_in_loop(loop: Loop, used_results: Flags) -> tuple[list[bool], list[bool]]:
    """The body's needed inputs and outputs. A carry is needed if a result or a later step needs it."""
    carry, ys = split(used_results, loop.carries)
    if loop.is_while:
        carry[:2] = True, True
    while True:
        consts, read, xs = loop.parts(_live_inputs(loop.body, [*carry, *ys]))
        merged = [a or b for a, b in zip(carry, read, strict=True)]
        if merged == carry:
            return [*consts, *carry, *xs], [*carry, *ys]
        carry = merged


def _needed_inputs(equation: Equation, used: Flags) -> Flags:
    if equation.prim is LOOP:
        return [True, *live_in_loop(equation.params[0], used)[0]]
    if equation.prim is BRANCH:
        return [True, *map(any, zip(*(_live_inputs(tape, used) for tape in equation.params), strict=True))]
    if equation.prim.inlined:
        return _live_inputs(equation.params[0], used)
    return [True] * len(equation.inputs)

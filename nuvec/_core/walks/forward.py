"""Forward mode."""

from __future__ import annotations

from typing import Any

from nuvec._core.graph.primitive import HARMLESS, Applied, MarkedPartials, Needs, Nodes
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.zeros import Marked, unmarked
from nuvec._core.walks.activity import active_variables, forward_needs, on_behalf_of, remarked


def push_forward(tape: Tape, values: Nodes, input_tangents: MarkedPartials, output_needs: Needs = ()) -> list[Any]:
    """The tangents of the tape's outputs. `values` has a node for each of its variables.

    Each is None, a node, or, if it has a need, maybe `Marked`.
    """
    active = active_variables(tape, [tangent is not None for tangent in input_tangents])
    needs, tangents = forward_needs(tape, active, output_needs), [*input_tangents]
    for equation, results in tape.numbered():
        incoming, own = [tangents[variable] for variable in equation.inputs], slice(results.start, results.stop)
        if True not in active[own] or not any(incoming):
            tangents += [None] * len(results)
            continue
        inputs, used = [values[variable] for variable in equation.inputs], [v in tape.used for v in results]
        with on_behalf_of(equation, "forward-mode derivative"):
            outgoing = _pushed(
                equation, Applied(inputs, values[own], equation.params, used, needs[own], tape), incoming
            )
        for variable, tangent in zip(results, outgoing, strict=True):
            tangents.append(_as_needed(tangent, needs[variable]) if active[variable] else None)
    pairs = zip(tape.outputs, output_needs or [HARMLESS] * len(tape.outputs), strict=True)
    return [_as_needed(tangents[variable], need) for variable, need in pairs]


def _pushed(equation: Equation, op: Applied, incoming: MarkedPartials) -> MarkedPartials:
    prim = equation.prim
    assert prim.jvp is not None
    is_stripped = not prim.takes_marks and Marked in map(type, incoming)
    result = prim.jvp(op, [x and unmarked(x) for x in incoming] if is_stripped else incoming)
    outgoing = result if prim.multi else [result]
    return remarked(equation, incoming, outgoing, op.needs, is_reverse=False) if is_stripped else outgoing


def _as_needed(tangent: Any, need: int) -> Any:
    return tangent.node if type(tangent) is Marked and not need else tangent

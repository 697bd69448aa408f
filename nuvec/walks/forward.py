"""Forward mode."""

from __future__ import annotations

from nuvec.base.dtypes import is_inexact
from nuvec.graph.node import Node
from nuvec.graph.primitive import Applied, Nodes, Partials
from nuvec.graph.tape import Tape
from nuvec.walks.activity import on_behalf_of


def push_forward(tape: Tape, values: Nodes, input_tangents: Partials) -> list[Node | None]:
    """The tangents of the tape's outputs. `values` has a node for each of its variables."""
    tangents = list(input_tangents)
    read = {*tape.outputs, *(variable for equation in tape.equations for variable in equation.inputs)}
    for equation, results in tape.numbered():
        rule, incoming = equation.prim.jvp, [tangents[variable] for variable in equation.inputs]
        floats = [is_inexact(result.dtype) for result in equation.types]
        if rule is None or not any(floats) or all(tangent is None for tangent in incoming):
            tangents += [None] * len(results)
            continue
        inputs, outs = [values[variable] for variable in equation.inputs], values[results.start : results.stop]
        op = Applied(inputs, outs, equation.params, [variable in read for variable in results])
        with on_behalf_of(equation, "forward-mode derivative"):
            outgoing = rule(op, incoming) if equation.prim.multi else [rule(op, incoming)]
        tangents += [tangent if keep else None for tangent, keep in zip(outgoing, floats, strict=True)]
    return [tangents[variable] for variable in tape.outputs]

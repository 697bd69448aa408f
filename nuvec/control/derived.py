"""The tapes of a tape's derivatives."""

from __future__ import annotations

from nuvec.control.lists import filled, pick, split, spread
from nuvec.graph.node import Node
from nuvec.graph.primitive import Flags, Nodes
from nuvec.graph.tape import Recording, Tape, trace
from nuvec.walks.forward import push_forward
from nuvec.walks.reverse import pull_back_tape


def jvp_tape(tape: Tape, given: Flags, wanted: Flags) -> Recording:
    """From the inputs and the given inputs' tangents to the wanted outputs' tangents."""

    def tangents(nodes: list[Node]) -> Nodes:
        inputs, dots = split(nodes, len(tape.input_types))
        return filled(push_forward(tape, tape.run(inputs), spread(dots, given)), tape.output_types, wanted)

    return trace("jvp", [*tape.input_types, *pick(tape.input_types, given)], tangents)


def vjp_tape(tape: Tape, given: Flags, wanted: Flags) -> Recording:
    """From the inputs and the given outputs' cotangents to the wanted inputs' cotangents."""

    def cotangents(nodes: list[Node]) -> Nodes:
        inputs, bars = split(nodes, len(tape.input_types))
        return filled(pull_back_tape(tape, inputs, wanted, spread(bars, given)), tape.input_types, wanted)

    return trace("vjp", [*tape.input_types, *pick(tape.output_types, given)], cotangents)

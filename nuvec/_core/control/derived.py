"""The tapes of a tape's derivatives."""

from __future__ import annotations

from nuvec._core.control.lists import marks_of, packed, pick, present, split, unpacked
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Flags, MarkedPartials, Needs, Nodes
from nuvec._core.graph.tape import Recording, Tape, trace
from nuvec._core.primitives.zeros import unmarked
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import pull_back_tape


def given_nodes(partials: MarkedPartials) -> list[Node]:
    return [unmarked(partial) for partial in partials if partial is not None]


def jvp_tape(tape: Tape, like: MarkedPartials, wanted: Flags, needs: Needs) -> Recording:
    """From the inputs and `given_nodes(like)` to the wanted outputs' tangents, which are marked if they have a need."""

    def tangents(nodes: list[Node]) -> Nodes:
        inputs, dots = split(nodes, len(tape.input_types))
        pushed = push_forward(tape, tape.run(inputs), unpacked(dots, present(like), marks_of(like)), needs)
        return packed(pushed, tape.output_types, wanted, needs)

    return trace("jvp", [*tape.input_types, *pick(tape.input_types, present(like))], tangents)


def vjp_tape(tape: Tape, like: MarkedPartials, wanted: Flags, needs: Needs) -> Recording:
    """Likewise from the outputs' cotangents to the wanted inputs'."""

    def cotangents(nodes: list[Node]) -> Nodes:
        inputs, bars = split(nodes, len(tape.input_types))
        pulled = pull_back_tape(tape, inputs, wanted, unpacked(bars, present(like), marks_of(like)), needs)
        return packed(pulled, tape.input_types, wanted, needs)

    return trace("vjp", [*tape.input_types, *pick(tape.output_types, present(like))], cotangents)

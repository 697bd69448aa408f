"""What a `Graph` computes, without its weights' values."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from nuvec.autograd.history import fresh_positions
from nuvec.autograd.programs import Runner, runner
from nuvec.backends.evaluate import dense_values
from nuvec.base.cached import cached_property
from nuvec.base.context import context
from nuvec.control.modes import tape_in_mode
from nuvec.graph.node import Node, Type, data
from nuvec.graph.primitive import Nodes
from nuvec.graph.tape import Tape
from nuvec.graph.variables import Draws, use
from nuvec.structure.statics import FixedCallable


class Port(NamedTuple):
    name: str | None
    type: Type


class Blueprint(FixedCallable):
    """The tape takes the inputs, the weights, a random position for each of the draws, and the constants.

    `form` is the class that holds the outputs, or None for a single one.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Port],
        weights: Sequence[Port],
        draws: Sequence[Draws],
        constants: Nodes,
        form: type | None,
    ) -> None:
        self.tape, self.inputs, self.weights = tape, inputs, weights
        self.draws, self.constants, self.form = draws, constants, form

    def in_mode(self, training: bool) -> Blueprint:
        draws = [Draws(leaf.distance, leaf.training if leaf.training is None else training) for leaf in self.draws]
        return Blueprint(tape_in_mode(self.tape, training), self.inputs, self.weights, draws, self.constants, self.form)

    @cached_property
    def _compiled(self) -> Runner:
        return runner(self.tape)

    def __call__(self, nodes: Nodes) -> list[Node]:
        """From the inputs and weights. Under `no_grad`, where nothing needs to see the ops, it is one native call."""
        positions = fresh_positions(self.draws, self.tape.input_types[len(nodes) :][: len(self.draws)])
        if context.no_grad and not context.scopes:
            results = self._compiled(dense_values([*nodes, *positions, *self.constants]))
            return list(map(data, results, self.tape.output_types))
        if not context.scopes:
            positions = [use(copy(leaf), node) for leaf, node in zip(self.draws, positions, strict=True)]
        return self.tape.replay([*nodes, *positions, *self.constants])

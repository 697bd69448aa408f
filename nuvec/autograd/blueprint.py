"""What a `Graph` computes, without its weights' values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.control.modes import MODE, refuse_to_switch, tape_in_mode
from nuvec._core.graph.node import Node, Type, data
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Tape
from nuvec._core.graph.variables import Draws, use
from nuvec._frontend.trees.statics import FixedCallable
from nuvec._runtime.evaluate import dense_values
from nuvec.autograd.history import fresh_positions
from nuvec.autograd.programs import Runner, runner

if TYPE_CHECKING:
    from nuvec.autograd.saved.variants import Variants


class Port(NamedTuple):
    name: str | None
    type: Type


class RunningStatistics(NamedTuple):
    """Those of one use of a `BatchNorm`."""

    weights: tuple[int, ...]  # the places of the running mean and variance
    momentum: float
    result: int  # the tape's variable, which a `MODE` op gives
    seen: tuple[int, ...]  # the variables of the batch's mean and variance


class Blueprint(FixedCallable):
    """The tape takes the inputs, the weights, a random position for each of the draws, and the constants.

    `form` is the class that holds the outputs, or None for a single one. `layers` has the weights and the momentum of
    each of the `statistics`, whose three variables are the last outputs of `whole_tape`.
    """

    variants: Variants | None = None  # if the graph has free axes, what gives the blueprints for other shapes

    def __init__(
        self,
        whole_tape: Tape,
        inputs: Sequence[Port],
        weights: Sequence[Port],
        draws: Sequence[Draws],
        constants: Nodes,
        form: type | None,
        layers: Sequence[tuple[tuple[int, ...], float]],
    ) -> None:
        self.whole_tape, self.inputs, self.weights = whole_tape, inputs, weights
        self.draws, self.constants, self.form = draws, constants, form
        variables, count = whole_tape.outputs, len(whole_tape.outputs) - 3 * len(layers)
        self.tape = whole_tape.with_outputs(variables[:count])
        starts = zip(layers, range(count, len(variables), 3), strict=True)
        self.statistics = [RunningStatistics(*layer, variables[i], variables[i + 1 : i + 3]) for layer, i in starts]
        self.modes = {results[0]: op.params[0] for op, results in whole_tape.numbered() if op.prim is MODE}

    def for_inputs(self, inputs: Sequence[Any]) -> Blueprint:
        return self.variants.for_shapes(list(map(np.shape, inputs))) if self.variants else self

    def in_mode(self, training: bool) -> Blueprint:
        if self.variants:
            return self.variants.in_mode(training).for_shapes([port.type.shape for port in self.inputs])
        refuse_to_switch("Graph.train" if training else "Graph.eval_mode", self.tape, training)
        draws = [Draws(leaf.distance, leaf.training if leaf.training is None else training) for leaf in self.draws]
        tape, layers = tape_in_mode(self.whole_tape, training), [(x.weights, x.momentum) for x in self.statistics]
        return Blueprint(tape, self.inputs, self.weights, draws, self.constants, self.form, layers)

    @cached_property
    def _compiled(self) -> tuple[Tape, Runner]:
        seen = (variable for x in self.statistics if self.modes[x.result] for variable in x.seen)
        tape = self.tape.with_outputs([*self.tape.outputs, *seen])
        return tape, runner(tape)

    def __call__(self, nodes: Nodes) -> Mapping[int, Node] | Nodes:
        """From the inputs and weights to the tape's variables.

        Under `no_grad`, where nothing needs to see the ops, it is one native call, which gives only the outputs and
        the statistics that training needs.
        """
        positions = fresh_positions(self.draws, self.tape.input_types[len(nodes) :][: len(self.draws)])
        if context.no_grad and not context.scopes:
            tape, run = self._compiled
            results = run(dense_values([*nodes, *positions, *self.constants]))
            return dict(zip(tape.outputs, map(data, results, tape.output_types), strict=True))
        if not context.scopes:
            positions = [use(copy(leaf), node) for leaf, node in zip(self.draws, positions, strict=True)]
        return self.tape.run([*nodes, *positions, *self.constants])

"""Runs a graph's tape forwards and backwards. Graphs with equal tapes share their compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, TypeAlias

from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.base.errors import TraceError
from nuvec._core.control.lists import filled, split
from nuvec._core.graph.node import Node, Type, shared_type
from nuvec._core.graph.primitive import Flags, Nodes
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.sources import full
from nuvec._core.walks.reverse import Linearized
from nuvec._runtime.cache import LARGE_ENTRY, Heat, cached, program_for
from nuvec._runtime.evaluate import emit_effect, interpret
from nuvec.autograd.retracing import Outline, is_same, ops_with_rules, traced_rule

Runner: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]  # from dense values to dense values

MAX_COMPILED_OPS = 4000  # a longer tape runs op by op: planning it would take seconds


def runner(tape: Tape) -> Runner:
    if len({kind.device for kind in tape.types}) == 1 and len(tape.equations) <= 4 * MAX_COMPILED_OPS:
        return program_for(tape, is_owned=True).run
    return partial(interpret, tape, dense=True)


@context.restoring
def pulled_back(tape: Tape, values: Nodes, wanted: Flags, seed: Node | None) -> list[Node]:
    """The gradients of the wanted inputs, and then the tape's first output."""
    with Scope("derivative", abstract=False, on_effect=emit_effect), context.holding("no_grad", False):
        linear = Linearized(tape.with_outputs(tape.outputs[:1]), values, wanted)
        pulled = linear.pull_back([full(linear.outputs[0].type, 1) if seed is None else seed])
    return [*filled(pulled, tape.input_types, wanted), linear.outputs[0]]


class Programs:
    """The first output of the tape is the root. Going forwards also gives the `saved` variables, for the way back."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.is_small = tape, len(tape.equations) <= MAX_COMPILED_OPS
        self.input_types = list(map(shared_type, tape.input_types))
        costly = (results[0] for op, results in tape.numbered() if op.prim.costly and not op.prim.multi)
        self.saved = [variable for variable in costly if variable not in tape.outputs]
        self.rebuilds = Heat()  # counts each `backward()` of a graph that was never replayed
        self._backward: dict[tuple[Any, ...], tuple[Runner, list[Node]] | None] = {}
        self.rule_ops = list(ops_with_rules(tape))
        self._rules: list[Outline] | None = None  # as they were last traced
        self._stability = Heat(inf)  # counts the passes since the rules last changed

    @cached_property
    def forward(self) -> Runner:
        tape = self.tape.with_outputs([*self.tape.outputs, *self.saved])
        return runner(tape) if self.is_small else partial(interpret, tape, dense=True)

    def backward(self, wanted: tuple[bool, ...], has_saved: bool, has_seed: bool) -> tuple[Runner, list[Node]] | None:
        """A program from the inputs, saved values, seed and the given constants to what `pulled_back` gives.

        The root is left out if the saved values are given. None if the derivative cannot be traced, or keeps changing.
        """
        if not self.is_small or (self.rule_ops and not self._are_rules_stable()):
            return None
        key = wanted, has_saved, has_seed
        if key not in self._backward:
            self._backward[key] = self._compiled_backward(*key)
        return self._backward[key]

    def _are_rules_stable(self) -> bool:
        """Rules may read any Python state, so each pass traces them again."""
        before, self._rules = self._rules, [traced_rule(op) for op in self.rule_ops]
        if before is not None and not all(map(is_same, before, self._rules)):
            self._backward, self._stability = {}, Heat()
        return self._stability.is_hot()

    def _compiled_backward(self, wanted: Flags, has_saved: bool, has_seed: bool) -> tuple[Runner, list[Node]] | None:
        tape, saved = self.tape, self.saved if has_saved else []

        def gradients(nodes: list[Node]) -> Nodes:
            inputs, known, seed = split(nodes, len(wanted), len(saved))
            values = tape.run(inputs, known=dict(zip(saved, known, strict=True)))
            return pulled_back(tape, values, wanted, seed[0] if seed else None)[: sum(wanted) + (not has_saved)]

        types: list[Type] = [*tape.input_types, *(tape.types[v] for v in saved), *tape.output_types[:has_seed]]
        try:
            derivative, captured, _ = trace("backward", types, gradients)
        except TraceError:  # a user's rule reads values; any other fault comes up again when it runs op by op
            return None
        is_fixed = not any(node.scopes or node.from_param for node in captured)
        return (runner(derivative), captured) if is_fixed else None


def programs_for(tape: Tape) -> Programs:
    if len(tape.equations) > MAX_COMPILED_OPS:
        return Programs(tape)
    return cached(("graph", tape), lambda: Programs(tape), LARGE_ENTRY)

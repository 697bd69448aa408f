"""Reverse mode."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec.graph.node import Node, outputs
from nuvec.graph.primitive import Applied, Flags, Nodes, Partials, Pullback
from nuvec.graph.tape import Equation, Tape
from nuvec.primitives.elementwise import add, cast
from nuvec.primitives.indexing import SCATTER, scatter
from nuvec.primitives.sources import is_zeros
from nuvec.primitives.views import UPDATE, update, window
from nuvec.walks.activity import active_variables, on_behalf_of


class Linearized:
    """A tape at one point, ready to pull cotangents back any number of times.

    Loops are redone so that they save what their pullbacks need, and so is all that follows from them. Callers
    should take the tape's results from `outputs`, or the loops will run twice.
    """

    def __init__(self, tape: Tape, values: Nodes, active_inputs: Flags) -> None:
        self._tape, self._values = tape, list(values)
        self._active = active_variables(tape, active_inputs)
        self._steps: list[tuple[Equation, range, Pullback | None]] = []
        redone: set[int] = set()
        for equation, results in tape.numbered():
            is_active = any(self._active[results.start : results.stop])
            pullback, fresh = None, None
            if is_active and equation.prim.linearize is not None:
                with on_behalf_of(equation):
                    fresh, pullback = equation.prim.linearize(self._applied(equation, results), self._wanted(equation))
            elif redone and not redone.isdisjoint(equation.inputs):
                fresh = outputs(equation.bind([self._values[variable] for variable in equation.inputs]))
            if fresh is not None:
                self._values[results.start : results.stop] = fresh
                redone.update(results)
            if is_active:
                self._steps.append((equation, results, pullback))
        self.outputs = [self._values[variable] for variable in tape.outputs]

    def _applied(self, equation: Equation, results: range) -> Applied:
        inputs = [self._values[variable] for variable in equation.inputs]
        return Applied(inputs, self._values[results.start : results.stop], equation.params)

    def _wanted(self, equation: Equation) -> list[bool]:
        return [self._active[variable] for variable in equation.inputs]

    def pull_back(self, output_cotangents: Partials, totals: Partials = ()) -> list[Node | None]:
        """The cotangents of the tape's inputs, added to `totals` for as many inputs as that has."""
        cotangents = {variable: total for variable, total in enumerate(totals) if total is not None}

        def send(variables: Sequence[int], incoming: Partials) -> None:
            for variable, cotangent in zip(variables, incoming, strict=True):
                if cotangent is not None and self._active[variable]:
                    cotangents[variable] = _accumulate(cotangents.get(variable), cotangent)

        send(self._tape.outputs, output_cotangents)
        for equation, results, pullback in reversed(self._steps):
            incoming = [cotangents.pop(variable, None) for variable in results]
            if all(cotangent is None for cotangent in incoming):
                continue
            with on_behalf_of(equation, "backward pass"):
                if pullback is not None:
                    send(equation.inputs, pullback(incoming))
                elif (rule := equation.prim.vjp) is not None:
                    op, wanted = self._applied(equation, results), self._wanted(equation)
                    send(equation.inputs, rule(op, incoming if equation.prim.multi else incoming[0], wanted))
        return [cotangents.get(variable) for variable in range(len(self._tape.input_types))]


def _accumulate(total: Node | None, term: Node) -> Node:
    """`total + term`. A term that is zero but for a few places is added in just those, so indexing stays cheap.

    The total may be float32 where the term is a 16-bit float.
    """
    if total is None:
        return term
    if term.prim is SCATTER and term.inputs and is_zeros(term.inputs[0]) and term.params[0] == "sum":
        return scatter("sum", total, cast(term.inputs[1], total.dtype), term.inputs[2:], term.params[1])
    if term.prim is UPDATE and term.inputs and is_zeros(term.inputs[0]):
        (starts, steps), part = term.params, cast(term.inputs[1], total.dtype)
        return update(total, add(window(total, starts, steps, part.shape), part), starts, steps)
    return add(total, cast(term, total.dtype))


def pull_back_tape(tape: Tape, inputs: Nodes, wanted: Flags, cotangents: Partials) -> list[Node | None]:
    """Recompute a tape and pull cotangents back through it."""
    tape = tape.without_effects()
    return Linearized(tape, tape.run(inputs), wanted).pull_back(cotangents)

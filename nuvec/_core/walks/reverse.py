"""Reverse mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.graph.node import outputs
from nuvec._core.graph.primitive import Applied, Flags, MarkedPartials, Needs, Nodes, Pullback
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.indexing import GATHER, SCATTER
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import RESHAPE, SLICE, TRANSPOSE, UPDATE
from nuvec._core.primitives.zeros import Marked, unmarked
from nuvec._core.walks.activity import active_variables, on_behalf_of
from nuvec._core.walks.cotangents import CotangentSum
from nuvec._core.walks.zeros import remarked, reverse_needs


class Linearized:
    """A tape at one point, ready to pull cotangents back any number of times.

    Loops are redone so that they save what their pullbacks need, and so is all that follows from them. Callers
    should take the tape's results from `outputs`, or the loops will run twice.
    """

    @context.restoring
    def __init__(self, tape: Tape, values: Nodes, active_inputs: Flags, input_needs: Needs = ()) -> None:
        self._tape, self._values = tape, list(values)
        self._active = active_variables(tape, active_inputs)
        self._needs = reverse_needs(tape, self._active, input_needs)
        self._steps: list[tuple[Equation, range, Pullback | None]] = []
        redone: set[int] = set()
        for equation, results in tape.numbered():
            is_active = True in self._active[results.start : results.stop]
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
        self._forget_written()
        self._share_views()

    def _forget_written(self) -> None:
        """Lets go of the versions of an array whose rules need only its type, so that writes can reuse its memory."""
        written = {results.start for equation, results, _ in self._steps if _is_write(equation)}
        for equation, _, _ in self._steps if written else ():
            if not (_is_write(equation) or equation.prim is SLICE or equation.prim is GATHER):
                written.difference_update(equation.inputs)
        for variable in written:
            self._values[variable] = zeros(self._values[variable].type)

    def _share_views(self) -> None:
        """A loop over `x.T[i]` makes the same view each time. Its parts all send their cotangents to the first."""
        first: dict[int, int] = {}
        known: dict[Equation, int] = {}
        for place, (equation, results, pullback) in enumerate(self._steps):
            prim = equation.prim
            if prim is RESHAPE or prim is TRANSPOSE:
                source = first.get(equation.inputs[0], equation.inputs[0])
                view = Equation(prim, (source,), equation.params, equation.types)
                first[results.start] = known.setdefault(view, results.start)
            elif (prim is SLICE or prim is GATHER) and equation.inputs[0] in first:
                inputs = (first[equation.inputs[0]], *equation.inputs[1:])
                self._steps[place] = equation._replace(inputs=inputs), results, pullback

    def _applied(self, equation: Equation, results: range) -> Applied:
        inputs = [self._values[variable] for variable in equation.inputs]
        needs = [self._needs[variable] for variable in equation.inputs]
        used = [variable in self._tape.used for variable in results] if equation.prim.multi else (True,)
        return Applied(inputs, self._values[results.start : results.stop], equation.params, used, needs, self._tape)

    def _wanted(self, equation: Equation) -> list[bool]:
        return [self._active[variable] for variable in equation.inputs]

    def pull_back(self, output_cotangents: MarkedPartials, totals: MarkedPartials = ()) -> list[Any]:
        """The cotangents of the tape's inputs, added to `totals` for as many inputs as that has.

        Each is None, a node, or, if it has a need, maybe `Marked`.
        """
        found: dict[int, Any] = {}  # a variable's first term, and from the second on a `CotangentSum`
        active, needs = self._active, self._needs

        def summed(variable: int) -> CotangentSum:
            if type(found[variable]) is not CotangentSum:
                found[variable] = CotangentSum(found[variable])
            return found[variable]  # type: ignore[no-any-return]

        def taken(variable: int) -> Any:
            total = found.pop(variable, None)
            return total.total() if type(total) is CotangentSum else total

        def send(variables: Sequence[int], terms: MarkedPartials) -> None:
            for variable, term in zip(variables, terms, strict=True):
                if term is not None and active[variable]:
                    needed = term.node if type(term) is Marked and not needs[variable] else term
                    if variable in found:
                        summed(variable).add(needed)
                    else:
                        found[variable] = needed

        send(range(len(totals)), totals)
        send(self._tape.outputs, output_cotangents)
        for equation, results, pullback in reversed(self._steps):
            if found.keys().isdisjoint(results):
                continue
            with on_behalf_of(equation, "backward pass"):
                if equation.prim is UPDATE and active[source := equation.inputs[0]] and source not in found:
                    # The sum goes on to the older array as it is, so that a run of writes does not copy it each time.
                    found[source], shape = found.pop(results.start), self._values[equation.inputs[1]].shape
                    starts, steps = equation.params
                    send(equation.inputs[1:], [summed(source).take(starts, steps, shape, needs[source])])
                else:
                    incoming = [*map(taken, results)]
                    send(equation.inputs, pullback(incoming) if pullback else self._pulled(equation, results, incoming))
        return [*map(taken, range(len(self._tape.input_types)))]

    def _pulled(self, equation: Equation, results: range, incoming: MarkedPartials) -> MarkedPartials:
        prim, op, wanted = equation.prim, self._applied(equation, results), self._wanted(equation)
        if prim.vjp is None:
            return [None] * len(equation.inputs)
        if prim.takes_marks or Marked not in map(type, incoming):
            return prim.vjp(op, incoming if prim.multi else incoming[0], wanted)
        op, given = op._replace(marks=[type(x) is Marked for x in incoming]), [x and unmarked(x) for x in incoming]
        outgoing = prim.vjp(op, given if prim.multi else given[0], wanted)
        return remarked(equation, incoming, outgoing, op.needs, is_reverse=True)


def _is_write(equation: Equation) -> bool:
    return equation.prim is UPDATE or (equation.prim is SCATTER and equation.params[0] in ("set", "sum"))


def pull_back_tape(
    tape: Tape, inputs: Nodes, wanted: Flags, cotangents: MarkedPartials, input_needs: Needs = ()
) -> list[Any]:
    """Recompute a tape and pull cotangents back through it."""
    tape = tape.without_effects()
    return Linearized(tape, tape.run(inputs), wanted, input_needs).pull_back(cotangents)

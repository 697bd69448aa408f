"""Activity analysis: which variables carry a derivative, and which derivatives should mark their structural zeros.

A variable's *need* is the worst hazard that its derivative goes on to meet. Where that is none, nothing is marked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce as fold

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.iterators import reachable
from nuvec._core.graph.node import OUTPUT, Node
from nuvec._core.graph.primitive import HARMLESS, MULTIPLIES, STEEP, Flags, Needs
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.views import BROADCAST, ENTER, broadcast, expand, transfer
from nuvec._core.primitives.zeros import Marked, Partial, is_structural


def active_variables(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = [bool(flag) and is_inexact(t.dtype) for flag, t in zip(active_inputs, tape.input_types, strict=True)]
    is_active = active.__getitem__
    for equation in tape.equations:
        flows = equation.prim.jvp is not None and True in map(is_active, equation.inputs)
        for result in equation.types:
            active.append(flows and is_inexact(result.dtype))
    return active


def active_outputs(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = active_variables(tape, active_inputs)
    return [active[variable] for variable in tape.outputs]


class on_behalf_of:
    """Nodes made in this block have the equation's origin and line."""

    def __init__(self, equation: Equation, derivative_pass: str | None = None) -> None:
        origin = equation.origin
        if origin and derivative_pass and origin.derivative is None:
            origin = origin._replace(derivative=(equation.name, derivative_pass))
        self._origin, self._line = origin, equation.line

    def __enter__(self) -> None:
        self._before = origin, line = context.origin, context.line
        context.origin, context.line = self._origin or origin, self._line or line

    def __exit__(self, *error: object) -> None:
        context.origin, context.line = self._before


def _entered(node: Node) -> list[Scope]:
    return [scope for scope in node.scopes - node.inputs[0].scopes if scope.is_open] if node.prim is ENTER else []


def flowing_into(root: Node) -> Iterator[Node]:
    """The nodes whose derivatives reach the root, but for those that a custom rule hides."""

    def sources(node: Node) -> Sequence[Node]:
        has_derivative = node.prim.jvp is not None or node.prim is OUTPUT
        return node.inputs if has_derivative and not any(scope.has_own_rules for scope in _entered(node)) else ()

    return reachable([root], sources, lambda node: node.scopes and is_inexact(node.dtype))


def differentiating_scope(root: Node) -> Scope | None:
    """The running `grad` or the like whose derivative flows through the node."""
    return next((scope for node in flowing_into(root) for scope in _entered(node) if scope.differentiates), None)


def reverse_needs(tape: Tape, active: Flags, of_inputs: Needs = ()) -> list[int]:
    """For each variable's cotangent. `active` has a flag for each variable."""
    needs = [*of_inputs, *[HARMLESS] * (len(active) - len(of_inputs))]
    for equation, results, hazard in _hazards(tape, active):
        if equation.prim.inlined and equation.prim.takes_marks:
            body, beyond = equation.params[0], [needs[variable] for variable in equation.inputs]
            inner = reverse_needs(body, active_variables(body, [active[v] for v in equation.inputs]), beyond)
            needs[results.start : results.stop] = [inner[variable] for variable in body.outputs]
        else:
            need = _need(equation, hazard, max(map(needs.__getitem__, equation.inputs)))
            for variable in results:
                needs[variable] = need
    return needs


def forward_needs(tape: Tape, active: Flags, of_outputs: Needs = ()) -> list[int]:
    """For each variable's tangent."""
    needs = [HARMLESS] * len(active)
    for variable, need in zip(tape.outputs, of_outputs, strict=False):
        needs[variable] = max(needs[variable], need)
    for equation, results, hazard in reversed(_hazards(tape, active)):
        beyond = needs[results.start : results.stop]
        if equation.prim.inlined and equation.prim.takes_marks:
            body = equation.params[0]
            found = forward_needs(body, active_variables(body, [active[v] for v in equation.inputs]), beyond)
        else:
            found = [_need(equation, hazard, max(beyond))] * len(equation.inputs)
        for variable, need in zip(equation.inputs, found, strict=False):
            if need > needs[variable]:
                needs[variable] = need
    return needs


def worst_hazard(*tapes: Tape) -> int:
    found = (reverse_needs(tape, active_variables(tape, [True] * len(tape.input_types))) for tape in tapes)
    return max((need for needs in found for need in needs), default=HARMLESS)


def _hazards(tape: Tape, active: Flags) -> list[tuple[Equation, range, int]]:
    """Those of the active equations. A root or logarithm of a sum like `variance + eps` does not count as steep."""
    found, shifted = [], set[int]()
    for equation, results in tape.numbered():
        if True not in active[results.start : results.stop]:
            continue
        prim, inputs = equation.prim, equation.inputs
        if prim.name == "add":
            is_shifted = not (active[inputs[0]] and active[inputs[1]])
        else:
            is_copy = prim.view or prim is ew.SELECT or prim is ew.CAST
            is_shifted = bool(is_copy) and shifted.issuperset([v for v in inputs if active[v]])
        if is_shifted:
            shifted.add(results.start)
        hazard = MULTIPLIES if prim.hazard == STEEP and inputs[0] in shifted else prim.hazard
        found.append((equation, results, hazard(*equation.params) if callable(hazard) else hazard))
    return found


def _need(equation: Equation, hazard: int, beyond: int) -> int:
    return beyond if beyond > hazard and (beyond == STEEP or not _loses_marks(equation)) else hazard


def inputs_of_lossy_ops(tape: Tape, active: Flags) -> set[int]:
    """The variables that get an unmarked cotangent from an op like matmul, directly or through views and sums."""
    found: set[int] = set()
    for equation, results, hazard in reversed(_hazards(tape, active)):
        if _loses_marks(equation) or (hazard == HARMLESS and not found.isdisjoint(results)):
            found.update(equation.inputs)
    return found


def _loses_marks(equation: Equation) -> bool:
    """Whether it takes a further kernel to find the structural zeros beyond the op."""
    return not (equation.prim.takes_marks or _has_elementwise_body(equation))


def _has_elementwise_body(equation: Equation) -> bool:
    """Whether it is a custom function that works on each element alone."""
    if not equation.prim.inlined:
        return False
    body: Tape = equation.params[0]
    return all(array_type.shape in ((), equation.types[0].shape) for array_type in body.types) and all(
        inner.prim.scalar or inner.prim.is_source or inner.prim is BROADCAST for inner in body.equations
    )


def remarked(
    equation: Equation,
    incoming: Sequence[Partial | None],
    outgoing: Sequence[Node | None],
    needs: Needs,
    is_reverse: bool,
) -> list[Partial | None]:
    """The results of a rule that takes no marks, with marks on the zeros that only structural zeros can reach."""
    if any(isinstance(partial, Node) for partial in incoming):
        return list(outgoing)
    sources = [(index, partial.node) for index, partial in enumerate(incoming) if isinstance(partial, Marked)]
    is_elementwise = _has_elementwise_body(equation)

    def reaching(index: int, source: Node, number: int, result: Node) -> Node:
        if equation.prim is MATMUL:  # rows of the first factor meet rows of the product, and columns of the second
            axis = source.ndim - 1 - (number if is_reverse else index)
            source = expand(reduce("sum", source, [axis]), axis)
        elif not (is_elementwise and source.shape == result.shape):
            source = reduce("sum", source, range(source.ndim))
        return broadcast(transfer(is_structural(Marked(source)), result.device), result.shape)

    results: list[Partial | None] = list(outgoing)
    for number, (result, need) in enumerate(zip(outgoing, needs, strict=True)):
        if result and is_inexact(result.dtype) and need >= (MULTIPLIES if is_elementwise else STEEP):
            flags = [reaching(index, source, number, result) for index, source in sources]
            results[number] = ew.dropped(fold(ew.bitwise_and, flags, ew.equal(result, 0)), result, need)
    return results

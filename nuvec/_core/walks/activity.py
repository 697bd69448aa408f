"""Activity analysis: which variables and nodes carry a derivative. Also the source lines of a walk's nodes."""

from __future__ import annotations

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.graph.node import OUTPUT, Node
from nuvec._core.graph.primitive import Flags
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.views import ENTER


def active_variables(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = [bool(flag) and is_inexact(kind.dtype) for flag, kind in zip(active_inputs, tape.input_types, strict=True)]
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


def differentiating_scope(root: Node) -> Scope | None:
    """The running `grad` or the like whose derivative flows through the node, unless a custom rule hides it."""
    seen, stack = set(), [root]
    while stack:
        node = stack.pop()
        if node in seen or not (node.scopes and is_inexact(node.dtype)):
            continue
        seen.add(node)
        own = [scope for scope in node.scopes - node.inputs[0].scopes if scope.is_open] if node.prim is ENTER else []
        if own and own[0].differentiates:
            return own[0]
        if not (own and own[0].has_own_rules) and (node.prim.jvp is not None or node.prim is OUTPUT):
            stack += node.inputs
    return None

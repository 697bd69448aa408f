"""Users' rules and `Op`s may read any Python state, so a program that holds their ops traces them again to compare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.control.custom import CUSTOM, Rules
from nuvec._core.control.lists import split
from nuvec._core.control.loop import Loop, sub_tapes
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Applied, Nodes
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec.autograd.user_ops import PYTHON, OpRules

Outline: TypeAlias = "tuple[Any, list[Node]] | None"  # a tape's content, and the nodes that it captured


def ops_with_rules(tape: Tape) -> Iterator[Equation]:
    for equation in tape.equations:
        if equation.prim is CUSTOM and (equation.params[1].jvp or equation.params[1].vjp):
            yield equation
        elif equation.prim.multi:
            for inner in sub_tapes(equation.params):
                yield from ops_with_rules(inner)


def traced_rule(equation: Equation) -> Outline:
    """None if it cannot be traced. If the backward pass needs it, that fault comes up there."""
    body, rules = equation.params

    def pulled(nodes: list[Node]) -> Nodes:
        inputs, results, cotangents = split(nodes, len(body.input_types), len(equation.types))
        wanted = [place < rules.arguments for place in range(len(inputs))]
        assert CUSTOM.vjp is not None
        return [node for node in CUSTOM.vjp(Applied(inputs, results, equation.params), cotangents, wanted) if node]

    try:
        tape, captured, _ = trace(rules.name, [*body.input_types, *equation.types * 2], pulled)
    except Exception:
        return None
    return _content(tape), captured


class TracedRuns:
    """The `Op`s of a graph whose `run` became part of its tape."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        self._ops = [
            (rules, body, (_content(body.without_effects()), self._traced(rules, body)[1]))
            for body, rules in (equation.params for equation in equations)
            if isinstance(rules, OpRules) and not any(op.prim is PYTHON for op in body.equations)
        ]

    @staticmethod
    @context.restoring
    def _traced(rules: OpRules, body: Tape) -> tuple[Any, list[Node]]:
        with context.changed(**rules.settings._asdict()), context.holding("no_grad", False):
            tape, captured, _ = trace(rules.name, body.input_types[: rules.arguments], rules.run)
        return _content(tape.without_effects()), [node for node in captured if not node.scopes and not node.from_param]

    def check(self) -> None:
        for rules, body, built in self._ops:
            if not is_same(built, self._traced(rules, body)):
                problem = f"{rules.name}.run draws random numbers, or reads Python state that has changed"
                raise InvalidValueError("forward", f"{problem}; pass those as inputs, or build the graph again")


def is_same(old: Outline, new: Outline) -> bool:
    if old is None or new is None:
        return old is new
    return old[0] == new[0] and all(map(_same_value, old[1], new[1]))


def _content(param: Any) -> Any:
    """Without the rules of inner functions, which are new objects at each call and have no part in the values."""
    if isinstance(param, Tape):
        return [(op.prim, op.inputs, op.types, [*map(_content, op.params)]) for op in param.equations], param.outputs
    if isinstance(param, Loop):
        return param._replace(body=_content(param.body))
    return None if isinstance(param, Rules) else param


def _same_value(a: Node, b: Node) -> bool:
    """A NumPy array becomes a new node each time that it is used."""
    if a is b or a.scopes or b.scopes or a.value is None or b.value is None or a.device is not CPU:
        return a is b and not a.scopes
    return bool(a.value.tobytes() == b.value.tobytes())

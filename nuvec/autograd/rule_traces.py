"""A compiled backward pass holds what users' rules read, such as a global rate. This tells when that has changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nuvec.base.devices import CPU
from nuvec.control.custom import CUSTOM
from nuvec.control.lists import split
from nuvec.control.loop import sub_tapes
from nuvec.graph.node import Node
from nuvec.graph.primitive import Applied, Nodes
from nuvec.graph.tape import Equation, Recording, Tape, trace

RuleOp = tuple[Equation, Tape]  # with the tape that it is in


def ops_with_rules(tape: Tape) -> Iterator[RuleOp]:
    for equation in tape.equations:
        if equation.prim is CUSTOM and (equation.params[1].jvp or equation.params[1].vjp):
            yield equation, tape
        elif equation.prim.multi:
            for inner in sub_tapes(equation.params):
                yield from ops_with_rules(inner)


def traced_rule(equation: Equation, tape: Tape) -> Recording | None:
    """None if it cannot be traced. If the pass needs it, that fault comes up there."""
    count, rules = len(equation.inputs), equation.params[1]

    def pulled(nodes: list[Node]) -> Nodes:
        inputs, results, cotangents = split(nodes, count, len(equation.types))
        wanted = [place < rules.arguments for place in range(count)]
        assert CUSTOM.vjp is not None
        return [node for node in CUSTOM.vjp(Applied(inputs, results, equation.params), cotangents, wanted) if node]

    try:
        return trace(rules.name, [*(tape.types[v] for v in equation.inputs), *equation.types * 2], pulled)
    except Exception:
        return None


def are_same(old: Sequence[Recording | None], new: Sequence[Recording | None]) -> bool:
    return all(
        a is b or (a and b and a.tape == b.tape and all(map(_same_value, a.captured, b.captured)))
        for a, b in zip(old, new, strict=True)
    )


def _same_value(a: Node, b: Node) -> bool:
    """A NumPy array becomes a new node each time that a rule uses it."""
    if a is b or a.scopes or b.scopes or a.value is None or b.value is None or a.device is not CPU:
        return a is b and not a.scopes
    return a.value.tobytes() == b.value.tobytes()  # type: ignore[no-any-return]

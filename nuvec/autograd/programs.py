"""Runs a graph's tape forwards and backwards. Graphs with equal tapes share their compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, TypeAlias

from nuvec._backends.cache import LARGE_ENTRY, Heat, cached, program_for
from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.errors import InvalidValueError, TraceError
from nuvec._core.control.custom import CUSTOM, Rules
from nuvec._core.control.lists import filled, split
from nuvec._core.control.loop import Loop, sub_tapes
from nuvec._core.graph.node import Node, Type, shared_type
from nuvec._core.graph.primitive import Applied, Flags, Nodes
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.sources import full
from nuvec._core.walks.reverse import Linearized
from nuvec._runtime.evaluate import emit_effect, interpret
from nuvec.autograd.user_ops import PYTHON, OpRules

Outline: TypeAlias = "tuple[Any, list[Node]] | None"  # a tape's content, and the nodes that it captured


def ops_with_rules(tape: Tape) -> Iterator[Equation]:
    """Users' rules and `Op`s may read any Python state, so a program traces these ops' rules again to compare."""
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


Runner: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]  # from dense values to dense values

MAX_COMPILED_OPS = 4000  # a longer tape runs op by op: planning it would take seconds


def runner(tape: Tape) -> Runner:
    if len({array_type.device for array_type in tape.types}) == 1 and len(tape.equations) <= 4 * MAX_COMPILED_OPS:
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

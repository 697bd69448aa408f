"""A tape is a graph frozen into a list. Variables are numbered: the inputs, then each equation's results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import attrs

from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.graph.node import OUTPUT, SMALL_OP, Node, Origin, Type, apply_multi, connect, outputs, placeholder
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.scope import Scope


class Equation(NamedTuple):
    prim: Primitive
    inputs: tuple[int, ...]
    params: tuple[Any, ...]
    types: tuple[Type, ...]
    origin: Origin | None = None
    effect: bool = False  # runs, in order, even if nothing uses its results
    line: str = ""

    @property
    def name(self) -> str:
        return self.prim.describe(self.params)

    def bind(self, inputs: Nodes) -> Node:
        """The same op on other nodes of the same types."""
        if self.prim.multi:
            node = apply_multi(self.prim, inputs, self.params, self.types)
        else:
            node = connect(self.prim, tuple(inputs), self.params, self.types[0])
        if self.origin is not None:
            node.origin = self.origin
        if self.line:
            node.line = self.line
        return node


@attrs.frozen(cache_hash=True, slots=False, repr=False)
class Tape:
    """Tapes compare by content, so that equal loop bodies share a program."""

    input_types: tuple[Type, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[int, ...]

    @cached_property
    def types(self) -> tuple[Type, ...]:
        return (*self.input_types, *(result for equation in self.equations for result in equation.types))

    @property
    def output_types(self) -> tuple[Type, ...]:
        return tuple(self.types[variable] for variable in self.outputs)

    @cached_property
    def has_effects(self) -> bool:
        return any(equation.effect for equation in self.equations)

    @cached_property
    def used(self) -> set[int]:
        """The variables that are outputs, or inputs of an op that has a derivative."""
        return {*self.outputs, *(v for equation in self.equations if equation.prim.jvp for v in equation.inputs)}

    @cached_property
    def live_inputs(self) -> dict[tuple[bool, ...], list[bool]]:
        """By the outputs that are used. The compiler fills it, and asks again at each level of nested loops."""
        return {}

    def without_effects(self) -> Tape:
        if not self.has_effects:
            return self
        kept = (e._replace(params=_without_effects(e.params), effect=False) for e in self.equations if e.types)
        return Tape(self.input_types, tuple(kept), self.outputs)

    def numbered(self) -> Sequence[tuple[Equation, range]]:
        """Each equation with the variables that it defines."""
        return self._numbered

    @cached_property
    def _numbered(self) -> list[tuple[Equation, range]]:
        first = len(self.input_types)
        return [(equation, range(first, first := first + len(equation.types))) for equation in self.equations]

    def with_outputs(self, variables: Iterable[int]) -> Tape:
        return Tape(self.input_types, self.equations, tuple(variables))

    def with_inputs(self, order: Sequence[int]) -> Tape:
        """The same tape with its inputs reordered."""
        moved = {old: new for new, old in enumerate(order) if old != new}
        if not moved:
            return self

        def renamed(variables: Sequence[int]) -> tuple[int, ...]:
            return tuple([moved.get(variable, variable) for variable in variables])

        equations = tuple(equation._replace(inputs=renamed(equation.inputs)) for equation in self.equations)
        return Tape(tuple(self.input_types[old] for old in order), equations, renamed(self.outputs))

    def run(
        self, inputs: Nodes, on_effect: Callable[[Node], None] | None = None, known: dict[int, Node] | None = None
    ) -> list[Node]:
        """A node for every variable; those in `known` are taken as given. Effects are dropped unless asked for."""
        values = list(inputs)
        for equation in (self if on_effect else self.without_effects()).equations:
            node = equation.bind([values[variable] for variable in equation.inputs])
            if equation.effect and on_effect is not None:
                on_effect(node)
            for result in outputs(node):
                values.append(known.get(len(values), result) if known else result)
        return values

    def replay(self, inputs: Nodes, on_effect: Callable[[Node], None] | None = None) -> list[Node]:
        values = self.run(inputs, on_effect)
        return [values[variable] for variable in self.outputs]


def _without_effects(params: tuple[Any, ...]) -> tuple[Any, ...]:
    """Strips the callbacks from a loop's or branch's tapes, so that a derivative's copy does not repeat them."""
    return tuple([param.without_effects() if hasattr(param, "without_effects") else param for param in params])


class Recording(NamedTuple):
    tape: Tape
    captured: list[Node]  # nodes from outside, which are the tape's last inputs
    values: list[Node]  # the node behind each variable


class Region(NamedTuple):
    body: list[Node]  # in the order they were made
    captured: list[Node]
    projections: dict[Node, list[Node]]  # the results that were picked from each `multi` node


def region(inputs: Nodes, results: Nodes, inside: Callable[[Node], bool], effects: Nodes = ()) -> Region:
    """The nodes between `inputs` and `results` for which `inside` holds."""
    seen, roots, found = set(inputs), set(effects), Region([], [], {})
    body, captured, projections = found
    pending = [*reversed(results), *effects]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.prim is OUTPUT and node.inputs and (node.inputs[0] in roots or inside(node.inputs[0])):
            projections.setdefault(node.inputs[0], []).append(node)
        elif node in roots or (node.prim is not OUTPUT and inside(node)):
            body.append(node)
        else:
            captured.append(node)
            continue
        pending += reversed(node.inputs)
    body.sort(key=attrgetter("serial"))
    return found


def frozen(found: Region, values: list[Node], number: dict[Node, int], results: Nodes, effects: Nodes = ()) -> Tape:
    """`values` has the node behind each input, and `number` the variable of each node. Both gain the rest."""
    input_types, roots, equations = tuple(node.type for node in values), set(effects), []
    for node in found.body:
        arguments = tuple([number[source] for source in node.inputs])
        if node.prim.multi:
            number.update((picked, len(values) + picked.params[0]) for picked in found.projections.get(node, ()))
            values += outputs(node)
        else:
            number[node] = len(values)
            values.append(node)
        types = node.types if node.prim.multi else (node.type,)
        params = _without_effects(node.params) if node.prim.multi and node not in roots else node.params
        equations.append(Equation(node.prim, arguments, params, types, node.origin, node in roots, node.line))
    return Tape(input_types, tuple(equations), tuple(number[node] for node in results))


def record(inputs: Nodes, results: Nodes, inside: Callable[[Node], bool], effects: Nodes = ()) -> Recording:
    """Freeze the nodes between `inputs` and `results` for which `inside` holds, in the order they were made."""
    found = region(inputs, results, inside, effects)
    values = [*inputs, *found.captured]
    tape = frozen(found, values, {node: variable for variable, node in enumerate(values)}, results, effects)
    return Recording(tape, found.captured, values)


def depends_on(scope: Scope) -> Callable[[Node], bool]:
    return lambda node: scope in node.scopes


def made_in(scope: Scope) -> Callable[[Node], bool]:
    """Tests for the scope's nodes, and its ops on captured arrays, which a branch that is not taken must not run."""

    def inside(node: Node) -> bool:
        if scope in node.scopes or node.prim.is_source:
            return True
        if node.prim.once:  # a checkpoint takes its results as inputs
            return False
        is_pending = node.serial > scope.start and node.value is None and bool(node.inputs)
        is_leaf = node.owner is not None or node.meta.leaf is not None or node.prim is SMALL_OP
        return is_pending and not is_leaf and all(source.device is node.device for source in node.inputs)

    return inside


@context.restoring
def trace(name: str, types: Sequence[Type], function: Callable[[list[Node]], Nodes]) -> Recording:
    """The tape of a function on nodes. The function reports its effects with `keep_effect`."""
    with Scope(name, abstract=True) as scope:
        inputs = [placeholder(scope, result) for result in types]
        return record(inputs, function(inputs), made_in(scope), scope.effects)


def keep_effect(node: Node) -> None:
    """Append an op to the innermost scope's effects. Outside of any, it runs only if its results are needed."""
    if context.scopes:
        context.scopes[-1].on_effect(node)

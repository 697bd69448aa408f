"""Runs a function on real values while following what it does with some of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import InvalidTypeError, TraceError, user_line
from nuvec._core.base.iterators import reachable
from nuvec._core.control.lists import pick, split
from nuvec._core.graph.node import BY_GRADIENT, OUTPUT, Node
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import NO_SCOPES, Scope, UserScope, still_open
from nuvec._core.graph.tape import depends_on, record
from nuvec._core.primitives.views import enter, stop_gradient
from nuvec._core.walks.activity import active_variables, differentiating_scope
from nuvec._frontend.arrays.array import Param
from nuvec._frontend.transforms.compiling.tracing import Recorder
from nuvec._frontend.trees.changes import WorkingCopy
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._runtime.evaluate import emit_effect


def is_differentiable(leaf: Any, node: Node) -> bool:
    return is_inexact(node.dtype) and not (isinstance(leaf, Param) and leaf.frozen)


class Followed:
    """One call of `function(tree)` on a copy of `argument`'s tree, and its tape.

    The tape goes from the followed leaves and what was captured to the leaves of the result, of the auxiliary result,
    and of the changes to the argument.
    """

    @context.restoring
    def __init__(
        self,
        function: Callable[[Any], Any],
        argument: Flat,
        *,
        follows: Callable[[Any, Node], bool] = is_differentiable,
        has_aux: bool = False,
        has_own_rules: bool = False,
        inside: Callable[[Scope], Callable[[Node], bool]] = depends_on,
        numbers: tuple[type, ...] = (float, complex),
    ) -> None:
        name = argument.op_name
        self.argument, self.originals = argument, argument.nodes()
        pairs = zip(argument.leaves, self.originals, strict=True)
        self.is_followed = [node.error is None and follows(leaf, node) for leaf, node in pairs]
        with UserScope(name, abstract=False, on_effect=emit_effect) as scope:
            self.scope = scope
            scope.differentiates, scope.has_own_rules = follows is is_differentiable, has_own_rules
            nodes = [enter(scope, x) if flag else x for x, flag in zip(self.originals, self.is_followed, strict=True)]
            copy = WorkingCopy(argument, argument.structure, nodes)
            result, aux = function(copy.tree), None
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    found = f"a {type(result).__name__}"
                    raise InvalidTypeError(
                        name, f"with has_aux=True the function must return (value, aux), not {found}"
                    )
                result, aux = result
            self.result, self.aux = Flat(result, name, numbers=numbers), Flat(aux, name)
            self._changes, changed = copy.changes()
            self.outputs = [*self.result.nodes(), *self.aux.nodes(), *changed]
            self.tape, self.captured, self.values = record(pick(nodes, self.is_followed), self.outputs, inside(scope))
        self.results = self.outputs[: len(self.result.leaves)]
        self.inputs = [*pick(self.originals, self.is_followed), *self.captured]  # the tape's, as nodes outside
        for node in self.values[: sum(self.is_followed)] + self.values[len(self.tape.input_types) :]:
            if node.value is not None and not still_open(node.scopes):  # read on the way; the tape has its history
                node.inputs, node.scopes = (), NO_SCOPES

    def padded(self, per_result: Sequence[Any]) -> list[Any]:
        return [*per_result, *[None] * (len(self.outputs) - len(per_result))]

    def finish(self, outputs: Nodes | None = None, *, detach: bool = True) -> tuple[Any, Any]:
        """Write the changes back, and give the result and the auxiliary result."""
        self.values = []  # the results may be evaluated now, and should be free to drop what they no longer need
        results, aux, changed = split(outputs or self.outputs, len(self.result.leaves), len(self.aux.leaves))
        self._changes.apply(self.argument.objects, [stop_gradient(node) if detach else node for node in changed])
        return self.result.rebuilt(results), self.aux.rebuilt(aux)


def refuse_bypassed_argument(followed: Followed) -> None:
    """Catches a loss that reads the model by its global name instead of its argument, whose gradient would be zeros.

    It raises if the result depends on a leaf from outside only: on a `Param`, or on any leaf if it uses none.
    A leaf that is read both ways is a constant on the outer way, as the old policy is in a trust region.
    """
    tape, count = followed.tape, sum(followed.is_followed)
    used = {*tape.outputs, *(variable for equation in tape.equations for variable in equation.inputs)}
    if not followed.captured or used.issuperset(range(count)):
        return
    uses_none = used.isdisjoint(range(count))
    places = pick(range(len(followed.originals)), followed.is_followed)
    suspects = {}
    for variable, place in enumerate(places):
        node, is_param = followed.originals[place], isinstance(followed.argument.leaves[place], Param)
        # Nested derivatives of one plain array are meant: the outer one takes the path that the inner one misses.
        if variable not in used and (is_param or (uses_none and differentiating_scope(node) is None)):
            suspects[node if node.meta.leaf is None else id(node.meta.leaf)] = place
    params = [place for place in suspects.values() if isinstance(followed.argument.leaves[place], Param)]
    twins = context.recorder.as_arguments() if isinstance(context.recorder, Recorder) else {}
    for source in _sources(followed) if suspects else ():
        node = twins.get(source, source)
        place = suspects.get(node if node.meta.leaf is None else id(node.meta.leaf), -1)
        if place < 0 and uses_none and params and _lost_its_history(node, followed.scope.start):
            place = params[0]
        if place >= 0:
            path = followed.argument.paths[place]
            what = f"{shown(path)} of its argument" if path else "its argument"
            problem = f"the function ignores {what}, and reads that array by a global or closure name instead"
            fix = "use the argument, or nv.stop_gradient if it is meant as a constant"
            raise TraceError(followed.scope.name, f"{problem}, so its gradient would be zero; {fix}", user_line())


def _lost_its_history(node: Node, start: int) -> bool:
    """Whether the function computed it from some `Param`s, and evaluated it or got it from a compiled call."""
    is_new = not 0 < node.serial < start
    return is_new and node.from_param == BY_GRADIENT and node.owner is None and not node.inputs


def _sources(followed: Followed) -> list[Node]:
    """The nodes outside the tape through which a derivative of the results would flow."""
    tape, count = followed.tape, sum(followed.is_followed)
    active, needed = active_variables(tape, [True] * len(tape.input_types)), set(tape.outputs[: len(followed.results)])
    for equation, results in reversed(list(tape.numbered())):
        if any(variable in needed and active[variable] for variable in results):
            needed.update(equation.inputs)

    def sources(node: Node) -> Nodes:
        is_op = node.owner is None and node.meta.leaf is None and (node.prim.jvp is not None or node.prim is OUTPUT)
        return node.inputs if is_op and node.serial > followed.scope.start else ()

    return list(reachable([node for v, node in enumerate(followed.captured, count) if v in needed][::-1], sources))

"""Catches a loss that reads the model by its global name instead of its argument, whose gradient would be zeros."""

from __future__ import annotations

from nuvec._core.base.context import context
from nuvec._core.base.errors import TraceError, user_line
from nuvec._core.control.lists import pick
from nuvec._core.graph.node import BY_GRADIENT, OUTPUT, Node
from nuvec._core.walks.activity import active_variables, differentiating_scope
from nuvec._frontend.arrays.array import Param
from nuvec._frontend.transforms.compiling.recorder import Recorder
from nuvec._frontend.transforms.followed import Followed
from nuvec._frontend.trees.nodes import shown


def refuse_bypassed_argument(followed: Followed) -> None:
    """Raises if the result depends on a leaf from outside only: on a `Param`, or on any leaf if it uses none.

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
    return is_new and node.from_param == BY_GRADIENT and node.meta.owner is None and not node.inputs


def _sources(followed: Followed) -> list[Node]:
    """The nodes outside the tape through which a derivative of the results would flow."""
    tape, count = followed.tape, sum(followed.is_followed)
    active, needed = active_variables(tape, [True] * len(tape.input_types)), set(tape.outputs[: len(followed.results)])
    for equation, results in reversed(list(tape.numbered())):
        if any(variable in needed and active[variable] for variable in results):
            needed.update(equation.inputs)
    found = [node for variable, node in enumerate(followed.captured, count) if variable in needed]
    seen = set(found)
    for node in found:
        is_leaf = node.meta.owner is not None or node.meta.leaf is not None
        is_op = not is_leaf and (node.prim.jvp is not None or node.prim is OUTPUT)
        if is_op and node.serial > followed.scope.start:
            found += (fresh := [source for source in dict.fromkeys(node.inputs) if source not in seen])
            seen.update(fresh)
    return found

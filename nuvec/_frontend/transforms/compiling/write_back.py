"""Generates the lines that build a call's result and put its changes in the state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nuvec._core.graph.node import BY_GRADIENT
from nuvec._frontend.transforms.compiling.guards import Guards
from nuvec._frontend.transforms.compiling.inputs import Input
from nuvec._frontend.transforms.compiling.source import Source, indented
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.transforms.keys import MASK, key_source
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.nodes import ARRAY, FROZEN_PARAM, Leaf, Same, Static, Structure
from nuvec._frontend.trees.statics import is_immutable, private_copy
from nuvec._runtime.evaluate import to_host


def write_back(
    source: Source, trace: Trace, guards: Guards, inputs: Sequence[Input], nodes: Sequence[str]
) -> tuple[list[str], str]:
    """Adds the lines that build all that is new. Gives those that put it in place, which may be repeated, and the
    result's expression.
    """
    objects, changes, known = guards.objects, trace.changes, list(guards.objects)
    results = zip(nodes, trace.result_marks, strict=False)
    changed = zip(nodes[trace.result_leaves :], [*(False for _ in changes.written), *changes.marks], strict=False)
    if trace.result_leaves and (trace.hides_params or trace.plain_inputs):  # a node may be used again, so each is set
        handles = [inputs[place].handle for place in trace.plain_inputs]
        tests = [f"type({handle}) is Array and {handle}._node.from_param == {BY_GRADIENT}" for handle in handles]
        is_from_param = "True" if trace.hides_params else " or ".join(tests)
        marked = "".join(f"{node}.from_param = " for node in nodes[: trace.result_leaves])
        source.add(f"{marked}{BY_GRADIENT} if ({is_from_param}) and not context.no_grad else 0")
    writes = [f"{objects[number]}._node = {next(changed)[0]}" for number in changes.written]
    for number, part in changes.refilled:
        values = source.bind(f"[{', '.join([_build(source, child, changed, known) for child in part.children])}]")
        writes.append(f"{source.constant(part.kind.refill)}({objects[number]}, {source.constant(part.keys)}, {values})")
    writes += [f"{objects[number]}.frozen = {flag}" for number, flag in changes.frozen]
    if trace.distance != 0:
        keys = source.bind(f"{source.constant(key_source)}()")
        if trace.distance is None:
            position = source.bind(f"int({source.constant(to_host)}({nodes[-1]}))")
            writes.append(f"{keys}.base, {keys}.offset = None, {position}")
        else:
            writes.append(f"{keys}.offset = {source.bind(f'({keys}.offset + {trace.distance}) & {MASK}')}")
    return writes, source.bind(_build(source, trace.result, results, []))


def conflict_checks(source: Source, trace: Trace, guards: Guards, inputs: Sequence[Input]) -> list[str]:
    """The lines that raise if another thread has changed what the step is about to replace."""
    lent = {handle for handle, _ in guards.spare}
    replaced = [x for x in inputs if x.node or x.handle in lent]
    handles, values = ", ".join(x.handle for x in replaced), ", ".join(x.value for x in replaced)
    lines = [f"{source.constant(commits.require_values)}([{handles}], [{values}], {'loan' if lent else None})"]
    if not lent:
        moved = [f"{x.handle}._node is not {x.node}" for x in replaced]
        lines = [f"if {' or '.join([*moved, source.constant(commits.claims)])}:", *indented(lines)]
    for number, part in trace.changes.refilled:
        given = f"{guards.objects[number]}, {source.constant(part.kind)}, [{', '.join(guards.children[number])}]"
        lines.append(f"{source.constant(commits.require_children)}({given})")
    return lines


def _build(source: Source, part: Structure, nodes: Iterator[tuple[str, bool]], known: list[str]) -> str:
    if isinstance(part, Same):
        return known[part.number]
    if isinstance(part, Static):
        value = source.constant(part.value)
        return value if is_immutable(part.value) else f"{source.constant(private_copy)}({value})"
    if isinstance(part, Leaf):
        known.append(
            handle := source.bind(f"{source.constant(object.__new__)}({'Array' if part is ARRAY else 'Param'})")
        )
        node, is_marked = next(nodes)
        source.add(f"{handle}._node = {node}", *[f"{handle}._in_place = True"] * is_marked)
        if part is not ARRAY:
            source.add(f"{handle}.frozen = {part is FROZEN_PARAM}")
        return handle
    number = len(known)
    known.append("")
    values = "".join([f"{_build(source, child, nodes, known)}, " for child in part.children])
    general = f"{source.constant(part.kind.build)}({source.constant(part.keys)}, [{values}])"
    known[number] = source.bind(f"({values})" if part.kind.cls is tuple else general)
    return known[number]

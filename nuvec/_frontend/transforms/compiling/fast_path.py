"""Generates straight-line Python that repeats one trace: guards, one native call, and the write-back.

It is an optimisation only. Whenever a guard fails, the general path decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nuvec._backends.host_memory import allocate
from nuvec._core.base.errors import Error
from nuvec._core.base.sizes import is_symbolic
from nuvec._core.graph.node import BY_GRADIENT, Node, shared_type
from nuvec._frontend.transforms.compiling.calls import FlatCall
from nuvec._frontend.transforms.compiling.guards import Guards
from nuvec._frontend.transforms.compiling.source import Source, indented
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.transforms.keys import MASK, key_source
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.flat import ARRAY, FROZEN_PARAM, Leaf, Same, Static, Structure
from nuvec._frontend.trees.statics import is_immutable, private_copy
from nuvec._runtime.donation import Donation
from nuvec._runtime.evaluate import to_host
from nuvec._runtime.native_calls import node_call


def generate(
    trace: Trace, call: FlatCall, calls: list[int], failed: Callable[[Trace, Any], Any]
) -> tuple[list[str], dict[str, Any]]:
    """A function's body, and its globals. It returns for a hit, which it counts in `calls`, and runs on for a miss.

    The arguments are `v0`, `v1` and so on, `rest` and `options`. An error goes to `failed`.
    """
    source = Source()
    source.names |= {"Node": Node, "Error": Error, "trace": trace, "failed": failed}
    source.names |= {"calls": calls, "last_use": trace.last_use}
    guards = Guards(source, trace, call)
    checks, parameters = source.take_lines(), guards.parameters
    # A miss clears these, or they would keep another trace from writing in place.
    held = ["node", *(source.variables[len(parameters) :] if call.mutates else ())]
    body = [
        *_reporting_errors(checks),
        "except (Miss, AttributeError, LookupError, TypeError, ValueError):",
        "    pass",
        "else:",
        *indented(["last_use.call = calls[0] = calls[0] + 1", *_step(source, trace, guards)]),
        f"{' = '.join(held)} = None",
    ]
    return body, source.names


def _step(source: Source, trace: Trace, guards: Guards) -> list[str]:
    """All that can fail comes before the first write to the state. Once that is made, so are the others."""
    nodes = _run(source, trace, guards, [x.value for x in guards.inputs])
    writes, result = _write_back(source, trace, guards, nodes)
    if trace.changes.refilled:  # these writes are calls, which Ctrl-C can cut
        writes = _on_any_exception(writes, *writes)
    if trace.changes.numbers():
        ending = ["donation.taken = donation.arrays = ()"] if guards.donatable else []
        commit = [*_conflict_checks(source, trace, guards), *ending, *writes]
        writes = [f"with {source.constant(commits.LOCK)}:", *indented(commit)]
    if not guards.donatable:
        return [*_reporting_errors(source.take_lines()), *writes, f"return {result}"]
    run = _on_any_exception(
        [*_reporting_errors(source.take_lines(), "donation.cancel()"), *writes], "donation.cancel()"
    )
    locked = indented([*run, f"return {result}"])
    donation = f"donation = {source.constant(Donation)}({guards.sized or 'trace'}.program)"
    return ["node = None", donation, "with donation.lock:", *locked]


def _reporting_errors(lines: Sequence[str], *undo: str) -> list[str]:
    handler = indented([*undo, "return failed(trace, error)"])
    return ["try:", *indented(lines), "except (Error, MemoryError) as error:", *handler]


def _on_any_exception(lines: Sequence[str], *repair: str) -> list[str]:
    return ["try:", *indented(lines), "except BaseException:", *indented([*repair, "raise"])]


def _run(source: Source, trace: Trace, guards: Guards, inputs: Sequence[str]) -> list[str]:
    """Runs the program, and gives the variables of its results' nodes."""
    program, sized = guards.program, guards.sized
    types = [
        f"{sized}.output_types[{place}]" if is_symbolic(array_type) else source.constant(shared_type(array_type))
        for place, array_type in enumerate(trace.output_types)
    ]
    if not (guards.donatable or sized) and (native := node_call(program)) is not None:
        pooled = [source.bind(f"{source.constant(allocate)}(*{source.constant(kind)})") for kind in native.pooled]
        arrays = [*inputs, *pooled]
        made = source.unpack(f"{source.constant(native.call)}({', '.join(arrays)})", native.returned)
        places = zip(native.results, types, strict=True)
        return [_node(source, arrays[n], t) if n < len(arrays) else made[n - len(arrays)] for n, t in places]
    call = f"{f'{sized}.program.run' if sized else source.constant(program.run)}([{', '.join(inputs)}])"
    if guards.donatable:
        pairs = zip(guards.donatable, program.plan.reuses, strict=True)
        flags = [f"{unshared} and donation.take({handle}, id({inputs[x.input]}))" for (handle, unshared), x in pairs]
        call = f"donation.run([{', '.join(flags)}], [{', '.join(inputs)}])"
    return [_node(source, value, t) for value, t in zip(source.unpack(call, len(types)), types, strict=True)]


def _node(source: Source, value: str, array_type: str) -> str:
    node = source.bind("Node()")
    source.add(f"{node}.type = {node}.ready = {array_type}", f"{node}.value = {value}")
    return node


def _write_back(source: Source, trace: Trace, guards: Guards, nodes: Sequence[str]) -> tuple[list[str], str]:
    """Adds the lines that build all that is new. Gives those that put it in place, which may be repeated, and the
    result's expression.
    """
    objects, changes, known = guards.objects, trace.changes, list(guards.objects)
    results = zip(nodes, trace.result_marks, strict=False)
    changed = zip(nodes[trace.result_leaves :], [*(False for _ in changes.written), *changes.marks], strict=False)
    if trace.result_leaves and (trace.hides_params or trace.plain_inputs):  # a node may be used again, so each is set
        handles = [guards.inputs[place].handle for place in trace.plain_inputs]
        tests = [f"type({handle}) is Array and {handle}._node.from_param == {BY_GRADIENT}" for handle in handles]
        is_from_param = "True" if trace.hides_params else " or ".join(tests)
        marked = "".join(f"{node}.from_param = " for node in nodes[: trace.result_leaves])
        source.add(f"{marked}{BY_GRADIENT} if ({is_from_param}) and not context.no_grad else 0")
    writes = [f"{objects[number]}._node = {next(changed)[0]}" for number in changes.written]
    for number, part in changes.refilled:
        values = source.bind(f"[{', '.join([_build(source, child, changed, known) for child in part.children])}]")
        writes.append(f"{source.constant(part.kind.refill)}({objects[number]}, {source.constant(part.keys)}, {values})")
    writes += [f"{objects[number]}.frozen = {flag}" for number, flag in changes.frozen]
    distance = f"{guards.sized}.distance" if is_symbolic(trace.distance) else trace.distance
    if distance != 0:
        keys = source.bind(f"{source.constant(key_source)}()")
        if trace.distance is None:
            position = source.bind(f"int({source.constant(to_host)}({nodes[-1]}))")
            writes.append(f"{keys}.base, {keys}.offset = None, {position}")
        else:
            writes.append(f"{keys}.offset = {source.bind(f'({keys}.offset + {distance}) & {MASK}')}")
    return writes, source.bind(_build(source, trace.result, results, []))


def _conflict_checks(source: Source, trace: Trace, guards: Guards) -> list[str]:
    """The lines that raise if another thread has changed what the step is about to replace."""
    donated = {handle for handle, _ in guards.donatable}
    replaced = [x for x in guards.inputs if x.node or x.handle in donated]
    handles, values = ", ".join(x.handle for x in replaced), ", ".join(x.value for x in replaced)
    lines = [f"{source.constant(commits.require_values)}([{handles}], [{values}], {'donation' if donated else None})"]
    if not donated:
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

"""Generates straight-line Python that repeats one trace: guards, one native call, and the write-back.

It is an optimisation only. Whenever a guard fails, the general path decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from nuvec._backends.cpu.program import CpuProgram
from nuvec._backends.cpu.runtime.memory import allocate
from nuvec._core.base.errors import Error
from nuvec._core.graph.node import Node, Type, shared_type
from nuvec._frontend.transforms.compiling.calls import Call
from nuvec._frontend.transforms.compiling.direct_call import direct_call, giving_nodes
from nuvec._frontend.transforms.compiling.guards import Guards
from nuvec._frontend.transforms.compiling.inputs import Input, read_inputs
from nuvec._frontend.transforms.compiling.loans import Loan
from nuvec._frontend.transforms.compiling.source import Source, indented
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.transforms.compiling.write_back import conflict_checks, write_back
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.kinds import UNSET

_HELPERS = {
    "Node": Node,
    "Error": Error,
    "missed": lambda args, options: UNSET,
    "given": lambda *args: tuple([arg for arg in args if arg is not UNSET]),
}


class FastCall(NamedTuple):
    trace: Trace
    call: Callable[..., Any]  # hands a miss to the general path
    attempt: Callable[..., Any]  # gives UNSET for a miss


def fast_call(trace: Trace, call: Call, owner: Any) -> FastCall:
    """`owner` has `_hits`, `_direct_hits`, `_general_call(args, options)` and `_failed_call(trace, error)`."""
    if trace.fast_call is None:
        attempt = _generate(trace, call, owner)
        scope = attempt.__globals__ | {"missed": owner._general_call}
        general = FunctionType(attempt.__code__.replace(), scope, None, attempt.__defaults__)
        trace.fast_call = FastCall(trace, direct_call(trace, general, owner._direct_hits), attempt)
    return trace.fast_call  # type: ignore[no-any-return]


def _generate(trace: Trace, call: Call, owner: Any) -> Callable[..., Any]:
    source = Source()
    guards = Guards(source, trace, call)
    inputs = read_inputs(source, trace, call, guards)
    checks, parameters = source.take_lines(), guards.parameters
    # A miss clears these, or they would keep another trace from writing in place.
    held = ["node", *(source.variables[len(parameters) :] if call.mutates else ())]
    named = "".join(f"{name}=UNSET, " for name in parameters) + "/, " * bool(parameters)
    body = [
        *_reporting_errors(checks),
        "except (Miss, AttributeError, LookupError, TypeError, ValueError):",
        "    pass",
        "else:",
        *indented(["owner._hits += 1", *_step(source, trace, guards, inputs)]),
        f"{' = '.join(held)} = None",
        f"return missed(given({', '.join(parameters)}) + rest, options)",
    ]
    text = "\n".join([f"def call({named}*rest, **options):", *indented(body)])
    scope = {**_HELPERS, **source.names, "owner": owner, "trace": trace}
    exec(compile(text, "<nuvec compiled call>", "exec"), scope)
    return scope["call"]  # type: ignore[no-any-return]


def _step(source: Source, trace: Trace, guards: Guards, inputs: Sequence[Input]) -> list[str]:
    """All that can fail comes before the first write to the state. Once that is made, so are the others."""
    nodes = _run(source, trace, guards, [x.value for x in inputs])
    writes, result = write_back(source, trace, guards, inputs, nodes)
    if trace.changes.refilled:  # these writes are calls, which Ctrl-C can cut
        writes = _on_any_exception(writes, *writes)
    if trace.changes.numbers():
        ending = ["loan.lent = loan.arrays = ()"] if guards.spare else []
        commit = [*conflict_checks(source, trace, guards, inputs), *ending, *writes]
        writes = [f"with {source.constant(commits.LOCK)}:", *indented(commit)]
    if not guards.spare:
        return [*_reporting_errors(source.take_lines()), *writes, f"return {result}"]
    run = _on_any_exception([*_reporting_errors(source.take_lines(), "loan.cancel()"), *writes], "loan.cancel()")
    locked = indented([*run, f"return {result}"])
    return ["node = None", f"loan = {source.constant(Loan)}(trace.program)", "with loan.lock:", *locked]


def _reporting_errors(lines: Sequence[str], *undo: str) -> list[str]:
    handler = indented([*undo, "return owner._failed_call(trace, error)"])
    return ["try:", *indented(lines), "except (Error, MemoryError) as error:", *handler]


def _on_any_exception(lines: Sequence[str], *repair: str) -> list[str]:
    return ["try:", *indented(lines), "except BaseException:", *indented([*repair, "raise"])]


def _run(source: Source, trace: Trace, guards: Guards, inputs: Sequence[str]) -> list[str]:
    """Runs the program, and gives the variables of its results' nodes."""
    program, types = trace.program, trace.tape.output_types
    assert program is not None
    if isinstance(program, CpuProgram) and not guards.spare:
        pooled = [source.bind(f"{source.constant(allocate)}(*{source.constant(kind)})") for kind in program.pooled]
        arrays = [*inputs, *pooled]
        made = source.unpack(f"{source.constant(giving_nodes(program))}({', '.join(arrays)})", program.returned)
        places = zip(program.results, types, strict=True)
        return [_node(source, arrays[n], kind) if n < len(arrays) else made[n - len(arrays)] for n, kind in places]
    call = f"{source.constant(program.run)}([{', '.join(inputs)}])"
    if guards.spare:
        pairs = zip(guards.spare, program.plan.reuses, strict=True)
        flags = [f"{unshared} and loan.take({handle}, id({inputs[x.input]}))" for (handle, unshared), x in pairs]
        call = f"loan.run([{', '.join(flags)}], [{', '.join(inputs)}])"
    return [_node(source, value, kind) for value, kind in zip(source.unpack(call, len(types)), types, strict=True)]


def _node(source: Source, value: str, kind: Type) -> str:
    node = source.bind("Node()")
    source.add(f"{node}.type = {node}.ready = {source.constant(shared_type(kind))}", f"{node}.value = {value}")
    return node

"""Uncompiled evaluation: ops run in the order they were made, and each value is freed when it is dead."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from nuvec._backends.backend import backend_for
from nuvec._backends.cache import entries, entry_for
from nuvec._compiler.simplify import can_make_nan
from nuvec._core.base.context import context, profiling_threads, threads_off_fast_path
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import NumpyArray, is_inexact
from nuvec._core.base.errors import DeviceError, Error, TraceError, refused_memory, user_line
from nuvec._core.base.limits import CHECKED_BYTES, require_capacity
from nuvec._core.control.foreign import CALLBACK
from nuvec._core.control.loop import has_effects
from nuvec._core.graph.node import LARGE_WEIGHT, NO_VALUE, OUTPUT, Node, data, shared_type
from nuvec._core.graph.param_history import note_history
from nuvec._core.graph.scope import NO_SCOPES, VARIABLES, innermost_abstract, still_open
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import ENTER, TRANSFER
from nuvec._runtime import fusing
from nuvec._runtime.overwriting import PARTIAL_OPS, compute_part, detach
from nuvec._runtime.runners import op_runner
from nuvec._runtime.unread import overdue

_SERIAL = attrgetter("serial")

# Running in a copy of this context keeps NumPy from warning, at a tenth of the cost of `np.errstate`.
_silent = contextvars.Context()
_silent.run(np.seterr, all="ignore")


def require_readable(node: Node) -> None:
    for scope in still_open(node.scopes):
        if scope.abstract:
            raise TraceError(
                scope.name,
                "the value of a traced array cannot be read (by `if`, `.item()`, NumPy or a shape that depends on it); "
                "use nv.where or nv.cond to choose, nv.debug.print to look, or return the array",
                user_line(),
            )


def evaluate(roots: Iterable[Node]) -> None:
    """Give the nodes their values. A failure sticks to every pending node that depends on it, and is raised."""
    wanted = []
    for root in roots:
        if root.value is None:
            wanted.append(root)
            if root.scopes:
                require_readable(root)
            if root.runner is None and root.type.device is CPU:
                require_capacity(root.type.nbytes)
    (pending, large_bytes), timings = _pending(wanted), context.timings if profiling_threads else None
    order = sorted(pending, key=_SERIAL, reverse=True)
    fusions = fusing.take_fusions(order, pending, large_bytes) if large_bytes >= fusing.MIN_FUSED_BYTES else None
    while order:
        node = order.pop()
        inputs, fusion = pending.pop(node), fusions and fusions.pop(node, None)
        if timings is None or node.prim is OUTPUT or node.prim is ENTER:
            _settle(node, inputs, fusion)
        else:
            with timings.uncompiled(_describe(node, inputs), node.line):
                _settle(node, inputs, fusion)
    for root in wanted:
        if root.error is not None:
            raise root.error.fresh()


def evaluate_one(node: Node) -> None:
    """`evaluate([node])`, without the walk and the checks if all that is left to do is this small, plain op."""
    inputs = node.inputs
    is_plain = inputs and node.value is None and node.error is None and not (node.scopes or profiling_threads)
    if is_plain and (node.runner is not None or node.type.nbytes < CHECKED_BYTES):
        _settle(node, inputs)
    if node.value is None:
        evaluate([node])


def _pending(roots: Sequence[Node]) -> tuple[dict[Node, tuple[Node, ...]], int]:
    """The nodes with their inputs, which another thread may drop meanwhile, and the bytes of the large temporaries."""
    found: dict[Node, tuple[Node, ...]] = {}
    stack, large_bytes = [*roots], 0
    while stack:
        node = stack.pop()
        inputs = node.inputs
        if node.value is None and node.error is None and node not in found:
            found[node] = inputs
            for source in inputs:
                if source.value is None:
                    stack.append(source)
                    if source.runner is None and source.weight >= LARGE_WEIGHT and not source.prim.view:
                        large_bytes += source.type.nbytes
    return found, large_bytes


def _describe(node: Node, inputs: tuple[Node, ...]) -> str:
    return f"{node.prim.describe(node.params)} of {' and '.join(str(x.shape) for x in inputs[:3] or [node])}"


def _settle(node: Node, inputs: tuple[Node, ...], fusion: Any = None) -> None:
    """Gives the node its value or its error, unless an input is still pending."""
    values = []
    for source in fusion.operands if fusion else inputs:
        if (value := source.value) is None:
            if source.error is not None:
                node.error = source.error
            return
        values.append(value)
    try:
        if fusion:
            node.value, node.weight = _silent.copy().run(fusion.runner, *values), node.type.nbytes
        elif (runner := node.runner) is not None:
            node.value = value = _silent.copy().run(runner, *values)
            node.weight = value.nbytes
        elif node.prim in PARTIAL_OPS and compute_part(node, inputs, values):
            node.weight = node.type.nbytes
        else:
            signature = [node.prim, node.params, node.type]
            for source in inputs:
                signature.append(source.type)
            key = tuple(signature)
            if node.prim.multi or node.origin is not None or not (entry := entries.get(key)) or not entry.value:
                node.value, node.weight = _compute(node, inputs, key), node.type.nbytes
            else:
                (runner, weight), entry.age = entry.value, 0
                node.value, node.weight = _silent.copy().run(runner, *values), weight
    except DeviceError:
        raise  # says nothing about the value: there may be room next time
    except Error as error:
        node.error = error.fresh()
        return
    except MemoryError as error:
        raise refused_memory(node.prim.name, error) from None
    node.weighed = False
    if not node.scopes:
        if not node.from_param:
            node.inputs = ()
        elif not (node.prim.view and inputs[0].owner):  # a view of a Param keeps its memory alive anyway
            for fused in fusion.fused if fusion else ():
                note_history(fused, fused.inputs)
            note_history(node, inputs)
            node.inputs = ()
    elif node.prim is not CONSTANT and not still_open(node.scopes):  # `grad` still needs the inputs
        node.inputs, node.scopes = (), NO_SCOPES


def _compute(node: Node, inputs: tuple[Node, ...], key: tuple[Any, ...]) -> Any:
    """An op that is new, is watched for NaN, or needs more than a runner."""
    prim, values = node.prim, [source.value for source in inputs]
    if prim is OUTPUT:
        return values[0][node.params[0]]
    if prim is NO_VALUE:
        raise TraceError("eval_shape", "its results have a shape and a dtype, but no value")
    if prim is TRANSFER:
        return backend_for(node.device).from_host(to_host(inputs[0]), node.type)
    if prim is CALLBACK:
        node.params[0](*(np.array(to_host(source)) for source in inputs))
        return ()
    if prim.inlined:
        return interpret(node.params[0], values)
    types = node.types if prim.multi else (node.type,)
    equation = Equation(prim, (), node.params, types, None, prim.multi and has_effects(node))
    backend = backend_for(node.type.device)
    runner = op_runner(equation, [source.type for source in inputs], node.type.device)
    if prim.multi:  # it may call back to code that needs the caller's context
        with np.errstate(all="ignore"):
            results = tuple(runner(*values))
    else:
        entry_for(key).value = runner, node.type.nbytes
        results = (_silent.copy().run(runner, *values),)
    if node.origin is not None and can_make_nan(prim):
        for value, array_type in zip(results, types, strict=True):
            if is_inexact(array_type.dtype) and np.isnan(backend.to_host(value, array_type)).any():
                raise node.origin.nan_failure(equation.name).error(0)
    return results if prim.multi else results[0]


def emit_effect(node: Node) -> None:
    """Run an op that has effects: in its turn in the trace that is being made, or else now."""
    scope = innermost_abstract()
    if scope is None:
        evaluate([node])
        if VARIABLES in node.scopes:
            VARIABLES.on_read(node, "callback")
    else:
        scope.effects.append(node)


def interpret(tape: Tape, inputs: Sequence[Any], *, dense: bool = False) -> tuple[Any, ...]:
    """Run a tape op by op. With `dense`, the results are laid out as a program's are."""
    results = tape.replay(list(map(data, inputs, tape.input_types)), lambda node: evaluate([node]))
    evaluate(results)
    return tuple(dense_values(results) if dense else [result.value for result in results])


def to_host(node: Node) -> NumpyArray:
    """The node's value as a NumPy array that must not be written."""
    if node.value is None:
        evaluate_one(node)
    return node.value if node.type.device is CPU else backend_for(node.device).to_host(node.value, node.type)


def dense_values(nodes: Sequence[Node]) -> list[Any]:
    """Evaluate the nodes and lay them out for a compiled call."""
    waiting = [node for node in nodes if node.ready is None]
    evaluate(waiting)
    for node in waiting:
        backend = backend_for(node.device)
        if not backend.is_dense(node.value):
            node.value = backend.dense(node.value, node.type)
        if not still_open(node.scopes):
            node.ready = shared_type(node.type)
    return [node.value for node in nodes]


def evaluate_early(nodes: Sequence[Node]) -> None:
    """For new results: find a NaN at the line that made it, and free what only unread results keep alive.

    A tree's nodes go together, since one of them alone would leave the others holding all that they share.
    """
    if threads_off_fast_path and context.settings.watch_nans and innermost_abstract() is None:
        evaluate([node for node in nodes if node.origin is not None and node.error is None])
    if due := overdue(nodes):
        with suppress(Error):  # it sticks to the node, or comes back, and is raised when the value is read
            evaluate(due)
        for node in due:
            detach(node)

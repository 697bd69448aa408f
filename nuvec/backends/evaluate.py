"""Uncompiled evaluation: one op after another, in the order they were made, freeing each value when it is dead."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from nuvec.backends.backend import backend_for
from nuvec.base.devices import CPU
from nuvec.base.dtypes import NumpyArray, is_inexact
from nuvec.base.errors import DeviceError, Error, TraceError, user_line
from nuvec.base.room import require_capacity
from nuvec.compiler.rewrites import can_make_nan
from nuvec.control.foreign import CALLBACK
from nuvec.control.loop import has_effects
from nuvec.graph.node import NO_VALUE, OUTPUT, Node, data, shared_type
from nuvec.graph.scope import NO_SCOPES, innermost_abstract, still_open
from nuvec.graph.tape import Equation, Tape
from nuvec.primitives.sources import CONSTANT
from nuvec.primitives.views import TRANSFER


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
    wanted = [root for root in roots if root.value is None]
    for root in wanted:
        require_readable(root)
        if root.type.device is CPU:
            require_capacity(root.type.nbytes)
    pending = _pending(wanted)
    if pending:
        with np.errstate(all="ignore"):
            while pending:
                _, node, inputs = pending.pop()
                _settle(node, inputs)
    for root in wanted:
        if root.error is not None:
            raise root.error.fresh()


def _pending(roots: Sequence[Node]) -> list[tuple[int, Node, tuple[Node, ...]]]:
    """Last made first. Inputs are noted here because another thread may evaluate a node and drop them."""
    found, seen, stack = [], set(), list(roots)
    while stack:
        node = stack.pop()
        inputs = node.inputs
        if node.value is None and node.error is None and node not in seen:
            seen.add(node)
            found.append((node.serial, node, inputs))
            stack += inputs
    found.sort(key=itemgetter(0), reverse=True)
    return found


def _settle(node: Node, inputs: tuple[Node, ...]) -> None:
    for source in inputs:
        if source.error is not None:
            node.error = source.error
            return
    try:
        node.value = _compute(node, inputs)
    except DeviceError:
        raise  # says nothing about the value: there may be room next time
    except Error as error:
        node.error = error.fresh()
        return
    node.weight, node.weighed = node.type.nbytes >> 10, False
    if node.prim is not CONSTANT and not (node.scopes and still_open(node.scopes)):  # `grad` still needs the inputs
        node.inputs, node.scopes = (), NO_SCOPES


def _compute(node: Node, inputs: tuple[Node, ...]) -> Any:
    prim = node.prim
    if prim is OUTPUT:
        return inputs[0].value[node.params[0]]
    if prim is NO_VALUE:
        raise TraceError("eval_shape", "its results have a shape and a dtype, but no value")
    if prim is TRANSFER:
        return backend_for(node.device).from_host(to_host(inputs[0]), node.type)
    if prim is CALLBACK:
        node.params[0](*(np.array(to_host(source)) for source in inputs))
        return ()
    if prim.inlined:
        return interpret(node.params[0], [source.value for source in inputs])
    types = node.types if prim.multi else (node.type,)
    equation = Equation(prim, (), node.params, types, None, prim.multi and has_effects(node))
    backend = backend_for(node.type.device)
    results = backend.apply(equation, [source.value for source in inputs], [source.type for source in inputs])
    if node.origin is not None and can_make_nan(prim):
        for value, kind in zip(results, types, strict=True):
            if is_inexact(kind.dtype) and np.isnan(backend.to_host(value, kind)).any():
                raise node.origin.nan_failure(equation.name).error(0)
    return tuple(results) if prim.multi else results[0]


def emit_effect(node: Node) -> None:
    """Run an op that has effects: in its turn in the trace that is being made, or else now."""
    scope = innermost_abstract()
    if scope is None:
        evaluate([node])
    else:
        scope.effects.append(node)


def interpret(tape: Tape, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Run a tape op by op."""
    results = tape.replay(list(map(data, inputs, tape.input_types)), lambda node: evaluate([node]))
    evaluate(results)
    return tuple(result.value for result in results)


def to_host(node: Node) -> NumpyArray:
    """The node's value as a NumPy array that must not be written."""
    if node.value is None:
        evaluate([node])
    return node.value if node.device is CPU else backend_for(node.device).to_host(node.value, node.type)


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

"""Generates the lines that read a call's values from its handles, once the guards have passed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.backend import backend_for
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.graph.node import Type, shared_type
from nuvec._core.graph.scope import still_open
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.operands import refuse_masked
from nuvec._frontend.arrays.unread_writes import used
from nuvec._frontend.transforms.compiling.calls import Call
from nuvec._frontend.transforms.compiling.guards import Guards, Miss
from nuvec._frontend.transforms.compiling.source import Source
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.transforms.keys import key_source
from nuvec._frontend.trees.flat import NUMPY_LEAVES
from nuvec._frontend.trees.nodes import ARRAY
from nuvec._runtime.evaluate import dense_values


class Input(NamedTuple):
    """The variables of one of the tape's inputs."""

    value: str
    handle: str = ""
    node: str = ""  # only for an array of the state that is not written in place, which a reference would prevent


def read_inputs(source: Source, trace: Trace, call: Call, guards: Guards) -> list[Input]:
    assert trace.program is not None
    source.names |= {"handle_value": _handle_value, "argument_value": _argument_value}
    inputs: list[Input] = []
    types, passed_through = iter(trace.tape.input_types), set(trace.program.plan.results)
    changed = {guards.objects[number] for number in trace.changes.written}
    written = changed - {handle for handle, _ in guards.spare}

    def read(handle: str, may_be_numpy: bool = False) -> None:
        wanted, node = source.constant(shared_type(next(types))), source.fresh(1)[0] if handle in written else ""
        name = node or "node"
        is_ready = f"(({name} := {handle}._node).ready is {wanted} or {name}.ready == {wanted})"
        if may_be_numpy:
            otherwise = f"argument_value({handle}, {wanted}, {len(inputs) in passed_through})"
            value = f"{name}.value if type({handle}) is Array and {is_ready} else {otherwise}"
        else:
            value = f"{name}.value if {is_ready} else handle_value({handle}, {wanted}, {handle in changed})"
        inputs.append(Input(source.bind(value), handle, node))

    for (variable, role), leaf in list(zip(guards.leaves, call.leaves, strict=True))[call.named_leaves :]:
        read(variable, role is ARRAY and id(leaf) not in guards.in_state)
    for capture in trace.captures:
        read(guards.objects[capture] if isinstance(capture, int) else source.constant(capture))
    if trace.draws:
        inputs.append(Input(source.bind(f"{source.constant(_position_value)}({source.constant(next(types))})")))
    return [*inputs, *(Input(source.constant(value)) for value in dense_values(trace.constants))]


def _handle_value(handle: Any, kind: Type, is_written: bool = False) -> Any:
    """The value of an array that is not evaluated or not dense yet."""
    if not isinstance(handle, Array) or (is_written and getattr(handle, "_base", None)):  # `_write` tells a view's base
        raise Miss
    node = handle._node
    if node.type != kind or node.error is not None or still_open(node.scopes):
        raise Miss
    return dense_values([node])[0]


def _argument_value(leaf: Any, kind: Type, must_copy: bool) -> Any:
    """NumPy data is read where it lies, since the call ends before the caller can change it."""
    if type(used(leaf)) is Array:
        return _handle_value(leaf, kind)
    if not isinstance(leaf, NUMPY_LEAVES) or leaf.shape != kind.shape or leaf.dtype != kind.dtype:
        raise Miss
    if kind.device is not context.settings.device:
        raise Miss
    if must_copy or type(leaf) is not np.ndarray or not (leaf.flags.c_contiguous and leaf.flags.aligned):
        refuse_masked(leaf)
        leaf = np.array(leaf, order="C")
    return leaf if kind.device is CPU else backend_for(kind.device).from_host(leaf, kind)


def _position_value(kind: Type) -> Any:
    keys = key_source()
    if keys.base is None and kind.device is CPU:
        return np.array(keys.offset, kind.dtype)
    return dense_values([keys.position(kind.device)])[0]

"""Generates the lines that read a call's values from its handles, once the guards have passed."""

from __future__ import annotations

from typing import Any

import numpy as np

from nuvec.arrays.array import Array
from nuvec.backends.backend import backend_for
from nuvec.backends.evaluate import dense_values
from nuvec.base.context import context
from nuvec.base.devices import CPU
from nuvec.graph.node import Type, shared_type
from nuvec.graph.scope import still_open
from nuvec.structure.flat import NUMPY_LEAVES
from nuvec.structure.nodes import ARRAY
from nuvec.transforms.compiling.calls import Call
from nuvec.transforms.compiling.guards import Guards, Miss
from nuvec.transforms.compiling.source import Source
from nuvec.transforms.compiling.tracing import Trace
from nuvec.transforms.keys import key_source


def read_inputs(source: Source, trace: Trace, call: Call, guards: Guards) -> list[str]:
    """The variable or constant of each of the tape's inputs."""
    assert trace.program is not None
    source.names |= {"handle_value": _handle_value, "argument_value": _argument_value}
    inputs: list[str] = []
    types, passed_through = iter(trace.tape.input_types), set(trace.program.plan.results)
    for (variable, role), leaf in list(zip(guards.leaves, call.leaves, strict=True))[call.named_leaves :]:
        may_be_numpy = role is ARRAY and id(leaf) not in guards.in_state
        inputs.append(_read(source, variable, next(types), may_be_numpy, len(inputs) in passed_through))
    for capture in trace.captures:
        handle = guards.objects[capture] if isinstance(capture, int) else source.constant(capture)
        inputs.append(_read(source, handle, next(types)))
    if trace.draws:
        inputs.append(source.bind(f"{source.constant(_position_value)}({source.constant(next(types))})"))
    return [*inputs, *map(source.constant, dense_values(trace.constants))]


def _read(source: Source, variable: str, kind: Type, may_be_numpy: bool = False, must_copy: bool = False) -> str:
    wanted = source.constant(shared_type(kind))
    is_ready = f"((node := {variable}._node).ready is {wanted} or node.ready == {wanted})"
    if may_be_numpy:
        otherwise = f"argument_value({variable}, {wanted}, {must_copy})"
        return source.bind(f"node.value if type({variable}) is Array and {is_ready} else {otherwise}")
    return source.bind(f"node.value if {is_ready} else handle_value({variable}, {wanted})")


def _handle_value(handle: Any, kind: Type) -> Any:
    """The value of an array that is not evaluated or not dense yet."""
    if not isinstance(handle, Array):
        raise Miss
    node = handle._node
    if node.type != kind or node.error is not None or still_open(node.scopes):
        raise Miss
    return dense_values([node])[0]


def _argument_value(leaf: Any, kind: Type, must_copy: bool) -> Any:
    """NumPy data is read where it lies, since the call ends before the caller can change it."""
    if type(leaf) is Array:
        return _handle_value(leaf, kind)
    if not isinstance(leaf, NUMPY_LEAVES) or leaf.shape != kind.shape or leaf.dtype != kind.dtype:
        raise Miss
    if kind.device is not context.settings.device:
        raise Miss
    if must_copy or type(leaf) is not np.ndarray or not (leaf.flags.c_contiguous and leaf.flags.aligned):
        leaf = np.array(leaf, order="C")
    return leaf if kind.device is CPU else backend_for(kind.device).from_host(leaf, kind)


def _position_value(kind: Type) -> Any:
    keys = key_source()
    if keys.base is None and kind.device is CPU:
        return np.array(keys.offset, kind.dtype)
    return dense_values([keys.position(kind.device)])[0]

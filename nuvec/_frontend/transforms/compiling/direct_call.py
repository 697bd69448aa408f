"""Leaves Python out of making a call's small results, and out of the whole of the simplest calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from nuvec._backends.cpu.program import CpuProgram
from nuvec._backends.cpu.runtime import native_direct as native
from nuvec._backends.cpu.runtime.binding import bind_direct
from nuvec._core.base.context import DEFAULTS, threads_off_fast_path
from nuvec._core.base.cpython import slot_offset
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.node import Node, Type, data, shared_type
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.checks import Check, first_change
from nuvec._frontend.transforms.captures.places import Access
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.nodes import ARRAY, Container

_MARK = sys.intern("from_param")
_SPARE_BYTES = 1024  # a spare node keeps its last value alive


def giving_nodes(program: CpuProgram) -> Callable[..., tuple[Node, ...]]:
    """`program.native`, but with a node for each array that it gives."""
    return _bound("to_nodes", program, {}, (), ())


def direct_call(trace: Trace, fallback: Callable[..., Any], hits: NumpyArray) -> Callable[..., Any]:
    """A native function that counts in `hits` and passes other calls to `fallback`, or else `fallback` itself."""
    program = trace.program
    if not isinstance(program, CpuProgram) or not _is_simple(trace, program):
        return fallback
    if (reads := _reads(trace.checks)) is None:
        return fallback
    words = [
        (how, id(holder), id(key), value if how == native.SIZE else id(value)) for how, holder, key, value in reads
    ]
    table = np.array([len(words), *(word for record in words for word in record)], np.int64)
    header = {
        native.FALLBACK: id(fallback),
        native.BLOCKERS: id(threads_off_fast_path),
        native.HITS: hits.ctypes.data,
        native.ARGUMENTS: len(trace.tape.input_types),
        native.GIVES_TUPLE: trace.result is not ARRAY,
        native.HANDLE_CLASS: id(Array),
        native.NODE_SLOT: slot_offset(Array, "_node"),
        native.READS: table.ctypes.data,
        native.ABSENT: id(UNSET),
        native.MARK_NAME: id(_MARK),
        native.NO_MARK: id(Node.from_param),
    }
    return _bound("to_handles", program, header, trace.tape.input_types, (fallback, hits, table, reads))


def _reads(checks: Sequence[Check]) -> list[tuple[int, Any, Any, Any]] | None:
    """How to read what from which holder, and what must be found for all checks to pass. None if that is not enough."""
    if first_change(checks) or not all(c.is_by_identity or c.view is type or c.size is not None for c in checks):
        return None
    reads: list[tuple[int, Any, Any, Any]] = []
    for place in dict.fromkeys(place for check in checks for place in (*check.place.ancestors(), check.place)):
        if place.parent is None or (place.key == "__dict__" and isinstance(place.parent.value(), type)):
            continue  # a class keeps its namespace, but gives a new view of it each time
        holder, value = place.parent.value(), place.value()
        if place.access is Access.ATTRIBUTE:
            reads.append((native.ATTRIBUTE, holder, place.key, value))
        elif type(holder) in (dict, MappingProxyType, list, tuple):
            reads.append((native.DICT_ITEM if type(holder) is dict else native.ITEM, holder, place.key, value))
        else:
            return None
    reads += [(native.ATTRIBUTE, c.place.value(), "__class__", c.expected) for c in checks if c.view is type]
    return reads + [(native.SIZE, c.place.value(), None, len(c.place.value())) for c in checks if c.size is not None]


def _bound(
    name: str, program: CpuProgram, header: dict[int, int], arguments: Sequence[Type], referenced: Sequence[Any]
) -> Callable[..., Any]:
    tape, bound_program = program.plan.tape, program.native.__self__  # type: ignore[attr-defined]
    types, first = dict(zip(program.results, tape.output_types, strict=True)), len(tape.input_types)
    objects: list[Any] = []
    for place in range(program.returned):
        kind = shared_type(types[first + len(program.pooled) + place])
        spares = [data(None, kind) if kind.nbytes <= _SPARE_BYTES else None for _ in range(native.SPARE_NODES)]
        objects += [kind, *spares]
    objects += map(shared_type, arguments)
    header = header | {
        native.PROGRAM: id(bound_program),
        native.RESULTS: program.returned,
        native.NODE_CLASS: id(Node),
        native.TYPE_SLOT: slot_offset(Node, "type"),
        native.READY_SLOT: slot_offset(Node, "ready"),
        native.VALUE_SLOT: slot_offset(Node, "value"),
    }
    words = np.array([*(header.get(word, 0) for word in range(native.HEADER_WORDS)), *map(id, objects)], np.int64)
    return bind_direct(name, words, bound_program, objects, referenced)


def _is_simple(trace: Trace, program: CpuProgram) -> bool:
    key, result, arguments = trace.key, trace.result, len(trace.tape.input_types)
    leaves = result.children if isinstance(result, Container) and result.kind.cls is tuple else (result,)
    return (
        key.settings is DEFAULTS
        and len(key.parts) == key.positional == arguments <= native.MAX_ARGUMENTS
        and all(part is ARRAY for part in (*key.parts, *leaves))
        and list(program.results) == list(range(arguments, arguments + len(leaves)))
        and not (program.pooled or program.plan.failures or trace.tape.has_effects)
        and not (trace.leaf_marks or any(trace.result_marks))
    )

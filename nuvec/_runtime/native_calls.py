"""Binds small CPU programs to native code that makes their results, and that takes the simplest calls whole."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.backend import Program
from nuvec._backends.cpu.program import CpuProgram
from nuvec._backends.cpu.runtime import native_direct as native
from nuvec._backends.cpu.runtime.binding import bind_direct
from nuvec._core.base.context import threads_off_fast_path
from nuvec._core.base.cpython import slot_offset
from nuvec._core.graph.node import Node, data, shared_type

_FROM_PARAM = sys.intern("from_param")
_SPARE_BYTES = 1024  # a spare node keeps its last value alive
_WAYS = {"dict item": native.DICT_ITEM, "item": native.ITEM, "attribute": native.ATTRIBUTE, "size": native.SIZE}


class Clock:
    """Counts a function's calls. Python and native code each have a counter in the form that is quickest for them."""

    def __init__(self) -> None:
        self.calls, self.direct_calls = [0], np.zeros(1, np.int64)


class LastUse:
    """When a trace last served a call, by a `Clock`. A direct call notes both of its counters."""

    def __init__(self) -> None:
        self.call, self.direct_call = 0, np.zeros(2, np.int64)

    def time(self) -> list[int]:
        return max([self.call, 0], self.direct_call.tolist())


class Read(NamedTuple):
    """A piece of Python state, which must be this very object or have this size."""

    way: str  # one of `_WAYS`
    holder: Any
    key: Any
    expected: Any


class NodeCall(NamedTuple):
    """`call(*inputs, *pooled)` gives `returned` nodes. `results` are places among its arguments followed by those."""

    call: Callable[..., tuple[Node, ...]]
    pooled: Sequence[tuple[Any, ...]]  # the shapes and dtypes of the arrays that the caller allocates
    returned: int
    results: Sequence[int]


def node_call(program: Program) -> NodeCall | None:
    """None for a program of another device."""
    if not isinstance(program, CpuProgram):
        return None
    return NodeCall(_to_nodes(program, {}), program.pooled, program.returned, program.results)


def direct_call(program: Program, reads: Sequence[Read], gives_tuple: bool, last_use: LastUse) -> Any:
    """An entry for `direct_table`, or None unless all outputs are small and new, and nothing can fail."""
    tape, count = program.plan.tape, len(program.plan.tape.input_types)
    if not isinstance(program, CpuProgram) or program.pooled or program.plan.failures or count > native.MAX_ARGUMENTS:
        return None
    if program.results != list(range(count, count + len(tape.outputs))):
        return None
    words = [len(reads)]
    for way, holder, key, expected in reads:
        words += _WAYS[way], id(holder), id(key), expected if way == "size" else id(expected)
    table = np.array(words, np.int64)
    header = {
        native.ARGUMENTS: count,
        native.GIVES_TUPLE: gives_tuple,
        native.READS: table.ctypes.data,
        native.LAST_USED: last_use.direct_call.ctypes.data,
    }
    return _to_nodes(program, header, table, reads, last_use).__self__  # type: ignore[attr-defined]


def direct_table(
    entries: Sequence[Any], handle_class: type, absent: object, clock: Clock, fallback: Callable[..., Any]
) -> Callable[..., Any]:
    """A built-in function that runs the entry which fits its arguments, or else `fallback`.

    `absent` is what a `Read` expects of an item or attribute that is not there.
    """
    mask = (4 << len(entries).bit_length()) - 1
    slots = [0] * (mask + 1 + len(entries))  # linear probing, with room at the end instead of wrapping around
    for entry in entries:
        slots[slots.index(0, int(entry[0][native.HASH]) & mask)] = entry[0].ctypes.data
    header = {
        native.FALLBACK: id(fallback),
        native.BLOCKERS: id(threads_off_fast_path),
        native.CALLS: id(clock.calls),
        native.HITS: clock.direct_calls.ctypes.data,
        native.HANDLE_CLASS: id(handle_class),
        native.NODE_SLOT: slot_offset(handle_class, "_node"),
        native.ABSENT: id(absent),
        native.MARK_NAME: id(_FROM_PARAM),
        native.NO_MARK: id(Node.from_param),
        native.MASK: mask,
    }
    return _bound("to_handles", header, slots, entries, clock, fallback)


def _to_nodes(program: CpuProgram, header: dict[int, int], *referenced: Any) -> Callable[..., Any]:
    tape, bound_program = program.plan.tape, program.native.__self__  # type: ignore[attr-defined]
    types, arguments = dict(zip(program.results, tape.output_types, strict=True)), [*map(shared_type, tape.input_types)]
    objects: list[Any] = []
    for place in range(program.returned):
        result = shared_type(types[len(arguments) + len(program.pooled) + place])
        spares = [data(None, result) if result.nbytes <= _SPARE_BYTES else None for _ in range(native.SPARE_NODES)]
        objects += [result, *spares]
    header |= {native.PROGRAM: id(bound_program), native.RESULTS: program.returned, native.NODE_CLASS: id(Node)}
    header[native.HASH] = native.hash_of(map(id, arguments))
    return _bound("to_nodes", header, [*map(id, objects + arguments)], bound_program, objects, arguments, referenced)


def _bound(name: str, header: dict[int, int], rest: Sequence[int], *referenced: Any) -> Callable[..., Any]:
    slots = {native.TYPE_SLOT: "type", native.READY_SLOT: "ready", native.VALUE_SLOT: "value"}
    header |= {word: slot_offset(Node, slot) for word, slot in slots.items()}
    words = np.array([*(header.get(word, 0) for word in range(native.HEADER_WORDS)), *rest], np.int64)
    return bind_direct(name, words, *referenced)

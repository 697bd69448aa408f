"""Lets an uncompiled write to a small part of a large array reuse the array's memory, if nothing can see the old value.

A write in place is one assignment that may be repeated, so Ctrl-C, a fork or a second thread that evaluates the same
node finds nothing half done.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

import numpy as np

from nuvec._backends.backend import backend_for
from nuvec._backends.host_memory import owns_memory
from nuvec._core.base.cpython import item_references
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import NumpyArray, int64
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.graph.node import SMALL_BYTES, Node, Type
from nuvec._core.graph.scope import still_open
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.indexing import GATHER, SCATTER, other_axes
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import SLICE, UPDATE
from nuvec._runtime.runners import op_runner

WRITES, READS = frozenset((UPDATE, SCATTER)), frozenset((SLICE, GATHER))
PARTIAL_OPS = WRITES | READS
_MIN_RATIO = 8  # of an array's size to that of a small part
_MAX_VIEWS = 4
_BYTES_PER_INDEX, _MIN_SCATTERED_BYTES = 512, 1 << 18  # copying this much takes as long as finding repeated indices
_window: Any = SLICE.numpy


def compute_part(node: Node, inputs: tuple[Node, ...], values: list[Any]) -> bool:
    """Gives the node its value, and says so, if it writes or slices a small part of a large array."""
    whole = inputs[0].type  # a variable for the node itself would count as a holder
    if (size := whole.nbytes) < SMALL_BYTES or whole.device is not CPU or node.origin is not None:
        return False
    if node.prim in READS:
        return _read(node, inputs[0], values[0])
    if node.prim is UPDATE:
        if not _is_donatable(node, inputs, values):
            return False
        _window(inputs[1].type, values[0], *node.params)[...] = values[1]
        node.value, inputs[0].value, inputs[0].ready = values[0], None, None
        return True
    is_few = size >= max(_MIN_SCATTERED_BYTES, _MIN_RATIO * values[1].nbytes + _BYTES_PER_INDEX * values[2].size)
    if not is_few or inputs[0].prim is CONSTANT or len(node.params[1]) == MAX_AXES:  # one more than NumPy takes
        return False
    _scatter(node, inputs, values)
    return True


def _read(node: Node, source: Node, value: NumpyArray) -> bool:
    """A view of an array that is being written would make the next write copy it, so a small slice is copied."""
    is_written = source.prim in WRITES
    if is_written and node.scopes:
        vars(source).setdefault("readers", []).append(ref(node))
    if node.prim is SLICE and (is_written or source.from_param) and _MIN_RATIO * node.type.nbytes <= value.nbytes:
        node.value = _window(node.type, value, *node.params).copy()
        return True
    return False


def _scatter(node: Node, inputs: tuple[Node, ...], values: list[Any]) -> None:
    axes = node.params[1]
    order = (*axes, *other_axes(node.ndim, axes))
    places, notes = tuple(index.reshape(-1) for index in values[2:]), vars(node)
    try:
        # A second thread must not add to rows that are half written, so it finds the new ones with the node.
        rows = notes.setdefault("new_rows", _new_rows(node, values[0].transpose(order), places, values[1]))
        if node.value is None:
            is_donated = _is_donatable(node, inputs, values)
            target = values[0] if is_donated else backend_for(CPU).dense(values[0], node.type)
            target.transpose(order)[places] = rows
            node.value = target
            if is_donated:
                inputs[0].value = inputs[0].ready = None
    finally:
        notes.pop("new_rows", None)


def _new_rows(node: Node, old: NumpyArray, places: tuple[Any, ...], changes: NumpyArray) -> NumpyArray:
    """What each index leaves in its place. The op's own kernel runs on a copy of just those rows."""
    kind, rows = node.params[0], old[places]
    changes = changes.reshape(rows.shape)
    if kind == "set" and len(rows) == 1:
        return changes
    flat = np.ravel_multi_index(places, old.shape[: len(places)])
    _, firsts, repeats = np.unique(flat, return_index=True, return_inverse=True)
    slots, part = firsts[repeats], node.type.with_shape(rows.shape)
    equation = Equation(SCATTER, (), (kind, (0,)), (part,))
    runner = op_runner(equation, [part, part, Type(slots.shape, int64, CPU)])
    return runner(rows, changes, slots)[slots]  # type: ignore[no-any-return]


def _is_donatable(node: Node, inputs: tuple[Node, ...], values: list[Any]) -> bool:
    """Whether only `inputs` has the old node, only that node and `values` have its value, and no view of it exists.

    Under `grad` and among variables, nodes keep their inputs. There the old node must be a write, which can be computed
    again, and the reads of its parts that are done may have it too.
    """
    reads = []  # held until the count is done
    if still_open(node.scopes):
        if inputs[0].prim not in WRITES or not inputs[0].inputs:
            return False
        alive = filter(None, (reference() for reference in vars(inputs[0]).get("readers", ())))
        reads = [part for part in dict.fromkeys(alive) if part.value is not None and inputs[0] in part.inputs]
    is_unshared = item_references(inputs, 0) == 1 + len(reads) and item_references(values, 0) == 2
    return is_unshared and owns_memory(values[0])


def is_read_of_written(node: Node) -> bool:
    """Whether the node's first operand is a large array, or a view of one, that came from a write to a part."""
    for _ in range(_MAX_VIEWS):
        if not (inputs := node.inputs):
            return False
        node = inputs[0]
        if node.prim in WRITES:
            return node.type.nbytes >= SMALL_BYTES and node.type.device is CPU
        if node.prim.view is None:
            return False
    return False


def detach(node: Node) -> None:
    """Replaces a value that is a small view of a large array by a copy, so that it does not keep the array."""
    value = node.value
    if type(value) is np.ndarray and getattr(value.base, "nbytes", 0) >= _MIN_RATIO * value.nbytes:
        node.value = value.copy()

"""Finds the trainable leaves of a model, and lines up their gradients and slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.dtypes import accumulator, is_inexact
from nuvec._core.base.errors import TreeError
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.trainable import is_parameter, plain, store_of
from nuvec._frontend.trees.flat import Flat, Static, leaves_within, shown
from nuvec._frontend.trees.matching import match, matching_nodes
from nuvec.nn.checks import widened

Slots: TypeAlias = dict[str, Array]  # an array for each trained leaf, by the leaf's path
Given: TypeAlias = tuple[str, Array, Array | None]  # a trainable leaf's path, its handle, and its gradient if any


class Trained(NamedTuple):
    path: str
    param: Array
    grad: Array  # float32 for a half-float parameter
    is_used: Array | None = None  # for a leaf that may have had no gradient, which only the running program knows


def add_missing(wanted: Sequence[tuple[Slots, str, Array]]) -> None:
    """Give each path its first value in its slots, unless it has one. If one does not fit, nothing is added."""
    added = []
    for slots, path, first in wanted:
        if path not in slots:
            added.append((slots, path, first))
        elif slots[path]._type != first._type:
            if (wide := widened(slots[path]))._type != first._type:  # older files have half-float slots
                problem = f"the optimizer's state for {shown(path)} is {slots[path]._type}, but should be {first._type}"
                raise TreeError("", f"{problem}; use a new optimizer for another model")
            added.append((slots, path, wide))
    for slots, path, first in added:
        slots[path] = first


def refuse_swapped(op_name: str, model: Any, grads: Any, order: str) -> None:
    if any(map(is_parameter, leaves_within(model))):
        return
    if any(map(is_parameter, leaves_within(grads))):
        fix = f"the order is {order}. If these really are the gradients, pass a copy"
        raise TreeError(op_name, f"the arguments are swapped, as the gradients given are a model's parameters; {fix}")


def with_gradients(flat: Flat, grads: Any) -> list[Given]:
    if grads is None:
        raise TreeError(flat.op_name, "the gradient is None; pass what nv.grad gives for the model")
    _refuse_trained_numbers(flat, grads)
    types = [node.type.with_dtype(accumulator(node.dtype)) for node in flat.nodes()]
    found = matching_nodes(flat.structure, types, grads, flat.op_name, "the gradient")
    leaves = [(path, param, wrap(plain(node)) if (node := found[i]) else None) for i, path, param in trainable(flat)]
    for path, param, grad in leaves:
        if grad is not None and grad.device != param.device:
            raise TreeError(flat.op_name, f"{shown(path)} is on {param.device}, but its gradient is on {grad.device}")
    return leaves


def _refuse_trained_numbers(flat: Flat, grads: Any) -> None:
    """`nv.grad` gives a Python float a gradient too. In a module or a class's field, such a number is a setting."""
    if not any(flat.in_module):
        for path, part, grad in match(flat.structure, grads, flat.op_name, "the gradient", spreads=(type(None),)):
            if isinstance(part, Static) and type(part.value) in (float, complex) and isinstance(grad, Array):
                problem = f"{shown(path)} is a Python number, which has a gradient but cannot be updated in place"
                raise TreeError(flat.op_name, f"{problem}; make it an nv.array, or its gradient None")


def parameters(flat: Flat) -> dict[str, Array]:
    """The leaves that are trained, or would be if they were not frozen."""
    triples = zip(flat.paths, flat.leaves, flat.in_module, strict=True)
    return {
        path: leaf
        for path, leaf, in_module in triples
        if isinstance(leaf, Array) and is_inexact(leaf.dtype) and not (in_module and store_of(leaf) is None)
    }


def is_trained(leaf: Any, in_module: bool) -> bool:
    store = store_of(leaf)
    return is_inexact(leaf.dtype) and not (in_module if store is None else store.frozen)


def trainable(flat: Flat) -> list[tuple[int, str, Array]]:
    """The number, the path and the handle to write of each leaf that is trained."""
    if not flat.leaves:
        raise TreeError(flat.op_name, "the model holds no arrays; make its parameters with nv.Param or nv.array")
    chosen = []
    for number, (leaf, in_module) in enumerate(zip(flat.leaves, flat.in_module, strict=True)):
        if is_trained(leaf, in_module):
            if not isinstance(leaf, Array):
                problem = f"{shown(flat.paths[number])} is NumPy data, which cannot be updated in place"
                raise TreeError(flat.op_name, f"{problem}; use nv.array")
            chosen.append(number)
    if not chosen and any(flat.in_module) and all(store_of(leaf) is None for leaf in flat.leaves):
        raise TreeError(flat.op_name, "the model holds only buffers; declare the fields to train as nv.Param")
    if len({flat.paths[number] for number in chosen}) < len(chosen):
        twice = next(path for path in flat.paths if flat.paths.count(path) > 1)
        raise TreeError(flat.op_name, f"two leaves have the path {shown(twice)}; rename a key")
    stores = {number: store_of(flat.leaves[number]) for number in chosen}
    first: dict[int, int] = {}
    for n in chosen:
        if stores[n] is None and (other := first.setdefault(id(flat.leaves[n]), n)) != n:
            problem = f"{shown(flat.paths[other])} and {shown(flat.paths[n])} are one array, which gets both updates"
            raise TreeError(flat.op_name, f"{problem}; copy it, or make it an nv.Param to tie them")
    # A tie counts once.
    found = {id(x): (n, flat.paths[n], x) for n in reversed(chosen) if (x := stores[n]) is not None}
    return sorted([*found.values(), *((n, flat.paths[n], flat.leaves[n]) for n in chosen if stores[n] is None)])

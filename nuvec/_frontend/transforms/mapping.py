"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.errors import AxisError, InvalidValueError, TraceError, TreeError
from nuvec._core.control.lists import pick, present, split
from nuvec._core.graph.node import Node, failed, first_failure, placeholder
from nuvec._core.graph.scope import UserScope
from nuvec._core.graph.tape import depends_on, record
from nuvec._core.primitives.views import broadcast, move_axis
from nuvec._core.walks.batching import example_types, replay_batched
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.trees.changes import Changes, WorkingCopy
from nuvec._frontend.trees.flat import (
    Container,
    Flat,
    Flattener,
    Leaf,
    Same,
    Static,
    Structure,
    join,
    leaf_paths,
    shown,
)
from nuvec._frontend.trees.hidden import refuse_hidden_batch
from nuvec._frontend.trees.kinds import Kind
from nuvec._frontend.trees.matching import match
from nuvec._runtime.evaluate import emit_effect

P = ParamSpec("P")
R = TypeVar("R")
_AXIS = (int, np.integer, type(None))


def vmap(f: Callable[P, R], in_axes: Any = 0, out_axes: Any = 0) -> Callable[P, R]:
    """Map `f` over an axis of its arguments. Each example gets the bits that a call of its own would give.

    `in_axes` and `out_axes` are an axis, None for unmapped, or a tree of those that stops at any depth. Keyword
    arguments are mapped over axis 0. What `f` changes in mapped arguments is written back.

    >>> nv.vmap(lambda row, scale: row.sum() * scale, in_axes=(0, None))(nv.array([[1.0, 2.0], [3.0, 4.0]]), 10)
    array([30., 70.], dtype=float32)
    """
    require_callable(f, "vmap")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **options: Any) -> Any:
        return _MappedCall(args, options, in_axes).run(f, out_axes)

    return mapped


def leaf_axes(structure: Structure, axes: Any, what: str) -> list[tuple[str, int | None]]:
    """Each leaf's path and axis."""
    found = [
        (p, axis) for p, part, axis in match(structure, axes, "vmap", what, spreads=_AXIS) if isinstance(part, Leaf)
    ]
    for path, axis in found:
        if not isinstance(axis, _AXIS):
            raise TreeError("vmap", f"{what} must have an integer or None for the array at {shown(path)}, not {axis!r}")
    return found


def checked_axis(axis: int, rank: int, path: str, what: str) -> int:
    if not -rank <= axis < rank:
        raise AxisError("vmap", f"{what} has axis {axis} for {shown(path)}, which has {rank} axes")
    return int(axis) % rank


class _Result(Flat):
    """Numbers become arrays, but for the settings of a module, so that `vmap` can build many models at once."""

    def visit(self, item: Any) -> Structure:
        return self.static(item) if self._module_depth and type(item) in self.numbers else super().visit(item)


class _MappedCall:
    def __init__(self, args: Sequence[Any], options: dict[str, Any], in_axes: Any) -> None:
        each = [in_axes] * len(args) if isinstance(in_axes, _AXIS) else in_axes
        if not isinstance(each, tuple | list) or len(each) != len(args):
            problem = f"must be an integer, None or a tuple with an entry for each of the {len(args)} arguments"
            raise InvalidValueError("vmap", f"in_axes {problem}, not {in_axes!r}")
        self._names, each = list(options), (*each, *(0 for _ in options))
        self._flat = Flattener("vmap")
        self._flat.objects.append(())
        ties: dict[str, dict[int, int]] = {}
        parts = []
        for arg, axes in zip((*args, *options.values()), each, strict=True):
            self._flat.numbered = ties.setdefault(repr(axes), {})  # a Param that is mapped two ways is two arrays
            parts.append(self._flat.visit(arg))
        self._structure = Container(Kind(tuple), (*range(len(args)), *options), tuple(parts))
        self._leaves = leaf_axes(self._structure, each, "in_axes")
        matched = list(match(self._structure, each, "vmap", "in_axes", spreads=_AXIS))
        self._objects = [(path, axes) for path, part, axes in matched if isinstance(part, Leaf | Container)]
        for path, part, axes in matched:
            if axes is not None and (isinstance(part, Static) or isinstance(axes, _AXIS)):
                refuse_hidden_batch(self._flat, part, path)
            if isinstance(part, Same) and axes != self._objects[part.number][1]:
                raise TreeError(
                    "vmap", f"{shown(path)} is tied to {shown(self._objects[part.number][0])} but has another axis"
                )

    @context.restoring
    def run(self, f: Callable[..., Any], out_axes: Any) -> Any:
        nodes, is_mapped = self._flat.nodes(), present(axis for _, axis in self._leaves)
        if error := first_failure(nodes):
            return Array._of(failed(error))
        batches = [
            x if axis is None else move_axis(x, checked_axis(axis, x.ndim, path, "in_axes"), 0)
            for x, (path, axis) in zip(nodes, self._leaves, strict=True)
        ]
        size = self._size(pick(batches, is_mapped), pick(self._leaves, is_mapped))
        with UserScope("vmap", abstract=True) as scope:
            types = example_types(batches, is_mapped)
            examples = [
                placeholder(scope, t) if flag else x for x, t, flag in zip(nodes, types, is_mapped, strict=True)
            ]
            copy = WorkingCopy(self._flat, self._structure, examples)
            args, named = split(copy.tree, len(copy.tree) - len(self._names))
            call = functools.partial(f, *args, **dict(zip(self._names, named, strict=True)))
            result = _Result(traced_once("vmap", f, self._flat.objects, call), "vmap", numbers=(bool, int, float))
            changes, changed = copy.changes()
            tape, captured, _ = record(
                pick(examples, is_mapped), [*result.nodes(), *changed], depends_on(scope), scope.effects
            )
        places = [*leaf_axes(result.structure, out_axes, "out_axes"), *self._changed_places(changes)]
        inputs, flags = [*pick(batches, is_mapped), *captured], [True] * sum(is_mapped) + [False] * len(captured)
        outputs = replay_batched(tape, inputs, flags, size, emit_effect)
        placed = [_placed(x, flag, size, *place) for x, flag, place in zip(*outputs, places, strict=True)]
        changes.apply(self._flat.objects, placed[len(result.leaves) :])
        return result.rebuilt(placed)

    @staticmethod
    def _size(batches: Sequence[Node], places: Sequence[tuple[str, Any]]) -> int:
        if not batches:
            raise InvalidValueError("vmap", "no array is mapped; in_axes needs an axis for at least one")
        for batch, (path, _) in zip(batches, places, strict=True):
            if batch.shape[0] != batches[0].shape[0]:
                sizes = f"{batches[0].shape[0]} at {shown(places[0][0])} and {batch.shape[0]} at {shown(path)}"
                raise InvalidValueError("vmap", f"the mapped axes must have one size, but have {sizes}")
        return batches[0].shape[0]

    def _changed_places(self, changes: Changes) -> list[tuple[str, int | None]]:
        """A new array takes the axis of the one that it replaces, else that of its container."""
        by_path = dict(self._objects)
        places = [self._objects[number] for number in changes.written]
        for number, container in changes.refilled:
            path, inherited = self._objects[number]
            for key, child in zip(container.keys, container.children, strict=True):
                places += [(join(path, key), by_path.get(join(path, key), inherited))] * len(leaf_paths(child))
        for path, axis in places:
            if not isinstance(axis, int | np.integer):
                raise TraceError(
                    "vmap", f"the function changes {shown(path)}, which is not mapped; map it, or return the change"
                )
        return places


def _placed(x: Node, is_mapped: bool, size: int, path: str, axis: int | None) -> Node:
    if x.error is not None:
        return x
    if axis is None:
        if is_mapped:
            raise InvalidValueError("vmap", f"out_axes is None for {shown(path)}, which differs between examples")
        return x
    batch = x if is_mapped else broadcast(x, (size, *x.shape))
    return move_axis(batch, 0, checked_axis(axis, batch.ndim, path, "out_axes"))

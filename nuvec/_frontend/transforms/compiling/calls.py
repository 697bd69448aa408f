"""One call of a compiled function, taken apart: its key, and the objects and leaves behind the key."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.context import Settings, context
from nuvec._core.base.errors import InvalidTypeError, TreeError
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Type
from nuvec._frontend.arrays.array import Array, Param, is_scipy_sparse
from nuvec._frontend.transforms.captures.bytecode import attribute_names, global_names
from nuvec._frontend.transforms.captures.probes import Place, cell_places, fixed, global_place
from nuvec._frontend.trees.commits import AsRead
from nuvec._frontend.trees.flat import (
    NUMPY_LEAVES,
    Flat,
    Flattener,
    Structure,
    difference,
    leaf_paths,
    leaves_within,
    object_paths,
    shown,
)
from nuvec._frontend.trees.kinds import ModuleBase, kind_of


def direct_names(f: Any) -> list[Place]:
    """The variables that a function names directly, also through transforms, `partial`, `__wrapped__` and methods.

    A tree of arrays in one counts, whole, as an argument.
    """
    names: list[Place] = []
    pending, seen = [f], set()
    while pending:
        f = pending.pop()
        if id(f) in seen:
            continue
        seen.add(id(f))
        if isinstance(f, functools.partial):
            names += [fixed(arg, f"partial argument {i}") for i, arg in enumerate(f.args)]
            names += [fixed(f, "partial").attribute("keywords").item(label, label) for label in f.keywords]
            pending.append(f.func)
        elif isinstance(f, types.MethodType):
            names += _of_instance(f.__self__, f.__func__)
            pending.append(f.__func__)
        elif isinstance(f, types.FunctionType):
            names += _of_function(f)
        elif not hasattr(f, "__wrapped__") and isinstance(type(f).__call__, types.FunctionType):
            pending.append(types.MethodType(type(f).__call__, f))
        elif kind_of(type(f)) is not None:
            names.append(fixed(f, "self"))
        if not isinstance(f, types.MethodType) and hasattr(f, "__wrapped__"):
            pending.append(f.__wrapped__)
    return names


def _of_function(f: types.FunctionType) -> Iterator[Place]:
    module = f.__globals__.get("__name__", "")
    if module.startswith("nuvec._frontend.transforms"):
        return
    yield from cell_places(f).values()
    if not module.startswith("nuvec._"):  # an op's globals are large caches, and none of the user's arrays
        yield from (global_place(f, name) for name in global_names(f.__code__))
    defaults = (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())
    yield from (fixed(default, f"default {i}") for i, default in enumerate(defaults))


def _of_instance(instance: Any, method: Any) -> Iterator[Place]:
    """A tree counts whole. Of any other object, the attributes that the method reads count."""
    if kind_of(type(instance)) is not None:
        yield fixed(instance, "self")
    elif isinstance(method, types.FunctionType) and isinstance(getattr(instance, "__dict__", None), dict):
        yield from map(fixed(instance, "self").member, attribute_names(method.__code__))


class Key(NamedTuple):
    """The parts are the named captures, then the positional arguments, then the keyword arguments."""

    labels: tuple[str, ...]
    parts: tuple[Structure, ...]
    named: int
    positional: int
    types: tuple[Type, ...]
    settings: Settings

    def leaf_paths(self) -> list[str]:
        return [path for paths in map(leaf_paths, self.parts, self.labels) for path in paths]

    def object_paths(self) -> list[str]:
        return [path for paths in map(object_paths, self.parts, self.labels) for path in paths]

    def change_from(self, old: Key) -> str:
        if self.labels != old.labels:
            return f"the arguments and captured trees changed from {list(old.labels)} to {list(self.labels)}"
        for label, before, after in zip(self.labels, old.parts, self.parts, strict=True):
            if found := difference(before, after, path=label):
                return f"{shown(found[0])} changed from {found[1]} to {found[2]}"
        for path, was, now in zip(self.leaf_paths(), old.types, self.types, strict=True):
            if was != now:
                return f"{shown(path)} changed from {was} to {now}"
        for name, set_then, set_now in zip(Settings._fields, old.settings, self.settings, strict=True):
            if set_then != set_now:
                return f"the setting {name} changed from {set_then} to {set_now}"
        return "the earlier trace was not in the cache"


def _counts_as_argument(name: Place) -> bool:
    """Not a list, say, into which an earlier trace leaked its arrays."""
    arrays = leaves_within(name.value())
    return bool(arrays) and not any(scope.abstract and not scope.is_open for x in arrays for scope in x._node.scopes)


def parameter_names(f: Any) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class FlatCall(Flattener):
    """In `compile_mut`, what the state shares with captures or inputs is part of the key."""

    def __init__(
        self,
        op_name: str,
        names: Sequence[Place],
        parameters: Sequence[str],
        args: Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        super().__init__(op_name)
        self.args, self.options, self.mutates = args, options, op_name == "compile_mut"
        self.names = [name for name in names if _counts_as_argument(name)]
        self._in_captures = self.sharing = True
        parts = [self._part(name.label, name.value()) for name in self.names]
        self._in_captures, self.opaque = False, []
        self.named_objects, self.named_leaves = len(self.objects), len(self.leaves)
        self.first_input = self.named_objects  # the number of the first object that is no capture or state
        self.named_ties = {} if self.mutates else self.numbered
        if not self.mutates:  # nothing changes, so only ties can tell that an argument is a capture
            self.numbered = {k: n for k, n in self.numbered.items() if isinstance(self.objects[n], Param | ModuleBase)}
        labels = [*parameters[: len(args)], *(f"argument {i}" for i in range(len(parameters), len(args))), *options]
        if self.mutates and not args:
            raise InvalidTypeError(op_name, "the state must be the first positional argument")
        for position, (label, value) in enumerate(zip(labels, (*args, *options.values()), strict=True)):
            self.sharing = self.mutates and position == 0
            parts.append(self._part(label, value))
            if self.sharing:
                self.first_input = len(self.objects)
        if op_name != "eval_shape":  # which caches nothing
            self.refuse_opaque()
        if self.mutates:
            self.state = Flat(args[0], op_name)
            self._refuse_numpy_state(labels[0])
            self.state_as_read = AsRead(self.state)
        self.argument_nodes = self.nodes(self.named_leaves)
        nodes = [*(leaf._node for leaf in self.leaves[: self.named_leaves]), *self.argument_nodes]
        self.has_failed_input = any(node.error is not None for node in nodes)
        all_labels = (*(name.label for name in self.names), *labels)
        self.key = Key(
            all_labels, tuple(parts), len(self.names), len(args), tuple(x.type for x in nodes), context.settings
        )
        self.key_hash = hash(self.key)

    def _part(self, label: str, value: Any) -> Structure:
        self._trail = [label]
        return self.visit(value)

    def visit(self, item: Any) -> Structure:
        if self._in_captures and isinstance(item, NUMPY_LEAVES):
            return self.static(item)  # it may have been used in any way, so it is no input
        if is_scipy_sparse(item) and not self.sharing:
            item = imported("nuvec.sparse.csr").from_scipy(item)
        return super().visit(item)

    def _refuse_numpy_state(self, label: str) -> None:
        for position, leaf in enumerate(self.state.leaves):
            if not isinstance(leaf, Array):
                problem = f"the state has NumPy data at {shown(leaf_paths(self.state.structure, label)[position])}"
                raise TreeError(self.op_name, f"{problem}, which could not be written back; use nv.array")

"""Turns a file's contents into arrays, or into a tree like a given one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from nuvec import ops
from nuvec.arrays.array import Array, Param, wrap
from nuvec.arrays.operands import from_numpy
from nuvec.base.context import context
from nuvec.base.devices import Device
from nuvec.base.dtypes import is_inexact
from nuvec.base.errors import FileError
from nuvec.files.contents import Contents, Tensor, is_plain
from nuvec.files.packing import require_distinct, ties_of
from nuvec.optim.updater import Updater
from nuvec.structure.flat import Flat, build, handles, new_handle
from nuvec.structure.kinds import EXTRA
from nuvec.structure.nodes import ARRAY, Container, Leaf, Static, Structure, join, object_paths, shown


def _array(tensor: Tensor, device: Device) -> Array:
    return wrap(from_numpy(tensor.read(), device, copy=False))


def unpack(contents: Contents) -> dict[str, Any]:
    arrays = {name: _array(tensor, context.settings.device) for name, tensor in contents.tensors.items()}
    return arrays | contents.values


def unpack_like(contents: Contents, like: Any, strict: bool) -> Any:
    return _Filler(contents, Flat(_with_slots(like, contents), "load"), strict).filled()


def _with_slots(like: Any, contents: Contents) -> Any:
    """A copy of `like` whose optimizers have just the slots that the saved ones had."""
    flat, objects = Flat(like, "load"), list[Any]()
    copy = build(flat.structure, handles(flat.nodes()), objects, private=True)
    paths = dict(zip(map(id, objects), object_paths(flat.structure), strict=True))
    for item in objects:
        if isinstance(item, Updater) and paths[id(item.step)] in contents.tensors:
            for slots in item._slots():
                prefix, known = paths[id(slots)] + ".", dict(slots)
                slots.clear()
                for name, tensor in contents.tensors.items():
                    if name.startswith(prefix):
                        key = name.removeprefix(prefix)
                        slots[key] = known.get(key, ops.zeros(tensor.shape, tensor.dtype, device=item.step.device))
    return copy


def _first_path(path: str, ties: dict[str, str]) -> str:
    for _ in ties:  # bounded, since the ties of a damaged file may form a circle
        alias = next((alias for alias in ties if path == alias or path.startswith(alias + ".")), None)
        if alias is None:
            break
        path = ties[alias] + path.removeprefix(alias)
    return path


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(shown, names))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return np.array_equal(first.read(), second.read(), equal_nan=is_inexact(first.dtype))


class _Filler:
    """What is tied in the file or in `like` is tied in the result."""

    def __init__(self, contents: Contents, like: Flat, strict: bool) -> None:
        require_distinct(like.paths, "load")
        self._contents, self._like, self._strict = contents, like, strict
        self._like_ties, self._plain = ties_of(like.structure), contents.settings | contents.values
        self._used: set[str] = set()
        self._params: dict[str, Param] = {}
        self._names: dict[str, str] = {}  # the file's name for each path of `like`
        for name, tensor in contents.tensors.items():
            first = self._names.setdefault(_first_path(name, self._like_ties), name)
            if first != name:
                if not _are_equal(tensor, contents.tensors[first]):
                    raise FileError("", f"tensors '{first}' and '{name}' differ, but `like` ties them")
                self._used.add(name)

    def filled(self) -> Any:
        structure, paths = self._with_values(self._like.structure, ""), self._like.paths
        names = [self._name_for(path) for path in paths]
        self._used.update(name for name in names if name is not None)
        if problems := self._mismatches(names):
            raise FileError("", "; ".join(problems))
        sources = zip(names, self._like.leaves, strict=True)
        return build(structure, lambda role: self._leaf(role, *next(sources)))

    def _mismatches(self, names: list[str | None]) -> list[str]:
        """All of them, found before any tensor is read."""
        contents, missing, misshapen, narrowed = self._contents, [], [], []
        for path, name, old in zip(self._like.paths, names, self._like.leaves, strict=True):
            if name is None:
                missing.append(path)
            elif (new := contents.tensors[name]).shape != old.shape:
                misshapen.append(f"tensor '{name}' has shape {new.shape}, but `like` has {old.shape} there")
            elif not np.can_cast(new.dtype, old.dtype):
                narrowed.append(f"tensor '{name}' is {new.dtype}, which does not fit the {old.dtype} in `like`")
        extra = [name for name in (*contents.tensors, *contents.values) if name not in self._used]
        lacks = [f"it lacks {_listed(missing)}"] if missing else []
        lacks += [f"`like` has no place for {_listed(extra)}"] if extra else []
        problems = list(misshapen)
        if self._strict and lacks:
            problems += [", and ".join(lacks), "pass rename= if the paths differ, or strict=False to load what matches"]
        if self._strict and narrowed:
            problems += [*narrowed, "pass strict=False to convert"]
        return problems

    def _name_for(self, path: str) -> str | None:
        return self._names.get(path, self._names.get(_first_path(path, self._contents.ties)))

    def _with_values(self, part: Structure, path: str) -> Structure:
        if isinstance(part, Container):
            children = (
                child if key is EXTRA or key in part.kind.modes else self._with_values(child, join(path, key))
                for key, child in zip(part.keys, part.children, strict=True)
            )
            return part._replace(children=tuple(children))
        if isinstance(part, Static) and (part.value is None or is_plain(part.value)):
            name = path if path in self._plain else _first_path(path, self._contents.ties)
            if name in self._plain:
                self._used.add(name)
                return Static(self._plain[name], None)
        return part

    def _leaf(self, role: Leaf, name: str | None, old: Array) -> Array:
        if name is None:
            return old
        if isinstance(old, Param) and name in self._params:
            return self._params[name]
        node = _array(self._contents.tensors[name], old.device).astype(old.dtype).eval()._read()
        handle = old._like(node) if role is ARRAY else new_handle(role, node)  # a variable stays one
        return self._params.setdefault(name, handle) if isinstance(handle, Param) else handle

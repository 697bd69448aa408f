"""Turns a tree into a file's contents."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.errors import TreeError
from nuvec._frontend import ops, settings
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.files.contents import Contents, Tensor, is_plain
from nuvec._frontend.files.optimizers import is_optimizer, scheduled_fields
from nuvec._frontend.trees.commits import snapshot
from nuvec._frontend.trees.flat import (
    Container,
    Flat,
    Same,
    Static,
    Structure,
    join,
    leaves_within,
    object_paths,
    shown,
    walk,
)
from nuvec._frontend.trees.kinds import EXTRA, RecordKind, kind_of

_CODE_LIKE = (np.dtype, Device)  # like functions, these come from `like` on loading


def static_values(structure: Structure) -> Iterator[tuple[str, Any, bool]]:
    """Each static value but the modes, with its path and whether it is a setting, as in a skip field."""
    if isinstance(structure, Static):
        yield "", structure.value, False
    for path, part in walk(structure):
        if isinstance(part, Container):
            for key, child in zip(part.keys, part.children, strict=True):
                if isinstance(child, Static) and key is not EXTRA and key not in part.kind.modes:
                    yield join(path, key), child.value, part.kind.is_static(key)


def ties_of(structure: Structure) -> dict[str, str]:
    first_paths = object_paths(structure)
    return {path: first_paths[part.number] for path, part in walk(structure) if isinstance(part, Same)}


def require_distinct(paths: list[str], op_name: str) -> None:
    seen: set[str] = set()
    for path in paths:
        if path in seen:
            raise TreeError(op_name, f"two entries of the tree have the path {shown(path)}; rename a key")
        seen.add(path)


def as_python(value: Any) -> Any:
    """A NumPy scalar in a skip field is a setting like any other number."""
    return value.item() if isinstance(value, np.integer | np.floating | np.bool_) else value


def _record_classes(flat: Flat, contents: Contents) -> None:
    objects = zip(object_paths(flat.structure), flat.objects, strict=True)
    records = [(path, item) for path, item in objects if isinstance(kind_of(type(item)), RecordKind)]
    require_distinct([path for path, _ in records], "save")
    for path, item in records:
        contents.classes[path] = type(item).__name__
        if is_optimizer(item) and (fields := scheduled_fields(item)):
            contents.schedules[path] = fields


def pack(tree: Any) -> Contents:
    flat = Flat(snapshot(tree), "save")
    contents, paths = Contents(ties=ties_of(flat.structure)), list(flat.paths)
    for path, static, is_setting in static_values(flat.structure):
        value = as_python(static)
        if value is None or is_plain(value):
            (contents.settings if is_setting else contents.values)[path] = value
            paths.append(path)
        elif isinstance(value, enum.Enum):
            contents.enums[path] = str(value.name)
            paths.append(path)
        elif is_setting and leaves_within(value, (Array, np.ndarray)):
            raise TreeError("save", f"{shown(path)} holds an array in a skip field; move it to an ordinary field")
        elif not (is_setting or callable(value) or isinstance(value, _CODE_LIKE)):
            fix = "convert it to an array, number or string, or put it in a skip field to leave it out"
            raise TreeError("save", f"{shown(path)} is a {type(value).__name__}, which a file cannot hold; {fix}")
    require_distinct([*paths, *contents.ties], "save")
    _record_classes(flat, contents)
    arrays = [leaf if isinstance(leaf, Array) else ops.array(leaf, device=CPU) for leaf in flat.leaves]
    settings.eval(arrays)
    contents.tensors = {path: Tensor.of(x) for path, x in zip(flat.paths, arrays, strict=True)}
    return contents

"""Turns a tree into a file's contents."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol, TypeGuard

import numpy as np

from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.errors import FileError, TreeError
from nuvec._frontend import ops, settings
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.files.contents import Contents, Tensor, is_plain
from nuvec._frontend.files.in_memory import foreign_paths
from nuvec._frontend.trees.commits import snapshot
from nuvec._frontend.trees.flat import (
    Container,
    Flat,
    Same,
    Static,
    Structure,
    build,
    handles,
    join,
    leaves_within,
    object_paths,
    shown,
    walk,
)
from nuvec._frontend.trees.kinds import EXTRA, RecordKind, kind_of


class Optimizer(Protocol):
    """What files need of one. It may also have `_upgrade(saved)`, to bring an older release's state up to date."""

    @property
    def step(self) -> Array: ...

    def _slots(self) -> list[dict[Any, Any]]: ...


def is_optimizer(item: Any) -> TypeGuard[Optimizer]:
    return callable(getattr(type(item), "_slots", None))


def scheduled_fields(optimizer: Optimizer) -> tuple[str, ...]:
    tree_kind = kind_of(type(optimizer))
    assert tree_kind is not None
    fields = zip(*tree_kind.split(optimizer), strict=True)
    return tuple(str(key) for key, value in fields if tree_kind.is_static(key) and callable(value))


def with_saved_slots(like: Any, contents: Contents) -> Any:
    """A copy of `like` whose optimizers have just the slots that the saved ones had. It may upgrade `contents`."""
    flat, objects = Flat(like, "load"), list[Any]()
    copy = build(flat.structure, handles(flat.nodes(), flat.marks()), objects, private=True)
    paths, taken = dict(zip(map(id, objects), object_paths(flat.structure), strict=True)), set(flat.paths)
    for item in objects:
        if is_optimizer(item) and paths[id(item.step)] in contents.tensors:
            if paths[id(item)] in contents.classes:
                _require_same(item, paths[id(item)], contents)
            else:
                _upgrade(item, paths[id(item)], contents)
                _require_settings(item, paths[id(item)], contents)
            for slots in item._slots():
                _refill(slots, paths[id(slots)], contents, taken, item.step)
    return copy


def _require_same(optimizer: Optimizer, path: str, contents: Contents) -> None:
    if contents.classes[path] != type(optimizer).__name__:
        raise _other_optimizer(optimizer, path, f"is {contents.classes[path]}")
    if any(field not in scheduled_fields(optimizer) for field in contents.schedules.get(path, ())):
        problem = f"the optimizer at {shown(path)} was saved with a schedule, but the one in `like` has none"
        fix = "give it the schedule, which a file cannot hold; for a constant rate, assign one after loading"
        raise FileError("", f"{problem}; {fix}")


def _require_settings(optimizer: Optimizer, path: str, contents: Contents) -> None:
    """Where a file records no class, a setting that this optimizer lacks shows that it was another."""
    for name in _under(path, contents.settings):
        if "." not in name and not hasattr(optimizer, name):
            raise _other_optimizer(optimizer, path, f"has the setting '{name}'")


def _other_optimizer(optimizer: Optimizer, path: str, saved: str) -> FileError:
    problem = f"the optimizer that was saved at {shown(path)} {saved}, but `like` has {type(optimizer).__name__} there"
    return FileError("", f"{problem}; use the saved class, or load only the model, with prefix=, to start a new one")


def _under(path: str, entries: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{path}." if path else ""
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


def _upgrade(optimizer: Optimizer, path: str, contents: Contents) -> None:
    if (upgrade := getattr(optimizer, "_upgrade", None)) is None:
        return
    arrays = {name: tensor.as_array(CPU) for name, tensor in _under(path, contents.tensors).items()}
    values = _under(path, contents.values)
    saved = _under(path, contents.settings) | values | arrays
    for name in saved:
        for section in (contents.tensors, contents.values, contents.settings):
            section.pop(join(path, name), None)
    upgrade(saved)
    for name, entry in saved.items():
        if isinstance(entry, Array):
            contents.tensors[join(path, name)] = Tensor.of(entry)
        else:
            (contents.values if name in values else contents.settings)[join(path, name)] = entry


def _refill(slots: dict[Any, Any], path: str, contents: Contents, taken: set[str], step: Array) -> None:
    """`taken` has the paths of all arrays in `like`."""
    known = {str(key): (key, slots.pop(key)) for key in list(slots) if isinstance(slots[key], Array)}
    for name, tensor in _under(path, contents.tensors).items():
        if name in known:
            slots.update([known[name]])
        elif f"{path}.{name}" not in taken:
            slots[name] = ops.zeros(tensor.shape, tensor.dtype, device=step.device)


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
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise TreeError(op_name, f"two entries of the tree have the path {shown(twice[0])}; rename a key")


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
    contents.foreign = dict.fromkeys(foreign_paths(flat), True)
    arrays = [leaf if isinstance(leaf, Array) else ops.array(leaf, device=CPU) for leaf in flat.leaves]
    settings.eval(arrays)
    contents.tensors = {path: Tensor.of(x) for path, x in zip(flat.paths, arrays, strict=True)}
    return contents

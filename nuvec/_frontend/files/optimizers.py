"""Fits the optimizers in `like` to those that were saved."""

from __future__ import annotations

from typing import Any, Protocol, TypeGuard

from nuvec._core.base.devices import CPU
from nuvec._core.base.errors import FileError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.files.contents import Contents, Tensor
from nuvec._frontend.trees.flat import Flat, build, handles, join, object_paths, shown
from nuvec._frontend.trees.kinds import kind_of


class Optimizer(Protocol):
    """What files need of one. It may also have `_upgrade(saved)`, to bring an older release's state up to date."""

    @property
    def step(self) -> Array: ...

    def _slots(self) -> list[dict[Any, Any]]: ...


def is_optimizer(item: Any) -> TypeGuard[Optimizer]:
    return callable(getattr(type(item), "_slots", None))


def scheduled_fields(optimizer: Optimizer) -> tuple[str, ...]:
    kind = kind_of(type(optimizer))
    assert kind is not None
    fields = zip(*kind.split(optimizer), strict=True)
    return tuple(str(key) for key, value in fields if kind.is_static(key) and callable(value))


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

"""What a module holds: a walk over its members, a cached index of its parameters, and the summary that it prints."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from operator import is_
from typing import Any, NamedTuple

import attrs

from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.trees.flat import Flat, join
from nuvec._frontend.trees.kinds import UNSET, ModuleBase, kind_of


def members(item: Any, path: str = "", *, deep: bool = True, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Modules, arrays and other values outside static fields, parents first. Unless `deep`, it enters no module.

    Unlike flattening, this meets a tied `Param` at each of its places.
    """
    tree_kind = kind_of(type(item))
    if tree_kind is None or id(item) in above:
        return
    for key, value in zip(*tree_kind.split(item), strict=True):
        if not tree_kind.is_static(key):
            is_module = isinstance(value, ModuleBase)
            if is_module or kind_of(type(value)) is None:
                yield join(path, key), value
            if deep or not is_module:
                yield from members(value, join(path, key), deep=deep, above=(*above, id(item)))


def replaced(item: Any, new: Mapping[str, Any], path: str = "") -> Any:
    """`item` with the values in `new` at their paths. Only tuples are made anew."""
    tree_kind = kind_of(type(item))
    if tree_kind is None:
        return item
    keys, old = tree_kind.split(item)
    places = [None if tree_kind.is_static(key) else join(path, key) for key in keys]
    values = [
        value if place is None else new[place] if place in new else replaced(value, new, place)
        for place, value in zip(places, old, strict=True)
    ]
    if all(value is before for value, before in zip(values, old, strict=True)):
        return item
    if not tree_kind.is_mutable:
        return tree_kind.build(keys, values)
    tree_kind.refill(item, keys, values)
    return item


class ParamIndex:
    """A model's parameters. Flattening it anew would cost more than a small model's step.

    It must not refer to the model, which may be its owner and would then never be freed.
    """

    def __init__(self, model: Any, op_name: str) -> None:
        flat = Flat(model, op_name)
        found = {id(store): store for store in map(store_of, flat.leaves) if store is not None}
        self.stores = list(found.values())  # what holds the values and gradients
        self.notes: Any = None  # whatever the owner caches beside it
        self._class, self._kind = type(model), kind_of(type(model))
        tree_kinds = ((item, kind_of(type(item))) for item in flat.objects[1:])
        self._inner = [(item, k.split) for item, k in tree_kinds if k is not None and k.is_mutable]
        self._contents = self._read(model)

    def _read(self, model: Any) -> list[Any]:
        contents = [*self._kind.split(model)[1]] if self._kind else [model]
        for item, split in self._inner:
            contents += split(item)[1]
        return contents

    def fits(self, model: Any) -> bool:
        if type(model) is not self._class:
            return False
        contents = self._read(model)
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))


_indices: dict[int, ParamIndex] = {}  # by the id of their owners


def param_index(model: Any, op_name: str, owner: Any) -> ParamIndex:
    """The model's index, which is kept for as long as `owner` lives."""
    known = _indices.get(id(owner))
    if known is not None and known.fits(model):
        return known
    index = ParamIndex(model, op_name)
    with suppress(TypeError):  # the owner takes no weak references
        if known is None:
            weakref.finalize(owner, _indices.pop, id(owner), None)
        _indices[id(owner)] = index
    return index


class _Row(NamedTuple):
    text: str
    total: int = 0
    frozen: int = 0


def _shown(value: Any) -> str:
    return getattr(value, "__name__", None) or reprlib.repr(value)


def _settings(module: Any) -> list[str]:
    tree_kind = kind_of(type(module))
    assert tree_kind is not None
    fields = attrs.fields(type(module))
    hidden = tree_kind.modes | {field.name for field in fields if not field.repr}
    hidden |= {field.name for field in fields if field.kw_only and getattr(module, field.name, UNSET) is field.default}
    pairs = [(key, value) for key, value in zip(*tree_kind.split(module), strict=True) if tree_kind.is_static(key)]
    return [f"{key}={_shown(value)}" for key, value in pairs if key not in hidden and value is not UNSET]


def _rows(module: Any, path: str, first_paths: dict[int, str]) -> list[_Row]:
    """The module's own row, which counts all inside it, and then the indented rows of its layers."""
    if id(module) in first_paths and any(isinstance(value, Array) for _, value in members(module)):
        return [_Row(f"tied to {first_paths[id(module)] or 'the model'}")]
    first_paths[id(module)] = path
    parts, own, layers = [], [], []
    for name, value in members(module, deep=False):
        if isinstance(value, ModuleBase):
            layers.append((name, _rows(value, join(path, name), first_paths)))
        elif isinstance(value, Param) and id(value) in first_paths:
            parts.append(f"{name} tied to {first_paths[id(value)]}")
        elif isinstance(value, Array):
            parts.append(f"{name}={value.shape}")
            if isinstance(value, Param):
                first_paths[id(value)] = join(path, name)
                own.append(_Row("", value.size, value.size * value.frozen))
        elif callable(value):
            layers.append((name, [_Row(_shown(value))]))
        elif value is not None and value is not UNSET:
            parts.append(f"{name}={_shown(value)}")
    counted = [*own, *(rows[0] for _, rows in layers)]
    text = f"{type(module).__name__}({', '.join(parts + _settings(module))})"
    result = [_Row(text, sum(row.total for row in counted), sum(row.frozen for row in counted))]
    # Like neighbours in a list are shown once.
    for (_, (head, *rest)), run in groupby(layers, lambda layer: (layer[0].rpartition(".")[0] or layer[0], layer[1])):
        names = [name for name, _ in run]
        label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}, each"
        result += [row._replace(text=f"  {row.text}") for row in (head._replace(text=f"{label}: {head.text}"), *rest)]
    return result


def summary(module: Any) -> str:
    rows = _rows(module, "", {})
    arrays = {id(value): value for _, value in members(module) if isinstance(value, Array)}.values()
    if not arrays:
        return "\n".join(row.text for row in rows)
    _, total, frozen = rows[0]
    digits, lines = len(f"{total:,}"), []
    for text, count, fixed in rows:
        note = "" if not fixed else "  [frozen]" if fixed == count else f"  [{fixed:,} frozen]"
        lines.append((f"{count:,}" if count else "").rjust(digits) + f"  {text}{note}")
    totals = f"{total:,} parameters: {total - frozen:,} trainable, {frozen:,} frozen"
    if buffered := sum(array.size for array in arrays if not isinstance(array, Param)):
        totals += f"; {buffered:,} values in buffers"
    dtypes = ", ".join(sorted({str(array.dtype) for array in arrays}))
    return "\n".join([*lines, f"{totals}; {_in_units(sum(array.nbytes for array in arrays))} of {dtypes}"])


def _in_units(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} bytes"

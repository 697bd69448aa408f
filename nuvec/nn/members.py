"""What a module holds, at every path. Unlike flattening, this meets a tied `Param` at each of its places."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nuvec._frontend.trees.kinds import ModuleBase, kind_of
from nuvec._frontend.trees.nodes import join


def members(item: Any, path: str = "", *, deep: bool = True, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Modules, arrays and other values outside static fields, parents first. Unless `deep`, it enters no module."""
    kind = kind_of(type(item))
    if kind is None or id(item) in above:
        return
    for key, value in zip(*kind.split(item), strict=True):
        if not kind.is_static(key):
            is_module = isinstance(value, ModuleBase)
            if is_module or kind_of(type(value)) is None:
                yield join(path, key), value
            if deep or not is_module:
                yield from members(value, join(path, key), deep=deep, above=(*above, id(item)))


def replaced(item: Any, new: Mapping[str, Any], path: str = "") -> Any:
    """`item` with the values in `new` at their paths. Only tuples are made anew."""
    kind = kind_of(type(item))
    if kind is None:
        return item
    keys, old = kind.split(item)
    places = [None if kind.is_static(key) else join(path, key) for key in keys]
    values = [
        value if place is None else new[place] if place in new else replaced(value, new, place)
        for place, value in zip(places, old, strict=True)
    ]
    if all(value is before for value, before in zip(values, old, strict=True)):
        return item
    if not kind.is_mutable:
        return kind.build(keys, values)
    kind.refill(item, keys, values)
    return item

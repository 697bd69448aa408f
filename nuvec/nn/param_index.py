"""Caches where a model's parameters are. Flattening it anew would cost more than a small model's step."""

from __future__ import annotations

import weakref
from contextlib import suppress
from operator import is_
from typing import Any

from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.trees.flat import Flat
from nuvec._frontend.trees.kinds import kind_of


class ParamIndex:
    """A model's parameters. It must not refer to the model, which may be its owner and would then never be freed."""

    def __init__(self, model: Any, op_name: str) -> None:
        flat = Flat(model, op_name)
        found = {id(store): store for store in map(store_of, flat.leaves) if store is not None}
        self.stores = list(found.values())  # what holds the values and gradients
        self.notes: Any = None  # whatever the owner caches beside it
        self._class, self._kind = type(model), kind_of(type(model))
        kinds = ((item, kind_of(type(item))) for item in flat.objects[1:])
        self._inner = [(item, kind.split) for item, kind in kinds if kind is not None and kind.is_mutable]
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

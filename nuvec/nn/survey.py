"""Remembers where a model's parameters are. Taking it apart anew would cost more than a small model's step."""

from __future__ import annotations

import weakref
from contextlib import suppress
from operator import is_
from typing import Any

from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.trees.flat import Flat
from nuvec._frontend.trees.kinds import kind_of


class Survey:
    """It has no reference to the model itself, which may be its owner."""

    def __init__(self, model: Any, op_name: str) -> None:
        flat = Flat(model, op_name)
        found = {id(store): store for store in map(store_of, flat.leaves) if store is not None}
        self.stores = list(found.values())  # what holds the values and gradients
        self.notes: Any = None  # the owner's own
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


_surveys: dict[int, Survey] = {}  # by the id of their owners


def survey_of(model: Any, op_name: str, owner: Any) -> Survey:
    """The survey is kept for as long as `owner` lives."""
    known = _surveys.get(id(owner))
    if known is not None and known.fits(model):
        return known
    survey = Survey(model, op_name)
    with suppress(TypeError):  # the owner takes no weak references
        if known is None:
            weakref.finalize(owner, _surveys.pop, id(owner), None)
        _surveys[id(owner)] = survey
    return survey

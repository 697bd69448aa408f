"""Which handles have served as parameters. This tells a model from its gradient, which has the same structure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from nuvec._frontend.arrays.handle import Handle

_parameters: WeakValueDictionary[int, Handle] = WeakValueDictionary()  # by id, since `==` on arrays is element-wise


def mark_as_parameters(leaves: Iterable[Any]) -> None:
    """For the leaves that a layer was given, that a gradient is taken by, or that an optimizer trains."""
    for leaf in leaves:
        if isinstance(leaf, Handle) and id(leaf) not in _parameters:
            _parameters[id(leaf)] = leaf


def is_parameter(leaf: Any) -> bool:
    return id(leaf) in _parameters

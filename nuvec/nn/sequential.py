"""Layers in a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.errors import InvalidTypeError
from nuvec._frontend.trees.fields import define
from nuvec.nn.module import Module


@define
class Sequential(Module):
    """Calls each of its `layers`, which are modules or plain functions, on the result of the one before.

    >>> nn.Sequential(nn.Linear(3, 8), nn.relu, nn.Linear(8, 2))(nv.ones(3)).shape
    (2,)
    """

    layers: list[Callable[[Any], Any]]

    def __init__(self, *modules: Callable[[Any], Any]) -> None:
        for position, layer in enumerate(modules):
            if not callable(layer) or isinstance(layer, type):
                found = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
                fix = "pass layers or functions one by one, as in Sequential(nn.Linear(2, 3), nn.ReLU())"
                raise InvalidTypeError("Sequential", f"argument {position} is {found}; {fix}")
        self.layers = list(modules)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

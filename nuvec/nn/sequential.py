"""Layers in a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias, overload

from nuvec._core.base.errors import InvalidIndexError, InvalidTypeError
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.fields import define
from nuvec.nn.module import Module

Layer: TypeAlias = Callable[[Any], Any]


def _checked(layer: Layer, what: str) -> Layer:
    if not callable(layer) or isinstance(layer, type):
        found = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
        fix = "pass layers or functions one by one, as in Sequential(nn.Linear(2, 3), nn.ReLU())"
        raise InvalidTypeError("Sequential", f"{what} is {found}; {fix}")
    return layer


@define
class Sequential(Module):
    """Calls each of its `layers`, which are modules or plain functions, on the result of the one before.

    It is indexed, measured and iterated as that list is. A slice is a `Sequential` that shares the layers.

    >>> model = nn.Sequential(nn.Linear(3, 8), nn.relu, nn.Linear(8, 2))
    >>> model(nv.ones(3)).shape
    (2,)
    >>> len(model), model[-1].weight.shape, model[:2](nv.ones(3)).shape
    (3, (2, 8), (8,))
    """

    layers: list[Layer]

    def __init__(self, *modules: Layer) -> None:
        self.layers = [_checked(layer, f"argument {position}") for position, layer in enumerate(modules)]

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[self._position(index)]
        part = Sequential(*self.layers[index])
        part.training = self.training
        return part

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.layers[self._position(index)] = _checked(layer, "the new layer")

    def append(self, layer: Layer) -> Self:
        """Add a layer at the end.

        >>> len(nn.Sequential(nn.ReLU()).append(nn.Tanh()))
        2
        """
        self.layers.append(_checked(layer, "the new layer"))
        return self

    def _position(self, index: int) -> int:
        with errors_of("Sequential"):
            position = as_int(index, "the index")
        if not -len(self) <= position < len(self):
            raise InvalidIndexError("Sequential", f"index {position} is outside its {len(self)} layers")
        return position

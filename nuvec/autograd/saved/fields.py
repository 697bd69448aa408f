"""Reads the objects of a graph file's header. Nothing gets through without its type and range being checked."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from math import prod
from typing import Any

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape

MAX_ELEMENTS, MAX_AXES, MAX_TEXT = 1 << 32, 32, 1000
DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FileError("", problem)


def require_size(shape: Shape) -> None:
    require(len(shape) <= MAX_AXES, f"an array has {len(shape)} axes, and the limit is {MAX_AXES}")
    if prod(extent or 1 for extent in shape) > MAX_ELEMENTS:
        raise FileError("", f"shape {shape} is past the limit of {MAX_ELEMENTS} elements")


class Fields:
    """One JSON object. Each field is taken once, and `finish` refuses those that are left."""

    def __init__(self, entry: Any) -> None:
        if type(entry) is not dict:
            raise FileError("", f"{reprlib.repr(entry)} should be an object")
        self._left = dict(entry)

    def take(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise FileError("", f"'{name}' is missing")
        value = self._left.pop(name)
        if type(value) not in kinds:
            raise FileError("", f"'{name}' is {reprlib.repr(value)}, but should be of type {kinds[0].__name__}")
        return value

    def is_null(self, name: str) -> bool:
        """If it is, that takes it."""
        return self._left.get(name, ...) is None and self._left.pop(name) is None

    def finish(self) -> None:
        if self._left:
            raise FileError("", f"there is an unknown field {reprlib.repr(next(iter(self._left)))}")

    def flag(self, name: str) -> bool:
        return bool(self.take(name, bool))

    def text(self, name: str) -> str:
        value: str = self.take(name, str)
        require(len(value) <= MAX_TEXT, f"'{name}' is past the limit of {MAX_TEXT} characters")
        return value

    def choice(self, name: str, options: Collection[str]) -> str:
        value = self.text(name)
        if value not in options:
            raise FileError("", f"'{name}' is {reprlib.repr(value)}, but should be one of {', '.join(options)}")
        return value

    def integer(self, name: str, low: int = 0, high: int = MAX_ELEMENTS) -> int:
        return _within(name, self.take(name, int), low, high)

    def integers(self, name: str, count: int | None = None, low: int = 0, high: int = MAX_ELEMENTS) -> Shape:
        values = self.take(name, list)
        require(len(values) <= MAX_AXES, f"'{name}' has {len(values)} entries, and the limit is {MAX_AXES}")
        require(count in (None, len(values)), f"'{name}' has {len(values)} entries, but should have {count}")
        return tuple([_within(name, value, low, high) for value in values])

    def axes(self, name: str, rank: int) -> Shape:
        axes = self.integers(name, None, 0, rank - 1)
        require(len(set(axes)) == len(axes), f"'{name}' has an axis twice")
        return axes

    def shape(self) -> Shape:
        require_size(shape := self.integers("shape"))
        return shape

    def dtype(self) -> DType:
        return DTYPES[self.choice("dtype", DTYPES)]


def _within(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise FileError("", f"'{name}' has {reprlib.repr(value)}, outside the limits of {low} and {high}")
    return value

"""What a file holds, whatever its format, and how the parts that are no tensors are written as metadata."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import attrs

from nuvec.base.dtypes import DType, NumpyArray
from nuvec.base.errors import FileError
from nuvec.base.layout import Shape

VERSION = 2
VERSION_KEY = "nuvec.version"
_SECTIONS = ("values", "settings", "ties")


def is_plain(value: Any) -> bool:
    """Whether JSON holds the value exactly."""
    return type(value) in (bool, int, float, str) or (type(value) is tuple and all(map(is_plain, value)))


class Tensor(NamedTuple):
    """Its elements are fetched only if they are wanted."""

    shape: Shape
    dtype: DType
    read: Callable[[], NumpyArray]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@attrs.define
class Contents:
    """Everything goes by its path in the tree."""

    tensors: dict[str, Tensor] = attrs.Factory(dict)
    values: dict[str, Any] = attrs.Factory(dict)  # plain numbers and strings
    settings: dict[str, Any] = attrs.Factory(dict)  # those in skip fields
    ties: dict[str, str] = attrs.Factory(dict)  # the first path of a Param or module that is met again
    notes: dict[str, str] = attrs.Factory(dict)  # a user's or another tool's metadata, in safetensors only

    def metadata(self) -> dict[str, str]:
        sections = {f"nuvec.{name}": json.dumps(part) for name in _SECTIONS if (part := getattr(self, name))}
        return {VERSION_KEY: str(VERSION), **sections}

    @classmethod
    def from_metadata(cls, metadata: Any) -> Contents:
        """Without tensors yet. A file from another tool has none of our keys."""
        if not isinstance(metadata, dict):
            raise FileError("", "its metadata is damaged")
        version = metadata.get(VERSION_KEY, str(VERSION))
        if not (isinstance(version, str) and version.isdecimal() and len(version) < 10):
            raise FileError("", f"its format version {version!r} is no number")
        if int(version) > VERSION:
            raise FileError("", f"it has format version {version}, and this nuvec reads up to {VERSION}; upgrade nuvec")
        return cls({}, *(_section(metadata, name) for name in _SECTIONS))


def _section(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    try:
        section = {path: tupled(value) for path, value in json.loads(metadata.get(f"nuvec.{name}", "{}")).items()}
        if all(isinstance(value, str) if name == "ties" else is_plain(value) for value in section.values()):
            return section
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise FileError("", f"its metadata 'nuvec.{name}' is damaged")


def listed_in(metadata: dict[str, str], key: str, item_type: type) -> list[Any]:
    with suppress(ValueError, RecursionError):
        items = json.loads(metadata.get(key, "[]"))
        if isinstance(items, list) and all(type(item) is item_type for item in items):
            return items
    raise FileError("", f"its metadata '{key}' is damaged")


def tupled(value: Any) -> Any:
    return tuple(map(tupled, value)) if isinstance(value, list) else value

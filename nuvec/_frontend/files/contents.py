"""What a file holds, whatever its format, and how the parts that are no tensors are written as metadata."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import attrs

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, NumpyArray, uint8
from nuvec._core.base.errors import Error, FileError
from nuvec._core.base.layout import Shape
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.operands import from_numpy
from nuvec._frontend.arrays.scalars import marking

VERSION = 3
VERSION_KEY, _TIME_KEY = "nuvec.version", "nuvec.time"


def is_plain(value: Any) -> bool:
    """Whether JSON holds the value exactly."""
    return type(value) in (bool, int, float, str) or (type(value) is tuple and all(map(is_plain, value)))


_SECTIONS: dict[str, Callable[[Any], bool]] = {  # each with the test of an entry
    "values": lambda entry: entry is None or is_plain(entry),
    "settings": lambda entry: entry is None or is_plain(entry),
    "enums": lambda entry: isinstance(entry, str),
    "ties": lambda entry: isinstance(entry, str),
    "classes": lambda entry: isinstance(entry, str),
    "schedules": lambda entry: isinstance(entry, tuple),
    "foreign": lambda entry: entry is True,
}


class Tensor(NamedTuple):
    """Its elements are fetched only if they are wanted."""

    shape: Shape
    dtype: DType
    read: Callable[[], NumpyArray]
    also_fits: tuple[str, ...] = ()  # narrower dtypes that hold its values exactly
    is_readable: bool = True

    @classmethod
    def of(cls, array: Array) -> Tensor:
        return cls(array.shape, array.dtype, array._host)

    @classmethod
    def unreadable(cls, error: Error) -> Tensor:
        """It raises only when it is read, so it blocks no load that leaves it out."""

        def read() -> NumpyArray:
            raise error

        return cls((), uint8, read, is_readable=False)

    @classmethod
    def unsupported(cls, name: str, dtype: object) -> Tensor:
        fix = f"leave it out with rename={{{name!r}: None}}"
        return cls.unreadable(FileError("", f"tensor '{name}' has dtype {dtype}, which is not supported; {fix}"))

    @marking
    def as_array(self, device: Device) -> Array:
        return wrap(from_numpy(self.read(), device, copy=False))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@attrs.define
class Contents:
    """Everything goes by its path in the tree."""

    tensors: dict[str, Tensor] = attrs.Factory(dict)
    values: dict[str, Any] = attrs.Factory(dict)  # plain numbers, strings and None
    settings: dict[str, Any] = attrs.Factory(dict)  # those in skip fields
    enums: dict[str, str] = attrs.Factory(dict)  # the name of each member
    ties: dict[str, str] = attrs.Factory(dict)  # the first path of a Param or module that is met again
    classes: dict[str, str] = attrs.Factory(dict)  # the name of each module's, optimizer's or record's class
    schedules: dict[str, tuple[str, ...]] = attrs.Factory(dict)  # the fields in which an optimizer has a function
    foreign: dict[str, bool] = attrs.Factory(dict)  # the tensors that were saved as another tool's file had them
    notes: dict[str, Any] = attrs.Factory(dict)  # a user's or another tool's metadata, in safetensors and GGUF
    saved_at: int | None = None  # in nanoseconds since 1970
    has_our_layout: bool = False  # it says that nuvec or MLX wrote it

    def of_unknown_layout(self) -> dict[str, Tensor]:
        return {path: x for path, x in self.tensors.items() if not self.has_our_layout or path in self.foreign}

    def metadata(self) -> dict[str, str]:
        try:
            sections = {f"nuvec.{name}": json.dumps(part) for name in _SECTIONS if (part := getattr(self, name))}
        except ValueError as error:  # Python limits the digits of an integer
            raise FileError("", f"a number cannot be written: {error}") from None
        return {VERSION_KEY: str(VERSION), **sections}

    @classmethod
    def from_metadata(cls, metadata: Any) -> Contents:
        """Without tensors yet. A file from another tool has none of our keys."""
        if not isinstance(metadata, dict):
            raise FileError("", "its metadata is damaged")
        if (version := version_in(metadata)) > VERSION:
            raise FileError("", f"it has format version {version}, and this nuvec reads up to {VERSION}; upgrade nuvec")
        contents = cls(**{name: _section(metadata, name) for name in _SECTIONS})  # type: ignore[arg-type]
        contents.has_our_layout = version > 0 or metadata.get("format") == "mlx"
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            contents.saved_at = int(metadata[_TIME_KEY])
        return contents


def time_stamp() -> dict[str, str]:
    return {_TIME_KEY: str(time.time_ns())}


def version_in(metadata: Mapping[str, Any]) -> int:
    """0 for a file from another tool."""
    version = metadata.get(VERSION_KEY, "0")
    if not (isinstance(version, str) and version.isdecimal() and len(version) < 10):
        raise FileError("", f"its format version {version!r} is no number")
    return int(version)


def _section(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        section = {path: tupled(value) for path, value in json.loads(metadata.get(f"nuvec.{name}", "{}")).items()}
        if all(map(_SECTIONS[name], section.values())):
            return section
    raise FileError("", f"its metadata 'nuvec.{name}' is damaged")


def listed_in(metadata: dict[str, str], key: str, item_type: type) -> list[Any]:
    with suppress(ValueError, RecursionError):
        items = json.loads(metadata.get(key, "[]"))
        if isinstance(items, list) and all(type(item) is item_type for item in items):
            return items
    raise FileError("", f"its metadata '{key}' is damaged")


def tupled(value: Any) -> Any:
    return tuple(map(tupled, value)) if isinstance(value, list) else value

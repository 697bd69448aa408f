"""Static values compare by type and value, from a snapshot, so that 1 is not 1.0 and a later change is seen."""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import struct
import types
from collections.abc import Callable, Hashable, Iterable
from copy import copy
from itertools import chain, repeat
from operator import is_
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device, Stream
from nuvec._core.base.limits import MAX_TREE_DEPTH, WRAPPING_LEVELS
from nuvec._frontend.trees.kinds import EXTRA, kind_of

_BY_VALUE = (int, str, bytes, range, np.dtype, pathlib.PurePath, fractions.Fraction, datetime.date, datetime.timedelta)
_BY_IDENTITY = (
    types.NoneType,
    types.EllipsisType,
    type,
    enum.Enum,
    types.FunctionType,
    types.ModuleType,
    np.ufunc,
    type(np.sum),
    Device,
    Stream,
)


class FixedCallable:
    """Marks callables, such as compiled functions, that are static by identity as plain functions are."""

    __slots__ = ()


_IMMUTABLE = (*_BY_VALUE, *_BY_IDENTITY, float, complex, np.generic, FixedCallable)


class BoundCallable:
    """Marks callables that compare as bound methods do."""

    __func__: Any
    __self__: Any


class Identity:
    """Compares by identity, and keeps the object alive so that its address is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_immutable(value: Any) -> bool:
    """Whether the same object is sure to be the same static value."""
    parts = [value]
    for part in parts:
        if isinstance(part, tuple | frozenset) and not hasattr(part, "__dict__"):
            parts += part
        elif not isinstance(part, _IMMUTABLE):
            return False
    return True


def shallow_match(value: Any, snapshot: Hashable) -> Callable[[Any], bool] | None:
    """For a container of immutable parts, such as a model's settings: a quick test that another has the very same."""
    cls = type(value)
    if (tree_kind := kind_of(cls)) is None:
        return None
    split = tree_kind.split
    parts = tuple(chain(*split(value)))

    def matches(other: Any) -> bool:
        own = tuple(chain(*split(other))) if type(other) is cls else None
        return own is not None and len(own) == len(parts) and all(map(is_, own, parts))

    return matches if is_immutable(parts) and freeze(value, []) == snapshot else None


def equal_match(value: Any) -> Callable[[Any], bool] | None:
    """For a plain number or text, or a tuple of them, of which each layer has its own: a quick test of another."""
    if _equal_means_same(value):
        return lambda other: type(other) is type(value) and other == value
    if type(value) is not tuple or not all(map(_equal_means_same, value)):
        return None
    classes = list(map(type, value))
    return lambda other: type(other) is tuple and list(map(type, other)) == classes and other == value


def _equal_means_same(value: Any) -> bool:
    return type(value) in (int, str, bool, types.NoneType) or (type(value) is float and value != 0)  # 0.0 == -0.0


class NestingError(Exception):
    """`steps` leads from the value that was frozen to the depth at which that stopped: containers, with a key each."""

    steps: tuple[tuple[Any, Hashable], ...] = ()


def freeze(value: Any, opaque: list[Any]) -> Hashable:
    """A hashable snapshot. Parts that could change unseen go by identity, and are added to `opaque`."""
    try:
        return freeze_within(value, opaque, MAX_TREE_DEPTH + WRAPPING_LEVELS)
    except NestingError:
        return object()  # it counts as changed, and flattening it then names the path


def freeze_within(value: Any, opaque: list[Any], room: int) -> Hashable:
    """Raises if the value has more than `room` levels of containers."""
    cls: Any = type(value)
    if isinstance(value, (*_BY_IDENTITY, FixedCallable)):
        return Identity(value)
    if isinstance(value, float | np.floating):
        return cls, struct.pack("d", value) if value == value else "nan"
    if isinstance(value, _BY_VALUE):
        return cls, value
    if isinstance(value, complex | np.generic | decimal.Decimal):
        return cls, repr(value)
    if cls in (set, frozenset):
        return cls, frozenset(_frozen_parts(value, repeat(EXTRA), value, opaque, room))
    if cls is types.BuiltinFunctionType:
        return cls, value
    if isinstance(value, types.MethodType | BoundCallable):
        instance = value.__self__
        return cls, value.__func__, Identity(instance), _frozen_parts(value, ["__self__"], [instance], [], room)
    if cls is slice or cls is functools.partial:
        names = ("start", "stop", "step") if cls is slice else ("func", "args", "keywords")
        return cls, _frozen_parts(value, names, [getattr(value, name) for name in names], opaque, room)
    if (tree_kind := kind_of(cls)) is not None:
        keys, items = tree_kind.split(value)
        return cls, _frozen_parts(value, keys, items, opaque, room), _frozen_parts(value, keys, keys, opaque, room)
    opaque.append(value)
    return Identity(value)


def _frozen_parts(
    holder: Any, keys: Iterable[Hashable], parts: Iterable[Any], opaque: list[Any], room: int
) -> tuple[Hashable, ...]:
    if room <= 0:
        raise NestingError
    snapshots = []
    for key, part in zip(keys, parts, strict=False):
        try:
            snapshots.append(freeze_within(part, opaque, room - 1))
        except NestingError as error:
            error.steps = ((holder, key), *error.steps)
            raise
    return tuple(snapshots)


def private_copy(value: Any, also: tuple[type, ...] = ()) -> Any:
    """The value with its containers and sets copied, and `also` the instances of some classes."""
    tree_kind = kind_of(type(value))
    if tree_kind is None or is_immutable(value):
        return copy(value) if type(value) is set or isinstance(value, also) else value
    keys, items = tree_kind.split(value)
    return tree_kind.build(keys, [private_copy(item, also) for item in items])

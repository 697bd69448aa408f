"""Questions about Python objects that are answered without running any of their code."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Mapping
from random import Random
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

from nuvec._frontend.transforms.captures.libraries import Owner, owner_of_class, owner_of_module
from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.statics import is_immutable

_LAYOUT = ("__dict__", "__dictoffset__", "__vectorcalloffset__", "__weaklistoffset__")
_known_slots: WeakKeyDictionary[type, list[str]] = WeakKeyDictionary()


def is_plain_mapping(value: Any) -> bool:
    """Whether `get` reads it without running the user's code or a library's."""
    return isinstance(value, Mapping) and owner_of_class(type(value)) is Owner.STANDARD_LIBRARY


def inherited(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), UNSET)


def has_own_setter(cls: type) -> bool:
    return any(is_plain_function(inherited(cls, name)) for name in ("__setattr__", "__setitem__"))


def is_plain_function(value: Any) -> TypeGuard[types.FunctionType]:
    """One of the user's that has no attributes, and so nothing to it but its code and what that names."""
    return isinstance(value, types.FunctionType) and is_users(value) and not vars(value)


def cached_results(cached: Any) -> list[Any]:
    """An `lru_cache` shows its results only to the garbage collector: before its dict if it is bounded, else in it."""
    held = [item for item in gc.get_referents(cached) if item is not vars(cached)]
    last = max((place for place, item in enumerate(held) if type(item) is dict), default=None)
    found = [] if last is None else [*held[:last], *held[last].values()]
    return [item for item in found if not is_immutable(item)]


def slots(cls: type) -> list[str]:
    if (names := _known_slots.get(cls)) is None:
        members = (item for base in cls.__mro__ for item in vars(base).items())
        names = [name for name, member in members if type(member) is types.MemberDescriptorType and name not in _LAYOUT]
        _known_slots[cls] = names
    return names


def is_users(f: types.FunctionType) -> bool:
    return owner_of_module(f.__globals__) is Owner.USER


def is_exported(f: types.FunctionType) -> bool:
    """Whether it is one of a library's own functions, and not one that a library made of the user's."""
    names = getattr(sys.modules.get(str(f.__module__)), "__dict__", {})
    return names.get(f.__name__) is f and owner_of_module(names) is not Owner.USER


def is_generator(value: Any) -> bool:
    if (module := sys.modules.get("numpy.random")) is not None and hasattr(module, "RandomState"):
        return isinstance(value, (Random, module.Generator, module.RandomState, module.BitGenerator))
    return isinstance(value, Random)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def code_of(callee: Any) -> types.CodeType | None:
    """Of a function, method, `partial` or callable object."""
    function = callee.func if isinstance(callee, functools.partial) else callee
    function = function.__func__ if isinstance(function, types.MethodType) else function
    function = function if isinstance(function, types.FunctionType) else inherited(type(function), "__call__")
    return function.__code__ if isinstance(function, types.FunctionType) else None

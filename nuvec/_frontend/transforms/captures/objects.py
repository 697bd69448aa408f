"""Questions about Python objects that are answered without running any of their code, such as who owns them.

The reads of the user's code are guarded. Libraries are taken to have no settings.
"""

from __future__ import annotations

import enum
import functools
import gc
import sys
import sysconfig
import types
from collections.abc import Mapping
from random import Random
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.statics import is_immutable

_HEAP_TYPE = 1 << 9


class Owner(enum.Enum):
    USER = enum.auto()
    NUVEC = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    THIRD_PARTY = enum.auto()


_classes: WeakKeyDictionary[type, Owner] = WeakKeyDictionary()


def owner_of_module(namespace: Mapping[str, Any]) -> Owner:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return _owner(name.partition(".")[0], str(file or "")) if isinstance(name, str) else Owner.USER


def owner_of_class(cls: type) -> Owner:
    if (owner := _classes.get(cls)) is None:
        owner = _classes[cls] = _find_owner(cls)
    return owner


def _find_owner(cls: type) -> Owner:
    """A class that was made at run time may claim any module."""
    module = sys.modules.get(str(cls.__module__))
    owner = owner_of_module(getattr(module, "__dict__", {}))
    if not cls.__flags__ & _HEAP_TYPE:
        return Owner.THIRD_PARTY if owner is Owner.USER else owner
    is_made_up = owner is Owner.STANDARD_LIBRARY and vars(module).get(cls.__name__) is not cls
    return Owner.USER if is_made_up else owner


@functools.lru_cache(1024)
def _owner(package: str, file: str) -> Owner:
    if package == "nuvec":
        return Owner.NUVEC
    if "site-packages" in file or "dist-packages" in file:
        return Owner.USER if package == "__main__" or _uses_nuvec(package) else Owner.THIRD_PARTY
    if package not in sys.stdlib_module_names:
        return Owner.USER
    is_standard = not file or file.startswith((sysconfig.get_path("stdlib"), sys.base_prefix))
    return Owner.STANDARD_LIBRARY if is_standard else Owner.USER


def _uses_nuvec(package: str) -> bool:
    """An installed package that imports nuvec is somebody's model."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(_home(value).partition(".")[0] == "nuvec" for value in values)


def _home(value: Any) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return str(value.__module__) if type(value) in (types.FunctionType, type) else ""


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

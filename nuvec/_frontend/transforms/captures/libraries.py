"""Tells the user's code, whose reads are guarded, from that of libraries, which is taken to have no settings."""

from __future__ import annotations

import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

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
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_standard_folders()))
    return Owner.STANDARD_LIBRARY if is_standard else Owner.USER


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), sys.base_prefix


def _uses_nuvec(package: str) -> bool:
    """An installed package that imports nuvec is somebody's model."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(_home(value).partition(".")[0] == "nuvec" for value in values)


def _home(value: Any) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return str(value.__module__) if type(value) in (types.FunctionType, type) else ""

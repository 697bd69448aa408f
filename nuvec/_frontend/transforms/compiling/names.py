"""The variables that a function names directly. A tree of arrays in one counts, whole, as an argument."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from nuvec._frontend.transforms.captures.bytecode import attribute_names, global_names
from nuvec._frontend.transforms.captures.probes import Place, cell_places, fixed, global_place
from nuvec._frontend.trees.kinds import kind_of


def direct_names(f: Any) -> list[Place]:
    """Looks through transforms, `partial`, `__wrapped__` and methods."""
    names: list[Place] = []
    pending, seen = [f], set()
    while pending:
        f = pending.pop()
        if id(f) in seen:
            continue
        seen.add(id(f))
        if isinstance(f, functools.partial):
            names += [fixed(arg, f"partial argument {i}") for i, arg in enumerate(f.args)]
            names += [fixed(f, "partial").attribute("keywords").item(label, label) for label in f.keywords]
            pending.append(f.func)
        elif isinstance(f, types.MethodType):
            names += _of_instance(f.__self__, f.__func__)
            pending.append(f.__func__)
        elif isinstance(f, types.FunctionType):
            names += _of_function(f)
        elif not hasattr(f, "__wrapped__") and isinstance(type(f).__call__, types.FunctionType):
            pending.append(types.MethodType(type(f).__call__, f))
        elif kind_of(type(f)) is not None:
            names.append(fixed(f, "self"))
        if not isinstance(f, types.MethodType) and hasattr(f, "__wrapped__"):
            pending.append(f.__wrapped__)
    return names


def _of_function(f: types.FunctionType) -> Iterator[Place]:
    if f.__globals__.get("__name__", "").startswith("nuvec._frontend.transforms"):
        return
    yield from cell_places(f).values()
    yield from (global_place(f, name) for name in global_names(f.__code__))
    defaults = (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())
    yield from (fixed(default, f"default {i}") for i, default in enumerate(defaults))


def _of_instance(instance: Any, method: Any) -> Iterator[Place]:
    """A tree counts whole. Of any other object, the attributes that the method reads count."""
    if kind_of(type(instance)) is not None:
        yield fixed(instance, "self")
    elif isinstance(method, types.FunctionType) and isinstance(getattr(instance, "__dict__", None), dict):
        yield from map(fixed(instance, "self").member, attribute_names(method.__code__))

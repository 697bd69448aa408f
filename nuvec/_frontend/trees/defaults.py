"""Default values, which Python makes once, and all instances of a class would share."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from nuvec._core.base.errors import TreeError
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.trees.flat import leaves_within
from nuvec._frontend.trees.kinds import kind_of
from nuvec._frontend.trees.statics import is_immutable

FACTORY_FIX = "declare it as `name: Type = nv.field(factory=lambda: ...)`, or make it inside __init__"


def refuse_params(default: Any, where: str, fix: str = FACTORY_FIX) -> None:
    """Refuses a `Param` as a default. Copying it would start every instance from the same weights."""
    if leaves_within(default, (Param,)):
        raise TreeError("define", f"{where} makes its parameters once, so all instances would share them; {fix}")


def _is_mutable(default: Any) -> bool:
    is_data = isinstance(default, Array | np.ndarray | set) or kind_of(type(default)) is not None
    return is_data and not is_immutable(default)


def own_copy(default: Any) -> Any:
    """With new arrays and containers. What is no tree, such as a function or a logger, stays the same object."""
    if not _is_mutable(default):
        return default
    if (kind := kind_of(type(default))) is None:
        return copy.copy(default)
    keys, items = kind.split(default)
    return kind.build(keys, [own_copy(item) for item in items])


def unshared_field(cls: type, field: attrs.Attribute[Any]) -> attrs.Attribute[Any]:
    """The field, with a factory of copies in place of a mutable default."""
    if not _is_mutable(field.default):
        return field
    refuse_params(field.default, f"{cls.__name__}.{field.name}")
    return field.evolve(default=attrs.Factory(functools.partial(own_copy, field.default)))


def unshared_init(init: Callable[..., None]) -> Callable[..., None]:
    """A hand-written `__init__`, which gets a copy of each mutable default argument."""
    signature = inspect.signature(init)
    mutable = {name: each.default for name, each in signature.parameters.items() if _is_mutable(each.default)}
    for name, default in mutable.items():
        refuse_params(default, f"the default of {name} in {init.__qualname__}", "default to None, and make it inside")

    @functools.wraps(init)
    def __init__(*args: Any, **options: Any) -> None:
        call = signature.bind(*args, **options)
        call.arguments |= {name: own_copy(x) for name, x in mutable.items() if name not in call.arguments}
        call.apply_defaults()
        init(*call.args, **call.kwargs)

    return __init__ if mutable else init

"""Keeps what a module declares as a parameter from silently going untrained."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from nuvec.arrays.array import Array, Param
from nuvec.nn.members import members

Setter: TypeAlias = Callable[[Any, str, Any], None]

_PARAM_TYPE = r"(typing\.)?(Optional\[)?(\w+\.)*Param( \| None|\])?"  # annotations may be strings


def keeping_params(store: Setter) -> Setter:
    """A `__setattr__` that makes a `Param` of a plain array, for a field that holds one or is declared to."""

    def __setattr__(module: Any, name: str, value: Any) -> None:
        if type(value) is Array or isinstance(value, np.ndarray):
            old = getattr(module, name, None)
            if isinstance(old, Param):
                value = Param(value, old.frozen)
            elif _is_declared_param(type(module), name):
                value = Param(value)
        store(module, name, value)

    return __setattr__


store_field = keeping_params(object.__setattr__)


def make_params(module: Any) -> None:
    """For attrs' `__init__`, which bypasses `__setattr__` if the class is frozen or has validators or converters."""
    for field in attrs.fields(type(module)):
        if hasattr(module, field.name):
            store_field(module, field.name, getattr(module, field.name))


def _is_declared_param(cls: type, name: str) -> bool:
    fields = attrs.fields_dict(cls) | getattr(cls, "__dataclass_fields__", {})
    declared = getattr(fields.get(name), "type", None)
    return declared is Param or re.fullmatch(_PARAM_TYPE, str(declared)) is not None


def warn_of_shared_params(cls: type) -> None:
    """As a field's default they would be tied between instances, and as a class attribute never trained."""
    for name, value in vars(cls).items():
        if any(isinstance(item, Param) for _, item in members([value])):
            warnings.warn(
                f"{cls.__name__}.{name} makes parameters in the class's body, so all instances share them, and unless "
                f"it is a field they are never trained; write `{name}: {type(value).__name__} = "
                "nv.field(factory=lambda: ...)`, or make them in __init__",
                RuntimeWarning,
                stacklevel=3,
            )

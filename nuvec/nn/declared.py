"""Keeps what a module declares as a parameter from silently going untrained, or being shared."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from nuvec._core.base.errors import TreeError
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.arrays.parameters import mark_as_parameters
from nuvec._frontend.trees.defaults import FACTORY_FIX, own_copy, refuse_params, unshared_init
from nuvec._frontend.trees.flat import leaves_within
from nuvec._frontend.trees.kinds import ModuleBase

Setter: TypeAlias = Callable[[Any, str, Any], None]

_PARAM_TYPE = r"(typing\.)?(Optional\[)?(\w+\.)*Param( \| None|\])?"  # annotations may be strings


def keeping_params(store: Setter) -> Setter:
    """A `__setattr__` that makes a `Param` of a plain array, for a field that holds one or is declared to."""

    def __setattr__(module: Any, name: str, value: Any) -> None:
        if isinstance(value, ModuleBase | Array) and value is getattr(_field(type(module), name), "default", None):
            value = own_copy(value)  # in a class of plain attrs or dataclasses
        if type(value) is Array or isinstance(value, np.ndarray):
            old = getattr(module, name, None)
            if isinstance(old, Param):
                value = Param(value, old.frozen)
            elif _is_declared_param(type(module), name):
                value = Param(value)
        if isinstance(value, Param):
            mark_as_parameters([value])
        store(module, name, value)

    return __setattr__


store_field = keeping_params(object.__setattr__)


def make_params(module: Any) -> None:
    """For attrs' `__init__`, which bypasses `__setattr__` if the class is frozen or has validators or converters."""
    for field in attrs.fields(type(module)):
        if hasattr(module, field.name):
            store_field(module, field.name, getattr(module, field.name))


def _field(cls: type, name: str) -> Any:
    return getattr(cls, "__dataclass_fields__", {}).get(name) or attrs.fields_dict(cls).get(name)


def _is_declared_param(cls: type, name: str) -> bool:
    declared = getattr(_field(cls, name), "type", None)
    return declared is Param or re.fullmatch(_PARAM_TYPE, str(declared)) is not None


def refuse_shared_params(cls: Any) -> None:
    """For a class as it was written, whatever decorator it gets."""
    for name, value in vars(cls).items():
        refuse_params(value.default if isinstance(value, dataclasses.Field) else value, f"{cls.__name__}.{name}")
    if "__init__" in vars(cls):
        cls.__init__ = unshared_init(cls.__init__)


def refuse_shared_layers(cls: type) -> None:
    """For a class that has its fields. A layer outside them is out of reach of `eval()`."""
    for name, value in vars(cls).items():
        if leaves_within(value, (ModuleBase,)):
            problem = f"{cls.__name__}.{name} is no field, so all instances would share that layer"
            raise TreeError("define", f"{problem}, and eval() would miss it; {FACTORY_FIX}")

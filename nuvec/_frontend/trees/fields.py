"""`define` and `field`: attrs, with static and mode fields, and with defaults that instances do not share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

import attrs
import numpy as np

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec._core.base.habits import advising
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.trees.flat import leaves_within
from nuvec._frontend.trees.kinds import MODE, SKIP, kind_of
from nuvec._frontend.trees.statics import is_immutable, private_copy

C = TypeVar("C", bound=type)


def field(*, skip: bool = False, mode: bool = False, **options: Any) -> Any:
    """`attrs.field`. A `skip` field is static whatever it holds; a `mode` field is the flag that `train()` sets.

    >>> @nv.define
    ... class Scaled:
    ...     weight: nv.Array
    ...     scale: float = nv.field(skip=True, default=2.0)
    >>> nv.tree.map(nv.zeros_like, Scaled(nv.ones(2))).scale
    2.0
    """
    if skip and mode:
        raise InvalidValueError("field", "a mode field is static already; drop skip=True")
    marks = {name: True for name, is_set in ((SKIP, skip), (MODE, mode)) if is_set}
    return attrs.field(metadata={**(options.pop("metadata", None) or {}), **marks}, **options)


@overload
def define(cls: C, /) -> C: ...
@overload
def define(**options: Any) -> Callable[[C], C]: ...
@dataclass_transform(eq_default=False, field_specifiers=(field, attrs.field))
def define(cls: Any = None, /, **options: Any) -> Any:
    """`attrs.define` with `eq=False`. A hand-written `__init__` finds the fields' defaults already set.

    Each instance gets its own copy of a default array, container or layer. A default that holds `Param`s raises.

    >>> @nv.define
    ... class Line:
    ...     slope: nv.Array
    ...     offset: nv.Array
    >>> nv.grad(lambda line: line.slope * 3 + line.offset)(Line(nv.array(2.0), nv.array(0.0))).slope
    array(3., dtype=float32)
    """
    if cls is None:
        return functools.partial(define, **options)
    if not isinstance(cls, type):
        raise InvalidTypeError("define", f"needs a class, not a {type(cls).__name__}")

    transform = options.pop("field_transformer", None) or (lambda cls, fields: fields)

    def unshared(cls: type, fields: Any) -> list[Any]:
        return [unshared_field(cls, field) for field in transform(cls, fields)]

    has_own_init = "__init__" in vars(cls)
    has_own_state = "__getstate__" in vars(cls) or "__setstate__" in vars(cls)
    defined: Any = attrs.define(cls, **{"eq": False, "field_transformer": unshared, **options})
    if "__init__" in vars(defined) and cls.__module__.startswith("nuvec."):
        defined.__init__ = advising(defined.__init__)
    if has_own_init and not options.get("init"):
        defined.__init__ = _with_defaults(unshared_init(defined.__init__))
    if "__setstate__" in vars(defined):
        if not has_own_state:
            defined.__getstate__ = _whole_state
        defined.__setstate__ = _filling_in(defined.__setstate__, is_whole_state=not has_own_state)
    return defined


def _field_names(instance: Any) -> list[str]:
    added = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    return [field.name for field in (*attrs.fields(type(instance)), *added)]


def _whole_state(self: Any) -> dict[str, Any]:
    """attrs' own `__getstate__` would drop what a subclass without slots adds."""
    fields = {name: getattr(self, name) for name in _field_names(self) if hasattr(self, name)}
    return fields | getattr(self, "__dict__", {})


def _filling_in(restore: Callable[[Any, Any], None], is_whole_state: bool) -> Callable[[Any, Any], None]:
    """Sets what `restore` leaves out of a `_whole_state`. A pickle from before a field was added gets its default."""

    def __setstate__(self: Any, state: Any) -> None:
        restore(self, state)
        if is_whole_state:
            for name in state if hasattr(self, "__dict__") else state.keys() & _field_names(self):
                object.__setattr__(self, name, state[name])
        _set_defaults(self, from_self=False)

    return __setstate__


def _with_defaults(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        _set_defaults(self, from_self=False)
        init(self, *args, **options)
        if type(self).__init__ is __init__:  # these may need fields that a subclass sets later
            _set_defaults(self, from_self=True)

    return __init__


def _set_defaults(instance: Any, *, from_self: bool) -> None:
    for attribute in attrs.fields(type(instance)):
        default = attribute.default
        if default is attrs.NOTHING or getattr(default, "takes_self", False) != from_self:
            continue
        if not hasattr(instance, attribute.name):
            if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
                default = default.factory(instance) if from_self else default.factory()
            object.__setattr__(instance, attribute.name, attrs.setters.convert(instance, attribute, default))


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
    return private_copy(default, (Array, np.ndarray, set))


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

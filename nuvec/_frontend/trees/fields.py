"""`define` and `field`: attrs, with static and mode fields."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

import attrs

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError

SKIP, MODE = "nuvec.skip", "nuvec.mode"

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
    from nuvec._frontend.trees import defaults  # here, since it imports this module

    transform = options.pop("field_transformer", None) or (lambda cls, fields: fields)

    def unshared(cls: type, fields: Any) -> list[Any]:
        return [defaults.unshared_field(cls, field) for field in transform(cls, fields)]

    has_own_init = "__init__" in vars(cls)
    defined: Any = attrs.define(cls, **{"eq": False, "field_transformer": unshared, **options})
    if has_own_init and not options.get("init"):
        defined.__init__ = _with_defaults(defaults.unshared_init(defined.__init__))
    if "__setstate__" in vars(defined):
        defined.__setstate__ = _filling_in(defined.__setstate__)
    return defined


def _filling_in(restore: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """A pickle from before a field was added gets that field's default."""

    def __setstate__(self: Any, state: Any) -> None:
        restore(self, state)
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

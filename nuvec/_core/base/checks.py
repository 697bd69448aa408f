"""Checks of arguments that are no arrays. An empty `op_name` is filled in by the op that is running."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

from nuvec._core.base.errors import Error, InvalidTypeError
from nuvec._core.base.limits import require_arrays

T = TypeVar("T")


def require_callable(f: Any, op_name: str = "", *, what: str = "") -> None:
    if not callable(f):
        need = f"{what} must be" if what else "needs"
        raise InvalidTypeError(op_name, f"{need} a function, not a {type(f).__name__}")


def as_iterable(values: Iterable[T], what: str, op_name: str = "") -> Iterable[T]:
    try:
        return iter(values)
    except Error:
        raise
    except TypeError:
        raise InvalidTypeError(op_name, f"{what} must be a sequence, not a {type(values).__name__}") from None


def as_list(values: Iterable[T], what: str, op_name: str = "") -> list[T]:
    items = as_iterable(values, what, op_name)
    if shape := getattr(values, "shape", None):  # each row becomes an array
        require_arrays(shape[0])
    return list(items)


def as_number(value: Any, what: str, op_name: str = "") -> float:
    if not isinstance(value, Real):
        raise InvalidTypeError(op_name, f"{what} must be a number, not {value!r}")
    return float(value)


def call_as(op_name: str, form: str, f: Callable[..., T], *args: Any) -> T:
    """`f(*args)`. If the user's function does not take these arguments, the error shows the `form` of the call."""
    try:
        return f(*args)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise InvalidTypeError(op_name, f"it calls {form}, but {error}") from None

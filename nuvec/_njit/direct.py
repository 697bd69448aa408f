"""A user's `@njit` function that is called with nuvec's arrays, as a kernel that returns what it writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.core.dispatcher import Dispatcher

from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.tuples import tuple_source
from nuvec._core.control.user_kernel import Derivative, UserKernel
from nuvec._njit.adapters import Adapter
from nuvec._njit.kernels import Forms, inputs_written
from nuvec._njit.signatures import returned_forms
from nuvec._njit.typed import serial_copy


class Input(NamedTuple):
    """Stands for an array or a number among the arguments."""


def direct_kernel(
    function: Any, arguments: Sequence[Any], inputs: Forms, derive: Callable[[Derivative], Any]
) -> tuple[UserKernel, list[bool]]:
    """The kernel gives (the function's result, the inputs that it writes to). The flags say which those are."""

    def kernel(written: Sequence[bool], is_trusted: bool = True) -> UserKernel:
        adapter, copies, flags = Adapter(), [], zip(inputs, written, strict=True)

        def leaf(x: Any) -> str:
            if x is not Input:
                return adapter.constant(x)
            name, (form, is_written) = adapter.parameter(), next(flags)
            copies.extend([name] * is_written)
            return f"{name}_" if is_written else f"writable({name})" if form.rank and is_trusted else name

        parameters = inspect.signature(function.py_func).parameters.values()
        stars = ["*" * (x.kind is x.VAR_POSITIONAL) for x in parameters]
        passed = ", ".join(star + adapter.spelled(x, leaf) for star, x in zip(stars, arguments, strict=True))
        call = "return " + tuple_source([f"{adapter.constant(function)}({passed})", *(f"{x}_" for x in copies)])
        jitted = adapter.function(function.__name__, *(f"{x}_ = {x}.copy()" for x in copies), call)
        return UserKernel(function.__name__, jitted, True, derive)

    plain = kernel(untouched := [False] * len(inputs))
    written = inputs_written(plain, inputs, tuple(returned_forms(plain, inputs)[0]))
    if written is None:  # so Numba must vouch that it writes to none
        try:
            returned_forms(guarded := kernel(untouched, is_trusted=False), inputs)
        except InvalidTypeError:
            written = [form.rank > 0 for form in inputs]
        else:
            return guarded, untouched
    return kernel(written) if any(written) else plain, written


def intercept(handler: Callable[[Any, Sequence[Any]], Callable[..., Any] | None]) -> None:
    """Lets `handler` give what to call, when no compiled code of an `@njit` function fits a call's arguments.

    Numba has no public way to do so. Calls that find their code never come here, and cost what they did.
    """
    base: Any = Dispatcher
    compile_for, search, recompile = base._compile_for_args, base._search_new_conversions, base.recompile

    def compile_or_handle(self: Any, *args: Any) -> Any:
        if self.__dict__.pop("nuvec_opened", False):
            self._can_compile = False
        return handler(self, args) or compile_for(self, *args)

    def search_or_open(self: Any, *args: Any) -> Any:
        """A function with declared signatures goes on to `_compile_for_args` only while it may compile."""
        if handler(self, args) is None:
            return search(self, *args)
        self.nuvec_opened = self._can_compile = True
        return False

    @functools.wraps(recompile)
    def recompile_and_count(self: Any) -> None:
        recompile(self)
        self.nuvec_version = version(self) + 1
        serial_copy.cache_clear()

    base._compile_for_args, base._search_new_conversions = compile_or_handle, search_or_open
    base.recompile = recompile_and_count


def version(function: Any) -> int:
    """Kernels hold a function's machine code, so `recompile()` needs new ones."""
    return getattr(function, "nuvec_version", 0)

"""How a public op fails: at the call, or as a failed array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from nuvec._core.base.context import context
from nuvec._core.base.devices import Stream, named_device
from nuvec._core.base.errors import Error, NanError, TraceError, refused_memory, user_line
from nuvec._core.base.habits import refuse_keyword
from nuvec._core.graph.node import failed
from nuvec._core.graph.scope import serials
from nuvec._frontend.arrays.arguments import StreamLike
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.memoize import memoize_op
from nuvec._frontend.arrays.views import linking

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Op(Protocol[P, R]):
    """An op, to a type checker. No keyword can be added to a `ParamSpec`, so `stream=` has an overload of its own."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **options: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, stream: StreamLike, **options: Any) -> R: ...


def deferred_errors() -> AbstractContextManager[None]:
    """In this block an invalid op gives a failed array, which remembers the op and the line, instead of raising.

    >>> with nv.deferred_errors():
    ...     x = nv.ones(2) + nv.ones(3)
    >>> (x * 2).is_failed()
    True
    """
    return context.holding("defer_errors", True)


def named_op(name: str, *, pure: bool = False, any_number: bool = False) -> Callable[[F], F]:
    """Errors from the function, and from the checks and ops that it calls, go by this name.

    A function that is declared `pure` is memoized. For that and `any_number`, see `memoize_op`.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def guarded(*args: Any, **options: Any) -> Any:
            defers, start = context.defer_errors, next(serials)
            try:
                if options and "stream" in options:
                    return _within(on_stream(options.pop("stream")), guarded, args, options)
                if defers:  # the ops inside must raise, or the failure would get one of their names
                    result = _within(context.holding("defer_errors", False), function, args, options)
                else:
                    result = function(*args, **options)
            except (TraceError, NanError):
                raise
            except Error as error:
                if error.where is None and not error.is_inherited:
                    error.op_name = name
                if not (error.is_inherited or defers):
                    raise
                return failed_array(error)
            except TypeError as error:
                refuse_keyword(name, function, options, error)
                raise
            except MemoryError as error:
                raise refused_memory(name, error) from None
            if isinstance(result, Array) and getattr(result, "_born", 0) > start:
                result._base = result._in_place = None  # a new result is no view, even if its last step made one
            return result

        return cast(F, linking(memoize_op(guarded, any_number=any_number) if pure else guarded, name))

    return decorate


@context.restoring
def _within(block: AbstractContextManager[None], function: Callable[..., Any], args: Any, options: Any) -> Any:
    with block:
        return function(*args, **options)


def on_stream(stream: Any) -> AbstractContextManager[None]:
    """Every op takes MLX's `stream=`. Its device is where new arrays go; those that exist stay where they are."""
    device = stream.device if isinstance(stream, Stream) else stream
    return context.changed(device=context.settings.device if device is None else named_device(device, ""))


@contextmanager
def errors_of(name: str) -> Iterator[None]:
    """Names the errors of argument checks, for a function whose result is no array."""
    try:
        yield
    except Error as error:
        error.op_name = error.op_name or name
        raise
    except MemoryError as error:
        raise refused_memory(name, error) from None


def op(function: Callable[P, R]) -> Op[P, R]:
    """Declares a pure op: its result follows from its arguments and the settings, and it changes nothing."""
    return cast("Op[P, R]", named_op(function.__name__, pure=True)(function))


def impure_op(function: Callable[P, R]) -> Op[P, R]:
    """Declares an op that may draw, read state or change an argument, and so must run at every call."""
    return cast("Op[P, R]", named_op(function.__name__)(function))


def op_giving(
    count: int | Callable[..., int], make: Callable[[Any], Any] = tuple
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """`op`, for a function that gives several arrays: if it fails, its caller can still unpack `count` of them.

    `count` may be a function of the op's arguments. `make` gives the result from a list.
    """

    def decorate(function: Callable[P, R]) -> Op[P, R]:
        guarded = op(function)

        @functools.wraps(function)
        def several(*args: Any, **options: Any) -> Any:
            results = guarded(*args, **options)
            if not (isinstance(results, Array) and results.is_failed()):
                return results
            return make([wrap(results._peek()) for _ in range(count(*args, **options) if callable(count) else count)])

        return cast("Op[P, R]", several)

    return decorate


def one_each(*arrays: Any, **options: Any) -> int:
    return len(arrays)


def failed_array(error: Error) -> Array:
    error.where = error.where or user_line()
    return wrap(failed(error))

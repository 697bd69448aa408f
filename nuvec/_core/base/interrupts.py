"""Keeps Ctrl-C from leaving a change half made.

Python runs a signal's handler only on entering a function, after a call and at the end of a loop's pass. So a run of
plain assignments is never cut, but a `finally` that calls something can be, and so can `__exit__` as it starts.
"""

from __future__ import annotations

import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])


def completed(action: Callable[[], object]) -> None:
    """Do all of an action or none of it, by running it again if it is cut short. That must do no harm."""
    try:
        action()
    except BaseException:
        action()
        raise


def uninterrupted(action: Callable[..., T], *args: Any) -> T:
    """Hold Ctrl-C back until a short action ends, for code that cannot be cut or repeated: imports, and LLVM."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
        return action(*args)
    try:
        signal.signal(signal.SIGINT, lambda *event: held.append(event))
    except ValueError:  # Python's main thread is another than `threading` believes
        return action(*args)
    try:
        return action(*args)
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def sure_exit(method: F) -> F:
    """For an `__exit__(self, *error)` that must run to its end. It gets no error, and may run twice."""
    return cast(F, _SureExit(method))


class _SureExit:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: Any, owner: type | None = None) -> Callable[..., Any]:
        """A generator that waits inside its `try` has no unguarded first line, if built-ins alone resume it."""
        if block is None:  # as `ExitStack` asks
            return lambda block, *error: self.__get__(block)(*error)
        leaving = self._leaving(block)
        next(leaving)
        return partial("{0[0]}".format, defaultdict(leaving.__next__))  # `format` ignores the error's three parts

    def _leaving(self, block: Any) -> Iterator[str]:
        try:
            yield ""
            self._method(block)
        except GeneratorExit:  # the block was never entered
            return
        except BaseException:
            self._method(block)
            raise
        yield ""

"""Keeps Ctrl-C from leaving a change half made.

Python runs a signal's handler only on entering a function, after a call and at the end of a loop's pass. So a run of
plain assignments is never cut, but a `finally` that calls something can be, and so can `__exit__` as it starts.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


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

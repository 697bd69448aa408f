"""Makes a fork wait until no other thread of nuvec's holds a lock that the child would need."""

from __future__ import annotations

import os
import sys
import time
from _thread import RLock, get_ident
from types import FrameType

compiling = RLock()  # held while LLVM compiles or loads a kernel
_LOCKING_MODULES = ("importlib._bootstrap", "_frozen_importlib", "llvmlite.")
_PATIENCE_SECONDS = 60  # the other thread might be waiting for this one


def _may_hold_a_lock(frame: FrameType | None) -> bool:
    """Whether a thread is in an import, or a call to LLVM, that nuvec's code began."""
    is_inside = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if is_inside and module.startswith("nuvec."):
            return True
        is_inside, frame = is_inside or module.startswith(_LOCKING_MODULES), frame.f_back
    return False


def _before_fork() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        compiling.acquire()
        others = [frame for thread, frame in sys._current_frames().items() if thread != get_ident()]
        if not any(map(_may_hold_a_lock, others)) or time.monotonic() > deadline:
            return
        compiling.release()
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=compiling.release, after_in_child=compiling.release)

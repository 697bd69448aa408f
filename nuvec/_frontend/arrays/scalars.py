"""An array with no axes is a scalar to `+=`, which gives a new one as in NumPy, unless it was made as an array.

Those that were, by `nv.array`, `nv.zeros` and their kin, have a true `_in_place`. Copies of a tree pass that mark on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import ref

import numpy as np

from nuvec._core.base.errors import user_line
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.trainable import Trainable, is_parameter
from nuvec._frontend.arrays.unread_writes import LostWriteError, UnreadWrite, Watched, node_of

F = TypeVar("F", bound=Callable[..., Any])
_DROPPED = ()  # the false mark of a scalar whose last update was never read


class Assumption:
    """The mark of a traced argument. If the trace asks for it, it serves only arguments with the same mark."""

    def __init__(self, mark: Any) -> None:
        self.mark, self.was_asked = mark, False
        self.replaced: list[Handle] = []  # the scalars with this mark that `+=` was used on

    def __bool__(self) -> bool:
        self.was_asked = True
        return bool(self.mark)


def mark_of(leaf: Any) -> Any:
    """A leaf's `_in_place`: None if it has axes, and false for a scalar."""
    if not isinstance(leaf, Handle):
        return None if getattr(leaf, "shape", ()) else isinstance(leaf, np.ndarray)
    if (node_of(leaf) if isinstance(leaf, Watched) else leaf._node).type.shape:  # which is no read of a view
        return None
    mark = True if isinstance(leaf, Trainable) else getattr(leaf, "_in_place", None)
    return False if mark is None or mark is _DROPPED else mark


def marking(op: F) -> F:
    """For an op that makes an array, and never a scalar."""
    return _with_mark(op, lambda args: True)


def keeping_mark(op: F) -> F:
    """For an op that gives a scalar for a scalar, and an array for an array."""
    return _with_mark(op, lambda args: mark_of(args[0]) if args else None)


def _with_mark(op: F, mark: Callable[[Any], Any]) -> F:
    @functools.wraps(op)
    def marked(*args: Any, **options: Any) -> Any:
        result = op(*args, **options)
        if not result._node.type.shape and not (args and result is args[0]):
            result._in_place = mark(args)
        return result

    return cast(F, marked)


def replaced(scalar: Handle, result: Any, op_name: str) -> Any:
    """The result of `scalar += ...`. Raises at the second step if `for p in params: p -= step` loses the update."""
    mark = getattr(scalar, "_in_place", None)
    if isinstance(mark, Assumption):
        mark.replaced.append(scalar)
    elif is_parameter(scalar):
        if mark is _DROPPED:
            problem = (
                "a parameter with no axes is a scalar, which `-=` and its kin replace, and its last update was lost"
            )
            fix = "make it with nv.array or nv.Param, or use p.assign(p - step)"
            raise LostWriteError(op_name, f"{problem}; {fix}", user_line())
        UnreadWrite(result, [], functools.partial(_note_dropped, ref(scalar)))
    return result


def _note_dropped(scalar: Callable[[], Handle | None], result: Any) -> bool:
    if (handle := scalar()) is not None:
        handle._in_place = _DROPPED
    return True

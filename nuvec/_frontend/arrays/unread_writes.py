"""Writes to views that nothing has read yet.

A view is an array of its own, so a write to it stays there if the program goes on to use it. If the view is dropped
unread, as in `x[0][1] = 1`, the write was meant for the base. It goes there if that is sure, and is an error otherwise.
Until then the view and its bases are watched, by giving them a subclass that sees each use.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.errors import Error, user_line

# A changed view that is then read is an array of its own to the program, so later writes may not be meant for the base.
_NO_WAY_BACK = None, None
overdue: dict[UnreadWrite, None] = {}  # those whose base has been used without them, oldest first


class LostWriteError(Error, RuntimeError):
    """A write to a view reached neither its base nor any result."""


class Watched:
    """A mixin that sees each use of a handle. Fast paths test for the exact class, so they skip such a handle."""

    __slots__ = ()
    _unwatched_class: type
    _base: Any
    _watchers: tuple[UnreadWrite, ...]

    @property
    def _node(self) -> Any:
        return used(self)._node

    @_node.setter
    def _node(self, node: Any) -> None:
        used(self)._node = node

    @property
    def _type(self) -> Any:
        node = node_of(self)
        return node.type if node.error is None else used(self)._type

    def _peek(self) -> Any:
        return used(self)._peek()

    def _read(self) -> Any:
        return used(self)._read()

    def _write(self, node: Any) -> None:
        own = own_write(self)
        if own is None:
            used(self)._write(node)
            return
        _unwatch(self, own)
        link, self._base = self._base, None  # or it would get a second `UnreadWrite`
        try:
            used(self)._write(node)
        finally:
            self._base = link
            own.repeat(self)

    def __del__(self) -> None:
        if not sys.is_finalizing() and (own := own_write(self)) is not None:
            own.drop_view(self)


@cache
def _watched_class(cls: type) -> type:
    return type(cls.__name__, (Watched, cls), {"__slots__": (), "__module__": cls.__module__, "_unwatched_class": cls})


def _watch(handle: Any, write: UnreadWrite) -> None:
    cls: Any = type(handle)
    if issubclass(cls, Watched):
        handle._watchers = (*getattr(handle, "_watchers", ()), write)
    else:
        handle._watchers, handle.__class__ = (write,), _watched_class(cls)


def _unwatch(handle: Any, write: UnreadWrite) -> None:
    cls = type(handle)
    if issubclass(cls, Watched):
        watchers: Any = getattr(handle, "_watchers", ())
        if len(watchers) == 1 and watchers[0] is write:
            handle._watchers, handle.__class__ = (), cls._unwatched_class
        else:
            handle._watchers = tuple([other for other in watchers if other is not write])


def used(handle: Any) -> Any:
    """Tells the handle's watchers that it is used, which ends their watch."""
    cls = type(handle)
    if issubclass(cls, Watched):
        watchers, handle._watchers, handle.__class__ = getattr(handle, "_watchers", ()), (), cls._unwatched_class
        lost = None
        for write in watchers:
            write.see_use(handle)
            lost = write if write.error is not None else lost
        if lost is not None:
            lost.report()
    return handle


def node_of(handle: Any) -> Any:
    """A watched handle's node, without counting as a use."""
    return super(Watched, handle)._node


def own_write(handle: Any) -> UnreadWrite | None:
    watchers: tuple[UnreadWrite, ...] = getattr(handle, "_watchers", ())
    for write in watchers:
        if write.view_id == id(handle):
            return write
    return None


class UnreadWrite:
    """`write_back(view)` puts the view's value into its nearest base, and tells whether it could."""

    def __init__(self, view: Any, bases: list[Any], write_back: Callable[[Any], bool]) -> None:
        self.view_id: int | None = id(view)
        self.error: BaseException | None = None  # once the write is known to be lost
        self._bases, self._write_back, self._is_base_used, self._is_settled = bases, write_back, False, False
        self._scopes, self._thread, self._line = context.scopes, threading.get_ident(), user_line()
        _watch(view, self)
        for base in bases:
            _watch(base, self)

    def is_here(self) -> bool:
        """Whether the current thread and transform are those in which the view was written."""
        return self._scopes == context.scopes and self._thread == threading.get_ident()

    def _is_abandoned(self) -> bool:
        """Whether an exception ended the trace. Its traceback may keep the view alive."""
        return any(scope.abstract and not scope.is_open for scope in self._scopes)

    def repeat(self, view: Any) -> None:
        """The view has been written again."""
        _watch(view, self)
        self._line = user_line()
        if self._is_base_used:
            overdue[self] = None

    def see_use(self, handle: Any) -> None:
        if self._is_settled:
            return
        if self.view_id == id(handle):
            self._settle()
            link = getattr(handle, "_base", None)
            handle._base = link and link[:2] + _NO_WAY_BACK + link[4:]
        else:
            overdue[self], self._is_base_used = None, True

    def _settle(self) -> list[Any]:
        bases, self._bases, self.view_id, self._is_settled = self._bases, [], None, True
        overdue.pop(self, None)
        for base in bases:
            _unwatch(base, self)
        return bases

    def drop_view(self, view: Any) -> None:
        bases = self._settle()
        _unwatch(view, self)
        if self._is_abandoned():
            return
        try:
            if not self._is_base_used and self.is_here() and self._write_back(view):
                return
            self.error = self._lost()
        except BaseException as error:  # a finalizer cannot raise, so the next use of any array does
            self.error, self._is_base_used = error.with_traceback(None), True
        self._is_settled = False
        for base in bases:
            _watch(base, self)
        if self._is_base_used:
            overdue[self] = None

    def _lost(self) -> LostWriteError:
        problem = "a slice or view was changed and not read again, and the array that it came from is unchanged"
        fix = "write to that array itself, as in x[i, j] = v or x[i] += v, or change a .copy() of the slice"
        return LostWriteError("assign", f"{problem}; {fix}", self._line)

    def report(self) -> None:
        """Raise, once for all the overdue writes of one line, such as a loop's. The base keeps its value."""
        if not self._is_settled:
            for write in [write for write in overdue if (write._line, write._thread) == (self._line, self._thread)]:
                write._settle()
            self._settle()
            raise self.error or self._lost()

    def check(self, *, is_final: bool) -> None:
        if self.error is None and self._is_abandoned():
            self._settle()
            return
        if self._thread != threading.get_ident():
            if any(thread.ident == self._thread for thread in threading.enumerate()):
                return
        elif len(context.scopes) > len(self._scopes) and not is_final:  # nuvec's own traces swallow errors
            return
        if self.error is not None or is_final:
            self.report()


def check_overdue(*, is_final: bool = False) -> None:
    """Raise for a write that is lost. `is_final` says that a value is leaving nuvec, so the error cannot wait."""
    for write in list(overdue):
        write.check(is_final=is_final)

"""The process's settings, and everything that is set per thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

from nuvec._core.base.devices import CPU, Device, Stream
from nuvec._core.base.dtypes import DType, float32

P = ParamSpec("P")
T = TypeVar("T")


class Settings(NamedTuple):
    """The settings that change what a function traces to, and so are part of a compile key."""

    device: Device = CPU
    default_float: DType = float32
    watch_nans: bool = False
    fast_matmul: bool = False
    compiles: bool = True


DEFAULTS = Settings()
_interned = {DEFAULTS: DEFAULTS}
# The threads that trace, profile or have other settings. While there are none, nobody need read a thread-local.
threads_off_fast_path: set[int] = set()
_EVERY_THREAD = -1  # in `threads_off_fast_path` while the process's own settings are not `DEFAULTS`
profiling_threads: set[int] = set()


_HELD = ("recorder", "symbols", "origin", "line", "random", "defer_errors", "no_grad")
_snapshot = attrgetter("scopes", "_overrides", *_HELD)


def _replaced(settings: Settings, changes: dict[str, Any]) -> Settings:
    settings = settings._replace(**changes)
    return _interned.setdefault(settings, settings)


class Context(threading.local):
    """The class holds the process's settings. A thread has a copy while it overrides one, or traces."""

    settings: Settings = DEFAULTS
    # The settings while no transform is tracing, else None: a compiled call's fast path tests both with one `is`.
    untraced: Settings | None = DEFAULTS
    scopes: tuple[Any, ...] = ()  # the open scopes, outermost first
    recorder: Any = None  # stands between a compile trace and the arrays that it captures
    symbols: Any = None  # of the shapeless trace or plan that is being made
    origin: Any = None  # stands in for the user's line while a transform rewrites an op
    line: str | None = None  # the same for the line that the profiler shows
    notes_lines = False  # while tracing, since a profile may come later, and while profiling
    timings: Any = None  # of the innermost `nv.profile` block
    random: Any = None  # the source of keys
    defer_errors = False
    no_grad = False  # variables and Params read as plain values

    def __init__(self) -> None:
        self.streams: dict[Device, Stream] = {}
        self._overrides: dict[str, Any] = {}
        # A thread may end with its own device, which must not keep the others off the fast paths.
        self._lifetime = set[None]()
        weakref.finalize(self._lifetime, threads_off_fast_path.discard, threading.get_ident())

    def set_default(self, name: str, value: Any) -> None:
        """Change a setting of the process, and of this thread even if it overrides it."""
        threads_off_fast_path.add(_EVERY_THREAD)
        Context.settings = Context.untraced = _replaced(Context.settings, {name: value})
        if Context.settings is DEFAULTS:
            threads_off_fast_path.discard(_EVERY_THREAD)
        self.override({name: value if name in self._overrides else None})

    def override(self, changes: dict[str, Any]) -> None:
        """Change settings of this thread alone. None goes back to the process's."""
        values = {name: getattr(Context.settings, name) if new is None else new for name, new in changes.items()}
        self._overrides = {name: value for name, value in (self._overrides | changes).items() if value is not None}
        self.settings = _replaced(self.settings, values)
        self.set_scopes(self.scopes)

    def set_scopes(self, scopes: tuple[Any, ...]) -> None:
        has_copy = bool(scopes or self._overrides)
        self.scopes, self.settings, self.untraced = scopes, self.settings, None if scopes else self.settings
        if not has_copy:
            del self.settings, self.untraced
        self.notes_lines = self.timings is not None or any(scope.abstract for scope in scopes)
        is_usual = self.timings is None and (not has_copy or self.untraced is DEFAULTS)
        (threads_off_fast_path.discard if is_usual else threads_off_fast_path.add)(threading.get_ident())

    def set_timings(self, timings: Any) -> None:
        self.timings = timings
        (profiling_threads.discard if timings is None else profiling_threads.add)(threading.get_ident())
        self.set_scopes(self.scopes)

    def stream(self, device: Device) -> Stream:
        if device not in self.streams:
            self.streams[device] = _first_streams.setdefault(device, Stream(device))
        return self.streams[device]

    def changed(self, **changes: Any) -> Override:
        return Override(lambda: {name: self._overrides.get(name) for name in changes}, self.override, changes)

    def holding(self, name: str, value: Any) -> Override:
        return Override(partial(getattr, self, name), partial(setattr, self, name), value)

    def restoring(self, function: Callable[P, T]) -> Callable[P, T]:
        """For a function that opens blocks or scopes, since Ctrl-C can strike just before an `__exit__` starts."""

        @wraps(function)
        def guarded(*args: P.args, **options: P.kwargs) -> T:
            before = _snapshot(self)
            try:
                return function(*args, **options)
            except BaseException:
                self._restore(*before)
                raise

        return guarded

    def _restore(self, scopes: tuple[Any, ...], overrides: dict[str, Any], *held: Any) -> None:
        for scope in self.scopes[len(scopes) :]:
            scope.is_open = False
        for name, value in zip(_HELD, held, strict=True):
            setattr(self, name, value)
        self.scopes = scopes
        self.override(dict.fromkeys(self._overrides) | overrides)


class Override:
    """Writes a value for the length of a `with` block, and then what it read before."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
        self._read, self._write, self._value = read, write, value

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """As a decorator, it opens a block of its own for each call."""

        @wraps(function)
        def within(*args: P.args, **options: P.kwargs) -> T:
            with Override(self._read, self._write, self._value):
                return function(*args, **options)

        return context.restoring(within)

    def __enter__(self) -> None:
        self._before = self._read()
        try:
            self._write(self._value)
        except BaseException:
            self._write(self._before)
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self._write(self._before)
        except BaseException:  # Ctrl-C
            self._write(self._before)
            raise


_first_streams: dict[Device, Stream] = {}
context = Context()


def shape_cache(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`lru_cache` for a function of shapes. To hash a symbolic size would fix it."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached = lru_cache(size)(function)
        return wraps(function)(lambda *args: (function if threads_off_fast_path and context.symbols else cached)(*args))

    return decorate

"""`compile`, `compile_mut` and `compile_flat`: the compiled function and its traces."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.cpython import seldom_collecting
from nuvec._core.base.errors import (
    DeviceError,
    Error,
    InvalidTypeError,
    InvalidValueError,
    NanError,
    TraceError,
    TreeError,
    refused_memory,
    shown_line,
    user_line,
)
from nuvec._core.graph.node import first_failure
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import failed_array
from nuvec._frontend.transforms.captures.checks import first_change
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.captures.probes import Place, fixed
from nuvec._frontend.transforms.compiling import fast_path
from nuvec._frontend.transforms.compiling.calls import FlatCall, direct_names, parameter_names
from nuvec._frontend.transforms.compiling.dispatch import FastCall, entry_point
from nuvec._frontend.transforms.compiling.shapeless import ShapelessTrace, differing_axes, input_axes, is_transformed
from nuvec._frontend.transforms.compiling.tracing import Trace, guarded_trace
from nuvec._frontend.trees.flat import Structure, build, difference, shown
from nuvec._frontend.trees.foreign import as_tree
from nuvec._frontend.trees.kinds import UNSET, kind_of
from nuvec._frontend.trees.statics import BoundCallable, FixedCallable
from nuvec._runtime.evaluate import dense_values
from nuvec._runtime.native_calls import Clock

if TYPE_CHECKING:  # with defaults, so that a bare `nv.Compiled` is a whole annotation
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
    R = typing_extensions.TypeVar("R", covariant=True, default=Any)
else:
    P, R = ParamSpec("P"), TypeVar("R", covariant=True)
Q = ParamSpec("Q")
T = TypeVar("T")

_RETRACES_BEFORE_WARNING = 8


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


def _last_use(trace: Trace) -> list[int]:
    return trace.last_use.time()


class _Calls:
    """One call's arguments, taken apart once for each set of captures that a trace takes with them."""

    def __init__(self, op_name: str, parameters: Sequence[str], args: Sequence[Any], options: dict[str, Any]) -> None:
        self._op_name, self._rest = op_name, (parameters, args, options)
        self.made: dict[int, FlatCall] = {}
        self._names: list[Sequence[Place]] = []  # so that their ids stay theirs

    def __getitem__(self, names: Sequence[Place]) -> FlatCall:
        if id(names) not in self.made:
            self._names.append(names)
            self.made[id(names)] = FlatCall(self._op_name, names, *self._rest)
        return self.made[id(names)]


class Compiled(FixedCallable, Generic[P, R]):
    """What `compile`, `compile_mut` and `compile_flat` give. Call it as the function itself.

    `last_retrace` says which path changed, and how, when it last had to trace again.
    """

    # As a slot, `__call__` is looked up on the instance, so that it can be the generated code itself.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **options: P.kwargs) -> R: ...

    def __init__(self, op_name: str, f: Callable[P, R], cache_capacity: int, shapeless: bool = False) -> None:
        require_callable(f, op_name)
        if not isinstance(cache_capacity, int) or cache_capacity < 0:
            raise InvalidValueError(op_name, f"cache_capacity must be a whole number from 0, not {cache_capacity!r}")
        functools.update_wrapper(self, f, updated=())
        self._op_name, self._function = op_name, f
        self._names, self._parameters = tuple(direct_names(f)), parameter_names(f)
        self._capacity, self._shapeless = cache_capacity, shapeless
        self._has_warned = False
        self._attribute = ""
        self.cache_clear()

    def cache_info(self) -> CacheInfo:
        """The `hits`, `misses`, `maxsize` and `currsize` of the cache of traces, as on `functools.lru_cache`."""
        hits = self._clock.calls[0] + int(self._clock.direct_calls[0]) - self._misses
        return CacheInfo(hits, self._misses, self._capacity, len(self._traces))

    def cache_clear(self) -> None:
        """Forget all traces, and free what they hold."""
        self.__call__ = self._first_call  # type: ignore[method-assign]
        self._traces: dict[Trace, None] = {}
        self._fast_calls: dict[Trace, FastCall] = {}  # those that `__call__` leads to
        self._clock, self._misses = Clock(), 0
        self._needs_plain_sizes = ""  # why, once the function has turned out to
        self._last: Trace | None = None  # of the general path; it may not be cached
        self._state_became: tuple[int, Structure | None] = 0, None  # after the call of this number
        self.last_retrace: str | None = None

    def explain(self, /, *args: P.args, **options: P.kwargs) -> str:
        """The tape and the fused kernels for these arguments, and any symbols and guards. Nothing runs."""
        calls = _Calls(self._op_name, self._parameters, *self._as_trees(args, options) or (args, options))
        trace, call = self._cached(calls) or self._new_trace(calls, calls[self._names])
        return trace.explained(call)

    def _first_call(self, /, *args: Any, **options: Any) -> Any:
        return self._general_call(args, options)

    def _as_trees(self, args: Sequence[Any], options: dict[str, Any], convert: Any = None) -> Any:
        """The arguments after `as_tree`, or None if that changes none. A state must stay the caller's own object."""
        start = int(self._op_name == "compile_mut")
        inputs = tuple(args[start:]), options
        new = as_tree(inputs, self._op_name, convert)
        return None if new is inputs else ((*args[:start], *new[0]), new[1])

    def _general_call(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not context.settings.compiles:
            args, options = self._as_trees(args, options, ops.array) or (args, options)
            return self._function(*args, **options)
        if converted := self._as_trees(args, options):  # which a fast call may take
            return self(*converted[0], **converted[1])
        if context.scopes and (self._op_name == "compile_mut" or context.symbols):
            return self._function(*args, **options)
        try:
            with seldom_collecting():
                return self._keyed_call(args, options)
        except MemoryError as error:
            raise refused_memory(self._op_name, error) from None

    def _cached(self, calls: _Calls) -> tuple[Trace, FlatCall] | None:
        """Several traces may have one key, if the Python state that they read differs."""
        for trace in sorted(self._traces, key=_last_use, reverse=True):
            known = calls.made.get(id(trace.names))
            may_fit = known is None or known.key_hash == trace.key_hash or isinstance(trace, ShapelessTrace)
            if may_fit and first_change(trace.checks) is None:
                call = calls[trace.names]
                if trace.takes(call) and trace.fits_captures(call):
                    return trace, call
        return None

    def _keyed_call(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        calls = _Calls(self._op_name, self._parameters, args, options)
        cached = self._cached(calls)
        call = cached[1] if cached else calls[self._names]
        if call.has_failed_input:
            return self._function(*args, **options)
        is_cached = cached is not None
        self._clock.calls[0] = number = self._clock.calls[0] + 1
        trace, call = cached or self._trace(calls, call)
        del calls, cached
        if trace.stores_inputs and (converted := self._as_trees(args, options, ops.array)):  # a state holds only arrays
            self._clock.calls[0] -= 1  # it will be counted again
            return self(*converted[0], **converted[1])
        trace.last_use.call = number
        self._last = trace if trace.is_reusable else None  # else it would keep a transform's graph alive
        inputs = trace.input_nodes(call)
        if trace.has_failed or first_failure(inputs):
            return self._function(*args, **options)
        trace.refuse_hidden_sharing(call)
        self._refuse_endless_change(trace, call, number)
        is_kept = trace in self._traces
        sized = trace.for_call(call)
        program = sized.program if is_kept and trace.new_state is None and not context.scopes else None
        if program is not None and program.plan.reuses:
            fast = self._use_fast_call(trace, call)
            try:
                dense_values(inputs)  # a value that is still to be computed is not known to be donatable
            except Error as error:
                return self._failed_call(trace, error)
            del call, inputs  # their references would keep the step from writing in place
            if (result := fast.attempt(*args, **options)) is not UNSET:
                self._clock.calls[0] = trace.last_use.call = self._clock.calls[0] - 1  # it has been counted twice
                return result
            call = FlatCall(self._op_name, trace.names, self._parameters, args, options)
            inputs = trace.input_nodes(call)
        try:
            outputs = sized.compute(inputs)
        except Error as error:
            return self._failed_call(trace, error)
        if is_cached and program is not None:
            self._use_fast_call(trace, call)
        self._state_became = number, trace.new_state
        return sized.finish(call, outputs)

    def _use_fast_call(self, trace: Trace, call: FlatCall) -> FastCall:
        if (fast := self._fast_calls.get(trace)) is None:
            fast = FastCall(trace, *fast_path.generate(trace, call, self._clock.calls, self._failed_call))
            self._dispatch_to(self._fast_calls | {trace: fast})
        return fast

    def _dispatch_to(self, fast_calls: dict[Trace, FastCall]) -> None:
        """Of these, to the ones whose traces are still cached."""
        kept = {trace: fast for trace, fast in fast_calls.items() if trace in self._traces}
        if kept != self._fast_calls:
            entry = entry_point([*kept.values()], self._general_call, self._clock) if kept else self._first_call
            self.__call__, self._fast_calls = entry, kept  # type: ignore[method-assign]

    def _new_trace(self, calls: _Calls, call: FlatCall) -> tuple[Trace, FlatCall]:
        has_rules = any(isinstance(old, ShapelessTrace) and old.has_rules for old in list(self._traces))
        if not self._shapeless or self._needs_plain_sizes or (has_rules and is_transformed(call)):
            return self._traced(calls, call, self._plain_trace)
        try:
            trace, full = self._traced(calls, call, self._shapeless_trace)
            if not trace.has_failed:
                return trace, full
            problem: Exception = next(filter(None, trace.errors))
        except Exception as error:  # if the function itself is at fault, it raises again
            problem = error
        trace, full = self._traced(calls, call, self._plain_trace)
        self._needs_plain_sizes = "" if trace.has_failed else f"; with symbolic sizes, {problem}"
        return trace, full

    def _plain_trace(self, call: FlatCall, found: Discovery) -> Trace:
        return Trace(self._function, call)

    def _shapeless_trace(self, call: FlatCall, found: Discovery) -> Trace:
        if found.type_test:
            raise TraceError(found.type_test, "type(size) is not int, so use isinstance")
        free = input_axes(call)
        for old in list(self._traces):
            if isinstance(old, ShapelessTrace) and (changed := differing_axes(old.key, call.key)) is not None:
                free |= {*old.free, *(axis for axis in changed if axis[0] >= call.named_leaves)}
        return ShapelessTrace(self._function, call, free)

    def _traced(self, calls: _Calls, call: FlatCall, make: Callable[..., Trace]) -> tuple[Trace, FlatCall]:
        while True:
            trace, full = guarded_trace(self._function, call, calls.__getitem__, make)
            if not (params := trace.hidden_ties(full)):
                return trace, full
            # As named captures, their ties are in the key.
            call = calls[(*call.names, fixed(tuple(params), f"captured Params {len(call.names)}"))]

    def _trace(self, calls: _Calls, call: FlatCall) -> tuple[Trace, FlatCall]:
        self._misses += 1
        if (last := max(filter(None, [self._last, *self._traces]), key=_last_use, default=None)) is not None:
            change = first_change(last.checks)
            self.last_retrace = change.change() if change else last.change_to(calls[last.names].key)
            self.last_retrace += self._needs_plain_sizes
            if change and change.is_of_numpy:  # its old values will hardly come back, and the trace holds a copy
                self._traces.pop(last, None)
        trace, call = self._new_trace(calls, call)
        if trace.is_reusable and not trace.has_failed:
            known = (other.names for other in list(self._traces) if other.names == trace.names)
            trace.names = next(known, trace.names)  # so that one call serves to compare the keys of both
            trace.last_use.call, self._traces[trace] = self._clock.calls[0], None
            for oldest in sorted(self._traces, key=_last_use, reverse=True)[self._capacity :]:
                self._traces.pop(oldest, None)
            is_thrashing = self._misses > max(_RETRACES_BEFORE_WARNING, self.cache_info().hits) and self._capacity
            if is_thrashing and not self._has_warned:
                self._has_warned = True
                name = getattr(self, "__qualname__", "a compiled function")
                is_by_sizes = last is not None and differing_axes(last.key, call.key) and not self._shapeless
                advice = "compile it with shapeless=True" if is_by_sizes else "pass values that change as arrays"
                advice = "see f.explain(...) for the guards" if self._shapeless else advice
                message = (
                    f"{name} retraces again and again: {self.last_retrace}; {advice} (at {shown_line(user_line())})"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._dispatch_to(self._fast_calls)
        return trace, call

    def _refuse_endless_change(self, trace: Trace, call: FlatCall, number: int) -> None:
        when, structure = self._state_became
        if when != number - 1 or structure is None or trace.state_change is None:
            return
        if difference(structure, call.state.structure) is None:
            self._state_became = number, structure  # so that the next call is refused too
            path, before, after = trace.state_change
            detail = f"{shown(path)} goes from {before} to {after}, and a value that changes must be an array"
            raise TreeError(self._op_name, f"state structure keeps changing; call opt.init(model): {detail}")

    def _failed_call(self, trace: Trace, error: Error | MemoryError) -> Any:
        if not isinstance(error, Error):
            raise refused_memory(self._op_name, error) from None
        if not (context.defer_errors and trace.result_leaves) or isinstance(error, DeviceError | NanError | TraceError):
            raise error
        return build(trace.result, lambda role: failed_array(error))

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Q], T], instance: object, owner: type | None = None
    ) -> Compiled[Q, T]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A tree is passed as the first argument. Any other instance gets a compiled function of its own."""
        if instance is None:
            return self
        if kind_of(type(instance)) is not None or not (self._attribute and hasattr(instance, "__dict__")):
            return _Method(self, instance)
        cached = vars(instance).get(f"<compiled {self._attribute}>")
        if cached is None or cached.__wrapped__.__self__ is not instance:  # a copied instance brings its original's
            cached = Compiled(
                self._op_name, types.MethodType(self._function, instance), self._capacity, self._shapeless
            )
            vars(instance)[f"<compiled {self._attribute}>"] = cached
        return cached

    @property
    def __closure__(self) -> Any:
        """attrs looks here to make `super()` work in the methods of a class that it rebuilds."""
        return getattr(self._function, "__closure__", None)

    def __copy__(self) -> Compiled:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Without its traces. A decorated function has taken the name of the one that it wraps, and goes by that."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return Compiled, (self._op_name, self._function, self._capacity, self._shapeless)

    def __repr__(self) -> str:
        return f"nv.{self._op_name}({self._function!r})"


def without_retrace_warning(compiled: Compiled[Q, T]) -> Compiled[Q, T]:
    """For what the library compiles of its own accord, where many traces are nothing that the caller could mend."""
    compiled._has_warned = True
    return compiled


class TracedOnRequest(Compiled):
    """For code that nobody asked to compile. A call that has no trace runs nothing, and gives None."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__("compile", f, cache_capacity=64)
        without_retrace_warning(self)

    def _general_call(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        is_traced = self._cached(_Calls(self._op_name, self._parameters, args, options))
        return super()._general_call(args, options) if is_traced else None

    def try_tracing(self, *args: Any) -> bool:
        """Whether the call now has a trace. Only tracing shows that a function reads values or changes an argument."""
        try:
            calls = _Calls(self._op_name, self._parameters, args, {})
            self._clock.calls[0] += 1
            return self._trace(calls, calls[self._names])[0] in self._traces
        except (TraceError, TreeError):
            return False


class _Method(BoundCallable):
    def __init__(self, compiled: Compiled, instance: Any) -> None:
        self.__func__, self.__self__ = compiled, instance
        self.__wrapped__ = types.MethodType(compiled._function, instance)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.__func__(self.__self__, *args, **options)

    def explain(self, /, *args: Any, **options: Any) -> str:
        return self.__func__.explain(self.__self__, *args, **options)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)


@overload
def compile(f: Callable[Q, T], *, shapeless: bool = False, cache_capacity: int = 64) -> Compiled[Q, T]: ...
@overload
def compile(*, shapeless: bool = False, cache_capacity: int = 64) -> Callable[[Callable[Q, T]], Compiled[Q, T]]: ...
def compile(f: Any = None, *, shapeless: bool = False, cache_capacity: int = 64) -> Any:
    """Trace `f` once for each structure, shape and dtype of its arguments, and run it as one native call.

    The results have the bits that `f` itself gives. Python scalars are static, and captured arrays are read at every
    call. To change arguments in place, use `compile_mut`. With `shapeless`, one trace serves all sizes for which `f`
    would do the same. Arguments may hold other libraries' tensors and mappings, as data loaders give them.

    >>> f = nv.compile(lambda x, y: x * y + 1)
    >>> f(nv.array([1.0, 2.0]), nv.array([3.0, 4.0]))
    array([4., 9.], dtype=float32)
    >>> f(nv.array([0.0, 1.0]), nv.array([5.0, 5.0]))
    array([1., 6.], dtype=float32)
    >>> f.cache_info().misses
    1
    """
    if f is None:
        return functools.partial(compile, shapeless=shapeless, cache_capacity=cache_capacity)
    return Compiled("compile", f, cache_capacity, shapeless)


@overload
def compile_mut(f: Callable[Q, T], *, shapeless: bool = False, cache_capacity: int = 64) -> Compiled[Q, T]: ...
@overload
def compile_mut(*, shapeless: bool = False, cache_capacity: int = 64) -> Callable[[Callable[Q, T]], Compiled[Q, T]]: ...
def compile_mut(f: Any = None, *, shapeless: bool = False, cache_capacity: int = 64) -> Any:
    """As `compile`, for `f(state, *inputs)` that changes `state` in place. A step that raises changes nothing.

    >>> @nv.compile_mut
    ... def step(state, x):
    ...     state["total"] += x.sum()
    >>> state = {"total": nv.array(0.0)}
    >>> for _ in range(2):
    ...     step(state, nv.array([1.0, 2.0]))
    >>> state["total"]
    array(6., dtype=float32)
    """
    if f is None:
        return functools.partial(compile_mut, shapeless=shapeless, cache_capacity=cache_capacity)
    return Compiled("compile_mut", f, cache_capacity, shapeless)


def compile_flat(
    f: Callable[[list[Array]], Sequence[Array]], *, cache_capacity: int = 64
) -> Compiled[[Sequence[Array]], list[Array]]:
    """As `compile`, for a function from a list of arrays to a list of arrays.

    >>> nv.compile_flat(lambda xs: [xs[0] * xs[1] + 1])([nv.array([1.0, 2.0]), nv.array([3.0, 4.0])])
    [array([4., 9.], dtype=float32)]
    """
    require_callable(f, "compile_flat")

    @functools.wraps(f, updated=())
    def flat(arrays: Sequence[Array]) -> list[Array]:
        return _as_list(f(_as_list(arrays, "take")), "return")

    return Compiled("compile_flat", flat, cache_capacity)


def _as_list(arrays: Any, verb: str) -> list[Array]:
    if not isinstance(arrays, list | tuple) or not all(isinstance(x, Array) for x in arrays):
        raise InvalidTypeError("compile_flat", f"the function must {verb} a list of arrays; for trees, use nv.compile")
    return list(arrays)

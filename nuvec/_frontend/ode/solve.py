"""`odeint`: its arguments, and its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nuvec._backends.cache import LARGE_ENTRY, cached
from nuvec._core.base.checks import require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, float32, float64, is_complex, is_inexact, promote, real_dtype
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError, user_line
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ode.adjoint import affordable_steps
from nuvec._frontend.ode.dense import Course, state_at, tabulated
from nuvec._frontend.ode.equations import all_finite, nan_unless, unknowns
from nuvec._frontend.ode.functions import Caller
from nuvec._frontend.ode.path import Path, Segment, heading, stops_of
from nuvec._frontend.ode.problem import Problem
from nuvec._frontend.ode.records import OdeEvent, OdeSolution
from nuvec._frontend.ode.stepper import AUTO, EXPLICIT, METHODS, Options
from nuvec._frontend.ode.system import Leaves, System
from nuvec._frontend.transforms.bodies import NUMBERS, body_device, or_failed
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.trees.flat import Flat

_TOLERANCES = {float32: (1e-5, 1e-7), float64: (1e-8, 1e-10)}
_MOST_STIFF_UNKNOWNS = 2048  # for "auto". Past that, a dense factorisation hardly ever pays
_MAX_STEPS, _MAX_EVENTS, _LEAST_DENSE_STEPS = 100_000, 1000, 256


def odeint(
    f: Callable[..., Any],
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int | None = None,
    hmax: ArrayLike = math.inf,
    method: str = "auto",
    jump_times: ArrayLike | None = None,
    jump: Callable[..., Any] | None = None,
    events: OdeEvent | Sequence[OdeEvent] = (),
    max_events: int | None = None,
    dense: bool | int = False,
    full_output: bool = False,
    throw: bool = True,
) -> Any:
    """Solve dy/dt = f(y, t, *args) from y = y0 at t[0], and give y at each time in `t`, along a new first axis.

    `y0` is a tree of real or complex arrays, and the times may rise or fall. It compiles, batches, and differentiates
    with respect to `y0`, all times, `args` and whatever its functions capture. Each step keeps its error below
    `atol + rtol * abs(y)`; they default to 1e-10 and 1e-8 in float64, and to 1e-7 and 1e-5 in float32. Derivatives take
    steps of their own, to the same tolerances.

    - `max_steps` bounds the steps from one time or event to the next, 100,000 by default, and `hmax` their length.
    - `method` is the explicit "dopri5", the stiff "rodas5p", or "auto", which changes between them as it goes.
    - At `jump_times[i]` the state becomes `jump(y, t, i, *args)`, just after any output at that time. They may come in
      any order, and those outside of `t`'s range are left out. Without `jump`, they are where `f` may jump.
    - `events` are `nv.OdeEvent`s. Up to `max_events` may happen: 1,000 by default, and fewer for a large state.
    - `full_output=True` gives an `nv.OdeSolution`, with step counts and events. So does `dense=True`, and that one can
      be called at any time. It has room for 4,096 steps, or fewer for a large state, unless `dense` is a number.
    - With `throw=False`, a solution that fails is NaN from there on, instead of an error.

    >>> nv.odeint(lambda y, t, rate: -rate * y, 1.0, nv.array([0.0, 1.0]), 2.0).shape
    (2,)
    >>> nv.odeint(lambda y, t: 0, 0.0, [0, 1, 2], jump_times=[0, 1.5], jump=lambda y, t, i: y + 10)
    array([ 0., 10., 20.], dtype=float32)
    """
    require_callable(f, "odeint")
    state, events = Flat(y0, "odeint", numbers=NUMBERS), _events(events)
    if not state.leaves:
        raise TreeError("odeint", "y0 holds no array or number")
    if method not in METHODS:
        raise InvalidValueError("odeint", f"method must be one of {METHODS}, not {method!r}")
    if jump is not None:
        require_callable(jump, "odeint")
        if jump_times is None:
            raise InvalidValueError("odeint", "jump needs jump_times")

    def solve() -> Any:
        caller = Caller(state, args, device := body_device((state.leaves, t, args, jump_times)))
        with errors_of("odeint"):
            dtype = _initial_dtype(state, t, device)
        function, parameters = caller.slopes(f, dtype)
        system, dtype = System(function), function.output_types[0].dtype
        conditions, of_conditions = caller.conditions(events, dtype) if events else (None, [])
        with errors_of("odeint"):
            leaves = [wrap(as_node(leaf, dtype, device)) for leaf in state.leaves]
        is_explicit = not unknowns(leaves) or (
            method == AUTO and (unknowns(leaves) > _MOST_STIFF_UNKNOWNS or system.communicates)
        )
        steps = _count("max_steps", max_steps, _MAX_STEPS)
        options = Options(EXPLICIT if is_explicit else method, steps, bool(throw), user_line())
        problem, (times, jumps) = Problem(system, conditions, options), _times(leaves[0], t, jump_times)
        if jumps is not None or events or dense:
            times = _in_one_direction(times, options)
        stops, places = stops_of(times, jumps)
        updates = [event.update and partial(caller.update, "an event's update", event.update) for event in events]
        at_jumps, tolerances = jump and partial(caller.update, "jump", jump), _tolerances(rtol, atol, hmax, leaves[0])
        path = Path(problem, parameters, of_conditions, tolerances, stops, at_jumps, updates, bool(dense))
        room = _count("max_events", max_events, min(_MAX_EVENTS, affordable_steps(leaves)) if any(updates) else 1)
        last, segments, rows = path.follow(leaves, room)
        picked = rows if places is None else places if rows is None else rows[places]
        y, ends = segments.y, segments.end
        if picked is not None:
            y, ends = [leaf[picked] for leaf in y], ends[picked]
        if not (full_output or dense):
            return _tree(state, y)
        success = all_finite([leaf[-1] for leaf in y])
        found = OdeSolution(_tree(state, y), ends, success, last.steps, last.stiff_steps)
        if events:
            found.event_t, found.event_y, found.event_index = _events_among(segments, room, state)
        if segments.inputs is not None:
            count = ops.full_like(last.steps, len(stops.time)) if rows is None else rows[-1] + 1
            usual = max(_LEAST_DENSE_STEPS, affordable_steps(leaves)) + len(segments.end)
            plain, course = (
                problem._replace(conditions=None),
                Course(segments.inputs, parameters, count, heading(times)),
            )
            table, is_whole = tabulated(plain, course, _count("dense", None if dense is True else dense, usual))
            found.success, found._dense = success & is_whole, (_evaluator(plain), table)
        return found

    fields: list[Any] = [y0, 0, 0, 0, 0, *((0, y0, 0) if events else ())]
    return or_failed(solve, lambda: OdeSolution(*fields) if full_output or dense else y0)


def _tree(like: Flat, leaves: Leaves) -> Any:
    return like.rebuilt(leaf._peek() for leaf in leaves)


def _events_among(segments: Segment, room: int, state: Flat) -> tuple[Array, Any, Array]:
    so_far, numbers = ops.cumsum(segments.event > 0), ops.arange(room, device=segments.end.device)
    rows, is_used = ops.minimum(ops.searchsorted(so_far, numbers + 1), len(so_far) - 1), numbers < so_far[-1]
    t, *y = nan_unless(is_used, [x[rows] for x in (segments.end, *segments.y)])
    return t, _tree(state, y), ops.where(is_used, segments.event[rows] - 1, -1)


def _evaluator(problem: Problem) -> Callable[[OdeSolution, ArrayLike], Any]:
    """One function for each problem, since trees compare functions by identity."""

    def evaluate(solution: OdeSolution, t: ArrayLike) -> Any:
        dense = solution._dense[1]
        if dense.course.used.ndim:
            raise InvalidValueError("odeint", "this is a batch of solutions; call each one under nv.vmap")
        with errors_of("odeint"):
            times = wrap(as_node(t, solution.t.dtype, solution.t.device))
        y = state_at(problem, dense, times.reshape(-1))
        return _tree(Flat(solution.y, "odeint"), [leaf.reshape(*times.shape, *leaf.shape[1:]) for leaf in y])

    return cached((_evaluator, problem), lambda: evaluate, LARGE_ENTRY)


def _events(given: Any) -> list[OdeEvent]:
    events = list(given) if type(given) in (list, tuple) else [given]
    for event in events:
        if not isinstance(event, OdeEvent):
            raise InvalidTypeError("odeint", f"an event must be nv.OdeEvent(condition), not a {type(event).__name__}")
        for function in event[: 1 if event.update is None else 2]:
            require_callable(function, "odeint")
        if event.direction not in (-1, 0, 1):
            raise InvalidValueError("odeint", f"an event's direction must be -1, 0 or 1, not {event.direction!r}")
    return events


def _count(name: str, value: Any, default: int) -> int:
    with errors_of("odeint"):
        count = default if value is None else as_int(value, name)
    if count < 1:
        raise InvalidValueError("odeint", f"{name} must be at least 1, not {count}")
    return count


def _times(like: Array, t: Any, jump_times: Any) -> tuple[Array, Array | None]:
    with errors_of("odeint"):
        given = [t] if jump_times is None else [t, jump_times]
        times, *jumps = map(wrap, promoted([*given, ops.real(like)], device=like.device)[:-1])
    if is_complex(times.dtype):
        raise InvalidTypeError("odeint", f"the times must be real, not {times.dtype}")
    if times.ndim != 1 or not times.size:
        raise InvalidValueError("odeint", f"t must list one or more times along one axis, not have shape {times.shape}")
    if jumps and jumps[0].ndim != 1:
        raise InvalidValueError("odeint", f"jump_times must lie along one axis, not have shape {jumps[0].shape}")
    return times, jumps[0] if jumps and jumps[0].size else None


def _in_one_direction(times: Array, options: Options) -> Array:
    turns = heading(times) * ops.diff(times, prepend=times[:1]) < 0
    problem = "with jump times, events or dense output, the times in t must all rise or all fall"
    return options._replace(throw=True).checked(times, turns, turns, problem)


def _tolerances(rtol: Any, atol: Any, hmax: Any, like: Array) -> Leaves:
    def setting(name: str, value: ArrayLike, dtype: DType) -> Array:
        with errors_of("odeint"):
            node = as_node(value, dtype, like.device)
        if node.shape or not (isinstance(value, Array) or value > 0 or (value == 0 and name != "hmax")):
            raise InvalidValueError("odeint", f"{name} must be one positive number, not {value!r}")
        return stop_gradient(wrap(node))  # type: ignore[no-any-return]

    dtype = real_dtype(like.dtype)
    rtol, atol = (b if a is None else a for a, b in zip((rtol, atol), _TOLERANCES[dtype], strict=True))
    if not isinstance(rtol, Array) and not isinstance(atol, Array) and not np.any(rtol) and not np.any(atol):
        raise InvalidValueError("odeint", "rtol and atol cannot both be zero")
    return [setting("rtol", rtol, dtype), setting("atol", atol, dtype), setting("hmax", hmax, float64)]


def _initial_dtype(state: Flat, t: ArrayLike, device: Device) -> DType:
    """One float dtype for the leaves. If none is a float array, the times have a say in it."""
    has_floats = any(leaf.__class__ not in NUMBERS and is_inexact(leaf.dtype) for leaf in state.leaves)
    dtype = promoted([*state.leaves, *([] if has_floats else [t])], floating=True, device=device)[0].dtype
    return promote(dtype, float32)

"""`odeint`: its arguments, and the scan over its output times."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from nuvec._core.base.checks import require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, float32, float64, int64, is_complex, is_inexact, promote, real_dtype
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError, user_line
from nuvec._core.graph.node import Node, Type
from nuvec._core.primitives.elementwise import cast
from nuvec._core.primitives.sources import zeros
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ode.interval import solve_interval
from nuvec._frontend.ode.stepper import RESTING_STEPS, TABLE, Control, Inputs, Problem
from nuvec._frontend.ode.system import Leaves, System
from nuvec._frontend.transforms.bodies import NUMBERS, Body, body_device, or_failed, trace_body
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.keys import STEP, key_source, position_type
from nuvec._frontend.transforms.loops import scan
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._frontend.trees.matching import matching_leaves

_TOLERANCES = {float32: (1e-5, 1e-7), float64: (1e-8, 1e-10)}


def _traced_function(f: Callable[..., Any], state: Flat, args: Sequence[Any], dtype: DType, device: Device) -> Body:
    """From the time and a state of this dtype to the slopes, in that dtype or a wider one."""

    def slopes(nodes: list[Node]) -> list[Node]:
        t, *y = nodes
        result = f(state.rebuilt(y), wrap(t), *args)
        found = matching_leaves(state.structure, result, "odeint", "the function's result, like y0,")
        with errors_of("odeint"):
            slopes = [promoted([wrap(t), wrap(like), leaf])[2] for like, leaf in zip(y, found, strict=True)]
        for path, leaf, slope in zip(state.paths, y, slopes, strict=True):
            if slope.shape != leaf.shape:
                shapes = f"y0 has shape {leaf.shape}, but the function gives {slope.shape}"
                raise TreeError("odeint", f"at {shown(path)} {shapes}")
        widest = reduce(promote, (slope.dtype for slope in slopes))
        return [cast(slope, widest) for slope in slopes]

    types = [Type((), real_dtype(dtype), device), *(Type(np.shape(leaf), dtype, device) for leaf in state.leaves)]
    body = traced_once("odeint", slopes, state.objects, partial(trace_body, "odeint", device, types, slopes))
    widest = body.recording.tape.output_types[1].dtype
    return body if widest is dtype else _traced_function(f, state, args, widest, device)


def _system(body: Body, device: Device) -> tuple[System, Leaves]:
    """With its parameters. The first is the random position: the function draws the same numbers at every call."""
    tape, captured, _ = body.recording
    keys, own = key_source(), len(tape.outputs) + 1
    position = keys.position(device) if body.draws else zeros(position_type(device))
    keys.advance(STEP if body.distance is None else body.distance)
    tape = tape.with_outputs(tape.outputs[1:]).with_inputs([*range(1, own), 0, *range(own, len(tape.input_types))])
    return System(tape), list(map(wrap, [position, *captured]))


def _path(problem: Problem, y0: Leaves, parameters: Leaves, times: Array, settings: Leaves) -> Leaves:
    """The first interval is empty: its one step checks the first slope."""
    (rtol, atol, hmax), dtype, fixed = settings, settings[0].dtype, stop_gradient(times)
    table, unit = ops.array(TABLE.astype(dtype), device=times.device), ops.ones_like(rtol)
    duration = (ops.max(fixed) - ops.min(fixed)).astype(dtype)

    def interval(carry: tuple[Any, ...], end: Array) -> tuple[tuple[Any, ...], Leaves]:
        y, start, arrival, step_size, index = carry
        left = stop_gradient(ops.fmax(abs(end - start), abs(fixed[-1] - start))).astype(dtype)
        resting_size = left / max(1, min(RESTING_STEPS, problem.max_steps // 4))
        control = Control(table, rtol, atol, hmax, resting_size, index)
        solution = solve_interval(
            problem, Inputs(start, end, y, parameters, arrival, step_size, duration, [unit], control)
        )
        return (solution.y, end, solution.arrival, solution.step_size, index + 1), solution.y

    first = y0, times[0], fixed[0].astype(dtype), ops.zeros_like(unit), ops.zeros_like(unit, dtype=int64)
    return scan(interval, first, times)[1]  # type: ignore[no-any-return]


def _default_max_steps(y0: Leaves, times: int) -> int:
    """Reverse mode clears a row of one state for each allowed step of each interval."""
    affordable = (1 << 27) // max(1, sum(leaf.nbytes for leaf in y0))
    return max(100, min(max(1000, 20_000 // times), affordable))


def _setting(name: str, value: ArrayLike, dtype: DType, device: Device) -> Array:
    with errors_of("odeint"):
        node = as_node(value, dtype, device)
    if node.shape or not (isinstance(value, Array) or value > 0 or (value == 0 and name != "hmax")):
        raise InvalidValueError("odeint", f"{name} must be one positive number, not {value!r}")
    return stop_gradient(wrap(node))  # type: ignore[no-any-return]


def odeint(
    f: Callable[..., Any],
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int | None = None,
    hmax: ArrayLike = math.inf,
) -> Any:
    """Solve dy/dt = f(y, t, *args) from y = y0 at t[0], and give y at each time in `t`, along a new first axis.

    `y0` is a tree of real or complex arrays, and the times may rise or fall. It compiles, batches, and differentiates
    with respect to `y0`, `t`, `args` and whatever `f` captures. Each step keeps its error below `atol + rtol * abs(y)`;
    they default to 1e-10 and 1e-8 in float64, and to 1e-7 and 1e-5 in float32. No step is longer than `hmax`.
    Derivatives take steps of their own, to the same tolerances.

    `max_steps` bounds the steps from one time to the next, and reverse mode reserves memory for that many. The default
    is 20,000 shared among the times but at least 1,000 each, and fewer for a large state.

    >>> nv.odeint(lambda y, t, rate: -rate * y, 1.0, nv.array([0.0, 1.0]), 2.0).shape
    (2,)
    """
    require_callable(f, "odeint")
    state = Flat(y0, "odeint", numbers=NUMBERS)
    if not state.leaves:
        raise TreeError("odeint", "y0 holds no array or number")
    return or_failed(lambda: _solve(f, state, t, args, rtol, atol, max_steps, hmax), lambda: y0)


def _solve(
    f: Callable[..., Any], state: Flat, t: Any, args: Sequence[Any], rtol: Any, atol: Any, max_steps: Any, hmax: Any
) -> Any:
    device = body_device((state.leaves, t, args))
    with errors_of("odeint"):
        if max_steps is not None and (max_steps := as_int(max_steps, "max_steps")) < 1:
            raise InvalidValueError("odeint", f"max_steps must be at least 1, not {max_steps}")
        state_dtype = _initial_dtype(state, t, device)
    body = _traced_function(f, state, args, state_dtype, device)
    state_dtype = body.recording.tape.input_types[2].dtype
    dtype = real_dtype(state_dtype)
    with errors_of("odeint"):
        leaves = [wrap(as_node(leaf, state_dtype, device)) for leaf in state.leaves]
        times = wrap(promoted([t, ops.real(leaves[0])], device=device)[0])
    if is_complex(times.dtype):
        raise InvalidTypeError("odeint", f"the times must be real, not {times.dtype}")
    if times.ndim != 1 or not times.size:
        raise InvalidValueError("odeint", f"t must list one or more times along one axis, not have shape {times.shape}")
    rtol, atol = (b if a is None else a for a, b in zip((rtol, atol), _TOLERANCES[dtype], strict=True))
    if not isinstance(rtol, Array) and not isinstance(atol, Array) and not np.any(rtol) and not np.any(atol):
        raise InvalidValueError("odeint", "rtol and atol cannot both be zero")
    settings = [_setting(*pair, dtype, device) for pair in (("rtol", rtol), ("atol", atol), ("hmax", hmax))]
    system, parameters = _system(body, device)
    problem = Problem(system, max_steps or _default_max_steps(leaves, len(times)), user_line())
    return state.rebuilt(path._peek() for path in _path(problem, leaves, parameters, times, settings))


def _initial_dtype(state: Flat, t: ArrayLike, device: Device) -> DType:
    """One float dtype for the leaves. If none is a float array, the times have a say in it."""
    has_floats = any(type(leaf) not in NUMBERS and is_inexact(leaf.dtype) for leaf in state.leaves)
    dtype = promoted([*state.leaves, *([] if has_floats else [t])], floating=True, device=device)[0].dtype
    return promote(dtype, float32)

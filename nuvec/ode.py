"""An adaptive solver for ordinary differential equations: Dormand and Prince's Runge-Kutta pair of orders 5 and 4.

A scan over the output times holds a while loop over steps, which holds a scan over stages, so the user's function is
compiled once. Each leaf of each stage is its own array, which lets a small system live in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec import ops
from nuvec.arrays.arguments import as_int
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import errors_of
from nuvec.arrays.operands import as_node, promoted
from nuvec.base.checks import require_callable
from nuvec.base.devices import Device
from nuvec.base.dtypes import DType, bool_, float32, float64, int64, is_complex, is_inexact, promote, real_dtype
from nuvec.base.errors import Error, Failure, InvalidTypeError, InvalidValueError, TreeError, user_line
from nuvec.graph.node import Node, Type, failed
from nuvec.primitives.elementwise import check
from nuvec.structure.flat import Flat
from nuvec.structure.matching import matching_leaves
from nuvec.structure.nodes import shown
from nuvec.transforms.bodies import NUMBERS, body_device, trace_body
from nuvec.transforms.derivatives import stop_gradient
from nuvec.transforms.loops import scan, while_loop

Leaves: TypeAlias = list[Array]

# For stages 2 to 7: how far into the step it lies, and the weights of the slopes before it. The last is the result.
_STAGES = (
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
)
_TABLE = np.array([[place, *[0] * (len(_STAGES) - len(weights)), *weights] for place, weights in _STAGES])
_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

_TOLERANCES = {float32: (1e-5, 1e-7), float64: (1e-8, 1e-10)}
_FIRST_STEP = 1e-3  # of the first interval
_RESTING_STEPS = 100  # for the time that is left
_LEAST_STEP_ULPS = 16  # below this, rounding can undo the shrinking of a step that was refused
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0


class _Point(NamedTuple):
    y: Leaves
    slope: Leaves  # a step's last stage is the next one's first
    step_size: Array  # to try next; positive, or zero before there is a guess


class _Progress(NamedTuple):
    """Time counts from the start of the interval, so that a large t costs no precision."""

    point: _Point
    elapsed: Array
    steps: Array
    is_running: Array


class _System:
    """The user's function, on lists of leaves."""

    def __init__(self, f: Callable[..., Any], state: Flat, args: Sequence[Any], device: Device) -> None:
        self._f, self._state, self._args, self._device = f, state, args, device

    def __call__(self, y: Leaves, t: Array) -> Leaves:
        return list(map(wrap, self._slopes([leaf._read() for leaf in y], t._read())))

    def _slopes(self, y: Sequence[Node], t: Node) -> list[Node]:
        result = self._f(self._state.rebuilt(y), wrap(t), *self._args)
        found = matching_leaves(self._state.structure, result, "odeint", "the function's result, like y0,")
        with errors_of("odeint"):
            slopes = [promoted([wrap(t), wrap(like), leaf])[2] for like, leaf in zip(y, found, strict=True)]
        for path, leaf, slope in zip(self._state.paths, y, slopes, strict=True):
            if slope.shape != leaf.shape:
                shapes = f"y0 has shape {leaf.shape}, but the function gives {slope.shape}"
                raise TreeError("odeint", f"at {shown(path)} {shapes}")
        return slopes

    def result_dtype(self, y: Sequence[Node]) -> DType:
        types = [Type((), real_dtype(y[0].dtype), self._device), *(leaf.type for leaf in y)]
        body = trace_body("odeint", self._device, types, lambda nodes: self._slopes(nodes[1:], nodes[0]))
        return reduce(promote, (kind.dtype for kind in body.recording.tape.output_types[1:]))


def _weighted(weights: Sequence[Any], slopes: Sequence[Leaves]) -> Leaves:
    return [reduce(add, map(ops.multiply, weights, column)) for column in zip(*slopes, strict=True)]


def _chosen(condition: Array, if_true: Leaves, if_false: Leaves) -> Leaves:
    return [ops.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


class _Solver(NamedTuple):
    system: _System
    table: Array
    rtol: Array
    atol: Array
    hmax: Array
    max_steps: int

    def mean_square(self, change: Leaves, before: Leaves, after: Leaves) -> Array:
        """In units of the tolerance, which is never zero, since a state may rest at zero with `atol=0`."""
        least = float(np.finfo(self.table.dtype).tiny)
        squares = [
            ops.sum(ops.square(abs(x) / ops.maximum(self.atol + self.rtol * ops.maximum(abs(old), abs(new)), least)))
            for x, old, new in zip(change, before, after, strict=True)
        ]
        return stop_gradient(reduce(add, squares) / max(1, sum(x.size for x in change)))  # type: ignore[no-any-return]

    def step(self, point: _Point, t: Array, h: Array) -> tuple[Leaves, Leaves, Array]:
        """The state and the slope at t + h, and the square of the error in units of the tolerance."""

        def stage(carry: tuple[Leaves, list[Leaves]], row: Array) -> tuple[tuple[Leaves, list[Leaves]], None]:
            (place, *weights), recent = row, carry[1]
            y = [leaf + h * slope for leaf, slope in zip(point.y, _weighted(weights, recent), strict=True)]
            # A step that overflows is refused, but its infinities would still make a matmul's gradient NaN.
            finite = [ops.where(ops.isfinite(leaf), leaf, 0) for leaf in y]
            return (y, [*recent[1:], self.system(finite, t + place * h)]), None

        (y, slopes), _ = scan(stage, (point.y, [point.slope] * len(_STAGES)), self.table)
        error = self.mean_square([h * x for x in _weighted(_ERROR_WEIGHTS, [point.slope, *slopes])], point.y, y)
        # A state that overflows has an infinite tolerance, so it needs a test of its own.
        is_finite = reduce(ops.logical_and, (ops.all(ops.isfinite(leaf)) for leaf in y))
        return y, slopes[-1], ops.where(is_finite, error, math.nan)

    def cross(self, point: _Point, start: Array, span: Array, horizon: Array, index: Array) -> _Point:
        """Step from `start` to `start + span`. Only the last step's size has a derivative: it lands on the end."""
        length, direction = abs(stop_gradient(span)), ops.sign(stop_gradient(span))
        # A state at rest shows no error at any step size, while its derivatives may still change fast.
        resting_size = ops.maximum(length, horizon) / max(1, min(_RESTING_STEPS, self.max_steps // 4))

        def attempt(progress: _Progress) -> _Progress:
            point, elapsed, steps, _ = progress
            size = ops.minimum(point.step_size, self.hmax)
            is_last = elapsed + size >= length
            size = ops.where(is_last, length, elapsed + size) - elapsed
            h = ops.where(is_last, span - direction * elapsed, direction * size)
            y, slope, error = self.step(point, start + direction * elapsed, h)
            is_good, is_nan = error <= 1, ops.isnan(error)
            factor = ops.where(is_nan, _MOST_SHRINKING, ops.clip(_SAFETY * error**-0.1, _MOST_SHRINKING, _MOST_GROWTH))
            is_done = is_good & is_last
            next_size = ops.where(is_done, ops.maximum(point.step_size, size * factor), size * factor)
            is_resting = self.mean_square(list(map(ops.subtract, y, point.y)), point.y, y) < 1
            next_size = ops.where(is_resting & (size > 0), ops.minimum(next_size, resting_size), next_size)
            point = _Point(_chosen(is_good, y, point.y), _chosen(is_good, slope, point.slope), next_size)
            elapsed = ops.where(is_good, elapsed + size, elapsed)

            has_nan = is_nan & ~(length + next_size > length) | ops.isnan(length)
            is_stuck = ~is_done & ~has_nan & (elapsed + next_size / _LEAST_STEP_ULPS == elapsed)
            is_spent = ~is_done & ~has_nan & ~is_stuck & (steps + 1 >= self.max_steps)
            goes_on = (~(is_done | has_nan | is_stuck | is_spent))._read()
            for has_failed, failure in zip((has_nan, is_stuck, is_spent), self.failures(), strict=True):
                goes_on = check(goes_on, (~has_failed)._read(), index._read(), failure)
            return _Progress(point, elapsed, steps + 1, wrap(goes_on))

        point = point._replace(step_size=ops.where(point.step_size > 0, point.step_size, _FIRST_STEP * length))
        first = _Progress(point, ops.zeros_like(length), ops.zeros_like(index), ops.ones_like(index, dtype=bool_))
        return while_loop(lambda progress: progress.is_running, attempt, first, self.max_steps).point  # type: ignore[no-any-return]

    def failures(self) -> list[Failure]:
        problems = (
            "met a NaN or an infinity on the way to t[{}]; look at y0, t and what the function gives there",
            "the step size fell to nothing on the way to t[{}]; the solution may blow up there, or the tolerances be "
            "too tight for the dtype",
            f"has not reached t[{{}}] after max_steps={self.max_steps} steps from the time before it; allow more or "
            "loosen rtol and atol (a stiff system needs very many)",
        )
        return [Failure(InvalidValueError, "odeint", problem, user_line()) for problem in problems]

    def solve(self, y0: Leaves, times: Array) -> Leaves:
        """The first interval is empty: its one step computes the first slope."""

        def interval(carry: tuple[_Point, Array, Array], end: Array) -> tuple[tuple[_Point, Array, Array], Leaves]:
            point, start, index = carry
            is_first = index == 0
            span = ops.where(is_first & ops.isfinite(end), 0, end - start).astype(self.table.dtype)
            horizon = stop_gradient(abs(times[-1] - start)).astype(span.dtype)
            point = self.cross(point, start.astype(span.dtype), span, ops.where(horizon > 0, horizon, 0), index)
            return (point, end, index + 1), _chosen(is_first, y0, point.y)

        point = _Point(y0, [ops.zeros_like(leaf) for leaf in y0], ops.zeros_like(self.rtol))
        return scan(interval, (point, times[0], ops.zeros((), int64, device=times.device)), times)[1]  # type: ignore[no-any-return]


def _default_max_steps(y0: Leaves, times: int) -> int:
    """Reverse mode clears a row of two states for each allowed step of each interval."""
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

    `max_steps` bounds the steps from one time to the next, and reverse mode reserves memory for that many. The default
    is 20,000 shared among the times but at least 1,000 each, and fewer for a large state.

    >>> nv.odeint(lambda y, t, rate: -rate * y, 1.0, nv.array([0.0, 1.0]), 2.0).shape
    (2,)
    """
    require_callable(f, "odeint")
    state = Flat(y0, "odeint", numbers=NUMBERS)
    if not state.leaves:
        raise TreeError("odeint", "y0 holds no array or number")
    try:
        paths = _solve(f, state, t, args, rtol, atol, max_steps, hmax)
    except Error as error:
        if not error.is_inherited:
            raise
        return state.rebuilt([failed(error)] * len(state.leaves))
    return state.rebuilt(path._peek() for path in paths)


def _solve(
    f: Callable[..., Any], state: Flat, t: Any, args: Sequence[Any], rtol: Any, atol: Any, max_steps: Any, hmax: Any
) -> Leaves:
    device = body_device((state.leaves, t, args))
    with errors_of("odeint"):
        if max_steps is not None and (max_steps := as_int(max_steps, "max_steps")) < 1:
            raise InvalidValueError("odeint", f"max_steps must be at least 1, not {max_steps}")
        y = _initial_state(state, t, device)
    system = _System(f, state, args, device)
    state_dtype = system.result_dtype(y)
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
    rtol, atol, hmax = (_setting(*pair, dtype, device) for pair in (("rtol", rtol), ("atol", atol), ("hmax", hmax)))
    table = ops.array(_TABLE.astype(dtype), device=device)
    solver = _Solver(system, table, rtol, atol, hmax, max_steps or _default_max_steps(leaves, len(times)))
    return solver.solve(leaves, times)


def _initial_state(state: Flat, t: ArrayLike, device: Device) -> list[Node]:
    """The leaves in one float dtype. If none is a float array, the times have a say in it."""
    has_floats = any(type(leaf) not in NUMBERS and is_inexact(leaf.dtype) for leaf in state.leaves)
    dtype = promoted([*state.leaves, *([] if has_floats else [t])], floating=True, device=device)[0].dtype
    return [as_node(leaf, promote(dtype, float32), device) for leaf in state.leaves]

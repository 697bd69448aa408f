"""Checks derivatives against finite differences. The comparisons are done by NumPy in double precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.checks import as_list, as_number, require_callable
from nuvec._core.base.dtypes import NumpyArray, is_complex, is_inexact, real_dtype
from nuvec._core.base.errors import Error, InvalidTypeError, InvalidValueError
from nuvec._core.control.lists import pick
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.derivatives import jvp, vjp
from nuvec._frontend.transforms.followed import is_differentiable
from nuvec._frontend.transforms.keys import key_source
from nuvec._frontend.trees.flat import Flat

__all__ = ["GradientError", "check_gradients"]
__dir__ = __all__.copy

_NAME = "check_gradients"
_MODES = {"forward": "forward", "fwd": "forward", "reverse": "reverse", "rev": "reverse"}
# By the bytes of the narrowest float involved: its relative rounding error, the step, and the tolerance.
_DEFAULTS = {8: (2.0**-52, 1e-6, 1e-5), 4: (2.0**-23, 1e-3, 5e-3), 2: (2.0**-7, 6e-2, 1e-1)}


class GradientError(Error, AssertionError):
    """A derivative disagrees with finite differences."""


class _Problem(NamedTuple):
    """A function from float arrays to a list of float arrays, at one point."""

    function: Callable[..., list[Array]]
    point: Sequence[Array]
    inputs: Sequence[str]  # names, for messages
    outputs: Sequence[str]
    modes: tuple[str, ...] = ()  # the derivatives that were taken to get this function


class _Slope(NamedTuple):
    """Central differences of each output along a direction, and by how much a true derivative may differ."""

    direction: list[Array]
    values: list[NumpyArray]  # zero where the output is infinite
    allowed: list[NumpyArray]  # infinite there


def _host(x: Array) -> NumpyArray:
    return np.asarray(x).astype(np.complex128 if is_complex(x.dtype) else np.float64)


def _like(x: Array, values: NumpyArray) -> Array:
    return ops.array(np.asarray(values).astype(x.dtype), device=x.device)


class _Checker:
    def __init__(self, modes: Sequence[str], rounding: float, eps: float, rtol: float, atol: float, seed: int) -> None:
        self._modes, self._rounding, self._eps, self._rtol, self._atol = modes, rounding, eps, rtol, atol
        self._random = np.random.default_rng(seed)

    def check(self, problem: _Problem, order: int) -> None:
        slope = self._slope(problem, range(len(problem.point)))
        checks = {"forward": self._forward, "reverse": self._reverse}
        derived = [checks[mode](problem._replace(modes=(mode, *problem.modes)), slope) for mode in self._modes]
        for higher in derived if order > 1 else ():
            self.check(higher, order - 1)

    def _phases(self, x: Array) -> Any:
        """Random numbers of magnitude 1."""
        if is_complex(x.dtype):
            return np.exp(2j * np.pi * self._random.random(x.shape))
        return self._random.choice([-1, 1], x.shape)

    def _slope(self, problem: _Problem, moved: Sequence[int]) -> _Slope:
        ahead, behind, direction = [], [], []
        for number, x in enumerate(problem.point):
            center = _host(x)
            finite = np.isfinite(center)
            size = np.maximum(self._eps, 16 * self._rounding * np.abs(np.where(finite, center, 0)))
            step = size * self._random.uniform(0.5, 1.5, x.shape) * self._phases(x)
            ahead.append(_like(x, center + step * (number in moved)))
            behind.append(_like(x, center - step * (number in moved)))
            # The direction that was really taken, after rounding.
            ends = [np.where(finite, _host(end[-1]), 0) for end in (ahead, behind)]
            direction.append(_like(x, (ends[0] - ends[1]) / (2 * self._eps)))
        values, allowed = [], []
        for pair in zip(problem.function(*ahead), problem.function(*behind), strict=True):
            high, low = map(_host, pair)
            with np.errstate(invalid="ignore"):
                values.append(np.where(high == low, 0, high - low) / (2 * self._eps))
            noise = self._rounding * (np.abs(high) + np.abs(low)) / self._eps
            allowed.append(self._atol + self._rtol * np.abs(values[-1]) + noise)
        return _Slope(direction, values, allowed)

    def _forward(self, problem: _Problem, slope: _Slope) -> _Problem:
        count = len(problem.point)

        def pushed(*both: Array) -> list[Array]:
            return list(jvp(problem.function, both[:count], both[count:])[1])

        def mismatch(slope: _Slope) -> str | None:
            found = map(_host, pushed(*problem.point, *slope.direction))
            for name, got, want, allowed in zip(problem.outputs, found, slope.values, slope.allowed, strict=True):
                wrong = ~(np.abs(got - want) <= allowed) & ~np.isinf(allowed) | ~np.isfinite(want)
                if wrong.any():
                    at = tuple(map(int, np.argwhere(wrong)[0]))
                    where = f"{name} at {list(at)}" if at else name
                    return f"for {where}, jvp gives {_compared(got[at], want[at], allowed[at])}"
            return None

        self._require(problem, slope, mismatch)
        names = [f"the tangent of {name}" for name in (*problem.inputs, *problem.outputs)]
        point = [*problem.point, *slope.direction]
        return _Problem(pushed, point, [*problem.inputs, *names[:count]], names[count:], problem.modes)

    def _reverse(self, problem: _Problem, slope: _Slope) -> _Problem:
        count = len(problem.point)

        def pulled(*both: Array) -> list[Array]:
            return list(vjp(problem.function, *both[:count])[1](list(both[count:])))

        results, pullback = vjp(problem.function, *problem.point)
        cotangents = []
        for y, allowed in zip(results, slope.allowed, strict=True):
            drawn = self._random.standard_normal(y.shape) * (self._phases(y) if is_complex(y.dtype) else 1)
            cotangents.append(_like(y, drawn * ~np.isinf(allowed)))
        weights, gradients = list(map(_host, cotangents)), list(map(_host, pullback(cotangents)))

        def mismatch(slope: _Slope) -> str | None:
            steps = map(_host, slope.direction)
            got = sum(np.vdot(g[step != 0], step[step != 0]).real for g, step in zip(gradients, steps, strict=True))
            want = sum(float(np.vdot(w, values).real) for w, values in zip(weights, slope.values, strict=True))
            # Errors of random signs add up as a root sum of squares.
            squares = (
                np.sum((np.abs(w[w != 0]) * a[w != 0]) ** 2) for w, a in zip(weights, slope.allowed, strict=True)
            )
            allowed = np.sqrt(sum(squares) + self._atol**2)
            return None if abs(got - want) <= allowed < np.inf else f"vjp gives {_compared(got, want, allowed)}"

        self._require(problem, slope, mismatch)
        names = [f"the cotangent of {name}" for name in (*problem.inputs, *problem.outputs)]
        point = [*problem.point, *cotangents]
        return _Problem(pulled, point, [*problem.inputs, *names[count:]], names[:count], problem.modes)

    def _require(self, problem: _Problem, slope: _Slope, mismatch: Callable[[_Slope], str | None]) -> None:
        """On a mismatch, move one input at a time to find which derivative is wrong."""
        with np.errstate(invalid="ignore"):
            detail, culprit = mismatch(slope), " and ".join(problem.inputs)
            if detail is None:
                return
            for number, name in enumerate(problem.inputs if len(problem.inputs) > 1 else ()):
                if (alone := mismatch(self._slope(problem, [number]))) is not None:
                    detail, culprit = alone, name
                    break
        kind = f"{' over '.join(problem.modes)} mode, order {len(problem.modes)}"
        raise GradientError(_NAME, f"{kind}: the derivative with respect to {culprit} is wrong: {detail}")


def _compared(got: float, want: float, allowed: float) -> str:
    return f"{got:.8g}, but finite differences give {want:.8g} (tolerance {allowed:.2g})"


def _floats_to_floats(f: Callable[..., Any], args: Sequence[Any]) -> tuple[_Problem, list[Array]]:
    """`f` as a function of its differentiable leaves that draws the same numbers at each call, and its value."""
    given, keys = Flat(tuple(args), _NAME, numbers=(float, complex)), key_source()
    nodes, start = given.nodes(), (keys.base, keys.offset)
    chosen = list(map(is_differentiable, given.leaves, nodes))
    if not any(chosen):
        raise InvalidTypeError(_NAME, "the arguments hold no float that is not frozen, so there is nothing to check")
    outputs: list[str] = []

    def function(*point: Array) -> list[Array]:
        moved = iter(point)
        arguments = given.rebuilt(next(moved)._read() if flag else x for x, flag in zip(nodes, chosen, strict=True))
        try:
            result = Flat(f(*arguments), _NAME, numbers=(float, complex))
        finally:
            keys.base, keys.offset = start
        leaves = [wrap(node).check() for node in result.nodes()]
        floats = [is_inexact(leaf.dtype) for leaf in leaves]
        outputs[:] = [f"result {path}" if path else "the result" for path in pick(result.paths, floats)]
        return pick(leaves, floats)

    point = [wrap(node) for node in pick(nodes, chosen)]
    value = function(*point)
    if not value:
        raise InvalidTypeError(_NAME, "the function returns no float, so there is nothing to check")
    return _Problem(function, point, [f"argument {path}" for path in pick(given.paths, chosen)], outputs), value


def check_gradients(
    f: Callable[..., Any],
    *args: Any,
    order: int = 2,
    modes: str | Sequence[str] = ("forward", "reverse"),
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Compare `jvp` and `vjp` of `f(*args)` with central differences along random directions, or raise `GradientError`.

    Each derivative is checked in turn, in each of `modes`, up to `order`. Arguments and results are trees, whose frozen
    and non-float leaves are left out. The step `eps` and the tolerances suit the narrowest float involved: 1e-6 and
    1e-5 for float64, which is the sharper test, and 1e-3 and 5e-3 for float32. If `f` draws from the global key, it
    gets the same numbers at each call, and the key stays where it was.

    >>> nv.testing.check_gradients(lambda x, y: nv.sin(x) * y, nv.array([0.5, 2.0]), 3.0)
    """
    require_callable(f, _NAME)
    names = [modes] if isinstance(modes, str) else as_list(modes, "modes", _NAME)
    if not names or any(name not in tuple(_MODES) for name in names):
        raise InvalidValueError(_NAME, f"modes must name 'forward', 'reverse' or both, not {modes!r}")
    if not isinstance(order, int) or order < 1:
        raise InvalidValueError(_NAME, f"order must be a whole number from 1 up, not {order!r}")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InvalidValueError(_NAME, f"seed must be a whole number from 0 up, not {seed!r}")
    problem, value = _floats_to_floats(f, args)
    rounding, step, tolerance = _DEFAULTS[min(real_dtype(x.dtype).itemsize for x in (*problem.point, *value))]
    options = ("eps", eps, step), ("rtol", rtol, tolerance), ("atol", atol, tolerance)
    eps, rtol, atol = (b if a is None else as_number(a, name, _NAME) for name, a, b in options)
    if not (eps > 0 and rtol >= 0 and atol >= 0):
        raise InvalidValueError(_NAME, f"needs eps > 0, rtol >= 0 and atol >= 0, not {eps}, {rtol} and {atol}")
    _Checker([_MODES[name] for name in names], rounding, eps, rtol, atol, seed).check(problem, order)

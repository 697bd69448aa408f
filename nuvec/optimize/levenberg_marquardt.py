"""Levenberg and Marquardt's method as a trust region, with each unknown scaled by its column of the Jacobian.

It works with lengths and their ratios, since squares of residuals in SI units would leave the range of float32.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nuvec import linalg
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import jvp, vjp
from nuvec._frontend.transforms.loops import while_loop
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec.optimize.iteration import (
    FEW,
    FLAT,
    MANY,
    NOT_FINITE,
    OUT_OF_STEPS,
    RUNNING,
    SOLVED,
    STALLED,
    UNBOUNDED,
    Function,
    Options,
    Outcome,
    chosen,
    dot,
    epsilon,
    first_status,
    identity,
    length,
    probe_distance,
    probe_gradient,
    repeated,
    scalar,
    scattered,
    seldom,
    tolerance,
    typical_size,
    value_and_columns,
)
from nuvec.optimize.linear import Operator, cg_cycle

_MOST_ELEMENTS, _MOST_DAMPINGS, _MOST_GROWTH, _CG_STEPS = 1 << 26, 10, 16, 500
_SAFEGUARDS = "a fit's safeguards"


def has_dense_jacobian(residuals: int, unknowns: int) -> bool:
    return unknowns <= FEW or (unknowns <= MANY // 2 and residuals * unknowns <= _MOST_ELEMENTS)


class _Model(NamedTuple):
    """The residuals, linearised at `x`."""

    x: Array
    size: Array  # their length
    slope: Array  # its gradient
    norms: Array  # of the Jacobian's columns
    undamped: Array  # Gauss and Newton's step, or NaN if the Jacobian is singular
    factors: Any = None  # R and Q.T @ residuals, for the Jacobian Q @ R

    def extent(self) -> Array:
        """About the length of the terms that add up to the residuals."""
        return self.size + ops.sum(self.norms * abs(self.x))

    def noise(self) -> Array:
        """The share of the cost that is rounding."""
        return 4 * epsilon(self.x) * self.extent() / self.size


def _by_qr(rows: Array) -> tuple[Array, Array]:
    """The factors for the Jacobian's columns with the residuals below them."""
    count = len(rows) - 1
    missing = ops.zeros_like(rows, shape=(count + 1, max(0, count + 1 - rows.shape[1])))
    triangle = linalg.qr(ops.concat([rows, missing], 1).T, "r", throw=False)
    return triangle[:count, :count], triangle[:count, count]


def _minimizer(triangle: Array, projected: Array) -> Array:
    return -linalg.solve_triangular(triangle, projected, upper=True, throw=False)


class _Dense(NamedTuple):
    f: Function

    def gradient(self, x: Array) -> Array:
        residuals, columns = value_and_columns(self.f, x)
        return ops.sum(columns * residuals, 1)

    def model(self, x: Array) -> _Model:
        """Cholesky's factor of the normal equations is the quick way to R. It serves while it keeps half the digits."""
        residuals, columns = value_and_columns(self.f, x)
        rows, eps = ops.concat([columns, residuals[None]]), epsilon(x)
        products = rows @ rows.T
        lower, norms = linalg.cholesky(products[:-1, :-1], throw=False), ops.sqrt(ops.diagonal(products))
        quick = lower.T, linalg.solve_triangular(lower, products[-1, :-1], throw=False), norms
        is_in_range = ops.all((norms > math.sqrt(np.finfo(x.dtype).tiny / eps)) & (norms < math.inf))
        is_accurate = is_in_range & ops.all(ops.diagonal(lower) > eps**0.25 * norms[:-1])
        triangle, projected, norms = cond(
            is_accurate, lambda: quick, lambda: (*_by_qr(seldom(rows, _SAFEGUARDS)), linalg.norm(rows, axis=1))
        )
        is_regular = ops.all(abs(ops.diagonal(triangle)) > 4 * eps * norms[:-1])
        slope = ops.sum(triangle * (projected / norms[-1])[:, None], 0)
        undamped = ops.where(is_regular, _minimizer(triangle, projected), math.nan)
        return _Model(x, norms[-1], slope, norms[:-1], undamped, (triangle, projected))

    def step(self, model: _Model, weights: Array) -> Array:
        """It minimises the squares of the model's residuals and of `weights * step`."""
        triangle, projected = model.factors
        upper, lower = (
            ops.concat([triangle, projected[:, None]], 1),
            ops.pad(identity(weights) * weights, ((0, 0), (0, 1))),
        )
        return _minimizer(*_by_qr(ops.concat([upper, lower]).T))


class _MatrixFree(NamedTuple):
    f: Function

    def gradient(self, x: Array) -> Array:
        residuals, pull = vjp(self.f, x)
        return pull(residuals)[0]  # type: ignore[no-any-return]

    def model(self, x: Array) -> _Model:
        residuals, pull = vjp(self.f, x)
        size = linalg.norm(residuals)
        (slope,) = pull(residuals / size)
        image = jvp(self.f, (x,), (slope / linalg.norm(slope),))[1]
        model = _Model(x, size, slope, ops.broadcast_to(ops.fmax(linalg.norm(image), 0), x.shape), x)
        return model._replace(undamped=self.step(model, ops.zeros_like(x)))

    def step(self, model: _Model, weights: Array) -> Array:
        pull, size, unit = vjp(self.f, model.x)[1], linalg.norm(model.slope), model.norms[0]

        def normal(v: Array) -> Array:
            return pull(jvp(self.f, (model.x,), (v,))[1] / unit)[0] / unit + ops.square(weights / unit) * v  # type: ignore[no-any-return]

        found = cg_cycle(Operator(normal), model.slope / size, scalar(1e-4, size), scalar(_CG_STEPS, size), 0)[0]
        return -found * (size / unit) * (model.size / unit)


def _gain(model: _Model, step: Array) -> Array:
    """The share of the cost that an undamped step would remove."""
    return -dot(model.slope, step) / model.size


def _damped(
    method: _Dense | _MatrixFree, model: _Model, scale: Array, radius: Array, is_wanted: Array
) -> tuple[Array, Array, Array]:
    """A step of about the radius, or shorter if undamped, with its scaled length and its damping."""

    def measured(step: Array) -> Array:
        return length(scale * step / radius)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, reach, damping, low, high, tries, _ = state
        # Newton's method on 1 / reach, with a Rayleigh quotient for its slope.
        damping = damping + (reach - 1) * _gain(model, step) * ops.square(model.size / radius / reach)
        damping = ops.where((low < damping) & (damping < high), damping, ops.maximum(high / 1000, ops.sqrt(low * high)))
        step = method.step(model, ops.sqrt(damping) * scale)
        reach = measured(step)
        is_free = damping * ops.square(reach * radius / model.size) < _gain(model, step) / 1000
        is_found = (reach <= 1.1) & ((reach >= 0.8) | is_free)
        low, high = ops.where(reach <= 1, low, damping), ops.where(reach <= 1, damping, high)
        return step, reach, damping, low, high, tries + 1, ~is_found & (tries < _MOST_DAMPINGS)

    reach, zero = measured(model.undamped), scalar(0.0, radius)
    high = length(model.slope / scale) * (model.size / radius)
    start = model.undamped, reach, zero, zero, high, scalar(0, radius), is_wanted & ~(reach <= 1.1)
    step, reach, damping, *_ = while_loop(lambda state: state[-1], attempt, start)
    return step, reach * radius, damping


class _Trial(NamedTuple):
    x: Array
    reach: Array  # the scaled length of the step to it
    predicted: Array  # the share of the cost that it should remove
    is_damped: Array
    is_corrected: Array


class _Progress(NamedTuple):
    model: _Model  # at the best point
    norms: Array  # the largest so far
    leverage: Array  # likewise, relative to the extent. Its inverse is a natural size for each unknown
    radius: Array
    trial: _Trial
    steps: Array
    status: Array

    def has_run_away(self) -> Array:
        """Along a valley that falls for ever, until rounding hid the fall. The next step would still be long."""
        model = self.model
        is_settled = ops.sum(model.norms * abs(model.undamped)) < model.extent() / 100
        return ~is_settled & (model.noise() < 1) & ops.any(self.leverage * abs(model.x) > _MOST_GROWTH)


def _descend(method: _Dense | _MatrixFree, x0: Array, typical: Array, options: Options) -> _Progress:
    """To a stationary point. The start is the first trial point, so that the function is compiled once."""
    zeros, one, floor = ops.zeros_like(x0), scalar(1.0, x0), epsilon(x0) ** 2 * typical

    def iterate(now: _Progress) -> _Progress:
        old, trial, new, is_first = now.model, now.trial, method.model(now.trial.x), now.steps < 0
        is_valid = ops.isfinite(new.size + ops.sum(new.norms))
        removed, noise = ops.where(is_valid, 1 - ops.square(new.size / old.size), -math.inf), old.noise()
        ratio, is_unseen = removed / trial.predicted, ~(trial.predicted > noise)
        # Near the solution the cost is too flat to judge a step, but the next step's gain still can.
        is_last = is_unseen & ~trial.is_damped & (removed > -noise)
        is_closer = _gain(new, new.undamped) < trial.predicted
        # A long step leaves a curved valley, to which a short one from its end returns.
        corrects = is_valid & (ratio < 0.25) & ~(is_first | is_last | trial.is_corrected)
        is_accepted = is_first | ~corrects & ops.where(is_last, (removed > noise) | is_closer, ratio > 1e-4)
        model = chosen(is_accepted, new, old)

        norms = ops.maximum(now.norms, model.norms)
        # An unknown that has little effect as yet must not leap far beyond its own size.
        scale = ops.maximum(norms, 0.3 * model.size / ops.maximum(abs(model.x), ops.maximum(abs(x0), 1)))
        radius = ops.where(is_last | (ratio > 0.75), ops.maximum(now.radius, 2 * trial.reach), now.radius)
        radius = ops.where(is_accepted & (is_last | (ratio > 0.25)), radius, trial.reach / 3)
        first_radius = ops.maximum(ops.sum(norms * abs(x0)) / 2, model.size / 100)
        radius = ops.where(is_first, first_radius, ops.where(corrects, now.radius, radius))

        is_small = ops.all(abs(model.undamped) <= tolerance(model.x, floor, options))
        is_spent = _gain(model, model.undamped) <= options.rtol + model.noise()
        is_close = is_small & is_spent | ops.all(abs(model.undamped) <= tolerance(zeros, floor, options))
        status = first_status(
            (is_first & ~is_valid, NOT_FINITE),
            (model.size == 0, SOLVED),
            (is_close, SOLVED if isinstance(method, _Dense) else STALLED),
            (~is_accepted & (is_last | ~(trial.predicted > noise / 100)), STALLED),
            (now.steps + 1 >= options.max_steps, OUT_OF_STEPS),
        )
        origin, bound = chosen(corrects & (status == RUNNING), (new, trial.reach / 10), (model, radius))
        step, reach, damping = _damped(method, origin, scale, bound, status == RUNNING)
        predicted = _gain(model, step) + damping * ops.square(reach / model.size)
        x = origin.x + ops.where((status == RUNNING) | is_close, step, 0)
        trial = _Trial(x, *chosen(corrects, trial[1:4], (reach, predicted, damping > 0)), corrects)
        leverage = ops.fmax(now.leverage, model.norms / model.extent())
        return _Progress(model, norms, leverage, radius, trial, now.steps + 1, status)

    blank = _Model(x0, one, zeros, zeros, zeros, (identity(x0), zeros) if isinstance(method, _Dense) else None)
    first = _Trial(x0, one, one, scalar(False, x0), scalar(False, x0))
    return repeated(iterate, _Progress(blank, zeros, zeros, one, first, scalar(-1, x0), scalar(RUNNING, x0)))


class _Round(NamedTuple):
    start: Array
    best: Outcome
    size: Array  # of its residuals
    status: Array


def levenberg_marquardt(f: Function, x0: Array, options: Options) -> Outcome:
    """A symmetric start, such as zeros, can lead to a saddle, and rounding can end the descent of a narrow valley.

    So if an unknown has never moved, or the undamped step is still long, a second descent starts from nearby.
    """
    method = (_Dense if has_dense_jacobian(eval_shape(f, x0).size, len(x0)) else _MatrixFree)(f)
    typical = typical_size(x0)

    def play(now: _Round) -> _Round:
        end, is_first = _descend(method, now.start, typical, options), now.best.status == RUNNING
        model, gradient = end.model, end.model.slope * end.model.size

        def verdict() -> tuple[Array, Array]:
            x = seldom(model.x, _SAFEGUARDS)
            is_stationary, changes, downhill = probe_gradient(method.gradient, x, gradient, typical, options)
            is_flat = ops.all(changes == 0) | ops.any((changes == 0) & (model.norms == 0) & (end.norms > 0))
            status = ops.where(is_flat, FLAT, ops.where(is_stationary, SOLVED, STALLED))
            return ops.where(end.has_run_away(), UNBOUNDED, status), downhill

        status, downhill = cond(end.status == STALLED, verdict, lambda: (end.status, ops.zeros_like(x0)))
        reach = probe_distance(model.x, typical, options)
        is_determined = ops.all(abs(model.undamped) < reach)
        margin = ops.where(is_determined & (status == SOLVED), 0, ops.fmin(model.noise(), 0.5))
        is_lower = 1 - ops.square(model.size / now.size) > margin
        x, status = chosen(is_first | is_lower, (end.trial.x, status), (now.best.x, now.best.status))
        is_suspect = (status == SOLVED) & (model.size > 0) & (ops.any(model.x == x0) | ~is_determined)
        nudge = ops.where(ops.any(downhill != 0), downhill, reach * scattered(x, end.steps))
        best = Outcome(x, now.best.steps + end.steps, status)
        return _Round(x + nudge, best, model.size, ops.where(is_first & is_suspect, RUNNING, SOLVED))

    running = scalar(RUNNING, x0)
    return repeated(play, _Round(x0, Outcome(x0, scalar(0, x0), running), scalar(math.inf, x0), running)).best

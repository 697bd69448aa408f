"""Learning rates as functions of the step. Equal schedules compare equal, so they share a compiled trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nuvec._core.base.checks import as_list
from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_ints
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec.nn.checks import positive_size
from nuvec.optim.optimizer import Schedule, checked_number
from nuvec.optim.updater import PURE_CLASSES


class _Blend(NamedTuple):
    start: float
    end: float
    steps: int
    is_cosine: bool

    def __call__(self, step: ArrayLike) -> Array:
        done = ops.minimum(ops.asarray(step, float64), self.steps) / self.steps
        left = 0.5 * (1 + ops.cos(math.pi * done)) if self.is_cosine else 1 - done
        return left * self.start + (1 - left) * self.end


class _Decay(NamedTuple):
    start: float
    factor: float
    period: int

    def __call__(self, step: ArrayLike) -> Array:
        return self.start * self.factor ** ops.floor(ops.asarray(step, float64) / self.period)


class _Joined(NamedTuple):
    schedules: tuple[Schedule, ...]
    boundaries: tuple[int, ...]

    def __call__(self, step: ArrayLike) -> Array:
        count = ops.asarray(step)
        rate = ops.asarray(self.schedules[0](count), float64, device=count.device)
        for schedule, boundary in zip(self.schedules[1:], self.boundaries, strict=True):
            rate = ops.where(count < boundary, rate, schedule(count - boundary))
        return rate


class _Scaled(NamedTuple):
    schedule: Schedule
    factor: float

    def __call__(self, step: ArrayLike) -> Array:
        count = ops.asarray(step)
        return self.factor * ops.asarray(self.schedule(count), float64, device=count.device)


PURE_CLASSES.update((_Blend, _Decay, _Joined, _Scaled))


def scaled(schedule: Schedule, factor: float) -> Schedule:
    return schedule if factor == 1 else _Scaled(schedule, factor)  # type: ignore[return-value]


def _blend(name: str, start: float, end: float, steps: int, *, is_cosine: bool) -> Schedule:
    with errors_of(name):
        count = positive_size(steps, "the number of steps")
        return _Blend(checked_number(start, "init"), checked_number(end, "end"), count, is_cosine)  # type: ignore[return-value]


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """From `init` to `end` along half a cosine wave, and `end` after `decay_steps`.

    >>> optim.cosine_decay(1.0, 100)([0, 50, 200])
    array([1. , 0.5, 0. ], dtype=float64)
    """
    return _blend("cosine_decay", init, end, decay_steps, is_cosine=True)


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """From `init` to `end` along a line, and `end` after `steps`.

    >>> optim.linear_schedule(0.0, 1.0, 100)([0, 25, 200])
    array([0.  , 0.25, 1.  ], dtype=float64)
    """
    return _blend("linear_schedule", init, end, steps, is_cosine=False)


def _decay(name: str, init: float, decay_rate: float, step_size: int) -> Schedule:
    with errors_of(name):
        start, factor = checked_number(init, "init"), checked_number(decay_rate, "decay_rate")
        return _Decay(start, factor, positive_size(step_size, "step_size"))  # type: ignore[return-value]


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """`init * decay_rate ** step`.

    >>> optim.exponential_decay(1.0, 0.5)([0, 1, 2])
    array([1.  , 0.5 , 0.25], dtype=float64)
    """
    return _decay("exponential_decay", init, decay_rate, 1)


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """`init`, multiplied by `decay_rate` after every `step_size` steps.

    >>> optim.step_decay(1.0, 0.5, 10)([9, 10, 25])
    array([1.  , 0.5 , 0.25], dtype=float64)
    """
    return _decay("step_decay", init, decay_rate, step_size)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. The next takes over at each of `boundaries`, and counts its steps from there.

    >>> warm_up, decay = optim.linear_schedule(0.0, 1.0, 10), optim.cosine_decay(1.0, 100)
    >>> optim.join_schedules([warm_up, decay], [10])([5, 10, 60])
    array([0.5, 1. , 0.5], dtype=float64)
    """
    with errors_of("join_schedules"):
        parts, starts = tuple(as_list(schedules, "schedules")), as_ints(boundaries, "each boundary")
        if not all(map(callable, parts)):
            raise InvalidTypeError("", "each schedule must be a function; for a constant rate use `lambda step: rate`")
        if len(parts) != len(starts) + 1 or list(starts) != sorted(starts):
            wanted = "one boundary fewer than schedules, in rising order"
            raise InvalidValueError("", f"needs {wanted}, not {list(starts)} for {len(parts)} schedules")
    return _Joined(parts, starts)  # type: ignore[return-value]

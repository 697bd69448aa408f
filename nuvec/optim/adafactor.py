"""Adafactor, whose state for a matrix is one row and one column."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.ops.squares import nan_if_infinite
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import finite_number
from nuvec.optim.leaves import Slots
from nuvec.optim.optimizer import Optimizer, Rate, State, averaged, checked_number, euclidean_norm


def _root_mean_square(x: Array) -> Array:
    return nan_if_infinite(euclidean_norm(x)) / math.sqrt(x.size or 1)


@define
class Adafactor(Optimizer):
    """Divides the gradient by the root of its running mean square, which is factored over the last two axes.

    With `relative_step` the rate is `min(learning_rate, 1 / sqrt(step))`, where `warmup_init` puts `1e-6 * step` for
    `learning_rate`. With `scale_parameter` it is multiplied by the parameter's root mean square, at least `eps[1]`.
    `eps[0]`, by default the machine epsilon, is a floor for the divisor. `beta_1` adds momentum.

    >>> opt = optim.Adafactor()
    >>> opt.init({"w": nv.ones((100, 30))})
    >>> opt.exp_avg_sq_row["w"].shape, opt.exp_avg_sq_col["w"].shape
    ((100,), (30,))
    """

    eps: tuple[float | None, float] = field(skip=True)
    clip_threshold: float = field(skip=True)
    decay_rate: float = field(skip=True)
    beta_1: float | None = field(skip=True)
    scale_parameter: bool = field(skip=True)
    relative_step: bool = field(skip=True)
    warmup_init: bool = field(skip=True)
    exp_avg_sq_row: Slots = field(factory=dict, repr=False)
    exp_avg_sq_col: Slots = field(factory=dict, repr=False)
    exp_avg_sq: Slots = field(factory=dict, repr=False)
    exp_avg: Slots = field(factory=dict, repr=False)
    _decouples_decay, _is_elementwise = True, False

    def __init__(
        self,
        learning_rate: Rate | None = None,
        eps: Sequence[float | None] = (None, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta_1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        super().__init__(1e-2 if learning_rate is None else learning_rate, weight_decay)
        with errors_of("Adafactor"):
            if not isinstance(eps, tuple | list) or len(eps) != 2:
                raise InvalidValueError("", f"eps must be a pair of numbers, not {eps!r}")
            self.eps = None if eps[0] is None else checked_number(eps[0], "eps[0]"), checked_number(eps[1], "eps[1]")
            self.clip_threshold = checked_number(clip_threshold, "clip_threshold")
            self.decay_rate = finite_number(decay_rate, "decay_rate")
            if decay_rate > 0 or not clip_threshold:
                raise InvalidValueError("", "decay_rate must be at most 0, and clip_threshold above 0")
            self.beta_1 = None if beta_1 is None else checked_number(beta_1, "beta_1", below=1)
        self.scale_parameter, self.relative_step = bool(scale_parameter), bool(relative_step)
        self.warmup_init = bool(warmup_init)

    def init_single(self, parameter: Array, state: State) -> None:
        shape = parameter.shape
        factors = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}
        shapes = factors if len(shape) >= 2 else {"exp_avg_sq": shape}
        shapes |= {} if self.beta_1 is None else {"exp_avg": shape}
        state.update({name: ops.zeros(size, parameter.dtype, device=parameter.device) for name, size in shapes.items()})

    def _numbers(self, count: Array) -> State:
        rate = self.learning_rate
        if self.relative_step:
            rate = ops.minimum(1e-6 * count if self.warmup_init else rate, ops.rsqrt(count))
        return {"learning_rate": rate, "decay": 1 - count**self.decay_rate}

    def _mean_square(self, gradient: Array, state: State) -> Array:
        limits, squares = np.finfo(gradient.dtype), ops.square(gradient)
        floor, tiny = float(limits.eps) if self.eps[0] is None else self.eps[0], float(limits.tiny)
        if gradient.ndim < 2:
            estimate = averaged(state, "exp_avg_sq", squares, state["decay"])
        else:
            rows = averaged(state, "exp_avg_sq_row", ops.mean(squares, -1), state["decay"])
            columns = averaged(state, "exp_avg_sq_col", ops.mean(squares, -2), state["decay"])
            shares = rows / ops.maximum(nan_if_infinite(ops.mean(rows, -1, keepdims=True)), max(floor, tiny))
            estimate = shares[..., None] * columns[..., None, :]
        return ops.maximum(nan_if_infinite(estimate), max(floor * floor, tiny))

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        direction, rate = gradient * ops.rsqrt(self._mean_square(gradient, state)), state["learning_rate"]
        if self.scale_parameter:
            rate = rate * ops.maximum(_root_mean_square(state.get("undecayed", parameter)), self.eps[1])
        change = direction * (rate / ops.maximum(_root_mean_square(direction) / self.clip_threshold, 1))
        return parameter - (change if self.beta_1 is None else averaged(state, "exp_avg", change, self.beta_1))

"""Adam and its kin, which keep a running mean of the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.fields import define, field
from nuvec.optim.leaves import Slots
from nuvec.optim.optimizer import Optimizer, Rate, State, averaged, checked_number, flushed, mean_square, with_eps


def _checked_betas(betas: Any) -> tuple[float, ...]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InvalidValueError("", f"betas must be a pair of numbers, not {betas!r}")
    return tuple(checked_number(beta, "each beta", below=1) for beta in betas)


@define
class Adam(Optimizer):
    """Steps along `m / (sqrt(v) + eps)`: running means of the gradient and its square, corrected for their bias.

    >>> optim.Adam(0.1).apply_gradients(nv.array([8.0]), nv.array([1.0])).round(3)
    array([0.9], dtype=float32)
    """

    betas: tuple[float, ...] = field(skip=True)
    eps: float = field(skip=True)
    bias_correction: bool = field(skip=True)
    m: Slots = field(factory=dict, repr=False)
    v: Slots = field(factory=dict, repr=False)
    _zero_slots = ("m", "v")

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = True,
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of(type(self).__name__):
            self.betas, self.eps = _checked_betas(betas), checked_number(eps, "eps")
        self.bias_correction = bool(bias_correction)

    def _counts_steps(self) -> bool:
        return self.bias_correction

    def _numbers(self, count: Array) -> State:
        if not self.bias_correction:
            return {}
        first, second = (1 - beta**count for beta in self.betas)
        return {"learning_rate": self.learning_rate / first, "root_scale": ops.rsqrt(second)}

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        m = averaged(state, "m", gradient, self.betas[0])
        root = ops.sqrt(mean_square(state, "v", gradient, self.betas[1]))
        if self.bias_correction:
            root = root * state["root_scale"]
        return parameter - state["learning_rate"] * m / with_eps(root, self.eps, gradient)


@define
class AdamW(Adam):
    """Adam, after shrinking each parameter by `learning_rate * weight_decay` of itself.

    >>> optim.AdamW(0.1, weight_decay=0.5).apply_gradients(nv.array([8.0]), nv.array([1.0])).round(3)
    array([0.85], dtype=float32)
    """

    _decouples_decay = True

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction, weight_decay=weight_decay)


@define(init=False)
class Adamax(Adam):
    """Adam with a decaying maximum of the gradient's size in place of the root of its mean square.

    >>> optim.Adamax(0.1).apply_gradients(nv.array([8.0]), nv.array([1.0])).round(3)
    array([0.9], dtype=float32)
    """

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        m = averaged(state, "m", gradient, self.betas[0])
        v = state["v"] = ops.maximum(flushed(self.betas[1] * state["v"]), ops.abs(gradient) + self.eps)
        return parameter - state["learning_rate"] * m / v


@define
class Lion(Optimizer):
    """Steps along the sign of a blend of the gradient and its running mean. Weight decay is AdamW's.

    >>> optim.Lion(0.25).apply_gradients(nv.array([8.0]), nv.array([1.0]))
    array([0.75], dtype=float32)
    """

    betas: tuple[float, ...] = field(skip=True)
    m: Slots = field(factory=dict, repr=False)
    _decouples_decay = True
    _zero_slots, _ignores_steps = ("m",), True

    def __init__(self, learning_rate: Rate, betas: Sequence[float] = (0.9, 0.99), weight_decay: float = 0.0) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("Lion"):
            self.betas = _checked_betas(betas)

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        direction = ops.sign(self.betas[0] * state["m"] + (1 - self.betas[0]) * gradient)
        averaged(state, "m", gradient, self.betas[1])
        return parameter - state["learning_rate"] * direction

"""Optimizers that divide the gradient by the root of its past squares."""

from __future__ import annotations

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.ops.squares import nan_if_infinite
from nuvec._frontend.trees.fields import define, field
from nuvec.optim.leaves import Slots
from nuvec.optim.optimizer import Optimizer, Rate, State, checked_number, mean_square, with_eps


@define
class Adagrad(Optimizer):
    """Steps along `grad / (sqrt(v) + eps)`, where `v` is the sum of the squared gradients.

    >>> optim.Adagrad(0.25).apply_gradients(nv.array([8.0]), nv.array([1.0]))
    array([0.75], dtype=float32)
    """

    eps: float = field(skip=True)
    v: Slots = field(factory=dict, repr=False)
    _zero_slots, _ignores_steps = ("v",), True

    def __init__(self, learning_rate: Rate, eps: float = 1e-10, *, weight_decay: float = 0.0) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("Adagrad"):
            self.eps = checked_number(eps, "eps")

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        state["v"] = nan_if_infinite(state["v"] + ops.square(gradient))
        return parameter - state["learning_rate"] * gradient / with_eps(ops.sqrt(state["v"]), self.eps, gradient)


@define
class RMSprop(Optimizer):
    """Steps along `grad / (sqrt(v) + eps)`, where `v` is a running mean of the squared gradient.

    >>> optim.RMSprop(0.25, alpha=0.75).apply_gradients(nv.array([8.0]), nv.array([1.0]))
    array([0.5], dtype=float32)
    """

    alpha: float = field(skip=True)
    eps: float = field(skip=True)
    v: Slots = field(factory=dict, repr=False)
    _zero_slots, _ignores_steps = ("v",), True

    def __init__(
        self, learning_rate: Rate, alpha: float = 0.99, eps: float = 1e-8, *, weight_decay: float = 0.0
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("RMSprop"):
            self.alpha, self.eps = checked_number(alpha, "alpha", below=1), checked_number(eps, "eps")

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        root = ops.sqrt(mean_square(state, "v", gradient, self.alpha))
        return parameter - state["learning_rate"] * gradient / with_eps(root, self.eps, gradient)


@define
class Adadelta(Optimizer):
    """Steps along `grad * sqrt((u + eps) / (v + eps))`: running means of the squared step and the squared gradient.

    >>> optim.Adadelta(1.0).apply_gradients(nv.array([8.0]), nv.array([1.0])).round(3)
    array([0.997], dtype=float32)
    """

    rho: float = field(skip=True)
    eps: float = field(skip=True)
    v: Slots = field(factory=dict, repr=False)
    u: Slots = field(factory=dict, repr=False)
    _zero_slots, _ignores_steps = ("v", "u"), True

    def __init__(self, learning_rate: Rate, rho: float = 0.9, eps: float = 1e-6, *, weight_decay: float = 0.0) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("Adadelta"):
            self.rho, self.eps = checked_number(rho, "rho", below=1), checked_number(eps, "eps")

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        v = mean_square(state, "v", gradient, self.rho)
        change = gradient * ops.sqrt((state["u"] + self.eps) / (v + self.eps))
        mean_square(state, "u", change, self.rho)
        return parameter - state["learning_rate"] * change


AdaDelta = Adadelta

"""Stochastic gradient descent."""

from __future__ import annotations

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.fields import define, field
from nuvec.optim.leaves import Slots
from nuvec.optim.optimizer import Optimizer, Rate, State, checked_number, flushed


@define
class SGD(Optimizer):
    """`v = momentum * v + grad`, then `param -= learning_rate * v`. Without momentum it keeps no `v`.

    >>> w, opt = nv.array([1.0]), optim.SGD(0.25, momentum=0.5)
    >>> for _ in range(2):
    ...     opt.update(w, nv.array([1.0]))
    >>> w
    array([0.375], dtype=float32)
    """

    momentum: float = field(skip=True)
    dampening: float = field(skip=True)
    nesterov: bool = field(skip=True)
    v: Slots = field(factory=dict, repr=False)

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("SGD"):
            self.momentum = checked_number(momentum, "momentum")
            self.dampening = checked_number(dampening, "dampening")
            if nesterov and (dampening or not momentum):
                raise InvalidValueError("", "nesterov needs a momentum above 0 and no dampening")
        self.nesterov = bool(nesterov)

    def init_single(self, parameter: Array, state: State) -> None:
        if self.momentum:
            state["v"] = ops.zeros_like(parameter)

    def _counts_steps(self) -> bool:
        return bool(self.momentum and self.dampening)

    def _numbers(self, count: Array) -> State:
        # The first step starts the velocity at the whole gradient.
        return {"share": 1 - self.dampening * ops.minimum(count - 1, 1)} if self.dampening else {}

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        if self.momentum:
            added = state["share"] * gradient if self.dampening else gradient
            v = state["v"] = flushed(self.momentum * state["v"] + added)
            gradient = gradient + self.momentum * v if self.nesterov else v
        return parameter - state["learning_rate"] * gradient

"""Muon: momentum, made nearly orthogonal."""

from __future__ import annotations

import math

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.ops.squares import nan_if_infinite
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import positive_size
from nuvec.optim.leaves import Slots
from nuvec.optim.optimizer import Optimizer, Rate, State, averaged, checked_number, euclidean_norm

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315  # the odd polynomial that each step applies to the singular values


def _orthogonalized(matrix: Array, steps: int) -> Array:
    """Newton-Schulz steps, which bring the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix
        return _orthogonalized(matrix.T, steps).T
    x = matrix / ops.maximum(nan_if_infinite(euclidean_norm(matrix)), 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = _LINEAR * x + (_CUBIC * gram + _QUINTIC * (gram @ gram)) @ x
    return x


@define
class Muon(Optimizer):
    """Steps along the nearly orthogonal matrix nearest to the running mean of the gradient. Weight decay is AdamW's.

    Axes after the first count as one. Vectors and scalars step along the running mean itself.

    >>> model = nn.Linear(2, 3)
    >>> opt = optim.MultiOptimizer([optim.Muon(0.02), optim.AdamW(1e-3)], [lambda path, p: p.ndim >= 2])
    >>> opt.init(model)
    >>> list(opt.optimizers[0].v)
    ['weight']
    """

    momentum: float = field(skip=True)
    nesterov: bool = field(skip=True)
    ns_steps: int = field(skip=True)
    v: Slots = field(factory=dict, repr=False)
    _decouples_decay, _is_elementwise = True, False
    _zero_slots, _ignores_steps = ("v",), True

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        with errors_of("Muon"):
            self.momentum = checked_number(momentum, "momentum", below=1)
            self.nesterov, self.ns_steps = bool(nesterov), positive_size(ns_steps, "ns_steps")

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        v, rate, shape = averaged(state, "v", gradient, self.momentum), state["learning_rate"], parameter.shape
        direction = self.momentum * v + (1 - self.momentum) * gradient if self.nesterov else v
        if len(shape) >= 2 and parameter.size:
            direction = _orthogonalized(direction.reshape(shape[0], -1), self.ns_steps).reshape(shape)
            rate = rate * math.sqrt(max(1, shape[-2] / shape[-1]))
        return parameter - rate * direction

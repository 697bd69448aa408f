"""What all optimizers share: the step count, the learning rate, and lining up parameters, gradients and slots."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec import ops
from nuvec.arrays.array import Array, ArrayLike, Param, wrap
from nuvec.arrays.failures import errors_of
from nuvec.arrays.operands import as_node, broadcast_into
from nuvec.base.dtypes import float64, int64, is_float
from nuvec.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec.structure.fields import define, field
from nuvec.structure.flat import Flat
from nuvec.structure.matching import matching_nodes
from nuvec.structure.nodes import shown

Schedule: TypeAlias = Callable[[Array], ArrayLike]
Slots: TypeAlias = dict[str, Array]  # an array for each trained leaf, by the leaf's path


class Trained(NamedTuple):
    path: str
    param: Array
    grad: Array


def checked_number(value: Any, what: str, below: float = float("inf")) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError("", f"{what} must be a number, not a {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == float("inf") else f"below {below}"
        raise InvalidValueError("", f"{what} must be at least 0 and {limit}, not {value}")
    return float(value)


def scalar_for(param: Array, scalar: Array) -> Array:
    return ops.asarray(scalar, param.dtype, device=param.device)


def flushed(average: Array) -> Array:
    """Without subnormals. A decaying average would stick at the smallest, and x86 computes on those very slowly."""
    return ops.where(ops.abs(average) < float(np.finfo(average.dtype).tiny), 0, average)


def _new_rate(optimizer: Optimizer, attribute: Any, rate: Any) -> Array:
    """The rate as an array of the type that it had, so that a compiled step need not trace again."""
    schedule = rate if callable(rate) else None
    with errors_of("learning_rate"):
        if isinstance(rate, numbers.Real):
            checked_number(rate, "learning_rate")
        # float64 holds a Python float exactly, so each leaf sees it rounded once, to its own dtype.
        old, step = getattr(optimizer, "learning_rate", None), optimizer.step
        value = as_node(schedule(step) if schedule else rate, float64 if old is None else old.dtype, step.device)
        converted = wrap(broadcast_into(value, step.shape)).to_device(step.device)
    optimizer._schedule = schedule
    return converted


@define(init=False)
class Optimizer:
    """The base of the optimizers, which are trees. `step` counts the updates so far.

    `learning_rate` is an array. Assign it a number, an array, or a schedule: a function of the step.
    """

    step: Array
    learning_rate: Array = field(on_setattr=_new_rate)
    _schedule: Schedule | None = field(skip=True, repr=False)

    def _start(self, learning_rate: ArrayLike | Schedule) -> None:
        self.step = ops.zeros((), int64)
        self.learning_rate = learning_rate  # type: ignore[assignment]

    def _slots(self) -> Sequence[Slots]:
        raise NotImplementedError

    def _apply(self, leaves: Sequence[Trained]) -> None:
        """Change the parameters and slots through their handles. `step` counts this update already."""
        raise NotImplementedError

    def init(self, model: Any) -> None:
        """Make the state for the model's trainable leaves, which `update` otherwise does. Existing state stays."""
        flat = Flat(model, f"{type(self).__name__}.init")
        self._prepare({flat.paths[i]: flat.leaves[i] for i in _trainable(flat)}, flat.op_name)

    def update(self, model: Any, grads: Any) -> None:
        """Take one step, in place. `grads` has the model's structure; a leaf whose gradient is None is left alone.

        Frozen `Param`s, non-float leaves and plain arrays inside modules are not trained.
        """
        flat = Flat(model, f"{type(self).__name__}.update")
        if grads is None:
            raise TreeError(flat.op_name, "the gradient is None; pass what nv.grad gives for the model")
        if self.step.ndim:
            raise InvalidValueError(flat.op_name, "this optimizer is stacked; call update under nv.vmap")
        types = [node.type for node in flat.nodes()]
        found = matching_nodes(flat.structure, types, grads, flat.op_name, "the gradient")
        leaves = [
            Trained(flat.paths[i], flat.leaves[i], wrap(node))
            for i in _trainable(flat)
            if (node := found[i]) is not None
        ]
        for path, param, grad in leaves:
            if grad.device != param.device:
                problem = f"{shown(path)} is on {param.device}, but its gradient is on {grad.device}"
                raise TreeError(flat.op_name, problem)
        rate = None if self._schedule is None else self._schedule(self.step.copy())
        self._prepare({path: param for path, param, _ in leaves}, flat.op_name)
        if rate is not None:
            self.learning_rate.assign(scalar_for(self.learning_rate, rate))
        self.step.assign(self.step + 1)
        self._apply(leaves)

    def _prepare(self, params: dict[str, Array], op_name: str) -> None:
        for path, param in params.items():
            param.check()
            for slots in self._slots():
                if path in slots and slots[path]._type != param._type:
                    problem = f"{shown(path)} is {param._type}, but the optimizer's state for it is {slots[path]._type}"
                    raise TreeError(op_name, f"{problem}; use a new optimizer for another model")
        for slots in self._slots():
            slots.update({path: ops.zeros_like(param) for path, param in params.items() if path not in slots})
        device = next((param.device for param in params.values()), self.step.device)
        if device != self.step.device:
            self.step = self.step.to_device(device)
            object.__setattr__(self, "learning_rate", self.learning_rate.to_device(device))


def _trainable(flat: Flat) -> list[int]:
    if not flat.leaves:
        raise TreeError(flat.op_name, "the model holds no arrays; make its parameters with nv.Param or nv.array")
    chosen = []
    for number, (leaf, in_module) in enumerate(zip(flat.leaves, flat.in_module, strict=True)):
        if is_float(leaf.dtype) and (not leaf.frozen if isinstance(leaf, Param) else not in_module):
            if not isinstance(leaf, Array):
                problem = f"{shown(flat.paths[number])} is NumPy data, which cannot be updated in place"
                raise TreeError(flat.op_name, f"{problem}; use nv.array")
            chosen.append(number)
    if len({flat.paths[number] for number in chosen}) < len(chosen):
        twice = next(path for path in flat.paths if flat.paths.count(path) > 1)
        raise TreeError(flat.op_name, f"two leaves have the path {shown(twice)}; rename a key")
    return chosen

"""The base of the update rules: the step count, the learning rate, weight decay, slots and half precision."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import DType, float64, int64, is_complex, is_half
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.habits import UncalledSlot
from nuvec._core.base.lazy import imported
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.scalars import marking
from nuvec._frontend.ops.squares import running_mean_square
from nuvec._frontend.trees.fields import define, field
from nuvec._frontend.trees.kinds import ModuleBase
from nuvec.nn.checks import widened
from nuvec.optim.leaves import Slots, Trained, add_missing
from nuvec.optim.precision import add_masters, apply_to_masters
from nuvec.optim.updater import STEP_ADVICE, Updater

Schedule: TypeAlias = Callable[[Array], ArrayLike]
Rate: TypeAlias = ArrayLike | Schedule
State: TypeAlias = dict[str, Array]  # one leaf's slots, and the numbers of this update, by name

_OWN = ("master", "skipped", "missed")  # the dicts that are no slots of the rule
_ALL = "*"  # in `missed`, for an optimizer that took steps before it had any parameter


def checked_number(value: Any, what: str, below: float = float("inf")) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError("", f"{what} must be a number, not a {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == float("inf") else f"below {below}"
        raise InvalidValueError("", f"{what} must be at least 0 and {limit}, not {value}")
    return float(value)


def scalar_for(param: Array, scalar: ArrayLike) -> Array:
    return ops.asarray(scalar, param.dtype, device=param.device)


def as_reals(x: Array) -> Array:
    """A new handle to compute with: half floats as float32, and complex numbers as pairs along a new last axis."""
    if is_complex(x.dtype):
        return ops.stack([wrap(ew.real(x._read())), wrap(ew.imag(x._read()))], axis=-1)
    return widened(x.copy())


def from_reals(x: Array, like: Array) -> Array:
    whole = wrap(ew.make_complex(x[..., 0]._read(), x[..., 1]._read())) if is_complex(like.dtype) else x
    return whole.astype(like.dtype)


def flushed(average: Array) -> Array:
    """Without subnormals. A decaying average would stick at the smallest, and x86 computes on those very slowly."""
    return ops.where(ops.abs(average) < float(np.finfo(average.dtype).tiny), 0, average)


def averaged(state: State, name: str, value: Array, decay: float | Array) -> Array:
    """Move a slot, which is a running mean, towards `value`."""
    state[name] = flushed(decay * state[name] + (1 - decay) * value)
    return state[name]


def mean_square(state: State, name: str, x: Array, decay: float) -> Array:
    """Move a slot, which is a running mean of squares, towards those of `x`."""
    state[name] = running_mean_square(state[name], x, decay)
    return state[name]


def with_eps(root: Array, eps: float, gradient: Array) -> Array:
    """`root + eps`, or NaN if the squares under the root underflowed and `eps` is too small to stand in for them."""
    if eps > 100 * float(np.finfo(root.dtype).tiny) ** 0.5:
        return root + eps
    return ops.where((root == 0) & (ops.abs(gradient) > eps), math.nan, root + eps)


def euclidean_norm(x: Array) -> Array:
    return imported("nuvec.linalg").vector_norm(x)  # type: ignore[no-any-return]


@marking
def checked_rate(rate: ArrayLike, dtype: DType, step: Array) -> Array:
    with errors_of("learning_rate"):
        if isinstance(rate, numbers.Real):
            checked_number(rate, "learning_rate")
        return wrap(broadcast_into(as_node(rate, dtype, step.device), step.shape)).to_device(step.device)


def _new_rate(optimizer: Optimizer, attribute: Any, rate: Any) -> Array:
    """The rate as an array of the type that it had, so that a compiled step need not trace again."""
    schedule = rate if callable(rate) else None
    old, step = getattr(optimizer, "learning_rate", None), optimizer.step
    with errors_of("learning_rate"):
        # float64 holds a Python float exactly, so each leaf sees it rounded once, to its own dtype.
        converted = checked_rate(schedule(step) if schedule else rate, float64 if old is None else old.dtype, step)
    optimizer._schedule = schedule
    return converted


@define
class Optimizer(Updater):
    """The base of the optimizers, which are trees. `step` counts the updates so far.

    `learning_rate` is an array. Assign it a number, an array, or a schedule: a function of the step.

    Subclasses define `init_single` and `apply_single`, and declare each slot as `name: dict = nv.field(factory=dict)`.
    Slots are dicts by the parameter's path, in at least float32. One that decays into the subnormal range, where x86 is
    slow, becomes zero. A sum of squares that overflows makes its parameter NaN. A complex parameter is trained as its
    two parts, except by `Adafactor` and `Muon`, which refuse it.

    >>> @nv.define(init=False)
    ... class SignDescent(optim.Optimizer):
    ...     def apply_single(self, gradient, parameter, state):
    ...         return parameter - state["learning_rate"] * nv.sign(gradient)
    >>> SignDescent(0.25).apply_gradients(nv.array([8.0]), nv.array([1.0]))
    array([0.75], dtype=float32)
    """

    step: Array
    learning_rate: Any = field(on_setattr=_new_rate)  # an Array, to which any `Rate` may be assigned
    _schedule: Schedule | None = field(skip=True, repr=False)
    weight_decay: float = field(skip=True)
    # These stay empty as long as no parameter is a half float and all take part in every update.
    master: Slots = field(factory=dict, init=False, repr=False)  # float32 copies of half-float parameters
    skipped: Slots = field(factory=dict, init=False, repr=False)  # counts updates that overflowed
    missed: Slots = field(factory=dict, init=False, repr=False)  # how many updates each parameter took no part in
    rounds_steps: bool = field(skip=True, default=False, init=False, repr=False)  # see `_upgrade`
    _decouples_decay: ClassVar[bool] = False  # shrink the parameter rather than add to its gradient
    _is_elementwise: ClassVar[bool] = True
    _ignores_steps: ClassVar[bool] = False
    _zero_slots: ClassVar[tuple[str, ...]] = ()  # which start as zeros of the parameter's type

    def __init__(self, learning_rate: Rate, weight_decay: float = 0.0) -> None:
        with errors_of(type(self).__name__):
            if isinstance(learning_rate, Mapping | ModuleBase):
                raise InvalidTypeError("", "takes the learning rate first; the model goes to opt.update(model, grads)")
            self.weight_decay = checked_number(weight_decay, "weight_decay")
        self.step = ops.zeros((), int64)
        self.learning_rate = learning_rate

    def init_single(self, parameter: Array, state: State) -> None:
        """Put the first value of each of the parameter's slots into `state`."""
        state.update({name: ops.zeros_like(parameter) for name in self._zero_slots})

    def apply_single(self, gradient: Array, parameter: Array, state: State) -> Array:
        """The parameter's new value. `state` has its slots, to be replaced by their new values, and "learning_rate".

        Half floats arrive as float32, and complex numbers as pairs. `self.step` counts the optimizer's updates and
        `state["step"]` this parameter's own, as a bias correction needs. Both count this one already.
        """
        raise NotImplementedError

    def _numbers(self, count: Array) -> State:
        """The numbers for a parameter's update number `count`: a float64, in which 1 - 0.999**1 keeps its digits."""
        return {}

    def _counts_steps(self) -> bool:
        """Whether the rule depends on how many updates a parameter has had."""
        return not self._ignores_steps

    def _rule_slots(self) -> dict[str, Slots]:
        """The slots that the update rule has made, by name."""
        found = self._named_slots().items()
        return {name: x for name, x in found if name not in _OWN and isinstance(next(iter(x.values()), None), Array)}

    def _first_slots(self, param: Array) -> list[tuple[Slots, Array]]:
        if is_complex(param.dtype) and not self._is_elementwise:
            raise InvalidTypeError("", "cannot train complex parameters; give those to another optimizer")
        state: State = {}
        self.init_single(param.copy(), state)
        if missing := [name for name in state if not isinstance(getattr(self, name, None), dict)]:
            raise InvalidTypeError("", f"declare the slot as a field, `{missing[0]}: dict = nv.field(factory=dict)`")
        return [(getattr(self, name), first) for name, first in state.items()]

    def _upgrade(self, saved: dict[str, Any]) -> None:
        """A run with half-float slots rounded every step. To stay on its course, it still rounds the large ones."""
        if halves := {key: widened(x) for key, x in saved.items() if isinstance(x, Array) and is_half(x.dtype)}:
            saved.update(halves, rounds_steps=True)
        super()._upgrade(saved)

    def _prepare(self, params: Mapping[str, Array]) -> None:
        wide = add_masters(self.master, params)
        wanted = [(slots, path, x) for path, param in wide.items() for slots, x in self._first_slots(param)]
        device = next((param.device for param in params.values()), self.step.device)
        if device != self.step.device:
            self.step = self.step.to_device(device)
            object.__setattr__(self, "learning_rate", self.learning_rate.to_device(device))
        if self._counts_steps() and (wanted or not params):
            self._prepare_counts(dict.fromkeys(path for _, path, _ in wanted))
        add_missing(wanted)

    def _prepare_counts(self, used: Mapping[str, None]) -> None:
        """Once one parameter joins late or sits an update out, all get a count, so the structure changes only once."""
        known = {path: None for slots in self._rule_slots().values() for path in slots}
        if not known and not used:
            self.missed.setdefault(_ALL, ops.zeros_like(self.step))
        elif self.missed or (known and known != used):
            if not known:
                self.missed.clear()
            self.missed |= {path: ops.zeros_like(self.step) for path in known if path not in self.missed}
            self.missed |= {path: self.step.copy() for path in used if path not in known}

    def _apply(self, leaves: Sequence[Trained]) -> None:
        if self._schedule is not None:
            self.learning_rate.assign(scalar_for(self.learning_rate, self._schedule(self.step.copy())))
        self.step.assign(self.step + 1)
        apply_to_masters(self.master, leaves, self._apply_rule, self.rounds_steps)
        used = {leaf.path: leaf.is_used for leaf in leaves}
        for path, missed in self.missed.items():
            if path not in used:
                missed.assign(missed + 1)
            elif (is_used := used[path]) is not None:
                missed.assign(ops.where(is_used, missed, missed + 1))

    def _apply_rule(self, leaves: Sequence[Trained]) -> None:
        numbers: dict[Any, State] = {}
        rule_slots = self._rule_slots()
        for path, handle, gradient, is_used in leaves:
            param, grad = as_reals(handle), as_reals(gradient)
            is_apart = path in self.missed
            if (key := (param.dtype, param.device, path if is_apart else None)) not in numbers:
                numbers[key] = self._numbers_for(param, self.step - self.missed[path] if is_apart else self.step)
            own = {name: slots[path] for name, slots in rule_slots.items() if path in slots}
            state = {name: as_reals(x) for name, x in (numbers[key] | own).items()}
            if self.weight_decay and self._decouples_decay:
                state["undecayed"], param = param, param * state["kept"]
            elif self.weight_decay:
                grad = grad + self.weight_decay * param
            changes = [(handle, self.apply_single(grad, param, state)), *((x, state[name]) for name, x in own.items())]
            for target, reals in changes:
                value = from_reals(reals, target)
                target.assign(value if is_used is None else ops.where(is_used, value, target))

    def _numbers_for(self, param: Array, count: Array) -> State:
        numbers = {"learning_rate": self.learning_rate, **self._numbers(count.astype(float64))}
        if self.weight_decay and self._decouples_decay:
            numbers["kept"] = 1 - self.learning_rate * self.weight_decay
        return {name: scalar_for(param, number) for name, number in numbers.items()} | {"step": count}


UncalledSlot.replace(Optimizer, "step", STEP_ADVICE)

"""Optimizers around another: gradient accumulation and the loss scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from nuvec import tree
from nuvec._core.base.dtypes import float32, int64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.habits import refuse_call
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import positive_size, widened
from nuvec.optim.clipping import clip_grad_norm
from nuvec.optim.leaves import Slots, Trained, add_missing
from nuvec.optim.optimizer import checked_number
from nuvec.optim.precision import add_masters, apply_to_masters, raising_now
from nuvec.optim.updater import STEP_ADVICE, Updater, checked_optimizer

_Pending: TypeAlias = tuple[Updater, Slots, Slots]  # an optimizer, parameters and their summed gradients

_FIRST_SCALE, _MIN_SCALE, _MAX_SCALE = 2.0**15, 1.0, 2.0**32  # the first is the largest power of two in float16


@define(init=False)
class _Wrapper(Updater):
    optimizer: Updater

    @property
    def step(self) -> Array:
        """That of `optimizer`."""
        refuse_call("step", STEP_ADVICE)
        return self.optimizer.step

    @property
    def learning_rate(self) -> Any:
        """That of `optimizer`. It can be assigned."""
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self.optimizer.learning_rate = rate

    def _wrapped(self) -> Sequence[Updater]:
        return (self.optimizer,)

    def _scale(self) -> float | Array:
        return self.optimizer._scale()


def require_fixed_scale(optimizer: Updater) -> None:
    """For the wrappers that skip a step themselves, so that an inner scale would never learn of it."""
    if isinstance(optimizer._scale(), Array):
        raise InvalidValueError("", 'a dynamic loss scale serves the whole model; put loss_scale="dynamic" outside')


@define
class MasterWeights(_Wrapper):
    """Has `optimizer` train float32 copies of half-float parameters, from gradients divided by a loss scale.

    Differentiate `opt.scale_loss(loss)`, so that float16 gradients do not underflow. A step that overflows is skipped.
    With `loss_scale="dynamic"` that also halves `scale`, which doubles after `growth_interval` good steps in a row. A
    dynamic scale starts at 2**15, and does not fall below 1.

    >>> w, opt = nv.ones(1, nv.float16), optim.MasterWeights(optim.SGD(0.125), loss_scale="dynamic")
    >>> for _ in range(2):
    ...     opt.update(w, nv.grad(lambda w: opt.scale_loss(2 * w[0]))(w))
    >>> w, opt.scale, opt.step
    (array([0.75], dtype=float16), array(16384., dtype=float32), array(1, dtype=int64))
    """

    loss_scale: float | Literal["dynamic"] = field(skip=True)
    master: Slots = field(factory=dict, repr=False)
    skipped: Slots = field(factory=dict, repr=False)
    growth_interval: int = field(skip=True, default=2000)
    scale: Array | None = None  # if it is dynamic
    good_steps: Array | None = field(default=None, repr=False)  # since the scale last changed

    def __init__(
        self, optimizer: Updater, loss_scale: float | Literal["dynamic"] = 1.0, growth_interval: int = 2000
    ) -> None:
        with errors_of("MasterWeights"):
            self.optimizer = checked_optimizer(optimizer)
            self.growth_interval = positive_size(growth_interval, "growth_interval")
            require_fixed_scale(optimizer)
            if isinstance(loss_scale, str) and loss_scale == "dynamic":
                self.loss_scale = loss_scale
                self.scale, self.good_steps = ops.array(_FIRST_SCALE, float32), ops.zeros((), int64)
            else:
                self.loss_scale = checked_number(loss_scale, 'loss_scale, unless it is "dynamic",')
            if not loss_scale:
                raise InvalidValueError("", "loss_scale must be above 0")

    def _own_scale(self) -> float | Array:
        return float(self.loss_scale) if self.scale is None else self.scale

    def _scale(self) -> float | Array:
        return self._own_scale() * self.optimizer._scale()

    def _check_filters(self, params: Mapping[str, Array]) -> None:
        self.optimizer._check_filters({path: widened(param) for path, param in params.items()})

    def _skips_overflow(self, params: Sequence[Array]) -> bool:
        return True  # float32 parameters too may have a loss that is computed in float16

    def _prepare(self, params: Mapping[str, Array]) -> None:
        self.optimizer._prepare(add_masters(self.master, params))
        if self.scale is not None and self.good_steps is not None and self.scale.device != self.step.device:
            self.scale, self.good_steps = (x.to_device(self.step.device) for x in (self.scale, self.good_steps))

    def _apply(self, leaves: Sequence[Trained]) -> None:
        if self.scale is not None or self.loss_scale != 1:
            leaves = [leaf._replace(grad=leaf.grad / self._own_scale()) for leaf in leaves]
        apply_to_masters(self.master, leaves, self.optimizer._apply)

    def _adapt(self, overflowed: Array) -> None:
        if self.scale is not None and self.good_steps is not None:
            grows = self.good_steps + 1 >= self.growth_interval
            scale = ops.where(overflowed, self.scale / 2, ops.where(grows, self.scale * 2, self.scale))
            self.scale.assign(ops.clip(scale, _MIN_SCALE, _MAX_SCALE))
            self.good_steps.assign(ops.where(overflowed | grows, 0, self.good_steps + 1))


@define
class GradientAccumulation(_Wrapper):
    """Adds up gradients, and on every `steps`-th update gives `optimizer` their mean, clipped to `max_norm` if given.

    `pending` counts the gradients in the sum. `step`, and so a schedule, counts only the updates that were applied.

    >>> w, opt = nv.zeros(1), optim.GradientAccumulation(optim.SGD(1.0), steps=2)
    >>> for gradient in (1.0, 3.0):
    ...     opt.update(w, nv.array([gradient]))
    >>> w
    array([-2.], dtype=float32)
    """

    steps: int = field(skip=True)
    max_norm: float | None = field(skip=True)
    pending: Array
    total: Slots = field(factory=dict, repr=False)

    def __init__(self, optimizer: Updater, steps: int, max_norm: float | None = None) -> None:
        with errors_of("GradientAccumulation"):
            self.optimizer, self.steps = checked_optimizer(optimizer), positive_size(steps, "steps")
            self.max_norm = None if max_norm is None else checked_number(max_norm, "max_norm")
        self.pending = ops.zeros((), int64)

    def _accumulates(self, path: str) -> bool:
        return path in self.total

    def _skips_overflow(self, params: Sequence[Array]) -> bool:
        return False  # an overflow reaches the sum, so `optimizer` skips the whole step, and its scale stays until then

    def _prepare(self, params: Mapping[str, Array]) -> None:
        self.optimizer._prepare_all(params)
        add_missing([(self.total, path, ops.zeros_like(widened(x))) for path, x in params.items()])
        if self.pending.device != self.step.device:
            self.pending = self.pending.to_device(self.step.device)

    def _apply(self, leaves: Sequence[Trained]) -> None:
        totals = self.total | {leaf.path: self.total[leaf.path] + leaf.grad for leaf in leaves}
        params, pending = {leaf.path: leaf.param.copy() for leaf in leaves}, (self.pending + 1) % self.steps
        applied = partial(self._applied, {leaf.path for leaf in leaves if leaf.is_used is not None})
        optimizer, params, totals = cond(pending == 0, applied, lambda state: state, (self.optimizer, params, totals))
        if optimizer._skips_overflow(list(params.values())):
            raising_now(optimizer.step)
        tree.assign((self.optimizer, self.total), (optimizer, totals))
        self.pending.assign(pending)
        for leaf in leaves:
            leaf.param.assign(params[leaf.path])

    def _applied(self, maybe_unused: set[str], state: _Pending) -> _Pending:
        """A parameter that lacks a gradient now is trained if it had one earlier. A frozen one loses its sum."""
        optimizer, params, totals = state
        means = {path: totals[path] / self.steps for path in params}
        if self.max_norm is not None:
            means = clip_grad_norm(means, self.max_norm * optimizer._scale())[0]
        is_used = {path: ops.any(totals[path] != 0) for path in params if path in maybe_unused}
        optimizer._apply_all([Trained(path, x, means[path], is_used.get(path)) for path, x in params.items()])
        return optimizer, params, {path: ops.zeros_like(total) for path, total in totals.items()}

"""Optimizers around another: gradient accumulation and master weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nuvec import ops, tree
from nuvec.arrays.array import Array
from nuvec.arrays.failures import errors_of
from nuvec.base.dtypes import int64
from nuvec.base.errors import InvalidValueError
from nuvec.nn.checks import positive_size, widened
from nuvec.optim.clipping import clip_grad_norm
from nuvec.optim.optimizer import checked_number
from nuvec.optim.updater import Slots, Trained, Updater, add_missing, checked_optimizer
from nuvec.structure.fields import define, field
from nuvec.transforms.branches import cond

_Pending: TypeAlias = tuple[Updater, Slots, Slots]  # an optimizer, parameters and their summed gradients


@define(init=False)
class _Wrapper(Updater):
    optimizer: Updater

    @property
    def step(self) -> Array:
        """That of `optimizer`."""
        return self.optimizer.step

    @property
    def learning_rate(self) -> Any:
        """That of `optimizer`. It can be assigned."""
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self.optimizer.learning_rate = rate


@define
class MasterWeights(_Wrapper):
    """Has `optimizer` train a float32 copy of each half-float parameter, which then gets the rounded copy.

    Gradients are divided by `loss_scale`, by which the caller multiplies the loss so that they do not underflow.

    >>> model, opt = nn.Linear(2, 3, dtype=nv.bfloat16), optim.MasterWeights(optim.Adam(1e-3))
    >>> opt.init(model)
    >>> opt.master["weight"].dtype
    dtype('float32')
    """

    loss_scale: float = field(skip=True)
    master: Slots = field(factory=dict, repr=False)

    def __init__(self, optimizer: Updater, loss_scale: float = 1.0) -> None:
        with errors_of("MasterWeights"):
            self.optimizer, self.loss_scale = checked_optimizer(optimizer), checked_number(loss_scale, "loss_scale")
            if not loss_scale:
                raise InvalidValueError("", "loss_scale must be above 0")

    def _prepare(self, params: Mapping[str, Array]) -> None:
        wide = {path: widened(param) for path, param in params.items()}
        self.optimizer._prepare(wide)
        add_missing([(self.master, path, wide[path]) for path, param in params.items() if wide[path] is not param])

    def _apply(self, leaves: Sequence[Trained]) -> None:
        wide = []
        for path, param, grad in leaves:
            if (master := widened(param)) is not param:
                # A weight that was loaded or assigned since the last update no longer is its master, rounded.
                kept = self.master[path]
                master = kept.assign(ops.where(kept.astype(param.dtype) == param, kept, master))
            wide.append(
                Trained(path, master, widened(grad) if self.loss_scale == 1 else widened(grad) / self.loss_scale)
            )
        self.optimizer._apply(wide)
        for leaf, trained in zip(leaves, wide, strict=True):
            leaf.param.assign(trained.param)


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

    def _prepare(self, params: Mapping[str, Array]) -> None:
        self.optimizer._prepare(params)
        is_wide = isinstance(self.optimizer, MasterWeights)
        add_missing([(self.total, path, ops.zeros_like(widened(x) if is_wide else x)) for path, x in params.items()])
        if self.pending.device != self.step.device:
            self.pending = self.pending.to_device(self.step.device)

    def _apply(self, leaves: Sequence[Trained]) -> None:
        totals = {path: self.total[path] + grad for path, _, grad in leaves}
        params, pending = {path: param.copy() for path, param, _ in leaves}, (self.pending + 1) % self.steps
        optimizer, params, totals = cond(
            pending == 0, self._applied, lambda state: state, (self.optimizer, params, totals)
        )
        tree.assign(self.optimizer, optimizer)
        self.pending.assign(pending)
        for path, param, _ in leaves:
            param.assign(params[path])
            self.total[path].assign(totals[path])

    def _applied(self, state: _Pending) -> _Pending:
        optimizer, params, totals = state
        means = {path: widened(total) / self.steps for path, total in totals.items()}
        if self.max_norm is not None:
            means = clip_grad_norm(means, self.max_norm * getattr(optimizer, "loss_scale", 1))[0]
        optimizer._apply([Trained(path, param, means[path]) for path, param in params.items()])
        return optimizer, params, {path: ops.zeros_like(total) for path, total in totals.items()}

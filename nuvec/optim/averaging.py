"""A running average of a model's weights."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from nuvec import tree
from nuvec._core.base.dtypes import float64, int64, is_inexact
from nuvec._core.base.errors import TreeError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.changes import write_all
from nuvec._frontend.trees.fields import define, field
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._frontend.trees.kinds import Untrained
from nuvec.nn.checks import fraction, widened
from nuvec.optim.optimizer import Schedule, flushed

T = TypeVar("T")


def _are_weights(flat: Flat) -> list[bool]:
    pairs = zip(flat.leaves, flat.in_module, strict=True)
    return [is_inexact(leaf.dtype) and (isinstance(leaf, Param) or not in_module) for leaf, in_module in pairs]


@define
class EMA(Untrained, Generic[T]):
    """An exponential moving average of a model, which is any tree. It is a tree too, to save or to compile with.

    `model` is the average, frozen and in evaluation mode, whatever is done to a module that holds it. Its half-float
    weights are float32, where small steps add up. As with PyTorch's `AveragedModel`, the first update copies the
    weights, and every update copies a module's buffers. To train the average, call `model.unfreeze().train()`.
    `decay` is a number, or a function of `step`, which counts the updates so far.

    >>> w = nv.zeros(1)
    >>> ema = optim.EMA(w, decay=0.75)
    >>> for value in (4.0, 8.0):
    ...     ema.update(w.assign(value))
    >>> ema.model
    array([5.], dtype=float32)
    """

    model: T
    step: Array
    decay: float | Schedule = field(skip=True)

    def __init__(self, model: T, decay: float | Schedule = 0.999) -> None:
        with errors_of("EMA"):
            self.decay = decay if callable(decay) else fraction(decay, "decay")
        flat = Flat(model, "EMA")
        if not any(are_weights := _are_weights(flat)):
            raise TreeError("EMA", f"a {type(model).__name__} has no float weights to average")
        pairs = zip(map(ops.array, flat.leaves), are_weights, strict=True)
        leaves = [widened(leaf) if is_weight else leaf for leaf, is_weight in pairs]
        self.model = tree.set_mode(tree.unflatten(model, leaves), False)
        for leaf in tree.leaves(self.model):
            if isinstance(leaf, Param):
                leaf.frozen = True
        self.step = ops.zeros((), int64, device=leaves[0].device)

    def update(self, model: Any) -> None:
        """Move the average towards the model's present weights, by `1 - decay` of the way."""
        own, given = Flat(self.model, "EMA.update"), dict(tree.flatten(model))
        if odd := given.keys() ^ set(own.paths):
            raise TreeError("EMA.update", f"only one of the model and its average has an array at {shown(min(odd))}")
        decay = self.decay(self.step.copy()) if callable(self.decay) else self.decay
        share, values = 1 - ops.asarray(decay, float64, device=self.step.device), []
        for path, average, is_weight in zip(own.paths, own.leaves, _are_weights(own), strict=True):
            new = ops.array(given[path], average.dtype, device=average.device)
            if new.shape != average.shape:
                raise TreeError("EMA.update", f"{shown(path)} has shape {new.shape}, but its average {average.shape}")
            if is_weight:
                moved = flushed(average + ops.asarray(share, new.dtype, device=new.device) * (new - average))
                is_copied = (self.step == 0).to_device(new.device) | (new == average)  # inf - inf would be NaN
                new = ops.where(is_copied, new, moved)
            values.append(new._read())
        write_all([*own.leaves, self.step], [*values, (self.step + 1)._read()])

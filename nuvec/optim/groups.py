"""Parameter groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, TypeAlias

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec._core.base.habits import refuse_call
from nuvec._core.graph.node import Node
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.fields import define, field
from nuvec.optim.leaves import Slots, Trained
from nuvec.optim.optimizer import checked_rate
from nuvec.optim.schedules import scaled
from nuvec.optim.updater import STEP_ADVICE, Updater, checked_optimizer
from nuvec.optim.wrappers import require_fixed_scale

Filter: TypeAlias = str | Callable[[str, Array], bool]


class _GroupRate(Array):
    """The rate of a `MultiOptimizer`. Changing it in place is assigning it, which reaches all groups."""

    __slots__ = ("owner",)
    owner: MultiOptimizer

    def _like(self, node: Node) -> Any:
        return wrap(node)

    def _write(self, node: Node) -> None:
        super()._write(node)
        self.owner.learning_rate = wrap(node)


@define
class MultiOptimizer(Updater):
    """Gives each leaf to the optimizer of the first filter that takes it, and what is left to the last optimizer.

    A filter is a pattern for the path, such as "*.bias", or a function of the path and the parameter.
    One that takes nothing raises.

    >>> params, grads = {"w": nv.ones(1), "b": nv.ones(1)}, {"w": nv.ones(1), "b": nv.ones(1)}
    >>> optim.MultiOptimizer([optim.SGD(0.5), optim.SGD(0.25)], ["b"]).update(params, grads)
    >>> params["w"], params["b"]
    (array([0.75], dtype=float32), array([0.5], dtype=float32))
    """

    optimizers: list[Updater]
    filters: tuple[Filter, ...] = field(skip=True)
    ratios: Slots = field(factory=dict, repr=False)  # of the rates, for when all have been set to 0
    skipped: Slots = field(factory=dict, repr=False)

    def __init__(self, optimizers: Sequence[Updater], filters: Sequence[Filter] = ()) -> None:
        with errors_of("MultiOptimizer"):
            if not isinstance(optimizers, list | tuple) or not isinstance(filters, list | tuple):
                raise InvalidTypeError("", "takes a list of optimizers and a list of filters")
            self.optimizers, self.filters = [checked_optimizer(item) for item in optimizers], tuple(filters)
            if not all(isinstance(item, str) or callable(item) for item in filters):
                raise InvalidTypeError("", "each filter must be a pattern or a function of the path and the parameter")
            if len(filters) != len(optimizers) - 1:
                counts = f"not {len(filters)} for {len(optimizers)}"
                raise InvalidValueError("", f"needs a filter for each optimizer but the last, {counts}")
            if len(set(map(id, optimizers))) < len(optimizers):
                raise InvalidValueError("", "one optimizer is given twice, and would count each step twice")
            for optimizer in optimizers:
                require_fixed_scale(optimizer)
        self._note_ratios()

    @property
    def step(self) -> Array:
        """That of the first optimizer."""
        refuse_call("step", STEP_ADVICE)
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> Any:
        """That of the first group whose rate is not 0. Assigning a rate or a schedule keeps the groups' ratios."""
        rate = _GroupRate._of(_first_nonzero(self._rates())._read())
        rate.owner = self
        return rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        value = None if callable(rate) else checked_rate(rate, self._rates()[0].dtype, self.step)
        self._note_ratios()
        for number, optimizer in enumerate(self.optimizers):
            ratio = self.ratios[str(number)]
            new = scaled(rate, ratio.item()) if value is None else value * ratio.to_device(value.device)
            optimizer.learning_rate = new

    def _rates(self) -> list[Array]:
        return [optimizer.learning_rate.to_device(self.step.device) for optimizer in self.optimizers]

    def _note_ratios(self) -> None:
        rates = self._rates()
        first = _first_nonzero(rates)
        for number, rate in enumerate(rates):
            kept = self.ratios.get(str(number), ops.ones_like(rate)).to_device(rate.device)
            self.ratios[str(number)] = ops.where(first == 0, kept, rate / ops.where(first == 0, 1, first))

    def _wrapped(self) -> Sequence[Updater]:
        return self.optimizers

    def _scale(self) -> float | Array:
        scales = {optimizer._scale() for optimizer in self.optimizers}
        if len(scales) > 1:
            raise InvalidValueError("", "the groups have different loss scales; put one MasterWeights around them all")
        return scales.pop()

    def _group(self, path: str, param: Array) -> int:
        taken = (fnmatchcase(path, rule) if isinstance(rule, str) else rule(path, param) for rule in self.filters)
        return next((number for number, is_taken in enumerate(taken) if is_taken), len(self.filters))

    def _split(self, params: Mapping[str, Array]) -> list[dict[str, Array]]:
        groups: list[dict[str, Array]] = [{} for _ in self.optimizers]
        for path, param in params.items():
            groups[self._group(path, param)][path] = param
        return groups

    def _check_filters(self, params: Mapping[str, Array]) -> None:
        for number, (optimizer, group) in enumerate(zip(self.optimizers, self._split(params), strict=True)):
            if number < len(self.filters) and not group:
                rule = self.filters[number]
                name = repr(rule) if isinstance(rule, str) else f"number {number}"
                problem = f"the filter {name} takes no parameter" + (" that those before it left" if number else "")
                fix = f"a pattern must match a whole path, as '*.bias' does, and the paths begin {list(params)[:4]}"
                raise TreeError("", f"{problem}; {fix}")
            optimizer._check_filters(group)

    def _prepare(self, params: Mapping[str, Array]) -> None:
        for optimizer, group in zip(self.optimizers, self._split(params), strict=True):
            optimizer._prepare(group)
        for key, ratio in self.ratios.items():
            if ratio.device != self.step.device:
                self.ratios[key] = ratio.to_device(self.step.device)

    def _apply(self, leaves: Sequence[Trained]) -> None:
        groups = self._split({leaf.path: leaf.param for leaf in leaves})
        for optimizer, group in zip(self.optimizers, groups, strict=True):
            optimizer._apply([leaf for leaf in leaves if leaf.path in group])


def _first_nonzero(rates: Sequence[Array]) -> Array:
    return reduce(lambda first, later: ops.where(first == 0, later, first), rates)

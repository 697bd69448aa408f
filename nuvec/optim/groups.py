"""Parameter groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from nuvec.arrays.array import Array
from nuvec.arrays.failures import errors_of
from nuvec.base.errors import InvalidTypeError, InvalidValueError
from nuvec.optim.updater import Trained, Updater, checked_optimizer
from nuvec.structure.fields import define, field

Filter: TypeAlias = str | Callable[[str, Array], bool]


@define
class MultiOptimizer(Updater):
    """Gives each leaf to the optimizer of the first filter that takes it, and what is left to the last optimizer.

    A filter is a pattern for the path, such as "*.bias", or a function of the path and the parameter.

    >>> params, grads = {"w": nv.ones(1), "b": nv.ones(1)}, {"w": nv.ones(1), "b": nv.ones(1)}
    >>> optim.MultiOptimizer([optim.SGD(0.5), optim.SGD(0.25)], ["b"]).update(params, grads)
    >>> params["w"], params["b"]
    (array([0.75], dtype=float32), array([0.5], dtype=float32))
    """

    optimizers: list[Updater]
    filters: tuple[Filter, ...] = field(skip=True)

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

    @property
    def step(self) -> Array:
        """That of the first optimizer."""
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> Any:
        """That of the first optimizer. Assigning a rate sets it in all."""
        return self.optimizers[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.learning_rate = rate

    def _group(self, path: str, param: Array) -> int:
        taken = (fnmatchcase(path, rule) if isinstance(rule, str) else rule(path, param) for rule in self.filters)
        return next((number for number, is_taken in enumerate(taken) if is_taken), len(self.filters))

    def _prepare(self, params: Mapping[str, Array]) -> None:
        groups = {path: self._group(path, param) for path, param in params.items()}
        for number, optimizer in enumerate(self.optimizers):
            optimizer._prepare({path: param for path, param in params.items() if groups[path] == number})

    def _apply(self, leaves: Sequence[Trained]) -> None:
        groups = {path: self._group(path, param) for path, param, _ in leaves}
        for number, optimizer in enumerate(self.optimizers):
            optimizer._apply([leaf for leaf in leaves if groups[leaf.path] == number])

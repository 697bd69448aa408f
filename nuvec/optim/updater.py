"""What optimizers and their wrappers share: finding the trainable leaves, and lining up gradients and slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import attrs

from nuvec import ops, tree
from nuvec.arrays.array import Array, wrap
from nuvec.arrays.failures import errors_of
from nuvec.arrays.trainable import plain, store_of
from nuvec.base.dtypes import is_inexact
from nuvec.base.errors import InvalidTypeError, InvalidValueError, TreeError
from nuvec.structure.changes import undone_on_failure
from nuvec.structure.flat import Flat
from nuvec.structure.matching import matching_nodes
from nuvec.structure.nodes import shown

T = TypeVar("T")
Slots: TypeAlias = dict[str, Array]  # an array for each trained leaf, by the leaf's path


class Trained(NamedTuple):
    path: str
    param: Array
    grad: Array


class Updater:
    """What every optimizer and every wrapper of one is. For an update rule of your own, subclass `Optimizer`."""

    __slots__ = ()

    if TYPE_CHECKING:  # fields of an optimizer, and properties of a wrapper
        learning_rate: Any

        @property
        def step(self) -> Array: ...

    def _prepare(self, params: Mapping[str, Array]) -> None:
        """Make the state that is missing, or raise if what is there does not fit."""
        raise NotImplementedError

    def _apply(self, leaves: Sequence[Trained]) -> None:
        """Change the parameters and the prepared state, through their handles."""
        raise NotImplementedError

    def _slots(self) -> list[Slots]:
        """Its own dicts by path, which loading fills with what a file has."""
        values = [getattr(self, field.name) for field in attrs.fields(type(self))]  # type: ignore[arg-type]
        return [value for value in values if isinstance(value, dict)]

    def init(self, model: Any) -> None:
        """Make the state for the model's trainable leaves, which `update` otherwise does. Existing state stays.

        >>> opt = optim.Adam(1e-3)
        >>> opt.init(nn.Linear(2, 3, bias=False))
        >>> list(opt.state)
        ['step', 'learning_rate', 'm.weight', 'v.weight']
        """
        flat = Flat(model, f"{type(self).__name__}.init")
        with errors_of(flat.op_name):
            self._prepare({path: param.check() for _, path, param in trainable(flat)})

    def update(self, model: Any, grads: Any = ...) -> None:
        """Take one step, in place. `grads` has the model's structure; a leaf whose gradient is None is left alone.

        Without `grads`, it takes those that `backward()` left in the parameters. Frozen `Param`s, non-float leaves and
        plain arrays inside modules are not trained.

        >>> w = nv.array([1.0, 2.0])
        >>> optim.SGD(0.25).update(w, nv.grad(lambda w: nv.sum(w * w))(w))
        >>> w
        array([0.5, 1. ], dtype=float32)
        """
        if grads is ...:
            stored.update(self, model)
        else:
            flat = Flat(model, f"{type(self).__name__}.update")
            self._step(flat.op_name, _with_gradients(flat, grads))

    def _step(self, op_name: str, leaves: Sequence[Trained]) -> None:
        if self.step.ndim:
            raise InvalidValueError(op_name, "this optimizer is stacked; call update under nv.vmap")

        def step() -> None:
            with errors_of(op_name):
                self._prepare({path: param.check() for path, param, _ in leaves})
            self._apply(leaves)

        undone_on_failure(step, self, *(param for _, param, _ in leaves))

    def apply_gradients(self, gradients: Any, parameters: T) -> T:
        """As `update`, but `parameters` stays as it is, and a new tree has the new values."""
        updated = tree.map(ops.array, parameters)
        self.update(updated, gradients)
        return updated

    @property
    def state(self) -> dict[str, Array]:
        """The optimizer's own arrays by path."""
        return dict(tree.flatten(self))


def checked_optimizer(value: Any) -> Updater:
    if not isinstance(value, Updater):
        raise InvalidTypeError("", f"needs an optimizer such as optim.Adam(1e-3), not a {type(value).__name__}")
    return value


def add_missing(wanted: Sequence[tuple[Slots, str, Array]]) -> None:
    """Give each path its first value in its slots, unless it has one. If one does not fit, nothing is added."""
    for slots, path, first in wanted:
        if path in slots and slots[path]._type != first._type:
            problem = f"the optimizer's state for {shown(path)} is {slots[path]._type}, but should be {first._type}"
            raise TreeError("", f"{problem}; use a new optimizer for another model")
    for slots, path, first in wanted:
        slots.setdefault(path, first)


def _with_gradients(flat: Flat, grads: Any) -> list[Trained]:
    if grads is None:
        raise TreeError(flat.op_name, "the gradient is None; pass what nv.grad gives for the model")
    types = [node.type for node in flat.nodes()]
    found = matching_nodes(flat.structure, types, grads, flat.op_name, "the gradient")
    leaves = [Trained(path, param, wrap(plain(node))) for i, path, param in trainable(flat) if (node := found[i])]
    for path, param, grad in leaves:
        if grad.device != param.device:
            raise TreeError(flat.op_name, f"{shown(path)} is on {param.device}, but its gradient is on {grad.device}")
    return leaves


def is_trained(leaf: Any, in_module: bool) -> bool:
    store = store_of(leaf)
    return is_inexact(leaf.dtype) and not (in_module if store is None else store.frozen)


def trainable(flat: Flat) -> list[tuple[int, str, Array]]:
    """The number, the path and the handle to write of each leaf that is trained."""
    if not flat.leaves:
        raise TreeError(flat.op_name, "the model holds no arrays; make its parameters with nv.Param or nv.array")
    chosen = []
    for number, (leaf, in_module) in enumerate(zip(flat.leaves, flat.in_module, strict=True)):
        if is_trained(leaf, in_module):
            if not isinstance(leaf, Array):
                problem = f"{shown(flat.paths[number])} is NumPy data, which cannot be updated in place"
                raise TreeError(flat.op_name, f"{problem}; use nv.array")
            chosen.append(number)
    if not chosen and any(flat.in_module) and all(store_of(leaf) is None for leaf in flat.leaves):
        raise TreeError(flat.op_name, "the model holds only buffers; declare the fields to train as nv.Param")
    if len({flat.paths[number] for number in chosen}) < len(chosen):
        twice = next(path for path in flat.paths if flat.paths.count(path) > 1)
        raise TreeError(flat.op_name, f"two leaves have the path {shown(twice)}; rename a key")
    stores = {number: store_of(flat.leaves[number]) for number in chosen}
    first: dict[int, int] = {}
    for n in chosen:
        if stores[n] is None and (other := first.setdefault(id(flat.leaves[n]), n)) != n:
            problem = f"{shown(flat.paths[other])} and {shown(flat.paths[n])} are one array, which gets both updates"
            raise TreeError(flat.op_name, f"{problem}; copy it, or make it an nv.Param to tie them")
    # A tie counts once.
    found = {id(x): (n, flat.paths[n], x) for n in reversed(chosen) if (x := stores[n]) is not None}
    return sorted([*found.values(), *((n, flat.paths[n], flat.leaves[n]) for n in chosen if stores[n] is None)])


from nuvec.optim import stored  # noqa: E402

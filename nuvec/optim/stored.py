"""`opt.update(model)` with the gradients that `backward()` left in the parameters. Once hot, it runs compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from nuvec._backends.cache import Heat, work_of_call
from nuvec._core.base.context import context
from nuvec._core.base.errors import TraceError, TreeError, user_line
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.trainable import plain
from nuvec._frontend.transforms.compiling.compiled import Compiled
from nuvec._frontend.trees.flat import Flat
from nuvec.nn.members import param_index
from nuvec.optim.leaves import trainable

if TYPE_CHECKING:
    from nuvec.optim.updater import Updater

_new = object.__new__


def update(optimizer: Updater, model: Any) -> None:
    index = param_index(model, "update", optimizer)
    grads = [None if store.frozen else store.grad for store in index.stores]
    present = [grad is not None for grad in grads]
    if index.notes is None or index.notes.present != present:
        index.notes = _Step(optimizer, model, index.stores, present)
    index.notes.take(optimizer, grads)


class _CompiledIfPure(Compiled):
    """Generated guards notice a new schedule, so only a call that misses them need look at the optimizer's code."""

    def __init__(self, step: Callable[..., None]) -> None:
        super().__init__("compile_mut", step, cache_capacity=64)
        self.heat, self._has_warned = Heat(), True  # nobody asked for it to be compiled

    def _general_call(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if args[0][0]._is_pure():
            return super()._general_call(args, options)
        self.heat = Heat(-inf)
        return self._function(*args)


class _Step:
    def __init__(self, optimizer: Updater, model: Any, stores: Sequence[Array], present: list[bool]) -> None:
        op_name = f"{type(optimizer).__name__}.update"
        self.present, self._op_name = present, op_name
        places = {id(store): place for place, store in enumerate(stores) if present[place]}
        flat = Flat(model, op_name)
        leaves = [(path, x) for _, path, x in trainable(flat) if id(x) in places or optimizer._accumulates(path)]
        used = [path for path, param in leaves if id(param) in places]
        if not used:
            fix = "call loss.backward() first, on a loss of tracked inputs, or pass what nv.grad gives"
            raise TreeError(op_name, f"no parameter has a gradient; {fix}")
        optimizer._check_model(flat)
        self._params = [param for _, param in leaves]
        self._places = [places[id(param)] for param in self._params if id(param) in places]
        self._work = work_of_call(sum(param.nbytes for param in self._params))
        paths = [path for path, _ in leaves]

        def step(state: tuple[Updater, list[Array]], *grads: Array) -> None:
            by_path = dict(zip(used, grads, strict=True))
            state[0]._step(op_name, [(path, x, by_path.get(path)) for path, x in zip(paths, state[1], strict=True)])

        self._step, self._compiled = step, _CompiledIfPure(step)

    def take(self, optimizer: Updater, grads: Sequence[Any]) -> None:
        if context.scopes:
            problem = f"the gradients from backward() cannot be used inside {context.scopes[-1].name}"
            raise TraceError(self._op_name, f"{problem}; pass what nv.grad gives", user_line())
        arrays = []
        for place in self._places:
            node = grads[place]._node
            arrays.append(array := _new(Array))  # a compiled call is quickest on this very class
            array._node = plain(node) if node.scopes else node
        step = self._compiled if self._compiled.heat.is_hot(self._work) else self._step
        step((optimizer, self._params), *arrays)

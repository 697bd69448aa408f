"""What optimizers and their wrappers share: the public methods, and the course of one update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from nuvec import tree
from nuvec._backends.cache import Heat, work_of_call
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import bool_, is_half
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TraceError, TreeError, user_line
from nuvec._core.base.habits import OF_OPTIMIZERS, advise
from nuvec._core.base.iterators import reachable
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.trainable import mark_as_parameters, plain
from nuvec._frontend.transforms.compiling.compiled import Compiled, without_retrace_warning
from nuvec._frontend.trees.changes import undone_on_failure
from nuvec._frontend.trees.flat import Flat, Static, leaves_within, walk
from nuvec._frontend.trees.kinds import SKIP
from nuvec.nn.checks import widened
from nuvec.nn.members import param_index
from nuvec.optim.leaves import Given, Slots, Trained, parameters, refuse_swapped, trainable, with_gradients
from nuvec.optim.precision import has_overflowed, undone_if

T = TypeVar("T")

PURE_CLASSES: set[type] = set()  # of rules and schedules that keep no Python state, and so may be compiled unasked


class Updater:
    """What every optimizer and every wrapper of one is. For an update rule of your own, subclass `Optimizer`."""

    __slots__ = ()

    if TYPE_CHECKING:  # fields of an optimizer, and fields or properties of a wrapper
        learning_rate: Any
        skipped: Slots

        @property
        def step(self) -> Array: ...

    def _prepare(self, params: Mapping[str, Array]) -> None:
        """Make the state that is missing for an update of just these parameters, or raise if it does not fit."""
        raise NotImplementedError

    def _apply(self, leaves: Sequence[Trained]) -> None:
        """Change the parameters and the prepared state, through their handles."""
        raise NotImplementedError

    def _wrapped(self) -> Sequence[Updater]:
        return ()

    def _check_filters(self, params: Mapping[str, Array]) -> None:
        """Raise for a filter that takes none of the model's parameters, frozen ones included."""
        for inner in self._wrapped():
            inner._check_filters(params)

    def _accumulates(self, path: str) -> bool:
        """Whether it may hold a gradient for this path from an earlier update."""
        return any(inner._accumulates(path) for inner in self._wrapped())

    def _skips_overflow(self, params: Sequence[Array]) -> bool:
        return any(is_half(x.dtype) for x in params) or any(inner._skips_overflow(()) for inner in self._wrapped())

    def _adapt(self, overflowed: Array) -> None:
        """Called after each update that could have been skipped."""

    def _scale(self) -> float | Array:
        """What the gradients are divided by."""
        return 1.0

    def _is_pure(self) -> bool:
        """A user's rule, schedule or object may keep Python state, which a trace would read only once."""
        flat = Flat(self, "update")
        held = [*flat.objects, *(part.value for _, part in walk(flat.structure) if isinstance(part, Static))]
        items = reachable(held, lambda item: item if isinstance(item, tuple) else ())
        return not flat.opaque and all(type(x) in PURE_CLASSES for x in items if callable(x) or isinstance(x, Updater))

    def _named_slots(self) -> dict[str, Slots]:
        fields = attrs.fields(type(self))  # type: ignore[arg-type]
        values = {field.name: getattr(self, field.name) for field in fields if SKIP not in field.metadata}
        return {name: value for name, value in values.items() if isinstance(value, dict)}

    def _slots(self) -> list[Slots]:
        """Its own dicts by path, which loading fills with what a file has."""
        return list(self._named_slots().values())

    def _upgrade(self, saved: dict[str, Any]) -> None:
        """Add to an older file's entries what `init` has made since, so that the loaded state fits a `scan` carry."""
        for name in ("master", "skipped"):  # a master copy of zeros gives way to the weight
            for key, x in getattr(self, name, {}).items():
                saved.setdefault(f"{name}.{key}", ops.zeros_like(x))

    def _prepare_all(self, params: Mapping[str, Array]) -> None:
        """`_prepare`, for the outermost of the optimizers that take or skip a step together."""
        self._prepare(params)
        if self._skips_overflow(list(params.values())):
            count = self.skipped.setdefault("in_a_row", ops.zeros_like(self.step))
            if count.device != self.step.device:
                self.skipped["in_a_row"] = count.to_device(self.step.device)

    def _apply_all(self, leaves: Sequence[Trained]) -> None:
        """`_apply`, likewise. In half precision, a gradient that is not finite leaves everything as it was."""
        params = [leaf.param for leaf in leaves]
        if not leaves or not self._skips_overflow(params):
            self._apply(leaves)
            return
        overflowed = has_overflowed([leaf.grad for leaf in leaves], self.skipped["in_a_row"])
        undone_if(overflowed, lambda: self._apply(leaves), [*params, *leaves_within(self)])
        self._adapt(overflowed)

    def init(self, model: Any) -> None:
        """Make the state for the model's trainable leaves, which `update` otherwise does. Existing state stays.

        >>> opt = optim.Adam(1e-3)
        >>> opt.init(nn.Linear(2, 3, bias=False))
        >>> list(opt.state)
        ['step', 'learning_rate', 'm.weight', 'v.weight']
        """
        flat = Flat(model, f"{type(self).__name__}.init")
        with errors_of(flat.op_name):
            params = {path: param.check() for _, path, param in trainable(flat)}
            self._check_model(flat)
            undone_on_failure(lambda: self._prepare_all(params), self)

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
            index = param_index(model, "update", self)
            grads = [None if store.frozen else store.grad for store in index.stores]
            present = [grad is not None for grad in grads]
            if index.notes is None or index.notes.present != present:
                index.notes = _StoredStep(self, model, index.stores, present)
            index.notes.take(self, grads)
        else:
            flat = Flat(model, f"{type(self).__name__}.update")
            refuse_swapped(flat.op_name, flat.leaves, grads, "update(model, grads)")
            given = with_gradients(flat, grads)
            self._check_model(flat)
            self._step(flat.op_name, given)

    def _check_model(self, flat: Flat) -> None:
        if self._wrapped():
            with errors_of(flat.op_name):
                self._check_filters(parameters(flat))
        mark_as_parameters(flat.leaves)

    def _step(self, op_name: str, given: Sequence[Given]) -> None:
        if self.step.ndim:
            raise InvalidValueError(op_name, "this optimizer is stacked; call update under nv.vmap")
        leaves = [Trained(path, param, widened(grad)) for path, param, grad in given if grad is not None]
        used = {leaf.path: leaf.param for leaf in leaves}
        for path, param, grad in given:
            if grad is None and self._accumulates(path):
                zeros = ops.zeros_like(widened(param))
                leaves.append(Trained(path, param, zeros, ops.zeros((), bool_, device=param.device)))

        def step() -> None:
            with errors_of(op_name):
                self._prepare_all({path: param.check() for path, param in used.items()})
            self._apply_all(leaves)

        undone_on_failure(step, self, *(leaf.param for leaf in leaves))

    def apply_gradients(self, gradients: Any, parameters: T) -> T:
        """As `update`, but `parameters` stays as it is, and a new tree has the new values."""
        op_name = f"{type(self).__name__}.apply_gradients"
        refuse_swapped(op_name, parameters, gradients, "apply_gradients(gradients, parameters)")
        updated = tree.map(ops.array, parameters)
        mark_as_parameters(tree.leaves(updated))
        self.update(updated, gradients)
        return updated

    def scale_loss(self, loss: ArrayLike) -> Array:
        """The loss times the present loss scale of `MasterWeights`, or times 1, in at least float32.

        >>> optim.MasterWeights(optim.SGD(0.1), loss_scale=8.0).scale_loss(nv.array(0.5, nv.float16))
        array(4., dtype=float32)
        """
        with errors_of("scale_loss"):
            value, scale = widened(ops.asarray(loss)), self._scale()
            return value * (scale.to_device(value.device) if isinstance(scale, Array) else scale)

    @property
    def state(self) -> dict[str, Array]:
        """The optimizer's own arrays by path."""
        return dict(tree.flatten(self))


advise(Updater, OF_OPTIMIZERS)
STEP_ADVICE = "opt.step counts the updates; to take one, call opt.update(model, grads)"


def checked_optimizer(value: Any) -> Updater:
    if not isinstance(value, Updater):
        raise InvalidTypeError("", f"needs an optimizer such as optim.Adam(1e-3), not a {type(value).__name__}")
    return value


class _CompiledIfPure(Compiled):
    """Generated guards notice a new schedule, so only a call that misses them need look at the optimizer's code."""

    def __init__(self, step: Callable[..., None]) -> None:
        super().__init__("compile_mut", step, cache_capacity=64)
        self.heat = Heat()
        without_retrace_warning(self)

    def _general_call(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if args[0][0]._is_pure():
            return super()._general_call(args, options)
        self.heat = Heat(-inf)
        return self._function(*args)


class _StoredStep:
    """An update with the gradients that `backward()` left in the parameters. Once hot, it runs compiled."""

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
            arrays.append(array := object.__new__(Array))  # a compiled call is quickest on this very class
            array._node = plain(node) if node.scopes else node
        step = self._compiled if self._compiled.heat.is_hot(self._work) else self._step
        step((optimizer, self._params), *arrays)

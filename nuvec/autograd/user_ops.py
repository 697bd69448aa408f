"""Ops that users define by subclassing."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import attrs
import numpy as np

from nuvec._core.base.context import Settings, context
from nuvec._core.base.devices import CPU
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TraceError
from nuvec._core.control.custom import Rules, bind_custom
from nuvec._core.control.loop import map_examples
from nuvec._core.graph.node import Node, Type, apply_multi, failed, first_failure, outputs
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Recording, trace
from nuvec._core.primitives.sources import zeros
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.keys import key_source
from nuvec._frontend.trees.statics import freeze, is_immutable
from nuvec._runtime.evaluate import to_host

registered: dict[str, type[Op]] = {}


class Op:
    """Subclass it, define `run` and `derive`, and call an instance: `Cube()(x)`, or `Cube.apply(x)`.

    A subclass is registered under its `name`, by default that of the class. A saved graph holds that name and the
    instance's attributes, which must be numbers, strings or tuples of those.

    The methods are traced. One that reads values, as NumPy code does, is instead called each time, after a trial run
    for its result's shape; such a `derive` has no second order. `derive` sees the attributes that `run` set, and the
    globals as they are at each `backward()`. `forward()` raises if a traced `run` draws, or reads a changed global.

    >>> class Cube(nv.autograd.Op):
    ...     def run(self, x):
    ...         return x**3
    ...
    ...     def derive(self, x, grad):
    ...         return 3 * x**2 * grad
    >>> x = nv.autograd.trained(2.0)
    >>> Cube()(x).backward()
    >>> x.grad
    array(12., dtype=float32)
    """

    name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = name or vars(cls).get("name") or cls.__name__
        if not isinstance(cls.name, str):
            raise InvalidTypeError("Op", f"the name of {cls.__name__} must be a string, not {cls.name!r}")
        registered[cls.name] = cls  # the latest definition counts, as when a notebook's cell runs again

    def run(self, *inputs: Any) -> Any:
        """The result, one array."""
        raise InvalidTypeError(self.name, "an Op must define run(self, *inputs)")

    def derive(self, *inputs_and_grad: Any) -> Any:
        """From the inputs and the result's gradient, the gradient of each input. None stands for zeros."""
        raise InvalidTypeError(self.name, "to be differentiated, an Op must define derive(self, *inputs, grad)")

    @classmethod
    def apply(cls, *inputs: ArrayLike) -> Array:
        """`cls()(*inputs)`."""
        return cls()(*inputs)

    def __call__(self, *inputs: ArrayLike) -> Array:
        if type(self) is Op or not inputs:
            raise InvalidTypeError("Op", "define a subclass, and call it on at least one array")
        with errors_of(self.name):
            nodes = [x._peek() if isinstance(x, Array) else as_node(x) for x in inputs]
        error = first_failure(nodes)
        return wrap(failed(error) if error else bind_op(self, nodes))


def settings_of(op: Op) -> dict[str, Any]:
    slots = (name for cls in type(op).__mro__ for name in vars(cls).get("__slots__", ()) if not name.startswith("__"))
    return vars(op) | {name: getattr(op, name) for name in slots if hasattr(op, name)}


@attrs.frozen
class _Method:
    """`run` or `derive` of an op. Those of equal ops are equal, so that rebuilt graphs share their programs."""

    op: Op = attrs.field(eq=False)
    key: Any
    derives: bool
    saved: set[str] = attrs.field(eq=False)  # the attributes that `run` sets

    def __call__(self, inputs: Nodes) -> list[Node]:
        op, device = copy.copy(self.op), inputs[0].device  # one call's attributes must not reach another
        arrays = list(map(wrap, inputs))
        if not self.derives:
            result, before = op.run(*arrays), settings_of(self.op)
            self.saved.update(name for name, value in settings_of(op).items() if before.get(name, op) is not value)
            if result is None or isinstance(result, tuple):
                raise InvalidTypeError(op.name, f"run must return one array, not a {type(result).__name__}")
            return [as_node(result, None, device)]
        if self.saved:
            _run_again(op, inputs[:-1])
        derive: Callable[..., Any] = op.derive
        found = derive(*arrays[:-1], grad=arrays[-1]) if _has_keyword_grad(derive) else derive(*arrays)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(inputs) - 1:
            raise InvalidValueError(op.name, f"derive must return {len(inputs) - 1} gradients, not {len(found)}")
        grads = [
            zeros(x.type) if g is None else as_node(g, x.dtype, device) for g, x in zip(found, inputs, strict=False)
        ]
        for place, (grad, x) in enumerate(zip(grads, inputs, strict=False)):
            if grad.shape != x.shape:
                raise InvalidValueError(
                    op.name, f"derive gave shape {grad.shape} for input {place}, of shape {x.shape}"
                )
        return grads


def _run_again(op: Op, inputs: Nodes) -> None:
    """Gives `derive` the attributes that `run` sets. Drawn ones would differ from those of the first run."""
    keys = key_source()
    position = keys.offset, keys.base
    traced_once(op.name, op.run, [], lambda: op.run(*map(wrap, inputs)))
    if (keys.offset, keys.base) != position:
        raise InvalidValueError(op.name, "run draws random numbers and keeps them for derive; pass them as an input")


def _has_keyword_grad(method: Callable[..., Any]) -> bool:
    parameter = inspect.signature(method).parameters.get("grad")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _on_host(types: Sequence[Type], *arguments: Any) -> list[Any]:
    *values, method = arguments
    results = [to_host(node) for node in method([as_node(x, None, CPU) for x in values])]
    if [(x.shape, x.dtype) for x in results] != [array_type[:2] for array_type in types]:
        raise InvalidValueError(method.op.name, "the shape and dtype of the result must not depend on the values")
    return results


def _no_second_order(op: Any, *partials: Any) -> Any:
    raise TraceError(op.params[0].op.name, "derive reads values, so it has no derivative; write it with nuvec's ops")


# A method that reads values, as NumPy code does, is called each time that it runs. params: (a _Method,).
PYTHON: Primitive = Primitive(
    "python",
    multi=True,
    host=_on_host,
    jvp=_no_second_order,
    vjp=_no_second_order,
    batch=lambda op: map_examples(PYTHON, op),
    unsaved_as="the derivative of a NumPy Op",
)


def _traced_or_called(method: _Method, inputs: Nodes) -> Recording:
    types = [x.type for x in inputs]
    try:
        return trace(method.op.name, types, method)
    except TraceError:
        results = types[:-1] if method.derives else [_result_type(method, inputs)]
        return trace(method.op.name, types, lambda nodes: outputs(apply_multi(PYTHON, nodes, (method,), results)))


@context.restoring
def _result_type(method: _Method, inputs: Nodes) -> Type:
    """From a trial, on ones if the inputs have no values yet."""
    is_traced = any(scope.abstract for x in inputs for scope in x.scopes)
    with np.errstate(all="ignore"), context.holding("recorder", None):
        trial = [as_node(np.ones(x.shape, x.dtype) if is_traced else to_host(x), None, CPU) for x in inputs]
        shape, dtype, _ = method(trial)[0].type
    return Type(shape, dtype, inputs[0].device)


def _pull_back(method: _Method, arguments: Nodes, cotangents: Nodes, results: Nodes) -> Nodes:
    tape, captured, _ = _traced_or_called(method, [*arguments, *cotangents])
    return tape.replay([*arguments, *cotangents, *captured])


@attrs.frozen(eq=False)
class OpRules(Rules):
    """Equal for equal ops."""

    run: _Method = attrs.field(kw_only=True)
    settings: Settings = attrs.field(kw_only=True)  # under which `run` was traced

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpRules) and (self.run, self.arguments) == (other.run, other.arguments)

    def __hash__(self) -> int:
        return hash(self.run)


def bind_op(op: Op, inputs: Nodes) -> Node:
    op = copy.copy(op)  # `derive` runs later, when the caller may have changed theirs
    settings = settings_of(op)
    # A cached program may run an equal op in place of this one, so mutable attributes compare by identity.
    key = type(op), freeze(settings, []), *(id(value) for value in settings.values() if not is_immutable(value))
    run = _Method(op, key, False, set())
    tape, captured, _ = _traced_or_called(run, inputs)
    vjp = partial(_pull_back, attrs.evolve(run, derives=True))
    rules = OpRules(op.name, len(inputs), type(op), vjp=vjp, run=run, settings=context.settings)
    return outputs(bind_custom(tape, rules, [*inputs, *captured]))[0]

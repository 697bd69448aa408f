"""Gradients for a model that the loss closes over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from nuvec import tree
from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.transforms.derivatives import follow, value_aux_and_grad
from nuvec._frontend.trees.fields import define
from nuvec.nn.module import Module

P = ParamSpec("P")
R = TypeVar("R")


def _lending(nodes: list[tuple[Array, Node]], function: Callable[[], Any]) -> Any:
    """The handles have these nodes during the call. No trace sees that as a change, nor what the function writes."""
    writes = {} if context.recorder is None else context.recorder.writes

    def write(states: list[tuple[Array, Node, Any]]) -> None:
        for handle, own, written in states:
            handle._node = own
            writes.pop(id(handle), None)
            if written is not None:
                writes[id(handle)] = written

    lent = [(x, node, None) if Array._peek(x) is x._node else (x, x._node, (x, node)) for x, node in nodes]
    before = [(x, x._node, writes.get(id(x))) for x, _ in nodes]
    try:
        write(lent)
        result = function()
        write(before)  # in the `try`, since Ctrl-C could cut a `finally`
    except BaseException:
        write(before)
        raise
    return result


@define
class _ValueAndGrad:
    """A tree rather than a closure, so that a compiled function that names it counts the model as an argument."""

    model: Module
    fn: Callable[..., Any]

    def __call__(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        def loss(followed: Module) -> tuple[Any, Any]:
            leaves = zip(tree.leaves(self.model), tree.leaves(followed), strict=True)
            # The model's parameters get the nodes of the followed copy, and the copy gets the model's changes.
            lent = [
                (own, x, (x if isinstance(own, Param) else own)._peek()) for own, x in leaves if isinstance(own, Array)
            ]

            def run() -> Any:
                result = self.fn(*args, **options)
                for own, copied, node in lent:
                    if own._peek() is not node:
                        copied._write(own._peek())
                return result

            result = _lending([(own, node) for own, _, node in lent], run)
            return result[0] if isinstance(result, tuple | list) else result, result

        # A module's Python floats are its settings, so they stay as they are in the gradient.
        _, result, grads = value_aux_and_grad(follow("nn.value_and_grad", loss, 0, True, [self.model], {}, numbers=()))
        return result, grads


def value_and_grad(model: Module, fn: Callable[P, R]) -> Callable[P, tuple[R, Any]]:
    """A function that gives `fn(*args)` and its gradient for the trainable parameters of `model`, as a like model.

    `fn` gets at the model as an argument or a closure variable. It returns the loss, or a tuple that starts with it.

    >>> model = nn.Linear(2, 1)
    >>> loss, grads = nn.value_and_grad(model, lambda x: model(x).sum())(nv.array([3.0, 4.0]))
    >>> grads.weight
    Param([[3., 4.]], dtype=float32)
    """
    if not isinstance(model, Module):
        raise InvalidTypeError("nn.value_and_grad", f"takes a module and then a function, not a {type(model).__name__}")
    require_callable(fn, "nn.value_and_grad")
    return _ValueAndGrad(model, fn)

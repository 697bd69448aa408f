"""Gradients for a model that the loss closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nuvec import tree
from nuvec.arrays.array import Array, Param
from nuvec.base.context import context
from nuvec.base.errors import InvalidTypeError
from nuvec.graph.node import Node
from nuvec.nn.module import Module
from nuvec.structure.fields import define
from nuvec.transforms import derivatives
from nuvec.transforms.followed import require_callable


@contextmanager
def _holding(handle: Array, node: Node) -> Iterator[None]:
    """The handle has this node during the block. No trace sees that as a change, nor what the block writes to it."""
    own, writes = handle._node, {} if context.recorder is None else context.recorder.writes
    written = writes.get(id(handle))
    is_recorded = Array._peek(handle) is not own
    if is_recorded:
        writes[id(handle)] = handle, node
    else:
        handle._node = node
    try:
        yield
    finally:
        handle._node = own
        writes.pop(id(handle), None)
        if written is not None:
            writes[id(handle)] = written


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
            with ExitStack() as stack:
                for own, _, node in lent:
                    stack.enter_context(_holding(own, node))
                result = self.fn(*args, **options)
                for own, copied, node in lent:
                    if own._peek() is not node:
                        copied._write(own._peek())
            return result[0] if isinstance(result, tuple | list) else result, result

        (_, result), grads = derivatives.value_and_grad(loss, has_aux=True)(self.model)
        return result, grads


def value_and_grad(model: Module, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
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

"""Gradients for a model that the loss closes over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nuvec import tree
from nuvec.arrays.array import Array, Param
from nuvec.base.errors import InvalidTypeError
from nuvec.nn.module import Module
from nuvec.transforms import derivatives
from nuvec.transforms.followed import require_callable


def value_and_grad(model: Module, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `fn(*args)` and its gradient for the trainable parameters of `model`, as a like model.

    `fn` gets at the model as an argument or a closure variable. It returns the loss, or a tuple that starts with it.
    """
    if not isinstance(model, Module):
        raise InvalidTypeError("nn.value_and_grad", f"takes a module and then a function, not a {type(model).__name__}")
    require_callable(fn, "nn.value_and_grad")

    @functools.wraps(fn, updated=())
    def both(*args: Any, **options: Any) -> tuple[Any, Any]:
        def loss(followed: Module) -> tuple[Any, Any]:
            # The model's own handles stand in for the followed copy's during the call, then pass their changes on.
            pairs = [
                pair for pair in zip(*map(tree.leaves, (model, followed)), strict=True) if isinstance(pair[0], Array)
            ]
            before = [own._peek() for own, _ in pairs]
            lent = [stand_in._peek() if isinstance(own, Param) else own._peek() for own, stand_in in pairs]
            try:
                for (own, _), node in zip(pairs, lent, strict=True):
                    if own._peek() is not node:
                        own._write(node)
                result = fn(*args, **options)
                for (own, stand_in), node in zip(pairs, lent, strict=True):
                    if own._peek() is not node:
                        stand_in._write(own._peek())
            finally:
                for (own, _), node in zip(pairs, before, strict=True):
                    if own._peek() is not node:
                        own._write(node)
            return result[0] if isinstance(result, tuple | list) else result, result

        (_, result), grads = derivatives.value_and_grad(loss, has_aux=True)(model)
        return result, grads

    return both

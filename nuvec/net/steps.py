"""The parts of a net's gradient step. All nets share their compiled forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec import ops, tree
from nuvec.arrays.array import Array
from nuvec.base.errors import InvalidValueError
from nuvec.control.lists import pick
from nuvec.optim.leaves import is_trained
from nuvec.structure.flat import Flat
from nuvec.transforms.compiling.decorators import compile
from nuvec.transforms.derivatives import value_and_grad


def are_weights(flat: Flat) -> list[bool]:
    return list(map(is_trained, flat.leaves, flat.in_module))


def add_sample(net: Callable[[Any], Any], sample: Any, total: list[Array] | None) -> list[Array]:
    """The loss and the weights' gradients, added to those so far."""

    def loss_of(net: Callable[[Any], Any]) -> Any:
        loss = net(sample)
        if not isinstance(loss, Array) or loss.shape:
            raise InvalidValueError("apply_gradient_step", "the net must give a loss; see add_square_loss()")
        return loss

    flat = Flat(net, "apply_gradient_step")

    def by_leaves(leaves: list[Any]) -> Any:  # Python floats in the net are settings, and get no gradient
        copy = flat.rebuilt([leaf._peek() for leaf in leaves])
        loss = loss_of(copy)
        for leaf, after in zip(leaves, tree.leaves(copy), strict=True):
            if after._peek() is not leaf._peek():
                leaf._write(after._peek())
        return loss

    loss, grads = value_and_grad(by_leaves)(flat.leaves)
    terms = [loss, *map(ops.array, pick(grads, are_weights(flat)))]
    return terms if total is None else [before + term for before, term in zip(total, terms, strict=True)]


def _moved(weights: list[Array], grads: list[Array], rate: Array) -> list[Array]:
    return [w + ops.asarray(rate, w.dtype, device=w.device) * g for w, g in zip(weights, grads, strict=True)]


compiled_step, compiled_move = compile(add_sample)._unasked(), compile(_moved)._unasked()

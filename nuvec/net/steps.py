"""The parts of a net's gradient step. All nets share their compiled forms."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nuvec import tree
from nuvec._core.base.dtypes import is_half
from nuvec._core.base.errors import InvalidValueError, TraceError, TreeError
from nuvec._core.control.lists import pick
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.checks import Before
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.compiling.compiled import Compiled, compile
from nuvec._frontend.transforms.derivatives import value_and_grad
from nuvec._frontend.trees.flat import Flat
from nuvec._runtime.cache import LARGE_ENTRY, entry_for
from nuvec.nn.checks import widened
from nuvec.optim.leaves import is_trained
from nuvec.optim.precision import master_value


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


def _moved(weights: list[Array], masters: list[Array | None], grads: list[Array], rate: Array) -> list[Array]:
    wide = [
        widened(w) if master is None else master_value(w, master) for w, master in zip(weights, masters, strict=True)
    ]
    return [w + ops.asarray(rate, w.dtype, device=w.device) * g for w, g in zip(wide, grads, strict=True)]


def _quietly_compiled(f: Callable[..., Any]) -> Compiled:
    compiled = compile(f)
    compiled._has_warned = True  # all nets share it, so many traces are no sign of a fault
    return compiled


_compiled_step, _compiled_move = _quietly_compiled(add_sample), _quietly_compiled(_moved)
_masters: dict[int, Array] = {}  # float32 copies of half-float weights, by their ids


def moved(weights: list[Array], grads: list[Array], rate: Array) -> list[Array]:
    """The weights after a step. Steps that are too small for a half float add up in its copy."""
    values: list[Array] = _compiled_move(weights, [_masters.get(id(weight)) for weight in weights], grads, rate)
    for weight, value in zip(weights, values, strict=True):
        if is_half(weight.dtype):
            if id(weight) not in _masters:
                weakref.finalize(weight, _masters.pop, id(weight), None)
            _masters[id(weight)] = value
    return values


def sample_adder(net: Callable[[Any], Any]) -> Callable[[Any, list[Array] | None], list[Array]]:
    """`add_sample`, compiled once it is hot and a plain run has shown that the net keeps no Python state."""
    stateless, may_compile = entry_for(("net", Flat(net, "apply_gradient_step").structure), LARGE_ENTRY), True

    def add(sample: Any, total: list[Array] | None) -> list[Array]:
        nonlocal may_compile
        if may_compile and not stateless.value and stateless.is_hot():
            before = Before(Discovery().run([("net", net)]))
            total = add_sample(net, sample, total)
            may_compile = stateless.value = not before.written()
            return total
        if may_compile and stateless.value:
            try:
                return _compiled_step(net, sample, total)  # type: ignore[no-any-return]
            except (TraceError, TreeError):  # it reads values or changes itself; a true fault comes up again
                may_compile = False
        return add_sample(net, sample, total)

    return add

"""`cond`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType
from nuvec._core.base.errors import Error
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.primitive import Nodes
from nuvec._core.primitives.sources import zeros
from nuvec._frontend.arrays.array import ArrayLike
from nuvec._frontend.transforms.bodies import (
    NUMBERS,
    Body,
    as_predicate,
    body_device,
    call_on_copy,
    failed_like,
    in_order_of,
    leaf_nodes,
    require_same_structure,
    require_same_types,
    results_of,
    trace_body,
    without_rebinding,
)
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.keys import key_source, position_type
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec._frontend.trees.flat import Flat

_DISAGREE = (
    "the branches must agree in structure, shapes and dtypes, but at {} the true one gives {} and the false one {}"
)


class _Side:
    def __init__(self, function: Callable[[], Any], device: Device, dtypes: Sequence[DType] = ()) -> None:
        def traced(_: Nodes) -> Nodes:
            self.result = Flat(function(), "cond", numbers=NUMBERS)
            return leaf_nodes(self.result, device, dtypes)

        self._function, self._device = function, device
        found = Discovery().run([("self", function)])
        self.body: Body = without_rebinding("cond", found, lambda: trace_body("cond", device, [], traced))
        self.types = self.body.recording.tape.output_types[1:]

    def agreeing_with(self, other: _Side) -> _Side:
        """This side with its Python numbers in the other's dtypes."""
        triples = zip(self.result.leaves, self.types, other.types, strict=True)
        if any(type(leaf) in NUMBERS and own.dtype is not theirs.dtype for leaf, own, theirs in triples):
            return _Side(self._function, self._device, [kind.dtype for kind in other.types])
        return self


def cond(pred: ArrayLike, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` holds, else `false_fun(*operands)`.

    Both are traced, each on its own copy of the operands, and only one runs, for each example under `vmap` too.

    >>> nv.cond(nv.array(True), lambda x: x + 1, lambda x: x - 1, nv.array(5.0))
    array(6., dtype=float32)
    """
    require_callable(true_fun, "cond")
    require_callable(false_fun, "cond")
    try:
        return _cond(pred, true_fun, false_fun, Flat(operands, "cond"))
    except Error as error:
        if not error.is_inherited:
            raise
        return failed_like(eval_shape(true_fun, *operands), error)


def _cond(pred: ArrayLike, true_fun: Callable[..., Any], false_fun: Callable[..., Any], operands: Flat) -> Any:
    device = body_device((pred, operands.leaves))
    predicate, nodes = as_predicate("cond", pred, device), leaf_nodes(operands, device)
    if_true = _Side(lambda: call_on_copy(true_fun, operands, nodes), device)
    if_false = _Side(lambda: in_order_of(if_true.result.structure, call_on_copy(false_fun, operands, nodes)), device)
    require_same_structure("cond", if_true.result, if_false.result, _DISAGREE)
    if_true = if_true.agreeing_with(if_false)
    if_false = if_false.agreeing_with(if_true)
    require_same_types("cond", if_true.result, if_true.types, if_false.types, _DISAGREE)

    keys, bodies = key_source(), (if_true.body, if_false.body)
    draws = any(body.draws for body in bodies)
    position = keys.position(device) if draws else zeros(position_type(device))
    position, *results = results_of(bind_branch(predicate, [position], [body.recording for body in bodies]))
    if bodies[0].distance is not None and bodies[0].distance == bodies[1].distance:
        keys.advance(bodies[0].distance)
    else:
        keys.move_to(position)
    return if_true.result.rebuilt(results)

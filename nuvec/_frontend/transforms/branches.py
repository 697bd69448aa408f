"""`cond` and `switch`: all branches are traced, and one runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nuvec._core.base.checks import as_list, require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, is_inexact
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Recording, trace
from nuvec._core.primitives.sources import zeros
from nuvec._frontend.arrays.array import ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted_dtype
from nuvec._frontend.transforms.bodies import (
    NUMBERS,
    Body,
    as_predicate,
    body_device,
    call_on_copy,
    in_order_of,
    leaf_nodes,
    or_failed,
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

Function = Callable[..., Any]
IsBefore = Callable[[int], Node]  # whether the chosen branch comes before the one of this number


class _Side:
    def __init__(self, name: str, function: Callable[[], Any], device: Device, dtypes: Sequence[DType] = ()) -> None:
        def traced(_: Nodes) -> Nodes:
            self.result = Flat(function(), name, numbers=NUMBERS)
            return leaf_nodes(self.result, device, dtypes)

        self._again = partial(_Side, name, function, device)
        found = Discovery().run([("self", function)])
        self.body: Body = without_rebinding(name, found, lambda: trace_body(name, device, [], traced))
        self.types = self.body.recording.tape.output_types[1:]

    def with_numbers_in(self, dtypes: Sequence[DType]) -> _Side:
        triples = zip(self.result.leaves, self.types, dtypes, strict=True)
        fits = all(leaf.__class__ not in NUMBERS or own.dtype is dtype for leaf, own, dtype in triples)
        return self if fits else self._again(dtypes)


def _shared_dtype(sides: Sequence[_Side], place: int) -> DType:
    """Python numbers take the dtype of the arrays that other branches give there."""
    arrays = [side for side in sides if side.result.leaves[place].__class__ not in NUMBERS]
    return promoted_dtype([side.types[place].dtype for side in arrays or sides], ())


def _agreeing_sides(
    functions: Sequence[Function], labels: Sequence[str], operands: Flat, device: Device
) -> list[_Side]:
    name, nodes = operands.op_name, leaf_nodes(operands, device)
    first = _Side(name, lambda: call_on_copy(functions[0], operands, nodes), device)

    def in_first_order(f: Function) -> Any:
        return in_order_of(first.result.structure, call_on_copy(f, operands, nodes))

    sides = [first, *(_Side(name, partial(in_first_order, f), device) for f in functions[1:])]
    rule = "the branches must agree in structure, shapes and dtypes"
    sentences = [f"{rule}, but at {{}} {labels[0]} gives {{}} and {label} {{}}" for label in labels]
    for side, sentence in zip(sides, sentences, strict=True):
        require_same_structure(name, first.result, side.result, sentence)
    dtypes = [_shared_dtype(sides, place) for place in range(len(first.types))]
    sides = [side.with_numbers_in(dtypes) for side in sides]
    for side, sentence in zip(sides, sentences, strict=True):
        require_same_types(name, first.result, sides[0].types, side.types, sentence)
    return sides


def _bisected(is_before: IsBefore, bodies: Sequence[Body], numbers: range, inputs: Nodes) -> list[Node]:
    """Runs the chosen one of these bodies, after a binary search."""

    def recording(half: range) -> Recording:
        if len(half) == 1:
            return bodies[half[0]].recording
        return trace("switch", [x.type for x in inputs], partial(_bisected, is_before, bodies, half))

    lower, upper = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return results_of(bind_branch(is_before(upper[0]), inputs, [recording(lower or upper), recording(upper)]))


def _run_one(is_before: IsBefore, sides: Sequence[_Side], device: Device) -> Any:
    keys, bodies = key_source(), [side.body for side in sides]
    position = keys.position(device) if any(body.draws for body in bodies) else zeros(position_type(device))
    position, *results = _bisected(is_before, bodies, range(len(bodies)), [position])
    distance = bodies[0].distance
    if distance is not None and all(body.distance == distance for body in bodies):
        keys.advance(distance)
    else:
        keys.move_to(position)
    return sides[0].result.rebuilt(results)


def cond(pred: ArrayLike, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred` holds, else `false_fun(*operands)`.

    Both are traced, each on its own copy of the operands, and only one runs, for each example under `vmap` too.

    >>> nv.cond(nv.array(True), lambda x: x + 1, lambda x: x - 1, nv.array(5.0))
    array(6., dtype=float32)
    """
    require_callable(true_fun, "cond")
    require_callable(false_fun, "cond")
    flat = Flat(operands, "cond")

    def run() -> Any:
        device = body_device((pred, flat.leaves))
        predicate = as_predicate("cond", pred, device)
        sides = _agreeing_sides((true_fun, false_fun), ("the true one", "the false one"), flat, device)
        return _run_one(lambda _: predicate, sides, device)

    return or_failed(run, lambda: eval_shape(true_fun, *operands))


def switch(index: ArrayLike, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`. An index out of range picks the first or the last branch, as in JAX.

    All are traced, as by `cond`, and only one runs.

    >>> nv.switch(nv.array(2), [nv.sin, nv.cos, nv.square], nv.array(3.0))
    array(9., dtype=float32)
    """
    functions, flat = as_list(branches, "branches", "switch"), Flat(operands, "switch")
    if not functions:
        raise InvalidValueError("switch", "needs at least one branch")
    for f in functions:
        require_callable(f, "switch")

    def run() -> Any:
        device = body_device((index, flat.leaves))
        with errors_of("switch"):
            chosen = wrap(as_node(index, None, device))
        if chosen.shape or is_inexact(chosen.dtype):
            raise InvalidTypeError("switch", f"the index must be an integer of shape (), not {chosen._type}")
        sides = _agreeing_sides(functions, [f"branch {number}" for number in range(len(functions))], flat, device)
        return _run_one(lambda number: (chosen < number)._read(), sides, device)

    return or_failed(run, lambda: eval_shape(functions[0], *operands))

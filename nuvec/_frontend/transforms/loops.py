"""Loops that are traced once and run as native code. Python numbers in a carry become arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, bool_, int64, is_integer, promote
from nuvec._core.base.errors import Error, Failure, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.control.lists import split
from nuvec._core.control.loop import Loop, bind_loop, captured_first, loop_of, trip_count
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import is_zeros, zeros
from nuvec._core.walks.batching import example_types
from nuvec._frontend.arrays.arguments import as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.transforms.bodies import (
    NUMBERS,
    as_predicate,
    body_device,
    call_on_copy,
    failed_like,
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
from nuvec._frontend.transforms.captures.host_random import without_host_draws
from nuvec._frontend.transforms.keys import key_source, position_type
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._frontend.trees.hidden import refuse_hidden_batch

_CARRY_CHANGED = "the carry must keep its structure, shapes and dtypes, but at {} it goes in as {} and comes out as {}"


class _Carry:
    """The user's carry, in which a Python number takes the dtype that the body turns it into."""

    def __init__(self, name: str, init: Any, device: Device) -> None:
        self.name, self.device, self.flat = name, device, Flat(init, name, numbers=NUMBERS)
        self.nodes = leaf_nodes(self.flat, device)

    def returned(self, tree: Any) -> list[Node]:
        flat = Flat(in_order_of(self.flat.structure, tree), self.name, numbers=NUMBERS)
        require_same_structure(self.name, self.flat, flat, _CARRY_CHANGED)
        return leaf_nodes(flat, self.device, [node.dtype for node in self.nodes])

    def settles(self, returned: Sequence[Type]) -> bool:
        """False if numbers had to change dtype, so that the body must be traced again."""
        dtypes: list[DType | None] = [array_type.dtype for array_type in returned]
        adapted = leaf_nodes(self.flat, self.device, dtypes)
        for position, (old, new) in enumerate(zip(self.nodes, adapted, strict=True)):
            is_first_guess = old.dtype is as_node(self.flat.leaves[position]).dtype
            if old.dtype is not new.dtype and (is_first_guess or promote(old.dtype, new.dtype) is new.dtype):
                self.nodes = adapted
                return False
        require_same_types(self.name, self.flat, [node.type for node in self.nodes], returned, _CARRY_CHANGED)
        return True


def _run_loop(
    carry: _Carry,
    like: Loop,
    own: Callable[[], Nodes],
    own_types: Sequence[Type],
    xs: Nodes,
    step: Callable[[Nodes, Any, Nodes], tuple[Nodes, Any, Nodes]],
    count: Node | None = None,
) -> tuple[Any, list[Node]]:
    """`step(own, carry, rows)` gives (own, carry, rows), where `own` is what the loop itself carries."""

    def traced(nodes: list[Node]) -> Nodes:
        inner, user, rows = split(nodes, len(own_types), len(carry.nodes))
        inner_out, tree, rows_out = step(inner, carry.flat.rebuilt(user), rows)
        return [*inner_out, *carry.returned(tree), *rows_out]

    found = Discovery().run([("self", step)], dict.fromkeys(map(type, carry.flat.objects)))
    for _ in range(len(carry.nodes) * 2 + 1):
        types = [*own_types, *(node.type for node in carry.nodes), *example_types(xs, [True] * len(xs))]
        trace = partial(trace_body, carry.name, carry.device, types, traced)
        checked = partial(without_rebinding, carry.name, found, trace)
        (tape, captured, _), draws, distance = without_host_draws(carry.name, found, checked)
        if carry.settles(tape.output_types[1 + len(own_types) :][: len(carry.nodes)]):
            break
    else:
        raise InvalidTypeError(carry.name, "the dtypes of the carry's numbers never settle; make them arrays")

    keys, initial = key_source(), [*own(), *carry.nodes]
    position = keys.position(carry.device) if draws else zeros(position_type(carry.device))
    body = captured_first(_position_after(tape, len(own_types)), len(captured))
    initial.insert(len(own_types), position)
    loop = like._replace(body=body, consts=len(captured), carries=len(initial))
    count = count or trip_count(like.length or 0, carry.device)
    results = results_of(bind_loop(loop, count, [*captured, *initial, *xs]))
    _, (position,), final, ys = split(results, len(own_types), 1, len(carry.nodes))
    if draws and distance is not None and not (like.is_while or like.is_partial):
        keys.advance(distance * (like.length or 0))
    elif draws:
        keys.move_to(position)
    return carry.flat.rebuilt(final), ys


def _position_after(tape: Tape, count: int) -> Tape:
    """Move the random position behind the next `count` inputs and outputs."""
    tape = tape.with_outputs([*tape.outputs[1 : count + 1], tape.outputs[0], *tape.outputs[count + 1 :]])
    return tape.with_inputs([*range(1, count + 1), 0, *range(count + 1, len(tape.input_types))])


def _scan_length(length: Any, flat: Flat, nodes: Nodes) -> int:
    with errors_of("scan"):
        lengths = {} if length is None else {"length": as_shape(as_int(length, "length"))[0]}
    for path, node in zip(flat.paths, nodes, strict=True):
        if not node.shape:
            raise InvalidValueError("scan", f"xs has shape () at {shown(path)}, so there is no axis to scan")
        lengths[f"xs at {shown(path)}"] = node.shape[0]
    if not lengths:
        raise InvalidValueError("scan", "give xs or length; a list or range of numbers counts only as nv.array(xs)")
    first = next(iter(lengths.values()))
    if any(size != first for size in lengths.values()):
        found = ", ".join(f"{where} is {size}" for where, size in lengths.items())
        raise InvalidValueError("scan", f"the lengths must agree, but {found}")
    return first


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`, and give the last carry and the stacked ys.

    `unroll` is accepted as in JAX and changes nothing.

    >>> nv.scan(lambda total, x: (total + x, total), 0, nv.arange(4))
    (array(6, dtype=int64), array([0, 0, 1, 3], dtype=int64))
    """
    require_callable(f, "scan")
    return partial_scan(f, init, xs, None, length=length, reverse=reverse)


def partial_scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    count: Array | None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`scan` over the first `count` rows, of which there must be as many. The other rows of ys are zero."""
    device, flat_xs = body_device((init, xs)), Flat((xs,), "scan")
    labelled_xs = Flat(xs, "scan")
    refuse_hidden_batch(labelled_xs, labelled_xs.structure)
    emitted: list[Flat] = []

    def step(own: Nodes, carry: Any, rows: Nodes) -> tuple[Nodes, Any, Nodes]:
        result = call_on_copy(partial(f, carry), flat_xs, rows)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidTypeError("scan", f"the function must return (carry, y), not a {type(result).__name__}")
        emitted.append(Flat(result[1], "scan", numbers=NUMBERS))
        return own, result[0], leaf_nodes(emitted[-1], device)

    try:
        x_nodes = leaf_nodes(flat_xs, device)
        like = loop_of(_scan_length(length, labelled_xs, x_nodes), reverse=bool(reverse))
        like, trips = like._replace(is_partial=count is not None), None if count is None else count._read()
        final, ys = _run_loop(_Carry("scan", init, device), like, list, [], x_nodes, step, trips)
    except Error as error:
        if not error.is_inherited:
            raise
        return failed_like(init, error), failed_like(eval_shape(f, *failed_like((init, xs), error))[1], error)
    return final, emitted[-1].rebuilt(ys)


def while_scan(
    test: Callable[[Any], Array], f: Callable[[Any], tuple[Any, Any]], init: Any, length: int, *, clears: bool = True
) -> tuple[Any, Any]:
    """`carry, y = f(carry)` while `test(carry)` holds, at most `length` times. See `Loop` for the other rows of ys."""
    carry, emitted = _Carry("scan", init, body_device(init)), list[Flat]()
    counter = Type((), int64, carry.device)

    def own(tree: Any, steps: Node) -> Nodes:
        return ew.bitwise_and(test(tree)._read(), ew.less(steps, length)), steps

    def step(inner: Nodes, tree: Any, rows: Nodes) -> tuple[Nodes, Any, Nodes]:
        tree, y = f(tree)
        emitted.append(Flat(y, "scan"))
        return own(tree, ew.add(inner[1], 1)), tree, leaf_nodes(emitted[-1], carry.device)

    like, own_types = loop_of(length, is_while=True)._replace(clears=clears), [counter.with_dtype(bool_), counter]
    final, ys = _run_loop(carry, like, lambda: own(init, zeros(counter)), own_types, [], step)
    return final, emitted[-1].rebuilt(ys)


def _while(
    carry: _Carry, test: Callable[[Array, Any], Any], body: Callable[[Array, Any], Any], max_steps: int | None
) -> Any:
    """`test` and `body` take the number of steps so far, and the carry."""
    name, device = carry.name, carry.device
    with errors_of(name):
        max_steps = None if max_steps is None else min(as_int(max_steps, "max_steps"), sys.maxsize)
    if max_steps is not None and max_steps < 0:
        raise InvalidValueError(name, f"max_steps must not be negative, but is {max_steps}")
    counter = Type((), int64, device)
    problem = "the loop has not ended after max_steps={} steps; allow more"
    failure = Failure(InvalidValueError, name, problem, user_line())

    def own(nodes: Nodes, steps: Node) -> Nodes:
        goes_on = as_predicate(name, test(wrap(steps), carry.flat.rebuilt(nodes)), device)
        if max_steps is not None and not (max_steps and is_zeros(steps)):  # the first step needs no check
            is_allowed = ew.less(steps, max_steps)
            valid = ew.bitwise_or(is_allowed, ew.invert(goes_on))
            goes_on = ew.check(ew.bitwise_and(goes_on, is_allowed), valid, steps, failure)
        return goes_on, steps

    def step(inner: Nodes, tree: Any, rows: Nodes) -> tuple[Nodes, Any, Nodes]:
        result = body(wrap(inner[1]), tree)
        nodes = carry.returned(result)
        if [node.shape for node in nodes] != [node.shape for node in carry.nodes]:  # reported before `test` trips on it
            require_same_types(name, carry.flat, [x.type for x in carry.nodes], [x.type for x in nodes], _CARRY_CHANGED)
        return own(nodes, ew.add(inner[1], 1)), result, rows

    like, own_types = loop_of(max_steps, is_while=True), [counter.with_dtype(bool_), counter]
    return _run_loop(carry, like, lambda: own(carry.nodes, zeros(counter)), own_types, [], step)[0]


def while_loop(
    cond_fun: Callable[[Any], ArrayLike], body_fun: Callable[[Any], Any], init_val: Any, max_steps: int | None = None
) -> Any:
    """Run `value = body_fun(value)` while `cond_fun(value)` holds.

    Reverse mode needs `max_steps`, and reserves memory for that many. A loop that would take more raises an error.

    >>> nv.while_loop(lambda x: x < 100, lambda x: x * 2, 1.0)
    array(128., dtype=float32)
    """
    require_callable(cond_fun, "while_loop")
    require_callable(body_fun, "while_loop")

    def run() -> Any:
        carry = _Carry("while_loop", init_val, body_device(init_val))
        return _while(carry, lambda _, value: cond_fun(value), lambda _, value: body_fun(value), max_steps)

    return or_failed(run, lambda: init_val)


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Array, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
    max_steps: int | None = None,
) -> Any:
    """Run `value = body_fun(i, value)` for each `i` from `lower` up to but without `upper`.

    If a bound is an array, this is a `while_loop`, and reverse mode needs `max_steps`.

    >>> nv.fori_loop(0, 4, lambda i, total: total + i, 0)
    array(6, dtype=int64)
    """
    require_callable(body_fun, "fori_loop")
    return or_failed(lambda: _fori(lower, upper, body_fun, init_val, max_steps), lambda: init_val)


def _fori(lower: Any, upper: Any, body: Callable[[Array, Any], Any], init: Any, max_steps: int | None) -> Any:
    carry = _Carry("fori_loop", init, body_device((lower, upper, init)))
    with errors_of("fori_loop"):
        start, stop = promoted((lower, upper), device=carry.device)
    if start.shape or stop.shape or not is_integer(start.dtype):
        found = f"{start.type} and {stop.type}"
        raise InvalidTypeError("fori_loop", f"the bounds must be integers of shape (), not {found}")

    def index(steps: Array) -> Array:
        return wrap(start) + steps.astype(start.dtype)

    def step(own: Nodes, value: Any, rows: Nodes) -> tuple[Nodes, Any, Nodes]:
        return [ew.add(own[0], 1)], body(wrap(own[0]), value), rows

    if isinstance(lower, Array) or isinstance(upper, Array):
        return _while(carry, lambda n, _: index(n) < wrap(stop), lambda n, value: body(index(n), value), max_steps)
    like = loop_of(min(max(as_int(upper, "upper") - as_int(lower, "lower"), 0), sys.maxsize))
    return _run_loop(carry, like, lambda: [start], [start.type], [], step)[0]

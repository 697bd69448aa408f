"""Turns a tape into JSON and back, with the entries of the ops that hold tapes or rules."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.base.errors import Error, FileError, InvalidValueError
from nuvec._core.control.branch import BRANCH, bind_branch
from nuvec._core.control.checkpoint import BARRIER, CHECKPOINT, bind_checkpoint
from nuvec._core.control.custom import CUSTOM
from nuvec._core.control.foreign import CALLBACK, EXCHANGE, USER_KERNEL
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, Loop, build_loop, loop_of, trip_count
from nuvec._core.control.once import KNOWN, ONCE
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.graph.variables import ALIAS
from nuvec._core.primitives.views import ENTER, TRANSFER
from nuvec._frontend.arrays.array import wrap
from nuvec._frontend.files.contents import is_plain, tupled
from nuvec._frontend.ode.interval import ADJOINT, INTERVAL
from nuvec.autograd import user_ops
from nuvec.autograd.saved import array_ops, element_ops, library_ops  # noqa: F401  # they add their entries
from nuvec.autograd.saved.fields import Fields, require, require_size
from nuvec.autograd.saved.ode_ops import built_adjoint, built_interval, ode_fields
from nuvec.autograd.saved.vocabulary import (
    BY_NAME,
    BY_PRIMITIVE,
    GUARD,
    MANY,
    entry,
    guarded,
    require_alike,
    require_type,
)
from nuvec.random import gamma_family

MAX_DEPTH = 16
LEFT_OUT = (ALIAS, ENTER, GUARD, TRANSFER)  # they give their input, and a file has no devices
REFUSED = {CALLBACK: "a callback", USER_KERNEL: "a kernel", user_ops.PYTHON: "the derivative of a NumPy Op"}
REFUSED |= dict.fromkeys((EXCHANGE, KNOWN, ONCE), "a collective")
_depth: ContextVar[int] = ContextVar("bodies being read", default=0)


def _cannot_save(what: str) -> InvalidValueError:
    fix = "a file holds only nuvec's ops and subclasses of autograd.Op, by name"
    return InvalidValueError("Graph.save", f"the graph holds {what}, which cannot be saved; {fix}")


def described(tape: Tape) -> dict[str, Any]:
    numbers, nodes = list(range(len(tape.input_types))), []
    count = len(numbers)
    for op in tape.equations:
        inputs = [numbers[variable] for variable in op.inputs]
        if op.prim in LEFT_OUT:
            numbers += inputs
            continue
        if op.prim is CUSTOM:
            name, inputs, fields = _custom_fields(op, inputs)
        elif (found := BY_PRIMITIVE.get(op.prim)) is not None:
            name, fields = found.name, found.describe(op)
        else:
            raise _cannot_save(REFUSED.get(op.prim, f"the op {op.prim.name}"))
        nodes.append({"op": name, "inputs": inputs, **fields})
        numbers += range(count, count := count + len(op.types))
    return {"nodes": nodes, "outputs": [numbers[variable] for variable in tape.outputs]}


def built(body: Any, inputs: Nodes) -> list[Node]:
    """The outputs of a body, on the given nodes."""
    require(_depth.get() <= MAX_DEPTH, f"bodies are nested past the limit of {MAX_DEPTH}")
    fields, values, token = Fields(body), list(inputs), _depth.set(_depth.get() + 1)
    try:
        for place, node in enumerate(fields.take("nodes", list)):
            values += _results(place, node, values)
    finally:
        _depth.reset(token)
    results = _referred(fields.take("outputs", list), values)
    fields.finish()
    return results


def _referred(numbers: list[Any], values: Nodes) -> list[Node]:
    for number in numbers:
        if type(number) is not int or not 0 <= number < len(values):
            problem = f"it refers to value {reprlib.repr(number)}, but only {len(values)} come before"
            raise FileError("", f"{problem}, so the graph has a cycle or lacks a node")
    return [values[number] for number in numbers]


def _results(place: int, node: Any, values: Nodes) -> Nodes:
    name = "?"
    try:
        fields = Fields(node)
        name = fields.text("op")
        require(name in BY_NAME, "this is an unknown op; if a newer nuvec wrote the file, upgrade")
        found, inputs = BY_NAME[name], _referred(fields.take("inputs", list), values)
        require(len(inputs) in found.inputs, f"it does not take {len(inputs)} inputs")
        results = found.build(fields, *inputs)
        fields.finish()
        results = [results] if isinstance(results, Node) else results
        for result in results:
            require_size(result.shape)
    except Error as error:
        raise FileError("", f"node {place} ({reprlib.repr(name)}): {error.detail}") from None
    return results


def _body(fields: Fields, name: str) -> Callable[[Nodes], list[Node]]:
    return partial(built, fields.take(name, dict))


@entry("checkpoint", CHECKPOINT, range(1, MANY), lambda op: {"body": described(op.params[0])})
def _checkpoint(fields: Fields, *inputs: Node) -> Nodes:
    tape, captured, _ = trace("checkpoint", [x.type for x in inputs], _body(fields, "body"))
    return outputs(bind_checkpoint(tape, [*inputs, *captured]))


entry("barrier", BARRIER, range(1, MANY))(
    lambda fields, *xs: outputs(apply_multi(BARRIER, xs, (), [x.type for x in xs]))
)


@entry(
    "cond",
    BRANCH,
    range(1, MANY),
    lambda op: dict(zip(("if_true", "if_false"), map(described, op.params), strict=True)),
)
def _cond(fields: Fields, predicate: Node, *operands: Node) -> Nodes:
    require_type(predicate, Type((), bool_, predicate.device))
    sides = [trace("cond", [x.type for x in operands], _body(fields, name)) for name in ("if_true", "if_false")]
    require(sides[0].tape.output_types == sides[1].tape.output_types, "its two sides give different types")
    return outputs(bind_branch(predicate, operands, sides))


def _loop_fields(op: Equation) -> dict[str, Any]:
    loop: Loop = op.params[0]
    kind = "while" if loop.is_while else "partial" if loop.is_partial else "scan"
    counts = {"consts": loop.consts, "carries": loop.carries, "length": loop.length}
    return {"kind": kind, **counts, "reverse": loop.reverse, "body": described(loop.body)}


@entry("loop", LOOP, range(1, MANY), _loop_fields)
def _loop(fields: Fields, count: Node, *operands: Node) -> Nodes:
    kind, body = fields.choice("kind", ("scan", "partial", "while")), _body(fields, "body")
    length = None if kind == "while" and fields.is_null("length") else fields.integer("length")
    const_count, counter = fields.integer("consts", 0, len(operands)), Type((), int64, count.device)
    consts, carry, xs = split(operands, const_count, fields.integer("carries", 0, len(operands) - const_count))
    require(all(x.shape[:1] == (length,) for x in xs), f"what it scans must have {length} rows")
    require_type(count, counter)
    like = loop_of(length, reverse=fields.flag("reverse"), is_while=kind == "while")
    if like.is_while:
        is_while = [x.type for x in carry[:2]] == [counter.with_dtype(bool_), counter] and not (xs or like.reverse)
        require(is_while, "a while loop runs forwards, scans nothing, and first carries a flag and a count")

    def counted(carry: Nodes) -> list[Node]:
        """Reverse mode reads as many rows as a while loop says that it took steps."""
        return (
            [carry[0], guarded(carry[1], length + 1), *carry[2:]] if like.is_while and length is not None else [*carry]
        )

    def step(*parts: Nodes) -> Nodes:
        carried, rows = split(body([x for part in parts for x in part]), len(carry))
        require([x.type for x in carried] == [x.type for x in carry], "its body changes the types of the carry")
        require(not (like.is_while and rows), "a while loop gives no rows")
        return [*counted(carried), *rows]

    count = guarded(count, (length or 0) + 1) if kind == "partial" else trip_count(length or 0, count.device)
    return outputs(build_loop(like._replace(is_partial=kind == "partial"), count, consts, counted(carry), xs, step))


def _ode_fields(op: Equation) -> dict[str, Any]:
    return {**ode_fields(op), "function": described(op.params[1])}


@entry("odeint", INTERVAL, range(3, MANY), _ode_fields)
def _odeint(fields: Fields, *inputs: Node) -> Nodes:
    return built_interval(fields, _body(fields, "function"), inputs)


@entry("odeint_adjoint", ADJOINT, range(3, MANY), _ode_fields)
def _odeint_adjoint(fields: Fields, *inputs: Node) -> Nodes:
    return built_adjoint(fields, _body(fields, "function"), inputs)


def _custom_fields(op: Equation, inputs: list[int]) -> tuple[str, list[int], dict[str, Any]]:
    tape, rules = op.params
    if isinstance(rules, user_ops.OpRules):
        settings = user_ops.settings_of(rules.run.op)
        if odd := [key for key, value in settings.items() if not (value is None or is_plain(value))]:
            raise _cannot_save(f"the attribute {odd[0]!r} of {rules.name}, a {type(settings[odd[0]]).__name__}")
        return "user", inputs[: rules.arguments], {"name": rules.name, "attributes": settings}
    if (
        rules.name == gamma_family.following_shape._name
        and tape.outputs == (1,)
        and rules.arguments == len(inputs) == 2
    ):
        return "log_gamma_draw", inputs, {}
    if rules.jvp or rules.vjp:
        described(tape)  # names a kernel inside
        raise _cannot_save(f"the custom derivative rule of {rules.name}")
    return "checkpoint", inputs, {"body": described(tape)}


@entry("log_gamma_draw", (), 2)
def _log_gamma_draw(fields: Fields, alpha: Node, drawn: Node) -> Node:
    require_alike([alpha, drawn], "F")
    return gamma_family.following_shape(wrap(alpha), wrap(drawn))._read()  # type: ignore[no-any-return]


@entry("user", (), range(1, MANY))
def _user(fields: Fields, *inputs: Node) -> Node:
    name, settings = fields.text("name"), {key: tupled(x) for key, x in fields.take("attributes", dict).items()}
    fix = "import the module that defines this autograd.Op before loading"
    require(name in user_ops.registered, f"{reprlib.repr(name)} is an unknown op; {fix}")
    op = object.__new__(user_ops.registered[name])
    for key, value in settings.items():
        is_data = not (key.startswith("__") or callable(getattr(op, key, None)))
        require(is_data and (value is None or is_plain(value)), f"the attribute {reprlib.repr(key)} is invalid")
    try:
        for key, value in settings.items():
            object.__setattr__(op, key, value)
        return user_ops.bind_op(op, inputs)
    except Exception as error:  # the user's code met inputs or attributes that it was not written for
        raise FileError("", f"{name} does not take its inputs and attributes: {error}") from error

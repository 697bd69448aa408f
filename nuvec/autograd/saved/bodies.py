"""Turns a tape into JSON and back, by the schemas of its primitives."""

from __future__ import annotations

import reprlib
from functools import partial
from typing import Any

# These define the primitives that the ops do not import.
import nuvec._core.control.modes
import nuvec._core.primitives.cross_entropy
import nuvec._core.primitives.special
import nuvec._frontend.ode
import nuvec.fft
import nuvec.linalg.spectral
import nuvec.nn.fused_attention
import nuvec.optimize
import nuvec.sparse.products  # noqa: F401
from nuvec._core.base.dtypes import is_complex
from nuvec._core.base.errors import Error, FileError, InvalidValueError
from nuvec._core.control.custom import CUSTOM
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.schema import (
    MANY,
    SCHEMAS,
    Fields,
    OpSchema,
    elementwise_schema,
    register,
    require,
    require_size,
)
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._frontend.arrays.array import wrap
from nuvec._frontend.files.contents import is_plain, tupled
from nuvec.autograd import user_ops
from nuvec.random import gamma_family

MAX_DEPTH = 16


def _cannot_save(what: str) -> InvalidValueError:
    fix = "a file holds only nuvec's ops and subclasses of autograd.Op, by name"
    return InvalidValueError("Graph.save", f"the graph holds {what}, which cannot be saved; {fix}")


def described(tape: Tape) -> dict[str, Any]:
    numbers, nodes = list(range(len(tape.input_types))), []
    count = len(numbers)
    for op in tape.equations:
        inputs = [numbers[variable] for variable in op.inputs]
        if op.prim.is_identity:
            numbers += inputs
            continue
        if op.prim is CUSTOM:
            name, inputs, fields = _custom_fields(op, inputs)
        elif (schema := op.prim.schema) is not None:
            name, fields = schema.name, _fields(schema, op)
        else:
            raise _cannot_save(op.prim.unsaved_as or f"the op {op.prim.name}")
        nodes.append({"op": name, "inputs": inputs, **fields})
        numbers += range(count, count := count + len(op.types))
    return {"nodes": nodes, "outputs": [numbers[variable] for variable in tape.outputs]}


def _fields(schema: OpSchema, op: Equation) -> dict[str, Any]:
    how = schema.fields
    pairs = zip(how.split(), op.params, strict=True) if isinstance(how, str) else how(op).items()
    return {key: described(value) if isinstance(value, Tape) else value for key, value in pairs if key != "_"}


def built(body: Any, inputs: Nodes, depth: int = 0) -> list[Node]:
    """The outputs of a body, on the given nodes."""
    require(depth <= MAX_DEPTH, f"bodies are nested past the limit of {MAX_DEPTH}")
    fields, values = Fields(body), list(inputs)
    for place, node in enumerate(fields.take("nodes", list)):
        values += _results(place, node, values, depth)
    results = _referred(fields.take("outputs", list), values)
    fields.finish()
    return results


def _referred(numbers: list[Any], values: Nodes) -> list[Node]:
    for number in numbers:
        if type(number) is not int or not 0 <= number < len(values):
            problem = f"it refers to value {reprlib.repr(number)}, but only {len(values)} come before"
            raise FileError("", f"{problem}, so the graph has a cycle or lacks a node")
    return [values[number] for number in numbers]


def _results(place: int, node: Any, values: Nodes, depth: int) -> Nodes:
    name = "?"
    try:
        fields = Fields(node, partial(built, depth=depth + 1))
        name = fields.text("op")
        require(name in SCHEMAS, "this is an unknown op; if a newer nuvec wrote the file, upgrade")
        schema, inputs = SCHEMAS[name], _referred(fields.take("inputs", list), values)
        counts = schema.inputs if isinstance(schema.inputs, range) else [schema.inputs]
        require(len(inputs) in counts, f"it does not take {len(inputs)} inputs")
        results = schema.read(fields, *inputs)
        fields.finish()
        results = [results] if isinstance(results, Node) else results
        for result in results:
            require_size(result.shape)
    except Error as error:
        raise FileError("", f"node {place} ({reprlib.repr(name)}): {error.detail}") from None
    return results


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
        described(tape)  # first, so that the error names a kernel inside
        raise _cannot_save(f"the custom derivative rule of {rules.name}")
    return "checkpoint", inputs, {"body": described(tape)}


def _read_user(fields: Fields, *inputs: Node) -> Node:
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


def _log_gamma_draw(alpha: Node, drawn: Node) -> Node:
    return gamma_family.following_shape(wrap(alpha), wrap(drawn))._read()  # type: ignore[no-any-return]


def _scale(a: Node, b: Node) -> Node:
    """A product in which zero times anything is zero. Only older files hold it."""

    def times(x: Node, y: Node) -> Node:
        product = ew.multiply(x, y)
        has_zero = ew.bitwise_or(ew.equal(x, 0), ew.equal(y, 0))
        return ew.select(ew.bitwise_and(has_zero, ew.not_equal(product, product)), 0, product)

    if not is_complex(a.dtype):
        return times(a, b)
    return ew.make_complex(*ew.complex_product(times, ew.real(a), ew.imag(a), ew.real(b), ew.imag(b)))


# The ops of a file that are no primitives.
register(OpSchema("user", range(1, MANY), _read_user))
register(elementwise_schema("log_gamma_draw", 2, "F", _log_gamma_draw)._replace(kinds=""))
register(elementwise_schema("scale", 2, "fc", _scale))

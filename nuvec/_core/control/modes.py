"""Primitives that give their first input. With two of them a built graph can switch its dropout, and draw new masks."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.control.loop import all_equations, map_sub_tapes
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require_dtype, require_type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.views import with_batch


def _first_of_two(schema: OpSchema, followed: int = 0) -> Primitive:
    """It has the derivative of the `followed` input."""
    prim: Primitive = Primitive(
        schema.name,
        numpy=lambda result, first, *rest: first,
        expand=lambda inputs, *params: inputs[:1],
        jvp=lambda op, tangents: tangents[followed],
        vjp=lambda op, cotangent, wanted: [None, cotangent] if followed else [cotangent, None],
        takes_marks=True,
        batch=lambda op: apply(prim, tuple(with_batch(op)), op.params, op.types[0].stacked(op.size)),
        schema=schema,
    )
    return prim


def _read_mode(fields: Fields, present: Node, other: Node) -> Node:
    require_type(other, present.type)
    return by_mode(True, present, other) if fields.flag("training") else by_mode(False, other, present)


def _read_tie(fields: Fields, position: Node, x: Node) -> Node:
    require_dtype(position.dtype, "u")
    return tied(position, x)


def with_derivative_of(value: Node, other: Node) -> Node:
    """Compiled code computes `other` only if a derivative is taken."""
    require_type(other, value.type)
    return apply(_WITH_DERIVATIVE, (value, other), (), value.type)


# inputs: the result in the present mode, and in the other. params: (training,)
MODE = _first_of_two(OpSchema("mode", 2, _read_mode, "training"))
TIE = _first_of_two(OpSchema("tie", 2, _read_tie))
_WITH_DERIVATIVE = _first_of_two(OpSchema("with_derivative", 2, lambda _, *inputs: with_derivative_of(*inputs)), 1)


def by_mode(training: bool, if_training: Node, otherwise: Node) -> Node:
    inputs = (if_training, otherwise) if training else (otherwise, if_training)
    return apply(MODE, inputs, (bool(training),), if_training.type)


def in_fixed_mode(training: bool, result: Node) -> Node:
    """For a layer that ran in one mode only, where it may end up in a graph, which must not pretend to switch it."""
    return by_mode(training, result, result) if result.scopes else result


def fixed_modes(tape: Tape) -> set[bool]:
    return {op.params[0] for op in all_equations(tape) if op.prim is MODE and op.inputs[0] == op.inputs[1]}


def refuse_to_switch(op_name: str, tape: Tape, training: bool) -> None:
    if (not training) in fixed_modes(tape):
        problem = f"a layer of this graph was traced in {'evaluation' if training else 'training'} mode only"
        raise InvalidValueError(op_name, f"{problem}; switch the model itself, and build the graph again")


def refuse_unmoved_statistics(op_name: str, tape: Tape) -> None:
    if True in fixed_modes(tape):
        problem = "a BatchNorm trained inside a transform, where a replay cannot move its running statistics"
        raise InvalidValueError(op_name, f"{problem}; call it outside, or build the graph again for each batch")


def tied(position: Node, x: Node) -> Node:
    """A random position that counts as computed from `x`, and so joins the graph of variables if `x` is in it."""
    return apply(TIE, (position, x), (), position.type)


def in_mode(op: Node | Equation, training: bool) -> tuple[Any, tuple[Any, ...]]:
    """The op's inputs and params in that mode."""
    if op.prim is MODE:
        return op.inputs if op.params[0] == training else op.inputs[::-1], (training,)
    return op.inputs, map_sub_tapes(lambda tape: tape_in_mode(tape, training), op.params)


def tape_in_mode(tape: Tape, training: bool) -> Tape:
    switched = ((op, *in_mode(op, training)) for op in tape.equations)
    equations = (op._replace(inputs=inputs, params=params) for op, inputs, params in switched)
    return Tape(tape.input_types, tuple(equations), tape.outputs)

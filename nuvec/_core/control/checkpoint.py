"""A tape whose intermediate values are recomputed in the backward pass instead of being kept."""

from __future__ import annotations

from nuvec._core.base.dtypes import is_inexact
from nuvec._core.control.derived import given_nodes, jvp_tape
from nuvec._core.control.lists import marks_of, present, split, unpacked
from nuvec._core.graph.node import Node, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, MultiBatch, Nodes, Primitive
from nuvec._core.graph.schema import MANY, Fields, OpSchema
from nuvec._core.graph.tape import Tape, keep_effect, trace
from nuvec._core.walks.batching import batch_tape
from nuvec._core.walks.reverse import pull_back_tape


def bind_checkpoint(tape: Tape, inputs: Nodes) -> Node:
    return apply_multi(CHECKPOINT, inputs, (tape,), tape.output_types)


def _jvp(op: Applied, tangents: MarkedPartials) -> MarkedPartials:
    floats = [is_inexact(out.dtype) for out in op.outs]
    tape, captured, _ = jvp_tape(op.params[0], tangents, floats, op.needs)
    operands = [*op.inputs, *given_nodes(tangents), *captured]
    if tape.has_effects:  # effects must run once, and in order
        return unpacked(tape.replay(operands, keep_effect), floats, op.needs)
    return unpacked(outputs(bind_checkpoint(tape, operands)), floats, op.needs)


def _vjp(op: Applied, cotangents: MarkedPartials, wanted: Flags) -> MarkedPartials:
    inputs, arrived = split(outputs(barrier([*op.inputs, *given_nodes(cotangents)])), len(op.inputs))
    held = unpacked(arrived, present(cotangents), marks_of(cotangents))
    return pull_back_tape(op.params[0], inputs, wanted, held, op.needs)


def _batch(op: Batched) -> MultiBatch:
    tape, mapped = batch_tape(op.params[0], op.mapped, op.size)
    node = bind_checkpoint(tape, op.inputs)
    return MultiBatch(node, outputs(node), mapped)


def barrier(nodes: Nodes) -> Node:
    """The same values, which the compiler may neither merge with the originals nor use before all have arrived."""
    return apply_multi(BARRIER, nodes, (), [node.type for node in nodes])


def _barrier_batch(op: Batched) -> MultiBatch:
    node = barrier(op.inputs)
    return MultiBatch(node, outputs(node), op.mapped)


def _read_checkpoint(fields: Fields, *inputs: Node) -> Nodes:
    tape, captured, _ = trace("checkpoint", [x.type for x in inputs], fields.body("body"))
    return outputs(bind_checkpoint(tape, [*inputs, *captured]))


CHECKPOINT = Primitive(
    "checkpoint",
    multi=True,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    batch=_batch,
    inlined=True,
    schema=OpSchema("checkpoint", range(1, MANY), _read_checkpoint, "body"),
)
BARRIER = Primitive(
    "barrier",
    multi=True,
    numpy=lambda result, *values: values,
    jvp=lambda op, tangents: tangents,
    vjp=lambda op, cotangents, wanted: cotangents,
    takes_marks=True,
    batch=_barrier_batch,
    schema=OpSchema("barrier", range(1, MANY), lambda fields, *inputs: outputs(barrier(inputs))),
)

"""A tape whose intermediate values are recomputed in the backward pass instead of being kept."""

from __future__ import annotations

from nuvec.base.dtypes import is_inexact
from nuvec.control.derived import jvp_tape
from nuvec.control.lists import present, split, spread
from nuvec.graph.node import Node, apply_multi, outputs
from nuvec.graph.primitive import Applied, Batched, Flags, MultiBatch, Nodes, Partials, Primitive
from nuvec.graph.tape import Tape, keep_effect
from nuvec.walks.batching import batch_tape
from nuvec.walks.reverse import pull_back_tape


def bind_checkpoint(tape: Tape, inputs: Nodes) -> Node:
    return apply_multi(CHECKPOINT, inputs, (tape,), tape.output_types)


def _jvp(op: Applied, tangents: Partials) -> Partials:
    floats = [is_inexact(out.dtype) for out in op.outs]
    tape, captured, _ = jvp_tape(op.params[0], present(tangents), floats)
    operands = [*op.inputs, *(tangent for tangent in tangents if tangent is not None), *captured]
    if tape.has_effects:  # they must run once, in their turn
        return spread(tape.replay(operands, keep_effect), floats)
    return spread(outputs(bind_checkpoint(tape, operands)), floats)


def _vjp(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    held = outputs(_barrier([*op.inputs, *(cotangent for cotangent in cotangents if cotangent is not None)]))
    inputs, arrived = split(held, len(op.inputs))
    return pull_back_tape(op.params[0], inputs, wanted, spread(arrived, present(cotangents)))


def _batch(op: Batched) -> MultiBatch:
    tape, mapped = batch_tape(op.params[0], op.mapped, op.size)
    node = bind_checkpoint(tape, op.inputs)
    return MultiBatch(node, outputs(node), mapped)


def _barrier(nodes: Nodes) -> Node:
    """The same values, which the compiler may neither merge with the originals nor use before all have arrived."""
    return apply_multi(BARRIER, nodes, (), [node.type for node in nodes])


def _barrier_batch(op: Batched) -> MultiBatch:
    node = _barrier(op.inputs)
    return MultiBatch(node, outputs(node), op.mapped)


CHECKPOINT = Primitive("checkpoint", multi=True, jvp=_jvp, vjp=_vjp, batch=_batch, inlined=True)
BARRIER = Primitive(
    "barrier",
    multi=True,
    numpy=lambda result, *values: values,
    jvp=lambda op, tangents: tangents,
    vjp=lambda op, cotangents, wanted: cotangents,
    batch=_barrier_batch,
)

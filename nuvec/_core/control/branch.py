"""The primitive behind `cond`. Its inputs are the predicate and the inputs that both tapes take."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nuvec._core.base.dtypes import bool_, is_inexact
from nuvec._core.control.derived import given_nodes, jvp_tape, vjp_tape
from nuvec._core.control.lists import unpacked
from nuvec._core.control.loop import map_examples, outputs_with_effects
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, MultiBatch, Needs, Nodes, Primitive
from nuvec._core.graph.schema import MANY, Fields, OpSchema, require, require_type
from nuvec._core.graph.tape import Recording, Tape, keep_effect, trace
from nuvec._core.walks.activity import worst_hazard
from nuvec._core.walks.batching import batch_tape


def bind_branch(predicate: Node, operands: Nodes, branches: Sequence[Recording]) -> Node:
    """Each branch takes the operands and then what it captured."""
    captured = list(dict.fromkeys(node for branch in branches for node in branch.captured))
    place = {node: len(operands) + index for index, node in enumerate(captured)}

    def widened(branch: Recording) -> Tape:
        if branch.captured == captured:
            return branch.tape
        taken = [*range(len(operands)), *(place[node] for node in branch.captured)]
        types = [node.type for node in (*operands, *captured)]
        return trace("cond", types, lambda nodes: branch.tape.replay([nodes[i] for i in taken], keep_effect)).tape

    tapes = tuple(map(widened, branches))
    return apply_multi(BRANCH, [predicate, *operands, *captured], tapes, tapes[0].output_types)


def _derivative(
    op: Applied, derive: Callable[..., Recording], partials: MarkedPartials, wanted: Flags, needs: Needs
) -> MarkedPartials:
    branches = [derive(tape, partials, wanted, needs) for tape in op.params]
    node = bind_branch(op.inputs[0], [*op.inputs[1:], *given_nodes(partials)], branches)
    return unpacked(outputs_with_effects(node), wanted, needs)


def _jvp(op: Applied, tangents: MarkedPartials) -> MarkedPartials:
    return _derivative(op, jvp_tape, tangents[1:], [is_inexact(out.dtype) for out in op.outs], op.needs)


def _vjp(op: Applied, cotangents: MarkedPartials, wanted: Flags) -> MarkedPartials:
    return [None, *_derivative(op, vjp_tape, cotangents, wanted[1:], op.needs[1:])]


def _batch(op: Batched) -> MultiBatch:
    if op.mapped[0]:
        return map_examples(BRANCH, op)
    found = [batch_tape(tape, op.mapped[1:], op.size)[1] for tape in op.params]
    mapped = [any(flags) for flags in zip(*found, strict=True)]
    tapes = tuple(batch_tape(tape, op.mapped[1:], op.size, mapped)[0] for tape in op.params)
    node = apply_multi(BRANCH, op.inputs, tapes, tapes[0].output_types)
    return MultiBatch(node, outputs(node), mapped)


def _read_cond(fields: Fields, predicate: Node, *operands: Node) -> Nodes:
    require_type(predicate, Type((), bool_, predicate.device))
    sides = [trace("cond", [x.type for x in operands], fields.body(name)) for name in ("if_true", "if_false")]
    require(sides[0].tape.output_types == sides[1].tape.output_types, "its two sides give different types")
    return outputs(bind_branch(predicate, operands, sides))


BRANCH = Primitive(
    "cond",
    multi=True,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=worst_hazard,
    batch=_batch,
    schema=OpSchema("cond", range(1, MANY), _read_cond, "if_true if_false"),
)

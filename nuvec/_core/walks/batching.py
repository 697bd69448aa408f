"""Batching. Mapped values have the batch as their first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nuvec._core.base.context import context
from nuvec._core.graph.node import Node, Type, outputs, placeholder
from nuvec._core.graph.primitive import Batched, Flags, MultiBatch, Nodes
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape, depends_on, keep_effect, record, trace
from nuvec._core.primitives.views import broadcast
from nuvec._core.walks.activity import on_behalf_of


@context.restoring
def replay_batched(
    tape: Tape, inputs: Nodes, mapped_inputs: Flags, size: int, on_effect: Callable[[Node], None] | None = None
) -> tuple[list[Node], list[bool]]:
    """The tape's outputs for a batch, and which of them are mapped."""
    values, mapped = list(inputs), list(mapped_inputs)
    for equation in tape.equations:
        arguments = [values[variable] for variable in equation.inputs]
        flags = [mapped[variable] for variable in equation.inputs]
        if equation.prim.batch is None or not any(flags):
            node = equation.bind(arguments)
            batch = MultiBatch(node, outputs(node), [False] * len(equation.types))
        else:
            with on_behalf_of(equation):
                result = equation.prim.batch(Batched(arguments, flags, size, equation.params, equation.types))
            batch = result if equation.prim.multi else MultiBatch(result, [result], [True])
        if equation.effect and on_effect is not None:
            on_effect(batch.node)
        values += batch.results
        mapped += batch.mapped
    return [values[variable] for variable in tape.outputs], [mapped[variable] for variable in tape.outputs]


def made_mapped(nodes: Nodes, mapped: Flags, wanted: Flags, size: int) -> list[Node]:
    """Broadcast the nodes that should be mapped and are not."""
    return [
        broadcast(node, (size, *node.shape)) if should_be and not is_mapped else node
        for node, is_mapped, should_be in zip(nodes, mapped, wanted, strict=True)
    ]


def example_types(nodes: Nodes, mapped: Flags) -> list[Type]:
    return [x.type.with_shape(x.shape[1:]) if flag else x.type for x, flag in zip(nodes, mapped, strict=True)]


def batch_tape(tape: Tape, mapped: Flags, size: int, at_least: Flags | None = None) -> tuple[Tape, list[bool]]:
    """The tape for a batch, and its mapped outputs, which include those in `at_least`."""
    flags: list[bool] = []

    def batched(inputs: list[Node]) -> Nodes:
        results, found = replay_batched(tape, inputs, mapped, size, keep_effect)
        flags.extend(a or b for a, b in zip(found, at_least or found, strict=True))
        return made_mapped(results, found, flags, size)

    types = [t.stacked(size) if flag else t for t, flag in zip(tape.input_types, mapped, strict=True)]
    return trace("vmap", types, batched).tape, flags


@context.restoring
def map_function(function: Callable[[list[Node]], Nodes], inputs: Nodes, mapped: Flags, size: int) -> Sequence[Node]:
    """Apply a function on nodes to each example. All of its results are mapped."""
    with Scope("vmap", abstract=True) as scope:
        examples = [placeholder(scope, array_type) for array_type in example_types(inputs, mapped)]
        tape, captured, _ = record(examples, function(examples), depends_on(scope), scope.effects)
    flags = [*mapped, *(False for _ in captured)]
    results, found = replay_batched(tape, [*inputs, *captured], flags, size, keep_effect)
    return made_mapped(results, found, [True] * len(results), size)

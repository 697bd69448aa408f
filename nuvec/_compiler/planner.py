"""From a tape to a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

from nuvec._compiler.arena import plan_arena
from nuvec._compiler.array_rules import array_rule
from nuvec._compiler.block import Block, Tables
from nuvec._compiler.control_rules import CONTROL_RULES
from nuvec._compiler.expressions import Expression
from nuvec._compiler.in_place import drop_copy, find_chains, saving
from nuvec._compiler.language import Buffer, Plan, Reuse, View
from nuvec._compiler.lowering import Lowering, Rule, count_ops
from nuvec._compiler.native_dtypes import stored_layout, with_native_dtypes
from nuvec._compiler.serial import MAX_UNROLLED, TooLarge
from nuvec._compiler.simplify import simplify
from nuvec._compiler.tiling import tile_chains
from nuvec._core.base.context import context
from nuvec._core.base.devices import preferences
from nuvec._core.base.layout import Layout
from nuvec._core.base.sizes import is_at_most
from nuvec._core.control.rare import rare_subjects, without_rare_code
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Tape

# A tape of tiny arrays becomes one scalar kernel if it would otherwise take several vector ones.
_MIN_SERIAL_OPS = 12
_MAX_SERIAL_INSTRUCTIONS = 1000


def make_plan(
    tape: Tape, layouts: Sequence[Layout] | None = None, donatable: Collection[int] = (), *, defers: bool = True
) -> Plan:
    """Inputs are dense unless `layouts` says otherwise. An input that is also an output is passed through as it is.

    The plan's `reuses` are among the `donatable`. Unless it `defers`, it holds all rare code at once.
    """

    def without(subjects: set[str], donatable: Collection[int]) -> Plan:
        plan = _plan(simplify(without_rare_code(subjects, tape) if subjects else tape), layouts, donatable)
        return plan._replace(completed=cache(lambda name: without(subjects - {name}, ())) if subjects else None)

    may_defer = defers and not (tape.has_effects or context.symbols)
    if may_defer and (rare := rare_subjects(tape)) and preferences(tape.types[-1].device).defers_rare_code:
        first = without(rare, donatable)
        if not first.reuses:  # with effects or writes in place, a run could not start again
            return first
    return without(set(), donatable)


@context.restoring
def _plan(tape: Tape, layouts: Sequence[Layout] | None, donatable: Collection[int]) -> Plan:
    arguments = len(tape.input_types)
    layouts = layouts or [Layout.dense(array_type.shape) for array_type in tape.input_types]
    computed = list(dict.fromkeys(variable for variable in tape.outputs if variable >= arguments))
    with context.changed(watch_nans=False), context.holding("line", ""):
        native = tile_chains(with_native_dtypes(tape.with_outputs(computed)))
    inputs = [
        View(Buffer(array_type.dtype, array_type.size, "input", i), stored_layout(layouts[i], tape.types[i].dtype))
        for i, array_type in enumerate(native.input_types)
    ]
    block, chains = Block(Tables()), find_chains(native, set(donatable) - set(tape.outputs))
    values = _lower(block, native, inputs, saving(_rule_for, chains.values()))

    buffers: dict[Buffer, None] = {}
    for array_type, value in zip(native.output_types, values, strict=True):
        is_own = isinstance(value, View) and value.is_whole() and value.buffer in block.local
        if not isinstance(value, View) or not is_own or value.buffer in buffers:
            value = block.stored(value, array_type)
        buffers[value.buffer] = None
    records = [buffer for chain in chains.values() for pair in chain.saved for buffer in pair]
    buffers |= dict.fromkeys(records)
    uncopied = {source: drop_copy(block, inputs[source].buffer) for source in chains}
    steps = block.finish(buffers)
    for number, buffer in enumerate(buffers):
        buffer.root.home, buffer.root.place = "output", number

    reuses = []
    for source, chain in chains.items():
        first, number = uncopied[source], chain.output
        if first is not None and (first.root.home, first.root.place) == ("output", number):
            reuses.append(Reuse(source, number, [(places.root.place, old.root.place) for places, old in chain.saved]))
    if len(reuses) < len(chains):  # an earlier value is still read after a write
        return _plan(tape, layouts, [reuse.input for reuse in reuses])

    places = {variable: arguments + number for number, variable in enumerate(computed)}
    results = [places.get(variable, variable) for variable in tape.outputs]
    outputs = [tape.types[variable] for variable in computed]
    outputs += [Type((buffer.size,), buffer.dtype, outputs[0].device) for buffer in records]
    tables = block.tables
    return Plan(tape, steps, outputs, results, tables.contents(), plan_arena(steps), tables.failures, reuses)


def _rule_for(prim: Primitive) -> Rule:
    return CONTROL_RULES.get(prim) or array_rule(prim)


def _lower(
    block: Block, tape: Tape, inputs: Sequence[View], rule_for: Callable[[Primitive], Rule]
) -> Sequence[Expression]:
    lowering = Lowering(block, tape, inputs, rule_for)
    if count_ops(tape) >= _MIN_SERIAL_OPS and all(
        is_at_most(array_type.size, MAX_UNROLLED) for array_type in tape.output_types
    ):
        try:
            results = [block.fresh(array_type) for array_type in tape.output_types]
            block.append(lowering.serial_writer(tape, _MAX_SERIAL_INSTRUCTIONS).write_tape(tape, inputs, results))
        except TooLarge:
            pass
        else:
            return results
    lowering.run()
    return [lowering.values[variable] for variable in tape.outputs]

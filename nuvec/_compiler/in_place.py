"""Lets slice updates and scatters write into the memory of an input that the caller has no more use for.

Each write first saves what it overwrites, so that a call that fails later can be undone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from nuvec._compiler.array_rules import indexed_view
from nuvec._compiler.block import Block
from nuvec._compiler.expressions import Expression, Indexed, Position, applied
from nuvec._compiler.fusion import Copy, Store, item_touches
from nuvec._compiler.language import Buffer, Reuse, View
from nuvec._compiler.lowering import Lowering, Rule
from nuvec._core.base.dtypes import NumpyArray, int64
from nuvec._core.base.layout import Layout
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import SCATTER
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import RESHAPE, UPDATE

MIN_BYTES = 1 << 15  # a smaller array is copied in less time than the bookkeeping takes
NOT_WRITTEN = -1  # put in a record's first place, which speaks for all, since a call stops only between kernels


class Chain(NamedTuple):
    """The writes that turn an input into an output."""

    output: int  # its place among the outputs
    writes: Sequence[Equation]
    saved: list[tuple[Buffer, Buffer]]  # for each write, its places and what they held


def find_chains(tape: Tape, donatable: Collection[int]) -> dict[int, Chain]:
    """By input. A callback could look at an input while it is being written, so a tape with effects has none."""
    if tape.has_effects or not donatable:
        return {}
    made_by = {results.start: e for e, results in tape.numbered() if e.prim in (UPDATE, SCATTER, RESHAPE)}
    chains = {}
    for number, output in enumerate(tape.outputs):
        source, array_type, writes = output, tape.types[output], list[Equation]()
        while equation := made_by.get(source):
            writes += [equation] if equation.prim is not RESHAPE else []
            source = equation.inputs[0]
        written = sum(tape.types[write.inputs[1]].estimated.size for write in writes)
        repays = array_type.estimated.nbytes >= MIN_BYTES and 0 < 2 * written <= array_type.estimated.size
        if repays and source in donatable and source not in tape.outputs and tape.types[source] == array_type:
            chains[source] = Chain(number, writes, [])
    return chains


def saving(rule_for: Callable[[Primitive], Rule], chains: Collection[Chain]) -> Callable[[Primitive], Rule]:
    """The same rules, but the chains' writes fill their `saved`."""
    chain_of = {id(write): chain for chain in chains for write in chain.writes}

    def write(lowering: Lowering, equation: Equation) -> list[Expression]:
        if (chain := chain_of.get(id(equation))) and lowering.type(equation.inputs[1]).size:
            chain.saved.append(_save(lowering, equation))
        return rule_for(equation.prim)(lowering, equation)

    return lambda prim: write if prim is UPDATE or prim is SCATTER else rule_for(prim)


def _save(lowering: Lowering, equation: Equation) -> tuple[Buffer, Buffer]:
    source, values, *indices = equation.inputs
    whole, array_type, block = lowering.in_memory(source, dense=True), lowering.type(values), lowering.block
    region: View | Indexed
    if equation.prim is UPDATE:
        region = View(whole.buffer, whole.layout.window(equation.params[0], equation.params[1], array_type.shape))
    else:
        chosen = list(map(lowering.in_one_piece, indices))
        region = indexed_view(whole, chosen, lowering.type(indices[0]).shape, equation.params[1])
    old, places = block.stored(region, array_type), block.fresh(array_type.with_dtype(int64))
    block.store(Store(places, _places(block, region, array_type.with_dtype(int64))), overwrites=True)  # after `old`
    return places.buffer, old.buffer


def _places(block: Block, region: View | Indexed, array_type: Type) -> Expression:
    if isinstance(region, View):
        return Position(region.layout)
    add, multiply = (build(zeros(array_type), zeros(array_type)).prim for build in (ew.add, ew.multiply))
    places: Expression = Position(region.view.layout)
    for index, stride in zip(region.indices, region.strides, strict=True):
        places = applied(
            add, (), (places, applied(multiply, (), (index, Position(Layout.uniform(array_type.shape, stride)))))
        )
    return places


def undo_writes(reuse: Reuse, output: Callable[[int], NumpyArray]) -> None:
    """Puts back what the records hold, into the outputs of a call that may have stopped anywhere."""
    for written, old in (map(output, pair) for pair in reversed(reuse.saved)):
        if written[0] != NOT_WRITTEN:
            output(reuse.output).reshape(-1).view(old.dtype)[written] = old


def drop_copy(block: Block, source: Buffer) -> Buffer | None:
    """Remove the copy of an input that nothing reads afterwards, and give the buffer that it would have filled."""
    for position in reversed(range(len(block.items))):
        item = block.items[position]
        if source in item_touches(item)[0]:
            if not isinstance(item, Copy):
                return None
            del block.items[position]
            block.aliases[source] = item.target
            return item.target
    return None

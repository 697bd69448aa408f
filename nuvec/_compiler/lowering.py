"""Lowers a simplified tape into a block, deciding which values get a buffer and which are computed where used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

from nuvec._compiler.block import Block
from nuvec._compiler.expressions import (
    Constant,
    Expression,
    Indexed,
    cost,
    gathered_elements,
    is_transposed,
    memory_order,
    with_layouts,
)
from nuvec._compiler.fusion import Store
from nuvec._compiler.language import View
from nuvec._compiler.pieces import MAX_BOXES, count_boxes, has_pieces
from nuvec._compiler.recomputing import is_worth_recomputing
from nuvec._compiler.serial import MAX_UNROLLED, SerialWriter, TooLarge
from nuvec._compiler.stretches import Stretch, cut_out, stretches
from nuvec._core.base.devices import preferences
from nuvec._core.control.loop import sub_tapes
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import CHECK
from nuvec._core.primitives.indexing import GATHER, SCATTER
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.views import BROADCAST, SLICE, UPDATE

_MAX_INLINE_COST = 64
_SERIAL_INSTRUCTIONS_PER_OP = 48  # about what launching a vector kernel would cost
_MAX_SERIAL_INSTRUCTIONS = 6000

Rule: TypeAlias = Callable[["Lowering", Equation], list[Expression]]


def count_ops(tape: Tape) -> int:
    return len(tape.equations) + sum(count_ops(sub) for e in tape.equations for sub in sub_tapes(e.params))


class Lowering:
    def __init__(self, block: Block, tape: Tape, inputs: Sequence[Expression], rule_for: Callable[[Primitive], Rule]):
        self.block, self.tape, self.values, self._rule_for = block, tape, list(inputs), rule_for
        self._users: defaultdict[int, list[Equation | None]] = defaultdict(list)  # None stands for an output
        for user, variables in [*((e, set(e.inputs)) for e in tape.equations), (None, tape.outputs)]:
            for variable in variables:
                self._users[variable].append(user)
        self._overwritten = {e.inputs[0] for e in tape.equations if e.prim in (UPDATE, SCATTER)}
        self._scatter_indices = self._find_scatter_indices() if self._overwritten else set()

    def run(self, stretch: Stretch | None = None) -> None:
        for equation, results in self.tape.numbered() if stretch is None else stretch:
            self.block.line = equation.line
            if equation.effect:
                self.block.fence()
            if not equation.effect and not any(result.size for result in equation.types):
                self.values += map(self.block.fresh, equation.types)
                continue
            self.values += self._rule_for(equation.prim)(self, equation)
            if not equation.prim.multi and self._needs_buffer(equation, results[0]):
                store = self._stored_in_source_order if self._keeps_order(results[0]) else self.block.stored
                self.values[-1] = store(self.values[-1], equation.types[0])

    def _run_as_scalar_kernel(self, stretch: Stretch) -> None:
        tape, reads, gives = cut_out(self.tape, stretch)
        results = {variable: self.block.fresh(self.type(variable)) for variable in gives}
        inputs, writer, self.block.line = list(map(self.simple, reads)), self.serial_writer(tape), ""
        writer.make_room_for_matrices(tape)
        self.block.append(writer.write_tape(tape, inputs, list(results.values())))
        # Nothing reads the others.
        self.values += (results.get(v) or Constant(self.type(v).dtype, 0) for _, own in stretch for v in own)

    def nested(self, tape: Tape, inputs: Sequence[Expression]) -> Lowering:
        """A loop's body or a branch, lowered into a block of its own."""
        inner = Lowering(Block(self.block.tables), tape, inputs, self._rule_for)
        for stretch, is_scalar in stretches(tape):
            try:
                (inner._run_as_scalar_kernel if is_scalar else inner.run)(stretch)
            except TooLarge:
                inner.run(stretch)
        return inner

    def _needs_buffer(self, equation: Equation, variable: int) -> bool:
        value, array_type = self.values[variable], equation.types[0].estimated
        if variable in self._scatter_indices:
            return cost(value) > _MAX_INLINE_COST or has_pieces(value)
        if equation.prim is CHECK:  # a view of it could skip some of its elements
            return True
        if equation.prim in (GATHER, SLICE) and equation.inputs[0] in self._overwritten:
            # Reading the part now lets the later update work in place.
            return 2 * array_type.size <= self.type(equation.inputs[0]).estimated.size
        if cost(value) > _MAX_INLINE_COST or (has_pieces(value) and count_boxes(value) > MAX_BOXES):
            return True
        users = self._users[variable]
        if len(users) < 2 or cost(value) == 0 or equation.prim is BROADCAST:
            return False
        if self.is_only_a_factor(variable):
            return False  # the first stores it, in the order that suits it
        slices = [user.types[0].estimated.size for user in users if user and user.prim is SLICE]
        if len(slices) == len(users) and sum(slices) <= array_type.size and array_type.size > MAX_UNROLLED:
            return False  # each takes a part of its own
        is_stored_anyway = any(
            not user or user.prim is MATMUL or user.prim.kernels or user.prim.multi for user in users
        )
        return is_stored_anyway or not is_worth_recomputing(value, array_type, sum(slices) / array_type.size)

    def is_only_a_factor(self, variable: int) -> bool:
        """Of matmuls, which read it in either order."""
        return all(user and user.prim is MATMUL for user in self._users[variable])

    def _find_scatter_indices(self) -> set[int]:
        """Checked indices that only a scatter of single elements uses, and the steps that lead only to them. A pass
        of their own would double its time.
        """
        found: dict[int, int] = {}  # by the ids of their equations
        for equation, results in reversed(list(self.tape.numbered())):
            users = self._users[results[0]] if equation.prim.scalar else []
            if equation.prim is CHECK:
                is_found = len(users) == 1 and self._scatters_elements_by(users[0], results[0])
            else:
                is_found = bool(users) and all(id(user) in found for user in users)
            if is_found:
                found[id(equation)] = results[0]
        return set(found.values())

    def _scatters_elements_by(self, user: Equation | None, index: int) -> bool:
        if user is None or user.prim is not SCATTER or index in user.inputs[:2]:
            return False
        values = self.type(user.inputs[1])
        return values.shape == self.type(index).shape and preferences(values.device).checks_in_scatters

    def _keeps_order(self, variable: int) -> bool:
        """Whether it is a temporary whose large sources are all transposed alike."""
        value, (shape, *_) = self.values[variable], self.type(variable).estimated
        if None in self._users[variable] or not is_transposed(value, shape):
            return False
        return gathered_elements(value, memory_order(value, len(shape))[-1]) < prod(shape)

    def type(self, variable: int) -> Type:
        return self.tape.types[variable]

    def in_memory(self, variable: int, *, dense: bool = False) -> View:
        value = self.values[variable]
        if not isinstance(value, View) or (dense and not value.layout.is_dense()):
            array_type = self.type(variable)
            value = self.values[variable] = (
                self.block.stored(value, array_type) if dense else self._stored_in_source_order(value, array_type)
            )
        return value

    def _stored_in_source_order(self, value: Expression, array_type: Type) -> View:
        """Transposing it would be several times slower."""
        order = memory_order(value, len(array_type.shape))
        view = self.block.fresh(array_type, order)
        reordered = value if order == sorted(order) else with_layouts(value, lambda layout: layout.pick(order))
        self.block.store(Store(View(view.buffer, view.layout.pick(order)), reordered))
        return view

    def addressable(self, variable: int) -> View | Indexed:
        """In memory, where run-time scalars may decide its place."""
        value = self.values[variable]
        return value if isinstance(value, Indexed) and cost(value) == 0 else self.in_memory(variable)

    def free_to_read(self, variable: int) -> Expression:
        """The value in a form that takes no work to read again and again."""
        return self.in_memory(variable) if cost(self.values[variable]) else self.values[variable]

    def in_one_piece(self, variable: int) -> Expression:
        return self.in_memory(variable) if has_pieces(self.values[variable]) else self.values[variable]

    def simple(self, variable: int) -> View | Constant:
        value = self.values[variable]
        return value if isinstance(value, Constant) else self.in_memory(variable)

    def copy_of(self, variable: int) -> View:
        target = self.block.fresh(self.type(variable))
        self.block.assign(target, self.values[variable])
        return target

    def serial_writer(self, tape: Tape, limit: int = _MAX_SERIAL_INSTRUCTIONS) -> SerialWriter:
        budget = _SERIAL_INSTRUCTIONS_PER_OP * (count_ops(tape) + 4)
        return SerialWriter(budget, limit, self.block.tables)

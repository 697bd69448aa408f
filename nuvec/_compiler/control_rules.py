"""How loops, branches and calls out of nuvec are lowered."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._compiler.array_rules import indexed_view
from nuvec._compiler.block import Block
from nuvec._compiler.expressions import Constant, Expression
from nuvec._compiler.fusion import Copy, Store, item_touches
from nuvec._compiler.language import Branch, Buffer, Callback, Foreign, Repeat, Step, View, While, all_steps
from nuvec._compiler.lowering import Lowering, Rule
from nuvec._compiler.serial import MAX_READ, TooLarge
from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.base.layout import Layout
from nuvec._core.base.sizes import is_at_most
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import BARRIER
from nuvec._core.control.foreign import CALLBACK
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, Loop
from nuvec._core.control.user_kernel import USER_KERNEL
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.matmul import MATMUL

_MIN_SWAPPED_BYTES = 1 << 12  # a smaller carry is copied as fast as a branch is taken


def _barrier(lowering: Lowering, equation: Equation) -> list[Expression]:
    results = [lowering.free_to_read(variable) for variable in equation.inputs]
    lowering.block.fence()
    return results


def _callback(lowering: Lowering, equation: Equation) -> list[Expression]:
    lowering.block.append(Callback(equation.params[0], [lowering.in_memory(v, dense=True) for v in equation.inputs]))
    return []


def _user_kernel(lowering: Lowering, equation: Equation) -> list[Expression]:
    (kernel, *true_types), block = equation.params, lowering.block
    inputs = [lowering.in_memory(variable, dense=True) for variable in equation.inputs]
    results = [block.fresh(array_type) for array_type in equation.types]
    seen = list(map(_seen_as, [*inputs, *results], true_types)) or [*inputs, *results]
    block.append(Foreign(kernel, seen[: len(inputs)], seen[len(inputs) :]))
    return list(results)


def _seen_as(stored: View, array_type: Type) -> View:
    """The same memory, with the 16-bit or complex dtype that it had before `native_dtypes`."""
    offset = stored.layout.offset * stored.buffer.dtype.itemsize // array_type.dtype.itemsize
    alias = Buffer(array_type.dtype, stored.buffer.nbytes // array_type.dtype.itemsize, merged_into=stored.buffer)
    return View(alias, Layout.dense(array_type.shape)._replace(offset=offset))


def _branch(lowering: Lowering, equation: Equation) -> list[Expression]:
    flag, operands = lowering.in_memory(equation.inputs[0]), [lowering.free_to_read(v) for v in equation.inputs[1:]]
    results = [lowering.block.fresh(array_type) for array_type in equation.types]
    branches = []
    for tape in equation.params:
        inner = lowering.nested(tape, operands)
        for target, variable in zip(results, tape.outputs, strict=True):
            inner.block.assign(target, inner.values[variable])
        branches.append(inner.block.finish())
    lowering.block.append(Branch(flag, *branches))
    return list(results)


def _loop(lowering: Lowering, equation: Equation) -> list[Expression]:
    """One scalar kernel if its arrays are tiny, else steps that the driver repeats."""
    loop: Loop = equation.params[0]
    block = lowering.block
    ys = [block.fresh(array_type) for array_type in equation.types[loop.carries :]]
    if loop.clears and (loop.is_partial or loop.is_while):
        for y in ys:
            block.store(Store(y, Constant(y.buffer.dtype, 0), is_partial=True))
    try:
        if not all(is_at_most(t.size, MAX_READ) for t in loop.body.output_types):  # before the inputs are stored for it
            raise TooLarge
        final = [block.fresh(array_type) for array_type in equation.types[: loop.carries]]
        types, inputs = [lowering.type(v) for v in equation.inputs], [lowering.simple(v) for v in equation.inputs]
        block.append(lowering.serial_writer(loop.body).write_loop(loop, types, inputs, [*final, *ys]))
    except TooLarge:
        final = _SteppedLoop(lowering, loop, equation.inputs, ys).lower()
    return [*final, *ys]


class _SteppedLoop:
    def __init__(self, lowering: Lowering, loop: Loop, inputs: Sequence[int], ys: Sequence[View]) -> None:
        self._lowering, self._loop, self._ys = lowering, loop, ys
        consts, initial, xs = loop.parts(inputs[1:])
        right_factors = {equation.inputs[1] for equation in loop.body.equations if equation.prim is MATMUL}
        for position, const in enumerate(consts):
            if position in right_factors and 0 not in lowering.in_memory(const).layout.strides:
                lowering.in_memory(const, dense=True)  # transposed once here rather than packed at every step
        self._scalar, self._carry_types = lowering.type(inputs[0]), list(map(lowering.type, initial))
        self._counter = lowering.block.fresh(self._scalar.with_dtype(int64))
        self._fixed = [lowering.free_to_read(const) for const in consts]
        self._rows = [indexed_view(lowering.addressable(x), [self._counter], (), [0]) for x in xs]
        self._count = lowering.in_memory(inputs[0])
        self._carry = [lowering.copy_of(variable) for variable in initial]

    def lower(self) -> list[View]:
        block, carry = self._lowering.block, self._carry
        body, copies = self._step(carry, carry)
        steps = body.finish()
        copied = {copy.target for copy in copies if copy.source.root is not copy.target.root}
        spare = list(carry)
        for number, array_type in enumerate(self._carry_types):
            if (
                carry[number].buffer in copied
                and preferences(array_type.device).swaps_carries
                and array_type.estimated.nbytes >= _MIN_SWAPPED_BYTES
            ):
                spare[number] = block.fresh(array_type)
        if spare == carry:
            self._repeat(steps)
        else:
            self._repeat_in_turns(spare)
        return carry

    def _repeat(self, steps: Sequence[Step]) -> None:
        loop = self._loop
        repeat = Repeat(self._counter, self._count, loop.reverse, steps)
        calls_out = any(isinstance(step, Callback | Foreign) for step in all_steps(steps))
        if not (loop.carries or loop.is_partial or calls_out):
            private = {buffer for buffer in item_touches(repeat)[1] if buffer.home == "arena"}
            repeat = repeat._replace(tasks=loop.length or 0, private=private - {y.buffer for y in self._ys})
        self._lowering.block.append(While(self._carry[0], steps) if loop.is_while else repeat)

    def _repeat_in_turns(self, spare: Sequence[View]) -> None:
        """A carry that cannot change in place, as in a stencil, goes back and forth between two buffers."""
        block, carry = self._lowering.block, self._carry
        is_in_spare = block.stored(Constant(bool_, 0), self._scalar.with_dtype(bool_))

        def turn(old: Sequence[View], new: Sequence[View]) -> list[Step]:
            body, _ = self._step(old, new)
            body.store(Store(is_in_spare, Constant(bool_, int(new is spare))))
            return body.finish()

        self._repeat([Branch(is_in_spare, turn(spare, carry), turn(carry, spare))])
        back = Block(block.tables)
        for target, source in zip(carry, spare, strict=True):
            back.assign(target, source)
        block.append(Branch(is_in_spare, back.finish(), []))

    def _step(self, old: Sequence[View], new: Sequence[View]) -> tuple[Block, list[Copy]]:
        """The body, which ends with the copies into the new carry."""
        loop = self._loop
        body = self._lowering.nested(loop.body, [*self._fixed, *old, *self._rows])
        next_carry, emitted = split(loop.body.outputs, loop.carries)
        copies = []
        for target, variable in zip(new, next_carry, strict=True):
            value = body.values[variable]
            if value is not target:
                if not (isinstance(value, View) and value.is_whole() and value.buffer in body.block.local):
                    value = body.block.stored(value, body.type(variable))  # no carry changes until all have been read
                copies.append(Copy(value.buffer, target.buffer))
        for stacked, variable in zip(self._ys, emitted, strict=True):
            row = indexed_view(stacked, [old[1] if loop.is_while else self._counter], (), [0])
            body.block.store(Store(row, body.values[variable], is_partial=True))
        for copy in copies:
            body.block.append(copy)
        return body.block, copies


CONTROL_RULES: dict[Primitive, Rule] = {
    BARRIER: _barrier,
    CALLBACK: _callback,
    USER_KERNEL: _user_kernel,
    BRANCH: _branch,
    LOOP: _loop,
}

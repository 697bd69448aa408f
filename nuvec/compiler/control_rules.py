"""How loops, branches and calls out of nuvec are lowered."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec.base.dtypes import int64
from nuvec.base.layout import Layout
from nuvec.compiler.array_rules import indexed_view
from nuvec.compiler.expressions import (
    Constant,
    Expression,
)
from nuvec.compiler.fusion import Copy, Store
from nuvec.compiler.language import Branch, Buffer, Callback, Foreign, Repeat, View, While
from nuvec.compiler.lowering import Lowering, Rule
from nuvec.compiler.serial import TooLarge
from nuvec.control.branch import BRANCH
from nuvec.control.checkpoint import BARRIER
from nuvec.control.foreign import CALLBACK, USER_KERNEL
from nuvec.control.loop import LOOP, Loop
from nuvec.control.sparse import split
from nuvec.graph.node import Type
from nuvec.graph.primitive import Primitive
from nuvec.graph.tape import Equation
from nuvec.primitives.matmul import MATMUL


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
    results = [block.fresh(kind) for kind in equation.types]
    seen = list(map(_seen_as, [*inputs, *results], true_types)) or [*inputs, *results]
    block.append(Foreign(kernel, seen[: len(inputs)], seen[len(inputs) :]))
    return list(results)


def _seen_as(stored: View, kind: Type) -> View:
    """The same memory, with the 16-bit or complex dtype that it had before `native_dtypes`."""
    offset = stored.layout.offset * stored.buffer.dtype.itemsize // kind.dtype.itemsize
    alias = Buffer(kind.dtype, stored.buffer.nbytes // kind.dtype.itemsize, merged_into=stored.buffer)
    return View(alias, Layout.dense(kind.shape)._replace(offset=offset))


def _branch(lowering: Lowering, equation: Equation) -> list[Expression]:
    flag, operands = lowering.in_memory(equation.inputs[0]), [lowering.free_to_read(v) for v in equation.inputs[1:]]
    results = [lowering.block.fresh(kind) for kind in equation.types]
    branches = []
    for tape in equation.params:
        inner = lowering.nested(tape, operands)
        for target, variable in zip(results, tape.outputs, strict=True):
            inner.block.assign(target, inner.values[variable])
        branches.append(inner.block.finish())
    lowering.block.append(Branch(flag, *branches))
    return list(results)


def _loop(lowering: Lowering, equation: Equation) -> list[Expression]:
    loop: Loop = equation.params[0]
    block = lowering.block
    ys = [block.fresh(kind) for kind in equation.types[loop.carries :]]
    if loop.is_partial:
        for y in ys:
            block.store(Store(y, Constant(y.buffer.dtype, 0), is_partial=True))
    try:
        final = [block.fresh(kind) for kind in equation.types[: loop.carries]]
        types, inputs = [lowering.type(v) for v in equation.inputs], [lowering.simple(v) for v in equation.inputs]
        block.append(lowering.serial_writer(loop.body).write_loop(loop, types, inputs, [*final, *ys]))
    except TooLarge:
        final = _stepped_loop(lowering, loop, equation.inputs, ys)
    return [*final, *ys]


def _stepped_loop(lowering: Lowering, loop: Loop, inputs: Sequence[int], ys: Sequence[View]) -> list[View]:
    """A loop that the driver runs, over the kernels of its body."""
    consts, initial, xs = loop.parts(inputs[1:])
    right_factors = {equation.inputs[1] for equation in loop.body.equations if equation.prim is MATMUL}
    for position, const in enumerate(consts):
        if position in right_factors and 0 not in lowering.in_memory(const).layout.strides:
            lowering.in_memory(const, dense=True)  # transposed once here rather than packed at every step
    counter = lowering.block.fresh(lowering.type(inputs[0]).with_dtype(int64))
    fixed = [lowering.free_to_read(const) for const in consts]
    rows = [indexed_view(lowering.in_memory(x), [counter], (), [0]) for x in xs]
    count = lowering.in_memory(inputs[0])
    carry = [lowering.copy_of(variable) for variable in initial]

    body = lowering.nested(loop.body, [*fixed, *carry, *rows])
    next_carry, emitted = split(loop.body.outputs, loop.carries)
    copies = []
    for target, variable in zip(carry, next_carry, strict=True):
        value = body.values[variable]
        if value is not target:
            if not (isinstance(value, View) and value.is_whole() and value.buffer in body.block.local):
                value = body.block.stored(value, body.type(variable))  # no carry changes until all have been read
            copies.append(Copy(value.buffer, target.buffer))
    for stacked, variable in zip(ys, emitted, strict=True):
        body.block.store(Store(indexed_view(stacked, [counter], (), [0]), body.values[variable], is_partial=True))
    for copy in copies:
        body.block.append(copy)
    steps = body.block.finish()
    lowering.block.append(While(carry[0], steps) if loop.is_while else Repeat(counter, count, loop.reverse, steps))
    return carry


CONTROL_RULES: dict[Primitive, Rule] = {
    BARRIER: _barrier,
    CALLBACK: _callback,
    USER_KERNEL: _user_kernel,
    BRANCH: _branch,
    LOOP: _loop,
}

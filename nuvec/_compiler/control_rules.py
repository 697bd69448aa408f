"""How branches and calls out of nuvec are lowered."""

from __future__ import annotations

from nuvec._compiler.expressions import Expression
from nuvec._compiler.language import Branch, Buffer, Callback, Foreign, View
from nuvec._compiler.loop_rules import lower_loop
from nuvec._compiler.lowering import Lowering, Rule
from nuvec._core.base.layout import Layout
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import BARRIER
from nuvec._core.control.foreign import CALLBACK, USER_KERNEL
from nuvec._core.control.loop import LOOP
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation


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


CONTROL_RULES: dict[Primitive, Rule] = {
    BARRIER: _barrier,
    CALLBACK: _callback,
    USER_KERNEL: _user_kernel,
    BRANCH: _branch,
    LOOP: lower_loop,
}

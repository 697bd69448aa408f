"""From a prepared tape to ONNX's ops.

Nothing here compares symbolic sizes, so what it writes is right for all sizes at which the tape is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from nuvec._core.base.dtypes import bool_, int64, is_half
from nuvec._core.base.errors import Failure, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import SYMBOLIC, are_alike, estimate, settled
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import BARRIER
from nuvec._core.control.lists import split
from nuvec._core.control.loop import LOOP, Loop
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import BROADCAST
from nuvec._onnx import patterns
from nuvec._onnx.builder import Builder, Dims, Value, held_dtype, held_shape
from nuvec._onnx.recipes import elementwise
from nuvec._onnx.rules import COMPUTING, MOVING, Use, is_plain, reshaped
from nuvec._onnx.sizes import SizeValues

OP_NAME = "export_onnx"


class Held(NamedTuple):
    """An array as a tensor whose shape broadcasts to the array's. ONNX's element-wise ops broadcast by themselves."""

    value: Value
    shape: Shape


def declared(shape: Shape) -> Dims:
    return [size if type(size) is int else None for size in map(settled, shape)]


def _common_shape(shapes: Sequence[Shape], whole: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    axes = zip(whole[len(whole) - rank :], *padded, strict=True)
    return tuple(1 if all(is_plain(size, 1) for size in sizes) else full for full, *sizes in axes)


def _message(failure: Failure) -> str:
    template = failure.template
    text = template if type(template) not in SYMBOLIC else estimate(template).partition("{}")[0] + "{} is invalid"
    return f"{failure.op_name}: {text.replace('{}', '?')}"


class Lowering:
    def __init__(self, graph: Builder, sizes: SizeValues) -> None:
        self._graph, self._sizes, self._matcher = graph, sizes, patterns.Matcher()

    def outputs(self, tape: Tape, inputs: Sequence[Held]) -> list[Value]:
        values, checks = list(inputs), []
        for equation, results in tape.numbered():
            if equation.prim.scalar and (found := self._matcher.match(tape, results.start)):
                spell, variables = found
                fused = spell(*(self._dense(values[v], tape.types[v]) for v in variables))
                values.append(Held(fused, equation.types[0].shape))
                continue
            operands, types = [values[v] for v in equation.inputs], [tape.types[v] for v in equation.inputs]
            values += self._results(equation, operands, types)
            if equation.effect:
                checks.append(values[results.start].value.op("Size", dtype=int64) * 0)
        outputs = [self._dense(values[v], tape.types[v]) for v in tape.outputs]
        for zero in checks:
            outputs = [self._graph.after(zero, x) for x in outputs]
        return outputs

    def _dense(self, held: Held, array_type: Type) -> Value:
        shape = held_shape(array_type)
        if any(is_plain(size, 0) for size in shape):  # ONNX Runtime's optimizer drops an `Expand` from 1 to 0
            return reshaped(self._sizes, self._graph.constant([], held.value.dtype), shape)
        is_whole = len(held.shape) == len(shape) and are_alike(held.shape, shape)
        return held.value if is_whole else held.value.op("Expand", self._sizes.vector(shape))

    def _results(self, equation: Equation, inputs: Sequence[Held], types: Sequence[Type]) -> Sequence[Held]:
        prim, params = equation.prim, equation.params
        if prim is BARRIER or (prim.is_identity and not prim.expand) or prim is BROADCAST:
            return inputs
        if equation.types and prim in (LOOP, BRANCH):
            found = self._loop(params[0], inputs, types) if prim is LOOP else self._branch(params, inputs)
            return list(map(Held, found, map(held_shape, equation.types)))
        if prim.multi or not (prim.scalar or prim in (CONSTANT, MATMUL) or prim in MOVING or prim in COMPUTING):
            raise _lacks(equation)
        (result,) = equation.types
        if prim is CONSTANT or any(is_plain(size, 0) for size in result.shape):
            element = self._sizes.element(params[0], result.dtype) if prim is CONSTANT else self._graph.constant(0)
            return [Held(element.cast(held_dtype(result.dtype)), ())]
        if prim.scalar is not None:
            value = self._mapped(equation, [x.value for x in inputs], types)
            shape = _common_shape([x.shape for x in (inputs[:1] if prim is ew.CHECK else inputs)], result.shape)
        elif prim is MATMUL:  # it broadcasts the axes of the batch
            shapes = [(*x.shape[:-2], *t.shape[-2:]) for x, t in zip(inputs, types, strict=True)]
            a, b = (self._dense(x, t.with_shape(s)) for x, t, s in zip(inputs, types, shapes, strict=True))
            value = a.op("MatMul", b)
            shape = (*_common_shape([s[:-2] for s in shapes], result.shape[:-2]), *result.shape[-2:])
        else:
            use = Use(self._sizes, [x.shape for x in types], result)
            value = (MOVING.get(prim) or COMPUTING[prim])(use, *map(self._dense, inputs, types), *params)
            shape = held_shape(result)
        is_rounded = is_half(result.dtype) and prim not in MOVING and prim not in (ew.SELECT, ew.CHECK)
        return [Held(value.cast(result.dtype).cast(held_dtype(result.dtype)) if is_rounded else value, shape)]

    def _mapped(self, equation: Equation, values: Sequence[Value], types: Sequence[Type]) -> Value:
        prim, dtype = equation.prim, equation.types[0].dtype
        if prim is ew.CHECK:
            is_valid = values[1].op("Expand", self._sizes.vector(types[1].shape))  # it may be empty
            return self._graph.after(self._graph.require(is_valid, _message(equation.params[0])), values[0])
        if prim is ew.BITCAST:
            return values[0].cast(types[0].dtype).bitcast(dtype)
        if prim is ew.CAST:
            return values[0].cast(dtype)
        return elementwise(prim, equation.params, values)

    def _branch(self, tapes: Sequence[Tape], inputs: Sequence[Held]) -> Sequence[Value]:
        if_true, if_false = (self._graph.body_of(partial(self.outputs, tape, inputs[1:])) for tape in tapes)
        return self._graph.branch(inputs[0].value, if_true, if_false)

    def _loop(self, loop: Loop, inputs: Sequence[Held], types: Sequence[Type]) -> Sequence[Value]:
        graph, count, consts = self._graph, inputs[0].value, loop.parts(inputs[1:])[0]
        initial, stacks = split(list(map(self._dense, inputs, types))[1 + loop.consts :], loop.carries)
        with graph.subgraph() as body:
            step, goes_on = graph.input(int64, ()), graph.input(bool_, ())
            shapes = list(map(held_shape, loop.body.input_types[loop.consts :]))
            varying = [graph.input(x.dtype, declared(shape)) for x, shape in zip(initial, shapes, strict=False)]
            varying += [x.op("Gather", count - step - 1 if loop.reverse else step) for x in stacks]
            results = self.outputs(loop.body, [*consts, *map(Held, varying, shapes)])
            graph.output(results[0] if loop.is_while else goes_on, ())
            for value, array_type in zip(results, loop.body.output_types, strict=True):
                graph.output(value, declared(held_shape(array_type)))
        limits = [None, initial[0]] if loop.is_while else [count, graph.constant(True, bool_)]
        final = graph.multi("Loop", [*limits, *initial], [x.dtype for x in results], body=body)
        rows = zip(final[loop.carries :], loop.body.output_types[loop.carries :], strict=True)
        return [*final[: loop.carries], *(self._stacked(loop, x, held_shape(row)) for x, row in rows)]

    def _stacked(self, loop: Loop, rows: Value, shape: Shape) -> Value:
        """ONNX stacks as many rows as there were steps, in their order."""
        vector, first = self._sizes.vector, self._graph.constant([0])
        if loop.reverse:
            rows = rows.op("Slice", vector([-1]), vector([-(1 << 63)]), first, vector([-1]))
        if not (loop.is_while or loop.is_partial):
            return reshaped(self._sizes, rows, (loop.length or 0, *shape))
        steps = rows.op("Shape", dtype=int64, end=1)
        rows = rows.op("Reshape", steps.op("Concat", vector(shape), axis=0), allowzero=1)  # for when there are none
        rest = (vector([loop.length]) - steps).op("Concat", vector(shape), axis=0)
        return rows.op("Concat", rows.like(0).op("Expand", rest), axis=0)


def _lacks(equation: Equation) -> InvalidValueError:
    prim = equation.prim
    what = prim.unsaved_as or ("a loop or branch that only calls back" if prim in (LOOP, BRANCH) else equation.name)
    problem = f"ONNX has no op for {what}; compute that outside the function, and pass the result in"
    return InvalidValueError(OP_NAME, problem, equation.line or None)

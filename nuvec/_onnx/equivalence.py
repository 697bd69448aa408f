"""Proves that two prepared tapes compute the same, although one leaves out ops that its sizes make idle.

A trace for a size of 1 lacks reshapes, broadcasts and reductions that the trace for any size has. So a term stands for
the elements in memory order, whatever the shape, and an op is described without its axes of one element.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import SYMBOLIC
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.loop import LOOP
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives import views
from nuvec._core.primitives.cumulative import ACCUMULATE
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sorting import ARGSORT, SORT
from nuvec._core.primitives.sources import CONSTANT, IOTA
from nuvec._frontend.trees.statics import Identity
from nuvec._onnx.definitions import NATIVE

_VIEWS = views.RESHAPE, views.TRANSPOSE, views.BROADCAST, views.SLICE


def key_of(x: Any) -> Any:
    """Equal only where all values of the symbols make them equal. Comparing keys records no guard."""
    if type(x) in SYMBOLIC or isinstance(x, Tape):
        return Identity(x)
    if isinstance(x, Failure):  # its text may have sizes
        return x.kind
    return tuple(map(key_of, x)) if isinstance(x, tuple | list) else x


def _is(size: int, value: int) -> bool:
    return type(size) is int and size == value


def _around(shape: Shape, axis: int) -> Shape:
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


class Terms:
    """Numbers the terms of any tapes, so that equal ones get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._bits: dict[int, Any] = {}  # of those that are constants

    def term(self, *key: Any) -> int:
        return self._numbers.setdefault(key_of(key), len(self._numbers))

    def of_tape(self, tape: Tape, inputs: Sequence[int], depth: int = 0) -> int:
        values, effects = list(inputs), []
        for op in tape.equations:
            if any(type(size) is int and size < 0 for result in op.types for size in result.shape):
                return self.term(object())
            term = self._of_op(op, [values[v] for v in op.inputs], [tape.types[v].shape for v in op.inputs], depth)
            values += [self.term(term, place) for place in range(len(op.types))] if op.prim.multi else [term]
            effects += [term] * op.effect
        return self.term([values[v] for v in tape.outputs], tape.output_types, effects)

    def _constant(self, op: Equation, bits: Any) -> int:
        self._bits[term := self.term(CONSTANT, op.types[0].dtype, op.types[0].size, bits)] = bits
        return term

    def _of_op(self, op: Equation, inputs: Sequence[int], shapes: Sequence[Shape], depth: int) -> int:
        prim, params = op.prim, op.params
        if prim is BRANCH:
            return self.term(prim, inputs[0], [self.of_tape(tape, inputs[1:], depth) for tape in params])
        if prim is LOOP:
            loop = params[0]
            varying = [self.term("step", depth, *pair) for pair in enumerate(loop.body.input_types[loop.consts :])]
            body = self.of_tape(loop.body, [*inputs[1 : 1 + loop.consts], *varying], depth + 1)
            return self.term(prim, body, inputs[0], inputs[1 + loop.consts :], loop[2:])
        if prim.multi:
            return self.term(prim, params, inputs, shapes)
        shape = op.types[0].shape
        if prim is CONSTANT or (prim in _VIEWS and inputs[0] in self._bits):
            return self._constant(op, params[0] if prim is CONSTANT else self._bits[inputs[0]])
        if any(_is(size, 0) for size in shape) or (prim in (IOTA, ARGSORT) and _is((shapes or [shape])[0][-1], 1)):
            return self._constant(op, 0)
        description = self._described(op, inputs, shapes)
        return description if isinstance(description, int) else self.term(prim, op.types[0].dtype, *description)

    def _described(self, op: Equation, inputs: Sequence[int], shapes: Sequence[Shape]) -> int | tuple[Any, ...]:
        """The input's term if the op is idle."""
        prim, params, shape = op.prim, op.params, op.types[0].shape
        if prim.scalar is not None:
            return params, inputs
        if prim is views.RESHAPE or (prim is SORT and _is(shape[-1], 1)):
            return inputs[0]
        if prim is views.TRANSPOSE:
            order = [axis for axis in params[0] if not _is(shapes[0][axis], 1)]
            kept = sorted(order)
            return inputs[0] if order == kept else (inputs, [shapes[0][a] for a in kept], [*map(kept.index, order)])
        if prim is views.BROADCAST:
            padded = (1,) * (len(shape) - len(shapes[0])) + shapes[0]
            pairs = [pair for pair in zip(padded, shape, strict=True) if key_of(pair) != (1, 1)]
            return (inputs, pairs) if any(key_of(a) != key_of(b) for a, b in pairs) else inputs[0]
        if prim in (views.SLICE, views.UPDATE):
            part = shape if prim is views.SLICE else shapes[1]
            if any(_is(size, 0) for size in part):
                return inputs[0]
            axes = zip(shapes[0], part, *params, strict=True)
            cuts = [(n, m, start, 1 if _is(m, 1) else step) for n, m, start, step in axes]
            cuts = [cut for cut in cuts if key_of(cut) != (1, 1, 0, 1)]
            is_whole = all(key_of(cut) == key_of((cut[0], cut[0], 0, 1)) for cut in cuts)
            return inputs[-1] if is_whole else (inputs, cuts)
        if prim is views.CONCAT:
            parts = [(x, _around(own, params[0])) for x, own in zip(inputs, shapes, strict=True)]
            parts = [part for part in parts if not _is(part[1][1], 0)]
            return parts[0][0] if len(parts) == 1 else (parts,)
        if prim in (REDUCE, ACCUMULATE):
            return inputs[0] if _is(shapes[0][params[1]], 1) else (inputs, params[0], _around(shapes[0], params[1]))
        if prim is MATMUL:
            return inputs, prod(shape[:-2]), shapes[0][-2:], shape[-1]
        if prim is NATIVE and "strides" in (attributes := dict(params[2])):
            # A lone window has no stride, and it is all the same how far the padding reaches beyond it.
            rank, ends = len(shape) - 2, attributes.pop("pads", ())
            moves = zip(shape[2:], attributes.pop("strides"), ends[rank:] or [0] * rank, strict=True)
            params = params[0], [*attributes.items()], ends[:rank], [move for move in moves if not _is(move[0], 1)]
        return params, inputs, shapes, shape

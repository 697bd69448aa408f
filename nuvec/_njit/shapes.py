"""The shapes of what a function returns, from those of its inputs and from the numbers that it is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.layout import Shape
from nuvec._njit.analysis import needed_for
from nuvec._njit.ir import Block, Op, Program, Value, evaluate

_UNSET: Any = object()  # agrees with any number; None stands for an unknown one


def _met(a: Any, b: Any) -> Any:
    return b if a is _UNSET else a if b is _UNSET or a == b else None


class ResultShapes:
    """Propagates constants through the few ops that the extents depend on."""

    def __init__(self, program: Program) -> None:
        self._program, self._needed = program, needed_for(program.body, program.body.results)
        self._ops = {
            block: [op for op in block.ops if op in self._needed]
            for block in (program.body, *(inner for op in program.body.walk() for inner in op.blocks))
        }
        self.numbers = [not x.shape and x.pointer in self._needed for x in program.inputs]  # the inputs that matter

    def extents(self, shapes: Sequence[Shape], numbers: Sequence[Any]) -> list[int | None]:
        """Of all results, in one list. A number is None where it is not known."""
        known: dict[Value, Any] = {}
        for buffer, shape, number in zip(self._program.inputs, shapes, numbers, strict=True):
            known |= {x: x.dtype.type(n) for x, n in zip(buffer.shape, shape, strict=True)}
            known[buffer.pointer] = None if number is None else buffer.pointer.dtype.type(number)
        return [None if n is None or n is _UNSET else max(int(n), 0) for n in self._run(self._program.body, known)]

    def _run(self, block: Block, known: dict[Value, Any]) -> list[Any]:
        for op in self._ops[block]:
            known |= zip(op.results, self._results(op, [_number(x, known) for x in op.args], known), strict=False)
        return [_number(x, known) for x in block.results]

    def _results(self, op: Op, args: list[Any], known: dict[Value, Any]) -> list[Any]:
        if op.name == "loop":
            carries = args[1:]
            while True:
                known |= zip(op.blocks[0].params, [None, *carries], strict=True)
                before, carries = carries, [*map(_met, carries, self._run(op.blocks[0], known)[1:])]
                if all(a is b for a, b in zip(before, carries, strict=True)):
                    return [None, *carries]
        if op.name in ("if", "select"):
            sides = [self._run(block, known) for block in op.blocks] or [args[1:2], args[2:]]
            return [*map(_met, *sides)] if args[0] is None or args[0] is _UNSET else sides[not args[0]]
        if op.name == "load":
            return args[:1] if op.args[0].op is None else [None]
        if any(x is None or x is _UNSET for x in args) or len(op.results) != 1:
            return [None] * len(op.results)
        return [evaluate(op.name, op.results[0].dtype, args)]


def _number(x: Value, known: dict[Value, Any]) -> Any:
    return _UNSET if x.is_undefined else x.number if x.block is None else known.get(x)

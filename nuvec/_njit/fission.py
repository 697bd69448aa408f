"""Loop fission for the adjoints of stencils.

The adjoint of reading `u[i - 1]` and `u[i + 1]` adds to both, so each trip depends on an earlier one, and the loop
cannot be vectorised. But sums commute. So the loop keeps one of them, and leaves the others' terms in rows, each of
which a loop of its own then adds.
"""

from __future__ import annotations

import functools
import operator

from nuvec._core.base.dtypes import float64
from nuvec._njit.analysis import Regions, prune
from nuvec._njit.forward import Copier, is_pure
from nuvec._njit.ir import Block, Builder, Op, Program, Value, may_stop
from nuvec._njit.scalars import LIBM

_MIN_TRIPS = 16


def with_stencils_split(program: Program) -> Program:
    copier = _Splitter(program)
    copy = copier.start(program)
    copier.finish(program)
    prune(copy.body, [x.pointer for x in copy.outputs])
    return copy


def _affine_ops(x: Value, block: Block) -> list[Op] | None:
    """The ops that compute it from the trip's number, if they are sums and products alone."""
    if x.block is not block or x is block.params[0]:
        return []
    if x.op is None or x.op.name not in ("add", "sub", "mul"):
        return None
    first, second = (_affine_ops(own, block) for own in x.op.args)
    return None if first is None or second is None else [*first, *second, x.op]


def _deferred(block: Block) -> list[Op]:
    """The sums to take out of a loop that nothing else keeps from being vectorised."""
    is_plain = all(op.name in ("load", "store", "add_to", "pop") or is_pure(op) for op in block.ops)
    has_sums_alone = all(x.op is not None and x.op.name == "accumulate" for x in block.results[1:])
    if may_stop(block) or not (is_plain and has_sums_alone) or any(op.name in LIBM for op in block.ops):
        return []
    accesses = [op for op in block.ops if op.name in ("load", "store", "add_to")]
    if any(op.args[0].block is block or _affine_ops(op.args[1], block) is None for op in accesses):
        return []
    moving = [op for op in accesses if op.name == "add_to" and _moves(op.args[1], block)]
    firsts = {op.args[0]: op.args[1] for op in moving[::-1]}
    read = {op.args[0] for op in accesses if op.name != "add_to"}
    return [op for op in moving if op.args[1] is not firsts[op.args[0]] and op.args[0] not in read]


def _moves(position: Value, block: Block) -> bool:
    return block.params[0] in (position, *(x for op in _affine_ops(position, block) or () for x in op.args))


class _Splitter(Copier):
    def __init__(self, program: Program) -> None:
        super().__init__(Builder(program.builder.name))
        self._regions = Regions(program.body)
        self._rows: dict[Op, tuple[Value, Op]] = {}  # of each deferred sum, with its loop

    def op(self, op: Op) -> None:
        if op in self._rows:
            row, loop = self._rows[op]
            last, trip = self.value(loop.args[0]) - 1, self.value(loop.blocks[0].params[0])
            self.builder.store(row, last - trip, self.value(op.args[2]))
        elif op.name == "loop" and (sums := _deferred(op.blocks[0])):
            found = self.builder.branch(
                self._may_split(op, sums), lambda: self._split(op, sums), lambda: self._whole(op)
            )
            self.values |= zip(op.results, found, strict=True)
        else:
            super().op(op)

    def _may_split(self, loop: Op, sums: list[Op]) -> Value:
        """A sum may come later only if the loop does not read its memory, under another name."""
        read = [op.args[0] for op in loop.blocks[0].ops if op.name in ("load", "store")]
        pairs = [(op.args[0], x) for op in sums for x in read if self._regions[x] is self._regions[op.args[0]]]
        tests = (~self.value(a).eq(self.value(b)) for a, b in pairs)
        return functools.reduce(operator.and_, tests, self.value(loop.args[0]) >= _MIN_TRIPS)

    def _whole(self, loop: Op) -> list[Value]:
        super().op(loop)
        return [*map(self.value, loop.results)]

    def _split(self, loop: Op, sums: list[Op]) -> list[Value]:
        builder, (block,), count = self.builder, loop.blocks, self.value(loop.args[0])
        self._rows = {op: (builder.alloc(float64, count), loop) for op in sums}
        results, rows, self._rows = self._whole(loop), self._rows, {}

        def add(op: Op, step: Value) -> None:
            self.values[block.params[0]] = count - 1 - step  # which is forwards in memory, as a rule
            for own in _affine_ops(op.args[1], block) or ():
                self.op(own)
            builder.emit("add_to", [*map(self.value, op.args[:2]), builder.load(rows[op][0], step)], [])

        for op in sums:
            builder.each(count, functools.partial(add, op))
        return results

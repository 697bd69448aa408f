"""Reverse mode: a copy of a program, which saves what is needed, and then its ops' adjoints in reverse order.

Adjoints and shadows are float64. A block pushes its saved values as it ends, and its reverse pops them as it starts.
Much is made that nothing needs, and pruned afterwards: a push lives only if its pop does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from nuvec._core.base.dtypes import float64
from nuvec._core.control.lists import pick
from nuvec._core.graph.primitive import Flags
from nuvec._njit.analysis import prune
from nuvec._njit.arrays import Array, product
from nuvec._njit.forward import Copier, activity, is_pure
from nuvec._njit.ir import Block, Buffer, Builder, Op, Program, Value, may_stop
from nuvec._njit.saving import Saving, free_values, with_inner
from nuvec._njit.scalars import chained, has_slope

Adjoints = dict[Value, Value]  # one that is missing is a structural zero


def adjoint_program(program: Program, inputs: Flags) -> Program:
    """From the inputs, and then the outputs' cotangents, to the cotangents of the chosen inputs."""
    derived, logged = _derive(program, inputs, {})
    return _derive(program, inputs, logged)[0] if logged else derived


def _derive(program: Program, inputs: Flags, logged: Mapping[int, int]) -> tuple[Program, dict[int, int]]:
    builder, is_active = Builder(program.builder.name), activity(program, inputs)
    copier = Copier(builder, lambda x: bool(x.kind.holder) and is_active(x))
    copier.shadow_dtype = float64
    copy = copier.start(program)
    cotangents, wanted = [*map(copier.given_twin, program.outputs)], pick(program.inputs, inputs)
    gradients, shadows = [*map(copier.given_twin, wanted)], []
    for buffer, gradient in zip(wanted, gradients, strict=True):
        if gradient.pointer.dtype == float64:
            _flat(gradient).fill(lambda _: builder.const(-0.0, float64))
        else:
            copier.twins[buffer.pointer] = builder.alloc(float64, product(builder, gradient.shape), marked=True)
        shadows.append(gradient._replace(pointer=copier.twins[buffer.pointer]))
    copier.finish(program)
    sweep = _Sweep(copy, inputs, {copier.values[x]: twin for x, twin in copier.twins.items()}, logged)
    for gradient, shadow in zip(gradients, shadows, strict=True):
        if gradient.pointer is not shadow.pointer:
            _flat(gradient).fill(_flat(shadow).get)
    prune(copy.body, [x.pointer for x in gradients])
    pushed = {op.args[0].op for op in copy.body.walk() if op.name == "push"}
    saved = [op for op in sweep.saved_loads if op in pushed]
    return Program(builder, copy.extents, [*copy.inputs, *cotangents], gradients), sweep.saving.worth_logging(saved)


def _flat(buffer: Buffer) -> Array:
    return Array.dense(buffer.pointer, [product(buffer.pointer.builder, buffer.shape)])


@attrs.define
class _Frame:
    """A block whose reverse is being built."""

    reverse: Block
    values: dict[Value, Value]
    now: Op | None = None  # the op whose turn it is


class _Sweep:
    def __init__(self, program: Program, inputs: Flags, shadows: Mapping[Value, Value], logged: Mapping[int, int]):
        self._builder, self._shadows, self._is_active = program.builder, shadows, activity(program, inputs)
        self._outputs, self._frames = {x.pointer for x in program.outputs}, dict[Block, _Frame]()
        self.saving, self.saved_loads = Saving(program.body, logged), list[Op]()
        self._zero = self._builder.const(-0.0, float64)
        self._pushes: list[tuple[Block, Op | None, Sequence[Op]]] = []  # with the op that they go before
        self._block(program.body, {}, {})
        for block, op, ops in self._pushes:
            place = len(block.ops) if op is None else block.ops.index(op)
            block.ops[place:place] = ops

    def _block(self, block: Block, adjoints: Adjoints, known: dict[Value, Value]) -> None:
        frame = self._frames[block] = _Frame(self._builder.current, known)
        for op in block.ops[::-1]:
            frame.now, self._builder.line = op, op.line
            if op.name == "if":
                self._if(op, adjoints)
            elif op.name == "loop":
                self._loop(op, adjoints)
            elif op.name == "store":
                self._store(block, op, adjoints)
            elif op.results and (adjoint := adjoints.pop(op.results[0], None)) is not None:
                self._pull(op, adjoint, adjoints)

    def _value(self, x: Value) -> Value:
        """A value of the forward sweep, for the backward one."""
        if x.block is None or x.block is self._builder.body:
            return x
        frame = self._frames[x.block]
        if x not in frame.values:
            assert frame.now is not None
            if x.op is not None and self.saving.can_repeat(x.op, frame.now):
                self._repeat(x.op, frame)
            else:
                push = Op("push", [x], [])
                self._pushes.append((x.block, None, [push]))
                frame.reverse.ops.insert(0, pop := Op("pop", [], [], push))
                pop.results = [Value(self._builder, x.kind, frame.reverse, pop, name=x.name)]
                frame.values[x] = pop.results[0]
                self.saved_loads += [x.op] if x.op is not None and x.op.name == "load" else []
        return frame.values[x]

    def _repeat(self, op: Op, frame: _Frame) -> None:
        copier, line = _Repeater(self._builder), self._builder.line
        copier.values = {x: self._value(x) for x in free_values(op)}
        with self._builder.inside(frame.reverse):
            copier.op(op)
        frame.values |= {x: copier.values[x] for x in op.results if x not in frame.values}
        self._builder.line = line

    def _add(self, adjoints: Adjoints, x: Value, term: Value | None) -> None:
        if term is not None and self._is_number(x):
            adjoints[x] = adjoints.get(x, self._zero).apply("accumulate", term)

    def _is_number(self, x: Value) -> bool:
        """Whether it has an adjoint."""
        return not x.kind.holder and self._is_active(x)

    def _shadow(self, access: Op) -> tuple[Value, Value]:
        return self._value(self._shadows[access.args[0]]), self._value(access.args[1])

    def _pull(self, op: Op, adjoint: Value, adjoints: Adjoints) -> None:
        if op.name == "load":
            self._builder.emit("add_to", [*self._shadow(op), adjoint], [])
        elif is_pure(op) and has_slope(op.name):
            result, args = self._value(op.results[0]), [*map(self._value, op.args)]
            for number, x in enumerate(op.args):
                if self._is_number(x):
                    self._add(adjoints, x, chained(op.name, op.detail, result, args, number, adjoint))

    def _store(self, block: Block, op: Op, adjoints: Adjoints) -> None:
        builder, pointer = self._builder, op.args[0]
        if self._is_active(pointer):
            place = self._shadow(op)
            self._add(adjoints, op.args[2], builder.load(*place).cast(float64))
            if pointer not in self._outputs:
                builder.store(*place, self._zero)
        if self.saving.logs(op):
            load = Op("load", op.args[:2], [], line=op.line)
            load.results = [Value(builder, op.args[2].kind, block, load)]
            self._pushes.append((block, op, [load, push := Op("push", [*load.results], [])]))
            place = self._value(pointer), self._value(op.args[1])
            builder.store(*place, builder.emit("pop", [], [op.args[2].kind], push).results[0])

    def _has_work(self, op: Op) -> bool:
        ops = with_inner(op)
        stores = any(own.name == "store" and (self._is_active(own.args[0]) or self.saving.logs(own)) for own in ops)
        return stores or any(map(self._is_number, op.results))

    def _if(self, op: Op, adjoints: Adjoints) -> None:
        if not self._has_work(op):
            return
        outer, seeds = [*filter(self._is_number, free_values(op))], [adjoints.pop(x, None) for x in op.results]

        def side(block: Block) -> list[Value]:
            own = {x: adjoints[x] for x in outer if x in adjoints}
            for x, seed in zip(block.results, seeds, strict=True):
                self._add(own, x, seed)
            self._block(block, own, {})
            return [own.get(x, self._zero) for x in outer]

        found = self._builder.branch(self._value(op.args[0]), lambda: side(op.blocks[0]), lambda: side(op.blocks[1]))
        adjoints |= zip(outer, found, strict=True)

    def _loop(self, op: Op, adjoints: Adjoints) -> None:
        if not self._has_work(op):
            return
        (block,) = op.blocks
        flags = [*map(self._is_number, block.params)]
        firsts, params, nexts, finals = (pick(own, flags) for own in (op.args, block.params, block.results, op.results))
        outer = [*filter(self._is_number, free_values(attrs.evolve(op, args=[])))]
        trips = self._value(op.results[0] if may_stop(block) else op.args[0])

        def body(trip: Value, carries: list[Value]) -> list[Value]:
            own = dict(zip(outer, carries, strict=False))
            for x, seed in zip(nexts, carries[len(outer) :], strict=True):
                self._add(own, x, seed)
            self._block(block, own, {block.params[0]: trips - 1 - trip})
            return [own.get(x, self._zero) for x in (*outer, *params)]

        found = self._builder.fold(trips, [adjoints.get(x, self._zero) for x in (*outer, *finals)], body)
        adjoints |= zip(outer, found, strict=False)
        for x, term in zip(firsts, found[len(outer) :], strict=True):
            self._add(adjoints, x, term)


class _Repeater(Copier):
    def op(self, op: Op) -> None:
        if op.name != "fail":  # the forward sweep has made the check
            super().op(op)

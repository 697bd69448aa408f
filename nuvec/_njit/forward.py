"""Forward mode: a copy of a program in which each active value has a tangent beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nuvec._core.base.dtypes import DType
from nuvec._core.control.lists import pick
from nuvec._core.graph.primitive import Flags
from nuvec._njit.analysis import Regions, active_regions, prune
from nuvec._njit.arrays import product
from nuvec._njit.ir import Block, Buffer, Builder, Kind, Op, Program, Value
from nuvec._njit.scalars import chained

_IMPURE = ("load", "store", "add_to", "alloc", "grow", "call", "fail", "push", "pop")


def is_pure(op: Op) -> bool:
    return not op.blocks and op.name not in _IMPURE


class Copier:
    """Builds ops again, with a twin for each value that `has_twin`. A pointer's twin points to its shadow: memory of
    the same layout, for the derivatives.
    """

    def __init__(self, builder: Builder, has_twin: Callable[[Value], bool] = lambda x: False) -> None:
        self.builder, self.has_twin = builder, has_twin
        self.values: dict[Value, Value] = {}
        self.twins: dict[Value, Value] = {}
        self._copies: dict[Op, Op] = {}
        self.shadow_dtype: DType | None = None  # in reverse mode, where shadows start as structural zeros

    def value(self, x: Value) -> Value:
        if x.block is not None:
            return self.values[x]
        return self.builder.undefined(x.kind) if x.is_undefined else self.builder.const(x.number, x.dtype)

    def twin(self, x: Value, like: Value) -> Value:
        if x in self.twins:
            return self.twins[x]
        return self.builder.undefined(self._twin_kind(like)) if like.kind.holder else self.builder.const(-0.0, x.dtype)

    def _twin_kind(self, x: Value) -> Kind:
        return x.kind._replace(dtype=self.shadow_dtype or x.dtype)

    def _paired(self, sources: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        twins = (self.twin(x, target) for x, target in zip(sources, targets, strict=True) if self.has_twin(target))
        return [*map(self.value, sources), *twins]

    def _bind(self, targets: Sequence[Value], made: Sequence[Value]) -> None:
        self._name(self.values, targets, made[: len(targets)], "")
        self._name(self.twins, [*filter(self.has_twin, targets)], made[len(targets) :], "d_")

    @staticmethod
    def _name(table: dict[Value, Value], targets: Sequence[Value], made: Sequence[Value], prefix: str) -> None:
        for target, value in zip(targets, made, strict=True):
            table[target] = value
            if value.block is not None and target.name and not value.name:
                value.name = prefix + target.name

    def block(self, block: Block, targets: Sequence[Value]) -> list[Value]:
        for op in block.ops:
            self.op(op)
        return self._paired(block.results[: len(targets)], targets)

    def op(self, op: Op) -> None:
        builder = self.builder
        builder.line = op.line
        if op.name == "if":
            then, otherwise = (lambda inner=inner: self.block(inner, op.results) for inner in op.blocks)
            self._bind(op.results, builder.branch(self.value(op.args[0]), then, otherwise))
        elif op.name == "loop":
            self._loop(op)
        elif op.name == "select":
            condition, sides = self.value(op.args[0]), (self._paired([x], op.results) for x in op.args[1:])
            self._bind(op.results, [*map(condition.select, *sides)])
        else:
            args = [*map(self.value, op.args)]
            if is_pure(op):
                made = [builder.apply(op.name, *args, detail=op.detail)]
            elif op.name == "load":
                made = [builder.load(*args)]
            else:
                detail = self._copies[op.detail] if op.name == "pop" else op.detail
                self._copies[op] = builder.emit(op.name, args, [x.kind for x in op.results], detail)
                made = self._copies[op].results
            self._bind(op.results, [*made, *self._twin_op(op, args, made)])

    def _loop(self, op: Op) -> None:
        (block,) = op.blocks
        # A carry that never changes needs no place.
        carries = zip(op.args[1:], block.params[1:], block.results[1:], strict=True)
        fixed = [(first, param) for first, param, last in carries if last is param or last is first]

        def body(trip: Value, params: list[Value]) -> list[Value]:
            self._bind(block.params, [trip, *params])
            for first, param in fixed:
                self._bind([param], self._paired([first], [param]))
            return self.block(block, [block.results[0], *block.params[1:]])

        made = self.builder.loop(self.value(op.args[0]), self._paired(op.args[1:], block.params[1:]), body)
        twins = pick(op.results, [*map(self.has_twin, block.params)])
        self._name(self.values, op.results, made[: len(op.results)], "")
        self._name(self.twins, twins, made[len(op.results) :], "d_")

    def _twin_op(self, op: Op, args: Sequence[Value], made: Sequence[Value]) -> Sequence[Value]:
        builder, is_reverse = self.builder, self.shadow_dtype is not None
        if op.name in ("store", "grow") and self.has_twin(op.args[0]):
            shadow = self.twin(op.args[0], op.args[0])
            if op.name == "grow":
                builder.emit("grow", [shadow, args[1]], [], is_reverse)
            elif not is_reverse:
                builder.store(shadow, args[1], self.twin(op.args[2], op.args[2]))
        if not any(map(self.has_twin, op.results)):
            return []
        if op.name == "alloc":
            return builder.emit("alloc", args, [self._twin_kind(made[0])], is_reverse or op.detail).results
        if op.name == "load":
            return [builder.load(self.twin(op.args[0], op.args[0]), args[1])]
        total = made[0].like(-0.0)
        for place, x in enumerate(op.args):
            if x in self.twins and (term := chained(op.name, op.detail, made[0], args, place, self.twins[x])):
                total = total.apply("accumulate" if op.name == "accumulate" else "add", term.cast(total.dtype))
        return [total]

    def start(self, program: Program) -> Program:
        """The copy's parameters and tables."""
        for x in program.body.params:
            self.values[x] = self.builder.parameter(x.kind, x.name)
        for (pointer, _), content in program.builder.tables:
            self.values[pointer] = self.builder.table(content)
        inputs, outputs = ([*map(self.buffer, own)] for own in (program.inputs, program.outputs))
        return Program(self.builder, [*map(self.value, program.extents)], inputs, outputs)

    def buffer(self, buffer: Buffer) -> Buffer:
        return Buffer(self.value(buffer.pointer), [*map(self.value, buffer.shape)])

    def given_twin(self, buffer: Buffer) -> Buffer:
        """A new parameter, like the buffer."""
        pointer = self.twins[buffer.pointer] = self.builder.parameter(buffer.pointer.kind, f"d_{buffer.pointer.name}")
        return self.buffer(buffer)._replace(pointer=pointer)

    def finish(self, program: Program) -> None:
        """Copies the body. An input without a derivative gets a shadow if one variable holds it and one that has."""
        for pointer, shape in (*program.inputs, *(table for table, _ in program.builder.tables)):
            if self.has_twin(pointer) and pointer not in self.twins:
                size = product(self.builder, [*map(self.value, shape)])
                self.twins[pointer] = self.builder.alloc(self._twin_kind(pointer).dtype, size, marked=True)
        self.block(program.body, [])


def activity(program: Program, inputs: Flags) -> Callable[[Value], bool]:
    """The outputs count as active in any case, since their derivatives must be filled."""
    regions = Regions(program.body)
    sources, targets = [x.pointer for x in pick(program.inputs, inputs)], [x.pointer for x in program.outputs]
    active = active_regions(program.body, regions, sources, targets) | {*targets}
    return lambda x: regions[x] in active


def simplified(program: Program, outputs: Flags) -> Program:
    """A copy that gives only some outputs."""
    copier = Copier(Builder(program.builder.name))
    copy = copier.start(program)
    copier.finish(program)
    copy.outputs = pick(copy.outputs, outputs)
    prune(copy.body, [x.pointer for x in copy.outputs])
    return copy


def tangent_program(program: Program, inputs: Flags) -> Program:
    """From the inputs, and then the tangents of the chosen ones, to the tangents of the outputs."""
    copier = Copier(Builder(program.builder.name), activity(program, inputs))
    copy = copier.start(program)
    copy.inputs += map(copier.given_twin, pick(program.inputs, inputs))
    copy.outputs = [*map(copier.given_twin, program.outputs)]
    copier.finish(program)
    prune(copy.body, [x.pointer for x in copy.outputs])
    return copy

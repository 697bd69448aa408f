"""Turns a group of stores into a launch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import reduce
from operator import add
from typing import Any

import attrs

from nuvec._compiler.expressions import Applied, Constant, Expression, Indexed, Position, layouts
from nuvec._compiler.fusion import Group, Store
from nuvec._compiler.language import Buffer, Kernel, Launch, Mode, Operand, View
from nuvec._core.base.dtypes import DType, int64, is_float
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.graph.primitive import Primitive
from nuvec._core.primitives.elementwise import CHECK
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Code, Instr, Scalar


class KernelWriter:
    """Scalar code, with the operands that it uses."""

    def __init__(self, rank: int, number_failure: Callable[[Failure], int]) -> None:
        self.code, self.rank, self._number_failure = Code(), rank, number_failure
        self.operands: list[Operand] = []
        self.ops: dict[str, None] = {}
        self.lines: dict[str, None] = {}
        self._numbers: dict[Operand, int] = {}

    def operand(self, buffer: Buffer | None, strides: Shape, offset: int) -> int:
        operand = Operand(buffer, strides, offset)
        if (number := self._numbers.setdefault(operand, len(self.operands))) == len(self.operands):
            self.operands.append(operand)
        return number

    def integer(self, value: int) -> Scalar:
        """An int64 that arrives at run time. Each gets its own operand, so that equal values do not alter the code."""
        self.operands.append(Operand(None, (0,) * self.rank, value))
        return self.code.pure("position", int64, (), len(self.operands) - 1)

    def apply(self, prim: Primitive, params: Sequence[object], args: Sequence[Scalar]) -> Scalar:
        self.ops[prim.name] = None
        if prim is CHECK:
            assert isinstance(params[0], Failure)
            self.code.effect("check", args=(*args[1:], self.integer(self._number_failure(params[0]))))
        return self._computed(prim, params, args)

    def _computed(self, prim: Primitive, params: Sequence[object], args: Sequence[Scalar]) -> Scalar:
        assert prim.scalar is not None
        return prim.scalar(*args, *params)

    def reduced(self, kind: str, result: Scalar) -> Scalar:
        """Which zero a max or min finds depends on the order, so adding 0.0 makes it the positive one."""
        self.ops[kind] = None
        return result + 0.0 if kind in ("max", "min") and is_float(result.dtype) else result

    def launch(self, mode: Mode, extents: Shape, ordered_axes: int = 0, trips: int = 1) -> Launch:
        self.code.known.clear()  # its values refer to it, and only the collector would free such a cycle
        accesses = tuple(operand.access() for operand in self.operands)
        kernel = Kernel(mode, self.rank, accesses, tuple(self.code.instrs), ordered_axes)
        return Launch(kernel, extents, tuple(self.operands), tuple(self.ops), trips, tuple(filter(None, self.lines)))


class Kernels:
    """Those of one plan. An outline has one `apply` instruction for each op, so a model's layers are expanded once."""

    def __init__(self, number_failure: Callable[[Failure], int]) -> None:
        self.number_failure = number_failure
        self._dtypes: dict[Hashable, DType] = {}
        self._by_outline: dict[Kernel, Kernel] = {}

    def write(self, group: Group, needed: Collection[Buffer]) -> Launch:
        """Stores to buffers that are not `needed` elsewhere stay in registers."""
        outline, *rest = _GroupWriter(group, self).write(needed)
        if (kernel := self._by_outline.get(outline)) is None:
            kernel = self._by_outline[outline] = attrs.evolve(outline, code=_expanded(outline.code))
        return Launch._make((kernel, *rest))

    def result_dtype(self, op: tuple[Any, ...], dtypes: Sequence[DType]) -> DType:
        if (dtype := self._dtypes.get(key := (op, *dtypes))) is None:
            code, (prim, *params) = Code(), op
            args = [code.pure("argument", own, (), place) for place, own in enumerate(dtypes)]
            dtype = self._dtypes[key] = prim.scalar(*args, *params).dtype
        return dtype


def _expanded(outline: Sequence[Instr]) -> tuple[Instr, ...]:
    code, values = Code(), list[Scalar]()
    for op, dtype, places, attr in outline:
        args = [values[place] for place in places]
        if op == "apply":
            values.append(attr[0].scalar(*args, *attr[1:]))
        else:
            values.append((code.effect if op in ("store", "check") else code.pure)(op, dtype, args, attr))
    return tuple(code.instrs)


class _GroupWriter(KernelWriter):
    def __init__(self, group: Group, kernels: Kernels) -> None:
        self._group, self._kernels = group, kernels
        self._axes, self._extents, self._ordered_axes = _merge_axes(group)
        super().__init__(len(self._extents), kernels.number_failure)
        self._values: dict[int, Scalar] = {}
        self._stored: dict[Buffer, Scalar] = {}

    def write(self, needed: Collection[Buffer]) -> Launch:
        pending = []
        for store in self._group.stores:
            value, offset = self._stored_value(store)
            if store.reduces or store.combines or not isinstance(store.value, Applied):
                self.lines[store.line] = None
            if store.is_partial or store.view.buffer in needed:
                pending.append((store.view, value, offset))
            if not store.is_partial:
                self._stored[store.view.buffer] = value
        for view, value, offset in pending:
            self.code.effect("store", value.dtype, (value, *offset), self._place(*view))
        return self.launch(self._group.mode, self._extents, self._ordered_axes)

    def _computed(self, prim: Primitive, params: Sequence[object], args: Sequence[Scalar]) -> Scalar:
        op = prim, *params
        return self.code.pure("apply", self._kernels.result_dtype(op, [arg.dtype for arg in args]), args, op)

    def _stored_value(self, store: Store) -> tuple[Scalar, tuple[Scalar, ...]]:
        value = self._value(store.value)
        offset = (self._offset(store.target),) if isinstance(store.target, Indexed) else ()
        if store.reduces:
            value = self.reduced(store.reduces, self.code.pure("reduce", value.dtype, (value,), store.reduces))
        if store.combines:
            self.ops["scatter"] = None
            if store.combines != "set":
                value = combine(store.combines, self._load(store.view, offset), value)
        return value, offset

    def _place(self, buffer: Buffer | None, layout: Layout) -> int:
        return self.operand(buffer, tuple([layout.strides[axis] for axis in self._axes]) or (0,), layout.offset)

    def _load(self, view: View, offset: Sequence[Scalar] = ()) -> Scalar:
        dtype: DType = view.buffer.dtype
        return self.code.pure("load", dtype, offset, self._place(*view))

    def _offset(self, indexed: Indexed) -> Scalar:
        pairs = zip(map(self._value, indexed.indices), indexed.strides, strict=True)
        return reduce(add, [index if stride == 1 else index * self.integer(stride) for index, stride in pairs])

    def _value(self, expression: Expression) -> Scalar:
        if id(expression) not in self._values:
            self._values[id(expression)] = self._compute(expression)
        return self._values[id(expression)]

    def _compute(self, expression: Expression) -> Scalar:
        match expression:
            case View(buffer=buffer):
                return self._stored[buffer] if buffer in self._stored else self._load(expression)
            case Constant(dtype, bits):
                return self.code.pure("literal", dtype, (), bits)
            case Position(layout):
                return self.code.pure("position", int64, (), self._place(None, layout))
            case Indexed():
                self.ops["gather"] = None
                return self._load(expression.view, [self._offset(expression)])
            case Applied():
                args = [self._value(arg) for arg in expression.args]
                self.lines[expression.line] = None
                return self.apply(expression.prim, expression.params, args)


def _merge_axes(group: Group) -> tuple[list[int], Shape, int]:
    """Merge neighbouring axes that every operand walks as one. Gives each run's last axis and its extent."""
    shape, rank = group.shape, len(group.shape)
    stores = group.stores if rank > 1 else ()
    used = [layout.strides for store in stores for part in (store.target, store.value) for layout in layouts(part)]
    kept_apart = {"rows": {rank - 1}, "columns": {rank - 2, rank - 1}}.get(group.mode, {group.ordered_axes})
    axes: list[int] = []
    extents: list[int] = []
    for axis, extent in enumerate(shape):
        if axis and axis not in kept_apart and all(strides[axis - 1] == strides[axis] * extent for strides in used):
            axes[-1], extents[-1] = axis, extents[-1] * extent
        else:
            axes.append(axis)
            extents.append(extent)
    return axes, tuple(extents) or (1,), sum(axis < group.ordered_axes for axis in axes)

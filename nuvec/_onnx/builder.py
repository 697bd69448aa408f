"""A graph of ONNX's ops, as it is built. No op is repeated, and one that nothing needs is left out of the file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import (
    DType,
    NumpyArray,
    accumulator,
    bool_,
    int8,
    int16,
    int32,
    int64,
    is_complex,
    real_dtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from nuvec._core.graph.node import Type

Dims: TypeAlias = "Sequence[int | str | None] | None"  # as ONNX declares a shape; None is unknown
Operand: TypeAlias = "Value | float"

_SHORT = dict.fromkeys((bool_, int16, uint16), int32)
_NARROW = _SHORT | {int8: int32, uint8: int32, uint32: int64}
# Where ONNX Runtime has no kernel for a dtype, the op runs on a wider one. To these ops, uint64 is as good as int64.
_WIDER: dict[str, dict[DType, DType]] = {
    "Where": _NARROW | {uint64: int64},
    "CumSum": _NARROW | {uint64: int64},
    "Neg": dict.fromkeys((uint8, uint16, uint32, uint64), int64),
    **dict.fromkeys(("Max", "Min", "Pad", "Less", "LessOrEqual"), _SHORT),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ArgMax", "ArgMin"), _SHORT | {bool_: uint8, uint32: int64}),
    "TopK": _NARROW,
}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "IsNaN", "IsInf")


def held_dtype(dtype: DType) -> DType:
    """Inside the graph a 16-bit float is float32, and a complex number a last axis of two parts."""
    return real_dtype(dtype) if is_complex(dtype) else accumulator(dtype)


def held_shape(array_type: Type) -> tuple[int, ...]:
    return (*array_type.shape, 2) if is_complex(array_type.dtype) else array_type.shape


def _operator(op_type: str, on_bool: str = "", *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        operands = (self.like(other), self) if swap else (self, self.like(other))
        return self.graph.op(on_bool if on_bool and self.dtype is bool_ else op_type, *operands)

    return apply


class Value:
    """A tensor. Python numbers take its dtype. A weight or a constant has `contents`."""

    def __init__(self, graph: Builder, dtype: DType, contents: Callable[[], NumpyArray] | None = None) -> None:
        self.graph, self.dtype, self.contents = graph, dtype, contents
        self.name = ""  # if it is the user's
        self.number: Any = None  # of a constant with no axes
        self.source: Op | None = None
        self.is_static = contents is not None  # it depends on weights and constants alone

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def op(self, op_type: str, *others: Value | None, **attributes: Any) -> Value:
        return self.graph.op(op_type, self, *others, **attributes)

    __add__, __sub__, __mul__ = _operator("Add", "Or"), _operator("Sub"), _operator("Mul", "And")
    __and__, __or__, __xor__ = (
        _operator("BitwiseAnd", "And"),
        _operator("BitwiseOr", "Or"),
        _operator("BitwiseXor", "Xor"),
    )
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __lt__, __gt__, __le__ = _operator("Less"), _operator("Less", swap=True), _operator("LessOrEqual")
    eq = _operator("Equal")

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __abs__(self) -> Value:
        return self.op("Abs")

    def __invert__(self) -> Value:
        return self ^ True if self.dtype is bool_ else self.op("BitwiseNot")  # see `where`

    def cast(self, dtype: DType) -> Value:
        if self.number is not None and np.can_cast(self.dtype, dtype):
            return self.graph.constant(self.number, dtype)
        return self if dtype is self.dtype else self.op("Cast", to=dtype, dtype=dtype)

    def bitcast(self, dtype: DType) -> Value:
        if dtype is self.dtype or {dtype.kind, self.dtype.kind} <= {"i", "u"}:
            return self.cast(dtype)
        return self.op("BitCast", to=dtype, dtype=dtype)

    def where(self, if_true: Operand, if_false: Operand) -> Value:
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        a, b = model.like(if_true), model.like(if_false)
        if model.dtype is bool_:
            return (self & a) | (~self & b)
        # ONNX Runtime turns a -0.0 of the first choice into 0.0, and it swaps the choices to save a `Not`.
        if model.dtype.kind != "f" or _is_no_negative_zero(a):
            return self.op("Where", a, b, dtype=model.dtype)
        return (~self).where(b, a) if _is_no_negative_zero(b) else (~self).where(1, a) * self.where(1, b)

    def any(self) -> Value:
        return self.op("ReduceMax", keepdims=0)


def _is_no_negative_zero(x: Value) -> bool:
    return x.number is not None and bool(x.number != 0 or not np.signbit(x.number))


class Op(NamedTuple):
    op_type: str
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    outputs: Sequence[Value]
    name: str = ""


class Body:
    """A graph, or the subgraph of a loop or a branch."""

    def __init__(self) -> None:
        self.inputs: list[tuple[Value, Dims]] = []
        self.outputs: list[tuple[Value, Dims]] = []
        self.ops: list[Op] = []
        self.known: dict[Hashable, Sequence[Value]] = {}


class Builder:
    def __init__(self) -> None:
        self.top = Body()
        self._open = [self.top]
        self._constants: dict[Hashable, Value] = {}

    def constant(self, value: Any, dtype: DType = int64) -> Value:
        array = np.asarray(value, dtype)
        if (key := (dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = made = Value(self, dtype, lambda: array)
            made.number = None if array.ndim else array[()]
        return self._constants[key]

    def input(self, dtype: DType, dims: Dims = None) -> Value:
        self._open[-1].inputs.append((value := Value(self, dtype), dims))
        return value

    def output(self, value: Value, dims: Dims = None) -> Value:
        """A copy, since each output must be a result of its own in this very graph."""
        self._open[-1].ops.append(Op("Identity", [value], {}, [copy := Value(self, value.dtype)]))
        self._open[-1].outputs.append((copy, dims))
        return copy

    def op(self, op_type: str, *inputs: Any, dtype: DType | None = None, **attributes: Any) -> Value:
        """The result has the first input's dtype, unless the op compares or `dtype` says otherwise."""
        model = inputs[op_type == "Where"].dtype
        dtype = dtype or (bool_ if op_type in _COMPARISONS else model)
        if (wide := _WIDER.get(op_type, {}).get(model)) is None:
            return self.multi(op_type, inputs, [dtype], **attributes)[0]
        operands = [x.cast(wide) if x is not None and x.dtype is model else x for x in inputs]
        return self.op(op_type, *operands, dtype=wide if dtype is model else dtype, **attributes).cast(dtype)

    def multi(
        self, op_type: str, inputs: Sequence[Value | None], dtypes: Sequence[DType], name: str = "", **attributes: Any
    ) -> Sequence[Value]:
        key = op_type, name, *inputs, *((label, x) for label, x in attributes.items())
        if (results := next((body.known[key] for body in self._open if key in body.known), None)) is None:
            # What only weights go into belongs to the main graph, so that a runtime computes and keeps it once.
            is_static = not name and op_type not in ("If", "Loop") and all(x is None or x.is_static for x in inputs)
            body = self.top if is_static else self._open[-1]
            results = body.known[key] = [Value(self, dtype) for dtype in dtypes]
            body.ops.append(Op(op_type, inputs, attributes, results, name))
            for value in results:
                value.source, value.is_static = body.ops[-1], is_static
        return results

    @contextmanager
    def subgraph(self) -> Iterator[Body]:
        """It may use the values of the graphs around it."""
        self._open.append(body := Body())
        try:
            yield body
        finally:
            self._open.pop()

    @contextmanager
    def within(self, body: Body) -> Iterator[None]:
        """Adds to a body that can see only the main graph, even from one of its own subgraphs."""
        nested, self._open = self._open, [self.top, body]
        try:
            yield
        finally:
            self._open = nested

    def include(self, body: Body) -> None:
        self._open[-1].ops += body.ops

    def body_of(self, compute: Callable[[], Sequence[Value]]) -> Body:
        with self.subgraph() as body:
            for value in compute():
                self.output(value)
        return body

    def branch(self, condition: Value, if_true: Body, if_false: Body) -> Sequence[Value]:
        dtypes = [value.dtype for value, _ in if_true.outputs]
        return self.multi("If", [condition], dtypes, then_branch=if_true, else_branch=if_false)

    def require(self, is_valid: Value, message: str) -> Value:
        """The integer 0, or a failure of the run. ONNX has no assertion, but an index out of range is an error.

        A runtime's error names the node, so the message is the name.
        """
        return self.multi("Gather", [self.constant([0]), (~is_valid).any().cast(int64)], [int64], message)[0]

    def after(self, zero: Value, value: Value) -> Value:
        """`value`, made to depend on what `require` gave, so that no runtime can skip that."""
        return value.op("Reshape", value.op("Shape", dtype=int64) + zero, allowzero=1)

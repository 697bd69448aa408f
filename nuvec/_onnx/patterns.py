"""Finds the composite ops that ONNX has as one, such as softmax, by comparing a tape with a trace of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from nuvec._core.base.dtypes import float32, from_bits, to_bits
from nuvec._core.base.sizes import is_symbolic
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.sources import CONSTANT
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._onnx.builder import Value
from nuvec._onnx.equivalence import key_of
from nuvec._onnx.preparing import prepared
from nuvec.nn import activations
from nuvec.nn.normalization import layer_normalized

_ANY_EPS = 0.0123456  # in a pattern, it stands for any number
_DEPTH = 5  # within which a pattern has its landmark
_SATURATED = -100.0  # ONNX's activations give NaN for -inf


class _Pattern(NamedTuple):
    function: Callable[..., Array]  # of an array like its result, and of `vectors` along the last axis
    spell: Callable[..., Value]  # takes the same, after any `eps`
    vectors: int = 0


def _silu(x: Value) -> Value:
    x = x.op("Max", x.like(_SATURATED))
    return x * x.op("Sigmoid")


def _gelu(approximate: str, x: Value) -> Value:
    return x.op("Max", x.like(_SATURATED)).op("Gelu", approximate=approximate)


def _softmax(op_type: str, axis: int, x: Value) -> Value:
    """ONNX's makes NaN of a whole row that holds `inf`, where ours spares the other elements."""
    graph, axes, usual = x.graph, x.graph.constant([axis]), x.op(op_type, axis=axis)

    def spared() -> Sequence[Value]:
        totals = (weights := x.op("Exp")).op("ReduceSum", axes)
        unshifted = weights / totals if op_type == "Softmax" else x - totals.op("Log")
        return [x.eq(math.inf).op("ReduceMax", axes).where(unshifted, usual)]

    has_nan = usual.op("ReduceSum", keepdims=0).op("IsNaN")
    return graph.branch(has_nan, graph.body_of(spared), graph.body_of(lambda: [usual]))[0]


def _layer_norm(eps: float, x: Value, *vectors: Value) -> Value:
    """Where the variance overflows, ONNX Runtime would give zeros."""
    vectors = vectors or (x.like(1).op("Expand", x.op("Shape", dtype=x.graph.constant(0).dtype, start=-1)),)
    result, _, inverse_deviation = x.graph.multi("LayerNormalization", [x, *vectors], [float32] * 3, epsilon=eps)
    return result + 0 / inverse_deviation


def _patterns(root: str, near: set[str], rank: int) -> Iterator[_Pattern]:
    """By the name of the last op, and those of the ops shortly before it."""
    if root == "where":
        yield _Pattern(activations.relu, lambda x: x.op("Relu"))
    if root == "multiply" and "erfc" in near:
        yield _Pattern(activations.gelu, partial(_gelu, "none"))
    if root == "multiply" and "sigmoid" in near:
        yield _Pattern(activations.silu, _silu)
        yield _Pattern(activations.gelu_approx, partial(_gelu, "tanh"))
    for axis in reversed(range(rank)):
        if root == "divide" and "exp" in near:
            yield _Pattern(partial(ops.softmax, axis=axis), partial(_softmax, "Softmax", axis))
        if root == "subtract" and "log1p" in near:
            yield _Pattern(partial(ops.log_softmax, axis=axis), partial(_softmax, "LogSoftmax", axis))
    if root in ("add", "multiply") and "sqrt" in near and rank:
        for count in (2,) if root == "add" else (1, 0):
            yield _Pattern(lambda x, w=None, b=None: layer_normalized(x, w, b, _ANY_EPS), _layer_norm, count)


def _defining(tape: Tape) -> list[Equation | None]:
    return [*[None] * len(tape.input_types), *(op for op in tape.equations for _ in op.types)]


class Matcher:
    def __init__(self) -> None:
        self._traces: dict[Hashable, list[tuple[_Pattern, Tape]]] = {}
        self._equations: dict[int, tuple[Tape, list[Equation | None]]] = {}  # by the tape's id

    def _of(self, tape: Tape) -> list[Equation | None]:
        if id(tape) not in self._equations:
            self._equations[id(tape)] = tape, _defining(tape)
        return self._equations[id(tape)][1]

    def match(self, tape: Tape, variable: int) -> tuple[Callable[..., Value], Sequence[int]] | None:
        """How to spell the variable, and from which others."""
        equations, near, front = self._of(tape), set[str](), {variable}
        root = equations[variable]
        assert root is not None
        if (result := tape.types[variable]).dtype is not float32 or any(type(n) is int and not n for n in result.shape):
            return None
        for _ in range(_DEPTH + 1):
            found = [op for v in front if (op := equations[v]) is not None]
            near, front = near | {op.prim.name for op in found}, {v for op in found for v in op.inputs}
        near &= {"erfc", "sigmoid", "exp", "log1p", "sqrt"}
        if (key := (root.prim.name, frozenset(near), key_of(result))) not in self._traces:
            self._traces[key] = [(x, _traced(x, result)) for x in _patterns(root.prim.name, near, len(result.shape))]
        for pattern, model in self._traces[key]:
            bound, numbers = dict[int, int](), list[float]()
            if self._unify(model, model.outputs[0], tape, variable, bound, numbers):
                return partial(pattern.spell, *numbers), [bound[v] for v in range(len(model.input_types))]
        return None

    def _unify(
        self, model: Tape, own: int, tape: Tape, other: int, bound: dict[int, int], numbers: list[float]
    ) -> bool:
        if own in bound:
            return bound[own] == other
        bound[own], a, b = other, self._of(model)[own], self._of(tape)[other]
        if key_of(model.types[own]) != key_of(tape.types[other]):
            return False
        if a is None or b is None or a.prim is not b.prim or len(a.inputs) != len(b.inputs):
            return a is None
        if a.prim is CONSTANT and key_of(a.params) == (to_bits(_ANY_EPS, float32),) and not is_symbolic(b.params):
            numbers.append(float(from_bits(b.params[0], float32)))
            return True
        pairs = zip(a.inputs, b.inputs, strict=True)
        return key_of(a.params) == key_of(b.params) and all(
            self._unify(model, x, tape, y, bound, numbers) for x, y in pairs
        )


def _traced(pattern: _Pattern, result: Type) -> Tape:
    types = [result, *[result.with_shape(result.shape[-1:])] * pattern.vectors]
    return prepared(trace("export_onnx", types, lambda xs: [pattern.function(*map(wrap, xs))._read()]).tape)

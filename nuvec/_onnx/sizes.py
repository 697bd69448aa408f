"""Symbolic numbers, and the guards on them, as ONNX's ops on the sizes of the inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, bool_, float64, from_bits, int64
from nuvec._core.base.sizes import MIN_SYMBOL, SYMBOLIC, Size, Symbols, estimate, plain, settled
from nuvec._core.scalar import arithmetic
from nuvec._core.scalar.code import function_of
from nuvec._onnx.builder import Body, Builder, Value
from nuvec._onnx.recipes import run_recipe

_DTYPES = {int: int64, float: float64, bool: bool_}
_DIVISIONS = operator.truediv, operator.floordiv, operator.mod


def _recipe(compute: Callable[..., Any]) -> Callable[..., Value]:
    return lambda *args: run_recipe(function_of(compute, [x.dtype for x in args]), args)


def _bit_length(x: Value) -> Value:
    powers = x.graph.constant([1 << power for power in range(63)])
    return (powers <= abs(x)).cast(int64).op("ReduceSum", keepdims=0)


_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, operator.lt, operator.le)},
    operator.gt: lambda a, b: b < a,
    operator.ge: lambda a, b: b <= a,
    operator.eq: Value.eq,
    operator.ne: lambda a, b: ~a.eq(b),
    operator.truediv: lambda a, b: a.cast(float64) / b.cast(float64),
    operator.floordiv: _recipe(arithmetic.floor_divide),
    operator.mod: _recipe(arithmetic.remainder),
    operator.__and__: operator.and_,
    operator.rshift: _recipe(arithmetic.shift_right),
    max: lambda first, *others: first.op("Max", *others),
    min: lambda first, *others: first.op("Min", *others),
    math.floor: lambda x: x.cast(float64).op("Floor"),
    math.ceil: lambda x: x.cast(float64).op("Ceil"),
    math.trunc: lambda x: x,
    int.bit_length: _bit_length,
}
_POWERS = pow, operator.pow
_LIMIT = 1 << 62  # Python's integers do not wrap


def _is_huge(x: Any) -> bool:
    return type(value := estimate(x)) is int and abs(value) >= _LIMIT


class SizeValues:
    """For one trace, while its symbols are open. They are computed in `body`, and cannot fail for any sizes."""

    def __init__(self, graph: Builder, symbols: Symbols, given: Sequence[Any], axes: Sequence[Value]) -> None:
        self._graph, self._symbols, self._given, self._axes = graph, symbols, given, axes
        self.body = Body()
        self._known = {size.number: axis for size, axis in zip(given, axes, strict=True) if type(size) in SYMBOLIC}

    def number(self, x: Any) -> Value:
        if type(x := settled(x)) not in SYMBOLIC or x.symbols is not self._symbols:
            return self._graph.constant(x := plain(x), _DTYPES.get(type(x), int64))
        if x.number not in self._known:
            with self._graph.within(self.body):
                self._known[x.number] = self._computed(x).cast(_DTYPES[type(x.value)])
        return self._known[x.number]

    def _computed(self, x: Any) -> Value:
        factors = [] if x.function else [self._symbols.numbers[n] for monomial in x.terms for n in monomial]
        if any(map(_is_huge, (*x.args, *factors))):
            plain(self._symbols.sizes)
            return self.number(x.value)
        if x.function is None:
            may_wrap = any(len(monomial) > 1 or abs(factor) >> 16 for monomial, factor in x.terms.items())
            return self._polynomial(x, int64) if not may_wrap or -_LIMIT < x < _LIMIT else self.number(plain(x))
        if x.function in _FUNCTIONS:
            return self._applied(_FUNCTIONS[x.function], x.args)
        if x.function in _POWERS and type(x.value) is float:
            base, exponent = (self.number(arg).cast(float64) for arg in x.args)
            return base.op("Pow", exponent)
        if x.function is round and len(x.args) == 1:
            return self.number(x.args[0]).cast(float64).op("Round")
        return self.number(self._fix(x))

    def _polynomial(self, x: Any, dtype: DType) -> Value:
        def term(monomial: Sequence[int], coefficient: int) -> Value:
            factors = [self.number(self._symbols.numbers[number]).cast(dtype) for number in monomial]
            scale = [] if factors and coefficient == 1 else [self._graph.constant(coefficient, dtype)]
            return reduce(operator.mul, [*factors, *scale])

        return reduce(operator.add, [term(*pair) for pair in x.terms.items()])

    def _applied(self, function: Callable[..., Value], args: Sequence[Any]) -> Value:
        values = list(map(self.number, args))
        dtype = float64 if any(x.dtype is float64 for x in values) else int64
        return function(*(x.cast(dtype) for x in values))

    def _fix(self, x: Any) -> Any:
        """For a number that ONNX cannot compute."""
        plain(tuple(x.args))
        return x.value

    def vector(self, numbers: Sequence[Any]) -> Value:
        numbers, graph = list(map(settled, numbers)), self._graph
        if SYMBOLIC.isdisjoint(map(type, numbers)):
            return graph.constant(numbers)
        with graph.within(self.body):
            first = graph.constant([0])
            parts = [
                self.number(x).op("Unsqueeze", first) if type(x) in SYMBOLIC else self.vector([x]) for x in numbers
            ]
            return graph.op("Concat", *parts, axis=0)

    def element(self, bits: Any, dtype: DType) -> Value:
        """The value of a constant op."""
        is_computed = type(bits) in SYMBOLIC and bits.function is dtypes.bits_of and bits.symbols is self._symbols
        if is_computed and not _is_huge(bits.args[0]):
            return self.number(bits.args[0]).cast(dtype)
        return self._graph.constant(from_bits(plain(bits), dtype), dtype)

    def held_as_constants(self) -> list[Any]:
        """The numbers whose values the graph may hold in place of their formulas."""
        equal = [guard.subject for guard in self._symbols.guards.values() if guard.relation is operator.eq]
        return [*equal, *(x for x in self._symbols.numbers if type(x) is Size and x.low == x.high)]

    def guards_hold(self) -> Value:
        """Last, since computing a number may add guards."""
        tests: dict[int, tuple[Any, Value]] = {}
        with self._graph.within(self.body):
            while pending := [guard for guard in self._symbols.guards.values() if id(guard) not in tests]:
                tests |= {id(guard): (guard, self._test(*guard[:3])) for guard in pending}
            pairs = zip(self._given, self._axes, strict=True)
            ranges = [axis > MIN_SYMBOL - 1 if type(size) in SYMBOLIC else axis.eq(size) for size, axis in pairs]
            current = [tests[id(guard)][1] for guard in self._symbols.guards.values()]
            return reduce(operator.and_, dict.fromkeys([*ranges, *current]), self._graph.constant(True, bool_))

    def _test(self, subject: Any, relation: Any, bound: Any) -> Value:
        true, value = self._graph.constant(True, bool_), subject.value
        if subject.function is dtypes.bits_of or type(value) not in _DTYPES:
            if relation is not isinstance:
                self._fix(subject)
            return self._fits(*subject.args) if subject.function is dtypes.bits_of else true
        if _is_huge(subject):
            plain(self._symbols.sizes)
            return true
        if relation is isinstance:  # it fails where Python would raise
            if subject.function in _DIVISIONS:
                return ~self.number(subject.args[1]).eq(0)
            return abs(self.number(subject)) < math.inf if type(value) is float else true
        if subject.function is None and relation in (operator.le, operator.ge) and abs(bound) >> 31:
            computed = self._polynomial(subject, float64)  # this may be the guard that keeps it from wrapping
        else:  # not `number`, to which a size that this guard fixes is a constant
            computed = self._known.get(subject.number) or self._computed(subject).cast(_DTYPES[type(value)])
        return _FUNCTIONS[relation](computed, computed.like(bound))

    def _fits(self, number: Any, dtype: DType) -> Value:
        if _is_huge(number):
            plain(self._symbols.sizes)
            return self._graph.constant(True, bool_)
        value = self.number(number)
        return (
            value.cast(dtype).cast(value.dtype).eq(value) if dtype.kind in "iu" else self._graph.constant(True, bool_)
        )

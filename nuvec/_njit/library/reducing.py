"""NumPy's sums, extremes, scans and products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import DType, float64
from nuvec._njit import scalars
from nuvec._njit.arrays import Array, Index, fold, view
from nuvec._njit.ir import Builder, Unsupported, Value
from nuvec._njit.library.entries import (
    NUMPY,
    Call,
    Entry,
    as_array,
    flat,
    known,
    numpy_entry,
)
from nuvec._njit.library.making import diagonal, full


def _with_last(x: Array, axis: int) -> Array:
    axis %= x.ndim
    return x.transposed([*range(axis), *range(axis + 1, x.ndim), axis])


def _total(builder: Builder, shape: Index, dtype: DType, term: Callable[[Index], Value]) -> Value:
    name = "accumulate" if dtype.kind == "f" else "add"
    return fold(builder, shape, [builder.const(0, dtype)], lambda i, s: [s[0].apply(name, term(i).cast(dtype))])[0]


@numpy_entry()
def _sum(call: Call, a: Any, axis: Value | None = None, dtype: Any = None) -> Any:
    if isinstance(a, Value):
        return a
    x = as_array(a)
    if axis is None:
        return _total(call.builder, x.shape, call.dtype, x.get)
    moved = _with_last(x, known(axis))
    return call.made(
        moved.shape[:-1], lambda i: _total(call.builder, moved.shape[-1:], call.dtype, lambda k: moved.get([*i, *k]))
    )


@numpy_entry()
def _mean(call: Call, a: Any) -> Value:
    return _total(call.builder, as_array(a).shape, float64, as_array(a).get) / as_array(a).size.cast(float64)


@numpy_entry()
def _var(call: Call, a: Any) -> Value:
    x, mean = as_array(a), _mean(call, a)
    return _squares(x, lambda value: value - mean) / x.size.cast(float64)


def _squares(x: Array, change: Callable[[Value], Value] = lambda value: value) -> Value:
    return _total(x.builder, x.shape, float64, lambda i: (own := change(x.get(i).cast(float64))) * own)


NUMPY["std"] = lambda call, a: _var(call, a).apply("sqrt")


@numpy_entry("linalg.norm")
def _norm(call: Call, x: Any, ord: Value | None = None) -> Value:
    if ord is None or (ord.number == 2 and as_array(x).ndim == 1):
        return _squares(as_array(x, 1, 2)).apply("sqrt")
    if ord.number not in (1, math.inf) or as_array(x).ndim != 1:
        raise Unsupported("this kind of norm")
    sizes = Array.empty(call.builder, x.dtype, x.shape).fill(lambda index: x.get(index).apply("abs"))
    return NUMPY["sum" if ord.number == 1 else "max"](call, sizes)  # type: ignore[no-any-return]


def _reduction(step: Callable[[Value, Value], Value], start: Callable[[DType], Any]) -> Entry:
    def reduce(call: Call, a: Any) -> Value:
        x, first = as_array(a), call.builder.const(start(call.dtype), call.dtype)
        return fold(call.builder, x.shape, [first], lambda i, s: [step(s[0], x.get(i).cast(call.dtype))])[0]

    return reduce


def _extreme(name: str, gives_place: bool = False) -> Entry:
    def reduce(call: Call, a: Any) -> Value:
        x, zero = flat(a), call.builder.const(0)
        call.builder.fail_if(x.size.eq(0), "an empty array has no least or greatest element")

        def step(i: Value, best: list[Value]) -> list[Value]:
            own = x.get([i])
            wins = (best[0] < own if name == "max" else own < best[0]) | (own.ne(own) & best[0].eq(best[0]))
            return [wins.select(own, best[0]), wins.select(i, best[1])]

        # Reading the winner again leaves the search without a derivative, and so without a tape.
        place = call.builder.fold(x.size, [x.get([zero]), zero], step)[1].at_least(0)
        return place if gives_place else x.get([place])

    return reduce


NUMPY["prod"] = _reduction(Value.__mul__, lambda dtype: 1)
NUMPY["any"], NUMPY["all"] = _reduction(operator.or_, lambda dtype: 0), _reduction(operator.and_, lambda dtype: 1)
for _name in ("min", "max"):
    NUMPY[_name] = NUMPY[f"a{_name}"] = _extreme(_name)
    NUMPY[f"arg{_name}"] = _extreme(_name, gives_place=True)


def _cumulative(step: Callable[[Value, Value], Value], start: int) -> Entry:
    def scan(call: Call, a: Any, axis: Value | None = None, dtype: Any = None) -> Array:
        x = flat(a) if axis is None else as_array(a)
        out, along = call.new(x.shape), 0 if axis is None else known(axis)
        source, target = _with_last(x, along), _with_last(out, along)

        def body(index: Index, total: list[Value]) -> list[Value]:
            target.put(index, result := step(total[0], source.get(index).cast(call.dtype)))
            return [result]

        first = [call.builder.const(start, call.dtype)]
        fold(call.builder, source.shape[:-1], [], lambda i, _: fold(call.builder, source.shape, first, body, i)[:0])
        return out

    return scan


NUMPY["cumsum"], NUMPY["cumprod"] = _cumulative(Value.__add__, 0), _cumulative(Value.__mul__, 1)


@numpy_entry("dot matmul vdot")
def _dot(call: Call, a: Any, b: Any, out: Any = None) -> Any:
    x, y, builder = as_array(a, 1, 2), as_array(b, 1, 2), call.builder
    builder.fail_if(x.shape[-1].ne(y.shape[0]), "the shapes of a product's factors do not fit")
    if y.ndim == 1:
        result = call.made(
            x.shape[:-1], lambda i: _total(builder, y.shape, call.dtype, lambda k: x.get([*i, *k]) * y.get(k))
        )
    else:  # row by row, so that the innermost loop is on vectors
        result = full(call, (*x.shape[:-1], y.shape[1]), builder.const(0))

        def add(index: Index, _: Any) -> Index:
            *i, k, j = index
            result.put([*i, j], result.get([*i, j]) + x.get([*i, k]) * y.get([k, j]))
            return ()

        fold(builder, [*x.shape, y.shape[1]], [], add)
    return result if out is None else call.mapped(lambda own: own, [result], out)


@numpy_entry()
def _outer(call: Call, a: Any, b: Any) -> Any:
    return call.mapped(scalars.BINARY["mul"], [view(flat(a), (slice(None), None)), flat(b)])


NUMPY["trace"] = lambda call, a: _sum(call, diagonal(as_array(a, 2)))

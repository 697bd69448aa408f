"""NumPy's functions and methods of arrays, and Python's built-ins, as loops.

Each takes a `Call` and then its own arguments, by their usual names. A form that is not here stays Numba's (`opaque`).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
from numba import types

from nuvec._core.base.dtypes import DType, float64, int64
from nuvec._njit import arrays, scalars
from nuvec._njit.arrays import Array, Index, common_shape, elementwise, fold, view
from nuvec._njit.ir import Builder, Unsupported, Value
from nuvec._njit.values import LISTS, Items, List, Range, dtype_of, item, items, taken, truth

Entry = Callable[..., Any]
F = TypeVar("F", bound=Entry)
NUMPY: dict[str, Entry] = {}
BUILTINS: dict[str, Entry] = {}


class Call(NamedTuple):
    builder: Builder
    result: Any  # Numba's type, which settles the dtype and the layout
    given: Sequence[Any] = ()  # those of the arguments

    @property
    def first(self) -> Any:
        return self.given[0] if self.given else None

    @property
    def dtype(self) -> DType:
        return dtype_of(getattr(self.result, "dtype", self.result))

    def new(self, shape: Index) -> Array:
        return Array.empty(self.builder, self.dtype, shape, getattr(self.result, "layout", "C"))

    def made(self, shape: Index, element: Callable[[Index], Value]) -> Any:
        return self.new(shape).fill(element) if isinstance(self.result, types.Array) else element([])

    def _into(self, function: Callable[..., Value], operands: Sequence[Any], out: Array) -> Array:
        """Numba follows the order of most operands, which shows where they overlap with `out`."""
        layouts = [getattr(x, "layout", "") for x in self.given[: len(operands)]]
        return elementwise(function, operands, out, "F" if layouts.count("F") > layouts.count("C") else "C")

    def mapped(self, function: Callable[..., Value], operands: Sequence[Any], out: Any = None) -> Any:
        if out is not None:
            return self._into(function, operands, out)
        if isinstance(self.result, types.Array):
            has_arrays = any(isinstance(x, Array) for x in operands)
            return elementwise(function, operands, self.new(common_shape(operands) if has_arrays else []))
        return function(*(arrays.broadcast(x, [])([]) for x in operands))


def _numpy(names: str = "", table: dict[str, Entry] = NUMPY) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys((names or function.__name__.strip("_")).split(), function))
        return function

    return register


def _builtin(names: str = "") -> Callable[[F], F]:
    return _numpy(names, BUILTINS)


def _known(x: Any) -> int:
    if not isinstance(x, Value) or x.block is not None:
        raise Unsupported("an axis or an order that is not a constant")
    return int(x.number)


def _array(x: Any, *ranks: int) -> Array:
    x = x.array if isinstance(x, List) else x
    if not isinstance(x, Array) or (ranks and x.ndim not in ranks):
        raise Unsupported("this kind of argument")
    return x


def _extents(shape: Any) -> list[Value]:
    return [n.cast(int64) for n in (shape if isinstance(shape, tuple) else [shape])]


def _flat(x: Any) -> Array:
    x = _array(x)
    return x if x.ndim == 1 else arrays.reshaped(x.copied_if(~x.is_dense()), [x.size])


@_numpy("empty empty_inferred")
def _empty(call: Call, shape: Any, dtype: Any = None) -> Array:
    for n in _extents(shape):
        if not n.is_natural:
            call.builder.fail_if(n < 0, "negative dimensions are not allowed")
    return call.new([n if n.is_natural else n.max(0).at_least(0) for n in _extents(shape)])


@_numpy()
def _full(call: Call, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    return elementwise(lambda x: x, [fill_value], _empty(call, shape))


NUMPY["zeros"] = lambda call, shape, dtype=None: _full(call, shape, call.builder.const(0))
NUMPY["ones"] = lambda call, shape, dtype=None: _full(call, shape, call.builder.const(1))
NUMPY["full_like"] = lambda call, a, fill_value, dtype=None: _full(call, _array(a).shape, fill_value)
NUMPY["empty_like"] = lambda call, a, dtype=None: _empty(call, _array(a).shape)
NUMPY["zeros_like"] = lambda call, a, dtype=None: NUMPY["zeros"](call, _array(a).shape)
NUMPY["ones_like"] = lambda call, a, dtype=None: NUMPY["ones"](call, _array(a).shape)
NUMPY["fill"] = lambda call, a, value: arrays.assign(a, value)


@_numpy()
def _eye(call: Call, N: Value, M: Value | None = None, k: Any = 0, dtype: Any = None) -> Array:
    return _empty(call, (N, M or N)).fill(lambda index: index[1].eq(index[0] + k))


NUMPY["identity"] = lambda call, n, dtype=None: _eye(call, n)


@_numpy()
def _arange(call: Call, start: Value, stop: Value | None = None, step: Value | None = None, dtype: Any = None) -> Any:
    ends = (start.like(0), start) if stop is None else (start, stop)
    kind = scalars.promoted(*(x.dtype for x in (*ends, step or start)))
    first, last, stride = (x.cast(kind) for x in (*ends, step or start.like(1)))
    if kind.kind == "f":
        count = ((last - first) / stride).apply("ceil").cast(int64).max(0)
    else:
        count = arrays.trips(first.cast(int64), last.cast(int64), stride.cast(int64))
    return call.made([count.at_least(0)], lambda index: first + index[0].cast(kind) * stride)


@_numpy()
def _linspace(call: Call, start: Value, stop: Value, num: Value | None = None) -> Array:
    count, first, last = (num or call.builder.const(50)).cast(int64), start.cast(float64), stop.cast(float64)
    step = (last - first) / (count - 1).max(1).cast(float64)
    return _empty(call, count).fill(
        lambda index: (index[0].eq(count - 1) & (count > 1)).select(last, first + index[0].cast(float64) * step)
    )


@_numpy("copy astype array")
def _copy(call: Call, a: Any, dtype: Any = None) -> Any:
    if isinstance(call.result, LISTS):
        return _list(call, a)
    if not isinstance(a, tuple):
        return call.mapped(lambda x: x, [a.array if isinstance(a, List) else a])
    out = call.new(_nested_shape(call.builder, a))
    _put_nested(out, a)
    return out


def _nested_shape(builder: Builder, x: Any) -> Index:
    if isinstance(x, tuple):
        return [builder.const(len(x)), *_nested_shape(builder, x[0])]
    return [] if isinstance(x, Value) else _array(x).shape


def _put_nested(out: Array, x: Any) -> None:
    for own, wanted in zip(_nested_shape(out.builder, x), out.shape, strict=True):
        out.builder.fail_if(own.ne(wanted), "the rows of an array differ in length")
    if not isinstance(x, tuple):
        out.fill(arrays.broadcast(x if isinstance(x, Value) else _array(x), out.shape))
    for place, part in enumerate(x if isinstance(x, tuple) else ()):
        _put_nested(view(out, out.builder.const(place)), part)


@_numpy("asarray atleast_1d writable")
def _asarray(call: Call, a: Any, dtype: Any = None) -> Any:
    if isinstance(a, Array) and (a.dtype, a.ndim) == (call.dtype, call.result.ndim):
        return a
    return _full(call, a.builder.const(1), a) if isinstance(a, Value) and call.result.ndim else _copy(call, a)


@_numpy()
def _ascontiguousarray(call: Call, a: Any) -> Array:
    x = _array(a, call.result.ndim)
    x = x.copied_if(~x.is_dense())
    return Array.dense(x.base, x.shape, x.offset)


NUMPY["flatten"] = lambda call, a: arrays.reshaped(_array(a).copy(), [a.size])
NUMPY["ravel"] = lambda call, a: _flat(a) if getattr(call.first, "layout", "") == "C" else NUMPY["flatten"](call, a)
NUMPY["size"] = lambda call, a: _array(a).size
NUMPY["shape"] = lambda call, a: _array(a).shape
NUMPY["item"] = lambda call, a: _array(a).get([call.builder.const(0)] * a.ndim)


@_numpy()
def _reshape(call: Call, a: Any, *shape: Any) -> Array:
    if getattr(call.first, "layout", "") != "C":
        raise Unsupported("a reshape of an array that is not in C's order")
    return arrays.reshaped(a, _extents(shape[0] if len(shape) == 1 else shape))


@_numpy()
def _transpose(call: Call, a: Any, *axes: Any) -> Array:
    order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple) else axes
    return _array(a).transposed([*map(_known, order)] or None)


@_numpy()
def _expand_dims(call: Call, a: Any, axis: Value) -> Array:
    return view(a, (*[slice(None)] * (_known(axis) % (_array(a).ndim + 1)), None))


NUMPY["atleast_2d"] = lambda call, a: view(a, (None,) * max(2 - _array(a).ndim, 0))
NUMPY["flip"] = lambda call, m: view(m, (slice(None, None, call.builder.const(-1)),) * _array(m).ndim)
NUMPY["take"] = lambda call, a, indices: item(_flat(a), indices, True)


@_numpy()
def _where(call: Call, condition: Any, x: Any, y: Any) -> Any:
    return call.mapped(lambda c, a, b: truth(c).select(a.cast(call.dtype), b.cast(call.dtype)), [condition, x, y])


@_numpy()
def _clip(call: Call, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None) -> Any:
    limits = [(f, x) for f, x in ((scalars.greater_of, a_min), (scalars.lesser_of, a_max)) if x is not None]

    def clipped(x: Value, *bounds: Value) -> Value:
        for (limit, _), bound in zip(limits, bounds, strict=True):
            x = limit(x, bound)
        return x

    return call.mapped(clipped, [a, *(x for _, x in limits)], out)


def _with_last(x: Array, axis: int) -> Array:
    axis %= x.ndim
    return x.transposed([*range(axis), *range(axis + 1, x.ndim), axis])


def _total(builder: Builder, shape: Index, dtype: DType, term: Callable[[Index], Value]) -> Value:
    name = "accumulate" if dtype.kind == "f" else "add"
    return fold(builder, shape, [builder.const(0, dtype)], lambda i, s: [s[0].apply(name, term(i).cast(dtype))])[0]


@_numpy()
def _sum(call: Call, a: Any, axis: Value | None = None, dtype: Any = None) -> Any:
    if isinstance(a, Value):
        return a
    x = _array(a)
    if axis is None:
        return _total(call.builder, x.shape, call.dtype, x.get)
    moved = _with_last(x, _known(axis))
    return call.made(
        moved.shape[:-1], lambda i: _total(call.builder, moved.shape[-1:], call.dtype, lambda k: moved.get([*i, *k]))
    )


@_numpy()
def _mean(call: Call, a: Any) -> Value:
    return _total(call.builder, _array(a).shape, float64, _array(a).get) / _array(a).size.cast(float64)


@_numpy()
def _var(call: Call, a: Any) -> Value:
    x, mean = _array(a), _mean(call, a)
    return _squares(x, lambda value: value - mean) / x.size.cast(float64)


def _squares(x: Array, change: Callable[[Value], Value] = lambda value: value) -> Value:
    return _total(x.builder, x.shape, float64, lambda i: (own := change(x.get(i).cast(float64))) * own)


NUMPY["std"] = lambda call, a: _var(call, a).apply("sqrt")


@_numpy("linalg.norm")
def _norm(call: Call, x: Any, ord: Value | None = None) -> Value:
    if ord is None or (ord.number == 2 and _array(x).ndim == 1):
        return _squares(_array(x, 1, 2)).apply("sqrt")
    if ord.number not in (1, math.inf) or _array(x).ndim != 1:
        raise Unsupported("this kind of norm")
    sizes = Array.empty(call.builder, x.dtype, x.shape).fill(lambda index: x.get(index).apply("abs"))
    return NUMPY["sum" if ord.number == 1 else "max"](call, sizes)  # type: ignore[no-any-return]


@_numpy("round around")
def _round(call: Call, a: Any, decimals: Value | None = None) -> Any:
    scale = call.builder.const(10, float64).apply("pow", (decimals or call.builder.const(0)).cast(float64))
    return call.mapped(
        lambda x: (x.cast(float64) * scale).apply("rint") / scale if decimals else scalars.UNARY["rint"](x), [a]
    )


@_numpy()
def _repeat(call: Call, a: Any, repeats: Any) -> Array:
    x, count = _flat(a), _number(repeats).cast(int64)
    return _empty(call, x.size * count).fill(lambda index: x.get([index[0].quot(count.max(1))]))


def _reduction(step: Callable[[Value, Value], Value], start: Callable[[DType], Any]) -> Entry:
    def reduce(call: Call, a: Any) -> Value:
        x, first = _array(a), call.builder.const(start(call.dtype), call.dtype)
        return fold(call.builder, x.shape, [first], lambda i, s: [step(s[0], x.get(i).cast(call.dtype))])[0]

    return reduce


def _extreme(name: str, gives_place: bool = False) -> Entry:
    def reduce(call: Call, a: Any) -> Value:
        x, zero = _flat(a), call.builder.const(0)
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
        x = _flat(a) if axis is None else _array(a)
        out, along = call.new(x.shape), 0 if axis is None else _known(axis)
        source, target = _with_last(x, along), _with_last(out, along)

        def body(index: Index, total: list[Value]) -> list[Value]:
            target.put(index, result := step(total[0], source.get(index).cast(call.dtype)))
            return [result]

        first = [call.builder.const(start, call.dtype)]
        fold(call.builder, source.shape[:-1], [], lambda i, _: fold(call.builder, source.shape, first, body, i)[:0])
        return out

    return scan


NUMPY["cumsum"], NUMPY["cumprod"] = _cumulative(Value.__add__, 0), _cumulative(Value.__mul__, 1)


@_numpy()
def _diff(call: Call, a: Any) -> Any:
    later, earlier = slice(call.builder.const(1), None), slice(None, call.builder.const(-1))
    return call.mapped(scalars.BINARY["sub"], [view(_array(a), (..., part)) for part in (later, earlier)])


@_numpy()
def _roll(call: Call, a: Any, shift: Value) -> Array:
    x = _flat(a)
    out, cut = Array.empty(call.builder, x.dtype, x.shape), scalars.BINARY["mod"](shift, x.size)
    for target, source in (
        (slice(cut, None), slice(None, x.size - cut)),
        (slice(None, cut), slice(x.size - cut, None)),
    ):
        view(out, target).fill(view(x, source).get)
    result = arrays.reshaped(out, a.shape)
    return result.copy(layout="F") if call.result.layout == "F" else result


@_numpy("dot matmul vdot")
def _dot(call: Call, a: Any, b: Any, out: Any = None) -> Any:
    x, y, builder = _array(a, 1, 2), _array(b, 1, 2), call.builder
    builder.fail_if(x.shape[-1].ne(y.shape[0]), "the shapes of a product's factors do not fit")
    if y.ndim == 1:
        result = call.made(
            x.shape[:-1], lambda i: _total(builder, y.shape, call.dtype, lambda k: x.get([*i, *k]) * y.get(k))
        )
    else:  # row by row, so that the innermost loop is on vectors
        result = _full(call, (*x.shape[:-1], y.shape[1]), builder.const(0))

        def add(index: Index, _: Any) -> Index:
            *i, k, j = index
            result.put([*i, j], result.get([*i, j]) + x.get([*i, k]) * y.get([k, j]))
            return ()

        fold(builder, [*x.shape, y.shape[1]], [], add)
    return result if out is None else call.mapped(lambda own: own, [result], out)


@_numpy()
def _outer(call: Call, a: Any, b: Any) -> Any:
    return call.mapped(scalars.BINARY["mul"], [view(_flat(a), (slice(None), None)), _flat(b)])


def _diagonal(x: Array) -> Array:
    return Array(x.base, x.offset, [x.shape[0].min(x.shape[1])], [x.strides[0] + x.strides[1]])


NUMPY["trace"] = lambda call, a: _sum(call, _diagonal(_array(a, 2)))
NUMPY["fill_diagonal"] = lambda call, a, val: arrays.assign(_diagonal(_array(a, 2)), _number(val))


@_numpy()
def _diag(call: Call, v: Any) -> Any:
    if _array(v, 1, 2).ndim == 2:
        return _copy(call, _diagonal(v))
    out = _full(call, v.shape * 2, call.builder.const(0))
    _diagonal(out).fill(v.get)
    return out


def _joined(call: Call, parts: Sequence[Array], axis: int) -> Array:
    shape, start = [*parts[0].shape], call.builder.const(0)
    shape[axis] = sum((part.shape[axis] for part in parts), start)
    out = call.new(shape)
    for part in parts:
        for own, wanted in zip(part.shape, [*shape[:axis], part.shape[axis], *shape[axis + 1 :]], strict=True):
            call.builder.fail_if(own.ne(wanted), "the shapes of the arrays to join do not fit")
        attrs.evolve(out, offset=start * out.strides[axis], shape=part.shape).fill(part.get)
        start += part.shape[axis]
    return out


def _joiner(axis_of: Callable[[int], int], new_axis: Callable[[Array, int], int | None]) -> Entry:
    def join(call: Call, tup: Any, axis: Value | None = None) -> Array:
        if not isinstance(tup, tuple):
            raise Unsupported("joining a list of arrays")
        along = (axis_of(call.result.ndim) if axis is None else _known(axis)) % call.result.ndim
        places = [new_axis(_array(x), along) for x in tup]
        parts = [x if n is None else view(x, (*[slice(None)] * n, None)) for x, n in zip(tup, places, strict=True)]
        return _joined(call, [_array(part, call.result.ndim) for part in parts], along)

    return join


NUMPY["concatenate"] = _joiner(lambda rank: 0, lambda x, axis: None)
NUMPY["stack"] = _joiner(lambda rank: 0, lambda x, axis: axis)
NUMPY["hstack"] = _joiner(lambda rank: min(1, rank - 1), lambda x, axis: None)
NUMPY["vstack"] = _joiner(lambda rank: 0, lambda x, axis: 0 if x.ndim == 1 else None)
NUMPY["column_stack"] = _joiner(lambda rank: 1, lambda x, axis: 1 if x.ndim == 1 else None)


@_numpy()
def _append(call: Call, arr: Any, values: Any) -> Array:
    one = call.builder.const(1)
    return _joined(call, [_full(call, one, x) if isinstance(x, Value) else _flat(x) for x in (arr, values)], 0)


@_numpy()
def _ndindex(call: Call, *shape: Any) -> Items:
    extents = _extents(shape[0] if len(shape) == 1 else shape)
    strides = Array.dense(call.builder.const(0), extents).strides

    def at(trip: Value) -> tuple[Value, ...]:
        return tuple(
            trip.quot(stride.max(1)).rem(n.max(1)).at_least(0) for n, stride in zip(extents, strides, strict=True)
        )

    return Items(arrays.product(call.builder, [n.max(0) for n in extents]), at)


@_numpy()
def _ndenumerate(call: Call, arr: Any) -> Items:
    indices = _ndindex(call, _array(arr).shape)
    return Items(indices.count, lambda trip: (index := indices.at(trip), arr.get(index)))


@_builtin("range prange internal_prange")
def _range(call: Call, *args: Value) -> Range:
    zero, one, given = call.builder.const(0), call.builder.const(1), [x.cast(int64) for x in args]
    return Range(*([zero, *given, one] if len(given) == 1 else [*given, one][:3]))


@_builtin()
def _slice(call: Call, *args: Any) -> slice:
    return slice(*args)


@_builtin("len length_of_iterator")
def _len(call: Call, x: Any) -> Value:
    return call.builder.const(len(x)) if isinstance(x, tuple) else items(call.builder, x).count


@_builtin()
def _enumerate(call: Call, x: Any, start: Value | None = None) -> Items:
    inner = taken(call.builder, x)
    return Items(inner.count, lambda trip: (trip + (start.cast(int64) if start else 0), inner.at(trip)), inner.finish)


@_builtin()
def _zip(call: Call, *parts: Any) -> Items:
    inner = [taken(call.builder, x) for x in parts]
    count = functools.reduce(Value.min, (x.count for x in inner))
    return Items(count, lambda trip: tuple(x.at(trip) for x in inner), lambda: [x.finish() for x in inner])


@_builtin()
def _list(call: Call, x: Any = ()) -> List:
    made = List.empty(call.builder, call.dtype)
    extend(made, x)
    return made


def extend(target: List, x: Any) -> None:
    if isinstance(x, tuple):
        for part in x:
            target.append(part)
    else:
        inner = taken(target.data.builder, x)
        target.data.builder.each(inner.count, lambda trip: target.append(inner.at(trip)))


def _folded(step: Callable[[Value, Value], Value], start: float | None = None) -> Entry:
    def reduce(call: Call, *args: Any) -> Value:
        if start is not None and len(args) > 1:
            return step(_number(args[1]).cast(call.dtype), reduce(call, args[0]))
        parts = args[0] if len(args) == 1 else args
        if isinstance(parts, tuple):
            return functools.reduce(step, [_number(x).cast(call.dtype) for x in parts])
        inner, builder = taken(call.builder, parts), call.builder
        if start is None:
            builder.fail_if(inner.count.eq(0), "an empty sequence has no least or greatest item")
        first = _number(inner.at(builder.const(0)) if start is None else builder.const(start)).cast(call.dtype)
        return builder.fold(
            inner.count,
            [first],
            lambda trip, s: [step(s[0], _number(inner.at(trip)).cast(call.dtype)).cast(call.dtype)],
        )[0]

    return reduce


def _number(x: Any) -> Value:
    if not isinstance(x, Value):
        raise Unsupported("this kind of argument")
    return x


BUILTINS |= {"max": _folded(scalars.greater_of), "min": _folded(scalars.lesser_of), "sum": _folded(Value.__add__, 0)}
BUILTINS["round"] = _round
BUILTINS["bool"] = lambda call, x: truth(x)
BUILTINS["int"] = BUILTINS["float"] = lambda call, x: _number(x.get([]) if isinstance(x, Array) else x)
BUILTINS["divmod"] = lambda call, a, b: (scalars.BINARY["floordiv"](a, b), scalars.BINARY["mod"](a, b))
BUILTINS["iter"] = lambda call, x: items(call.builder, x)
LIST_METHODS: dict[str, Entry] = {
    "append": lambda call, own, x: own.append(x),
    "extend": lambda call, own, x: extend(own, x),
    "pop": lambda call, own, place=None: own.pop(place),
    "clear": lambda call, own: call.builder.store(own.cell, 0, call.builder.const(0)),
    "copy": _list,
}

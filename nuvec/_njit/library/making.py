"""NumPy's functions that make, view, rearrange and join arrays, or map their elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from nuvec._core.base.dtypes import float64, int64
from nuvec._njit import arrays, scalars
from nuvec._njit.arrays import Array, Index, elementwise, view
from nuvec._njit.ir import Builder, Unsupported, Value
from nuvec._njit.library.entries import (
    BUILTINS,
    NUMPY,
    Call,
    Entry,
    as_array,
    as_extents,
    as_number,
    flat,
    known,
    numpy_entry,
)
from nuvec._njit.values import LISTS, List, item, truth


@numpy_entry("empty empty_inferred")
def _empty(call: Call, shape: Any, dtype: Any = None) -> Array:
    for n in as_extents(shape):
        if not n.is_natural:
            call.builder.fail_if(n < 0, "negative dimensions are not allowed")
    return call.new([n if n.is_natural else n.max(0).at_least(0) for n in as_extents(shape)])


@numpy_entry()
def full(call: Call, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    return elementwise(lambda x: x, [fill_value], _empty(call, shape))


NUMPY["zeros"] = lambda call, shape, dtype=None: full(call, shape, call.builder.const(0))
NUMPY["ones"] = lambda call, shape, dtype=None: full(call, shape, call.builder.const(1))
NUMPY["full_like"] = lambda call, a, fill_value, dtype=None: full(call, as_array(a).shape, fill_value)
NUMPY["empty_like"] = lambda call, a, dtype=None: _empty(call, as_array(a).shape)
NUMPY["zeros_like"] = lambda call, a, dtype=None: NUMPY["zeros"](call, as_array(a).shape)
NUMPY["ones_like"] = lambda call, a, dtype=None: NUMPY["ones"](call, as_array(a).shape)
NUMPY["fill"] = lambda call, a, value: arrays.assign(a, value)


@numpy_entry()
def _eye(call: Call, N: Value, M: Value | None = None, k: Any = 0, dtype: Any = None) -> Array:
    return _empty(call, (N, M or N)).fill(lambda index: index[1].eq(index[0] + k))


NUMPY["identity"] = lambda call, n, dtype=None: _eye(call, n)


@numpy_entry()
def _arange(call: Call, start: Value, stop: Value | None = None, step: Value | None = None, dtype: Any = None) -> Any:
    ends = (start.like(0), start) if stop is None else (start, stop)
    kind = scalars.promoted(*(x.dtype for x in (*ends, step or start)))
    first, last, stride = (x.cast(kind) for x in (*ends, step or start.like(1)))
    if kind.kind == "f":
        count = ((last - first) / stride).apply("ceil").cast(int64).max(0)
    else:
        count = arrays.trips(first.cast(int64), last.cast(int64), stride.cast(int64))
    return call.made([count.at_least(0)], lambda index: first + index[0].cast(kind) * stride)


@numpy_entry()
def _linspace(call: Call, start: Value, stop: Value, num: Value | None = None) -> Array:
    count, first, last = (num or call.builder.const(50)).cast(int64), start.cast(float64), stop.cast(float64)
    step = (last - first) / (count - 1).max(1).cast(float64)
    return _empty(call, count).fill(
        lambda index: (index[0].eq(count - 1) & (count > 1)).select(last, first + index[0].cast(float64) * step)
    )


@numpy_entry("copy astype array")
def _copy(call: Call, a: Any, dtype: Any = None) -> Any:
    if isinstance(call.result, LISTS):
        return BUILTINS["list"](call, a)
    if not isinstance(a, tuple):
        return call.mapped(lambda x: x, [a.array if isinstance(a, List) else a])
    out = call.new(_nested_shape(call.builder, a))
    _put_nested(out, a)
    return out


def _nested_shape(builder: Builder, x: Any) -> Index:
    if isinstance(x, tuple):
        return [builder.const(len(x)), *_nested_shape(builder, x[0])]
    return [] if isinstance(x, Value) else as_array(x).shape


def _put_nested(out: Array, x: Any) -> None:
    for own, wanted in zip(_nested_shape(out.builder, x), out.shape, strict=True):
        out.builder.fail_if(own.ne(wanted), "the rows of an array differ in length")
    if not isinstance(x, tuple):
        out.fill(arrays.broadcast(x if isinstance(x, Value) else as_array(x), out.shape))
    for place, part in enumerate(x if isinstance(x, tuple) else ()):
        _put_nested(view(out, out.builder.const(place)), part)


@numpy_entry("asarray atleast_1d writable")
def _asarray(call: Call, a: Any, dtype: Any = None) -> Any:
    if isinstance(a, Array) and (a.dtype, a.ndim) == (call.dtype, call.result.ndim):
        return a
    return full(call, a.builder.const(1), a) if isinstance(a, Value) and call.result.ndim else _copy(call, a)


@numpy_entry()
def _ascontiguousarray(call: Call, a: Any) -> Array:
    x = as_array(a, call.result.ndim)
    x = x.copied_if(~x.is_dense())
    return Array.dense(x.base, x.shape, x.offset)


NUMPY["flatten"] = lambda call, a: arrays.reshaped(as_array(a).copy(), [a.size])
NUMPY["ravel"] = lambda call, a: flat(a) if getattr(call.first, "layout", "") == "C" else NUMPY["flatten"](call, a)
NUMPY["size"] = lambda call, a: as_array(a).size
NUMPY["shape"] = lambda call, a: as_array(a).shape
NUMPY["item"] = lambda call, a: as_array(a).get([call.builder.const(0)] * a.ndim)


@numpy_entry()
def _reshape(call: Call, a: Any, *shape: Any) -> Array:
    if getattr(call.first, "layout", "") != "C":
        raise Unsupported("a reshape of an array that is not in C's order")
    return arrays.reshaped(a, as_extents(shape[0] if len(shape) == 1 else shape))


@numpy_entry()
def _transpose(call: Call, a: Any, *axes: Any) -> Array:
    order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple) else axes
    return as_array(a).transposed([*map(known, order)] or None)


@numpy_entry()
def _expand_dims(call: Call, a: Any, axis: Value) -> Array:
    return view(a, (*[slice(None)] * (known(axis) % (as_array(a).ndim + 1)), None))


NUMPY["atleast_2d"] = lambda call, a: view(a, (None,) * max(2 - as_array(a).ndim, 0))
NUMPY["flip"] = lambda call, m: view(m, (slice(None, None, call.builder.const(-1)),) * as_array(m).ndim)
NUMPY["take"] = lambda call, a, indices: item(flat(a), indices, True)


@numpy_entry()
def _where(call: Call, condition: Any, x: Any, y: Any) -> Any:
    return call.mapped(lambda c, a, b: truth(c).select(a.cast(call.dtype), b.cast(call.dtype)), [condition, x, y])


@numpy_entry()
def _clip(call: Call, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None) -> Any:
    limits = [(f, x) for f, x in ((scalars.greater_of, a_min), (scalars.lesser_of, a_max)) if x is not None]

    def clipped(x: Value, *bounds: Value) -> Value:
        for (limit, _), bound in zip(limits, bounds, strict=True):
            x = limit(x, bound)
        return x

    return call.mapped(clipped, [a, *(x for _, x in limits)], out)


@numpy_entry("round around")
def round_to(call: Call, a: Any, decimals: Value | None = None) -> Any:
    scale = call.builder.const(10, float64).apply("pow", (decimals or call.builder.const(0)).cast(float64))
    return call.mapped(
        lambda x: (x.cast(float64) * scale).apply("rint") / scale if decimals else scalars.UNARY["rint"](x), [a]
    )


@numpy_entry()
def _repeat(call: Call, a: Any, repeats: Any) -> Array:
    x, count = flat(a), as_number(repeats).cast(int64)
    return _empty(call, x.size * count).fill(lambda index: x.get([index[0].quot(count.max(1))]))


@numpy_entry()
def _diff(call: Call, a: Any) -> Any:
    later, earlier = slice(call.builder.const(1), None), slice(None, call.builder.const(-1))
    return call.mapped(scalars.BINARY["sub"], [view(as_array(a), (..., part)) for part in (later, earlier)])


@numpy_entry()
def _roll(call: Call, a: Any, shift: Value) -> Array:
    x = flat(a)
    out, cut = Array.empty(call.builder, x.dtype, x.shape), scalars.BINARY["mod"](shift, x.size)
    for target, source in (
        (slice(cut, None), slice(None, x.size - cut)),
        (slice(None, cut), slice(x.size - cut, None)),
    ):
        view(out, target).fill(view(x, source).get)
    result = arrays.reshaped(out, a.shape)
    return result.copy(layout="F") if call.result.layout == "F" else result


def diagonal(x: Array) -> Array:
    return Array(x.base, x.offset, [x.shape[0].min(x.shape[1])], [x.strides[0] + x.strides[1]])


NUMPY["fill_diagonal"] = lambda call, a, val: arrays.assign(diagonal(as_array(a, 2)), as_number(val))


@numpy_entry()
def _diag(call: Call, v: Any) -> Any:
    if as_array(v, 1, 2).ndim == 2:
        return _copy(call, diagonal(v))
    out = full(call, v.shape * 2, call.builder.const(0))
    diagonal(out).fill(v.get)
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
        along = (axis_of(call.result.ndim) if axis is None else known(axis)) % call.result.ndim
        places = [new_axis(as_array(x), along) for x in tup]
        parts = [x if n is None else view(x, (*[slice(None)] * n, None)) for x, n in zip(tup, places, strict=True)]
        return _joined(call, [as_array(part, call.result.ndim) for part in parts], along)

    return join


NUMPY["concatenate"] = _joiner(lambda rank: 0, lambda x, axis: None)
NUMPY["stack"] = _joiner(lambda rank: 0, lambda x, axis: axis)
NUMPY["hstack"] = _joiner(lambda rank: min(1, rank - 1), lambda x, axis: None)
NUMPY["vstack"] = _joiner(lambda rank: 0, lambda x, axis: 0 if x.ndim == 1 else None)
NUMPY["column_stack"] = _joiner(lambda rank: 1, lambda x, axis: 1 if x.ndim == 1 else None)


@numpy_entry()
def _append(call: Call, arr: Any, values: Any) -> Array:
    one = call.builder.const(1)
    return _joined(call, [full(call, one, x) if isinstance(x, Value) else flat(x) for x in (arr, values)], 0)

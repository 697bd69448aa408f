"""How the primitives on whole arrays are spelled. A rule takes the `Use`, then the inputs, then the params."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import bool_, float32, float64, int32, int64, uint64
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import are_alike, settled
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.primitives import views
from nuvec._core.primitives.complex_parts import AS_PAIRS, COMPLEX, FROM_PAIRS, IMAG, REAL
from nuvec._core.primitives.cumulative import ACCUMULATE
from nuvec._core.primitives.indexing import GATHER, SCATTER, STRIDED, other_axes
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.searching import FIRST_EXTREME
from nuvec._core.primitives.sorting import ARGSORT, SORT
from nuvec._core.primitives.sources import IOTA, TABLE
from nuvec._onnx.builder import Value
from nuvec._onnx.definitions import NATIVE
from nuvec._onnx.sizes import SizeValues

_LOWEST = -(1 << 63)


class Use(NamedTuple):
    sizes: SizeValues
    shapes: Sequence[Shape]  # of the inputs
    result: Type

    def vector(self, *numbers: int) -> Value:
        return self.sizes.vector(numbers)

    def iota(self, length: int) -> Value:
        return self.sizes.number(0).op("Range", self.sizes.number(length), self.sizes.number(1))


def is_plain(size: int, value: int) -> bool:
    """Whether it has that value for all values of the symbols."""
    return type(size := settled(size)) is int and size == value


def reshaped(sizes: SizeValues, x: Value, shape: Shape) -> Value:
    """A lone symbolic size becomes -1, since a runtime can plan with a constant shape."""
    known = [size if type(size) is int else -1 for size in map(settled, shape)]
    return x.op("Reshape", sizes.vector(known if known.count(-1) == 1 and all(known) else shape), allowzero=1)


def _transposed(x: Value, axes: Sequence[int]) -> Value:
    return x if [*axes] == sorted(axes) else x.op("Transpose", perm=tuple(axes))


def _cut_axes(whole: Shape, part: Shape, steps: Shape) -> list[int]:
    return [a for a, size in enumerate(whole) if not (are_alike([size], [part[a]]) and is_plain(steps[a], 1))]


def _sliced(use: Use, x: Value, axes: Sequence[int], starts: Shape, steps: Shape, shape: Shape) -> Value:
    if not axes:
        return x
    # A huge step, which only an axis of one element has, would overflow.
    strides = [1 if is_plain(shape[a], 1) else steps[a] for a in axes]
    stops = [starts[a] + shape[a] * step for a, step in zip(axes, strides, strict=True)]
    ends = use.vector(*stops)
    if not all(type(step) is int and step > 0 for step in strides):  # ONNX counts a negative end from the back
        ends = (ends < 0).where(_LOWEST, ends)
    return x.op("Slice", use.vector(*(starts[a] for a in axes)), ends, use.vector(*axes), use.vector(*strides))


def _slice(use: Use, x: Value, starts: Shape, steps: Shape) -> Value:
    return _sliced(use, x, _cut_axes(use.shapes[0], use.result.shape, steps), starts, steps, use.result.shape)


def _update(use: Use, x: Value, values: Value, starts: Shape, steps: Shape) -> Value:
    """One axis at a time, the new slab joins what is around it."""
    whole, part = use.shapes

    def written(x: Value, axes: Sequence[int]) -> Value:
        if not axes:
            return values
        axis, start = axes[0], starts[axes[0]]
        slab = written(_sliced(use, x, [axis], starts, steps, part), axes[1:])
        if not (is_plain(steps[axis], 1) or is_plain(part[axis], 1)):
            places = use.iota(part[axis]) * use.sizes.number(steps[axis]) + use.sizes.number(start)
            return _overwritten(use, x, slab, places, axis, whole[axis], part[axis])
        before, after = (
            [] if are_alike([a], [b]) else [x.op("Slice", use.vector(a), use.vector(b), use.vector(axis))]
            for a, b in ((0, start), (start + part[axis], whole[axis]))
        )
        return x.graph.op("Concat", *before, slab, *after, axis=axis)

    return written(x, _cut_axes(whole, part, steps))


def _overwritten(use: Use, x: Value, new: Value, places: Value, axis: int, length: int, count: int) -> Value:
    """The last write to a place wins. ONNX leaves that open, so each place looks up where to read."""
    sources = use.iota(count) + use.sizes.number(length)
    sources = use.iota(length).op("ScatterElements", places, sources, reduction="max")
    return x.op("Concat", new, axis=axis).op("Gather", sources, axis=axis)


def _stacked(use: Use, parts: Sequence[Value]) -> Value:
    return parts[0].graph.op("Concat", *(x.op("Unsqueeze", use.vector(-1)) for x in parts), axis=-1)


def _gather(use: Use, x: Value, *rest: Any) -> Value:
    *indices, axes = rest
    rank, added = len(use.shapes[0]), len(use.shapes[1])
    if len(axes) > 1:
        return _transposed(x, [*axes, *other_axes(rank, axes)]).op("GatherND", _stacked(use, indices))
    own = range(axes[0], axes[0] + added)
    return _transposed(x.op("Gather", indices[0], axis=axes[0]), [*own, *other_axes(rank + added - 1, own)])


def _scatter(use: Use, x: Value, values: Value, *rest: Any) -> Value:
    """On rows. ONNX Runtime's threads race in `ScatterND` where an index repeats."""
    *indices, kind, axes = rest
    shape, count = use.result.shape, math.prod(use.shapes[2])
    order = [*axes, *other_axes(len(shape), axes)]
    length, width = (math.prod(shape[a] for a in part) for part in (axes, order[len(axes) :]))
    places = indices[0]
    for axis, index in zip(axes[1:], indices[1:], strict=True):
        places = places * use.sizes.number(shape[axis]) + index
    rows, new = reshaped(use.sizes, _transposed(x, order), (length, width)), reshaped(use.sizes, values, (count, width))
    if kind == "set":
        rows = _overwritten(use, rows, new, reshaped(use.sizes, places, (count,)), 0, length, count)
    else:
        rows = _combined(
            kind, rows, reshaped(use.sizes, places, (count, 1)).op("Expand", use.vector(count, width)), new
        )
    return _transposed(reshaped(use.sizes, rows, tuple(shape[a] for a in order)), [*map(order.index, sorted(order))])


def _combined(kind: str, x: Value, places: Value, values: Value) -> Value:
    if x.dtype is bool_:
        return _combined(_FOR_BOOL[kind], x.cast(int32), places, values.cast(int32)).cast(bool_)
    result = x.op("ScatterElements", places, values, reduction={"sum": "add", "prod": "mul"}.get(kind, kind))
    if kind in ("max", "min") and x.dtype.kind == "f":
        return _combined("max", x.op("IsNaN"), places, values.op("IsNaN")).where(math.nan, result)
    return result


def _strided(use: Use, x: Value, layout: Layout) -> Value:
    places = use.sizes.number(layout.offset)
    for length, stride in zip(layout.shape, layout.strides, strict=True):
        places = places.op("Unsqueeze", use.vector(-1)) + use.iota(length) * use.sizes.number(stride)
    return x.op("Gather", places, axis=-1)


_FOR_BOOL = {"sum": "max", "prod": "min", "max": "max", "min": "min"}


def _signed(x: Value) -> Value:
    """In the same order, for ops that ONNX Runtime lacks for uint64."""
    return x.cast(int64) ^ _LOWEST if x.dtype is uint64 else x


def _reduce(use: Use, x: Value, kind: str, axis: int) -> Value:
    kind, axes = _FOR_BOOL[kind] if x.dtype is bool_ else kind, use.vector(axis)
    if kind == "sum" and x.dtype.kind != "f":  # ONNX Runtime's `ReduceSum` adds integers as floats
        return _running_sum(use, x, kind, axis).op("Gather", use.sizes.number(-1), axis=axis)
    result = _signed(x).op(f"Reduce{kind.capitalize()}", axes, keepdims=0)
    if kind in ("max", "min") and x.dtype.kind == "f":  # ONNX does not say what becomes of a NaN
        return x.op("IsNaN").op("ReduceMax", axes, keepdims=0).where(math.nan, result)
    return (result ^ _LOWEST).cast(uint64) if x.dtype is uint64 else result


def _running_sum(use: Use, x: Value, kind: str, axis: int) -> Value:
    return x.op("CumSum", use.sizes.number(axis))


def _first_extreme(use: Use, x: Value, kind: str, axis: int) -> Value:
    found = _signed(x).op(f"Arg{kind.capitalize()}", dtype=int64, axis=axis, keepdims=0)
    if x.dtype.kind != "f":
        return found
    is_nan = x.op("IsNaN")
    first_nan = is_nan.op("ArgMax", dtype=int64, axis=axis, keepdims=0)
    return is_nan.op("ReduceMax", use.vector(axis), keepdims=0).where(first_nan, found)


def _sort_keys(x: Value) -> Value:
    """They hold no NaN, which is the largest value."""
    if x.dtype is float32:
        return x.op("IsNaN").where(math.inf, x.cast(float64).op("Min", x.graph.constant(1e300, float64)))
    if x.dtype is float64:
        size = abs(x).bitcast(int64)
        return x.op("IsNaN").where(-1 - _LOWEST, (x < 0).where(-size, size))
    return _signed(x).cast(int64)


def _argsort(use: Use, x: Value, descending: bool, count: int | None = None) -> Value:
    keys = _sort_keys(x)
    inputs = [keys, use.vector(use.result.shape[-1])]
    return x.graph.multi("TopK", inputs, [keys.dtype, int64], largest=int(descending))[1]


def _native(use: Use, *rest: Any) -> Value:
    """Tuples among the inputs are vectors of sizes."""
    *inputs, op_type, vectors, attributes = rest
    return inputs[0].op(op_type, *inputs[1:], *(use.vector(*x) for x in vectors), **dict(attributes))  # type: ignore[no-any-return]


def _table(use: Use, build: Callable[..., Any], *args: Any) -> Value:
    table = use.vector().graph.constant(build(*args), use.result.dtype)
    return reshaped(use.sizes, table, use.result.shape)


MOVING: dict[Primitive, Callable[..., Value]] = {
    IOTA: lambda use: use.iota(use.result.shape[0]),
    TABLE: _table,
    views.RESHAPE: lambda use, x: reshaped(use.sizes, x, use.result.shape),
    views.TRANSPOSE: lambda use, x, axes: _transposed(x, axes),
    views.SLICE: _slice,
    views.UPDATE: _update,
    views.CONCAT: lambda use, *rest: rest[0].op("Concat", *rest[1:-1], axis=rest[-1]),
    GATHER: _gather,
    STRIDED: _strided,
    SORT: lambda use, x, descending: x.op("GatherElements", _argsort(use, x, descending), axis=-1),
    REAL: lambda use, z: z.op("Gather", use.sizes.number(0), axis=-1),
    IMAG: lambda use, z: z.op("Gather", use.sizes.number(1), axis=-1),
    COMPLEX: lambda use, *parts: _stacked(use, parts),
    AS_PAIRS: lambda use, z: z,
    FROM_PAIRS: lambda use, x: x,
}
COMPUTING: dict[Primitive, Callable[..., Value]] = {
    SCATTER: _scatter,
    REDUCE: _reduce,
    ACCUMULATE: _running_sum,
    FIRST_EXTREME: _first_extreme,
    ARGSORT: _argsort,
    NATIVE: _native,
}

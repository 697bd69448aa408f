"""Arrays as a pointer and integers: views, indexing, broadcasting and loops over elements."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from nuvec._core.base.dtypes import DType, bool_, int64
from nuvec._core.base.errors import InvalidIndexError
from nuvec._njit.ir import Builder, Unsupported, Value

Index = Sequence[Value]


def product(builder: Builder, factors: Index) -> Value:
    return functools.reduce(operator.mul, factors, builder.const(1))


def _as_tuple(values: Index) -> tuple[Value, ...]:
    return tuple(values)


@attrs.frozen(eq=False)
class Array:
    """The offset and the strides count elements."""

    base: Value
    offset: Value
    shape: tuple[Value, ...] = attrs.field(converter=_as_tuple)
    strides: tuple[Value, ...] = attrs.field(converter=_as_tuple)
    lookup: Callable[[Index], Value] | None = None  # what indexing by arrays adds to a position

    @classmethod
    def dense(cls, base: Value, shape: Index, offset: Value | None = None) -> Array:
        strides = [product(base.builder, shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(base, base.builder.const(0) if offset is None else offset, shape, strides)

    @classmethod
    def empty(cls, builder: Builder, dtype: DType, shape: Index, layout: str = "C") -> Array:
        base = builder.alloc(dtype, product(builder, shape))
        return cls.dense(base, shape[::-1]).transposed() if layout == "F" else cls.dense(base, shape)

    @property
    def builder(self) -> Builder:
        return self.base.builder

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Value:
        return product(self.builder, self.shape)

    def position(self, index: Index) -> Value:
        position = sum((i * stride for i, stride in zip(index, self.strides, strict=True)), self.offset)
        return position if self.lookup is None else position + self.lookup(index)

    def get(self, index: Index) -> Value:
        return self.builder.load(self.base, self.position(index))

    def put(self, index: Index, value: Value) -> None:
        self.builder.store(self.base, self.position(index), value)

    def transposed(self, axes: Sequence[int] | None = None) -> Array:
        axes = range(self.ndim)[::-1] if axes is None else axes
        return Array(self.base, self.offset, [self.shape[n] for n in axes], [self.strides[n] for n in axes])

    def fill(self, element: Callable[[Index], Value]) -> Array:
        fold(self.builder, self.shape, [], lambda index, _: (self.put(index, element(index)), ())[1])  # type: ignore[func-returns-value]
        return self

    def copy(self, dtype: DType | None = None, layout: str = "C") -> Array:
        return Array.empty(self.builder, dtype or self.dtype, self.shape, layout).fill(self.get)

    def is_dense(self) -> Value:
        axes = zip(self.shape, self.strides, Array.dense(self.base, self.shape).strides, strict=True)
        tests = (own.eq(dense) | (size <= 1) for size, own, dense in axes)
        return functools.reduce(operator.and_, tests, self.builder.const(True, bool_))

    def copied_if(self, condition: Value) -> Array:
        def parts(x: Array) -> list[Value]:
            return [x.base, x.offset, *x.strides]

        base, offset, *strides = self.builder.branch(condition, lambda: parts(self.copy()), lambda: parts(self))
        return Array(base, offset, self.shape, strides)


def fold(
    builder: Builder, shape: Index, carries: Index, body: Callable[[Index, list[Value]], Index], outer: Index = ()
) -> list[Value]:
    """Loops over the indices of a shape, in C's order."""
    if len(outer) == len(shape):
        return [*body(outer, [*carries])]
    return builder.fold(shape[len(outer)], carries, lambda i, own: fold(builder, shape, own, body, [*outer, i]))


def common_shape(operands: Sequence[Any]) -> list[Value]:
    shapes = [x.shape for x in operands if isinstance(x, Array)]
    columns = ([shape[-n] for shape in shapes if n <= len(shape)] for n in range(max(map(len, shapes)), 0, -1))
    return [functools.reduce(lambda a, b: a.eq(1).select(b, a), dict.fromkeys(column)) for column in columns]


def broadcast(x: Array | Value, shape: Index) -> Callable[[Index], Value]:
    """The elements of an array or a number, by their index in this shape."""
    if isinstance(x, Value):
        return lambda index: x
    if not isinstance(x, Array):
        raise Unsupported("arithmetic on what is neither a number nor an array")
    extra, strides = x.ndim - len(shape), []
    for own, stride, wanted in zip(x.shape[::-1], x.strides[::-1], [*shape[::-1], *[x.offset.like(1)] * extra]):  # noqa: B905
        x.builder.fail_if(own.ne(wanted) & own.ne(1), "the shapes of two arrays do not fit")
        strides.append(own.eq(wanted).select(stride, 0))
    padded = [*strides, *[x.offset.like(0)] * -extra][: len(shape)]
    return Array(x.base, x.offset, shape, padded[::-1]).get


def elementwise(function: Callable[..., Value], operands: Sequence[Any], out: Array, order: str = "C") -> Array:
    getters = [broadcast(x, out.shape) for x in operands]
    if order == "F":
        return out.transposed().fill(lambda index: function(*(get(index[::-1]) for get in getters))).transposed()
    return out.fill(lambda index: function(*(get(index) for get in getters)))


def assign(target: Array, source: Array | Value) -> None:
    """As if the source were copied first."""
    if isinstance(source, Array) and source.base.kind == target.base.kind:
        pair = source.base, target.base
        is_made = [x.op.name == "alloc" if x.op else x.block is target.builder.body for x in pair]
        if pair[0] is pair[1]:
            if source.lookup is target.lookup and (source.offset, source.shape, source.strides) == (
                target.offset,
                target.shape,
                target.strides,
            ):
                return  # the second half of `x[a:b] += y`
            source = source.copy()
        elif not all(is_made) and not _is_newer(*pair):
            source = source.copied_if(pair[0].eq(pair[1]))
    elementwise(lambda x: x, [source], target)


def _is_newer(a: Value, b: Value) -> bool:
    """Whether `a` was allocated when `b` existed already."""
    if a.op is None or a.op.name != "alloc" or a.block is not a.builder.current:
        return False
    ops = a.builder.current.ops
    return b.op not in ops or ops.index(b.op) < ops.index(a.op)


def wrapped(i: Value, size: Value, is_checked: bool = False) -> Value:
    position = i.cast(int64)
    if i.dtype.kind == "i" and not i.is_natural:
        position = (position < 0).select(position + size, position)
    if is_checked:
        i.builder.fail_if((position < 0) | (position >= size), "an index is out of bounds", InvalidIndexError)
    return position


def trips(start: Value, stop: Value, step: Value) -> Value:
    """The length of a range."""
    span, stride = (step < 0).select(start - stop, stop - start), (step < 0).select(-step, step)
    start.builder.fail_if(step.eq(0), "a range or a slice has a step of zero")
    count = (span + (stride - 1)).quot(stride.max(1)).max(0)
    return count.at_least(0)


def sliced(part: slice, size: Value) -> tuple[Value, Value, Value]:
    """The start, the count and the step."""
    step = size.like(1) if part.step is None else part.step.cast(int64)
    low, high = (step < 0).select(-1, 0), (step < 0).select(size - 1, size)
    ends = []
    for end, default in ((part.start, (high, low)), (part.stop, (low, high))):
        if end is None:
            ends.append((step < 0).select(*default))
        else:
            ends.append((end.cast(int64) if end.is_natural else wrapped(end, size).max(low)).min(high))
    return ends[0], trips(ends[0], ends[1], step), step


def _true_places(mask: Array, size: Value) -> Array:
    builder = mask.builder
    builder.fail_if(mask.shape[0].ne(size), "a mask does not fit the array that it indexes", InvalidIndexError)
    places = builder.alloc(int64, size)

    def step(i: Value, count: list[Value]) -> list[Value]:
        builder.store(places, count[0], i)
        return [count[0] + mask.get([i]).cast(int64)]

    return Array.dense(places, builder.fold(size, [size.like(0)], step))


def view(x: Array, key: Any, is_checked: bool = False) -> Array:
    """`x[key]`, without axes for an element. With an array in the key it is good for `get` and `put` alone."""
    parts = [*key] if isinstance(key, tuple) else [key]
    parts = [part.get([]) if isinstance(part, Array) and not part.ndim else part for part in parts]
    spare = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = spare
    offset, shape, strides = x.offset, list[Value](), list[Value]()
    picked, first = list[tuple[Array, Value, Value]](), 0  # index arrays with their axes, and where those go
    axes, zero = zip(x.shape, x.strides, strict=True), x.offset.like(0)
    for part in parts:
        size, stride = (zero.like(1), zero) if part is None else next(axes)
        if isinstance(part, Value):
            offset += wrapped(part, size, is_checked) * stride
        elif part is None or isinstance(part, slice):
            start, count, step = sliced(part or slice(None), size)
            offset, shape, strides = offset + start * stride, [*shape, count], [*strides, step * stride]
        elif isinstance(part, Array) and (part.dtype != bool_ or part.ndim == 1):
            picked.append((_true_places(part, size) if part.dtype == bool_ else part, size, stride))
            picking = [n for n, own in enumerate(parts) if isinstance(own, Value | Array)]
            if (are_apart := picking[-1] - picking[0] >= len(picking)) and None in parts:
                raise Unsupported("this index with an array and None, whose axes Numba orders unlike NumPy")
            first = 0 if are_apart else len(shape)
        else:
            raise Unsupported("an index with a list, or with a mask of several axes")
    if not picked:
        return Array(x.base, offset, shape, strides)
    common = common_shape([picks for picks, _, _ in picked])
    getters = [(broadcast(picks, common), size, stride) for picks, size, stride in picked]

    def lookup(index: Index) -> Value:
        own = index[first : first + len(common)]
        return sum((wrapped(get(own), size, is_checked) * stride for get, size, stride in getters), zero)

    shape[first:first], strides[first:first] = common, [zero] * len(common)
    return Array(x.base, offset, shape, strides, lookup)


def reshaped(x: Array, shape: Index) -> Array:
    """A view of a dense array. One extent may be -1."""
    known = product(x.builder, [(n < 0).select(1, n) for n in shape])
    shape = [n if n.is_natural else (n < 0).select(x.size.quot(known.max(1)), n) for n in shape]
    x.builder.fail_if(product(x.builder, shape).ne(x.size), "a reshape changes the size of an array")
    return Array.dense(x.base, shape, x.offset)

"""What a user's variable may hold, and how that crosses a branch or a loop as plain values.

Besides the classes here it may be a `Value`, an `Array`, a tuple or slice of these, or an object that Numba knows when
it compiles, such as a function, a module or a dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
from numba import types

from nuvec._core.base.dtypes import DType, NumpyArray, bool_, int64
from nuvec._core.base.errors import InvalidIndexError, InvalidTypeError
from nuvec._njit.arrays import Array, trips, view, wrapped
from nuvec._njit.frozen import is_frozen
from nuvec._njit.ir import FLAG, INDEX, Builder, Kind, Unsupported, Value

LISTS = (types.List, types.ListType)  # Python's, and `numba.typed.List`


@attrs.frozen(eq=False)
class Range:
    start: Value
    stop: Value
    step: Value


@attrs.frozen(eq=False)
class List:
    """Numbers in memory that can grow, and a cell with their count."""

    data: Value
    cell: Value

    @classmethod
    def empty(cls, builder: Builder, dtype: DType) -> List:
        made = cls(builder.alloc(dtype, 0, "list"), builder.alloc(int64, 1))
        builder.store(made.cell, 0, builder.const(0))
        return made

    @property
    def count(self) -> Value:
        return self.cell.builder.load(self.cell, 0).at_least(0)

    def append(self, item: Value) -> None:
        builder, count = self.cell.builder, self.count
        builder.emit("grow", [self.data, count + 1], [], False)
        builder.store(self.data, count, item)
        builder.store(self.cell, 0, count + 1)

    def pop(self, place: Value | None = None) -> Value:
        if place is not None and place.number != -1:
            raise Unsupported("popping any but the last item of a list")
        builder, count = self.cell.builder, self.count
        builder.fail_if(count.eq(0), "pop from an empty list", InvalidIndexError)
        builder.store(self.cell, 0, count - 1)
        return builder.load(self.data, count - 1)

    @property
    def array(self) -> Array:
        return Array.dense(self.data, [self.count])


@attrs.frozen(eq=False)
class Maybe:
    """A value, or None. Then `value` is undefined."""

    is_given: Value
    value: Any


def unwrapped(x: Any) -> Any:
    """For a use that cannot take None."""
    if not isinstance(x, Maybe):
        return x
    x.is_given.builder.fail_if(~x.is_given, "the kernel raised TypeError: a value is None", InvalidTypeError)
    return x.value


@attrs.define(eq=False)
class Items:
    """An iterator. `finish` runs when it has no more."""

    count: Value
    at: Callable[[Value], Any]
    finish: Callable[[], object] = lambda: None
    # The depth of the loops that it was made in. Once it is used up, None.
    depth: int | None = attrs.Factory(lambda self: self.count.builder.depth, takes_self=True)


@attrs.frozen(eq=False)
class Method:
    owner: Any
    name: str
    owner_type: Any


@attrs.frozen(eq=False)
class Unknown:
    """Such as a message for `print` or `raise`. It is an error only if something else needs it."""

    what: str


def dtype_of(numba_type: Any) -> DType:
    numba_type = types.unliteral(numba_type)
    if not isinstance(numba_type, types.Boolean | types.Integer | types.Float):
        raise Unsupported(f"a value of type {numba_type}")
    return np.dtype(str(numba_type.name))


def is_number(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Boolean | types.Integer | types.Float)


def is_data(numba_type: Any) -> bool:
    """Whether `pack` and `unpack` serve the type."""
    if isinstance(numba_type, (types.Array, *LISTS)):
        return is_number(numba_type.dtype)
    if isinstance(numba_type, types.BaseTuple):
        return all(map(is_data, numba_type))
    if isinstance(numba_type, types.Optional):
        return is_data(numba_type.type)
    return is_number(numba_type) or isinstance(numba_type, types.RangeType)


def pack(x: Any) -> list[Value]:
    if isinstance(x, Value):
        return [x]
    if isinstance(x, Array):
        return [x.base, x.offset, *x.shape, *x.strides]
    if isinstance(x, Maybe):
        return [x.is_given, *pack(x.value)]
    if isinstance(x, Range | List):
        return [*attrs.astuple(x, recurse=False)]
    if isinstance(x, tuple):
        return [value for part in x for value in pack(part)]
    raise Unsupported(x.what if isinstance(x, Unknown) else f"a {type(x).__name__} that changes in a branch or loop")


def unpack(numba_type: Any, take: Callable[[Kind], Value]) -> Any:
    if isinstance(numba_type, types.Array):
        base, offset = take(Kind(dtype_of(numba_type.dtype), "pointer")), take(INDEX)
        shape, strides = ([take(INDEX) for _ in range(numba_type.ndim)] for _ in range(2))
        shape = [n.at_least(0) for n in shape]
        return Array.dense(base, shape, offset) if numba_type.layout == "C" else Array(base, offset, shape, strides)
    if isinstance(numba_type, LISTS):
        return List(take(Kind(dtype_of(numba_type.dtype), "list")), take(Kind(int64, "pointer")))
    if isinstance(numba_type, types.BaseTuple):
        return tuple(unpack(part, take) for part in numba_type)
    if isinstance(numba_type, types.Optional):
        return Maybe(take(FLAG), unpack(numba_type.type, take))
    if isinstance(numba_type, types.RangeType):
        return Range(take(INDEX), take(INDEX), take(INDEX))
    return take(Kind(dtype_of(numba_type)))


def unpack_from(numba_type: Any, values: Iterator[Value]) -> Any:
    return unpack(numba_type, lambda kind: next(values))


def converted(builder: Builder, x: Any, numba_type: Any) -> Any:
    """What assigning it to a variable of that type gives."""
    if isinstance(numba_type, types.Optional):
        is_given, x = (x.is_given, x.value) if isinstance(x, Maybe) else (builder.const(x is not None, bool_), x)
        inner = numba_type.type
        return Maybe(is_given, unpack(inner, builder.undefined) if x is None else converted(builder, x, inner))
    x = unwrapped(x)
    if isinstance(x, Value) and isinstance(numba_type, types.Number | types.Boolean):
        return x.cast(dtype_of(numba_type))
    if isinstance(x, tuple) and isinstance(numba_type, types.BaseTuple):
        return tuple(map(functools.partial(converted, builder), x, numba_type))
    return x


def constant(builder: Builder, x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(constant(builder, part) for part in x)
    if isinstance(x, slice):
        return slice(*constant(builder, (x.start, x.stop, x.step)))
    if not isinstance(x, int | float | complex | np.generic | np.ndarray):
        return x
    if (dtype := np.asarray(x).dtype).kind not in "biuf":
        return Unknown(f"a value of type {dtype}")
    return _table(builder, x) if isinstance(x, np.ndarray) else builder.const(x, dtype)


def _table(builder: Builder, x: NumpyArray) -> Array:
    """A global array, as a view of the memory that it spans."""
    if is_frozen(x) or any(stride % x.itemsize for stride in x.strides):
        x = x.copy("A")
    strides = [stride // x.itemsize for stride in x.strides]
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, strides, strict=True)]
    rising = np.flip(x, tuple(axis for axis, stride in enumerate(strides) if stride < 0))
    span = np.lib.stride_tricks.as_strided(rising, [x.size and 1 + sum(map(abs, reaches))], [x.itemsize])
    offset = builder.const(-sum(reach for reach in reaches if reach < 0))
    return Array(builder.table(span), offset, [*map(builder.const, x.shape)], [*map(builder.const, strides)])


def item(x: Array, key: Any, is_checked: bool = False) -> Any:
    """`x[key]`: a number, a view or a copy."""
    part = view(x, key, is_checked)
    if not part.ndim and ... not in (key if isinstance(key, tuple) else [key]):
        return part.get([])
    return part.copy() if part.lookup else part


def chosen(parts: tuple[Any, ...], place: Value, is_checked: bool = True) -> Any:
    """An item of a tuple. Unless the place is known, they all have one type."""
    if place.block is None:
        return parts[int(place.number)]
    return _selected(parts, wrapped(place, place.builder.const(len(parts)), is_checked))


def _selected(parts: tuple[Any, ...], place: Value) -> Any:
    first = parts[0]
    if isinstance(first, tuple):
        return tuple(_selected(column, place) for column in zip(*parts, strict=True))
    if isinstance(first, Maybe):
        return Maybe(*_selected(tuple((x.is_given, x.value) for x in parts), place))
    values = pack(first)
    for number, part in enumerate(parts[1:], 1):
        values = [place.eq(number).select(new, old) for new, old in zip(pack(part), values, strict=True)]
    if isinstance(first, Array):
        return Array(values[0], values[1], values[2 : 2 + first.ndim], values[2 + first.ndim :])
    return values[0] if isinstance(first, Value) else type(first)(*values)


def items(builder: Builder, x: Any) -> Items:
    if isinstance(x, Items):
        return x
    if isinstance(x, tuple) and x:
        return Items(builder.const(len(x)), lambda trip: chosen(x, trip, False))
    if isinstance(x, Array):
        return Items(x.shape[0], lambda trip: item(x, trip))
    if isinstance(x, List):
        array, problem = x.array, "the derivative cannot follow a list that changes its length while a loop reads it"
        unchanged = items(builder, array)
        return attrs.evolve(unchanged, finish=lambda: builder.fail_if(x.count.ne(array.shape[0]), problem))
    if isinstance(x, Range):
        is_falling = x.step.block is None and x.step.number < 0

        def at(trip: Value) -> Value:
            i = x.start + trip * x.step
            return i.at_least(x.stop.least + 1) if is_falling and x.stop.least is not None else i

        return Items(trips(x.start, x.stop, x.step), at)
    raise Unsupported(x.what if isinstance(x, Unknown) else f"a loop over a {type(x).__name__}")


def taken(builder: Builder, x: Any) -> Items:
    """The items, for one who uses them up."""
    found = items(builder, x)
    if found.depth != builder.depth:
        raise Unsupported("an iterator that is used twice")
    found.depth = None
    return found


def truth(x: Any) -> Value:
    if isinstance(x, List):
        return x.count > 0
    if not isinstance(x, Value):
        raise Unsupported(x.what if isinstance(x, Unknown) else f"the truth of a {type(x).__name__}")
    return x.cast(bool_)

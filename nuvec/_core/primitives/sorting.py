"""Stable sorts and searches along the last axis. NaN is the largest value, and -0.0 equals 0.0.

Sorts expand to `SORT_WORDS`, whose kernels only see signed integers. What makes a sort stable is part of those
integers, so items that tie are identical, and every algorithm gives the same bits.
"""

from __future__ import annotations

from math import inf, isqrt, nan, prod
from typing import Any

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import canonical, extremes, int32, int64, to_bits
from nuvec._core.base.sizes import estimate
from nuvec._core.graph.node import Node, Type, apply, apply_multi, connect, outputs
from nuvec._core.graph.primitive import Batched, Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather, positions_along, scatter
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, concat, expand, reshape, slice_axis, with_batch
from nuvec._core.primitives.zeros import moved

_SMALLEST_GROUP = 8


def sort(x: Node, descending: bool = False) -> Node:
    return x if x.type.size == 0 or x.shape[-1] == 1 else connect(SORT, (x,), (descending,), x.type)


def argsort(x: Node, descending: bool = False, count: int | None = None) -> Node:
    """The places of the first `count` elements in sorted order."""
    result = Type((*x.shape[:-1], x.shape[-1] if count is None else count), int64, x.device)
    return (
        zeros(result) if result.size == 0 or x.shape[-1] == 1 else connect(ARGSORT, (x,), (descending, count), result)
    )


def bisect(ordered: Node, values: Node, after_equals: bool) -> Node:
    """For each value, how many elements of the same row of `ordered` sort before it. Both are matrices."""
    result = values.type.with_dtype(int64)
    return (
        apply(BISECT, (ordered, values), (after_equals,), result)
        if ordered.type.size and result.size
        else zeros(result)
    )


def places_in_rows(places: Node) -> list[Node]:
    """An index for each axis, from those for the last."""
    return [*(positions_along(axis, places.shape, places.device) for axis in range(places.ndim - 1)), places]


def pick(x: Node, places: Node) -> Node:
    """From each row, the elements at that row's `places`."""
    return gather(x, places_in_rows(places), range(x.ndim))


def put_back(x: Node, order: Node) -> Node:
    """Undoes `pick` for a permutation. A GPU sorts it faster than it scatters."""
    if preferences(x.device).scatters_permutations:
        return scatter("set", zeros(x.type), x, places_in_rows(order), range(x.ndim))
    return pick(x, argsort(order))


def as_rows(x: Node) -> Node:
    return reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


def _columns(rows: Node) -> Node:
    return positions_along(1, rows.shape, rows.device)


def _widened(x: Node) -> Node:
    return x if x.dtype.itemsize >= 4 else ew.cast(x, int32)


def ordered_keys(x: Node, descending: bool = False) -> Node:
    """Signed integers of 32 or 64 bits that compare as the elements sort."""
    x = _widened(x)
    word = canonical(f"i{x.dtype.itemsize}")
    keys, (lowest, highest) = x if x.dtype is word else ew.bitcast(x, word), extremes(word)
    if x.dtype.kind != "f":
        keys = ew.bitwise_xor(keys, lowest) if x.dtype.kind == "u" else keys
        return ew.invert(keys) if descending else keys
    magnitude = ew.bitwise_and(keys, highest)
    keys = ew.select(ew.less(x, 0), ew.negative(magnitude), ew.minimum(magnitude, to_bits(inf, x.dtype) + 1))
    return ew.negative(keys) if descending else keys


def _sorted_words(*words: Node) -> list[Node]:
    return outputs(apply_multi(SORT_WORDS, words, (), [word.type for word in words] * 2))[: len(words)]


def _sorted_integers(rows: Node, descending: bool) -> Node:
    (keys,) = _sorted_words(ordered_keys(rows, descending))
    keys = ew.invert(keys) if descending else keys
    return ew.cast(ew.bitwise_xor(keys, extremes(keys.dtype)[0]), rows.dtype) if rows.dtype.kind == "u" else keys


def _sorted_floats(rows: Node, descending: bool) -> Node:
    """Sorts integer keys. The bit patterns that NaNs free up encode each zero's position and sign."""
    keys = ordered_keys(rows, descending)
    word = keys.dtype
    gap = extremes(word)[1] - to_bits(inf, rows.dtype) - 1
    place = ew.cast(ew.shift_right(_columns(rows), ((rows.shape[1] - 1) // gap).bit_length()), word)
    sign = ew.cast(ew.less(ew.bitcast(rows, word), 0), word)
    of_zero = ew.subtract(ew.add(ew.add(place, place), sign), gap)
    of_others = ew.select(ew.less(keys, 0), ew.subtract(keys, gap), ew.add(keys, gap))
    (codes,) = _sorted_words(ew.select(ew.equal(keys, 0), of_zero, of_others))
    beyond = ew.subtract(ew.absolute(codes), gap)
    magnitude = ew.bitcast(ew.maximum(beyond, 0), rows.dtype)
    is_below, is_odd = ew.less(0, codes) if descending else ew.less(codes, 0), ew.equal(ew.bitwise_and(codes, 1), 1)
    values = ew.select(ew.select(ew.less(0, beyond), is_below, is_odd), ew.negative(magnitude), magnitude)
    return ew.select(ew.less(to_bits(inf, rows.dtype), beyond), nan, values)


def _expand_sort(inputs: Nodes, descending: bool) -> Nodes:
    rows = _widened(as_rows(inputs[0]))
    result = (_sorted_floats if rows.dtype.kind == "f" else _sorted_integers)(rows, descending)
    return [reshape(result, inputs[0].shape)]


def _first_places(keys: Node, places: Node, length: int, count: int) -> Node:
    """The `places`, all below `length`, of the smallest keys. Of equal keys the lowest place comes first."""
    if keys.dtype is int64 or length >> 32:
        return slice_axis(_sorted_words(ew.cast(keys, int64), places)[1], 1, 0, count)
    (packed,) = _sorted_words(ew.bitwise_or(ew.shift_left(ew.cast(keys, int64), 32), places))
    return ew.bitwise_and(slice_axis(packed, 1, 0, count), 0xFFFFFFFF)


def _smallest(x: Node, descending: bool, count: int) -> Node:
    """Cuts each row into groups. Its first `count` elements lie in the `count` groups that have the best ones."""
    rows, length = x.shape
    size = 1 << isqrt(estimate(length // count)).bit_length()
    if size < _SMALLEST_GROUP or length // size < count:
        return _first_places(ordered_keys(x, descending), _columns(x), length, count)
    groups = length // size
    grouped = reshape(slice_axis(x, 1, 0, groups * size), (rows, groups, size))
    best = reduce("min", ordered_keys(grouped, descending), [2])
    chosen = _first_places(best, _columns(best), groups, count)
    starts = broadcast(expand(ew.multiply(chosen, size), 2), (rows, count, size))
    places = reshape(ew.add(starts, positions_along(2, starts.shape, x.device)), (rows, count * size))
    if length % size:
        places = concat([places, slice_axis(_columns(x), 1, groups * size, length)], 1)
    return _first_places(ordered_keys(pick(x, places), descending), places, length, count)


def _expand_argsort(inputs: Nodes, descending: bool, count: int | None) -> Nodes:
    *outer, length = inputs[0].shape
    return [reshape(_smallest(as_rows(inputs[0]), descending, count or length), (*outer, count or length))]


def _expand_bisect(inputs: Nodes, after_equals: bool) -> Nodes:
    ordered, keys = inputs[0], ordered_keys(inputs[1])
    passed, left = zeros(keys.type.with_dtype(int64)), ordered.shape[1]
    while left:
        step = max(left // 2, 1)
        found = ordered_keys(pick(ordered, ew.add(passed, step - 1)))
        passed = ew.select((ew.less_equal if after_equals else ew.less)(found, keys), ew.add(passed, step), passed)
        left -= step
    return [passed]


def _bisect_batch(op: Batched) -> Node:
    ordered, values = map(as_rows, with_batch(op))
    return reshape(bisect(ordered, values, *op.params), (op.size, *op.types[0].shape))


def _require_rows(x: Node) -> None:
    require_dtype(x.dtype, "biuf")
    require(x.ndim, "its input has no axes")


def _read_sort(fields: Fields, x: Node) -> Node:
    _require_rows(x)
    return sort(x, fields.flag("descending"))


def _read_argsort(fields: Fields, x: Node) -> Node:
    _require_rows(x)
    return argsort(x, fields.flag("descending"), fields.integer("count", 0, x.shape[-1]))


def _read_searchsorted(fields: Fields, ordered: Node, values: Node) -> Node:
    _require_rows(ordered)
    require(ordered.ndim == values.ndim == 2, "it takes two matrices")
    require_type(values, ordered.type.with_shape((ordered.shape[0], values.shape[1])))
    return bisect(ordered, values, fields.flag("after_equals"))


def _argsort_fields(op: Equation) -> dict[str, Any]:
    return {"descending": op.params[0], "count": op.types[0].shape[-1]}


SORT = Primitive(
    "sort",
    expand=_expand_sort,
    jvp=lambda op, tangents: moved(lambda x: pick(x, argsort(op.inputs[0], *op.params)), tangents[0]),
    vjp=lambda op, cotangent, wanted: [moved(lambda x: put_back(x, argsort(op.inputs[0], *op.params)), cotangent)],
    takes_marks=True,
    batch=lambda op: sort(op.inputs[0], *op.params),
    costly=True,
    schema=OpSchema("sort", 1, _read_sort, "descending"),
)
ARGSORT = Primitive(
    "argsort",
    expand=_expand_argsort,
    batch=lambda op: argsort(op.inputs[0], *op.params),
    costly=True,
    schema=OpSchema("argsort", 1, _read_argsort, _argsort_fields),
)
BISECT = Primitive(
    "searchsorted",
    expand=_expand_bisect,
    batch=_bisect_batch,
    costly=True,
    schema=OpSchema("searchsorted", 2, _read_searchsorted, "after_equals"),
)

# Takes one or two matrices of integers, and sorts each row by the first and then by the second. The sorted matrices
# are followed by as many results that are only room for the kernels to work in.
SORT_WORDS = Primitive("sort", multi=True, kernels="sorting", costly=True)

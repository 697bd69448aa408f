"""Reads a NumPy index expression into a strided window and a gather within it, and finds where a mask is true."""

from __future__ import annotations

import operator
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.context import context, shape_cache
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import bool_, int64, is_integer
from nuvec._core.base.errors import (
    Error,
    Failure,
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    TraceError,
    user_line,
)
from nuvec._core.base.layout import Shape, ceil_div
from nuvec._core.base.sizes import deferred
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.scope import VARIABLES, innermost_abstract
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import is_within, scatter, within
from nuvec._core.primitives.sources import full, iota, zeros
from nuvec._core.primitives.views import broadcast, slice_axis, transfer
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.operands import as_node, common_shape, from_numpy, leaf_types, refuse_masked
from nuvec._frontend.ops.elementwise import maximum
from nuvec._runtime.evaluate import emit_effect, to_host

_RAISING_MODES, _SKIPPING_MODES = (None, "raise", "promise_in_bounds"), ("fill", "drop")
_MODES = (*_RAISING_MODES, "clip", "wrap", *_SKIPPING_MODES)
_PLAIN_TYPES = frozenset((int, type(None), type(...)))


class Selection(NamedTuple):
    source: Shape  # the array's, with the axes of each mask merged into one
    starts: Shape
    steps: Shape
    window: Shape
    indices: list[Node]  # broadcast to one shape
    axes: list[int]
    plain: Shape  # the result's axes that come from slices and None
    position: int  # where among those the indices' axes go
    valid: Node | None  # in the modes that skip an index out of range: where all of them are in range

    @property
    def index_shape(self) -> Shape:
        return self.indices[0].shape if self.indices else ()

    @property
    def shape(self) -> Shape:
        return self.plain[: self.position] + self.index_shape + self.plain[self.position :]

    def _result_order(self) -> list[int]:
        rank, cut = len(self.index_shape), len(self.index_shape) + self.position
        return [*range(rank, cut), *range(rank), *range(cut, len(self.shape))]

    def part(self, x: Node) -> Node:
        return views.window(views.reshape(x, self.source), self.starts, self.steps, self.window)

    def with_part(self, x: Node, part: Node) -> Node:
        return views.reshape(views.update(views.reshape(x, self.source), part, self.starts, self.steps), x.shape)

    def arranged(self, gathered: Node) -> Node:
        return views.transpose(views.reshape(gathered, self.index_shape + self.plain), self._result_order())

    def spread(self, per_index: Node, gathered: Node) -> Node:
        widened = views.reshape(per_index, per_index.shape + (1,) * (gathered.ndim - per_index.ndim))
        return views.broadcast(widened, gathered.shape)

    def as_gathered(self, result: Node) -> Node:
        order = self._result_order()
        rest = tuple(extent for axis, extent in enumerate(self.window) if axis not in self.axes)
        return views.reshape(
            views.transpose(result, [order.index(axis) for axis in sorted(order)]), self.index_shape + rest
        )


def checked_index(
    index: Any, length: int, axis: int, device: Device, op_name: str = "index", mode: str | None = None
) -> Node:
    """An int64 node from 0 to `length - 1`. Host data is checked now, and arrays when they are computed."""
    if mode not in _MODES:
        raise InvalidValueError("", f"mode must be one of {', '.join(_MODES[1:])}, not {mode!r}")
    template = deferred("index {{}} is out of range for axis {} with size {}".format, axis, length)
    raises = mode in _RAISING_MODES
    if raises and not isinstance(index, Array):
        places = np.asarray(index)
        lowest, highest = (int(places.min()), int(places.max())) if places.size else (0, -1)
        if lowest < -length or highest >= length:
            first = next(at for at in map(int, places.ravel()) if not -length <= at < length)  # as kernels report
            raise Failure(InvalidIndexError, op_name, template).error(first)
        wrapped = places.astype(int64) % length if lowest < 0 else places.astype(int64, order="C")
        return from_numpy(wrapped, device, copy=False) if places.ndim else full(Type((), int64, device), wrapped)
    given, place = _from_the_end(index, length, device)
    if length == 0 and given.type.size:
        raise InvalidIndexError("", f"axis {axis} has size 0, so no index is in range")
    if raises:
        return within(place, length, given, Failure(InvalidIndexError, op_name, template, user_line()))
    return ew.remainder(given, length) if mode == "wrap" else ew.minimum(ew.maximum(place, 0), length - 1)


def index_by_mode(index: Any, length: int, axis: int, device: Device, op_name: str, mode: str | None) -> Node:
    """`checked_index` for NumPy's functions with a `mode`, whose "clip" turns a negative index into 0."""
    given, mode = integer_indices(index), "raise" if mode in _SKIPPING_MODES else mode  # nothing here can be skipped
    return checked_index(maximum(given, 0) if mode == "clip" else given, length, axis, device, op_name, mode)


def _from_the_end(index: Any, length: int, device: Device) -> tuple[Node, Node]:
    """The index as it is given, and with negative ones counted from the end."""
    node = views.transfer(as_node(index, None, device), device)
    given = ew.cast(node, int64)
    return given, ew.select(ew.less(given, 0), ew.add(given, length), given) if node.dtype.kind == "i" else given


def integer_indices(indices: Any) -> Any:
    found = index_array(indices)
    if found.dtype == bool_:
        raise InvalidIndexError("", "indices must be integers, not bool")
    return found


def index_array(item: Any) -> Any:
    """An `Array` or a NumPy array of integers or bool."""
    if not isinstance(item, Array | np.ndarray):
        has_arrays = isinstance(item, list | tuple | range) and any(issubclass(k, Array) for k in leaf_types(item))
        try:
            item = Array._of(as_node(item)) if has_arrays else np.asarray(item)
        except ValueError:
            raise InvalidIndexError("", "the nested index lists have different lengths") from None
        if item.size == 0 and isinstance(item, np.ndarray):
            item = item.astype(int64)
    refuse_masked(item)
    if isinstance(item, Array):
        item._read()  # an earlier failure comes before any complaint about the index
    if item.dtype != bool_ and not is_integer(item.dtype):
        raise InvalidIndexError(
            "", f"an index is an integer, slice, None, ... or an integer or bool array, not {item.dtype}"
        )
    return item


def _item(item: Any) -> Any:
    if item is None or item is ... or item.__class__ in (int, slice):
        return item
    is_number = hasattr(item, "__index__") and not isinstance(item, bool | Array | np.ndarray | np.bool_)
    return operator.index(item) if is_number and not getattr(item, "ndim", 0) else index_array(item)


def index_items(index: Any) -> list[Any]:
    return [_item(item) for item in (index if isinstance(index, tuple) else (index,))]


def is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == bool_


class Span(NamedTuple):
    """A range, whose numbers may be symbolic."""

    start: int
    length: int
    step: int = 1


def span_of(item: slice, length: int) -> Span:
    try:
        start, stop, step = (
            x if x is None or x.__class__ is int else operator.index(x) for x in (item.start, item.stop, item.step)
        )
    except Error:
        if any(isinstance(bound, Array) and bound._is_traced() for bound in (item.start, item.stop)):
            hint = "a slice's bounds cannot be traced arrays; use nv.dynamic_slice or nv.dynamic_update_slice"
            raise InvalidTypeError("", hint) from None
        raise
    except TypeError:
        raise InvalidTypeError("", f"the bounds of {item} must be integers or None") from None
    if (step := 1 if step is None else step) == 0:
        raise InvalidValueError("", "a slice's step must not be 0")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first, last = (
        default if bound is None else max(bound + length, low) if bound < 0 else min(bound, high)
        for bound, default in zip((start, stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    count = max(ceil_div(last - first, step), 0)
    return Span(first if count else 0, count, step if step == 1 or count > 1 else 1)


def plain_part(x: Node, index: Any) -> Node | None:
    """`x[index]`, if the index has only Python integers, slices of those, None and `...`. Programs repeat these."""
    spelled = []
    for item in index if type(index) is tuple else (index,):
        bounds = (item.start, item.stop, item.step) if type(item) is slice else (item,)  # a slice has no hash
        if not _PLAIN_TYPES.issuperset(map(type, bounds)):
            return None
        spelled.append(bounds)
    starts, steps, window, shape = _plain_selection(x.type, *spelled)
    return views.reshape(views.window(x, starts, steps, window), shape)


@shape_cache(4096)
def _plain_selection(array_type: Type, *spelled: tuple[Any, ...]) -> tuple[Shape, Shape, Shape, Shape]:
    chosen = select(zeros(array_type), [slice(*bounds) if len(bounds) > 1 else bounds[0] for bounds in spelled])
    return chosen.starts, chosen.steps, chosen.window, chosen.shape


def select(x: Node, items: list[Any], mode: str | None = None) -> Selection:
    """`items` come from `index_items`. `mode` says what becomes of an integer that is out of range."""
    taken = sum(item.ndim if is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if taken > x.ndim or ellipses > 1:
        problem = "there is more than one ..." if ellipses > 1 else f"{taken} axes are indexed"
        raise InvalidIndexError("", f"{problem}, for an array of shape {x.shape}")
    has_arrays = mode is not None or any(isinstance(item, Array | np.ndarray) for item in items)
    spans: list[Span] = []
    plain: list[int] = []
    indexed: dict[int, Node] = {}
    in_range: list[Node] = []
    runs: list[int] = []  # for each run of neighbouring array indices, the plain axes before it
    in_run, source = False, x.shape
    for item in items if ellipses else [*items, ...]:
        axis = len(spans)
        is_advanced = has_arrays and item is not None and item is not ... and not isinstance(item, slice)
        if is_advanced and not in_run:
            runs.append(len(plain))
        in_run = is_advanced
        if item is None:
            plain.append(1)
        elif item is ... or isinstance(item, slice):
            lengths = source[axis : axis + (x.ndim - taken if item is ... else 1)]
            spans += [Span(0, length) if item is ... else span_of(item, length) for length in lengths]
            plain += [span.length for span in spans[axis:]]
        elif not is_advanced:
            if not -source[axis] <= item < source[axis]:
                raise InvalidIndexError("", f"index {item} is out of range for axis {axis} with size {source[axis]}")
            spans.append(Span(item + source[axis] if item < 0 else item, 1))
        elif is_mask(item):
            covered = source[axis : axis + item.ndim]
            if any(own not in (0, size) for own, size in zip(item.shape, covered, strict=True)):  # as in NumPy
                raise InvalidIndexError("", f"a mask of shape {item.shape} does not fit axes of sizes {covered}")
            source = (*source[:axis], prod(covered), *source[axis + item.ndim :])
            indexed[axis] = true_places(item, x.device)
            spans.append(Span(0, source[axis]))
        else:
            indexed[axis] = checked_index(item, source[axis], axis, x.device, mode=mode)
            if mode in _SKIPPING_MODES:
                in_range.append(is_within(_from_the_end(item, source[axis], x.device)[1], source[axis]))
            spans.append(Span(0, source[axis]))
    shapes = [node.shape for node in indexed.values()]
    try:
        index_shape = common_shape(*shapes)
    except ValueError:
        raise InvalidIndexError(
            "", f"index arrays of shapes {' and '.join(map(str, shapes))} do not broadcast"
        ) from None
    return Selection(
        source,
        tuple(span.start for span in spans),
        tuple(span.step for span in spans),
        tuple(span.length for span in spans),
        [views.broadcast(node, index_shape) for node in indexed.values()],
        list(indexed),
        tuple(plain),
        runs[0] if len(runs) == 1 else 0,
        reduce(ew.bitwise_and, [views.broadcast(node, index_shape) for node in in_range]) if in_range else None,
    )


def true_places(mask: Any, device: Device) -> Node:
    """Indices into the flattened mask, an `Array` or a NumPy array. Their number depends on its values."""
    if isinstance(mask, Array) and mask._is_traced() and (scope := innermost_abstract()):
        if (count := _count_outside(mask)) is not None:
            problem = f"the captured mask now selects {{}} elements, but {count} when it was traced"
            return transfer(_moving_places(mask, count, f"{problem}; call f.cache_clear()"), device)
        raise TraceError(
            scope.name,
            "how many elements a traced mask selects is not known, so the result has no shape; use nv.where, "
            "x.at[mask] with one value for all places, a reduction's where=, or nv.nonzero(mask, size=n)",
            user_line(),
        )
    values = to_host(mask._read()) if isinstance(mask, Array) else mask
    if isinstance(mask, Array) and VARIABLES in mask._read().scopes:
        count = int(np.count_nonzero(values))
        problem = f"the mask now selects {{}} elements, but {count} when the graph was built"
        return transfer(_moving_places(mask, count, f"{problem}; build it again, or use nv.where"), device)
    return from_numpy(np.flatnonzero(values), device, copy=False)


def _count_outside(mask: Array) -> int | None:
    """Of a mask that is traced only because a compiled function captured it."""
    node, recorder = mask._node, context.recorder
    is_captured = recorder is not None and recorder.latest(mask) is node and not any(s.abstract for s in node.scopes)
    return int(np.count_nonzero(to_host(node))) if is_captured else None


def _moving_places(mask: Array, count: int, template: str) -> Node:
    """Of a mask that is read again, by each compiled call or `forward()`. Only their number is fixed."""
    found, failure = mask.sum()._read(), Failure(InvalidValueError, "index", template, user_line())
    zero = ew.check(full(found.type, 0), ew.equal(found, count), found, failure)
    if not count:  # nothing would read the check
        emit_effect(zero)
    return ew.add(first_places(mask, count, 0)._read(), broadcast(zero, (count,)))


def first_places(mask: Array, size: int, fill_value: int) -> Array:
    """The first `size` indices into the flattened mask, filled up. The rest go to a spare slot."""
    flat = mask.reshape(mask.size)
    slots = ew.select(flat._read(), ew.minimum((flat.cumsum() - 1)._read(), size), size)
    filled = full(Type((size + 1,), int64, mask.device), fill_value)
    return wrap(slice_axis(scatter("set", filled, iota(mask.size, mask.device), [slots], [0]), 0, 0, size))

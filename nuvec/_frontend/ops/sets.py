"""Distinct elements, in sorted order. How many there are depends on the values, so a trace needs a `size`."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from nuvec._core.base.cached import cached_property
from nuvec._core.base.dtypes import bool_, is_complex
from nuvec._core.base.errors import Failure, InvalidValueError, TraceError, user_line
from nuvec._core.primitives.cumulative import with_first
from nuvec._core.primitives.elementwise import check
from nuvec._core.primitives.indexing import gather
from nuvec._core.primitives.sorting import put_back
from nuvec._core.primitives.views import broadcast
from nuvec._frontend.arrays.arguments import as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, on_one_device, promoted
from nuvec._frontend.ops import creation, joining, ranges, shapes, sorting
from nuvec._frontend.ops.cumulative import cumsum
from nuvec._frontend.ops.elementwise import minimum, where
from nuvec._frontend.ops.promotion import unrounded
from nuvec._frontend.ops.searching import flatnonzero
from nuvec._frontend.ops.sorting import searchsorted

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip

_MAX_COMPARED = 8  # with more candidates, `isin` sorts them


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


class _Groups:
    """The runs of equal items in sorted order. Items are elements, or the slices along an axis.

    With `keeps`, which tests the sorted items, the other runs are left out. There is then no inverse and no count.
    """

    def __init__(
        self,
        name: str,
        x: ArrayLike,
        size: int | None,
        fill: Any,
        axis: int | None = None,
        equal_nan: bool = False,
        keeps: Callable[[Array], Array] | None = None,
    ) -> None:
        source = wrap(as_node(x))
        node, self._axis = shapes.along_or_flat(source, axis)
        self._items, self._fill = shapes.moveaxis(wrap(node), self._axis, 0), fill
        self._length = length = self._items.shape[0]
        self._shape = source.shape if axis is None else (length,)
        self._sorted = sorting.sort(self._items) if node.ndim == 1 else self._items[self._order]
        later, earlier = self._sorted[1:], self._sorted[:-1]
        differs = (later != earlier) & ((later == later) | (earlier == earlier)) if equal_nan else later != earlier
        differs = differs.any(tuple(range(1, node.ndim)))
        self._is_first = wrap(with_first(differs._read(), 0, True))[:length]
        if keeps is not None:
            self._is_first = self._is_first & keeps(self._sorted)
        self._is_padded = size is not None
        if size is not None:
            self._size = as_shape(size)[0]
            if self._size and not length and fill is None:
                raise InvalidValueError("", f"an empty array needs a fill_value to give a size of {size}")
            self._starts = searchsorted(self._numbers, ranges.arange(self._size + 1, device=node.device))
            if keeps is not None and self._size and fill is None:
                found = broadcast(self._is_first.any()._read(), self._starts.shape)
                failure = Failure(InvalidValueError, name, "an empty result needs a fill_value", user_line())
                self._starts = wrap(check(self._starts._read(), found, found, failure))
        elif self._is_first._is_traced():
            hint = "the number of distinct elements depends on a traced array's values; give size="
            raise TraceError(name, hint, user_line())
        else:
            self._starts = flatnonzero(joining.concat([self._is_first, creation.ones(1, bool_, device=node.device)]))
            self._size = self._starts.size - 1

    @cached_property
    def _numbers(self) -> Array:
        """The group of each item in sorted order."""
        return cumsum(self._is_first) - 1

    @cached_property
    def _order(self) -> Array:
        columns = self._items.reshape(self._length, prod(self._items.shape[1:])).T
        return sorting.lexsort(columns[::-1]) if columns.size else ranges.arange(self._length, device=columns.device)

    def firsts(self, items: Array, fill: Any = None) -> Array:
        """Places beyond the last group hold `fill`, or else repeat the first group."""
        starts = self._starts[:-1]
        if not self._is_padded:
            return wrap(gather(items._read(), [starts._read()], [0]))
        if not self._length:
            return creation.full((self._size, *items.shape[1:]), fill or 0, items.dtype, device=items.device)
        exists = starts < self._length
        firsts = items[where(exists, starts, starts[:1] % self._length)]
        if fill is None:
            return firsts
        return where(
            exists.reshape(-1, *[1] * (items.ndim - 1)), firsts, wrap(as_node(fill, items.dtype, items.device))
        )

    def values(self) -> Array:
        return shapes.moveaxis(self.firsts(self._sorted, self._fill), 0, self._axis)

    def indices(self) -> Array:
        return self.firsts(self._order)

    def inverse(self) -> Array:
        numbers = minimum(self._numbers, max(self._size - 1, 0))
        return shapes.reshape(wrap(put_back(numbers._read(), self._order._read())), self._shape)

    def counts(self) -> Array:
        return self._starts[1:] - self._starts[:-1]


@op
def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The distinct elements; no NaN equals another. `size` cuts them short, or pads them with `fill_value`.

    >>> nv.unique_values([3.0, 1.0, 3.0])
    array([1., 3.], dtype=float32)
    """
    return _Groups("unique_values", x, size, fill_value).values()


@op_giving(2, UniqueCounts._make)
def unique_counts(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> UniqueCounts:
    """`unique_values`, and how often each occurs.

    >>> nv.unique_counts([3.0, 1.0, 3.0]).counts
    array([1, 2], dtype=int64)
    """
    groups = _Groups("unique_counts", x, size, fill_value)
    return UniqueCounts(groups.values(), groups.counts())


@op_giving(2, UniqueInverse._make)
def unique_inverse(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> UniqueInverse:
    """`unique_values`, and the indices into them that rebuild `x`.

    >>> nv.unique_inverse([3.0, 1.0, 3.0]).inverse_indices
    array([1, 0, 1], dtype=int64)
    """
    groups = _Groups("unique_inverse", x, size, fill_value)
    return UniqueInverse(groups.values(), groups.inverse())


@op_giving(4, UniqueAll._make)
def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> UniqueAll:
    """`unique_values`, where each first occurs in the flattened array, the indices that rebuild `x`, and the counts.

    >>> nv.unique_all([3.0, 1.0, 3.0]).indices
    array([1, 0], dtype=int64)
    """
    groups = _Groups("unique_all", x, size, fill_value)
    return UniqueAll(groups.values(), groups.indices(), groups.inverse(), groups.counts())


@op
def unique(
    x: ArrayLike,
    /,
    return_index: bool | int = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The distinct elements, or slices along an axis, followed by the other results of `unique_all` that are asked for.

    All NaNs count as one unless `equal_nan` is false. An integer in place of `return_index` is the `size`, as in MLX.

    >>> nv.unique([3.0, 1.0, 3.0], return_counts=True)
    (array([1., 3.], dtype=float32), array([1, 2], dtype=int64))
    """
    if return_index.__class__ is int and size is None:
        size, return_index = return_index, False
    groups = _Groups("unique", x, size, fill_value, axis, equal_nan)
    wanted = {groups.indices: return_index, groups.inverse: return_inverse, groups.counts: return_counts}
    others = [result() for result, is_wanted in wanted.items() if is_wanted]
    return (groups.values(), *others) if others else groups.values()


@op
def isin(x1: ArrayLike, x2: ArrayLike, /, assume_unique: bool = False, invert: bool = False) -> Array:
    """Whether each element of `x1` equals some element of `x2`, or with `invert` none.

    >>> nv.isin([1, 2, 3], [3, 1])
    array([ True, False,  True], dtype=bool)
    """
    elements, candidates = map(wrap, unrounded(x1, x2))
    candidates = candidates.reshape(candidates.size)
    if candidates.size <= _MAX_COMPARED or is_complex(elements.dtype):
        found = (candidates.reshape(candidates.size, *[1] * elements.ndim) == elements).any(0)
    else:
        candidates = sorting.sort(candidates)
        found = candidates[searchsorted(candidates[:-1], elements)] == elements
    return ~found if invert else found


def _vectors(ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [wrap(node).ravel() for node in promoted([ar1, ar2])]


@op
def union1d(ar1: ArrayLike, ar2: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The distinct elements that are in either array. See `unique_values` for `size`.

    >>> nv.union1d([3, 1], [2, 3])
    array([1, 2, 3], dtype=int64)
    """
    return _Groups("union1d", joining.concat(_vectors(ar1, ar2)), size, fill_value, equal_nan=True).values()


@op
def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    /,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The distinct elements that are in both arrays; with `return_indices`, also where each first occurs in them.

    >>> nv.intersect1d([3, 1], [2, 3])
    array([3], dtype=int64)
    """
    a, b = _vectors(ar1, ar2)
    common = _Groups("intersect1d", a, size, fill_value, keeps=lambda x: isin(x, b))
    if not return_indices:
        return common.values()
    return common.values(), common.indices(), _Groups("intersect1d", b, size, 0, keeps=lambda x: isin(x, a)).indices()


@op
def setdiff1d(
    ar1: ArrayLike, ar2: ArrayLike, /, assume_unique: bool = False, *, size: int | None = None, fill_value: Any = None
) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`. With `assume_unique` they keep their order.

    >>> nv.setdiff1d([3, 1], [2, 3])
    array([1], dtype=int64)
    """
    a = wrap(on_one_device((ar1, ar2))[0]).ravel()
    if not assume_unique:
        return _Groups("setdiff1d", a, size, fill_value, equal_nan=True, keeps=lambda x: ~isin(x, ar2)).values()
    places = ranges.arange(a.size, device=a.device)
    return _Groups("setdiff1d", places, size, fill_value, keeps=lambda _: ~isin(a, ar2)).firsts(a, fill_value)


@op
def setxor1d(
    ar1: ArrayLike, ar2: ArrayLike, /, assume_unique: bool = False, *, size: int | None = None, fill_value: Any = None
) -> Array:
    """The distinct elements that are in just one of the arrays.

    >>> nv.setxor1d([3, 1], [2, 3])
    array([1, 2], dtype=int64)
    """
    a, b = _vectors(ar1, ar2)

    def keeps(x: Array) -> Array:
        nans = (a != a).any().astype(int) + (b != b).any()  # each array has its own
        return ~(isin(x, a) & isin(x, b)) & (cumsum(x != x) <= nans)

    return _Groups("setxor1d", joining.concat([a, b]), size, fill_value, keeps=keeps).values()

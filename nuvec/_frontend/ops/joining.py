"""Joining arrays and cutting them apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from nuvec._core.base.checks import as_list
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.limits import require_arrays
from nuvec._core.graph.node import Node
from nuvec._core.primitives import views
from nuvec._core.primitives.elementwise import cast
from nuvec._frontend.arrays.arguments import as_axis, as_dtype, as_int, as_ints, length_of
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, leaf_types, on_one_device, promoted, stacked
from nuvec._frontend.ops.selection import span_of
from nuvec._frontend.ops.shapes import atleast_1d, atleast_2d, atleast_3d

__all__ = [
    "append", "array_split", "block", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit", "hstack",
    "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _parts(arrays: Sequence[ArrayLike], dtype: Any = None) -> list[Node]:
    items = as_list(arrays, "the arrays")
    if not items:
        raise InvalidValueError("", "needs at least one array")
    return promoted(items) if dtype is None else [cast(node, as_dtype(dtype)) for node in on_one_device(items)]


@op
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0, *, dtype: Any = None) -> Array:
    """Join arrays along an existing axis. With `axis=None` they are flattened first.

    >>> nv.concat([[1, 2], [3]])
    array([1, 2, 3], dtype=int64)
    """
    nodes = _parts(arrays, dtype)
    if axis is None:
        nodes, axis = [views.reshape(node, [node.type.size]) for node in nodes], 0
    first, along = nodes[0].shape, as_axis(axis, nodes[0].ndim)
    for position, node in enumerate(nodes):
        if (
            node.ndim != len(first)
            or node.shape[:along] + node.shape[along + 1 :] != first[:along] + first[along + 1 :]
        ):
            found = f"item 0 has {first} and item {position} has {node.shape}"
            raise InvalidValueError("", f"shapes may differ only along axis {along}, but {found}")
    return wrap(views.concat(nodes, along))


@op
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0, *, dtype: Any = None) -> Array:
    """Join arrays of one shape along a new axis.

    >>> nv.stack([[1, 2], [3, 4]], axis=1)
    array([[1, 3],
           [2, 4]], dtype=int64)
    """
    nodes = _parts(arrays, dtype)
    return wrap(stacked(nodes, as_axis(axis, nodes[0].ndim + 1)))


@op
def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along an axis.

    >>> nv.unstack([[1, 2], [3, 4]])
    (array([1, 2], dtype=int64), array([3, 4], dtype=int64))
    """
    node = as_node(x)
    along = as_axis(axis, node.ndim)
    require_arrays(node.shape[along])
    shape = node.shape[:along] + node.shape[along + 1 :]
    return tuple(wrap(views.reshape(views.slice_axis(node, along, i, i + 1), shape)) for i in range(node.shape[along]))


@op
def hstack(arrays: Sequence[ArrayLike], /, *, dtype: Any = None) -> Array:
    """Join along axis 1, or along the only axis of vectors.

    >>> nv.hstack([[1, 2], [3]])
    array([1, 2, 3], dtype=int64)
    """
    parts = [atleast_1d(wrap(node)) for node in _parts(arrays, dtype)]
    return concat(parts, min(parts[0].ndim - 1, 1))


@op
def vstack(arrays: Sequence[ArrayLike], /, *, dtype: Any = None) -> Array:
    """Join along axis 0, with vectors as rows.

    >>> nv.vstack([nv.ones(3), nv.ones((2, 3))]).shape
    (3, 3)
    """
    return concat([atleast_2d(wrap(node)) for node in _parts(arrays, dtype)], 0)


@op
def dstack(arrays: Sequence[ArrayLike], /, *, dtype: Any = None) -> Array:
    """Join along axis 2, after `atleast_3d`.

    >>> nv.dstack([nv.ones(3), nv.ones(3)]).shape
    (1, 3, 2)
    """
    return concat([atleast_3d(wrap(node)) for node in _parts(arrays, dtype)], 2)


@op
def column_stack(arrays: Sequence[ArrayLike], /, *, dtype: Any = None) -> Array:
    """Join along axis 1, with vectors as columns.

    >>> nv.column_stack([nv.ones(3), nv.ones(3)]).shape
    (3, 2)
    """
    return concat([x if x.ndim > 1 else atleast_2d(x).T for x in map(wrap, _parts(arrays, dtype))], 1)


@op
def block(arrays: Any, /) -> Array:
    """Assemble nested lists of arrays. The innermost lists are joined along the last axis, and so on outwards.

    >>> nv.block([[nv.eye(2), nv.ones((2, 1))], [nv.zeros((1, 3))]]).shape
    (3, 3)
    """
    if isinstance(arrays, list):
        leaf_types(arrays)  # refuses lists that nest too deep
    return _assembled(arrays)[0]


def _assembled(nested: Any) -> tuple[Array, int]:
    """The joined array, and the depth of the lists."""
    if not isinstance(nested, list):
        return wrap(as_node(nested)), 0
    inner = [_assembled(item) if isinstance(item, list) else (item, 0) for item in nested]
    nodes, depths = _parts([item for item, _ in inner]), {depth + 1 for _, depth in inner}
    if len(depths) > 1:
        raise InvalidValueError("", "all arrays must lie at the same depth of the nested lists")
    rank, depth = max(*depths, *(node.ndim for node in nodes)), depths.pop()
    return concat([wrap(views.reshape(x, (1,) * (rank - x.ndim) + x.shape)) for x in nodes], -depth), depth


@op
def append(x: ArrayLike, /, values: ArrayLike, axis: int | None = None) -> Array:
    """`concat` of two arrays, which by default are flattened.

    >>> nv.append([1, 2], 3)
    array([1, 2, 3], dtype=int64)
    """
    return concat((x, values), axis)


def _count_pieces(x: ArrayLike, indices_or_sections: Any, *rest: Any, **options: Any) -> int:
    cuts = indices_or_sections
    count = length_of(cuts) + 1 if isinstance(cuts, Sequence) else max(cuts, 1) if isinstance(cuts, int) else 1
    require_arrays(count)
    return count


_splitting = op_giving(_count_pieces, list)


def _pieces(node: Node, indices_or_sections: Any, axis: int, *, equal: bool = True) -> list[Array]:
    along = as_axis(axis, node.ndim)
    length = node.shape[along]
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", 0) > 0:
        require_arrays(length_of(indices_or_sections) + 1)
        cuts = [0, *as_ints(indices_or_sections, "each index"), length]
    else:
        sections = as_int(indices_or_sections, "the number of sections")
        if sections < 1 or (equal and length % sections):
            raise InvalidValueError("", f"axis {along} of shape {node.shape} has no {sections} equal sections")
        require_arrays(sections)
        cuts = [length // sections * section + min(section, length % sections) for section in range(sections + 1)]
    spans = (span_of(slice(start, stop), length) for start, stop in pairwise(cuts))
    return [wrap(views.slice_axis(node, along, span.start, span.start + span.length)) for span in spans]


@_splitting
def split(x: ArrayLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut along an axis, into equal sections or at the given indices.

    >>> nv.split([1, 2, 3], [1])
    [array([1], dtype=int64), array([2, 3], dtype=int64)]
    """
    return _pieces(as_node(x), indices_or_sections, axis)


@_splitting
def array_split(x: ArrayLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """As `split`, but the first sections may be one longer than the rest.

    >>> nv.array_split([1, 2, 3], 2)
    [array([1, 2], dtype=int64), array([3], dtype=int64)]
    """
    return _pieces(as_node(x), indices_or_sections, axis, equal=False)


@_splitting
def hsplit(x: ArrayLike, /, indices_or_sections: int | Sequence[int]) -> list[Array]:
    """`split` along axis 1, or along the only axis of a vector.

    >>> nv.hsplit(nv.ones((2, 6)), 3)[0].shape
    (2, 2)
    """
    node = as_node(x)
    return _pieces(node, indices_or_sections, int(node.ndim > 1))


@_splitting
def vsplit(x: ArrayLike, /, indices_or_sections: int | Sequence[int]) -> list[Array]:
    """`split` along axis 0.

    >>> nv.vsplit(nv.ones((2, 6)), 2)[0].shape
    (1, 6)
    """
    return _pieces(as_node(x), indices_or_sections, 0)


@_splitting
def dsplit(x: ArrayLike, /, indices_or_sections: int | Sequence[int]) -> list[Array]:
    """`split` along axis 2.

    >>> nv.dsplit(nv.ones((1, 2, 6)), 2)[0].shape
    (1, 2, 3)
    """
    return _pieces(as_node(x), indices_or_sections, 2)


# Other libraries' spellings.
concatenate = concat

"""Reshaping, reordering, joining and splitting. None of these changes a value."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from nuvec.arrays.arguments import Axes, ShapeLike, as_axes, as_axis, as_int, as_ints, as_shape
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import named_op, op
from nuvec.arrays.operands import aligned, as_node, broadcast_into, promoted, stacked
from nuvec.base.errors import InvalidTypeError, InvalidValueError
from nuvec.graph.node import Node
from nuvec.primitives import views

__all__ = [
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "concatenate",
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "transpose",
    "unstack",
]


@op
def reshape(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    node, wanted = as_node(x), as_ints(shape, "each size")
    known = prod(extent for extent in wanted if extent != -1)
    extents = tuple(node.type.size // known if extent == -1 and known else extent for extent in wanted)
    if wanted.count(-1) > 1 or any(extent < 0 for extent in extents) or prod(extents) != node.type.size:
        raise InvalidValueError("", f"the {node.type.size} elements of shape {node.shape} do not fit shape {wanted}")
    return wrap(views.reshape(node, extents))


@op
def flatten(x: ArrayLike, /, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge the axes from `start_axis` to `end_axis`."""
    node = as_node(x)
    start, end = (as_axis(axis, max(node.ndim, 1)) for axis in (start_axis, end_axis))
    if start > end:
        raise InvalidValueError("", f"start_axis {start_axis} comes after end_axis {end_axis}")
    return wrap(views.reshape(node, (*node.shape[:start], prod(node.shape[start : end + 1]), *node.shape[end + 1 :])))


@op
def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """Insert axes of size 1."""
    node = as_node(x)
    rank = node.ndim + len(as_ints(axis, "an axis"))
    added, extents = as_axes(axis, rank), iter(node.shape)
    return wrap(views.reshape(node, [1 if position in added else next(extents) for position in range(rank)]))


@op
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Drop axes of size 1: the given ones, else all."""
    node = as_node(x)
    dropped = [position for position in as_axes(axis, node.ndim) if axis is not None or node.shape[position] == 1]
    if any(node.shape[position] != 1 for position in dropped):
        raise InvalidValueError("", f"axis {axis} of shape {node.shape} does not have size 1")
    return wrap(views.reshape(node, [extent for position, extent in enumerate(node.shape) if position not in dropped]))


@op
def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """Reorder the axes; by default, reverse them."""
    node = as_node(x)
    order = as_axes(axes, node.ndim)
    if len(order) != node.ndim:
        raise InvalidValueError("", f"axes {axes} must name each axis of shape {node.shape} once")
    return wrap(views.transpose(node, order[::-1] if axes is None else order))


@op
def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes."""
    return swapaxes(x, -1, -2)


@op
def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    """Swap two axes."""
    node = as_node(x)
    first, second = as_axis(axis1, node.ndim), as_axis(axis2, node.ndim)
    return wrap(views.transpose(node, [{first: second, second: first}.get(axis, axis) for axis in range(node.ndim)]))


@op
def moveaxis(x: ArrayLike, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """Move axes to new places, keeping the others in order."""
    node = as_node(x)
    sources, destinations = as_axes(source, node.ndim), as_axes(destination, node.ndim)
    if len(sources) != len(destinations):
        raise InvalidValueError("", f"source {source} and destination {destination} differ in length")
    order = [axis for axis in range(node.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return wrap(views.transpose(node, order))


@op
def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """Repeat `x` along new leading axes and along axes of size 1."""
    return wrap(broadcast_into(as_node(x), as_shape(shape)))


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """The arrays in their common shape, each in its own dtype."""
    return _several(_broadcast_arrays(arrays), len(arrays))


@named_op("broadcast_arrays")
def _broadcast_arrays(arrays: Sequence[ArrayLike]) -> list[Array]:
    device = next((x.device for x in arrays if isinstance(x, Array)), None)
    return list(map(wrap, aligned([as_node(x, None, device) for x in arrays])))


def _several(results: list[Array] | Array, count: int) -> list[Array]:
    """An op that failed gives one array, but its caller will unpack `count`."""
    return [wrap(results._peek()) for _ in range(count)] if isinstance(results, Array) else results


@op
def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Reverse the order of elements along the given axes, else along all."""
    node = as_node(x)
    flipped = as_axes(axis, node.ndim)
    starts = tuple(max(extent - 1, 0) if position in flipped else 0 for position, extent in enumerate(node.shape))
    return wrap(views.window(node, starts, tuple(-1 if start else 1 for start in starts), node.shape))


def _parts(arrays: Sequence[ArrayLike]) -> list[Node]:
    try:
        items = list(arrays)
    except TypeError:
        raise InvalidTypeError("", f"needs a sequence of arrays, not a {type(arrays).__name__}") from None
    if not items:
        raise InvalidValueError("", "needs at least one array")
    return promoted(items)


@op
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """Join arrays along an existing axis. With `axis=None` they are flattened first."""
    nodes = _parts(arrays)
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
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    nodes = _parts(arrays)
    return wrap(stacked(nodes, as_axis(axis, nodes[0].ndim + 1)))


@op
def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along an axis."""
    node = as_node(x)
    along = as_axis(axis, node.ndim)
    shape = node.shape[:along] + node.shape[along + 1 :]
    return tuple(wrap(views.reshape(views.slice_axis(node, along, i, i + 1), shape)) for i in range(node.shape[along]))


def split(x: ArrayLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut along an axis, into equal sections or at the given indices."""
    cuts = indices_or_sections
    count = len(cuts) + 1 if isinstance(cuts, Sequence) else cuts if isinstance(cuts, int) else 1
    return _several(_split(x, cuts, axis), max(count, 1))


@named_op("split")
def _split(x: ArrayLike, indices_or_sections: int | Sequence[int], axis: int) -> list[Array]:
    node = as_node(x)
    along = as_axis(axis, node.ndim)
    length = node.shape[along]
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", 0) > 0:
        cuts = [0, *as_ints(indices_or_sections, "each index"), length]
    else:
        sections = as_int(indices_or_sections, "the number of sections")
        if sections < 1 or length % sections:
            raise InvalidValueError("", f"axis {along} of shape {node.shape} has no {sections} equal sections")
        cuts = [length // sections * section for section in range(sections + 1)]
    spans = (range(length)[start:stop] for start, stop in pairwise(cuts))
    return [wrap(views.slice_axis(node, along, span.start, span.start + len(span))) for span in spans]


# Other libraries' spellings.
permute_dims = transpose
concatenate = concat

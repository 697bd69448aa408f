"""Local rewrites into forms that fuse or run better. None changes a bit."""

from __future__ import annotations

from collections.abc import Callable

from nuvec._compiler.fusion import SHORT_AXIS
from nuvec._compiler.pieces import fills_much_of
from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import int64, is_float, is_native
from nuvec._core.graph.node import Node, connect
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import SCATTER, positions_along, scatter
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE, reduce
from nuvec._core.primitives.sources import CONSTANT, full, zeros
from nuvec._core.primitives.views import (
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    UPDATE,
    broadcast,
    concat,
    expand,
    move_axis,
    reshape,
    slice_axis,
    transpose,
    update,
)
from nuvec._core.scalar.orders import MATMUL_BLOCK, REDUCE_BLOCK

_MIN_BLOCKS, _FEW_RESULTS, _SHARED_WORK = 4, (64 * 64, 128 * 128), 1 << 16
_FEW_VECTORS = 16
_MIN_ADDED = 1 << 16  # elements; fewer do not repay the kernels for all the edges


def rewrite(equation: Equation, inputs: Nodes) -> Node | None:
    rule = _before_broadcast if equation.prim.scalar is not None else _RULES.get(equation.prim)
    return rule(equation, inputs) if rule and is_native(equation.types[0].dtype) else None


def _before_broadcast(equation: Equation, inputs: Nodes) -> Node | None:
    """An op on nothing but broadcast values is done once, on the small ones."""
    if any(x.prim not in (BROADCAST, CONSTANT) for x in inputs) or equation.types[0].size == 0:
        return None
    shapes = {x.inputs[0].shape for x in inputs if x.prim is BROADCAST}
    if len(shapes) != 1:
        return None
    (shape,) = shapes
    small = [x.inputs[0] if x.inputs else connect(CONSTANT, (), x.params, x.type.with_shape(shape)) for x in inputs]
    result = equation._replace(types=(equation.types[0].with_shape(shape),)).bind(small)
    return broadcast(result, equation.types[0].shape)


def _reduction(equation: Equation, inputs: Nodes) -> Node | None:
    (x,), (kind, axis) = inputs, equation.params
    if kind in ("max", "min") and axis == 0 and x.prim is RESHAPE and x.inputs[0].prim is TRANSPOSE:
        moved = x.inputs[0]
        count = moved.ndim - x.ndim + 1
        if count > 1 and moved.shape[count:] == x.shape[1:] and x.type.size:
            return _extreme_by_axes(kind, moved, count)
    return _reduce_by_blocks(kind, x, axis) if x.shape[axis] > REDUCE_BLOCK else None


def _extreme_by_axes(kind: str, moved: Node, count: int) -> Node:
    """Over the first axes of a transpose, without copying it. The order of a max or min does not matter."""
    (x,), (order,) = moved.inputs, moved.params
    for axis in sorted(order[:count]):
        x = expand(_reduce_by_blocks(kind, x, axis), axis)
    return reshape(transpose(x, order), moved.shape[count:])


def _reduce_by_blocks(kind: str, x: Node, axis: int) -> Node:
    while x.shape[axis] > REDUCE_BLOCK:
        length = x.shape[axis]
        blocks, whole = length // REDUCE_BLOCK, length - length % REDUCE_BLOCK
        blocked = reshape(slice_axis(x, axis, 0, whole), (*x.shape[:axis], blocks, REDUCE_BLOCK, *x.shape[axis + 1 :]))
        parts = [reduce(kind, blocked, [axis + 1])]
        if whole < length:
            parts.append(expand(reduce(kind, slice_axis(x, axis, whole, length), [axis]), axis))
        x = concat(parts, axis)
    return reduce(kind, x, [axis])


def _product(equation: Equation, inputs: Nodes) -> Node | None:
    (a, b), (result,) = inputs, equation.types
    depth = a.shape[-1]
    if depth == 1:
        return ew.fma(broadcast(a, result.shape), broadcast(b, result.shape), zeros(result))
    is_deep = depth >= _MIN_BLOCKS * MATMUL_BLOCK and depth * result.size >= _SHARED_WORK
    is_deep = is_deep and result.size <= min(max(_FEW_RESULTS[0], 4 * depth), _FEW_RESULTS[1])
    (m, n), few = result.shape[-2:], _FEW_VECTORS
    # Many long rows are best read from end to end, and are enough to share between threads.
    has_long_rows = (n <= few and m >= MATMUL_BLOCK and not _is_transposed(a)) or (
        m <= few and n >= MATMUL_BLOCK and _is_transposed(b)
    )
    is_deep = is_deep and not has_long_rows
    return _product_by_blocks(equation, a, b) if is_deep and preferences(result.device).splits_deep_products else None


def _is_transposed(factor: Node) -> bool:
    while factor.prim.scalar is not None and len(factor.inputs) == 1:
        (factor,) = factor.inputs
    return factor.prim is TRANSPOSE


def _product_by_blocks(equation: Equation, a: Node, b: Node) -> Node:
    """Too few results to share between threads, so the blocks of k become a batch. They are still added in order."""
    (result,), last, depth = equation.types, a.ndim - 1, a.shape[-1]
    blocks, whole = depth // MATMUL_BLOCK, depth - depth % MATMUL_BLOCK

    def blocked(x: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], blocks, MATMUL_BLOCK, *x.shape[axis + 1 :])
        return move_axis(reshape(slice_axis(x, axis, 0, whole), shape), axis, 0)

    parts = equation._replace(types=(result.with_shape((blocks, *result.shape)),)).bind(
        [blocked(a, last), blocked(b, last - 1)]
    )
    first, places = slice_axis(parts, 0, 0, 1), zeros(result.with_shape((blocks - 1,)).with_dtype(int64))
    total = reshape(scatter("sum", first, slice_axis(parts, 0, 1, blocks), [places], (0,)), result.shape)
    if whole == depth:
        return total
    return ew.add(total, equation.bind([slice_axis(a, last, whole, depth), slice_axis(b, last - 1, whole, depth)]))


def _add_to_window(equation: Equation, inputs: Nodes) -> Node | None:
    """Several of these, as in a stencil's gradient, then take one pass. Adding -0.0 changes no bit."""
    (x, new), (starts, steps) = inputs, equation.params
    if new.prim.name != "add" or not is_float(x.dtype) or x.type.size < _MIN_ADDED:
        return None
    old, term = new.inputs
    if old.prim is not SLICE or old.inputs[0] is not x or old.params != equation.params:
        return None
    return (
        ew.add(x, update(full(x.type, -0.0), term, starts, steps)) if fills_much_of(x.shape, new.shape, steps) else None
    )


def _add_to_columns(equation: Equation, inputs: Nodes) -> Node | None:
    """As in the gradient of `points[:, places]`. Selections take one pass in vectors; a scatter, one for each place."""
    (x, values, places, *_), last = inputs, inputs[0].ndim - 1
    if equation.params != ("sum", (last,)) or not is_float(x.dtype) or x.type.size < _MIN_ADDED:
        return None
    if x.shape[last] > SHORT_AXIS or places.ndim != 1 or not 1 < places.type.size <= 2 * SHORT_AXIS:
        return None
    for turn in range(places.type.size):
        place, term = (slice_axis(y, 0, turn, turn + 1) for y in (places, values))
        is_hit = ew.equal(positions_along(0, x.shape[last:], x.device), broadcast(place, x.shape[last:]))
        x = ew.add(x, ew.select(broadcast(is_hit, x.shape), broadcast(move_axis(term, 0, last), x.shape), -0.0))
    return x


_RULES: dict[Primitive, Callable[[Equation, Nodes], Node | None]] = {
    REDUCE: _reduction,
    MATMUL: _product,
    SCATTER: _add_to_columns,
    UPDATE: _add_to_window,
}

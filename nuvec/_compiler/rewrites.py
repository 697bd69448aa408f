"""Local rewrites into forms that fuse or run better. None changes a bit."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nuvec._compiler.fusion import SHORT_AXIS
from nuvec._compiler.pieces import fills_much_of
from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import float32, float64, int64, is_float, is_native
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node, connect
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import SCATTER, positions_along, scatter
from nuvec._core.primitives.matmul import MATMUL, matmul
from nuvec._core.primitives.reductions import REDUCE, reduce
from nuvec._core.primitives.sources import CONSTANT, full, zeros
from nuvec._core.primitives.views import (
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    UPDATE,
    blocks,
    broadcast,
    concat,
    expand,
    joined_blocks,
    move_axis,
    reshape,
    slice_axis,
    transpose,
    update,
    window,
)
from nuvec._core.scalar.orders import MATMUL_BLOCK, REDUCE_BLOCK

_MIN_BLOCKS, _FEW_RESULTS, _SHARED_WORK = 4, (64 * 64, 128 * 128), 1 << 16
_FEW_VECTORS, _MAX_SLABS = 16, 8
_PANEL_COLUMNS, _FEW_ROWS, _PACKED_BYTES = 64, range(2, 49), range(1 << 19, 1 << 23)
_MIN_ADDED = 1 << 16  # elements; fewer do not repay the kernels for all the edges


def rewrite(equation: Equation, inputs: Nodes) -> Node | None:
    rule = _RULES.get(equation.prim, _before_broadcast if equation.prim.scalar is not None else None)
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


def _select(equation: Equation, inputs: Nodes) -> Node | None:
    """With a strict test, clipping is one instruction. At a bound other than zero, both sides have the same bits."""
    test, bound, x = inputs
    is_clip = test.prim.name == "less_equal" and {*test.inputs} == {bound, x} and bound.prim is CONSTANT
    if is_clip and bound.params[0] % (1 << (8 * x.dtype.itemsize - 1)):
        return ew.select(ew.less(*test.inputs), bound, x)
    return _before_broadcast(equation, inputs)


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
        count, whole = length // REDUCE_BLOCK, length - length % REDUCE_BLOCK
        blocked = reshape(slice_axis(x, axis, 0, whole), (*x.shape[:axis], count, REDUCE_BLOCK, *x.shape[axis + 1 :]))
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
    count, whole = depth // MATMUL_BLOCK, depth - depth % MATMUL_BLOCK

    def blocked(x: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], count, MATMUL_BLOCK, *x.shape[axis + 1 :])
        return move_axis(reshape(slice_axis(x, axis, 0, whole), shape), axis, 0)

    parts = equation._replace(types=(result.with_shape((count, *result.shape)),)).bind(
        [blocked(a, last), blocked(b, last - 1)]
    )
    first, places = slice_axis(parts, 0, 0, 1), zeros(result.with_shape((count - 1,)).with_dtype(int64))
    total = reshape(scatter("sum", first, slice_axis(parts, 0, 1, count), [places], (0,)), result.shape)
    if whole == depth:
        return total
    return ew.add(total, equation.bind([slice_axis(a, last, whole, depth), slice_axis(b, last - 1, whole, depth)]))


def gains_from_panels(a: Node, b: Node) -> bool:
    """Whether a few rows meet a matrix that fits the cache, but whose own rows lie on a page each."""
    if b.ndim != 2 or b.dtype not in (float32, float64) or not preferences(b.device).tiles_chains:
        return False
    return a.shape[0] in _FEW_ROWS and b.shape[1] >= 8 * _PANEL_COLUMNS and b.type.nbytes in _PACKED_BYTES


def product_by_panels(equation: Equation, a: Node, b: Node) -> Node:
    """A loop stores the panels of a fixed `b` once, so that no step packs them."""
    panels = blocks(b, 1, _PANEL_COLUMNS)
    parts = matmul(broadcast(a, (panels.shape[0], *a.shape)), panels, *equation.params)
    return joined_blocks(parts, 1, b.shape[1])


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


def _slabs_written(x: Node, axis: int) -> Iterator[tuple[range, Node]]:
    """The last few updates that made `x`, latest first, for as long as each replaces a run along that axis."""
    for _ in range(_MAX_SLABS):
        if x.prim is not UPDATE or _slab_axis(x.shape, x.inputs[1].shape, x.params[1]) != axis:
            return
        start = x.params[0][axis]
        yield range(start, start + x.inputs[1].shape[axis]), x
        x = x.inputs[0]


def _slab_axis(whole: Shape, part: Shape, steps: Shape) -> int | None:
    cut = [axis for axis, extent in enumerate(part) if extent != whole[axis]]
    return cut[0] if len(cut) == 1 and set(steps) == {1} else None


def _slice_of_constant(equation: Equation, inputs: Nodes) -> Node | None:
    """A slab that no update has written yet, as in the gradient of a `split`."""
    (x,), (starts, steps), shape = inputs, equation.params, equation.types[0].shape
    if (axis := _slab_axis(x.shape, shape, steps)) is None:
        return None
    for run, written in _slabs_written(x, axis):
        if run.start - shape[axis] < starts[axis] < run.stop:
            break
        x = written.inputs[0]
    return window(x, starts, steps, shape) if x.prim is CONSTANT else None


def _update(equation: Equation, inputs: Nodes) -> Node | None:
    """Slabs that fill the array are a concatenation, whose parts one kernel can write."""
    x, part = inputs
    if (axis := _slab_axis(x.shape, part.shape, equation.params[1])) is not None:
        slabs = sorted(_slabs_written(equation.bind(inputs), axis), key=lambda slab: slab[0].start)
        if [0, *(run.stop for run, _ in slabs)] == [*(run.start for run, _ in slabs), x.shape[axis]]:
            return concat([written.inputs[1] for _, written in slabs], axis)
    return _add_to_window(equation, inputs)


def _one_transpose(equation: Equation, inputs: Nodes) -> Node | None:
    (x,), (axes,) = inputs, equation.params
    return transpose(x.inputs[0], [x.params[0][axis] for axis in axes]) if x.prim is TRANSPOSE else None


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
    ew.SELECT: _select,
    REDUCE: _reduction,
    MATMUL: _product,
    UPDATE: _update,
    SLICE: _slice_of_constant,
    TRANSPOSE: _one_transpose,
    SCATTER: _add_to_columns,
}

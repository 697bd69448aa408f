"""Local rewrites into forms that fuse or run better. None changes a bit."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nuvec._compiler.fusion import SHORT_AXIS
from nuvec._compiler.matmul_rewrites import rewrite_matmul
from nuvec._compiler.pieces import fills_much_of
from nuvec._core.base.dtypes import is_float, is_native
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import estimate, is_at_most, is_symbolic
from nuvec._core.graph.node import Node, connect
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import SCATTER, positions_along
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE, reduce
from nuvec._core.primitives.sources import CONSTANT, full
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
    window,
)
from nuvec._core.scalar.orders import REDUCE_BLOCK

_MAX_SLABS = 8
_MIN_FLATTENED = 1 << 10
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
    if is_clip and not is_symbolic(bound.params) and bound.params[0] % (1 << (8 * x.dtype.itemsize - 1)):
        return ew.select(ew.less(*test.inputs), bound, x)
    return _before_broadcast(equation, inputs)


def _reduction(equation: Equation, inputs: Nodes) -> Node | None:
    (x,), (kind, axis) = inputs, equation.params
    if x.shape[axis] == 1:  # a size that was symbolic
        return reshape(x, equation.types[0].shape)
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


def _add_to_window(equation: Equation, inputs: Nodes) -> Node | None:
    """Several of these, as in a stencil's gradient, then take one pass. Adding -0.0 changes no bit."""
    (x, new), (starts, steps) = inputs, equation.params
    if new.prim.name != "add" or not is_float(x.dtype) or x.type.estimated.size < _MIN_ADDED:
        return None
    old, term = new.inputs
    if old.prim is not SLICE or old.inputs[0] is not x or old.params != equation.params:
        return None
    return (
        ew.add(x, update(full(x.type, -0.0), term, starts, steps)) if fills_much_of(x.shape, new.shape, steps) else None
    )


def _slabs_written(x: Node, axis: int) -> Iterator[tuple[slice, Node]]:
    """The last few updates that made `x`, latest first, for as long as each replaces a run along that axis."""
    for _ in range(_MAX_SLABS):
        if x.prim is not UPDATE or _slab_axis(x.shape, x.inputs[1].shape, x.params[1]) != axis:
            return
        start = x.params[0][axis]
        yield slice(start, start + x.inputs[1].shape[axis]), x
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


def _diagonal_view(source: Layout, shape: Shape) -> Layout:
    *outer, row, column = source.strides
    return Layout(shape, (*outer, row + column), source.offset)


_DIAGONAL = Primitive("diagonal", view=_diagonal_view, numpy=lambda result, x: x.diagonal(0, -2, -1))


def _slice(equation: Equation, inputs: Nodes) -> Node | None:
    """`diagonal` slices the flattened matrix, and to flatten one that is transposed or padded is to copy it."""
    (x,), (starts, steps), (result,) = inputs, equation.params, equation.types
    if x.prim is RESHAPE and x.ndim and estimate(x.shape[-1]) >= _MIN_FLATTENED and not any(starts):
        whole, size = x.inputs[0], result.shape[-1]
        is_square = whole.shape == (*result.shape, size) and x.shape[-1] == size * size
        if is_square and steps == (*[1] * (x.ndim - 1), size + 1):
            return connect(_DIAGONAL, (whole,), (), result)
    return _slice_of_constant(equation, inputs)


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
    if equation.params != ("sum", (last,)) or not is_float(x.dtype) or x.type.estimated.size < _MIN_ADDED:
        return None
    if not (is_at_most(x.shape[last], SHORT_AXIS) and is_at_most(places.type.size, 2 * SHORT_AXIS)):
        return None
    if places.ndim != 1 or places.type.size < 2:
        return None
    for turn in range(places.type.size):
        place, term = (slice_axis(y, 0, turn, turn + 1) for y in (places, values))
        is_hit = ew.equal(positions_along(0, x.shape[last:], x.device), broadcast(place, x.shape[last:]))
        x = ew.add(x, ew.select(broadcast(is_hit, x.shape), broadcast(move_axis(term, 0, last), x.shape), -0.0))
    return x


_RULES: dict[Primitive, Callable[[Equation, Nodes], Node | None]] = {
    ew.SELECT: _select,
    REDUCE: _reduction,
    MATMUL: rewrite_matmul,
    UPDATE: _update,
    SLICE: _slice,
    TRANSPOSE: _one_transpose,
    SCATTER: _add_to_columns,
}

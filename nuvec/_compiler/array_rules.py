"""How each primitive on arrays is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod

from nuvec._compiler.expressions import (
    COSTLY,
    Applied,
    Expression,
    Indexed,
    Position,
    applied,
    cost,
    distinct_elements,
    gathered_elements,
    is_transposed,
    is_uniform,
    map_layouts,
    memory_order,
    parts,
    with_layouts,
)
from nuvec._compiler.fusion import SHORT_AXIS, Store
from nuvec._compiler.language import Callback, CustomCall, Matmul, Shift, View
from nuvec._compiler.lowering import Lowering, Rule
from nuvec._compiler.pieces import MIN_PIECED, MIN_ROLLED, falls_into_boxes, fills_much_of, has_pieces, inset, joined
from nuvec._compiler.recomputing import is_huge_broadcast, is_pairwise_sum, written_out_sum
from nuvec._core.base.devices import preferences
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import estimates
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives.convolution import CONVOLUTION, Role, is_depthwise
from nuvec._core.primitives.indexing import GATHER, SCATTER, STRIDED, other_axes
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT, IOTA, TABLE
from nuvec._core.primitives.views import BROADCAST, CONCAT, TRANSPOSE, UPDATE

_MAX_JOINED = 4
_LARGE_SLICE = 1024  # elements
_LINE_COST = 8  # of reading an element from a cache line of its own, in elements that a tile transposes


def _elementwise(lowering: Lowering, equation: Equation) -> list[Expression]:
    return [applied(equation.prim, equation.params, tuple(lowering.values[v] for v in equation.inputs), equation.line)]


def _view(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source,), shape, view = equation.inputs, equation.types[0].shape, equation.prim.view
    assert view is not None
    value, array_type, seen = lowering.values[source], lowering.type(source).estimated, estimates(shape)
    if equation.prim is BROADCAST and array_type.size < prod(seen):
        reads_nothing = not any(isinstance(part, View | Indexed) for part in parts(value)) and not has_pieces(value)
        is_cheap = cost(value) < COSTLY if array_type.size == 1 else cost(value) <= 2 and reads_nothing
        is_cheap |= _is_a_load(value, array_type.size)
        # Such an axis is unrolled, so its elements share the work.
        is_shared = (
            array_type.shape == (*seen[:-1], 1) and seen[-1] <= SHORT_AXIS and is_huge_broadcast(value, array_type)
        )
        value = value if is_cheap or is_shared else lowering.free_to_read(source)
    elif equation.prim is STRIDED and array_type.size < prod(seen):  # overlapping windows
        value = lowering.free_to_read(source)
    elif equation.prim is TRANSPOSE and equation.params[0][-1] != len(shape) - 1 and _picks_rows(value, array_type):
        value = value if lowering.is_only_a_factor(len(lowering.values)) else lowering.in_memory(source)

    def viewed(layout: Layout) -> Layout | None:
        return view(layout, shape, *equation.params)

    result = map_layouts(value, viewed)
    if result is None or (has_pieces(result) and not falls_into_boxes(result)):  # strides cannot express it
        result = map_layouts(lowering.in_memory(source, dense=True), viewed)
    assert result is not None
    return [result]


def _is_a_load(value: Expression, size: int) -> bool:
    """Perhaps with a cast, or from large slices that indices pick."""
    loaded = value.args[0] if isinstance(value, Applied) and value.prim.name == "astype" else value
    if isinstance(loaded, Indexed) and cost(loaded):
        return all(isinstance(x, View) and distinct_elements(x.layout) * _LARGE_SLICE <= size for x in loaded.indices)
    return cost(loaded) == 0


def _picks_rows(value: Expression, array_type: Type) -> bool:
    """Whether it gathers many long rows, each of whose elements would cost a cache line if read across them."""
    if array_type.size < MIN_PIECED or array_type.shape[-1] <= SHORT_AXIS:
        return False
    return any(isinstance(part, Indexed) and cost(part) and part.view.layout.strides[-1] == 1 for part in parts(value))


def _reduce(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source,), (kind, axis) = equation.inputs, equation.params
    value, shape = lowering.in_one_piece(source), lowering.type(source).shape
    if kind == "sum" and is_pairwise_sum(value, lowering.type(source), axis):
        return [written_out_sum(lowering.block, value, lowering.type(source), axis)]
    seen = estimates(shape)
    long_axes = [other for other, extent in enumerate(seen) if extent > SHORT_AXIS]
    if prod(seen) >= MIN_PIECED and all(gathered_elements(value, a) >= prod(seen) for a in (axis, *long_axes)):
        value = lowering.block.stored(value, lowering.type(source)) if cost(value) else value  # a map transposes tiles
    result = lowering.block.fresh(equation.types[0], _order_of_totals(value, seen, axis))
    strides = result.layout.strides
    spread = Layout(shape, (*strides[:axis], 0, *strides[axis:]))
    joins = preferences(equation.types[0].device).joins_columns
    lowering.block.store(Store(View(result.buffer, spread), value, reduces=kind, joins_columns=joins))
    return [result]


def _order_of_totals(value: Expression, shape: Shape, axis: int) -> list[int]:
    """That of a transposed source, whose vectors would else be stored lane by lane. Empty, for dense ones."""
    if prod(shape) < MIN_PIECED or len(shape) < 3:
        return []
    order = memory_order(value, len(shape))
    kept = [other for other in order if other != axis]
    runs_across = (order[-1] != axis or shape[axis] <= SHORT_AXIS) and shape[kept[-1]] > SHORT_AXIS
    return [other - (other > axis) for other in kept] if runs_across and kept[-1] != max(kept) else []


def _matmul(lowering: Lowering, equation: Equation) -> list[Expression]:
    (a, a_shifts), (b, b_shifts) = (_factor(lowering, variable) for variable in equation.inputs)
    result = lowering.block.fresh(equation.types[0])
    lowering.block.append(Matmul(a, b, result, equation.params[0], (a_shifts, b_shifts)))
    prefers = preferences(equation.types[0].device)
    if not (prefers.has_blas and equation.params[0]):
        lowering.block.fusible[result.buffer] = prefers.longest_epilogue
    return [result]


def _factor(lowering: Lowering, variable: int) -> tuple[View, list[Shift]]:
    """A matrix that run-time scalars pick, such as a loop's counter, may be read where it lies."""
    value = lowering.values[variable]
    if isinstance(value, Indexed) and cost(value) == 0 and preferences(lowering.type(variable).device).shifts_factors:
        shifts = [
            Shift(i, stride) for i, stride in zip(value.indices, value.strides, strict=True) if isinstance(i, View)
        ]
        if len(shifts) == len(value.indices):
            return value.view, shifts
    return lowering.in_memory(variable), []


def _custom_call(lowering: Lowering, equation: Equation) -> list[Expression]:
    copies = [lowering.copy_of(variable) for variable in equation.inputs[: equation.prim.overwrites]]
    others = equation.inputs[len(copies) :]
    inputs = copies + [lowering.in_memory(variable, dense=equation.prim.has_dense_inputs) for variable in others]
    results = copies + list(map(lowering.block.fresh, equation.types[len(copies) :]))
    failures = [
        *map(lowering.block.tables.number_failure, equation.prim.failures(inputs[0].layout.shape, *equation.params))
    ]
    lowering.block.append(CustomCall(equation.prim, equation.params, inputs, results, failures=failures))
    return list(results)


def _convolution(lowering: Lowering, equation: Equation) -> list[Expression]:
    wanted, slides, _ = equation.params
    if not is_depthwise(wanted, lowering.type(equation.inputs[wanted is Role.FEATURES]).shape, slides):
        return _custom_call(lowering, equation)
    inputs = [lowering.in_memory(variable, dense=True) for variable in equation.inputs]  # vectors run along channels
    result = lowering.block.fresh(equation.types[0])
    lowering.block.append(CustomCall(equation.prim, equation.params, inputs, [result]))
    if wanted is Role.FEATURES or all(slide.stride == 1 for slide in slides):  # one pass then makes all pixels
        lowering.block.fusible[result.buffer] = inf
    return [result]


def _on_host(lowering: Lowering, equation: Equation) -> list[Expression]:
    (host, params), types = (equation.prim.host, equation.params), equation.types
    assert host is not None
    inputs = [lowering.in_memory(variable, dense=True) for variable in equation.inputs]
    results = list(map(lowering.block.fresh, types))
    lowering.block.append(Callback(lambda *values: host(types, *values, *params), inputs, results, equation.name))
    return list(results)


def _concat(lowering: Lowering, equation: Equation) -> list[Expression]:
    (axis,), array_type = equation.params, equation.types[0]
    values = [lowering.values[part] for part in equation.inputs]
    is_roll = all(isinstance(value, View) and value.buffer is getattr(values[0], "buffer", None) for value in values)
    if array_type.estimated.size >= (MIN_ROLLED if is_roll else MIN_PIECED) and len(values) <= _MAX_JOINED:
        return [joined(values, [lowering.type(part).shape[axis] for part in equation.inputs], axis, array_type.shape)]
    result = lowering.block.fresh(array_type)
    offset, strides = 0, result.layout.strides
    for part in equation.inputs:
        shape = lowering.type(part).shape
        lowering.block.store(
            Store(View(result.buffer, Layout(shape, strides, offset)), lowering.values[part], is_partial=True)
        )
        offset += shape[axis] * strides[axis]
    return [result]


def _update(lowering: Lowering, equation: Equation) -> list[Expression]:
    source, part = equation.inputs
    (starts, steps), array_type, shape = equation.params, equation.types[0], lowering.type(part).shape
    around, value = lowering.values[source], lowering.values[part]
    if fills_much_of(array_type.shape, shape, steps) and not _may_overwrite(around, value):
        return [inset(value, shape, around, starts, array_type.shape)]
    result = lowering.copy_of(source)
    window = View(result.buffer, result.layout.window(starts, steps, shape))
    lowering.block.store(Store(window, value, is_partial=True), overwrites=True)
    return [result]


def _may_overwrite(old: Expression, new: Expression) -> bool:
    """Whether an update has a chance to work in place."""
    if not isinstance(old, View) or is_uniform(old):
        return False
    return not any(isinstance(read, View) and read.buffer is old.buffer for read in parts(new))


def indexed_view(
    source: View | Indexed, indices: Sequence[Expression], index_shape: Shape, axes: Sequence[int]
) -> Indexed:
    """The indices of a source that has its own must be scalars."""
    view, scalars, steps = (
        (source, (), ()) if isinstance(source, View) else (source.view, source.indices, source.strides)
    )
    rest = view.layout.pick(other_axes(len(view.layout.shape), axes))
    shape = index_shape + rest.shape

    def widened(layout: Layout) -> Layout:
        return Layout(shape, layout.strides + (0,) * len(rest.shape), layout.offset)

    place = View(view.buffer, Layout(shape, (0,) * len(index_shape) + rest.strides, rest.offset))
    moves = [with_layouts(scalar, lambda layout: Layout.uniform(shape, layout.offset)) for scalar in scalars]
    moves += [with_layouts(index, widened) for index in indices]
    return Indexed(place, tuple(moves), (*steps, *(view.layout.strides[axis] for axis in axes)))


def _gather(lowering: Lowering, equation: Equation) -> list[Expression]:
    source, *indices = equation.inputs
    places = list(map(lowering.in_one_piece, indices))
    table, (axes,), last = lowering.addressable(source), equation.params, len(lowering.type(source).shape) - 1
    whole = lowering.type(source).estimated
    is_large = equation.types[0].estimated.size * _LINE_COST >= whole.size
    is_large = is_large and not lowering.is_only_a_factor(len(lowering.values))
    if is_large and last not in axes and is_transposed(table, whole.shape):
        table = lowering.in_memory(source, dense=True)  # or each element of a row would cost a cache line
    return [indexed_view(table, places, lowering.type(indices[0]).shape, *equation.params)]


def _scatter(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source, values, *indices), (kind, axes) = equation.inputs, equation.params
    index_shape = lowering.type(indices[0]).shape
    by_rows = len(lowering.type(values).shape) > len(index_shape)
    if cost(lowering.values[values]) >= COSTLY * (2 if by_rows else 1):  # single elements go one by one, in order
        lowering.in_memory(values)
    for operand in () if by_rows and len(lowering.type(source).shape) - 1 in axes else (values, *indices):
        if is_transposed(lowering.values[operand], lowering.type(operand).shape):
            lowering.in_memory(operand, dense=True)
    result = lowering.copy_of(source)
    target = indexed_view(result, list(map(lowering.in_one_piece, indices)), index_shape, axes)
    store = Store(target, lowering.in_one_piece(values), combines=kind, is_partial=True)
    lowering.block.store(store, overwrites=True, ordered_axes=len(index_shape))
    return [result]


_RULES: dict[Primitive, Rule] = {
    CONSTANT: lambda lowering, equation: [lowering.block.tables.constant(equation.types[0], equation.params[0])],
    IOTA: lambda lowering, equation: [Position(Layout.dense(equation.types[0].shape))],
    TABLE: lambda lowering, equation: [lowering.block.tables.table(equation.types[0], equation.params)],
    REDUCE: _reduce,
    MATMUL: _matmul,
    CONVOLUTION: _convolution,
    CONCAT: _concat,
    UPDATE: _update,
    GATHER: _gather,
    SCATTER: _scatter,
}


def array_rule(prim: Primitive) -> Rule:
    if prim.kernels or prim.host:
        return _RULES.get(prim, _custom_call if prim.kernels else _on_host)
    return _view if prim.view else _elementwise if prim.scalar else _RULES[prim]

"""How each primitive on arrays is lowered."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from nuvec.base.devices import CPU
from nuvec.base.layout import Layout, Shape
from nuvec.compiler.expressions import (
    COSTLY,
    Expression,
    Indexed,
    Position,
    always_relaid,
    applied,
    cost,
    is_uniform,
    relaid,
)
from nuvec.compiler.fusion import Store
from nuvec.compiler.language import Callback, Dedicated, Matmul, Shift, View
from nuvec.compiler.lowering import Lowering, Rule
from nuvec.graph.primitive import Primitive
from nuvec.graph.tape import Equation
from nuvec.primitives.indexing import GATHER, SCATTER, other_axes
from nuvec.primitives.matmul import MATMUL
from nuvec.primitives.reductions import REDUCE
from nuvec.primitives.sources import CONSTANT, IOTA
from nuvec.primitives.views import BROADCAST, CONCAT, UPDATE

_MIN_PADDED = 1 << 13  # elements; fewer are filled faster by one kernel than by one for each margin


def _elementwise(lowering: Lowering, equation: Equation) -> list[Expression]:
    return [applied(equation.prim, equation.params, tuple(lowering.values[v] for v in equation.inputs))]


def _view(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source,), shape, view = equation.inputs, equation.types[0].shape, equation.prim.view
    assert view is not None
    is_cheap_scalar = lowering.type(source).size == 1 and cost(lowering.values[source]) < COSTLY
    if equation.prim is BROADCAST and not is_cheap_scalar:
        lowering.free_to_read(source)
    result = relaid(lowering.values[source], lambda layout: view(layout, shape, *equation.params))
    if result is None:  # a reshape that strides cannot express
        buffer, layout = lowering.in_memory(source, dense=True)
        result = View(buffer, Layout.dense(shape)._replace(offset=layout.offset))
    return [result]


def _reduce(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source,), (kind, axis) = equation.inputs, equation.params
    result = lowering.block.fresh(equation.types[0])
    strides = result.layout.strides
    spread = Layout(lowering.type(source).shape, (*strides[:axis], 0, *strides[axis:]))
    lowering.block.store(Store(View(result.buffer, spread), lowering.values[source], reduces=kind))
    return [result]


def _matmul(lowering: Lowering, equation: Equation) -> list[Expression]:
    (a, a_shifts), (b, b_shifts) = (_factor(lowering, variable) for variable in equation.inputs)
    result = lowering.block.fresh(equation.types[0])
    lowering.block.append(Matmul(a, b, result, equation.params[0], (a_shifts, b_shifts)))
    return [result]


def _factor(lowering: Lowering, variable: int) -> tuple[View, list[Shift]]:
    """The CPU reads a row that run-time scalars pick, such as a loop's counter, where it lies."""
    value = lowering.values[variable]
    if isinstance(value, Indexed) and cost(value) == 0 and lowering.type(variable).device is CPU:
        shifts = [
            Shift(i, stride) for i, stride in zip(value.indices, value.strides, strict=True) if isinstance(i, View)
        ]
        if len(shifts) == len(value.indices):
            return value.view, shifts
    return lowering.in_memory(variable), []


def _dedicated(lowering: Lowering, equation: Equation) -> list[Expression]:
    inputs, results = list(map(lowering.in_memory, equation.inputs)), list(map(lowering.block.fresh, equation.types))
    lowering.block.append(Dedicated(equation.prim, equation.params, inputs, results))
    return list(results)


def _on_host(lowering: Lowering, equation: Equation) -> list[Expression]:
    (host, params), types = (equation.prim.host, equation.params), equation.types
    assert host is not None
    inputs = [lowering.in_memory(variable, dense=True) for variable in equation.inputs]
    results = list(map(lowering.block.fresh, types))
    lowering.block.append(Callback(lambda *values: host(types, *values, *params), inputs, results, equation.name))
    return list(results)


def _concat(lowering: Lowering, equation: Equation) -> list[Expression]:
    (axis,), result = equation.params, lowering.block.fresh(equation.types[0])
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
    (starts, steps), kind, shape = equation.params, equation.types[0], lowering.type(part).shape
    fill = lowering.values[source]
    # Padding writes each element once, so that the middle can fuse with whatever makes it.
    is_padding = set(steps) == {1} and is_uniform(fill) and _MIN_PADDED <= kind.size <= 2 * prod(shape)
    result = lowering.block.fresh(kind) if is_padding else lowering.copy_of(source)
    window = View(result.buffer, result.layout.window(starts, steps, shape))
    lowering.block.store(Store(window, lowering.values[part], is_partial=True), overwrites=not is_padding)
    for corner, extents in _margins(kind.shape, starts, shape) if is_padding else ():
        there = partial(Layout.window, starts=corner, steps=steps, shape=extents)
        lowering.block.store(
            Store(View(result.buffer, there(result.layout)), always_relaid(fill, there), is_partial=True)
        )
    return [result]


def _margins(whole: Shape, starts: Shape, shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The corner and the shape of each box around a window."""
    for axis, (extent, start, inside) in enumerate(zip(whole, starts, shape, strict=True)):
        for first, stop in ((0, start), (start + inside, extent)):
            yield (
                (*starts[:axis], first, *[0] * len(whole[axis + 1 :])),
                (*shape[:axis], stop - first, *whole[axis + 1 :]),
            )


def indexed_view(view: View, indices: Sequence[Expression], index_shape: Shape, axes: Sequence[int]) -> Indexed:
    rest = view.layout.pick(other_axes(len(view.layout.shape), axes))
    shape = index_shape + rest.shape

    def widened(layout: Layout) -> Layout:
        return Layout(shape, layout.strides + (0,) * len(rest.shape), layout.offset)

    place = View(view.buffer, Layout(shape, (0,) * len(index_shape) + rest.strides, rest.offset))
    strides = tuple(view.layout.strides[axis] for axis in axes)
    return Indexed(place, tuple(always_relaid(index, widened) for index in indices), strides)


def _gather(lowering: Lowering, equation: Equation) -> list[Expression]:
    source, *indices = equation.inputs
    places = [lowering.values[index] for index in indices]
    return [indexed_view(lowering.in_memory(source), places, lowering.type(indices[0]).shape, *equation.params)]


def _scatter(lowering: Lowering, equation: Equation) -> list[Expression]:
    (source, values, *indices), (kind, axes) = equation.inputs, equation.params
    index_shape = lowering.type(indices[0]).shape
    if cost(lowering.values[values]) >= COSTLY:  # the scatter itself runs in order, on one thread
        lowering.in_memory(values)
    result = lowering.copy_of(source)
    target = indexed_view(result, [lowering.values[index] for index in indices], index_shape, axes)
    store = Store(target, lowering.values[values], combines=kind, is_partial=True)
    lowering.block.store(store, overwrites=True, ordered_axes=len(index_shape))
    return [result]


_RULES: dict[Primitive, Rule] = {
    CONSTANT: lambda lowering, equation: [lowering.block.tables.constant(equation.types[0], equation.params[0])],
    IOTA: lambda lowering, equation: [Position(Layout.dense(equation.types[0].shape))],
    REDUCE: _reduce,
    MATMUL: _matmul,
    CONCAT: _concat,
    UPDATE: _update,
    GATHER: _gather,
    SCATTER: _scatter,
}


def array_rule(prim: Primitive) -> Rule:
    if prim.kernels or prim.host:
        return _dedicated if prim.kernels else _on_host
    return _view if prim.view else _elementwise if prim.scalar else _RULES[prim]

"""Rewrites of a matmul into shapes that suit its kernels. None changes the order of a sum."""

from __future__ import annotations

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import float32, float64, int64
from nuvec._core.base.layout import round_up
from nuvec._core.base.sizes import estimate, is_at_most
from nuvec._core.control.checkpoint import barrier
from nuvec._core.graph.node import Node, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import scatter
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import (
    TRANSPOSE,
    blocks,
    broadcast,
    joined_blocks,
    move_axis,
    reshape,
    slice_axis,
    swap_last,
)
from nuvec._core.scalar.orders import MATMUL_BLOCK

_MIN_BLOCKS, _FEW_RESULTS, _SHARED_WORK = 4, (64 * 64, 128 * 128), 1 << 16
_FEW_VECTORS = 16
_PANEL_COLUMNS, _FEW_ROWS, _PACKED_BYTES = 64, range(2, 49), range(1 << 19, 1 << 23)
_WEIGHT_BYTES, _LANE_UNIT, _MOST_LANES = 1 << 18, 8, 32
_WIDER = 12  # times as many columns and steps repay transposing the rows and the result


def rewrite_matmul(equation: Equation, inputs: Nodes) -> Node | None:
    (a, b), (result,) = inputs, equation.types
    if a.shape[-1] == 1:
        return ew.fma(broadcast(a, result.shape), broadcast(b, result.shape), zeros(result))
    depth, result = estimate(a.shape[-1]), result.estimated
    if _fills_vectors_with_rows(a, b):
        return _transposed_product(equation, a, b.inputs[0])
    is_deep = depth >= _MIN_BLOCKS * MATMUL_BLOCK and depth * result.size >= _SHARED_WORK
    is_deep = is_deep and result.size <= min(max(_FEW_RESULTS[0], 4 * depth), _FEW_RESULTS[1])
    (m, n), few = result.shape[-2:], _FEW_VECTORS
    # Many long rows are best read from end to end, and are enough to share between threads.
    has_long_rows = (n <= few and m >= MATMUL_BLOCK and not _is_transposed(a)) or (
        m <= few and n >= MATMUL_BLOCK and _is_transposed(b)
    )
    is_deep = is_deep and not has_long_rows
    return _product_by_blocks(equation, a, b) if is_deep and preferences(result.device).splits_deep_products else None


def _fills_vectors_with_rows(a: Node, b: Node) -> bool:
    """Whether a few rows meet a large transposed input, as in a linear layer on a small batch."""
    if b.ndim != 2 or b.prim is not TRANSPOSE or b.inputs[0].inputs or not preferences(b.device).tiles_chains:
        return False
    rows, weight = a.shape[0], b.type.estimated
    is_large = b.dtype in (float32, float64) and weight.nbytes >= _WEIGHT_BYTES
    return (
        is_large
        and is_at_most(rows, _MOST_LANES)
        and 0 < _WIDER * rows <= min(weight.shape)
        and -rows % _LANE_UNIT < _LANE_UNIT // 2
    )


def _transposed_product(equation: Equation, a: Node, weight: Node) -> Node:
    """`(weight @ a.T).T` reads the weight as it lies. Packing it would take as long as several rows of arithmetic."""
    (rows, depth), width = a.shape, round_up(a.shape[0], _LANE_UNIT)
    (stored,) = outputs(barrier([a]))  # so that it is computed along its long rows
    columns = reshape(reshape(swap_last(blocks(stored, 0, width)), (depth * width,)), (depth, width))  # a dense copy
    return swap_last(slice_axis(matmul(weight, columns, *equation.params), 1, 0, rows))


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
    return (
        estimate(a.shape[0]) in _FEW_ROWS
        and estimate(b.shape[1]) >= 8 * _PANEL_COLUMNS
        and estimate(b.type.nbytes) in _PACKED_BYTES
    )


def product_by_panels(equation: Equation, a: Node, b: Node) -> Node:
    """A loop stores the panels of a fixed `b` once, so that no step packs them."""
    panels = blocks(b, 1, _PANEL_COLUMNS)
    parts = matmul(broadcast(a, (panels.shape[0], *a.shape)), panels, *equation.params)
    return joined_blocks(parts, 1, b.shape[1])

"""Matrix products."""

from __future__ import annotations

from math import prod

from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import common_shape, promoted
from nuvec.base.dtypes import bool_, is_float
from nuvec.base.errors import InvalidValueError
from nuvec.control.loop import build_loop, loop_of, trip_count
from nuvec.graph.node import Node, outputs
from nuvec.graph.primitive import Nodes
from nuvec.ops.elementwise import multiply
from nuvec.primitives import elementwise as ew
from nuvec.primitives import matmul as products
from nuvec.primitives.reductions import reduce
from nuvec.primitives.sources import zeros
from nuvec.primitives.views import broadcast, expand, move_axis, reshape

__all__ = ["dot", "matmul", "outer"]

_MAX_STORED_PRODUCTS = 1 << 20
_MIN_LOOP_WIDTH = 256


@op
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`, for vectors, matrices and broadcast batches of matrices. A row has the same bits in any batch."""
    left, right = promoted((x1, x2))
    shapes = f"shapes {left.shape} and {right.shape}"
    if not left.ndim or not right.ndim:
        raise InvalidValueError("", f"{shapes} include a scalar; use * to scale")
    a, b = (expand(left, 0) if left.ndim == 1 else left), (expand(right, 1) if right.ndim == 1 else right)
    if a.shape[-1] != b.shape[-2]:
        sizes = f"{a.shape[-1]} and {b.shape[-2]}"
        raise InvalidValueError(
            "", f"{shapes} do not fit: the inner sizes {sizes} must be equal; transpose or reshape one"
        )
    try:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
    except InvalidValueError:
        raise InvalidValueError("", f"the batch axes of {shapes} do not broadcast") from None
    if is_float(a.dtype) and prod(b.shape[:-2]) == 1:
        result = products.matmul_rows(a, reshape(b, b.shape[-2:]))
    else:
        a, b = (broadcast(x, batch + x.shape[-2:]) for x in (a, b))
        result = products.matmul(a, b) if is_float(a.dtype) else _exact_product(a, b)
    return wrap(reshape(result, batch + left.shape[-2:-1] + (right.shape[-1:] if right.ndim > 1 else ())))


def _exact_product(a: Node, b: Node) -> Node:
    """Integers and bool, as a sum of broadcast products. A large one is a loop, so that they are never all stored."""
    times, plus = (ew.bitwise_and, ew.bitwise_or) if a.dtype is bool_ else (ew.multiply, ew.add)
    depth, result = a.shape[-1], a.type.with_shape((*a.shape[:-1], b.shape[-1]))
    columns, rows = expand(move_axis(a, a.ndim - 1, 0), a.ndim), expand(move_axis(b, b.ndim - 2, 0), b.ndim - 1)
    if depth * result.size <= _MAX_STORED_PRODUCTS or result.size < _MIN_LOOP_WIDTH:
        return reduce("sum", times(*(broadcast(x, (depth, *result.shape)) for x in (columns, rows))), [0])

    def step(consts: Nodes, totals: Nodes, factors: Nodes) -> Nodes:
        return [plus(totals[0], times(*(broadcast(x, result.shape) for x in factors)))]

    loop = build_loop(loop_of(depth), trip_count(depth, a.device), [], [zeros(result)], [columns, rows], step)
    return outputs(loop)[0]


@op
def dot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """NumPy's `dot`: sums over the last axis of `x1` and the last but one of `x2`, or its only one. Scalars scale."""
    a, b = promoted((x1, x2))
    if not a.ndim or not b.ndim:
        return multiply(wrap(a), wrap(b))
    if b.ndim <= 2 or a.shape[-1] != b.shape[-2]:
        return matmul(wrap(a), wrap(b))
    kept = b.shape[:-2] + b.shape[-1:]
    matrix = reshape(move_axis(b, b.ndim - 2, 0), (b.shape[-2], prod(kept)))
    return matmul(wrap(a), wrap(matrix)).reshape(a.shape[:-1] + kept)


@op
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The product of each element of `x1` with each of `x2`, as a matrix."""
    a, b = promoted((x1, x2))
    return multiply(wrap(reshape(a, [a.type.size, 1])), wrap(reshape(b, [b.type.size])))

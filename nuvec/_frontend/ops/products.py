"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from nuvec._core.base.dtypes import bool_, float64, int64, is_inexact
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import matmul as products
from nuvec._core.primitives.indexing import other_axes
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, expand, move_axis, reshape, swap_last, transpose
from nuvec._frontend.arrays.arguments import as_axes, as_axis, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import aligned, common_shape, promoted
from nuvec._frontend.ops.elementwise import multiply
from nuvec._frontend.ops.joining import stack

__all__ = ["addmm", "cross", "dot", "inner", "kron", "matmul", "outer", "tensordot", "vdot", "vecdot"]

_MAX_STORED_PRODUCTS = 1 << 16
_MIN_GEMM_SIDE = 8
_EXACT_BITS = 53  # of a float64


def sum_of_products(a: Node, b: Node, axes: Sequence[int]) -> Node:
    """Of two arrays of one dtype, in that dtype. They broadcast."""
    times = ew.bitwise_and if a.dtype is bool_ else ew.multiply
    return ew.cast(reduce("sum", times(*aligned([ew.widen(a), ew.widen(b)])), axes), a.dtype)


def product_of_matrices(a: Node, b: Node) -> Node:
    """Of one dtype, which may be any. Batch axes broadcast."""
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if not is_inexact(a.dtype):
        return _exact_product(a, b, shape)
    if prod(b.shape[:-2]) == 1:
        return reshape(products.matmul_rows(a, reshape(b, b.shape[-2:])), shape)
    return products.matmul(broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:]))


def _exact_product(a: Node, b: Node, shape: tuple[int, ...]) -> Node:
    """Integers and bool. Large ones are cut into digits so short that a float64 product of them is exact."""
    depth, rows = a.shape[-1], prod(shape[:-1]) if prod(b.shape[:-2]) == 1 else shape[-2]
    if depth * prod(shape) <= _MAX_STORED_PRODUCTS or min(rows, shape[-1]) < _MIN_GEMM_SIDE:
        return sum_of_products(expand(a, a.ndim - 1), expand(swap_last(b), b.ndim - 2), [len(shape)])
    width = (_EXACT_BITS - depth.bit_length()) // 2
    shifts = range(0, 8 * a.dtype.itemsize, width)
    left, right = (
        [ew.cast(ew.bitwise_and(ew.shift_right(wide, shift), (1 << width) - 1), float64) for shift in shifts]
        for wide in (ew.cast(a, int64), ew.cast(b, int64))
    )
    total = zeros(a.type.with_shape(shape).with_dtype(int64))
    for i, digits in enumerate(left):
        for j, others in enumerate(right[: len(shifts) - i]):  # the rest would be shifted out
            total = ew.add(total, ew.shift_left(ew.cast(product_of_matrices(digits, others), int64), shifts[i + j]))
    return ew.cast(total, a.dtype)


@op
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`, for vectors, matrices and broadcast batches of matrices. A row has the same bits in any batch.

    >>> nv.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.], dtype=float32)
    """
    left, right = promoted((x1, x2))
    if left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0] and is_inexact(left.dtype):
        return wrap(products.matmul(left, right))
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
    result = product_of_matrices(a, b)
    return wrap(reshape(result, batch + left.shape[-2:-1] + (right.shape[-1:] if right.ndim > 1 else ())))


@op
def dot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """NumPy's `dot`: sums over the last axis of `x1` and the last but one of `x2`, or its only one. Scalars scale.

    >>> nv.dot([1.0, 2.0], [3.0, 4.0])
    array(11., dtype=float32)
    """
    a, b = promoted((x1, x2))
    if not a.ndim or not b.ndim:
        return multiply(wrap(a), wrap(b))
    return _contracted(a, b, [a.ndim - 1], [max(b.ndim - 2, 0)])


def _contracted(a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Array:
    depths = [a.shape[axis] for axis in a_axes]
    if depths != [b.shape[axis] for axis in b_axes]:
        axes = f"axes {tuple(a_axes)} of the first and {tuple(b_axes)} of the second"
        raise InvalidValueError("", f"shapes {a.shape} and {b.shape} do not fit: {axes} must have equal sizes")
    a, b = transpose(a, [*other_axes(a.ndim, a_axes), *a_axes]), transpose(b, [*b_axes, *other_axes(b.ndim, b_axes)])
    rows, columns = a.shape[: a.ndim - len(depths)], b.shape[len(depths) :]
    product = product_of_matrices(reshape(a, (prod(rows), prod(depths))), reshape(b, (prod(depths), prod(columns))))
    return wrap(reshape(product, rows + columns))


@op
def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: Any = 2) -> Array:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes.

    >>> nv.tensordot(nv.ones((2, 3, 4)), nv.ones((3, 4, 5))).shape
    (2, 5)
    """
    a, b = promoted((x1, x2))
    if isinstance(axes, list | tuple):
        if len(axes) != 2:
            raise InvalidValueError("", f"axes must be a count, or the axes of each of the two arrays, not {axes}")
        return _contracted(a, b, as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim))
    count = as_int(axes, "axes")
    if not 0 <= count <= min(a.ndim, b.ndim):
        raise InvalidValueError("", f"shapes {a.shape} and {b.shape} do not have {count} axes to sum over")
    return _contracted(a, b, range(a.ndim - count, a.ndim), range(count))


@op
def inner(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Sums products over the last axis of both. Scalars scale.

    >>> nv.inner(nv.ones((2, 3)), nv.ones((4, 3))).shape
    (2, 4)
    """
    a, b = promoted((x1, x2))
    return _contracted(a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else multiply(wrap(a), wrap(b))


def _vectors(x: Node, axis: int) -> Node:
    return move_axis(x, as_axis(axis, x.ndim), x.ndim - 1)


@op
def vecdot(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """`sum(conj(x1) * x2)` over `axis` of each. The other axes broadcast.

    >>> nv.vecdot([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.], dtype=float32)
    """
    a, b = (_vectors(x, axis) for x in promoted((x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise InvalidValueError("", f"vectors along axis {axis} have different sizes, {a.shape[-1]} and {b.shape[-1]}")
    return wrap(sum_of_products(ew.conj(a), b, [max(a.ndim, b.ndim) - 1]))


@op
def vdot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`vecdot` of the flattened arrays.

    >>> nv.vdot([[1.0, 2.0]], [[3.0], [4.0]])
    array(11., dtype=float32)
    """
    a, b = (wrap(reshape(x, [x.type.size])) for x in promoted((x1, x2)))
    return vecdot(a, b)


@op
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The product of each element of `x1` with each of `x2`, as a matrix.

    >>> nv.outer([1, 2], [1, 10])
    array([[ 1, 10],
           [ 2, 20]], dtype=int64)
    """
    a, b = promoted((x1, x2))
    return multiply(wrap(reshape(a, [a.type.size, 1])), wrap(reshape(b, [b.type.size])))


@op
def kron(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The Kronecker product: a block of `x2` for each element of `x1`, scaled by it.

    >>> nv.kron([1, 10], [1, 2])
    array([ 1,  2, 10, 20], dtype=int64)
    """
    a, b = promoted((x1, x2))
    outers, inners = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    a, b = reshape(a, [n for size in outers for n in (size, 1)]), reshape(b, [n for size in inners for n in (1, size)])
    return multiply(wrap(a), wrap(b)).reshape([p * q for p, q in zip(outers, inners, strict=True)])


@op
def cross(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """The cross product of vectors along `axis`. Two of size 2 give just its third element, as in NumPy.

    >>> nv.cross([1, 0, 0], [0, 1, 0])
    array([0, 0, 1], dtype=int64)
    """
    a, b = (_vectors(x, axis) for x in promoted((x1, x2)))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise InvalidValueError("", f"needs vectors of size 3 or 2, not {a.shape[-1]} and {b.shape[-1]}")
    if a.dtype is bool_:
        raise InvalidTypeError("", "needs numbers, not bool")
    common_shape(a.shape[:-1], b.shape[:-1])
    p, q = ([x[..., i] if i < x.shape[-1] else x[..., 0].zeros_like() for i in range(3)] for x in _widened(a, b))
    parts = [(p[i - 2] * q[i - 1] - p[i - 1] * q[i - 2]).astype(a.dtype) for i in range(3)]
    return parts[2] if a.shape[-1] == b.shape[-1] == 2 else stack(parts, axis)


def _widened(*nodes: Node) -> list[Array]:
    return [wrap(ew.widen(node)) for node in nodes]


@op
def addmm(c: ArrayLike, a: ArrayLike, b: ArrayLike, /, alpha: float = 1, beta: float = 1) -> Array:
    """`alpha * (a @ b) + beta * c`.

    >>> nv.addmm([1.0, 1.0], [[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0], alpha=2)
    array([ 7., 15.], dtype=float32)
    """
    nodes = promoted((c, a, b))
    c, a, b = _widened(*nodes)
    total = _scaled(matmul(a, b), alpha) + _scaled(c, beta)
    return total.astype(nodes[0].dtype) if total.dtype is c.dtype else total


def _scaled(x: Array, factor: ArrayLike) -> Array:
    return x if isinstance(factor, int | float) and factor == 1 else multiply(x, factor)

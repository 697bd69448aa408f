"""Matrix products: of whole arrays, of chosen parts, and with Hadamard matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray, bool_, float64, int32, int64, is_inexact, is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import Node, outputs
from nuvec._core.graph.tape import trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import matmul as products
from nuvec._core.primitives.elementwise import widen
from nuvec._core.primitives.indexing import other_axes
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.views import broadcast, expand, move_axis, reshape, swap_last, transpose
from nuvec._frontend.arrays.arguments import as_axes, as_axis, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import aligned, as_float, as_node, common_shape, promoted
from nuvec._frontend.ops.creation import zeros_like
from nuvec._frontend.ops.elementwise import multiply, where
from nuvec._frontend.ops.extending import repeat
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.joining import stack
from nuvec._frontend.ops.ranges import arange

__all__ = [
    "addmm", "block_masked_mm", "cross", "dot", "gather_mm", "hadamard_transform", "inner", "kron", "matmul", "outer",
    "segmented_mm", "tensordot", "vdot", "vecdot",
]  # fmt: skip

_MAX_STORED_PRODUCTS, _MIN_BRANCHED = 1 << 16, 1 << 20
_MIN_GEMM_SIDE = 8
_EXACT_SUMS = 2**53  # a float64 holds every integer up to this


def sum_of_products(a: Node, b: Node, axes: Sequence[int]) -> Node:
    """Of two arrays of one dtype, in that dtype. They broadcast."""
    times = ew.bitwise_and if a.dtype is bool_ else ew.multiply
    return ew.cast(reduce("sum", times(*aligned([ew.widen(a), ew.widen(b)])), axes), a.dtype)


def product_of_matrices(a: Node, b: Node) -> Node:
    """Of one dtype, which may be any. Batch axes broadcast."""
    return _gemm(a, b) if is_inexact(a.dtype) else _exact_product(a, b)


def _gemm(a: Node, b: Node) -> Node:
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    if prod(b.shape[:-2]) == 1:
        return reshape(products.matmul_rows(a, reshape(b, b.shape[-2:])), (*batch, a.shape[-2], b.shape[-1]))
    return products.matmul(broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:]))


def _exact_product(a: Node, b: Node) -> Node:
    """Integers and bool. Vectors multiply float64 far faster than int64, so that serves where it holds every sum."""
    shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    depth, rows = a.shape[-1], prod(shape[:-1]) if prod(b.shape[:-2]) == 1 else shape[-2]
    if depth * prod(shape) <= _MAX_STORED_PRODUCTS or min(rows, shape[-1]) < _MIN_GEMM_SIDE:
        return sum_of_products(expand(a, a.ndim - 1), expand(swap_last(b), b.ndim - 2), [len(shape)])

    def by_way_of(wide: DType) -> Node:
        product = _gemm(ew.cast(a, wide), ew.cast(b, wide))
        return ew.cast(ew.cast(product, int64) if wide is float64 else product, a.dtype)

    if a.dtype.itemsize < 8:
        return by_way_of(float64 if depth <= _EXACT_SUMS >> 16 * a.dtype.itemsize else int32)
    if depth * prod(shape) < _MIN_BRANCHED and not (a.scopes or b.scopes):  # each call would trace the branches anew
        return _gemm(a, b)
    largest = [reduce("max", ew.absolute(ew.cast(x, float64)), range(x.ndim)) for x in (a, b)]
    ways = trace("matmul", [], lambda _: [by_way_of(float64)]), trace("matmul", [], lambda _: [_gemm(a, b)])
    return outputs(bind_branch(ew.less(ew.multiply(*largest), _EXACT_SUMS // depth), [], ways))[0]


@op
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`, for vectors, matrices and broadcast batches of matrices. A row has the same bits in any batch.

    >>> nv.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    array([3., 7.], dtype=float32)
    """
    left, right = promoted((x1, x2))
    if left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0] and is_inexact(left.dtype):
        return wrap(products.matmul(left, right))
    shapes = partial("shapes {} and {}".format, left.shape, right.shape)
    if not left.ndim or not right.ndim:
        raise InvalidValueError("", f"{shapes()} include a scalar; use * to scale")
    a, b = (expand(left, 0) if left.ndim == 1 else left), (expand(right, 1) if right.ndim == 1 else right)
    if a.shape[-1] != b.shape[-2]:
        sizes = f"{a.shape[-1]} and {b.shape[-2]}"
        raise InvalidValueError(
            "", f"{shapes()} do not fit: the inner sizes {sizes} must be equal; transpose or reshape one"
        )
    try:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
    except InvalidValueError:
        raise InvalidValueError("", f"the batch axes of {shapes()} do not broadcast") from None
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


def _matrices(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    a, b = map(wrap, promoted((x1, x2)))
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise InvalidValueError("", f"needs matrices whose inner sizes are equal, not shapes {a.shape} and {b.shape}")
    return a, b


def picked_matrices(x: Array, indices: ArrayLike) -> Array:
    """Indices count through the flattened batch axes. None leaves `x` as it is."""
    return x if indices is None else take(x.reshape(prod(x.shape[:-2]), *x.shape[-2:]), indices, 0)


@op
def gather_mm(
    a: ArrayLike,
    b: ArrayLike,
    /,
    lhs_indices: ArrayLike = None,
    rhs_indices: ArrayLike = None,
    *,
    sorted_indices: bool = False,
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]`, where indices count through the flattened batch axes.

    `sorted_indices` is a hint that changes nothing.

    >>> nv.gather_mm(nv.ones((5, 2, 3)), nv.ones((7, 3, 4)), [0, 4], [6, 6]).shape
    (2, 2, 4)
    """
    return matmul(*map(picked_matrices, _matrices(a, b), (lhs_indices, rhs_indices)))


def _masked(x: Array, mask: ArrayLike, side: int) -> Array:
    if mask is None:
        return x
    blocks, (rows, columns) = wrap(as_node(mask, None, x.device)), x.shape[-2:]
    needed = (ceil_div(rows, side), ceil_div(columns, side))
    if blocks.shape[-2:] != needed:
        raise InvalidValueError("", f"the mask of shape {x.shape} must end in {needed}, unlike {blocks.shape}")
    each = repeat(repeat(blocks, side, -2), side, -1)[..., :rows, :columns]
    return where(each, x, zeros_like(x)) if each.dtype is bool_ else x * each.astype(x.dtype)


@op
def block_masked_mm(
    a: ArrayLike,
    b: ArrayLike,
    /,
    block_size: int = 64,
    mask_out: ArrayLike = None,
    mask_lhs: ArrayLike = None,
    mask_rhs: ArrayLike = None,
) -> Array:
    """`a @ b`, where each square block of the factors and the result is scaled by one element of its mask.

    It multiplies in full, so the masks save no work.

    >>> nv.block_masked_mm(nv.ones((2, 2)), nv.ones((2, 2)), 1, mask_out=[[True, False], [False, True]])
    array([[2., 0.],
           [0., 2.]], dtype=float32)
    """
    (a, b), side = _matrices(a, b), as_int(block_size, "block_size")
    if side < 1:
        raise InvalidValueError("", f"block_size must be positive, not {side}")
    return _masked(_masked(a, mask_lhs, side) @ _masked(b, mask_rhs, side), mask_out, side)


@op
def segmented_mm(a: ArrayLike, b: ArrayLike, /, segments: ArrayLike) -> Array:
    """`a[:, start:stop] @ b[start:stop]` for each pair `(start, stop)` along the last axis of `segments`.

    Each segment costs a whole product.

    >>> nv.segmented_mm(nv.ones((2, 5)), nv.ones((5, 3)), [[0, 2], [2, 5]]).shape
    (2, 2, 3)
    """
    a, b = _matrices(a, b)
    ends = wrap(as_node(segments, None, a.device))
    if a.ndim + b.ndim != 4 or ends.shape[-1:] != (2,) or not is_integer(ends.dtype):
        found = f"shapes {a.shape} and {b.shape}, and {ends.dtype} {ends.shape}"
        raise InvalidValueError("", f"needs two matrices and pairs of integers, not {found}")
    places = arange(a.shape[1], device=a.device)
    inside = (ends[..., :1] <= places) & (places < ends[..., 1:])
    return where(inside[..., None, :], a, zeros_like(a)) @ where(inside[..., None], b, zeros_like(b))


_MAX_FACTOR = 64
_PAIR = np.array([[1, 1], [1, -1]], np.int8)


@cache
def _hadamard(size: int) -> NumpyArray:
    """Sylvester's matrix for a power of two, and one of Paley's for 12, 20 and 28."""
    if size.bit_count() == 1:
        return np.kron(_PAIR, _hadamard(size // 2)) if size > 1 else np.ones((1, 1), np.int8)
    prime = 19 if size == 20 else size // 2 - 1
    steps = np.arange(prime)
    signs = np.where(np.isin((steps - steps[:, None]) % prime, steps**2 % prime), 1, -1)
    core, identity = np.pad(signs, (1, 0), constant_values=1), np.eye(prime + 1, dtype=np.int8)
    if size == 20:
        return np.concatenate([core[:1], core[1:] * np.where(np.arange(size), 1, -1)])
    return np.asarray(np.kron(core - identity, _PAIR) + np.kron(identity, [[1, -1], [-1, -1]]))


@op
def hadamard_transform(x: ArrayLike, /, scale: float | None = None) -> Array:
    """The Walsh-Hadamard transform of the last axis, whose size is a power of two times 1, 12, 20 or 28.

    The default `scale` makes it orthonormal. For 20 and 28 it uses Paley's matrices, which are not MLX's.

    >>> nv.hadamard_transform([1.0, 1.0, 1.0, 1.0])
    array([2., 0., 0., 0.], dtype=float32)
    """
    node = as_float(x)
    size = node.shape[-1] if node.ndim else 0
    factor = next((f for f in (1, 12, 20, 28) if size % f == 0 and (size // f).bit_count() == 1), None)
    if factor is None:
        raise InvalidValueError("", f"shape {node.shape} must end in a power of two times 1, 12, 20 or 28")
    values, left = wrap(widen(node)), size
    while left > 1:  # each product moves its axis to the end, so all of them restore the order
        factor = factor if left == size and factor > 1 else min(left, _MAX_FACTOR)
        matrix = wrap(as_node(_hadamard(factor).T, values.dtype, node.device))
        values, left = values.reshape(*node.shape[:-1], factor, size // factor).mT @ matrix, left // factor
    return values.reshape(node.shape).multiply(math.sqrt(1 / size) if scale is None else scale).astype(node.dtype)

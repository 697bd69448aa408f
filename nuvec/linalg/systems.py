"""Square systems: solutions, inverses and determinants."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from nuvec._core.base.dtypes import real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.primitive import Batched, MultiBatch
from nuvec._core.graph.schema import require_type
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int, as_ints
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, common_shape
from nuvec._frontend.transforms.derivatives import jvp
from nuvec.linalg import hosted, large
from nuvec.linalg.matrices import adjoint, as_matrices, identity_like, narrowed, require_matrices, widened
from nuvec.linalg.records import Saved, Use, like_last, require_right_side, routine

__all__ = [
    "cholesky_inv", "det", "inv", "matrix_power", "slogdet", "solve", "solve_triangular", "tensorinv", "tensorsolve",
    "tri_inv",
]  # fmt: skip

_SINGULAR = "is singular; linalg.lstsq and linalg.pinv take such matrices"
_TRANSPOSED_PART = {"all": "all", "lower": "upper", "upper": "lower"}


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def solution(a: Array, b: Array, name: str, part: str = "all") -> Array:
    """`inv(a) @ b`, reading "all" of `a` or its "lower" or "upper" triangle. Batch axes broadcast."""
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    b = ops.broadcast_to(b, batch + b.shape[-2:])
    if prod(a.shape[:-2]) == 1 and prod(batch) > 1:
        return _as_columns(a.reshape(a.shape[-2:]), b, len(batch), name, part)
    return (SOLVE if part == "all" else TRIANGULAR)(name, [ops.broadcast_to(a, batch + a.shape[-2:]), b], part)[0]


def right_solution(upper: Array, b: Array, name: str) -> Array:
    """`b @ inv(upper)`, reading its upper triangle."""
    return solution(upper.mT, b.mT, name, "lower").mT


def _as_columns(a: Array, b: Array, count: int, name: str, part: str) -> Array:
    """The first `count` axes of `b` join its columns, so that `a` is factorised once for all of them."""
    moved = ops.moveaxis(b, range(count), range(-count, 0))
    columns = moved.reshape(*a.shape[:-1], prod(moved.shape[a.ndim - 1 :]))
    return ops.moveaxis(solution(a, columns, name, part).reshape(moved.shape), range(-count, 0), range(count))


def _part_of(a: Array, part: str) -> Array:
    return a if part == "all" else ops.tril(a) if part == "lower" else ops.triu(a)


def _solve_jvp(use: Use, da: Array | None, db: Array | None) -> Sequence[Array]:
    (a, _), (x,), (part,) = use.inputs, use.outs, use.options
    if da is not None:
        moved = _part_of(da, part) @ x
        db = -moved if db is None else db - moved
    assert db is not None
    return [solution(a, db, use.name, part)]


def _solve_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    (a, _), (x,), (part,) = use.inputs, use.outs, use.options
    pulled = solution(adjoint(a), cotangent, use.name, _TRANSPOSED_PART[part])
    return [_part_of(-pulled @ adjoint(x), part), pulled]


def _solve_for_one_matrix(use: Batched) -> MultiBatch | None:
    if use.mapped[0]:
        return None
    a, b = map(wrap, use.inputs)
    x = _as_columns(a, b, 1, *use.params)._read()
    return MultiBatch(x, [x], [True])


SOLVE = routine(
    "solve",
    hosted.solve,
    lambda a, b, part: like_last(b),
    _solve_jvp,
    _solve_vjp,
    problem=_SINGULAR,
    batch=_solve_for_one_matrix,
    saved=Saved(option="part", choices=("all", "lower", "upper"), inputs=2, check=require_right_side),
)
TRIANGULAR = routine(
    "solve_triangular",
    large.solve,
    lambda a, b, part: like_last(b),
    _solve_jvp,
    _solve_vjp,
    problem=_SINGULAR,
    batch=_solve_for_one_matrix,
    saved=Saved(option="part", choices=("lower", "upper"), inputs=2, check=require_right_side),
)
INV = routine(
    "inv",
    lambda a: [np.linalg.inv(a)],
    like_last,
    lambda use, da: [-use.outs[0] @ da @ use.outs[0]],
    lambda use, cotangent: [-adjoint(use.outs[0]) @ cotangent @ adjoint(use.outs[0])],
    problem=_SINGULAR,
)


def _inverse(a: Array, name: str) -> Array:
    return INV(name, [a])[0]


def right_hand_sides(a: Array, b: Array) -> Array:
    """`b` as columns."""
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-2]:
        fix = f"the right-hand side must be a vector of {a.shape[-2]} or have as many rows"
        raise InvalidValueError("", f"shapes {a.shape} and {b.shape} do not fit: {fix}")
    return b[:, None] if b.ndim == 1 else b


def _solved(x1: ArrayLike, x2: ArrayLike, name: str, part: str, unit_diagonal: bool = False) -> Array:
    (a, b), dtype = widened(x1, x2)
    require_matrices(a, square=True)
    if unit_diagonal:
        a = ops.where(identity_like(a) != 0, 1, a)
    x = solution(a, right_hand_sides(a, b), name, part)
    return narrowed(x[..., 0] if b.ndim == 1 else x, dtype)


@op
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` with `a @ x == b`. `b` is a vector if it has one axis, else columns. Batch axes broadcast.

    >>> nv.linalg.solve([[2.0, 1.0], [1.0, 3.0]], [4.0, 7.0])
    array([1., 2.], dtype=float32)
    """
    return _solved(a, b, "solve", "all")


@op
def solve_triangular(
    a: ArrayLike, b: ArrayLike, *, upper: bool = False, lower: bool | None = None, unit_diagonal: bool = False
) -> Array:
    """`solve` that reads one triangle of `a`: the lower, unless `upper=True` or `lower=False`.

    >>> nv.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    array([1., 2.], dtype=float32)
    """
    if upper and lower:
        raise InvalidValueError("", "a matrix is upper or lower triangular; ask for one of them")
    is_upper = upper if lower is None else not lower
    return _solved(a, b, "solve_triangular", "upper" if is_upper else "lower", unit_diagonal)


@op
def inv(a: ArrayLike) -> Array:
    """The inverse. `solve` is faster and more accurate than multiplying by it.

    >>> nv.linalg.inv([[2.0, 1.0], [1.0, 1.0]])
    array([[ 1., -1.],
           [-1.,  2.]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(_inverse(a, "inv"), dtype)


@op
def tri_inv(a: ArrayLike, upper: bool = False) -> Array:
    """The inverse of the lower or upper triangle of `a`.

    >>> nv.linalg.tri_inv([[2.0, 0.0], [1.0, 1.0]])
    array([[ 0.5,  0. ],
           [-0.5,  1. ]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(solution(a, identity_like(a), "tri_inv", "upper" if upper else "lower"), dtype)


@op
def cholesky_inv(a: ArrayLike, upper: bool = False) -> Array:
    """The inverse of the matrix whose Cholesky factor is `a`.

    >>> nv.linalg.cholesky_inv([[1.0, 0.0], [1.0, 1.0]])
    array([[ 2., -1.],
           [-1.,  1.]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    root = solution(adjoint(a) if upper else a, identity_like(a), "cholesky_inv", "lower")
    return narrowed(adjoint(root) @ root, dtype)


@op
def matrix_power(a: ArrayLike, n: int) -> Array:
    """`a` multiplied by itself `n` times, by repeated squaring. A negative `n` inverts it first.

    >>> nv.linalg.matrix_power([[1.0, 1.0], [1.0, 0.0]], 5)
    array([[8., 5.],
           [5., 3.]], dtype=float32)
    """
    base, count = wrap(as_node(a)), as_int(n, "the exponent")
    require_matrices(base, square=True)
    if count < 0:
        base, dtype = as_matrices(base)
        return narrowed(matrix_power(_inverse(base, "matrix_power"), -count), dtype)
    result = base if count else identity_like(base)
    for bit in bin(count)[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@op
def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse under `tensordot(..., ind)`: the first `ind` axes count as rows, and the others as columns.

    >>> nv.linalg.tensorinv(nv.eye(6).reshape(2, 3, 6)).shape
    (6, 2, 3)
    """
    (a,), dtype = widened(a)
    rows, columns = a.shape[: as_int(ind, "ind")], a.shape[ind:]
    if ind < 1 or prod(rows) != prod(columns):
        raise InvalidValueError("", f"the first {ind} axes of shape {a.shape} must hold as many elements as the rest")
    return narrowed(_inverse(a.reshape(prod(rows), prod(rows)), "tensorinv").reshape(columns + rows), dtype)


@op
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The `x` with `tensordot(a, x, x.ndim) == b`, after `axes` of `a` are moved to its end.

    >>> nv.linalg.tensorsolve(nv.eye(6).reshape(6, 2, 3), nv.ones(6)).shape
    (2, 3)
    """
    (a, b), dtype = widened(a, b)
    if axes is not None:
        a = ops.moveaxis(a, axes, range(-len(as_ints(axes, "an axis")), 0))
    if a.shape[: b.ndim] != b.shape or a.size != b.size**2:
        raise InvalidValueError("", f"shape {a.shape} must start with {b.shape}, and the rest hold as many elements")
    x = solution(a.reshape(b.size, b.size), b.reshape(b.size, 1), "tensorsolve")
    return narrowed(x.reshape(a.shape[b.ndim :]), dtype)


def _sum_of_products(a: Array, b: Array) -> Array:
    return ops.sum(a * b, (-2, -1))


def _slope_of_cofactors(a: Array, direction: Array) -> Array:
    return COFACTOR_SLOPE("det", [a, direction])[0]


def _cofactor_slope_jvp(use: Use, da: Array | None, d_direction: Array | None) -> Sequence[Array]:
    """Third derivatives of the determinant are the first that need an invertible matrix."""
    a, direction = use.inputs

    def by_inverse(a: Array) -> Array:
        inverse = _inverse(a, "det")
        along = _sum_of_products(inverse.mT, direction)[..., None, None]
        return det(a)[..., None, None] * (along * inverse - inverse @ direction @ inverse).mT

    terms = [] if da is None else [jvp(by_inverse, (a,), (da,))[1]]
    terms += [] if d_direction is None else [_slope_of_cofactors(a, d_direction)]
    return [sum(terms[1:], terms[0])]


def _cofactor_slope_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    """Derivatives of any order are symmetric in their directions."""
    turned = ops.conj(cotangent)
    return [ops.conj(_cofactor_slope_jvp(use, *pair)[0]) for pair in ((turned, None), (None, turned))]


def _slogdet_jvp(use: Use, da: Array) -> Sequence[Array]:
    change = _sum_of_products(_inverse(use.inputs[0], use.name).mT, da)
    return [use.outs[0] * (change - ops.real(change)), ops.real(change)]


COFACTOR_SLOPE = routine(
    "cofactor_slope",
    hosted.cofactors_by_svd,
    like_last,
    _cofactor_slope_jvp,
    _cofactor_slope_vjp,
    saved=Saved(inputs=2, check=lambda a, direction: require_type(direction, a.type), called="det"),
)
COFACTORS = routine(
    "cofactors",
    hosted.cofactors,
    like_last,
    lambda use, da: [_slope_of_cofactors(use.inputs[0], da)],
    lambda use, cotangent: [ops.conj(_slope_of_cofactors(use.inputs[0], ops.conj(cotangent)))],
)
DET = routine(
    "det",
    lambda a: [np.linalg.det(a)],
    lambda a: [((), a.dtype)],
    lambda use, da: [_sum_of_products(COFACTORS("det", use.inputs)[0], da)],
)
SLOGDET = routine("slogdet", np.linalg.slogdet, lambda a: [((), a.dtype), ((), real_dtype(a.dtype))], _slogdet_jvp)


@op
def det(a: ArrayLike) -> Array:
    """The determinant. Its first and second derivatives are right at singular matrices too.

    >>> nv.linalg.det([[1.0, 2.0], [3.0, 4.0]])
    array(-2., dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(DET("det", [a])[0], dtype)


@op_giving(2, SlogdetResult._make)
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, which do not overflow where it does.

    >>> nv.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    SlogdetResult(sign=array(-1., dtype=float32), logabsdet=array(0., dtype=float32))
    """
    a, dtype = as_matrices(a, square=True)
    parts = SLOGDET("slogdet", [a])
    return SlogdetResult._make(narrowed(x, dtype) for x in parts)

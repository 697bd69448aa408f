"""Factorisations into triangles: Cholesky, QR and LU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import int32
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec.linalg import hosted, lapack, large
from nuvec.linalg.matrices import adjoint, as_matrices, hermitian_from_lower, identity_like, narrowed
from nuvec.linalg.records import Cores, Saved, Use, like_last, routine
from nuvec.linalg.systems import right_solution, solution

_QR_MODES = ("reduced", "complete")


class QRResult(NamedTuple):
    Q: Array
    R: Array


def _cholesky_jvp(use: Use, da: Array) -> Sequence[Array]:
    (lower,) = use.outs
    left = solution(lower, hermitian_from_lower(da), use.name, "lower")
    both = right_solution(adjoint(lower), left, use.name)
    return [lower @ ((ops.tril(both) + ops.tril(both, -1)) / 2)]


CHOLESKY = routine(
    "cholesky",
    large.cholesky,
    like_last,
    _cholesky_jvp,
    problem="is not positive definite; if rounding is the cause, add a small multiple of the identity",
)


@op
def cholesky(a: ArrayLike, upper: bool = False) -> Array:
    """The lower triangular `L` with `L @ L.mT.conj() == a`, or its adjoint. Only that triangle of `a` is read.

    >>> nv.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    (lower,) = CHOLESKY("cholesky", [a.mT if upper else a])
    return narrowed(lower.mT if upper else lower, dtype)


def completed_tangent(basis: Array, tangent: Array) -> Array:
    """Given the tangent of its first columns, that of an orthonormal basis whose others turn the least."""
    count = tangent.shape[-1]
    if count == basis.shape[-1]:
        return tangent
    return ops.concat([tangent, -basis[..., :count] @ (adjoint(tangent) @ basis[..., count:])], -1)


def _qr_jvp(use: Use, da: Array) -> Sequence[Array]:
    rank = min(da.shape[-2:])
    q, r = use.outs[0][..., :rank], use.outs[1][..., :rank, :]
    divided = right_solution(r[..., :rank], da[..., :rank], use.name)
    within = adjoint(q) @ divided
    turn = (ops.tril(within) + ops.tril(within, -1)) / 2
    turn = turn - adjoint(turn)
    dr = ops.triu(adjoint(q) @ da - turn @ r)
    dr = ops.concat([dr, ops.zeros_like(use.outs[1][..., rank:, :])], -2)
    return [completed_tangent(use.outs[0], divided + q @ (turn - within)), dr]


def _qr_cores(a: Node, mode: str) -> Cores:
    rows, columns = a.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return ((rows, inner), a.dtype), ((inner, columns), a.dtype)


QR = routine("qr", lapack.qr, _qr_cores, _qr_jvp, saved=Saved(square=False, option="mode", choices=_QR_MODES))


@op_giving(2, QRResult._make)
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """`Q` with orthonormal columns and an upper triangular `R`. Mode "complete" makes `Q` square; "r" gives `R`.

    >>> q, r = nv.linalg.qr(nv.ones((3, 2)))
    >>> q.shape, r.shape
    ((3, 2), (2, 2))
    """
    a, dtype = as_matrices(a)
    if mode not in (*_QR_MODES, "r"):
        raise InvalidValueError("", f"the mode is 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = QR("qr", [a], "reduced" if mode == "r" else mode)
    return narrowed(r, dtype) if mode == "r" else QRResult(narrowed(q, dtype), narrowed(r, dtype))


def _triangles(packed: Array) -> tuple[Array, Array]:
    rank = min(packed.shape[-2:])
    left = packed[..., :rank]
    return ops.tril(left, -1) + identity_like(left), ops.triu(packed[..., :rank, :])


def _lu_jvp(use: Use, da: Array) -> Sequence[Array | None]:
    packed, _, _, order = use.outs
    (lower, upper), rank = _triangles(packed), min(da.shape[-2:])
    da = ops.take_along_axis(da, order[..., None], -2)
    top, left = lower[..., :rank, :], upper[..., :rank]
    within = right_solution(left, solution(top, da[..., :rank, :rank], use.name, "lower"), use.name)
    d_top, d_left = top @ ops.tril(within, -1), ops.triu(within) @ left
    tangent = d_top + d_left
    if da.shape[-2] > rank:
        below = right_solution(left, da[..., rank:, :] - lower[..., rank:, :] @ d_left, use.name)
        tangent = ops.concat([tangent, below], -2)
    elif da.shape[-1] > rank:
        beside = solution(top, da[..., rank:] - d_top @ upper[..., rank:], use.name, "lower")
        tangent = ops.concat([tangent, beside], -1)
    return [tangent, None, None, None]


def _lu_cores(a: Node) -> Cores:
    core, rows = a.shape[-2:], (a.shape[-2:-1], int32)
    return (core, a.dtype), ((min(core),), int32), rows, rows


LU = routine("lu", hosted.lu, _lu_cores, _lu_jvp, saved=Saved(square=False))


@op_giving(2)
def lu_factor(a: ArrayLike) -> tuple[Array, Array]:
    """`L` and `U` in one matrix, without the ones of `L`, and the pivots: row `i` was swapped with `pivots[i]`.

    >>> nv.linalg.lu_factor([[1.0, 2.0], [2.0, 6.0]])[1]
    array([1, 1], dtype=int32)
    """
    a, dtype = as_matrices(a)
    packed, pivots, _, _ = LU("lu_factor", [a])
    return narrowed(packed, dtype), pivots


@op_giving(3)
def lu(a: ArrayLike) -> tuple[Array, Array, Array]:
    """Row indices `p` and triangles `L` and `U` with `L[p] @ U == a`, by partial pivoting.

    >>> p, lower, upper = nv.linalg.lu([[1.0, 2.0], [2.0, 6.0]])
    >>> lower[p] @ upper
    array([[1., 2.],
           [2., 6.]], dtype=float32)
    """
    a, dtype = as_matrices(a)
    packed, _, places, _ = LU("lu", [a])
    return places, *_triangles(narrowed(packed, dtype))

"""Factorisations into triangles: Cholesky, QR and LU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.schema import require_alike
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._kernels import elimination, orthogonal
from nuvec.linalg import lapack, large
from nuvec.linalg.matrices import adjoint, as_matrices, hermitian_from_lower, narrowed
from nuvec.linalg.records import Cores, Saved, Use, blamed, is_large_real, like_last, routine
from nuvec.linalg.solutions import LU, residual, right_solution, row_orders, solution, triangles

_QR_MODES = ("reduced", "complete")


class QRResult(NamedTuple):
    Q: Array
    R: Array


def _halved_diagonal(x: Array) -> Array:
    """And zeros above it."""
    return (ops.tril(x) + ops.tril(x, -1)) / 2


def _cholesky_tangent(lower: Array, hermitian: Array, name: str) -> Array:
    return lower @ _halved_diagonal(right_solution(adjoint(lower), solution(lower, hermitian, name, "lower"), name))


def _cholesky_jvp(use: Use, da: Array) -> Sequence[Array]:
    return [_cholesky_tangent(use.outs[0], hermitian_from_lower(da), use.name)]


def _cholesky_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    """One substitution is a sixth of the work of the transposed jvp."""
    (lower,) = use.outs
    return [_halved_diagonal(SOLVE_SYMMETRIC(use.name, [lower, cotangent])[0])] if is_large_real(lower) else []


def _symmetric_jvp(use: Use, d_lower: Array | None, db: Array | None) -> Sequence[Array]:
    moved = None if d_lower is None else use.outs[0] @ ops.tril(d_lower)
    return SOLVE_SYMMETRIC(use.name, [use.inputs[0], residual(db, moved)])


def _symmetric_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    pulled = _cholesky_tangent(use.inputs[0], cotangent + cotangent.mT, use.name)
    return [-ops.tril(use.outs[0] @ pulled), pulled]


# From a real lower triangular matrix and `b`, the symmetric `x` with `tril(x @ lower) == tril(b)`.
SOLVE_SYMMETRIC = routine(
    "solve_symmetric",
    large.solve_symmetric,
    like_last,
    _symmetric_jvp,
    _symmetric_vjp,
    saved=Saved(inputs=2, check=lambda *inputs: require_alike(inputs, "F"), called="cholesky"),
)
CHOLESKY = routine(
    "cholesky",
    large.cholesky,
    like_last,
    _cholesky_jvp,
    _cholesky_vjp,
    small=elimination.CHOLESKY,
    problem="is not positive definite; if rounding is the cause, add a small multiple of the identity",
)


@op
def cholesky(a: ArrayLike, upper: bool = False, *, throw: bool = True) -> Array:
    """The lower triangular `L` with `L @ L.mT.conj() == a`, or its adjoint. Only that triangle of `a` is read.

    A matrix that is not positive definite raises. With `throw=False` it gives NaN, as in all factorisations.

    >>> nv.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]], dtype=float32)
    """
    return _cholesky(a, upper, blamed("cholesky", throw))


def _cholesky(a: ArrayLike, upper: bool, name: str) -> Array:
    a, dtype = as_matrices(a, square=True)
    (lower,) = CHOLESKY(name, [a.mT if upper else a])
    return narrowed(lower.mT if upper else lower, dtype)


@op_giving(2)
def cho_factor(a: ArrayLike, lower: bool = False, *, throw: bool = True) -> tuple[Array, bool]:
    """What `cho_solve` takes: Cholesky's factor and `lower`. As in SciPy, the upper triangle is the default.

    >>> nv.linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]])[0]
    array([[2., 1.],
           [0., 3.]], dtype=float32)
    """
    return _cholesky(a, not lower, blamed("cho_factor", throw)), bool(lower)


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
    turn = _halved_diagonal(within)
    turn = turn - adjoint(turn)
    dr = ops.triu(adjoint(q) @ da - turn @ r)
    dr = ops.concat([dr, ops.zeros_like(use.outs[1][..., rank:, :])], -2)
    return [completed_tangent(use.outs[0], divided + q @ (turn - within)), dr]


def _qr_cores(a: Node, mode: str) -> Cores:
    rows, columns = a.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return ((rows, inner), a.dtype), ((inner, columns), a.dtype)


QR = routine(
    "qr",
    lapack.qr,
    _qr_cores,
    _qr_jvp,
    small=orthogonal.QR,
    saved=Saved(square=False, option="mode", choices=_QR_MODES),
)


@op_giving(2, QRResult._make)
def qr(a: ArrayLike, mode: str = "reduced", *, throw: bool = True) -> Any:
    """`Q` with orthonormal columns and an upper triangular `R`. Mode "complete" makes `Q` square; "r" gives `R`.

    >>> q, r = nv.linalg.qr(nv.ones((3, 2)))
    >>> q.shape, r.shape
    ((3, 2), (2, 2))
    """
    a, dtype = as_matrices(a)
    if mode not in (*_QR_MODES, "r"):
        raise InvalidValueError("", f"the mode is 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = QR(blamed("qr", throw), [a], "reduced" if mode == "r" else mode)
    return narrowed(r, dtype) if mode == "r" else QRResult(narrowed(q, dtype), narrowed(r, dtype))


@op_giving(2)
def lu_factor(a: ArrayLike, *, throw: bool = True) -> tuple[Array, Array]:
    """`L` and `U` in one matrix, without the ones of `L`, and the pivots: row `i` was swapped with `pivots[i]`.

    >>> nv.linalg.lu_factor([[1.0, 2.0], [2.0, 6.0]])[1]
    array([1, 1], dtype=int32)
    """
    a, dtype = as_matrices(a)
    packed, pivots = LU(blamed("lu_factor", throw), [a])
    return narrowed(packed, dtype), pivots


@op_giving(3)
def lu(a: ArrayLike, *, throw: bool = True) -> tuple[Array, Array, Array]:
    """Row indices `p` and triangles `L` and `U` with `L[p] @ U == a`, by partial pivoting.

    >>> p, lower, upper = nv.linalg.lu([[1.0, 2.0], [2.0, 6.0]])
    >>> lower[p] @ upper
    array([[1., 2.],
           [2., 6.]], dtype=float32)
    """
    a, dtype = as_matrices(a)
    packed, pivots = LU(blamed("lu", throw), [a])
    return row_orders(pivots, a.shape[-2])[0], *triangles(narrowed(packed, dtype))

"""Square systems: solutions, inverses and determinants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int, as_ints
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node
from nuvec.linalg.determinants import DET, sign_and_log
from nuvec.linalg.matrices import adjoint, as_matrices, identity_like, narrowed, require_matrices, widened
from nuvec.linalg.records import blamed
from nuvec.linalg.solutions import guarded_pivots, inverse, lu_solution, solution

__all__ = [
    "cho_solve", "cholesky_inv", "det", "inv", "lu_solve", "matrix_power", "slogdet", "solve", "solve_triangular",
    "tensorinv", "tensorsolve", "tri_inv",
]  # fmt: skip


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def right_hand_sides(shape: Shape, b: Array) -> Array:
    """`b` as columns, for matrices of that shape."""
    if not b.ndim or b.shape[-min(b.ndim, 2)] != shape[-2]:
        fix = f"the right-hand side must be a vector of {shape[-2]} or have as many rows"
        raise InvalidValueError("", f"shapes {shape} and {b.shape} do not fit: {fix}")
    return b[:, None] if b.ndim == 1 else b


def solved_by(solve: Callable[[Array, Array], Array], x1: ArrayLike, x2: ArrayLike) -> Array:
    """`solve` takes square matrices and columns."""
    (a, b), dtype = widened(x1, x2)
    require_matrices(a, square=True)
    x = solve(a, right_hand_sides(a.shape, b))
    return narrowed(x[..., 0] if b.ndim == 1 else x, dtype)


def as_pair(factors: Any, source: str) -> tuple[Any, Any]:
    if not isinstance(factors, tuple | list) or len(factors) != 2:
        raise InvalidTypeError("", f"the first argument is the pair that {source} gives, not {type(factors).__name__}")
    return factors[0], factors[1]


@op
def solve(a: ArrayLike, b: ArrayLike, *, throw: bool = True) -> Array:
    """The `x` with `a @ x == b`. `b` is a vector if it has one axis, else columns. Batch axes broadcast.

    A singular matrix raises. With `throw=False` it gives NaN, here and in the other solves and inverses.

    >>> nv.linalg.solve([[2.0, 1.0], [1.0, 3.0]], [4.0, 7.0])
    array([1., 2.], dtype=float32)
    """
    return solved_by(partial(solution, name=blamed("solve", throw)), a, b)


@op
def cho_solve(c_and_lower: tuple[ArrayLike, bool | Array], b: ArrayLike, *, throw: bool = True) -> Array:
    """`solve` for the matrix that `cho_factor` took. Only one triangle of the factor is read.

    >>> nv.linalg.cho_solve(nv.linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]]), [6.0, 12.0])
    array([1., 1.], dtype=float32)
    """
    (factor, is_lower), name = as_pair(c_and_lower, "cho_factor"), blamed("cho_solve", throw)

    def by_triangles(c: Array, b: Array) -> Array:
        if isinstance(is_lower, Array):  # as it becomes in a carry, or under vmap
            lower = ops.where(is_lower[..., None, None], c, adjoint(c))
        else:
            lower = c if is_lower else adjoint(c)
        return solution(adjoint(lower), solution(lower, b, name, "lower"), name, "upper")

    return solved_by(by_triangles, factor, b)


@op
def lu_solve(lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: int = 0, *, throw: bool = True) -> Array:
    """`solve` for the matrix that `lu_factor` took. With `trans` 1 it is for its transpose, and with 2 for its adjoint.

    >>> nv.linalg.lu_solve(nv.linalg.lu_factor([[2.0, 1.0], [1.0, 3.0]]), [4.0, 7.0])
    array([1., 2.], dtype=float32)
    """
    factors, swaps = as_pair(lu_and_piv, "lu_factor")
    if as_int(trans, "trans") not in (0, 1, 2):
        raise InvalidValueError("", f"trans is 0, 1 or 2, not {trans}")

    def by_factors(packed: Array, b: Array) -> Array:
        pivots = wrap(as_node(swaps, None, packed.device))
        if pivots.shape != packed.shape[:-1] or not is_integer(pivots.dtype):
            raise InvalidValueError("", f"the pivots must be integers of shape {packed.shape[:-1]}, not {pivots._type}")
        packed = ops.conj(packed) if trans == 2 else packed
        return lu_solution(packed, guarded_pivots(pivots, "lu_solve"), b, blamed("lu_solve", throw), bool(trans))

    return solved_by(by_factors, factors, b)


@op
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    *,
    upper: bool = False,
    lower: bool | None = None,
    unit_diagonal: bool = False,
    throw: bool = True,
) -> Array:
    """`solve` that reads one triangle of `a`: the lower, unless `upper=True` or `lower=False`.

    >>> nv.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    array([1., 2.], dtype=float32)
    """
    if upper and lower:
        raise InvalidValueError("", "a matrix is upper or lower triangular; ask for one of them")
    is_upper = upper if lower is None else not lower
    part = "unit_" * bool(unit_diagonal) + ("upper" if is_upper else "lower")
    return solved_by(partial(solution, name=blamed("solve_triangular", throw), part=part), a, b)


@op
def inv(a: ArrayLike, *, throw: bool = True) -> Array:
    """The inverse. `solve` is faster and more accurate than multiplying by it.

    >>> nv.linalg.inv([[2.0, 1.0], [1.0, 1.0]])
    array([[ 1., -1.],
           [-1.,  2.]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(inverse(a, blamed("inv", throw)), dtype)


@op
def tri_inv(a: ArrayLike, upper: bool = False, *, throw: bool = True) -> Array:
    """The inverse of the lower or upper triangle of `a`.

    >>> nv.linalg.tri_inv([[2.0, 0.0], [1.0, 1.0]])
    array([[ 0.5,  0. ],
           [-0.5,  1. ]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(solution(a, identity_like(a), blamed("tri_inv", throw), "upper" if upper else "lower"), dtype)


@op
def cholesky_inv(a: ArrayLike, upper: bool = False, *, throw: bool = True) -> Array:
    """The inverse of the matrix whose Cholesky factor is `a`.

    >>> nv.linalg.cholesky_inv([[1.0, 0.0], [1.0, 1.0]])
    array([[ 2., -1.],
           [-1.,  1.]], dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    root = solution(adjoint(a) if upper else a, identity_like(a), blamed("cholesky_inv", throw), "lower")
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
        return narrowed(matrix_power(inverse(base, "matrix_power"), -count), dtype)
    result = base if count else identity_like(base)
    for bit in bin(count)[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@op
def tensorinv(a: ArrayLike, ind: int = 2, *, throw: bool = True) -> Array:
    """The inverse under `tensordot(..., ind)`: the first `ind` axes count as rows, and the others as columns.

    >>> nv.linalg.tensorinv(nv.eye(6).reshape(2, 3, 6)).shape
    (6, 2, 3)
    """
    (a,), dtype = widened(a)
    rows, columns = a.shape[: as_int(ind, "ind")], a.shape[ind:]
    if ind < 1 or prod(rows) != prod(columns):
        raise InvalidValueError("", f"the first {ind} axes of shape {a.shape} must hold as many elements as the rest")
    inverted = inverse(a.reshape(prod(rows), prod(rows)), blamed("tensorinv", throw))
    return narrowed(inverted.reshape(columns + rows), dtype)


@op
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None, *, throw: bool = True) -> Array:
    """The `x` with `tensordot(a, x, x.ndim) == b`, after `axes` of `a` are moved to its end.

    >>> nv.linalg.tensorsolve(nv.eye(6).reshape(6, 2, 3), nv.ones(6)).shape
    (2, 3)
    """
    (a, b), dtype = widened(a, b)
    if axes is not None:
        a = ops.moveaxis(a, axes, range(-len(as_ints(axes, "an axis")), 0))
    if a.shape[: b.ndim] != b.shape or a.size != b.size**2:
        raise InvalidValueError("", f"shape {a.shape} must start with {b.shape}, and the rest hold as many elements")
    x = solution(a.reshape(b.size, b.size), b.reshape(b.size, 1), blamed("tensorsolve", throw))
    return narrowed(x.reshape(a.shape[b.ndim :]), dtype)


@op
def det(a: ArrayLike) -> Array:
    """The determinant. Its first and second derivatives are right at singular matrices too.

    >>> nv.linalg.det([[1.0, 2.0], [3.0, 4.0]])
    array(-2., dtype=float32)
    """
    a, dtype = as_matrices(a, square=True)
    return narrowed(DET("det", [a])[0], dtype)


@op_giving(2, SlogdetResult._make)
def slogdet(a: ArrayLike, *, throw: bool = True) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude, which do not overflow where it does.

    >>> nv.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    SlogdetResult(sign=array(-1., dtype=float32), logabsdet=array(0., dtype=float32))
    """
    a, dtype = as_matrices(a, square=True)
    parts = sign_and_log(blamed("slogdet", throw), [a])
    return SlogdetResult._make(narrowed(x, dtype) for x in parts)

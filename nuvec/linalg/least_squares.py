"""Pseudo-inverses, least squares and ranks, for which small singular values count as zero."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nuvec._core.base.dtypes import from_bits, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.schema import require_type
from nuvec._core.primitives.sources import CONSTANT
from nuvec._core.primitives.views import broadcast_into, stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import as_node, common_shape
from nuvec.linalg.matrices import adjoint, as_matrices, doubled, narrowed, require_matrices, widened
from nuvec.linalg.products import multi_dot
from nuvec.linalg.records import Saved, Use, blamed, require_right_side, routine
from nuvec.linalg.spectral import SVD, singular_values
from nuvec.linalg.systems import right_hand_sides


def _rounding(a: Array) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _cutoff(a: Array, *spellings: ArrayLike | None) -> Array:
    """For each matrix, the singular value up to which all count as zero, as a fraction of the largest."""
    given = [x for x in spellings if x is not None]
    if len(given) > 1:
        raise InvalidValueError("", "the tolerance has two names; give only one of them")
    rtol = given[0] if given else _rounding(a)
    return wrap(broadcast_into(stop_gradient(as_node(rtol, real_dtype(a.dtype), a.device)), a.shape[:-2]))


def _least_squares(a: Array, rtol: Array, name: str, b: Array | None = None) -> Array:
    """`pinv(a) @ b`, or `pinv(a)`."""
    return LEAST_SQUARES(name, [a, rtol] if b is None else [a, rtol, b])[0]


def _by_svd(name: str, a: Array, rtol: Array, b: Array | None = None) -> Sequence[Array]:
    """Applying the factors in turn is more accurate than a product with the pseudo-inverse."""
    u, s, vh = SVD(name, [doubled(a)], False)
    inverses = ops.where(s <= rtol[..., None] * s[..., :1], 0, 1 / s)[..., None]
    return [adjoint(vh) @ (inverses * (adjoint(u) if b is None else adjoint(u) @ b))]


def _truncated_tangent(a: Array, rtol: Array, da: Array, name: str) -> Array:
    """That of `a` without its small singular values. Unless those are zero, their vectors mix with the others."""
    if (node := rtol._read()).prim is CONSTANT and from_bits(node.params[0], node.dtype) <= 2 * _rounding(a):
        return da
    u, s, vh = SVD(name, [a], False)
    is_kept = (s > rtol[..., None] * s[..., :1])[..., None]
    high, low = (ops.where(is_kept, x, x.mT) for x in (s[..., None], s[..., None, :]))
    within, is_mixed = adjoint(u) @ da @ adjoint(vh), is_kept != is_kept.mT
    ratio = ops.where(is_mixed, low / high, 0)
    return da + u @ (ratio * (ratio * within + adjoint(within)) / (1 - ratio * ratio)) @ vh


def _least_squares_jvp(use: Use, da: Array | None, d_rtol: None, db: Array | None = None) -> Sequence[Array]:
    """At constant rank, by Golub and Pereyra's formula, which needs no gaps between the singular values."""
    (a, rtol, *b), (x,) = use.inputs, use.outs
    p = _least_squares(a, rtol, use.name) if b else x
    terms = [] if db is None else [p @ db]
    if da is not None:
        da = _truncated_tangent(a, rtol, da, use.name)
        ph, dah = adjoint(p), adjoint(da)
        unfitted = dah @ (b[0] - a @ x) if b else dah - multi_dot([dah, a, p])
        free = multi_dot([dah, ph, x])
        terms += [multi_dot([p, ph, unfitted]), free - multi_dot([p, a, free]), -multi_dot([p, da, x])]
    return [sum(terms[1:], terms[0])]


def _check_saved(a: Node, rtol: Node, *b: Node) -> None:
    require_type(rtol, a.type.with_shape(a.shape[:-2]).with_dtype(real_dtype(a.dtype)))
    if b:
        require_right_side(a, b[0])


LEAST_SQUARES = routine(
    "least_squares",
    None,
    lambda a, rtol, *b: [((a.shape[-1], b[0].shape[-1] if b else a.shape[-2]), a.dtype)],
    _least_squares_jvp,
    composed=_by_svd,
    saved=Saved(square=False, inputs=range(2, 4), check=_check_saved, called="lstsq"),
)


@op
def pinv(
    a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None, throw: bool = True
) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` (or `rcond`) times the largest count as zero.

    That defaults to the longer side times the dtype's epsilon. `hermitian` is a hint that changes nothing.

    >>> nv.linalg.pinv([[3.0, 4.0]])
    array([[0.12],
           [0.16]], dtype=float32)
    """
    a, dtype = as_matrices(a)
    return narrowed(_least_squares(a, _cutoff(a, rcond, rtol), blamed("pinv", throw)), dtype)


@op
def matrix_rank(a: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Array:
    """How many singular values exceed `tol`, or else `rtol` times the largest. `rtol` defaults as in `pinv`.

    >>> nv.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]])
    array(1, dtype=int64)
    """
    (a,), _ = widened(a)
    a = a.reshape(1, a.size) if a.ndim < 2 else a
    s, cutoff = singular_values(a, "matrix_rank"), _cutoff(a, tol, rtol)[..., None]
    return ops.sum(s > (cutoff * s[..., :1] if tol is None else cutoff), -1)


@op_giving(4)
def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike = None, *, throw: bool = True
) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `norm(a @ x - b)`, the squared residuals, and `a`'s rank and singular values.

    There is a residual for each column of `b` if `a` has more rows than columns, whatever its rank, and else none.

    >>> nv.linalg.lstsq([[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]], [1.0, 3.0, 5.0])[0]
    array([2., 1.], dtype=float32)
    """
    (a, b), dtype = widened(a, b)
    require_matrices(a)
    columns = right_hand_sides(a.shape, b)
    batch = common_shape(a.shape[:-2], columns.shape[:-2])
    a, columns = (ops.broadcast_to(y, batch + y.shape[-2:]) for y in (a, columns))
    is_negative = isinstance(rcond, int | float) and rcond < 0  # NumPy's way to ask for epsilon
    rtol = _cutoff(a, float(np.finfo(a.dtype).eps) if is_negative else rcond)
    name = blamed("lstsq", throw)
    x, s = _least_squares(a, rtol, name, columns), singular_values(a, name)
    misses = (columns - a @ x)[..., : None if a.shape[-2] > a.shape[-1] else 0]
    residuals = ops.sum(ops.real(ops.conj(misses) * misses), -2)
    x, rank = x[..., 0] if b.ndim == 1 else x, ops.sum(s > rtol[..., None] * s[..., :1], -1)
    return narrowed(x, dtype), narrowed(residuals, dtype), rank, narrowed(s, dtype)

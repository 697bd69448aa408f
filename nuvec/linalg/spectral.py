"""Eigenvalues, singular values and their vectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.dtypes import complex_dtype, is_complex, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import STEEP
from nuvec._core.graph.schema import require_alike
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._kernels import orthogonal
from nuvec.linalg import lapack
from nuvec.linalg.factors import completed_tangent
from nuvec.linalg.matrices import adjoint, as_matrices, doubled, hermitian_from_lower, identity_like, narrowed
from nuvec.linalg.products import diagonal
from nuvec.linalg.records import Cores, Saved, Use, blamed, like_last, routine
from nuvec.linalg.repeats import Cotangent, Flow, Gaps, ill_conditioned, tied, unless_defective
from nuvec.linalg.solutions import solution


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _hazard(*params: object) -> int:
    """Asks for structural zeros, past matmuls too, since they tell which values and vectors a loss leaves out."""
    return STEEP


def _cotangent(use: Use, index: int, array: Array | None) -> Cotangent | None:
    """That of one of the results."""
    if array is None:
        return None
    counts = use.counts[index]
    return Cotangent(array, ops.ones_like(array, bool) if counts is None else counts)


def _values_come_apart(use: Use) -> bool:
    """Whether the values go unused, but another decomposition, which may be of the same matrix, gives some."""
    if (tape := use.tape) is None or use.used[len(use.outs) == 3]:
        return False
    return any(
        tape.types[equation.inputs[0]] == use.inputs[0]._type and results[equation.prim.name == "svd"] in tape.used
        for equation, results in tape.numbered()
        if equation.prim.name in ("eigh", "eig", "svd", "svdvals")
    )


def _flow(use: Use, values: Array, of_values: Cotangent | None, *of_vectors: Cotangent | None) -> Flow:
    flow = Flow.of(values, of_values, *of_vectors)
    return flow._replace(values_count=ops.ones_like(flow.values_count)) if _values_come_apart(use) else flow


def _diagonal(values: Array, flow: Flow) -> Array:
    return tied(flow.of_values, ops.where(flow.values_count, values[..., None, :], 0))


def _with_diagonal(x: Array, values: Array, flow: Flow) -> Array:
    """`x` plus a diagonal of the values' cotangents."""
    return ops.where(identity_like(x) != 0, x + _diagonal(values, flow), x)


def _from_values(left: Array, values: Array, right: Array, flow: Flow) -> Array:
    return (left * _diagonal(values, flow)) @ adjoint(right)


def _values_tangent(use: Use, values: Array, within: Array, hides_a_term: Array) -> Array:
    """`within` is the tangent in the basis of the vectors."""
    tangent = tied(diagonal(within), values)
    return ops.where(hides_a_term, np.nan, tangent) if sum(use.used) > 1 else tangent


def _eigh_cores(a: Node, vectors: bool) -> Cores:
    return [(a.shape[-1:], real_dtype(a.dtype)), (a.shape[-2:], a.dtype)][: 1 + vectors]


def _eigh_jvp(use: Use, da: Array) -> Sequence[Array]:
    values, vectors = use.outs if use.options[0] else EIGH(use.name, use.inputs, True)
    within, gaps = adjoint(vectors) @ (hermitian_from_lower(da) @ vectors), Gaps.between(values)
    d_values = ops.real(_values_tangent(use, values, within, gaps.hides_a_term(within)))
    return [d_values, vectors @ gaps.divide_tangent(within, _values_come_apart(use))] if use.options[0] else [d_values]


def _eigh_vjp(use: Use, of_values: Array | None, of_vectors: Array | None = None) -> Sequence[Array]:
    values, vectors = use.outs if use.options[0] else EIGH(use.name, use.inputs, True)
    flow = _flow(use, values, _cotangent(use, 0, of_values), _cotangent(use, 1, of_vectors))
    if of_vectors is None:
        whole = _from_values(vectors, values, vectors, flow)
    else:
        turns = adjoint(vectors) @ of_vectors
        within = Gaps.between(values).divide_cotangent((turns - adjoint(turns)) / 2, values, flow, use.name)
        whole = vectors @ _with_diagonal(within, values, flow) @ adjoint(vectors)
    return [ops.tril(whole + adjoint(whole), -1) + ops.triu(ops.tril(ops.real(whole)))]


def _eig_cores(a: Node, vectors: bool) -> Cores:
    return [(a.shape[-rank:], complex_dtype(a.dtype)) for rank in (1, 2)][: 1 + vectors]


def _eig_jvp(use: Use, da: Array) -> Sequence[Array]:
    values, vectors = use.outs if use.options[0] else EIG(use.name, use.inputs, True)
    inverse, gaps = solution(vectors, identity_like(vectors), use.name), Gaps.between(values)
    within, (bad_values, bad_vectors) = inverse @ (da @ vectors), ill_conditioned(values, inverse)
    d_values = ops.where(bad_values, np.nan, _values_tangent(use, values, within, gaps.hides_a_term(within)))
    if not use.options[0]:
        return [d_values]
    turned = ops.where(
        bad_vectors[..., None, :], np.nan, vectors @ gaps.divide_tangent(within, _values_come_apart(use))
    )
    return [d_values, _without_stretch(vectors, turned)]


def _without_stretch(vectors: Array, change: Array) -> Array:
    """The vectors keep their unit length."""
    return change - vectors * ops.sum(ops.conj(vectors) * change, -2, keepdims=True)


def _eig_vjp(use: Use, of_values: Array | None, of_vectors: Array | None = None) -> Sequence[Array]:
    values, vectors = use.outs if use.options[0] else EIG(use.name, use.inputs, True)
    flow = _flow(use, values, _cotangent(use, 0, of_values), _cotangent(use, 1, of_vectors))
    inverse, within = solution(vectors, identity_like(vectors), use.name), ops.zeros_like(vectors)
    if of_vectors is not None:
        turns = adjoint(vectors) @ _without_stretch(vectors, of_vectors)
        within = Gaps.between(ops.conj(values)).divide_cotangent(turns, values, flow, use.name)
    within = unless_defective(_with_diagonal(within, values, flow), values, inverse, flow, use.name)
    whole = adjoint(inverse) @ within @ adjoint(vectors)
    return [whole if is_complex(use.inputs[0].dtype) else ops.real(whole)]


_iteration = partial(routine, problem="made the iteration fail to converge", hazard=_hazard)
EIGH = _iteration(
    "eigh", lapack.eigh, _eigh_cores, _eigh_jvp, _eigh_vjp, small=orthogonal.EIGH, saved=Saved(option="vectors")
)
EIG = _iteration("eig", lapack.eig, _eig_cores, _eig_jvp, _eig_vjp, saved=Saved(option="vectors"))


def _hermitian_spectrum(x: ArrayLike, triangle: str, name: str, vectors: bool) -> list[Array]:
    a, dtype = as_matrices(x, square=True)
    if triangle not in ("L", "U", "l", "u"):
        raise InvalidValueError("", f"UPLO is 'L' or 'U', not {triangle!r}")
    return [narrowed(y, dtype) for y in EIGH(name, [adjoint(a) if triangle in "Uu" else a], vectors)]


@op_giving(2, EigResult._make)
def eigh(a: ArrayLike, UPLO: str = "L", *, throw: bool = True) -> EigResult:
    """The ascending eigenvalues of a symmetric or Hermitian matrix, and its eigenvectors as columns.

    Only the lower ("L") or upper ("U") triangle is read.

    >>> nv.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    array([1., 3.], dtype=float32)
    """
    return EigResult(*_hermitian_spectrum(a, UPLO, blamed("eigh", throw), True))


@op
def eigvalsh(a: ArrayLike, UPLO: str = "L", *, throw: bool = True) -> Array:
    """The eigenvalues of `eigh`.

    >>> nv.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]])
    array([1., 3.], dtype=float32)
    """
    return _hermitian_spectrum(a, UPLO, blamed("eigvalsh", throw), False)[0]


@op_giving(2, EigResult._make)
def eig(a: ArrayLike, *, throw: bool = True) -> EigResult:
    """The eigenvalues of any square matrix, unordered, and its unit eigenvectors as columns. Both are complex.

    >>> nv.linalg.eig([[2.0, 1.0], [0.0, 3.0]]).eigenvalues
    array([2.+0.j, 3.+0.j], dtype=complex64)
    """
    return EigResult(*EIG(blamed("eig", throw), [as_matrices(a, square=True)[0]], True))


@op
def eigvals(a: ArrayLike, *, throw: bool = True) -> Array:
    """The eigenvalues of `eig`.

    >>> nv.linalg.eigvals([[2.0, 1.0], [0.0, 3.0]])
    array([2.+0.j, 3.+0.j], dtype=complex64)
    """
    return EIG(blamed("eigvals", throw), [as_matrices(a, square=True)[0]], False)[0]


def _svd_cores(a: Node, full: bool) -> Cores:
    (rows, columns), rank = a.shape[-2:], min(a.shape[-2:])
    left, right = ((rows, rows), (columns, columns)) if full else ((rows, rank), (rank, columns))
    return (left, a.dtype), ((rank,), real_dtype(a.dtype)), (right, a.dtype)


def _sums(s: Array, a: Array) -> Gaps:
    """The divisors of turns that take left and right vectors opposite ways. Complex ones turn in place too."""
    return Gaps.of(s[..., None, :] + s[..., None], s, skips_diagonal=not is_complex(a.dtype))


def _svd_jvp(use: Use, da: Array) -> Sequence[Array]:
    whole_u, s, whole_v = use.outs[0], use.outs[1], adjoint(use.outs[2])
    u, v = whole_u[..., : s.shape[-1]], whole_v[..., : s.shape[-1]]
    moved = da @ v
    within = adjoint(u) @ moved
    parts = [(Gaps.between(s), (within + adjoint(within)) / 2), (_sums(s, da), (within - adjoint(within)) / 2)]
    if da.shape[-2] != da.shape[-1]:  # the longer vectors also turn out of the space that they span
        outwards = moved - u @ within if da.shape[-2] > da.shape[-1] else adjoint(da) @ u - v @ adjoint(within)
        parts.append((Gaps.of(s[..., None, :], s), outwards))
    together, apart, *outwards_too = (gaps.divide_tangent(x, _values_come_apart(use)) for gaps, x in parts)
    du = sum(outwards_too * (da.shape[-2] > da.shape[-1]), u @ (together + apart))
    dv = sum(outwards_too * (da.shape[-2] < da.shape[-1]), v @ (together - apart))
    hides_a_term = reduce(ops.logical_or, [gaps.hides_a_term(x) for gaps, x in parts])
    ds = ops.real(_values_tangent(use, s, within, hides_a_term))
    return [completed_tangent(whole_u, du), ds, adjoint(completed_tangent(whole_v, dv))]


def _of_first_columns(basis: Array, cotangent: Array | None, count: int) -> Array:
    """The transpose of `completed_tangent`."""
    if cotangent is None:
        return ops.zeros_like(basis[..., :count])
    if count == basis.shape[-1]:
        return cotangent
    return cotangent[..., :count] - basis[..., count:] @ (adjoint(cotangent[..., count:]) @ basis[..., :count])


def _svd_vjp(use: Use, of_whole_u: Array | None, of_s: Array | None, of_vh: Array | None) -> Sequence[Array]:
    (a,), (whole_u, s, vh), count = use.inputs, use.outs, use.outs[1].shape[-1]
    u, v = whole_u[..., :count], adjoint(vh)[..., :count]
    of_u = _of_first_columns(whole_u, of_whole_u, count)
    of_v = _of_first_columns(adjoint(vh), None if of_vh is None else adjoint(of_vh), count)
    of_left, of_right = _cotangent(use, 0, of_whole_u), _cotangent(use, 2, of_vh)
    columns = of_left and Cotangent(of_u, of_left.counts), of_right and Cotangent(of_v, of_right.counts.mT)
    flow = _flow(use, s, _cotangent(use, 1, of_s), *columns)
    if not any(columns):
        return [_from_values(u, s, v, flow)]

    def divided(gaps: Gaps, numerators: Array) -> Array:
        return gaps.divide_cotangent(numerators, s, flow, use.name)

    left, right = adjoint(u) @ of_u, adjoint(v) @ of_v
    together, apart = ((x - adjoint(x)) / 2 for x in (left + right, left - right))
    whole = u @ _with_diagonal(divided(Gaps.between(s), together) + divided(_sums(s, a), apart), s, flow) @ adjoint(v)
    if a.shape[-2] > a.shape[-1]:
        return [whole + divided(Gaps.of(s[..., None, :], s), of_u - u @ left) @ adjoint(v)]
    if a.shape[-2] < a.shape[-1]:
        return [whole + u @ adjoint(divided(Gaps.of(s[..., None, :], s), of_v - v @ right))]
    return [whole]


def _svdvals_jvp(use: Use, da: Array) -> Sequence[Array]:
    u, s, vh = SVD(use.name, use.inputs, False)
    return [ops.real(tied(diagonal(adjoint(u) @ (da @ adjoint(vh))), s))]


def _svdvals_vjp(use: Use, of_s: Array) -> Sequence[Array]:
    u, s, vh = SVD(use.name, use.inputs, False)
    return [_from_values(u, s, adjoint(vh), Flow.of(s, _cotangent(use, 0, of_s)))]


SVD = _iteration(
    "svd", lapack.svd, _svd_cores, _svd_jvp, _svd_vjp, small=orthogonal.SVD, saved=Saved(square=False, option="full")
)
SVDVALS = _iteration(
    "svdvals",
    lapack.svd,
    lambda a: _svd_cores(a, False)[1:2],
    _svdvals_jvp,
    _svdvals_vjp,
    small=orthogonal.SVD,
    saved=Saved(square=False),
)


def singular_values(x: ArrayLike, name: str) -> Array:
    a, dtype = as_matrices(x)
    return narrowed(SVDVALS(name, [a])[0], dtype)


@op_giving(3, SVDResult._make)
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False, *, throw: bool = True
) -> Any:
    """`U`, the descending singular values `S`, and `Vh`. Without `full_matrices`, `(U * S) @ Vh == a`.

    Without `compute_uv` it gives only `S`. `hermitian` is a hint that changes nothing.

    >>> u, s, vh = nv.linalg.svd(nv.ones((5, 3)), full_matrices=False)
    >>> u.shape, s.shape, vh.shape
    ((5, 3), (3,), (3, 3))
    """
    if not compute_uv:
        return singular_values(a, blamed("svd", throw))
    a, dtype = as_matrices(a)
    return SVDResult._make(narrowed(x, dtype) for x in SVD(blamed("svd", throw), [a], bool(full_matrices)))


@op
def svdvals(a: ArrayLike, *, throw: bool = True) -> Array:
    """The singular values, in descending order.

    >>> nv.linalg.svdvals([[2.0, 0.0], [0.0, -3.0]])
    array([3., 2.], dtype=float32)
    """
    return singular_values(a, blamed("svdvals", throw))


# The symmetric square root of a real covariance. Unlike its eigenvectors, it is smooth where eigenvalues repeat.


def _root(name: str, a: Array) -> Sequence[Array]:
    values, vectors = EIGH(name, [doubled(a)], True)
    return [(vectors * ops.sqrt(abs(values))[..., None, :]) @ vectors.mT]


def _by_eigenvectors(name: str, root: Array, b: Array) -> Sequence[Array]:
    (values, vectors), eps = EIGH(name, [doubled(root)], True), float(np.finfo(root.dtype).eps)
    sums, within = abs(values[..., None]) + abs(values[..., None, :]), vectors.mT @ b @ vectors
    is_null = sums <= eps * ops.max(sums, (-2, -1), keepdims=True)
    # Like the root of a number at zero, that of a singular matrix has an infinite slope out of its null space.
    is_steep = abs(within) > eps**0.5 * ops.max(abs(within), (-2, -1), keepdims=True)
    return [vectors @ ops.where(is_null & is_steep, np.nan, ops.where(is_null, 0, within / sums)) @ vectors.mT]


def _sylvester(root: Array, b: Array, name: str) -> Array:
    """The `x` with `root @ x + x @ root == b`."""
    return SYLVESTER(name, [root, b])[0]


def _sylvester_jvp(use: Use, d_root: Array | None, db: Array | None) -> Sequence[Array]:
    terms = [] if db is None else [db]
    terms += [] if d_root is None else [-(d_root @ use.outs[0] + use.outs[0] @ d_root)]
    return [_sylvester(use.inputs[0], sum(terms[1:], terms[0]), use.name)]


def _sylvester_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    pulled, x = _sylvester(use.inputs[0], cotangent, use.name), use.outs[0]
    return [-(pulled @ x.mT + x.mT @ pulled), pulled]


def _root_jvp(use: Use, da: Array) -> Sequence[Array]:
    return [_sylvester(use.outs[0], da, use.name)]


_SAVED = Saved(check=lambda *inputs: require_alike(inputs, "F"), called="symmetric_root")
SYLVESTER = routine(
    "sylvester",
    None,
    like_last,
    _sylvester_jvp,
    _sylvester_vjp,
    composed=_by_eigenvectors,
    saved=_SAVED._replace(inputs=2),
)
ROOT = routine("symmetric_root", None, like_last, _root_jvp, composed=_root, saved=_SAVED)


def symmetric_root(a: Array, name: str) -> Array:
    return ROOT(name, [(a + a.mT) / 2])[0]

"""The routines behind determinants and their derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nuvec._core.base.dtypes import real_dtype
from nuvec._core.control.branch import bind_branch
from nuvec._core.graph.node import outputs
from nuvec._core.graph.schema import require_type
from nuvec._core.graph.tape import trace
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.derivatives import jvp
from nuvec._kernels import elimination
from nuvec.linalg.matrices import adjoint, doubled, identity_like
from nuvec.linalg.products import diagonal
from nuvec.linalg.records import Saved, Use, like_last, read_as, routine
from nuvec.linalg.solutions import LU, LU_INVERSE, check_factors, factorised, inverse
from nuvec.linalg.spectral import SVD


def from_factors(name: str, packed: Array, pivots: Array) -> Sequence[Array]:
    values = doubled(diagonal(packed))
    is_kept, sizes = pivots == ops.arange(pivots.shape[-1], dtype=pivots.dtype, device=pivots.device), abs(values)
    signs = ops.sign(values)
    return [ops.prod(ops.where(is_kept, signs, -signs), -1) + 0, ops.sum(ops.log(sizes), -1)]


def _slogdet_jvp(use: Use, d_packed: None, d_pivots: None, da: Array | None) -> Sequence[Array | None]:
    if da is None:
        return [None, None]
    change = _sum_of_products(LU_INVERSE(use.name, use.inputs, True)[0], da)
    return [use.outs[0] * (change - ops.real(change)), ops.real(change)]


SLOGDET = routine(
    "lu_slogdet",
    None,
    lambda packed, *rest: [((), packed.dtype), ((), real_dtype(packed.dtype))],
    _slogdet_jvp,
    small=elimination.SLOGDET,
    composed=from_factors,
    factored=2,
    saved=Saved(inputs=3, check=check_factors, called="slogdet"),
)


def sign_and_log(name: str, inputs: Sequence[Array]) -> Sequence[Array]:
    return SLOGDET(name, [*factorised(inputs[0], name), *inputs])


read_as("slogdet", sign_and_log)


def by_elimination(name: str, a: Array) -> Sequence[Array]:
    sign, log = from_factors(name, *LU("", [doubled(a)]))
    return [sign * ops.exp(log)]


def _products_of_others(s: Array) -> Array:
    """Along the last axis, without dividing."""

    def before(x: Array) -> Array:
        return ops.cumprod(ops.concat([ops.ones_like(x[..., :1]), x[..., :-1]], -1), -1)

    return before(s) * before(s[..., ::-1])[..., ::-1]


def _cofactors_by_svd(name: str, a: Array, direction: Array | None = None) -> Sequence[Array]:
    """The cofactors of a product are the product of the cofactors, and those of a diagonal matrix are plain."""
    u, s, vh = SVD(name, [doubled(a)], False)
    identity = identity_like(a) != 0
    if direction is None:
        middle = identity * _products_of_others(s)[..., None]
    else:
        turned = adjoint(u) @ direction @ adjoint(vh)
        without_pair = ops.where(identity, 0, _products_of_others(ops.where(identity, 1, s[..., None, :])))
        middle = identity * (without_pair @ diagonal(turned)[..., None]) - without_pair * turned.mT
    return [DET(name, [u @ vh])[0][..., None, None] * (ops.conj(u) @ middle @ ops.conj(vh))]


def _cofactors(name: str, a: Array) -> Sequence[Array]:
    """The gradient of the determinant. The inverse gives it accurately for all but exactly singular matrices."""
    a = doubled(a)
    determinants = DET(name, [a])[0][..., None, None]
    usual = determinants * inverse(a, "").mT
    is_regular = ops.all(ops.isfinite(usual) & (abs(determinants) >= np.finfo(float).tiny), (-2, -1), keepdims=True)
    sides = (lambda _: [usual._read()], lambda _: [ops.where(is_regular, usual, _cofactors_by_svd(name, a)[0])._read()])
    return [wrap(outputs(bind_branch(ops.all(is_regular)._read(), [], [trace(name, [], side) for side in sides]))[0])]


def _sum_of_products(a: Array, b: Array) -> Array:
    return ops.sum(a * b, (-2, -1))


def _slope_of_cofactors(a: Array, direction: Array) -> Array:
    return COFACTOR_SLOPE("det", [a, direction])[0]


def _cofactor_slope_jvp(use: Use, da: Array | None, d_direction: Array | None) -> Sequence[Array]:
    """Third derivatives of the determinant are the first that need an invertible matrix."""
    a, direction = use.inputs

    def by_inverse(a: Array) -> Array:
        inverted = inverse(a, "det")
        along = _sum_of_products(inverted.mT, direction)[..., None, None]
        return DET("det", [a])[0][..., None, None] * (along * inverted - inverted @ direction @ inverted).mT

    terms = [] if da is None else [jvp(by_inverse, (a,), (da,))[1]]
    terms += [] if d_direction is None else [_slope_of_cofactors(a, d_direction)]
    return [sum(terms[1:], terms[0])]


def _cofactor_slope_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    """Derivatives of any order are symmetric in their directions."""
    turned = ops.conj(cotangent)
    return [ops.conj(_cofactor_slope_jvp(use, *pair)[0]) for pair in ((turned, None), (None, turned))]


COFACTOR_SLOPE = routine(
    "cofactor_slope",
    None,
    like_last,
    _cofactor_slope_jvp,
    _cofactor_slope_vjp,
    composed=_cofactors_by_svd,
    saved=Saved(inputs=2, check=lambda a, direction: require_type(direction, a.type), called="det"),
)
COFACTORS = routine(
    "cofactors",
    None,
    like_last,
    lambda use, da: [_slope_of_cofactors(use.inputs[0], da)],
    lambda use, cotangent: [ops.conj(_slope_of_cofactors(use.inputs[0], ops.conj(cotangent)))],
    composed=_cofactors,
)
DET = routine(
    "det",
    None,
    lambda a: [((), a.dtype)],
    lambda use, da: [_sum_of_products(COFACTORS("det", use.inputs)[0], da)],
    small=elimination.DET,
    composed=by_elimination,
)

"""Takes matrices from users, and does the small pieces of algebra that the factorisations share."""

from __future__ import annotations

from nuvec._core.base.dtypes import DType, complex128, float64, is_complex, is_half
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.elementwise import widen
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.operands import promoted


def widened(*operands: ArrayLike) -> tuple[list[Array], DType]:
    """The operands in one float type of at least single precision, and the dtype that results should have."""
    nodes = promoted(operands, floating=True)
    return [wrap(widen(x)) for x in nodes], nodes[0].dtype


def narrowed(x: Array, dtype: DType) -> Array:
    return x.astype(dtype) if is_half(dtype) else x


def doubled(a: Array) -> Array:
    return a.astype(complex128 if is_complex(a.dtype) else float64)


def require_matrices(a: Array, *, square: bool = False) -> None:
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise InvalidValueError("", f"needs a {'square ' * square}matrix or a batch of them, not shape {a.shape}")


def as_matrices(x: ArrayLike, *, square: bool = False) -> tuple[Array, DType]:
    (a,), dtype = widened(x)
    require_matrices(a, square=square)
    return a, dtype


def adjoint(a: Array) -> Array:
    return ops.conj(a.mT)


def identity_like(a: Array) -> Array:
    return ops.broadcast_to(ops.eye(a.shape[-2], a.shape[-1], dtype=a.dtype, device=a.device), a.shape)


def hermitian_from_lower(a: Array) -> Array:
    """The matrix that LAPACK takes the lower triangle to stand for."""
    below = ops.tril(a, -1)
    return below + adjoint(below) + ops.triu(ops.tril(ops.real(a)))

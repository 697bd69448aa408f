"""Norms. They overflow only where their result does, and their gradient at zero is zero."""

from __future__ import annotations

import math
from numbers import Real

from nuvec._core.base.dtypes import is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import Axes, as_axes
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec.linalg.length import length
from nuvec.linalg.matrices import as_matrices, identity_like, narrowed, widened
from nuvec.linalg.spectral import singular_values
from nuvec.linalg.systems import inv, slogdet


def _extreme(sizes: Array, axes: tuple[int, ...], ord: float) -> Array:
    if ord > 0 and not sizes.size:
        return ops.sum(sizes, axes, keepdims=True)
    return (ops.max if ord > 0 else ops.min)(sizes, axes, keepdims=True)


def _length(x: Array, axes: tuple[int, ...]) -> Array:
    if is_complex(x.dtype):
        return _length(ops.stack([ops.real(x), ops.imag(x)], -1), (*axes, x.ndim))[..., 0]
    return wrap(length(x._read(), axes))


def _over_axes(x: Array, axes: tuple[int, ...], ord: float) -> Array:
    if not isinstance(ord, Real) or math.isnan(ord):
        raise InvalidValueError("", f"the order of a vector norm is a number, not {ord!r}")
    if ord == 2:
        return _length(x, axes)
    sizes = abs(x)
    if math.isinf(ord):
        return _extreme(sizes, axes, ord)
    if ord in (0, 1) or not x.size:
        total = ops.sum(sizes if ord else sizes != 0, axes, keepdims=True, dtype=sizes.dtype)
        return total if ord >= 0 else 1 / total
    scale = _extreme(wrap(stop_gradient(sizes._read())), axes, ord)
    scale = ops.where((scale > 0) & (scale < math.inf), scale, 1)
    powers = ops.where(sizes == 0, 0 if ord > 0 else math.inf, (sizes / scale) ** float(ord))
    total = ops.sum(powers, axes, keepdims=True)
    return ops.where(total == (0 if ord > 0 else math.inf), 0, total ** (1 / float(ord)) * scale)


def _over_two_axes(x: Array, axes: tuple[int, ...], ord: float | str) -> Array:
    if ord in ("fro", "f"):
        return _length(x, axes)
    if ord in (2, -2, "nuc"):
        s = singular_values(ops.moveaxis(x, axes, (-2, -1)), "norm")
        s = ops.where(s == 0, 0, s)  # as `abs`, a singular value has the slope 0 at 0
        return ops.expand_dims(ops.sum(s, -1) if isinstance(ord, str) else _extreme(s, (-1,), ord)[..., 0], axes)
    if isinstance(ord, str) or ord not in (1, -1, math.inf, -math.inf):
        raise InvalidValueError("", f"the order of a matrix norm is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return _extreme(ops.sum(abs(x), axes[abs(ord) != 1], keepdims=True), axes, ord)


@op
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)`. Orders `inf` and `-inf` give the extreme magnitudes, and 0 counts nonzeros.

    >>> nv.linalg.vector_norm([3.0, -4.0], ord=1)
    array(7., dtype=float32)
    """
    (values,), dtype = widened(x)
    axes = as_axes(axis, values.ndim)
    result = narrowed(_over_axes(values, axes, ord), dtype)
    return result if keepdims else ops.squeeze(result, axes)


@op
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Array:
    """A norm over the last two axes: Frobenius, the sum of the singular values ("nuc"), or an extreme.

    That is the largest singular value (2), column sum (1) or row sum (`inf`), or with a minus the smallest.

    >>> nv.linalg.matrix_norm([[1.0, 2.0], [3.0, 4.0]], ord=1)
    array(6., dtype=float32)
    """
    return norm(x, ord, (-2, -1), keepdims)


@op
def norm(x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """`vector_norm` over one axis and `matrix_norm` over two. With no order, the root of the sum of squares.

    >>> nv.linalg.norm([3.0, 4.0])
    array(5., dtype=float32)
    """
    (values,), dtype = widened(x)
    axes = as_axes(axis, values.ndim)
    if ord is None:
        result = _length(values, axes)
    elif len(axes) == 2:
        result = _over_two_axes(values, axes, ord)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _over_axes(values, axes, ord)
    else:
        raise InvalidValueError("", f"there is no norm of order {ord!r} over axes {axes} of shape {values.shape}")
    return narrowed(result if keepdims else ops.squeeze(result, axes), dtype)


@op
def cond(x: ArrayLike, p: float | str | None = None) -> Array:
    """The condition number in the matrix norm `p`, by default 2. It is infinite for a singular matrix.

    >>> nv.linalg.cond([[4.0, 0.0], [0.0, 2.0]])
    array(2., dtype=float32)
    """
    by_singular_values = p in (None, 2, -2)
    a, dtype = as_matrices(x, square=not by_singular_values)
    if not min(a.shape[-2:]):
        raise InvalidValueError("", f"matrices of shape {a.shape[-2:]} are empty and have no condition number")
    if by_singular_values:
        s = singular_values(a, "cond")
        largest = ops.where(s[..., 0] == 0, 1, s[..., 0])
        ratio = s[..., -1] / largest if p == -2 else largest / s[..., -1]
        return narrowed(ops.where(s[..., 0] == 0, math.inf, ratio), dtype)
    singular = slogdet(a).sign == 0
    inverse = inv(ops.where(singular[..., None, None], identity_like(a), a))
    return narrowed(ops.where(singular, math.inf, matrix_norm(a, ord=p) * matrix_norm(inverse, ord=p)), dtype)

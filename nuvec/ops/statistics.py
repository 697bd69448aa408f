"""Weighted means, ranges and covariances."""

from __future__ import annotations

from typing import Any

from nuvec import ops
from nuvec.arrays.arguments import Axes, as_axes
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op, op_giving
from nuvec.arrays.operands import promoted
from nuvec.base.checks import as_number
from nuvec.base.dtypes import is_complex
from nuvec.base.errors import InvalidValueError
from nuvec.ops.creation import array
from nuvec.ops.joining import concat
from nuvec.ops.reductions import max, mean, min, sum
from nuvec.ops.shapes import atleast_2d, broadcast_to, moveaxis
from nuvec.primitives.elementwise import widen

__all__ = ["average", "corrcoef", "cov", "minmax", "ptp"]


@op_giving(2)
def minmax(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> tuple[Array, Array]:
    """`min` and `max`.

    >>> nv.minmax([2.0, 1.0, 3.0])
    (array(1., dtype=float32), array(3., dtype=float32))
    """
    values = array(x)
    return min(values, axis, keepdims), max(values, axis, keepdims)


@op
def ptp(x: ArrayLike, /, axis: Axes = None, keepdims: bool = False) -> Array:
    """The range of the values: `max` less `min`.

    >>> nv.ptp([2.0, 1.0, 3.0])
    array(2., dtype=float32)
    """
    low, high = minmax(x, axis, keepdims)
    return high - low


@op
def average(
    x: ArrayLike, /, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean. `weights` have the shape of `x` or of its axes in `axis`. `returned` gives their sum too.

    >>> nv.average([1.0, 5.0], weights=[3.0, 1.0])
    array(2., dtype=float32)
    """
    nodes = promoted((x, 1 if weights is None else weights), floating=True)
    values, shares = (wrap(widen(node)) for node in nodes)
    axes = as_axes(axis, values.ndim)
    if weights is not None and shares.shape != values.shape:
        if shares.shape != tuple(values.shape[a] for a in axes):
            raise InvalidValueError("", f"weights of shape {shares.shape} do not fit axes {axes} of {values.shape}")
        shares = moveaxis(shares.reshape(shares.shape + (1,) * (values.ndim - len(axes))), range(len(axes)), axes)
    total = sum(broadcast_to(shares, values.shape), axes, keepdims)
    result = (sum(values * shares, axes, keepdims) / total).astype(nodes[0].dtype)
    return (result, total.astype(result.dtype)) if returned else result


def _covariance(x: ArrayLike, y: ArrayLike, rowvar: bool, ddof: float) -> tuple[Array, Any]:
    """The matrix, with halves widened, and the dtype of the result."""
    parts = list(map(wrap, promoted([part for part in (x, y) if part is not None], floating=True)))
    if any(part.ndim > 2 for part in parts):
        raise InvalidValueError("", f"needs vectors or matrices, not shapes {[part.shape for part in parts]}")
    joined = concat([atleast_2d(part if rowvar else part.T) for part in parts])
    rows = wrap(widen(joined._read()))
    centred = rows - mean(rows, 1, keepdims=True)
    return centred @ centred.T.conj() / (rows.shape[1] - ddof if rows.shape[1] > ddof else 0), joined.dtype


@op
def cov(
    x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    """The covariance matrix of the rows of `x` and `y`, or of their columns without `rowvar`.

    >>> nv.cov([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -2.],
           [-2.,  4.]], dtype=float32)
    """
    matrix, dtype = _covariance(x, y, rowvar, int(not bias) if ddof is None else as_number(ddof, "ddof"))
    return matrix.squeeze().astype(dtype)


@op
def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True) -> Array:
    """Pearson's correlation coefficients, arranged as by `cov`.

    >>> nv.corrcoef([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -1.],
           [-1.,  1.]], dtype=float32)
    """
    matrix, dtype = _covariance(x, y, rowvar, 1)
    spread = matrix.diagonal().real.sqrt()
    matrix = matrix / spread[:, None] / spread
    if not is_complex(dtype):  # rounding may step outside
        matrix = ops.clip(matrix, -1, 1)
    return matrix.squeeze().astype(dtype)

"""Weighted means, ranges and covariances."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.checks import as_number
from nuvec._core.base.dtypes import accumulator, is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.elementwise import widen
from nuvec._frontend.arrays.arguments import Axes, as_axes
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op, op_giving
from nuvec._frontend.arrays.operands import promoted
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.elementwise import clip, maximum, minimum
from nuvec._frontend.ops.joining import concat
from nuvec._frontend.ops.mixed import exact_node, rounds_integers, wide_floats
from nuvec._frontend.ops.reductions import deviations, max, min, sum
from nuvec._frontend.ops.scaling import leading_power
from nuvec._frontend.ops.shapes import atleast_2d, broadcast_to, moveaxis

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
    nodes, dtype = wide_floats((x, 1 if weights is None else weights))
    values, shares = map(wrap, nodes)
    axes = as_axes(axis, values.ndim)
    if weights is not None and shares.shape != values.shape:
        if shares.shape != tuple(values.shape[a] for a in axes):
            raise InvalidValueError("", f"weights of shape {shares.shape} do not fit axes {axes} of {values.shape}")
        shares = moveaxis(shares.reshape(shares.shape + (1,) * (values.ndim - len(axes))), range(len(axes)), axes)
    shares = broadcast_to(shares, values.shape)
    scale = 1 if weights is None else wrap(leading_power(shares._read(), axes))
    shares = shares / scale
    total = sum(shares, axes, True)
    results = [sum(values * shares, axes, True) / total, total * scale]
    result, total = ((each if keepdims else each.squeeze(axes)).astype(dtype) for each in results)
    return (result, total) if returned else result


def _centred(x: ArrayLike, y: ArrayLike, rowvar: bool) -> tuple[Array, Any]:
    """A row of deviations for each variable, with halves widened, and the dtype of the result."""
    given = [part for part in (x, y) if part is not None]
    floats = promoted(given, floating=True)
    if any(part.ndim > 2 for part in floats):
        raise InvalidValueError("", f"needs vectors or matrices, not shapes {[part.shape for part in floats]}")
    rows, dtype = [], floats[0].dtype
    for part, node in zip(given, floats, strict=True):
        values = wrap(exact_node(part, node.device) if rounds_integers([part], dtype) else widen(node))
        rows.append(wrap(deviations(atleast_2d(values if rowvar else values.T)._read(), (1,))))
    return concat([row.astype(accumulator(dtype)) for row in rows]), dtype


def _covariance(rows: Array, ddof: float) -> tuple[Array, Array]:
    """That of the rows once each is divided by a scale, and those scales as a column."""
    scales = wrap(leading_power(rows._read(), (1,)))
    rows = rows / scales
    return rows @ rows.T.conj() / (rows.shape[1] - ddof if rows.shape[1] > ddof else 0), scales


@op
def cov(
    x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    """The covariance matrix of the rows of `x` and `y`, or of their columns without `rowvar`.

    >>> nv.cov([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -2.],
           [-2.,  4.]], dtype=float32)
    """
    rows, dtype = _centred(x, y, rowvar)
    matrix, scales = _covariance(rows, int(not bias) if ddof is None else as_number(ddof, "ddof"))
    return (matrix * minimum(scales, scales.T) * maximum(scales, scales.T)).squeeze().astype(dtype)


@op
def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True) -> Array:
    """Pearson's correlation coefficients, arranged as by `cov`.

    >>> nv.corrcoef([1.0, 2.0, 3.0], [6.0, 4.0, 2.0])
    array([[ 1., -1.],
           [-1.,  1.]], dtype=float32)
    """
    rows, dtype = _centred(x, y, rowvar)
    matrix, _ = _covariance(rows, 1)
    spread = matrix.diagonal().real.sqrt()
    matrix = matrix / spread[:, None] / spread
    if not is_complex(dtype):  # rounding may step outside
        matrix = clip(matrix, -1, 1)
    return matrix.squeeze().astype(dtype)

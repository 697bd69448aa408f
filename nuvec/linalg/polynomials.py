"""`polyfit`."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.dtypes import float64, float_info, is_inexact, promote, real_dtype
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import device_of
from nuvec._frontend.ops.promotion import exact_node
from nuvec.linalg.least_squares import lstsq, pinv
from nuvec.linalg.norms import norm


@op
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that minimises `norm(w * (polyval(p, x) - y))`, for each column of `y`.

    As in NumPy, its coefficients are float64, the highest power's first. `full` adds `lstsq`'s other results and
    `rcond`. `cov` adds their covariance, scaled by the residuals, or with "unscaled" for a `w` of 1 / sigma. It is
    NaN if the points do not determine the coefficients.

    >>> nv.polyfit([0, 1, 2], [1, 3, 5], 1)
    array([2., 1.], dtype=float64)
    """
    given = [wrap(exact_node(z, device_of(x, y, w))) for z in (x, y, 1 if w is None else w)]
    points, values, weights = (z.astype(promote(z.dtype, float64)) for z in given)
    count, terms = points.size, as_int(deg, "deg") + 1
    shapes = [points.shape, values.shape[:1], *([] if w is None else [weights.shape])]
    if not count or values.ndim > 2 or set(shapes) != {(count,)}:
        found = ", ".join(str(z.shape) for z in given[: len(shapes)])
        raise InvalidValueError("", f"needs vectors of one length above 0, or for y a matrix, not shapes {found}")
    if terms < 1 or (cov and cov != "unscaled" and not full and count <= terms):
        raise InvalidValueError("", f"deg must be from 0 up, and for cov below {count - 1}, but is {deg}")
    if rcond is None:
        rcond = count * float(float_info(real_dtype(given[0].dtype) if is_inexact(given[0].dtype) else float64).eps)
    design = ops.vander(points, terms) * weights[..., None]
    lengths = norm(design, axis=0)  # the powers may differ by many orders of magnitude
    scaled, residuals, rank, singular = lstsq(design / lengths, (values.T * weights).T, rcond)
    fit = (scaled.T / lengths).T
    if full or not cov:
        return (fit, residuals, rank, singular, rcond) if full else fit
    inverse = ops.where(rank == terms, pinv(design / lengths, 0) / lengths[:, None], float("nan"))
    variances = (
        ops.ones_like(values[0]).real if cov == "unscaled" else residuals.reshape(fit.shape[1:]) / (count - terms)
    )
    return fit, ops.tensordot(inverse @ inverse.T.conj(), variances, 0)

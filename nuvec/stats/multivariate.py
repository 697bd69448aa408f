"""Distributions of vectors."""

from __future__ import annotations

import math

from nuvec import linalg
from nuvec._core.base.dtypes import float64, float_info, is_half
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.scalar.float_tools import LOG_2PI
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.trees.fields import define
from nuvec.special.functions import nan_unless, xlogy
from nuvec.stats.base import exp_of, method

_SIMPLEX_TOLERANCE = 1e-5  # of the sum, so that points which were rounded to float32 count


@define
class dirichlet:
    """The Dirichlet distribution with a vector of concentrations `alpha`.

    As in SciPy, the components of `x` lie along its first axis, and the last of them may be left out.
    """

    alpha: ArrayLike

    @method
    def logpdf(self, x: Array, given: ArrayLike) -> Array:
        """The logarithm of the density, which is `-inf` off the simplex."""
        return self._logpdf(x, given)

    @method
    def pdf(self, x: Array, given: ArrayLike) -> Array:
        """The density."""
        return exp_of(self._logpdf(x, given))

    def _logpdf(self, x: Array, given: ArrayLike) -> Array:
        if self.alpha.ndim != 1 or not x.ndim or len(self.alpha) - len(x) not in (0, 1):
            wanted = "a vector alpha, and x with as many components along its first axis, or one fewer"
            raise InvalidValueError("", f"needs {wanted}, not shapes {self.alpha.shape} and {x.shape}")
        alpha, x = self.alpha.astype(float64), ops.moveaxis(x, 0, -1).astype(float64)  # the terms cancel
        if x.shape[-1] < len(alpha):
            x = ops.concat([x, 1 - x.sum(-1, keepdims=True)], -1)
        inside = xlogy(alpha - 1, x).sum(-1) + (ops.lgamma(alpha.sum()) - ops.lgamma(alpha).sum())
        dtype = ops.asarray(given).dtype
        tolerance = float(float_info(dtype).eps) if is_half(dtype) else _SIMPLEX_TOLERANCE
        is_outside = (x < 0).any(-1) | (abs(x.sum(-1) - 1) > tolerance) | (inside == -math.inf)
        return ops.where(is_outside, -math.inf, inside) * nan_unless((alpha > 0).all(), x)


@define
class multivariate_normal:
    """The normal distribution of vectors, which lie along the last axis of `x`. The mean is 0 by default.

    `cov` is a matrix or a batch of them, a vector of variances, or one variance. Only a matrix's lower triangle is
    read. Unless it is positive definite, the result is NaN.

    >>> nv.stats.multivariate_normal.logpdf([1.0, 0.0], cov=[[2.0, 1.0], [1.0, 2.0]])
    array(-2.7205164, dtype=float32)
    """

    mean: ArrayLike = None
    cov: ArrayLike = 1

    @method
    def logpdf(self, x: Array) -> Array:
        """The logarithm of the density."""
        cov: Array = self.cov
        shapes = [y.shape for y in (self.mean, self.cov) if y is not None]
        size = next((shape[-1] for shape in shapes if shape), 1)
        x = x[..., None] if size == 1 and x.ndim < 2 else x  # then a vector is many points
        if any(extent != size for shape in (x.shape or (1,), *shapes, cov.shape[-2:-1]) for extent in shape[-1:]):
            raise InvalidValueError("", f"x has shape {x.shape}, which does not match mean and cov, of shapes {shapes}")
        offset: Array = x if self.mean is None else x - self.mean
        if cov.ndim < 2:
            return -0.5 * (offset * offset / cov + (ops.log(cov) + LOG_2PI)).sum(-1)
        root = linalg.cholesky(cov, throw=False)
        # With one matrix, all the points are the columns of one system.
        columns = offset.reshape(-1, size).T if cov.ndim == 2 else offset[..., None]
        squares = ops.square(linalg.solve_triangular(root, columns, throw=False)).sum(-2)
        squares = squares.reshape(offset.shape[:-1]) if cov.ndim == 2 else squares[..., 0]
        return -0.5 * (squares + size * LOG_2PI) - ops.log(linalg.diagonal(root)).sum(-1)

    @method
    def pdf(self, x: Array) -> Array:
        """The density."""
        return exp_of(self.logpdf(x))

"""Derivatives where eigenvalues or singular values repeat, or nearly do.

The derivatives of the vectors are quotients by the gaps between the values. Where a gap is too small to divide by, the
two vectors are taken not to turn into each other. That is right for a function of the values alone, or of the space
that the vectors span. One that needs both, like `(v * exp(w)) @ v.mT`, has a term that no rule for the decomposition
can know: reverse mode raises, and forward mode, which cannot see what becomes of a tangent, gives NaN.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from nuvec._core.base.errors import Failure
from nuvec._core.primitives import elementwise as ew
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.linalg.lapack import LinAlgError
from nuvec.linalg.length import length

_ROUNDINGS = 8
_WELL_CONDITIONED = 8

_REPEATED = (
    "the gradient needs the vectors of values that repeat, or nearly do, and cannot be computed from them; add a "
    "little noise to the matrix, use float64, or give the whole matrix function a rule with nv.custom_function"
)
_DEFECTIVE = (
    "the matrix is defective, or nearly so, and the gradient cannot be computed from its eigenvectors; add a little "
    "noise to the matrix, or use float64"
)


def _eps(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def _tolerance(x: Array) -> float:
    """The relative error that a derivative may have. A quotient by a relative gap of its square has that error."""
    return float(_eps(x) ** (1 / 3))


def _largest(values: Array) -> Array:
    return ops.max(abs(values), -1)[..., None, None] if values.shape[-1] else abs(values)[..., None]


def norm(x: Array, *axes: int) -> Array:
    """The axes are kept."""
    if not x.size:
        return ops.sum(abs(x), axes, keepdims=True)
    return wrap(length(abs(x)._read(), tuple(axis % x.ndim for axis in axes)))


class Cotangent(NamedTuple):
    array: Array
    counts: Array  # false for a structural zero


class Flow(NamedTuple):
    """What the cotangents say about each value and its vectors. Each field is a row, with a column for each value."""

    of_values: Array
    values_count: Array
    vector_sizes: Array
    vectors_count: Array

    @staticmethod
    def of(values: Array, of_values: Cotangent | None, *of_vectors: Cotangent | None) -> Flow:
        """The vectors are columns, of which those beyond the values' are left out."""
        nothing, count = ops.zeros_like(ops.real(values))[..., None, :], values.shape[-1]
        given = [cotangent for cotangent in of_vectors if cotangent is not None]
        sizes = sum((norm(cotangent.array, -2) for cotangent in given), nothing)
        columns = (ops.any(cotangent.counts[..., :count], -2, keepdims=True) for cotangent in given)
        array, counts = (x[..., None, :] for x in of_values) if of_values else (nothing, nothing != 0)
        return Flow(array, counts, sizes, reduce(ops.logical_or, columns, sizes > 0))


class Gaps(NamedTuple):
    """A matrix or row of divisors, and which of them are lost in rounding or may be too small."""

    sizes: Array
    noise: Array
    is_lost: Array
    is_small: Array
    is_unused: Array

    @staticmethod
    def between(values: Array) -> Gaps:
        gaps = Gaps.of(values[..., None, :] - values[..., None], values, skips_diagonal=True)
        return gaps._replace(is_small=(abs(gaps.sizes) <= _tolerance(values) ** 2 * _largest(values)) & ~gaps.is_unused)

    @staticmethod
    def of(sizes: Array, values: Array, *, skips_diagonal: bool = False) -> Gaps:
        # The algorithm, in double precision, errs by a part of the largest value. Rounding adds a part of each.
        own = abs(values)[..., None, :]
        own = ops.maximum(own, own.mT) if sizes.shape[-2] > 1 else own
        noise = float(np.finfo(float).eps) * _largest(values) + _eps(values) * own
        is_unused = ops.eye(sizes.shape[-2], sizes.shape[-1], dtype=bool, device=sizes.device) & skips_diagonal
        is_lost = (abs(sizes) <= _ROUNDINGS * noise) & ~is_unused
        return Gaps(sizes, noise, is_lost, is_lost, is_unused)

    def _quotients(self, numerators: Array, is_zero: Array) -> Array:
        return ops.where(is_zero, 0, numerators / ops.where(is_zero, 1, self.sizes))

    def divide_tangent(self, numerators: Array, values_come_apart: bool) -> Array:
        """With values that come from elsewhere, the vectors must show the term that `hides_a_term` finds."""
        quotients = self._quotients(numerators, self.is_lost | self.is_unused)
        is_unknown = self.is_small | self.is_lost if values_come_apart else self.is_small & ~self.is_lost
        return ops.where(is_unknown & (numerators != 0), np.nan, quotients)

    def hides_a_term(self, numerators: Array) -> Array:
        """For each value, whether a function of both it and its vectors misses a part of the tangent."""
        return ops.any(self.is_lost & (numerators != 0), -2)

    def divide_cotangent(self, numerators: Array, values: Array, flow: Flow, name: str) -> Array:
        """Keeps the quotients that rounding leaves accurate, and drops those whose numerator is only rounding."""
        is_matrix = self.sizes.shape[-2] > 1
        sizes = flow.vector_sizes + flow.vector_sizes.mT if is_matrix else flow.vector_sizes
        both = (flow.values_count, flow.vectors_count)
        values_count, vectors_count = (x | x.mT if is_matrix else x for x in both)
        quotients, tolerance = abs(self._quotients(numerators, self.is_lost | self.is_unused)), _tolerance(values)
        scale = norm(quotients, -2, -1) + norm(flow.of_values, -1) + norm(flow.vector_sizes, -1) / _largest(values)
        errors = _eps(values) * sizes + (quotients if is_matrix else 0) * self.noise
        is_unknown = self.is_lost | (self.is_small & (errors > tolerance * scale * abs(self.sizes)))
        counts = (values_count & vectors_count) | (abs(numerators) > tolerance**2 * sizes)
        return refusing(self._quotients(numerators, is_unknown | self.is_unused), is_unknown & counts, name, _REPEATED)


def refusing(x: Array, is_bad: Array, name: str, problem: str) -> Array:
    """`x`, but a matrix for which any `is_bad` fails when it is computed, or without a name is NaN."""
    valid = (~ops.any(is_bad, (-2, -1), keepdims=True))._read()
    checked = ew.check(valid, valid, valid, Failure(LinAlgError, name, problem)) if name else valid
    return ops.where(wrap(checked), x, np.nan)


def tied(partials: Array, values: Array) -> Array:
    """The same tangents or cotangents of values. They hold the vectors, and this makes them hold the values too.

    A second derivative then sees that it needs both.
    """
    return partials * (1 + 0 * values)


def ill_conditioned(values: Array, inverse_vectors: Array) -> tuple[Array, Array]:
    """Which values, and which vectors, of a matrix that is not symmetric lose their derivatives to rounding."""
    conditions, gaps, tolerance = norm(inverse_vectors, -1), Gaps.between(values), _tolerance(values)
    shared = ops.minimum(conditions, conditions.mT)
    is_close = abs(gaps.sizes) <= tolerance**2 * _largest(values) * shared
    of_values = _eps(values) * conditions[..., 0] > tolerance
    return of_values, of_values | ops.any(is_close & (shared > _WELL_CONDITIONED) & ~gaps.is_unused, -2)


def unless_defective(x: Array, values: Array, inverse_vectors: Array, flow: Flow, name: str) -> Array:
    of_values, of_vectors = (flags[..., None, :] for flags in ill_conditioned(values, inverse_vectors))
    return refusing(x, (of_values & flow.values_count) | (of_vectors & flow.vectors_count), name, _DEFECTIVE)

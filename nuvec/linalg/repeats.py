"""Derivatives where eigenvalues or singular values repeat.

The vectors of a repeated value are taken not to turn into each other. That is right for a function of the values
alone, or of the space that the vectors span. One that needs both, like `(v * exp(w)) @ v.mT`, also has a term that no
rule for the decomposition can know. The zeros added here turn into NaN wherever that term would count.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nuvec import ops
from nuvec.arrays.array import Array, wrap
from nuvec.linalg.records import diagonal_of
from nuvec.primitives.elementwise import scale
from nuvec.transforms.derivatives import stop_gradient

_ROUNDINGS = 8


def inverse_or_zero(x: Array) -> Array:
    return ops.where(x == 0, 0, 1 / ops.where(x == 0, 1, x))


def _gaps(values: Array) -> Array:
    """Zero for values that only rounding parts."""
    gaps, sizes = values[..., None, :] - values[..., None], abs(values)
    if not values.size:
        return gaps
    # LAPACK, which works in double precision, errs by a part of the largest value. Rounding adds a part of each.
    noise = float(np.finfo(float).eps) * ops.max(sizes, -1, keepdims=True) + float(np.finfo(sizes.dtype).eps) * sizes
    return ops.where(abs(gaps) <= _ROUNDINGS * noise[..., None], 0, gaps)


def inverse_gaps(values: Array) -> Array:
    return inverse_or_zero(_gaps(values))


def _pairs(values: Array) -> Array:
    return (_gaps(values) == 0) & ~ops.eye(values.shape[-1], dtype=bool, device=values.device)


def _times(a: Array, b: Array) -> Array:
    """Zero times NaN is zero here, so what a derivative does not touch cannot spoil it."""
    return wrap(scale(*(x._read() for x in ops.broadcast_arrays(a.astype(b.dtype), b))))


def _spoiled(where: Array, tangent: Array) -> Array:
    return _times(ops.where(where, np.nan, 0), tangent)


def tangents(values: Array, within: Array, turns: Sequence[Array], both_used: bool) -> list[Array]:
    """Those of the values and of each matrix of vectors. `within` is the tangent in the basis of the vectors."""
    if not both_used:
        return [diagonal_of(within), *turns]
    pairs = _pairs(values)
    mixed, repeated = _spoiled(pairs, within), ops.any(pairs, -2, keepdims=True)
    by_column = ops.sum(mixed + mixed.mT, -2, keepdims=True)
    return [
        diagonal_of(within) + ops.sum(mixed - mixed.mT, -2),  # equal cotangents for equal values cancel
        *(turn + _spoiled(repeated, ops.broadcast_to(by_column, turn.shape)) for turn in turns),
    ]


def tangent_of_values(values: Array, rotate: Callable[[Array], Array], a: Array, da: Array) -> Array:
    """For values that come alone, whose second derivative needs both. `rotate` goes to the basis of the vectors."""
    within, second = rotate(da), _spoiled(_pairs(values), rotate(a - stop_gradient(a)))
    return diagonal_of(within) + ops.sum(_times(second + second.mT, within + within.mT), -2)

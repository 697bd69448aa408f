"""The symmetric square root of a real covariance. Unlike its eigenvectors, it is smooth where eigenvalues repeat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._frontend.arrays.array import Array
from nuvec.linalg import lapack
from nuvec.linalg.records import Use, bind, lapack_primitive


def _root_on_host(a: NumpyArray) -> Sequence[NumpyArray]:
    values, vectors = lapack.eigh(a.astype(np.float64), True)
    return [(vectors * np.sqrt(abs(values))[..., None, :]) @ vectors.mT]


def _sylvester_on_host(root: NumpyArray, b: NumpyArray) -> Sequence[NumpyArray]:
    values, vectors = lapack.eigh(root.astype(np.float64), True)
    sums = abs(values[..., None]) + abs(values[..., None, :])
    is_null = sums <= np.finfo(root.dtype).eps * sums.max((-2, -1), keepdims=True)
    within = vectors.mT @ b @ vectors
    # Like the root of a number at zero, that of a singular matrix has an infinite slope out of its null space.
    is_steep = abs(within) > np.sqrt(np.finfo(root.dtype).eps) * abs(within).max((-2, -1), keepdims=True)
    return [vectors @ np.where(is_null, np.where(is_steep, np.nan, 0), within / sums) @ vectors.mT]


def _sylvester(root: Array, b: Array, name: str) -> Array:
    """The `x` with `root @ x + x @ root == b`."""
    return bind(SYLVESTER, [root, b], (name,), (b.shape[-2:], b.dtype))[0]


def _sylvester_jvp(use: Use, d_root: Array | None, db: Array | None) -> Sequence[Array]:
    terms = [] if db is None else [db]
    terms += [] if d_root is None else [-(d_root @ use.outs[0] + use.outs[0] @ d_root)]
    return [_sylvester(use.inputs[0], sum(terms[1:], terms[0]), use.name)]


def _sylvester_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    pulled, x = _sylvester(use.inputs[0], cotangent, use.name), use.outs[0]
    return [-(pulled @ x.mT + x.mT @ pulled), pulled]


SYLVESTER = lapack_primitive("sylvester", _sylvester_on_host, _sylvester_jvp, _sylvester_vjp)
ROOT = lapack_primitive("symmetric_root", _root_on_host, lambda use, da: [_sylvester(use.outs[0], da, use.name)])


def symmetric_root(a: Array, name: str) -> Array:
    return bind(ROOT, [(a + a.mT) / 2], (name,), (a.shape[-2:], a.dtype))[0]

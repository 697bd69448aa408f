"""The symmetric square root of a real covariance. Unlike its eigenvectors, it is smooth where eigenvalues repeat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.graph.schema import require_alike
from nuvec._frontend.arrays.array import Array
from nuvec.linalg import lapack
from nuvec.linalg.records import Saved, Use, like_last, routine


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
    return SYLVESTER(name, [root, b])[0]


def _sylvester_jvp(use: Use, d_root: Array | None, db: Array | None) -> Sequence[Array]:
    terms = [] if db is None else [db]
    terms += [] if d_root is None else [-(d_root @ use.outs[0] + use.outs[0] @ d_root)]
    return [_sylvester(use.inputs[0], sum(terms[1:], terms[0]), use.name)]


def _sylvester_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    pulled, x = _sylvester(use.inputs[0], cotangent, use.name), use.outs[0]
    return [-(pulled @ x.mT + x.mT @ pulled), pulled]


def _root_jvp(use: Use, da: Array) -> Sequence[Array]:
    return [_sylvester(use.outs[0], da, use.name)]


_SAVED = Saved(check=lambda *inputs: require_alike(inputs, "F"), called="symmetric_root")
SYLVESTER = routine(
    "sylvester", _sylvester_on_host, like_last, _sylvester_jvp, _sylvester_vjp, saved=_SAVED._replace(inputs=2)
)
ROOT = routine("symmetric_root", _root_on_host, like_last, _root_jvp, saved=_SAVED)


def symmetric_root(a: Array, name: str) -> Array:
    return ROOT(name, [(a + a.mT) / 2])[0]

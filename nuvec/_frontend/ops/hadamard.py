"""The Walsh-Hadamard transform, as products with small Hadamard matrices."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.elementwise import widen
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node

__all__ = ["hadamard_transform"]

_MAX_FACTOR = 64
_PAIR = np.array([[1, 1], [1, -1]], np.int8)


@cache
def _hadamard(size: int) -> NumpyArray:
    """Sylvester's matrix for a power of two, and one of Paley's for 12, 20 and 28."""
    if size.bit_count() == 1:
        return np.kron(_PAIR, _hadamard(size // 2)) if size > 1 else np.ones((1, 1), np.int8)
    prime = 19 if size == 20 else size // 2 - 1
    steps = np.arange(prime)
    signs = np.where(np.isin((steps - steps[:, None]) % prime, steps**2 % prime), 1, -1)
    core, identity = np.pad(signs, (1, 0), constant_values=1), np.eye(prime + 1, dtype=np.int8)
    if size == 20:
        return np.concatenate([core[:1], core[1:] * np.where(np.arange(size), 1, -1)])
    return np.asarray(np.kron(core - identity, _PAIR) + np.kron(identity, [[1, -1], [-1, -1]]))


@op
def hadamard_transform(x: ArrayLike, /, scale: float | None = None) -> Array:
    """The Walsh-Hadamard transform of the last axis, whose size is a power of two times 1, 12, 20 or 28.

    The default `scale` makes it orthonormal.

    >>> nv.hadamard_transform([1.0, 1.0, 1.0, 1.0])
    array([2., 0., 0., 0.], dtype=float32)
    """
    node = as_float(x)
    size = node.shape[-1] if node.ndim else 0
    factor = next((f for f in (1, 12, 20, 28) if size % f == 0 and (size // f).bit_count() == 1), None)
    if factor is None:
        raise InvalidValueError("", f"shape {node.shape} must end in a power of two times 1, 12, 20 or 28")
    values, left = wrap(widen(node)), size
    while left > 1:  # each product moves its axis to the end, so all of them restore the order
        factor = factor if left == size and factor > 1 else min(left, _MAX_FACTOR)
        matrix = wrap(as_node(_hadamard(factor).T, values.dtype, node.device))
        values, left = values.reshape(*node.shape[:-1], factor, size // factor).mT @ matrix, left // factor
    return values.reshape(node.shape).multiply(math.sqrt(1 / size) if scale is None else scale).astype(node.dtype)

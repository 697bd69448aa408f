"""Initialisers. Each gives a function from an array to a new array of that shape, and by default of that dtype.

>>> layer.weight.assign(nn.init.glorot_uniform()(layer.weight))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from nuvec import linalg, ops, random
from nuvec.arrays.arguments import as_dtype
from nuvec.arrays.array import Array, ArrayLike, Param
from nuvec.arrays.failures import errors_of, named_op
from nuvec.base.dtypes import DType, accumulator, is_float
from nuvec.base.errors import InvalidValueError
from nuvec.base.layout import Shape
from nuvec.nn.checks import fraction

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "normal",
    "orthogonal",
    "sparse",
    "uniform",
]

Initializer: TypeAlias = Callable[..., Array]


def fan_in_param(shape: Shape, fan_in: int, dtype: DType) -> Param:
    """How a layer's weight or bias starts: uniform within 1/sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in)
    return Param(random.uniform(-bound, bound, shape, accumulator(dtype)).astype(dtype))


def _initializer(name: str, dtype: Any, fill: Initializer) -> Initializer:
    """`fill` takes the shape and the dtype to compute in."""

    @named_op(name)
    def initialize(a: ArrayLike, *args: Any, **options: Any) -> Array:
        like = ops.asarray(a)
        wanted = as_dtype(dtype, like.dtype if is_float(like.dtype) else None)
        return fill(like.shape, accumulator(wanted), *args, **options).astype(wanted).to_device(like.device)

    return initialize


def constant(value: ArrayLike, dtype: Any = None) -> Initializer:
    """Every element is `value`."""
    return _initializer("constant", dtype, lambda shape, dtype: ops.full(shape, value, dtype))


def normal(mean: float = 0.0, std: float = 1.0, dtype: Any = None) -> Initializer:
    """Normal draws."""
    return _initializer("normal", dtype, lambda shape, dtype: random.normal(shape, dtype, mean, std))


def uniform(low: float = 0.0, high: float = 1.0, dtype: Any = None) -> Initializer:
    """Uniform draws from `low` to `high`."""
    return _initializer("uniform", dtype, lambda shape, dtype: random.uniform(low, high, shape, dtype))


def identity(dtype: Any = None) -> Initializer:
    """The identity, for a square matrix."""

    def fill(shape: Shape, dtype: DType) -> Array:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise InvalidValueError("", f"needs a square matrix, not shape {shape}")
        return ops.eye(shape[0], dtype=dtype)

    return _initializer("identity", dtype, fill)


def _fans(shape: Shape) -> dict[str, int]:
    """For a weight laid out as (out, *window, in)."""
    if len(shape) < 2:
        raise InvalidValueError("", f"needs a weight with at least two axes, not shape {shape}")
    return {"fan_in": math.prod(shape[1:]), "fan_out": math.prod(shape[:-1])}


def _centred(shape: Shape, dtype: DType, gain: float, fan: float, is_normal: bool) -> Array:
    std = gain / math.sqrt(fan or 1)
    if is_normal:
        return random.normal(shape, dtype, 0.0, std)
    return random.uniform(-math.sqrt(3) * std, math.sqrt(3) * std, shape, dtype)


def _glorot(name: str, dtype: Any, *, is_normal: bool) -> Initializer:
    def fill(shape: Shape, dtype: DType, gain: float = 1.0) -> Array:
        return _centred(shape, dtype, gain, sum(_fans(shape).values()) / 2, is_normal)

    return _initializer(name, dtype, fill)


def _he(name: str, dtype: Any, *, is_normal: bool) -> Initializer:
    def fill(shape: Shape, dtype: DType, mode: str = "fan_in", gain: float = math.sqrt(2)) -> Array:
        if mode not in ("fan_in", "fan_out"):
            raise InvalidValueError("", f'mode must be "fan_in" or "fan_out", not {mode!r}')
        return _centred(shape, dtype, gain, _fans(shape)[mode], is_normal)

    return _initializer(name, dtype, fill)


def glorot_normal(dtype: Any = None) -> Initializer:
    """Normal with deviation `gain * sqrt(2 / (fan_in + fan_out))`. The function takes `(a, gain=1.0)`."""
    return _glorot("glorot_normal", dtype, is_normal=True)


def glorot_uniform(dtype: Any = None) -> Initializer:
    """Uniform, with the deviation and arguments of `glorot_normal`."""
    return _glorot("glorot_uniform", dtype, is_normal=False)


def he_normal(dtype: Any = None) -> Initializer:
    """Normal with deviation `gain / sqrt(fan)`. The function takes `(a, mode="fan_in", gain=sqrt(2))`."""
    return _he("he_normal", dtype, is_normal=True)


def he_uniform(dtype: Any = None) -> Initializer:
    """Uniform, with the deviation and arguments of `he_normal`."""
    return _he("he_uniform", dtype, is_normal=False)


def sparse(sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: Any = None) -> Initializer:
    """A normal matrix, in each row of which a random share `sparsity` of the elements, rounded up, is zero."""
    with errors_of("sparse"):
        fraction(sparsity, "sparsity")

    def fill(shape: Shape, dtype: DType) -> Array:
        if len(shape) != 2:
            raise InvalidValueError("", f"needs a matrix, not shape {shape}")
        ranks = ops.argsort(random.uniform(shape=shape), axis=1)
        return ops.where(ranks < math.ceil(sparsity * shape[1]), 0, random.normal(shape, dtype, mean, std))

    return _initializer("sparse", dtype, fill)


def orthogonal(gain: float = 1.0, dtype: Any = None) -> Initializer:
    """`gain` times a random matrix with orthonormal rows or columns. Axes after the first count as one."""

    def fill(shape: Shape, dtype: DType) -> Array:
        rows, columns = shape[:1], _fans(shape)["fan_in"]
        q, r = linalg.qr(random.normal(sorted((*rows, columns), reverse=True), dtype))
        tall: Array = q * ops.where(
            ops.diagonal(r) < 0, -1, 1
        )  # else the factorisation's choice of signs biases the draw
        return gain * (tall if shape[0] >= columns else tall.T).reshape(shape)

    return _initializer("orthogonal", dtype, fill)

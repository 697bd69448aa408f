"""Initialisers. Each gives a function from an array to a new array of that shape, and by default of that dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from nuvec import linalg, random
from nuvec._core.base.dtypes import DType, accumulator, is_float
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec.nn.checks import finite_number, fraction

__all__ = [
    "constant", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "identity", "normal", "orthogonal",
    "sparse", "uniform",
]  # fmt: skip
__dir__ = __all__.copy

Initializer: TypeAlias = Callable[..., Array]


def fan_in_param(shape: Shape, fan_in: int, dtype: DType) -> Param:
    """How a layer's weight or bias starts: uniform within 1/sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in)
    return Param(random.uniform(-bound, bound, shape, accumulator(dtype)).astype(dtype))


def _initializer(name: str, dtype: Any, fill: Initializer, *settings: Any) -> Initializer:
    """`fill` takes the settings, the shape and the dtype to compute in. Unlike a closure, the result pickles."""
    with errors_of(name):
        return partial(_initialize, name, None if dtype is None else as_dtype(dtype), fill, settings)


def _initialize(
    name: str, dtype: Any, fill: Initializer, settings: tuple[Any, ...], a: ArrayLike, *args: Any, **options: Any
) -> Array:
    @named_op(name)
    def filled(**options: Any) -> Array:
        like = ops.asarray(a)
        wanted = as_dtype(dtype, like.dtype if is_float(like.dtype) else None)
        return fill(*settings, like.shape, accumulator(wanted), *args, **options).astype(wanted).to_device(like.device)

    return filled(**options)


def _constant(value: ArrayLike, shape: Shape, dtype: DType) -> Array:
    return ops.full(shape, value, dtype)


def constant(value: ArrayLike, dtype: Any = None) -> Initializer:
    """Every element is `value`.

    >>> nn.init.constant(0.5)(nv.zeros(2))
    array([0.5, 0.5], dtype=float32)
    """
    return _initializer("constant", dtype, _constant, value)


def _normal(mean: float, std: float, shape: Shape, dtype: DType) -> Array:
    return random.normal(shape, dtype, mean, std)


def normal(mean: float = 0.0, std: float = 1.0, dtype: Any = None) -> Initializer:
    """Normal draws.

    >>> nn.init.normal(std=0.02)(nv.zeros((2, 3))).shape
    (2, 3)
    """
    return _initializer("normal", dtype, _normal, mean, std)


def uniform(low: float = 0.0, high: float = 1.0, dtype: Any = None) -> Initializer:
    """Uniform draws from `low` to `high`.

    >>> nn.init.uniform(-1, 1, nv.float16)(nv.zeros(2)).dtype
    dtype('float16')
    """
    return _initializer("uniform", dtype, random.uniform, low, high)


def _identity(shape: Shape, dtype: DType) -> Array:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InvalidValueError("", f"needs a square matrix, not shape {shape}")
    return ops.eye(shape[0], dtype=dtype)


def identity(dtype: Any = None) -> Initializer:
    """The identity, for a square matrix.

    >>> nn.init.identity()(nv.zeros((2, 2)))
    array([[1., 0.],
           [0., 1.]], dtype=float32)
    """
    return _initializer("identity", dtype, _identity)


def _fans(shape: Shape) -> dict[str, int]:
    """For a weight laid out as (out, *window, in)."""
    if len(shape) < 2:
        raise InvalidValueError("", f"needs a weight with at least two axes, not shape {shape}")
    return {"fan_in": math.prod(shape[1:]), "fan_out": math.prod(shape[:-1])}


def _centred(shape: Shape, dtype: DType, gain: float, fan: float, is_normal: bool) -> Array:
    std = finite_number(gain, "gain") / math.sqrt(fan or 1)
    if is_normal:
        return random.normal(shape, dtype, 0.0, std)
    return random.uniform(-math.sqrt(3) * std, math.sqrt(3) * std, shape, dtype)


def _glorot(is_normal: bool, shape: Shape, dtype: DType, gain: float = 1.0) -> Array:
    return _centred(shape, dtype, gain, sum(_fans(shape).values()) / 2, is_normal)


def _he(is_normal: bool, shape: Shape, dtype: DType, mode: str = "fan_in", gain: float = math.sqrt(2)) -> Array:
    if mode not in ("fan_in", "fan_out"):
        raise InvalidValueError("", f'mode must be "fan_in" or "fan_out", not {mode!r}')
    return _centred(shape, dtype, gain, _fans(shape)[mode], is_normal)


def glorot_normal(dtype: Any = None) -> Initializer:
    """Normal with deviation `gain * sqrt(2 / (fan_in + fan_out))`. The function takes `(a, gain=1.0)`.

    >>> nn.init.glorot_normal()(nv.zeros((2, 3)), gain=2.0).shape
    (2, 3)
    """
    return _initializer("glorot_normal", dtype, _glorot, True)


def glorot_uniform(dtype: Any = None) -> Initializer:
    """Uniform, with the deviation and arguments of `glorot_normal`.

    >>> layer = nn.Linear(3, 2)
    >>> layer.weight.assign(nn.init.glorot_uniform()(layer.weight)).shape
    (2, 3)
    """
    return _initializer("glorot_uniform", dtype, _glorot, False)


def he_normal(dtype: Any = None) -> Initializer:
    """Normal with deviation `gain / sqrt(fan)`. The function takes `(a, mode="fan_in", gain=sqrt(2))`.

    >>> nn.init.he_normal()(nv.zeros((2, 3)), mode="fan_out").shape
    (2, 3)
    """
    return _initializer("he_normal", dtype, _he, True)


def he_uniform(dtype: Any = None) -> Initializer:
    """Uniform, with the deviation and arguments of `he_normal`.

    >>> nn.init.he_uniform()(nv.zeros((2, 3))).shape
    (2, 3)
    """
    return _initializer("he_uniform", dtype, _he, False)


def _sparse(sparsity: float, mean: float, std: float, shape: Shape, dtype: DType) -> Array:
    if len(shape) != 2:
        raise InvalidValueError("", f"needs a matrix, not shape {shape}")
    ranks = ops.argsort(random.uniform(shape=shape), axis=1)
    return ops.where(ranks < math.ceil(sparsity * shape[1]), 0, random.normal(shape, dtype, mean, std))


def sparse(sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: Any = None) -> Initializer:
    """A normal matrix, in each row of which a random share `sparsity` of the elements, rounded up, is zero.

    >>> nv.count_nonzero(nn.init.sparse(0.75)(nv.zeros((2, 4))), axis=1)
    array([1, 1], dtype=int64)
    """
    with errors_of("sparse"):
        return _initializer("sparse", dtype, _sparse, fraction(sparsity, "sparsity"), mean, std)


def _orthogonal(gain: float, shape: Shape, dtype: DType) -> Array:
    rows, columns = shape[:1], _fans(shape)["fan_in"]
    q, r = linalg.qr(random.normal(sorted((*rows, columns), reverse=True), dtype))
    tall = q * ops.where(ops.diagonal(r) < 0, -1, 1)  # else the factorisation's choice of signs biases the draw
    return ops.multiply(gain, tall if shape[0] >= columns else tall.T).reshape(shape)


def orthogonal(gain: float = 1.0, dtype: Any = None) -> Initializer:
    """`gain` times a random matrix with orthonormal rows or columns. Axes after the first count as one.

    >>> q = nn.init.orthogonal()(nv.zeros((2, 3)))
    >>> nv.allclose(q @ q.T, nv.eye(2), atol=1e-5)
    array(True, dtype=bool)
    """
    return _initializer("orthogonal", dtype, _orthogonal, gain)

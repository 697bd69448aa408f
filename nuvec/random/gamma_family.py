"""Gamma draws, and those made from them. They work in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nuvec._core.base.dtypes import DType, float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import ShapeLike, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import impure_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.scalars import marking
from nuvec._frontend.transforms.custom import custom_function
from nuvec._frontend.transforms.loops import while_loop
from nuvec.random.distributions import checked, first_accepted, keys_for, normal, open_unit, parameters
from nuvec.random.keys import split

_LARGE_SHAPE = 1e4  # from here on the series for the gradient is long, and an expansion good to about 1e-6


def _by_rejection(a: Array, key: Array) -> Array:
    """The logarithm of a draw, by Marsaglia and Tsang's method (2000). Below 1 it draws for `a + 1` and scales down."""
    d = ops.where(a < 1, a + 1, a) - 1 / 3

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        z = normal(a.shape, float64, key=first)
        step = z / (3 * ops.sqrt(d))
        log_cube = 3 * ops.log1p(ops.maximum(step, -1))
        return log_cube, ops.log(open_unit(second, a)) < z * z / 2 + d * (log_cube - ops.expm1(log_cube))

    for_loop, for_scale = split(key)
    scaling = ops.where(a < 1, ops.log(open_unit(for_scale, a)) / a, 0)
    return ops.log(d) + first_accepted(propose, for_loop, a) + scaling


def _log_slope(a: Array, log_x: Array) -> Array:
    """How a draw's logarithm moves with `a` if its quantile stays, from the series of the incomplete gamma function."""
    is_large, x = a >= _LARGE_SHAPE, ops.exp(log_x)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        moved, term, digamma, total = state
        total = total + ops.where(term > 1e-18, term * (digamma - log_x), 0)
        return moved + 1, ops.where(term > 1e-18, term * x / moved, 0), digamma + 1 / moved, total

    start = a + 1, (~is_large).astype(float64), ops.digamma(a + 1), ops.zeros_like(a)
    series: Array = while_loop(lambda state: ops.any(state[1] > 0), step, start)[3]
    excess = x / a - 1
    return ops.where(is_large, (1 + excess / 2 - (excess * excess - 1 / a) / 6) / x, series / a)


@custom_function
def following_shape(a: Array, log_x: Array) -> Array:
    return log_x


following_shape.jvp(lambda primals, tangents: tangents[0] * _log_slope(primals[0], following_shape(*primals)))
following_shape.vjp(lambda primals, cotangent, log_x: (cotangent * _log_slope(primals[0], log_x), None))


def _log_gammas(name: str, values: Sequence[ArrayLike], shape: Any, key: Any, *, halved: bool = False) -> list[Array]:
    """The logarithms of independent draws, one array for each shape parameter."""
    rule = "its parameters must be finite and above 0"
    alphas = checked(name, values, shape, key, lambda x: (x > 0) & (x < math.inf), rule)
    alphas = [a / 2 for a in alphas] if halved else alphas
    pairs = zip(alphas, keys_for(key, alphas[0], len(alphas)), strict=True)
    return [following_shape(a, _by_rejection(wrap(stop_gradient(a._read())), own)) for a, own in pairs]


def _result_dtype(values: Sequence[ArrayLike], dtype: Any) -> DType:
    return parameters(values, None, dtype, None)[0].dtype


@marking
@impure_op
def gamma(a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Gamma floats with shape parameter `a` and scale 1.

    >>> nv.random.gamma([0.5, 2.0]).shape
    (2,)
    """
    result = _result_dtype((a,), dtype)
    return ops.exp(_log_gammas("gamma", (a,), shape, key)[0]).astype(result)


@marking
@impure_op
def beta(a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Beta floats with shape parameters `a` and `b`.

    >>> nv.random.beta(2.0, 5.0, shape=(3,)).shape
    (3,)
    """
    result, (first, second) = _result_dtype((a, b), dtype), _log_gammas("beta", (a, b), shape, key)
    return ops.sigmoid(first - second).astype(result)


@marking
@impure_op
def dirichlet(alpha: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Vectors that add up to 1, along a last axis like that of `alpha`. `shape` is that of the other axes.

    >>> nv.random.dirichlet([1.0, 2.0, 3.0], shape=(5,)).shape
    (5, 3)
    """
    result, own = _result_dtype((alpha,), dtype), as_node(alpha).shape
    if not own:
        raise InvalidValueError("", "alpha needs at least one axis")
    (logs,) = _log_gammas("dirichlet", (alpha,), own if shape is None else (*as_shape(shape), own[-1]), key)
    return ops.softmax(logs).astype(result)


@marking
@impure_op
def chisquare(df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Chi-squared floats with `df` degrees of freedom.

    >>> nv.random.chisquare(4, shape=(3,)).shape
    (3,)
    """
    result = _result_dtype((df,), dtype)
    return (2 * ops.exp(_log_gammas("chisquare", (df,), shape, key, halved=True)[0])).astype(result)


@marking
@impure_op
def t(df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Floats of Student's t distribution with `df` degrees of freedom.

    >>> nv.random.t(4, shape=(3,)).shape
    (3,)
    """
    result, freedom = _result_dtype((df,), dtype), wrap(parameters((df,), shape, float64, key)[0])
    first, second = keys_for(key, freedom, 2)
    (logs,) = _log_gammas("t", (df,), shape, first, halved=True)
    return (normal(logs.shape, float64, key=second) * ops.sqrt(freedom / 2) * ops.exp(-logs / 2)).astype(result)

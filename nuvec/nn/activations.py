"""Activation functions. At a kink, the derivative is PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from nuvec import ops
from nuvec.arrays.arguments import as_axis
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_float
from nuvec.base.errors import InvalidValueError
from nuvec.nn.checks import widened

P = ParamSpec("P")


def _activation(formula: Callable[Concatenate[Array, P], Array]) -> Callable[Concatenate[ArrayLike, P], Array]:
    """An op on floats from its formula. Half floats are rounded once, at the end."""

    @functools.wraps(formula)
    def activation(x: ArrayLike, *args: P.args, **options: P.kwargs) -> Array:
        value = wrap(as_float(x))
        wide = widened(value)
        result = formula(wide, *args, **options)
        return result if wide is value else result.astype(value.dtype)

    return op(activation)  # type: ignore[return-value]


@op
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. Its derivative at 0 is 0."""
    value = ops.asarray(x)
    return ops.where(value <= 0, 0, value)


@op
def relu2(x: ArrayLike) -> Array:
    """The square of `relu`."""
    return ops.square(relu(x))


@op
def relu6(x: ArrayLike) -> Array:
    """`x` clipped to between 0 and 6."""
    return hard_tanh(x, 0, 6)


@op
def hard_tanh(x: ArrayLike, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """`x` clipped to between `min_val` and `max_val`."""
    value = ops.asarray(x)
    return ops.where(value <= min_val, min_val, ops.where(value >= max_val, max_val, value))


@_activation
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x` above 0, else `negative_slope * x`."""
    return ops.where(x > 0, x, negative_slope * x)


@op
def prelu(x: ArrayLike, alpha: ArrayLike) -> Array:
    """`x` above 0, else `alpha * x`."""
    value = wrap(as_float(x))
    return ops.where(value > 0, value, value * alpha)


@_activation
def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, else `alpha * (exp(x) - 1)`."""
    return ops.where(x > 0, x, alpha * ops.expm1(x))


@_activation
def celu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, else `alpha * (exp(x / alpha) - 1)`."""
    return ops.where(x > 0, x, alpha * ops.expm1(x / alpha))


@_activation
def selu(x: Array) -> Array:
    """The scaled `elu` that keeps a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_activation
def gelu(x: Array) -> Array:
    """`x` times the normal distribution function at `x`."""
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


@_activation
def gelu_approx(x: Array) -> Array:
    """The approximation of `gelu` by tanh."""
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@_activation
def gelu_fast_approx(x: Array) -> Array:
    """`x * sigmoid(1.702 * x)`, a coarser approximation of `gelu`."""
    return x * ops.sigmoid(1.702 * x)


@_activation
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * ops.sigmoid(x)


@_activation
def hardswish(x: Array) -> Array:
    """`x * relu6(x + 3) / 6`."""
    return x * relu6(x + 3) / 6


@_activation
def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * ops.tanh(softplus(x))


@_activation
def softplus(x: Array) -> Array:
    """`log(1 + exp(x))` without overflow."""
    return ops.logaddexp(x, 0)


@_activation
def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))` without underflow."""
    return -softplus(-x)


@_activation
def softsign(x: Array) -> Array:
    """`x / (1 + abs(x))`."""
    return x / (1 + ops.abs(x))


@_activation
def softshrink(x: Array, lambd: float = 0.5) -> Array:
    """`x` moved towards 0 by `lambd`, and no further."""
    return ops.where(ops.abs(x) <= lambd, 0, x - lambd * ops.sign(x))


@_activation
def hard_shrink(x: Array, lambd: float = 0.5) -> Array:
    """0 where `abs(x) <= lambd`, else `x`."""
    return ops.where(ops.abs(x) <= lambd, 0, x)


@op
def step(x: ArrayLike, threshold: float = 0.0) -> Array:
    """1 where `x >= threshold`, else 0, in the dtype of `x`."""
    value = ops.asarray(x)
    return (value >= threshold).astype(value.dtype)


@_activation
def glu(x: Array, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    if x.shape[as_axis(axis, x.ndim)] % 2:
        raise InvalidValueError("", f"axis {axis} must have an even size, but the shape is {x.shape}")
    value, gate = ops.split(x, 2, axis)
    return value * ops.sigmoid(gate)


@_activation
def softmin(x: Array, axis: int = -1) -> Array:
    """`softmax(-x)`."""
    return ops.softmax(-x, axis)

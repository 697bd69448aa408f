"""Activation functions. At a kink, the derivative is PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axis
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import Op, op
from nuvec._frontend.arrays.operands import as_float
from nuvec.nn.checks import widened

__all__ = [
    "celu", "elu", "gelu", "gelu_approx", "gelu_fast_approx", "glu", "hard_shrink", "hard_tanh", "hardswish",
    "leaky_relu", "log_sigmoid", "mish", "prelu", "relu", "relu2", "relu6", "selu", "silu", "softmin", "softplus",
    "softshrink", "softsign", "step",
]  # fmt: skip

P = ParamSpec("P")

_SATURATED = 1000.0  # beyond it, every gate is exactly 0 or 1, in float64 too


def _activation(formula: Callable[Concatenate[Array, P], Array]) -> Op[Concatenate[ArrayLike, P], Array]:
    """An op on floats from its formula. Half floats are rounded once, at the end."""

    @functools.wraps(formula)
    def activation(x: ArrayLike, *args: P.args, **options: P.kwargs) -> Array:
        value = wrap(as_float(x))
        wide = widened(value)
        result = formula(wide, *args, **options)
        return result if wide is value else result.astype(value.dtype)

    return op(activation)


def _gated(x: Array, gate: Callable[[Array], Array]) -> Array:
    """`x * gate(x)`. An infinite `x` must not meet the gate's 0, or its slope's."""
    low = ops.where(x < -_SATURATED, -_SATURATED, x)
    return low * gate(ops.where(low > _SATURATED, _SATURATED, low))


@op
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. Its derivative at 0 is 0.

    >>> nn.relu([-1.0, 2.0])
    array([0., 2.], dtype=float32)
    """
    value = ops.asarray(x)
    return ops.where(value <= 0, 0, value)


@op
def relu2(x: ArrayLike) -> Array:
    """The square of `relu`.

    >>> nn.relu2([-1.0, 3.0])
    array([0., 9.], dtype=float32)
    """
    return ops.square(relu(x))


@op
def relu6(x: ArrayLike) -> Array:
    """`x` clipped to between 0 and 6.

    >>> nn.relu6([-1.0, 7.0])
    array([0., 6.], dtype=float32)
    """
    return hard_tanh(x, 0, 6)


@op
def hard_tanh(x: ArrayLike, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """`x` clipped to between `min_val` and `max_val`.

    >>> nn.hard_tanh([-2.0, 0.5])
    array([-1. ,  0.5], dtype=float32)
    """
    value = ops.asarray(x)
    return ops.where(ops.less_equal(value, min_val), min_val, ops.where(ops.less_equal(max_val, value), max_val, value))


@_activation
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x` above 0, else `negative_slope * x`.

    >>> nn.leaky_relu([-1.0, 2.0], 0.25)
    array([-0.25,  2.  ], dtype=float32)
    """
    return ops.where(x > 0, x, ops.multiply(negative_slope, x))


@op
def prelu(x: ArrayLike, alpha: ArrayLike) -> Array:
    """`x` above 0, else `alpha * x`.

    >>> nn.prelu([-1.0, -1.0], [0.5, 2.0])
    array([-0.5, -2. ], dtype=float32)
    """
    value = wrap(as_float(x))
    return ops.where(value > 0, value, ops.multiply(value, alpha))


@_activation
def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, else `alpha * (exp(x) - 1)`.

    >>> nn.elu([-20.0, 2.0])
    array([-1.,  2.], dtype=float32)
    """
    return ops.where(x > 0, x, ops.multiply(alpha, ops.expm1(x)))


@_activation
def celu(x: Array, alpha: float = 1.0) -> Array:
    """`x` above 0, else `alpha * (exp(x / alpha) - 1)`.

    >>> nn.celu([-50.0, 2.0], alpha=2.0)
    array([-2.,  2.], dtype=float32)
    """
    return ops.where(x > 0, x, ops.multiply(alpha, ops.expm1(ops.divide(x, alpha))))


@_activation
def selu(x: Array) -> Array:
    """The scaled `elu` that keeps a mean of 0 and a variance of 1.

    >>> nn.selu([0.0, 1.0])
    array([0.      , 1.050701], dtype=float32)
    """
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_activation
def gelu(x: Array) -> Array:
    """`x` times the normal distribution function at `x`.

    >>> nn.gelu([0.0, 1.0])
    array([0.       , 0.8413447], dtype=float32)
    """
    return _gated(x, lambda x: 0.5 * ops.erfc(x * -math.sqrt(0.5)))  # 1 + erf would cancel below 0


@_activation
def gelu_approx(x: Array) -> Array:
    """The approximation of `gelu` by tanh.

    >>> nn.gelu_approx([0.0, 1.0])
    array([0.      , 0.841192], dtype=float32)
    """
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel below 0.
    return _gated(x, lambda x: ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


@_activation
def gelu_fast_approx(x: Array) -> Array:
    """`x * sigmoid(1.702 * x)`, a coarser approximation of `gelu`.

    >>> nn.gelu_fast_approx([0.0, 1.0])
    array([0.        , 0.84579575], dtype=float32)
    """
    return _gated(x, lambda x: ops.sigmoid(1.702 * x))


@_activation
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`.

    >>> nn.silu([0.0, 1.0])
    array([0.       , 0.7310586], dtype=float32)
    """
    return _gated(x, ops.sigmoid)


@_activation
def hardswish(x: Array) -> Array:
    """`x * relu6(x + 3) / 6`.

    >>> nn.hardswish([1.5, 4.0])
    array([1.125, 4.   ], dtype=float32)
    """
    return _gated(x, lambda x: relu6(x + 3) / 6)


@_activation
def mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`.

    >>> nn.mish([0.0, 1.0])
    array([0.        , 0.86509836], dtype=float32)
    """
    return _gated(x, lambda x: ops.tanh(softplus(x)))


@_activation
def softplus(x: Array) -> Array:
    """`log(1 + exp(x))` without overflow.

    >>> nn.softplus([-1000.0, 1000.0])
    array([   0., 1000.], dtype=float32)
    """
    return ops.logaddexp(x, 0)


@_activation
def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))` without underflow.

    >>> nn.log_sigmoid([-500.0, -200.0])
    array([-500., -200.], dtype=float32)
    """
    return -softplus(-x)


@_activation
def softsign(x: Array) -> Array:
    """`x / (1 + abs(x))`.

    >>> nn.softsign([-1.0, 3.0])
    array([-0.5 ,  0.75], dtype=float32)
    """
    size, sign = ops.abs(x), ops.sign(x)
    part = ops.where(size > 1, sign, x) / (1 + size)  # far out, the quotient rule for x / (1 + size) would cancel
    return ops.where(size > 1, sign - part, part)


@_activation
def softshrink(x: Array, lambd: float = 0.5) -> Array:
    """`x` moved towards 0 by `lambd`, and no further.

    >>> nn.softshrink([0.25, 2.0])
    array([0. , 1.5], dtype=float32)
    """
    return ops.where(ops.less_equal(ops.abs(x), lambd), 0, x - lambd * ops.sign(x))


@_activation
def hard_shrink(x: Array, lambd: float = 0.5) -> Array:
    """0 where `abs(x) <= lambd`, else `x`.

    >>> nn.hard_shrink([0.25, 2.0])
    array([0., 2.], dtype=float32)
    """
    return ops.where(ops.less_equal(ops.abs(x), lambd), 0, x)


@op
def step(x: ArrayLike, threshold: float = 0.0) -> Array:
    """1 where `x >= threshold`, else 0, in the dtype of `x`.

    >>> nn.step([-1.0, 2.0])
    array([0., 1.], dtype=float32)
    """
    value = ops.asarray(x)
    return ops.greater_equal(value, threshold).astype(value.dtype)


@_activation
def glu(x: Array, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second.

    >>> nn.glu([4.0, 0.0])
    array([2.], dtype=float32)
    """
    if x.shape[as_axis(axis, x.ndim)] % 2:
        raise InvalidValueError("", f"axis {axis} must have an even size, but the shape is {x.shape}")
    value, gate = ops.split(x, 2, axis)
    return value * ops.sigmoid(gate)


@_activation
def softmin(x: Array, axis: int = -1) -> Array:
    """`softmax(-x)`.

    >>> nn.softmin([0.0, nv.inf])
    array([1., 0.], dtype=float32)
    """
    return ops.softmax(-x, axis)

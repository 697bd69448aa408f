"""Layers that bring their input to zero mean and unit variance. Features are on the last axis.

They compute in float32 for half floats, and give NaN where the squares of the input leave that range.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import DType, accumulator, promote
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._core.control.modes import by_mode, in_fixed_mode
from nuvec._core.graph.variables import is_variable, use
from nuvec._core.primitives.elementwise import fma
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import Axes
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op, op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.arrays.trainable import plain
from nuvec._frontend.ops.promotion import operands, real_only
from nuvec._frontend.ops.squares import inverse_deviation
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import (
    float_dtype,
    fraction,
    layer_input,
    positive_size,
    require_features,
    require_unstacked,
    widened,
)
from nuvec.nn.module import Module


def _input(x: ArrayLike, features: int, like: Array | None) -> Array:
    value = wrap(real_only(as_float(layer_input(x, like))))
    require_features(value, features)
    return value


def _moments(x: Array, mean: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """A constant centre, the variance, and the mean's distance from the centre.

    The distance is zero, but has the mean's derivatives, which thus need no pass over `x` of their own.
    """
    average = mean(x)
    centre = stop_gradient(average)
    return centre, mean(ops.square(x - centre)) - ops.square(average - centre), average - centre


def _over_features(x: Array) -> Array:
    return ops.mean(x, -1, keepdims=True)


def _over_positions(x: Array) -> Array:
    return ops.mean(x, tuple(range(1, x.ndim - 1)), keepdims=True)


def _output(normal: Array, x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    """Scaled and shifted, and rounded to the dtype of the input and the parameters."""
    dtype = _result_dtype(x, weight, bias)
    normal = normal if weight is None else normal * weight
    return (normal if bias is None else normal + bias).astype(dtype)


def _result_dtype(x: Array, *params: Array | None) -> DType:
    dtype = x.dtype
    for param in params:
        if param is not None:
            require_unstacked(param, 1)
            dtype = promote(dtype, param.dtype)
    return dtype


def _by_moments(
    norm: GroupNorm | InstanceNorm | BatchNorm, x: Array, centre: Array, variance: Array, distance: ArrayLike = 0
) -> Array:
    """Many positions share these moments, so they join the parameters before they meet `x`."""
    dtype, gain = _result_dtype(x, norm.weight, norm.bias), inverse_deviation(widened(variance), norm.eps)
    gain = gain if norm.weight is None else gain * norm.weight
    shift = ops.subtract(0 if norm.bias is None else norm.bias, gain * distance)
    return _multiply_add(widened(x) - centre, gain, shift).astype(dtype)


@op
def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    return wrap(fma(*operands((a, b, c), "f")))


def layer_normalized(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    wide = widened(x)
    centred = wide - _over_features(wide)
    return _output(centred * inverse_deviation(_over_features(ops.square(centred)), eps), x, weight, bias)


def rms_normalized(x: Array, weight: Array | None, eps: float | None) -> Array:
    wide = widened(x)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    return _output(wide * inverse_deviation(_over_features(ops.square(wide)), eps), x, weight)


def _weight_and_bias(dims: int, dtype: DType, affine: bool) -> tuple[Param, Param] | tuple[None, None]:
    return (Param(ops.ones(dims, dtype)), Param(ops.zeros(dims, dtype))) if affine else (None, None)


@define
class LayerNorm(Module):
    """Normalizes over the last axis, then applies `weight` and `bias`.

    >>> nn.LayerNorm(2, eps=0.0)([1.0, 3.0])
    array([-1.,  1.], dtype=float32)
    """

    weight: Param | None
    bias: Param | None
    dims: int = field(skip=True)
    eps: float = field(skip=True)

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True, *, dtype: Any = None
    ) -> None:
        with errors_of("LayerNorm"):
            self.dims, self.eps, dtype = positive_size(dims, "dims"), fraction(eps, "eps"), float_dtype(dtype)
        self.weight = Param(ops.ones(dims, dtype)) if affine else None
        self.bias = Param(ops.zeros(dims, dtype)) if affine and bias else None

    @named_op("LayerNorm")
    def __call__(self, x: ArrayLike) -> Array:
        return layer_normalized(_input(x, self.dims, self.weight), self.weight, self.bias, self.eps)


@define
class RMSNorm(Module):
    """Divides by the root mean square over the last axis, then applies `weight`.

    `eps` defaults to the machine epsilon of the dtype that it computes in.

    >>> nn.RMSNorm(2, eps=0.0)([2.0, -2.0])
    array([ 1., -1.], dtype=float32)
    """

    weight: Param
    dims: int = field(skip=True)
    eps: float | None = field(skip=True)

    def __init__(self, dims: int, eps: float | None = None, *, dtype: Any = None) -> None:
        with errors_of("RMSNorm"):
            self.dims, self.eps = positive_size(dims, "dims"), None if eps is None else fraction(eps, "eps")
            self.weight = Param(ops.ones(dims, float_dtype(dtype)))

    @named_op("RMSNorm")
    def __call__(self, x: ArrayLike) -> Array:
        return rms_normalized(_input(x, self.dims, self.weight), self.weight, self.eps)


@define
class GroupNorm(Module):
    """Normalizes each example of (batch, ..., dims) over all its positions and each group of features.

    A group is a run of neighbours, or every `num_groups`-th feature with `pytorch_compatible=False`.

    >>> nn.GroupNorm(2, 4, eps=0.0)([[1.0, 3.0, 10.0, 14.0]])
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """

    weight: Param | None
    bias: Param | None
    num_groups: int = field(skip=True)
    dims: int = field(skip=True)
    eps: float = field(skip=True)
    pytorch_compatible: bool = field(skip=True)

    def __init__(
        self,
        num_groups: int,
        dims: int,
        eps: float = 1e-5,
        affine: bool = True,
        pytorch_compatible: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        with errors_of("GroupNorm"):
            self.num_groups, self.dims = positive_size(num_groups, "num_groups"), positive_size(dims, "dims")
            if dims % num_groups:
                raise InvalidValueError("", f"dims, {dims}, must be a multiple of num_groups, {num_groups}")
            self.eps, self.pytorch_compatible = fraction(eps, "eps"), bool(pytorch_compatible)
            self.weight, self.bias = _weight_and_bias(dims, float_dtype(dtype), affine)

    @named_op("GroupNorm")
    def __call__(self, x: ArrayLike) -> Array:
        value = _input(x, self.dims, self.weight)
        if value.ndim < 2:
            raise InvalidValueError("", f"the input needs a batch axis, but its shape is {value.shape}")
        return _by_moments(self, value, *_moments(widened(value), self._group_mean))

    def _group_mean(self, x: Array) -> Array:
        """Only the means per feature are split into groups, so that the passes over `x` keep its long rows."""
        means, groups = _over_positions(x), (self.num_groups, self.dims // self.num_groups)
        split, within = (groups, 2) if self.pytorch_compatible else (groups[::-1], 1)
        grouped = means.reshape(x.shape[0], *split)
        return ops.broadcast_to(ops.mean(grouped, within, keepdims=True), grouped.shape).reshape(means.shape)


@define
class InstanceNorm(Module):
    """Normalizes each feature of each example of (batch, ..., dims) over its positions.

    >>> nn.InstanceNorm(3)(nv.ones((8, 5, 5, 3))).shape
    (8, 5, 5, 3)
    """

    weight: Param | None
    bias: Param | None
    dims: int = field(skip=True)
    eps: float = field(skip=True)

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False, *, dtype: Any = None) -> None:
        with errors_of("InstanceNorm"):
            self.dims, self.eps = positive_size(dims, "dims"), fraction(eps, "eps")
            self.weight, self.bias = _weight_and_bias(dims, float_dtype(dtype), affine)

    @named_op("InstanceNorm")
    def __call__(self, x: ArrayLike) -> Array:
        value = _input(x, self.dims, self.weight)
        if value.ndim < 3:
            raise InvalidValueError("", f"the input needs axes for batch and position, but its shape is {value.shape}")
        return _by_moments(self, value, *_moments(widened(value), _over_positions))


@define
class BatchNorm(Module):
    """Normalizes each feature over all other axes, then applies `weight` and `bias`.

    Training uses the batch's statistics, and moves the running ones towards them by `momentum`; evaluation uses the
    running ones. Those are at least float32.

    >>> norm = nn.BatchNorm(1, eps=0.0)
    >>> norm([[1.0], [3.0]]).ravel()
    array([-1.,  1.], dtype=float32)
    >>> norm.running_mean
    array([0.2], dtype=float32)
    """

    weight: Param | None
    bias: Param | None
    running_mean: Array | None
    running_var: Array | None
    num_features: int = field(skip=True)
    eps: float = field(skip=True)
    momentum: float = field(skip=True)
    _statistics = "running_mean", "running_var"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        with errors_of("BatchNorm"):
            self.num_features, dtype = positive_size(num_features, "num_features"), float_dtype(dtype)
            self.eps, self.momentum = fraction(eps, "eps"), fraction(momentum, "momentum")
        self.weight, self.bias = _weight_and_bias(num_features, dtype, affine)
        self.running_mean = ops.zeros(num_features, accumulator(dtype)) if track_running_stats else None
        self.running_var = ops.ones(num_features, accumulator(dtype)) if track_running_stats else None

    @named_op("BatchNorm")
    def __call__(self, x: ArrayLike) -> Array:
        value = _input(x, self.num_features, self.running_mean if self.weight is None else self.weight)
        if self.running_mean is None or self.running_var is None:
            return self._by_batch(value)[0]
        running = self.running_mean, self.running_var
        if is_variable(value._read()) and value.size > self.num_features and not context.scopes:
            return self._in_both_modes(value, running)
        if self.training:
            result, *seen = self._by_batch(value)
            move_towards(running, self.momentum, *stop_gradient(seen))
        else:
            result = _by_moments(self, value, *running)
        return wrap(in_fixed_mode(self.training, result._read()))

    def _by_batch(self, value: Array) -> tuple[Array, Array, Array]:
        """The result, and the batch's mean and unbiased variance."""
        wide, count, axes = widened(value), value.size // self.num_features, tuple(range(value.ndim - 1))
        if count < 2:
            problem = f"batch statistics need at least two values per feature, but the input's shape is {value.shape}"
            raise InvalidValueError("", f"{problem}; pass a larger batch, or call eval() to use the running ones")
        mean, variance, distance = _moments(wide, lambda x: ops.mean(x, axes))
        return _by_moments(self, value, mean, variance, distance), mean, variance * (count / (count - 1))

    def _in_both_modes(self, value: Array, running: tuple[Array, Array]) -> Array:
        """In a graph of variables, whose `forward()` reads and moves the running statistics anew."""
        trained, *seen = self._by_batch(value)
        evaluated = _by_moments(self, value, *(wrap(use(x, plain(x._read()))) for x in running))
        result = by_mode(self.training, trained._read(), evaluated._read())
        result.own_meta().on_forward = running, self.momentum, [x._read() for x in seen]
        if self.training:
            move_towards(running, self.momentum, *(wrap(plain(x._read())) for x in seen))
        return wrap(result)


def move_towards(running: tuple[Array, Array], momentum: float, *seen: Array) -> None:
    """A feature that overflowed is left alone, as the optimizer skips that step; the batch's result shows the NaN."""
    is_finite = ops.isfinite(seen[1])
    for average, statistic in zip(running, seen, strict=True):
        old = widened(wrap(plain(average._read())))  # and it stays wide, if a conversion of the whole tree narrowed it
        moved = ((1 - momentum) * old + momentum * statistic).astype(old.dtype)
        average._write(ops.where(is_finite, moved, old)._read())


@op
def normalize(x: ArrayLike, p: float = 2.0, axis: Axes = -1, eps: float = 1e-12) -> Array:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is more. PyTorch's default axis is 1.

    >>> nn.normalize([[3.0, 4.0], [0.0, 0.0]])
    array([[0.6, 0.8],
           [0. , 0. ]], dtype=float32)
    """
    value = wrap(as_float(x))
    wide = widened(value)
    length = imported("nuvec.linalg").vector_norm(wide, axis=axis, keepdims=True, ord=p)
    return ops.divide(wide, ops.maximum(length, fraction(eps, "eps"))).astype(value.dtype)

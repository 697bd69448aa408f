"""Rotary positions."""

from __future__ import annotations

from nuvec._core.base.dtypes import accumulator, float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import finite_number, positive_size
from nuvec.nn.module import Module


@define
class RoPE(Module):
    """Rotates pairs among the first `dims` features by angles that grow with the position, the last axis but one.

    Feature i pairs with i + dims / 2, or with its neighbour if `traditional`. Pair i turns by
    `position * scale * base ** (-2 * i / dims)`.

    >>> nn.RoPE(2)([[1.0, 0.0]], offset=1)
    array([[0.5403023 , 0.84147096]], dtype=float32)
    """

    dims: int = field(skip=True)
    traditional: bool = field(skip=True)
    base: float = field(skip=True)
    scale: float = field(skip=True)

    def __init__(self, dims: int, traditional: bool = False, base: float = 10000, scale: float = 1.0) -> None:
        with errors_of("RoPE"):
            self.dims, self.traditional = positive_size(dims, "dims"), bool(traditional)
            self.base, self.scale = finite_number(base, "base"), finite_number(scale, "scale")
        if self.dims % 2 or not base > 0:
            raise InvalidValueError("RoPE", f"dims must be even and base positive, not {dims} and {base}")

    @named_op("RoPE")
    def __call__(self, x: ArrayLike, offset: ArrayLike = 0) -> Array:
        """`offset` is the first token's position: a number or an array, which may have one for each batch row."""
        value, half = wrap(as_float(x)), self.dims // 2
        first = ops.asarray(offset, device=value.device)
        if value.ndim < 2 or value.shape[-1] < self.dims:
            raise InvalidValueError("", f"needs shape (..., tokens, at least {self.dims}), not {value.shape}")
        if first.shape not in ((), (1,), value.shape[:-2][:1]):
            raise InvalidValueError("", f"an offset of shape {first.shape} does not fit the batch of {value.shape}")
        first = first.reshape(first.size, *(1,) * (value.ndim - 1))
        positions = (first + ops.arange(value.shape[-2], device=value.device)[:, None]).astype(float64)
        exponents = ops.arange(half, device=value.device).astype(float64) / -half
        angles = positions * self.scale * ops.power(self.base, exponents)  # float32 is off by 0.004 at token 100,000
        working = accumulator(value.dtype)
        cos, sin, wide = ops.cos(angles).astype(working), ops.sin(angles).astype(working), value.astype(working)
        pairs = (slice(0, self.dims, 2), slice(1, self.dims, 2))
        a, b = (wide[..., part] for part in (pairs if self.traditional else (slice(half), slice(half, self.dims))))
        turned = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.traditional else -2)
        turned = turned.reshape(*value.shape[:-1], self.dims).astype(value.dtype)
        return turned if self.dims == value.shape[-1] else ops.concatenate([turned, value[..., self.dims :]], -1)

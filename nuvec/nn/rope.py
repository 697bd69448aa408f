"""Rotary positions."""

from __future__ import annotations

import math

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
    `position * scale / base ** (2 * i / dims)`, or by `position * scale / freqs[i]` as in MLX. `freqs` are settings,
    not weights.

    >>> nn.RoPE(2)([[1.0, 0.0]], offset=1)
    array([[0.5403023 , 0.84147096]], dtype=float32)
    """

    dims: int = field(skip=True)
    traditional: bool = field(skip=True)
    base: float = field(skip=True)
    scale: float = field(skip=True)
    freqs: tuple[float, ...] | None = field(skip=True, default=None, repr=False)

    def __init__(
        self,
        dims: int,
        traditional: bool = False,
        base: float = 10000,
        scale: float = 1.0,
        *,
        freqs: ArrayLike | None = None,
    ) -> None:
        with errors_of("RoPE"):
            self.dims, self.traditional = even_dims(dims), bool(traditional)
            self.base, self.scale = positive_base(base), finite_number(scale, "scale")
            if freqs is not None:
                self.freqs = tuple(_checked_freqs(freqs, self.dims).tolist())
                if not all(divisor > 0 for divisor in self.freqs):
                    raise InvalidValueError("", "freqs divide the position, so they must be above 0")

    @named_op("RoPE")
    def __call__(self, x: ArrayLike, offset: ArrayLike = 0, *, positions: ArrayLike | None = None) -> Array:
        """`offset` is the first token's position: a number or an array, which may have one for each batch row.

        `positions`, of shape (tokens,) or (batch, tokens), gives each token its own, and `offset` is added to them.
        """
        return rotated(x, self.dims, self.traditional, self.base, self.scale, offset, self.freqs, positions)


def even_dims(dims: int) -> int:
    if (count := positive_size(dims, "dims")) % 2:
        raise InvalidValueError("", f"dims must be even, not {dims}")
    return count


def positive_base(base: float | None) -> float:
    if (number := finite_number(base, "base")) <= 0:
        raise InvalidValueError("", f"base must be positive, not {base}")
    return number


def _checked_freqs(freqs: ArrayLike, dims: int, like: Array | None = None) -> Array:
    divisors = ops.asarray(freqs, float64, device=None if like is None else like.device)
    if divisors.shape != (dims // 2,):
        raise InvalidValueError("", f"freqs needs one number for each of {dims // 2} pairs, not shape {divisors.shape}")
    return divisors


def _positions(x: Array, offset: ArrayLike, positions: ArrayLike | None) -> Array:
    """In float64, and shaped to broadcast against `x`. In float32, the angles are off by 0.004 at token 100,000."""
    first, tokens, batch = ops.asarray(offset, device=x.device), x.shape[-2], x.shape[:-2][:1]
    if first.shape not in ((), (1,), batch):
        problem = f"an offset of shape {first.shape} does not fit the batch of {x.shape}"
        raise InvalidValueError("", f"{problem}; pass positions= for one for each token")
    own = ops.arange(tokens, device=x.device) if positions is None else ops.asarray(positions, float64, device=x.device)
    if own.shape not in ((tokens,), (1, tokens), (*batch, tokens)):
        raise InvalidValueError("", f"positions of shape {own.shape} do not fit the batch and tokens of {x.shape}")
    rows = (math.prod(own.shape[:-1]), *(1,) * (x.ndim - 3)) if batch else ()
    return (first.reshape(first.size, *(1,) * (x.ndim - 1)) + own.reshape(*rows, tokens, 1)).astype(float64)


def rotated(
    x: ArrayLike,
    dims: int,
    traditional: bool,
    base: float,
    scale: float,
    offset: ArrayLike,
    freqs: ArrayLike | None,
    positions: ArrayLike | None,
) -> Array:
    value, half = wrap(as_float(x)), dims // 2
    if value.ndim < 2 or value.shape[-1] < dims:
        raise InvalidValueError("", f"needs shape (..., tokens, at least {dims}), not {value.shape}")
    steps = _positions(value, offset, positions) * scale
    if freqs is None:
        angles = steps * ops.power(base, ops.arange(half, device=value.device).astype(float64) / -half)
    else:
        angles = steps / _checked_freqs(freqs, dims, value)
    working = accumulator(value.dtype)
    cos, sin, wide = ops.cos(angles).astype(working), ops.sin(angles).astype(working), value.astype(working)
    pairs = (slice(0, dims, 2), slice(1, dims, 2)) if traditional else (slice(half), slice(half, dims))
    a, b = (wide[..., part] for part in pairs)
    turned = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if traditional else -2)
    turned = turned.reshape(*value.shape[:-1], dims).astype(value.dtype)
    return turned if dims == value.shape[-1] else ops.concatenate([turned, value[..., dims:]], -1)

"""Position encodings without parameters."""

from __future__ import annotations

import math
from typing import Any

from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import finite_number, float_dtype, positive_size, widened
from nuvec.nn.module import Module


@define
class SinusoidalPositionalEncoding(Module):
    """Adds a last axis to positions: their sines and then cosines at frequencies from `max_freq` down to `min_freq`.

    `scale` defaults to `sqrt(2 / dims)`. With `full_turns`, frequencies are in turns rather than radians.

    >>> nn.SinusoidalPositionalEncoding(4, scale=1.0)(0)
    array([0., 0., 1., 1.], dtype=float32)
    """

    dims: int = field(skip=True)
    min_freq: float = field(skip=True)
    max_freq: float = field(skip=True)
    scale: float = field(skip=True)
    cos_first: bool = field(skip=True)
    full_turns: bool = field(skip=True)
    dtype: Any = field(skip=True)

    def __init__(
        self,
        dims: int,
        min_freq: float = 0.0001,
        max_freq: float = 1.0,
        scale: float | None = None,
        cos_first: bool = False,
        full_turns: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        with errors_of("SinusoidalPositionalEncoding"):
            self.dims, self.dtype = positive_size(dims, "dims"), None if dtype is None else float_dtype(dtype)
            self.min_freq, self.max_freq = finite_number(min_freq, "min_freq"), finite_number(max_freq, "max_freq")
            if dims % 2 or min(min_freq, max_freq) <= 0:
                raise InvalidValueError("", f"needs even dims and frequencies above 0, not {dims, min_freq, max_freq}")
            self.scale = math.sqrt(2 / dims) if scale is None else finite_number(scale, "scale")
        self.cos_first, self.full_turns = bool(cos_first), bool(full_turns)

    @named_op("SinusoidalPositionalEncoding")
    def __call__(self, x: ArrayLike) -> Array:
        dtype, count = as_dtype(self.dtype, as_float(x).dtype), self.dims // 2
        wide = wrap(as_node(x, float64))  # in float32, the angles are off by 0.004 at position 100,000
        steps = ops.arange(count, dtype=float64, device=wide.device) / max(count - 1, 1)
        frequencies = self.max_freq * (self.min_freq / self.max_freq) ** steps * (math.tau if self.full_turns else 1)
        angles = wide[..., None] * frequencies
        waves = [ops.cos(angles), ops.sin(angles)] if self.cos_first else [ops.sin(angles), ops.cos(angles)]
        return (ops.concat(waves, axis=-1) * self.scale).astype(dtype)


@define
class ALiBi(Module):
    """Lowers attention scores (..., heads, queries, keys) by each head's slope times the distance of query and key.

    The first query is at position `offset`, which may be traced. `mask` is added, or if bool, true where keys are seen.

    >>> nn.ALiBi()(nv.zeros((8, 1, 3)))[0]
    array([[ 0. , -0.5, -1. ]], dtype=float32)
    """

    @named_op("ALiBi")
    def __call__(self, attention_scores: ArrayLike, offset: ArrayLike = 0, mask: ArrayLike | None = None) -> Array:
        scores = wrap(as_float(attention_scores))
        if scores.ndim < 3:
            raise InvalidValueError("", f"scores must be (..., heads, queries, keys), but have shape {scores.shape}")
        wide, (heads, queries, keys), device = widened(scores), scores.shape[-3:], scores.device
        distance = ops.abs(ops.arange(queries, device=device).add(offset)[:, None] - ops.arange(keys, device=device))
        result = wide - _slopes(ops.arange(heads, device=device)).astype(wide.dtype)[:, None, None] * distance
        if mask is not None:
            given = ops.asarray(mask, device=device)
            result = ops.where(given, result, -math.inf) if given.dtype.kind == "b" else result + given
        return result.astype(scores.dtype)


def _slopes(heads: Array) -> Array:
    """A geometric run down to 2**-8 for a power of two of the heads. The others fall halfway between its first ones."""
    whole = 1 << max(heads.size.bit_length() - 1, 0)
    rank = heads.astype(float64)
    return 2.0 ** (ops.where(heads < whole, rank + 1, rank - whole + 0.5) * (-8 / whole))

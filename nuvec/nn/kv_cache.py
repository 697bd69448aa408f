"""The keys and values of the tokens so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._backends.host_memory import untouched_zeros
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import DType, int64
from nuvec._core.base.errors import Failure, InvalidIndexError, InvalidValueError, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import deferred
from nuvec._core.graph.node import host_data
from nuvec._core.primitives.elementwise import check
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.transforms.compiling.compiled import compile_mut, without_retrace_warning
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.blockwise import padded_length
from nuvec.nn.checks import float_dtype, positive_size


class CacheFullError(InvalidIndexError, ValueError):
    """More tokens were written than a cache has room for."""


@without_retrace_warning
@compile_mut
def _write(arrays: Sequence[Array], parts: Sequence[Array], start: Array) -> None:
    """Compiled, so that the write is in place even when the caller is uncompiled."""
    for whole, part in zip(arrays, parts, strict=True):
        if start.ndim:
            rows, steps = (ops.arange(size, device=start.device) for size in (len(part), part.shape[2]))
            places = whole.at[rows[:, None], :, start[:, None] + steps]
            whole.assign(places.set(part.astype(whole.dtype).swapaxes(1, 2)))
        else:
            whole.assign(ops.dynamic_update_slice(whole, part, (0, 0, start, 0)))


def _empty(shape: Shape, dtype: DType, device: Any) -> Array:
    """On the CPU, the unfilled part of a cache takes no memory."""
    zeros = ops.zeros(shape, dtype, device=device)
    is_plain = zeros.device is CPU and not context.scopes
    return wrap(host_data(untouched_zeros(shape, dtype), dtype)) if is_plain else zeros


@define
class KVCache:
    """Room for the keys and values of `capacity` tokens, of which the first `offset` are filled.

    Its shapes never change and `offset` is an array, so a step is traced once. A write does not copy it, uncompiled or
    in the state of `nv.compile_mut`. `keys` and `values` are (batch, heads, at least `capacity`, head_dims).

    With `offset_per_row`, `offset` has shape (batch,), so that the rows may hold texts of different lengths.

    >>> cache = nn.KVCache(batch_size=1, num_heads=2, capacity=8, head_dims=4)
    >>> cache.append(nv.ones((1, 2, 3, 4)), nv.ones((1, 2, 3, 4)))
    >>> cache.offset
    array(3, dtype=int64)
    """

    keys: Array
    values: Array
    offset: Array
    capacity: int = field(skip=True)

    def __init__(
        self,
        batch_size: int,
        num_heads: int,
        capacity: int,
        head_dims: int,
        value_head_dims: int | None = None,
        *,
        offset_per_row: bool = False,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        with errors_of("KVCache"):
            self.capacity = positive_size(capacity, "capacity")
            rows = positive_size(batch_size, "batch_size"), positive_size(num_heads, "num_heads")
            widths = head_dims, head_dims if value_head_dims is None else value_head_dims
            shapes = [(*rows, padded_length(self.capacity), positive_size(width, "head_dims")) for width in widths]
            self.keys, self.values = (_empty(shape, float_dtype(dtype), device) for shape in shapes)
        self.offset = ops.zeros(rows[:1] if offset_per_row else (), int64, device=device)

    def append(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Write keys and values of shape (batch, heads, tokens, head_dims) at `offset`, and move it past them.

        If they do not fit, it raises an `IndexError` and changes nothing.
        """
        new = [ops.asarray(x, device=self.keys.device) for x in (keys, values)]
        count = new[0].shape[-2] if new[0].ndim > 1 else 0
        for name, part, whole in zip(("keys", "values"), new, (self.keys, self.values), strict=True):
            if part.shape != (wanted := (*whole.shape[:-2], count, whole.shape[-1])):
                raise InvalidValueError("KVCache", f"it takes {name} of shape {wanted}, not {part.shape}")
        if self.offset.shape not in ((), self.keys.shape[:1]):
            raise InvalidValueError("KVCache", f"offset needs shape () or ({len(self.keys)},), not {self.offset.shape}")
        if count > self.capacity:
            raise CacheFullError("KVCache", f"the cache is full at {self.capacity} tokens, and cannot take {count}")
        problem = (
            "the cache is full: it holds {{}} of {} tokens, and cannot take {} more; make a larger one, or reset it"
        )
        failure = Failure(CacheFullError, "KVCache", deferred(problem.format, self.capacity, count), user_line())
        fits = (self.offset >= 0) & (self.offset <= self.capacity - count)
        if not (fits._is_traced() or fits.all()):  # before anything changes
            raise failure.error(self.offset.ravel()[fits.argmin()].item())
        start = wrap(check(ops.where(fits, self.offset, 0)._read(), fits._read(), self.offset._read(), failure))
        _write((self.keys, self.values), new, start)
        self.offset.assign(start + count)

    def reset(self) -> None:
        """Forget all tokens."""
        for array in (self.keys, self.values, self.offset):
            array.assign(0)

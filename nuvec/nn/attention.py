"""Attention, as a function and as a layer."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from nuvec._core.base.checks import require_callable
from nuvec._core.base.dtypes import accumulator, bool_, is_float
from nuvec._core.base.errors import Failure, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.primitives.elementwise import check
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, impure_op, named_op
from nuvec._frontend.arrays.operands import as_float, common_shape, promoted
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.blockwise import Arrays, Visible, running_sums
from nuvec.nn.checks import float_dtype, fraction, positive_size
from nuvec.nn.dropout import Dropout
from nuvec.nn.fused_attention import fused_sums
from nuvec.nn.kv_cache import KVCache
from nuvec.nn.linear import Linear
from nuvec.nn.module import Module
from nuvec.nn.rope import RoPE


@impure_op
def scaled_dot_product_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    mask: ArrayLike | str | None = None,
    causal: bool = False,
    window: int | None = None,
    dropout: float | Dropout = 0.0,
    cache: KVCache | None = None,
    sinks: ArrayLike | None = None,
) -> Array:
    """`softmax(scale * q @ k.mT + mask) @ v` for shapes (..., heads, tokens, dims), in memory linear in the tokens.

    `scale` defaults to `1 / sqrt(dims)`. `k` and `v` may have fewer heads, each serving a group of query heads.
    `mask` broadcasts to (..., heads, queries, keys), and is added, or is bool and true where a key counts. With
    `mask="causal"`, or `causal=True` beside a mask, the queries are the last tokens and see no later key. A query that
    sees no key gives zeros. With a `cache`, `k` and `v` are appended to it, and the queries see all that it holds.

    With a sliding `window`, a query sees only keys that are fewer places from its own. `dropout` is the probability of
    dropping each weight, or a `Dropout` layer, which drops them in training only. `sinks` has a score for each head,
    which takes part in every softmax, as a key whose value is zero would.

    With a cache, a mask's columns stand for its first places, and must cover the filled ones. 16-bit floats are
    computed in float32. A weight below about 1e-37 of its row's largest (1e-307 in float64) counts as zero.

    >>> zeros, values = nv.zeros((2, 1)), nv.array([[2.0], [4.0]])
    >>> nn.scaled_dot_product_attention(zeros, zeros, values, mask="causal")
    array([[2.],
           [3.]], dtype=float32)
    """
    queries, keys, values = (wrap(as_float(wrap(x))) for x in promoted((q, k, v)))
    batch, dtype = _batch_shape(queries, keys, values), queries.dtype
    if not is_float(dtype):
        raise InvalidTypeError("", f"needs real numbers, not {dtype}")
    if isinstance(mask, str):
        if mask != "causal":
            raise InvalidValueError("", f"the mask must be an array or 'causal', not {mask!r}")
        mask, causal = None, True
    _check_cache(cache)
    window = None if window is None else positive_size(window, "window")
    dropper = dropout if isinstance(dropout, Dropout) else Dropout(fraction(dropout, "dropout")) if dropout else None
    count, length = queries.shape[-2], keys.shape[-2]
    allowed = None if mask is None else _checked_mask(mask, queries, (*batch, count), None if cache else length)
    queries = queries.astype(accumulator(dtype))
    sinks = None if sinks is None else ops.asarray(sinks, device=queries.device).astype(queries.dtype)
    if sinks is not None and sinks.shape != batch[-1:]:
        raise InvalidValueError("", f"sinks needs shape {batch[-1:]}, with one for each head, not {sinks.shape}")
    factor = 1 / math.sqrt(max(queries.shape[-1], 1)) if scale is None else scale
    queries = ops.broadcast_to(queries.multiply(factor).astype(queries.dtype), (*batch, *queries.shape[-2:]))
    visible = Visible(length, bool(causal), window, allowed)
    if cache is not None:
        visible = _with_cache(visible, cache)
        cache.append(keys, values)
        keys, values = cache.keys, cache.values
    if 0 in (*batch, count, keys.shape[-2]):
        return ops.zeros((*batch, count, values.shape[-1]), dtype, device=queries.device)
    if window and window >= count + keys.shape[-2]:
        visible = visible._replace(window=None)
    grouped = partial(_grouped, batch=batch, groups=keys.shape[-3] if keys.ndim > 2 else 1)
    (queries, keys, values), visible = map(grouped, (queries, keys, values)), Visible(*map(grouped, visible))
    top, total, _ = sums = fused_sums(queries, keys, values, visible)
    result = _mean(sums)
    if dropper is not None:
        result = dropper._dropped(result, lambda _: _mean(running_sums(queries, keys, values, visible, dropper.p)))
    if sinks is not None:
        result = result * ops.sigmoid(top - grouped(sinks[..., None, None]) + ops.log(ops.where(total == 0, 1, total)))
    return result.reshape(*batch, count, values.shape[-1]).astype(dtype)


def _mean(sums: Arrays) -> Array:
    _, total, result = sums
    return (result + 0.0) / ops.where(total == 0, 1, total)  # a masked block may or may not have turned -0.0 to 0.0


def _check_cache(cache: Any) -> None:
    if not isinstance(cache, KVCache | None):
        raise InvalidTypeError("", f"cache must be an nn.KVCache, not a {type(cache).__name__}")


def _batch_shape(q: Array, k: Array, v: Array) -> Shape:
    """The result's axes up to the heads."""
    if min(q.ndim, k.ndim) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1]:
        shared = k.shape[:-2]
        if shared and q.ndim > 2 and shared[-1] and q.shape[-3] % shared[-1] == 0:
            shared = (*shared[:-1], 1)
        try:
            return common_shape(q.shape[:-2], shared)
        except ValueError:
            pass
    wanted = "(..., heads, queries, dims), (..., kv_heads, keys, dims) and (..., kv_heads, keys, value_dims)"
    problem = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    raise InvalidValueError("", f"{problem}, but need {wanted}, where kv_heads divides heads")


def _checked_mask(mask: ArrayLike, q: Array, rows: Shape, keys: int | None) -> Array:
    found = ops.asarray(mask, device=q.device)
    if found.dtype is not bool_ and not is_float(found.dtype):
        raise InvalidTypeError("", f"the mask must be bool, or floats to add, not {found.dtype}")
    wanted = (*rows, math.prod(found.shape[-1:]) if keys is None else keys)
    shape = (1,) * (len(wanted) - found.ndim) + found.shape
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in zip(shape, wanted, strict=True)):
        raise InvalidValueError("", f"a mask of shape {found.shape} does not broadcast to the scores' {wanted}")
    return (found if found.dtype is bool_ else found.astype(accumulator(q.dtype))).reshape(shape)


def _with_cache(visible: Visible, cache: KVCache) -> Visible:
    """A mask's columns stand for the first places of the cache, and must cover the filled ones."""
    length, mask, room = cache.offset + visible.length, visible.mask, cache.keys.shape[-2]
    if mask is not None and (width := mask.shape[-1]) > 1:
        problem = f"the mask covers {width} keys, but the cache has {{}} with the new ones"
        failure = Failure(InvalidValueError, "scaled_dot_product_attention", problem, user_line())
        covers = ops.minimum(length, cache.capacity) <= width
        if not (covers._is_traced() or covers.all()):
            raise failure.error(length.max().item())
        length, mask = wrap(check(length._read(), covers._read(), length._read(), failure)), mask[..., :room]
    return visible._replace(length=length.reshape(-1, 1, 1, 1), mask=mask)


def _grouped(x: Any, batch: Shape, groups: int) -> Any:
    """An array with all axes of the batch, and its heads as two: the groups, and the heads of each."""
    if not isinstance(x, Array):
        return x
    *outer, heads, rows, columns = (1,) * (max(len(batch), 1) + 2 - x.ndim) + x.shape
    return x.reshape(*outer, min(heads, groups), max(heads // groups, 1), rows, columns)


@define
class MultiHeadAttention(Module):
    """Projects inputs of shape (..., tokens, features), attends with `num_heads` heads, and projects the result.

    With `num_kv_heads`, groups of heads share their keys and values. `rope` rotates the queries and keys. `window`
    and `dropout` are as in `scaled_dot_product_attention`.

    >>> nn.MultiHeadAttention(16, num_heads=4)(nv.ones((2, 5, 16)), mask="causal").shape
    (2, 5, 16)
    """

    query_proj: Linear
    key_proj: Linear
    value_proj: Linear
    out_proj: Linear
    rope: RoPE | None
    num_heads: int = field(skip=True)
    num_kv_heads: int = field(skip=True)
    head_dims: tuple[int, int] = field(skip=True, repr=False)  # of keys and of values
    window: int | None = field(skip=True, default=None)
    dropout: Dropout | None = None

    def __init__(
        self,
        dims: int,
        num_heads: int,
        query_input_dims: int | None = None,
        key_input_dims: int | None = None,
        value_input_dims: int | None = None,
        value_dims: int | None = None,
        value_output_dims: int | None = None,
        bias: bool = False,
        *,
        num_kv_heads: int | None = None,
        rope: RoPE | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        dtype: Any = None,
    ) -> None:
        with errors_of("MultiHeadAttention"):
            dims, heads = positive_size(dims, "dims"), positive_size(num_heads, "num_heads")
            shared = heads if num_kv_heads is None else positive_size(num_kv_heads, "num_kv_heads")
            value_dims, dtype = positive_size(value_dims or dims, "value_dims"), float_dtype(dtype)
            if dims % heads or value_dims % heads:
                raise InvalidValueError("", f"{heads} heads must divide dims {dims} and value_dims {value_dims}")
            if rope is not None:
                require_callable(rope, what="rope")
            if heads % shared:
                raise InvalidValueError("", f"num_kv_heads {shared} must divide num_heads {heads}")
            self.window = None if window is None else positive_size(window, "window")
            self.dropout = Dropout(dropout) if fraction(dropout, "dropout") else None
        self.num_heads, self.num_kv_heads, self.rope = heads, shared, rope
        self.head_dims = dims // heads, value_dims // heads
        key_input_dims = key_input_dims or dims
        self.query_proj = Linear(query_input_dims or dims, dims, bias, dtype=dtype)
        self.key_proj = Linear(key_input_dims, shared * self.head_dims[0], bias, dtype=dtype)
        self.value_proj = Linear(value_input_dims or key_input_dims, shared * self.head_dims[1], bias, dtype=dtype)
        self.out_proj = Linear(value_dims, value_output_dims or dims, bias, dtype=dtype)

    @named_op("MultiHeadAttention")
    def __call__(
        self,
        queries: ArrayLike,
        keys: ArrayLike | None = None,
        values: ArrayLike | None = None,
        mask: ArrayLike | str | None = None,
        cache: KVCache | None = None,
        *,
        causal: bool = False,
    ) -> Array:
        """`keys` default to the queries and `values` to the keys. The rest is as in `scaled_dot_product_attention`."""
        _check_cache(cache)
        keys = queries if keys is None else keys
        q = _split_heads(self.query_proj(queries), self.num_heads)
        k = _split_heads(self.key_proj(keys), self.num_kv_heads)
        v = _split_heads(self.value_proj(keys if values is None else values), self.num_kv_heads)
        if self.rope is not None:
            q, k = (self.rope(x, 0 if cache is None else cache.offset) for x in (q, k))
        heads = scaled_dot_product_attention(
            q, k, v, mask=mask, causal=causal, window=self.window, dropout=self.dropout or 0.0, cache=cache
        )
        heads = ops.moveaxis(heads, -3, -2)
        return self.out_proj(heads.reshape(*heads.shape[:-2], self.num_heads * heads.shape[-1]))

    def make_cache(self, batch_size: int, capacity: int) -> KVCache:
        """An empty cache for this layer, in the dtype and on the device of its weights.

        >>> nn.MultiHeadAttention(16, num_heads=4).make_cache(batch_size=2, capacity=10).keys.shape
        (2, 4, 10, 4)
        """
        weight = next(x for x in self.key_proj.parameters().values() if is_float(x.dtype))
        sizes = batch_size, self.num_kv_heads, capacity, *self.head_dims
        return KVCache(*sizes, dtype=weight.dtype, device=weight.device)

    @staticmethod
    def create_additive_causal_mask(N: int, dtype: Any = None) -> Array:
        """An (N, N) mask that is -inf above the diagonal. `mask="causal"` does the same with less work.

        >>> nn.MultiHeadAttention.create_additive_causal_mask(2)
        array([[  0., -inf],
               [  0.,   0.]], dtype=float32)
        """
        places = ops.arange(N)
        return ops.where(places[:, None] < places, -np.inf, ops.zeros((), float_dtype(dtype)))


def _split_heads(x: Array, heads: int) -> Array:
    if x.ndim < 2:
        raise InvalidValueError("", "an input needs shape (..., tokens, features), but has one axis")
    return ops.moveaxis(x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads), -2, -3)

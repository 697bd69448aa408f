"""Transformer layers and stacks, on inputs of shape (..., tokens, dims).

A mask is what `MultiHeadAttention` takes: None, "causal", bools that are true where a key is seen, or floats to add.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from nuvec._core.base.checks import require_callable
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.limits import require_arrays
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.transforms.custom import checkpoint as checkpointed
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.activations import relu
from nuvec.nn.attention import MultiHeadAttention
from nuvec.nn.checks import layer_input, positive_size
from nuvec.nn.dropout import Dropout
from nuvec.nn.kv_cache import KVCache
from nuvec.nn.linear import Linear
from nuvec.nn.module import Module
from nuvec.nn.normalization import LayerNorm

Activation: TypeAlias = Callable[[Array], Array]
Mask: TypeAlias = ArrayLike | str | None


def _residual(x: ArrayLike, norm: LayerNorm, norm_first: bool, *branch: Activation) -> Array:
    """`x` plus what the functions of `branch` make of it, normalized before the branch or after the sum."""
    with errors_of("Transformer"):
        value = x if isinstance(x, Array) else layer_input(x, norm.weight)
    change = norm(value) if norm_first else value
    for function in branch:
        change = function(change)
    return value + change if norm_first else norm(value + change)


def _feed_forward(dims: int, mlp_dims: int | None, activation: Any, dtype: Any) -> tuple[Linear, Activation, Linear]:
    if not callable(activation):
        raise InvalidTypeError("Transformer", f"activation must be a function such as nn.gelu, not {activation!r}")
    width = mlp_dims or 4 * dims
    return Linear(dims, width, dtype=dtype), activation, Linear(width, dims, dtype=dtype)


@define
class TransformerEncoderLayer(Module):
    """Self-attention and a two-layer MLP, by default `4 * dims` wide, each with a residual and a `LayerNorm`.

    >>> nn.TransformerEncoderLayer(16, num_heads=4)(nv.ones((2, 5, 16)), mask="causal").shape
    (2, 5, 16)
    """

    attention: MultiHeadAttention
    ln1: LayerNorm
    ln2: LayerNorm
    linear1: Linear
    linear2: Linear
    dropout1: Dropout
    dropout2: Dropout
    activation: Activation
    norm_first: bool = field(skip=True)

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        norm_first: bool = True,
        *,
        bias: bool = False,
        dtype: Any = None,
    ) -> None:
        self.attention = MultiHeadAttention(dims, num_heads, bias=bias, dtype=dtype)
        self.ln1, self.ln2 = (LayerNorm(dims, dtype=dtype) for _ in range(2))
        self.linear1, self.activation, self.linear2 = _feed_forward(dims, mlp_dims, activation, dtype)
        self.dropout1, self.dropout2, self.norm_first = Dropout(dropout), Dropout(dropout), bool(norm_first)

    def __call__(self, x: ArrayLike, mask: Mask = None, cache: KVCache | None = None) -> Array:
        x = _residual(x, self.ln1, self.norm_first, lambda y: self.attention(y, y, y, mask, cache), self.dropout1)
        return _residual(x, self.ln2, self.norm_first, self.linear1, self.activation, self.dropout2, self.linear2)


@define
class TransformerDecoderLayer(Module):
    """As `TransformerEncoderLayer`, with attention to `memory` between the two parts.

    >>> nn.TransformerDecoderLayer(16, num_heads=4)(nv.ones((2, 5, 16)), memory=nv.ones((2, 7, 16))).shape
    (2, 5, 16)
    """

    self_attention: MultiHeadAttention
    cross_attention: MultiHeadAttention
    ln1: LayerNorm
    ln2: LayerNorm
    ln3: LayerNorm
    linear1: Linear
    linear2: Linear
    dropout1: Dropout
    dropout2: Dropout
    dropout3: Dropout
    activation: Activation
    norm_first: bool = field(skip=True)

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        norm_first: bool = True,
        *,
        bias: bool = False,
        dtype: Any = None,
    ) -> None:
        self.self_attention = MultiHeadAttention(dims, num_heads, bias=bias, dtype=dtype)
        self.cross_attention = MultiHeadAttention(dims, num_heads, bias=bias, dtype=dtype)
        self.ln1, self.ln2, self.ln3 = (LayerNorm(dims, dtype=dtype) for _ in range(3))
        self.linear1, self.activation, self.linear2 = _feed_forward(dims, mlp_dims, activation, dtype)
        self.dropout1, self.dropout2, self.dropout3 = (Dropout(dropout) for _ in range(3))
        self.norm_first = bool(norm_first)

    def __call__(
        self,
        x: ArrayLike,
        memory: ArrayLike,
        x_mask: Mask = None,
        memory_mask: Mask = None,
        cache: KVCache | None = None,
    ) -> Array:
        first = self.norm_first
        x = _residual(x, self.ln1, first, lambda y: self.self_attention(y, y, y, x_mask, cache), self.dropout1)
        x = _residual(x, self.ln2, first, lambda y: self.cross_attention(y, memory, memory, memory_mask), self.dropout2)
        return _residual(x, self.ln3, first, self.linear1, self.activation, self.dropout3, self.linear2)


def _call(layer: Callable[..., Array], *inputs: Any) -> Array:
    return layer(*inputs)


@define(init=False)
class _Stack(Module):
    layers: list[Any]
    ln: LayerNorm
    checkpoint: bool = field(skip=True)
    _layer: ClassVar[Callable[..., Module]]

    def __init__(
        self,
        num_layers: int,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        norm_first: bool = True,
        checkpoint: bool = False,
        *,
        bias: bool = False,
        dtype: Any = None,
    ) -> None:
        with errors_of(type(self).__name__):
            count = positive_size(num_layers, "num_layers")
            require_arrays(count)
        settings = dims, num_heads, mlp_dims, dropout, activation, norm_first
        self.layers = [type(self)._layer(*settings, bias=bias, dtype=dtype) for _ in range(count)]
        self.ln, self.checkpoint = LayerNorm(dims, dtype=dtype), bool(checkpoint)

    def _run(self, x: ArrayLike, caches: Sequence[KVCache] | None, *others: Any) -> Array:
        if caches is not None and not (isinstance(caches, list | tuple) and len(caches) == len(self.layers)):
            raise InvalidTypeError(type(self).__name__, f"cache must be a list of {len(self.layers)}; see make_cache")
        call = checkpointed(_call) if self.checkpoint else _call
        for number, layer in enumerate(self.layers):
            x = call(layer, x, *others, *([] if caches is None else [caches[number]]))
        return self.ln(x)


@define(init=False)
class TransformerEncoder(_Stack):
    """`num_layers` of `TransformerEncoderLayer` and a `LayerNorm`. `checkpoint` has gradients redo each layer.

    >>> nn.TransformerEncoder(2, dims=16, num_heads=4)(nv.ones((2, 5, 16))).shape
    (2, 5, 16)
    """

    _layer = TransformerEncoderLayer

    def __call__(self, x: ArrayLike, mask: Mask = None, cache: Sequence[KVCache] | None = None) -> Array:
        return self._run(x, cache, mask)

    def make_cache(self, batch_size: int, capacity: int) -> list[KVCache]:
        """An empty cache for each layer."""
        return [layer.attention.make_cache(batch_size, capacity) for layer in self.layers]


@define(init=False)
class TransformerDecoder(_Stack):
    """As `TransformerEncoder`, of `TransformerDecoderLayer`.

    >>> nn.TransformerDecoder(2, dims=16, num_heads=4)(nv.ones((2, 5, 16)), nv.ones((2, 7, 16))).shape
    (2, 5, 16)
    """

    _layer = TransformerDecoderLayer

    def __call__(
        self,
        x: ArrayLike,
        memory: ArrayLike,
        x_mask: Mask = None,
        memory_mask: Mask = None,
        cache: Sequence[KVCache] | None = None,
    ) -> Array:
        return self._run(x, cache, memory, x_mask, memory_mask)

    def make_cache(self, batch_size: int, capacity: int) -> list[KVCache]:
        """An empty cache for each layer's self-attention."""
        return [layer.self_attention.make_cache(batch_size, capacity) for layer in self.layers]


@define
class Transformer(Module):
    """An encoder for `src`, and a decoder for `tgt` that attends to the encoder's result.

    >>> nn.Transformer(16, 4, 1, 1)(nv.ones((2, 7, 16)), nv.ones((2, 5, 16)), tgt_mask="causal").shape
    (2, 5, 16)
    """

    encoder: Callable[..., Array]
    decoder: Callable[..., Array]

    def __init__(
        self,
        dims: int = 512,
        num_heads: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        custom_encoder: Callable[..., Array] | None = None,
        custom_decoder: Callable[..., Array] | None = None,
        norm_first: bool = True,
        checkpoint: bool = False,
        *,
        bias: bool = False,
        dtype: Any = None,
    ) -> None:
        for custom in filter(None, (custom_encoder, custom_decoder)):
            require_callable(custom, "Transformer", what="a custom encoder or decoder")
        settings = dims, num_heads, mlp_dims, dropout, activation, norm_first, checkpoint
        self.encoder = custom_encoder or TransformerEncoder(num_encoder_layers, *settings, bias=bias, dtype=dtype)
        self.decoder = custom_decoder or TransformerDecoder(num_decoder_layers, *settings, bias=bias, dtype=dtype)

    def __call__(
        self, src: ArrayLike, tgt: ArrayLike, src_mask: Mask = None, tgt_mask: Mask = None, memory_mask: Mask = None
    ) -> Array:
        return self.decoder(tgt, self.encoder(src, src_mask), tgt_mask, memory_mask)

"""Llama, Mistral and Qwen, from nuvec's layers. The fields have the names of Hugging Face's tensors."""

from dataclasses import dataclass

import nuvec as nv
from nuvec import nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    dims: int
    mlp_dims: int
    heads: int
    kv_heads: int
    head_dims: int
    windows: tuple  # for each layer, how many of the latest tokens it sees, or None for all
    context: int
    eps: float
    rope_freqs: tuple  # the position is divided by these
    rope_traditional: bool = False
    is_tied: bool = True
    has_qk_norm: bool = False
    biased: frozenset = frozenset()  # the names of the projections that have a bias

    def linear(self, name, inputs, outputs):
        return nn.Linear(inputs, outputs, bias=name in self.biased)


def project(layer, x):
    """A quantised layer is fastest on the half floats of its scales, and one in bfloat16 on those."""
    if hasattr(layer, "scales"):
        x = x.astype(layer.scales.dtype)
    elif layer.weight.dtype == nv.bfloat16:
        x = x.astype(nv.bfloat16)
    return layer(x).astype(nv.float32)


@nv.define
class Attention(nn.Module):
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    q_norm: nn.Module
    k_norm: nn.Module
    rope: nn.RoPE
    head_dims: int = nv.field(skip=True)
    window: int | None = nv.field(skip=True)

    def __init__(self, config, window):
        self.head_dims, self.window = config.head_dims, window
        self.q_proj = config.linear("q_proj", config.dims, config.heads * config.head_dims)
        self.k_proj = config.linear("k_proj", config.dims, config.kv_heads * config.head_dims)
        self.v_proj = config.linear("v_proj", config.dims, config.kv_heads * config.head_dims)
        self.o_proj = config.linear("o_proj", config.heads * config.head_dims, config.dims)
        norm = nn.RMSNorm if config.has_qk_norm else nn.Identity
        self.q_norm, self.k_norm = norm(config.head_dims, config.eps), norm(config.head_dims, config.eps)
        self.rope = nn.RoPE(2 * len(config.rope_freqs), config.rope_traditional, freqs=config.rope_freqs)

    def __call__(self, x, cache=None):
        batch, tokens, _ = x.shape
        q, k, v = (
            project(layer, x).reshape(batch, tokens, -1, self.head_dims).transpose(0, 2, 1, 3)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        offset = 0 if cache is None else cache.offset
        q, k = self.rope(self.q_norm(q), offset), self.rope(self.k_norm(k), offset)
        mixed = nn.scaled_dot_product_attention(q, k, v, mask="causal", window=self.window, cache=cache)
        return project(self.o_proj, mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, -1))


@nv.define
class Mlp(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def __init__(self, config):
        self.gate_proj = config.linear("gate_proj", config.dims, config.mlp_dims)
        self.up_proj = config.linear("up_proj", config.dims, config.mlp_dims)
        self.down_proj = config.linear("down_proj", config.mlp_dims, config.dims)

    def __call__(self, x):
        hidden = nn.silu(project(self.gate_proj, x)) * project(self.up_proj, x)
        # Trained models have a few huge results here, which float16 could not hold. A bias must not be scaled.
        headroom = 64 if hasattr(self.down_proj, "scales") and self.down_proj.bias is None else 1
        return project(self.down_proj, hidden * (1 / headroom)) * headroom


@nv.define
class Block(nn.Module):
    input_layernorm: nn.RMSNorm
    self_attn: Attention
    post_attention_layernorm: nn.RMSNorm
    mlp: Mlp

    def __init__(self, config, window):
        self.input_layernorm = nn.RMSNorm(config.dims, config.eps)
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = nn.RMSNorm(config.dims, config.eps)
        self.mlp = Mlp(config)

    def __call__(self, x, cache=None):
        x = x + self.self_attn(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


@nv.define
class Llama(nn.Module):
    """Between layers the activations are float32, whatever the weights are."""

    embed_tokens: nn.Embedding
    lm_head: nn.Linear | None
    layers: list[Block]
    norm: nn.RMSNorm
    config: Config = nv.field(skip=True, repr=False)

    def __init__(self, config, layers=None):
        self.config, self.embed_tokens = config, nn.Embedding(config.vocabulary, config.dims)
        self.lm_head = None if config.is_tied else config.linear("lm_head", config.dims, config.vocabulary)
        self.layers = [Block(config, window) for window in config.windows] if layers is None else list(layers)
        self.norm = nn.RMSNorm(config.dims, config.eps)

    def embed(self, tokens):
        return self.embed_tokens(tokens).astype(nv.float32)

    def logits(self, x):
        head, x = self.lm_head or self.embed_tokens, self.norm(x)
        x = x.astype(head.scales.dtype) if hasattr(head, "scales") else x
        return (self.embed_tokens.as_linear(x) if self.lm_head is None else head(x)).astype(nv.float32)

    def __call__(self, tokens, caches=None):
        """The logits of the next token at each place of a (batch, tokens) array."""
        x = self.embed(tokens)
        for block, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x = block(x, cache)
        return self.logits(x)

    def make_caches(self, capacity, batch_size=1):
        return [nn.KVCache(batch_size, self.config.kv_heads, capacity, self.config.head_dims) for _ in self.layers]

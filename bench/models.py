"""The cases that each peer writes from its own layers, in `peers/*_models.py`. Each is a function of its sizes."""

from math import prod

import numpy as np

from bench.case import Case, Indices


def _attention(program, title, batch, heads, tokens, dims, causal, products=2, arrays=3, **more):
    title += f": {f'{batch} x ' if batch > 1 else ''}{heads} heads of {dims}, {tokens:,} tokens"
    flops = products * batch * heads * tokens * dims * (tokens + 1 if causal else 2 * tokens)
    return Case(title, program, [(batch, heads, tokens, dims)] * arrays, flops, kind="inference", **more)


def causal_attention(batch=1, heads=12, tokens=1024, dims=64):
    return _attention("causal_attention", "Causal attention", batch, heads, tokens, dims, True, target=1.5)


def full_attention(batch=1, heads=12, tokens=1024, dims=64):
    return _attention("full_attention", "Unmasked attention", batch, heads, tokens, dims, False)


def plain_attention(batch=1, heads=12, tokens=1024, dims=64):
    """Only nuvec's is written from basic ops."""
    return _attention("plain_attention", "Attention from basic ops", batch, heads, tokens, dims, False)


def causal_gradient(batch=1, heads=12, tokens=1024, dims=64):
    sizes = batch, heads, tokens, dims
    return _attention("causal_gradient", "Gradient of causal attention", *sizes, True, 6, 4, peers=("nuvec", "torch"))


def plain_gradient(batch=1, heads=12, tokens=1024, dims=64):
    title, sizes = "Gradient of attention from basic ops", (batch, heads, tokens, dims)
    return _attention("plain_gradient", title, *sizes, False, 6, 4, peers=("nuvec", "torch"))


def decoding(batch=1, heads=9, kv_heads=3, dims=64, tokens=100, capacity=2048, layers=30):
    """Each layer writes a token to a cache of its own and attends to it. Its result is the next layer's query."""
    title = f"One token, {layers} layers: {heads} heads on {kv_heads} of {dims}, {tokens:,} of {capacity:,} places"
    inputs = [(batch, heads, 1, dims), *[(batch, kv_heads, 1, dims)] * 2]
    cached = [(batch, kv_heads, tokens - 1, dims)] * 2 * layers
    flops = 4 * layers * batch * heads * tokens * dims
    return Case(
        title,
        "decoding",
        inputs,
        flops,
        weights=lambda rng: [rng.standard_normal(shape, np.float32) for shape in cached],
        kind="inference",
        peers=("nuvec", "torch"),
    )


def encoder(layers=6, width=384, heads=12, tokens=128, batch=1):
    """As in BERT: GELU, biases, and a layer norm after each sum."""
    title = f"Encoder inference: {layers} layers of {width}, {heads} heads, {batch} x {tokens} tokens"
    flops = 2 * layers * batch * tokens * width * (12 * width + 2 * tokens)
    return Case(title, "encoder", [(batch, tokens, width)], flops, 1.1, kind="inference")


def gpt(layers=2, width=256, heads=4, batch=4, tokens=256, words=2000):
    title = f"GPT step: {layers} layers of {width}, {batch} x {tokens} tokens, {words:,} words"
    flops = 6 * batch * tokens * width * (layers * (12 * width + tokens + 1) + words)
    return Case(title, "gpt", [Indices(words, (batch, tokens))] * 2, flops, 1.35, kind="training")


def residual(blocks=2, batch=32, side=32, channels=32):
    """Blocks of two 3 x 3 convolutions, then a mean over the pixels and ten classes."""
    title = f"Residual step with BatchNorm: {blocks} blocks, {batch} images of {side} x {side} x {channels}"
    flops = (6 * blocks - 1) * 18 * batch * side**2 * channels**2
    inputs = [(batch, side, side, channels), Indices(10, (batch,))]
    return Case(title, "residual", inputs, flops, 1.5, kind="training")


def inverted(blocks=3, batch=1, side=56, channels=24, expansion=6, window=3):
    """As in MobileNetV2: widen, filter each channel alone, and narrow, each with BatchNorm."""
    title = f"Inverted residual inference: {blocks} blocks, {batch} x {side} x {side} x {channels}"
    flops = 2 * blocks * batch * side**2 * channels * expansion * (2 * channels + window**2)
    return Case(title, "inverted", [(batch, side, side, channels)], flops, 1.4, kind="inference")


def lstm(steps=64, batch=32, inputs=128, hidden=256):
    """The loss is the mean squared error of all hidden states. `torch.compile` leaves `nn.LSTM` as it is."""
    title = f"LSTM step: {steps} steps, batch {batch}, {inputs} inputs, {hidden} hidden"
    flops = 8 * steps * batch * hidden * (2 * inputs + 3 * hidden)
    shapes = [(batch, steps, inputs), (batch, steps, hidden)]
    return Case(title, "lstm", shapes, flops, 1.35, kind="training", peers=("nuvec", "torch"))


HEADLINE = [causal_attention, encoder, gpt, residual, inverted, lstm]
MODELS = {
    model.__name__: model
    for model in [*HEADLINE, full_attention, plain_attention, causal_gradient, plain_gradient, decoding]
}
ATTENTIONS = [
    "causal_attention",
    "causal_attention:heads=4,tokens=2048,dims=128",
    "causal_attention:batch=4,heads=4,tokens=256",
    "causal_attention:heads=4,tokens=32,dims=32",
    "full_attention",
    "full_attention:tokens=128,dims=32",
    "plain_attention",
    "plain_attention:heads=1,tokens=4096",
    "plain_attention:batch=8,tokens=197",
    "causal_gradient",
    "causal_gradient:batch=4,heads=4,tokens=256",
    "plain_gradient",
    "decoding",
    "decoding:tokens=1000",
    "decoding:heads=12,kv_heads=12,layers=12",
]


def initial_values(parameters):
    """The same for each peer that lists its parameters in nuvec's order and layouts. A norm's gain stays near 1."""
    rng = np.random.default_rng(1)
    for old in parameters:
        bound = prod(old.shape[1:]) ** -0.5 if old.ndim > 1 else 0.1
        yield (rng.uniform(-bound, bound, tuple(old.shape)) + bool((old == 1).all())).astype(np.float32)

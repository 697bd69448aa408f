"""The models from nuvec's layers. Each gives the layers, and a function of those and of one call's inputs."""

from functools import partial

import nuvec as nv
from bench import cases, models
from nuvec import nn, optim


def _plain(q, k, v):
    return nv.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def _causal(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, causal=True)


def _gradient(attention, _, q, k, v, cotangent):
    return nv.grad(lambda inputs: (attention(*inputs) * cotangent).sum())([q, k, v])


def causal_attention(**_):
    return nn.Identity(), lambda _, q, k, v: _causal(q, k, v)


def full_attention(**_):
    return nn.Identity(), lambda _, q, k, v: nn.scaled_dot_product_attention(q, k, v)


def plain_attention(**_):
    return nn.Identity(), lambda _, q, k, v: _plain(q, k, v)


def causal_gradient(**_):
    return nn.Identity(), partial(_gradient, _causal)


def plain_gradient(**_):
    return nn.Identity(), partial(_gradient, _plain)


def _decoding(cached, batch, kv_heads, dims, capacity, layers, **_):
    caches = [nn.KVCache(batch, kv_heads, capacity, dims) for _ in range(layers)]
    for cache, keys, values in zip(caches, cached[::2], cached[1::2], strict=True):
        cache.append(keys, values)

    @nv.compile_mut
    def step(caches, q, k, v):
        for cache in caches:
            q = nn.scaled_dot_product_attention(q, k, v, causal=True, cache=cache)
            cache.offset -= 1
        return q

    return partial(step, caches)


def encoder(layers, width, heads, **_):
    block = partial(nn.TransformerEncoderLayer, width, heads, activation=nn.gelu, norm_first=False, bias=True)
    return nn.Sequential(*(block() for _ in range(layers))), lambda model, x: model(x)


def gpt(layers, width, heads, tokens, words, **_):
    def loss(model, text, following):
        vocabulary, places, blocks, head = model.layers
        logits = head(blocks(vocabulary(text) + places.weight, "causal"))
        return nn.losses.cross_entropy(logits.reshape(-1, words), following.reshape(-1))

    tables = nn.Embedding(words, width), nn.Embedding(tokens, width)
    blocks = nn.TransformerEncoder(layers, width, heads, activation=nn.gelu, bias=True)
    return nn.Sequential(*tables, blocks, nn.Linear(width, words, bias=False)), loss


def _conv_norm(before, after, window, groups=1):
    return nn.Conv2d(before, after, window, padding=window // 2, groups=groups, bias=False), nn.BatchNorm(after)


def residual(blocks, channels, **_):
    def loss(model, x, labels):
        for block in model.layers[:-1]:
            x = nn.relu(x + block(x))
        return nn.losses.cross_entropy(model.layers[-1](x.mean((1, 2))), labels)

    half = partial(_conv_norm, channels, channels, 3)
    branches = [nn.Sequential(*half(), nn.ReLU(), *half()) for _ in range(blocks)]
    return nn.Sequential(*branches, nn.Linear(channels, 10)), loss


def inverted(blocks, channels, expansion, window, **_):
    def branch(wide=channels * expansion):
        widen, narrow = _conv_norm(channels, wide, 1), _conv_norm(wide, channels, 1)
        return nn.Sequential(*widen, nn.ReLU6(), *_conv_norm(wide, wide, window, wide), nn.ReLU6(), *narrow)

    def run(model, x):
        for block in model.layers:
            x = x + block(x)
        return x

    return nn.Sequential(*(branch() for _ in range(blocks))), run


def lstm(inputs, hidden, **_):
    return nn.LSTM(inputs, hidden), lambda model, x, target: nn.losses.mse_loss(model(x)[0], target)


def build(case, weights):
    if case.program == "decoding":
        return _decoding(weights, **case.sizes)
    model, function = globals()[case.program](**case.sizes)
    parameters = list(model.trainable_parameters().values())
    for parameter, value in zip(parameters, models.initial_values(parameters), strict=True):
        parameter.assign(value)
    if case.kind == "inference":
        return partial(nv.compile(function), model.eval())
    return trainer(function, model)


def trainer(loss_of, model):
    """A compiled step of SGD with momentum, on any tree of parameters."""
    optimizer = optim.SGD(cases.RATE, momentum=cases.MOMENTUM)
    optimizer.init(model)

    @nv.compile_mut
    def step(state, x, y):
        model, optimizer = state
        loss, grads = nv.value_and_grad(loss_of)(model, x, y)
        optimizer.update(model, grads)
        return loss

    return partial(step, (model, optimizer))

"""The models from PyTorch's fused layers. Images come as (batch, height, width, channels), which is channels last."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.nn.utils import fuse_conv_bn_eval

from bench import cases, models


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def causal_attention(**_):
    return Model(lambda _, q, k, v: attention(q, k, v, is_causal=True))


def full_attention(**_):
    return Model(lambda _, q, k, v: attention(q, k, v))


plain_attention = full_attention


@torch.enable_grad()
def _gradient(causal, _, q, k, v, cotangent):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    return list(torch.autograd.grad(attention(*inputs, is_causal=causal), inputs, cotangent))


def causal_gradient(**_):
    return Model(partial(_gradient, True))


def plain_gradient(**_):
    return Model(partial(_gradient, False))


def _decoding(cached, tokens, capacity, **_):
    """The views are made beforehand, and a group of query heads is one product: both save PyTorch time."""
    caches = [functional.pad(x, (0, 0, 0, capacity - x.shape[2])) for x in cached]
    filled, last = [x[:, :, :tokens] for x in caches], [x[:, :, tokens - 1 : tokens] for x in caches]

    @torch.inference_mode()
    def step(q, k, v):
        x = q.view(*k.shape[:2], -1, q.shape[-1])
        for n in range(0, len(caches), 2):
            last[n].copy_(k)
            last[n + 1].copy_(v)
            x = attention(x, filled[n], filled[n + 1])
        return x

    return step


class _Block(nn.Module):
    """Pre-norm and causal as in GPT, or post-norm and unmasked as in BERT."""

    def __init__(self, width, heads, is_gpt):
        super().__init__()
        self.heads, self.is_gpt = heads, is_gpt
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def _attend(self, x):
        q, k, v = (y.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for y in self.qkv(x).split(x.shape[-1], -1))
        return self.out(attention(q, k, v, is_causal=self.is_gpt).transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        if self.is_gpt:
            x = x + self._attend(self.first(x))
            return x + self.mlp(self.second(x))
        x = self.first(x + self._attend(x))
        return self.second(x + self.mlp(x))


def encoder(layers, width, heads, **_):
    return nn.Sequential(*(_Block(width, heads, False) for _ in range(layers)))


def gpt(layers, width, heads, tokens, words, **_):
    def loss(layers, text, following):
        vocabulary, places, rest = layers
        return functional.cross_entropy(rest(vocabulary(text) + places.weight).view(-1, words), following.view(-1))

    blocks = [_Block(width, heads, True) for _ in range(layers)]
    rest = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, words, bias=False))
    return Model(loss, nn.Embedding(words, width), nn.Embedding(tokens, width), rest)


def _conv_norm(before, after, window, groups=1):
    conv = nn.Conv2d(before, after, window, padding=window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


def residual(blocks, channels, **_):
    def loss(layers, x, labels):
        x = x.permute(0, 3, 1, 2)
        for block in layers[:-1]:
            x = block(x).add_(x).relu_()
        return functional.cross_entropy(layers[-1](x.mean((2, 3))), labels)

    half = partial(_conv_norm, channels, channels, 3)
    branches = [nn.Sequential(half(), nn.ReLU(inplace=True), half()) for _ in range(blocks)]
    return Model(loss, *branches, nn.Linear(channels, 10))


def inverted(blocks, channels, expansion, window, **_):
    def branch(wide=channels * expansion):
        widen, narrow, clip = _conv_norm(channels, wide, 1), _conv_norm(wide, channels, 1), nn.ReLU6(inplace=True)
        return nn.Sequential(widen, clip, _conv_norm(wide, wide, window, wide), clip, narrow)

    def run(layers, x):
        x = x.permute(0, 3, 1, 2)
        for block in layers:
            x = block(x).add_(x)
        return x.permute(0, 2, 3, 1)

    return Model(run, *(branch() for _ in range(blocks)))


def lstm(inputs, hidden, **_):
    layer = nn.LSTM(inputs, hidden, batch_first=True)
    layer.bias_hh_l0.requires_grad_(False).zero_()  # nuvec's has one bias
    return Model(lambda layers, x, target: functional.mse_loss(layers[0](x)[0], target), layer)


def _in_nuvecs_order(model):
    for name, layer in model.named_modules():
        own = [parameter.data for parameter in layer.parameters(recurse=False) if parameter.requires_grad]
        if name.endswith("qkv"):
            own = [part for pair in zip(*(whole.chunk(3) for whole in own), strict=True) for part in pair]
        yield from (x.movedim(1, -1) if x.ndim == 4 else x for x in own)


def _fold_batch_norms(model):
    for pair in list(model.modules()):
        if isinstance(pair, nn.Sequential) and isinstance(pair[-1], nn.BatchNorm2d):
            pair[0] = fuse_conv_bn_eval(pair[0], pair.pop(1))


def make(case):
    model = globals()[case.program](**case.sizes)
    parameters = list(_in_nuvecs_order(model))
    for parameter, value in zip(parameters, models.initial_values(parameters), strict=True):
        parameter.copy_(torch.from_numpy(value))
    if case.kind == "inference":
        _fold_batch_norms(model.eval().requires_grad_(False))
    return model.to(memory_format=torch.channels_last)


def build(case, weights, compiled):
    if case.program == "decoding":
        return _decoding(weights, **case.sizes)
    model = run = make(case)
    if compiled:  # freezing packs the weights beforehand
        run = torch.compile(model, dynamic=False, fullgraph=True, options={"freezing": case.kind == "inference"})
    if case.kind == "inference":
        return torch.no_grad()(lambda *inputs: run(*inputs))
    optimizer = torch.optim.SGD(model.parameters(), cases.RATE, cases.MOMENTUM, fused=True)

    def step(x, y):
        loss = run(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step

from functools import partial

import torch
from torch.nn import functional

from bench import cases
from bench.peers import namespace, torch_models

convert = torch.tensor


def _scan(step, carry, xs, length=None):
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else torch.stack(ys)


def _halving_conv(x, weight, bias):
    """The moved axes are PyTorch's channels-last format."""
    return functional.conv2d(x.movedim(-1, 1), weight.movedim(-1, 1), bias, 2, 1).movedim(1, -1)


_XP = namespace(
    torch,
    max=torch.amax,
    min=torch.amin,
    scan=_scan,
    relu=torch.relu,
    linear=functional.linear,
    gelu=lambda x: functional.gelu(x, approximate="tanh"),
    softmax=lambda x: torch.softmax(x, -1),
    layer_norm=lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
    attention=lambda q, k, v, causal=False: functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
    cross_entropy=functional.cross_entropy,
    halving_conv=_halving_conv,
    segment_sum=lambda values, ids, count: values.new_zeros((count, *values.shape[1:])).index_add_(0, ids, values),
)


def _trainer(loss_of, weights):
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights], cases.RATE, cases.MOMENTUM, fused=True)

    def step(x, y):
        loss = loss_of(weights, x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _functional_trainer(loss_of, weights):
    velocities = [torch.zeros_like(weight) for weight in weights]

    def step(x, y):
        grads, loss = torch.func.grad_and_value(loss_of)(weights, x, y)
        for weight, velocity, grad in zip(weights, velocities, grads, strict=True):
            weight.sub_(velocity.mul_(cases.MOMENTUM).add_(grad), alpha=cases.RATE)
        return loss

    return step


def build_eager(name, weights, trainer=_trainer):
    case = cases.find(name)
    if case.sizes:
        return torch_models.build(case, weights, compiled=False)
    program = partial(case.program, _XP)
    if case.kind == "per_example":
        return partial(torch.func.vmap(torch.func.grad(program), (None, 0, 0)), weights)
    return trainer(program, weights) if case.kind == "step" else program


def build_compiled(name, weights):
    """A whole step of basic ops, update included, is one graph."""
    torch.compiler.reset()
    if (case := cases.find(name)).sizes:
        return torch_models.build(case, weights, compiled=True)
    return torch.compile(build_eager(name, weights, _functional_trainer), dynamic=False, fullgraph=True)

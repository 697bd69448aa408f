"""What mypy must accept and reject. It is never run. An `ignore` that is not needed is an error, so each is a check."""

from typing import Any, assert_type

import nuvec as nv
from nuvec import nn, optim

State = tuple[nn.Module, optim.Adam]


def loss(model: nn.Module, x: nv.Array, *, scale: float = 1.0) -> nv.Array:
    return nv.mean(model(x)) * scale


@nv.compile_mut
def step(state: State, x: nv.Array) -> nv.Array:
    value, grads = nv.value_and_grad(loss)(state[0], x)
    state[1].update(state[0], grads)
    return value


@nv.compile(shapeless=True)
def halves(x: nv.Array) -> list[nv.Array]:
    return x.split(2)


@nv.define
class Net(nn.Module):
    layer: nn.Linear

    @nv.compile
    def __call__(self, x: nv.Array) -> nv.Array:
        return self.layer(x)

    @nv.compile
    def score(self, x: nv.Array) -> nv.Array:
        return self.layer(x).sum()


def compiled_functions(state: State, net: Net, x: nv.Array) -> nv.Compiled:
    assert_type(step(state, x), nv.Array)
    assert_type(halves(x), list[nv.Array])
    assert_type(net.score(x), nv.Array)
    assert_type(net(x), nv.Array)
    assert_type(step.cache_info().hits, int)
    step(state)  # type: ignore[call-arg]
    step(x, x)  # type: ignore[arg-type]
    step.explain(state)  # type: ignore[call-arg]
    halves(x, x)  # type: ignore[call-arg]
    net.score()  # type: ignore[call-arg]
    return step


def transforms(net: Net, x: nv.Array) -> None:
    assert_type(nv.value_and_grad(loss)(net, x, scale=2.0), tuple[nv.Array, Any])
    assert_type(nn.value_and_grad(net, loss)(net, x), tuple[nv.Array, Any])
    assert_type(nv.compile(nv.vmap(nv.checkpoint(loss), (None, 0)))(net, x), nv.Array)
    assert_type(nv.compile(nv.tanh)(x), nv.Array)
    assert_type(nv.vmap(nv.sum)(x), nv.Array)
    assert_type(nv.compile(net.layer)(x), nv.Array)
    nv.grad(lambda a, b: a * b)(2.0, x)
    nv.grad(nv.sin)(x)
    nv.value_and_grad(loss)(net)  # type: ignore[call-arg]
    nv.grad(loss)(net, x, scales=2.0)  # type: ignore[call-arg]


def methods(x: nv.Array) -> None:
    assert_type((-x @ x.T + 1).sum(axis=0, keepdims=True).astype(nv.float16), nv.Array)
    assert_type(x.nonzero(), tuple[nv.Array, ...])
    assert_type(x.at[0].add(1, mode="clip"), nv.Array)
    x.sum(dim=0)  # type: ignore[call-arg]
    x.argmax("rows")  # type: ignore[arg-type]
    x.at[0].set()  # type: ignore[call-arg]
    x.unsqueeze(0)  # type: ignore[attr-defined]


def streams(x: nv.Array) -> None:
    assert_type(nv.add(x, 1, stream=nv.cpu), nv.Array)
    assert_type(nv.sum(x, axis=0, stream=nv.default_stream(nv.cpu())), nv.Array)
    assert_type(nv.where(x > 0, x, 0, stream=None), nv.Array)
    assert_type(nv.random.normal((2,), stream=nv.gpu(0)), nv.Array)
    assert_type(nv.linalg.inv(x, stream=nv.cpu), nv.Array)
    assert_type(nn.gelu(x, stream=nv.cpu), nv.Array)
    assert_type(x.mean(stream=nv.cpu), nv.Array)
    nv.tanh()  # type: ignore[call-overload]
    nv.tanh(x, stream=3)  # type: ignore[call-overload]

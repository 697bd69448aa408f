"""Habits from other frameworks either work or are refused. None silently gives another result."""

import copy
import dataclasses
import typing

import attrs
import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec import nn, optim, random


@nv.define
class Declared(nn.Module):
    plain: nv.Param
    optional: nv.Param | None
    quoted: "nv.Param"
    older: typing.Optional[nv.Param]  # noqa: UP045
    buffer: nv.Array


@nv.define
class Validated(nn.Linear):
    size: int = nv.field(skip=True, default=1, validator=attrs.validators.gt(0))

    def __init__(self, *sizes):
        super().__init__(*sizes)


def test_a_field_that_is_declared_as_a_param_gets_one():
    model = Declared(*[nv.ones(2)] * 5)
    assert list(model.parameters()) == ["plain", "optional", "quoted", "older"]
    model.optional = None
    model.optional, model.buffer = np.ones(2), nv.zeros(2)
    assert type(model.optional) is nv.Param and type(model.buffer) is nv.Array


@pytest.mark.parametrize("define", [nv.define(frozen=True), nv.define(slots=False), dataclasses.dataclass])
def test_so_does_that_of_another_kind_of_class(define):
    @define
    class Scale(nn.Module):
        gain: nv.Param

    assert list(Scale(nv.ones(2)).parameters()) == ["gain"]


@pytest.mark.parametrize("cls", [nn.Linear, Validated])
def test_an_assigned_weight_is_still_trained_or_frozen(cls):
    layer = cls(2, 1).freeze(keys="bias")
    layer.weight, layer.bias = nv.ones((1, 2)), np.zeros(1, np.float32)
    optim.SGD(0.25).update(layer, nv.grad(lambda layer: layer(nv.ones(2)).sum())(layer))
    assert layer.weight.tolist() == [[0.75, 0.75]] and layer.bias.tolist() == [0] and layer.bias.frozen


def test_an_assigned_weight_keeps_its_gradient_and_its_trace():
    def halve(layer):
        layer.weight = layer.weight / 2

    def generated(weight):
        layer = nn.Linear(2, 1)
        layer.weight = weight * 3
        return layer(nv.ones(2)).sum()

    assert nv.grad(generated)(nv.ones((1, 2))).tolist() == [[3, 3]]
    layer, step = nn.Linear(2, 1), nv.compile_mut(halve)
    twin = copy.deepcopy(layer)
    for _ in range(12):
        step(layer), halve(twin)
    assert_same(layer.weight, twin.weight)
    assert type(layer.weight) is nv.Param and step.cache_info().misses == 1


def test_one_plain_array_is_not_trained_as_two():
    zeros = nv.zeros(2)
    params, grads = {"mean": zeros, "scale": zeros}, {"mean": nv.ones(2), "scale": -nv.ones(2)}
    with pytest.raises(nv.Error, match="'mean' and 'scale' are one array"):
        optim.SGD(1).update(params, grads)
    with pytest.raises(nv.Error, match="'mean' and 'scale' are one array"):
        nv.compile_mut(lambda state: state[1].update(state[0], grads))((params, optim.SGD(1)))
    assert optim.SGD(1).apply_gradients(grads, params)["scale"].tolist() == [1, 1] and zeros.tolist() == [0, 0]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: optim.Adam(nn.Linear(2, 1).parameters()), "Adam: takes the learning rate first"),
        (lambda: optim.SGD(nn.Linear(2, 1)), "SGD: takes the learning rate first"),
        (lambda: optim.SGD(1).init(Declared(None, None, None, None, nv.ones(2))), "only buffers"),
        (lambda: nn.LSTM(3, 4, 2), "bias must be a bool"),
        (lambda: random.uniform(random.key(0), (2,)), "uniform: .* key=key"),
        (lambda: random.normal(random.key(0)), "normal: .* key=key"),
        (lambda: nv.vmap(random.bernoulli)(random.key(0)[None]), "bernoulli: .* key=key"),
        (lambda: random.uniform((2, 3)), r"shape=\(2, 3\)"),
        (lambda: nv.scan(lambda total, x: (total + x, x), 0, range(3)), r"nv.array\(xs\)"),
    ],
)
def test_the_error_gives_the_spelling(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


X, LINEAR, ADAM = nv.ones((2, 3)), nn.Linear(3, 1), optim.Adam(0.1)


@nv.define
class Forward(nn.Module):
    def forward(self, x):
        return x


class Overriding(nn.ReLU):
    def forward(self, x):
        return -x


@pytest.mark.parametrize(
    "call, kind, message",
    [
        (lambda: X.sum(dim=0), TypeError, "sum: .*'dim'; use axis="),
        (lambda: nv.mean(X, axis=0, keepdim=True), TypeError, "use keepdims="),
        (lambda: nv.compile(lambda x: nn.softmax(x, dim=0))(X), TypeError, "use axis="),
        (lambda: nn.Softmax(dim=0), TypeError, "Softmax: .*use axis="),
        (lambda: nn.ReLU(inplace=True), TypeError, "drop it"),
        (lambda: nn.GRU(2, 2, batch_first=True), TypeError, "batch always comes first"),
        (lambda: nn.Linear(in_features=2, out_features=3), TypeError, "use input_dims="),
        (lambda: nn.losses.cross_entropy(X, [0, 1], weight=X[0]), TypeError, "use class_weights="),
        (lambda: optim.AdamW(lr=0.1), TypeError, "AdamW: .*use learning_rate="),
        (lambda: X.size(0), TypeError, r"x.shape\[axis\]"),
        (lambda: X.view(2, -1), TypeError, "x.reshape"),
        (lambda: ADAM.step(), TypeError, r"opt.update\(model, grads\)"),
        (lambda: optim.MasterWeights(ADAM).step(), TypeError, "opt.update"),
        (lambda: Forward()(X), TypeError, "Forward: .*name that method __call__"),
        (lambda: Overriding()(X), TypeError, "name that method __call__"),
        (lambda: X.unsqueeze(0), AttributeError, "nv.expand_dims"),
        (lambda: setattr(LINEAR.bias, "requires_grad", False), AttributeError, "freeze"),
        (lambda: LINEAR.forward(X), AttributeError, "call the module itself"),
        (lambda: ADAM.zero_grad(), AttributeError, "model.zero_grad"),
        (lambda: nv.cat, AttributeError, "nv.concat"),
        (lambda: nn.Parameter, AttributeError, "nv.Param"),
    ],
)
def test_pytorchs_spelling_gets_ours(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, nv.Error)


def test_the_advice_changes_nothing_that_works():
    @nv.define
    class Own(Forward):
        to: int = 1

        def __call__(self, x):
            return self.forward(x)

    assert Own()(X) is X and Forward().forward(X) is X and Own().to == 1 and "to" in dir(Own())
    assert not hasattr(X, "detach") and "detach" not in dir(X) and not hasattr(LINEAR, "forward")
    assert type(X.size) is int and X.size.bit_length() == 3 and ADAM.step.item() == 0 and not callable(ADAM.step)


def test_the_advice_hides_no_mixin_and_is_no_default_of_a_field():
    scale = [2.0]

    class Scales:
        def to(self, x):
            return x * scale[0]

    class Calls:
        def __call__(self, x):
            return self.to(self.forward(x))

    @nv.define
    class Mixed(Forward, Scales, Calls):
        pass

    @dataclasses.dataclass
    class Bidirectional(nn.Module):
        forward: nn.Linear
        backward: nn.Linear

    call = nv.compile(lambda model, x: model(x))
    for scale[0] in (2.0, 3.0):
        assert_same(call(Mixed(), X), X * scale[0])
    assert Mixed.to is Scales.to and Bidirectional(LINEAR, LINEAR).forward is LINEAR

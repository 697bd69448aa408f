"""Slips in a training script that would otherwise train the wrong thing without a word."""

import copy
import dataclasses

import attrs
import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import tracked


def loss(model):
    return sum((x * x).sum() for x in nv.tree.leaves(model))


def plain_params():
    return {"w": nv.ones(2), "b": [nv.ones(1)]}


def known_to_an_optimizer(params):
    optim.SGD(0.1).init(params)
    return nv.tree.map(nv.ones_like, params)


@pytest.mark.parametrize(
    ("make", "gradient"),
    [
        (lambda: nn.Linear(2, 1), lambda model: nv.tree.map(nv.ones_like, model)),
        (lambda: nn.Linear(2, 1), nv.compile(nv.grad(loss))),
        (lambda: copy.deepcopy(nn.BatchNorm(2)), nv.grad(loss)),
        (plain_params, nv.grad(loss)),
        (plain_params, nv.compile(nv.grad(loss))),
        (plain_params, lambda params: optim.clip_grad_norm(nv.grad(loss)(params), 1.0)[0]),
        (plain_params, known_to_an_optimizer),
        (lambda: nv.ones(2), nv.grad(loss)),
    ],
)
def test_swapped_arguments_are_refused(make, gradient):
    model, opt = make(), optim.Adam(0.1)
    grads = gradient(model)
    with pytest.raises(nv.Error, match=r"swapped.* update\(model, grads\)"):
        opt.update(grads, model)
    with pytest.raises(nv.Error, match=r"swapped.* apply_gradients\(gradients, parameters\)"):
        opt.apply_gradients(model, grads)
    assert opt.step == 0
    opt.update(model, grads)
    opt.apply_gradients(grads, model)
    assert opt.step == 2


def test_swapped_arguments_are_refused_in_a_compiled_step():
    step = nv.compile_mut(lambda state: state[1].update(nv.grad(loss)(state[0]), state[0]))
    with pytest.raises(nv.Error, match="swapped"):
        step((plain_params(), optim.SGD(0.1)))


def grouped(*filters):
    return optim.MultiOptimizer([optim.SGD(0.1) for _ in range(len(filters) + 1)], filters)


def after_backward(model):
    model(tracked(nv.ones(2))).sum().backward()
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: grouped("bias").init(m), r"filter 'bias' takes no parameter.*layers\.0\.weight"),
        (lambda m: grouped("bias").update(after_backward(m)), "filter 'bias' takes no"),
        (lambda m: grouped(lambda path, x: x.ndim > 2).update(m, m), "filter number 0 takes no"),
        (lambda m: grouped("layers.*", "*.bias").init(m), "that those before it left"),
        (lambda m: grouped("*.running_mean").init(m), "takes no"),
        (lambda m: optim.GradientAccumulation(optim.MasterWeights(grouped("b")), 2).init(m), "takes no"),
        (lambda m: optim.MultiOptimizer([grouped("*.weight"), optim.SGD(1)], ["*.bias"]).init(m), "takes no"),
        (lambda m: m.freeze(keys=["bias", "wieght"]), "no parameter has 'wieght'"),
        (lambda m: m.unfreeze(keys="*.bias"), "no parameter has"),
        (lambda m: m.freeze(keys=[]), "keys is empty"),
        (lambda m: m.apply(nv.zeros_like, lambda _, name, x: name == "kernel"), "filter_fn takes no array"),
        (lambda m: m.set_dtype(nv.float16, lambda dtype: dtype == nv.float64), "predicate takes no array"),
        (lambda m: m.update_modules({}), "nothing would be replaced"),
        (lambda m: m.update_modules({"query": nn.ReLU()}, strict=False), "nothing would be replaced"),
        (lambda m: m.update({"model.layers.0.bias": nv.ones(2)}, strict=False), "nothing matches"),
        (lambda m: m.load_weights({"bias": nv.ones(2)}, strict=False), r"nothing matches.*layers\.0\.weight"),
    ],
)
def test_what_matches_nothing_raises(call, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2)).eval()
    before = copy.deepcopy(model)
    with pytest.raises(nv.Error, match=message):
        call(model)
    assert_same(model, before)


@pytest.mark.parametrize("is_file", [False, True])
def test_a_partial_load_tells_what_it_left_out(is_file, tmp_path):
    model, weights = nn.Linear(2, 1), {"bias": nv.ones(1), "head.bias": nv.ones(1)}
    nv.save(tmp_path / "part.npz", weights)
    with pytest.warns(nv.PartialLoadWarning) as caught:
        model.load_weights(tmp_path / "part.npz" if is_file else weights, strict=False)
    assert [(each.message.missing, each.message.unexpected) for each in caught] == [(["weight"], ["head.bias"])]
    assert model.bias.tolist() == [1]


def test_a_filter_may_take_only_what_is_frozen_or_has_no_gradient():
    params = {"a": nv.Param(nv.ones(1), frozen=True), "b": nv.ones(1), "c": nv.ones(1)}
    grouped("a", "b").update(params, {"a": nv.ones(1), "b": None, "c": nv.full(1, 10.0)})
    assert [x.item() for x in params.values()] == [1, 1, 0]


def rates(opt):
    return [inner.learning_rate.item() for inner in opt.optimizers]


def test_the_rates_of_groups_keep_their_ratios():
    opt = optim.MultiOptimizer([optim.SGD(rate) for rate in (0, 2, 8)], ["a", "b"])
    opt.learning_rate = opt.learning_rate * 0.5
    assert rates(opt) == [0, 1, 4]
    opt.learning_rate *= 0.5
    assert rates(opt) == [0, 0.5, 2]
    opt.learning_rate.assign(0)
    assert rates(opt) == [0, 0, 0]
    opt.learning_rate = 3
    assert rates(opt) == [0, 3, 12]
    opt.optimizers[2].learning_rate = 6

    @nv.compile_mut
    def halve(opt):
        opt.learning_rate /= 2

    for _ in range(3):
        halve(opt)
    assert rates(opt) == [0, 0.375, 0.75] and halve.cache_info().misses == 1


def test_a_schedule_for_nested_groups_keeps_their_ratios():
    inner = optim.MultiOptimizer([optim.SGD(2), optim.SGD(4)], ["b"])
    opt = optim.MasterWeights(optim.MultiOptimizer([optim.SGD(1), inner], ["a"]))
    opt.learning_rate = optim.linear_schedule(0, 1, 2)
    params = {name: nv.zeros(()) for name in "abc"}
    for _ in range(3):
        opt.update(params, dict.fromkeys("abc", -1.0))
    assert [x.item() for x in params.values()] == [1.5, 3, 6]


@pytest.mark.parametrize("base", [nn.Module, object])
def test_each_instance_gets_its_own_defaults(base):
    @nv.define
    class Block(base):
        dropout: nn.Dropout = nn.Dropout()
        count: nv.Array = nv.zeros(1)
        parts: tuple = ([], np.zeros(1))
        log: list = nv.field(skip=True, default=[])

    @nv.define
    class Written(base):
        dropout: nn.Dropout

        def __init__(self, size=1, dropout=nn.Dropout()):  # noqa: B008
            self.dropout = dropout

    changed = Block()
    changed.dropout.eval(), changed.count.fill(1), changed.parts[0].append(1), changed.parts[1].fill(1)
    changed.log.append(1), Written(2).dropout.eval()
    new = Block()
    assert new.dropout.training and Written().dropout.training and not Written(1, changed.dropout).dropout.training
    assert (new.count.item(), new.parts[0], new.parts[1].item(), new.log) == (0, [], 0, [])


@pytest.mark.parametrize("decorator", [attrs.define, dataclasses.dataclass])
def test_modules_of_other_decorators_get_their_own_too(decorator):
    @decorator
    class Block(nn.Module):
        dropout: nn.Dropout = nn.Dropout()

    assert Block().dropout is not Block().dropout


@pytest.mark.parametrize(
    ("base", "body"),
    [
        (nn.Module, lambda: {"__annotations__": {"layer": nn.Linear}, "layer": nn.Linear(1, 1)}),
        (nn.Module, lambda: {"layer": nv.field(default=nv.Param(1.0))}),
        (nn.Module, lambda: {"layer": (nn.Linear(1, 1),)}),
        (nn.Module, lambda: {"layer": nn.Dropout()}),
        (nn.Module, lambda: {"__init__": lambda self, layer=nn.Linear(1, 1): None}),  # noqa: B008
        (object, lambda: {"layer": nv.field(default={"head": nn.Linear(1, 1)})}),
    ],
)
def test_a_layer_that_would_be_shared_is_refused(base, body):
    with pytest.raises(nv.Error, match=r"layer.* all instances would share"):
        nv.define(type("Block", (base,), body()))


def test_a_norm_with_only_a_bias_adds_it():
    for norm in (nn.LayerNorm(2, eps=0.0), nn.GroupNorm(1, 2, eps=0.0)):
        norm.weight, norm.bias = None, nv.array([5.0, 7.0])
        assert norm([[1.0, 3.0]]).tolist() == [[4, 8]]

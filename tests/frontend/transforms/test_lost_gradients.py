"""Programs whose gradients would be zeros, or the values themselves, if nothing looked."""

import copy
from collections import UserDict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn, optim

X = np.array([3.0, 4.0], np.float32)


@pytest.mark.parametrize("derivative", [nv.grad, nv.jacfwd, lambda f: nv.compile(nv.value_and_grad(f))])
def test_a_loss_that_reads_the_global_model_is_refused(derivative):
    model, params = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), {"w": nv.ones(2)}
    compiled = nv.compile(lambda x: model(x))
    for loss in (lambda m: model(X).sum(), lambda m: compiled(X).sum(), lambda m: m.layers[1](model.layers[0](X))[0]):
        with pytest.raises(nv.Error, match=r"ignores 'layers\.\d\.\w+' of its argument.*stop_gradient"):
            derivative(loss)(model)
    with pytest.raises(nv.Error, match="ignores 'w' of its argument"):
        derivative(lambda p: (params["w"] * X).sum())(params)


def test_constants_that_are_meant_stay_constants():
    model, x = nn.Linear(2, 1), nv.array(2.0)
    target = copy.deepcopy(model)
    known = target(X).eval()
    for constant in (lambda: target(X), lambda: known, lambda: nv.stop_gradient(model(X))):
        assert nv.grad(lambda m, constant=constant: constant().sum())(model).weight.tolist() == [[0, 0]]
    both = nv.grad(lambda m: (m(X) - model(2 * X)).sum())(model)
    assert both.weight.tolist() == [[3, 4]]
    assert nv.grad(lambda m: (m.weight.sum(), model.bias), has_aux=True)(model)[0].bias.tolist() == [0]
    assert nv.grad(lambda x: x + nv.grad(lambda y: x * x)(x))(x).item() == 1


class Vector(tuple):
    pass


class Table(dict):
    pass


class Box:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


HOLDERS = [Box, lambda x: Vector([x]), lambda x: Table(x=x), lambda x: deque([[x]]), lambda x: UserDict(x=x)]


@pytest.mark.parametrize("hold", [*HOLDERS, lambda x: SimpleNamespace(x=x)])
def test_arrays_in_what_is_no_tree_are_refused(hold):
    x = nv.ones(2)
    for call in (
        lambda: nv.grad(lambda p: p["a"].sum())({"a": x, "v": hold(x)}),
        lambda: nv.grad(lambda p: p["a"].sum())({"a": x, "v": hold(X)}),
        lambda: nv.jvp(lambda x: {"v": hold(2 * x)}, [x], [x]),
        lambda: nv.stop_gradient({"v": hold(x)}),
        lambda: nv.custom_function(lambda x: {"v": hold(x)})(x),
    ):
        with pytest.raises(nv.Error, match=r"'v' is a \w+, which is no tree"):
            call()


def test_settings_beside_the_parameters_are_not_refused():
    settings = SimpleNamespace(rate=0.5, steps=np.arange(3))
    assert nv.grad(lambda p: p[0] * p[1].rate)((2.0, settings))[0].item() == 0.5
    masked = nn.Sequential(nn.Linear(2, 1), partial(nv.multiply, nv.array(2.0)))
    assert nv.grad(lambda m: m(X).sum())(masked).layers[0].weight.tolist() == [[6, 8]]
    with pytest.raises(nv.Error, match="no tree"):
        nv.grad(lambda p: p[0] * p[1][0])((2.0, Vector([0.5])))


@pytest.mark.parametrize("wrapper", [lambda f: f, nv.compile])
def test_a_modules_float_field_is_not_trained(wrapper):
    @nv.define
    class Scaled(nn.Module):
        scale: float
        layer: nn.Linear

    model = Scaled(0.5, nn.Linear(2, 1))
    _, grads = wrapper(nn.value_and_grad(model, lambda: model.layer(X).sum() * model.scale))()
    optim.SGD(1.0).update(model, grads)
    assert type(model.scale) is float and model.scale == 0.5 and grads.layer.weight.tolist() == [[1.5, 2]]


def test_vmap_refuses_to_pass_by_arrays_in_a_collection_that_is_no_tree():
    class Row(tuple):
        pass

    arguments = nv.ones(2), Row([nv.arange(2)])
    with pytest.raises(nv.Error, match=r"'1' is a Row, which is no tree"):
        nv.vmap(lambda x, row: x * row[0])(*arguments)
    assert nv.vmap(lambda x, row: x * row[0], in_axes=(0, None))(*arguments).tolist() == [[0, 1], [0, 1]]


def test_another_librarys_tensor_is_not_taken_for_a_constant():
    class Tensor:
        def __dlpack__(self): ...

    @nv.define
    class Record:
        item: object

    x = nv.ones(2)
    for held in (Tensor(), Record(Tensor()), UserDict(item=Tensor())):
        for call in (
            partial(nv.vmap(lambda x, _: x), x, held),
            partial(nv.scan, lambda carry, _: (carry, None), x, (x, held)),
            partial(nv.associative_scan, lambda first, _: first, (x, held)),
            partial(nv.grad(lambda p: p[0].sum()), (x, held)),
        ):
            with pytest.raises(nv.Error, match=r"'1(\.item)?' is a \w+, which is no tree"):
                call()
        assert nv.vmap(lambda x, _: x, in_axes=(0, None))(x, held).shape == (2,)


def test_the_gradient_of_a_python_float_is_not_dropped_by_an_optimizer():
    params = {"w": nv.ones(2), "b": 0.5}
    grads = nv.grad(lambda p: (p["w"] * p["b"]).sum())(params)
    with pytest.raises(nv.Error, match=r"'b' is a Python number.*nv\.array"):
        optim.SGD(1.0).update(params, grads)
    optim.SGD(1.0).update(params, grads | {"b": None})
    assert params["w"].tolist() == [0.5, 0.5]

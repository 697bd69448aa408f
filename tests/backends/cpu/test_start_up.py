"""What a program must import and compile before it runs."""

import pickle
from functools import partial

import numpy as np
import pytest
from helpers import noise, run_python
from promotion import forget_kernels

import nuvec as nv
from nuvec import nn, optim
from nuvec._backends.cpu import loader


def test_a_program_imports_only_what_it_uses():
    source = """
        import sys, nuvec as nv
        heavy = ("nuvec._frontend.ops", "nuvec.nn", "nuvec._backends.cpu.program", "nuvec._backends.cuda")
        heavy += ("numba", "scipy")
        for use in (lambda: None, lambda: nv.ones(3), lambda: nv.compile, lambda: nv.nn):
            use()
            print(sum(name in sys.modules for name in heavy))
    """
    assert run_python(source).split() == ["0", "1", "2", "3"]


def test_every_name_is_listed_and_found_before_its_first_use():
    source = """
        import nuvec as nv
        from concurrent.futures import ThreadPoolExecutor
        assert set(nv.__all__) <= set(dir(nv)) and not hasattr(nv, "no_such_name")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: getattr(nv, name), ["nn", "optim", "save", "compile", "scan", "sum", "random"]))
        from nuvec import *
        print(sorted(set(nv.__all__) - set(globals())))
    """
    assert run_python(source) == "[]\n"


@pytest.mark.parametrize("make", [nv.Array, nv.Param, nv.compile(abs), nv.stop_gradient], ids=lambda f: f.__name__)
def test_arrays_have_their_methods_when_a_pickle_is_all_that_was_loaded(make):
    source = f"""
        import pickle
        make, values = pickle.loads({pickle.dumps((make, np.ones(2)))!r})
        print((make(values)[1:] + 1).sum().item())
    """
    assert run_python(source) == "2.0\n"


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 10)), (64,)


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), partial(nv.mean, axis=(1, 2)), nn.Linear(16, 10)), (6, 6, 3)


@pytest.mark.parametrize("make", [mlp, convolutional])
def test_a_new_batch_size_compiles_no_machine_code(make, monkeypatch):
    @nv.compile_mut
    def step(state, x, labels):
        model, optimizer = state
        loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(x), labels))(model)
        optimizer.update(model, grads)
        return loss

    def modules_asked_for(batch):
        asked.clear()
        step((model, optimizer), noise(batch, *shape), nv.arange(batch) % 10)
        return set(asked)

    (model, shape), optimizer, asked, link = make(), optim.SGD(0.01, momentum=0.9), [], loader.link
    optimizer.init(model)
    forget_kernels()
    monkeypatch.setattr(loader, "link", lambda module, *rest: asked.append(str(module)) or link(module, *rest))
    known = modules_asked_for(128)  # sizes that move the data to another level of cache may differ
    assert known
    assert [batch for batch in (72, 96, 100, 127) if modules_asked_for(batch) - known] == []
